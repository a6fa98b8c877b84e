"""A data set keeps many Python objects, which each forked loader worker copies as it reads them.

Reading an object changes its reference count, so the system copies the page that it lies on. A worker that
read 600,000 strings of 200 characters gained 156 MB of its own, and 0.2 MB when they were in one NumPy array.

It is always a suspect, as it depends on how workers are started. It is reported for a list of 100,000 objects
or more, or of a file's lines, where the data set and its loader are in one file.

## Bad

```python
import numpy as np
from torch.utils.data import DataLoader, Dataset


class Captions(Dataset):
    def __getitem__(self, index):
        return len(self.lines[index])

    def __init__(self, path):
        self.lines = [line.strip() for line in open(path)]


loader = DataLoader(Captions("captions.txt"), num_workers=8)
```

## Good

```python
import numpy as np
from torch.utils.data import DataLoader, Dataset


class Captions(Dataset):
    def __getitem__(self, index):
        return len(self.lines[index])

    def __init__(self, path):
        self.lines = np.array([line.strip() for line in open(path)])


loader = DataLoader(Captions("captions.txt"), num_workers=8)
```
"""

from __future__ import annotations

import libcst as cst

from torchmemlint.analysis.flow.answers import maybe
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.steps import has_workers
from torchmemlint.analysis.values.base import Site
from torchmemlint.analysis.values.objects import Container, Instance
from torchmemlint.analysis.values.trace import Operation
from torchmemlint.project import trees
from torchmemlint.project.modules import Scope
from torchmemlint.project.uses import uses_of
from torchmemlint.rules.rule import Rule
from torchmemlint.settings import AnalysisOptions

# With fewer, a copy in each worker comes to a few megabytes.
_MANY_OBJECTS = 100_000
_READS_LINES = frozenset({"open", "readlines", "splitlines"})


class DatasetCopiedByWorkers(Rule):
    code, name = "TML410", "dataset-copied-by-workers"
    summary = "Each loader worker copies a data set"
    measure = "pages"
    watches = ("loader",)
    cost = "host memory grows through each epoch, up to one copy for each worker"
    help = "keep them in one NumPy array, tensor or Arrow table"

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        return "DataLoader" in scope.called and "def __getitem__" in scope.module.text

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Operation) -> bool:
        return site is event.site and has_workers(event.result)

    def visit_Call(self, node: cst.Call) -> None:
        """`DataLoader(dataset, num_workers=8)`"""
        for building in self.flow.operations(node, "loader"):
            dataset = building.arguments.get(0, "dataset")
            if not (has_workers(building.result) and isinstance(dataset, Instance) and dataset.cls):
                continue
            readers = (each for each in dataset.cls.scope.children if each.name == "__getitem__")
            read = {name for each in readers for name in each.uses.attributes}
            for name in sorted(read & dataset.cells.keys()):
                if isinstance(rows := dataset.cells[name].value, Container) and self.flow.is_own(rows.site):
                    self.check(node, name, rows)

    def check(self, loader: cst.Call, name: str, rows: Container) -> None:
        fillings = (each.site.context.loop for each in self.flow.trace.additions if each.holder is rows)
        loops = list(filter(None, fillings))
        count = rows.count or max((each.count or 0 for each in loops), default=0)
        sources = uses_of(source for each in loops for source in trees.iterables(each.node))
        if count >= _MANY_OBJECTS:
            objects, doubt = f"{count:,} Python objects", "only forked workers copy it"
        elif not count and sources.called & _READS_LINES:
            objects, doubt = "a Python object for each line", "its length is not known"
        else:
            return
        if isinstance(node := self.tree_at(rows.site), cst.BaseExpression):
            self.report(
                node,
                f"`{name}` holds {objects}, which each loader worker copies as it reads",
                when=maybe(doubt),
                trail=[self.mark(loader, "each worker of this loader reads it")],
            )
