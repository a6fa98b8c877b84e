"""A model is run for inference with gradients on.

`eval()` changes how dropout and batch norm behave; it does not turn gradients off. Nor does
`volatile=True`, since PyTorch 0.4. Each call records a graph and holds its activations until the output
is dropped, so the peak is several times what inference needs.

The rule looks for a module in eval mode that is called in a loop, with no backward pass through its
output. Without `eval()`, an output that is only ranked, as by `argmax`, shows inference too. Where a helper
collects graphs that training needs, or trains and evaluates as it is told, the finding is at the caller that
evaluates. If one call does both, the advice is `torch.set_grad_enabled`.

Frozen models, saliency maps and attacks are left alone. So are single observations in a loop that steps an
environment, a call that runs a backward pass or reads `grad_fn`, and a fallback in the handler of a `no_grad`
attempt.

These are suspects:

- A call outside any loop, unless a function makes it to a language model.
- A batch of one, in a loop that goes through no data.
- A call in a training step, to the model that the step has just trained.
- A [small model](../analysis.md#small-models), or one that may be frozen in part.
- A call that gets to the model through a helper's method, if other classes define that method too.
- Any call in a project with a module that differentiates in eval mode, as a force field does.

## Bad

```python
import torch


def evaluate(model, loader):
    model.eval()
    correct = 0
    for x, y in loader:
        correct += (model(x).argmax(1) == y).sum().item()
    return correct
```

## Good

```python
import torch


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    correct = 0
    for x, y in loader:
        correct += (model(x).argmax(1) == y).sum().item()
    return correct
```

## Fix

Wraps the loop's body, or else the statement, in `with torch.no_grad():`. The loop's iterator stays outside,
as it may need gradients. It is safe when all of these hold:

- The block runs only [listed](../usage.md#safe-fixes) operations and plain networks.
- What it computes is only computed with, and ends as a number.
- Around it and its callers there is no `try`, and no `with` but for the grad mode. Inside `autocast` on
  torch 2.10 and older, `no_grad` stops later calls from training.
"""

from __future__ import annotations

import ast
from dataclasses import replace
from itertools import islice

import libcst as cst

from torchmemlint.analysis.flow.activations import batch_of, is_one_row, is_shallow_graph, is_small_graph
from torchmemlint.analysis.flow.answers import (
    UNKNOWN,
    YES,
    Answer,
    Mark,
    mark,
    maybe,
    unless,
    with_assumption,
)
from torchmemlint.analysis.flow.graphs import is_trainable
from torchmemlint.analysis.flow.keeps import Keep
from torchmemlint.analysis.flow.leaks import Fate, Graph
from torchmemlint.analysis.flow.lineage import becomes_an_array
from torchmemlint.analysis.flow.modules import has_mode, loaded_by
from torchmemlint.analysis.flow.questions import Flow, anchor
from torchmemlint.analysis.flow.reach import returned_by, spread
from torchmemlint.analysis.flow.sizes import input_shapes, is_language_model
from torchmemlint.analysis.flow.steps import Step, body_of, during, repetition
from torchmemlint.analysis.values.base import Frame, Loop, Over, Role, Site, Value
from torchmemlint.analysis.values.data import Call, Plain, Result, Tensor
from torchmemlint.analysis.values.objects import Instance, Network
from torchmemlint.analysis.values.trace import Backward
from torchmemlint.findings import Fix
from torchmemlint.knowledge.libraries import scores_vocabulary
from torchmemlint.project import trees
from torchmemlint.project.modules import Scope
from torchmemlint.project.work import reachable
from torchmemlint.rules.edits import Editor, Node
from torchmemlint.rules.graphs.keeping import (
    GRADIENTS_ON,
    PUT_OFF,
    SMALL_GRAPH,
    graded,
    gradients_on,
    is_put_off,
    piles_up,
)
from torchmemlint.rules.rule import Report, Rule
from torchmemlint.rules.safety.proof import Proof
from torchmemlint.settings import AnalysisOptions

