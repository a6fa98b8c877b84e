"""The child's events, gathered by process and by run of a site."""

from __future__ import annotations

import os
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, groupby, pairwise

from torchmemlint.measure.confirm.claims import Claim
from torchmemlint.measure.confirm.results import Curve, Rate, Usage
from torchmemlint.measure.events import Event
from torchmemlint.measure.watch.accounts import bookkeeping_scale
from torchmemlint.runtime.census.sizes import Size
from torchmemlint.runtime.confirm.plan import Cost
from torchmemlint.runtime.watch.leaks.series import Balance, Counters, Point, Reading

# Comparing all pairs of so many points takes a few milliseconds.
_MOST_POINTS = 200
# The heap shows the size of graph nodes only over some steps, since it grows by whole chunks.
_STEPS_TO_A_BALANCE = 3


@dataclass
class Record:
    """What one probe saw."""

    # Each with its step, and the run of the loop that it was in.
    readings: list[tuple[int, int, Cost]] = field(default_factory=list)
    steps: list[Event] = field(default_factory=list)
    # The first step in which a backward pass used a graph that the line had left.
    used_at: int | None = None
    # The caller of each reading, and those callers that have left graphs of which no backward pass used any.
    read_for: list[int] = field(default_factory=list)
    idle_callers: set[int] = field(default_factory=set)
    raised: Event | None = None
    # The bytes that were free on each GPU in use, when it was first seen.
    gpus: dict[str, int] = field(default_factory=dict)
    # The first step in which each of the site's conditions, by its number, had an outcome.
    outcomes: dict[tuple[int, bool], int] = field(default_factory=dict)
    # The files and lines that were on the stack when it ran in a program.
    callers: set[tuple[str, int]] = field(default_factory=set)
    doubt: str | None = None
    ran: bool = False

    @property
    def last(self) -> Cost:
        return self.readings[-1][2]

    @property
    def last_step(self) -> int:
        return self.readings[-1][0] if self.readings else 0

    def has_seen(self, condition: int) -> bool:
        return any(number == condition for number, _ in self.outcomes)

    @property
    def costs(self) -> dict[int, Cost]:
        """By step, or by execution where there are no steps."""
        if self.readings and self.readings[-1][0] > self.readings[0][0]:
            return {step: cost for step, _, cost in self.readings}
        return {number: cost for number, (_, _, cost) in enumerate(self.readings, 1)}

    @property
    def laps(self) -> list[Record]:
        """Each run of the loop."""
        return [replace(self, readings=list(lap)) for _, lap in groupby(self.readings, lambda it: it[1])]

    @property
    def without_a_use(self) -> Record | None:
        """The readings for the callers that run no backward pass through the line, if another one does."""
        if self.used_at is None or not self.idle_callers:
            return None
        pairs = zip(self.readings, self.read_for, strict=True)
        readings = [reading for reading, caller in pairs if caller in self.idle_callers]
        return replace(self, readings=readings, used_at=None)

    def points(self, part: Callable[[Cost], Size]) -> list[Point]:
        """As a census gives them."""
        return [(step, Reading(part(it), 1, it.items, fresh=it.is_fresh)) for step, it in self.costs.items()]

    def counter(self, key: str) -> Curve:
        return tuple((step["step"], step[key]) for step in self.steps if step.get(key) is not None)

    def steps_until_full(self, excess: float | None) -> int | None:
        """Of the GPU that fills first. The room was read when the steps began."""
        if not excess or excess < 1 or not self.gpus:
            return None
        rates = {gpu: self._rate_on(gpu) for gpu in self.gpus}
        # The counters' median slope misses growth that comes in stairs.
        rates[max(rates, key=rates.__getitem__)] += max(excess - sum(rates.values()), 0)
        return int(min(self.gpus[gpu] / rate for gpu, rate in rates.items() if rate > 0))

    def _rate_on(self, gpu: str) -> float:
        return median_slope([(step["step"], step.get("gpus", {}).get(gpu, 0)) for step in self.steps]) or 0

    def usage(self) -> Usage:
        gaps = [b[1] - a[1] for a, b in pairwise(self.counter("time"))]
        return Usage(
            Rate(median_slope(self.counter("device")), median_slope(self.counter("host"))),
            median_slope(self.counter("reserved")),
            max((value for _, value in self.counter("device_peak")), default=None),
            statistics.median(gaps) if gaps else None,
            len(self.steps),
        )

    def add(self, event: Event) -> None:
        match event["kind"]:
            case "ran":
                self.ran = True
            case "reading":
                self.ran = True
                self.readings.append((event["step"], event["lap"], Cost.from_json(event["cost"])))
                self.read_for.append(event["caller"])
            case "step":
                self.steps.append(event)
            case "graph":
                self.idle_callers.add(event["caller"])
            case "visit":
                self.idle_callers.discard(event["caller"])
                self.used_at = event["step"] if self.used_at is None else self.used_at
            case "outcome":
                self.outcomes[event["condition"], event["outcome"]] = event["step"]
            case "caller":
                self.callers.add((os.path.realpath(event["path"]), event["line"]))
            case "raised":
                self.raised = self.raised or event
            case "gpu":
                self.gpus[event["name"]] = event["room"]
            case "doubt":
                self.doubt = event["text"]


