"""What a watched run has shown. The fields are the keys of the JSON report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from torchmemlint.runtime.trial.layer import DroppedWrite

# Pairs of a step and bytes.
Curve = tuple[tuple[int, int], ...]
# Whether a remedy changes what the model learns.
Learning = Literal["no", "slightly", "yes"]

ONE_PASS = "what one pass collects grows with the data; a second pass would tell results from a leak"


@dataclass(frozen=True)
class Place:
    path: str
    line: int
    # The line's text.
    source: str = field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"


@dataclass(frozen=True)
class Growth:
    """A holder that has grown."""

    holder: str
    # What the holder's first name is, such as "a local of main() in train.py".
    scope: str
    # The holder from the nearest instance of a class of the user's, if a library's objects lead to that.
    owner: str | None
    # Those that the same line fills. The figures include them.
    other_holders: tuple[str, ...]
    # "graphs", "tensors", "arrays", "objects", "hooks" or "cycles".
    kind: str
    rank: int | None
    worker: int | None
    kept_at: Place | None
    also_kept_at: tuple[Place, ...]
    # The line inside an installed package that does the keeping.
    kept_in_library: Place | None
    made_at: Place | None
    step_kind: str
    device: str | None
    device_bytes_per_step: int
    host_bytes_per_step: int
    # At the last census.
    bytes: int
    # None if nothing limits it.
    final_bytes: int | None
    curve: Curve

    @property
    def bytes_per_step(self) -> int:
        return self.device_bytes_per_step + self.host_bytes_per_step


@dataclass(frozen=True)
class Leak(Growth):
    steps_until_full: int | None
    # Whether it has been seen to be emptied, and to fill again or not.
    released: bool
    released_every: int | None
    # False if it has a bound, and there is no room for that.
    fits: bool | None
    # The leak whose objects this holder keeps too.
    shares_with: str | None
    code: str | None
    help: str


@dataclass(frozen=True)
class Bounded(Growth):
    # "capacity", "members", "levelled", "released", "sequence" or "pass".
    reason: str
    # The entries that it may have.
    capacity: int | None
    released_every: int | None
    # Whether there is room for its final size. None if that is unknown.
    fits: bool | None
    # The part of its final size that lies outside the views that keep it.
    out_of_view_bytes: int = 0


@dataclass(frozen=True)
class Unexplained:
    # "native", "shared", "mapped", "unnamed", "reserve" or "copied pages".
    kind: str
    rank: int | None
    worker: int | None
    device_bytes_per_step: int
    host_bytes_per_step: int
    bytes: int
    code: str | None
    help: str

    @property
    def bytes_per_step(self) -> int:
        return self.device_bytes_per_step + self.host_bytes_per_step


@dataclass(frozen=True)
class Held:
    holder: str
    scope: str
    bytes: int
    bound_at: Place | None = None
    last_used_at: Place | None = None


@dataclass(frozen=True)
class Line:
    at: Place
    bytes: int
    part: str


@dataclass(frozen=True)
class Module:
    # `[*]` stands for all layers of one class in a list, and `count` is their number. Both names are
    # None for what is made outside any module.
    path: str | None
    type: str | None
    count: int
    bytes: int
    parts: dict[str, int]


@dataclass(frozen=True)
class Tensors:
    """Those of one shape that one line has made."""

    count: int
    bytes: int
    shape: tuple[int, ...] | None
    dtype: str | None
    part: str
    # Whether the backward pass made them, for what `at` had computed.
    is_of_backward: bool
    module: str | None
    at: Place | None
    # Whether the shape is that of the operation that ran then and has a result of this size.
    is_inferred: bool
    # Whether it stands for all that has piled up since the recorded steps. Their number is then unknown.
    is_piled_up: bool = False


@dataclass(frozen=True)
class Peak:
    bytes: int
    at: Place | None
    parts: dict[str, int]
    avoidable: tuple[Held, ...] = ()
    device: str | None = None
    rank: int | None = None
    # "loading", "training", "evaluation", or "finishing" after the last step.
    phase: str | None = None
    step: int | None = None
    # "forward", "backward" or "optimizer".
    during: str | None = None
    # "traced" if the figure is exact. The lower bounds are "partial" if some allocations were not recorded,
    # "census" if only what was alive between steps was seen, and "none" if nothing was.
    method: str = "none"
    lines: tuple[Line, ...] = ()
    # The variables that lead to most of it, whether they are needed or not.
    held: tuple[Held, ...] = ()
    # What was made for a backward pass that did not come.
    unused_graph_bytes: int = 0
    # What the allocator counted beyond the highest recorded moment. It is among the "other" part.
    untraced_bytes: int = 0
    modules: tuple[Module, ...] = ()
    tensors: tuple[Tensors, ...] = ()


@dataclass(frozen=True)
class Remedy:
    kind: str
    title: str
    # How to make the change, in the program's framework.
    setting: str
    at: Place | None
    changes_learning: Learning
    caveat: str | None
    saved_bytes: int
    # None if memory ran out before the peak. `saved_bytes` is then of what had been allocated by that time.
    peak_bytes: int | None
    # If not, `changes_learning` is about the program's results.
    program_trains: bool


@dataclass(frozen=True)
class Aim:
    """What a changed program must keep to for its forecast to say that it fits."""

    # This leaves room for the doubts.
    peak_bytes: int | None
    # With what the allocator cannot release.
    reserved_bytes: int | None
    # At which the allocator releases what it can.
    allocator_limit: int


@dataclass(frozen=True)
class Plan:
    """The least intrusive set that fits. The figures of each remedy include those before it."""

    remedies: tuple[Remedy, ...]
    # If no set fits, what all remedies together would leave.
    peak_bytes: int
    fits: bool


@dataclass(frozen=True)
class Advice:
    # The most that the peak may be.
    limit_bytes: int | None = None
    # Each alone. That which saves most comes first.
    remedies: tuple[Remedy, ...] = ()
    # If the peak is above the limit.
    plan: Plan | None = None
    # Why no new peak can be given.
    unknown: str | None = None


@dataclass(frozen=True)
class Fit:
    limit: int
    batch_size: int | None
    # None if it could not be told. The assumptions then say why.
    largest_batch: int | None
    # Pairs of a batch size and the peak that it would have.
    predictions: tuple[tuple[int, int], ...]
    assumptions: tuple[str, ...]
    phase: str | None = None
    other_phases: tuple[Fit, ...] = ()


@dataclass(frozen=True)
class OutOfMemory:
    message: str
    at: Place | None
    step: int
    rank: int | None


@dataclass(frozen=True)
class Usage:
    """One process's memory on one device."""

    device: str
    rank: int | None
    worker: int | None
    # In use between steps, over the last third of the run.
    steady_bytes: int
    # Resident on the host; by the allocator's own count on a GPU.
    highest_bytes: int
    curve: Curve


