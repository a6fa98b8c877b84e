"""Bringing together what different paths through the code have produced."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torchmemlint.flow.machine import Changes, Machine
from torchmemlint.flow.sites import Guard
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.values import DATA_KINDS, UNSET, Value


def either(m: Machine, options: Sequence[Value], guard: object = None) -> Value:
    """A value that is one of `options`. With a `guard`, the first if that holds and else the second."""
    if len(options) == 1:
        return options[0]
    distinct = list(dict.fromkeys(options))
    first = distinct[0]
    if len(distinct) == 1 or (first.const is not UNSET and all(_same_constant(first, o) for o in distinct)):
        return first
    # An unknown function that is applied only if one was given is not there to cut the graph.
    is_optional = isinstance(guard, tuple) and guard[0] == "is None" and guard[1] not in distinct
    link = Link.OPAQUE if len(distinct) <= 4 and _one_cuts_another(distinct, is_optional) else Link.GRAPH
    value = m.make(Kind.UNKNOWN, Op.JOIN, distinct, link)
    value.guard = guard if len(distinct) == 2 else None
    real = [option for option in distinct if not option.is_none] or distinct
    identity, kinds = real[0].identity, {option.identity.kind for option in real}
    if all(option.identity is identity for option in real) and identity.kind is not Kind.PLAIN:
        value.identity = identity
    if len(kinds) == 1 and (len(real) == len(distinct) or Kind.TENSOR not in kinds):
        value.kind = identity.kind
    elif len(shaped := kinds - {Kind.UNKNOWN}) == 1 and not shaped & set(DATA_KINDS):
        (value.kind,) = shaped
    places = {option.place for option in real}
    # A device that is a GPU where there is one counts as a GPU; a tensor that may have left it does not.
    is_on_device = "device" in places and ("host" not in places or value.kind is Kind.PLAIN)
    value.place = "device" if is_on_device else places.pop() if len(places) == 1 else None
    value.counts = max(option.counts for option in distinct)
    if isinstance(guard, tuple) and guard[0] == "is None" and guard[1].op is Op.CARRY:
        first.initialises |= guard[1].carries
    value.is_volatile, value.is_taken = first.is_volatile, any(option.is_taken for option in distinct)
    value.is_wide = all(option.is_wide for option in real)
    if value.kind in DATA_KINDS and (named := next((option for option in real if option.title), None)):
        value.name, value.type_name = named.name, named.type_name
    value.over = next((option.over for option in real if option.over != "anything"), "anything")
    if isinstance(guard, tuple) and guard[0] == "is None" and guard[1] is first and len(distinct) == 2:
        # On the first path it is None, which holds no graph.
        value.carries, value.resets = distinct[1].carries, distinct[1].resets
    elif value.carries:
        _note_breaks_in_chains(value, distinct)
    return value


def _same_constant(one: Value, other: Value) -> bool:
    return type(one.const) is type(other.const) and one.const == other.const


def _one_cuts_another(options: list[Value], is_optional: bool) -> bool:
    """As in `if flag: x = x.detach()`, after which `x` cannot be said to carry a graph."""
    for option in options:
        is_cut = False
        for _ in range(5):
            if not option.parents or option.op in (Op.JOIN, Op.CARRY):
                break
            is_cut |= option.link is Link.DATA or (option.link is Link.OPAQUE and not is_optional)
            option = option.parents[0]
            if is_cut and option in options and option.kind is not Kind.PLAIN:
                return True
    return False


def _note_breaks_in_chains(value: Value, options: list[Value]) -> None:
    for option in options:
        lacking = value.carries & ~option.carries
        # A path that derives from a carry without its graph has detached it.
        value.carries &= ~(lacking & option.touches) if option.identity.kind is not Kind.PLAIN else -1
        value.resets |= lacking & ~option.initialises


def merge(m: Machine, states: list[Changes], guard: object = None) -> None:
    """Continue from all of `states`, each given as its changes to the current one."""
    m.reachable = bool(states)
    for cell in dict.fromkeys(cell for state in states for cell in state):
        loop = m.context.loop
        unchanged = None
        if any(cell not in state for state in states) and (cell.value or (loop and cell in loop.carries)):
            unchanged = m.read(cell)
        options = [state.get(cell, unchanged) for state in states]
        bound = [option for option in options if option]
        m.write(cell, either(m, bound, guard if len(bound) == 2 else None) if bound else None)


def branch(m: Machine, paths: Sequence[tuple[Guard, Callable[[], object]]]) -> None:
    """Follow each path from the current state, under its guard, and then merge them."""
    context, mark = m.context, len(m.journal)
    states, survivors, modes = [], [], set()
    for guard, follow in paths:
        m.reachable = True
        with m.within(context._replace(guards=(*context.guards, guard))):
            follow()
            grad = m.context.grad
        if m.reachable:
            modes.add(grad)
            states.append(m.changes_since(mark))
            survivors.append(guard)
        m.undo_to(mark)
    if len(survivors) == 2 and survivors[0].key == survivors[1].key:
        merge(m, states if survivors[0].holds else states[::-1], survivors[0].key)
    else:
        merge(m, states)
    if len(survivors) == 1 < len(paths) and len(context.guards) < 32:
        m.context = context._replace(guards=(*context.guards, survivors[0]._replace(implied=True)))
    if modes and modes != {context.grad} and not (len(survivors) > 1 and survivors[0].key is m.training):
        m.context = m.context._replace(grad=modes.pop() if len(modes) == 1 else None)
