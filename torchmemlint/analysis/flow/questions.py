"""What a rule can ask about the code that it is shown."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, TypeVar

from torchmemlint.analysis.flow.answers import NO, UNKNOWN, YES, Answer, Mark, mark
from torchmemlint.analysis.flow.graphs import Graphs
from torchmemlint.analysis.flow.holders import Holders
from torchmemlint.analysis.flow.keeps import Keep
from torchmemlint.analysis.flow.leaks import Leaks
from torchmemlint.analysis.flow.lineage import name_of
from torchmemlint.analysis.flow.modules import is_given, is_module
from torchmemlint.analysis.flow.needs import Needs
from torchmemlint.analysis.flow.reach import Reach, spread
from torchmemlint.analysis.flow.sizes import Sizes
from torchmemlint.analysis.flow.steps import Event, Step, Steps, assumed_about
from torchmemlint.analysis.interpret.tensors import place_named_by
from torchmemlint.analysis.values.base import Frame, Loop, Over, Site, Value
from torchmemlint.analysis.values.data import Alias, Call, Carried, Choice, Result, constant
from torchmemlint.analysis.values.objects import Network
from torchmemlint.analysis.values.run import Run
from torchmemlint.analysis.values.trace import Backward, Move, Operation
from torchmemlint.project.garbage import track
from torchmemlint.project.index import Project
from torchmemlint.project.modules import Scope
from torchmemlint.project.trees import Comprehension
from torchmemlint.project.work import reachable, walk
from torchmemlint.settings import AnalysisOptions

if TYPE_CHECKING:
    from libcst import CSTNode

E = TypeVar("E", Call, Move, Backward, Keep)
# A class of event, or the name of an operation as in `Trace.operations`, where `*` matches anything.
Kind = type[Event] | str


class Flow:
    """One run of the interpreter. A rule gets it `within` one call of the function that it is shown.

    Its methods take libcst nodes. Its parts answer for the values and events that those give.
    """

    frame: Frame
    _source_of: Callable[[CSTNode], ast.AST]

    def __init__(self, run: Run, project: Project, options: AnalysisOptions, needs: Needs) -> None:
        self.run = run
        self.trace = run.trace
        self.project = project
        self.options = options
        self.needs = needs
        self.graphs = Graphs(run.trace, project)
        self.modules = self.graphs.modules
        self.steps = Steps(run.trace, self.modules)
        self.reach = Reach(run, self.modules)
        self.leaks = Leaks(run, project, self.graphs, self.steps, self.reach)
        self.holders = Holders(run.trace, self.modules)
        self.sizes = Sizes(self.graphs)
        self._places: dict[Kind, dict[tuple[Frame, ast.AST], list[tuple[Site, Any]]]] = {}
        # Each remembers what its methods gave, which is a cycle.
        for part in (self.graphs, self.graphs.evidence, self.modules, self.steps, self.leaks):
            track(part)

    def within(self, frame: Frame, source_of: Callable[[CSTNode], ast.AST]) -> Flow:
        flow = copy(self)
        flow.frame, flow._source_of = frame, source_of
        return flow

    @property
    def scope(self) -> Scope:
        return self.frame.scope

    # What is it?

    def value(self, node: CSTNode | None) -> Value | None:
        """None if this run did not get to it."""
        return self.frame.seen.get(self._source_of(node)) if node else None

    def constant(self, node: CSTNode | None) -> object:
        """What it surely is, through variables and calls. Otherwise `...`."""
        return constant(self.value(node))

    def names_a_device(self, value: Value) -> bool:
        """On some path it is an accelerator, or the name of one."""
        return place_named_by(value) == "device"

    def has_graph(self, value: Value) -> bool:
        return any(map(self.graphs.makes_graph, spread([(value, True)])))

    def is_backpropagated(self, *values: Value) -> Answer:
        """Unknown if one of them gets to the function's caller, or to code that was not followed."""
        if any(each in self.reach.first_backward for each in values):
            return YES
        return UNKNOWN if any(map(self.reach.is_lost_sight_of, values)) else NO

    def guesses(self, values: Iterable[Value], step: Loop | None) -> Iterator[Mark]:
        """What only names show about the step, and about the calls that gave those values."""
        if step and (assumption := assumed_about(step)):
            yield Mark(step.frame.scope.module, step.node, assumption)
        for value in values:
            if isinstance(value, Result) and (assumption := self.graphs.assumption(value)):
                yield mark(value.site, assumption)

    # What does it do?

    def events(self, node: CSTNode, kind: type[E], with_callees: bool = False) -> list[E]:
        """What the node did: by itself, or also through the functions that it calls."""
        return self._events(node, kind, with_callees)

    def operations(self, node: CSTNode, *names: str, with_callees: bool = False) -> list[Operation]:
        return [each for name in names for each in self._events(node, name, with_callees)]

    def functions_called_by(self, node: CSTNode) -> list[Scope]:
        """Those of the project that the run followed."""
        source = self._source_of(node)
        return [each.scope for each in self.trace.frames if each.caller and each.caller.node is source]

    def uses_of_model(self, model: Value) -> list[Site]:
        """Where it runs, or goes to code that may run it."""
        calls = (each for each in self.trace.calls if model.subject in (each.callee, each.callee.home))
        escapes = (each for each in self.trace.escapes if each.value.subject is model.subject)
        return [*(each.site for each in calls), *(each.site for each in escapes)]

    def _events(self, node: CSTNode, kind: Kind, with_callees: bool) -> list[Any]:
        found = self.places(kind).get((self.frame, self._source_of(node)), ())
        return [event for site, event in found if with_callees or site is event.site]

    def site_of(self, node: CSTNode, *kinds: Kind) -> Site:
        """Where and when the node led to an event of one of those kinds."""
        key = self.frame, self._source_of(node)
        return next(site for kind in kinds for site, _ in self.places(kind).get(key, ()))

    def is_at(self, node: CSTNode, site: Site | None) -> bool:
        return site is not None and site.frame is self.frame and anchor(site) is self._source_of(node)

    def places(self, kind: Kind) -> dict[tuple[Frame, ast.AST], list[tuple[Site, Any]]]:
        """The nodes of the checked file that led to such events, each with its site and the event."""
        if kind not in self._places:
            self._places[kind] = {}
            for event in self._all(kind):
                for site in filter(self.is_own, event.site.stack()):
                    self._places[kind].setdefault((site.frame, anchor(site)), []).append((site, event))
        return self._places[kind]

    def _all(self, kind: Kind) -> Sequence[Event]:
        trace = self.trace
        if isinstance(kind, str):
            names = [each for each in trace.operations if fnmatchcase(each, kind)] if "*" in kind else [kind]
            return trace.named(*names)
        if kind is Call:
            return [
                each for each in trace.calls if not each.site.context.depth and self._may_be_a_model(each)
            ]
        if kind is Keep:
            return self.leaks.keeps
        return trace.moves if kind is Move else trace.backwards

    def _may_be_a_model(self, call: Call) -> bool:
        is_supplied = call.receiver is None and is_given(call.callee)
        return self.modules.runs(call) or (is_supplied and call.site.context.loop is not None)

    # Where is it?

    def is_own(self, site: Site) -> bool:
        """It is in the checked file, and not in a method that was run only to see what it uses."""
        return site.frame.scope.module is self.project.main and not self.is_afterwards(site)

    def is_afterwards(self, site: Site) -> bool:
        afterwards = self.run.afterwards
        return bool(afterwards) and any(each.frame.scope in afterwards for each in site.stack())

    def own_site(self, site: Site) -> Site | None:
        """The site, or the innermost call in the checked file that led to it."""
        return next(filter(self.is_own, site.stack()), None)

    # What can only the callers tell?

    def open_statements(self) -> Iterator[ast.AST]:
        """Those where a step calls something that the function is given, and it matters what that is."""
        for call in self.trace.calls if self.run.frame else ():
            if call.site.grad is False:
                continue
            if self._is_a_callback(call) and self.is_own(call.site):
                yield call.site.statement
            elif not is_given(call.callee):
                continue
            elif self._is_given_state(call) and (site := self.own_site(call.site)):
                yield site.statement
            elif self._is_open_step(call) and self.is_own(call.site):
                yield call.site.statement

        for keep in self.leaks.keeps if self.run.frame else ():
            if self._keeps_unknown_member(keep) and (site := self.own_site(keep.site)):
                yield site.statement

        for report in self.trace.named("report") if self.run.frame else ():
            if self.is_own(report.site) and self._may_keep_reports(report):
                yield report.site.statement

    def _keeps_unknown_member(self, keep: Keep) -> bool:
        """A model that is passed in gives several things. Its class shows which of them have a graph."""
        outputs = self.graphs.evidence.holders
        if not outputs or self.leaks.has_graph(keep):
            return False
        behind = spread([(keep.value, True)])
        return any(
            isinstance(each, Result) and each in outputs and is_given(each.call.callee) for each in behind
        )

    def _may_keep_reports(self, report: Operation) -> bool:
        """A logger that is passed in may be one of the project's own."""
        if not (report.receiver and is_given(report.receiver)):
            return False
        is_told = self.is_told_of_a_graph(report.site, report.arguments.values())
        return is_told and any(each.adds_to_outside for each in self.project.methods(name_of(report.result)))

    def _is_a_callback(self, call: Call) -> bool:
        """What the user has passed in or registered is told of a step's graph, and gives nothing back."""
        is_listed = any(isinstance(each, Alias) for each in call.callee.homes())
        return (is_listed or is_given(call.callee)) and self.is_told_of_a_graph(
            call.site, call.arguments.values()
        )

    def is_told_of_a_graph(self, call: Site, given: Iterable[Value]) -> bool:
        if call.context.depth or call.node not in call.frame.scope.uses.statements_and_tests:
            return False
        if not any(self.steps.around(call, Step.BATCHES)):
            return False
        return any(each in self.graphs.evidence.live for each in reachable(given, _contents))

    def _is_given_state(self, call: Call) -> bool:
        """It gets what the last round has left, and would be recurrent if it were a module."""
        if not call.site.grad or self.modules.runs(call) or (call.receiver and not is_module(call.receiver)):
            return False
        given = reachable(call.arguments.values(), lambda each: each.parents if type(each) is Alias else ())
        return any(isinstance(each, Carried) and each.loop.over is not Over.CALLS for each in given)

    def _is_open_step(self, call: Call) -> bool:
        """A model may be in eval mode, and a meter may keep what it is given."""
        loop = next(self.steps.around(call.site, Step.BATCHES), None)
        if loop is None or loop.over is Over.CALLS or call.site.context.depth:
            return False
        if self.modules.runs(call):
            return call.in_eval_mode is None and not self._is_always_trained(call, loop)
        live = self.graphs.evidence.live
        return bool(call.receiver) and any(each in live for each in call.arguments.values())

    def _is_always_trained(self, call: Call, loop: Loop) -> bool:
        backward = self.reach.first_backward.get(call.result or call.callee)
        return backward is not None and len(backward.site.conditions(loop)) <= len(call.site.conditions(loop))


def _contents(value: Value) -> Iterable[Value]:
    if isinstance(value, Alias | Choice):
        return value.parents
    if isinstance(value, Carried):
        # An inner loop, such as one over the callbacks, may change what it is in.
        return [value.entry]
    return () if isinstance(value, Network) else value.contents


def anchor(site: Site) -> ast.AST:
    """The node that an event belongs to: a call or a comprehension, or else the assignment around it."""
    is_assignment = isinstance(site.statement, ast.Assign | ast.AugAssign | ast.AnnAssign)
    is_part = is_assignment and not isinstance(site.node, ast.Call | Comprehension)
    return site.statement if is_part and is_in_statement(site) else site.node


def is_in_statement(site: Site) -> bool:
    """Its statement is a simple one with the node in it. In a lambda, it is the statement that calls that."""
    return not hasattr(site.statement, "body") and site.node in walk(site.statement)
