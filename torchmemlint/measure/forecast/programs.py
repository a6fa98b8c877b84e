"""Watches a command on a simulated GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torchmemlint.measure.forecast.judge import Judge
from torchmemlint.measure.forecast.results import Forecast
from torchmemlint.measure.processes import LaunchError
from torchmemlint.measure.trial import Trial
from torchmemlint.measure.units import size
from torchmemlint.measure.watch.programs import watch_program
from torchmemlint.measure.watch.results import Aim, Results
from torchmemlint.runtime.gpu.cards import USUAL_CONTEXT
from torchmemlint.runtime.watch.options import Options


class Outcome(NamedTuple):
    results: Results
    forecast: Forecast


def forecast_program(
    command: Sequence[str],
    options: Options,
    trial: Trial,
    meanwhile: Callable[[Callable[[], Outcome]], None],
    max_peak: int | None = None,
) -> Outcome:
    """Raises LaunchError, also for what cannot be simulated."""
    assert trial.card
    judge = Judge(trial.card)

    def outcome(results: Results) -> Outcome:
        results = replace(results, device=judge.card.simulated_name)
        return Outcome(results, judge.forecast(results.program_status))

    def aim() -> Aim:
        found = judge.forecast(0)
        rooms = found.room_beside_doubts(max_peak), found.room_beside_fragments, found.room_for_tensors
        peak = min(filter(None, (*rooms, max_peak)), default=None)
        return Aim(peak, found.room_for_segments, found.capacity_bytes - USUAL_CONTEXT)

    results = watch_program(
        command,
        options,
        trial,
        limit=lambda: min(filter(None, (max_peak, judge.forecast(0).room_for_tensors)), default=None),
        aim=aim,
        listener=judge.hear,
        meanwhile=lambda so_far: meanwhile(lambda: outcome(so_far())),
    )
    if results.ending == "memory":
        raise LaunchError(
            f"the program took over {size(trial.memory_limit or 0)} of this machine's memory, and was "
            "stopped; give it less data, or load its weights in the dtype in which they are stored"
        )
    return outcome(results)
