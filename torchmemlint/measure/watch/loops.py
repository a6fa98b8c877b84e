"""The one judge: from the recording of a loop to its leaks, its bounded holders, and what is left over."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from torchmemlint.measure.events import Event
from torchmemlint.measure.watch import accounts
from torchmemlint.measure.watch.accounts import Remainder
from torchmemlint.measure.watch.verdicts import Growth, Setting, follows_the_batch, goes_on, judge
from torchmemlint.runtime.watch.leaks.series import Series, balance_from_json, beyond_metrics

# Fewer calls after the last step may be an evaluation that has no loader.
_LONG_INNER_LOOP = 50


@dataclass(frozen=True)
class Judgement:
    event: Event
    # Whether it had enough censuses to tell a leak.
    is_long_enough: bool = False
    growths: list[Growth] = field(default_factory=list)
    remainders: list[Remainder] = field(default_factory=list)
    # What graph nodes and tensors really take on the heap, relative to the census's estimate.
    scale: float = 1
    # What keeps growing and is no leak: it is too slow, a history of numbers, or follows the batch.
    slight: list[Growth] = field(default_factory=list)
    # The bytes a step that no holder explains, if they are too few for a doubt.
    slight_remainder: float = 0


def judge_loop(event: Event) -> Judgement:
    balances = list(map(balance_from_json, event["balances"]))
    if not balances:
        return Judgement(event)
    scale = accounts.bookkeeping_scale(balances)
    balances, series = accounts.with_hidden_bytes(balances, list(map(Series.from_json, event["series"])))
    setting = Setting(
        least=event["least"],
        work={balance.step: balance.work for balance in balances},
        rooms=event["rooms"],
        may_generate=event["step_kind"] == "call" and not event["has_backward"],
        is_one_pass=event["passes"] == 1 and event["at_end_of_pass"] and not _trains(event),
    )
    growths = [growth for it in series if it.shares_with is None and (growth := judge(it, setting))]
    leaks = {growth.series.number for growth in growths if growth.verdict == "leak"}
    judged = [growth.series for growth in growths if growth.is_excused or growth.is_reported]
    remainders = accounts.remainders(balances, judged, setting.least, bool(leaks))
    # What waits for the collector is seen only in part, and a leak needs no doubt beside it.
    if any(growth.verdict == "leak" and growth.kind == "cycles" for growth in growths):
        remainders = [rest for rest in remainders if rest.kind != "native"]
    remainders = [rest for rest in remainders if rest.is_certain or not leaks]
    growths += [growth for it in series if it.shares_with in leaks and (growth := goes_on(it))]
    told = {it.series.number for it in growths if it.is_reported or it.verdict == "bounded"}
    others = [it for it in series if it.number not in told and it.shares_with is None]
    others += map(Series.from_json, event["slow"])
    slight = [growth for it in others if (growth := _slight(it, setting))]
    named = {it.series.number: it.series for it in (*growths, *slight) if it.series.shares_with is None}
    rest = 0 if remainders or leaks else accounts.slight_remainder(balances, list(named.values()))
    found = Judgement(event, len(balances) > accounts.PARTS, growths, remainders, scale, slight, rest)
    return found if _counts_in_full(event) else _only_graphs(found)


def _trains(event: Event) -> bool:
    return bool(event["has_backward"] or event["step_kind"] in ("optimizer", "marked"))


def _slight(series: Series, setting: Setting) -> Growth | None:
    growth = goes_on(series)
    # What each weight has only once is no growth.
    if not growth or not growth.has_risen or growth.rate.total < 1 or growth.rate.per_weight:
        return None
    if follows_the_batch(growth, setting.work):
        return replace(growth, reason="batch")
    is_history = beyond_metrics(growth.rate) < growth.rate.total / 2
    return replace(growth, reason="numbers" if is_history else "slow")


def _counts_in_full(event: Event) -> bool:
    if event["state"] == "replaced":
        return False
    if event["is_main"] or event["state"] == "cut short":
        return True
    is_one_pass = event["passes"] <= 1 and (event["at_end_of_pass"] or event["step_kind"] == "batch")
    return event["steps"] >= _LONG_INNER_LOOP and not (is_one_pass and not _cycles(event))


def _cycles(event: Event) -> bool:
    """Whether steps have come after the end of a pass."""
    return bool(event["passes"] and not event["at_end_of_pass"])


def _only_graphs(found: Judgement) -> Judgement:
    """What a loop collected may be what the next one needs, but not graphs that nothing went through."""
    graphs = [growth for growth in found.growths if growth.verdict == "leak" and growth.kind == "graphs"]
    return Judgement(found.event, growths=graphs, scale=found.scale)
