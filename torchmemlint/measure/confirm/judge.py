"""From a gauge's readings to a verdict, by four figures: a slope, the peak, time, and whether it raises."""

from __future__ import annotations

import os
import statistics
from dataclasses import replace

from torchmemlint.measure.confirm.claims import GRAPH
from torchmemlint.measure.confirm.records import Evidence, Record, median_slope
from torchmemlint.measure.confirm.results import Judgement, Rate
from torchmemlint.measure.confirm.slopes import judge_slope, leak_in, payload, why_flat
from torchmemlint.measure.units import duration, size
from torchmemlint.runtime.census.sizes import Size
from torchmemlint.runtime.confirm.plan import FEWEST_READINGS, Condition, Cost, Site
from torchmemlint.source.disk import relative_path

# Less time than this is lost in the cost of measuring it, or does not matter.
_LEAST_SECONDS, _LEAST_SHARE_OF_A_STEP = 20e-6, 0.005
# An allocator that reuses the blocks of a growing tensor reserves at most the old one and the new.
_BLOCKS_OF_A_COPY = 2
_TO_THE_END = "only --run with enough --steps for the program to end can tell"
_STOPPED = "This holds for the first {} steps; a warm-up in an installed package may end later."


def judge(evidence: Evidence) -> Judgement:
    """A backward pass justifies only the graphs of the caller that runs it."""
    found, unused = _of_all_readings(evidence), evidence.record.without_a_use
    if found.confirms or unused is None or len(unused.readings) < evidence.claim.fewest_readings:
        return found
    other = _of_all_readings(replace(evidence, record=unused))
    if other.verdict == "none":
        return found
    return replace(other, reason=f"for a caller whose graphs no backward pass uses, {other.reason}")


def _of_all_readings(evidence: Evidence) -> Judgement:
    record, claim = evidence.record, evidence.claim
    count, needed = len(record.readings), claim.fewest_readings
    if record.doubt:
        return Judgement("inconclusive", record.doubt)
    if claim.gauge == "duration" and evidence.is_simulated:
        return Judgement("inconclusive", "a simulated GPU cannot show time")
    if evidence.needs_gpu and not evidence.on_gpu:
        if claim.time and count >= needed and _is_flat(evidence):
            return Judgement("inconclusive", "no growth; only a GPU can show the time", evidence.zero)
        return Judgement("inconclusive", "only a GPU can show this")
    measured = _measured(evidence) if count >= needed else None
    if found := _raised(evidence, measured) or measured:
        return found
    if not record.ran:
        return Judgement("inconclusive", "the line never ran")
    if not count:
        return Judgement("inconclusive", "the line ran, but gave nothing to measure")
    return Judgement("inconclusive", f"the line ran in only {count} of the {needed} steps needed")


def unless_early(refutation: Judgement, site: Site, record: Record) -> Judgement:
    """A run that was cut short refutes nothing while a condition that feeds the line has yet to turn."""
    # One that has been evaluated is the likelier cause.
    for number, condition in sorted(enumerate(site.conditions), key=lambda it: not record.has_seen(it[0])):
        if doubt := _awaited(number, condition, site, record):
            return Judgement("inconclusive", f"{refutation.reason} so far, but {doubt}")
    return replace(refutation, assumptions=(*refutation.assumptions, _STOPPED.format(record.last_step)))


def _awaited(number: int, condition: Condition, site: Site, record: Record) -> str | None:
    def has_lasted(outcome: bool) -> bool:
        step = record.outcomes.get((number, outcome))
        return step is not None and (not step or step <= record.last_step - FEWEST_READINGS)

    code = _quoted(condition, site)
    match condition.kind:
        case "unread":
            return f"{condition.text} may bear on it; {_TO_THE_END}"
        case "hidden":
            return f"{code} may give something else later; {_TO_THE_END}"
        case "schedule" if record.has_seen(number) and not has_lasted(True):
            return f"a later item of {code} may give it something else; raise --steps"
        # A snippet tries each caller, and tells of none.
        case "caller" if record.callers and record.callers.isdisjoint(_lines(condition)):
            return f"the call at {_place(condition)} has yet to reach it; {_TO_THE_END}"
    for outcome in condition.awaited:
        if not has_lasted(outcome):
            state = "had only just become" if (number, outcome) in record.outcomes else "was not seen to be"
            return f"{code} bears on it and {state} {str(outcome).lower()}; raise --steps"
    return None


def unless_a_use_is_due(growth: Judgement, site: Site, record: Record) -> Judgement:
    """Graphs that pile up in a run that was cut short may be waiting for their backward pass."""
    has_been_used = record.used_at is not None and not record.idle_callers
    if growth.verdict != "grows" or not growth.nodes_per_step or has_been_used:
        return growth
    for number, condition in enumerate(site.conditions):
        if condition.kind == "use" and not record.has_seen(number):
            doubt = f"{_quoted(condition, site)} may use it, and has yet to run; raise --steps"
            return Judgement(
                "inconclusive", f"{growth.reason}, but {doubt}", curve=growth.curve, awaits_a_use=True
            )
    return growth


def _quoted(condition: Condition, site: Site) -> str:
    return f"`{condition.text}`" + ("" if condition.path == site.path else f" at {_place(condition)}")


def _place(condition: Condition) -> str:
    return f"{relative_path(condition.path)}:{condition.extent[0]}"


def _lines(condition: Condition) -> list[tuple[str, int]]:
    first, _, last, _ = condition.extent
    return [(os.path.realpath(condition.path), line) for line in range(first, last + 1)]


