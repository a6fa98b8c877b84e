"""`torchmemlint forecast`."""

from __future__ import annotations

import argparse
from functools import partial

from torchmemlint.cli.forecast_options import parse_options
from torchmemlint.cli.run_reports import Drafts, complain_of_failure, write_reports
from torchmemlint.cli.streams import USAGE_ERROR, complain
from torchmemlint.cli.watch import exit_status
from torchmemlint.measure.forecast.programs import Outcome, forecast_program
from torchmemlint.measure.forecast.results import Forecast
from torchmemlint.measure.forecast.varying import vary
from torchmemlint.measure.processes import LaunchError, with_python
from torchmemlint.measure.trial import GRACE_SECONDS, Trial, memory_limit
from torchmemlint.measure.units import size
from torchmemlint.runtime.watch.options import Options

_UNSURE = 3
# Of the time that a run may take.
_SHARE_TO_END_A_STEP = 0.2
_MAY_BE_OUR_FAULT = (
    "made-up values had decided a size or a branch by then, as at {}. If the program works on a real GPU, it "
    "needs real values and cannot be simulated; use `torchmemlint watch` there, or on the CPU"
)


def main(argv: list[str]) -> int:
    arguments = parse_options(argv)
    try:
        results, forecast = _forecast(arguments)
    except LaunchError as error:
        complain(str(error))
        return USAGE_ERROR
    write_reports(results, arguments, forecast)
    if results.ending == "interrupt":
        raise KeyboardInterrupt
    if results.program_status:
        complain_of_failure(results.program_status)
        if doubt := next((it for it in forecast.doubts if it.could_be_less and it.at), None):
            complain(_MAY_BE_OUR_FAULT.format(doubt.at), "note")
    if forecast.verdict == "does not fit":
        return 1
    if results.program_status:
        return USAGE_ERROR
    statuses = _peak_status(forecast, arguments.max_peak), exit_status(results, arguments.max_growth, None)
    # What is known comes before what is not.
    return min(filter(None, statuses), default=_UNSURE if forecast.verdict == "unsure" else 0)


def _peak_status(forecast: Forecast, limit: int | None) -> int:
    if limit is None:
        return 0
    peak = forecast.allocated_bytes
    if peak > limit:
        complain(f"the peak, {size(peak)}, is above the limit of {size(limit)}")
        return 1
    if any(peak + (doubt.most_bytes or 0) > limit for doubt in forecast.doubts):
        complain(f"the peak is {size(peak)}, but a doubt could take it above the limit of {size(limit)}")
        return _UNSURE
    return 0


def _forecast(arguments: argparse.Namespace) -> Outcome:
    command = with_python(arguments.command, arguments.python)
    options = Options(arguments.steps, arguments.max_growth, exact_peak=True)
    grace = min(GRACE_SECONDS, arguments.timeout * _SHARE_TO_END_A_STEP)
    trial = Trial(
        grace=grace,
        timeout=arguments.timeout - grace,
        memory_limit=memory_limit(),
        card=arguments.gpu,
        allows_network=arguments.allow_network,
        warn=partial(complain, level="warning"),
    )
    drafts = Drafts(arguments)
    if not (placeholder := arguments.vary):
        return forecast_program(command, options, trial, drafts.offer, arguments.max_peak)

    def run(value: int) -> Outcome:
        complain(f"trying {placeholder.name}={value}", "note")
        filled = [word.replace(placeholder.mark, str(value)) for word in command]
        return forecast_program(filled, options, trial, drafts.offer, arguments.max_peak)

    return vary(placeholder.name, placeholder.values, run)
