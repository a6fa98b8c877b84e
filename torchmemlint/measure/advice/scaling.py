"""How a step grows with the batch, if not in step: a bank stays, and pairs of samples go by its square."""

from __future__ import annotations

from bisect import bisect_right
from typing import NamedTuple

from torchmemlint.measure.advice.course import elements, reached
from torchmemlint.measure.advice.samples import comparisons
from torchmemlint.measure.advice.timeline import Block, Timeline, peak_of, totals
from torchmemlint.runtime.watch.peak.timeline import LASTING

# Of a mask, a half, a float and an index.
_WIDTHS = (1, 2, 4, 8)
# With less of the peak than this, as a table of positions has, a bank hardly changes which batch fits.
_SHARE_OF_A_BANK = 0.05


class Moment(NamedTuple):
    """Bytes: those that are there anyway, those for each sample, and those for each pair of samples."""

    fixed: float
    each: float
    each_pair: float = 0

    def at(self, batch: float) -> float:
        return self.fixed + self.each * batch + self.each_pair * batch**2


class Scaling(NamedTuple):
    batch: int
    moments: list[Moment]
    has_bank: bool

    @property
    def has_pairs(self) -> bool:
        return any(it.each_pair for it in self.moments)


def scaling_of(timeline: Timeline) -> Scaling | None:
    """None if its training compares no samples, and has no bank that matters."""
    course = timeline.course
    rows = next((call.batch_size or 0 for call in timeline.calls_on_the_batch), 0)
    pairs = list(comparisons(timeline, rows)) if rows > 1 else []
    banked = peak_of(it for it in timeline.blocks if it.is_of_a_bank)
    has_bank = banked > 0 and banked > peak_of(timeline.blocks) * _SHARE_OF_A_BANK
    if not rows or not (pairs or has_bank):
        return None
    sizes = {elements(node) * width for node in pairs for width in _WIDTHS}
    later = {node.number for node in reached(pairs, course.consumers_of)}

    def power(block: Block) -> int:
        is_computed = block.role not in LASTING and (block.node is None or block.node in later)
        return 2 if is_computed and block.size in sizes else int(block.scales and block.is_trainings)

    parts = [totals(it for it in timeline.blocks if power(it) == exponent) for exponent in range(3)]
    times = {time for part in parts for time, _ in part if 0 <= time <= course.ended}
    moments = [Moment(*(_at(time, part) / rows**it for it, part in enumerate(parts))) for time in times]
    return Scaling(rows, moments, has_bank)


def _at(time: float, part: list[tuple[float, float]]) -> float:
    index = bisect_right(part, time, key=lambda it: it[0])
    return part[index - 1][1] if index else 0
