"""Whether a part of what a line keeps grows. That is for the judge of `watch` to say."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from torchmemlint.measure.confirm.claims import GRAPH, VIEWS, Slope
from torchmemlint.measure.confirm.records import Evidence, Record
from torchmemlint.measure.confirm.results import Judgement, Rate
from torchmemlint.measure.units import rounded, size
from torchmemlint.measure.watch.climbs import Climb, climbs
from torchmemlint.measure.watch.verdicts import Growth, Setting, judge
from torchmemlint.runtime.census.sizes import Size
from torchmemlint.runtime.confirm.plan import FEWEST_READINGS, Cost
from torchmemlint.runtime.watch.leaks.series import Pace, Series

# One holder is read exactly, and a toy's sizes are not the real program's, so any growth counts.
_ANY_GROWTH = Setting(least=1, work={}, rooms={"cpu": None}, least_gain=0)
# The first of so many parts of the steps.
_WARM_UP = 4
_COPIED_FROM_A_GPU = "From a GPU, `.cpu()` copies a slice and lets its tensor go; here it copies nothing."


def _growth(record: Record, part: Callable[[Cost], Size]) -> Growth | None:
    series = Series(("", ""), record.points(part), is_traced=True, used_at=record.used_at)
    growth = judge(series, _ANY_GROWTH)
    # `watch` waits for some quiet steps, since it does not see each one.
    if growth and growth.verdict == "leak" and not growth.reason and _stands_still(growth.climb):
        return replace(growth, verdict="doubt")
    return growth


def _stands_still(climb: Climb) -> bool:
    """For longer than it ever did while it rose."""
    changes = [b[0] for a, b in pairwise(climb.points) if a[1].size != b[1].size]
    pauses = (b - a for a, b in pairwise([climb.points[0][0], *changes]))
    return climb.points[-1][0] - changes[-1] > max(pauses)


def leak_in(evidence: Evidence, part: Callable[[Cost], Size]) -> Growth | None:
    record = evidence.record
    # A jump in the first steps may dwarf all that follows.
    stretches = [record, replace(record, readings=record.readings[len(record.readings) // _WARM_UP :])]
    # A holder that is reset for each epoch still grows through the whole of it.
    if evidence.claim.is_of_a_holder and record.used_at is None:
        stretches.append(max(record.laps, key=lambda lap: len(lap.readings)))
    growths = (_growth(stretch, part) for stretch in stretches)
    return next((growth for growth in growths if growth and growth.verdict == "leak"), None)


def payload(evidence: Evidence, slope: Slope = GRAPH) -> Rate:
    """The values that a holder is given, as far as its tensors show them and they are not the excess."""

    def shown(cost: Cost) -> Size:
        excess = cost.out_of_view if slope is GRAPH else slope.excess(cost)
        return Size(max(cost.held.device - excess.device, 0), max(cost.held.host - excess.host, 0))

    if not evidence.claim.is_of_a_holder:
        return Rate()
    growth = leak_in(evidence, shown)
    return evidence.rate(growth.rate if growth else Size())


def judge_slope(slope: Slope, evidence: Evidence) -> Judgement | None:
    """None if it does not grow."""
    record, curve = evidence.record, evidence.curve(slope.excess)
    if slope is GRAPH and not record.last.feeds:
        return None
    subject = evidence.worded(slope.subject)
    growth = leak_in(evidence, slope.excess)
    if growth is None:
        doubt = _doubt(record, slope)
        return Judgement("inconclusive", f"{subject} {doubt}", curve=curve) if doubt else None
    excess, span = evidence.rate(growth.rate), _span(growth, record)
    reason = f"{subject} grows by {size(excess.total)} a step, {span}"
    found = Judgement("grows", reason, excess, payload(evidence, slope), curve=curve)
    found = replace(found, peak_bytes=record.last.peak or None)
    if slope is VIEWS:
        found = replace(found, assumptions=() if evidence.on_gpu else (_COPIED_FROM_A_GPU,))
        return found if excess.total >= found.payload.total else None
    if slope is GRAPH:
        nodes, saved = growth.rate.nodes, growth.rate.data
        tensors = f", with {size(saved)} of saved tensors" if saved >= 1 else " and no tensors"
        reason = f"{subject} gains {rounded(nodes)} nodes a step{tensors}, {span}"
        found = replace(found, reason=reason, nodes_per_step=nodes)
        # Ever larger batches have ever larger graphs, but of as many nodes.
        return found if growth.kind == "graphs" else None
    return found


def _span(growth: Growth, record: Record) -> str:
    span = f"over {len(growth.climb.points)} steps"
    if len(record.laps) > 1 and len(growth.climb.points) <= max(len(lap.readings) for lap in record.laps):
        return f"{span} until the loop ends"
    return f"{span} until it is dropped" if growth.reason == "released" else span


def _doubt(record: Record, slope: Slope) -> str | None:
    growth = _growth(record, slope.excess)
    if growth and growth.is_worth_a_doubt and (slope is not GRAPH or growth.kind == "graphs"):
        return f"has gained {size(growth.climb.gain.total)}; raise --steps to see whether that goes on"
    laps = [[cost.graph.nodes for *_, cost in lap.readings] for lap in record.laps]
    are_short_climbs = all(1 < len(lap) < FEWEST_READINGS and lap == sorted(set(lap)) for lap in laps)
    if slope is GRAPH and record.used_at is None and len(laps) > 1 and are_short_climbs:
        return "grows, but the loop ends after too few steps to show a trend"
    return None


def why_flat(slope: Slope, evidence: Evidence) -> str | None:
    """None if there is nothing to grow."""
    record, subject = evidence.record, evidence.worded(slope.subject)
    points, is_used = record.points(slope.excess), record.used_at is not None
    if slope is VIEWS and record.last.is_shared_out:
        return "other slices that are kept show the rest of each tensor"
    if slope is VIEWS or not any(reading.size.total for _, reading in points):
        return None
    if slope is GRAPH and not record.last.feeds and leak_in(evidence, slope.excess):
        return evidence.worded("this line adds no graph, though {holder} gains one from another")
    starts = [climb.points[0][0] for climb in climbs(points, Pace())]
    periods = [b - a for a, b in pairwise(starts)]
    if periods and (period := round(statistics.median(periods))) > 1:
        return f"{subject} is {'used by backward() and ' if is_used else ''}released every {period} steps"
    if is_used:
        return f"a later backward() uses {subject}"
    if not periods and points[-1][1].size.total > points[1][1].size.total:
        return f"{subject} levels off"
    return f"{subject} does not grow"
