"""Fused attention, which never makes the scores whole, and what its kernels need of their inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

from torchmemlint.measure.advice.changes import Change, Run
from torchmemlint.measure.advice.course import TRANSPOSES, VIEWS, Course, elements, follow, reached
from torchmemlint.measure.advice.timeline import Block, Timeline
from torchmemlint.runtime.watch.peak.timeline import ATTENTION, SOFTMAXES, Layer, Node

_BATCHED_PRODUCTS = ("Bmm", "Baddbmm")
_DROPOUTS = ("Mul", "NativeDropout")
_MASKS = ("MaskedFill", "Add", "Where", "Baddbmm")
_VIEWS = (*VIEWS, *TRANSPOSES)
# What a kernel can do to the scores. It has no function such as tanh.
_FUSIBLE = (*_BATCHED_PRODUCTS, *_DROPOUTS, *_MASKS, *_VIEWS, "Div", "Sub", "Maximum", "ToCopy", "CopySlices")
# Only the plain kernel of `scaled_dot_product_attention` has it.
_SOFTMAX_OF_THE_FALLBACK = "SafeSoftmax"
_MULTIHEAD = "torch.nn.modules.activation.MultiheadAttention"
# CUDA's memory-efficient kernel reads a head in vectors of 16 bytes. This many numbers suit any type.
_ALIGNMENT, _SAFE_HEAD_MULTIPLE = 16, 8
_RANK = 4
# The queries, keys and values together are this much larger than a layer's input.
_WIDER = 3

_USE_IT = "use `F.scaled_dot_product_attention(q, k, v)` for the two products and the softmax"
_WITHOUT_WEIGHTS = "call `MultiheadAttention` with `need_weights=False`"
_FELL_BACK = "`scaled_dot_product_attention` fell back to its plain kernel"
_LAYOUT = "give it q, k and v as [batch, heads, length, size], with the last dimension contiguous"
_ONE_HEAD = "as `q[:, None].contiguous()` does for one head"
_ASK_WHY = "inside `torch.nn.attention.sdpa_kernel(SDPBackend.{}_ATTENTION)`, it says why"
_IF_REMOVED = "the figure holds only if the cause can be removed"

_fusing = partial(Change, "fused attention", "fused attention")


class _Attention(NamedTuple):
    """The nodes from a softmax back to a batched product, and on to another."""

    before: list[Node]
    after: list[Node]

    @property
    def softmax(self) -> Node:
        return self.before[0]

    @property
    def fell_back(self) -> bool:
        return self.softmax.operation == _SOFTMAX_OF_THE_FALLBACK

    @property
    def has_dropout(self) -> bool:
        return any(node.operation in _DROPOUTS for node in self.after)

    def learns_a_bias(self, timeline: Timeline) -> bool:
        """The product takes two inputs that have a gradient, and a sum only the scores."""
        *steps, product = self.before
        uses = timeline.uses_of_weights
        sums = (node for node in steps if node.operation == "Add")
        is_added = any(len(node.inputs) + uses[node.number] > 1 for node in sums)
        return is_added or len(product.inputs) + uses[product.number] > 2

    def has_grouped_heads(self, course: Course) -> bool:
        """Whether the plain kernel had to repeat the keys."""
        pending = course.inputs_of(self.before[-1])
        while self.fell_back and pending:
            node = pending.pop()
            sources = course.inputs_of(node) if node.operation in (*_VIEWS, "Mul") else []
            if node.operation == "Expand" and any(elements(it) < elements(node) for it in sources):
                return True
            pending += sources[:1]
        return False

    @property
    def scores(self) -> set[int]:
        nodes = (*self.before, *self.after[:-1])
        return {node.number for node in nodes if elements(node) == elements(self.softmax)}

    def head_sizes(self, course: Course) -> tuple[int, int]:
        """That of the queries and keys, and that of the values."""
        product, values = self.before[-1], self.after[-1]
        operands = [it for it in course.inputs_of(product) if it.shape != product.shape]
        value = elements(values) * self.softmax.shape[-1] // max(elements(self.softmax), 1)
        if not operands:
            return value, value
        _, rows, columns = operands[0].shape
        return columns if rows == product.shape[1] else rows, value


def fused_attention(run: Run) -> Iterator[Change]:
    on_host = run.device == "cpu"
    for timeline in run.timelines:
        found = _fusible(timeline, on_host)
        # The CPU's fused kernel has no dropout, so taking that out is the last resort.
        kept = [it for it in found if not (on_host and it.has_dropout)]
        if found:
            yield _remedy(timeline, kept or found, on_host, drops_dropout=not kept)
            return


def _remedy(timeline: Timeline, found: list[_Attention], on_host: bool, drops_dropout: bool) -> Change:
    course, largest = timeline.course, max(found, key=lambda it: elements(it.softmax))
    at, *others = timeline.lines_of(it.scores for it in found) or (None,)
    switch = _switch(_layers_around(course.call_of(largest.softmax.number), course))
    needs = list(dict.fromkeys(need for it in found for need in _needs(it, course, on_host, bool(switch))))
    if drops_dropout:
        dropout = "each `MultiheadAttention`'s `dropout`" if switch == _WITHOUT_WEIGHTS else "its dropout"
        needs.append(f"set {dropout} to 0, since the CPU's fused kernel has none")
    if not largest.fell_back:
        steps = [switch] if switch else [_USE_IT + _arguments(found, drops_dropout), _LAYOUT]
    else:
        steps = [_FELL_BACK] if switch else [_FELL_BACK, _LAYOUT]
    if not switch and any(len(it.softmax.shape) < _RANK for it in found):
        steps[-1] += f", {_ONE_HEAD}"
    has_the_rank = switch or all(len(it.softmax.shape) == _RANK for it in found)
    caveat = None
    if largest.fell_back and has_the_rank and not needs:
        needs, caveat = [_ASK_WHY.format("FLASH" if on_host else "EFFICIENT")], _IF_REMOVED
    elif any(it.learns_a_bias(timeline) for it in found):
        caveat = "the figure is too low by a bias that learns, which stays whole, as does its gradient"
    elif (
        switch
        and not on_host
        and any(_is_unaligned(it, course) or it.has_grouped_heads(course) for it in found)
    ):
        caveat = _IF_REMOVED
    also = [f"do the same at {', '.join(map(str, others))}"] if others and not switch else []
    return _fusing(
        "; ".join((*steps, *needs, *also)),
        partial(_without_scores, on_host, drops_dropout),
        "yes" if drops_dropout else "no",
        caveat or ("attention is trained without dropout" if drops_dropout else None),
        at,
        is_sure=not caveat,
    )


def _arguments(found: list[_Attention], drops_dropout: bool) -> str:
    """What the function must be told, to compute the same."""
    words = ["`scale` if that is not 1/sqrt(size)"]
    if any(node.operation in _MASKS for it in found for node in it.before):
        words.append("`is_causal` or `attn_mask` (True where it may attend)")
    if any(it.has_dropout for it in found) and not drops_dropout:
        words.append("`dropout_p` in training")
    return f", with {', and '.join(words)}"


def _needs(attention: _Attention, course: Course, on_host: bool, is_librarys: bool) -> Iterator[str]:
    """What the kernels ask of these inputs, beyond their layout."""
    # The plain kernel widens its inputs first.
    types = {node.dtype for node in course.nodes.values()}
    if not on_host and not course.has_bfloat16 and "bfloat16" in types:
        yield "this GPU has no fused kernel for bfloat16, so use float16, with `torch.amp.GradScaler`"
    if not on_host and attention.softmax.dtype == "float64":
        yield "no fused kernel takes float64, so give it float32"
    if not on_host and attention.has_grouped_heads(course):
        remedy = "" if is_librarys else ", so give k and v as many as q, with `repeat_interleave`"
        yield f"grouped heads are fused only in 16 bits, from Ampere on, and with no mask{remedy}"
    if (size := _padded_size(attention, course, on_host)) and is_librarys:
        yield f"the kernel needs heads of {size}, and these have {min(attention.head_sizes(course))}"
    elif size:
        yield f"pad each head with zeros to {size}, pass the old `scale`, and cut the result back"


def _padded_size(attention: _Attention, course: Course, on_host: bool) -> int | None:
    query, value = attention.head_sizes(course)
    size = max(query, value)
    if on_host:
        return size if query != value else None
    return size + -size % _SAFE_HEAD_MULTIPLE if _is_unaligned(attention, course) else None


def _is_unaligned(attention: _Attention, course: Course) -> bool:
    is_narrow = any(node.width == 2 for node in course.nodes.values())
    width = 2 if is_narrow else attention.before[-1].width
    return any(size * width % _ALIGNMENT for size in attention.head_sizes(course))


def _layers_around(call: int | None, course: Course) -> list[Layer]:
    return [] if call is None else [course.layers[it] for it in course.lineage(course.calls[call].layer)]


def _switch(layers: list[Layer]) -> str | None:
    """That of a library's module, whose code the user cannot change."""
    if layers and _MULTIHEAD in layers[-1].bases:
        return _WITHOUT_WEIGHTS
    if layers and layers[-1].bases[0].startswith("transformers."):
        maker = "`from_pretrained`" if any(it.is_pretrained for it in layers) else "its configuration"
        return f'give {maker} `attn_implementation="sdpa"`, if the model supports it'
    return None


