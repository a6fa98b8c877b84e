"""A small slice is kept across steps, and keeps its whole tensor.

Indexing gives a view, which shares the storage of the tensor that it came from. Keeping the first token of
each batch keeps all the tokens. `.detach()` and `.numpy()` share that storage too; `.clone()` does not.

## Bad

```python
import torch


@torch.no_grad()
def embed(model, loader):
    firsts = []
    for x in loader:
        firsts.append(model(x)[:, 0, :])
    return torch.cat(firsts)
```

## Good

```python
import torch


@torch.no_grad()
def embed(model, loader):
    firsts = []
    for x in loader:
        firsts.append(model(x)[:, 0, :].clone())
    return torch.cat(firsts)
```

## Fix

Copies the slice. It is safe when it is known to be a tensor, and nothing in the loop writes in place.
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
from torchmemlint.syntax import nodes as n

_SEQUENCE_OUTPUTS = ("last_hidden_state", "hidden_states")


def check(facts: Facts) -> Iterator[Report]:
    for keep, loop in facts.collections:
        for value in kept_members(keep):
            view = next((each for each in same_storage(value) if _is_thin_slice(each)), None)
            if view is None or not loop.spans(view.parents[0].born) or not keep.target:
                continue
            index = view.site.node
            assert isinstance(index, n.Expr)
            is_unchanged = not any(loop.spans(time) for times in facts.mutated.values() for time in times)
            safe = view.kind is Kind.TENSOR and is_unchanged
            copy = "copy()" if view.kind is Kind.PLAIN else "clone()"
            yield Report(
                keep.site,
                keep.site.node,
                "error" if view.place == "device" else "warning",
                f"{quoted(keep.target)} keeps the slice {quoted(index)}, and with it the whole tensor",
                "a slice shares its tensor's storage, so every step's full output stays",
                f"keep a copy of the slice, with `.{copy}`",
                [repetition(loop), (index, "this is a view"), (keep.site.node, "and it is kept here")],
                Fix("copy the slice", safe, (edits.append_call(index, copy),))
                if facts.is_own(view.site)
                else None,
                loop,
                keep.target,
                kept_expression(keep, value),
            )


def _is_thin_slice(view: Value) -> bool:
    """One position of a model's output along a dimension between the batch and the features."""
    index = view.site.node
    if (
        view.op is not Op.SLICE
        or not view.is_wide
        or not isinstance(index, n.Index)
        or not isinstance(index.index, n.Sequence)
    ):
        return False
    base, keys = view.parents[0], index.index.items
    has_third_dimension = (
        len(keys) > 2
        or len(base.shape or ()) > 2
        or any(each.name in _SEQUENCE_OUTPUTS for each in same_storage(base))
    )
    is_position = len(keys) > 1 and type(view.site.frame.seen[keys[1]].const) is int
    return has_third_dimension and is_position and isinstance(keys[0], n.Slice) and (len(keys) < 4)
