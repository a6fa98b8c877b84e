"""Gives each byte of growth to one holder. Whether that is a leak is for the parent to say."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from ...census.sizes import GARBAGE, OUTSIDE, Path, Size
from .history import History, Track
from .series import Point, beyond_metrics, gains_items, is_hooks

# One rise is warm-up or a larger batch. So many of a container's length make it the cause of what is below.
_RISES_OF_A_CLIMB, _RISES_OF_A_CAUSE = 2, 3
# A sampled count may be off by this much.
_SAMPLING_ERROR = 1.02
# A holder that only sums up small parts must have more than this share of its growth to itself.
_OWN_SHARE = 0.1
# Gains below this share of the mean are not what makes a holder grow.
_LIGHT = 0.1
_LINKS_OF_A_LIST = 3
_MODULE = "torch.nn.modules.module.Module"


@dataclass
class Growing:
    track: Track
    points: list[Point]
    # For a container that gains the very objects of another.
    shares_with: Track | None = None

    @cached_property
    def last_climb(self) -> list[Point]:
        """From its lowest before its highest, to that."""
        top = max(range(len(self.points)), key=lambda at: self.points[at][1].size.total)
        bottom = min(range(top + 1), key=lambda at: (self.points[at][1].size.total, -at))
        return self.points[bottom : top + 1]

    @property
    def rate(self) -> Size:
        (start, first), (end, last) = self.last_climb[0], self.last_climb[-1]
        return last.size.minus(first.size).times(1 / max(end - start, 1))

    @property
    def gains_items(self) -> bool:
        return gains_items(self.last_climb)

    @property
    def has_growing_members(self) -> bool:
        """Whether its last rises came with no new member."""
        last = list(pairwise(reading for _, reading in self.points[-_RISES_OF_A_CLIMB - 1 :]))
        return all(a.items == b.items and b.size.total > a.size.total * _SAMPLING_ERROR for a, b in last)

    @property
    def light_stretches(self) -> list[float]:
        """The bytes of each new member, between censuses that saw members come and hardly any growth."""
        slow, found = self.rate.total * _LIGHT, []
        for (before, a), (step, b) in pairwise(self.last_climb):
            gain = b.size.total - a.size.total
            if b.items > a.items and gain < slow * (step - before):
                found.append(gain / (b.items - a.items))
        return found

    @property
    def lacks_its_line(self) -> bool:
        """Whether only light members were seen to come, as numbers do between rare tensors."""
        first, last = self.last_climb[0][1], self.last_climb[-1][1]
        usual = (last.size.total - first.size.total) / max(last.items - first.items, 1)
        return 0 < self.track.heaviest <= min(2 * max(self.light_stretches, default=0), usual * _LIGHT)

    @property
    def gap(self) -> int:
        """The steps from one gain to the next."""
        (start, first), (end, last) = self.last_climb[0], self.last_climb[-1]
        gains = last.items - first.items if self.gains_items else end - start
        if self.track.is_stray and last.objects > first.objects:
            gains = last.objects - first.objects
        rises = [b[0] for a, b in pairwise(self.last_climb) if b[1].size.total > a[1].size.total]
        pauses = len(rises) < len(self.last_climb) - 1
        gap = (end - start) / max(len(rises) if pauses else gains, 1)
        if self.lacks_its_line:
            gap = (end - start) / max(len(rises) - len(self.light_stretches), 1)
        return max(round(gap), self.track.pace.longest_gap, 1)

    @property
    def has_just_risen(self) -> bool:
        (_, before), (_, last) = self.points[-2:]
        return last.cut or last.size.total > before.size.total

    def is_worth_tracing(self, least: float) -> bool:
        if self.track.path[0] == GARBAGE and not self.track.is_much_garbage:
            return False
        if self.counts_at_any_rate or self.shares_with is not None:
            return True
        return beyond_metrics(self.rate) >= least / 2

    @property
    def counts_at_any_rate(self) -> bool:
        """Hooks and C objects hide their size, and no program means to keep ever more graphs."""
        return self.rate.sealed > 0 or self.rate.nodes > 0 or is_hooks(self.track.path, self.track.classes)


def growing(history: History, least: float) -> list[Growing]:
    found: list[Growing] = []
    tracks = history.tracks
    causes = {path for path, track in tracks.items() if _keeps_gaining_members(track)}
    # In a linked list, each link seems to grow. That is the doing of its head.
    causes |= {head for track in tracks.values() if (head := _head_of_links(track))}
    # Below ever more objects, each new key or attribute would pass for a holder of its own.
    causes |= {path for path, track in tracks.items() if _multiplies(track)}
    # The series that holders below a path have taken for themselves.
    claimed: dict[Path, list[list[Point]]] = defaultdict(list)
    for path in sorted(tracks, key=len, reverse=True):
        track, above = tracks[path], [path[:depth] for depth in range(1, len(path))]
        if not _may_own(track, bool(causes.intersection(above))):
            continue
        own = Growing(track, _without(list(track.readings.items()), claimed[path]))
        track.has_climbed = track.has_climbed or _has_climbed(own, least)
        is_its_own = own.gains_items or (len(path) > 1 and _range(own.points) >= _OWN_SHARE * _whole(track))
        if track.has_climbed and is_its_own:
            found.append(own)
        if (track.has_climbed and is_its_own) or _range(own.points) >= least * _span(own.points) / 2:
            for outer in above:
                claimed[outer].append(own.points)
    return sorted(found, key=lambda it: -it.rate.total) + _sharing(history, found)


def slowly_growing(history: History, found: list[Growing]) -> list[Track]:
    """Holders that rise, though too slowly to be followed. They are only told of, the fastest first."""
    taken = {own.track.path for own in found}
    above = {path[:depth] for path in taken for depth in range(1, len(path))}
    slow = []
    for path in sorted(history.tracks, key=len, reverse=True):
        track, outer = history.tracks[path], {path[:depth] for depth in range(1, len(path) + 1)}
        if len(path) == 1 or path[0] in (GARBAGE, OUTSIDE) or path in above or outer & taken:
            continue
        totals = [reading.size.total for reading in track.readings.values()]
        goes_on = totals[-1] > totals[len(totals) // 2]
        if goes_on and _rises(totals) >= _RISES_OF_A_CAUSE and not _multiplies(track):
            slow.append(track)
            above |= outer
    return sorted(slow, key=lambda track: -_whole(track))


def _may_own(track: Track, has_a_cause_above: bool) -> bool:
    """What no variable leads to goes by its class."""
    path = track.path
    if track.is_stray or path == (OUTSIDE,):
        return track.is_stray
    return path[0] != GARBAGE and not has_a_cause_above and not _multiplies(track)


def _has_climbed(own: Growing, least: float) -> bool:
    at_any_rate = own.counts_at_any_rate
    rises, floor = 0, own.points[0][1].size.total
    for (before, a), (step, b) in pairwise(own.points):
        gain = b.size.total - a.size.total
        if b.size.total < (floor + a.size.total) / 2:
            rises, floor = 0, b.size.total
        rises += gain > 0 and (at_any_rate or gain >= least * (step - before) / 2)
        # One that outgrows the census may have had time for only one rise.
        if rises + (b.cut and gain > 0) >= _RISES_OF_A_CLIMB:
            return True
    return False


def _range(points: list[Point]) -> float:
    totals = [reading.size.total for _, reading in points]
    return max(totals) - min(totals)


def _whole(track: Track) -> float:
    return _range(list(track.readings.items()))


def _span(points: list[Point]) -> int:
    return points[-1][0] - points[0][0]


def _rises(values: list[float]) -> int:
    return sum(b > a * _SAMPLING_ERROR for a, b in pairwise(values))


def _multiplies(track: Track) -> bool:
    """Whether there are ever more objects at the path, which is the doing of a container above it."""
    counts = [reading.objects for reading in track.readings.values() if reading.objects]
    has_more = len(counts) > 1 and counts[-1] > counts[len(counts) // 2 - 1] * _SAMPLING_ERROR
    return has_more or _rises(counts) >= _RISES_OF_A_CAUSE


def _keeps_gaining_members(track: Track) -> bool:
    if len(track.path) == 1 or track.path[0] == OUTSIDE:
        return False
    steps, items = list(track.readings), [reading.items for reading in track.readings.values()]
    # By steps, since any number of censuses may fall between two rare gains.
    halfway = bisect_right(steps, (steps[0] + steps[-1]) / 2) - 1
    # One that filled up early, as a dict of meters does, is not the cause of what its members gain.
    goes_on = items[-1] != items[halfway] or bool(track.last.limit)
    return _rises(items) >= (_RISES_OF_A_CAUSE if goes_on else 2 * _RISES_OF_A_CAUSE - 1)


def _head_of_links(track: Track) -> Path | None:
    links = list(zip(track.path, track.classes, strict=True))
    totals = [reading.size.total for reading in track.readings.values()]
    # Nested layers repeat too, but what grows in them is not of their own class.
    if links.count(links[-1]) < _LINKS_OF_A_LIST or _MODULE in track.classes[-1]:
        return None
    if _rises(totals) < _RISES_OF_A_CLIMB:
        return None
    linked = {names for link, names in links if links.count((link, names)) > 1}
    head = next(depth for depth, names in enumerate(track.classes) if names in linked)
    return track.path[: head + 1]


def _without(points: list[Point], others: list[list[Point]]) -> list[Point]:
    for other in others:
        sizes, (start, first), last = dict(other), other[0], other[-1][1]
        theirs = [sizes.get(step, first if step < start else last) for step, _ in points]
        points = [
            (step, own._replace(size=own.size.minus(part.size), cut=own.cut and not part.cut))
            for (step, own), part in zip(points, theirs, strict=True)
        ]
    return points


def _sharing(history: History, found: list[Growing]) -> list[Growing]:
    """The containers that would keep a holder's objects even if that let go of them."""
    owners = {own.track.path: own.track for own in found}
    sharing = []
    for path, track in history.tracks.items():
        other = track.shares_with or ()
        owner = next((owners[other[:n]] for n in range(len(other)) if other[:n] in owners), None)
        if owner and path not in owners and path[: len(owner.path)] != owner.path:
            is_gaining = _rises([reading.shared for reading in track.readings.values()]) >= _RISES_OF_A_CAUSE
            if is_gaining and _keeps_gaining_members(track) and not _multiplies(track):
                sharing.append(Growing(track, list(track.readings.items()), owner))
    return sharing
