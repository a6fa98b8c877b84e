"""A total or moving average is fed values that carry an autograd graph.

The sum of two tensors remembers both. So `total += loss` ties every step's graph to the total, and none
is freed until the total is. After `backward()` only the graph's nodes are left, which fill host memory
slowly; with no `backward()`, as in validation, every activation stays on the device. `.cpu()` does not
help, and neither does `zero_()` on the total.

A first value with a graph, as in `mean = loss`, starts the chain even if all that is added is detached.
Totals in dicts, attributes and meter classes count too. A sum that is itself backpropagated is left alone.
One that lasts only from one optimizer step to the next, under gradient accumulation, is a suspect. So is one
that is [known to hold few graphs](../analysis.md#small-models).

## Bad

```python
def train(model, loader, criterion, optimizer):
    running_loss = 0.0
    for x, y in loader:
        loss = criterion(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        running_loss += loss
    return running_loss / len(loader)
```

## Good

```python
def train(model, loader, criterion, optimizer):
    running_loss = 0.0
    for x, y in loader:
        loss = criterion(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        running_loss += loss.detach()
    return running_loss / len(loader)
```

## Fix

Adds `.detach()`, which unlike `.item()` does not wait for the device. If the value may be a number, the fix
tests it with `torch.is_tensor`, or with `hasattr` in a file that does not import torch.

It is safe when the total starts as a number or a new tensor, and every use of it is
[listed](../usage.md#safe-fixes): it is only computed with, and ends as a number.

A total that goes into each step's `backward()` gets no fix. It needs that step's term, so reset the total or
detach it where the step begins.
"""

from __future__ import annotations

from functools import partial

import libcst as cst

from torchmemlint.analysis.flow.graphs import is_trainable
from torchmemlint.analysis.flow.keeps import Keep
from torchmemlint.analysis.flow.leaks import Fate
from torchmemlint.analysis.values.data import first_value
from torchmemlint.knowledge.torch_operations import OVERWRITES
from torchmemlint.rules.graphs.keeping import KeepingRule
from torchmemlint.rules.patterns import arguments, receiver, store_in


class GraphInTotal(KeepingRule):
    code, name = "TML101", "graph-in-total"
    summary = "A total or moving average keeps every step's graph"
    measure = "graph"
    precedence = 4

    def visit_AugAssign(self, node: cst.AugAssign) -> None:
        """`total += loss`"""
        self.check(node, holder=node.target, given=[node.value])

    def visit_Assign(self, node: cst.Assign) -> None:
        """`mean = 0.9 * mean + 0.1 * loss`, `totals[key] = totals.get(key, 0) + loss`"""
        self.check(node, holder=None, given=store_in(node).values)

    def visit_AnnAssign(self, node: cst.AnnAssign) -> None:
        self.check(node, *store_in(node))

    def visit_NamedExpr(self, node: cst.NamedExpr) -> None:
        self.check(node.target, holder=node.target, given=[node.value])

    def visit_Call(self, node: cst.Call) -> None:
        """`total.add_(loss)`, `meter.update(loss)`"""
        self.check(node, holder=receiver(node), given=arguments(node))

    def check(self, node: cst.CSTNode, holder: cst.CSTNode | None, given: list[cst.BaseExpression]) -> None:
        for keep, graph in self.graphs_kept_by(node):
            if not (_is_summed(keep) and self.claim(keep)):
                continue
            total = holder or self.target(node, keep)
            terms = self.terms(given, keep, graph)
            is_needed = graph.fate in (Fate.RAISES, Fate.RETAINED)
            advice = (
                self._how_to_restart(total, keep)
                if is_needed
                else self.how_to_detach(terms, or_number=not keep.is_seed)
            )
            self.report_graph(
                node,
                keep,
                graph,
                self._seeded(total) if keep.is_seed else self.kept_in(total, terms, node),
                help=advice,
                holder=total,
                fix=None if is_needed else partial(self.detach, node=node, terms=terms, keep=keep),
            )

    def _how_to_restart(self, total: cst.CSTNode | None, keep: Keep) -> str:
        """The backward pass needs this round's term, so to detach that would stop the learning."""
        if is_trainable(first_value(keep.carried)):
            return f"give the result another name, so that {self.quoted(total)} stays the trained tensor"
        return f"reset or detach {self.quoted(total)} where each step begins"

    def _seeded(self, total: cst.CSTNode | None) -> str:
        return f"{self.quoted(total)} starts with an autograd graph, which every step makes longer"


def _is_summed(keep: Keep) -> bool:
    """The new value is computed from the old one, and does not sit beside it."""
    if keep.in_place:
        return keep.in_place != "[]" and keep.in_place not in OVERWRITES
    if not keep.chain.is_computed or keep.chain.is_recurrent:
        return False
    return keep.value in keep.chain if keep.addition else not keep.chain.is_joined
