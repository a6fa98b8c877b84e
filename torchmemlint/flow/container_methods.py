"""The methods of lists, deques and dicts."""

from __future__ import annotations

from torchmemlint.flow import containers, stores, tensors
from torchmemlint.flow.joins import either
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.values import CONTAINERS, UNSET, Value
from torchmemlint.syntax import nodes as n


def call(m: Machine, node: n.Attr, receiver: Value, arguments: Arguments) -> Value | None:
    name, given, holder = node.name, arguments.positional, receiver.identity
    is_known = holder.kind in CONTAINERS
    if (name in ("append", "appendleft") or (is_known and name in ("add", "insert", "put"))) and given:
        if not is_known:
            m.escape(receiver, "outlives")
        value = given[-1] if is_known or len(given) == 1 else containers.new_list(m, given, "tuple")
        stores.append(m, node.value, receiver, value)
    elif name == "extend" and given:
        stores.append(m, node.value, receiver, element_of(m, given[0]))
    elif name == "clear":
        stores.release(m, receiver, partly=False)
    elif name in ("pop", "popleft", "popitem", "remove"):
        key = given[0].const if given else UNSET
        found = containers.item(m, receiver, key if holder.kind is not Kind.LIST else UNSET)
        stores.release(m, receiver, partly=True)
        if holder.kind is not Kind.LIST and holder.items and key in holder.items:
            m.write(holder.items[key], m.unknown())
        return found
    elif name in ("items", "values", "keys") and not given:
        return dict_view(m, name, receiver)
    elif name in ("get", "setdefault") and given:
        return _get(m, name, receiver, given)
    elif name == "update" and holder.kind is Kind.DICT:
        _update(m, node, receiver, arguments)
    elif name in ("copy", "_asdict", "_replace") and is_known:
        return copy_of(m, receiver)
    elif not is_known:
        return None
    return m.constant()


def element_of(m: Machine, iterable: Value) -> Value:
    if iterable.identity.kind is Kind.TENSOR or (iterable.op is Op.FORWARD and iterable.kind is Kind.UNKNOWN):
        return tensors.share(m, Op.VIEW, iterable)
    if iterable.identity.kind is Kind.PLAIN:
        return m.make(Kind.PLAIN, Op.VIEW, [iterable], Link.DATA)
    return m.constant() if iterable.identity.kind is Kind.DICT else containers.item(m, iterable)


def copy_of(m: Machine, value: Value, type_name: str = "") -> Value:
    original = value.identity
    if original.op is Op.JOIN:
        return value
    keys = list(original.items or {})
    entries = [(key, containers.item(m, value, key)) for key in keys]
    copy = containers.new_container(m, original.kind, entries, type_name or original.type_name)
    if original.rest:
        containers.add(m, copy, containers.alias(m, original.rest, original))
    copy.is_exact, copy.over, copy.length = original.is_exact, original.over, original.length
    containers.tie(copy, value)
    return copy


def dict_view(m: Machine, name: str, receiver: Value) -> Value:
    def entry(key: object) -> Value:
        if name == "keys":
            return m.constant(key)
        value = containers.item(m, receiver, key)
        return value if name == "values" else containers.new_list(m, [m.constant(key), value], "tuple")

    holder = receiver.identity
    if holder.kind is Kind.DICT and holder.is_exact and holder.items:
        view = containers.new_list(m, [entry(key) for key in list(holder.items)])
    else:
        view = containers.list_of(m, entry(UNSET))
    view.over = "parts"
    return view


def _get(m: Machine, name: str, receiver: Value, given: list[Value]) -> Value:
    holder, key = receiver.identity, given[0].const
    if name == "setdefault" and len(given) > 1 and given[1].kind in CONTAINERS:
        given[1].born = min(given[1].born, holder.born)
        containers.add(m, holder, given[1])
        return given[1]
    found = containers.item(m, receiver, key)
    return either(m, [found, given[1]]) if len(given) > 1 and given[1].kind is not Kind.PLAIN else found


def _update(m: Machine, node: n.Attr, receiver: Value, arguments: Arguments) -> None:
    entries: list[tuple[object, Value]] = list(arguments.keywords.items())
    for other in [*arguments.positional, *arguments.spread]:
        entries += containers.entries_of(m, other)
    target = n.Index(node.value, node)
    target.line, target.ordinal = node.value.line, node.value.ordinal
    for key, value in entries:
        stores.set_item(m, target, receiver, m.constant(key), value)