# A batch is wrapped in `Variable` a few operations before a model gets it.
_NEAR = 20
_ALSO_TRAINS = (
    "training runs this line too, so put it under `torch.set_grad_enabled(...)`, "
    "with the condition on which `backward()` runs"
)


class InferenceWithGrad(Rule):
    code, name = "TML106", "inference-with-grad"
    summary = "A model runs for inference with gradients on"
    measure = "activations"
    watches = (Call, Keep)
    precedence = 2
    help = "run it under `torch.no_grad()` or `torch.inference_mode()`"

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        # A model from `from_pretrained` is in eval mode.
        return "eval" in scope.uses.called or any(map(scores_vocabulary, loaded_by(scope)))

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Call | Keep) -> bool:
        if isinstance(event, Keep):
            return _kept_by_callee(flow, site.frame, event) is not None
        return _infers(flow, event)

    def visit_Call(self, node: cst.Call) -> None:
        for call in self.flow.events(node, Call, with_callees=True):
            step = self._step(call)
            if sources := self._needless_graph(call, step):
                self.check_model(node, call, sources, step)
        for keep in self.flow.events(node, Keep, with_callees=True):
            if graph := _kept_by_callee(self.flow, self.flow.frame, keep):
                self.check_helper(node, keep, graph)

    def _step(self, call: Call) -> Loop | None:
        steps = self.flow.steps
        for loop in call.site.loops():
            if loop.over is Over.CALLS and not loop.hook:
                continue
            repeats = steps.kind(loop) or steps.is_around_batches(loop)
            # A model that each round builds anew runs only once.
            if repeats and (loop.start > call.callee.born or steps.kind(loop) >= Step.BATCHES):
                return loop
        return None

    def _needless_graph(self, call: Call, step: Loop | None) -> list[Value]:
        """The values in which it begins, if the call is for inference and nothing needs its graph."""
        flow, steps = self.flow, self.flow.steps
        if not _infers(flow, call):
            return []
        # A saliency map or an attack needs gradients, and one observation of an environment is small.
        if any(map(is_trainable, spread((each, True) for each in call.arguments.values()))):
            return []
        if (loop := steps.of(call.site)) and steps.steps_environment(loop):
            return []
        if call.result and becomes_an_array(call.result):
            return []
        sources = self._sources(call.site.time, call.end or call.site.time)
        is_needed = flow.is_backpropagated(*sources)
        is_a_pass = step and steps.kind(step) >= Step.BATCHES and not _differentiates(flow, step)
        return sources if not is_needed or (is_needed == UNKNOWN and is_a_pass) else []

    def _sources(self, start: int, end: int) -> list[Value]:
        results = (each.result for each in self.flow.steps.calls_in(start, end))
        return [each for each in results if each and self.flow.graphs.makes_graph(each)]

    def _blamed(self, call: Call, sources: list[Value], step: Loop | None) -> Site:
        """A helper that returns the graph, or a model's method, may serve training too: blame its caller."""
        for site in call.site.stack():
            frame = site.frame
            if frame.caller is None or frame is self.flow.run.frame or (step and frame.start <= step.start):
                break
            only_forwards = isinstance(site.statement, ast.Return) and site.statement.value is site.node
            is_shared = (
                isinstance(frame.receiver, Network) or only_forwards or returned_by(frame).keys() & sources
            )
            if self.flow.is_own(site) and not is_shared:
                break
        return site

    def check_model(self, node: cst.Call, call: Call, sources: list[Value], step: Loop | None) -> None:
        """If a function trains or evaluates as it is told, only the call that evaluates can be changed."""
        flow, blamed = self.flow, self._blamed(call, sources, step)
        caller = _evaluating_call(flow, blamed)
        if not (flow.is_at(node, blamed) or flow.is_at(node, caller)):
            return
        if self._differentiates_inside(node, call) or self._is_a_fallback(call):
            return

        def is_shared() -> bool:
            return blamed.statement in flow.needs.recording

        def caller_can_change() -> bool:
            return is_shared() and caller is not None and caller.statement not in flow.needs.statements

        if not flow.is_at(node, blamed):
            report = self._report_graph(node, call, sources, step)
            report.trail[-1] = mark(blamed, "training needs the graph that is recorded here")
            report.trail.append(self.mark(node, "this call does not"))
            report.provided = caller_can_change
            return
        alone = self._report_graph(node, call, sources, step)
        shared = replace(alone, help=_ALSO_TRAINS, is_sure_of_remedy=False)
        # Another caller may train on what this function returns.
        is_returned = flow.frame.caller and not returned_by(flow.frame).keys().isdisjoint(sources)

        def is_at_fault() -> bool:
            return not (is_returned and flow.scope in flow.needs.collectors) and not caller_can_change()

        alone.provided = lambda: is_at_fault() and not is_shared()
        shared.provided = lambda: is_at_fault() and is_shared()
        shared.answer &= unless(not flow.scope.trains, "another caller may train on what this line records")
        self.reports += [shared] if shared.answer else []

    def _report_graph(self, node: cst.Call, call: Call, sources: list[Value], step: Loop | None) -> Report:
        flow, assumption = self.flow, self.flow.modules.verdict(call).assumption
        if not call.in_eval_mode and _is_volatile(call):
            why = "`volatile=True` does not turn them off"
        elif call.in_eval_mode or "eval" in flow.scope.uses.called:
            why = "`eval()` does not turn them off"
        else:
            why = "nothing turns them off"
        recorded = self.mark(node, with_assumption("a graph is recorded here", assumption))
        is_needless = self._needs_no_gradients(call.callee) & self._has_one_way(call)
        report = self._report(node, self._matters(call, sources, step) & is_needless, step)
        report.is_sure_of_remedy = is_needless == YES
        report.cost = f"{why}, so each call holds its activations and raises the peak"
        report.trail = [repetition(step), recorded] if step else [recorded]
        report.fix, report.assumption = lambda editor: self._wrap(editor, step), assumption
        # One `no_grad` ends all the graphs of a loop, or of a function that has none.
        report.causes.append((GRADIENTS_ON, (step.node if step else flow.scope.node)))
        report.causes += gradients_on(flow, call.site, within=flow.frame)
        report.causes.append((GRADIENTS_ON, report.node))
        # One in a helper serves all its callers.
        report.causes += [(GRADIENTS_ON, call.site.node)] if flow.is_own(call.site) else []
        return report

    def _differentiates_inside(self, node: cst.Call, call: Call) -> bool:
        """It would raise with gradients off."""
        methods = self.flow.project.methods(call.method) if call.method else ()
        is_seen = bool(self.flow.events(node, Backward, with_callees=True))
        # A tracer reads the graph itself.
        functions = (each.frame.scope for each in call.site.stack() if each.frame.scope.parent)
        is_traced = any(
            "grad_fn" in inner.uses.attributes for each in functions for inner in each.descendants()
        )
        return is_seen or is_traced or any(each.trains for each in methods)

    def _has_one_way(self, call: Call) -> Answer:
        """It gets to the model through a helper's methods, and the remedy must suit their overrides too."""
        for frame in (each.frame for each in call.site.stack() if each.frame.start > self.flow.frame.start):
            name = frame.scope.name
            is_a_helper = type(frame.receiver) is Instance and not name.startswith("__")
            methods = self.flow.project.methods(name) if is_a_helper else ()
            if any(each is not frame.scope and not each.is_abstract for each in methods):
                return maybe(f"another class's `{name}` may need gradients")
        return YES

    def _is_a_fallback(self, call: Call) -> bool:
        """It is in a handler, for the models that fail without gradients."""
        failed = [guard.key for guard in call.site.context.guards if guard.test is None and not guard.truth]
        attempts = (each.site for each in self.flow.trace.calls if each.site.grad is False) if failed else ()
        return any(site.context.decided.get(key) for site in attempts for key in failed)

    def _matters(self, call: Call, sources: list[Value], step: Loop | None) -> Answer:
        """It holds one graph at a time, so that must be large."""
        steps, is_large = self.flow.steps, is_language_model(call.callee)
        if step is None:
            is_served = is_large and self.flow.scope.parent
            return unless(
                not is_served, "it runs only once, so it matters only if the model or its input is large"
            )
        rows = {shape[:1] for shape in input_shapes(call)}
        has_one_row = rows == {(1,)} or 1 in map(batch_of, call.arguments.positional[1:])
        is_one = has_one_row and steps.kind(step) < Step.BATCHES
        is_one |= any(map(is_one_row, call.arguments.positional[:1]))
        return (
            (YES if steps.is_around_batches(step) else steps.is_long(step))
            & unless(is_one and not is_large, "each round gives the model a single item")
            & unless(is_small_graph(sources, self.flow.trace, self.module), SMALL_GRAPH)
            & unless(is_shallow_graph(sources, self.flow.trace, self.module), SMALL_GRAPH)
            & unless(all(map(_may_be_frozen, sources)), "most of the model may be frozen, and record nothing")
            & unless(self._repeats_training(call, step), "the loop's own training takes as much memory")
        )

    def _repeats_training(self, call: Call, step: Loop) -> bool:
        """A backward pass of this very step has just freed the same model's graph."""
        for earlier in self.flow.steps.calls_in(step.start, call.site.time - 1):
            if earlier.callee is call.callee and self.flow.steps.of(earlier.site) is step:
                backward = self.flow.reach.first_backward.get(earlier.result or call.callee)
                if backward and backward.site.time < call.site.time:
                    return True
        return False

    def check_helper(self, node: cst.Call, keep: Keep, graph: Graph) -> None:
        """Another caller backpropagates what it keeps. The innermost call that does not is at fault."""
        if self.flow.events(node, Backward, with_callees=True):
            # It would raise with gradients off.
            return
        needed = self.flow.needs.keeping
        calls = list(filter(self.flow.is_own, graph.blamed.stack()))
        when = piles_up(self.flow, keep, graph)
        report = self._report(node, when, self.site.context.loop)
        report.level, report.cost = graded(self.flow, keep, graph)
        report.guesses = self.flow.guesses(graph.sources, keep.loop)
        kept = Mark(graph.blamed.frame.scope.module, anchor(graph.blamed), "training needs what this keeps")
        report.trail, report.assumption = [kept, self.mark(node, "this call does not")], graph.assumption
        report.causes += gradients_on(self.flow, self.site, within=self.flow.frame)
        report.provided = lambda: (
            self.flow.needs.is_kept_for_training(keep, graph)
            and self.flow.is_at(node, next((each for each in calls if each.node not in needed), None))
        )

    def _report(self, node: cst.Call, when: Answer, step: Loop | None) -> Report:
        report = self.report(
            node,
            f"{self.quoted(node.func)} runs for inference with gradients on",
            when=when,
            step=step,
            ask_callers=True,
        )
        report.help = PUT_OFF if is_put_off(step) else report.help
        # A module whose layers are not known may have no weights, and record nothing.
        report.causes, report.aside = [self.site.statement], "gradients are on here too"
        return report

    def _needs_no_gradients(self, model: Value) -> Answer:
        """A module that gives forces differentiates in eval mode too, with `create_graph=self.training`."""
        is_from_a_library = isinstance(model, Network) and not model.cls
        for module in () if is_from_a_library else self.flow.project.mentioning("create_graph"):
            for scope in (each for each in module.scopes if each.name == "forward"):
                flags = (
                    k.value for call in scope.uses.calls for k in call.keywords if k.arg == "create_graph"
                )
                if scope.parent and "training" in map(trees.last_name, flags):
                    name = scope.parent.name
                    return maybe(f"the model may hold a `{name}`, which differentiates in eval mode too")
        return YES

    def _wrap(self, editor: Editor, step: Loop | None) -> Fix | None:
        """The loop's body if nothing in it needs gradients, and else the one statement."""
        if self.site.statement in self.flow.needs.statements:
            return None
        block: list[Node] = [self.statement] if self.statement else []
        if step and step.frame is self.flow.frame and not during(self.flow.trace.backwards, step):
            calls = (
                each for each in self.flow.steps.calls_in(step.start, step.end) if not each.site.context.depth
            )
            needless = {
                each
                for call in calls
                if self._step(call) is step
                for each in self._needless_graph(call, step)
            }
            if needless.issuperset(self._sources(step.start, step.end)):
                block = [*body_of(step)] or block
        return editor.fix(
            "turn gradients off",
            editor.wrap(self.flow.scope, block, "torch.no_grad()") if block else None,
            safe=bool(block) and editor.proves(Proof.can_turn_gradients_off, block),
        )


