"""Each place where a loop adds to something that outlives its rounds.

There is one question: does what a cell has at the end of a round reach what it had at the start? If so,
whatever joins that chain stays for as long as the loop runs.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torchmemlint.analysis.flow.graphs import Chain, Graphs, held_by_whole
from torchmemlint.analysis.flow.steps import Steps, during, varies
from torchmemlint.analysis.values.base import ANY, REST, Cell, Guard, Loop, Site, Value
from torchmemlint.analysis.values.data import (
    Alias,
    Carried,
    Choice,
    Const,
    Counter,
    Member,
    Plain,
    Tensor,
    Test,
    integer,
)
from torchmemlint.analysis.values.entries import SHORT_WINDOW, Addition, Window
from torchmemlint.analysis.values.objects import Network
from torchmemlint.analysis.values.trace import Drop, Store, Trace
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.project.work import reachable

_EACH_ROUND = ("each round",)


class Reset(NamedTuple):
    """Some rounds start a chain afresh."""

    # Of the condition that picks them.
    key: Hashable
    # What takes the chain's place, as far as that is known.
    others: Sequence[Value] = ()


@dataclass(eq=False)
class Keep:
    site: Site
    loop: Loop
    # What joins the chain.
    value: Value
    # The container or tensor that is added to; for a total, what the round leaves in the cell.
    holder: Value
    carried: Carried
    chain: Chain
    # The variable or attribute that is assigned, or else the addition.
    cell: Cell | None = None
    addition: Addition | None = None
    # It is the total's first value. If that has a graph, so has each later one, whatever is added.
    is_seed: bool = False
    resets: list[Reset] = field(default_factory=list)

    @property
    def owners(self) -> list[Value]:
        """The object that has the cell or the entry, and those that it is a part of."""
        owner = (self.cell or self.carried.cell).owner
        return list(owner.homes()) if isinstance(owner, Value) else []

    @property
    def module(self) -> Network | None:
        """The module whose own state it is."""
        return next((each for each in self.owners if isinstance(each, Network)), None)

    @property
    def in_place(self) -> str:
        """For a tensor that is written into, the method or `[]`."""
        return self.addition.in_place if self.addition else ""

    @property
    def is_entry(self) -> bool:
        """It is one more entry of a container."""
        return self.addition is not None and not self.in_place

    @property
    def link(self) -> Value:
        """What stands for it on the chain."""
        is_added_now = self.addition is not None and self.site.time <= self.addition.born
        return self.addition if self.addition and is_added_now else self.value

    def attribute_of(self, instance: Value) -> str:
        """The attribute through which that object holds it, if any."""
        if self.cell and self.cell.owner is instance:
            return str(self.cell.key)
        owners = self.owners
        cells = instance.cells.values() if instance in owners else ()
        return next((str(cell.key) for cell in cells if cell.value and cell.value.subject in owners), "")


def keeps_in(trace: Trace, graphs: Graphs, steps: Steps) -> list[Keep]:
    """Each such place, once for each loop that it accumulates in, from the innermost outwards."""
    found: list[Keep] = []
    for store in trace.stores:
        loops = store.site.loops() if store.site.time > 0 else ()
        found += filter(None, (_by_store(graphs, steps, store, loop) for loop in loops))
    for loop in trace.loops[::-1]:
        found += _by_additions(trace, graphs, steps, loop)
    for keep in found:
        keep.resets = [*_choices_on(keep.chain), *_drops_of(trace, keep)]
    found = [each for each in found if not _is_bounded(trace, each)]
    return sorted([*found, *(seed for keep in found for seed in _seeds(trace, keep))], key=_order)


def _choices_on(chain: Chain) -> Iterator[Reset]:
    for choice in chain:
        if isinstance(choice, Choice) and not chain.issuperset(choice.parents):
            yield Reset(choice.key, [each for each in choice.parents if each not in chain])


def _drops_of(trace: Trace, keep: Keep) -> Iterator[Reset]:
    """Each time that a round drops an entry which may be the cell, or an object that has it."""
    cell = keep.carried.cell
    owners = list(cell.owner.homes()) if isinstance(cell.owner, Value) else []
    keys = (each.key if isinstance(each, Member) else each.slot for each in owners)
    slots = dict(zip(owners, [cell.key, *keys], strict=False))
    for drop in during(trace.drops, keep.loop) if owners else ():
        if not _may_hit(drop, slots.get(drop.holder, REST)):
            continue
        decided = keep.site.context.decided
        guards = drop.site.context.guards[len(keep.loop.guards) :]
        own = [each for each in guards if not each.is_folded and decided.get(each.key) != each.truth]
        if not any(_is_first_use(trace, each) for each in own if not each.is_implied):
            yield from (Reset(each.key) for each in own)
        if not own and not _is_put_back(trace, drop, keep):
            yield Reset(_EACH_ROUND)


def _may_hit(drop: Drop, slot: Hashable) -> bool:
    """An unknown key may be any other."""
    return slot is not REST and (drop.key in (None, ANY, slot) or not isinstance(slot, str | int))


def _is_first_use(trace: Trace, guard: Guard) -> bool:
    """It holds only while there is no entry."""
    match trace.tests.get(guard.key):
        case Test(kind="in"):
            return not guard.truth
    return guard.truth if picks_first_round(guard.key) else isinstance(guard.key, ast.Try)


def _is_put_back(trace: Trace, drop: Drop, keep: Keep) -> bool:
    """As in `totals[key] = totals.pop(key) + loss`."""
    is_taken = isinstance(drop.site.node, ast.Call) and isinstance(drop.site.statement, ast.Assign)
    stores = (each for each in during(trace.stores, keep.loop) if each.cell.owner is drop.holder)
    return is_taken and any(each.site.time > drop.site.time for each in stores)


def _order(keep: Keep) -> tuple[bool, int]:
    """The first keep to show a graph is blamed for it."""
    return (True, keep.addition.born) if keep.addition else (False, keep.site.time)


def _by_store(graphs: Graphs, steps: Steps, store: Store, loop: Loop) -> Keep | None:
    carried = loop.carried.get(store.cell)
    if not isinstance(carried, Carried) or carried.next is None or not steps.kind(loop):
        return None
    chain = graphs.carrying(loop.left_behind.get(carried.next, carried.next), carried)
    value = loop.left_behind.get(store.value, store.value)
    if value not in chain and not any(map(_is_joined, (value, *value.parents))):
        return None
    assignment = store.whole or store
    return Keep(store.site, loop, value, assignment.value, carried, chain, assignment.cell)


def _seeds(trace: Trace, keep: Keep) -> Iterator[Keep]:
    """As `loss` is in `mean = loss if mean is None else ...`."""
    chain = keep.chain
    is_a_total = keep.addition is None and keep.value in chain and chain.is_computed
    if not is_a_total or chain.is_recurrent or chain.is_joined:
        return
    for key, others in keep.resets:
        for value in (each for each in others if not isinstance(each, Const | Plain)):
            stores = [each for each in trace.stores if each.cell is keep.cell and each.value is value]
            site = stores[0].site if stores else keep.site
            conditions = [guard.key for guard in site.conditions(keep.loop)] if stores else []
            if any(map(picks_first_round, (key, *conditions))):
                yield replace(keep, site=site, value=value, is_seed=True)


def picks_first_round(condition: Hashable) -> bool:
    match condition:
        case ("none" | "hasattr", *_) | ("==", Counter() | Carried(), "0"):
            return True
    return False


def _is_joined(value: Value) -> bool:
    return isinstance(value, Tensor) and value.effect is Effect.JOINS


def _by_additions(trace: Trace, graphs: Graphs, steps: Steps, loop: Loop) -> Iterator[Keep]:
    for carried in loop.carried.values() if loop.start > 0 and steps.kind(loop) else ():
        assert isinstance(carried, Carried)
        if carried.next is None or carried.next is carried:
            continue
        chain = graphs.carrying(loop.left_behind.get(carried.next, carried.next), carried)
        on_chain = [each for each in chain if isinstance(each, Addition)]
        for each in sorted(reachable(on_chain, _added_before), key=lambda each: each.born):
            is_new_entry = each.key is None or varies(each.key, loop)
            if each.born > loop.start and (is_new_entry or each.value in chain):
                for place in (*_filled_later(trace, each), each):
                    yield Keep(place.site, loop, place.kept, each.holder, carried, chain, addition=place)


def _filled_later(trace: Trace, addition: Addition) -> Iterator[Addition]:
    """What the round puts into an object after adding it. That is where it is kept."""
    if addition.kept is addition.value or not addition.entry.is_object:
        return
    held = set(reachable([addition.kept], held_by_whole))
    owners = {each.via for each in held if isinstance(each, Alias)}
    for store in trace.outer_stores:
        if store.site.time > addition.born and store.cell.owner in owners and store.value in held:
            filling = copy(addition)
            filling.site, filling.value, filling.kept = store.site, store.value, store.value
            yield filling


def _added_before(addition: Addition) -> list[Addition]:
    return [addition.earlier] if isinstance(addition.earlier, Addition) else []


def _is_bounded(trace: Trace, keep: Keep) -> bool:
    """It happens in one round only, or entries are dropped as they come, or it starts afresh soon."""
    if any(
        _picks_few_rounds(trace.tests.get(guard.key), guard.truth, keep)
        for guard in keep.site.conditions(keep.loop)
    ):
        return True
    if keep.is_entry and _is_made_afresh(trace, keep):
        return True
    for key, others in keep.resets:
        test = trace.tests.get(key)
        if key is _EACH_ROUND or (test and test.period and test.period <= SHORT_WINDOW):
            return True
        if any(isinstance(each, Window) for each in others) or _starts_an_inner_loop(key, keep.loop):
            return True
    return False


def _is_made_afresh(trace: Trace, keep: Keep) -> bool:
    """Only some rounds assign a new container, but each that adds to it has just done so."""
    # One that an outer loop assigns lasts through all rounds of this one.
    if keep.holder.site.time < keep.loop.start:
        return False
    guards, decided = trace.remade.get(keep.holder), keep.site.context.decided
    if guards is None or not all(each.is_folded or decided.get(each.key) == each.truth for each in guards):
        return False
    return not any(each.entry is keep.holder for each in during(trace.additions, keep.loop))


def _starts_an_inner_loop(condition: Hashable, loop: Loop) -> bool:
    """It holds once in each round, as `position == 0` does."""
    match condition:
        case ("==", Counter(loop=inner), "0"):
            return inner.start > loop.start and inner.feeds is None
    return False


def _picks_few_rounds(test: Value | None, truth: bool, keep: Keep) -> bool:
    """As `step == 0`, `len(kept) < 3` and `not kept` do."""
    if isinstance(test, Test) and test.kind == ("all" if truth else "any"):
        return any(_picks_few_rounds(each, truth, keep) for each in test.parents)
    if isinstance(test, Test) and test.kind == "not":
        return _picks_few_rounds(test.parents[0], not truth, keep)
    if keep.addition and test is keep.holder:
        return not truth
    if not isinstance(test, Test) or not test.sign or (limit := integer(test.parents[1])) is None:
        return False
    match test.parents[0]:
        case Plain(name="len", parents=[measured]) if measured.subject is not keep.holder:
            return False
        case Plain(name="len"):
            pass
        case Counter() | Carried() as count if varies(count, keep.loop):
            pass
        case _:
            return False
    if test.sign == "==":
        return truth
    is_below = truth == (test.sign in ("Lt", "LtE"))
    return is_below and limit <= SHORT_WINDOW
