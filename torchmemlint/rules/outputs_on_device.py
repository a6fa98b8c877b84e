"""A model's outputs for a whole data set pile up on the device, only to be moved to the host afterwards.

They carry no graph, but they take device memory in proportion to the data set. Moving each batch's output
as it is made needs none. Scalars and class indices are small, and are left alone.

## Bad

```python
import torch


@torch.no_grad()
def embed(model, loader):
    parts = []
    for x in loader:
        parts.append(model(x.cuda()))
    return torch.cat(parts).cpu()
```

## Good

```python
import torch


@torch.no_grad()
def embed(model, loader):
    parts = []
    for x in loader:
        parts.append(model(x.cuda()).cpu())
    return torch.cat(parts)
```

## Fix

Adds `.cpu()`. It is unsafe, as other code may expect the pieces on the device.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.findings import Fix
from torchmemlint.flow.facts import Facts
from torchmemlint.flow.roles import Role
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.values import Value
from torchmemlint.rules import edits
from torchmemlint.rules.collecting import kept_expression, kept_members
from torchmemlint.rules.reports import Report, quoted, repetition

_REGROUPS = (
    Op.BUNDLE,
    Op.CONCAT,
    Op.VIEW,
    Op.SLICE,
    Op.DETACH,
    Op.ITEM,
    Op.MEMBER,
    Op.JOIN,
    Op.CARRY,
    Op.CONVERT,
)


def check(facts: Facts) -> Iterator[Report]:
    for keep, loop in facts.collections:
        outputs = [value for value in kept_members(keep) if value.is_wide and value.place == "device"]
        if not outputs or facts.roles[loop] not in (Role.LOADER, Role.BATCHES) or not keep.target:
            continue
        if move := _move_to_host(facts, keep.holder.identity, loop.end):
            kept = kept_expression(keep, outputs[0])
            yield Report(
                keep.site,
                keep.site.node,
                "warning",
                f"{quoted(keep.target)} piles up outputs on the device, only to move them to the host",
                "device memory grows with the size of the data set",
                "move each output to the host as it is made, with `.cpu()`",
                [
                    repetition(loop),
                    (keep.site.node, "the outputs are kept here"),
                    (move.site.node, "and moved here"),
                ],
                Fix("move each output to the host", False, (edits.append_call(kept, "cpu()"),))
                if kept
                else None,
                loop,
                keep.target,
                kept,
            )


def _move_to_host(facts: Facts, container: Value, after: int) -> Value | None:
    """The move that the collected outputs go to, if nothing computes with them on the way."""
    move = None
    found = [container]
    seen = {container}
    for value in found:
        for user in facts.reach.users.get(value, []):
            if user in seen or user.born < after:
                continue
            seen.add(user)
            if (user.op is Op.CONVERT and user.place == "host") or user.called == "tolist":
                move = move or user
            elif user.op in _REGROUPS:
                found.append(user)
            elif user.kind is not Kind.PLAIN:
                return None
    return move
