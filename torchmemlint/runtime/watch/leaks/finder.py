"""Records each loop of a run, and traces the holders that grow in it."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch

from ...census.literals import Source
from ...census.sizes import Path, without_indices
from ...usage import gpu_room, gpu_usage, host_room
from ..clock import Clock, Loop
from ..counters import Budget
from ..options import Options
from ..peak.tracker import PeakTracker
from ..tracing import Tracer
from .attribution import Growing
from .recording import Recording
from .records import series_of, slow_series_of
from .search import SECONDS_TO_TRACE, Search

# The first step is warm-up. An inner loop may be only the calls of one step, so it must go on for longer.
_FIRST_CENSUS, _FIRST_CENSUS_OF_AN_INNER_LOOP = 2, 6
# Between an optimizer's steps memory is meant to rise, so the libraries are not searched at once.
_STEPS_BEFORE_A_SURVEY = 16
# What the others gain is reported without a name.
_MOST_SERIES = 100
_MOST_TRACED = 12
# Of holders whose paths differ only in their indices, as each layer's hooks do, so many stand for all.
_MOST_ALIKE = 2 * _MOST_TRACED
# Searches for one holder: those that are made even beyond the budget, and all.
_SEARCHES_NEEDED, _MOST_SEARCHES = 2, 8
# A search for one that grows only now and then begins this share of its gap early.
_LEAD = 0.02
# Holders that are too slow to be leaks get one sentence, which names a few.
_MOST_SLOW = 5


class LeakFinder:
    def __init__(
        self,
        options: Options,
        clock: Clock,
        budget: Budget,
        tracer: Tracer,
        peak: PeakTracker,
        source: Source,
        send: Callable[..., None],
        device_name: Callable[[str], str],
    ) -> None:
        self.has_optimizer = self.is_forked = False
        # A compiler would try to compile the invitation.
        self.invites_threads = not options.light
        self._options, self._clock, self._budget = options, clock, budget
        self._tracer, self._peak, self._source = tracer, peak, source
        self._send, self._device_name = send, device_name
        self._recordings: dict[Loop, Recording] = {}
        self._search: Search | None = None
        self._searching: Recording | None = None
        self._longest_inner_loop = 0
        # The step of the main loop at which a search is to start.
        self._due: int | None = None
        self._test: str | None = None

    def _recording_of(self, loop: Loop) -> Recording | None:
        if loop is not self._clock.main:
            first = max(2 * self._longest_inner_loop, _FIRST_CENSUS_OF_AN_INNER_LOOP)
        else:
            first = _FIRST_CENSUS_OF_AN_INNER_LOOP if loop.kind == "built" else _FIRST_CENSUS
        if loop not in self._recordings and loop.steps >= first:
            recording = Recording(
                loop, self._options.least_growth, self._budget, self._peak, first, self.is_forked
            )
            if self._options.light or loop.kind == "built":
                recording.steps_before_a_survey = math.inf
            elif self.has_optimizer and not loop.ends_with_its_event:
                recording.steps_before_a_survey = _STEPS_BEFORE_A_SURVEY
            self._recordings[loop] = recording
        return self._recordings.get(loop)

    def loop_ended(self, loop: Loop) -> None:
        if loop is self._clock.inner:
            self._longest_inner_loop = max(self._longest_inner_loop, loop.steps)
        if recording := self._recordings.pop(loop, None):
            with self._budget:
                if recording is self._searching:
                    self.stop_search()
                self._report(recording, "replaced")

    def backward_began(self, site: object, outputs: Any) -> None:
        for recording in self._recordings.values():
            if recording.backward_began(site, outputs):
                self._report(recording)

    @property
    def is_quiet(self) -> bool:
        """Whether a step needs no look unless the run has become longer by a share."""
        is_tracing = self._search or self._test or self._due is not None
        return not is_tracing and all(it.is_quiet for it in self._recordings.values())

    def passed(self, steps: int) -> None:
        """So many of the main loop's were just like the one before them."""
        if self._clock.main and (recording := self._recordings.get(self._clock.main)):
            recording.passed(steps)

    def step(self, loop: Loop, memory: float, may_count: bool, arguments: Any = None) -> None:
        """`may_count` is off while another thread may be changing a graph."""
        if (recording := self._recording_of(loop)) is None:
            return
        if self._search or self._test or recording.is_worth_a_look(memory):
            with self._budget, recording.looking(memory):
                self._step(recording, memory, may_count, arguments)

    def _step(self, recording: Recording, memory: float, may_count: bool, arguments: Any) -> None:
        loop = recording.loop
        self._note_ended_test(recording)
        has_news, search = recording.keep_pace(), self._search
        if search and recording is self._searching and search.step() and may_count:
            search.stop()
            recording.take_census(lambda: self._report(recording), search.origins, arguments)
            self.stop_search()
        elif may_count and recording.census_is_due(memory) and not (search and search.origins.is_slow):
            recording.take_census(
                lambda: self._report(recording), search.origins if search else None, arguments
            )
            # A census may change how a holder is measured, which is no growth at the line that is running.
            if search:
                search.lines.aim()
        elif has_news:
            self._report(recording)
        elif self._due is None or loop.steps < self._due or loop is not self._clock.main:
            return
        if not self._search or (recording is not self._searching and self._search_is_overdue):
            self._start_search(recording)

    @property
    def slows_the_program(self) -> bool:
        return self._search is not None and self._search.origins.is_slow

    @property
    def _search_is_overdue(self) -> bool:
        search, recording = self._search, self._searching
        return bool(search and recording and recording.seconds_in_this_step > search.patience)

    def tick(self) -> None:
        """Lines are still followed, which has its own limit: the holder may grow after a long validation."""
        if self._search and self._search_is_overdue:
            with self._budget:
                self._search.freeze()

    def _note_ended_test(self, recording: Recording) -> None:
        """A test's variables go when it ends, which does not make its leak any less one."""
        if (recording.growing or self._test) and (
            test := os.environ.get("PYTEST_CURRENT_TEST")
        ) != self._test:
            if self._test and recording.growing:
                self._report(recording, "test ended")
            self._test = test

    def _start_search(self, recording: Recording) -> None:
        steps = recording.loop.steps
        wanting = _worth_a_search(recording.growing)
        starts = [(start, it) for it in wanting if (start := self._when_to_trace(it)) is not None]
        if recording.loop is self._clock.main:
            self._due = min((start for start, _ in starts if start > steps), default=None)
        due = [own for start, own in starts if start <= steps][:_MOST_TRACED]
        if wanted := [(own, recording.probe_of(own.track)) for own in due]:
            self.stop_search()
            recording.hold_strays([probe for _, probe in wanted])
            self._search = Search(wanted, self._tracer, self._peak, recording.step_seconds)
            self._searching = recording
            if self.invites_threads:
                self._tracer.invite_threads()

    def _when_to_trace(self, own: Growing) -> int | None:
        """The step, or None if its line is known or is not worth more time."""
        track, pace = own.track, own.track.pace
        has_a_line = track.kept_at and not own.lacks_its_line
        is_known = has_a_line and (track.kept_in_library or not track.may_be_a_librarys)
        # Each search for what has no path takes seconds.
        most = _SEARCHES_NEEDED if track.is_stray else _MOST_SEARCHES
        if is_known or track.searches >= most or not own.is_worth_tracing(self._options.least_growth):
            return None
        if pace.rises >= 2 and pace.gap > 2 and pace.last_seen < pace.last_rise + pace.gap:
            return pace.last_rise + round(pace.gap * (1 - _LEAD)) - 2
        if not own.has_just_risen and track.searches:
            return None
        takes_long = (own.gap > 2 or pace.releases) and not track.is_much_garbage
        is_needed = track.searches < (1 if takes_long else _SEARCHES_NEEDED)
        # The earlier searches may have come before it gained anything large.
        is_needed |= own.lacks_its_line and track.searches < 2 * _SEARCHES_NEEDED
        is_steady = own.last_climb[-1] == own.points[-1] and len(own.last_climb) > track.searches + 2
        return 0 if is_needed or (is_steady and self._budget.allows(SECONDS_TO_TRACE / 2)) else None

    def stop_search(self) -> None:
        if search := self._search:
            self._search = self._searching = None
            search.stop()
            search.close()
            self._budget.spent += search.lines.spent
            if self._tracer.met_another:
                self._send(
                    "note", message="lines cannot be traced while a debugger or a coverage tool does so"
                )

    def abandon(self) -> None:
        if search := self._search:
            self._search = self._searching = None
            search.abandon()

    def finish(self, cut_short: bool, may_count: bool) -> None:
        self.stop_search()
        for recording in self._recordings.values():
            with self._budget:
                chains = recording.late_chains() if may_count and recording.loop is self._clock.main else []
            self._report(recording, "cut short" if cut_short else "running", chains)

    def _report(
        self, recording: Recording, state: str = "running", late_chains: Sequence[tuple[Path, float]] = ()
    ) -> None:
        loop, source, name = recording.loop, self._source, self._device_name
        source.read()
        rooms = {name(f"cuda:{index}"): gpu_room(torch.cuda, index) for index in gpu_usage(torch.cuda)}
        self._send(
            "loop",
            number=recording.number,
            state=state,
            is_main=loop is self._clock.main,
            step_kind=loop.kind,
            steps=loop.steps,
            passes=loop.passes,
            at_end_of_pass=loop.at_end_of_pass,
            has_backward=recording.has_backward,
            least=self._options.least_growth,
            balances=list(recording.history.balances),
            series=[series_of(own, source, name).to_json() for own in recording.growing[:_MOST_SERIES]],
            slow=[slow_series_of(track, source).to_json() for track in recording.slow[:_MOST_SLOW]],
            largest=[(source.shown(path), size) for path, size in recording.largest],
            late_chains=[(source.shown(path), size) for path, size in late_chains],
            rooms={**rooms, "cpu": host_room()},
        )


def _worth_a_search(growing: list[Growing]) -> list[Growing]:
    """The first of each group of like holders come first, and the rest of a large group are left out."""
    alike: dict[Path, list[Growing]] = defaultdict(list)
    for own in growing:
        alike[without_indices(own.track.path)].append(own)
    # Those that were traced stay among the first of their group.
    groups = (sorted(group, key=lambda it: not it.track.searches)[:_MOST_ALIKE] for group in alike.values())
    return [own for row in zip_longest(*groups) for own in row if own]
