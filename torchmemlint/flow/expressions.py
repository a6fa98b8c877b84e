"""The value of each kind of expression."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torchmemlint.flow import calls, conditions, container_methods, containers, loops, names, objects
from torchmemlint.flow.joins import either
from torchmemlint.flow.machine import Machine
from torchmemlint.flow.operators import binary, compare, logical, mapping_of, unary
from torchmemlint.flow.subscripts import subscript
from torchmemlint.flow.tags import Kind
from torchmemlint.flow.values import UNSET, Value
from torchmemlint.syntax import nodes as n

_COLLECTORS = ("sum", "list", "tuple")


def _text(m: Machine, node: n.Text) -> Value:
    parts = [m.constant(part) if isinstance(part, str) else m.evaluate(part) for part in node.parts]
    is_known = all(isinstance(part.const, str) for part in parts)
    result = m.constant("".join(str(part.const) for part in parts)[:200] if is_known else UNSET)
    result.counts = max((part.counts for part in parts), default=0)
    if parts and str(parts[0].const).startswith("cuda"):
        result.place = "device"
    return result


def _attribute(m: Machine, node: n.Attr) -> Value:
    value = m.evaluate(node.value)
    m.node = node
    return objects.attribute(m, value, node.name)


def _slice(m: Machine, node: n.Slice) -> Value:
    result = m.constant()
    result.counts = max((m.evaluate(b).counts for b in (node.lower, node.upper, node.step) if b), default=0)
    return result


def _call(m: Machine, node: n.Call) -> Value:
    if isinstance(node.func, n.Name) and node.func.id in _COLLECTORS and node.args:
        m.collected = node.args[0].value
    result = calls.evaluate_call(m, node)
    settled = conditions.settle_type_test(m, node)
    return result if settled is None else m.constant(settled)


def _binary(m: Machine, node: n.Binary) -> Value:
    left, right = m.evaluate(node.left), m.evaluate(node.right)
    m.node = node
    return binary(m, node.op, left, right)


def _choice(m: Machine, node: n.Choice) -> Value:
    results: list[Value] = []
    context = m.context
    guard = conditions.choose(
        m,
        node.test,
        lambda: results.append(m.evaluate(node.then)),
        lambda: results.append(m.evaluate(node.otherwise)),
    )
    m.context, m.node = context, node
    return either(m, results, guard)


def _sequence(m: Machine, node: n.Sequence) -> Value:
    members: list[Value] = []
    unplaced: list[Value] = []
    for item in node.items:
        value = m.evaluate(item.value if isinstance(item, n.Starred) else item)
        spread = containers.exact_members(m, value) if isinstance(item, n.Starred) else [value]
        (unplaced if spread is None or unplaced else members).extend(
            spread or [container_methods.element_of(m, value)]
        )
    m.node = node
    result = containers.new_list(m, members, node.kind)
    for value in unplaced:
        containers.add(m, result, value)
    result.counts = max((member.counts for member in members), default=0)
    return result


def _mapping(m: Machine, node: n.Mapping) -> Value:
    return mapping_of(m, [(m.evaluate(key) if key else None, m.evaluate(value)) for key, value in node.items])


def _comprehension(m: Machine, node: n.Comprehension) -> Value:
    return loops.comprehend(m, node, node.kind != "generator" or m.collected is node)


def _lambda(m: Machine, node: n.Lambda) -> Value:
    function = m.make(Kind.FUNCTION)
    function.function, function.scope, function.name = node.function, m.frame, "lambda"
    return function


def _walrus(m: Machine, node: n.Walrus) -> Value:
    value = m.evaluate(node.value)
    m.assign(node.target, value)
    return value


def _yield(m: Machine, node: n.Yield) -> Value:
    if node.value and (yielded := m.frame.yielded):
        value = m.evaluate(node.value)
        containers.add(m, yielded, container_methods.element_of(m, value) if node.spreads else value)
        loop = m.context.loop
        if value.identity.over == "batches" or (loop and loop.frame is m.frame and loop.over == "batches"):
            yielded.over = "batches"
    return m.unknown()


EVALUATORS: dict[type, Callable[[Machine, Any], Value]] = {
    n.Name: names.load,
    n.Const: lambda m, node: m.constant(node.value),
    n.Text: _text,
    n.Attr: _attribute,
    n.Index: subscript,
    n.Slice: _slice,
    n.Call: _call,
    n.Binary: _binary,
    n.Logical: logical,
    n.Compare: compare,
    n.Unary: unary,
    n.Choice: _choice,
    n.Starred: lambda m, node: m.evaluate(node.value),
    n.Sequence: _sequence,
    n.Mapping: _mapping,
    n.Comprehension: _comprehension,
    n.Lambda: _lambda,
    n.Walrus: _walrus,
    n.Yield: _yield,
    n.Unknown: lambda m, node: m.unknown(),
}
