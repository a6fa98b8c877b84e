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

from math import prod

import libcst as cst

from torchmemlint.analysis.flow.answers import mark
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.sizes import weights_of_layer
from torchmemlint.analysis.values.base import Site
from torchmemlint.analysis.values.objects import External, Network
from torchmemlint.analysis.values.trace import Operation
from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.project import trees
from torchmemlint.project.modules import Scope
from torchmemlint.rules.rule import Rule
from torchmemlint.rules.size.magnitudes import magnitude
from torchmemlint.settings import AnalysisOptions


class OversizedLayer(Rule):
    code, name = "TML302", "oversized-layer"
    summary = "A layer's weights come to gigabytes"
    measure = "weights"
    watches = ("build",)
    cost = "gradients and optimizer state take as much again, each"
    help = "check its sizes: they count features, not the length of a sequence or a data set"

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        """It builds a layer, or gives a class a large number."""
        large, builds = options.large_size, scope.called & layers.SIZINGS.keys()
        if builds and scope.uses.largest_number >= large:
            return True
        own = {each.name for each in scope.module.top.children if each.is_class}
        for call in scope.uses.calls:
            name = trees.last_name(call.func)
            if name in own or name[:1].isupper():
                sizes = [magnitude(each, scope) for each in (*call.args, *call.keywords)]
                if max(sizes, default=0) >= large or (name in builds and prod(sizes) >= large**2):
                    return True
        return False

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Operation) -> bool:
        layer = event.result
        return (
            isinstance(layer, Network) and (weights_of_layer(layer) or 0) * 4 >= flow.options.max_layer_bytes
        )

    def visit_Call(self, node: cst.Call) -> None:
        for building in self.flow.operations(node, "build", with_callees=True):
            layer = building.result
            if isinstance(layer, Network) and self.flow.is_at(node, self.flow.own_site(building.site)):
                self.check(node, layer, building.site)

    def check(self, node: cst.Call, layer: Network, site: Site) -> None:
        weights, dtype = weights_of_layer(layer) or 0, layer.arguments.keywords.get("dtype")
        is_half = isinstance(dtype, External) and dtype.path.endswith(("16", "half"))
        size = weights * (2 if is_half else 4)
        if weights and size >= self.flow.options.max_layer_bytes and layer.place != "meta":
            self.report(
                node,
                f"this `{layer.layer}` has {weights:,} weights, which take {size / 2**30:,.1f} GiB",
                trail=[] if self.flow.is_at(node, site) else [mark(site, "the layer is built here")],
            )