@dataclass
class Process:
    rank: int | None = None
    # By site, and by attempt for snippets.
    records: dict[tuple[int, int | None], Record] = field(default_factory=lambda: defaultdict(Record))
    last_step: int = 0

    def add(self, event: Event) -> None:
        if "site" in event:
            self.records[event["site"], event.get("run")].add(event)
        self.rank = event.get("rank", self.rank)
        if event["kind"] == "step":
            self.last_step = event["step"]


@dataclass(frozen=True)
class Evidence:
    """What a verdict has to go on."""

    record: Record
    claim: Claim
    holders: tuple[str, ...]
    on_gpu: bool
    needs_gpu: bool = False
    is_simulated: bool = False
    # The `max-layer-size` setting.
    layer_limit: int = 0
    # The heap that graph nodes take, relative to the census's estimate.
    scale: float = 1

    @property
    def holder(self) -> str:
        return " and ".join(f"`{holder}`" for holder in self.holders) or "its result"

    @property
    def zero(self) -> Rate:
        return self.rate(Size())

    def worded(self, sentence: str, figure: str = "") -> str:
        return sentence.format(holder=self.holder, figure=figure)

    def rate(self, gain: Size) -> Rate:
        host = gain.host + gain.arrays + gain.objects + gain.bookkeeping * self.scale
        return Rate(gain.device if self.on_gpu else None, host)

    def curve(self, part: Callable[[Cost], Size]) -> Curve:
        return tuple((step, self.rate(part(cost)).total) for step, cost in self.record.costs.items())


def median_slope(curve: Sequence[tuple[float, float]]) -> float | None:
    """Of all pairs of points, so that neither warm-up nor one jump moves it. It decides no verdict."""
    points = curve[:: len(curve) // _MOST_POINTS + 1]
    slopes = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in combinations(points, 2)]
    return statistics.median(slopes) if len(slopes) > 1 else None


def scale_of(record: Record, of_its_loop: Sequence[Record]) -> float:
    """The heap that graph nodes take in one loop, relative to the census's estimate."""
    holders = [other.costs for other in of_its_loop]
    balances = []
    read = [event for event in record.steps if event["host"] is not None]
    for event in read[::_STEPS_TO_A_BALANCE]:
        step, heap = event["step"], event["host"]
        # The heap is read as a step begins.
        if costs := [own[step - 1] for own in holders if step - 1 in own]:
            counted = Size.sum(cost.held.plus(cost.graph) for cost in costs)
            balances.append(Balance(step, Counters(heap), counted))
    return bookkeeping_scale(balances) if balances else 1
