"""Which way an `if` should go when its condition depends on something missing."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from ..switches import switches_in
from ..syntax import last_name
from .leads import Leads, mentioned

_BACKWARD = frozenset({"backward", "manual_backward"})
_CUTS = frozenset({"detach", "data", "item", "tolist"})
_EXITS = (ast.Raise, ast.Return, ast.Break, ast.Continue)


def trains(node: ast.AST) -> bool:
    return not _BACKWARD.isdisjoint(mentioned(node))


def preference(node: ast.If | ast.IfExp, leads: Leads | None) -> tuple[bool | None, bool]:
    """The branch to take, if any is better, and whether the other one would miss the site.

    Towards the site; away from an exit; then towards a backward pass or a cut of the graph, since those
    can only refute a finding.
    """
    first, second = (
        [branch] if isinstance(branch, ast.expr) else branch for branch in (node.body, node.orelse)
    )
    if leads:
        for test in (leads.holds_site, leads.reaches):
            if any(map(test, first)) != any(map(test, second)):
                return any(map(test, first)), True
            if any(map(test, first)):
                return None, False
    if _exits(first) != _exits(second):
        before_the_site = leads is not None and leads.is_later_in_scope(node)
        return _exits(second), before_the_site
    for helps in (trains, _cuts):
        if any(map(helps, first)) != any(map(helps, second)):
            return any(map(helps, first)), False
    return None, False


def _exits(branch: Sequence[ast.AST]) -> bool:
    last = branch[-1] if branch else None
    return isinstance(last, _EXITS) or (isinstance(last, ast.Expr) and "exit" in mentioned(last))


def _cuts(node: ast.AST) -> bool:
    """Whether it takes a value off its graph for good, unlike a block that only logs a detached copy."""
    if isinstance(node, ast.expr):
        return bool(_CUTS & mentioned(node))
    if "detach_" in mentioned(node) or switches_in(node, "weights"):
        return True
    for part in ast.walk(node):
        targets = part.targets if isinstance(part, ast.Assign) and _CUTS & mentioned(part.value) else ()
        if any(last_name(target) in mentioned(part) for target in targets):
            return True
    return False