def _attentions(course: Course) -> Iterator[_Attention]:
    for node in course.nodes.values():
        if node.operation in ("Softmax", _SOFTMAX_OF_THE_FALLBACK):
            before = follow(node, course.inputs_of, _BATCHED_PRODUCTS)
            after = follow(node, course.consumers_of, _BATCHED_PRODUCTS)
            if before and after:
                yield _Attention(before, after)


def plain_kernel(course: Course) -> Iterator[Node]:
    """The nodes of `scaled_dot_product_attention` where it has fallen back to that."""
    return (node for it in _attentions(course) if it.fell_back for node in (*it.before, *it.after))


def _fusible(timeline: Timeline, on_host: bool) -> list[_Attention]:
    course, found = timeline.course, []
    for attention in _attentions(course):
        steps = (*attention.before[1:], *attention.after[1:])
        is_plain = all(node.operation in _FUSIBLE for node in steps)
        # A kernel does not give out its weights, and the CPU's has no gradient for a bias.
        readers = (course.consumers_of(node) for node in attention.after[:-1])
        is_read = any(sum(it.number in course.backward_of for it in nodes) > 1 for nodes in readers)
        if is_plain and not is_read and not (on_host and attention.learns_a_bias(timeline)):
            found.append(attention)
    return found


def _without_scores(
    on_host: bool, drops_dropout: bool, timeline: Timeline, blocks: list[Block]
) -> list[Block]:
    found = _fusible(timeline, on_host)
    fused = [it for it in found if drops_dropout or not (on_host and it.has_dropout)]
    saved = {block.node for block in blocks if block.savers}
    added = (block for it in fused for block in _of_the_kernel(it, timeline, on_host, saved))
    return [*_without(fused, timeline, blocks), *added]


