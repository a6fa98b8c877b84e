"""What an object reaches at one moment, as a value that later changes to the heap leave alone."""

from __future__ import annotations

import ast

from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.values.base import ALWAYS, Cell, Frame, Value
from torchmemlint.analysis.values.data import Alias, Choice, Const, either, leaves
from torchmemlint.analysis.values.entries import Entries
from torchmemlint.analysis.values.objects import Container, Function, Instance, Lazy, Partial, Stream
from torchmemlint.project.work import spend

# Any depth would make each use of a long chain of objects cost all of it.
_DEPTH = 12


def view(m: Machine, value: Value, node: ast.AST, with_closures: bool = False) -> Value:
    if not value.is_object and value.leaves is None:
        return value
    return Viewer(m, node, with_closures).of(value)


class Viewer:
    """What several paths lead to is looked into once, and its view is shared among them."""

    def __init__(self, m: Machine, node: ast.AST, with_closures: bool, since: int = ALWAYS - 1) -> None:
        self._m = m
        self._node = node
        self._with_closures = with_closures
        # What was made before this time is not looked into.
        self._since = since
        self.views: dict[Value, Value] = {}

    def of(self, value: Value, depth: int = _DEPTH) -> Value:
        spend()
        if value not in self.views:
            self.views[value] = value
            self.views[value] = self._look_into(value, depth - 1) if depth else value
        return self.views[value]

    def _look_into(self, value: Value, depth: int) -> Value:
        m = self._m
        if type(value) is Function and self._with_closures:
            return self._of_function(value, depth)
        if value.born <= self._since:
            return value
        match value:
            case Choice() | Entries() if not any(leaf.is_object for leaf in value.leaves):
                return value
            case Choice() if self._since > ALWAYS:
                return either(m.here(self._node), [self.of(each, depth) for each in value.parents], value.key)
            case Choice() | Entries():
                return m.join([self.of(leaf, depth) for leaf in value.leaves], self._node)
            case Container():
                return self._whole(value, self._entries(value), depth)
            case Instance() if type(value) is Instance and not value.is_entry:
                given = value.parents if value.construct else ()
                return self._whole(value, [*given, *(cell.value for cell in value.all_cells())], depth)
            case Lazy():
                return self._whole(value, [m.some_item_of(value)], depth)
            case Partial() | Stream(kind="same" | "zip" | "enumerate") if self._with_closures:
                return self._whole(value, list(value.parents), depth)
        return value

    def _entries(self, container: Container) -> list[Value | None]:
        def read(cell: Cell) -> Value | None:
            return self._m.read(cell, lambda loop: container.is_replaced)

        rest = container.rest and read(container.rest)
        return [*map(read, list(container.cells.values())), *(leaves(rest) if rest else ())]

    def _whole(self, owner: Value, members: list[Value | None] | list[Value], depth: int) -> Alias:
        held = dict.fromkeys(self.of(each, depth) for each in members if each and type(each) is not Const)
        return Alias(self._m.here(self._node), owner, tuple(held), is_whole=True)

    def _of_function(self, function: Function, depth: int) -> Value:
        """It holds its receiver, its default arguments and the variables that it shares."""
        held = [self.of(each, depth) for each in (function.receiver, *function.defaults.values()) if each]
        frame: Frame | None = function.closure
        while frame and frame.closure and frame.start > self._since:
            cells = (frame.cells.get(name) for name in sorted(function.scope.free_names))
            variables = self._whole(function, [cell.value for cell in cells if cell], depth)
            variables.held_since = frame.start
            held.append(variables)
            frame = frame.closure
        if not held:
            return function
        whole = Alias(self._m.here(self._node), function, tuple(held), is_whole=True)
        whole.held_since = whole.born
        return whole
