"""Picks the top-level statements of a file that bear on some of its code."""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from ..switches import switches_in
from ..syntax import position, root_name
from .leads import DEFINITIONS

IMPORTS = (ast.Import, ast.ImportFrom)
_BLOCKS = (ast.If, ast.With, ast.Try)


def flattened(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """Top-level statements, also those under `if`, `with` and `try`. A loop is one statement."""
    for node in body:
        if isinstance(node, _BLOCKS) and not _is_probed(node):
            for block in ("body", "orelse", "finalbody"):
                yield from flattened(getattr(node, block, ()))
        else:
            yield node


def _is_probed(node: ast.stmt) -> bool:
    return isinstance(node, ast.With) and position(node) == position(node.body[0])


@cache
def variables(node: ast.AST) -> frozenset[str]:
    return frozenset(part.id for part in ast.walk(node) if isinstance(part, ast.Name))


@cache
def free_variables(node: ast.AST) -> frozenset[str]:
    """The top-level names that a statement or definition may use."""
    if isinstance(node, ast.ClassDef):
        return frozenset().union(*map(free_variables, (*node.body, *node.bases, *node.decorator_list)))
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return variables(node)
    parts = list(ast.walk(node))
    declared = {name for part in parts if isinstance(part, ast.Global) for name in part.names}
    local = {part.arg for part in parts if isinstance(part, ast.arg)} | bound(node)
    return variables(node) - (local - declared)


@cache
def bound(node: ast.AST) -> frozenset[str]:
    names = (part for part in ast.walk(node) if isinstance(part, ast.Name))
    return frozenset(name.id for name in names if not isinstance(name.ctx, ast.Load))


@cache
def _changed(node: ast.stmt) -> frozenset[str]:
    """The names whose objects a statement may change, by a store into them or a call made for its effect."""
    names: set[str | None] = set()
    for part in ast.walk(node):
        if isinstance(part, ast.Attribute | ast.Subscript) and not isinstance(part.ctx, ast.Load):
            names.add(root_name(part))
        elif (
            isinstance(part, ast.Expr)
            and isinstance(part.value, ast.Call)
            and root_name(part.value) != "print"
        ):
            names |= variables(part)
    for part in ast.walk(node):
        if isinstance(part, ast.For) and names & bound(part.target):
            names |= variables(part.iter)
    return frozenset(filter(None, names))


def cut(tree: ast.Module, seeds: list[ast.stmt], allowed: Callable[[ast.stmt], bool]) -> list[ast.stmt]:
    """The seeds, and the allowed statements that bind or change what they use or that set the grad mode.

    Imports and definitions are left out: they run when their name is first used.
    """
    statements = list(flattened(tree.body))
    definitions = {node.name: node for node in statements if isinstance(node, DEFINITIONS)}
    candidates = [
        node for node in statements if not isinstance(node, (*DEFINITIONS, *IMPORTS)) and allowed(node)
    ]
    assigned = frozenset().union(*map(bound, candidates))

    def closure(names: frozenset[str]) -> frozenset[str]:
        while (
            more := frozenset().union(
                *(free_variables(definitions[name]) for name in names & definitions.keys())
            )
            - names
        ):
            names |= more
        return names

    chosen = {*seeds, *(node for node in candidates if switches_in(node, "mode"))}
    while True:
        headers = (header for node in _pruned(tree.body, chosen) for header in _headers(node))
        needed = closure(frozenset().union(*map(free_variables, (*chosen, *headers)))) & assigned
        more = {
            node
            for node in candidates
            if node not in chosen and needed & (bound(node) | closure(_changed(node)))
        }
        if not more:
            return _pruned(tree.body, {node for node in chosen if not isinstance(node, DEFINITIONS)})
        chosen |= more


def _headers(node: ast.stmt) -> Iterator[ast.expr]:
    for part in ast.walk(node):
        if isinstance(part, ast.If | ast.withitem):
            yield part.test if isinstance(part, ast.If) else part.context_expr


def _pruned(body: list[ast.stmt], chosen: set[ast.stmt]) -> list[ast.stmt]:
    kept = []
    for node in body:
        if node in chosen:
            kept.append(node)
        elif isinstance(node, ast.Try):
            kept += _pruned([*node.body, *node.orelse], chosen)
        elif isinstance(node, ast.If | ast.With):
            block = copy.copy(node)
            block.body = _pruned(node.body, chosen)
            orelse = _pruned(getattr(node, "orelse", []), chosen)
            if isinstance(block, ast.If):
                block.orelse = orelse
            if block.body or orelse:
                block.body = block.body or [ast.copy_location(ast.Pass(), node)]
                kept.append(block)
    return kept
