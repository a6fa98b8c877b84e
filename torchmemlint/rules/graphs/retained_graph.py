"""`backward()` retains a graph that nothing uses again.

With `retain_graph=True` the activations outlive the backward pass, and are still there while the next
step's forward pass makes its own, which raises the peak. It is needed only when a second backward pass
runs through the same graph. It is a suspect where code that was not followed may share a graph with another
backward pass of the same step, or between the rounds of a loop that steps no optimizer. It is one too for a
[small model](../analysis.md#small-models), and for a loss that an inner loop adds up, if the total is reset
before the next forward pass. Several in one step are one finding.

`backward(create_graph=True)` leaves in each `.grad` a graph that leads back to its own parameter. Unless
`.grad` is set to `None`, that cycle is never freed. `torch.autograd.grad` makes no such cycle.

## Bad

```python
def train(model, loader, criterion, optimizer):
    for x, y in loader:
        optimizer.zero_grad()
        criterion(model(x), y).backward(retain_graph=True)
        optimizer.step()
```

## Good

```python
def train(model, loader, criterion, optimizer):
    for x, y in loader:
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()
```

## Fix

Drops `retain_graph=True`. It is safe when the loop's body makes the whole graph in each round, with
[listed](../usage.md#safe-fixes) operations and plain networks, from data that has no graph. The graph's
tensors must have only listed uses too.
"""

from __future__ import annotations

import ast

import libcst as cst

from torchmemlint.analysis.flow.activations import is_small_graph
from torchmemlint.analysis.flow.answers import UNKNOWN, YES, mark, unless
from torchmemlint.analysis.flow.lineage import effect_of, ingredients, name_of
from torchmemlint.analysis.flow.modules import is_module
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.reach import spread
from torchmemlint.analysis.flow.sizes import parts_of
from torchmemlint.analysis.flow.steps import Step, during, repetition
from torchmemlint.analysis.values.base import Loop, Over, Role, Site, Value
from torchmemlint.analysis.values.data import Alias, Carried, Const, Input, Plain, Result, Tensor, constant
from torchmemlint.analysis.values.objects import Instance, Network, Optimizer
from torchmemlint.analysis.values.trace import Backward, Store
from torchmemlint.findings import Fix
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.rules.edits import Editor
from torchmemlint.rules.graphs.keeping import SHARED_GRAPH, SMALL_GRAPH
from torchmemlint.rules.patterns import keyword, last_name
from torchmemlint.rules.rule import Rule
from torchmemlint.rules.safety.proof import Proof


