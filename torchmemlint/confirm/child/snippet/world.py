"""The state of one attempt at running a snippet."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

import torch

from ..probe import Probe
from .notes import Notes

# With a slow step, an attempt ends after this many seconds, once it has this many readings.
_PATIENCE_SECONDS = 1.5
_ENOUGH_READINGS = 10
# Steps for each reading wanted: the line may run only now and then.
_STEPS_PER_READING = 10


class Stop(BaseException):
    """Ends an attempt from within the user's code."""


@dataclass
class World:
    probe: Probe
    holders: tuple[str, ...]
    device: torch.device
    readings_wanted: int
    deadline: float
    may_cut_short: bool
    # Overrule conditions and lengthen loops that keep the line from running often enough.
    forcing: bool = False
    # Give every unknown call weights, to learn whether the verdict hangs on them.
    generous: bool = False

    notes: Notes = field(default_factory=Notes)
    # Counts the answers that stand-ins have made up, so that a condition can tell whether it used one.
    guesses: int = 0
    # How many elements a stand-in yields if it is iterated now.
    length: int = 2
    # Unknown calls that a backward pass has shown to lead to weights.
    trained: set[str] = field(default_factory=set)
    # Whether stand-ins went into any computation, so that sizes are not the user's.
    sized: bool = False
    in_site: bool = False
    ran_with_grad: bool = False
    _first_step: float | None = None

    @property
    def most_steps(self) -> int:
        return self.readings_wanted * _STEPS_PER_READING

    def check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise Stop

    def is_done(self) -> bool:
        probe = self.probe
        if probe.steps and self._first_step is None:
            self._first_step = time.monotonic()
        if probe.readings >= self.readings_wanted or probe.steps >= self.most_steps:
            return True
        slow = self._first_step is not None and time.monotonic() - self._first_step > _PATIENCE_SECONDS
        if not probe.executions:
            return slow or probe.steps > 3 * self.readings_wanted
        return self.may_cut_short and slow and probe.readings >= _ENOUGH_READINGS
