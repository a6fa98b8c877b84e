"""Remedies for what the optimizer keeps, and for what it needs while it steps."""

from __future__ import annotations

import math
from collections.abc import Iterator

from torchmemlint.measure.advice.changes import Change, Run
from torchmemlint.measure.advice.timeline import Block, Timeline

# Adam keeps two, and SGD with momentum one. An optimizer that keeps less is lean already.
_LEAST_STATE_FOR_EACH_WEIGHT = 0.9


def fused_optimizer(run: Run) -> Iterator[Change]:
    optimizers = [optimizer for it in run.timelines for optimizer in it.course.optimizers]
    if optimizers and all(optimizer.could_fuse for optimizer in optimizers):
        is_adamw = "torch.optim.adamw.AdamW" in optimizers[0].bases
        setting = f"give {_which(run)} `fused=True`"
        trainer = f'`optim="adamw_torch_fused"`, or {setting} if you make it yourself'
        setting = run.worded(setting, trainer if is_adamw else None)
        yield Change("fused optimizer", "a fused optimizer step", setting, _without_temporaries)


def leaner_optimizer(run: Run) -> Iterator[Change]:
    if any(_keeps_much(timeline) for timeline in run.timelines):
        yield Change(
            "leaner optimizer",
            "Adafactor, which keeps next to no state",
            run.worded(
                f"`torch.optim.Adafactor` in place of {_which(run)}",
                '`optim="adafactor"`, and give Trainer no optimizer of your own',
                f"`torch.optim.Adafactor` in place of {_which(run)} in `configure_optimizers`",
            ),
            _factored,
            "yes",
            "it needs its own learning rate",
        )


def _which(run: Run) -> str:
    return "each optimizer" if any(len(it.course.optimizers) > 1 for it in run.timelines) else "the optimizer"


def _keeps_much(timeline: Timeline) -> bool:
    state = [block for block in timeline.blocks if block.role == "state" and block.weight]
    owners = {block.weight for block in state}
    weights = sum(it.size for it in timeline.blocks if it.role == "parameters" and it.weight in owners)
    return sum(block.size for block in state) > weights * _LEAST_STATE_FOR_EACH_WEIGHT > 0


def _without_temporaries(timeline: Timeline, blocks: list[Block]) -> list[Block]:
    return [block for block in blocks if block.role != "optimizer"]


def _factored(timeline: Timeline, blocks: list[Block]) -> list[Block]:
    """Adafactor keeps a row and a column of each matrix, and works on one weight at a time."""
    weights = {block.weight: block for block in blocks if block.role == "parameters"}
    changed, done = [], set()
    for block in _without_temporaries(timeline, blocks):
        if block.role != "state" or block.weight not in weights:
            changed.append(block)
        elif block.weight not in done:
            done.add(block.weight)
            weight = weights[block.weight]
            is_matrix = weight.shape and len(weight.shape) > 1 and math.prod(weight.shape)
            share = sum(1 / length for length in (weight.shape or ())[-2:]) if is_matrix else 1
            changed.append(block.but(size=weight.size * share))
    largest = max((weights[weight].size for weight in done), default=0)
    course = timeline.course
    for index, stage in enumerate(course.stages):
        if stage.name == "optimizer" and not course.is_in_a_closure(index):
            changed.append(Block(largest, course.end_of(index) - 1, course.end_of(index), "optimizer"))
    return changed
