"""Whose weights an optimizer is given."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from torchmemlint.analysis.values.base import Loop, Value
from torchmemlint.analysis.values.data import Alias, Item
from torchmemlint.analysis.values.objects import Container, Optimizer, Stream
from torchmemlint.project.work import reachable, walk


def weight_lists(optimizer: Value, with_filtered: bool = False) -> list[Stream]:
    """The calls of `parameters()` and its kin whose weights all go to it, or with `with_filtered`, some."""

    def parts(value: Value) -> Sequence[Value]:
        match value:
            case Container():
                return value.members()
            case Item(loop=Loop() as loop) if not with_filtered and _may_skip(loop):
                return ()
            case Alias() | Stream(kind="same") | Item():
                return value.parents
        return ()

    given = optimizer.arguments.get(0, "params") if isinstance(optimizer, Optimizer) else None
    found = reachable(filter(None, [given]), parts)
    return [each for each in found if isinstance(each, Stream) and each.kind == "weights"]


def _may_skip(loop: Loop) -> bool:
    return any(isinstance(each, ast.If | ast.IfExp) or getattr(each, "ifs", None) for each in walk(loop.node))
