"""What CUDA's allocator would have to reserve for a changed timeline."""

from __future__ import annotations

import math
from operator import itemgetter

from torchmemlint.measure.advice.timeline import Block
from torchmemlint.runtime.gpu import allocator


def reserved_for(blocks: list[Block], limit: int) -> int:
    """The most that it could not release. At `limit`, it releases what it can."""
    alive = [block for block in blocks if block.born < block.died and block.size >= 1]
    deaths = ((it.died, index, 0) for index, it in enumerate(alive) if it.died < math.inf)
    births = ((it.born, index, round(it.size)) for index, it in enumerate(alive))
    model = allocator.Allocator(limit)
    taken: dict[int, allocator.Block] = {}
    for _, index, size in sorted((*deaths, *births), key=itemgetter(0)):
        if size:
            taken[index] = model.take(size)
        else:
            model.dropped.append((taken.pop(index), 0))
    return model.needed
