"""Finds tensors that are rebuilt at each step from themselves and one more piece."""

from __future__ import annotations

from dataclasses import dataclass

from torchmemlint.flow.need import Fate, Need, shared_name
from torchmemlint.flow.reach import Reach
from torchmemlint.flow.roles import Role, Roles
from torchmemlint.flow.sites import Loop
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.trace import Store
from torchmemlint.flow.values import Value

_MAX_SEARCH = 200
_READS_ALL = ("tolist", "numpy")
_WHOLE = (Op.JOIN, Op.CONVERT, Op.DETACH, Op.CARRY)


@dataclass(eq=False)
class Growth:
    store: Store
    joined: Value
    piece: Value
    # What the variable held before the first step.
    seed: Value | None
    loop: Loop
    # None if the pieces are not known to carry a graph.
    fate: Fate | None


def _wholes(value: Value) -> list[Value]:
    """`value` and whatever it is an unchanged copy of."""
    found = [value]
    for each in found:
        if each.op in _WHOLE and len(found) < 50:
            found += [parent for parent in each.parents if parent not in found]
    return found


class GrowthFinder:
    def __init__(self, reach: Reach, roles: Roles, need: Need) -> None:
        self._reach = reach
        self._roles = roles
        self._need = need

    def at(self, store: Store) -> Growth | None:
        joined = next((value for value in _wholes(store.value) if value.op is Op.CONCAT), None)
        if joined is None or not joined.parents or joined in _wholes(store.old) or joined.called == "stack":
            return None
        members = joined.parents[0].parents[1:] if joined.parents[0].op is Op.BUNDLE else ()
        for loop in self._roles.steps(store.site.context):
            carry = loop.carries.get(store.cell)
            pieces = [member for member in members if carry not in _wholes(member)]
            if carry is None or not 0 < len(pieces) < len(members):
                continue
            if not _rejoins(joined, carry) or joined in self._reach.first_need:
                return None
            if _is_read(carry, joined, loop, self._reach):
                return None
            seed = next((value for value in _wholes(carry) if value.op not in _WHOLE), None)
            growth = Growth(store, joined, pieces[0], seed, loop, None)
            source = growth.piece.source
            if source and self._need.is_fresh(source, loop) and store.value.carries & carry.bit:
                name = shared_name(store.target, store.site.frame)
                growth.fate = self._need.fate(joined, name, source, loop, store.site, is_chain=False)
            if self._is_worth_reporting(growth):
                return growth
        return None

    def _is_worth_reporting(self, growth: Growth) -> bool:
        """Outside a loop over data, a `cat` may join a few images, or the time steps of one sequence."""
        role, piece, joined = self._roles[growth.loop], growth.piece, growth.joined
        if role in (Role.LOADER, Role.TRAINING):
            return True
        if role is Role.FORWARD or (role is Role.OTHER and growth.loop in self._roles.around_batches):
            return False
        may_have_graph = (
            piece.source or piece.doubt or _is_from_argument(piece)
        ) and joined.link is not Link.DATA
        if growth.fate is None and may_have_graph and self._reach.escapes(joined):
            return False
        is_seeded_empty = growth.seed is not None and 0 in (growth.seed.shape or ())
        return is_seeded_empty or growth.fate is not None or role is Role.BATCHES


def _is_from_argument(piece: Value) -> bool:
    """It is computed, graph and all, from something that was passed in before the loop."""
    pending, seen = [piece], {piece}
    while pending and len(seen) < _MAX_SEARCH:
        value = pending.pop()
        if value.op is Op.INPUT and value.kind in (Kind.UNKNOWN, Kind.TENSOR) and not value.parents:
            return True
        if value.link is Link.GRAPH and value.op is not Op.ITEM:
            fresh = [parent for parent in value.parents if parent not in seen]
            seen.update(fresh)
            pending += fresh
    return False


def _is_read(carry: Value, joined: Value, loop: Loop, reach: Reach) -> bool:
    """Something in the loop computes with the joined tensor, as an autoregressive model does."""
    pending, seen = [carry, joined], {carry, joined}
    while pending:
        for user in reach.users.get(pending.pop(), []):
            if user in seen or not loop.spans(user.born):
                continue
            seen.add(user)
            if user.op in (*_WHOLE, Op.BUNDLE) or (user.op is Op.CONCAT and _rejoins(user, carry)):
                pending.append(user)
            elif user.called in _READS_ALL or (user.kind is not Kind.PLAIN and user.called != "compare"):
                return True
    return False


def _rejoins(joined: Value, carry: Value) -> bool:
    return carry.successor is not None and joined in _wholes(carry.successor)
