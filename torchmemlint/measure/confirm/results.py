"""What `confirm` gives, as plain frozen data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torchmemlint.engine.results import FileError
from torchmemlint.measure.watch.results import Leak
from torchmemlint.runtime.trial.layer import DroppedWrite

# Pairs of a step and a value.
Curve = tuple[tuple[float, float], ...]
Verdict = Literal["grows", "raises", "peak", "time", "none", "inconclusive"]
CONFIRMING: tuple[Verdict, ...] = ("grows", "raises", "peak", "time")


@dataclass(frozen=True)
class Rate:
    """Bytes per step. None was not measured."""

    device: float | None = None
    host: float | None = None

    @property
    def total(self) -> float:
        return (self.device or 0) + (self.host or 0)


@dataclass(frozen=True)
class Judgement:
    """One run of one site."""

    verdict: Verdict
    reason: str
    # The growth that a remedy would remove, and what the user means to collect.
    excess: Rate = Rate()
    payload: Rate = Rate()
    nodes_per_step: float | None = None
    # What the line adds to the peak, and to the time of a step.
    peak_bytes: float | None = None
    seconds: float | None = None
    curve: Curve = ()
    unit: Literal["bytes", "seconds"] = "bytes"
    assumptions: tuple[str, ...] = ()
    # All that the holder gains, where it keeps growing although the line has no excess.
    collected: Rate | None = None
    # Whether its graphs may be waiting for a backward pass that has yet to run.
    awaits_a_use: bool = False

    @property
    def confirms(self) -> bool:
        return self.verdict in CONFIRMING

    @property
    def label(self) -> str:
        """The verdict as people read it: a line whose holder keeps growing has not been refuted."""
        return "collects" if self.collected else self.verdict


@dataclass(frozen=True)
class Usage:
    """The whole process, over the steps of one site."""

    rate: Rate = Rate()
    reserved_per_step: float | None = None
    device_peak: float | None = None
    seconds_per_step: float | None = None
    steps: int = 0


@dataclass(frozen=True)
class Result:
    path: str
    cell: int | None
    line: int
    code: str | None
    judgement: Judgement
    rank: int | None = None
    remedied: Judgement | None = None
    usage: Usage = Usage()
    assumptions: tuple[str, ...] = ()
    # Whether stand-ins set the sizes.
    stand_ins: bool = False
    steps_until_full: int | None = None
    # The finding's message and remedy, and numbered lines around it.
    message: str = ""
    help: str = ""
    excerpt: tuple[tuple[int, str], ...] = ()


@dataclass(frozen=True)
class Unexplained:
    """Steady growth of a process that no result accounts for."""

    rank: int | None
    rate: Rate
    # In all.
    bytes: int
    curve: Curve
    holders: tuple[Leak, ...] = ()


@dataclass(frozen=True)
class Confirmation:
    mode: Literal["snippets", "program"]
    # None if no experiment ran.
    device: str | None = None
    torch: str | None = None
    results: tuple[Result, ...] = ()
    unexplained: tuple[Unexplained, ...] = ()
    errors: tuple[FileError, ...] = ()
    # Why a program's run ended, and whether that was a failure of its own that confirms nothing.
    ending: str | None = None
    failed: bool = False
    interrupted: bool = False
    # Whether it was ended in the middle of a step, and what it had open for writing when it was ended.
    killed: bool = False
    open_files: tuple[str, ...] = ()
    dropped_writes: tuple[DroppedWrite, ...] = ()
    # The findings that a baseline kept from being tried.
    hidden: int = 0
    # What else the user should know about the run.
    notes: tuple[str, ...] = ()

    @property
    def confirmed(self) -> int:
        return sum(result.judgement.confirms for result in self.results)
