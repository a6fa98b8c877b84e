"""The record of one loop: when to take a census, and what is looked at between them."""

from __future__ import annotations

import contextlib
import gc
import heapq
import itertools
import math
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ...census.census import Census, Earlier, undisturbed
from ...census.graphs import nodes_behind, roots_of, serial
from ...census.references import Layouts
from ...census.sizes import GARBAGE, OUTSIDE, Path, Size
from ...census.storages import unobserved
from ...census.strays import Survivors
from ..clock import Loop
from ..counters import Budget, read_counters, small_object_bytes
from ..peak.tracker import PeakTracker
from ..tracing import next_node_number
from . import books
from .attribution import Growing, growing, slowly_growing
from .history import History, Track
from .origins import TracedOrigins
from .own_memory import OwnMemory
from .probe import Probe
from .reach import Reach
from .series import Balance, Counters

# Each census comes this much later than the last: as a rule, to save time, and while nothing grows
# or no time is left.
_SPACING, _THRIFTY_SPACING, _WIDEST_SPACING = 1.25, 1.5, 2
# Something that has just begun to grow is followed closely, so that the run need not double in length.
_CLOSE_SPACING, _CLOSEST_SPACING = 1.05, 1.01
# So is a rise of the counters by this share, or by so many bytes if no holder is known to grow. A smaller
# one shows only in an exact reading, which is taken at the close spacing.
_ALARMING_SHARE, _ALARMING_BYTES = 0.1, 4_000_000
# A rise is news only after so many level steps. One that was always there needs the time for a survey.
_STEPS_OF_A_LEVEL = 8
# A chain of graphs is a leak at any rate, and its nodes are on the heap. So a rise there of about sixteen
# nodes is worth a census. The rise doubles each time, so that a restless heap costs only five.
_RISE_OF_A_CHAIN = 8_000
# So many close censuses follow one that finds more graph nodes than ever. A chain may not gain at each.
_LOOKS_AT_NEW_GRAPHS = 2
# Gradients are accumulated, and losses kept for a log, over fewer steps than make a chain.
_STEPS_OF_A_CHAIN = 16
# A verdict takes this many censuses, so they are taken even beyond the budget.
_NEEDED = 6
# So much more may be spent on something that has just begun to grow.
_OVERDRAFT_SECONDS = 2
# Up to so many rises of one that grows only now and then tell when to trace it.
_RISES_WORTH_A_LOOK = 12
_MOST_PROBES, _MOST_LARGEST = 24, 5
# Looking at lengths between censuses takes this long, and from then on this share of the time.
_SECONDS_FOR_PROBES, _SHARE_FOR_PROBES = 0.3, 0.005
# A backward pass at every step cannot be what older graphs are kept for.
_STEPS_OF_A_RARE_PASS, _MOST_GRAPH_WALKS = 2, 32
_numbers = itertools.count()


