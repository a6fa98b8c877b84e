"""The timelines that one process has sent of one device, and what they say of its peak."""

from __future__ import annotations

import os
import traceback
from dataclasses import replace

from torchmemlint.measure.advice.adviser import advise, advise_after_a_failure
from torchmemlint.measure.advice.breakdown import broken_down
from torchmemlint.measure.advice.changes import Run, recorded_phase
from torchmemlint.measure.advice.reading import read_timeline
from torchmemlint.measure.advice.scaling import Scaling, scaling_of
from torchmemlint.measure.advice.timeline import Timeline
from torchmemlint.measure.events import Event
from torchmemlint.measure.watch.results import Advice, OutOfMemory, Peak

# The first ones show each phase, and the last ones its largest batches.
_MOST_OF_EACH = 4


class Timelines:
    def __init__(self) -> None:
        self._events: list[Event] = []
        # The results are asked for again and again while a program runs.
        self._last: tuple[object, tuple[Peak, Advice]] | None = None

    def add(self, event: Event) -> None:
        self._events.append(event)
        del self._events[_MOST_OF_EACH:-_MOST_OF_EACH]
        self._last = None

    def explain(self, run: Run, limit: int | None, failure: OutOfMemory | None) -> tuple[Peak, Advice]:
        """The run's highest peak with its modules and tensors, and its remedies."""
        question = run, limit, failure
        if not self._last or self._last[0] != question:
            try:
                self._last = (
                    question,
                    self._after_a_failure(run, failure) if failure else self._whole(run, limit),
                )
            # The rest of the report may have taken days to get.
            except Exception as error:
                frame = traceback.extract_tb(error.__traceback__)[-1]
                fault = f"{type(error).__name__} at {os.path.basename(frame.filename)}:{frame.lineno}"
                return run.peaks[0], Advice(limit, unknown=f"the watcher failed to work them out: {fault}")
        return self._last[1]

    def scalings(self) -> list[Scaling]:
        """Of the training steps that do not grow in step with the batch."""
        return list(filter(None, map(scaling_of, self._read(True))))

    def _read(self, has_backward: bool) -> list[Timeline]:
        return [
            read_timeline(it["rows"], it["whole_until"], it["ending"] == "last" or not has_backward)
            for it in self._events
            if it["whole_until"]
        ]

    def _whole(self, run: Run, limit: int | None) -> tuple[Peak, Advice]:
        found = self._read(run.has_backward)
        timelines = [timeline for timeline in found if not timeline.awaits_its_backward]
        peak = broken_down(run.peaks[0], timelines, recorded_phase(run.peaks[0]))
        unfinished = next((timeline for timeline in found if timeline.awaits_its_backward), None)
        return peak, advise(replace(run, timelines=timelines), limit, unfinished)

    def _after_a_failure(self, run: Run, failure: OutOfMemory) -> tuple[Peak, Advice]:
        failed = before = None
        if self._events and (event := self._events[-1])["ending"] == "failed":
            failed = read_timeline(event["rows"], None)
            before = read_timeline(event["rows"], event["whole_until"]) if event["whole_until"] else None
        peak = broken_down(run.peaks[0], [failed] if failed else [], None)
        return peak, advise_after_a_failure(run, failed, before, failure.message)
