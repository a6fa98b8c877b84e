"""Finds tensors that are rebuilt at each step from themselves and one more piece."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torchmemlint.flow.need import Fate, Need, shared_name
from torchmemlint.flow.reach import Reach
from torchmemlint.flow.roles import Role, Roles
from torchmemlint.flow.trace import Store, Trace
from torchmemlint.flow.values import Kind, Link, Loop, Op, Value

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


def find_growth(trace: Trace, reach: Reach, roles: Roles, need: Need) -> Iterator[Growth]:
    for store in trace.stores:
        joined = next((value for value in _wholes(store.value) if value.op is Op.CONCAT), None)
        if joined is None or not joined.parents or joined in _wholes(store.old) or joined.called == "stack":
            continue
        members = joined.parents[0].parents[1:] if joined.parents[0].op is Op.BUNDLE else ()
        for loop in roles.steps(store.site.context):
            carry = loop.carries.get(store.cell)
            pieces = [member for member in members if carry not in _wholes(member)]
            if carry is None or carry.successor is None or not 0 < len(pieces) < len(members):
                continue
            if (
                joined not in _wholes(carry.successor)
                or joined in reach.first_need
                or _is_read(carry, joined, loop, reach)
            ):
                break
            seed = next((value for value in _wholes(carry) if value.op not in _WHOLE), None)
            source, fate = pieces[0].source, None
            if source and need.is_fresh(source, loop) and store.value.carries & carry.bit:
                fate = need.fate(
                    joined,
                    shared_name(store.target, store.site.frame),
                    source,
                    loop,
                    store.site,
                    is_chain=False,
                )
            may_be_needed = (
                fate is None
                and (source or pieces[0].doubt)
                and joined.link is not Link.DATA
                and reach.escapes(joined)
            )
            is_seeded_empty = seed is not None and seed.shape is not None and 0 in seed.shape
            role = roles[loop]
            if role in (Role.LOADER, Role.TRAINING) or (
                role is not Role.FORWARD
                and not may_be_needed
                and (is_seeded_empty or fate or role is Role.BATCHES)
            ):
                if loop not in roles.around_batches or role is not Role.OTHER:
                    yield Growth(store, joined, pieces[0], seed, loop, fate)
                    break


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
            elif user.kind is not Kind.PLAIN and user.called != "compare":
                return True
    return False


def _rejoins(joined: Value, carry: Value) -> bool:
    return carry.successor is not None and joined in _wholes(carry.successor)