class RetainedGraph(Rule):
    code, name = "TML105", "retained-graph"
    summary = "backward() retains a graph that nothing uses again"
    measure = "retained"
    watches = (Backward,)

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Backward) -> bool:
        return bool(event.arguments.values()) and (site is event.site or _may_pass_a_flag(site))

    def visit_Call(self, node: cst.Call) -> None:
        for backward in self.flow.events(node, Backward, with_callees=True) if node.args else ():
            loop, given = backward.site.context.loop, backward.arguments
            if not (backward.fills_grad and loop and self.flow.steps.of(backward.site)):
                continue
            retains, creates = given.get(1, "retain_graph"), given.get(2, "create_graph")
            if self._is_always_true(node, creates) and self.flow.is_at(node, backward.site):
                self.check_cycle(node, loop)
            elif self._is_always_true(node, retains) and not creates:
                self.check_retention(node, backward, loop)

    def _is_always_true(self, call: cst.Call, flag: Value | None) -> bool:
        """Whoever calls the function: it is a literal, or a variable that is assigned only that.

        Where a helper passes its own argument on, the call that gives it `True` is at fault.
        """
        match constant(flag) is True and self.argument_for(call, flag):
            case cst.Name(value=name):
                return name == "True" or self.flow.scope.is_constant(name)
        return False

    def check_cycle(self, node: cst.Call, loop: Loop) -> None:
        # A function that is one step may leave the reset to its caller. One with the loop shows it all.
        shows_all = loop.over is not Over.CALLS and not loop.frame.receiver
        scopes = [frame.scope for frame in self.flow.trace.frames] if shows_all else self.module.scopes
        resets = ("zero_grad" in each.uses.called or "grad" in each.uses.stored_attributes for each in scopes)
        if not any(resets):
            self.report(
                node,
                "`backward(create_graph=True)` leaves a graph in `.grad`, which is never reset",
                level="error",
                cost="the gradient and its tensor keep each other alive, with every activation between them",
                help="use `torch.autograd.grad`, or set `.grad` to None after use",
                step=loop,
                trail=[repetition(loop)],
                ask_callers=True,
            )

    def check_retention(self, node: cst.Call, backward: Backward, loop: Loop) -> None:
        flow = self.flow
        behind = [each for each in spread([(backward.root, True)]) if not isinstance(each, Const | Plain)]
        made: list[Value] = [
            each for each in behind if each.born > loop.start and isinstance(each, Result | Tensor)
        ]
        live = list(filter(flow.graphs.is_live, made))
        if not live or self._is_used_again(backward, live, loop) or self._is_older(behind, live, loop):
            return
        is_in_sight, is_direct = self._is_in_sight(behind, live, loop), flow.is_at(node, backward.site)
        is_followed = any(self._follows(each, backward) for each in during(flow.trace.backwards, loop))
        is_a_step = loop.hook or loop.over is Over.LOADER or self._updates(loop)
        runs_a_model = any(isinstance(each, Result) and is_module(each.call.callee) for each in live)
        is_looped_by_caller = loop.over is Over.CALLS and not loop.hook
        callers_may_share = is_looped_by_caller or self._has_callers_tensor(made, loop)
        report = self.report(
            node,
            "`retain_graph=True` keeps a graph that no later backward pass uses",
            when=(UNKNOWN if callers_may_share else YES)
            & unless(
                not (is_a_step or runs_a_model),
                "the code that makes the loss may share a graph between rounds",
            )
            & unless(
                is_followed and not is_in_sight,
                "the next backward pass may share a part that was not followed",
            )
            & unless(is_small_graph(live, flow.trace, self.module), SMALL_GRAPH)
            & unless(
                self._is_dropped_in_time(backward, live, loop),
                "its total is started afresh before the next forward pass",
            ),
            cost="the activations stay for as long as the loss does, which raises the peak",
            help="remove `retain_graph=True`" if is_direct else "pass `False` here",
            step=loop,
            trail=[repetition(loop), *([] if is_direct else [mark(backward.site, "it is retained here")])],
            rests_on=live,
            fix=lambda editor: _without_flag(editor, node) if is_direct else None,
            ask_callers=not is_in_sight,
        )
        # Several in one step are one habit.
        report.causes, report.aside = [(self.code, loop.node)], "a graph is also retained here"
        report.follows_from = [(SHARED_GRAPH, loop.node), *([] if is_in_sight else [SHARED_GRAPH])]

    def _is_dropped_in_time(self, backward: Backward, live: list[Value], loop: Loop) -> bool:
        """An inner loop makes the graph part by part, and what holds all of it is reset before that loop."""
        passes = [each for each in live if isinstance(each, Result)]
        first = min(passes or live, key=lambda each: each.born)
        inner = next((each for each in first.site.loops() if each.outer is loop), None)
        if inner is None or not (inner.frame is backward.site.frame is loop.frame):
            return False
        if not all(inner.spans(each.born) for each in passes):
            return False
        trace, variables = self.flow.trace, loop.frame.cells.values()
        stores = [Store(site, cell, value) for cell in variables for site, value in cell.history if value]
        stores = during([*stores, *trace.outer_stores], loop)
        reset = {
            each.cell for each in stores if each.site.time < inner.start and not each.site.conditions(loop)
        }
        # What the inner loop binds holds only its last part, unless the parts are chained.
        whole = (each for each in stores if each.cell in inner.carried or each.site.time > inner.end)
        held = [each.value for each in whole if each.cell not in reset]
        held += [each.value for each in trace.additions if each.holder.born < loop.start]
        return spread((each, True) for each in held).keys().isdisjoint(live)

    def _updates(self, loop: Loop) -> bool:
        """It steps an optimizer, or has a gradient scaler do so."""
        is_written = "step" in loop.frame.scope.module.uses_in(loop.node).called
        return is_written or bool(during(self.flow.trace.named("step"), loop))

    def _follows(self, later: Backward, backward: Backward) -> bool:
        return later.site.time > backward.site.time and not later.site.excludes(backward.site)

    def _is_used_again(self, backward: Backward, live: list[Value], loop: Loop) -> bool:
        """By a later backward pass. A second optimizer's step suggests one in code that was not followed."""
        reach, updates = self.flow.reach, during(self.flow.trace.named("step"), loop)
        later = (each for each in self.flow.trace.backwards if self._follows(each, backward))
        roots = ((each.root, True) for each in later if not self.flow.is_afterwards(each.site))
        if not spread(roots, through_numbers=True).keys().isdisjoint(live):
            return True
        for escape in filter(None, map(reach.last_escape.get, live)):
            before = {each.receiver for each in updates if each.site.time <= escape.site.time}
            others = {each.receiver for each in updates} - before
            if escape.site.time > backward.site.time and before and Optimizer in map(type, others):
                return True
        return False

    def _is_older(self, behind: list[Value], live: list[Value], loop: Loop) -> bool:
        """A part of the graph is made before the loop, or in an earlier round."""
        graphs = self.flow.graphs
        # A move saves no tensor, so every backward pass can go through it.
        old = [each for each in behind if each.born < loop.start and effect_of(each) is not Effect.CONVERTS]
        if any(graphs.makes_graph(each) or _is_made_with_a_model(each) for each in old):
            return True
        for state in (each for each in behind if isinstance(each, Carried) and each.loop is loop):
            if state.next is None or state.next is state:
                continue
            if graphs.behind(state.next, loop, state.site, graphs.carrying(state.next, state)).sources:
                return True
        # One round may leave it in a cache for the others, and a generator may make it ahead of its own loop.
        caches = (each for each in behind if isinstance(each, Alias) and each.via.born < loop.start)
        cached = {part for each in caches for part in ingredients(each, loop.start)}
        return any(
            (value in cached and value.site.conditions(loop)) or _is_ahead_of_yields(value, loop)
            for value in live
        )

    def _has_callers_tensor(self, made: list[Value], loop: Loop) -> bool:
        """A parameter goes straight into a module or a loss, and may carry a graph of the caller's."""
        for user in made:
            for value in user.parents:
                is_parameter = isinstance(value, Input) and value.is_parameter and value.born < loop.start
                if is_parameter and value.roles <= {Role.TENSOR} and self._takes_as_tensor(user, value):
                    return True
        return False

    def _takes_as_tensor(self, user: Value, value: Value) -> bool:
        if isinstance(user, Result):
            return user.call.receiver is not value and self.flow.modules.runs(user.call)
        return value.has_role(Role.TENSOR) and name_of(user) not in ("mul", "truediv")

    def _is_in_sight(self, behind: list[Value], live: list[Value], loop: Loop) -> bool:
        """All that goes into the graph is known, and so is all that is done with it."""
        flow, reach = self.flow, self.flow.reach
        if loop.over is Over.CALLS or flow.steps.kind(loop) < Step.TRAINING:
            return False
        kept = [each.value for each in flow.trace.outer_stores] + [
            each.value for each in flow.trace.additions
        ]
        stored = spread((each, True) for each in kept)
        if any(reach.is_lost_sight_of(each) or each in reach.exposed or each in stored for each in live):
            return False
        return all(self._is_known(each, loop) for each in behind)

    def _is_known(self, value: Value, loop: Loop) -> bool:
        match value:
            case Carried():
                return value.loop is not loop
            case Result():
                return all(isinstance(each, Network) and each.layer for each in parts_of(value.call.callee))
            case Input():
                return not value.is_parameter
        # Code that was not followed may have put anything into an object.
        return type(value) is not Instance and not (value.is_object and value in self.flow.reach.last_escape)


