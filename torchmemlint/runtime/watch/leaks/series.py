"""What a process records of one loop, for the parent to judge. Both sides import this file."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...census.frames import Place
from ...census.sizes import Path, Size

# oneDNN keeps a kernel for each shape that it meets, up to this many.
CACHED_KERNELS = 1024
# Up to this many numbers a step are a history of metrics, with the dicts or tuples round them.
_FEW_NUMBERS, _BYTES_ROUND_A_NUMBER = 64, 160


class Counters(NamedTuple):
    heap: float = 0
    resident: float = 0
    small_objects: float = 0
    # Over all GPUs.
    allocated: float = 0
    reserved: float = 0
    # The pages that a forked process no longer shares with its parent.
    private: float = 0
    # Outside the heap: shared memory, and the process's own mappings, Python's arenas and stacks among them.
    shared: float = 0
    anonymous: float = 0


class Balance(NamedTuple):
    """The counters at one census, beside all that it found."""

    step: int
    counters: Counters
    counted: Size
    # The elements that went into the model in that step.
    work: int = 0
    # It rises whenever the census takes in more: of the libraries' own state, or of a long container.
    reach: int = 0
    # How many sizes of batch there have been, up to one more than `CACHED_KERNELS`.
    shapes: int = 0


class Reading(NamedTuple):
    """One holder at one census."""

    size: Size
    # The objects at the path, their members, and their references to what other containers hold.
    objects: float = 0
    items: float = 0
    shared: float = 0
    # Whether nothing is left of what it held at the census before.
    fresh: bool = False
    # Whether it was too large to be walked to its end.
    cut: bool = False
    # The entries that a bounded container has, and may have.
    filled: float = 0
    limit: float = 0
    # The attributes that only some of the objects have so far.
    unset: float = 0
    # The objects that share the path with bounded containers and have no limit, and their members.
    unlimited: float = 0
    # The same of the bounded containers below it, and their bytes.
    filled_below: float = 0
    limit_below: float = 0
    unlimited_below: float = 0
    bytes_below_limits: float = 0

    @property
    def is_limited(self) -> bool:
        """One container's limit says nothing of another at its path."""
        return self.limit > 0 and not self.unlimited


Point = tuple[int, Reading]


class Release(NamedTuple):
    step: int
    length_before: float
    length_after: float


@dataclass
class Pace:
    """What is seen of a container's length between censuses."""

    length: float | None = None
    rises: int = 0
    # The step of the first of those, and the length after it.
    first_rise: tuple[int, float] = (0, 0)
    last_rise: int = 0
    # The most steps from one rise to the next, and the last such number.
    longest_gap: int = 0
    gap: int = 0
    last_seen: int = 0
    # The last few times that it lost most of its members.
    releases: list[Release] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class Facts:
    """What is known of a holder beside its sizes."""

    number: int = field(default_factory=itertools.count().__next__)
    # The classes of the objects along the path, each with its bases.
    classes: tuple[tuple[str, ...], ...] = ()
    device: str | None = None
    pace: Pace = field(default_factory=Pace)
    # The first step in which a later backward pass went through its graphs.
    used_at: int | None = None
    # Whether it is a class's list of its own instances.
    lists_instances: bool = False
    # Whether it has a limit that frees nothing, since each member keeps the one before.
    is_linked: bool = False
    # Whether it is garbage of which the collector, at the program's own pace, has freed all that was young.
    is_partly_collected: bool = False
    # "model" or "program", if that computes with all of it.
    consumer: str | None = None
    # What of autograd's holds it: "node hook" or "saved-tensor hook".
    held_by: str | None = None


@dataclass
class Series(Facts):
    """A holder that has grown, without what the holders below it have."""

    path: Path
    points: list[Point]
    # The path from the nearest instance of a class of the user's.
    owner: str | None = None
    # The number of the series whose very objects it gains.
    shares_with: int | None = None
    # Whether its lines have been traced.
    is_traced: bool = False
    kept_at: list[Place] = field(default_factory=list)
    kept_in_library: Place | None = None
    made_at: Place | None = None

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "pace": dict(vars(self.pace))}

    @classmethod
    def from_json(cls, members: dict[str, Any]) -> Series:
        pace = Pace(**members["pace"])
        pace.releases = [Release(*release) for release in pace.releases]
        points = [(step, Reading(Size(*size), *rest)) for step, (size, *rest) in members["points"]]
        return cls(**{**members, "path": tuple(members["path"]), "points": points, "pace": pace})


def balance_from_json(members: list[Any]) -> Balance:
    step, counters, counted, *rest = members
    return Balance(step, Counters(*counters), Size(*counted), *rest)


def gains_items(points: list[Point]) -> bool:
    """A number that became a tensor has gained attributes, but only once."""
    items = [reading.items for _, reading in points if reading.items]
    return bool(items) and items[-1] > items[0]


def is_hooks(path: Path, classes: tuple[tuple[str, ...], ...]) -> bool:
    """Torch keeps every kind of hook in an ordered dict of its own, under such a name."""
    return path[-1].startswith("._") and "_hooks" in path[-1] and "builtins.dict" in classes[-1]


def beyond_metrics(rate: Size) -> float:
    """Bytes a step, without a history of a few numbers and without what each weight has once."""
    is_history = rate.numbers <= _FEW_NUMBERS and rate.objects * 2 > rate.total
    metrics = min(rate.numbers * _BYTES_ROUND_A_NUMBER, rate.objects) if is_history else 0
    return rate.total - max(metrics, 0) - max(rate.per_weight, 0)
