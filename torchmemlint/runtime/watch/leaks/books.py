"""Growth of the counters that the census does not account for. Both sides import this file."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from .series import Balance, Counters

# Bytes gained from one census to a later one.
Gain = Callable[[Balance, Balance], float]

# Less than this, in all, is what allocators and caches gain in any run.
NOISE = 256_000
# The census is not exact. This share of the data that it sees is allowed for, this share of its estimate for
# graph nodes and tensors, and these bytes of Python's own for each of those.
INEXACT_DATA, _INEXACT_BOOKKEEPING, _BYTES_OF_A_WRAPPER = 0.1, 1.5, 200
# An allocator's reserve may follow what is in use by this share.
_SLACK = 0.5
# Python's arenas may take this many times the estimate for its small objects, and come in this size.
ARENAS_FOR_OBJECTS, ARENA = 4, 2**20
# The first third of a loop is warm-up. Growth is steady if each later part has a third of the mean rate.
_WARM_UP = _LEAST_SHARE = 1 / 3
# The median of so many is not moved by one jump.
_STRETCHES_OF_A_PACE = 3


class Steady(NamedTuple):
    bytes_per_step: float
    bytes: float


def _read(a: Balance, b: Balance) -> Counters:
    return Counters(*(after - before for before, after in zip(a.counters, b.counters, strict=True)))


def _beyond(rest: float, margin: float) -> float:
    return rest if abs(rest) > margin else 0


def on_the_heap(a: Balance, b: Balance) -> float:
    seen = b.counted.minus(a.counted)
    margin = abs(seen.bookkeeping) * _INEXACT_BOOKKEEPING + abs(seen.on_heap) * INEXACT_DATA
    return _beyond(_read(a, b).heap - seen.on_heap, margin)


def beyond_its_pace(earlier: Sequence[Balance], now: Balance, gain: Gain) -> float:
    """What was gained since the last census beyond the usual rate, or was lacking to that."""
    rates = [gain(a, b) / (b.step - a.step) for a, b in pairwise(earlier[-_STRETCHES_OF_A_PACE - 1 :])]
    usual = max(statistics.median_low(rates), 0) if rates else 0
    return gain(earlier[-1], now) - usual * (now.step - earlier[-1].step)


def on_devices(a: Balance, b: Balance) -> float:
    seen = b.counted.device - a.counted.device
    return _beyond(_read(a, b).allocated - seen, abs(seen) * INEXACT_DATA)


def in_small_objects(a: Balance, b: Balance) -> float:
    seen = b.counted.minus(a.counted)
    margin = abs(seen.objects) + _BYTES_OF_A_WRAPPER * abs(seen.tensors + seen.nodes)
    return _beyond(_read(a, b).small_objects - seen.small_objects, margin)


def in_shared_memory(a: Balance, b: Balance) -> float:
    return _outside_the_heap(a, b, _read(a, b).shared)


def in_anonymous_mappings(a: Balance, b: Balance) -> float:
    read = _read(a, b)
    objects = max(read.small_objects, b.counted.small_objects - a.counted.small_objects, 0)
    mapped = read.anonymous - objects * ARENAS_FOR_OBJECTS
    # Most of a thread's stack is never used.
    return _outside_the_heap(a, b, max(min(mapped, read.resident), 0))


def beyond_an_arena(a: Balance, b: Balance) -> float:
    """Of anonymous mappings. Python may take a new arena at any time, though not at one pace."""
    return _beyond(in_anonymous_mappings(a, b), ARENA)


def _outside_the_heap(a: Balance, b: Balance, gained: float) -> float:
    """Less what the census found there, or took to be on the heap though it is not, as pinned tensors."""
    if gained <= 0:
        return gained
    seen = max(b.counted.mapped - a.counted.mapped, 0) + max(-on_the_heap(a, b), 0)
    return max(_beyond(gained - seen, seen * INEXACT_DATA), 0)


def reserved_on_devices(a: Balance, b: Balance) -> float:
    read = _read(a, b)
    return _beyond(read.reserved - read.allocated, abs(read.allocated) * _SLACK)


def only_resident(a: Balance, b: Balance) -> float:
    read = _read(a, b)
    margin = abs(read.heap) * _SLACK + abs(read.small_objects)
    return _beyond(read.resident - read.heap - read.small_objects - in_anonymous_mappings(a, b), margin)


def in_copied_pages(a: Balance, b: Balance) -> float:
    read = _read(a, b)
    margin = abs(read.resident) * _SLACK + abs(b.counted.mapped - a.counted.mapped)
    return _beyond(read.private - max(read.resident, 0), margin)


def marks(balances: Sequence[Balance], parts: int) -> list[Balance]:
    """The censuses that divide the steps after warm-up into so many parts."""
    first = sum(balance.step <= balances[-1].step * _WARM_UP for balance in balances) - 1
    late = balances[max(min(first, len(balances) - parts - 1), 0) :]
    return [late[(len(late) - 1) * part // parts] for part in range(parts + 1)]


def steady(balances: Sequence[Balance], gain: Gain, least: float, parts: int) -> Steady | None:
    """If it rose at a like pace in each part, and by `least` bytes a step."""
    if len(balances) <= parts:
        return None
    ends = marks(balances, parts)
    total = gain(ends[0], ends[-1])
    rate = total / (ends[-1].step - ends[0].step)
    rates = [gain(a, b) / (b.step - a.step) for a, b in pairwise(ends)]
    if total < NOISE or rate < least or min(rates) <= rate * _LEAST_SHARE:
        return None
    return Steady(statistics.median(rates), total)
