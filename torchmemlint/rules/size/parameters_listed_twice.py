"""An optimizer is given the same weights twice: a module's and its child's, or those of a repeated layer.

Within one group, torch only warns. It then updates those weights twice in each step, and L-BFGS keeps its
history for both copies: 184 MB instead of 96 MB for a million weights and ten entries. Across two groups,
it raises an error. A function that filters its lists, or makes a set of them, is not reported.

## Bad

```python
import torch
from torch import nn

head = nn.Linear(64, 10)
model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), head)
optimizer = torch.optim.Adam([*model.parameters(), *head.parameters()])
```

## Good

```python
import torch
from torch import nn

head = nn.Linear(64, 10)
model = nn.Sequential(nn.Linear(784, 64), nn.ReLU(), head)
optimizer = torch.optim.Adam(model.parameters())
```
"""

from __future__ import annotations

from itertools import permutations

import libcst as cst

from torchmemlint.analysis.flow.answers import Mark, mark
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.weights import weight_lists
from torchmemlint.analysis.values.base import ANY, Site, Value
from torchmemlint.analysis.values.data import Alias, Item, Member
from torchmemlint.analysis.values.objects import Container, Network, Stream
from torchmemlint.analysis.values.trace import Operation
from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.project import trees
from torchmemlint.project.modules import Scope
from torchmemlint.rules.rule import Rule
from torchmemlint.settings import AnalysisOptions

# A function that calls one of these may take the repeats out.
_SIFTS = frozenset({"filter", "set", "frozenset", "fromkeys", "id", "remove", "pop"})


class ParametersListedTwice(Rule):
    code, name = "TML304", "parameters-listed-twice"
    summary = "An optimizer is given the same weights twice"
    measure = "repeats"
    watches = ("optimizer",)
    cost = "they are updated twice in each step, with twice the working memory"
    help = "list each weight once; `parameters()` already includes those of a module's children"

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        return (
            "parameters" in scope.uses.called
            and sum(trees.last_name(call.func) == "parameters" for call in scope.uses.calls) > 1
        )

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Operation) -> bool:
        given = event.arguments.get(0, "params")
        is_one_module = isinstance(given, Stream) and given.kind == "weights"
        return site is event.site and not is_one_module

    def visit_Call(self, node: cst.Call) -> None:
        for building in self.flow.operations(node, "optimizer"):
            lists = list(filter(self._is_all_weights, weight_lists(building.result)))
            if any(each.site.frame.scope.uses.called & _SIFTS for each in (building.result, *lists)):
                continue
            for inner, outer in permutations(lists, 2):
                if self._overlap(inner, outer):
                    self._report(
                        node, mark(inner.site, "these weights"), mark(outer.site, "are among these too")
                    )
            for repeated in filter(self._is_of_repeated_layer, lists):
                self._report(node, mark(repeated.site, "these weights"))

    def _report(self, node: cst.Call, *trail: Mark) -> None:
        self.report(node, "this optimizer is given some weights twice", trail=trail)

    def _is_all_weights(self, value: Value) -> bool:
        match self.tree_at(value.site):
            case cst.Call(func=cst.Attribute(attr=cst.Name(value="parameters")), args=[]):
                return True
        return False

    def _overlap(self, inner: Value, outer: Value) -> bool:
        part, whole = inner.parents[0].subject, outer.parents[0].subject
        if inner.site.excludes(outer.site) or (inner.site.node is outer.site.node and part is not whole):
            return False
        homes = list(part.homes())
        if whole in homes and (type(part) is Member or part.born < outer.born):
            # A plain list hides its layers from the module, and entries by a variable may be different ones.
            path = homes[: homes.index(whole) + 1]
            is_by_variable = any(isinstance(each, Member) and each.key is ANY for each in path)
            return not is_by_variable and not any(isinstance(each, Container | Item | Alias) for each in path)
        if any(isinstance(each, Network) and each.cls for each in (part, whole)):
            return False
        shared = self.flow.holders.held_by(part) & self.flow.holders.held_by(whole)
        weighted = (each for each in shared if isinstance(each, Network) and each.layer in layers.WEIGHTED)
        return any(each.site.context.loop is None for each in weighted)

    def _is_of_repeated_layer(self, weights: Value) -> bool:
        """It is taken from each entry of a list such as `[layer] * 3`."""
        layer, sources = weights.parents[0], [loop.source for loop in weights.site.loops()]
        for entries in layer.fetched_from if isinstance(layer, Network) else ():
            if entries in sources and isinstance(entries, Container) and entries.count != 1:
                match self.tree_at(entries.site):
                    case cst.BinaryOperation(operator=cst.Multiply()):
                        return True
        return False
