"""`torch.cuda.empty_cache()` is called for every batch.

It frees no live tensor, so it cures no leak and does not lower the peak. It hands cached blocks back to the
driver, and the next step has to allocate them again.

Calls between phases, every so many steps, or after an out-of-memory error are left alone.

## Bad

```python
import torch


def train(model, loader, optimizer):
    for x in loader:
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
        torch.cuda.empty_cache()
```

## Good

```python
import torch


def train(model, loader, optimizer):
    for x in loader:
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
```

## Fix

Removes the call. It is safe.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.findings import Fix
from torchmemlint.flow.facts import Facts
from torchmemlint.flow.values import call_stack
from torchmemlint.rules import edits
from torchmemlint.rules.reports import Report, repetition
from torchmemlint.syntax import nodes as n


def check(facts: Facts) -> Iterator[Report]:
    for operation in facts.trace.named("empty_cache"):
        site = operation.site
        loop = facts.roles.batch_loop(site.context)
        if loop is None or not facts.is_own(site) or loop in facts.roles.around_batches:
            continue
        guards = site.context.guards[len(loop.guards) :]
        if any(guard.key != "has device" and not guard.implied for guard in guards) or _retries(loop.node):
            continue
        # A helper that clears the cache has other callers, so the call of it is what to remove.
        place = next(
            each
            for each in call_stack(site)
            if each.frame.start <= loop.start
            or (loop.over == "calls" and each.frame.caller and each.frame.caller.frame is loop.frame)
        )
        if not facts.is_own(place):
            continue
        removal = (
            edits.remove(site.statement) if place is site and isinstance(site.statement, n.Evaluate) else None
        )
        yield Report(
            place,
            place.node,
            "note",
            "`empty_cache()` is called at every step",
            "it frees no live tensor, and the next step allocates the same blocks again",
            "remove it; if memory grows, something still holds a tensor",
            [repetition(loop), (site.node, "the cache is emptied here")],
            Fix("remove the call", True, (removal,)) if removal else None,
            loop,
        )


def _retries(loop: n.Node) -> bool:
    return (
        isinstance(loop, n.Loop)
        and loop.target is None
        and any(isinstance(each, n.Try) for each in loop.body)
    )
