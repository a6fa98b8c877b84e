"""A tensor is grown by `cat`, `vstack` or the like at each step.

Each step allocates a larger block and copies everything so far, so the time is quadratic. On a GPU the
freed blocks are too small to be reused, and reserved memory grows far past the size of the result. If the
pieces carry a graph, all their activations stay as well.

A fixed window is left alone, and so is a tensor that the loop itself computes with, such as the tokens of
an autoregressive model.

## Bad

```python
import torch


@torch.no_grad()
def predict(model, loader):
    results = torch.Tensor()
    for x in loader:
        results = torch.cat([results, model(x).cpu()])
    return results
```

## Good

```python
import torch


@torch.no_grad()
def predict(model, loader):
    results = []
    for x in loader:
        results.append(model(x).cpu())
    return torch.cat(results)
```

## Fix

Collects the pieces in a list and joins them after the loop. It is unsafe: an empty float seed promotes
integer and half pieces to float32, which a list does not, and joining an empty list raises.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmemlint.findings import Fix
from torchmemlint.flow.facts import Facts
from torchmemlint.flow.growth import Growth
from torchmemlint.flow.need import Fate
from torchmemlint.rules import edits, keeping
from torchmemlint.rules.reports import Report, quoted, repetition
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax import positions

_COPIES = (
    "each step copies everything so far into a larger block, and the freed blocks are too small to reuse"
)


def check(facts: Facts) -> Iterator[Report]:
    for growth in facts.growth:
        store, source = growth.store, growth.piece.source
        trail = [repetition(growth.loop), (store.site.statement, "and it is rebuilt here")]
        if growth.seed and growth.seed.site.frame is store.site.frame:
            trail.insert(0, (growth.seed.site.statement, "it starts here"))
        if growth.fate and source:
            trail.insert(0, keeping.origin_step(source, store.site))
        yield Report(
            store.site,
            store.site.statement,
            "error" if growth.fate is Fate.KEPT else "warning",
            f"{quoted(store.target)} is grown by `{growth.joined.called}` at every step"
            + (", and keeps each step's autograd graph" if growth.fate else ""),
            keeping.COSTS[growth.fate][1] if growth.fate else _COPIES,
            f"append the {'detached ' if growth.fate else ''}pieces to a list, and join them after the loop",
            trail,
            _collect_then_join(growth),
            growth.loop,
            store.target,
            next(iter(_pieces(growth)), None),
            graph=growth.fate is not None,
            assumptions=(source.assumed,) if growth.fate and source and source.assumed else (),
        )


def _pieces(growth: Growth) -> list[n.Expr]:
    """What follows the tensor itself in the sequence that is joined."""
    call = growth.joined.site.node
    if not (isinstance(call, n.Call) and call.args and isinstance(call.args[0].value, n.Sequence)):
        return []
    first, *others = call.args[0].value.items
    return others if n.dotted(first) == n.dotted(growth.store.target) else []


def _uses(word: str, code: str) -> int:
    return len(re.findall(rf"{word}(?<!\w{word})\b", code))


def _collect_then_join(growth: Growth) -> Fix | None:
    statement, name, call = (
        growth.store.site.statement,
        n.dotted(growth.store.target),
        growth.joined.site.node,
    )
    seed, loop, pieces = growth.seed, growth.loop.node, _pieces(growth)
    if not (isinstance(statement, n.Assign) and statement.value is call and isinstance(call, n.Call)):
        return None
    if not (seed and seed.shape and 0 in seed.shape and isinstance(loop, n.Loop) and len(pieces) == 1):
        return None
    start, lines = seed.site.statement, loop.line.source.lines
    if not (isinstance(start, n.Assign) and [n.dotted(target) for target in start.targets] == [name]):
        return None
    source = loop.line.source
    following = (
        source.blocks_between(start.line.index, loop.line.index + 1) if start.line.source is source else []
    )
    if not following or any(block.header.indent != start.line.indent for block in following):
        return None
    # The loop may lie inside other statements, such as `with`; the join goes after all of them.
    outermost = following[-1]
    code = source.code[start.line.start : lines[outermost.stop - 1].end]
    if not (name and name.isidentifier()) or _uses(name, code) != 3 or _uses("return", code):
        return None
    piece = edits.with_call(pieces[0], "detach()") if growth.fate else positions.text(pieces[0])
    arguments = ", ".join([name, *(positions.text(arg) for arg in call.args[1:])])
    changes = (
        edits.replace(start, f"{name} = []"),
        edits.replace(statement, f"{name}.append({piece})"),
        edits.insert_after_block(outermost.header, f"{name} = {positions.text(call.func)}({arguments})"),
    )
    return Fix("collect a list and join it once", False, changes)