@dataclass(frozen=True)
class Slight:
    """What kept growing, and is not counted as a leak."""

    # None for memory that no holder explains.
    holder: str | None
    bytes_per_step: int
    # "numbers" for a history of them, "slow" for less than the limit, "batch" if it follows the batch, or
    # "little" for memory with no holder that has gained too little in all.
    reason: str
    # The bytes a step from which growth is a leak.
    limit: int


@dataclass(frozen=True)
class Results:
    device: str
    torch: str | None
    steps: int
    step_kind: str | None
    # None if it was stopped, or is this very process.
    program_status: int | None
    # "exit", "steps", "interrupt" or "running".
    ending: str
    # Whether a leak could be told: the steps were enough, the watcher worked, and no doubt is left.
    judged: bool
    # Whether the watcher itself failed somewhere. The notes say how.
    has_faults: bool
    leaks: tuple[Leak, ...]
    bounded: tuple[Bounded, ...]
    unexplained: tuple[Unexplained, ...]
    # Growth that a longer run would show to be a leak or none.
    doubts: tuple[str, ...]
    peak: Peak
    # Those of other phases, devices and ranks.
    other_peaks: tuple[Peak, ...]
    out_of_memory: OutOfMemory | None
    fit: Fit | None
    advice: Advice
    usage: tuple[Usage, ...]
    # The variables that held most at the last census.
    largest: tuple[Held, ...]
    # The first and last step of each stretch in which the program's own profiler ran.
    unwatched_steps: tuple[tuple[int, int], ...]
    # What limits these results.
    notes: tuple[str, ...]
    # The processor time that watching took in the process where it took most.
    watch_seconds: float
    # What a trial would have done to files.
    dropped_writes: tuple[DroppedWrite, ...] = ()
    slight: tuple[Slight, ...] = ()
    # The bytes a step, if a limit was given.
    max_growth: int | None = None

    @property
    def is_doubted_only_for_one_pass(self) -> bool:
        return self.doubts == (ONE_PASS,)

    def exceeds(self, max_growth: float) -> bool:
        rates = [it.bytes_per_step for it in self.leaks] + [it.bytes_per_step for it in self.unexplained]
        # A bound that cannot fit ends the run, however slowly it is approached.
        return max(rates, default=0) > max_growth or any(leak.fits is False for leak in self.leaks)
