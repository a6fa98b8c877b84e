"""A metric that stores its inputs, or a list of step outputs, is filled at each step and never reset.

AUROC, average precision, rank correlations and some other metrics of torchmetrics keep every prediction and
target until `reset()`, also when they are called like a function. Twenty calls of `BinaryAUROC` on 65,536
values left 15.7 MB. Each later `compute()` mixes in the earlier epochs too. The same holds for a list that a
Lightning module fills in `training_step` or `validation_step`.

A metric that goes to `self.log` or to other code is not reported, as that may reset it. Nor is one that is
given `thresholds`, or computed after a single pass. Metrics that may keep only a score for each input, such
as ROUGE, are suspects. So is SSIM: it stored its images before torchmetrics 0.10.

## Bad

```python
from torchmetrics.classification import BinaryAUROC


class Scorer:
    def __init__(self):
        self.auroc = BinaryAUROC()

    def score(self, guesses, labels):
        value = self.auroc(guesses, labels)
        return value.item()
```

## Good

```python
from torchmetrics.classification import BinaryAUROC


class Scorer:
    def __init__(self):
        self.auroc = BinaryAUROC()

    def score(self, guesses, labels):
        value = self.auroc(guesses, labels)
        self.auroc.reset()
        return value.item()
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

import libcst as cst

from torchmemlint.analysis.flow.answers import NO, YES, Answer, mark, maybe, unless
from torchmemlint.analysis.flow.keeps import Keep
from torchmemlint.analysis.flow.lineage import ingredients, name_of
from torchmemlint.analysis.flow.liveness import parents
from torchmemlint.analysis.flow.mentions import loops_around, mentions_anywhere, mentions_in, of_entries
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.steps import Step, during, repetition
from torchmemlint.analysis.values.base import Loop, Over, Site, Value
from torchmemlint.analysis.values.data import Result, constant
from torchmemlint.analysis.values.objects import Container, External
from torchmemlint.analysis.values.trace import Operation
from torchmemlint.knowledge.libraries import lightning, torchmetrics
from torchmemlint.project.modules import Scope
from torchmemlint.project.work import reachable
from torchmemlint.rules.patterns import dotted, last_name, receiver
from torchmemlint.rules.rule import Report, Rule
from torchmemlint.settings import AnalysisOptions

_METRICS = torchmetrics.GROWING.union(torchmetrics.STORED_BEFORE)
_TABLES = (torchmetrics.COLLECTION, "ModuleDict")
_UPDATES = ("()", "update", "forward")
_HARMLESS = (*_UPDATES, "compute", "to", "cuda", "eval", "clone")
# The last is any use that is not listed, as when it is swapped for a new list.
_EMPTIES = ("clear", "pop", "popleft", "del[]", "=", "[]=", "")


class MetricNotReset(Rule):
    code, name = "TML405", "metric-not-reset"
    summary = "A metric or a list of step outputs is never reset"
    measure = "stored"
    watches = ("torchmetrics.*", ".update", Keep)
    cost = "it grows with every step, for the whole run"

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        return "torchmetrics" in scope.module.packages and not _METRICS.isdisjoint(scope.called)

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Operation | Keep) -> bool:
        if isinstance(event, Keep):
            return site is event.site and _is_a_step_of_each_epoch(event.loop)
        return site is event.site and (event.receiver is None or bool(_buildings(flow, event.receiver)))

    def visit_Assign(self, node: cst.Assign) -> None:
        """`self.auroc = AUROC()`, also if it is moved, cloned or in a collection."""
        target, value = node.targets[0].target, node.value
        while moved := receiver(value, "to", "cuda", "clone"):
            value = moved
        metrics = self.syntax.walk(value) if last_name(value) in _TABLES else [value]
        for each in metrics if dotted(target) else ():
            for building in self.flow.operations(each, "torchmetrics.*"):
                if stores := _stores_inputs(building):
                    for holder in (target, *self._clones_of(target, building.site)):
                        self.check_metric(holder, building.site, stores)

    def _clones_of(self, target: cst.BaseExpression, site: Site) -> Iterator[cst.BaseExpression]:
        """As in `self.train_metrics = metrics.clone(prefix="train_")`."""
        scope = self.flow.scope
        for use in mentions_in(scope, self.syntax.source_of(target)):
            statement = parents(scope.node).get(use.call) if use.how == "clone" else None
            if statement and isinstance(tree := self.tree_at(site, statement), cst.Assign):
                yield from filter(dotted, [tree.targets[0].target])

    def check_metric(self, target: cst.BaseExpression, site: Site, stores: Answer) -> None:
        scope = self.flow.scope
        mentions = mentions_anywhere(self.flow.project, scope, self.syntax.source_of(target))
        uses = [use for each in mentions for use in of_entries(each)]
        if {"getattr", "reset"} <= self.module.called or any(each.how not in _HARMLESS for each in uses):
            return
        outer = loops_around(scope, site.statement)
        computed = [each for each in uses if each.how == "compute"]
        for update in (each for each in uses if each.how in _UPDATES and each.scope.module is self.module):
            loops = [each for each in update.loops if each not in outer]
            if update.scope is scope and not loops:
                continue
            # One pass that ends in `compute()` is what a metric is for.
            if isinstance(target, cst.Attribute):
                is_repeated = any(self._is_repeated(each.scope) for each in computed)
                is_per_epoch = is_repeated and scope.name == "__init__"
            else:
                is_per_epoch = len(loops) > 1 and any(loops[-1] in each.loops for each in computed)
            call = self.tree_at(site, update.call)
            if isinstance(call, cst.Call) and (is_per_epoch or not computed):
                metric = call.func if update.how == "()" else receiver(call)
                self._report_metric(call, metric, site, stores).step = (
                    loops[0] if loops else update.scope.node
                )
            return

    def check_update(self, node: cst.Call, update: Operation, metric: Value) -> None:
        """However the metric got here, the run shows an epoch's `compute()` and nothing that resets it."""
        flow, loops = self.flow, [each for each in update.site.loops() if each.over is not Over.CALLS]
        has_passes = any(flow.steps.kind(each) >= Step.BATCHES for each in loops[:-1])
        if not has_passes:
            return
        epoch = loops[-1]
        computed = (each.receiver for each in during(flow.trace.named(".compute"), epoch) if each.receiver)
        read = {building for each in computed for building in _buildings(flow, each)}
        may_be_reset = _within_reach(
            *(each.receiver for each in during(flow.trace.named(".reset"), epoch) if each.receiver),
            *(each.value for each in during(flow.reach.escapes, epoch)),
        )
        for building in _buildings(flow, metric):
            if building in read and building.result not in may_be_reset and not _is_copied_in(epoch, metric):
                self._report_metric(
                    node, receiver(node), building.site, _stores_inputs(building)
                ).step = loops[0].node

    def _report_metric(self, call: cst.Call, metric: cst.CSTNode | None, made: Site, when: Answer) -> Report:
        return self.report(
            call,
            f"{self.quoted(metric)} stores what it is given here, and is never reset",
            when=when,
            help="call its `reset()` once its value is read, or use `torchmetrics.functional`",
            holder=metric,
            trail=[mark(made, "this metric stores its inputs until `reset()`")],
        )

    def _is_repeated(self, method: Scope) -> bool:
        """A framework drives its class, or some loop calls it."""
        if method.parent and any(each.name in lightning.EACH_EPOCH for each in method.parent.children):
            return True
        callers = self.flow.project.callers(method)
        return any(
            method.name in each.module.uses_in(loop).called for each in callers for loop in each.uses.loops
        )

    def visit_Call(self, node: cst.Call) -> None:
        """`metrics[phase].update(...)`; and `self.outputs.append(output)`, in a step of Lightning's."""
        flow, outputs = self.flow, receiver(node)
        for update in flow.operations(node, ".update"):
            self.check_update(node, update, update.receiver or update.result)
        for keep in flow.events(node, Keep) if outputs else ():
            holder, step = keep.holder, keep.loop
            if not (isinstance(holder, Container) and flow.run.instance in keep.owners and holder.born < 0):
                continue
            if holder.max_length or keep.resets or keep.site.conditions(step):
                continue
            if (
                _is_a_step_of_each_epoch(step)
                and flow.sizes.is_batch_sized(keep.value)
                and not self._is_emptied(keep)
            ):
                self.report(
                    node,
                    f"{self.quoted(outputs)} stores what it is given here, and is never cleared",
                    help="call its `clear()` at the end of each epoch",
                    step=step,
                    holder=outputs,
                    trail=[repetition(step), mark(holder.site, "the list is made once, here")],
                    rests_on=ingredients(keep.value, step.start),
                )

    def _is_emptied(self, keep: Keep) -> bool:
        """By the module's other methods, which the run goes through, or perhaps by code that it does not."""
        flow, owners = self.flow, keep.owners
        if any(each.holder in owners for each in flow.trace.drops) or keep.holder in flow.reach.returned:
            return True
        stores = (each.cell for each in flow.trace.outer_stores if each.site.time > 0)
        name = keep.attribute_of(owners[-1])
        if any(each.owner in owners[:-1] or (each.owner, each.key) == (owners[-1], name) for each in stores):
            return True
        if any(each.value in owners[:-1] and "clear" in self.module.called for each in flow.reach.escapes):
            return True
        followed = {each.scope for each in flow.trace.frames}
        mentions = mentions_anywhere(flow.project, flow.scope, ast.Attribute(ast.Name("self"), name))
        others = (
            each
            for each in mentions
            if each.scope not in followed and each.scope.parent is not flow.scope.parent
        )
        return any(each.how in _EMPTIES or "clear" in each.scope.uses.called for each in others)


