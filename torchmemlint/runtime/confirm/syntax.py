"""Small questions about `ast` nodes, which both sides ask."""

from __future__ import annotations

import ast
from typing import Any

from .plan import Extent, Position

LOOPS = (ast.For, ast.AsyncFor, ast.While)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp)


def position(node: Any) -> Position:
    return node.lineno, node.col_offset


def extent(node: Any) -> Extent:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def contains(node: ast.AST, place: Position) -> bool:
    return position(node) <= place < extent(node)[2:]


def last_name(node: ast.AST) -> str | None:
    return node.id if isinstance(node, ast.Name) else getattr(node, "attr", None)


def root_name(node: ast.AST) -> str | None:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None
