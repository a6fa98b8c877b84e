"""The peak of each phase on each device, from what one process recorded."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torchmemlint.measure.watch.places import held, place
from torchmemlint.measure.watch.results import Line, Peak
from torchmemlint.runtime.census.sizes import PARTS

Record = dict[str, Any]

NO_PEAK = Peak(0, None, dict.fromkeys(PARTS, 0))
# A recorded moment stands for the peak if it is this near to it.
NEARLY = 0.95
# The phases before the first step and after the last.
STEPLESS = ("loading", "finishing")
_DURING = {"between": "forward"}


def peaks_in(event: Record, rank: int | None, steps: int) -> list[Peak]:
    """Each device's highest comes before its other phases."""
    found: dict[tuple[str, str], Peak] = {}
    for record in event["recorded"]:
        found[record["device"], record["phase"]] = _recorded(record, event)
    for record in event["counted"]:
        key = record["device"], record["phase"]
        # A census also counts what is only borrowed, so it cannot correct a recording that had no gap.
        if key not in found or (found[key].method != "traced" and record["bytes"] > found[key].bytes):
            found[key] = counted(record)
    for device, phase, size, step in event["high_water"]:
        known = found.get((device, phase)) or replace(NO_PEAK, device=device, phase=phase)
        found[device, phase] = replace(_raised(known, size, step), method="traced")
    peaks = sorted(found.values(), key=lambda peak: -peak.bytes)
    for device in {peak.device for peak in peaks}:
        index, top = next((index, peak) for index, peak in enumerate(peaks) if peak.device == device)
        # A phase that was not heard in full may have gone higher, which a GPU's own mark would have shown.
        is_marked = any(mark[0] == device for mark in event["high_water"])
        if top.method == "traced" and (not event["final"] or (event["inexact"] and not is_marked)):
            peaks[index] = replace(top, method="partial")
    # The step after the last one never came.
    peaks = [replace(peak, step=None) if (peak.step or 0) > steps else peak for peak in peaks]
    return [replace(peak, rank=rank, phase=phase_name(peak.phase, event)) for peak in peaks if peak.bytes]


def phase_name(phase: str | None, event: Record) -> str | None:
    """Gradients may be on in a program that trains nothing."""
    return "evaluation" if phase == "training" and not event["has_backward"] else phase


def counted(record: Record) -> Peak:
    return Peak(
        bytes=record["bytes"],
        at=place(record.get("at")),
        parts=record["parts"],
        device=record["device"],
        phase=record["phase"],
        step=record.get("step"),
        method="census",
        held=tuple(map(held, record["held"])),
    )


def _recorded(record: Record, event: Record) -> Peak:
    is_stepless = record["phase"] in STEPLESS
    peak = replace(
        counted(record),
        bytes=sum(record["parts"].values()),
        avoidable=tuple(map(held, record["avoidable"])),
        step=None if is_stepless else record["step"],
        during=None if is_stepless else _DURING.get(record["stage"], record["stage"]),
        method="partial" if record["phase"] in event["inexact"] else "traced",
        lines=tuple(Line(at, size, part) for pair, size, part in record["lines"] if (at := place(pair))),
        unused_graph_bytes=0 if event["has_backward"] else record["graph_bytes"],
    )
    return _raised(peak, record["bytes"], record["step"])


def _raised(peak: Peak, size: int, step: int) -> Peak:
    """To a figure that is known, though not what it was made of."""
    extra = max(size - peak.bytes, 0)
    raised = replace(
        peak, bytes=peak.bytes + extra, parts={**peak.parts, "other": peak.parts["other"] + extra}
    )
    if peak.bytes >= size * NEARLY:
        return raised
    return replace(raised, at=None, during=None, step=step or None, avoidable=(), untraced_bytes=extra)
