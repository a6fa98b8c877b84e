"""Balances the books of one loop: what the counters gained must be some holder's, or it is reported."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, pairwise
from typing import NamedTuple

from torchmemlint.measure.watch.climbs import GAPS_OF_A_STOP
from torchmemlint.runtime.census.sizes import NODE_BYTES, Size
from torchmemlint.runtime.watch.leaks import books
from torchmemlint.runtime.watch.leaks.series import CACHED_KERNELS, Balance, Reading, Series, beyond_metrics

# As many as a holder needs rises.
PARTS = 4
# Steady growth is a doubt from the first figure in all, and certain from the second. Libraries' caches, and
# the watcher's own records, can gain less than that in any run.
_DOUBTFUL, _CERTAIN = 1_000_000, 2_000_000
# Allocators add to their reserve, and workers copy their first pages, in large and uneven steps.
_CERTAIN_IN_RESERVE, _CERTAIN_IN_COPIES = 64_000_000, 8_000_000
# While batches of new sizes keep coming, the CPU's kernel caches fill by up to this much.
_CERTAIN_BESIDE_NEW_SHAPES = 64_000_000
# Caches fill ever more slowly. So less is a doubt too, from this much, if the heap keeps its pace within
# this factor.
_DOUBTFUL_AT_ONE_PACE, _ONE_PACE = 64_000, 1.2
# Growth comes in whole allocations, so a stretch may be off by this share of the least that counts.
_SLACK_OF_A_STRETCH = 1 / 16
# From this much at one pace, it is no doubt yet, but it is told.
_TOLD_AT_ONE_PACE = 8_000
# Python counts the tuples that it keeps for reuse as alive: up to 2,000 of each of 20 lengths.
_FREE_LISTS = 2_000_000
# A pace is measured between censuses of which each is this much later than the one before.
_LEAST_SPACING = 1.2
# One jump is a library that is used for the first time. From the second number on, less in all is a doubt.
_JUMPS, _MANY_JUMPS = 2, 3
# Native growth is that of C objects if the bytes for each vary by less than this factor.
_IN_STEP = 1.5
# The estimate for graph nodes and tensors is scaled to the heap by the last few censuses, within these
# bounds, and only where it is not drowned by the allocator's rounding.
_CENSUSES_TO_SCALE, _LEAST_SCALE, _MOST_SCALE = 7, 0.4, 2.5
_LEAST_BOOKKEEPING, _LEAST_SHARE_OF_BOOKKEEPING = 2000, 0.005

_WHOLE = Reading(Size())


class Remainder(NamedTuple):
    # "native", "shared", "mapped", "unnamed", "reserve" or "copied pages".
    kind: str
    on_device: bool
    bytes_per_step: float
    bytes: float
    is_certain: bool


class _Book(NamedTuple):
    """One place where growth may show."""

    kind: str
    on_device: bool
    gain: books.Gain
    certain: float = _CERTAIN
    doubtful: float = _DOUBTFUL
    # The part of the gain that counts if it comes in jumps, unless all does.
    jumps: books.Gain | None = None


def with_hidden_bytes(balances: list[Balance], found: list[Series]) -> tuple[list[Balance], list[Series]]:
    """Charges native growth to the holders whose size the census could not read."""
    each = max(map(_bytes_of_a_sealed_object, _by_reach(balances)), default=0)
    if any(_is_let_go_in_vain(series, balances, each) for series in found):
        each = 0
    balances = [it._replace(counted=it.counted.unsealed(each)) for it in balances]
    by_step, added = {it.step: it for it in balances}, dict.fromkeys((it.step for it in balances), Size())
    sharers = {step: sum(dict(it.points).get(step, _WHOLE).cut for it in found) for step in by_step}
    completed = []
    for series in found:
        points, whole = [], None
        for step, reading in series.points:
            size = reading.size.unsealed(each)
            if not reading.cut:
                whole = by_step.get(step, whole)
            elif whole and step in by_step:
                rest = _beyond_the_cut(whole, by_step[step], size).times(1 / sharers[step])
                size, added[step] = size.plus(rest), added[step].plus(rest)
            points.append((step, reading._replace(size=size)))
        completed.append(replace(series, points=points))
    return [it._replace(counted=it.counted.plus(added[it.step])) for it in balances], completed


def _beyond_the_cut(whole: Balance, now: Balance, seen: Size) -> Size:
    counted = now.counted.minus(whole.counted)
    on_heap = max(now.counters.heap - whole.counters.heap - counted.on_heap, 0)
    device = max(now.counters.allocated - whole.counters.allocated - counted.device, 0)
    return (
        Size(device=device, nodes=on_heap / NODE_BYTES) if seen.nodes else Size(device=device, arrays=on_heap)
    )


def _bytes_of_a_sealed_object(balances: list[Balance]) -> float:
    growth = books.steady(balances, books.on_the_heap, 0, PARTS)
    if not growth or growth.bytes < _CERTAIN:
        return 0
    parts = list(pairwise(books.marks(balances, PARTS)))
    counts = [b.counted.sealed - a.counted.sealed for a, b in parts]
    if min(counts) < 1:
        return 0
    each = [books.on_the_heap(a, b) / count for (a, b), count in zip(parts, counts, strict=True)]
    return statistics.mean(each) if max(each) < min(each) * _IN_STEP else 0


def _is_let_go_in_vain(series: Series, balances: list[Balance], each: float) -> bool:
    """Whether it dropped sealed objects and the heap kept their supposed bytes, which are then not theirs."""
    by_step = {it.step: it._replace(counted=it.counted.unsealed(each)) for it in balances}
    points = [(by_step[step], reading) for step, reading in series.points if step in by_step]
    for (a, earlier), (b, later) in pairwise(points):
        kept = 0 if later.fresh else later.size.sealed
        dropped = (earlier.size.sealed - kept) * each
        if dropped > 0 and books.on_the_heap(a, b) > dropped / 2:
            return True
    return False


def _by_reach(balances: list[Balance]) -> list[list[Balance]]:
    """Only censuses that covered the same roots can be compared."""
    return [list(group) for _, group in groupby(balances, lambda balance: balance.reach)]


def bookkeeping_scale(balances: list[Balance]) -> float:
    """The heap that graph nodes and tensors really take, relative to the estimate."""
    ratios = []
    for a, b in pairwise(_by_reach(balances)[-1]):
        seen = b.counted.minus(a.counted)
        if seen.bookkeeping > max(_LEAST_BOOKKEEPING, abs(seen.on_heap) * _LEAST_SHARE_OF_BOOKKEEPING):
            ratios.append(1 + (b.counters.heap - a.counters.heap - seen.on_heap) / seen.bookkeeping)
    ratios = [ratio for ratio in ratios[-_CENSUSES_TO_SCALE:] if _LEAST_SCALE < ratio < _MOST_SCALE]
    return statistics.median(ratios) if ratios else 1


def remainders(
    balances: list[Balance], judged: list[Series], least: float, has_leaks: bool
) -> list[Remainder]:
    """`judged` are the holders whose growth has been accounted for."""
    # If the run ended before a wider census could tell, the narrower one's figures stand.
    stretches = [it for it in _by_reach(balances)[-1 if has_leaks else 0 :] if len(it) > PARTS]
    if not stretches:
        return []
    found = list(_remainders(stretches[-1], judged, least))
    # A wider census that explains no more does not undo what the narrower ones saw.
    seen = [it for it in balances if it.step <= stretches[-1][-1].step]
    for paced, gain, kind in (
        (books.on_the_heap, books.on_the_heap, "native"),
        (books.in_shared_memory, books.in_shared_memory, "shared"),
        (books.in_anonymous_mappings, books.beyond_an_arena, "mapped"),
    ):
        slight = _at_one_pace(seen, paced, _DOUBTFUL_AT_ONE_PACE)
        if slight and (slight.bytes_per_step < least or _meets_new_shapes(seen)):
            slight = None
        # What comes once an epoch keeps no pace between censuses. A library's first use comes only once.
        if not (slight or has_leaks or _meets_new_shapes(stretches[-1])):
            slight = books.steady(stretches[-1], gain, least, 2)
        if slight and not any(it.kind == kind and not it.on_device for it in found):
            found.append(Remainder(kind, False, *slight, is_certain=False))
    return found


def slight_remainder(balances: list[Balance], named: list[Series]) -> float:
    """The bytes a step that steadily came beside the `named` holders', however few they are."""
    stretches = [it for it in _by_reach(balances) if len(it) > PARTS]
    if not stretches:
        return 0

    def unnamed(a: Balance, b: Balance) -> float:
        rest = _unnamed(named, a, b)
        return rest.total - max(rest.per_weight, 0)

    def rate(gain: books.Gain, least_in_all: float = 0) -> float:
        last = stretches[-1]
        growth = books.steady(last, gain, 1, 2) or _at_one_pace(last, gain, _TOLD_AT_ONE_PACE)
        return growth.bytes_per_step if growth and growth.bytes >= least_in_all else 0

    exact = (books.on_the_heap, books.in_shared_memory, books.on_devices, unnamed)
    return sum(map(rate, exact)) + rate(books.in_small_objects, _FREE_LISTS)