def _evaluating_call(flow: Flow, site: Site) -> Site | None:
    """That of the function around the site, if the function can train and does not in this call."""
    frame = site.frame
    if not (frame.caller and frame.scope.trains and flow.is_own(frame.caller)):
        return None
    trains = any(frame.start <= each.site.time <= frame.end for each in flow.trace.backwards)
    return None if trains else frame.caller


def _kept_by_callee(flow: Flow, caller: Frame, keep: Keep) -> Graph | None:
    graph = flow.leaks.graph(keep)
    return graph if graph and graph.fate is Fate.KEPT and caller.start < graph.blamed.frame.start else None


def _may_be_frozen(source: Value) -> bool:
    return isinstance(source, Result) and source.call.is_frozen is not False


def _differentiates(flow: Flow, loop: Loop) -> bool:
    return flow.steps.trains(loop) or bool(during(flow.trace.backwards, loop))


def _infers(flow: Flow, call: Call) -> bool:
    if not (call.site.grad and call.site.time > 0 and flow.modules.runs(call)):
        return False
    if call.in_eval_mode or _is_volatile(call):
        return True
    if has_mode(call.callee) or call.result is None or flow.reach.is_lost_sight_of(call.result):
        return False
    return _is_in_an_evaluation(flow, call) or _is_only_ranked(flow, call, call.result)


