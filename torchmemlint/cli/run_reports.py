"""Writes the reports of `watch` and `forecast`."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from collections.abc import Callable

from rich.text import Text

from torchmemlint.cli.report_files import ReportFile
from torchmemlint.cli.streams import complain, emit
from torchmemlint.measure.forecast.results import Forecast
from torchmemlint.measure.watch.results import Results
from torchmemlint.report.measure import watch_json, watch_text

# Rewriting waits at least this long, and takes at most this share of the time, which the program may need.
_SECONDS_BETWEEN_DRAFTS, _SHARE_FOR_DRAFTS = 5, 0.01


def write_reports(results: Results, arguments: argparse.Namespace, forecast: Forecast | None = None) -> None:
    report = _report(results, arguments, forecast)
    try:
        if arguments.output_file:
            _write(arguments.output_file, str(report))
        else:
            emit(report, sys.stdout)
    except OSError:
        # The run may have taken days.
        emit(report, sys.stdout)
        raise
    finally:
        if arguments.html:
            _write(arguments.html, _page(results, forecast))


class Drafts:
    """Rewrites the report files while the program runs, so that a job that is killed leaves them too."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        # A pipe cannot be rewritten.
        self._output_file, self._html = (
            file if file and not file.is_stream else None for file in (arguments.output_file, arguments.html)
        )
        self._due = time.monotonic() + _SECONDS_BETWEEN_DRAFTS

    def offer(self, so_far: Callable[[], tuple[Results, Forecast | None]]) -> None:
        if not (self._output_file or self._html) or time.monotonic() < self._due:
            return
        start = time.thread_time()
        results, forecast = so_far()
        # The last writing tells of a file that cannot be written.
        if self._output_file:
            with contextlib.suppress(OSError):
                _write(self._output_file, str(_report(results, self._arguments, forecast)))
        if self._html:
            with contextlib.suppress(OSError):
                _write(self._html, _page(results, forecast))
        cost = time.thread_time() - start
        self._due = time.monotonic() + max(_SECONDS_BETWEEN_DRAFTS, cost / _SHARE_FOR_DRAFTS)


def complain_of_failure(status: int) -> None:
    complain(f"the program {f'failed with status {status}' if status > 0 else f'died of signal {-status}'}")


def _report(results: Results, arguments: argparse.Namespace, forecast: Forecast | None) -> Text | str:
    if arguments.output_format == "json":
        return watch_json.render(results, forecast)
    return watch_text.render(results, forecast, arguments.details)


def _page(results: Results, forecast: Forecast | None) -> str:
    from torchmemlint.report.measure import watch_html

    return watch_html.render(results, forecast)


def _write(file: ReportFile, text: str) -> None:
    file.save(text.encode(errors="backslashreplace"))
