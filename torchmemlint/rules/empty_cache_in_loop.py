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
from torchmemlint.flow.sites import Loop, Site, call_stack
from torchmemlint.flow.trace import between
from torchmemlint.rules import edits
from torchmemlint.rules.reports import Report, repetition
from torchmemlint.syntax import nodes as n

_WRAPPER_STATEMENTS = 3


def check(facts: Facts) -> Iterator[Report]:
    for operation in facts.trace.named("empty_cache"):
        site = operation.site
        loop = facts.roles.batch_loop(site.context)
        if loop is None or not facts.is_own(site) or loop in facts.roles.around_batches:
            continue
        guards = site.context.guards[len(loop.guards) :]
        if any(guard.key != "has device" and not guard.implied for guard in guards) or _retries(loop.node):
            continue
        place = _place(facts, site, loop)
        if place is None or not facts.is_own(place):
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


def _place(facts: Facts, site: Site, loop: Loop) -> Site | None:
    """The call, or that of a small wrapper. A longer helper may be a whole phase, such as sampling."""
    for each in call_stack(site):
        function = each.frame.function
        if each.frame is loop.frame or function is loop.node:
            return each
        runs_model = between(facts.trace.forwards, each.frame.start, each.frame.end)
        if function is None or len(function.body) > _WRAPPER_STATEMENTS or runs_model:
            break
    return None


def _retries(loop: n.Node) -> bool:
    return (
        isinstance(loop, n.Loop)
        and loop.target is None
        and any(isinstance(each, n.Try) for each in loop.body)
    )
