"""A model's outputs for a whole data set pile up on the device, only to be moved to the host afterwards.

They carry no graph, but they take device memory in proportion to the data set. Moving each batch's output
as it is made needs none. Scalars and class indices are small, and are left alone.

It is a suspect if the model ends in a linear layer that is not known to be 256 wide, or if the outputs are
only saved. So are the class scores of anything but a language model: what comes from `softmax`, `sigmoid`
or `.logits`, or goes to `argmax`. All that one loop piles up is one finding.

## Bad

```python
import torch


@torch.no_grad()
def embed(model, loader):
    parts = []
    for x in loader:
        parts.append(model(x.cuda()))
    return torch.cat(parts).cpu()
```

## Good

```python
import torch


@torch.no_grad()
def embed(model, loader):
    parts = []
    for x in loader:
        parts.append(model(x.cuda()).cpu())
    return torch.cat(parts)
```

## Fix

Adds `.cpu()`. It is unsafe, as other code may expect the pieces on the device.
"""

from __future__ import annotations

from functools import partial

import libcst as cst

from torchmemlint.analysis.flow.answers import mark, unless
from torchmemlint.analysis.flow.keeps import Keep
from torchmemlint.analysis.flow.lineage import SAME_DATA, effect_of, ingredients, later_forms, name_of
from torchmemlint.analysis.flow.sizes import is_language_model, may_have_narrow_output
from torchmemlint.analysis.flow.steps import Step, repetition
from torchmemlint.analysis.values.base import Loop, Over, Value
from torchmemlint.analysis.values.data import Alias, Carried, Choice, Item, Member, Plain, Tensor
from torchmemlint.analysis.values.objects import Container, Stream
from torchmemlint.findings import Fix
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.project.work import reachable
from torchmemlint.rules.device.collecting import CollectingRule, Piece
from torchmemlint.rules.edits import Editor, Node
from torchmemlint.rules.rule import Report

_SCORING = {"softmax", "log_softmax", "sigmoid", "Softmax", "LogSoftmax", "Sigmoid"}
_REGROUPING = (Effect.JOINS, Effect.VIEWS, *SAME_DATA)


class OutputsOnDevice(CollectingRule):
    code, name = "TML204", "outputs-on-device"
    summary = "Outputs pile up on the device"
    measure = "pile"
    needs_gpu = True
    cost = "device memory grows with the size of the data set"
    help = "move each output to the host as it is made, with `.cpu()`"

    @classmethod
    def may_hold_too_much(cls, value: Value) -> bool:
        return value.place == "device"

    def check(self, node: cst.CSTNode, piece: Piece) -> Report | None:
        flow, step = self.flow, piece.keep.loop
        models = flow.sizes.models_behind(piece.value)
        if flow.steps.trains(step) or not models or self._is_part_of_a_step(step):
            return None
        use = _only_use(piece.keep)
        if use is None and piece.keep.holder in flow.reach.returned:
            return self.ask_callers(node)
        is_saved = name_of(use) == "save"
        if use is None or (not is_saved and flow.steps.kind(step) < Step.BATCHES):
            return None
        end = "save them" if is_saved else "move them to the host"
        is_narrow = all(map(may_have_narrow_output, models))
        is_narrow = is_narrow or self._are_class_scores(piece.keep, use, models)
        report = self.report(
            node,
            f"{self.named(piece)} piles up outputs on the device, only to {end}",
            when=unless(is_saved or is_narrow, "the outputs may be small"),
            step=step,
            holder=piece.holder,
            trail=[
                repetition(step),
                self.mark(node, "the outputs are kept here"),
                mark(use.site, "and saved here" if is_saved else "and moved here"),
            ],
            rests_on=ingredients(piece.value, step.start),
            fix=partial(_move, output=piece.expression) if piece.expression else None,
            ask_callers=True,
        )
        report.causes = [(self.code, step.node)]
        report.aside, report.is_part_of_the_fix = "outputs are kept here too", True
        return report

    def _are_class_scores(self, keep: Keep, use: Value, models: list[Value]) -> bool:
        """They are logits or probabilities, or are ranked later, and are not those of a whole vocabulary."""
        added = (each.value for each in self.flow.leaks.keeps if each.holder is keep.holder)
        parts = (each for value in added for each in reachable([value], _after_the_model))
        are_scores = any(
            name_of(each) in _SCORING or getattr(each, "key", None) == "logits" for each in parts
        )
        on_host = later_forms(use, SAME_DATA, (Plain,))
        is_ranked = any(name_of(user) == "argmax" for each in on_host for user in each.users)
        return (are_scores or is_ranked) and not any(map(is_language_model, models))

    def _is_part_of_a_step(self, loop: Loop) -> bool:
        """It takes no batches of its own, and each round of a loop that does starts it afresh."""
        outer = loop.outer and self.flow.steps.kind(loop.outer) >= Step.BATCHES
        return bool(outer) and loop.over not in (Over.LOADER, Over.CHUNKS)


def _after_the_model(value: Value) -> tuple[Value, ...]:
    return value.parents if isinstance(value, Tensor | Alias | Choice | Member) else ()


def _move(editor: Editor, output: Node) -> Fix | None:
    return editor.fix("move each output to the host", editor.add_call(output, "cpu"))


def _only_use(keep: Keep) -> Value | None:
    """The move or the save that the collected outputs go to, if nothing computes with them on the way."""
    *_, outermost = keep.holder.homes()
    is_nested = isinstance(outermost, Container) and outermost.born < keep.loop.start

    def later_uses(value: Value) -> list[Value]:
        return [each for each in value.users if each.site.time > keep.loop.end] if _regroups(value) else []

    holder = outermost if is_nested else keep.holder
    first_uses = (each for each in holder.users if each.site.time > keep.loop.end)
    ends = [each for each in reachable(first_uses, later_uses) if not _regroups(each)]
    if all(_leaves_device(each) or isinstance(each, Plain) for each in ends):
        return next(filter(_leaves_device, ends), None)
    return None


def _leaves_device(use: Value) -> bool:
    return name_of(use) in ("tolist", "save") or (effect_of(use) is Effect.CONVERTS and use.place == "host")


def _regroups(use: Value) -> bool:
    is_a_part = isinstance(use, Alias | Choice | Carried | Member | Item | Stream)
    return (is_a_part or effect_of(use) in _REGROUPING) and not _leaves_device(use)
