"""Finds totals, containers and states that take a new graph at each step and do not need it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from torchmemlint.flow.need import Fate, Need, shared_name
from torchmemlint.flow.roles import Role, Roles
from torchmemlint.flow.sites import Loop, Site, call_stack
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.trace import Keep, Release, Store, Trace
from torchmemlint.flow.values import Value
from torchmemlint.syntax import nodes as n

_MAX_SEARCH = 2000
# A deque this short is a window, not a history.
_SHORT_WINDOW = 16
_COMBINES = (Op.SUM, Op.SCALE, Op.COMPUTE, Op.CONCAT, Op.FORWARD, Op.REDUCE, Op.LOSS)


@dataclass(eq=False)
class Leak:
    kind: Literal["total", "container", "state"]
    # Where the graph is stored, and where it is reported: the call that hands it over, if there is one.
    stored: Site
    place: Site
    target: n.Expr | None
    holder: Value
    source: Value
    loop: Loop
    fate: Fate
    # The carry of the holder's cell, if the holder is rebuilt from its previous value.
    carry: Value | None = None
    is_recurrent: bool = False


@dataclass
class _Recipe:
    """How a cell's new value is made from its old one."""

    source: Value | None = None
    combines: bool = False
    decays: bool = False
    joins: bool = False
    is_recurrent: bool = False


def place_of(stored: Site, born: int, loop: Loop) -> Site:
    """The innermost of `stored` and its callers that was running when the value was made."""
    stack = call_stack(stored)
    return next(
        (
            site
            for site in stack
            if site.frame.start <= born or site.frame.is_hook or site.frame is loop.frame
        ),
        stack[-1],
    )


def _leads_to(carry: Value, stored: Value) -> bool:
    """The next step starts from what was stored, and not only from what came before it."""
    wanted = stored.parents[0] if stored.op is Op.BUNDLE else stored
    pending, seen = [carry.successor or carry], set[Value]()
    while pending and len(seen) < _MAX_SEARCH:
        value = pending.pop()
        if value is wanted:
            return True
        if value not in seen and value.born >= wanted.born and value.link is Link.GRAPH:
            seen.add(value)
            pending += [parent for parent in value.parents if parent.carries & carry.bit or parent is wanted]
    return bool(pending)


def _name_of(store: Store) -> str:
    is_attribute = store.cell.owner is not None and store.cell.name in (store.cell.owner.fields or {})
    return f".{store.cell.name}" if is_attribute else shared_name(store.target, store.site.frame)


