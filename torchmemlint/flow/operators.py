"""The value of arithmetic, comparisons and logic."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torchmemlint.flow import conditions, containers, tensors
from torchmemlint.flow.joins import either
from torchmemlint.flow.machine import Machine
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


def binary(m: Machine, op: str, left: Value, right: Value) -> Value:
    kinds = (left.identity.kind, right.identity.kind)
    if Kind.LIST in kinds and op in ("Add", "Multiply") and Kind.TENSOR not in kinds:
        return _join_lists(m, op, left, right)
    if kinds == (Kind.DICT, Kind.DICT):
        return mapping_of(m, [(None, left), (None, right)])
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


def mapping_of(m: Machine, entries: list[tuple[Value | None, Value]]) -> Value:
    pairs: list[tuple[object, Value]] = []
    for key, value in entries:
        pairs += [(key.const, value)] if key else containers.entries_of(m, value)
    return containers.new_container(m, Kind.DICT, pairs, "dict")


def logical(m: Machine, node: n.Logical) -> Value:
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


def compare(m: Machine, node: n.Compare) -> Value:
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


def unary(m: Machine, node: n.Unary) -> Value:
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