def _unnamed(named: list[Series], a: Balance, b: Balance) -> Size:
    gains = [_at(series, b.step).minus(_at(series, a.step)) for series in named]
    rest = b.counted.minus(a.counted).minus(Size.sum(gains))
    # Sampling is not exact, and what two holders share may pass from one to the other.
    return rest if abs(rest.total) > sum(abs(gain.total) for gain in gains) * books.INEXACT_DATA else Size()


def _remainders(balances: list[Balance], judged: list[Series], least: float) -> Iterator[Remainder]:
    def unnamed_on_host(a: Balance, b: Balance) -> float:
        steps = b.step - a.step
        return beyond_metrics(_unnamed(judged, a, b)._replace(device=0).times(1 / steps)) * steps

    def unnamed_on_devices(a: Balance, b: Balance) -> float:
        rest = _unnamed(judged, a, b)
        return rest.device - max(rest.per_weight, 0)

    def native(a: Balance, b: Balance) -> float:
        return books.on_the_heap(a, b) + books.in_small_objects(a, b)

    certain_on_host = _CERTAIN_BESIDE_NEW_SHAPES if _meets_new_shapes(balances) else _CERTAIN
    for kind, on_device, gain, certain, doubtful, jumps in (
        _Book("native", True, books.on_devices),
        _Book("unnamed", True, unnamed_on_devices),
        _Book("reserve", True, books.reserved_on_devices, _CERTAIN_IN_RESERVE, _CERTAIN_IN_RESERVE),
        _Book("native", False, native, certain_on_host),
        _Book("shared", False, books.in_shared_memory),
        _Book("mapped", False, books.in_anonymous_mappings, certain_on_host, jumps=books.beyond_an_arena),
        _Book("unnamed", False, unnamed_on_host),
        _Book("reserve", False, books.only_resident, _CERTAIN_IN_RESERVE, _CERTAIN_IN_RESERVE),
        _Book("copied pages", False, books.in_copied_pages, _CERTAIN_IN_COPIES, _CERTAIN_IN_COPIES),
    ):
        growth, jumps = books.steady(balances, gain, least, PARTS), jumps or gain
        if growth and growth.bytes >= doubtful:
            yield Remainder(kind, on_device, *growth, growth.bytes >= certain)
        # It may have begun late, or come in jumps.
        elif (late := _in_jumps(balances, jumps, least, _JUMPS)) and late.bytes >= certain:
            is_even = books.steady(balances[-PARTS - 1 :], gain, least, PARTS) is not None
            yield Remainder(kind, on_device, *late, is_certain=is_even)
        elif (late := _in_jumps(balances, jumps, least, _MANY_JUMPS)) and late.bytes >= doubtful:
            yield Remainder(kind, on_device, *late, is_certain=False)