def _measured(evidence: Evidence) -> Judgement:
    """The first figure that confirms, or else one that is in doubt."""
    if refutation := evidence.record.last.refutation:
        return Judgement("none", refutation, evidence.zero, peak_bytes=0)
    slopes = [judge_slope(slope, evidence) for slope in evidence.claim.slopes]
    found = [it for it in (*slopes, _peak(evidence), _time(evidence)) if it]
    return min(found, key=lambda it: not it.confirms) if found else _absent(evidence)


def _is_flat(evidence: Evidence) -> bool:
    return leak_in(evidence, lambda cost: cost.held) is None


def _peak(evidence: Evidence) -> Judgement | None:
    record, claim = evidence.record, evidence.claim
    most = max(cost.peak for *_, cost in record.readings)
    least = evidence.layer_limit if claim.gauge == "weights" else 1
    if not claim.peak or most < least or record.used_at is not None:
        return None
    reason = _with_remark(evidence.worded(claim.peak, size(most)), record)
    curve = evidence.curve(lambda cost: Size(host=max(cost.peak, cost.held.data)))
    found = Judgement("peak", reason, evidence.zero, peak_bytes=most, curve=curve)
    return _of_copies(found, evidence) if claim.is_of_a_holder else found


def _of_copies(found: Judgement, evidence: Evidence) -> Judgement | None:
    # Any tensor may be replaced by a larger one now and then.
    if not leak_in(evidence, lambda cost: Size(host=cost.peak)):
        return None
    found = replace(found, payload=payload(evidence))
    reserved, allocated = (median_slope(evidence.record.counter(key)) or 0 for key in ("reserved", "device"))
    if not reserved > _BLOCKS_OF_A_COPY * allocated > 0:
        return found
    reason = f"{found.reason}; the allocator cannot reuse the old blocks, and keeps them reserved"
    return replace(found, verdict="grows", reason=reason, excess=Rate(reserved - allocated, 0))


def _time(evidence: Evidence) -> Judgement | None:
    record, claim = evidence.record, evidence.claim
    if not claim.time:
        return None
    curve = tuple((step, cost.seconds) for step, cost in record.costs.items())
    seconds, step = statistics.median(value for _, value in curve), record.usage().seconds_per_step or 0
    reason = evidence.worded(claim.time, f"{duration(seconds)} of a step's {duration(step)}")
    excess = evidence.zero if _is_flat(evidence) else Rate()
    found = Judgement("time", reason, excess, seconds=seconds, curve=curve, unit="seconds")
    # A call that does nothing is timed too, but a statement that builds nothing is not.
    least = max(_LEAST_SECONDS, _LEAST_SHARE_OF_A_STEP * step) if claim.gauge == "duration" else 0
    return found if seconds > least else replace(found, verdict="none", reason=claim.absent)


def _absent(evidence: Evidence) -> Judgement:
    record, claim = evidence.record, evidence.claim
    found = Judgement("none", evidence.worded(claim.absent), evidence.zero, peak_bytes=0)
    for slope in claim.slopes[:1]:
        reason = why_flat(slope, evidence) or found.reason
        found = replace(found, reason=reason, curve=evidence.curve(slope.excess))
    if claim.is_of_a_holder:
        found = _with_what_it_collects(found, evidence)
    elif record.used_at is not None:
        found = replace(found, reason="a backward pass uses the graph")
    reason = _with_remark(found.reason, record)
    if record.last.doubt and not found.collected:
        return Judgement("inconclusive", f"{reason}, but {record.last.doubt}", curve=found.curve)
    return replace(found, reason=reason)


def _with_what_it_collects(found: Judgement, evidence: Evidence) -> Judgement:
    """The absence of an excess is no all-clear while the holder keeps growing."""
    nodes = 0 if GRAPH in evidence.claim.slopes else None
    found = replace(found, payload=payload(evidence), nodes_per_step=nodes)
    if not (growth := leak_in(evidence, _everything)):
        return found
    rate, rest = evidence.rate(growth.rate), found.reason.replace(evidence.holder, "it")
    reason = f"{evidence.holder} grows by {size(rate.total)} a step, but {rest}"
    return replace(found, reason=reason, collected=rate, curve=evidence.curve(_everything))


def _everything(cost: Cost) -> Size:
    return cost.held.plus(cost.graph)


def _with_remark(reason: str, record: Record) -> str:
    return f"{reason}, {remark}" if (remark := record.last.remark) else reason


def _raised(evidence: Evidence, measured: Judgement | None) -> Judgement | None:
    """An error is evidence against the line only if the line's own readings point to it."""
    record = evidence.record
    if not (raised := record.raised):
        return None
    when = f"step {raised['step']}" if raised["step"] else "it"
    error = f"{when} raised {raised['message']}"
    if raised["cause"] == "backward":
        if not (record.readings and record.last.feeds):
            return None
        reason = f"backward() reached an earlier step's graph through {evidence.holder}, and {error}"
        return Judgement("raises", reason, curve=measured.curve if measured else ())
    if measured and measured.confirms:
        return replace(measured, verdict="raises", reason=f"{measured.reason}; {error}")
    saved = [cost.graph.data for *_, cost in record.readings]
    was_growing = not measured and len(saved) > 1 and saved[-1] > saved[0]
    if was_growing or (raised["here"] and evidence.claim.fewest_readings == 1):
        return Judgement("raises", error)
    return None
