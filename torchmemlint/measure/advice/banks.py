"""Work that does not follow the batch, as when each step encodes the same bank of items or a whole graph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from torchmemlint.measure.advice.course import DISTANCES, PRODUCTS, elements
from torchmemlint.measure.advice.timeline import Block, Timeline
from torchmemlint.runtime.watch.peak.timeline import Call, Node

# A slice of a data set has less than this share of its block, even if each number takes 8 bytes.
_WIDEST, _LEAST_SHARE = 8, 0.9
_PAIRING = (*PRODUCTS, "Bmm", *DISTANCES)


def hold_banks_fixed(timeline: Timeline) -> None:
    course = timeline.course
    calls = timeline.bank_calls = set(_on_a_bank(timeline))
    if not calls:
        return
    within = set(course.within(calls))
    banks = (it for it in timeline.blocks if any(course.calls[call] in calls for call in it.input_of))
    lengths = {block.shape[0] for block in banks if block.shape}
    for node in course.nodes.values():
        call, sources = course.call_of(node.number), course.inputs_of(node)
        is_inside = call is not None and course.calls[call] in within
        follows = bool(sources) and timeline.bank_nodes.issuperset(node.inputs)
        if is_inside or (follows and _adds_no_samples(node, sources, lengths)):
            timeline.bank_nodes.add(node.number)
    for block in timeline.blocks:
        call = course.call_at(block.born)
        if block.node in timeline.bank_nodes or (call is not None and course.calls[call] in within):
            block.is_of_a_bank, block.scales = block.scales, False


def _adds_no_samples(node: Node, sources: list[Node], lengths: set[int]) -> bool:
    """As a norm or a transposition does. Samples may be an operand that the graph does not show."""
    if node.operation == "Expand":
        return len(node.shape) == len(sources[0].shape) and not lengths.isdisjoint(node.shape[:1])
    if node.operation in _PAIRING or lengths.isdisjoint(node.shape):
        return False
    extents = {1, *(extent for source in sources for extent in source.shape)}
    return extents.issuperset(node.shape) and elements(node) <= max(map(elements, sources))


def _on_a_bank(timeline: Timeline) -> Iterator[Call]:
    """The calls that always take the same whole tensors, beside a batch that is new in each step."""
    course, inputs = timeline.course, defaultdict(list)
    for block in timeline.blocks:
        for index in block.input_of:
            inputs[course.calls[index]].append(block)
    fed = (call for call in course.training_calls if not all(_stays(it, timeline) for it in inputs[call]))
    batches = {call.batch_size for call in fed if call.batch_size}
    sites = defaultdict(list)
    for call in course.within(course.training_calls) if batches else ():
        sites[call.site].append(call)
    for calls in sites.values():
        given = inputs[calls[0]]
        is_same = all([*map(id, inputs[call])] == [*map(id, given)] for call in calls)
        if given and is_same and all(_stays(it, timeline) and not _has_rows(it, batches) for it in given):
            yield from calls


def _stays(block: Block, timeline: Timeline) -> bool:
    is_whole = math.prod(block.shape or (0,)) * _WIDEST >= block.size * _LEAST_SHARE
    return is_whole and block.born <= 0 and block.died > timeline.course.ended


def _has_rows(block: Block, batches: set[int]) -> bool:
    """Its last dimension may be as long by chance."""
    shape = block.shape or ()
    return not batches.isdisjoint(shape[:-1] or shape)
