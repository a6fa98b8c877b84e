"""A model is run for inference with gradients on.

`eval()` changes how dropout and batch norm behave; it does not turn gradients off. Nor does
`volatile=True`, since PyTorch 0.4. Each call records a graph and holds its activations until the output
is dropped, so the peak is several times what inference needs.

The rule looks for a module in eval mode that is called in a loop, with no backward pass through its
output. Frozen models, saliency maps and attacks are left alone, as are single observations in a loop that
steps an environment.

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

Wraps the loop, or else the statement, in `with torch.no_grad():`. It is safe only for a model whose layers
are all in sight and include no attention or recurrent layer: with gradients off, those can take another
code path, whose results differ.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.findings import Fix
from torchmemlint.flow.facts import Facts
from torchmemlint.flow.modules import parts_of
from torchmemlint.flow.roles import PER_BATCH, Role
from torchmemlint.flow.sites import Loop, Site, call_stack, enclosing_loops
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.trace import Forward, between
from torchmemlint.flow.values import Value
from torchmemlint.knowledge import layers
from torchmemlint.rules import edits, keeping
from torchmemlint.rules.reports import Report, quoted, repetition
from torchmemlint.syntax import nodes as n

_OTHER_PATHS = layers.FAST_PATH | layers.RETURN_TUPLES


def check(facts: Facts) -> Iterator[Report]:
    leaking = {leak.source for leak in facts.all_leaks} | {g.piece.source for g in facts.growth if g.fate}
    groups: dict[object, list[tuple[Forward, Site, Loop]]] = {}
    reported_loops = set()
    for event in facts.trace.forwards:
        sources = [value for value in event.made if value.makes_graph]
        loop = _inference_loop(facts, event, sources)
        if loop and leaking.intersection(sources):
            reported_loops.add(loop)
        elif loop and (place := _place(facts, event, sources, loop)):
            groups.setdefault((loop, place.frame.function), []).append((event, place, loop))
    for calls in groups.values():
        if calls[0][2] not in reported_loops:
            yield _report(facts, calls)


def _inference_loop(facts: Facts, event: Forward, sources: list[Value]) -> Loop | None:
    """The loop in which `event` records a graph for nothing."""
    context, reach = event.site.context, facts.reach
    is_inference = event.in_eval or any(value.is_volatile for value in event.inputs)
    if not (is_inference and sources and context.grad) or any(
        value.identity.is_leaf for value in event.inputs
    ):
        return None
    loops = [
        loop
        for loop in enclosing_loops(context)
        if loop.over not in ("parts", "calls") or facts.roles[loop] is Role.LOADER
    ]
    loop = next(
        (loop for loop in loops if facts.roles[loop] is not Role.PART or loop in facts.roles.around_batches),
        None,
    )
    if (
        loop is None
        or any(each.steps_environment for each in loops)
        or any(s in reach.first_need for s in sources)
    ):
        return None
    is_over_data = facts.roles[loop] in PER_BATCH and loop not in facts.roles.with_backward
    return loop if is_over_data or not any(reach.escapes(source) for source in sources) else None


def _place(facts: Facts, event: Forward, sources: list[Value], loop: Loop) -> Site | None:
    """A helper that returns the graph, or a module's own method, may serve training too: blame its caller."""
    for site in call_stack(event.site):
        frame = site.frame
        returns_graph = any(
            s in facts.reach.returned and facts.reach.returned[s].start <= frame.start for s in sources
        )
        if frame.start <= loop.start or not (returns_graph or frame.is_of_module or not facts.is_own(site)):
            return site if facts.is_own(site) else None
    return None


def _report(facts: Facts, calls: list[tuple[Forward, Site, Loop]]) -> Report:
    event, place, loop = calls[0]
    call = place.node
    why = "`eval()`" if event.in_eval else "`volatile=True`"
    others = dict.fromkeys(site.node for _, site, _ in calls if site.node is not call)
    return Report(
        place,
        call,
        "warning",
        f"{quoted(call.func if isinstance(call, n.Call) else call)} runs for inference with gradients on",
        f"{why} does not turn them off, so each call holds its activations and raises the peak",
        "run it under `torch.no_grad()` or `torch.inference_mode()`",
        [repetition(loop), (call, "a graph is recorded here"), *((node, "and here") for node in others)],
        _no_grad_fix(facts, calls),
        loop,
        value=call,
        graph=True,
        assumptions=(event.module.assumed,) if event.module.assumed else (),
    )


def _no_grad_fix(facts: Facts, calls: list[tuple[Forward, Site, Loop]]) -> Fix | None:
    _, place, loop = calls[0]
    events = [event for event, _, _ in calls]
    made = {value for event in events for value in event.made}
    others = set(between(facts.trace.forwards, loop.start, loop.end)).difference(events)
    wraps_loop = (
        isinstance(loop.node, n.Loop)
        and loop.frame is place.frame
        and not between(facts.trace.backwards, loop.start, loop.end)
        and not any(value.makes_graph for event in others for value in event.made)
    )
    if not wraps_loop and not edits.is_alone_on_line(place.statement):
        return None
    header = loop.node.line if wraps_loop else place.statement.line
    edit = edits.wrap_in_no_grad(facts.module, header)
    if edit is None:
        return None
    block = header.block
    inside = [
        value
        for value in facts.trace.values[loop.made]
        if any(
            block.first <= s.node.line.index < block.stop and s.frame is place.frame
            for s in call_stack(value.site)
        )
    ]
    safe = (
        all(_is_in_sight(event, place) for event in events)
        and not any(value.op is Op.CALL and value.parents for value in inside)
        and not any(value.makes_graph and value not in made for value in inside)
        and not any(
            value.source and (value in facts.reach.returned or facts.reach.escapes(value)) for value in inside
        )
        and not any(value.source and value in facts.reach.maybe_needed for value in inside)
        and not keeping.may_differ_elsewhere(place, "")
    )
    return Fix("turn gradients off", safe, (edit,))


def _is_in_sight(event: Forward, place: Site) -> bool:
    """A function that is handed its model may be handed another kind by another caller."""
    return event.module.born > place.frame.start and all(
        part.kind is not Kind.UNKNOWN
        and (part.kind is not Kind.MODULE or (part.cls and part.fields) or part.type_name.startswith("nn."))
        and part.type_name[3:] not in _OTHER_PATHS
        for part in parts_of(event.module)
    )