def _is_a_step_of_each_epoch(loop: Loop) -> bool:
    return loop.hook is not None and getattr(loop.node, "name", "") in lightning.EACH_EPOCH


def _sources(value: Value) -> Iterable[Value]:
    """What it is picked, copied or collected from."""
    if isinstance(value, Result):
        is_built_on = value.call.method == "clone" or isinstance(value.call.callee, External)
        return value.parents if is_built_on else ()
    return value.members() if isinstance(value, Container) else value.parents


def _forms(metric: Value) -> list[Value]:
    return list(reachable([metric], _sources))


def _buildings(flow: Flow, metric: Value) -> list[Operation]:
    names = [each for each in flow.trace.operations if each.startswith("torchmetrics.")]
    forms = _forms(metric) if names else []
    return [each for each in flow.trace.named(*names) if each.result in forms]


def _within_reach(*values: Value) -> set[Value]:
    """Their forms, and what those hold: `getattr(self, name)` may be any metric of `self`."""

    def around(value: Value) -> Iterable[Value]:
        held = (each.value for each in value.all_cells() if each.value) if value.is_object else ()
        return (*_sources(value), *held)

    return set(reachable(values, around))


def _is_copied_in(loop: Loop, metric: Value) -> bool:
    """Each epoch makes or clones its own."""
    made = (each for each in _forms(metric) if isinstance(each, Result) or name_of(each) == "clone")
    return any(loop.spans(each.born) for each in made)


def _stores_inputs(building: Operation) -> Answer:
    name, given = building.name.rpartition(".")[2], building.arguments
    if name in torchmetrics.THRESHOLDS_POSITION:
        thresholds = given.get(torchmetrics.THRESHOLDS_POSITION[name], "thresholds")
        is_binned = thresholds and constant(thresholds) is not None
        return NO if is_binned or given.starred or given.double_starred else YES
    if name in torchmetrics.STORED_BEFORE:
        return maybe(f"it stores them only before torchmetrics {torchmetrics.STORED_BEFORE[name]}")
    if name in torchmetrics.GROWING:
        return unless(name not in torchmetrics.STORING, "it may keep no more than a score for each input")
    return NO
