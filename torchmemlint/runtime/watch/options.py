"""What the watcher is asked to do. Both sides import this file."""

from __future__ import annotations

from dataclasses import dataclass

DEFAULT_GROWTH = 1000
# The kinds of step, best first. "marked" ones are told by the program, and "built" ones, in which a line
# builds one model after another, count only in a program that has no others.
STEP_KINDS = ("marked", "optimizer", "batch", "call", "backward", "built")


@dataclass(frozen=True)
class Options:
    # Stop after this many steps.
    steps: int | None = None
    # The bytes a step, if a limit was given.
    max_growth: int | None = None
    # The program's batch size, where the first tensor of a batch does not show it.
    batch_size: int | None = None
    # Beside other measurements: no allocation is recorded, and the libraries' own state is not searched.
    light: bool = False
    # Whether the report needs every allocation, which lifts the limit on the time for recording them.
    exact_peak: bool = False

    @property
    def least_growth(self) -> int:
        """From which growth is reported. A limit above the default lets a leak pass, but does not hide it."""
        return DEFAULT_GROWTH if self.max_growth is None else min(self.max_growth, DEFAULT_GROWTH)
