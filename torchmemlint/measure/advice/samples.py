"""Whether the rows of a batch are separate samples, as far as the graph shows."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from torchmemlint.measure.advice.course import (
    DISTANCES,
    PRODUCTS,
    RECURRENT,
    RESHAPES,
    TRANSPOSES,
    VIEWS,
    Course,
)
from torchmemlint.measure.advice.timeline import Block, Timeline
from torchmemlint.runtime.watch.peak.timeline import Node

_PRODUCTS = (*PRODUCTS, "SparseAddmm", "SparseMmReduceImpl")
_SCATTERS = ("IndexAdd", "IndexPut", "IndexReduce", "ScatterAdd", "ScatterReduce", "SegmentReduce")
# What a layer does to its weight on the way to a product.
_PREPARATIONS = ("T", "ToCopy", *TRANSPOSES)
# The graph starts at the weights. A sample comes into it through one of these.
_LAYERS = (*PRODUCTS, *RECURRENT, "MkldnnRnnLayer", "Bmm", "Convolution", "Embedding", "EmbeddingBag")
_PICKS = ("Select", "Unbind")
_SUMS = ("Sum", "Mean", "Nansum")
_NORMS = ("LinalgVectorNorm", "Norm")
# Along the dimensions that they name, or else along all.
_STATISTICS = (
    *("Var", "Std", "VarMean", "StdMean", "Max", "Min", "Amax", "Amin", "Median", "Prod", "Logsumexp"),
    *("Softmax", "LogSoftmax", "Cumsum", "Cumprod", "Logcumsumexp"),
    *("Sort", "Topk", "Roll", "Flip"),
)
_LINEAR = (
    *_SUMS,
    *_PICKS,
    *VIEWS,
    "Add",
    "Sub",
    "Rsub",
    "Neg",
    "Mul",
    "Div",
    "ToCopy",
    "CopySlices",
    "Stack",
    "Cat",
)


def samples_among(timeline: Timeline, rows: int) -> int:
    """Fewer than the rows, if these are put in groups and each group is reduced, as a ray's points are."""
    course = timeline.course
    groups: dict[int, tuple[int, ...]] = {}
    for node in course.nodes.values():
        if node.number not in course.backward_of or not (sources := course.inputs_of(node)):
            continue
        start, call = tuple(node.shape[:2]), course.call_of(node.number)
        # Inside the model, the batch that it was given is still the user's.
        if call is not None:
            continue
        is_regrouped = node.operation in RESHAPES and tuple(sources[0].shape[:1]) == (rows,)
        if is_regrouped and len(start) == 2 and min(start) > 1 and math.prod(start) == rows:
            groups[node.number] = start
        for source in (it for it in sources if it.number in groups):
            if start == groups[source.number]:
                groups[node.number] = start
            elif node.operation in _SUMS and [it % len(source.shape) for it in node.dimensions] == [1]:
                return groups[source.number][0]
    return rows


def are_connected(timeline: Timeline, rows: int) -> bool:
    """Whether a row is computed from other rows, as a graph's node is from its neighbours."""
    for node in timeline.course.nodes.values():
        if node.operation in _SCATTERS and len(node.shape) > 1 and node.shape[0] == rows:
            # There are more edges than nodes, but no more rows that are only put back in their places.
            sources = timeline.course.inputs_of(node)
            if any(it.shape and it.shape[0] > rows for it in sources):
                return True
    for node, operands in _products_of_activations(timeline, rows):
        # A dense product saves one block for each input, and a sparse matrix has several.
        if len(operands) > len(node.inputs):
            return True
        if node.shape[-1] != rows and any(it.shape == (rows, rows) for it in operands):
            return True
    return False


def are_compared(timeline: Timeline, rows: int) -> bool:
    """Whether each meets all the others, or another one that is drawn from the batch."""
    course = timeline.course
    is_shuffled = any(_shuffles(node, course, rows) for node in course.numbered(_of_samples(timeline, rows)))
    return is_shuffled or any(comparisons(timeline, rows))


def comparisons(timeline: Timeline, rows: int) -> Iterator[Node]:
    """Those that have an entry for each pair of samples, in one view or two, as in a contrastive loss."""
    for count in (rows, 2 * rows):
        for node, operands in _products_of_activations(timeline, count):
            is_frozen_layer = any(it.role == "parameters" or it.is_cast_weight for it in operands)
            if node.shape[-1] == count and not is_frozen_layer:
                yield node
    course, samples = timeline.course, _of_samples(timeline, rows)
    for node in course.numbered(samples):
        if _makes_pairs(node, [it for it in course.inputs_of(node) if it.number in samples], rows):
            yield node
    # Some functions, such as `cosine_similarity`, expand both operands first.
    expanded = (it for it in course.numbered(samples) if it.operation == "Expand")
    squares = [it for it in expanded if tuple(it.shape[:2]) == (rows, rows)]
    if {(rows, 1), (1, rows)} <= {tuple(it.shape[:2]) for node in squares for it in course.inputs_of(node)}:
        yield from squares


def _shuffles(node: Node, course: Course, rows: int) -> bool:
    """Whether it picks a row for each sample, from rows that the loss also takes as they are."""
    if node.operation != "Index" or len(node.shape) < 2 or node.shape[0] != rows:
        return False
    sources = (source for source in course.inputs_of(node) if source.shape == node.shape)
    return any(
        sum(it.number in course.backward_of for it in course.consumers_of(source)) > 1 for source in sources
    )


