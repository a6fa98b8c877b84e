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

import libcst as cst

from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.sizes import has_fewer_weights
from torchmemlint.analysis.flow.weights import weight_lists
from torchmemlint.analysis.values.base import Site, Value
from torchmemlint.analysis.values.objects import Optimizer
from torchmemlint.analysis.values.trace import Operation
from torchmemlint.project.modules import Scope
from torchmemlint.rules.rule import Rule
from torchmemlint.settings import AnalysisOptions

# 200 copies of fewer weights take less than 80 MB.
_SMALL = 100_000


class LbfgsHistory(Rule):
    code, name = "TML301", "lbfgs-history"
    summary = "L-BFGS keeps its default history for a whole network"
    measure = "history"
    watches = ("optimizer",)
    cost = "that is up to 200 extra copies of the parameters, on their device"
    help = "pass a smaller `history_size`, such as 10"

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        return "LBFGS" in scope.called

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Operation) -> bool:
        return site is event.site and _is_lbfgs(event.result)

    def visit_Call(self, node: cst.Call) -> None:
        for building in self.flow.operations(node, "optimizer"):
            given = building.arguments
            is_chosen = given.get(6, "history_size") or given.starred or given.double_starred
            if is_chosen or not _is_lbfgs(building.result):
                continue
            models = (each.parents[0].subject for each in weight_lists(building.result))
            if not all(has_fewer_weights(each, _SMALL) for each in models):
                message = "L-BFGS keeps its default history of 100 updates for a whole network"
                self.report(node, message, ask_callers=True)


def _is_lbfgs(optimizer: Value) -> bool:
    return isinstance(optimizer, Optimizer) and optimizer.path.endswith(".LBFGS")
