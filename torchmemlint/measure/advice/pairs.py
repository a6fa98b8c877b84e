"""The memory that grows with the square of the batch, where each sample is compared with all others."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple

from torchmemlint.measure.advice.course import elements, reached
from torchmemlint.measure.advice.samples import comparisons
from torchmemlint.measure.advice.timeline import Block, Timeline, totals
from torchmemlint.runtime.watch.peak.timeline import LASTING

# Of a mask, a half, a float and an index.
_WIDTHS = (1, 2, 4, 8)


class Moment(NamedTuple):
    """Bytes: those that are there anyway, those for each sample, and those for each pair of samples."""

    fixed: float
    each: float
    each_pair: float = 0

    def at(self, batch: float) -> float:
        return self.fixed + self.each * batch + self.each_pair * batch**2


def moments_with_pairs(timeline: Timeline) -> list[Moment]:
    """Empty if its training compares no samples."""
    course = timeline.course
    rows = next((call.batch_size for call in course.training_calls if call.batch_size), 0)
    pairs = list(comparisons(timeline, rows)) if rows > 1 else []
    if not pairs:
        return []
    sizes = {elements(node) * width for node in pairs for width in _WIDTHS}
    later = {node.number for node in reached(pairs, course.consumers_of)}

    def power(block: Block) -> int:
        is_computed = block.role not in LASTING and (block.node is None or block.node in later)
        return 2 if is_computed and block.size in sizes else int(block.scales and block.is_trainings)

    parts = [totals(it for it in timeline.blocks if power(it) == exponent) for exponent in range(3)]
    times = {time for part in parts for time, _ in part if 0 <= time <= course.ended}
    return [Moment(*(_at(time, part) / rows**it for it, part in enumerate(parts))) for time in times]


def _at(time: float, part: list[tuple[float, float]]) -> float:
    index = bisect_right(part, time, key=lambda it: it[0])
    return part[index - 1][1] if index else 0
