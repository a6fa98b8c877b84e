"""Hooks are registered and never removed.

A module keeps each hook, and whatever the hook refers to, until `remove()` is called on its handle. When
one is registered at each step, they all run on every later call. When an object registers a collecting
hook on a model that it was given and drops the handle, the hook keeps the object alive and goes on
collecting after its user is done with it. If it has a backward hook too and keeps live activations, the
graph and the object hold each other, in a cycle that Python cannot collect.

A registration under an `if` counts as repeated only if the test asks for a layer's type or name, or for
every so many steps.

## Bad

```python
import torch


@torch.no_grad()
def collect(model, loader):
    for x in loader:
        seen = {}
        model.register_forward_hook(lambda module, args, out: seen.update(out=out))
        model(x)
        print(seen["out"].mean())
```

## Good

```python
import torch


@torch.no_grad()
def collect(model, loader):
    for x in loader:
        seen = {}
        handle = model.register_forward_hook(lambda module, args, out: seen.update(out=out))
        model(x)
        handle.remove()
        print(seen["out"].mean())
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

import libcst as cst

from torchmemlint.analysis.flow.answers import NO, YES, Answer, Mark, mark, maybe
from torchmemlint.analysis.flow.holders import arguments_of
from torchmemlint.analysis.flow.lineage import earlier_forms
from torchmemlint.analysis.flow.mentions import mentions_in
from torchmemlint.analysis.flow.modules import is_module
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.steps import Step, during, repetition
from torchmemlint.analysis.values.base import Frame, Loop, Role, Site, Value
from torchmemlint.analysis.values.data import Alias, Const, Counter, Input, Item, Plain, Test, leaves
from torchmemlint.analysis.values.objects import Container, External, Function, Instance, Stream, streams_in
from torchmemlint.analysis.values.trace import Operation
from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.knowledge.libraries import registers_hooks, vision
from torchmemlint.project.modules import Scope
from torchmemlint.project.work import reachable
from torchmemlint.rules.patterns import receiver
from torchmemlint.rules.rule import Report, Rule
from torchmemlint.settings import AnalysisOptions

_COLLECTS = ("append", "extend")
_CUTS = frozenset({"detach", "item", "numpy", "data", "tolist"})
_TABLES = ("_forward_hooks", "_forward_pre_hooks")
_BACKWARD_HOOKS = ("register_backward_hook", "register_full_backward_hook")


class HookNotRemoved(Rule):
    code, name = "TML107", "hook-not-removed"
    summary = "Hooks are registered and never removed"
    measure = "hooks"
    watches = (*sorted(layers.HOOK_METHODS), vision.HOOK_ADDERS)
    level = "error"
    cost = "each hook, with all that it holds, stays and runs on every later call"
    help = "keep the handle that it returns, and call `remove()` on it when done"

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        return not layers.HOOK_METHODS.isdisjoint(scope.uses.called)

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Operation) -> bool:
        return site is flow.own_site(event.site)

    def visit_Call(self, node: cst.Call) -> None:
        flow = self.flow
        for hooking in flow.operations(node, *layers.HOOK_METHODS, with_callees=True):
            # Code that gets at a module's tables of hooks can remove hooks without their handles.
            is_managed = _gets_at_the_tables(hooking.site)
            if hooking.receiver and flow.is_at(node, flow.own_site(hooking.site)) and not is_managed:
                self.check_registration(node, hooking, hooking.receiver)
        for hooking in flow.operations(node, *_BACKWARD_HOOKS):
            self.check_cycle(node, hooking)
        for building in flow.operations(node, vision.HOOK_ADDERS):
            self.check_library_object(node, building)

    def check_registration(self, node: cst.Call, hooking: Operation, module: Value) -> None:
        flow, site = self.flow, hooking.site
        is_dropped = site.node in site.frame.scope.uses.statements_and_tests
        is_managed = self._is_entered(hooking.result)
        is_left = is_dropped or not (
            is_managed or flow.reach.is_lost_sight_of(hooking.result) or _is_removed(site)
        )
        step = next(filter(self._is_a_step, flow.steps.around(site)), None) if is_left else None
        if step and self._repeats_on(module, site, step):
            report = self._report_repeats(node, step, YES, mark(site, "the hook is registered here"))
            # One `remove()` in a helper serves all its callers.
            report.causes.append((self.code, site.node))
            report.aside = "this registers one too"
        elif is_dropped and flow.is_at(node, site) and _is_borrowed(module, site.frame):
            collects = any(each.uses.called.intersection(_COLLECTS) for each in _code_of(hooking))
            self.report(
                node,
                "this collecting hook is put on a borrowed model and can never be removed",
                when=YES if collects else NO,
                level="warning",
                cost="the model keeps the hook alive, and it goes on collecting on every later call",
            )

    def _is_entered(self, manager: Value) -> bool:
        """A `with` block removes its hooks as it ends."""
        return any(each.result is manager for each in self.flow.trace.named("with"))

    def _is_a_step(self, loop: Loop) -> bool:
        return self.flow.steps.kind(loop) > Step.OTHER or bool(self.flow.steps.models_run_in(loop))

    def _repeats_on(self, module: Value, site: Site, step: Loop) -> bool:
        # What holds every so many steps holds again and again.
        tests = [each.test for each in site.conditions(step) if not (each.test and _is_periodic(each.test))]
        if not all(self._picks_layers(each, step) for each in tests):
            return False
        inner = (each.source for each in site.loops() if each.start > step.start)
        gone_through = {each for source in inner for each in streams_in(source)}
        if isinstance(module, Alias) and module.via in gone_through:
            # The step goes through a list or a table of layers.
            module = next(filter(is_module, earlier_forms(module)[1:]), module)
        *_, whole = homes = list(module.homes())
        if whole.born >= step.start or not gone_through.issuperset(module.fetched_from):
            return False
        # One hook on each layer in turn repeats only if the whole round over the layers does.
        chosen = next((each for each in homes if each.born >= step.start or module.index), None)
        return chosen is None or (isinstance(chosen, Item) and chosen.loop is not step and bool(chosen.home))

    def _picks_layers(self, test: Value | None, step: Loop) -> bool:
        """It asks only for a layer's type or name, so what it lets through once it lets through each time."""
        parts = list(reachable([test], _operands)) if test else []
        picked = [each for each in parts if _is_a_layer_or_its_name(each, step)]
        return bool(picked) and all(self._is_steady(each, step) for each in parts if each not in picked)

    def _is_steady(self, value: Value, step: Loop) -> bool:
        trace = self.flow.trace
        match value:
            case Test(key=("hasattr", *_)):
                return False
            case Plain():
                return bool(value.parents)
            case Container():
                is_changed = any(each.holder is value for each in trace.additions)
                is_written = any(each.cell.owner is value for each in during(trace.outer_stores, step))
                return not (is_changed or is_written) and all(type(e) is Const for e in value.members())
            case Input():
                is_asked = any(each.receiver is value for each in trace.calls)
                return value.is_parameter and not (is_asked or value.has_cells or value.contents)
        return isinstance(value, Const | External)

    def check_library_object(self, node: cst.Call, building: Operation) -> None:
        """It hooks itself into the model that it is given."""
        step, made = self.flow.steps.batch_loop(building.site), building.result
        is_released = self._is_entered(made) or not vision.RELEASING.isdisjoint(made.cells)
        if step and registers_hooks(building.name) and not is_released and not building.site.conditions(step):
            self._report_repeats(node, step, maybe("its finaliser may remove the hooks, if nothing holds it"))

    def _report_repeats(self, node: cst.Call, step: Loop, when: Answer, *trail: Mark) -> Report:
        message = "one more hook is registered at every step, and none is removed"
        return self.report(node, message, when=when, step=step, trail=[repetition(step), *trail])

    def check_cycle(self, node: cst.Call, hooking: Operation) -> None:
        """An object keeps a live output, whose graph holds the object's own backward hook."""
        owner = _owner(hooking)
        if owner is None or _is_removed(hooking.site):
            return
        forward = [each for each in self.flow.trace.named("register_forward_hook") if _owner(each) is owner]
        for scope in (scope for each in forward for scope in _code_of(each)):
            if scope.module is not self.module or scope.uses.attributes & _CUTS:
                continue
            for call in (self.tree_at(hooking.site, each) for each in scope.uses.calls):
                if call and (holder := receiver(call, *_COLLECTS)):
                    self.report(
                        call,
                        f"{self.quoted(holder)} keeps a graph that holds this object's own backward hook",
                        cost="Python cannot collect that cycle, so the object and the model are never freed",
                        help="detach what the hook keeps, or remove the hooks when done",
                        holder=holder,
                        trail=[self.mark(node, "the object's hooks are registered here")],
                    )


