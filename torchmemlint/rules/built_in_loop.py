"""A layer with weights, a model or an optimizer is built anew for each batch.

Each step allocates and initialises the weights again. Worse, they are never trained: a new layer starts
from random values, and a new optimizer has forgotten its momentum.

Building one per fold or trial is left alone, as are stateless modules such as losses, and a layer that is
built on first use.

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

from collections.abc import Iterator

from torchmemlint.flow.facts import Facts
from torchmemlint.flow.modules import parts_of
from torchmemlint.flow.roles import Role
from torchmemlint.flow.sites import Loop, call_stack
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.trace import Operation, between
from torchmemlint.rules.reports import Report, quoted, repetition
from torchmemlint.syntax import nodes as n


def check(facts: Facts) -> Iterator[Report]:
    for operation in [*facts.trace.named("build"), *facts.trace.named("optimizer")]:
        site, built = operation.site, operation.result
        loop = next(iter(facts.roles.steps(site.context)), None)
        if loop is None or not facts.is_own(site) or not _is_rebuilt(facts, operation, loop):
            continue
        is_optimizer = built.kind is Kind.OPTIMIZER
        if _steps_old_weights(operation, loop) if is_optimizer else _is_fresh_layer(facts, operation, loop):
            call = site.node
            yield Report(
                site,
                call,
                "note",
                f"{quoted(call.func if isinstance(call, n.Call) else call)} is built anew at every step",
                "its state is allocated again each time, and "
                + ("it forgets its momentum" if is_optimizer else "it is never trained"),
                "build it once, before the loop"
                if isinstance(loop.node, n.Loop)
                else "build it once, in the constructor",
                [repetition(loop)],
                loop=loop,
                value=call,
            )


def _is_rebuilt(facts: Facts, operation: Operation, loop: Loop) -> bool:
    site, role = operation.site, facts.roles[loop]
    if (
        any(not guard.implied for guard in site.context.guards[len(loop.guards) :])
        or loop in facts.roles.around_batches
    ):
        return False
    if any(
        each.frame.function and each.frame.function.name == "__init__"
        for each in call_stack(site)
        if loop.spans(each.frame.start)
    ):
        return False
    if role in (Role.LOADER, Role.FORWARD):
        return True
    # A training loop that builds its own model each time runs trials, unless it goes through data.
    return (
        role in (Role.TRAINING, Role.BATCHES)
        and loop.over != "calls"
        and any(
            event.module.born < loop.start and any(value.makes_graph for value in event.made)
            for event in between(facts.trace.forwards, loop.start, loop.end)
        )
    )


def _steps_old_weights(operation: Operation, loop: Loop) -> bool:
    weights = operation.args[0].identity.owner if operation.args else None
    has_state = operation.result.type_name != "SGD" or "momentum" in operation.keywords
    return has_state and weights is not None and weights.born < loop.start


def _is_fresh_layer(facts: Facts, operation: Operation, loop: Loop) -> bool:
    """It has weights, is called, and is given no weights from elsewhere."""
    layer = operation.result
    loaded = [each.receiver.identity for each in facts.trace.named("load_state_dict") if each.receiver]
    parts = parts_of(layer)
    is_filled = layer in loaded or any(
        part in facts.mutated or part.type_name == "parameters" for part in parts
    )
    is_called = any(
        value.made_by in parts or value.called == layer.title
        for value in facts.trace.values[loop.made]
        if value.op is Op.FORWARD
    )
    return any(part.has_weights for part in parts) and is_called and not is_filled and layer.owner is None
