"""A layer's constant sizes come to 4 GiB of weights or more.

That is usually a mistake, such as a sequence length passed where the number of features belongs. Gradients
and optimizer state multiply it again. The figure assumes float32 unless the layer is given a half type.
Layers known to be on the `meta` device are left alone, and the limit is a setting.

## Bad

```python
from torch import nn

reader = nn.LSTM(input_size=560_874, hidden_size=1024)
```

## Good

```python
from torch import nn

reader = nn.LSTM(input_size=128, hidden_size=1024)
```
"""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.flow.facts import Facts
from torchmemlint.rules.reports import Report
from torchmemlint.rules.sizes import weight_count


def check(facts: Facts) -> Iterator[Report]:
    for operation in facts.trace.named("build"):
        count, place = weight_count(operation), facts.own_site(operation.site)
        if count is None or place is None or operation.result.place == "meta":
            continue
        dtype = operation.keywords.get("dtype")
        size = count * (2 if dtype and dtype.path.endswith(("16", "half")) else 4)
        if size >= facts.max_layer_bytes:
            yield Report(
                place,
                place.node,
                "warning",
                f"this `{operation.result.title}` has {count:,} weights, which take {size / 2**30:,.1f} GiB",
                "gradients and optimizer state take as much again, each",
                "check its sizes: they count features, not the length of a sequence or a data set",
                [] if place is operation.site else [(operation.site.node, "the layer is built here")],
                value=place.node,
            )
