"""Whether a run kept within the limits that it was given, for the commands and the pytest marker alike."""

from __future__ import annotations

from typing import NamedTuple

from torchmemlint.measure.units import size
from torchmemlint.measure.watch.results import Results
from torchmemlint.runtime.watch.options import DEFAULT_GROWTH


class Failure(NamedTuple):
    reason: str
    # Otherwise a limit could not be judged, which is no pass either.
    is_measured: bool = True


GROWTH = Failure("memory grows")
INEXACT_PEAK = Failure("the peak has a limit, but only a lower bound of it is known", is_measured=False)


def failure(results: Results, max_growth: int | None, max_peak: int | None) -> Failure | None:
    """A limit is None unless it was given."""
    if max_peak is not None and results.peak.bytes > max_peak:
        return Failure(f"the peak, {size(results.peak.bytes)}, is above the limit of {size(max_peak)}")
    if results.exceeds(DEFAULT_GROWTH if max_growth is None else max_growth):
        return GROWTH
    if results.has_faults:
        return Failure("the watcher failed, so the run was not judged", is_measured=False)
    # Collecting a data set's results is what many sound programs are for.
    if max_growth is not None and not results.judged and not results.is_doubted_only_for_one_pass:
        return Failure("growth has a limit, but was not judged; the report says why", is_measured=False)
    if max_peak is not None and results.peak.method != "traced":
        return INEXACT_PEAK
    return None
