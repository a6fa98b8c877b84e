"""A small slice is kept across steps, and keeps its whole tensor.

Indexing gives a view, which shares the storage of the tensor that it came from. Keeping the first token of
each batch keeps all the tokens. `.detach()` and `.numpy()` share that storage too; `.clone()` does not.

A slice with two indices, as `[:, 0]`, is reported only if the output is known to have positions: it may be
one of a few scores. One that goes through `.cpu()` is taken to be copied from a device.

## Bad

```python
import torch


@torch.no_grad()
def embed(model, loader):
    firsts = []
    for x in loader:
        firsts.append(model(x)[:, 0, :])
    return torch.cat(firsts)
```

## Good

```python
import torch


@torch.no_grad()
def embed(model, loader):
    firsts = []
    for x in loader:
        firsts.append(model(x)[:, 0, :].clone())
    return torch.cat(firsts)
```

## Fix

Copies the slice. It is safe when the file makes the whole tensor and only ever reads it, and the copies are
only joined with `torch.cat` or `torch.stack`, or read as numbers.
"""

from __future__ import annotations

from functools import partial

import libcst as cst

from torchmemlint.analysis.flow.answers import mark, text_at
from torchmemlint.analysis.flow.lineage import ingredients, name_of, same_storage
from torchmemlint.analysis.flow.sizes import shape_of
from torchmemlint.analysis.flow.steps import repetition
from torchmemlint.analysis.values.base import Value
from torchmemlint.analysis.values.data import Member, Tensor, integer
from torchmemlint.findings import Fix
from torchmemlint.knowledge.libraries import SEQUENCE_OUTPUTS
from torchmemlint.rules.device.collecting import CollectingRule, Piece
from torchmemlint.rules.edits import Editor, Node
from torchmemlint.rules.patterns import keys
from torchmemlint.rules.rule import Report
from torchmemlint.rules.safety.proof import Proof

_SLICING = ("[]", "select")


class ViewKeepsBase(CollectingRule):
    code, name = "TML205", "view-keeps-base"
    summary = "A kept slice keeps its whole tensor"
    measure = "views"
    precedence = 1
    cost = "a slice shares its tensor's storage, so every step's full output stays"
    help = "keep a copy of the slice, with `.clone()`"

    @classmethod
    def may_hold_too_much(cls, value: Value) -> bool:
        return any(name_of(each) in _SLICING for each in same_storage(value))

    def check(self, node: cst.CSTNode, piece: Piece) -> Report | None:
        step = piece.keep.loop
        view = next(filter(self._is_thin_slice, same_storage(piece.value)), None)
        if view is None or not step.spans(view.parents[0].born):
            return None
        if not self.flow.sizes.models_behind(view.parents[0]) or self._is_all_kept(view.parents[0]):
            return None
        return self.report(
            node,
            f"{self.named(piece)} keeps the slice `{text_at(view.site)}`, and with it the whole tensor",
            level="error" if view.place == "device" else "warning",
            step=step,
            holder=piece.holder,
            trail=[
                repetition(step),
                mark(view.site, "this is a view"),
                self.mark(node, "and it is kept here"),
            ],
            rests_on=ingredients(piece.value, step.start),
            fix=partial(_copy, view=view.site.node) if self.flow.is_own(view.site) else None,
        )

    def _is_thin_slice(self, view: Value) -> bool:
        """One position of a model's output along a dimension between the batch and the features."""
        position = self._position(view) if name_of(view) in _SLICING and isinstance(view, Tensor) else None
        match position:
            case cst.Slice(lower=None, upper=cst.Integer(value="1"), step=None):
                return True
            case cst.BaseExpression():
                return integer(self.value_at(view.site, position)) is not None
        return False

    def _position(self, view: Value) -> cst.CSTNode | None:
        """What indexes the second dimension, if there is a third."""
        tree, has_positions = self.tree_at(view.site), _has_positions(view.parents[0])
        match tree, keys(tree):
            case _, [cst.Slice() | cst.Ellipsis(), position, _]:
                return position
            case _, [cst.Slice() | cst.Integer(), position, *_] if has_positions:
                return position
            case cst.Call(args=[cst.Arg(value=cst.Integer(value="1")), selected]), _ if has_positions:
                return selected.value
        return None

    def _is_all_kept(self, base: Value) -> bool:
        """Every position of that dimension is kept, so copies would take as much."""
        match name_of(base) in ("view", "reshape") and self.tree_at(base.site):
            case cst.Call(args=[_, positions, *_]):
                kept = {each for added in self.flow.trace.additions for each in same_storage(added.value)}
                slices = [each for each in base.users if each in kept and self._is_thin_slice(each)]
                return len(slices) == integer(self.value_at(base.site, positions.value))
        return False


def _has_positions(output: Value) -> bool:
    is_named = any(isinstance(each, Member) and each.key in SEQUENCE_OUTPUTS for each in same_storage(output))
    return is_named or len(shape_of(output) or ()) > 2


def _copy(editor: Editor, view: Node) -> Fix | None:
    return editor.fix(
        "copy the slice", editor.add_call(view, "clone"), safe=editor.proves(Proof.can_clone, view)
    )
