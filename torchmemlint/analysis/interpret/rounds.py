"""What one round of a loop hands to the next.

The body runs once. An old cell that it reads gives a `Carried`, which stands for what the last round left
there. At the end, each of those learns what takes its place. Whatever then holds its own past, grows.
"""

from __future__ import annotations

from collections.abc import Hashable

from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.interpret.views import Viewer
from torchmemlint.analysis.values.base import REST, Cell, Loop, Value
from torchmemlint.analysis.values.data import Carried, Choice, Const, Result, either, leaves
from torchmemlint.analysis.values.entries import Entries
from torchmemlint.analysis.values.objects import Container, Instance, Named, Network
from torchmemlint.analysis.values.trace import Store
from torchmemlint.project.work import Counted, reachable, spend


def _is_a_row(owner: object) -> bool:
    return isinstance(owner, Container) and owner.kind != "dict"


class Round:
    """Made as the round begins."""

    def __init__(self, m: Machine, loop: Loop) -> None:
        self._m = m
        self._loop = loop
        self._marks = len(m.journal), len(m.trace.stores), len(m.trace.additions)
        self._outer_stores = len(m.trace.outer_stores)
        self._before: dict[Cell, Value | None] = {}
        self._parts: dict[tuple[Value, Hashable], Value] = {}

    def finish(self) -> None:
        m, loop = self._m, self._loop
        changes, stores, additions = self._marks
        spend(len(m.journal) - changes)
        for cell, value, _ in m.journal[changes:]:
            self._before.setdefault(cell, value)
        carried = [each for each in loop.carried.values() if isinstance(each, Carried)]
        for each in carried:
            each.next = each.cell.value
        own_stores = [each for each in m.trace.stores[stores:] if each.cell.born < loop.start]
        self._hand_over(own_stores)
        self._look_at_what_is_left(m.trace.stores[stores:])
        viewer = Viewer(m, loop.node, with_closures=True)
        for addition in m.trace.additions[additions:]:
            if addition.site.context.loop is loop:
                addition.kept = viewer.of(addition.entry)
        for each in carried:
            if each.cell.value is each:
                m.set(each.cell, each.entry, min(each.cell.written, loop.start - 1))
        self._admit_no_round()

    def _hand_over(self, stores: list[Store]) -> None:
        """An object that replaces another takes over its past, cell by cell, as in `log = log + [x]`."""
        by_cell: dict[Cell, list[Store]] = {}
        for store in stores:
            by_cell.setdefault(store.cell, []).append(store)
        for cell, own in by_cell.items():
            old = self._loop.carried.get(cell) or self._before.get(cell)
            for each in leaves(old) if old and cell.value and not self._is_older(cell.value) else ():
                assert cell.value
                self._succeed(each.subject, cell.value, own, set())

    def _is_older(self, value: Value) -> bool:
        """Such an object has a past of its own, as each layer has that a variable goes through."""
        return all(type(each) is Instance and each.born < self._loop.start for each in leaves(value))

    def _succeed(self, old: Value, new: Value, stores: list[Store], seen: set[Value]) -> None:
        is_same = old is new.subject and type(new) is not Choice
        if old in seen or is_same or isinstance(old, Network | Named):
            return
        seen.add(old)
        for cell in list(old.all_cells()):
            spend()
            carried, before = self._loop.carried.get(cell), self._before.get(cell, cell.value)
            inner = [each.subject for each in leaves(before) if each.subject.has_cells] if before else []
            if not carried and not inner:
                continue
            successor = self._part(new, cell.key, old)
            parts = [Store(e.site, cell, self._part(e.value, cell.key, old), e.whole or e) for e in stores]
            if isinstance(carried, Carried):
                carried.next = successor
                if cell.key is not REST or self._is_a_row_of_states(carried, successor):
                    self._m.trace.stores += parts
            for each in inner:
                self._succeed(each, successor, parts, seen)

    def _is_a_row_of_states(self, entries: Carried, successor: Value) -> bool:
        """No entry stays, and calls compute the new ones from them."""
        if not _is_a_row(entries.cell.owner) or entries in leaves(successor):
            return False
        stores = Counted(self._m.trace.outer_stores[self._outer_stores :])
        if any(_is_a_row(each.cell.owner) for each in stores):
            # An assignment by position does not show which of the entries it replaces.
            return False

        def made_from(value: Value) -> tuple[Value, ...]:
            return value.parents if value.born > self._loop.start else ()

        results = [each for each in reachable([successor], made_from) if isinstance(each, Result)]
        return entries in reachable(list[Value](results), made_from)

    def _part(self, whole: Value, key: Hashable, old: Value) -> Value:
        """What `whole` has at `key`. If its members are not known, any of it may be there."""
        if (whole, key) not in self._parts:
            self._parts[whole, key] = self._look_up(whole, key, old)
        return self._parts[whole, key]

    def _look_up(self, whole: Value, key: Hashable, old: Value) -> Value:
        if type(whole) is Choice and whole.born > self._loop.start:
            return either(whole.site, [self._part(each, key, old) for each in whole.parents], whole.key)
        owner = whole.subject
        if not owner.is_object and owner is not old:
            return whole
        for cell in (owner.cells.get(key), owner.rest):
            if cell and cell.value:
                return cell.value
        return Entries(self._m.here(self._loop.node))

    def _look_at_what_is_left(self, stores: list[Store]) -> None:
        """A new object hands on all that it reaches, which may be the object that it replaces."""
        m, loop = self._m, self._loop
        viewer = Viewer(m, loop.node, with_closures=True, since=loop.start)
        for cell, old in self._before.items():
            if cell.born >= loop.start or cell.value is old or cell in loop.carried:
                continue
            if old and old.is_object and not isinstance(old, Network):
                carried = Carried(m.here(loop.node), loop, cell, old)
                carried.next = cell.value
                viewer.views[old] = loop.carried[cell] = carried
        for each in loop.carried.values():
            if isinstance(each, Carried) and each.next and each.cell.key is not REST:
                loop.left_behind[each.next] = viewer.of(each.next)
        for store in stores:
            if store.cell in loop.carried:
                loop.left_behind[store.value] = viewer.of(store.value)

    def _admit_no_round(self) -> None:
        """After a loop that may not have run, a constant that it replaces or sets is only one possibility."""
        m = self._m
        for cell, old in self._before.items():
            new = cell.value
            is_named = isinstance(cell.key, str) and cell is not m.grad
            if is_named and old and new and old is not new and Const in (type(old), type(new)):
                m.set(cell, m.join([new, old], self._loop.node), m.clock)
