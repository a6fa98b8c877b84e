"""The one judge: from the recording of a loop to its leaks, its bounded holders, and what is left over."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from torchmemlint.measure.events import Event
from torchmemlint.measure.watch import accounts
from torchmemlint.measure.watch.accounts import Remainder
from torchmemlint.measure.watch.verdicts import Growth, Setting, follows_the_batch, goes_on, judge
from torchmemlint.runtime.watch.leaks.series import Balance, Series, balance_from_json, beyond_metrics

# Fewer calls after the last step may be an evaluation that has no loader.
_LONG_INNER_LOOP = 50


@dataclass(frozen=True)
class Judgement:
    """The books are balanced only on request, as most judgements are soon replaced by a later one."""

    event: Event
    growths: list[Growth] = field(default_factory=list)
    # What graph nodes and tensors really take on the heap, relative to the census's estimate.
    scale: float = 1
    # What keeps growing and is no leak: it is too slow, a history of numbers, or follows the batch.
    slight: list[Growth] = field(default_factory=list)
    balances: list[Balance] = field(default_factory=list)

    @property
    def is_long_enough(self) -> bool:
        """Whether it had enough censuses to tell a leak."""
        return len(self.balances) > accounts.PARTS

    @property
    def _leaks(self) -> list[Growth]:
        return [it for it in self.growths if it.verdict == "leak"]

    @cached_property
    def remainders(self) -> list[Remainder]:
        own = (it for it in self.growths if it.series.shares_with is None)
        judged = [it.series for it in own if it.is_excused or it.is_reported]
        found = accounts.remainders(self.balances, judged, self.event["least"], bool(self._leaks))
        # What waits for the collector is seen only in part, and a leak needs no doubt beside it.
        if any(it.kind == "cycles" for it in self._leaks):
            found = [rest for rest in found if rest.kind != "native"]
        return [rest for rest in found if rest.is_certain or not self._leaks]

    @property
    def slight_remainder(self) -> float:
        """The bytes a step that no holder explains, if they are too few for a doubt."""
        if self.remainders or self._leaks:
            return 0
        series = (it.series for it in (*self.growths, *self.slight))
        named = {it.number: it for it in series if it.shares_with is None}
        return accounts.slight_remainder(self.balances, list(named.values()))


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
    growths += [growth for it in series if it.shares_with in leaks and (growth := goes_on(it))]
    told = {it.series.number for it in growths if it.is_reported or it.verdict == "bounded"}
    others = [it for it in series if it.number not in told and it.shares_with is None]
    others += map(Series.from_json, event["slow"])
    slight = [growth for it in others if (growth := _slight(it, setting))]
    found = Judgement(event, growths, scale, slight, balances)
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
