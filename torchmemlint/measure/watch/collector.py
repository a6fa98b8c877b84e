"""Gathers the events of all processes of one run. Replaying them gives the same results."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torchmemlint.measure.advice.changes import Run
from torchmemlint.measure.events import Event
from torchmemlint.measure.watch.fits import largest_batch
from torchmemlint.measure.watch.growths import bounded_in, doubts_in, leaks_in, slight_in, unexplained_in
from torchmemlint.measure.watch.peaks import NO_PEAK, counted, peaks_in
from torchmemlint.measure.watch.places import held, place
from torchmemlint.measure.watch.process import Process
from torchmemlint.measure.watch.results import Advice, Aim, Leak, OutOfMemory, Peak, Results, Unexplained

_OF_A_PROCESS = ("progress", "loop", "peaks", "timeline", "out_of_memory", "recovered", "profiler")
_MOST_RANGES = 4


class Collector:
    def __init__(self, on_census: Callable[[], None] = lambda: None, max_growth: int | None = None) -> None:
        self._on_census, self._max_growth = on_census, max_growth
        self._processes: dict[int, Process] = defaultdict(Process)
        self._has_faults = False
        self._notes: dict[str, None] = {}

    def hear(self, number: int, event: Event) -> None:
        kind = event["kind"]
        if kind in _OF_A_PROCESS:
            self._processes[number].hear(event)
        if kind == "loop":
            self._forget_earlier_workers(self._processes[number])
            self._on_census()
        elif kind == "fault":
            self._has_faults = True
            self.note(f"the watcher failed, so this report may be incomplete: {event['message']}")
        elif kind == "note":
            self.note(event["message"])

    def note(self, text: str) -> None:
        self._notes[text] = None

    def _forget_earlier_workers(self, process: Process) -> None:
        """Each pass over a loader may start new ones. The two newest and the longest-lived are enough."""
        same = [
            number
            for number, other in self._processes.items()
            if process.worker is not None and (other.rank, other.worker) == (process.rank, process.worker)
        ]
        for number in sorted(same[:-2], key=lambda number: _worth(self._processes[number]))[:-1]:
            del self._processes[number]

    def _chosen(self) -> list[Process]:
        """All but the workers that another of the same number stands for."""
        chosen: dict[Any, Process] = {}
        for number, process in sorted(self._processes.items(), key=lambda entry: _worth(entry[1])):
            chosen[number if process.worker is None else (process.rank, process.worker)] = process
        return sorted(
            chosen.values(), key=lambda it: (it.worker is not None, it.rank or 0, it.worker or 0, -it.steps)
        )

    def leaks(self) -> list[Leak]:
        found = [leak for process in self._chosen() for leak in leaks_in(process.loops)]
        return sorted(found, key=lambda leak: -leak.bytes_per_step)

    def is_cramped(self) -> bool:
        """Whether a process had taken more of the host's memory than was left."""
        return any(process.is_cramped for process in self._chosen())

    def results(
        self,
        torch: str | None,
        ending: str,
        status: int | None = None,
        fit: int | None = None,
        killed_for_memory: bool = False,
        limit: int | None = None,
        aim: Aim | None = None,
    ) -> Results:
        """`limit` is the most that the peak may be."""
        processes = self._chosen()
        loops = [loop for process in processes for loop in process.loops]
        first = next((process for process in processes if process.readings), Process())
        failed = next((it for it in processes if it.failure and (it.failure["fatal"] or status)), None)
        failure = (
            OutOfMemory("the system killed the program", None, first.steps, None)
            if killed_for_memory
            else None
        )
        if failed and (event := failed.failure):
            failure = OutOfMemory(event["message"], place(event["at"]), event["step"], failed.rank)
        usage = tuple(entry for process in processes for entry in process.usage())
        peaks = self._peaks(failed)
        peak, *other_peaks = [peak for _, peak in peaks] or [NO_PEAK]
        doubts = dict.fromkeys(doubt for loop in loops for doubt in doubts_in(loop))
        doubts.update(dict.fromkeys(doubt for process in processes for doubt in process.rising_floor()))
        leaks, unexplained = tuple(self.leaks()), tuple(it for loop in loops for it in unexplained_in(loop))
        unexplained = tuple(it for it in unexplained if not any(_follows_from(it, leak) for leak in leaks))
        slight = {it.holder: it for loop in loops for it in slight_in(loop)}
        advice = Advice(limit)
        # The process with the highest peak, and all its peaks on that device.
        top = peaks[0][0] if peaks else Process()
        own = [it for process, it in peaks if process is top and it.device == peak.device]
        if own:
            has_backward = bool(top.peaks and top.peaks["has_backward"])
            run = Run([], own, leaks_in(top.loops), list(bounded_in(top.loops)), has_backward, aim)
            peak, advice = top.timelines[peak.device or ""].explain(run, limit, failure)
        scalings = top.timelines[peak.device or ""].scalings() if fit and not failure else []
        spike = top.spike_above(peak.bytes) if peak.device == "cpu" and peak.method != "traced" else ()
        largest = first.main.event["largest"] if first.main else ()
        return Results(
            device=", ".join(sorted({entry.device for entry in usage} - {"cpu"})) or peak.device or "cpu",
            torch=torch,
            steps=first.steps,
            step_kind=first.step_kind,
            program_status=status,
            ending=ending,
            judged=first.is_judged and not self._has_faults and bool(leaks or unexplained or not doubts),
            has_faults=self._has_faults,
            leaks=leaks,
            bounded=tuple(entry for process in processes for entry in bounded_in(process.loops)),
            unexplained=unexplained,
            slight=tuple(sorted(slight.values(), key=lambda it: -it.bytes_per_step)),
            max_growth=self._max_growth,
            doubts=tuple(doubts),
            peak=peak,
            other_peaks=tuple(other_peaks),
            out_of_memory=failure,
            fit=None if fit is None else largest_batch(fit, top.peaks, own, scalings, failure is not None),
            advice=advice,
            usage=usage,
            largest=tuple(held({"path": path, "bytes": size}) for path, size in largest),
            unwatched_steps=first.unwatched,
            notes=(*self._notes, *_profiled(first.unwatched), *spike, *doubts),
            watch_seconds=round(
                max((it.readings[-1]["cost"] for it in processes if it.readings), default=0), 2
            ),
        )

    def _peaks(self, failed: Process | None) -> list[tuple[Process, Peak]]:
        """The one that matters most comes first."""
        found = [
            (it, peak) for it in self._chosen() if it.peaks for peak in peaks_in(it.peaks, it.rank, it.steps)
        ]
        found.sort(key=lambda entry: (entry[1].device != "cpu", entry[1].bytes), reverse=True)
        if not (failed and failed.failure and failed.failure["peaks"]):
            return found
        record = max(failed.failure["peaks"], key=lambda it: (it["device"] != "cpu", it["bytes"]))
        own = [peak for process, peak in found if process is failed and peak.device == record["device"]]
        last = counted({**record, "at": failed.failure["at"], "step": failed.failure["step"]})
        last = replace(last, rank=failed.rank, avoidable=own[0].avoidable if own else ())
        return [(failed, last), *((process, peak) for process, peak in found if peak not in own)]


def _worth(process: Process) -> tuple[bool, int]:
    return any(growth.verdict == "leak" for loop in process.loops for growth in loop.growths), process.steps


def _follows_from(entry: Unexplained, leak: Leak) -> bool:
    """What is kept splits the free memory around it, so the reserve grows until the leak is mended."""
    is_beside = leak.device_bytes_per_step if entry.device_bytes_per_step else leak.host_bytes_per_step
    return (
        entry.kind == "reserve" and (entry.rank, entry.worker) == (leak.rank, leak.worker) and is_beside > 0
    )


def _profiled(ranges: tuple[tuple[int, int], ...]) -> Iterator[str]:
    texts = [f"{first:,}" if first == last else f"{first:,} to {last:,}" for first, last in ranges]
    if len(texts) > _MOST_RANGES:
        texts[_MOST_RANGES - 1 : -1] = ["..."]
    if texts:
        yield f"these steps were not watched, since the program's own profiler ran: {', '.join(texts)}"
