"""A checkpoint is loaded onto the device, where it takes as much memory as the model again.

`load_state_dict` copies the weights into the model, wherever they come from. A checkpoint that stays bound
to a variable holds its device memory through the whole run. One that is only copied into a model already on
the device still doubles the weights for a moment, which is a suspect. Deleting it, emptying it or setting
it to `None` before the loop silences the rule, and so does a loop that copies it again, or
arithmetic between its entries and other values. It is a suspect too if the project builds the model, and
the layers whose sizes it shows have under a million weights.

## Bad

```python
import torch


def resume(model, path, loader, optimizer):
    checkpoint = torch.load(path, map_location="cuda")
    model.load_state_dict(checkpoint["model"])
    for x in loader:
        optimizer.zero_grad()
        model(x.cuda()).mean().backward()
        optimizer.step()
```

## Good

```python
import torch


def resume(model, path, loader, optimizer):
    checkpoint = torch.load(path, map_location="cpu")
    model.load_state_dict(checkpoint["model"])
    for x in loader:
        optimizer.zero_grad()
        model(x.cuda()).mean().backward()
        optimizer.step()
```

## Fix

Loads it with `map_location="cpu"`. It is safe when all that is done with it and its entries is
`load_state_dict` on a [plain network](../usage.md#safe-fixes), and no `try` could catch a missing device.
"""

from __future__ import annotations

from functools import partial

import libcst as cst

from torchmemlint.analysis.flow.answers import NO, mark, maybe, unless
from torchmemlint.analysis.flow.lineage import later_forms, uses_of
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.sizes import weights_of_layer
from torchmemlint.analysis.flow.steps import Step, repetition
from torchmemlint.analysis.flow.weights import weighted_parts
from torchmemlint.analysis.values.base import Cell, Frame, Loop, Over, Site, Value
from torchmemlint.analysis.values.data import Const, Member, Plain, Tensor, leaves
from torchmemlint.analysis.values.objects import Container, Network, Optimizer
from torchmemlint.analysis.values.trace import Operation
from torchmemlint.findings import Fix
from torchmemlint.project.modules import Scope
from torchmemlint.rules.edits import Editor
from torchmemlint.rules.rule import Rule
from torchmemlint.rules.safety.proof import Proof
from torchmemlint.settings import AnalysisOptions

_DEVICE_ARGUMENTS = {"torch.load": "map_location", "safetensors.torch.load_file": "device"}
_MANY_WEIGHTS = 1_000_000
_MAY_BE_SMALL = "the layers whose sizes are known have under a million weights"
_BRIEFLY = "that is over in a moment, and matters only if the weights fill half of the device"


