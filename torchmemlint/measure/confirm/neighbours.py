"""Looks for what may change a line's outcome and has no probe: other files, and other callers."""

from __future__ import annotations

import ast
import contextlib
import os
from functools import cache, lru_cache
from pathlib import Path

from torchmemlint.measure.confirm.conditions import Conditions, stores_numbers
from torchmemlint.runtime.confirm.instrument import extent, position
from torchmemlint.runtime.confirm.plan import Variant
from torchmemlint.source import imports
from torchmemlint.source.disk import relative_path

# So many take a few seconds to follow, and among more there is always a condition.
_MOST_FILES = 100


def unfollowed(variant: Variant, callers: set[tuple[str, int]]) -> str | None:
    """In words, what bears on the line and was not watched. A snippet tries each caller, and gives none."""
    site, own, statement = variant.site, _parsed(variant.text), _statement(variant)
    if not site.step or stores_numbers(statement):
        return None
    if not (paths := _around(site.path, own)):
        return f"more than {_MOST_FILES} files may bear on it"
    watched = {(own, condition.extent) for condition in site.conditions}
    for tree, part in _conditions(*paths).anywhere(statement):
        if (tree, extent(part)) not in watched:
            return f"`{ast.unparse(part)}` at {relative_path(paths[tree])}:{extent(part)[0]} may turn later"
    for tree, call in _conditions(*paths).calls_leading_to(statement) if callers else ():
        first, _, last, _ = extent(call)
        if callers.isdisjoint((os.path.realpath(paths[tree]), line) for line in range(first, last + 1)):
            return f"the call at {relative_path(paths[tree])}:{first} has yet to reach it"
    return None


def use_elsewhere(variant: Variant) -> str | None:
    """In words, a backward pass in another file that the line's graphs may be kept for."""
    own = _parsed(variant.text)
    if len(paths := _around(variant.site.path, own)) > 1:
        for tree, call in _conditions(*paths).uses_of(_statement(variant)):
            if tree is not own:
                return f"`{ast.unparse(call)}` at {relative_path(paths[tree])}:{call.lineno}"
    return None


def _statement(variant: Variant) -> ast.stmt:
    statements = (it for it in ast.walk(_parsed(variant.text)) if isinstance(it, ast.stmt))
    return next(it for it in statements if position(it) == variant.site.statement)


def _around(path: str, own: ast.Module) -> dict[ast.AST, str]:
    """The file, those that may call into it, and all that these import. Empty if they are too many."""
    sources = list(imports.python_files(imports.project_root(path, os.path.exists)))
    trees = {path: own}
    pending = [path]
    for found in pending:
        name = Path(found).parent.name if found.endswith("__init__.py") else Path(found).stem
        for other in (it for it in sources if it not in pending and name.encode() in _content(it)):
            if len(pending) <= _MOST_FILES and found in _imported(other, _parsed(_content(other))):
                pending.append(other)
    for found in pending:
        if len(pending) > _MOST_FILES:
            return {}
        tree = trees.get(found) or trees.setdefault(found, _parsed(_content(found)))
        pending += sorted(_imported(found, tree) - set(pending))
    return {tree: it for it, tree in trees.items()}


@lru_cache(2)
def _conditions(*trees: ast.stmt) -> Conditions:
    return Conditions(ast.Module(list(trees), []))


@cache
def _content(path: str) -> bytes:
    with contextlib.suppress(OSError):
        return Path(path).read_bytes()
    return b""


@cache
def _parsed(source: str | bytes) -> ast.Module:
    """A file that cannot be parsed cannot be imported either."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        return ast.parse(source)
    return ast.Module([], [])


@cache
def _imported(path: str, tree: ast.Module) -> set[str]:
    folders, found = imports.search_folders(path, os.path.exists), set()
    for node in (it for it in ast.walk(tree) if isinstance(it, (ast.Import, ast.ImportFrom))):
        names = [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            names = [node.module or "", *(f"{node.module or ''}.{name}".lstrip(".") for name in names)]
        level = getattr(node, "level", 0)
        within = [imports.folder_above(path, level)] if level else folders
        found |= {imports.find_absolute(name, within, os.path.isfile) or path for name in names}
    return found
