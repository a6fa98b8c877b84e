"""L-BFGS runs on a network's parameters with its default history.

It keeps two vectors the size of all the parameters for each of its last 100 updates: up to 200 extra copies
of the network, gained a few per step, which looks like a leak. Choosing a `history_size` silences the rule.
Optimising a single tensor, or a network known to have fewer than 100,000 weights, is left alone.

## Bad

```python
import torch


def optimizer_for(model):
    return torch.optim.LBFGS(model.parameters())
```

## Good

```python
import torch


def optimizer_for(model):
    return torch.optim.LBFGS(model.parameters(), history_size=10)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.flow.facts import Facts
from torchmemlint.flow.modules import parts_of
from torchmemlint.flow.tags import Kind
from torchmemlint.flow.values import Value
from torchmemlint.rules.reports import Report
from torchmemlint.rules.sizes import weight_count
from torchmemlint.syntax import nodes as n

_SMALL_NETWORK = 100_000


def check(facts: Facts) -> Iterator[Report]:
    for operation in facts.trace.named("optimizer"):
        weights = operation.args[0] if operation.args else operation.keywords.get("params")
        call = operation.site.node
        if (
            operation.result.type_name != "LBFGS"
            or not facts.is_own(operation.site)
            or not isinstance(call, n.Call)
        ):
            continue
        is_chosen = (
            "history_size" in operation.keywords
            or len(operation.args) > 6
            or any(arg.star for arg in call.args)
        )
        network = weights.identity.owner if weights and weights.identity.over == "parts" else None
        if network and not is_chosen and not _is_small(facts, network):
            yield Report(
                operation.site,
                call,
                "warning",
                "L-BFGS keeps its default history of 100 updates for a whole network",
                "that is up to 200 extra copies of the parameters, on their device",
                "pass a smaller `history_size`, such as 10",
                value=call,
            )


def _is_small(facts: Facts, network: Value) -> bool:
    parts = parts_of(network)
    counts = {each.result: weight_count(each) for each in facts.trace.named("build") if each.result in parts}
    layers = [
        part for part in parts if part.kind is Kind.UNKNOWN or (part.kind is Kind.MODULE and part.has_weights)
    ]
    is_in_sight = bool(network.cls or network.type_name.startswith("nn.")) and all(
        counts.get(layer) for layer in layers
    )
    return is_in_sight and sum(count or 0 for count in counts.values()) < _SMALL_NETWORK
