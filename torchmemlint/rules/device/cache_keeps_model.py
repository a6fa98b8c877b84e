"""`lru_cache` or `cache` is keyed on a module, a tensor, or a `self` that owns one.

The cache holds its keys for as long as the process lives. Every model that was ever passed stays in memory
with all its weights, however it is deleted elsewhere. Tensors are hashed by identity, so they rarely even
hit. A cache of limited size on a module's own method is a suspect, as most programs build their model once.
So is a method's cache on which its file calls `cache_clear()`.

## Bad

```python
import functools

from torch import nn


@functools.lru_cache
def count_weights(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters())
```

## Good

```python
from torch import nn


def count_weights(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters())
```
"""

from __future__ import annotations

import math

import libcst as cst

from torchmemlint.analysis.flow.answers import unless
from torchmemlint.analysis.flow.holders import arguments_of
from torchmemlint.analysis.flow.lineage import members
from torchmemlint.analysis.flow.modules import is_module
from torchmemlint.analysis.values.base import Role, Value
from torchmemlint.analysis.values.entries import SHORT_WINDOW
from torchmemlint.analysis.values.objects import Instance
from torchmemlint.knowledge.python import CACHES
from torchmemlint.project.modules import Scope
from torchmemlint.rules.patterns import last_name
from torchmemlint.rules.rule import FUNCTIONS, Rule
from torchmemlint.settings import AnalysisOptions

_DEFAULT_SIZE = 128


class CacheKeepsModel(Rule):
    code, name = "TML207", "cache-keeps-model"
    summary = "A function cache keeps models or tensors alive"
    measure = "cache"
    watches = (FUNCTIONS,)
    cost = "its keys stay for the life of the process, on whatever device they are"
    help = "store the result on the object itself, or key the cache on plain values"

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        return not CACHES.isdisjoint(scope.decorators)

    def visit_FunctionDef(self, node: cst.FunctionDef) -> None:
        is_inner = self.syntax.source_of(node) is not self.flow.scope.node
        for decorator in () if is_inner else (each.decorator for each in node.decorators):
            match decorator:
                case cst.Call(args=[cst.Arg(value=cst.Integer(value="0")), *_]):
                    pass
                case cst.Call(args=[cst.Arg(value=cst.Integer() as size), *_]) if (
                    last_name(decorator) in CACHES
                ):
                    self.check(decorator, size.evaluated_value)
                case cst.Call(args=[_, *_]) if last_name(decorator) in CACHES:
                    self.check(decorator, math.inf)
                case _ if last_name(decorator) in CACHES:
                    self.check(decorator, _DEFAULT_SIZE if last_name(decorator) == "lru_cache" else math.inf)

    def check(self, cache: cst.BaseExpression, size: float) -> None:
        for parameter, key in arguments_of(self.flow.frame).items():
            if held := _held_by(key):
                self.report(
                    cache,
                    f"this cache is keyed on `{parameter}`, and keeps {held} alive",
                    when=unless(size <= SHORT_WINDOW and key.is_tensor, "it holds only the last few")
                    & unless(self._is_cleared(), "`cache_clear()` may empty it in time")
                    & unless(
                        size < math.inf and self._is_a_layer(key), "it matters only if models are built anew"
                    ),
                )
                return

    def _is_cleared(self) -> bool:
        clearing = self.flow.scope.name, "cache_clear"
        return any(clearing in each.attribute_calls for each in self.module.scopes)

    def _is_a_layer(self, key: Value) -> bool:
        """The method is a module's own, and such a module is mostly built once."""
        return key is self.flow.frame.receiver and is_module(key)


def _held_by(key: Value) -> str:
    if is_module(key) or (key.has_role(Role.MODULE_OR_LOSS) and not key.users):
        return "every model passed to it"
    if key.is_tensor:
        return "every tensor passed to it"
    attributes = key.cells.values() if isinstance(key, Instance) else ()
    owned = [each for cell in attributes if cell.value for each in members(cell.value)]
    if any(map(is_module, owned)):
        return "the model that it owns"
    return "the tensors that it owns" if any(each.is_tensor for each in owned) else ""
