"""Lists, tuples and dicts, tracked per member where the keys are known."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from torchmemlint.flow.joins import either
from torchmemlint.flow.machine import Machine
from torchmemlint.flow.sites import Loop
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.values import CONTAINERS, DATA_KINDS, UNSET, Cell, Value, alternatives
from torchmemlint.knowledge.conventions import LIVE_OUTPUTS

_MAX_MEMBERS = 48
_MAX_DEPTH = 4


def new_list(m: Machine, members: Sequence[Value], type_name: str = "list") -> Value:
    return new_container(m, Kind.LIST, enumerate(members), type_name)


def new_container(m: Machine, kind: Kind, entries: Iterable[tuple[object, Value]], type_name: str) -> Value:
    container = m.make(kind)
    container.type_name, container.items, container.is_exact = type_name, {}, True
    for key, value in entries:
        if key is UNSET or len(container.items) >= _MAX_MEMBERS:
            add(m, container, value)
        else:
            set_initial(container, key, value)
    return container


def list_of(m: Machine, element: Value | None, like: Value | None = None) -> Value:
    """A list of unknown length, which runs over the same things as `like`."""
    container = new_list(m, [])
    container.is_exact = False
    if element:
        add(m, container, element)
    if like:
        container.over, container.length = like.identity.over, like.identity.length
    return container


def set_initial(container: Value, key: object, value: Value) -> Cell:
    if container.items is None:
        container.items = {}
    cell = container.items[key] = Cell(key, owner=container)
    cell.value, cell.written = value, container.born
    tie(container, value)
    return cell


def tie(holder: Value, value: Value) -> None:
    """Whatever needs `holder` needs `value` too."""
    if value.kind is not Kind.PLAIN:
        if holder.later is None:
            holder.later = []
        holder.later.append(value)


def add(m: Machine, container: Value, value: Value) -> None:
    container.is_exact, container.length = False, None
    container.newest = value
    if container.rest is None:
        container.rest = value
    elif (
        value.kind is not Kind.PLAIN
        or container.rest.kind is not Kind.PLAIN
        or container.rest.const is not UNSET
    ):
        container.rest = any_of(m, [container.rest, value])
    tie(container, value)


def any_of(m: Machine, options: list[Value]) -> Value:
    """One of a container's members. Unlike at a branch, a detached one says nothing of the others."""
    value = either(m, options)
    if value.link is Link.OPAQUE and value not in options:
        value.link, value.doubt = Link.GRAPH, 0
        value.inherit_graph()
    return value


def members(m: Machine, container: Value) -> list[Value]:
    """Everything that a container is known to hold."""
    container = container.identity
    found = [value for cell in (container.items or {}).values() if (value := m.read(cell))]
    return [*found, container.rest] if container.rest else found


def exact_members(m: Machine, value: Value) -> list[Value] | None:
    """The members in order, for a sequence whose length is known."""
    container = value.identity
    if container.kind is not Kind.LIST or not container.is_exact or container.items is None:
        return None
    if value.op is Op.CARRY and container.type_name != "tuple":
        return None
    return [item(m, value, key) for key in container.items]


def entries_of(m: Machine, mapping: Value) -> list[tuple[object, Value]]:
    """What `**mapping` gives. The key UNSET stands for the entries that are not known."""
    whole = mapping.identity
    entries = [(key, item(m, mapping, key)) for key in list(whole.items or {})]
    return entries if whole.is_exact else [*entries, (UNSET, whole.rest or item(m, mapping))]


def bundle(m: Machine, value: Value, depth: int = 0) -> Value:
    """One value that depends on `value` and on all that it holds now."""
    if value.kind in DATA_KINDS and value.op is not Op.JOIN:
        return value
    if value.kind is Kind.FUNCTION and depth < _MAX_DEPTH:
        captured = [bundle(m, each, depth + 1) for each in _captured(value) if each.kind is not Kind.PLAIN]
        return m.make(Kind.UNKNOWN, Op.CALL, captured, Link.OPAQUE) if captured else value
    holders = [option for option in alternatives(value) if option.kind in CONTAINERS or _is_record(option)]
    if not holders or depth >= _MAX_DEPTH:
        return value
    held = [held for holder in holders for held in _contents(m, holder) if held.kind is not Kind.PLAIN]
    return m.make(Kind.UNKNOWN, Op.BUNDLE, [value, *(bundle(m, member, depth + 1) for member in held)])


def _captured(function: Value) -> list[Value]:
    """What a closure or a `partial` can get at."""
    given = [*function.bound, *(function.bound_keywords or {}).values()]
    code = function.block or (function.function.line.block if function.function else None)
    if code is None or function.scope is None or function.cls:
        return given
    cells = [function.scope.cells[word] for word in sorted(code.words) if word in function.scope.cells]
    return given + [cell.value for cell in cells if cell.value and cell.value.kind is not Kind.FUNCTION]


def _is_record(value: Value) -> bool:
    return value.kind is Kind.OBJECT and value.type_name == "record"


def _contents(m: Machine, holder: Value) -> list[Value]:
    if holder.kind in CONTAINERS:
        return members(m, holder)
    return [cell.value for cell in (holder.fields or {}).values() if cell.value]


