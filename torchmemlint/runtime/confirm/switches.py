"""The code that turns gradients on or off."""

from __future__ import annotations

import ast
from typing import Literal, NamedTuple

from .syntax import last_name

# Tensors that exist; one that is being made; all code that follows; or the code within a `with`.
Reach = Literal["weights", "new tensor", "mode", "block"]

_FLAG = "requires_grad"
_CALLS: dict[str | None, Reach] = {
    "requires_grad_": "weights",
    "set_grad_enabled": "mode",
    "inference_mode": "block",
}


class Switch(NamedTuple):
    reach: Reach
    # None if it is given nothing.
    setting: ast.expr | None


def switch_at(node: ast.AST) -> Switch | None:
    match node:
        case ast.Assign(targets, value) if any(map(_stores_the_flag, targets)):
            return Switch("weights", value)
        case ast.AugAssign(target, _, value) if _stores_the_flag(target):
            return Switch("weights", value)
        case ast.Call(ast.Name("setattr"), [_, ast.Constant(name), value]) if name == _FLAG:
            return Switch("weights", value)
        case ast.keyword(name, value) if name == _FLAG:
            return Switch("new tensor", value)
        case ast.Call(function, arguments, keywords) if reach := _CALLS.get(last_name(function)):
            given = (*arguments, *(it.value for it in keywords if it.arg))
            return Switch(reach, next(iter(given), None))
    return None


def names_a_switch(node: ast.AST) -> bool:
    """Of those whose effect outlasts their call."""
    return isinstance(node, ast.Name | ast.Attribute) and _CALLS.get(last_name(node)) in ("weights", "mode")


def switches_in(code: ast.AST, reach: Reach) -> list[Switch]:
    return [it for it in map(switch_at, ast.walk(code)) if it and it.reach == reach]


def _stores_the_flag(target: ast.expr) -> bool:
    if isinstance(target, ast.Tuple | ast.List):
        return any(map(_stores_the_flag, target.elts))
    return isinstance(target, ast.Attribute) and target.attr == _FLAG