class CheckpointOnDevice(Rule):
    code, name = "TML206", "checkpoint-on-device"
    summary = "A checkpoint takes up device memory"
    measure = "checkpoint"
    needs_gpu = True
    watches = tuple(_DEVICE_ARGUMENTS)

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        return not {"load", "load_file"}.isdisjoint(scope.called) and "load_state_dict" in scope.module.called

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Operation) -> bool:
        return site is event.site and event.arguments.get(1, _DEVICE_ARGUMENTS[event.name]) is not None

    def visit_Call(self, node: cst.Call) -> None:
        for load in self.flow.operations(node, *_DEVICE_ARGUMENTS):
            location = load.arguments.get(1, _DEVICE_ARGUMENTS[load.name])
            if location and self.flow.names_a_device(location):
                self.check(node, load, location)

    def check(self, node: cst.Call, load: Operation, location: Value) -> None:
        parts = later_forms(load.result, kinds=(Member,))
        loadings = self.flow.trace.named("load_state_dict", ".load_state_dict")
        given = (each.arguments.get(0, "state_dict") for each in loadings)
        # As when a prefix is taken off each key.
        parts += [each for each in given if isinstance(each, Container) and set(each.members()) & set(parts)]
        copies = [each for each in loadings if each.arguments.get(0, "state_dict") in parts]
        into_models = [each for each in copies if not isinstance(each.receiver, Optimizer)]
        if not into_models or any("assign" in each.arguments.keywords for each in copies):
            return
        if any(isinstance(each, Tensor) and len(each.parents) > 1 for part in parts for each in part.users):
            # It is averaged or merged with other tensors, which are on the device too.
            return
        copy, weights = into_models[0], [each.arguments.values()[0] for each in into_models]
        frames = self.flow.trace.frames
        variables = [
            cell
            for frame in frames
            for cell in frame.cells.values()
            if any(v in parts for _, v in cell.history)
        ]
        trail = [mark(copy.site, "it is copied into the model here", location.subject.assumption)]
        fix = partial(_load_on_host, load=node, location=self.argument_for(node, location))
        help = f'load it with `{_DEVICE_ARGUMENTS[load.name]}="cpu"`'
        loop = self._loop_it_outlasts(load.site, variables, {load.result, *weights}, copy.receiver)
        if loop and any(each.site.time > loop.start for each in into_models):
            # It is needed again, and is on the device to be at hand.
            return
        if loop and not all(self._is_dropped(each, loop) for each in weights):
            report = self.report(
                node,
                "this checkpoint stays on the device through the loop that follows",
                when=unless(all(_may_be_small(each.receiver) for each in into_models), _MAY_BE_SMALL),
                cost="the weights are on the device twice for the whole run",
                help=help,
                step=loop,
                trail=[*trail, repetition(loop)._replace(label="and it is still bound while this runs")],
                fix=fix,
            )
            report.causes.append((self.code, self.flow.scope))
            report.aside, report.is_part_of_the_fix = "so does this one", True
        elif copies == into_models and copy.result.place == "device" and self._is_only_copied(parts, weights):
            later = (
                value for cell in variables for site, value in cell.history if site.time > load.site.time
            )
            self.report(
                node,
                "this checkpoint is loaded onto the device only to be copied into the model",
                when=NO if any(isinstance(each, Const | None) for each in later) else maybe(_BRIEFLY),
                cost="the weights are on the device twice while it loads, which raises the peak",
                help=help,
                trail=trail,
                fix=fix,
            )

    def _is_dropped(self, weights: Value, loop: Loop) -> bool:
        """They are cleared, or taken out of the checkpoint."""
        for drop in (each for each in self.flow.trace.drops if each.site.time < loop.start):
            if drop.key is None and drop.holder in weights.homes():
                return True
            if isinstance(weights, Member) and (drop.holder, drop.key) == (weights.home, weights.key):
                is_named = any(
                    value is weights for cell in loop.frame.cells.values() for _, value in cell.history
                )
                return not is_named
        return False

    def _is_only_copied(self, parts: list[Value], weights: list[Value]) -> bool:
        reach = self.flow.reach
        if any(reach.is_lost_sight_of(each) or each in reach.exposed for each in parts):
            return False
        asks_where = ("device", "is_cuda", "get_device")
        is_only_read = all(isinstance(each, Plain) and each.name not in asks_where for each in uses_of(parts))
        return is_only_read and all(each in weights or each.users for each in parts)

    def _loop_it_outlasts(
        self, load: Site, variables: list[Cell], weights: set[Value], model: Value | None
    ) -> Loop | None:
        for loop in self.flow.trace.loops if variables else ():
            is_later = loop.start > load.time and loop.over is not Over.CALLS
            is_bound = is_later and any(_is_still_bound(each, load, loop, weights) for each in variables)
            if is_bound and self._is_long(loop, model):
                return loop
        return None

    def _is_long(self, loop: Loop, model: Value | None) -> bool:
        """It goes through batches, or at least runs the model in each round."""
        steps = self.flow.steps
        if steps.kind(loop) >= Step.BATCHES or steps.is_around_batches(loop):
            return True
        uses = self.flow.uses_of_model(model) if model and loop.over is not Over.PARTS else []
        return any(loop.spans(each.time) for each in uses)


def _may_be_small(model: Value | None) -> bool:
    """The source builds it of torch's own layers, and shows no large one."""
    parts = weighted_parts(model.subject) if model else []
    networks = [each for each in parts if isinstance(each, Network)]
    if not networks or not all(each.cls or each.layer for each in networks):
        return False
    return sum(filter(None, map(weights_of_layer, networks))) < _MANY_WEIGHTS


def _is_still_bound(variable: Cell, load: Site, loop: Loop, weights: set[Value]) -> bool:
    """Only a binding that is sure to follow the load ends it."""
    if not isinstance(variable.owner, Frame) or variable.owner.end < loop.start:
        return False
    if any(load.context.decided.get(each.key, each.truth) != each.truth for each in loop.guards):
        return False
    sure = {(each.key, each.truth) for each in (*load.context.guards, *loop.guards)}
    for site, value in reversed(variable.history):
        if not load.time < site.time < loop.start:
            continue
        if value is None or isinstance(value, Const):
            return False
        if not weights.isdisjoint((value, *leaves(value))):
            return True
        conditions = (each for each in site.context.guards if not (each.is_implied or each.is_folded))
        if all((each.key, each.truth) in sure for each in conditions):
            return False
    return False


def _load_on_host(editor: Editor, load: cst.Call, location: cst.BaseExpression | None) -> Fix | None:
    if location is None:
        return None
    is_safe = editor.proves(Proof.can_load_on_host, load, location)
    return editor.fix("load it on the host", editor.replace(location, '"cpu"'), safe=is_safe)
