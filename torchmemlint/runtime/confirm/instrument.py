"""Puts probes around sites in a syntax tree. Every original node keeps its line."""

from __future__ import annotations

import ast
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from .plan import PROBED, Site
from .syntax import COMPREHENSIONS, FUNCTIONS, LOOPS, extent, position

# The builtin that gives instrumented code its probes. It is a function, or `torch.compile` would fail on it.
PROBES = "__torchmemlint__"

_WATCHING_CALLS = (
    *("activations", "hooks", "rebuilt", "checkpoint", "history", "weights"),
    *("repeats", "batches", "collected", "tied"),
)
_Node = TypeVar("_Node", bound=ast.AST)


def placed(new: _Node, like: ast.AST) -> _Node:
    for node in ast.walk(new):
        if "lineno" in node._attributes and not hasattr(node, "lineno"):
            ast.copy_location(node, like)
    return new


def thunk(body: ast.expr) -> ast.Lambda:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)


def instrument(tree: ast.Module, path: str, sites: Sequence[Site]) -> ast.Module:
    """For those of the sites, and of their conditions, that are in this file."""
    here = {it for site in sites for it in site.paths if os.path.realpath(it) == os.path.realpath(path)}
    nodes = [node for node in ast.walk(tree) if isinstance(node, (ast.stmt, ast.Lambda, *COMPREHENSIONS))]
    statements = {position(node): node for node in nodes if isinstance(node, ast.stmt)}
    expressions = {position(node): node for node in nodes if isinstance(node, ast.expr)}
    by_extent = {extent(node): node for node in ast.walk(tree) if isinstance(node, ast.expr)}
    loops = {extent(node.iter): node for node in nodes if isinstance(node, ast.For)}
    inserter = _Inserter()
    for site in sites:
        if site.path in here and (statement := statements.get(site.statement)):
            inner = expressions.get(site.inner) if site.inner else None
            step = (statements.get(site.step) or expressions.get(site.step)) if site.step else None
            inserter.plan(site, statement, inner, inner if site.step == site.inner else step)
        for number, condition in enumerate(site.conditions):
            if condition.path not in here or condition.kind not in PROBED:
                continue
            if condition.kind == "schedule" and (loop := loops.get(condition.extent)):
                inserter.change(loop, 2, partial(_stages, number), site)
            elif node := by_extent.get(condition.extent):
                inserter.change(node, 2, partial(_condition, number), site)
    inserter.visit(tree)
    return tree


def _probe(site: Site, method: str, *arguments: ast.expr) -> ast.Call:
    probe = ast.Call(ast.Name(PROBES, ast.Load()), [ast.Constant(site.id)], [])
    return ast.Call(ast.Attribute(probe, method, ast.Load()), list(arguments), [])


def _holders(site: Site) -> list[ast.expr]:
    thunks: list[ast.expr] = []
    for holder in site.holders:
        expression = ast.parse(holder, mode="eval").body
        for node in ast.walk(expression):
            vars(node).pop("lineno", None)
        thunks.append(thunk(expression))
    return thunks


def _owner(site: Site, statement: ast.stmt) -> str | None:
    """The variable that names the object which the statement changes. It may be another at each turn."""
    if site.gauge != "holder" or not site.holders:
        return None
    root = next(node for node in ast.walk(ast.parse(site.holders[0])) if isinstance(node, ast.Name))
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return None if any(name.id == root.id and isinstance(name.ctx, ast.Store) for name in names) else root.id


