"""What happened while one entry point was followed: the record that judgements and rules read."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from torchmemlint.flow.sites import Frame, Loop, Site
from torchmemlint.flow.values import Cell, Place, Value
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax.outline import Block

# A "slot" is a container's; a "write" goes into a tensor.
KeepKind = Literal["append", "slot", "write", "accumulate"]


@dataclass(eq=False)
class Store:
    """A cell that a loop carries is given a new value."""

    site: Site
    target: n.Expr
    cell: Cell
    old: Value
    value: Value


@dataclass(eq=False)
class Keep:
    """A value is added to a container, or written into a tensor, beside what that already holds."""

    site: Site
    target: n.Expr | None
    holder: Value
    value: Value
    how: KeepKind
    # For a slot: the start of the loop whose steps its key counts.
    counts: int = 0


@dataclass(eq=False)
class Release:
    """A container is emptied or replaced, or with `partly` loses some entries."""

    site: Site
    container: Value
    partly: bool = False


@dataclass(eq=False)
class Backward:
    site: Site
    root: Value
    # The pass frees the activations that it visits.
    frees: bool
    # "backward" fills `.grad`; "grad" is autograd.grad; "maybe" is anything else that may want the graph.
    how: Literal["backward", "grad", "maybe"]
    keywords: dict[str, Value] = field(default_factory=dict)


@dataclass(eq=False)
class Escape:
    """A value goes where the analysis cannot follow."""

    site: Site
    value: Value
    how: Literal["call", "return", "outlives"]


@dataclass(eq=False)
class Forward:
    """A call of a module, from outside any other module."""

    site: Site
    module: Value
    inputs: list[Value]
    in_eval: bool
    # The values that the call made.
    made: list[Value]


@dataclass(eq=False)
class Move:
    site: Site
    value: Value
    result: Value
    target: Value | None
    place: Place


@dataclass(eq=False)
class Operation:
    """A call that some rule watches, by `name`."""

    site: Site
    name: str
    result: Value
    receiver: Value | None = None
    args: list[Value] = field(default_factory=list)
    keywords: dict[str, Value] = field(default_factory=dict)


@dataclass(eq=False)
class Trace:
    values: list[Value] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    keeps: list[Keep] = field(default_factory=list)
    releases: list[Release] = field(default_factory=list)
    backwards: list[Backward] = field(default_factory=list)
    escapes: list[Escape] = field(default_factory=list)
    forwards: list[Forward] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    operations: dict[str, list[Operation]] = field(default_factory=dict)
    # The functions of the checked file that were followed.
    entered: frozenset[Block] = frozenset()
    # What each function of the checked file returned.
    returns: list[tuple[Frame, Value]] = field(default_factory=list)
    # When each cell that held a loaded checkpoint was bound, and to what.
    bindings: dict[Cell, list[tuple[int, Value | None]]] = field(default_factory=dict)

    def named(self, name: str) -> list[Operation]:
        return self.operations.get(name, [])


Event = TypeVar("Event", Backward, Escape, Forward, Move, Operation)


def between(events: list[Event], start: int, end: int) -> list[Event]:
    """Those of a trace's `events` that happened from `start` to `end`."""
    first = bisect_left(events, start, key=lambda event: event.site.time)
    return events[first : bisect_right(events, end, key=lambda event: event.site.time)]