def item(m: Machine, value: Value, key: object = UNSET) -> Value:
    """`value[key]`, or with no key any one member."""
    container = value.identity
    if container.op is Op.JOIN and any(option.kind in CONTAINERS for option in alternatives(container)):
        options = [item(m, option, key) for option in alternatives(container) if not option.is_none]
        found = either(m, options)
    elif container.kind in CONTAINERS or container.items or container.rest:
        found = _stored_item(m, container, key)
    else:
        return unseen_member(m, value, key)
    if (
        value is not container
        and value.touches
        and container.type_name == "tuple"
        and found.kind is not Kind.PLAIN
    ):
        # The tuple may be the one that the previous step left.
        found = alias(m, found, value) if value.op is Op.CARRY or value.carries else found
    return part_of(m, value, found)


def part_of(m: Machine, whole: Value, part: Value) -> Value:
    """If `whole` came out of a container, then needing `part` is needing that container too."""
    if not whole.is_taken or part.kind not in (*CONTAINERS, Kind.TENSOR, Kind.UNKNOWN, Kind.OBJECT):
        return part
    result = alias(m, part)
    tie(result, whole)
    return result


def alias(m: Machine, value: Value, *through: Value) -> Value:
    """`value`, reached through a container, so that needing the one is needing the other."""
    result = m.make(value.kind, Op.VIEW, [value, *through])
    result.is_taken = True
    result.stand_for(value)
    result.place, result.is_wide, result.shape = value.place, value.is_wide, value.shape
    return result


def _stored_item(m: Machine, container: Value, key: object) -> Value:
    items = container.items or {}
    if key == -1 and container.newest and not container.is_exact:
        # Using the newest member does not need the older ones, so it is not linked to the container.
        container.is_read_back = True
        return container.newest
    if type(key) is int and key < 0 and container.is_exact:
        key += len(items)
    if key in items and (found := m.read(items[key])):
        if container.rest is None or container.kind is not Kind.DICT or found.kind not in CONTAINERS:
            return found
        # A write under an unknown key may have replaced it.
        return alias(m, found, container)
    if key is not UNSET and (container.rest is None or container.rest.kind is Kind.PLAIN):
        if container.kind not in CONTAINERS:
            return unseen_member(m, container, key)
        container.is_exact = False
        return m.read(set_initial(container, key, m.unknown(born=container.born))) or m.unknown()
    options = members(m, container) if key is UNSET or container.rest is None else [container.rest]
    if not options:
        container.rest, container.is_exact = m.unknown(born=container.born), False
        tie(container, container.rest)
        options = [container.rest]
    found = any_of(m, options)
    if found.kind is Kind.PLAIN:
        # Numbers now, but an earlier step may have added tensors to them.
        may_change = (
            m.context.loop is not None
            and container.born < m.context.loop.start
            and container.type_name != "tuple"
        )
        return m.make(Kind.UNKNOWN if may_change else Kind.PLAIN, Op.VIEW, [container])
    found = alias(m, found, container)
    if key is not UNSET and container.kind is Kind.DICT and found.source:
        # Some member has a graph, but this one need not.
        return m.make(Kind.UNKNOWN, Op.MEMBER, [found])
    return found


def unseen_member(m: Machine, value: Value, key: object) -> Value:
    """A member or attribute of something whose structure is not known."""
    whole = value.identity
    if whole.op is Op.INPUT and value is whole and whole.kind is Kind.UNKNOWN and not whole.parents:
        # It was there all along, so it is the same one each time.
        if key is UNSET:
            whole.rest = whole.rest or m.unknown(born=whole.born)
            tie(whole, whole.rest)
            return alias(m, whole.rest, whole)
        cell = set_initial(whole, key, m.unknown(str(key), whole.born))
        return m.read(cell) or m.unknown()
    if value.unseen is None:
        value.unseen = {}
    if key not in value.unseen:
        value.unseen[key] = _new_member(m, value, key)
    return value.unseen[key]


def _new_member(m: Machine, value: Value, key: object) -> Value:
    is_main = key == 0 or key in LIVE_OUTPUTS or value.op in (Op.CARRY, Op.BUNDLE)
    is_output = value.op in (Op.FORWARD, Op.CARRY) or (value.source is not None and key in LIVE_OUTPUTS)
    member = m.make(Kind.UNKNOWN, Op.VIEW if is_main and is_output else Op.MEMBER, [value])
    member.born = value.born
    member.name = key if isinstance(key, str) else ""
    member.is_wide = value.is_wide and key != "loss" and (is_main or key is UNSET)
    member.place, member.loaded_in = value.place, value.loaded_in
    member.counts = value.counts if value.op is Op.ITEM else 0
    return member


def fresh(m: Machine, element: Value, loop: Loop | None = None, depth: int = 0) -> Value:
    """One step's own copy of what an iterable holds. With a `loop`, it comes straight from its loader."""
    original = element.identity
    if original.type_name == "tuple" and original.is_exact and original.items and depth < _MAX_DEPTH:
        entries = [(key, fresh(m, item(m, element, key), loop, depth + 1)) for key in list(original.items)]
        copy = new_container(m, original.kind, entries, original.type_name)
        copy.field_order = original.field_order
        for _, member in entries:
            tie(member, element)
        return copy
    if element.kind not in DATA_KINDS:
        return element
    value = m.make(element.kind, Op.ITEM, [element])
    value.place, value.shape, value.is_wide = element.place, element.shape, element.is_wide
    value.is_leaf, value.owner = original.is_leaf, original.owner
    value.name, value.type_name = original.name, original.type_name
    value.loaded_in = loop or element.loaded_in
    return value