def _is_in_an_evaluation(flow: Flow, call: Call) -> bool:
    """Its own mode is not known, but its function calls `eval()` and then only goes through a loader."""
    loop = next(flow.steps.around(call.site, Step.LOADER), None)
    if loop is None or "eval" not in loop.frame.scope.uses.called:
        return False
    # After a model has run without gradients, this is likely a loss or a metric.
    is_second = any(each.site.grad is False for each in flow.steps.calls_in(loop.start, call.site.time))
    return not (is_second or loop.frame.scope.trains or _differentiates(flow, loop))


def _is_only_ranked(flow: Flow, call: Call, output: Value) -> bool:
    """In a loop over batches that trains nothing, its output goes only to `argmax` or the like."""
    loop, steps = call.site.context.loop, flow.steps
    if loop is None or loop.frame is not call.site.frame:
        return False
    if steps.kind(loop) < Step.BATCHES or steps.trains(loop):
        return False
    uses = [each for each in output.users if not isinstance(each, Plain)]
    rankings = {each.site.node for each in uses if isinstance(each, Tensor) and each.is_integer}
    # `max` also gives the values, which do have a gradient.
    return bool(uses) and all(each.site.node in rankings and not (each.link and each.users) for each in uses)


def _is_volatile(call: Call) -> bool:
    given = reachable(call.arguments.values(), lambda each: () if isinstance(each, Result) else each.parents)
    return any(each.has_role(Role.VOLATILE) for each in islice(given, _NEAR))
