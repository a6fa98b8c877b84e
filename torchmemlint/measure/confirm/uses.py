"""Asks the analysis of `check` which backward passes may use the graphs that a statement keeps."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

from torchmemlint.analysis.flow.mentions import Mention, mentions_anywhere, mentions_in
from torchmemlint.analysis.flow.reach import spread
from torchmemlint.analysis.interpret import entries
from torchmemlint.analysis.values.base import Value
from torchmemlint.analysis.values.objects import Container
from torchmemlint.analysis.values.run import Run
from torchmemlint.project.deep_stack import on_deep_stack
from torchmemlint.project.garbage import Arena
from torchmemlint.project.index import Project
from torchmemlint.project.modules import Scope
from torchmemlint.project.work import OutOfWork, meter, reachable
from torchmemlint.runtime.confirm.plan import Condition, Site
from torchmemlint.runtime.confirm.syntax import contains, extent
from torchmemlint.settings import AnalysisOptions

# The nearest scopes are run, each with as much work as `check` allows a run.
_MOST_RUNS, _WORK_OF_A_RUN = 24, 2_500_000
# These mentions take nothing out of a holder.
_FILLING = ("append", "extend", "clear", "=", "[]=")


def backward_calls(project: Project, statement: ast.stmt, site: Site) -> list[Condition]:
    """With the calls on the way to them. Each reader of the holder is run, however it may be called."""
    top, *definitions = project.main.scopes
    own = [top, *(it for it in definitions if contains(it.node, site.statement))]
    holders = (ast.parse(text.partition("[")[0], mode="eval").body for text in site.holders)
    mentions = [it for holder in holders for it in _mentions(project, own[-1], holder) if _is_a_read(it)]
    found: dict[ast.AST, Condition] = {}
    under_way: set[ast.AST] = set()

    def ask(scope: Scope) -> None:
        run = entries.start(project, entries.Entry(scope), AnalysisOptions().large_size, False)
        callers = (it.caller for it in run.trace.frames if it.scope is own[-1] and it.caller)
        under_way.update(call.node for caller in callers for call in caller.stack())
        kept = set(_stored(run, statement) if statement in run.visited else _read(run, mentions))
        for backward in run.trace.backwards if kept else ():
            if not kept.isdisjoint(spread([(backward.root, True)], through_numbers=True)):
                for call in (it for it in backward.site.stack() if isinstance(it.node, ast.Call)):
                    path = call.frame.scope.module.path
                    found[call.node] = Condition("use", path, extent(call.node), ast.unparse(call.node))

    scopes = reachable([own[-1], *(it.scope for it in mentions)], partial(_leading_to, project))
    for scope in islice((it for it in scopes if not it.is_class), _MOST_RUNS):
        arena = Arena()
        with suppress(OutOfWork), meter.allowing(_WORK_OF_A_RUN):
            on_deep_stack(partial(ask, scope))
        arena.free()
    # A call that leads to the statement too has not returned, or a snippet starts within it.
    return [it for node, it in found.items() if node not in under_way]


def _leading_to(project: Project, scope: Scope) -> Iterator[Scope]:
    """A method or a closure may be reached with no mention of it, through what is around it."""
    if scope.name:
        yield from project.callers(scope)
    if scope.parent and (scope.parent.parent or not scope.name):
        yield scope.parent


def _stored(run: Run, statement: ast.stmt) -> Iterator[Value]:
    trace = run.trace
    stores = [(it.site, it.value) for it in trace.outer_stores]
    bindings = [it for frame in trace.frames for cell in frame.cells.values() for it in cell.history]
    additions = [(it.site, it.holder) for it in trace.additions]
    for site, value in (*stores, *additions):
        # What is set up only when it is first read has a time before the run.
        if site.time > 0 and any(call.statement is statement for call in site.stack()):
            yield value
    yield from (bound for site, bound in bindings if bound and site.statement is statement)


def _read(run: Run, mentions: list[Mention]) -> Iterator[Value]:
    """In a run that does not get to the statement."""
    for frame in run.trace.frames:
        for value in (frame.seen[it.node] for it in mentions if it.node in frame.seen):
            yield value
            # It may be empty, as it was made, so that no loop over it was run. A later loss may need one.
            if isinstance(value, Container) and not value.cells:
                yield from (it.root for it in run.trace.backwards if it.site.time > frame.start)


def _is_a_read(mention: Mention) -> bool:
    return mention.how not in _FILLING and mention.taker != "len"


def _mentions(project: Project, scope: Scope, holder: ast.expr) -> list[Mention]:
    if not isinstance(holder, ast.Name):
        return mentions_anywhere(project, scope, holder)
    while scope.parent and holder.id not in scope.locals:
        scope = scope.parent
    found = mentions_in(scope, holder)
    for module in () if scope.parent else project.importers(scope.module):
        spelling = holder if holder.id in module.top.imported else ast.Attribute(holder, holder.id)
        found += mentions_in(module.top, spelling)
    return [
        it for it in found if it.scope.parent is None or it.scope is scope or holder.id not in it.scope.locals
    ]
