"""A list, dict, deque, buffer or hook keeps values that carry an autograd graph.

A tensor holds on to the graph that made it, also from inside a tuple or dict, and also after `.cpu()`.
Writing into a preallocated tensor ties that tensor to every graph written into it, even when the slots
are reused.

Values that are backpropagated later, such as log-probabilities for a policy gradient or the outputs of
a decoder's time steps, are left alone.

## Bad

```python
def train(model, loader, criterion, optimizer):
    history = []
    for x, y in loader:
        loss = criterion(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss)
    return history
```

## Good

```python
def train(model, loader, criterion, optimizer):
    history = []
    for x, y in loader:
        loss = criterion(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return history
```

## Fix

Adds `.detach()` to each member that carries a graph. It is safe when the member is known to be a tensor,
and either `backward()` has used up its graph or the container never leaves the code in sight.
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.flow.facts import Facts
from torchmemlint.rules.keeping import leak_report
from torchmemlint.rules.reports import Report
from torchmemlint.syntax import nodes as n


def check(facts: Facts) -> Iterator[Report]:
    for leak in facts.leaks:
        if leak.kind == "container":
            report = leak_report(facts, leak, "keep `{value}.detach()` instead")
            if not isinstance(report.value, n.Name):
                report.help = "call `.detach()` on each tensor before it is kept"
            yield report