def _at_one_pace(balances: list[Balance], gain: books.Gain, least_in_all: float) -> books.Steady | None:
    """Over the last censuses. One stretch may differ, as it does when the watcher drops its own records."""
    pairs = [pair for alike in _by_reach(balances) for pair in pairwise(_far_apart(alike))]
    stretches = [(gain(a, b), b.step - a.step) for a, b in pairs[-PARTS - 1 :]]
    rate = statistics.median(size / steps for size, steps in stretches)
    slack = least_in_all * _SLACK_OF_A_STRETCH
    gains = [
        size
        for size, steps in stretches
        if rate > 0 and rate * steps / _ONE_PACE - slack <= size <= rate * steps * _ONE_PACE + slack
    ]
    return books.Steady(rate, sum(gains)) if len(gains) >= PARTS and sum(gains) >= least_in_all else None


def _far_apart(balances: list[Balance]) -> list[Balance]:
    """Between close censuses, the heap's noise is as large as a slight gain."""
    kept = [balances[-1]]
    for balance in reversed(balances):
        if balance.step * _LEAST_SPACING <= kept[-1].step:
            kept.append(balance)
    return kept[::-1] if len(kept) > PARTS else balances


def _meets_new_shapes(balances: list[Balance]) -> bool:
    parts = pairwise(books.marks(balances, PARTS))
    return balances[-1].shapes <= CACHED_KERNELS and all(a.shapes < b.shapes for a, b in parts)


def _in_jumps(balances: list[Balance], gain: books.Gain, least: float, fewest: int) -> books.Steady | None:
    """If after warm-up it often enough rose to a level that it had never had, and never left again."""
    levels = [gain(balances[0], balance) for balance in balances[1:]]
    start = books.marks(balances, PARTS)[0]
    late = [at for at, balance in enumerate(balances[1:]) if at and balance.step > start.step]
    jumps: list[int] = []
    for at in late:
        # Close censuses may each see only a part of a jump.
        since = jumps[-1] + 1 if jumps else late[0]
        if min(levels[at:]) > max(levels[:since]) + books.NOISE:
            jumps.append(at)
    if len(jumps) < fewest:
        return None
    # Each jump lies somewhere between two censuses.
    longest_gap = max(balances[b + 1].step - balances[a].step for a, b in pairwise(jumps))
    if balances[-1].step - balances[jumps[-1] + 1].step > GAPS_OF_A_STOP * longest_gap:
        return None
    gained = levels[-1] - levels[jumps[0] - 1]
    rate = gained / (balances[-1].step - balances[jumps[0]].step)
    return books.Steady(rate, gained) if rate >= least else None


def _at(series: Series, step: int) -> Size:
    return next(
        (reading.size for at, reading in reversed(series.points) if at <= step), series.points[0][1].size
    )
