"""Says of one holder whether it leaks."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import pairwise

from torchmemlint.measure.watch.climbs import WARM_UP, Climb, climbs, floors
from torchmemlint.runtime.census.sizes import FEWEST_SAMPLED, GARBAGE, Size
from torchmemlint.runtime.watch.leaks.series import (
    Pace,
    Reading,
    Series,
    beyond_metrics,
    gains_items,
    is_hooks,
)

# A batch of random size sets four records in a row about once in a hundred; two make a doubt.
_RISES, _RISES_OF_A_DOUBT = 4, 2
# A few steps at the default limit.
_LEAST_GAIN = 8_000
# Graphs that no backward pass uses are a leak even if they are dropped now and then, once they pile up for
# more steps than a logging interval has, or to more than graphs without activations take.
_LONG_WAIT, _MANY_ACTIVATIONS = 16, 1_000_000
# Any program leaves small cycles, which the collector frees within a few steps.
_MUCH_GARBAGE, _LONG_WAIT_FOR_THE_COLLECTOR = 2_000_000, 8
# On the host, garbage that does get collected matters from a tenth of what importing torch takes.
_MUCH_COLLECTED_GARBAGE = 32_000_000
# Epochs and episodes vary in length: by the first factor, or by the second once there have been several.
_OUTGROWN, _OUTGROWN_AFTER_SEVERAL, _SEVERAL = 2, 4, 3
# One that was emptied only once or twice, and is fuller than then by this factor, may never be again.
_OVERDUE = 1.25
# A tensor that is back at this share of its top has no floor that could hide a leak.
_NEARLY_EMPTY = 0.25
# A holder follows the batch if, over the later steps, it gains at most this many times the batch's share.
_IN_STEP_WITH_THE_BATCH = 1.5
_FEWEST_NODES = 3
# A size or a rate is scaled from one part of a holder only if that has this share of the bytes.
_NEARLY_ALL = 0.9
# Where new queues keep coming, their mean fill varies by less than this factor.
_FULLER = 1.2


@dataclass(frozen=True)
class Setting:
    """What a verdict needs to know of the loop."""

    least: float
    # The elements that went into the model, by step.
    work: dict[int, int]
    # The bytes that are still free, by device.
    rooms: dict[str, int | None]
    # Whether the steps are model calls with no backward pass.
    may_generate: bool = False
    # Whether it is one pass over a loader with no backward pass, and has ended.
    is_one_pass: bool = False
    # Less than this in all leaves a doubt.
    least_gain: float = _LEAST_GAIN


@dataclass(frozen=True)
class Growth:
    series: Series
    climb: Climb
    # "leak", "bounded", "doubt", or "harmless" for what is not worth a word.
    verdict: str = "leak"
    # Why it is bounded: "capacity", "members", "levelled", "released", "sequence" or "pass". A leak may
    # have one too.
    reason: str | None = None

    @property
    def rate(self) -> Size:
        climb, pace = self.climb, self.series.pace
        is_rare = pace.rises >= 2 and pace.gap > 2 and not pace.releases
        if not is_rare or not pace.length or climb.items_gained <= 0:
            return climb.rate
        # Of so many containers, only a sample's length is seen.
        if climb.last.objects > FEWEST_SAMPLED:
            return climb.rate
        # What its members gain themselves does not come at the pace of new ones.
        if climb.gain_of_members > climb.gain.total * (1 - _NEARLY_ALL):
            return climb.rate
        # Censuses fall anywhere between its rare jumps, but its length was seen at each of them.
        step, length = pace.first_rise
        return climb.gain.times((pace.length - length) / (pace.last_rise - step) / climb.items_gained)

    @property
    def gains_items(self) -> bool:
        return gains_items(self.climb.points)

    @property
    def is_replaced(self) -> bool:
        """Whether it has as many tensors as before, and they are larger."""
        gain = self.climb.gain
        return gain.tensors < 1 and gain.nodes < 1 and gain.host + gain.device > gain.total / 2

    @property
    def kind(self) -> str:
        rate = self.rate
        if self.series.path[0] == GARBAGE:
            return "cycles"
        if is_hooks(self.series.path, self.series.classes):
            return "hooks"
        if rate.nodes * self.climb.span >= _FEWEST_NODES:
            return "graphs"
        tensors = rate.host + rate.device + rate.bookkeeping
        return max((tensors, "tensors"), (rate.arrays, "arrays"), (rate.objects, "objects"))[1]

    @property
    def is_wasted(self) -> bool:
        return self.kind == "graphs" and self.series.used_at is None

    @property
    def awaits_its_release(self) -> bool:
        """Graphs that a backward pass uses are dropped after it, or else they pile up for good."""
        used_at = self.series.used_at
        if used_at is None or self.kind != "graphs":
            return False
        return used_at < self.climb.points[0][0] or self.climb.since(used_at).rises < _RISES

    @property
    def has_risen(self) -> bool:
        """Often enough that it is no chance. Each new member is a rise, though no census saw it alone."""
        climb = self.climb
        return climb.rises + (climb.items_gained >= _RISES) >= _RISES

    @property
    def is_worth_a_doubt(self) -> bool:
        """Two ever larger tensors in a row are common, and two more members of a container are not."""
        has_gained = self.climb.items_gained >= _RISES_OF_A_DOUBT or self.kind == "graphs" or self.has_risen
        is_much = self.climb.gain.total >= _LEAST_GAIN or (self.kind == "hooks" and self.has_risen)
        is_much = is_much or self.is_wasted
        return self.verdict == "doubt" and has_gained and is_much

    @property
    def is_full(self) -> bool:
        last = self.climb.last
        return last.is_limited and last.filled >= last.limit

    @property
    def final_size(self) -> Size | None:
        last, pace = self.climb.last, self.series.pace
        if self.reason == "capacity":
            return last.size.times(last.limit / max(last.filled, 1))
        if self.reason == "members":
            return last.size.plus(self.climb.gain.times(last.unset / self.climb.items_gained))
        if self.reason is None:
            return None
        # Its length was seen at more steps than its size.
        longest = max([pace.length or 0, *(release.length_before for release in pace.releases)])
        return last.size.times(max(longest / last.items, 1) if self.gains_items and last.items else 1)

    def allowance(self, step: float) -> float:
        """What its verdict lets the counters gain from this step on."""
        has_ended = self.reason == "levelled" or self.is_full
        return max((self.climb.since(step) if has_ended else self.climb).gain.total, 0)

    @property
    def is_excused(self) -> bool:
        return self.verdict in ("bounded", "harmless")

    @property
    def is_reported(self) -> bool:
        """As a leak, or as a doubt."""
        return self.verdict == "leak" or self.is_worth_a_doubt

    def fits(self, rooms: dict[str, int | None]) -> bool | None:
        more = (self.final_size or self.climb.last.size).minus(self.climb.last.size)
        needs = ((more.device, rooms.get(self.series.device or "")), (more.total - more.device, rooms["cpu"]))
        known = [need <= room for need, room in needs if room is not None]
        return all(known) if known else None


def judge(series: Series, setting: Setting) -> Growth | None:
    """None leaves its bytes in the books, where they count if their floor rises."""
    *released, current = climbs(series.points, series.pace)
    # Later censuses are too far apart to follow a short climb.
    seen = [climb for climb in (*released, current) if climb.points]
    longest = Growth(series, max(seen, key=lambda climb: (min(climb.rises, _RISES), climb.gain.total)))
    if series.path[0] == GARBAGE:
        return _garbage(longest, bool(released))
    if released and (
        _keeps_more_each_time(series.pace) or _has_a_rising_floor(series, released[0], setting.least)
    ):
        return Growth(series, Climb(series.points).floor())
    if not released:
        growth = Growth(series, current)
        return _by_the_limits_below(growth, setting) or _unreleased(growth, setting)
    is_new = len(released) < _SEVERAL
    if _outgrows(current, released, series.pace, _OUTGROWN if is_new else _OUTGROWN_AFTER_SEVERAL):
        return _unreleased(Growth(series, current), setting)
    restarts = not is_new and seen[-1].first.size.total < longest.climb.top * _NEARLY_EMPTY
    found = _released(longest, setting, restarts)
    # Only its length tells how full a container was when it was emptied. One tensor's falls may be noise.
    may_go_on = longest.is_replaced or (is_new and series.pace.releases)
    is_overdue = may_go_on and _outgrows(current, released, series.pace, _OVERDUE)
    if is_overdue and found and found.verdict == "bounded":
        return Growth(series, current, "doubt")
    return found


def _garbage(growth: Growth, was_collected: bool) -> Growth | None:
    climb = growth.climb
    if climb.top < _MUCH_GARBAGE or climb.rises < _RISES - 1 or climb.span < _LONG_WAIT_FOR_THE_COLLECTOR:
        return replace(growth, verdict="harmless") if was_collected else None
    is_much = climb.top >= _MUCH_COLLECTED_GARBAGE or climb.gain.device >= _MUCH_GARBAGE
    if not was_collected:
        # The rest waits for a full collection, and it is not known yet how long.
        return (
            replace(growth, verdict="doubt") if growth.series.is_partly_collected and not is_much else growth
        )
    return replace(growth, verdict="leak" if is_much else "bounded", reason="released")


def _released(growth: Growth, setting: Setting, restarts: bool) -> Growth | None:
    growth, climb = replace(growth, reason="released"), growth.climb
    # One tensor may be smaller by chance. One that rises for long, and often starts anew, is emptied.
    may_be_chance = growth.is_replaced and not (restarts and climb.rises > _RISES)
    if may_be_chance or not growth.has_risen or not _matters(growth, setting.least):
        return replace(growth, verdict="harmless") if growth.series.pace.releases else None
    if _wastes_much(growth) and not climb.has_slowed(Pace()):
        return growth
    return replace(growth, verdict="bounded" if climb.span >= _LONG_WAIT else "harmless")


def _unreleased(growth: Growth, setting: Setting) -> Growth | None:
    series, climb = growth.series, growth.climb
    if climb.rises < _RISES_OF_A_DOUBT:
        return None
    # No program means to keep ever more graphs, however slowly they come.
    least = 0 if growth.kind in ("graphs", "hooks") else setting.least
    if growth.kind != "hooks" and growth.rate.total < least:
        return None
    if not _matters(growth, least) or follows_the_batch(growth, setting.work):
        return replace(growth, verdict="harmless")
    if growth.is_replaced and climb.falls:
        return None
    if reason := _bound(growth, setting):
        return _by_its_members(growth, setting) or _bounded(replace(growth, reason=reason), setting)
    # Graphs that nothing uses are a fault even if no more of them come.
    if climb.has_paused(series.pace) and not growth.is_wasted:
        return _by_its_members(growth, setting) or replace(growth, verdict="doubt")
    # A tensor may be larger only because a sequence is, which tracing tells.
    awaits_tracing = growth.is_replaced and not series.is_traced and climb.rises < 2 * _RISES
    is_small = climb.gain.total < setting.least_gain and growth.kind != "hooks"
    if not growth.has_risen or awaits_tracing or is_small or _may_be_a_mask(growth, setting.work):
        return replace(growth, verdict="doubt")
    if _may_be_a_limits(growth) and not growth.is_wasted:
        return replace(growth, verdict="doubt")
    return growth


def _by_the_limits_below(growth: Growth, setting: Setting) -> Growth | None:
    """A dict of bounded queues is one such queue, once it gains no more of them."""
    late = growth.climb.after(0.5)
    first, last = late.first, late.last
    if last.limit or not first.limit_below or last.bytes_below_limits < last.size.total * _NEARLY_ALL:
        return None
    beside_them = late.gain.total - (last.bytes_below_limits - first.bytes_below_limits)
    if abs(beside_them) >= max(setting.least, 1) * late.span:
        return None
    if first.limit_below == last.limit_below:
        points = [
            (step, _as_one_queue(it))
            for step, it in growth.climb.points
            if it.limit_below == last.limit_below
        ]
        return _unreleased(Growth(replace(growth.series, pace=Pace()), Climb(points)), setting)
    # While they fill faster than new ones come, its growth says little of where it will end.
    is_filling = last.filled_below / last.limit_below > _FULLER * first.filled_below / first.limit_below
    found = _unreleased(growth, setting)
    if found and found.verdict == "leak" and is_filling and not found.is_wasted:
        return replace(found, verdict="doubt")
    return found


def _as_one_queue(reading: Reading) -> Reading:
    filled = reading.filled_below
    return reading._replace(
        items=filled, filled=filled, limit=reading.limit_below, unlimited=reading.unlimited_below
    )


def _may_be_a_limits(growth: Growth) -> bool:
    """Whether bounded containers are filling, beside others whose bytes cannot be told from theirs."""
    late = growth.climb.after(0.5)
    if not late.last.unlimited or late.last.unlimited > late.first.unlimited:
        return False
    return len({reading.filled for _, reading in late.points}) > 1


def _bound(growth: Growth, setting: Setting) -> str | None:
    series, climb = growth.series, growth.climb
    # A list that begins with None has no slots set aside if it gets longer.
    limits = {round(reading.limit / max(reading.objects, 1)) for _, reading in climb.points if reading.limit}
    outlasts_its_limit = growth.is_wasted or series.is_linked
    is_limited = climb.last.is_limited and len(limits) == 1
    if is_limited and (growth.is_full or not outlasts_its_limit):
        return "capacity"
    if _fills_in_its_members(growth):
        return "members"
    if growth.awaits_its_release:
        return "released"
    if climb.has_stopped(series.pace) or climb.has_slowed(series.pace):
        return "levelled"
    if setting.is_one_pass and growth.kind not in ("graphs", "hooks"):
        return "pass"
    if setting.may_generate and growth.is_replaced and series.consumer:
        return "sequence"
    return None


def _by_its_members(growth: Growth, setting: Setting) -> Growth | None:
    """A container that gains no more members still leaks if they grow, as the links of one chain do."""
    is_bounded_by_length = growth.gains_items or growth.climb.last.limit
    if not is_bounded_by_length or len(growth.climb.steps_at_its_length) == 1:
        return None
    if len(growth.climb.steps_at_its_length) <= _RISES_OF_A_DOUBT:
        return replace(growth, verdict="doubt") if growth.climb.once_full().outgrows_its_wobble else None
    rest = Climb([(step, it._replace(limit=0)) for step, it in growth.climb.once_full().points])
    if rest.gain.total <= 0 or (rest.falls and not rest.outgrows_its_wobble):
        return None
    found = _unreleased(Growth(replace(growth.series, pace=Pace()), rest.floor()), setting)
    if not found or found.verdict == "harmless":
        return None
    if found.is_reported:
        return found
    return replace(growth, verdict="doubt") if rest.after(WARM_UP).outgrows_its_wobble else None


def _fills_in_its_members(growth: Growth) -> bool:
    """Each of a fixed set of objects notes something once, as a `Path` does its text. Data is not excused."""
    readings = [reading for _, reading in growth.climb.points if reading.unset]
    if growth.kind != "objects" or not growth.gains_items or not growth.climb.last.unset:
        return False
    return readings[-1].unset < readings[0].unset and readings[-1].objects == readings[0].objects


def _bounded(growth: Growth, setting: Setting) -> Growth | None:
    series, climb = growth.series, growth.climb
    if growth.fits(setting.rooms) is False:
        return growth if growth.has_risen else replace(growth, verdict="doubt")
    if growth.reason == "levelled":
        rising = replace(growth, climb=climb.rising())
        if not growth.gains_items and rising.has_risen and _wastes_much(rising):
            return rising
        # The pace of the whole run is not that of its end.
        recent = Growth(replace(series, pace=Pace()), climb.recent(series.pace), "doubt")
        if not climb.has_stopped(series.pace) and recent.is_worth_a_doubt and _matters(recent, setting.least):
            return _slower(growth)
    # What only the program reads may as well be results that it sums up.
    if growth.reason == "sequence" and series.consumer != "model":
        return replace(growth, verdict="doubt")
    return replace(growth, verdict="bounded") if growth.has_risen or growth.reason == "capacity" else None


def _slower(growth: Growth) -> Growth:
    """Slowing down proves no bound. It leaks if its last rises have kept one pace."""
    tail = Growth(growth.series, Climb(growth.climb.points[-_RISES - 1 :]))
    rates = [Climb(list(pair)).mean_rate.total for pair in pairwise(tail.climb.points)]
    if tail.has_risen and min(rates) > max(rates) / _OUTGROWN:
        return tail
    return replace(growth, verdict="doubt")


def _wastes_much(growth: Growth) -> bool:
    is_much = growth.climb.span >= _LONG_WAIT or growth.climb.gain.total >= _MANY_ACTIVATIONS
    return growth.is_wasted and is_much and not growth.is_full


def _matters(growth: Growth, least: float) -> bool:
    if growth.kind == "hooks":
        return growth.climb.items_gained >= _RISES_OF_A_DOUBT
    return beyond_metrics(growth.rate) >= max(least, 1)


def follows_the_batch(growth: Growth, work: dict[int, int]) -> bool:
    """As an output does when batches are sorted by length, or an episode when the agent gets better."""
    late = growth.climb.after(0.5)
    risen = [b for (_, a), (_, b) in pairwise(late.points) if b.size.total > a.size.total]
    is_made_anew = growth.is_replaced or all(reading.fresh for reading in risen)
    before, after = work.get(late.points[0][0], 0), work.get(late.points[-1][0], 0)
    if not is_made_anew or not 0 < before < after:
        return False
    return late.gain.total <= late.first.size.total * (after / before - 1) * _IN_STEP_WITH_THE_BATCH


def _may_be_a_mask(growth: Growth, work: dict[int, int]) -> bool:
    """That grows as the square of ever longer batches. So does a tensor to which each of them is joined."""
    late = Climb(growth.climb.points[-_RISES:])
    sizes = [work.get(step, 0) for step, _ in late.points]
    if not growth.is_replaced or not all(0 < a < b for a, b in pairwise(sizes)):
        return False
    share = (sizes[-1] / sizes[0]) ** 2 - 1
    return late.gain.total <= late.first.size.total * share * _IN_STEP_WITH_THE_BATCH


def goes_on(series: Series) -> Growth | None:
    """What it has gained, if it was still rising when last seen, at whatever rate."""
    *released, climb = climbs(series.points, series.pace)
    if released or climb.last.is_limited or climb.has_stopped(series.pace) or climb.has_slowed(series.pace):
        return None
    return Growth(series, climb)


def _keeps_more_each_time(pace: Pace) -> bool:
    left = [release.length_after for release in pace.releases]
    return len(left) > _RISES and all(a < b for a, b in pairwise(left))


def _has_a_rising_floor(series: Series, first: Climb, least: float) -> bool:
    """Whether it is only ever partly emptied, and by now keeps more than it once had at its fullest."""
    was_emptied = any(not release.length_after for release in series.pace.releases)
    if was_emptied or any(reading.fresh for _, reading in series.points):
        return False
    whole = Climb(series.points)
    is_level = whole.has_stopped(series.pace) and not whole.once_full().outgrows_its_wobble
    if is_level or whole.mean_rate.total < least:
        return False
    lows = floors([reading.size.total for _, reading in series.points], _RISES)
    return bool(lows) and all(a < b for a, b in pairwise(lows)) and lows[-2] > first.top


def _outgrows(current: Climb, released: list[Climb], pace: Pace, factor: float) -> bool:
    """Whether it has gone far beyond where it used to be emptied."""
    if not current.points:
        return False
    longest = max((release.length_before for release in pace.releases), default=0)
    is_higher = current.top > factor * max(climb.top for climb in released)
    return is_higher and (not longest or current.last.items > factor * longest)
