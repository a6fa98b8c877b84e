"""What a report of `watch` or `forecast` opens with: its verdict, and the one thing to do."""

from __future__ import annotations

from typing import NamedTuple

from torchmemlint.measure.forecast.results import Forecast
from torchmemlint.measure.units import size
from torchmemlint.measure.watch import limits
from torchmemlint.measure.watch.results import Remedy, Results
from torchmemlint.report.measure import forecast_words, peak_words, watch_words

_TONES = {"fits": "good", "does not fit": "bad", "unsure": "unsure"}


class Opening(NamedTuple):
    verdict: str
    # "good", "bad" or "unsure".
    tone: str
    details: list[str]
    to_do: str | None
    remedies: tuple[Remedy, ...]
    # Whether the peak is what is wrong.
    is_too_high: bool


def _likely_room(limit: int | None, forecast: Forecast | None) -> float:
    """A plan allows for any fragmentation. This is the peak that fits with as much as this run has."""
    if forecast and limit and limit == forecast.room_for_tensors:
        return forecast.allocated_bytes * forecast.capacity_bytes / forecast.most_needed_bytes
    return limit or 0


def _budget_met(results: Results, forecast: Forecast | None) -> str | None:
    """Only if that is certain: the whole run was seen, and its peak is exact."""
    limit, peak = results.advice.limit_bytes, results.peak
    if limit is None or results.program_status or results.out_of_memory or results.has_faults:
        return None
    if results.ending in ("running", "interrupt") or peak.bytes > limit:
        return None
    is_met = forecast.is_surely_within(limit) if forecast else peak.method == "traced"
    return (
        f"Within the limit: the peak is {size(peak.bytes)}, and {size(limit)} is allowed" if is_met else None
    )


def opening(results: Results, forecast: Forecast | None) -> Opening:
    limit, about_leaks = results.advice.limit_bytes, watch_words.verdict(results)
    is_over = limit is not None and results.peak.bytes > limit
    met = _budget_met(results, forecast)
    # A forecast's own verdict tells of its peak.
    unmet = limits.failure(results, results.max_growth, None if forecast else limit)
    details = [*forecast_words.details(forecast)] if forecast else []
    if failure := results.out_of_memory:
        verdict, tone = watch_words.out_of_memory(failure), "bad"
    elif forecast and not forecast.has_room:
        verdict, tone = forecast_words.headline(forecast), _TONES[forecast.verdict]
    elif is_over:
        verdict, tone = (
            f"Over the limit: the peak is {size(results.peak.bytes)}, and {size(limit or 0)} is allowed",
            "bad",
        )
    elif results.leaks or results.unexplained:
        verdict, tone = about_leaks, "bad"
    elif unmet == limits.INEXACT_PEAK:
        least, allowed = size(results.peak.bytes), size(limit or 0)
        verdict, tone = f"Not judged: the peak is at least {least}, and {allowed} is allowed", "unsure"
    elif unmet:
        verdict, tone = about_leaks, "unsure"
    elif forecast:
        verdict, tone = forecast_words.headline(forecast), _TONES[forecast.verdict]
    elif met:
        verdict, tone = met, "good"
    else:
        verdict, tone = about_leaks, "good" if results.judged else "unsure"
    if forecast and verdict != forecast_words.headline(forecast):
        details.insert(0, forecast_words.headline(forecast))
    if met and verdict != met:
        details.insert(0, met)
    details.append(f"{about_leaks} " * (verdict != about_leaks) + watch_words.run(results))
    is_too_high = bool(failure or is_over or (forecast and not forecast.has_room))
    to_do, remedies = peak_words.first_remedies(results, _likely_room(limit, forecast)) or (None, ())
    if forecast and remedies and forecast.stays_unsure_at(remedies[-1].peak_bytes or 0) and is_too_high:
        to_do = f"{to_do}, though the doubt above will leave the forecast unsure"
    if is_too_high and not to_do:
        to_do = peak_words.unknown(results)
    # A leak outgrows any room that a remedy makes.
    if results.leaks and (failure or not is_too_high):
        to_do, remedies = watch_words.first_leak(results.leaks[0]), ()
    return Opening(verdict, tone, details, to_do, remedies, is_too_high)