def _is_periodic(test: Value) -> bool:
    operands = (each.site.node for each in (test, *test.parents) if type(each) is not Const)
    return any(isinstance(each, ast.BinOp) and isinstance(each.op, ast.Mod) for each in operands)


def _operands(value: Value) -> Iterator[Value]:
    if isinstance(value, Plain):
        yield from value.parents
    # The value of `a in b` has only `b` for a parent.
    if isinstance(value, Test) and isinstance(value.site.node, ast.Compare):
        yield value.site.frame.seen.get(value.site.node.left, value)


def _is_a_layer_or_its_name(value: Value, step: Loop) -> bool:
    loop = value.loop if isinstance(value, Item | Counter) else None
    if loop is None or loop.start <= step.start or loop.source is None:
        return False
    return any(isinstance(each, Stream) and each.kind == "modules" for each in streams_in(loop.source))


def _gets_at_the_tables(site: Site) -> bool:
    """To count or print them removes none."""
    top = site.frame.scope.module.top
    uses = (each for name in _TABLES for each in mentions_in(top, ast.Attribute(ast.Name(""), name)))
    return any(each.taker not in ("len", "print") for each in uses)


def _is_removed(site: Site) -> bool:
    modules = {each.frame.scope.module for each in site.stack()}
    return any("remove" in scope.uses.attributes for module in modules for scope in module.scopes)


def _is_borrowed(module: Value, frame: Frame) -> bool:
    """It is reached from an argument of the constructor that registers the hook."""
    if frame.scope.name != "__init__":
        return False
    given = list(arguments_of(frame).values())[1:]
    sources = (each for each in reachable([module], lambda it: (*it.parents, it.subject)) if each in given)
    return any(is_module(it) or it.has_role(Role.MODULE_OR_LOSS) or it in module.homes() for it in sources)


def _code_of(hooking: Operation) -> Iterator[Scope]:
    for hook in leaves(hooking.arguments.get(0, "hook") or hooking.result):
        if isinstance(hook, Function):
            yield hook.scope
        elif isinstance(hook, Instance) and hook.cls:
            yield from (each for each in hook.cls.scope.children if each.name == "__call__")


def _owner(hooking: Operation) -> Value | None:
    hook = hooking.arguments.get(0, "hook")
    return hook.receiver if isinstance(hook, Function) else None
