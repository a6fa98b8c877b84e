"""`lru_cache` or `cache` is keyed on a module, a tensor, or a `self` that owns one.

The cache holds its keys for as long as the process lives. Every model that was ever passed stays in memory
with all its weights, however it is deleted elsewhere. Tensors are hashed by identity, so they rarely even
hit.

## Bad

```python
import functools

from torch import nn


@functools.lru_cache
def count_weights(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters())
```

## Good

```python
from torch import nn


def count_weights(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters())
```
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.flow.facts import Facts
from torchmemlint.flow.tags import Kind
from torchmemlint.flow.values import Value
from torchmemlint.rules.reports import Report
from torchmemlint.syntax import nodes as n


def check(facts: Facts) -> Iterator[Report]:
    for cache in facts.trace.named("cache"):
        decorator = cache.site.node
        sizes = [arg.value for arg in decorator.args] if isinstance(decorator, n.Call) else []
        if any(isinstance(size, n.Const) and size.value == 0 for size in sizes):
            continue
        for name, key in cache.keywords.items():
            if held := _what_it_holds(key.identity):
                yield Report(
                    cache.site,
                    decorator,
                    "warning",
                    f"this cache is keyed on `{name}`, and keeps {held} alive",
                    "its keys stay for the life of the process, on whatever device they are",
                    "store the result on the object itself, or key the cache on plain values",
                )
                break


def _what_it_holds(key: Value) -> str | None:
    if key.kind is Kind.MODULE:
        return "every model passed to it"
    if key.kind is Kind.TENSOR:
        return "every tensor passed to it"
    owned = [cell.value.identity for cell in (key.fields or {}).values() if cell.value] if key.cls else []
    return "the model that it owns" if any(part.kind is Kind.MODULE for part in owned) else None
