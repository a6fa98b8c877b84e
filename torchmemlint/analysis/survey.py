"""Runs a file from each of its entries, puts each run to the rules, and asks callers where that helps."""

from __future__ import annotations

import ast
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Generic, Protocol, TypeVar

from torchmemlint.analysis import loop_signs, planning
from torchmemlint.analysis.flow.answers import YES, Claim, Truth
from torchmemlint.analysis.flow.holders import arguments_of
from torchmemlint.analysis.flow.needs import Needs
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.interpret import entries
from torchmemlint.analysis.interpret.entries import Entry
from torchmemlint.analysis.values.base import Over, Value
from torchmemlint.project.deep_stack import OutOfTime
from torchmemlint.project.garbage import Arena
from torchmemlint.project.index import MOST_CHARACTERS_READ, Project
from torchmemlint.project.modules import Module, Scope
from torchmemlint.project.trees import last_name
from torchmemlint.project.work import COPIES_IN_A_UNIT, OutOfWork, meter, spend, walk
from torchmemlint.settings import AnalysisOptions

_MOST_CALLERS = 4
_CALLER_DEPTH = 3
# A few seconds' worth, and for a long file several times what its lines usually take.
_WORK_OF_A_FILE, _WORK_OF_A_CHARACTER = 5_000_000, 40


class Rules(Protocol):
    def wants(self, scope: Scope) -> bool: ...
    def claims(self, flow: Flow) -> Iterable[Claim]: ...


R = TypeVar("R", bound=Rules)


