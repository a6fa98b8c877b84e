"""`itertools.cycle` goes over a loader, and keeps every batch of the first pass in order to repeat it.

The whole data set ends up in memory as tensors: 8 MB for 2,000 rows of 4 kB, where the loader alone held
0.2 MB. It is on the device if the loader puts it there, as Accelerate's does. Later passes also repeat the
first one's order and augmentations.

It is a suspect if only a name suggests that the argument is a loader.

## Bad

```python
import itertools

from torch.utils.data import DataLoader


def endless(dataset):
    loader = DataLoader(dataset, batch_size=32, shuffle=True)
    return itertools.cycle(loader)
```

## Good

```python
import itertools

from torch.utils.data import DataLoader


def endless(dataset):
    loader = DataLoader(dataset, batch_size=32, shuffle=True)
    return itertools.chain.from_iterable(itertools.repeat(loader))
```

## Fix

Goes through the loader anew for each pass, as above. It is unsafe, because later passes then get other
batches.
"""

from __future__ import annotations

from functools import partial

import libcst as cst

from torchmemlint.analysis.flow.answers import YES
from torchmemlint.analysis.flow.steps import is_loader
from torchmemlint.analysis.values.base import Value
from torchmemlint.analysis.values.data import Item, Member
from torchmemlint.analysis.values.objects import External, Stream, streams_in
from torchmemlint.findings import Fix
from torchmemlint.project.modules import Scope
from torchmemlint.rules.edits import Editor
from torchmemlint.rules.patterns import receiver
from torchmemlint.rules.rule import Rule
from torchmemlint.settings import AnalysisOptions


class CycledLoader(Rule):
    code, name = "TML404", "cycled-loader"
    summary = "itertools.cycle keeps every batch of a loader"
    measure = "batches"
    watches = ("itertools.cycle",)
    cost = "a whole pass stays in memory, and later passes repeat its order and augmentations"
    help = "start the loader again for each pass, as `chain.from_iterable(repeat(loader))` does"

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        return "cycle" in scope.called | scope.uses.names | scope.uses.attributes

    def visit_Call(self, node: cst.Call) -> None:
        for cycle in (each.result for each in self.flow.operations(node, "itertools.cycle")):
            source = cycle.parents[0]
            when = is_loader(source)
            if when != YES and self._gives_iterables(source):
                continue
            loops = (each for each in self.flow.trace.loops if each.source)
            # In `map(cycle, loaders)`, no argument is the loader.
            is_mapped = any(isinstance(self.flow.value(each.value), External) for each in node.args[:1])
            given = node.args[-1].value if node.args else None
            loader = f"each loader in {self.quoted(given)}" if is_mapped else self.quoted(given)
            self.report(
                node,
                f"`cycle` keeps every batch that {loader} gives",
                when=when,
                step=next((each for each in loops if cycle in streams_in(each.source)), None),
                fix=partial(self._start_again, node=node, source=source),
                ask_callers=when != YES,
            )

    def _gives_iterables(self, source: Value) -> bool:
        """Its items are gone through in turn, so they are loaders and not batches."""
        trace = self.flow.trace
        iterated = [loop.source for loop in trace.loops]
        iterated += [each.result.parents[0] for each in trace.named("builtins.iter")]
        return any(isinstance(e, Item | Member) and e.parents[0].subject is source.subject for e in iterated)

    def _start_again(self, editor: Editor, node: cst.Call, source: Value) -> Fix | None:
        package = receiver(node, "cycle")
        # An iterator cannot be started again.
        is_a_loader = isinstance(source, Stream) and source.kind == "loader"
        if package is None or not is_a_loader or "iter" in self.flow.scope.called:
            return None
        itertools, loader = editor.code(package), editor.code(node.args[0].value)
        again = f"{itertools}.chain.from_iterable({itertools}.repeat({loader}))"
        return editor.fix("start the loader again for each pass", editor.replace(node, again))
