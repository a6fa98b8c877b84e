"""From the simulated GPU's events to a verdict. A wrong "fits" is the fault to avoid above all."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from torchmemlint.measure.events import Event
from torchmemlint.measure.forecast.results import AFTER_A_FAILURE, Doubt, Forecast, Verdict
from torchmemlint.measure.forecast.source import is_harmless_branch, still_to_run
from torchmemlint.measure.watch.places import place
from torchmemlint.runtime.gpu.cards import LEAST_CONTEXT, MOST_CONTEXT, USUAL_CONTEXT, Card

# Peaks that real GPUs measured are forecast to within this share.
_ERROR = 0.05
# What these decide by a value is when to save or to stop, or how large a step to take.
_HARMLESS_LIBRARY_CODE = (
    *("/lightning/pytorch/callbacks/", "/pytorch_lightning/callbacks/"),
    *("/torch/optim/", "/transformers/optimization.py", "/transformers/trainer_callback.py"),
)


@dataclass
class _Process:
    allocated: int = 0
    reserved: int = 0
    needed: int = 0
    limit: int | None = None


@dataclass
class Judge:
    card: Card
    _processes: dict[int, _Process] = field(default_factory=lambda: defaultdict(_Process))
    _doubts: dict[object, list[Event]] = field(default_factory=lambda: defaultdict(list))
    _stopped_at: list[tuple[str, int]] = field(default_factory=list)

    def hear(self, number: int, event: Event) -> None:
        match event["kind"]:
            case "simulated":
                process = self._processes[number]
                process.allocated, process.reserved = event["allocated"], event["reserved"]
                process.needed, process.limit = event["needed"], event["limit"]
            case "unknown":
                event["peak"] = self._processes[number].allocated
                self._doubts[event["reason"], str(event["at"]), str(event["inner"])].append(event)
            case "stopped":
                self._stopped_at = self._stopped_at or event["lines"]

    def forecast(self, status: int | None) -> Forecast:
        # Each rank has a card to itself, so the fullest decides.
        process = max(self._processes.values(), key=lambda it: it.needed, default=_Process())
        weighed = [
            (_weighed(events, process.allocated), events[0]["peak"]) for events in self._doubts.values()
        ]
        doubts = list(dict.fromkeys(doubt for doubt, _ in weighed))
        if not process.allocated and not status:
            doubts.append(
                Doubt(None, "the program put nothing on the GPU; it may need an option for that", None)
            )
        sure = min((peak for doubt, peak in weighed if doubt.could_be_less), default=process.allocated)
        # The program may have lowered its own limit.
        withheld = self.card.capacity - USUAL_CONTEXT - process.limit if process.limit is not None else 0
        least = round(sure * (1 - _ERROR)) + LEAST_CONTEXT + withheld
        most = round(process.needed * (1 + _ERROR)) + MOST_CONTEXT + withheld + _most_added(doubts)
        not_reached = self._not_reached(status)
        verdict: Verdict = "unsure"
        if least > self.card.capacity:
            verdict = "does not fit"
        elif (
            most <= self.card.capacity and not not_reached and all(it.most_bytes is not None for it in doubts)
        ):
            verdict = "fits"
        doubts.sort(
            key=lambda doubt: (
                doubt.most_bytes is not None,
                not doubt.could_be_less,
                -(doubt.most_bytes or 0),
            )
        )
        figures = process.allocated, process.reserved, least, most
        return Forecast(self.card.name, self.card.capacity, *figures, verdict, tuple(doubts), not_reached)

    def _not_reached(self, status: int | None) -> tuple[str, ...]:
        if status is not None:
            return (AFTER_A_FAILURE,) if status else ()
        listed = [entry for path, line in self._stopped_at for entry in still_to_run(path, line)]
        return tuple(dict.fromkeys(listed)) or ("the rest of the program",)


def _weighed(events: list[Event], peak: int) -> Doubt:
    """The events are of one reason at one line."""
    first = events[0]
    at, reason = place(first["at"]), first["reason"]
    match first["effect"]:
        case "smaller":
            return Doubt(at, reason, 0, could_be_less=True)
        case "larger":
            return Doubt(at, reason, None)
        case "either":
            return Doubt(at, reason, None, could_be_less=True)
        case "known bytes":
            return Doubt(at, reason, max(event["bytes"] for event in events))
        case "branch":
            outcomes = {event["outcome"] for event in events}
            path, line = first["inner"]
            is_known = any(part in path for part in _HARMLESS_LIBRARY_CODE)
            is_harmless = is_known or is_harmless_branch(path, line, outcomes)
            if is_harmless or (is_harmless is None and len(outcomes) > 1):
                return Doubt(at, f"{reason}, but its other way takes no more memory", 0)
            if is_harmless is False and first["inner"] == first["at"]:
                return Doubt(at, reason, None, could_be_less=True)
    # A library's choice, or a value that went out of sight. The whole peak again is allowed for.
    return Doubt(at, reason, peak, could_be_less=first["effect"] == "unseen")


def _most_added(doubts: list[Doubt]) -> int:
    """Workspaces and branches come one at a time, so only the largest counts."""
    return max((doubt.most_bytes or 0 for doubt in doubts), default=0)