def _makes_pairs(node: Node, sources: list[Node], rows: int) -> bool:
    shapes = [tuple(source.shape) for source in sources]
    if node.operation == "Pdist":
        return True
    if node.operation in DISTANCES or _is_one_product(node):
        # A query may have several passages. With one input in the graph, the other may be a codebook.
        are_samples = all(it > 1 and (it % rows == 0 or rows % it == 0) for it in node.shape[-2:])
        is_square = node.operation in DISTANCES and tuple(node.shape[-2:]) == (rows, rows)
        return is_square or (are_samples and len(sources) > 1)
    # By broadcasting, as in `x[:, None] - x`.
    is_square = tuple(node.shape[:2]) == (rows, rows) and node.operation not in PRODUCTS
    is_across = any(it[:2] == (1, rows) or (len(it) < len(node.shape) and it[:1] == (rows,)) for it in shapes)
    return is_square and is_across and any(shape[:2] == (rows, 1) for shape in shapes)


def _is_one_product(node: Node) -> bool:
    """`einsum` makes a batch of one."""
    return node.operation in _PRODUCTS or (node.operation == "Bmm" and node.shape[0] == 1)


def is_normed(course: Course, rows: int) -> bool:
    """By batch norm, with or without its module. Instance norm uses the same operation on a single row."""
    norms = (node for node in course.nodes.values() if node.operation.endswith("BatchNorm"))
    return any(node.dimensions and node.shape[0] % rows == 0 for node in norms)


def are_pooled(timeline: Timeline, rows: int) -> bool:
    """Whether the loss is more than a sum over the samples, as a batch's Dice score or covariance is."""
    course, samples, pooled = timeline.course, _of_samples(timeline, rows), set[int]()
    for node in course.nodes.values():
        if node.number not in course.backward_of:
            continue
        sources = [it for it in course.inputs_of(node) if it.number in samples and it.number not in pooled]
        if totals := [course.nodes[number] for number in node.inputs if number in pooled]:
            goes_back = any(_is_batch_first(source, rows) for source in sources)
            if goes_back or not _is_linear_in(node, totals):
                return True
            pooled.add(node.number)
        elif _sums_over_the_batch(node, sources, course, rows):
            pooled.add(node.number)
        elif any(_is_along_the_batch(node, source, rows) for source in sources):
            if node.operation in _STATISTICS:
                return True
            if node.operation in (*_SUMS, *_NORMS) or node.reduction:
                pooled.add(node.number)
    # A norm that is the loss itself is squared by nothing.
    return any(course.nodes[it].operation in _NORMS and it not in course.consumers for it in pooled)


def _is_linear_in(node: Node, totals: list[Node]) -> bool:
    if any(total.operation in _NORMS for total in totals):
        # Its square is a sum.
        return node.operation == "Pow"
    is_a_ratio = node.operation in ("Mul", "Div") and len(totals) > 1
    return node.operation in _LINEAR and not is_a_ratio


def _sums_over_the_batch(node: Node, sources: list[Node], course: Course, rows: int) -> bool:
    """As `x.T @ x` does."""
    if node.operation != "Mm" or len(sources) < 2 or sources[0].operation not in _PREPARATIONS:
        return False
    return sources[1].shape[0] == rows and all(it.shape[0] == rows for it in course.inputs_of(sources[0]))


def _of_samples(timeline: Timeline, rows: int) -> set[int]:
    """The nodes that hold all samples: not those of weights alone, nor those of one that was picked out."""
    course, found, picked = timeline.course, set[int](), set[int]()
    # An input may ask for a gradient too.
    weights = {block.weight for block in timeline.blocks if block.role == "parameters"}
    takers = {node for leaf, nodes in timeline.users.items() if leaf not in weights for node in nodes}
    uses = timeline.uses_of_weights
    for node in (it for it in course.nodes.values() if it.number not in timeline.bank_nodes):
        sources = [it for it in course.inputs_of(node) if it.number in found]
        is_of_one = not picked.isdisjoint(node.inputs)
        joins_them = is_of_one and node.operation == "Stack" and node.shape[0] == rows
        picks = node.operation in _PICKS and any(_is_along_the_batch(node, it, rows) for it in sources)
        is_of_weights = node.operation in ("Mm", "Bmm") and len(node.inputs) + uses[node.number] > 1
        takes_samples = node.number in takers or (node.operation in _LAYERS and not is_of_weights)
        if picks or (is_of_one and not joins_them):
            picked.add(node.number)
        elif sources or joins_them or takes_samples:
            found.add(node.number)
    return found


def _is_along_the_batch(node: Node, source: Node, rows: int) -> bool:
    if not _is_batch_first(source, rows):
        return False
    return not node.dimensions or any(it % len(source.shape) == 0 for it in node.dimensions)


def _is_batch_first(node: Node, rows: int) -> bool:
    """Its rows may be flattened with others. If the second dimension is as long, the first may be time."""
    match node.shape:
        case (first, second, *rest) if second == rows and (rest or first != rows):
            return False
        case (first, *_):
            return first > 0 and first % rows == 0
    return False


def _products_of_activations(timeline: Timeline, rows: int) -> Iterator[tuple[Node, list[Block]]]:
    """Those with this many rows and no weight that learns, each with the operands that it has saved."""
    saved = defaultdict(list)
    for block in timeline.blocks:
        for saver in set(block.savers):
            saved[saver].append(block)
    weights: set[int] = set()
    for node in timeline.course.nodes.values():
        takes_a_weight = node.number in timeline.uses_of_weights or weights.intersection(node.inputs)
        if node.operation in _PREPARATIONS and weights.issuperset(node.inputs):
            weights.add(node.number)
        elif _is_one_product(node) and node.shape[-2] == rows and not takes_a_weight:
            yield node, saved[node.number]
