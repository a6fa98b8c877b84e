"""A total or moving average is fed values that carry an autograd graph.

The sum of two tensors remembers both. So `total += loss` ties every step's graph to the total, and none
is freed until the total is. After `backward()` only the graph's nodes are left, which fill host memory
slowly; with no `backward()`, as in validation, every activation stays on the device. `.cpu()` does not
help, and neither does `zero_()` on the total.

Totals in dicts, attributes and meter classes count too. A sum that is itself backpropagated is left alone.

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

Adds `.detach()`, which unlike `.item()` does not wait for the device. It is safe when the value is known
to be a tensor, and either `backward()` has used up its graph or the total never leaves the code in sight.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.flow.facts import Facts
from torchmemlint.rules.keeping import leak_report
from torchmemlint.rules.reports import Report


def check(facts: Facts) -> Iterator[Report]:
    for leak in facts.leaks:
        if leak.kind == "total":
            yield leak_report(facts, leak, "use `{value}.detach()`, or `{value}.item()` for a Python number")
