"""Tensors from a DataLoader with workers are kept without being copied.

Workers pass their batches through shared memory. Each tensor that is kept holds its own segment and, on
Linux, a file descriptor, so a long loop ends in "Too many open files". `.numpy()` and slices share that
memory; `.clone()` lets it go. With `pin_memory=True` the loader has copied them already.

## Bad

```python
import torch
from torch.utils.data import DataLoader


def labels_of(dataset):
    labels = []
    for x, y in DataLoader(dataset, batch_size=16, num_workers=4):
        labels.append(y)
    return torch.cat(labels)
```

## Good

```python
import torch
from torch.utils.data import DataLoader


def labels_of(dataset):
    labels = []
    for x, y in DataLoader(dataset, batch_size=16, num_workers=4):
        labels.append(y.clone())
    return torch.cat(labels)
```

## Fix

Copies what is kept. It is safe when that is known to be a tensor or an array.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.findings import Fix
from torchmemlint.flow.facts import Facts
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.values import Value
from torchmemlint.rules import edits
from torchmemlint.rules.collecting import kept_expression, kept_members, same_storage
from torchmemlint.rules.reports import Report, quoted, repetition


def check(facts: Facts) -> Iterator[Report]:
    for keep, loop in facts.collections:
        if loop.loader is None or not _has_workers(loop.loader) or not keep.target:
            continue
        for value in kept_members(keep):
            if value.loaded_in is not loop or not _is_tensor(facts, value, keep.holder.identity):
                continue
            kept = kept_expression(keep, value)
            copy = "copy()" if value.kind is Kind.PLAIN else "clone()"
            yield Report(
                keep.site,
                keep.site.node,
                "warning",
                f"{quoted(keep.target)} keeps tensors from the loader's workers without copying them",
                "each holds a shared-memory segment and a file descriptor for as long as it is kept",
                f"keep a copy, with `.{copy}`",
                [(loop.loader.site.node, "this loader has workers"), repetition(loop)],
                Fix("keep a copy", True, (edits.append_call(kept, copy),)) if kept else None,
                loop,
                keep.target,
                kept,
            )


def _has_workers(loader: Value) -> bool:
    options = loader.bound_keywords or {}
    is_pinned = "pin_memory" in options and options["pin_memory"].const is not False
    return "num_workers" in options and options["num_workers"].const != 0 and not is_pinned


def _is_tensor(facts: Facts, value: Value, container: Value) -> bool:
    """A batch may hold strings too. A tensor is shown by what is done with it."""
    if any(each.op in (Op.DETACH, Op.CONVERT) for each in same_storage(value)):
        return True
    users = facts.reach.users
    return any(joined.op is Op.CONCAT for user in users.get(container, []) for joined in users.get(user, []))
