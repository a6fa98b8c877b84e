"""The largest batch that would fit. At each recorded moment, some bytes scale with the batch."""

from __future__ import annotations

import math
from dataclasses import replace

from torchmemlint.measure.advice.scaling import Moment, Scaling
from torchmemlint.measure.units import size
from torchmemlint.measure.watch.peaks import NEARLY, STEPLESS, Record, phase_name
from torchmemlint.measure.watch.results import Fit, Peak

_MOST_PREDICTIONS = 12
# Doubts are mentioned if they change the answer by this factor.
_WORTH_A_WORD = 1.1
# A caching allocator does not split off less than 1 MiB, which in a small run is a large share.
_ROUNDING = 16 * 2**20
_ASSUMPTIONS = (
    "what a step makes grows in step with the batch, except a kernel's scratch and what has a weight's size",
    "no later batch is longer than those of this run, and nothing more piles up",
    "the limit is for tensors alone: leave room for the CUDA context and fragmentation",
)


def _unknown(limit: int, why: str, batch: int | None = None, phase: str | None = None) -> Fit:
    return Fit(limit, batch, None, (), (why,), phase)


def largest_batch(
    limit: int, event: Record | None, peaks: list[Peak], scalings: list[Scaling], ran_out: bool
) -> Fit:
    """`peaks` are those of one device in the process that sent `event`, highest first."""
    if ran_out:
        return _unknown(limit, "memory ran out before the run's peak was seen; try a smaller batch")
    recorded = event["recorded"] if event and peaks else ()
    records = [it for it in recorded if it["device"] == peaks[0].device and it["phase"] not in STEPLESS]
    if not event or not records:
        return _unknown(limit, "no step's allocations were recorded")
    if set(event["inexact"]) - {"loading"} or not event["final"]:
        return _unknown(limit, "some allocations were not recorded, such as another thread's or a profiler's")
    for peak in peaks:
        if peak.phase in STEPLESS and peak.bytes > limit:
            why = f"{peak.phase} alone takes {size(peak.bytes)}"
            return Fit(limit, records[0]["batch_size"], 0, (), (why,), peak.phase)
    fits = [_of_a_phase(limit, it, event, scalings if it["phase"] == "training" else []) for it in records]
    main = next((it for it in fits if it.phase == "training"), fits[0])
    # Phases with one batch size are taken to share one setting.
    binding = [it for it in fits if it.batch_size == main.batch_size or _must_shrink(it)]
    chosen = min(binding, key=lambda it: (it.largest_batch or 0) / (it.batch_size or 1))
    return replace(chosen, other_phases=tuple(it for it in fits if it is not chosen))


def _must_shrink(found: Fit) -> bool:
    return found.largest_batch is None or found.largest_batch < (found.batch_size or 0)


def _of_a_phase(limit: int, record: Record, event: Record, scalings: list[Scaling]) -> Fit:
    batch, phase = record["batch_size"], phase_name(record["phase"], event)
    marks = [
        mark[2] for mark in event["high_water"] if tuple(mark[:2]) == (record["device"], record["phase"])
    ]
    # The allocator's own mark includes its rounding.
    unseen = max(max(marks, default=0) - record["bytes"], 0)
    moments = [moment for it in scalings for moment in it.moments]
    fronts = [
        [*(Moment(fixed + unseen, each) for fixed, each in front), *moments] for front in record["fronts"]
    ]
    if not batch:
        why = "no tensor was seen to go into the model; give the batch's size with --batch-size"
        return _unknown(limit, why, None, phase)
    if record["bytes"] < (record["bytes"] + unseen) * NEARLY - _ROUNDING or not any(
        it.each for it in fronts[0]
    ):
        return _unknown(limit, "it is not known what the peak was made of", batch, phase)
    if has_bank := any(it.has_bank for it in scalings):
        # Only a step that was recorded in detail tells the bank's share from the batch's.
        batch = scalings[0].batch
        if max(it.at(batch) for it in moments) < record["bytes"] * NEARLY:
            why = "a part of each step does not follow the batch, and the peak was not recorded in detail"
            return _unknown(limit, why, batch, phase)
        fronts = [[it._replace(fixed=it.fixed + unseen) for it in moments]]
    answers = [_largest(limit, front) for front in fronts]
    largest = int(min(answers))
    doubled = [count for power in range(_MOST_PREDICTIONS) if (count := batch << power) < largest]
    predictions = tuple(
        (count, round(max(moment.at(count) for front in fronts for moment in front)))
        for count in sorted({batch, *doubled, largest} - {0})
    )
    assumptions = [f"this run's batch has {batch:,} samples; if not, give its size with --batch-size"]
    if largest * _WORTH_A_WORD < max(answers):
        assumptions.append("the worse case for tensors that could be either a weight's copy or the batch's")
    if has_bank:
        assumptions.append("a module that gets the same tensor at each step takes as much at any batch")
    if any(it.has_pairs for it in scalings):
        assumptions.append("each sample is compared with all others, which grows with the batch's square")
    return Fit(limit, batch, largest, predictions, (*assumptions, *_ASSUMPTIONS), phase)


def _largest(limit: int, moments: list[Moment]) -> float:
    if any(it.fixed > limit for it in moments):
        return 0
    growing = (it for it in moments if it.each > 0 or it.each_pair > 0)
    return min((_batch_at(limit - it.fixed, it) for it in growing), default=math.inf)


def _batch_at(room: float, moment: Moment) -> float:
    """The quadratic formula, in the form that also holds with no pairs."""
    divisor = moment.each + math.sqrt(moment.each**2 + 4 * moment.each_pair * room)
    return 2 * room / divisor if room else 0
