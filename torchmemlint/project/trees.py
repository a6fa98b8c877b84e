"""Small questions about `ast` nodes."""

from __future__ import annotations

import ast
from collections.abc import Iterator

Located = ast.expr | ast.stmt | ast.arg | ast.keyword | ast.excepthandler
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def dotted(node: ast.AST) -> str:
    """`a.b.c` for a chain of names, and otherwise an empty string."""
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def root_name(node: ast.AST) -> str:
    """`a` for `a.b[0].c()`."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def is_same(one: ast.AST, other: ast.AST) -> bool:
    """Whether two expressions read the same, as a target and its later use do."""
    return type(one) is type(other) and ast.unparse(one) == ast.unparse(other)


def contains(outer: Located, inner: Located) -> bool:
    return (outer.lineno, outer.col_offset) <= (inner.lineno, inner.col_offset) and (
        (inner.end_lineno or 0, inner.end_col_offset or 0)
        <= (outer.end_lineno or 0, outer.end_col_offset or 0)
    )


def target_names(target: ast.expr) -> Iterator[str]:
    if isinstance(target, ast.Name):
        yield target.id
    elif isinstance(target, ast.Tuple | ast.List):
        for part in target.elts:
            yield from target_names(part)


def iterables(loop: ast.AST) -> list[ast.expr]:
    """What a `for` or a comprehension goes through. A `while` has none."""
    return [each.iter for each in getattr(loop, "generators", [loop]) if hasattr(each, "iter")]


def import_bindings(node: ast.Import | ast.ImportFrom) -> dict[str, ast.alias]:
    return {alias.asname or alias.name.partition(".")[0]: alias for alias in node.names}


def parents_in(root: ast.AST) -> dict[ast.AST, ast.AST]:
    return {child: node for node in ast.walk(root) for child in ast.iter_child_nodes(node)}
