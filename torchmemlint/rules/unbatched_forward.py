"""The whole tensor behind a DataLoader is sent through the model in one call.

The loader is there because the data set does not fit in one batch. This call needs the activations for all
of it at once, even under `no_grad`. Data sets known to have fewer than 10,000 rows are left alone.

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

from collections.abc import Container, Iterator

from torchmemlint.flow.facts import Facts
from torchmemlint.flow.tags import Op
from torchmemlint.flow.values import Value
from torchmemlint.rules.reports import Report, quoted
from torchmemlint.syntax import nodes as n

_SMALL_DATA_SET = 10_000


def check(facts: Facts) -> Iterator[Report]:
    batched = {
        tensor.identity: loader
        for loader in facts.trace.named("loader")
        if loader.result.wrapped and ("batch_size" in loader.keywords or len(loader.args) > 1)
        if loader.result.wrapped.type_name == "TensorDataset"
        and loader.keywords.get("batch_size", loader.result).called != "len"
        for tensor in loader.result.wrapped.zipped
        if not (tensor.shape and tensor.shape[0] and tensor.shape[0] < _SMALL_DATA_SET)
    }
    for event in facts.trace.forwards if batched else ():
        whole = next((found for value in event.inputs if (found := _original(value, batched))), None)
        call = event.site.node
        if (
            whole
            and facts.is_own(event.site)
            and isinstance(call, n.Call)
            and any(value.is_wide for value in event.made)
        ):
            yield Report(
                event.site,
                call,
                "warning",
                f"{quoted(call.func)} is given the whole data set at once, though a loader batches it",
                "the activations for every row are held together, which raises the peak",
                "run it over the loader's batches",
                [(batched[whole].site.node, "the same tensor is batched here")],
                value=call,
            )


def _original(value: Value, batched: Container[Value]) -> Value | None:
    while value.identity not in batched and value.op in (Op.CONVERT, Op.DETACH):
        value = value.parents[0]
    return value.identity if value.identity in batched else None
