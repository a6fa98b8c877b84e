"""Remedies that never make a large intermediate result whole. Most are found by a pattern in the graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from torchmemlint.measure.advice import losses
from torchmemlint.measure.advice.changes import OF_TRANSFORMERS, Change, Run
from torchmemlint.measure.advice.course import Course, elements
from torchmemlint.measure.advice.timeline import Block, Timeline
from torchmemlint.measure.watch.places import place
from torchmemlint.measure.watch.results import Place
from torchmemlint.runtime.watch.peak.timeline import Node

_BATCHED_PRODUCTS, _PRODUCTS = ("Bmm", "Baddbmm"), ("Mm", "Addmm")
_LOSSES = ("NllLoss", "NllLoss2D")
# Only the plain kernel of `scaled_dot_product_attention` has it.
_SOFTMAX_OF_THE_FALLBACK = "SafeSoftmax"
_MULTIHEAD = "torch.nn.modules.activation.MultiheadAttention"
_ASK_WHY = (
    "`scaled_dot_product_attention` fell back to its plain kernel; inside "
    "`torch.nn.attention.sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION)`, it says why"
)
# More save little, and each costs a round of kernels.
_CHUNKS = 8
# With this many losses in one backward pass, it is taken to be chunked already.
_CHUNKED_ALREADY = 4


def fused_attention(run: Run) -> Iterator[Change]:
    on_host = run.device == "cpu"
    for timeline in run.timelines:
        if scores := _scores(timeline.course, on_host):
            change = partial(Change, "fused attention", "fused attention", at=_line(timeline, scores))
            transform = partial(_without_scores, on_host)
            if setting := _how_to_fuse(timeline.course, scores):
                yield change(setting, transform)
            else:
                caveat = "the figure holds only if the cause can be removed"
                yield change(_ASK_WHY, transform, caveat=caveat, is_sure=False)
            return


def fused_attention_in_inference(run: Run) -> Iterator[Change]:
    found = [] if run.has_a_graph else [(it, line) for line in run.timelines for it in _bare_scores(line)]
    if found:
        block, timeline = max(found, key=lambda pair: pair[0].size)
        course = timeline.course
        yield Change(
            "fused attention",
            "fused attention",
            _how_to_fuse_in(course.call_at(block.born), course),
            _without_bare_scores,
            caveat="the figure holds only if this is plain attention, which there is no graph to show",
            at=place(course.place(block.at)),
            is_sure=False,
        )


def _bare_scores(timeline: Timeline) -> Iterator[Block]:
    """What a line with a softmax makes, if it has room for each pair of positions in its module's input."""
    course, pairs = timeline.course, {}
    for block in timeline.blocks:
        match block.shape:
            case (batch, length, _):
                pairs.update(dict.fromkeys(block.input_of, batch * length**2))
            case (batch, _, height, width):
                pairs.update(dict.fromkeys(block.input_of, batch * (height * width) ** 2))
    lines = {it for it in {block.at for block in timeline.blocks} if _calls_softmax(place(course.place(it)))}
    for block in timeline.blocks:
        call = course.call_at(block.born) if block.at in lines else None
        if call is not None and pairs.get(call) and not block.size % pairs[call]:
            yield block


def _calls_softmax(line: Place | None) -> bool:
    return line is not None and "softmax(" in (line.source or "")


def _without_bare_scores(timeline: Timeline, blocks: list[Block]) -> list[Block]:
    """The same call makes the scores, scales them and masks them, each time in a block of that size."""
    call_at = timeline.course.call_at
    scores = {(call_at(block.born), block.size) for block in _bare_scores(timeline)}
    return [block for block in blocks if (call_at(block.born), block.size) not in scores]


def _how_to_fuse(course: Course, scores: set[int]) -> str | None:
    if any(course.nodes[number].operation == _SOFTMAX_OF_THE_FALLBACK for number in scores):
        if not course.has_bfloat16 and any(node.dtype == "bfloat16" for node in course.nodes.values()):
            return "this GPU has no fused kernel for bfloat16; use float16, with `torch.amp.GradScaler`"
        return None
    return _how_to_fuse_in(course.call_of(min(scores)), course)


def _how_to_fuse_in(call: int | None, course: Course) -> str:
    layers = [] if call is None else [course.layers[it] for it in course.lineage(course.calls[call].layer)]
    if layers and _MULTIHEAD in layers[-1].bases:
        return "call `MultiheadAttention` with `need_weights=False`"
    if layers and layers[-1].bases[0].startswith("transformers."):
        maker = "`from_pretrained`" if any(it.is_pretrained for it in layers) else "its configuration"
        return f'give {maker} `attn_implementation="sdpa"`, if the model supports it'
    return "use `F.scaled_dot_product_attention(q, k, v)` for the two products and the softmax"


