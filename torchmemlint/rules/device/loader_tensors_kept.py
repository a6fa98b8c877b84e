"""Tensors from a DataLoader with workers are kept without being copied.

Workers pass their batches through shared memory. Each tensor that is kept holds its own segment and, on
Linux, a file descriptor, so a long loop ends in "Too many open files". `.numpy()` and slices share that
memory; `.clone()` lets it go. With `pin_memory=True` it is a suspect, since the loader copies them only
if there is an accelerator. So are the labels of batches of 64 or more, as those are usually few.
All that one loop keeps is one finding.

## Bad

```python
import torch
from torch.utils.data import DataLoader


def labels_of(dataset):
    labels = []
    for x, y in DataLoader(dataset, batch_size=16, num_workers=4):
        labels.append(y)
    return torch.cat(labels)
```

## Good

```python
import torch
from torch.utils.data import DataLoader


def labels_of(dataset):
    labels = []
    for x, y in DataLoader(dataset, batch_size=16, num_workers=4):
        labels.append(y.clone())
    return torch.cat(labels)
```

## Fix

Copies what is kept. It is safe when that is a column of a `TensorDataset`'s batch, the batch is only read,
and the copies are only joined with `torch.cat` or `torch.stack`, or read as numbers.
"""

from __future__ import annotations

from functools import partial

import libcst as cst

from torchmemlint.analysis.flow.answers import mark, unless
from torchmemlint.analysis.flow.keeps import Keep
from torchmemlint.analysis.flow.lineage import effect_of, name_of, same_storage
from torchmemlint.analysis.flow.modules import is_given
from torchmemlint.analysis.flow.steps import has_workers, repetition
from torchmemlint.analysis.values.base import Loop, Over, Value
from torchmemlint.analysis.values.data import Item, Member, Plain, constant, integer
from torchmemlint.analysis.values.objects import Container, Stream
from torchmemlint.findings import Fix
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.rules.device.collecting import CollectingRule, Piece
from torchmemlint.rules.edits import Editor, Node
from torchmemlint.rules.rule import Report
from torchmemlint.rules.safety.proof import Proof

# At this batch size, CIFAR's 50,000 images take fewer descriptors than the usual limit of 1,024.
_LARGE_BATCH = 64


class LoaderTensorsKept(CollectingRule):
    code, name = "TML208", "loader-tensors-kept"
    summary = "Tensors from loader workers are kept uncopied"
    measure = "segments"
    cost = "each holds a shared-memory segment and a file descriptor for as long as it is kept"

    @classmethod
    def may_hold_too_much(cls, value: Value) -> bool:
        batch = same_storage(value, is_on_host=True)[-1]
        return isinstance(batch, Item) and (has_workers(batch.parents[0]) or is_given(batch))

    def check(self, node: cst.CSTNode, piece: Piece) -> Report | None:
        step, chain = piece.keep.loop, same_storage(piece.value, is_on_host=True)
        match chain[-1]:
            case Item(parents=[Stream(kind="loader") as loader]) as batch if step.spans(batch.born):
                options = loader.arguments.keywords
            case Item(loop=Loop(over=Over.LOADER)) as batch if is_given(batch) and len(chain) > 1:
                return self.ask_callers(node)
            case _:
                return None
        if (
            step.over is not Over.LOADER
            or not has_workers(loader)
            or not _is_tensor(piece.keep, chain, loader)
        ):
            return None
        if any(each.place == "device" for each in batch.contents):
            # Its entries were moved in place.
            return None
        is_pinned = "pin_memory" in options and constant(options["pin_memory"]) is not False
        method = "copy" if isinstance(piece.value, Plain) else "clone"
        report = self.report(
            node,
            f"{self.named(piece)} keeps tensors from the loader's workers without copying them",
            when=unless(is_pinned, "with an accelerator, `pin_memory` has copied them already")
            & unless(_are_few_labels(chain, loader), "they are labels, of batches that may be few"),
            help=f"keep a copy, with `.{method}()`",
            step=step,
            holder=piece.holder,
            trail=[mark(loader.site, "this loader has workers"), repetition(step)],
            fix=partial(_copy, kept=piece.expression, method=method) if piece.expression else None,
        )
        report.causes = [(self.code, step.node)]
        return report


def _are_few_labels(chain: list[Value], loader: Stream) -> bool:
    match chain:
        case [*_, Member(key=int() as column), _] if column:
            return (integer(loader.arguments.get(1, "batch_size")) or 0) >= _LARGE_BATCH
    return False


def _is_tensor(keep: Keep, chain: list[Value], loader: Stream) -> bool:
    """A batch may hold strings too. A tensor is shown by the data set, or by what is done with it."""
    match loader.sample, chain:
        case Container(cells=columns), [*_, Member(key=key), _] if key in columns:
            if (column := columns[key].value) and column.is_tensor:
                return True
    if any(each.is_tensor or name_of(each) in ("numpy", "cpu") for each in chain):
        return True
    return any(effect_of(joined) is Effect.JOINS for user in keep.holder.users for joined in user.users)


def _copy(editor: Editor, kept: Node, method: str) -> Fix | None:
    return editor.fix("keep a copy", editor.add_call(kept, method), safe=editor.proves(Proof.can_clone, kept))