def _parameters(function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
    return [name.arg for name in ast.walk(function.args) if isinstance(name, ast.arg)]


def _then(first: ast.expr, second: ast.expr) -> ast.expr:
    """Evaluates both and gives the second, as probes' ticks return None."""
    return ast.BoolOp(ast.Or(), [first, second])


def _condition(number: int, site: Site, node: ast.expr, result: ast.expr) -> ast.AST:
    return _probe(site, "condition", ast.Constant(number), result)


def _stages(number: int, site: Site, node: ast.For, result: ast.AST) -> ast.AST:
    node.iter = _probe(site, "stages", ast.Constant(number), node.iter)
    node.body.insert(0, ast.Expr(_probe(site, "next_stage", ast.Constant(number))))
    return result


class _Inserter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._changes: dict[ast.AST, list[tuple[int, Any, Site]]] = {}
        self._owners: dict[Site, str | None] = {}

    def change(self, node: ast.AST, order: int, method: Any, site: Site) -> None:
        self._changes.setdefault(node, []).append((order, method, site))

    def plan(self, site: Site, statement: ast.stmt, inner: ast.expr | None, step: ast.AST | None) -> None:
        change = partial(self.change, site=site)
        if isinstance(statement, FUNCTIONS):
            change(statement, 0, self._cached_function)
            return
        if isinstance(inner, ast.Lambda):
            change(inner, 0, self._lambda)
        elif inner is not None and inner is step and site.gauge == "holder":
            change(inner, 0, self._collecting)
            change(statement, 2, self._lap)
        else:
            change(statement, 0, self._statement)
            self._owners[site] = _owner(site, statement)
        if step is not None:
            change(step, 1, self._tick)
        if isinstance(step, LOOPS):
            change(step, 2, self._lap)
        if site.gauge == "collected" and isinstance(statement, ast.Return) and statement.value:
            change(statement.value, 1, self._watched)
            return
        for call in _own_calls(inner or statement):
            if site.gauge in _WATCHING_CALLS:
                change(call, 1, self._watched)
            elif site.gauge == "duration" and site.focus in (None, extent(call)):
                change(call, 0, self._timed)
            elif site.gauge == "retained" and ast.unparse(call.func).endswith(("backward", "grad")):
                change(call, 0, self._differentiated)

    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        result = node
        for _, method, site in sorted(self._changes.get(node, ()), key=lambda change: change[0]):
            result = method(site, node, result)
        return placed(result, node) if node in self._changes else result

    def _statement(self, site: Site, node: ast.stmt, result: ast.stmt) -> ast.AST:
        probe = _probe(site, "statement", *_holders(site))
        if owner := self._owners.get(site):
            probe.keywords = [ast.keyword("owner", thunk(ast.Name(owner, ast.Load())))]
        return ast.With([ast.withitem(probe)], [result])

    def _lap(self, site: Site, node: ast.stmt, result: ast.stmt) -> ast.AST:
        return ast.With([ast.withitem(_probe(site, "lap"))], [result])

    def _lambda(self, site: Site, node: ast.Lambda, result: ast.AST) -> ast.AST:
        node.body = _probe(site, "evaluate", thunk(node.body), *_holders(site))
        return result

    def _collecting(self, site: Site, node: Any, result: ast.AST) -> ast.AST:
        member = "value" if isinstance(node, ast.DictComp) else "elt"
        setattr(node, member, _probe(site, "collect", getattr(node, member)))
        return result

    def _tick(self, site: Site, node: Any, result: ast.AST) -> ast.AST:
        tick, owner = _probe(site, "tick"), self._owners.get(site)
        if isinstance(node, FUNCTIONS) and node.name != "__init__" and owner in _parameters(node):
            tick = _probe(site, "tick_for", ast.Name(owner, ast.Load()))
        if isinstance(node, ast.stmt):
            body: list[ast.stmt] = vars(node)["body"]
            body.insert(isinstance(node, FUNCTIONS) and ast.get_docstring(node) is not None, ast.Expr(tick))
        else:
            member = next(name for name in ("body", "elt", "key") if name in node._fields)
            setattr(node, member, _then(tick, getattr(node, member)))
        return result

    def _watched(self, site: Site, node: ast.Call, result: ast.expr) -> ast.AST:
        return _probe(site, "watch", result)

    def _timed(self, site: Site, node: ast.Call, result: ast.expr) -> ast.AST:
        return _probe(site, "watch", _then(_probe(site, "begin"), result))

    def _differentiated(self, site: Site, node: ast.Call, result: ast.AST) -> ast.AST:
        """The loss is the receiver or an argument, by the spelling of the call."""
        if isinstance(node.func, ast.Attribute):
            node.func.value = _probe(site, "watch", node.func.value)
        if node.args and not isinstance(node.args[0], ast.Starred):
            node.args[0] = _probe(site, "watch", node.args[0])
        for keyword in node.keywords:
            if keyword.arg in ("outputs", "tensors", "loss"):
                keyword.value = _probe(site, "watch", keyword.value)
        return result

    def _cached_function(self, site: Site, node: ast.FunctionDef, result: ast.AST) -> ast.AST:
        extents = [extent(decorator) for decorator in node.decorator_list]
        index = extents.index(site.focus) if site.focus in extents else 0
        node.decorator_list.insert(index, placed(_probe(site, "watch").func, node))
        called = _probe(site, "called", *(ast.Name(name, ast.Load()) for name in _parameters(node)))
        node.body.insert(ast.get_docstring(node) is not None, ast.Expr(called))
        return result


def _own_calls(node: ast.AST) -> list[ast.Call]:
    """Leaves out the calls that must stay in their frame, and those in the body of a compound statement."""
    calls = []
    pending = list(ast.iter_child_nodes(node))
    while pending:
        child = pending.pop()
        if not isinstance(child, (ast.stmt, ast.Lambda)):
            pending += ast.iter_child_nodes(child)
            if isinstance(child, ast.Call):
                calls.append(child)
    return calls