def _of_the_kernel(
    attention: _Attention, timeline: Timeline, on_host: bool, saved: set[int | None]
) -> Iterator[Block]:
    """It keeps its result and any padding, and has all gradients at once."""
    course, first, last = timeline.course, attention.before[-1], attention.after[-1]
    if not (undone := timeline.undone(attention.softmax.number)):
        return
    query, value = attention.head_sizes(course)
    padded = _padded_size(attention, course, on_host)
    heads, *lengths = first.shape
    # For each number in a head.
    queries, keys = (heads * length * last.width for length in lengths)
    padding = (queries + keys) * (padded - query) + keys * (padded - value) if padded else 0
    is_kept = not padded and not saved.isdisjoint(_views_of(last, course))
    result = queries * (padded or value)
    born = course.made_by(last.number) - 1
    yield Block(padding + result * (not is_kept), born, undone, "forward", True, savers=(last.number,))
    yield Block(padding + result + (queries + keys) * query, undone - 1, undone, "backward", True)


def _views_of(node: Node, course: Course) -> Iterator[int]:
    """With the copy that joins the heads, since a kernel's result needs none."""
    views = reached([node], lambda it: (view for view in course.consumers_of(it) if view.operation in _VIEWS))
    return (view.number for view in views)


def _without(found: Iterable[_Attention], timeline: Timeline, blocks: list[Block]) -> list[Block]:
    scores = {number for attention in found for number in attention.scores}
    return [it for it in blocks if it.node not in scores or not timeline.is_of_its_node(it)]


