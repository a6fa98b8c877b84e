"""The shape of one holder's series: whether its floor keeps rising, and how fast."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from torchmemlint.runtime.census.sizes import FEWEST_SAMPLED, Size
from torchmemlint.runtime.watch.leaks.series import Pace, Point, Reading

# Sampled sizes wobble by less than this.
_WOBBLE = 0.01
# Members of random sizes that replace each other change their sum by less than this.
_WOBBLE_OF_MEMBERS = 0.5
# A gain is a rise if it is at this share of the mean rate: a list that reallocates itself has not risen.
_LEAST_SHARE = 0.1
# The first part of a climb is warm-up, and its last part says whether it goes on.
WARM_UP, _RECENT = 1 / 3, 1 / 4
# It has slowed when its recent rate is below this share of the one before.
_SLOWED = 0.3
# Fewer steps without growth, or fewer members, could be chance.
_FEWEST_QUIET_STEPS = _FEWEST_MEMBERS = 8
# It has stopped after this many of its usual gaps without a gain, and this share of the climb.
GAPS_OF_A_STOP, _SHARE_OF_A_STOP = 3, 0.05
# It may have stopped after this many of its longest gaps. Epochs of one run differ by less.
_GAPS_OF_A_PAUSE = 1.5
# A chain of graphs never shrinks, so one with less than this share of its nodes has been dropped.
_RESTARTED = 0.9


class Climb(NamedTuple):
    """A stretch in which the holder lost little of what it had gained."""

    points: list[Point]

    @property
    def first(self) -> Reading:
        return self.points[0][1]

    @property
    def last(self) -> Reading:
        return self.points[-1][1]

    @property
    def span(self) -> int:
        return self.points[-1][0] - self.points[0][0]

    @property
    def top(self) -> float:
        return max(reading.size.total for _, reading in self.points)

    @property
    def gain(self) -> Size:
        return self.last.size.minus(self.first.size)

    @property
    def items_gained(self) -> float:
        return self.last.items - self.first.items

    @property
    def gain_of_members(self) -> float:
        """The bytes that came with no new member."""
        pairs = pairwise(reading for _, reading in self.points)
        return sum(b.size.total - a.size.total for a, b in pairs if a.items == b.items)

    @property
    def rises(self) -> int:
        """How often it passed its highest so far."""
        least = self.gain.total / max(self.span, 1) * _LEAST_SHARE
        count, top = 0, self.first.size.total
        for (before, _), (step, reading) in pairwise(self.points):
            count += reading.size.total > top + least * (step - before)
            top = max(top, reading.size.total)
        return count

    @property
    def falls(self) -> int:
        return sum(b.size.total < a.size.total * (1 - _WOBBLE) for (_, a), (_, b) in pairwise(self.points))

    @property
    def outgrows_its_wobble(self) -> bool:
        return self.gain.total > self.first.size.total * _WOBBLE_OF_MEMBERS

    def floor(self) -> Climb:
        """The points that no later one is below."""
        totals = [reading.size.total for _, reading in self.points]
        return Climb([point for at, point in enumerate(self.points) if totals[at] <= min(totals[at:])])

    def since(self, step: float) -> Climb:
        """From the last point up to this step, but never from the very last."""
        start = max((at for at, point in enumerate(self.points[:-1]) if point[0] <= step), default=0)
        return Climb(self.points[start:])

    def after(self, share: float) -> Climb:
        return self.since(self.points[0][0] + self.span * share)

    def until(self, step: int) -> Climb:
        return Climb([point for point in self.points if point[0] <= step])

    def rising(self) -> Climb:
        """Without the plateau at its end."""
        points = self.points
        while len(points) > 2 and points[-1][1].size.total <= points[-2][1].size.total * (1 + _WOBBLE / 10):
            points = points[:-1]
        return Climb(points)

    @property
    def mean_rate(self) -> Size:
        return self.gain.times(1 / max(self.span, 1))

    @property
    def rate(self) -> Size:
        """Per step, after warm-up, and up to where it stopped."""
        climb = self if self.longest_pause else self.rising()
        # It may have begun anywhere between the first two censuses, which are far apart late in a run.
        begun = Climb(climb.points[1:]) if len(climb.points) > 2 else climb
        return begun.since(climb.points[0][0] + climb.span * WARM_UP).mean_rate

    @property
    def longest_pause(self) -> int:
        """The most steps from one rise to the next, if it stood still between them."""
        rises = [(a[0], b[0]) for a, b in pairwise(self.points) if b[1].size.total > a[1].size.total]
        return max((b[1] - a[0] for a, b in pairwise(rises) if b[0] > a[1]), default=0)

    @property
    def mean_gap(self) -> int:
        """The steps for each new member."""
        return round(self.rising().span / self.items_gained) if self.items_gained >= 1 else 0

    def _quiet(self, pace: Pace) -> int:
        """The steps without growth that mean something."""
        growing = self._until_it_only_wobbles()
        gap = max(pace.longest_gap, growing.mean_gap)
        return max(GAPS_OF_A_STOP * gap, 2 * growing.longest_pause, _FEWEST_QUIET_STEPS)

    def _until_it_only_wobbles(self) -> Climb:
        """A full container's size goes up and down with its members', and no such rise ends a pause."""
        is_level = self.items_gained > 0 and not self.once_full().outgrows_its_wobble
        return self.until(self.steps_at_its_length[0]) if is_level else self

    @property
    def steps_at_its_length(self) -> list[int]:
        last = self.last
        return [step for step, it in self.points if (it.items, it.filled) == (last.items, last.filled)]

    def once_full(self) -> Climb:
        return self.since(self.steps_at_its_length[0])

    def recent(self, pace: Pace) -> Climb:
        return self.since(self.points[-1][0] - max(self._quiet(pace), self.span * _RECENT))

    def has_stopped(self, pace: Pace) -> bool:
        """By its length, which is seen between censuses too."""
        return pace.last_seen - pace.last_rise > max(self._quiet(pace), self.span * _SHARE_OF_A_STOP)

    def has_paused(self, pace: Pace) -> bool:
        """Whether its next gain is overdue, though not by enough to say that none will come."""
        # Until its length has been seen to rise twice, only the censuses tell the gap.
        gap = pace.longest_gap if pace.rises >= 2 else max(pace.longest_gap, self.longest_pause)
        overdue = max(_GAPS_OF_A_PAUSE * max(gap, self.mean_gap), _FEWEST_QUIET_STEPS)
        return pace.last_seen - pace.last_rise > overdue

    def has_slowed(self, pace: Pace) -> bool:
        late = self.after(WARM_UP)
        early = self.until(late.points[0][0])
        # As a cache of a few keys does, it gains members ever more rarely.
        has_members = early.items_gained >= _FEWEST_MEMBERS and late.items_gained > 0
        if has_members and late.items_gained / late.span < _SLOWED / 2 * early.items_gained / early.span:
            return True
        recent = self.recent(pace)
        before = self.until(recent.points[0][0]).after(_RECENT)
        if not before.span:
            return recent.gain.total <= 0
        # One jump in a short stretch is no rate, for a holder that grows only once an epoch.
        stretch = max(before.span, self.mean_gap, self.longest_pause, pace.longest_gap)
        return recent.mean_rate.total <= _SLOWED * max(before.gain.total, 0) / stretch


def floors(values: Sequence[float], parts: int) -> list[float]:
    """The lowest in each of so many parts, if there are two values for each."""
    cuts = [len(values) * part // parts for part in range(parts + 1)]
    return [min(values[a:b]) for a, b in pairwise(cuts)] if len(values) >= 2 * parts else []


def _only_wobbles(earlier: Reading, later: Reading) -> bool:
    """A long container's size is estimated from a sample, but its length is exact."""
    if later.items < max(earlier.items, FEWEST_SAMPLED):
        return False
    return later.items > earlier.items or later.size.total > earlier.size.total * (1 - _WOBBLE)


def climbs(points: list[Point], pace: Pace) -> list[Climb]:
    """Split where it gave back half of its gain. The last has no points if that was after the last census."""
    found = [Climb(points[:1])]
    for (before, earlier), (step, reading) in pairwise(points):
        halfway = (found[-1].first.size.total + earlier.size.total) / 2
        fell = reading.size.total < min(halfway, earlier.size.total) and not _only_wobbles(earlier, reading)
        restarted = (
            reading.items == earlier.items and 0 < reading.size.nodes < earlier.size.nodes * _RESTARTED
        )
        released = any(before < release.step <= step for release in pace.releases)
        # A list may copy all its members at each step, and still never be emptied. Graphs cannot be copied.
        is_followed = pace.length is not None and (not pace.releases or before > pace.first_rise[0] > 0)
        is_renewed = reading.fresh and (reading.size.nodes > 0 or not is_followed)
        if fell or restarted or released or is_renewed:
            found.append(Climb([]))
        found[-1].points.append((step, reading))
    if pace.releases and pace.releases[-1].step > points[-1][0]:
        found.append(Climb([]))
    return found
