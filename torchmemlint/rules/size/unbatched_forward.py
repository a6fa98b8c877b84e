"""The whole tensor behind a DataLoader is sent through the model in one call.

The loader is there because the data set does not fit in one batch. This call needs the activations for all
of it at once, even under `no_grad`. Data sets known to have fewer than 10,000 rows are left alone, and
a model that is one linear layer is a suspect. So is a [small model](../analysis.md#small-models) on a data
set of unknown size.

## Bad

```python
import torch
from torch.utils.data import DataLoader, TensorDataset


@torch.no_grad()
def encode(model, data):
    loader = DataLoader(TensorDataset(data), batch_size=256)
    return model(data.cuda())
```

## Good

```python
import torch
from torch.utils.data import DataLoader, TensorDataset


@torch.no_grad()
def encode(model, data):
    loader = DataLoader(TensorDataset(data), batch_size=256)
    return torch.cat([model(x.cuda()).cpu() for (x,) in loader])
```
"""

from __future__ import annotations

import libcst as cst

from torchmemlint.analysis.flow.activations import is_narrow
from torchmemlint.analysis.flow.answers import mark, unless
from torchmemlint.analysis.flow.lineage import SAME_DATA, effect_of, name_of
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.sizes import parts_of, shape_of
from torchmemlint.analysis.values.base import Site, Value
from torchmemlint.analysis.values.data import Call, Member, Plain, integer
from torchmemlint.analysis.values.trace import Operation
from torchmemlint.project.modules import Scope
from torchmemlint.rules.rule import Rule
from torchmemlint.settings import AnalysisOptions

_TENSOR_DATASET = "torch.utils.data.TensorDataset"
# So many rows are a usual batch for a small model.
_SMALL_DATA_SET = 10_000


class UnbatchedForward(Rule):
    code, name = "TML303", "unbatched-forward"
    summary = "A whole data set goes through the model at once"
    measure = "burst"
    watches = (Call,)
    cost = "the activations for every row are held together, which raises the peak"
    help = "run it over the loader's batches"

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        return "TensorDataset" in scope.called

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Call) -> bool:
        return site is event.site and bool(flow.trace.named(_TENSOR_DATASET))

    def visit_Call(self, node: cst.Call) -> None:
        for call in filter(self.flow.modules.runs, self.flow.events(node, Call)):
            for tensor in call.arguments.values():
                loaders = self._loaders_of(_original(tensor))
                loaders = [each for each in loaders if not self._serves_another_model(each, call)]
                if loaders and all(_batches(each, tensor) for each in loaders):
                    self.check(node, call, loaders[-1], rows=(shape_of(tensor) or (None,))[0])

    def check(self, node: cst.Call, call: Call, loader: Operation, rows: int | None) -> None:
        kinds = [getattr(each, "layer", "") for each in parts_of(call.callee)]
        report = self.report(
            node,
            f"{self.quoted(node.func)} is given the whole data set at once, though a loader batches it",
            when=unless(
                kinds in (["Linear"], ["Sequential", "Linear"]),
                "the model is one linear layer, which allocates only its output",
            )
            & unless(rows is None and is_narrow(call.callee), "the model is small, and the data set may be"),
            trail=[mark(loader.site, "the same tensor is batched here")],
            rests_on=filter(None, [call.result]),
            ask_callers=True,
        )
        report.causes.append((self.code, self.flow.scope, loader.site.node, self.text(node)))
        report.aside = "and again here"

    def _serves_another_model(self, loader: Operation, call: Call) -> bool:
        """It is built in a method of an object that this call has nothing to do with."""
        owner = loader.site.frame.receiver
        return owner is not None and owner not in (call.site.frame.receiver, *call.callee.homes())

    def _loaders_of(self, tensor: Value) -> list[Operation]:
        trace = self.flow.trace
        made = trace.named(_TENSOR_DATASET)
        datasets = [each.result for each in made if tensor in map(_original, each.arguments.positional)]
        match tensor:
            case Member(parents=[Member(key="tensors", parents=[dataset])]):
                datasets += [each.result for each in made if each.result is dataset]
        loaders = (each for each in trace.named("loader") if each.result.parents[0] in datasets)
        return [each for each in loaders if each.arguments.get(1, "batch_size")]


def _batches(loader: Operation, tensor: Value) -> bool:
    """Its batches are smaller than the tensor, which is not known to be small."""
    size, (rows, *_) = loader.arguments.get(1, "batch_size"), shape_of(tensor) or (None,)
    if rows is not None and rows < max(_SMALL_DATA_SET, (integer(size) or 0) + 1):
        return False
    # `len(data)`, or the least of that and something else, may be all of it.
    options = size.parents if size and name_of(size) == "extreme" else [size]
    return not any(isinstance(each, Plain) and each.name in ("len", "size", "[]") for each in options)


def _original(value: Value) -> Value:
    while effect_of(value) in SAME_DATA and value.parents:
        value = value.parents[0]
    return value.subject
