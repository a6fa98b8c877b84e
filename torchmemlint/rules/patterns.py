"""Small questions about libcst nodes, which several rules' patterns ask."""

from __future__ import annotations

from typing import NamedTuple

import libcst as cst


def last_name(node: cst.CSTNode | None) -> str:
    """`c` for `a.b.c`, and for a call of that."""
    match node:
        case cst.Call():
            return last_name(node.func) if not isinstance(node.func, cst.Call) else ""
        case cst.Attribute():
            return node.attr.value
        case cst.Name():
            return node.value
    return ""


def dotted(node: cst.CSTNode | None) -> str:
    """`a.b.c` for a chain of names, and otherwise an empty string."""
    if isinstance(node, cst.Attribute):
        owner = dotted(node.value)
        return owner and f"{owner}.{node.attr.value}"
    return node.value if isinstance(node, cst.Name) else ""


def receiver(node: cst.CSTNode | None, *methods: str) -> cst.BaseExpression | None:
    """`a` for `a.method(...)`. Without `methods`, any will do."""
    match node:
        case cst.Call(func=cst.Attribute() as method) if not methods or method.attr.value in methods:
            return method.value
    return None


def arguments(call: cst.Call) -> list[cst.BaseExpression]:
    return [each.value for each in call.args if each.star != "*"]


def keyword(call: cst.Call, name: str) -> cst.BaseExpression | None:
    return next((each.value for each in call.args if last_name(each.keyword) == name), None)


def elements(node: cst.BaseExpression) -> list[cst.BaseExpression]:
    """The members of a tuple, a list or a dict that is written out, and otherwise the node itself."""
    if isinstance(node, cst.Tuple | cst.List | cst.Set | cst.Dict):
        return [each.value for each in node.elements if isinstance(each, cst.Element | cst.DictElement)]
    return [node]


def targets(assignment: cst.Assign) -> list[cst.BaseExpression]:
    return [each for whole in assignment.targets for each in elements(whole.target)]


def keys(node: cst.CSTNode | None) -> list[cst.CSTNode]:
    """The indices and slices of a subscript."""
    given = node.slice if isinstance(node, cst.Subscript) else ()
    return [each.slice.value if isinstance(each.slice, cst.Index) else each.slice for each in given]


def is_literal(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.BaseString | cst.BaseNumber) or dotted(node) in ("True", "False", "None")


class Store(NamedTuple):
    """What a piece of code names as the holder, and the expressions that it stores there."""

    holder: cst.BaseExpression | None
    values: list[cst.BaseExpression]


def store_in(node: cst.CSTNode) -> Store:
    match node:
        case cst.Call():
            return Store(receiver(node), arguments(node))
        case cst.Assign():
            every = targets(node)
            holder = next((each.value for each in every if isinstance(each, cst.Subscript)), every[0])
            return Store(holder, [node.value] if every == [node.targets[0].target] else [])
        case cst.AugAssign() | cst.AnnAssign() if node.value:
            return Store(node.target, [node.value])
        case cst.Return() if node.value:
            return Store(None, [node.value])
        case cst.BaseSimpleComp():
            return Store(None, [node.elt])
        case cst.DictComp():
            return Store(None, [node.value])
        case cst.Name() | cst.Attribute() | cst.Subscript():
            return Store(node, [])
    return Store(None, [])


def listed(names: list[str]) -> str:
    """`a`, `b` and `c`."""
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last
