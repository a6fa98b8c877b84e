"""What the rules about kept graphs share: their patterns, their costs, and the fix that detaches."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterator

import libcst as cst

from torchmemlint.analysis.flow.answers import NO, YES, Answer, Mark, maybe, text_at, unless
from torchmemlint.analysis.flow.graphs import is_trainable
from torchmemlint.analysis.flow.keeps import Keep
from torchmemlint.analysis.flow.leaks import Fate, Graph
from torchmemlint.analysis.flow.lineage import effect_of, is_one_of
from torchmemlint.analysis.flow.mentions import mentions_anywhere, mentions_in
from torchmemlint.analysis.flow.modules import is_module
from torchmemlint.analysis.flow.questions import Flow, anchor
from torchmemlint.analysis.flow.sizes import shape_of
from torchmemlint.analysis.flow.steps import Step, during, repetition
from torchmemlint.analysis.values.base import Frame, Loop, Over, Site, Value
from torchmemlint.analysis.values.data import Const, Member, Plain, Result, Tensor, leaves
from torchmemlint.analysis.values.objects import Container, Lazy, Network, streams_in
from torchmemlint.findings import Edit, Fix, Level
from torchmemlint.knowledge.libraries import accelerate
from torchmemlint.knowledge.python import REMOVES
from torchmemlint.knowledge.torch_operations import SEVERAL, Effect
from torchmemlint.project.trees import last_name
from torchmemlint.rules.edits import Editor, bracketed, method_call, render
from torchmemlint.rules.graphs.amounts import are_few_nodes, reads_one_text
from torchmemlint.rules.patterns import arguments, dotted, elements, listed, receiver, store_in, targets
from torchmemlint.rules.rule import Report, Rule
from torchmemlint.rules.safety.proof import Proof

_COSTS: dict[Fate, tuple[Level, str]] = {
    Fate.FREED: ("warning", "backward() has freed the activations, so what grows is mostly host memory"),
    Fate.KEPT: ("error", "no backward() frees the activations, so they all stay on the model's device"),
    Fate.OF_WEIGHTS: ("warning", "each step adds graph nodes, so what grows is mostly host memory"),
    Fate.RAISES: ("error", "the second step's backward() runs into the first step's freed graph, and raises"),
    Fate.RETAINED: (
        "error",
        "every step's activations are retained, and each backward() is slower than the last",
    ),
    Fate.SPENT: ("warning", "the graphs of earlier steps stay, and a backward() that reaches one raises"),
    Fate.UNSEEN: ("warning", "the graph gets longer with every call made with gradients on"),
}
# Causes that one rule's finding explains for another. They may come with the loop where it happens.
GRADIENTS_ON, SHARED_GRAPH = "gradients are on", "a module carries a graph from step to step"
_UNNAMED_HOLDERS: dict[type, str] = {cst.Call: "this call", cst.Return: "the function's cache"}
PUT_OFF = "a generator runs where its items are taken, so put that loop under `torch.no_grad()`"
SMALL_GRAPH = "the model is narrow or shallow, so it matters only with a large input"


def piles_up(flow: Flow, keep: Keep, graph: Graph) -> Answer:
    """Whether the graphs pile up for nothing, and for long enough to matter."""
    answer = graph.exists & _piles_up_as_seen(flow, keep, graph) if graph.sources else graph.exists
    if answer == YES and keep.module and keep.site.context.depth:
        name = keep.attribute_of(keep.module)
        return unless(_may_be_reset_unseen(flow, keep, name), f"`{name}` may be reset at every step")
    return answer


def _may_be_reset_unseen(flow: Flow, keep: Keep, name: str) -> bool:
    """Code that is in use resets an attribute of that name, and the run did not see on which module."""
    scope = keep.site.frame.scope
    attribute = ast.Attribute(ast.Name("self"), name)
    for mention in mentions_anywhere(flow.project, scope, attribute) if name.isidentifier() else ():
        is_own = mention.scope is scope or mention.scope.name == "__init__"
        # Under another name, any removal in that function may be from it.
        uses = {mention.how} if mention.how else mention.scope.uses.called
        if is_own or uses.isdisjoint(("=", "clear", "del[]", "detach_", *REMOVES)):
            continue
        owners = [each.seen.get(mention.owner) for each in flow.trace.frames if each.scope is mention.scope]
        if any(each and each.subject is keep.module for each in owners):
            continue
        if (
            not mention.scope.is_method
            or any(flow.project.callers(mention.scope))
            or _is_handed_on(flow, keep)
        ):
            return True
    return False


def _is_handed_on(flow: Flow, keep: Keep) -> bool:
    """Each step gives the model to code that was not followed, which may call any of its methods."""
    return any(each.value.subject in keep.owners for each in during(flow.reach.escapes, keep.loop))


def _piles_up_as_seen(flow: Flow, keep: Keep, graph: Graph) -> Answer:
    if all(_may_only_convert(each, keep) for each in graph.sources):
        return maybe("the call may hand its argument back, as a move to a device does")
    is_beside_batches = graph.fate is Fate.KEPT and flow.steps.kind(keep.loop) < Step.BATCHES
    needs_weights = is_beside_batches or graph.fate is Fate.RAISES
    if needs_weights and all(map(flow.graphs.may_be_weightless, graph.sources)):
        return maybe("nothing shows that what computes it has weights")
    if graph.fate is Fate.RAISES:
        # Code that is in use does not raise, so a doubt about the graph is mostly right.
        is_inferred = not any(map(flow.graphs.makes_graph, graph.sources))
        return unless(is_inferred, "only the backward pass suggests that it has a graph") & unless(
            _may_be_cut_unseen(flow, keep), "the model was not followed, and may detach it"
        )
    if graph.fate is Fate.RETAINED:
        # A few backward passes that change no weights may be meant to go through the whole chain.
        return (
            YES if during(flow.trace.named("step"), keep.loop) else flow.steps.is_long(keep.loop, Step.LOADER)
        )
    if graph.fate is Fate.FREED or keep.is_seed:
        if all(_is_last_of_a_pass(each, keep.loop) for each in graph.sources):
            return NO
        return (
            flow.steps.is_long(keep.loop)
            & unless(_lasts_one_update(flow, keep), "it is started afresh at each optimizer step")
            & unless(are_few_nodes(flow, keep, graph), "it holds only a few freed graphs")
        )
    is_brief = flow.steps.is_short_rollout(keep.loop)
    return (
        ~flow.leaks.is_needed(keep, graph)
        & flow.steps.is_long(keep.loop)
        & unless(is_brief, f"it is dropped after {keep.loop.count} rounds")
        & unless(
            graph.fate is Fate.KEPT and reads_one_text(flow, keep),
            "each round gives the model a single token",
        )
    )


def _may_be_cut_unseen(flow: Flow, keep: Keep) -> bool:
    """The state goes through a model of unknown class, and another file has one that detaches something."""
    callees = (each.call.callee for each in keep.chain if isinstance(each, Result))
    return not all(isinstance(each, Network) for each in callees) and flow.leaks.has_a_detaching_model


def _may_only_convert(source: Value, keep: Keep) -> bool:
    """As in `x = convert(x)`, where only a backward pass suggests that it is a module."""
    if not isinstance(source, Result) or any(map(is_module, source.call.callee.homes())):
        return False
    return source is keep.value and keep.chain.issuperset(source.call.arguments.values())


def gradients_on(flow: Flow, site: Site, within: Frame) -> list[Hashable]:
    """That function, and each of its loops around the site, if one `no_grad` there would do."""
    updates = [each.site.time for each in flow.trace.backwards]
    updates += [each.site.time for each in flow.trace.named("step")]
    blocks = [(each.node, each.start, each.end) for each in site.loops() if each.frame is within]
    if within.scope.parent:
        blocks.append((within.scope.node, within.start, within.end))
    return [
        (GRADIENTS_ON, node)
        for node, start, end in blocks
        if not any(start <= time <= end for time in updates)
    ]


def graded(flow: Flow, keep: Keep, graph: Graph) -> tuple[Level, str]:
    """Its level and its cost."""
    level, cost = _COSTS[graph.fate]
    is_bounded = all(map(flow.steps.is_bounded, flow.leaks.loops[keep.site]))
    return "warning" if is_bounded and graph.fate is not Fate.RAISES else level, cost


def is_put_off(loop: Loop | None) -> bool:
    """It goes through a generator expression or a `map` that was made with gradients off."""
    lazy = (each for each in streams_in(loop.source if loop else None) if isinstance(each, Lazy))
    return any(each.site.grad is False for each in lazy)


def _is_inference(flow: Flow, keep: Keep, graph: Graph) -> bool:
    """To detach ends the leak, and each call would still record its graph."""
    is_evaluated = any(isinstance(each, Result) and each.call.in_eval_mode for each in graph.sources)
    return is_evaluated and graph.fate is Fate.KEPT and not during(flow.trace.backwards, keep.loop)


def _is_last_of_a_pass(source: Value, loop: Loop) -> bool:
    """One freed graph for each epoch comes to nothing."""
    inner = (each for each in source.site.loops() if each.start > loop.start)
    return any(each.over is Over.LOADER and not each.feeds for each in inner)


def _lasts_one_update(flow: Flow, keep: Keep) -> bool:
    """With gradient accumulation, the update follows the loop, or is in a branch that resets the holder."""
    steps, loop = flow.trace.named("step"), keep.loop
    if not during(steps, loop) and flow.leaks.loops[keep.site] == [loop] and _counts(loop):
        return any(each.site.time > loop.end and each.site.frame is loop.frame for each in steps)
    updates = [each.site for each in steps if each.site.context.loop is loop]
    conditions = {guard.key for site in updates for guard in site.conditions(loop)}
    for reset in keep.resets:
        test = flow.trace.tests.get(reset.key)
        if reset.key in conditions or (isinstance(test, Member) and test.key == accelerate.IS_UPDATING):
            return True
    return False


def _total(keep: Keep) -> Hashable:
    """The same for each run."""
    return keep.loop.node, keep.cell and keep.cell.key


def _counts(loop: Loop) -> bool:
    return isinstance(loop.node, ast.For) and last_name(getattr(loop.node.iter, "func", loop.node)) == "range"


class KeepingRule(Rule):
    watches = (Keep,)

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Keep) -> bool:
        graph = flow.leaks.graph(event)
        return graph is not None and graph.blamed is site

    def graphs_kept_by(self, node: cst.CSTNode) -> Iterator[tuple[Keep, Graph]]:
        """Where the node, or a function that it hands a graph to, adds it to what outlives the step."""
        for keep in self.flow.events(node, Keep, with_callees=True):
            graph = self.flow.leaks.graph(keep)
            if graph and self.flow.is_at(node, graph.blamed):
                yield keep, graph

    def report_graph(
        self,
        node: cst.CSTNode,
        keep: Keep,
        graph: Graph,
        message: str,
        *,
        help: str,
        holder: cst.CSTNode | None,
        fix: Callable[[Editor], Fix | None] | None,
        when: Answer | None = None,
    ) -> Report:
        flow, (level, cost) = self.flow, graded(self.flow, keep, graph)
        statement = graph.blamed.statement
        if keep.site.frame.scope.module is not self.module and not self.terms(
            store_in(node).values, keep, graph
        ):
            help += f": in `{keep.site.frame.scope.name}`, at `{text_at(keep.site)}`"
        if is_put_off(keep.loop):
            help = PUT_OFF
        elif _is_inference(flow, keep, graph):
            help += ", and use `torch.no_grad()` while the model is in eval mode"
        report = self.report(
            node,
            message,
            when=piles_up(flow, keep, graph) if when is None else when,
            level=level,
            cost=cost,
            help=help,
            step=keep.loop,
            holder=holder,
            trail=[graph.origin, repetition(keep.loop), *self._way_into(node, keep, graph)],
            rests_on=sorted(graph.live, key=lambda each: each.born),
            # One fix must be right for every caller.
            fix=fix and (lambda editor: None if statement in flow.needs.statements else fix(editor)),
            ask_callers=graph.fate in (Fate.KEPT, Fate.OF_WEIGHTS, Fate.UNSEEN),
        )
        report.causes, report.assumption = [statement], graph.assumption
        if graph.fate in (Fate.KEPT, Fate.OF_WEIGHTS):
            # If one caller backpropagates what this keeps, the fault is that of another: see TML106.
            report.provided = lambda: not flow.needs.is_kept_for_training(keep, graph)
        # An outer loop that only takes over what this one has piled up has no fault of its own.
        outer = [each for each in keep.site.loops() if each.start < keep.loop.start]
        report.explains = [(each.site.node, loop.node) for each in graph.sources for loop in outer]
        if all(flow.steps.of(each.site) is not keep.loop for each in graph.sources):
            report.follows_from = [(each.site.node, keep.loop.node) for each in graph.sources]
        report.causes += self._shared_causes(keep, graph, holder)
        report.aside, report.is_part_of_the_fix = "a graph is kept here too", True
        if keep.is_seed:
            report.follows_from.append(_total(keep))
            report.aside = "its first value has a graph too"
        else:
            report.explains.append(_total(keep))
        if graph.fate is Fate.RETAINED:
            report.explains.append((SHARED_GRAPH, keep.loop.node))
        if graph.fate is Fate.KEPT and report.answer == YES:
            loops = [keep.loop, *(flow.steps.of(each.site) for each in graph.sources)]
            report.explains += [
                (GRADIENTS_ON, each.node) for each in loops if each and not flow.steps.trains(each)
            ]
            report.explains += gradients_on(flow, keep.site, within=keep.loop.frame)
            # In a loop that trains, a `no_grad` around the call alone would end the leak.
            calls = (site for each in graph.sources for site in each.site.stack())
            report.explains += [(GRADIENTS_ON, each.node) for each in calls if each.time > keep.loop.start]
        return report

    def _shared_causes(self, keep: Keep, graph: Graph, holder: cst.CSTNode | None) -> Iterator[Hashable]:
        """Nothing is freed until every line that keeps a graph, or that feeds a holder, is changed."""
        flow, loop = self.flow, keep.loop
        if graph.fate in (Fate.KEPT, Fate.FREED):
            for source in graph.sources:
                calls = (each.node for each in source.site.stack() if each.time > loop.start)
                yield graph.fate, loop.node, *calls
        if holder and dotted(_unindexed(holder)) not in ("", "self"):
            yield graph.fate, flow.leaks.loops[keep.site][-1].node, flow.scope, dotted(_unindexed(holder))
        # In a search, a sampler or a recurrent module, all that is kept hangs on one graph.
        is_one_sequence = graph.fate is Fate.KEPT and flow.steps.kind(loop) < Step.BATCHES
        if is_one_sequence or graph.fate is Fate.UNSEEN:
            yield SHARED_GRAPH, loop.node

    def _way_into(self, node: cst.CSTNode, keep: Keep, graph: Graph) -> list[Mark]:
        if not graph.sources:
            return []
        if self.flow.is_at(node, keep.site):
            return [self.mark(node, "and it is kept here")]
        kept = Mark(keep.site.frame.scope.module, anchor(keep.site), "and kept here")
        return [self.mark(node, "it is handed over here"), kept]

    def kept_in(self, holder: cst.CSTNode | None, terms: list[cst.BaseExpression], node: cst.CSTNode) -> str:
        """The message for a total or a container."""
        subject = self.quoted(holder)
        if holder is None or dotted(holder) == "self":
            subject = _UNNAMED_HOLDERS.get(type(node), "this comprehension")
        what = f"every step's {self.quoted(terms[0])}" if terms else "every step"
        return f"{subject} keeps the autograd graph of {what}"

    def how_to_detach(self, terms: list[cst.BaseExpression], or_number: bool = False) -> str:
        if not terms:
            return "detach each tensor where it is kept"
        if len(names := list(dict.fromkeys(map(self.text, terms)))) > 1:
            return f"detach {listed(names)}"
        if self._is_a_bundle(terms[0]):
            return f"detach each tensor in {self.quoted(terms[0])}"
        is_primary = isinstance(terms[0], cst.Name | cst.Attribute | cst.Subscript | cst.Call)
        term = self.text(terms[0]) if is_primary else f"({self.text(terms[0])})"
        if or_number and self._is_a_loss(terms[0]):
            return f"use `{term}.detach()`, or `{term}.item()` for a Python number"
        return f"use `{term}.detach()`"

    def _is_a_loss(self, term: cst.BaseExpression) -> bool:
        """So it is one number."""
        value = self.flow.value(term)
        roots = self.flow.graphs.evidence.roots
        return value is not None and (
            value in roots or (effect_of(value) is Effect.LOSS and not shape_of(value))
        )

    def _is_a_bundle(self, term: cst.BaseExpression) -> bool:
        """A tuple, a dict or an object, which has no `detach`."""
        if isinstance(made := self.flow.value(term), Tensor) and made.name in SEVERAL:
            return True
        value = None if self._is_tensor(term) else self.flow.value(term)
        bundles = self.flow.graphs.evidence.holders
        options = leaves(value) if value else ()
        return any(each.is_object or each.subject in bundles or each.subject.cells for each in options)

    def target(self, node: cst.CSTNode, keep: Keep) -> cst.CSTNode | None:
        """Which of the things that the statement assigns keeps it."""
        assigned = targets(node) if isinstance(node, cst.Assign) else []
        own = (each for each in assigned if self.syntax.source_of(each) is keep.site.node)
        return next(own, store_in(node).holder)

    def terms(self, given: list[cst.BaseExpression], keep: Keep, graph: Graph) -> list[cst.BaseExpression]:
        """The parts of those expressions that bring the step's graph in."""
        found, written = [], self.flow.value(receiver(self.tree_at(keep.site))) if keep.in_place else None
        for node in given:
            value = self.flow.value(node)
            if value is None or value is written:
                continue
            if operands := self._operands(node, value, keep):
                parts = self.terms(operands, keep, graph)
                is_a_tensor = parts and not any(map(self._was_a_number, parts))
                found += [node] if is_a_tensor and self._has_other_graphs(node, value, keep, graph) else parts
            elif value in keep.chain or (keep.addition and value.subject is keep.holder):
                continue
            elif not graph.live.isdisjoint((value, *leaves(value))) or _is_weight_behind(value, graph):
                found.append(node)
        return found

    def _was_a_number(self, term: cst.BaseExpression) -> bool:
        """As a loop's variable is, for some entries of a dict of metrics."""
        cell = self.flow.frame.cells.get(term.value) if isinstance(term, cst.Name) else None
        return any(isinstance(each, Const | Plain) for _, each in (cell.history if cell else ()))

    def _has_other_graphs(self, node: cst.BaseExpression, value: Value, keep: Keep, graph: Graph) -> bool:
        """An operand may bring in a graph that the run did not see, so only the whole can be detached."""
        if not isinstance(node, cst.BinaryOperation) or not value.is_tensor or value in keep.chain:
            return False
        others = (each for each in value.parents if each not in graph.live and each.born > keep.loop.start)
        return any(map(self.flow.graphs.evidence.is_computed, others))

    def _operands(self, node: cst.BaseExpression, value: Value, keep: Keep) -> list[cst.BaseExpression]:
        match node:
            case cst.List() | cst.Tuple() | cst.Set() | cst.Dict():
                return elements(node)
            case cst.BinaryOperation() | cst.BooleanOperation():
                return [each for each in self.syntax.children(node) if isinstance(each, cst.BaseExpression)]
            case cst.UnaryOperation():
                return [node.expression]
            case cst.IfExp():
                return [node.body, node.orelse]
            case cst.Call() if value in keep.chain or (isinstance(value, Container) and value.fields):
                return [*filter(None, [receiver(node)]), *arguments(node)]
        return []

    def can_detach(self, terms: list[cst.BaseExpression], keep: Keep) -> bool:
        """The newest entry of a list may be what is backpropagated."""
        if any(map(self._is_a_bundle, terms)):
            return False
        holder = receiver(self.tree_at(keep.site)) if keep.addition else None
        mentions = mentions_in(keep.site.frame.scope, self.syntax.source_of(holder)) if holder else []
        return bool(terms) and all(each.how != "[]" for each in mentions)

    def detach(
        self, editor: Editor, node: cst.CSTNode, terms: list[cst.BaseExpression], keep: Keep
    ) -> Fix | None:
        """A term that may be a number is tested first."""
        if not self.can_detach(terms, keep):
            return None
        unproved = [each for each in terms if not self._is_proved_tensor(editor, each)]
        proofs = (editor.proves(Proof.can_detach, each, each in unproved) for each in terms)
        has_torch = self.module.binds_torch(self.flow.scope)
        is_safe = all(has_torch and self._can_be_tested(each) for each in unproved) and all(proofs)
        # The user reads an unsafe fix, so that tests only what is likely to be a number at times.
        doubtful = [each for each in terms if self._can_be_tested(each) and not self._is_tensor(each)]
        tested = unproved if is_safe else doubtful
        test = "torch.is_tensor({})" if has_torch else 'hasattr({}, "detach")'
        whole = store_in(node).values
        edits = (_detached(editor, each, test if each in tested else "", each in whole) for each in terms)
        return editor.fix("detach what is kept", *edits, safe=is_safe)

    def _is_proved_tensor(self, editor: Editor, term: cst.BaseExpression) -> bool:
        return editor.proves(Proof.is_tensor, term) or editor.proves(Proof.is_backpropagated, term)

    def _is_tensor(self, term: cst.BaseExpression) -> bool:
        """In other runs too. A parameter may be a number there, and so may what another branch assigns."""
        frame, value = self.flow.frame, self.flow.value(term)
        if value and self._is_backpropagated_here(term, value):
            return True
        values = [value] if isinstance(term, cst.Call | cst.BinaryOperation) else [None]
        if isinstance(term, cst.Name) and term.value in frame.cells:
            mentions = mentions_in(frame.scope, self.syntax.source_of(term))
            if all(each.node in frame.seen for each in mentions if each.how == "="):
                values = [each for _, each in frame.cells[term.value].history]
        return all(each and self._is_made_as_tensor(each) for each in values)

    def _is_backpropagated_here(self, term: cst.BaseExpression, value: Value) -> bool:
        sites = (each.site for each in self.flow.trace.backwards if each.root is value)
        sure = (each for each in sites if each.frame is self.flow.frame and not self._is_optional(each))
        parts = self.syntax.walk(*filter(None, map(self.tree_at, sure)))
        return render(term) in map(render, parts)

    def _is_made_as_tensor(self, value: Value) -> bool:
        is_made_here = value.is_tensor and not is_one_of(value) and value.born > self.flow.frame.start
        return is_made_here and not self._is_optional(value.site)

    def _is_optional(self, site: Site) -> bool:
        """Another run, with other settings or overrides, may get to this statement and not to that site."""
        guards = {(each.key, each.truth) for each in self.site.context.guards}
        callees = (each.frame for each in site.stack() if each.frame.start > self.flow.frame.start)
        is_overridable = not all(each.is_static or each.is_hook for each in callees)
        return is_overridable or any((each.key, each.truth) not in guards for each in site.context.guards)

    def _can_be_tested(self, term: cst.BaseExpression) -> bool:
        """Without computing it twice."""
        is_computed = any(
            isinstance(each, cst.Call | cst.NamedExpr | cst.Await) for each in self.syntax.walk(term)
        )
        return isinstance(term, cst.Name | cst.Attribute | cst.Subscript) and not is_computed


def _unindexed(holder: cst.CSTNode) -> cst.CSTNode:
    while isinstance(holder, cst.Subscript):
        holder = holder.value
    return holder


def _is_weight_behind(value: Value, graph: Graph) -> bool:
    return is_trainable(value) and any(value in each.parents for each in graph.sources)


def _detached(editor: Editor, term: cst.BaseExpression, test: str, stands_alone: bool) -> Edit:
    if not test:
        return editor.add_call(term, "detach")
    value = editor.expression(term)
    guarded = cst.IfExp(cst.parse_expression(test.format(render(value))), method_call(value, "detach"), value)
    return editor.replace(term, guarded if stands_alone else bracketed(guarded))