class Recording:
    def __init__(
        self, loop: Loop, least: float, budget: Budget, peak: PeakTracker, first_census: int, forked: bool
    ) -> None:
        self.loop = loop
        self.number = next(_numbers)
        self.history = History()
        self.growing: list[Growing] = []
        # Those that matter, and those of them that rose at the last census.
        self._notable: list[Growing] = []
        self._rising: list[Growing] = []
        self.probes: dict[Path, Probe] = {}
        # The paths that hold most at the last census.
        self.largest: list[tuple[Path, float]] = []
        self.has_backward = False
        self.steps_before_a_survey = 0.0
        # The processor time of a recent step, without ours.
        self.step_seconds = 0.0
        # The step and the memory in use at the last look, and when that ended.
        self._looked_at, self._looked_until = (loop.steps - 1, 0.0), time.process_time()
        self._peak = peak
        self._least = least
        self.slow: list[Track] = []
        self._budget = budget
        self._forked = forked
        self._first = first_census
        self._last = 0
        self._owed = _NEEDED
        self._cost = self._memory = 0.0
        # The step of the last exact reading, the lowest since the last census, and a rise worth another.
        self._last_reading, self._level, self._notable_rise = 0, 0.0, books.NOISE
        self._last_in_use = 0.0
        # Whether memory has ever been level for long enough, and the step and the bytes of its last rise.
        self._was_level, self._last_rise = False, (0, -math.inf)
        # The lowest of the heap alone since the last census, and a rise of it that may be a chain's.
        self._heap_level, self._rise_of_a_chain = 0.0, _RISE_OF_A_CHAIN
        # The most graph nodes beside those of holders that have long grown, and the close censuses owed.
        self._most_nodes, self._owed_to_graphs = 0.0, 0
        # The number that a new graph node would have got at the last census, and at the last look.
        self._node_at_census = self._node_at_look = 0
        # The collector's runs and its count after the last census, and the objects since its last run.
        self._collections, self._young_objects, self._uncollected = _collections(), 0, 0
        self._earlier = Earlier()
        # A forked process would copy the pages of all its parent's objects.
        self._survivors = None if forked else Survivors()
        self._reach = Reach(least, budget)
        self._own = OwnMemory()
        self._next_probe = self._probing = 0.0
        self._backward_sites: dict[object, int] = {}
        self._graph_walks = 0
        self._garbage_classes: dict[Path, Callable[[], type | None]] = {}

    @property
    def seconds_in_this_step(self) -> float:
        return time.process_time() - self._looked_until

    @property
    def is_quiet(self) -> bool:
        return not (self._notable or self._own.is_unsettled)

    def passed(self, steps: int) -> None:
        """The backward passes of the last step that was handled came in each of these too."""
        for site, last in self._backward_sites.items():
            if last >= self.loop.steps - steps - 1:
                self._backward_sites[site] = self.loop.steps

    def is_worth_a_look(self, memory: float) -> bool:
        """Most steps of a long run come too soon after the last look for anything to be due."""
        step, last_memory = self._looked_at
        return not self.is_quiet or memory != last_memory or self.loop.steps >= step * _CLOSEST_SPACING

    @contextlib.contextmanager
    def looking(self, memory: float) -> Iterator[None]:
        self.step_seconds = self.seconds_in_this_step / max(self.loop.steps - self._looked_at[0], 1)
        if self._own.is_unsettled:
            self._peak.catch_up()
            self._own.settle(small_object_bytes())
        yield
        self._looked_at, self._looked_until = (self.loop.steps, memory), time.process_time()
        self._node_at_look = next_node_number()

    def census_is_due(self, memory: float) -> bool:
        steps = self.loop.steps
        if steps <= self._last or steps < self._first:
            return False
        if not self._last or self._later_than(self._last) >= self._spacing(memory):
            return True
        if self._later_than(self._last_reading) < _CLOSE_SPACING:
            return False
        with unobserved():
            self._follow_replaced_tensors()
        return self._has_begun_to_rise()

    def _follow_replaced_tensors(self) -> None:
        """They have no length to keep pace with, and may stop growing long before the next census."""
        layouts = Layouts()
        for path, probe in self.probes.items():
            if not probe.by_length and path[0] != OUTSIDE and not probe.track.last.size.nodes:
                probe.note_size(self.loop.steps, layouts)

    def _later_than(self, step: int) -> float:
        return (self.loop.steps - self._first + 2) / (step - self._first + 2)

    def _has_begun_to_rise(self) -> bool:
        """The next census may be due only after the run's end."""
        stretch, self._last_reading = self.loop.steps - self._last_reading, self.loop.steps
        if self._rising or not self._was_level:
            return False
        self._peak.catch_up()
        counters = read_counters(forked=False)
        if self._may_have_a_new_chain(self._own.taken_from(counters).heap):
            return True
        before, in_use = self._last_in_use, self._in_use(counters)
        self._last_in_use = in_use
        # What has been freed since the last census would hide as much growth.
        self._level = min(self._level, in_use)
        rise = in_use - self._level
        if self._budget.allows(self._cost):
            # A history of numbers adds up too, but at a lower rate.
            since_the_census = min(self._least * (self.loop.steps - self._last) / 2, self._notable_rise)
            return in_use - before >= self._least * stretch or rise >= since_the_census
        if rise < self._notable_rise:
            return False
        # A lack of time may delay a verdict, but not prevent one.
        self._notable_rise *= 2
        return True

    def _may_have_a_new_chain(self, heap: float) -> bool:
        self._heap_level = min(self._heap_level, heap)
        if self._rise_of_a_chain > min(heap - self._heap_level, books.NOISE):
            return False
        self._rise_of_a_chain *= 2
        return True

    def _in_use(self, counters: Counters) -> float:
        programs = self._own.taken_from(counters)
        return programs.heap + programs.small_objects + programs.allocated + programs.shared

    def _spacing(self, memory: float) -> float:
        # Most such loops build the layers of one model.
        if self.loop.kind == "built" and not self._owed:
            return _THRIFTY_SPACING
        rising = self._rising
        is_new = any(len(it.last_climb) < _NEEDED and not it.track.pace.releases for it in rising)
        has_time = self._budget.allows(self._cost)
        enough = self._memory * _ALARMING_SHARE
        is_alarming = memory > self._memory + (enough if rising else min(enough, _ALARMING_BYTES))
        if is_alarming and has_time:
            return _CLOSEST_SPACING
        is_new = is_new or (is_alarming and not rising) or self._owed_to_graphs > 0
        if is_new and self._budget.allows(self._cost - _OVERDRAFT_SECONDS):
            # Late in a run, a new chain's verdict need not wait for a quarter more of it.
            is_a_chain = any(it.rate.nodes > 0 for it in rising)
            soon = max(1 + _STEPS_OF_A_CHAIN / 2 / self.loop.steps, _CLOSEST_SPACING)
            return min(soon, _CLOSE_SPACING) if is_a_chain else _CLOSE_SPACING
        is_flat = not rising and memory < self._memory + self._least * (self.loop.steps - self._last)
        if is_flat and not self._owed:
            return _WIDEST_SPACING
        if has_time or is_new or (self._owed and self._reach.width):
            return _SPACING
        return _THRIFTY_SPACING if self._owed or rising else _WIDEST_SPACING

    def take_census(self, report: Callable[[], None], origins: TracedOrigins | None, arguments: Any) -> None:
        """`arguments` are those of the model call that is beginning, if one is."""
        self._note_the_programs_collections()
        # What the profiler has not handed over yet is on the heap too.
        self._peak.catch_up()
        start = time.thread_time()
        with undisturbed():
            before, collections = read_counters(self._forked), _collections()
            was_traced = origins is not None and origins.was_slow
            self._record(self._census(origins), before, arguments, was_traced)
            self._attribute()
            self._note_new_graphs()
            report()
            self._cost = time.thread_time() - start
            self._widen()
            after = read_counters(self._forked)
        self._collections, self._young_objects = _collections(), gc.get_count()[0]
        if self._collections != collections:
            self.history.note_collection(by_the_program=False)
        self._own.note_census(before, after)
        self._memory = max(self._memory, after.heap + after.allocated)
        self._last_reading = self._last
        self._level = self._last_in_use = self._in_use(after)
        self._heap_level = self._own.taken_from(after).heap
        step, level = self._last_rise
        if self._level >= level + books.NOISE:
            self._last_rise = self._last, self._level
        elif self._last - step >= _STEPS_OF_A_LEVEL:
            self._was_level = True

    def _census(self, origins: TracedOrigins | None) -> Census:
        survivors = self._survivors if self.history.may_have_old_garbage() else None
        followed, grown = self._reach.followed, self._reach.grown
        return Census(
            followed=followed, grown=grown, survivors=survivors, origins=origins, earlier=self._earlier
        )

    def _widen(self) -> None:
        """If the books do not balance, later censuses take in more."""
        reach, balances = self._reach, self.history.balances
        # What the counters gain may be in the part that was not walked.
        is_whole = not any(own.track.last.cut for own in self.growing)
        may_widen = is_whole and self.loop.steps >= self.steps_before_a_survey
        reach.plan_weighing(balances if may_widen else [])
        if may_widen and reach.wants_a_survey(balances):
            reach.survey(self.loop.steps)
            self._earlier = self._earlier._replace(strays={})
            self._owed = max(self._owed, reach.surveys == 1)
        if len({reach.width, *(it.reach for it in balances[-2:])}) > 1:
            self._owed = _NEEDED

    def _note_the_programs_collections(self) -> None:
        """A census restarts the collector's count, so it may put off a run that the program was due."""
        self._uncollected += gc.get_count()[0] - self._young_objects
        was_due = gc.isenabled() and self._uncollected > gc.get_threshold()[0] > 0
        if was_due or _collections() != self._collections:
            self._uncollected = 0 if was_due else gc.get_count()[0]
            self.history.note_collection(True, of_all_the_young=_collections()[1:] != self._collections[1:])

    def _record(self, census: Census, counters: Counters, arguments: Any, was_traced: bool) -> None:
        self._earlier, loop = census.for_the_next(), self.loop
        self._last, self._owed = loop.steps, max(self._owed - 1, 0)
        balance = Balance(
            loop.steps, counters, census.total(), loop.work, self._reach.width, len(loop.shapes)
        )
        balance = self._own.booked(balance, self.history.balances, self._peak.rows, was_traced)
        self.history.add(balance, census.holders)
        self._garbage_classes.update(
            {(GARBAGE, label): weakref.ref(type(items[0])) for label, items in census.garbage.items()}
        )
        for fed in census.paths_of((*arguments[0], *arguments[1].values()) if arguments else ()):
            for path, track in self.history.tracks.items():
                if path[: len(fed)] == fed:
                    track.consumer = "model"
        self.largest = census.largest("total", _MOST_LARGEST)
        self._peak.census_taken(census)

    def _attribute(self) -> None:
        self.growing = growing(self.history, self._least)
        self.slow = slowly_growing(self.history, self.growing)
        self._notable = [it for it in self.growing if it.is_worth_tracing(self._least)]
        self._rising = [it for it in self._notable if it.has_just_risen]
        followed = [it for it in self._notable if it.track.path[0] != GARBAGE]
        self.probes = {own.track.path: self.probe_of(own.track) for own in followed[:_MOST_PROBES]}
        for own, probe in zip(followed, self.probes.values(), strict=False):
            probe.by_length = own.gains_items and not own.track.is_stray and not own.has_growing_members
            if (own.track.last.limit or own.track.last.limit_below) and not own.track.is_linked:
                own.track.is_linked = probe.has_linked_members(Layouts())
        self._follow_replaced_tensors()
        # With looks that are rarer than censuses, steady growth would pass for jumps.
        if self._next_probe:
            self._look_at_lengths()

    def probe_of(self, track: Track) -> Probe:
        return self.probes.get(track.path) or Probe(track, self._reach.grown)

    def _note_new_graphs(self) -> None:
        """One census cannot tell a chain from a graph that is made anew at each step."""
        balances, self._node_at_census = self.history.balances, next_node_number()
        followed = [it for it in self.growing if len(it.last_climb) >= _NEEDED]
        nodes = balances[-1].counted.nodes - sum(it.points[-1][1].size.nodes for it in followed)
        self._owed_to_graphs = max(self._owed_to_graphs - 1, 0)
        if nodes > self._most_nodes and len(balances) > 1:
            self._owed_to_graphs = _LOOKS_AT_NEW_GRAPHS
        self._most_nodes = max(self._most_nodes, nodes)

    def late_chains(self) -> list[tuple[Path, float]]:
        """A last census, for graphs that began after the one before and were added to in many steps.

        The loop has ended, so its other figures cannot be compared with the earlier ones.
        """
        steps = self._looked_at[0] - self._last
        if not self._last or steps < _STEPS_OF_A_CHAIN:
            return []
        first, last = self._node_at_census, self._node_at_look
        fewest = (last - first) / steps * _STEPS_OF_A_CHAIN
        known = [it.track.path for it in self.growing if it.rate.nodes]
        with undisturbed():
            holders = Census(earlier=self._earlier).holders
        found: dict[Path, float] = {}
        # A parent comes before the holders below it.
        for holder in holders:
            path, (oldest, newest) = holder.path, holder.serials or (0, 0)
            if len(path) == 1 or path[0] == GARBAGE or not first <= oldest < min(newest, last) - fewest:
                continue
            if not any(path[: len(it)] == it[: len(path)] for it in (*known, *found)):
                found[path] = Size(*holder.whole).total
        return list(found.items())

    def hold_strays(self, probes: list[Probe]) -> None:
        for probe in probes:
            probe.kind = self._garbage_classes.get(probe.track.path, lambda: None)()
        if strays := [probe for probe in probes if probe.track.is_held_by_a_statement]:
            with undisturbed():
                outside = Census(followed=self._reach.followed).outside
            layouts = Layouts()
            for probe in strays:
                # Libraries, and the watcher itself, have hundreds of small ones.
                found = outside.get(probe.track.path[1], [])
                probe.held = heapq.nlargest(_MOST_PROBES, found, lambda it: layouts.of(it).sizeof(it))

    def keep_pace(self) -> bool:
        """Looks at the lengths of the growing containers, and says whether one has news."""
        start = time.perf_counter()
        if not self.probes or start < self._next_probe:
            return False
        spent = time.thread_time()
        with unobserved():
            has_news = self._look_at_lengths()
        cost = time.thread_time() - spent
        self._probing += cost
        if self._probing > _SECONDS_FOR_PROBES:
            self._next_probe = start + cost / _SHARE_FOR_PROBES
        return has_news

    def _look_at_lengths(self) -> bool:
        layouts, has_news = Layouts(), False
        for path, probe in self.probes.items():
            if probe.by_length and path[0] != OUTSIDE:
                pace = probe.track.pace
                has_news |= probe.keep_pace(self.loop.steps, layouts) and len(pace.releases) == 1
                is_rare = pace.gap > 2 and pace.rises < _RISES_WORTH_A_LOOK
                has_news |= is_rare and pace.last_rise == self.loop.steps
        return has_news

    def backward_began(self, site: object, outputs: Any) -> bool:
        """Says whether it goes through kept graphs, as in a policy gradient."""
        self.has_backward, last = True, self._backward_sites.get(site, 0)
        if len(self._backward_sites) < _MOST_PROBES or site in self._backward_sites:
            self._backward_sites[site] = self.loop.steps
        if self.loop.steps - last < _STEPS_OF_A_RARE_PASS or self._graph_walks >= _MOST_GRAPH_WALKS:
            return False
        tracks = [it for it in self.history.tracks.values() if it.serial is not None and it.used_at is None]
        if not tracks:
            return False
        self._graph_walks += 1
        with self._budget, unobserved():
            visited = set(map(serial, nodes_behind(roots_of(outputs))))
        used = [track for track in tracks if track.serial in visited]
        for track in used:
            track.used_at = self.loop.steps
        return bool(used)


def _collections() -> list[int]:
    return [generation["collections"] for generation in gc.get_stats()]
