"""A layer with weights, a model or an optimizer is built anew for each batch.

Each step allocates and initialises the weights again. Worse, they are never trained: a new layer starts
from random values, and a new optimizer has forgotten its momentum.

Building one per fold or trial is left alone, as are stateless modules such as losses, and a layer that is
built on first use. A layer of fewer than 16 weights is a suspect. The layers that one function builds
in a step are one finding.

## Bad

```python
from torch import nn


class Head(nn.Module):
    def forward(self, x):
        return nn.Linear(512, 10)(x)
```

## Good

```python
from torch import nn


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(512, 10)

    def forward(self, x):
        return self.linear(x)
```
"""

from __future__ import annotations

import libcst as cst

from torchmemlint.analysis.flow.answers import unless
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.sizes import has_fewer_weights, parts_of
from torchmemlint.analysis.flow.steps import Step, repetition
from torchmemlint.analysis.flow.weights import weight_lists
from torchmemlint.analysis.values.base import Loop, Over, Site, Value
from torchmemlint.analysis.values.objects import Network, Optimizer, Stream
from torchmemlint.analysis.values.trace import Operation
from torchmemlint.knowledge.torch_layers import CONTAINERS
from torchmemlint.rules.rule import Rule

# As in `nn.Linear(2, 1)`, which only illustrates something.
_FEW_WEIGHTS = 16


class BuiltInLoop(Rule):
    code, name = "TML202", "built-in-loop"
    summary = "A layer, model or optimizer is built for each batch"
    measure = "rebuilt"
    watches = ("build", "optimizer")
    level = "note"

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Operation) -> bool:
        step = flow.steps.of(site) if site is event.site else None
        return step is not None and _is_in_every_round(site, step)

    def visit_Call(self, node: cst.Call) -> None:
        for building in self.flow.operations(node, "build", "optimizer"):
            step, built = self.flow.steps.of(building.site), building.result
            if not (step and _is_in_every_round(building.site, step) and self._takes_batches(step)):
                continue
            if isinstance(built, Optimizer) and _has_state_for_old_weights(built, step):
                self.check(node, built, step, "it forgets its momentum")
            elif isinstance(built, Network) and self._is_fresh_layer(built, step):
                self.check(node, built, step, "it is never trained")

    def check(self, node: cst.Call, built: Value, step: Loop, loss: str) -> None:
        report = self.report(
            node,
            f"{self.quoted(node.func)} is built anew at every step",
            when=unless(has_fewer_weights(built, _FEW_WEIGHTS), f"it has fewer than {_FEW_WEIGHTS} weights"),
            cost=f"its state is allocated again each time, and {loss}",
            help="build it once, in the constructor"
            if step.over is Over.CALLS
            else "build it once, before the loop",
            step=step,
            trail=[repetition(step)],
        )
        # The layers that one function builds in a step are one habit, and so are its optimizers.
        report.causes.append((self.code, self.flow.scope, step.node, loss))
        report.aside, report.is_part_of_the_fix = "this is built anew too", True

    def _takes_batches(self, step: Loop) -> bool:
        """A training loop that builds its own model each time runs trials, unless it goes through data."""
        steps = self.flow.steps
        if steps.kind(step) < Step.BATCHES or steps.is_around_batches(step) or steps.inside(step):
            return False
        runs_old_model = any(each.callee.born < step.start for each in steps.models_run_in(step))
        return steps.kind(step) is Step.LOADER or (runs_old_model and step.over is not Over.CALLS)

    def _is_fresh_layer(self, layer: Network, step: Loop) -> bool:
        """It is run with weights of its own, which come from nowhere else and go to no optimizer."""
        parts = [each for each in parts_of(layer) if isinstance(each, Network)]
        new = (each for each in parts if each.born > step.start and each.layer not in CONTAINERS)
        has_weights = any(not each.cls and each.has_weights and each.path != "copy.deepcopy" for each in new)
        is_loaded = any(each.receiver is layer for each in self.flow.trace.named("load_state_dict"))
        is_filled = is_loaded or any({"weight", "bias"} & each.cells.keys() for each in parts)
        is_kept = layer.home is not None or any(isinstance(each, Stream) for each in layer.users)
        is_run = any(layer in each.callee.homes() for each in self.flow.steps.models_run_in(step))
        return has_weights and is_run and not (is_filled or is_kept)


def _is_in_every_round(site: Site, step: Loop) -> bool:
    """A part of a model that the round builds does not count beside that model."""
    is_a_part = any(
        each.frame.scope.name == "__init__" and step.spans(each.frame.start) for each in site.stack()
    )
    return not is_a_part and all(guard.is_implied for guard in site.context.guards[len(step.guards) :])


def _has_state_for_old_weights(optimizer: Optimizer, step: Loop) -> bool:
    models = [each.parents[0].subject for each in weight_lists(optimizer, with_filtered=True)]
    has_state = not optimizer.path.endswith("SGD") or "momentum" in optimizer.arguments.keywords
    return has_state and bool(models) and all(each.born < step.start for each in models)
