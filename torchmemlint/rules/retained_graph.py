"""`backward()` retains a graph that nothing uses again.

With `retain_graph=True` the activations outlive the backward pass, and are still there while the next
step's forward pass makes its own, which raises the peak. It is needed only when a second backward pass
runs through the same graph.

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

Drops `retain_graph=True`. It is safe when every layer in the graph is in sight, since one that is not may
carry state from step to step.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmemlint.findings import Fix
from torchmemlint.flow.facts import Facts
from torchmemlint.flow.sites import Loop
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.trace import Backward
from torchmemlint.flow.values import Value
from torchmemlint.rules import edits, keeping
from torchmemlint.rules.reports import Report, repetition
from torchmemlint.syntax import nodes as n

_RESETS_GRAD = re.compile(r"zero_grad|\.grad\s*=\s*None")


def check(facts: Facts) -> Iterator[Report]:
    for event in facts.trace.backwards:
        call, loop = event.site.node, event.site.context.loop
        if event.how != "backward" or not facts.is_own(event.site) or not isinstance(call, n.Call):
            continue
        flags = {
            arg.keyword: arg
            for arg in call.args
            if isinstance(arg.value, n.Const) and arg.value.value is True
        }
        if loop is None or not facts.roles.steps(event.site.context):
            continue
        if "create_graph" in flags and not _RESETS_GRAD.search(facts.module.source.code):
            yield _cycle(event, call, loop)
        elif (
            "retain_graph" in flags
            and "create_graph" not in event.keywords
            and (loop.over != "calls" or loop.hook)
        ):
            graph = _graph_used_once(facts, event, loop)
            if graph is not None:
                yield _retained(event, call, flags["retain_graph"], loop, graph)


def _cycle(event: Backward, call: n.Call, loop: Loop) -> Report:
    return Report(
        event.site,
        call,
        "error",
        "`backward(create_graph=True)` leaves a graph in `.grad`, which is never reset",
        "the gradient and its tensor keep each other alive, with every activation between them",
        "use `torch.autograd.grad`, or set `.grad` to None after use",
        [repetition(loop)],
        loop=loop,
        graph=True,
    )


def _retained(event: Backward, call: n.Call, flag: n.Arg, loop: Loop, graph: set[Value]) -> Report:
    is_in_sight = not any(
        value.op is Op.CALL or (value.op is Op.FORWARD and value.kind is not Kind.TENSOR) for value in graph
    )
    safe = is_in_sight and loop.over != "calls" and not keeping.may_differ_elsewhere(event.site, "")
    return Report(
        event.site,
        call,
        "warning",
        "`retain_graph=True` keeps a graph that no later backward pass uses",
        "the activations stay through the next forward pass, which raises the peak",
        "remove `retain_graph=True`",
        [repetition(loop)],
        Fix("remove `retain_graph=True`", safe, (edits.remove_argument(call, flag),)),
        loop,
        graph=True,
    )


def _graph_used_once(facts: Facts, event: Backward, loop: Loop) -> set[Value] | None:
    """The values behind the loss, if they are all made in this step and nothing else can get at them."""
    reach, graph, pending = facts.reach, set[Value](), [event.root]
    while pending:
        value = pending.pop()
        is_data = value.kind is Kind.PLAIN or value.identity.is_leaf or value.link is Link.DATA
        if (
            value in graph
            or is_data
            or value.identity.kind not in (Kind.TENSOR, Kind.UNKNOWN, Kind.LIST, Kind.DICT)
        ):
            continue
        if value.op is Op.ITEM and not value.source and loop.spans(value.born):
            continue
        graph.add(value)
        has_graph = value.source or value.hint or value.doubt
        is_argument = value.op is Op.INPUT and value.kind in (Kind.UNKNOWN, Kind.TENSOR)
        if (
            value.op is Op.CARRY
            or (has_graph and not loop.spans(value.born))
            or (is_argument and value.source)
        ):
            return None
        if is_argument and _is_parameter(value):
            return None
        if value.source:
            later = reach.last_need.get(value)
            passed = reach.passed_on.get(value)
            is_left = loop.over == "calls" and value in reach.left_behind
            if (later and later is not event and later.site.time > event.site.time) or is_left:
                return None
            if passed and passed.site.time > event.site.time:
                return None
        pending += [*value.parents, *(value.later or ())]
    return graph if event.root.source else None


def _is_parameter(value: Value) -> bool:
    """It is an argument of the entry point, which may carry a graph of the caller's."""
    function = value.site.frame.function
    return function is not None and any(param.name == value.name for param in function.params)
