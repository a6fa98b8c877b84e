"""What happened in one run of the interpreter. Each list is in the order of the run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from torchmemlint.analysis.values.base import ANY, Cell, Frame, Guard, Loop, Place, Site, Value
from torchmemlint.analysis.values.data import Arguments, Call
from torchmemlint.analysis.values.entries import Addition
from torchmemlint.project.work import Counted


@dataclass(eq=False)
class Store:
    """A cell is assigned."""

    site: Site
    cell: Cell
    value: Value
    # If the cell gets the value because its owner is replaced, the assignment that does so.
    whole: Store | None = None


@dataclass(eq=False)
class Drop:
    """A container loses some entries, or all: they are removed, or started afresh."""

    site: Site
    holder: Value
    # That of the entry, if it is a constant. None for all of them.
    key: Hashable = ANY


@dataclass(eq=False)
class Backward:
    site: Site
    root: Value
    arguments: Arguments
    # False for `autograd.grad`.
    fills_grad: bool = True


@dataclass(eq=False)
class Escape:
    """A value gets to code that was not followed."""

    site: Site
    value: Value
    call: Call | None = None


@dataclass(eq=False)
class Move:
    site: Site
    value: Value
    result: Value
    place: Place
    target: Value | None


@dataclass(eq=False)
class Operation:
    name: str
    site: Site
    arguments: Arguments
    result: Value
    receiver: Value | None = None


@dataclass
class Trace:
    frames: list[Frame] = field(default_factory=Counted)
    loops: list[Loop] = field(default_factory=Counted)
    calls: list[Call] = field(default_factory=Counted)
    # Those in a loop, to a cell that is older than the loop.
    stores: list[Store] = field(default_factory=Counted)
    # Those to anything but a function's own variables.
    outer_stores: list[Store] = field(default_factory=Counted)
    additions: list[Addition] = field(default_factory=Counted)
    drops: list[Drop] = field(default_factory=Counted)
    # Each empty object that only some rounds assign, and the conditions that pick them.
    remade: dict[Value, tuple[Guard, ...]] = field(default_factory=dict)
    backwards: list[Backward] = field(default_factory=Counted)
    escapes: list[Escape] = field(default_factory=Counted)
    # What an override, another function or a branch that this run skipped would get.
    exposures: list[Value] = field(default_factory=Counted)
    moves: list[Move] = field(default_factory=Counted)
    # Each change of a tensor or a module in place.
    mutations: list[tuple[Site, Value]] = field(default_factory=Counted)
    # The conditions that were branched on, by their keys.
    tests: dict[Hashable, Value] = field(default_factory=dict)
    # By a library function's dotted name, by `.method`, or by a word such as "build".
    operations: dict[str, list[Operation]] = field(default_factory=lambda: defaultdict(Counted))

    def named(self, *names: str) -> list[Operation]:
        return [operation for name in names for operation in self.operations.get(name, ())]
