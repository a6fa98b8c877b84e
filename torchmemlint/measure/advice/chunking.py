"""A loss in chunks, which never makes the logits whole. It is found by a pattern in the graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from torchmemlint.measure.advice import losses
from torchmemlint.measure.advice.changes import OF_TRANSFORMERS, Change, Run
from torchmemlint.measure.advice.course import PRODUCTS, Course, follow
from torchmemlint.measure.advice.timeline import Block, Timeline
from torchmemlint.runtime.watch.peak.timeline import Node

_LOSSES = ("NllLoss", "NllLoss2D")
# More save little, and each costs a round of kernels.
_CHUNKS = 8
# With this many losses in one backward pass, it is taken to be chunked already.
_CHUNKED_ALREADY = 4


def chunked_loss(run: Run) -> Iterator[Change]:
    if not run.training or not (chains := _logits(run.training.course)):
        return
    setting = (
        f"split the last layer's input and the labels into {_CHUNKS} chunks, and run that layer and the loss "
        "on each inside `torch.utils.checkpoint.checkpoint(..., use_reentrant=False)`, with "
        '`reduction="sum"`, and divide the total as the loss was divided'
    )
    course, at = run.training.course, next(iter(run.training.lines_of([[chains[0][0].number]])), None)
    if losses.is_of_transformers(course):
        where = "in `compute_loss`, " * (course.framework == "Trainer")
        setting = f"{where}call only the model's `base_model`, and compute the loss yourself: {setting}"
        call = next(filter(course.learns, course.outermost), course.outermost[0])
        at = course.place(course.own_line(call))
        setting += _what_forward_did(course)
    if course.has_layer(OF_TRANSFORMERS) and run.device != "cpu":
        setting = run.worded(setting, f"`use_liger_kernel=True`, if Liger has the model; or {setting}")
    yield Change("chunked loss", "a chunked loss", setting, _in_chunks, at=at)


def _what_forward_did(course: Course) -> str:
    """What is lost when the model's own `forward` is no longer called."""
    if course.framework != "Trainer":
        return (
            "; keep it all under autocast, which Accelerate puts only round `forward`" * course.has_autocast
        )
    autocast = "; do it all in `with self.accelerator.autocast():`, or it runs in float32"
    return "; divide the summed loss by `num_items_in_batch`, if given" + autocast * course.has_autocast


def _logits(course: Course) -> list[list[Node]]:
    """For each cross-entropy, the nodes from its input back to the product that makes the logits."""
    chains = []
    for node in course.nodes.values():
        if node.operation == "LogSoftmax" and not course.is_recomputed(node.number):
            after = follow(node, course.consumers_of, _LOSSES)
            before = follow(node, lambda it: course.inputs_of(it)[:1], PRODUCTS)
            if before and after:
                chains.append([*after[-2:0:-1], *before])
    counts = Counter(course.backward_of.get(chain[0].number) for chain in chains)
    return [it for it in chains if counts[course.backward_of.get(it[0].number)] < _CHUNKED_ALREADY]


def _in_chunks(timeline: Timeline, blocks: list[Block]) -> list[Block]:
    course, chains = timeline.course, _logits(timeline.course)
    logits = {node.number for chain in chains for node in chain}
    # Accelerate returns a wide copy of them.
    copies = (it for number in logits for it in course.consumers.get(number, ()))
    logits |= {it for it in copies if course.nodes[it].operation == "ToCopy"}
    heads = {chain[-1].number for chain in chains}
    changed = []
    for block in blocks:
        is_logits = block.node in logits and timeline.is_of_its_node(block)
        changed.append(block.but(size=block.size / _CHUNKS) if is_logits else block)
        # Each chunk's gradient of the last layer is added to that of the chunks before it.
        for head in heads.intersection(block.savers) if block.weight in timeline.users else ():
            if undone := timeline.undone(head):
                start = course.stages[course.backward_of[head]].began
                changed.append(Block(block.size, start, undone, "backward", node=head))
    return changed
