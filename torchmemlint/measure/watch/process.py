"""What one watched process has told."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from torchmemlint.measure.advice.explaining import Timelines
from torchmemlint.measure.events import Event
from torchmemlint.measure.units import size
from torchmemlint.measure.watch.climbs import floors
from torchmemlint.measure.watch.loops import Judgement, judge_loop
from torchmemlint.measure.watch.results import Usage

_MOST_READINGS, _MOST_ENDED_LOOPS = 400, 200
# The floor of the counters must rise by this much from each third of the readings to the next.
_LEAST_RISE, _PARTS = 1_000_000, 3
# The watcher makes spikes of its own, but no larger one in so little time.
_LEAST_SPIKE, _QUIET_SECONDS = 32_000_000, 0.1


class Process:
    def __init__(self) -> None:
        self.rank: int | None = None
        self.worker: int | None = None
        self.readings: list[Event] = []
        self.peaks: Event | None = None
        self.failure: Event | None = None
        self.timelines: dict[str, Timelines] = defaultdict(Timelines)
        self._running: dict[int, Judgement] = {}
        self._ended: list[Judgement] = []
        # The steps, by kind, before each run of the program's own profiler, and at its end if that has come.
        self._profiled: list[list[dict[str, int]]] = []

    def hear(self, event: Event) -> None:
        # The rank is gone once the process group has been destroyed, and a worker's number as it exits.
        self.rank = self.rank if event["rank"] is None else event["rank"]
        self.worker = self.worker if event["worker"] is None else event["worker"]
        match event["kind"]:
            case "progress":
                self._add_reading(event)
            case "loop":
                self._add_loop(judge_loop({**event, "rank": self.rank}))
            case "peaks":
                self.peaks = event
            case "timeline":
                self.timelines[event["device"]].add(event)
            case "out_of_memory" if event["fatal"] or not (self.failure and self.failure["fatal"]):
                self.failure = event
            case "recovered":
                self.failure = None
            case "profiler" if event["running"]:
                self._profiled.append([event["steps"]])
            case "profiler" if self._profiled:
                self._profiled[-1].append(event["steps"])

    def _add_reading(self, event: Event) -> None:
        readings = self.readings
        if readings and readings[-1]["step_kind"] != event["step_kind"]:
            readings.clear()
        # At exit the program's variables may be gone, so what is in use then is no news.
        if event["final"] and readings:
            event = {**readings.pop(), **{key: event[key] for key in ("steps", "cost", "most_resident")}}
        readings.append(event)
        if len(readings) > _MOST_READINGS:
            del readings[1:-1:2]

    def _add_loop(self, loop: Judgement) -> None:
        number, state = loop.event["number"], loop.event["state"]
        if state not in ("replaced", "test ended"):
            self._running[number] = loop
            return
        if state == "replaced":
            self._running.pop(number, None)
        leaks = [growth for growth in loop.growths if growth.verdict == "leak"]
        if leaks and len(self._ended) < _MOST_ENDED_LOOPS:
            self._ended.append(Judgement(loop.event, growths=leaks, scale=loop.scale))

    @property
    def loops(self) -> list[Judgement]:
        """The main one is last."""
        return [*self._ended, *sorted(self._running.values(), key=lambda loop: loop.event["is_main"])]

    @property
    def main(self) -> Judgement | None:
        return next((loop for loop in self._running.values() if loop.event["is_main"]), None)

    @property
    def steps(self) -> int:
        return int(self.readings[-1]["steps"]) if self.readings else 0

    @property
    def step_kind(self) -> str | None:
        return self.readings[-1]["step_kind"] if self.readings else None

    @property
    def unwatched(self) -> tuple[tuple[int, int], ...]:
        counts = ([steps.get(self.step_kind or "", 0) for steps in run] for run in self._profiled)
        ranges = ((before + 1, after[0] if after else self.steps) for before, *after in counts)
        return tuple((first, last) for first, last in ranges if first <= last)

    @property
    def is_judged(self) -> bool:
        # What a profiler hides at the end of a run may be a leak.
        hidden = next((last - first + 1 for first, last in self.unwatched if last == self.steps), 0)
        return self.main is not None and self.main.is_long_enough and 2 * hidden < self.steps

    @property
    def is_cramped(self) -> bool:
        room = self.main.event["rooms"]["cpu"] if self.main else None
        return room is not None and bool(self.readings) and room < (self.readings[-1]["resident"] or 0)

    def rising_floor(self) -> Iterator[str]:
        """The counters are read far more often than a census is taken, and after the last one too."""
        main = self.main
        if not main or not main.is_long_enough or main.remainders:
            return
        if any(growth.is_reported for growth in main.growths):
            return
        for start in (self.steps / _PARTS, main.event["balances"][-1][0]):
            allowed = _LEAST_RISE + sum(it.allowance(start) for it in main.growths if it.is_excused)
            late = [it for it in self.readings if it["between_steps"] and it["steps"] >= start]
            used = [(it["heap"] or 0) + sum(gpu[0] for gpu in it["gpus"].values()) for it in late]
            if lows := floors(used, _PARTS):
                least = max(allowed, main.event["least"] * (late[-1]["steps"] - start) / _PARTS)
                if all(b - a >= least for a, b in pairwise(lows)):
                    gain = size(lows[-1] - lows[0])
                    yield f"the memory in use has gained {gain}; a longer run would tell whether it leaks"
                    return

    def spike_above(self, peak: int) -> Iterator[str]:
        """The system's own mark shows one that came while no allocation was recorded."""
        for before, after in pairwise(it for it in self.readings if it["most_resident"] and it["steps"] > 1):
            rise = after["most_resident"] - before["most_resident"]
            stays = max(after["resident"] - before["resident"], 0)
            if rise - stays > max(peak, _LEAST_SPIKE) and after["cost"] - before["cost"] < _QUIET_SECONDS:
                steps = f"between steps {before['steps']:,} and {after['steps']:,}"
                yield f"resident memory briefly rose by {size(rise)} {steps}, which may be the true peak"
                return

    def usage(self) -> Iterator[Usage]:
        series: dict[str, list[tuple[int, int]]] = defaultdict(list)
        highest: dict[str, int] = defaultdict(int)
        for reading in self.readings:
            counts = {device: (allocated, peak) for device, (allocated, _, peak) in reading["gpus"].items()}
            if reading["heap"] is not None:
                counts["cpu"] = reading["heap"], reading["most_resident"] or 0
            for device, (used, most) in counts.items():
                highest[device] = max(highest[device], most)
                if reading["between_steps"] or not series[device]:
                    series[device].append((reading["steps"], used))
        for device, _, most, _ in self.peaks["high_water"] if self.peaks else ():
            highest[device] = max(highest[device], most)
        for device, points in series.items():
            late = [used for step, used in points if step >= points[-1][0] * 2 / 3]
            steady = round(statistics.median(late))
            yield Usage(device, self.rank, self.worker, steady, highest[device], tuple(dict(points).items()))