class LeakFinder:
    def __init__(self, trace: Trace, roles: Roles, need: Need) -> None:
        self._trace = trace
        self._roles = roles
        self._need = need

    def find(self) -> Iterator[Leak]:
        states: set[Value] = set()
        for store in self._trace.stores:
            leak = self._chain(store) if store.value.carries else None
            if leak and leak.carry and leak.carry not in states:
                if leak.is_recurrent:
                    states.add(leak.carry)
                yield leak
        for keep in self._trace.keeps:
            if keep.value.source and not keep.value.severed and (leak := self._kept(keep)):
                yield leak

    def _chain(self, store: Store) -> Leak | None:
        value, name = store.value, _name_of(store)
        for loop in self._roles.steps(store.site.context):
            carry = loop.carries.get(store.cell)
            if not (carry and carry.successor and value.carries & carry.successor.carries & carry.bit):
                continue
            if (
                carry.severed
                or value.severed
                or any(parent.severed for parent in value.parents[:1] if value.op is Op.BUNDLE)
            ):
                return None
            recipe = self._recipe(store, carry, loop)
            if not (recipe.source and recipe.combines and _leads_to(carry, value)):
                continue
            is_reset = bool(carry.successor.resets & carry.bit)
            fate = self._need.fate(value, name, recipe.source, loop, store.site, is_chain=True)
            if fate is None or (is_reset and fate in (Fate.RAISES, Fate.RETAINED, Fate.UNSEEN)):
                continue
            if loop.over == "calls" and self._is_left_to_callers(store, carry, recipe, loop):
                continue
            on_module = store.cell.owner is not None and store.site.frame.in_forward
            is_state = recipe.is_recurrent or on_module
            place = store.site if is_state else place_of(store.site, recipe.source.born, loop)
            kind: Literal["total", "container", "state"] = (
                "state" if is_state else "container" if recipe.joins else "total"
            )
            return Leak(
                kind,
                store.site,
                place,
                store.target,
                value,
                recipe.source,
                loop,
                fate,
                carry,
                recipe.is_recurrent,
            )
        return None

    def _is_left_to_callers(self, store: Store, carry: Value, recipe: _Recipe, loop: Loop) -> bool:
        name = _name_of(store)
        if self._roles[loop] is Role.FORWARD:
            # A plain sum is there to be collected and cleared from outside; a window may hold raw inputs.
            is_buffer = any(entry.type_name == "buffer" for entry in carry.parents)
            return not (recipe.is_recurrent or ((recipe.decays or is_buffer) and not recipe.joins))
        if recipe.is_recurrent and loop.hook is None:
            return self._need.is_reset_elsewhere(name, store.site)
        return self._need.is_released_each_step(name)

    def _recipe(self, store: Store, carry: Value, loop: Loop) -> _Recipe:
        recipe = _Recipe()
        pending, seen = [store.value], {store.old, carry}
        while pending and len(seen) < _MAX_SEARCH:
            value = pending.pop()
            if value in seen:
                continue
            seen.add(value)
            is_chained = bool(value.carries & carry.bit)
            is_new = not is_chained or (
                value.makes_graph and (value.op is Op.FORWARD or value.made_by is not None)
            )
            if is_new and self._need.is_fresh(value.source, loop) and not recipe.source:
                recipe.source = value.source
            if is_chained and value.link is Link.GRAPH and value.op is not Op.CARRY:
                frame = value.site.frame
                in_module = frame.in_forward and not store.site.frame.in_forward
                recipe.is_recurrent |= value.op is Op.FORWARD or (in_module and value.op in _COMBINES)
                recipe.combines |= value.op in _COMBINES
                recipe.decays |= value.op in (Op.SCALE, Op.COMPUTE)
                recipe.joins |= value.op is Op.CONCAT
                pending += value.parents
        return recipe

    def _kept(self, keep: Keep) -> Leak | None:
        source, holder = keep.value.source, keep.holder.identity
        name = shared_name(keep.target, keep.site.frame)
        in_tensor = keep.how == "write" or holder.kind is Kind.TENSOR or keep.holder.op is Op.CARRY
        for loop in self.accumulating_loops(keep):
            if source is None or not self._need.is_fresh(source, loop):
                continue
            is_chain = keep.how == "accumulate" or (in_tensor and self._roles[loop] is not Role.FORWARD)
            fate = self._need.fate(holder, name, source, loop, keep.site, is_chain and in_tensor)
            if fate is None or (loop.over == "calls" and self._need.is_released_each_step(name)):
                continue
            if (
                in_tensor
                and keep.site.frame.in_forward
                and holder.born < keep.site.frame.start
                and keep.how == "accumulate"
            ):
                own = next((site for site in call_stack(keep.site) if site.frame.receiver), keep.site)
                return Leak("state", keep.site, own, keep.target, holder, source, loop, fate)
            place = place_of(keep.site, source.born, loop)
            kind: Literal["total", "container"] = "total" if keep.how == "accumulate" else "container"
            return Leak(kind, keep.site, place, keep.target, holder, source, loop, fate)
        return None

    def accumulating_loops(self, keep: Keep) -> Iterator[Loop]:
        """The steps, innermost first, across which the holder goes on collecting."""
        holder = keep.holder.identity
        if holder.severed or (holder.capacity is not None and holder.capacity <= _SHORT_WINDOW):
            return
        for loop in self._roles.steps(keep.site.context):
            if holder.born >= loop.start or self._is_released(keep, loop):
                return
            if keep.how != "slot" or keep.counts == loop.start:
                yield loop

    @cached_property
    def _releases(self) -> dict[Value, list[Release]]:
        releases: dict[Value, list[Release]] = {}
        for release in self._trace.releases:
            releases.setdefault(release.container, []).append(release)
        return releases

    def _is_released(self, keep: Keep, loop: Loop) -> bool:
        carry: Value | None = keep.holder
        while carry and carry.op is Op.CARRY:
            if carry.successor and loop.spans(carry.born) and not carry.successor.carries & carry.bit:
                return True
            carry = carry.parents[0] if carry.parents else None
        guards = keep.site.context.guards
        return any(
            release.partly or all(guard.implied or guard in guards for guard in release.site.context.guards)
            for release in self._releases.get(keep.holder.identity, [])
            if loop.spans(release.site.time)
        )