@dataclass
class Survey(Generic[R]):
    project: Project
    options: AnalysisOptions
    # Not called for a file that has nothing to do with torch.
    rules: Callable[[], R]
    # The lines at which a run had too little work left to follow more calls, or to end.
    gave_up_at: set[int] = field(default_factory=set)
    # The lines from which it did not go all the way, and how far it went.
    limits: set[tuple[int, str]] = field(default_factory=set)
    is_out_of_time: bool = False
    _visited: set[ast.AST | Scope] = field(default_factory=set)
    _runs: dict[Entry, tuple[list[Claim], set[ast.AST | Scope]]] = field(default_factory=dict)
    # For a method, those of `self` that its loops call and that its class leaves to subclasses.
    _left_open: dict[Scope, set[str]] = field(default_factory=dict)
    _repeated: set[Scope] = field(default_factory=set)
    _with_gradients: set[Scope] = field(default_factory=set)
    _needs: Needs = field(default_factory=Needs)

    @property
    def is_a_test(self) -> bool:
        return _is_a_test(self.project.main)

    def claims(self) -> list[Claim]:
        main = self.project.main
        found: list[Claim] = []
        try:
            with meter.allowing(_WORK_OF_A_FILE + _WORK_OF_A_CHARACTER * len(main.text)):
                self._explore(main, found)
        except OutOfWork:
            self.gave_up_at.add(1)
        except OutOfTime:
            self.is_out_of_time = True
        if self.project.is_exhausted:
            self.limits.add(
                (1, f"only {MOST_CHARACTERS_READ:,} characters of other files were read for this one")
            )
        return found

    def _explore(self, main: Module, found: list[Claim]) -> None:
        if self.is_a_test and not self.options.with_suspects:
            return
        if not planning.reaches_torch(self.project, main):
            return
        for scope in planning.entries(main, self.rules().wants):
            if scope not in self._visited or (planning.is_a_step(scope) and scope not in self._repeated):
                found += self._with_callers(scope, _CALLER_DEPTH)[0]
                for subclass in islice(self._completing(scope), _MOST_CALLERS):
                    found += self._run(Entry(scope, subclass))[0]
                continue
            if "eval" in scope.uses.called and scope not in self._with_gradients:
                # Its callers in this file turn gradients off. Those in others may not.
                others = (each for each in self._callers(scope) if each.module is not main)
                for caller in islice(others, _MOST_CALLERS):
                    found += self._with_callers(caller, _CALLER_DEPTH - 1)[0]
            if scope in self._needs.collectors:
                # Another caller may not need the graphs.
                own = takewhile(lambda each: each.module is main, self._callers(scope))
                for caller in islice((each for each in own if each not in self._visited), _MOST_CALLERS):
                    found += self._with_callers(caller, _CALLER_DEPTH - 1)[0]
            if _has_unvisited(scope, self._visited):
                # Its callers' constants skipped a branch. Other callers may take it.
                before = set(self._visited)
                spend(len(before) // COPIES_IN_A_UNIT)
                found += [claim for claim in self._run(Entry(scope))[0] if claim.statement not in before]

    def _run(self, entry: Entry) -> tuple[list[Claim], set[ast.AST | Scope]]:
        if entry not in self._runs:
            arena = Arena()
            try:
                # One function must leave work for the others.
                with meter.allowing(meter.left // 2):
                    self._runs[entry] = self._run_afresh(entry)
            except OutOfWork:
                self._runs[entry] = [], set()
                self.gave_up_at.add(self._line_of(entry.scope))
            # A rule's claim needs its run's values until the check ends.
            if all(type(claim) is Claim for claim in self._runs[entry][0]):
                arena.free()
        return self._runs[entry]

    def _line_of(self, scope: Scope) -> int:
        return getattr(scope.node, "lineno", 1) if scope.module is self.project.main else 1

    def _run_afresh(self, entry: Entry) -> tuple[list[Claim], set[ast.AST | Scope]]:
        """The claims of a run, and what it went through."""
        flow, claims = self._read(entry, with_other_methods=False)
        if flow.run.instance and any(claim.holder for claim in claims) and _has_kept_on_self(flow):
            # Another method may use or empty what this one fills.
            flow, claims = self._read(entry, with_other_methods=True)
        run = flow.run
        self._visited |= run.visited
        self._left_open.setdefault(entry.scope, _unfollowed_methods(flow))
        for frame in run.trace.frames:
            loops = frame.caller.loops() if frame.caller and frame.scope in run.visited else ()
            if any(loop.over is not Over.CALLS or loop.hook for loop in loops):
                self._repeated.add(frame.scope)
            if frame.caller is None or frame.caller.grad is not False:
                self._with_gradients.add(frame.scope)
        if run.gave_up_at:
            site = flow.own_site(run.gave_up_at)
            self.gave_up_at.add(getattr(site.statement, "lineno", 1) if site else self._line_of(entry.scope))
        for where, reason in run.limits:
            if site := flow.own_site(where):
                self.limits.add((getattr(site.statement, "lineno", 1), reason))
        self._needs.note(run, flow.reach, flow.leaks)
        return claims, run.visited

    def _read(self, entry: Entry, with_other_methods: bool) -> tuple[Flow, list[Claim]]:
        run = entries.start(self.project, entry, self.options.large_size, with_other_methods)
        flow = Flow(run, self.project, self.options, self._needs)
        return flow, [*self.rules().claims(flow), *(Claim(statement=each) for each in flow.open_statements())]

    def _with_callers(self, scope: Scope, depth: int) -> tuple[list[Claim], set[ast.AST | Scope]]:
        """What its callers show about a statement replaces what the function shows on its own."""
        claims, visited = self._run(Entry(scope))
        spend(len(claims))
        unsettled = {claim.statement for claim in claims if not claim.is_settled}
        from_callers: list[Claim] = []
        answered: set[ast.AST] = set()
        shown = {claim.statement for claim in claims if claim.answer == YES}
        for number, caller in enumerate(self._callers(scope) if unsettled else ()):
            spend(len(shown) + len(from_callers))
            # Only all of its callers together can clear a finding.
            is_enough = number >= _MOST_CALLERS and shown & answered <= {
                each.statement for each in from_callers
            }
            if is_enough or not depth:
                reason = f"only {number} callers" if depth else f"only {_CALLER_DEPTH} levels of callers"
                lines = (getattr(each, "lineno", 1) for each in unsettled - answered)
                self.limits.update((line, f"{reason} were asked about this") for line in lines)
                break
            found, reached = self._with_callers(caller, depth - 1)
            # A caller that is further away may lose sight of what a nearer one has shown.
            unknown = {each.statement for each in found if each.answer.truth is Truth.UNKNOWN}
            answered |= (unsettled & reached) - (shown & unknown)
            from_callers += found
        return [
            *(claim for claim in claims if claim.is_settled or claim.statement not in answered),
            *from_callers,
        ], visited

    def _completing(self, method: Scope) -> Iterator[Scope]:
        """The subclasses that say what a base class's loop does."""
        wanted = self._left_open.get(method)
        for cls in self.project.subclasses(method.parent) if wanted and method.parent else ():
            is_test = cls.module is not method.module and _is_a_test(cls.module)
            if wanted and wanted & cls.locals and method.name not in cls.locals and not is_test:
                yield cls

    def _callers(self, scope: Scope) -> Iterable[Scope]:
        """Those in its own file come first."""
        is_nested = scope.parent and scope.parent.parent and not scope.is_method
        builds_a_module = scope.name == "__init__" and loop_signs.is_of_a_module(scope)
        if scope.name in ("", "forward", "__call__") or is_nested or builds_a_module:
            return []
        return (
            caller
            for caller in self.project.callers(scope)
            if (caller.name or not caller.parent)
            and not caller.is_class
            and (caller.module is scope.module or not _is_a_test(caller.module))
        )


def _unfollowed_methods(flow: Flow) -> set[str]:
    """Those of `self` that a loop calls, if it keeps anything; and the empty ones that it gives a graph."""
    instance = flow.run.instance
    empty = (
        each
        for each in flow.trace.frames
        if instance and each.receiver is instance and not each.scope.uses.names
    )
    told = {
        each.scope.name
        for each in empty
        if each.caller and flow.is_told_of_a_graph(each.caller, list(arguments_of(each).values())[1:])
    }
    calls = [each for each in flow.trace.calls if instance and each.receiver is instance]
    keeping = {each.loop for each in flow.leaks.keeps if flow.is_own(each.site)} if calls else ()
    return told | {call.method for call in calls if any(loop in keeping for loop in call.site.loops())}


def _has_kept_on_self(flow: Flow) -> bool:
    trace = flow.trace
    holders = [*(keep.holder for keep in trace.additions), *(store.cell.owner for store in trace.stores)]
    return any(
        isinstance(each, Value) and any(home is flow.run.instance for home in each.homes())
        for each in holders
    )


def _has_unvisited(scope: Scope, visited: set[ast.AST | Scope]) -> bool:
    return any(
        side[0] not in visited and not isinstance(side[0], ast.Raise | ast.Pass)
        for node in walk(scope.node)
        if isinstance(node, ast.If) and node in visited
        for side in (node.body, node.orelse)
        if side
    )


def _is_a_test(module: Module) -> bool:
    """A test runner would collect it. A script named `test.py` that evaluates a model is none."""
    bases = {last_name(base) for scope in module.top.children for base in getattr(scope.node, "bases", ())}
    if "pytest" in module.packages or "TestCase" in bases:
        return True
    name = os.path.basename(module.path)
    if not (name.startswith("test_") or name.endswith("_test.py")):
        return False
    return any(scope.name.startswith("test") and scope.name not in module.called for scope in module.scopes)