def chunked_loss(run: Run) -> Iterator[Change]:
    if not run.training or not (chains := _logits(run.training.course)):
        return
    setting = (
        f"split the last layer's input and the labels into {_CHUNKS} chunks, and run that layer and the loss "
        "on each inside `torch.utils.checkpoint.checkpoint(..., use_reentrant=False)`"
    )
    course, at = run.training.course, _line(run.training, {chains[0][0].number})
    if losses.is_of_transformers(course):
        where = "in `compute_loss`, " * (course.framework == "Trainer")
        setting = f"{where}call only the model's `base_model`, and compute the loss yourself: {setting}"
        call = next(filter(course.learns, course.outermost), course.outermost[0])
        at = place(course.place(course.own_line(call, ())))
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


def _line(timeline: Timeline, nodes: set[int]) -> Place | None:
    made = (it for it in timeline.blocks if it.node in nodes and it.role == "forward" and it.savers)
    largest = max(made, key=lambda block: block.size, default=None)
    return place(timeline.course.place(largest.at)) if largest else None


def _follow(
    course: Course, start: Node, neighbours: Callable[[Node], Iterable[int]], ends: tuple[str, ...]
) -> list[Node]:
    """The nodes from `start` to one of `ends`, if none in between makes less than `start` does."""
    chain = [start]
    while True:
        near = [course.nodes[number] for number in neighbours(chain[-1]) if number in course.nodes]
        if end := next((node for node in near if node.operation in ends), None):
            return [*chain, end]
        if not (large := [node for node in near if elements(node) >= elements(start)]):
            return []
        chain.append(large[0])


def _attention(softmax: Node, course: Course) -> tuple[list[Node], list[Node]]:
    """The nodes from it back to a batched product, and on to another."""
    before = _follow(course, softmax, lambda it: it.inputs, _BATCHED_PRODUCTS)
    return before, _follow(course, softmax, lambda it: course.consumers.get(it.number, ()), _BATCHED_PRODUCTS)


def plain_kernel(course: Course) -> Iterator[Node]:
    """The nodes of `scaled_dot_product_attention` where it has fallen back to that."""
    for node in course.nodes.values():
        if node.operation == _SOFTMAX_OF_THE_FALLBACK:
            before, after = _attention(node, course)
            yield from (*before, *after)


def _scores(course: Course, on_host: bool) -> set[int]:
    """The nodes between two batched products that have a softmax among them."""
    found: set[int] = set()
    for node in course.nodes.values():
        if node.operation == "Softmax" or (node.operation == _SOFTMAX_OF_THE_FALLBACK and not on_host):
            before, after = _attention(node, course)
            chain = [*before, *after[:-1]]
            # The CPU's fused kernel has no dropout, and no kernel has a function such as tanh.
            is_plain = not any(it.operation in ("Tanh", "Softmax") for it in chain if it is not node)
            has_dropout = any(it.operation in ("Mul", "NativeDropout") for it in after)
            if before and after and is_plain and not (on_host and has_dropout):
                found.update(it.number for it in chain if elements(it) == elements(node))
    return found


def _without_scores(on_host: bool, timeline: Timeline, blocks: list[Block]) -> list[Block]:
    scores = _scores(timeline.course, on_host)
    return [it for it in blocks if it.node not in scores or not _is_of_its_node(it, timeline.course)]


def without_any_scores(timeline: Timeline, blocks: list[Block]) -> list[Block]:
    """Those that have a number for each pair of positions, whether or not a kernel could do without."""
    if timeline.course.nodes:
        return _without_scores(False, timeline, blocks)
    return _without_bare_scores(timeline, blocks)


def _is_of_its_node(block: Block, course: Course) -> bool:
    """And not something smaller that the node has saved, such as an input."""
    is_made = block.role in ("forward", "backward") and block.node in course.nodes
    return is_made and block.size >= elements(course.nodes[block.node or 0])


def _logits(course: Course) -> list[list[Node]]:
    """For each cross-entropy, the nodes from its input back to the product that makes the logits."""
    chains = []
    for node in course.nodes.values():
        if node.operation == "LogSoftmax" and not course.is_recomputed(node.number):
            after = _follow(course, node, lambda it: course.consumers.get(it.number, ()), _LOSSES)
            before = _follow(course, node, lambda it: it.inputs[:1], _PRODUCTS)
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
        is_logits = block.node in logits and _is_of_its_node(block, course)
        changed.append(block.but(size=block.size / _CHUNKS) if is_logits else block)
        # Each chunk's gradient of the last layer is added to that of the chunks before it.
        for head in heads.intersection(block.savers) if block.weight in timeline.users else ():
            if undone := timeline.undone(head):
                start = course.stages[course.backward_of[head]].began
                changed.append(Block(block.size, start, undone, "backward", node=head))
    return changed
