"""Whether a stand-in may have decided which of the code's own weights are trainable."""

from __future__ import annotations

import ast

from ..switches import switches_in
from ..syntax import last_name
from .world import World

_PLAIN_CALLS = ("requires_grad_", "parameters", "eval", "train")


def may_choose_weights(statement: ast.AST) -> bool:
    """It freezes weights or thaws them, and not just all those of a module that it names."""
    if not isinstance(statement, ast.For | ast.If | ast.Assign | ast.Expr):
        return False
    # With no setting, it is nearly always an input that asks for gradients.
    is_a_switch = any(it.setting for it in switches_in(statement, "weights"))
    return is_a_switch and not all(map(_is_plain, ast.walk(statement)))


def _is_plain(node: ast.AST) -> bool:
    match node:
        case ast.Call(function, arguments, keywords):
            values = (*arguments, *(it.value for it in keywords))
            return last_name(function) in _PLAIN_CALLS and all(isinstance(it, ast.Constant) for it in values)
        case ast.Assign([ast.Attribute()], value) | ast.Subscript(_, value):
            return isinstance(value, ast.Constant)
        case ast.For(_, items):
            return isinstance(items, ast.Call)
    return not isinstance(node, ast.If | ast.IfExp | ast.comprehension)


def doubt(world: World) -> str | None:
    """Had the weights behind the holder been frozen, the program must still have had some to train."""
    made_up = {id(layer.weight) for layer in world.assumed.values()}
    behind = world.behind_holder
    if not behind or behind & made_up:
        return None
    trains_others = bool(world.trained_weights - behind)
    if world.choice and (trains_others or not world.has_backward):
        return f"a stand-in may decide which weights `{world.choice}` leaves trainable; use --run"
    for label, weights in world.handed_over.items():
        if trains_others and behind <= weights:
            return f"`{label}` could not be run, and may freeze the weights behind the graph; use --run"
    return None
