"""Hooks are registered and never removed.

A module keeps each hook, and whatever the hook refers to, until `remove()` is called on its handle. When
one is registered at each step, they all run on every later call. When an object registers a collecting
hook on a model that it was given and drops the handle, the hook keeps the object alive and goes on
collecting after its user is done with it. If it has a backward hook too and keeps live activations, the
graph and the object hold each other, in a cycle that Python cannot collect.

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

from collections.abc import Iterator

from torchmemlint.flow.facts import Facts
from torchmemlint.flow.roles import Role
from torchmemlint.flow.sites import Frame, Loop
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.trace import Operation
from torchmemlint.flow.values import Value, alternatives
from torchmemlint.rules.reports import Report, quoted, repetition
from torchmemlint.syntax import nodes as n

_HELP = "keep the handle that it returns, and call `remove()` on it when done"
_COLLECTS = frozenset({"append", "extend"})


def check(facts: Facts) -> Iterator[Report]:
    yield from _cycles(facts)
    for operation in facts.trace.named("hook"):
        site, module = operation.site, operation.receiver
        place = facts.own_site(site)
        if (
            module is None
            or place is None
            or {"_forward_hooks", "_forward_pre_hooks"} & site.frame.module.mentions.keys()
        ):
            continue
        is_dropped = isinstance(site.statement, n.Evaluate) and site.statement.value is site.node
        loop = next(iter(facts.roles.steps(site.context)), None)
        if (
            loop
            and (is_dropped or _is_never_removed(facts, operation))
            and _repeats_on_one_module(facts, operation)
        ):
            yield Report(
                place,
                place.node,
                "error",
                "one more hook is registered at every step, and none is removed",
                "each hook, with all that it holds, stays and runs on every later call",
                _HELP,
                [repetition(loop), (site.node, "the hook is registered here")],
                loop=loop,
            )
        elif is_dropped and place is site and _is_borrowed(module, site.frame) and _collects(operation):
            yield Report(
                site,
                site.node,
                "warning",
                "this collecting hook is put on a borrowed model and can never be removed",
                "the model keeps the hook alive, and it goes on collecting on every later call",
                _HELP,
            )


def _cycles(facts: Facts) -> Iterator[Report]:
    if "remove" in facts.module.mentions:
        return
    for cycle in facts.trace.named("hook cycle"):
        held = (
            {cell.value.identity for cell in (cycle.receiver.fields or {}).values() if cell.value}
            if cycle.receiver
            else set()
        )
        for keep in facts.trace.keeps:
            if (
                keep.value.source is cycle.result
                and keep.holder.identity in held
                and keep.target
                and facts.is_own(keep.site)
            ):
                yield Report(
                    keep.site,
                    keep.site.node,
                    "error",
                    f"{quoted(keep.target)} keeps a graph that holds this object's own backward hook",
                    "Python cannot collect that cycle, so the object and the model are never freed",
                    "detach what the hook keeps, or remove the hooks when done",
                    [(cycle.site.node, "the object's hooks are registered here")],
                    holder=keep.target,
                    graph=True,
                )


def _is_never_removed(facts: Facts, operation: Operation) -> bool:
    modules = (facts.module, operation.site.frame.module)
    return not facts.reach.escapes(operation.result) and not any(
        "remove" in module.mentions for module in modules
    )


def _repeats_on_one_module(facts: Facts, operation: Operation) -> bool:
    context, module = operation.site.context, operation.receiver
    loop = facts.roles.steps(context)[0]
    is_conditional = any(not guard.implied for guard in context.guards[len(loop.guards) :])
    if (
        module is None
        or is_conditional
        or (facts.roles[loop] is Role.OTHER and not _calls_module(facts, loop))
    ):
        return False
    return module.identity.born < loop.start and module.op not in (Op.VIEW, Op.ITEM)


def _calls_module(facts: Facts, loop: Loop) -> bool:
    return any(loop.spans(event.site.time) for event in facts.trace.forwards)


def _is_borrowed(module: Value, frame: Frame) -> bool:
    """It is reached from an argument of the constructor that registers the hook."""
    if frame.function is None or frame.function.name != "__init__":
        return False
    given = {cell.value.identity for p in frame.function.params[1:] if (cell := frame.cells[p.name]).value}
    found = [module]
    for value in found:
        if value.identity in given and value.identity.kind is Kind.MODULE:
            return True
        nearby = [*value.parents, *([value.owner] if value.owner else [])]
        found += [other for other in nearby if other not in found and len(found) < 100]
    return False


def _collects(operation: Operation) -> bool:
    hooks = alternatives(operation.args[0]) if operation.args else []
    blocks = [
        hook.block or (hook.cls.block.methods.get("__call__") if hook.cls and hook.cls.block else None)
        for hook in hooks
    ]
    return any(block and block.words & _COLLECTS for block in blocks)
