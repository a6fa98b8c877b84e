"""A checkpoint is loaded onto the device, where it takes as much memory as the model again.

`load_state_dict` copies the weights into the model, wherever they come from. A checkpoint that stays bound
to a variable holds its device memory through the whole run. One that is only copied into a model already on
the device still doubles the weights for a moment. Deleting it, or setting it to `None`, before the loop
silences the rule.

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

Loads it with `map_location="cpu"`. It is safe when all that is done with it is `load_state_dict` on a
module.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.findings import Fix
from torchmemlint.flow.facts import Facts
from torchmemlint.flow.roles import PER_BATCH, Role
from torchmemlint.flow.sites import Loop
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.tensors import place_named_by
from torchmemlint.flow.trace import Operation, between
from torchmemlint.flow.values import Value
from torchmemlint.rules import edits
from torchmemlint.rules.reports import Report
from torchmemlint.syntax import nodes as n


def check(facts: Facts) -> Iterator[Report]:
    for load in facts.trace.named("load"):
        call = load.site.node
        location = load.keywords.get("map_location") or next(iter(load.args[1:]), None)
        if (
            not facts.is_own(load.site)
            or not isinstance(call, n.Call)
            or place_named_by(location) != "device"
        ):
            continue
        parts = _parts(facts, load.result)
        copies = [
            each for each in facts.trace.named("load_state_dict") if each.args and each.args[0] in parts
        ]
        into_models = [
            each for each in copies if each.receiver and each.receiver.identity.kind is Kind.MODULE
        ]
        if not into_models or any("assign" in each.keywords for each in copies):
            continue
        is_only_copied = copies == into_models and _is_only_copied(facts, parts, copies)
        loop = _loop_it_outlasts(facts, load, parts, into_models[0].receiver)
        is_doubled = is_only_copied and into_models[0].result.place == "device"
        if loop is None and (not is_doubled or _is_dropped_on_purpose(facts, load.result)):
            continue
        argument = next((arg for arg in call.args if load.site.frame.seen.get(arg.value) is location), None)
        trail = [(into_models[0].site.node, "it is copied into the model here")]
        yield Report(
            load.site,
            call,
            "warning",
            "this checkpoint stays on the device through the loop that follows"
            if loop
            else "this checkpoint is loaded onto the device only to be copied into the model",
            "the weights are on the device twice"
            + (" for the whole run" if loop else " while it loads, which raises the peak"),
            'load it with `map_location="cpu"`',
            [*trail, (loop.node, "and it is still bound while this runs")] if loop else trail,
            Fix("load it on the host", is_only_copied, (edits.replace(argument.value, '"cpu"'),))
            if argument
            else None,
            loop,
            value=call,
        )


def _parts(facts: Facts, checkpoint: Value) -> list[Value]:
    parts = [checkpoint]
    for part in parts:
        parts += [
            user
            for user in facts.reach.users.get(part, [])
            if user.op in (Op.MEMBER, Op.VIEW, Op.JOIN) and user not in parts
        ]
    return parts


def _is_only_copied(facts: Facts, parts: list[Value], copies: list[Operation]) -> bool:
    copied = [each.args[0] for each in copies]
    return not any(facts.reach.escapes(part) or part in facts.reach.returned for part in parts) and all(
        all(user in parts for user in facts.reach.users.get(part, []))
        and (part in copied or part in facts.reach.users)
        for part in parts
    )


def _loop_it_outlasts(facts: Facts, load: Operation, parts: list[Value], model: Value | None) -> Loop | None:
    for loop in facts.trace.loops:
        if loop.start < load.site.time or not _is_long(facts, loop, model):
            continue
        for cell, history in facts.trace.bindings.items():
            held = [value for time, value in history if time < loop.start][-1:]
            is_weights = held and held[0] in parts and (held[0] is load.result or _is_copied(facts, held[0]))
            if is_weights and (cell.frame is None or cell.frame.end > loop.start):
                return loop
    return None


def _is_long(facts: Facts, loop: Loop, model: Value | None) -> bool:
    """It goes through batches, or at least runs the model in each round."""
    if facts.roles[loop] is not Role.OTHER or model is None:
        return facts.roles[loop] in PER_BATCH
    given = [
        parent for value in facts.trace.values[loop.made] if value.op is Op.CALL for parent in value.parents
    ]
    called = [event.module for event in between(facts.trace.forwards, loop.start, loop.end)]
    return any(value.identity is model.identity for value in [*given, *called])


def _is_dropped_on_purpose(facts: Facts, checkpoint: Value) -> bool:
    histories = [[value for _, value in history] for history in facts.trace.bindings.values()]
    return any(checkpoint in held and any(value and value.is_none for value in held) for held in histories)


def _is_copied(facts: Facts, part: Value) -> bool:
    return any(part in each.args for each in facts.trace.named("load_state_dict"))