def without_any_scores(timeline: Timeline, blocks: list[Block]) -> list[Block]:
    """Those that have a number for each pair of positions, whether or not a kernel could do without."""
    if timeline.course.nodes:
        return _without(_attentions(timeline.course), timeline, blocks)
    return _without_bare_scores(timeline, blocks)


def fused_attention_in_inference(run: Run) -> Iterator[Change]:
    found = [] if run.has_a_graph else [(it, line) for line in run.timelines for it in _bare_scores(line)]
    if not found:
        return
    block, timeline = max(found, key=lambda pair: pair[0].size)
    course = timeline.course
    switch = _switch(_layers_around(course.call_at(block.born), course))
    sizes = "the same size" if run.device == "cpu" else f"sizes that are multiples of {_SAFE_HEAD_MULTIPLE}"
    layout = f"{_LAYOUT}, {_ONE_HEAD}; their heads must have {sizes}"
    if course.operation_at(block.born) == ATTENTION:
        setting, caveat = f"{_FELL_BACK}; {layout}", _IF_REMOVED
    else:
        setting = switch or f"{_USE_IT}, with your `scale` and `attn_mask`; {layout}"
        caveat = "the figure holds only if this is plain attention, which there is no graph to show"
    yield _fusing(setting, _without_bare_scores, caveat=caveat, at=course.place(block.at), is_sure=False)


def _bare_scores(timeline: Timeline) -> Iterator[Block]:
    """What a softmax makes, if it has room for each pair of positions in its module's input."""
    course, pairs, inputs = timeline.course, {}, {}
    for block in timeline.blocks:
        match block.shape:
            case (batch, length, _):
                pairs.update(dict.fromkeys(block.input_of, batch * length**2))
            case (batch, _, height, width):
                pairs.update(dict.fromkeys(block.input_of, batch * (height * width) ** 2))
            case _:
                continue
        inputs.update(dict.fromkeys(block.input_of, block.size))
    made = [(it, course.call_at(it.born)) for it in timeline.blocks if course.operation_at(it.born)]
    counts = Counter((call, block.size) for block, call in made)
    for block, call in made:
        if call is None or not pairs.get(call) or block.size % pairs[call]:
            continue
        # A fused kernel makes only its result and a mask. The plain one makes the scores twice.
        has_fallen_back = counts[call, block.size] > 1 and block.size > inputs[call] * _WIDER
        if has_fallen_back or course.operation_at(block.born) in SOFTMAXES:
            yield block


def _without_bare_scores(timeline: Timeline, blocks: list[Block]) -> list[Block]:
    """The same call makes the scores, scales them and masks them, each time in a block of that size."""
    call_at = timeline.course.call_at
    scores = {(call_at(block.born), block.size) for block in _bare_scores(timeline)}
    return [block for block in blocks if (call_at(block.born), block.size) not in scores]
