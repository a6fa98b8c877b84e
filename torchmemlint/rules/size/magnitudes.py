"""How large a number may be, by the literals of its own file. This only picks functions to run."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from math import prod

from torchmemlint.project.modules import Scope
from torchmemlint.project.trees import last_name
from torchmemlint.project.work import spend

# Sizes are seldom worked out in more steps.
_DEPTH = 8
_HUGE = 1e12
# Of an image or a volume whose shape is multiplied out.
_SIDES = 3


def magnitude(node: ast.AST, scope: Scope, depth: int = _DEPTH) -> float:
    """What is not known counts as 1."""
    spend()
    if isinstance(node, ast.Constant):
        return max(min(node.value, _HUGE), 1) if isinstance(node.value, int | float) else 1
    parts = [magnitude(each, scope, depth - 1) for each in _parts(node, scope)] if depth else []
    match node, parts:
        case ast.BinOp(op=ast.Pow()), [base, exponent]:
            return min(base ** min(exponent, 25), _HUGE) if base > 2 else base ** min(exponent, 40)
        case ast.BinOp(op=ast.Mult()), _:
            return min(prod(parts), _HUGE)
        case ast.Call(), [side] if last_name(node.func) == "prod":
            return min(side**_SIDES, _HUGE)
    return max(parts, default=1)


def _parts(node: ast.AST, scope: Scope) -> Iterator[ast.expr]:
    match node:
        case ast.Name() | ast.Attribute():
            yield from _values_of(node, scope)
        case ast.BinOp():
            yield from (node.left, node.right)
        case ast.Tuple() | ast.List():
            yield from node.elts
        case ast.Dict():
            yield from node.values
        case ast.Call() if last_name(node.func) in ("int", "prod"):
            yield from node.args
        case ast.Subscript() | ast.Starred() | ast.keyword():
            yield node.value


def _values_of(node: ast.Name | ast.Attribute, scope: Scope) -> Iterator[ast.expr]:
    """What a variable is assigned, or an attribute in the body of any class."""
    name, top = last_name(node), scope.module.top
    if isinstance(node, ast.Name):
        owners = [scope if name in scope.locals else top]
    else:
        owners = [each for each in top.children if each.is_class]
    for owner in owners:
        statements = owner.bindings.get(name, ()) if name in owner.uses.bound else ()
        yield from (
            each.value for each in statements if isinstance(each, ast.Assign | ast.AnnAssign) and each.value
        )
