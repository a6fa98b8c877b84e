"""Whether a variable is read again, and whether it is surely bound.

Both go by the syntax, as a run skips the branches that its constants rule out.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from torchmemlint.project.modules import Scope
from torchmemlint.project.trees import parents_in, target_names
from torchmemlint.project.uses import uses_of

_REFLECTS = frozenset({"locals", "globals", "eval", "exec"})
_LOOPS = (ast.For, ast.AsyncFor, ast.While)

parents = lru_cache(4)(parents_in)


def blocks_around(scope: Scope, node: ast.AST) -> Iterator[tuple[ast.AST, list[ast.stmt], int]]:
    """From the inside out: what owns the block, the block, and the position in it that leads to `node`."""
    table = parents(scope.node)
    while node in table:
        owner = table[node]
        for block in (getattr(owner, name, None) for name in ("body", "orelse", "finalbody")):
            if isinstance(block, list) and node in block:
                yield owner, block, block.index(node)
        node = owner


def is_read_after(scope: Scope, name: str, statement: ast.AST, including: bool = False) -> bool:
    """Whether some path from there reads the variable before it is bound again."""
    if name in scope.uses.outer or name in scope.captured or scope.uses.called & _REFLECTS:
        return True
    for depth, (owner, block, position) in enumerate(blocks_around(scope, statement)):
        is_read = _reads_first(block[position + (not including or depth > 0) :], name)
        # An error, or a jump from further in, may get past a later binding.
        if isinstance(owner, ast.Try) and _reads([*owner.handlers, *owner.orelse, *owner.finalbody], name):
            return True
        if is_read or (is_read is False and not uses_of(block[position : position + 1]).leaves_early):
            return is_read
        if isinstance(owner, _LOOPS) and block is owner.body and _reads_first([owner], name):
            return True
    return False


def _reads(nodes: Iterable[ast.AST], name: str) -> bool:
    return name in uses_of(nodes).names


def _reads_first(block: Sequence[ast.stmt], name: str) -> bool | None:
    """False if every path binds it or ends first. None if some path gets through without doing either."""
    may_jump = False
    for statement in block:
        outcome = _statement_reads_first(statement, name)
        may_jump |= not isinstance(statement, _LOOPS) and uses_of([statement]).leaves_early
        if outcome is not None:
            return outcome or (None if may_jump else False)
    return None


def _statement_reads_first(statement: ast.stmt, name: str) -> bool | None:
    match statement:
        case ast.If(test, body, orelse):
            sides = {_reads_first(body, name), _reads_first(orelse, name)}
            return _reads([test], name) or True in sides or (None if None in sides else False)
        case ast.With(items, body) | ast.AsyncWith(items, body):
            return _reads(items, name) or _reads_first(body, name)
        case ast.For(target, header, body, orelse) | ast.AsyncFor(target, header, body, orelse):
            is_rebound = name in target_names(target)
            return _reads([header, *orelse], name) or (not is_rebound and _reads_first(body, name)) or None
        case ast.While(header, body, orelse):
            return _reads([header, *orelse], name) or _reads_first(body, name) or None
        case ast.Try(body, handlers, orelse, finalbody):
            return _reads([*handlers, *finalbody], name) or _reads_first([*body, *orelse], name) or None
        case ast.AugAssign(ast.Name(target)) if target == name:
            return True
    ends = isinstance(statement, ast.Return | ast.Raise) or _binds(statement, name)
    return _reads([statement], name) or (False if ends else None)


def _binds(statement: ast.stmt, name: str) -> bool:
    match statement:
        case ast.Assign(targets):
            return any(name in target_names(each) for each in targets)
        case ast.With(_, body):
            return any(_binds(each, name) for each in body)
        case ast.If(_, body, orelse):
            return all(any(_binds(each, name) for each in side) for side in (body, orelse))
    return False


def can_delete(scope: Scope, name: str, statement: ast.AST) -> bool:
    """Whether `del name` right after the statement always works, and takes nothing from another `del`."""
    is_deleted = any(
        isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Del)
        for node in parents(scope.node)
    )
    for owner, block, position in blocks_around(scope, statement):
        if any(_binds(each, name) for each in block[: position + (block[position] is statement)]):
            return not is_deleted and not is_read_after(scope, name, statement)
        if isinstance(owner, _LOOPS):
            break
    return False
