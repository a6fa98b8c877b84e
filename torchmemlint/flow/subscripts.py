"""The value of `a[b]`."""

from __future__ import annotations

from typing import Any

from torchmemlint.flow import classes, containers, functions, objects, tensors
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.values import Value
from torchmemlint.syntax import nodes as n


def subscript(m: Machine, node: n.Index) -> Value:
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
