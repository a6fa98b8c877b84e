"""Arithmetic, comparisons and subscripts."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any

from torchmemlint.analysis.interpret import containers, heap, networks, objects, tensors
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.values.base import ANY, Link, Role, Value
from torchmemlint.analysis.values.data import (
    Arguments,
    Carried,
    Choice,
    Const,
    Member,
    Plain,
    Tensor,
    Test,
    Unknown,
    constant,
    integer,
    leaves,
    objects_among,
)
from torchmemlint.analysis.values.objects import Container, External, Instance, Network, Stream
from torchmemlint.knowledge.torch_operations import Effect

NAMES: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
}
_COMPARISONS: dict[type[ast.AST], Callable[[Any, Any], object]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# Larger numbers and longer texts decide nothing about memory, and computing with them has no bound.
LARGEST_FOLDED, LONGEST_TEXT = 2**62, 1000


def binary(m: Machine, name: str, left: Value, right: Value, node: ast.AST) -> Value:
    one, other = constant(left), constant(right)
    if isinstance(one, int | float) and isinstance(other, int | float) and _can_fold(name, one, other):
        return Const(getattr(operator, name)(one, other))
    if isinstance(one, str) or isinstance(other, str):
        if name == "add" and isinstance(one, str) and isinstance(other, str):
            return Const((one + other)[:LONGEST_TEXT])
        text = m.plain(node, left, right)
        text.place = tensors.place_in_text(one) if isinstance(one, str) else None
        return text
    if type(left) is Choice and any(isinstance(leaf, Container) for leaf in left.leaves):
        options = [leaf for leaf in left.leaves if constant(leaf) is not None]
        return m.join([binary(m, name, each, right, node) for each in options], node)
    if isinstance(left, Container) or isinstance(right, Container):
        return containers.combine(m, name, left, right, node)
    if isinstance(left, Stream) and isinstance(right, Stream):
        return Stream(m.here(node), "same", (left, right))
    if type(left) is Instance and (method := objects.known_attribute(m, left, f"__{name}__", node)):
        return m.call(method, Arguments([right]), node)
    result = combine(m, name, [left, right], node)
    if name == "mod":
        result.period = integer(right)
    return result


def _can_fold(name: str, one: float, other: float) -> bool:
    if name == "pow":
        return 1 / LARGEST_FOLDED < one < LARGEST_FOLDED and abs(other) <= (64 if one == 2 else 8)
    is_defined = name in ("add", "sub", "mul") or (name in ("truediv", "floordiv", "mod") and other != 0)
    return is_defined and max(abs(one), abs(other)) < LARGEST_FOLDED


def combine(m: Machine, name: str, operands: list[Value], node: ast.AST) -> Value:
    if all(isinstance(leaf, Const | Plain) for each in operands for leaf in leaves(each)):
        plain = m.plain(node, *operands, name=name)
        plain.link = Link.MAYBE if any(each.link is Link.MAYBE for each in operands) else Link.NONE
        return plain
    result = tensors.derive(m, name, Effect.KEEPS if name != "bits" else Effect.CUTS, operands, node)
    result.is_tensor = any(each.is_tensor for each in operands)
    return result


def compare(m: Machine, kind: ast.cmpop, left: Value, right: Value, node: ast.AST) -> Value:
    one, other = constant(left), constant(right)
    is_negated = isinstance(kind, ast.IsNot | ast.NotEq | ast.NotIn)
    if other is None and isinstance(kind, ast.Is | ast.IsNot | ast.Eq | ast.NotEq):
        test = _is_none(m, left, node)
    elif isinstance(left, Plain) and left.name == "type" and getattr(right, "path", "") == "torch.Tensor":
        test = m.call(External("torch.is_tensor"), Arguments([*left.parents]), node)
    elif isinstance(kind, ast.In | ast.NotIn):
        test = _contains(m, right, one, node)
    elif one is not ... and other is not ... and type(kind) in _COMPARISONS and type(one) is type(other):
        return (
            Const(_COMPARISONS[type(kind)](one, other))
            if isinstance(one, int | float | str)
            else m.plain(node)
        )
    elif (
        left.is_tensor
        or right.is_tensor
        or (other is ... and isinstance(left, Tensor | Unknown) and isinstance(right, Tensor))
    ):
        result = tensors.derive(m, "compare", Effect.CUTS, [left, right], node)
        result.is_integer = True
        return result
    else:
        sign = "==" if isinstance(kind, ast.Eq | ast.NotEq | ast.Is | ast.IsNot) else type(kind).__name__
        test = Test(
            m.here(node), "other", (left, right), (sign, left, right if other is ... else repr(other))
        )
        test.sign, test.period = sign, _period(left, right) or _period(right, left)
    return negate(m, test, node) if is_negated else test


def _period(count: Value, limit: Value) -> int | None:
    """How many rounds it takes for a remainder to come back, or for a length to reach a limit."""
    if isinstance(count, Plain) and count.name == "len":
        return integer(limit)
    return count.period


def negate(m: Machine, test: Value, node: ast.AST) -> Value:
    if type(test) is Const:
        return Const(not test.value)
    negation = Test(m.here(node), "not", (test,))
    negation.period = test.period
    return negation


def _is_none(m: Machine, value: Value, node: ast.AST) -> Value:
    if type(value) is Test and value.kind == "graph":
        return negate(m, value, node)
    answers = {
        constant(leaf) is None if isinstance(leaf, Const | Tensor) or leaf.is_object else None
        for leaf in leaves(value)
    }
    if answers in ({True}, {False}):
        return Const(answers.pop())
    return Test(m.here(node), "none", (value,), ("none", value))


def _contains(m: Machine, container: Value, key: object, node: ast.AST) -> Value:
    if (
        isinstance(container, Container)
        and container.is_exact
        and key is not ...
        and container.kind == "tuple"
    ):
        options = [constant(each) for each in container.members()]
        if ... not in options:
            return Const(key in options)
    return Test(m.here(node), "in", (container,))


def is_slicing(index: ast.expr) -> bool:
    return isinstance(index, ast.Slice | ast.Tuple) or (
        isinstance(index, ast.Constant) and index.value in (..., None)
    )


def subscript(m: Machine, owner: Value, key: Value, node: ast.Subscript) -> Value:
    if options := objects_among(owner):
        return m.join([subscript(m, each, key, node) for each in options], node)
    if isinstance(owner, Container):
        if isinstance(node.slice, ast.Slice):
            return containers.part(m, owner, node.slice, node)
        return heap.load(m, owner, key, node)
    if isinstance(owner, Plain | Const):
        part = m.plain(node, owner, key, name="[]")
        part.link = owner.link
        return part
    if isinstance(owner, Instance) and (method := objects.known_attribute(m, owner, "__getitem__", node)):
        return m.call(method, Arguments([key]), node)
    if isinstance(owner, Instance) and owner.storage:
        missing = objects.known_attribute(m, owner, "__missing__", node)
        made = [m.call(missing, Arguments([key]), node)] if missing else []
        return m.join([*made, subscript(m, owner.storage, key, node)], node)
    if isinstance(owner, Network) and (position := integer(key)) is not None:
        for layer in networks.layers_in(owner)[position:][:1]:
            return layer
    if isinstance(owner, Stream):
        return owner if isinstance(node.slice, ast.Slice) else m.item_of(owner, node)
    if not owner.is_object and (owner.is_tensor or is_slicing(node.slice)):
        is_view = not key.is_tensor
        view = tensors.derive(m, "[]", Effect.VIEWS if is_view else Effect.KEEPS, [owner], node)
        view.is_tensor, view.is_integer = owner.is_tensor, getattr(owner, "is_integer", False)
        view.index = key
        if isinstance(node.slice, ast.Tuple):
            owner.take_role(Role.TENSOR)
        return view
    name = heap.key_of(key)
    may_change = m.frame.scope.uses.updates or type(owner.subject) is Carried
    entry = heap.member(m, owner, name, node, may_change and not isinstance(owner, Network))
    if name is ANY and entry.born < key.born and not entry.subject.is_object and type(entry) is Member:
        # It may be another entry in each round.
        chosen = Member(m.here(node), entry, ANY)
        chosen.subject, chosen.index = entry.subject, key
        return chosen
    return entry


def store_subscript(m: Machine, owner: Value, key: Value, value: Value, node: ast.Subscript) -> None:
    statement = m.statement
    if options := objects_among(owner):
        for leaf in options:
            store_subscript(m, leaf, key, value, node)
    elif isinstance(owner, Container) and isinstance(node.slice, ast.Slice):
        items = containers.collect(m, "list", [value], statement) if value is owner else value
        containers.drop_part(m, owner, node.slice, statement)
        containers.extend(m, owner, items, statement)
    elif isinstance(owner, Plain | Const):
        return
    elif isinstance(owner, Instance) and (method := objects.known_attribute(m, owner, "__setitem__", node)):
        m.call(method, Arguments([key, value]), statement)
    elif isinstance(owner, Instance) and owner.storage:
        store_subscript(m, owner.storage, key, value, node)
    elif not owner.is_object and (
        tensors.storage_of(owner).is_tensor or owner.is_tensor or is_slicing(node.slice)
    ):
        tensors.write_in_place(m, owner, "[]", [value], statement)
    else:
        heap.store(m, owner.subject, key, value, statement)
