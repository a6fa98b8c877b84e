"""Only counts the steps that are just like the last ones. To handle one takes up to half a millisecond."""

from __future__ import annotations

import time
from typing import Any

import torch

from .clock import Loop
from .peak.batches import first_shape

# So long, and for this share of the run so far, nothing else is due.
_SECONDS, _SHARE_OF_THE_STEPS = 0.5, 0.01
_MOST_EVENTS = 64


class Routine:
    def __init__(self) -> None:
        # The steps that it has counted since one was last handled.
        self.counted = 0
        self._loop = Loop("")
        # What tells the events of the last step apart, and those since. None unless they may be passed.
        self._pattern: list[object] | None = None
        self._events: list[object] | None = None
        # Where in the pattern it is, and the step and the time at which it ends.
        self._position = self._last_step = 0
        self._deadline = 0.0

    def passes(self, event: str, subjects: tuple[Any, ...]) -> bool:
        """Whether the event needs no handling."""
        if self._events is None:
            return False
        sign = _sign(event, subjects)
        if self._last_step and self._pattern and sign == self._pattern[self._position]:
            self._advance(len(self._pattern))
            return True
        self._last_step = 0
        is_usable = sign is not None and not self._position and len(self._events) < _MOST_EVENTS
        self._events = [*self._events, sign] if is_usable else None
        return False

    def _advance(self, events_in_a_step: int) -> None:
        self._position = (self._position + 1) % events_in_a_step
        if not self._position:
            self._loop.steps += 1
            self.counted += 1
            if self._loop.steps >= self._last_step or time.monotonic() > self._deadline:
                self._last_step = 0

    def step_handled(self, loop: Loop, is_quiet: bool, limit: int | None) -> None:
        """Of the main loop. `is_quiet` says that nothing is being recorded, traced or followed."""
        last_step = loop.steps + int(loop.steps * _SHARE_OF_THE_STEPS) if is_quiet else 0
        last_step = min(last_step, limit - 1) if limit else last_step
        may_pass = last_step > loop.steps
        is_repeated = loop is self._loop and self._events is not None and self._events == self._pattern
        self._loop, self._pattern, self._events = loop, self._events, [] if may_pass else None
        self._position, self._last_step = 0, last_step if may_pass and is_repeated else 0
        self._deadline = time.monotonic() + _SECONDS


def _sign(event: str, subjects: tuple[Any, ...]) -> object:
    """None for an event that is never routine."""
    if event == "call":
        return torch.is_grad_enabled(), id(subjects[1]), first_shape(subjects[0])
    if event == "batch":
        return event, id(vars(subjects[0]).get("_dataset")), first_shape(subjects[1])
    if event in ("optimizer", "optimizer_began"):
        return event, id(subjects[0])
    return event if event in ("backward", "marked") else None
