"""The value of each kind of expression."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torchmemlint.flow import (
    calls,
    classes,
    conditions,
    container_methods,
    containers,
    functions,
    loops,
    names,
    objects,
    tensors,
)
from torchmemlint.flow.joins import either
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.values import UNSET, Value
from torchmemlint.syntax import nodes as n

_ARITHMETIC: dict[str, Callable[[Any, Any], object]] = {
    "Add": operator.add,
    "Subtract": operator.sub,
    "Multiply": operator.mul,
    "FloorDivide": operator.floordiv,
    "Power": operator.pow,
    "LeftShift": operator.lshift,
}
_OPS = {"Add": Op.SUM, "Multiply": Op.SCALE, "Divide": Op.SCALE}
_NOT_DIFFERENTIABLE = ("BitAnd", "BitOr", "BitXor", "FloorDivide", "LeftShift", "RightShift")
_EQUALITIES = ("Is", "IsNot", "Equal", "NotEqual")
_COLLECTORS = ("sum", "list", "tuple")


def binary(m: Machine, op: str, left: Value, right: Value) -> Value:
    kinds = (left.identity.kind, right.identity.kind)
    if Kind.LIST in kinds and op in ("Add", "Multiply") and Kind.TENSOR not in kinds:
        return _join_lists(m, op, left, right)
    if kinds == (Kind.DICT, Kind.DICT):
        return _mapping_of(m, [(None, left), (None, right)])
    if kinds == (Kind.PLAIN, Kind.PLAIN) or isinstance(left.const, str):
        result = m.make(
            Kind.PLAIN, Op.COMPUTE, [value for value in (left, right) if value.touches], Link.DATA
        )
        result.const = _fold(op, left.const, right.const)
    elif op in _NOT_DIFFERENTIABLE:
        result = tensors.cut(m, [left, right], Kind.UNKNOWN)
    else:
        result = tensors.compute(m, _OPS.get(op, Op.COMPUTE), [left, right])
    if op != "Modulo" or isinstance(left.const, str) or right.const is UNSET:
        result.counts = max(left.counts, right.counts)
    return result


def _fold(op: str, left: object, right: object) -> object:
    if op == "Add" and isinstance(left, str) and isinstance(right, str) and len(left) + len(right) < 200:
        return left + right
    if (
        type(left) is not int
        or type(right) is not int
        or op not in _ARITHMETIC
        or max(abs(left), abs(right)) > 2**64
    ):
        return UNSET
    is_unbounded = op in ("Power", "LeftShift") and not 0 <= right <= 64
    return UNSET if is_unbounded or (op == "FloorDivide" and right == 0) else _ARITHMETIC[op](left, right)


def _join_lists(m: Machine, op: str, left: Value, right: Value) -> Value:
    sides = [side for side in (left, right) if op == "Add" or side.identity.kind is Kind.LIST]
    exact = [containers.exact_members(m, side) for side in sides]
    if op == "Add" and None not in exact:
        return containers.new_list(
            m, [each for members in exact for each in members or []], left.identity.type_name
        )
    result = containers.list_of(m, None)
    for side in sides:
        containers.add(m, result, containers.item(m, side))
    return result


def _mapping_of(m: Machine, entries: list[tuple[Value | None, Value]]) -> Value:
    pairs: list[tuple[object, Value]] = []
    for key, value in entries:
        other = value.identity
        if key:
            pairs.append((key.const, value))
            continue
        pairs += [(inner, containers.item(m, value, inner)) for inner in list(other.items or {})]
        if not other.is_exact:
            pairs.append((UNSET, other.rest or containers.item(m, value)))
    return containers.new_container(m, Kind.DICT, pairs, "dict")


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


def _index(m: Machine, node: n.Index) -> Value:
    value, key = m.evaluate(node.value), m.evaluate(node.index)
    m.node = node
    holder = objects.resolved(m, value)
    is_slice = isinstance(node.index, n.Slice)
    if holder.kind in (Kind.CLASS, Kind.LIBRARY):
        return value
    if holder.cls and (method := classes.find_method(m, holder.cls, "__getitem__")):
        return functions.follow(m, classes.bind(method, holder), Arguments([key]))
    if holder.kind is Kind.MODULE:
        return value if is_slice else _submodule(m, holder, key)
    if holder.kind is Kind.LIST and isinstance(node.index, n.Slice):
        return _slice_list(m, value, node.index)
    is_tensor_key = is_slice or isinstance(node.index, n.Sequence) or key.identity.kind is Kind.TENSOR
    is_sliceable = holder.kind is Kind.UNKNOWN and is_tensor_key and not holder.rest
    if holder.kind in (Kind.TENSOR, Kind.PLAIN) or is_sliceable:
        is_copy = key.identity.kind is Kind.TENSOR or key.identity.type_name == "list"
        result = tensors.compute(m, Op.COMPUTE, [value]) if is_copy else tensors.share(m, Op.SLICE, value)
        if holder.kind is Kind.PLAIN:
            result.kind, result.parents, result.link = Kind.PLAIN, (value,), Link.DATA
        result.dimension = key.const if value.called in ("shape", "size") else None
        result.sliced_by = key.counts if is_slice else 0
        result.position = key.const if type(key.const) is int else None
        return result
    return containers.item(m, value, key.const)


def _submodule(m: Machine, module: Value, key: Value) -> Value:
    if module.items or module.rest:
        return containers.item(m, module, key.const)
    child = m.make(Kind.MODULE)
    child.owner, child.born = module, module.born
    return child


def _slice_list(m: Machine, value: Value, index: n.Slice) -> Value:
    bounds: list[Any] = [
        m.frame.seen[bound].const if bound else None for bound in (index.lower, index.upper, index.step)
    ]
    members = containers.exact_members(m, value)
    if (
        members is not None
        and all(bound is None or type(bound) is int for bound in bounds)
        and bounds[2] != 0
    ):
        return containers.new_list(m, members[slice(*bounds)], value.identity.type_name)
    return containers.list_of(m, containers.item(m, value), value)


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


def _logical(m: Machine, node: n.Logical) -> Value:
    left = m.evaluate(node.left)
    if (settled := conditions.truth(left)) is not None:
        return left if settled == (node.op == "Or") else m.evaluate(node.right)
    right = m.evaluate(node.right)
    if right.const is (node.op == "Or"):
        return right
    return (
        either(m, [left, right])
        if node.op == "Or"
        else m.make(Kind.UNKNOWN, Op.COMPUTE, [right, left], Link.OPAQUE)
    )


def _compare(m: Machine, node: n.Compare) -> Value:
    left, right = m.evaluate(node.left), m.evaluate(node.right)
    m.node = node
    if node.op in _EQUALITIES:
        affirms = node.op in ("Is", "Equal")
        if left.const is not UNSET and right.const is not UNSET:
            return m.constant((left.const == right.const) == affirms)
        if (
            right.is_none
            and left.identity is left
            and left.op is not Op.JOIN
            and left.kind not in (Kind.UNKNOWN, Kind.PLAIN)
        ):
            return (
                m.constant(not affirms) if left.op is not Op.INPUT or left.items is not None else m.constant()
            )
    is_tensor = node.op not in ("Is", "IsNot", "In", "NotIn") and Kind.TENSOR in (left.kind, right.kind)
    result = tensors.cut(m, [left, right], Kind.TENSOR if is_tensor else Kind.UNKNOWN)
    result.called = "compare"
    if node.op in _EQUALITIES:
        key = (
            ("is None", left)
            if right.is_none
            else ("equals", left, right if right.const is UNSET else right.const)
        )
        result.states = ("has device" if right.const == "cuda" else key, node.op in ("Is", "Equal"))
    return result


def _unary(m: Machine, node: n.Unary) -> Value:
    operand = m.evaluate(node.operand)
    m.node = node
    if node.op == "Not":
        negation = m.constant(UNSET if operand.const is UNSET else not operand.const)
        key, affirms = operand.states or (operand, True)
        negation.states = (key, not affirms) if operand.const is UNSET else None
        return negation
    if isinstance(operand.const, (int, float)) and node.op == "Minus":
        return m.constant(-operand.const)
    if node.op == "Plus" or operand.kind is Kind.PLAIN:
        return operand if node.op == "Plus" else m.constant()
    return tensors.compute(m, Op.SCALE, [operand]) if node.op == "Minus" else tensors.cut(m, [operand])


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
    return _mapping_of(
        m, [(m.evaluate(key) if key else None, m.evaluate(value)) for key, value in node.items]
    )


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
    n.Index: _index,
    n.Slice: _slice,
    n.Call: _call,
    n.Binary: _binary,
    n.Logical: _logical,
    n.Compare: _compare,
    n.Unary: _unary,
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
