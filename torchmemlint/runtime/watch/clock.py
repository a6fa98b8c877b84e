"""Which events are steps."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType

from ..census.frames import Place, place_of, runs_users_code
from .leaks.series import CACHED_KERNELS
from .options import STEP_KINDS

# With more optimizers, loaders or call sites than this, each is taken to be a new one.
_MOST_SOURCES = 16
# At least so many lie between a hook and `call_site`. Looking at a frame makes an object of it.
_OWN_FRAMES = 5
_RANKS = {kind: rank for rank, kind in enumerate(STEP_KINDS)}


class Loop:
    """A run of steps of one kind."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        # The other kinds of step begin with their event.
        self.ends_with_its_event = kind in ("optimizer", "marked")
        self.steps = 0
        # How many passes over a loader have ended, and whether one has just done so.
        self.passes, self.at_end_of_pass = 0, False
        # The elements that went into the model in the last step and since, and each such number so far.
        self.work = self.new_work = 0
        self.shapes: set[int] = set()
        self._sources: set[object] = set()
        self._leader: object = None

    def expect(self, source: object) -> None:
        """One that is made between two steps may take the place of the one that set the pace."""
        if len(self._sources) <= _MOST_SOURCES:
            self._sources.add(source)

    def counts(self, source: object) -> bool:
        """Of several sources, the one that comes most often sets the pace."""
        has_no_leader = not self.steps or (self.kind == "batch" and self.at_end_of_pass)
        is_known = source == self._leader or source in self._sources
        if not has_no_leader and not is_known and len(self._sources) <= _MOST_SOURCES:
            self._sources.add(source)
            return False
        self._leader = source
        self._sources.clear()
        self.steps += 1
        self.at_end_of_pass = False
        self.work, self.new_work = self.new_work, 0
        if len(self.shapes) <= CACHED_KERNELS:
            self.shapes.add(self.work)
        return True


class Clock:
    """The main loop has the best kind of step. An inner one, such as validation, has a lesser kind."""

    def __init__(self, on_end: Callable[[Loop], None]) -> None:
        self.main: Loop | None = None
        self.inner: Loop | None = None
        self._on_end = on_end

    def add_work(self, elements: int) -> None:
        for loop in (self.main, self.inner):
            if loop:
                loop.new_work += elements

    def expect_optimizer(self, source: object) -> None:
        for loop in (self.main, self.inner):
            if loop and loop.kind == "optimizer":
                loop.expect(source)

    def end_pass(self) -> None:
        for loop in (self.main, self.inner):
            if loop:
                loop.passes, loop.at_end_of_pass = loop.passes + 1, True

    @property
    def running_step(self) -> int:
        """Its number, from 1."""
        main = self.main
        return main.steps + main.ends_with_its_event if main and main.kind != "built" else 0

    def is_lesser(self, kind: str) -> bool:
        return self.main is not None and _RANKS[kind] > _RANKS[self.main.kind]

    def count(self, kind: str, source: object) -> Loop | None:
        """The loop of which this event is a step, if any."""
        if self.is_lesser(kind):
            if self.inner is None or _RANKS[kind] < _RANKS[self.inner.kind]:
                self._end(self.inner)
                self.inner = Loop(kind)
            return self.inner if kind == self.inner.kind and self.inner.counts(source) else None
        if self.main is None or kind != self.main.kind:
            self._end(self.main)
            self.main = Loop(kind)
        self._end(self.inner)
        self.inner = None
        return self.main if self.main.counts(source) else None

    def _end(self, loop: Loop | None) -> None:
        if loop:
            self._on_end(loop)


def call_site() -> tuple[Place | None, int]:
    """With the instruction, since one line may call both a model and its loss."""
    frame: FrameType | None = sys._getframe(_OWN_FRAMES)
    while frame and not runs_users_code(frame):
        frame = frame.f_back
    return (place_of(frame), frame.f_lasti) if frame else (None, 0)
