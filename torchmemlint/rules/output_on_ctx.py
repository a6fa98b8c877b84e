"""The `forward` of an autograd Function keeps its own output on `ctx`.

The output points to its graph node, and that node is `ctx`. The cycle holds the output and the graph
behind it until Python's cycle collector next runs, which can be many steps later. `save_for_backward`
stores outputs without the cycle.

## Bad

```python
import torch


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = x.exp()
        ctx.out = out
        return out
```

## Good

```python
import torch


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = x.exp()
        ctx.save_for_backward(out)
        return out
```

## Fix

Stores `.detach()` of the output. It is unsafe, as it breaks second derivatives through that value.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.findings import Fix
from torchmemlint.flow.facts import Facts
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.values import Value
from torchmemlint.rules import edits
from torchmemlint.rules.reports import Report, quoted
from torchmemlint.syntax import nodes as n


def check(facts: Facts) -> Iterator[Report]:
    for output in facts.trace.named("function output"):
        returned = _tensors_in(output.result)
        for store in facts.trace.named("ctx"):
            statement, kept = store.site.statement, store.result
            is_made_here = kept.op not in (Op.INPUT, Op.DETACH) and kept.kind in (Kind.TENSOR, Kind.UNKNOWN)
            if store.receiver is not output.receiver or not is_made_here or kept not in returned:
                continue
            if isinstance(statement, n.Assign) and facts.is_own(store.site):
                is_single = len(statement.targets) == 1 and isinstance(statement.targets[0], n.Attr)
                fix = Fix("store a detached alias", False, (edits.append_call(statement.value, "detach()"),))
                yield Report(
                    store.site,
                    statement,
                    "warning",
                    f"{quoted(statement.targets[0])} keeps an output, which points back at `ctx`",
                    "the cycle holds the output and its graph until Python's cycle collector runs",
                    "use `ctx.save_for_backward`",
                    fix=fix if is_single else None,
                    holder=statement.targets[0],
                    value=statement.value,
                    graph=True,
                )


def _tensors_in(result: Value) -> set[Value]:
    """What `forward` may return, alone or in a tuple."""
    found = {result}
    pending = [result]
    while pending:
        value = pending.pop()
        inner = value.parents if value.op is Op.JOIN else value.later or () if value.kind is Kind.LIST else ()
        pending += [each for each in inner if each not in found]
        found.update(inner)
    return found