def _may_pass_a_flag(call: Site) -> bool:
    given = ast.walk(call.node) if isinstance(call.node, ast.Call) else ()
    return any(isinstance(each, ast.Constant) and each.value is True for each in given)


def _is_made_with_a_model(value: Value) -> bool:
    is_tensor = value.has_role(Role.TENSOR) and not value.has_role(Role.LOADER)
    return isinstance(value, Result) and is_tensor and any(map(is_module, value.parents))


def _is_ahead_of_yields(value: Value, loop: Loop) -> bool:
    generators = (site for site in value.site.stack() if site.frame.scope.uses.yields)
    return any(site.frame.start > loop.start and site.context.loop is loop for site in generators)


def _without_flag(editor: Editor, node: cst.Call) -> Fix | None:
    if keyword(node, "retain_graph") is None:
        return None
    call = cst.ensure_type(editor.expression(node), cst.Call)
    others, last = [each for each in call.args if last_name(each.keyword) != "retain_graph"], call.args[-1]
    if others:
        others[-1] = others[-1].with_changes(comma=last.comma, whitespace_after_arg=last.whitespace_after_arg)
    else:
        call = call.with_changes(whitespace_before_args=cst.SimpleWhitespace(""))
    return editor.fix(
        "remove `retain_graph=True`",
        editor.replace(node, call.with_changes(args=others)),
        safe=editor.proves(Proof.can_free_graph, node),
    )
