"""Decides when allocations are recorded and lines are traced, and when the peaks are reported.

Recording goes on from the start for as long as it is cheap. After that it comes back in windows: when a
phase begins, when a batch is larger than any before, and when memory has risen.
"""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from ...census.census import Census, undisturbed
from ...census.frames import Place
from ...census.graphs import nodes_behind, roots_of, saved_by, saved_in
from ...census.literals import Source
from ...census.storages import address_of, storages_of, unobserved
from ..counters import Budget
from ..options import Options
from ..tracing import Tracer, next_node_number
from .batches import Batch
from .figures import Figures
from .ledger import Ledger
from .recorder import Recorder
from .sources import uses_a_gpu
from .studies import Studies
from .study import Study
from .threads import OtherThreads
from .variables import Variables

# The first step makes the optimizer's state, and the second is like all that follow.
_STEPS_IN_A_WINDOW = 2
# A window goes on while the peak rises, to see what becomes of the tensors there.
_MOST_EXTRA_STEPS = 2
# What recording throughout may take. A small program's whole run needs about half of that.
_SECONDS, _SHARE_OF_THE_RUN = 0.5, 0.015
# What recording and tracing lines may take in one window, and in all windows beyond that budget.
_SECONDS_A_WINDOW, _SECONDS_FOR_WINDOWS = 1.0, 2.5
# A batch or the memory in use must pass its record by this much to be worth a window.
_NEW_RECORD = 1.1
# The system may kill a process without warning, so a peak is reported whenever it has risen by this much.
_WORTH_REPORTING = 1.25
# A peak is not exact if a census finds that more than this share of the tensors was never heard of.
_MOST_UNHEARD = 0.01
# Reading a GPU's counters takes 0.1 ms or more.
_SECONDS_BETWEEN_READINGS = 0.02
# A GPU's history comes only with a list of all its blocks. It takes longer than this to fill.
_SECONDS_BETWEEN_SNAPSHOTS = 0.4
# The timer cannot interrupt a main thread that waits for others, or compiled code.
_LONGEST_WITHOUT_A_TICK = 0.25
# Calls from further places than this are nothing new: the program makes its code as it goes.
_MOST_SITES = 32
_BACKWARD = -1


class PeakTracker:
    def __init__(
        self,
        options: Options,
        tracer: Tracer,
        source: Source,
        send: Callable[..., None],
        device_name: Callable[[str], str],
    ) -> None:
        self.budget = Budget(math.inf if options.exact_peak else _SECONDS, _SHARE_OF_THE_RUN)
        self.recorder = Recorder(self.budget)
        self.figures = Figures(self.recorder.ledger, source, device_name)
        self.studies = Studies(self.recorder, tracer, source, self.budget, self._send_timeline)
        self._seconds_a_study = math.inf if options.exact_peak else _SECONDS_A_WINDOW
        self.step_kind = ""
        self._is_on = not options.light
        self._device_name = device_name
        # Compiled code cannot be traced, and what it reads would be missed.
        self.traces_lines = True
        # Whether someone else needs the ledger.
        self.is_borrowed = False
        self.step = 0
        self.phase = "loading"
        self._tracer, self._send = tracer, send
        self._given_batch_size = options.batch_size
        self._note = self.recorder.note
        self._variables: Variables | None = None
        self._threads = OtherThreads(self._miss_a_thread)
        # The steps that are left of the window, for each phase.
        self._window: dict[str, int] = {}
        self._window_ends_at = 0.0
        self._extra_steps = self._step_began = 0
        self._seen: set[tuple[str, str]] = set()
        self._sites: set[tuple[str, object]] = set()
        self._batch_size: int | None = None
        # For each phase: the call that its batches go into, and the most elements that one had.
        self._entrances: dict[str, object] = {}
        self._largest: dict[str, int] = {}
        self._loaded: Batch | None = None
        # The rows of the loader's last batch, and the same once a backward pass has followed it.
        self._loaded_rows: int | None = None
        self._trained_rows: int | None = None
        self._follows_training = False
        self._first_node = 0
        self._optimizer_place: Place | None = None
        self._in_optimizer = self._has_backward = False
        self._last_reading = 0
        self._next_reading = self._tick_overdue = self._next_snapshot = 0.0
        self._memory = self._reported = 0.0

    @property
    def rows(self) -> int:
        """Those that the study has now, less all that the ledger has dropped when recording stopped."""
        return self.studies.rows - self.recorder.forgotten

    def start(self, fresh: bool) -> None:
        """Unless `fresh`, tensors may exist already."""
        if self._is_on:
            self._threads.follow()
        if not self._resume():
            self.figures.inexact.add(self.phase)
        elif not fresh:
            self._reconcile()

    def _miss_a_thread(self) -> None:
        # A GPU's history hears every thread. The recorder cannot say, as it has no source while it drains.
        if not uses_a_gpu():
            self.figures.inexact.add(self.phase)

    def _resume(self) -> bool:
        may_start = self._is_on and self.recorder.source is None
        if may_start and self.recorder.start(has_steps=self.phase != "loading"):
            self._note(Ledger.phase_began, self.phase, None)
            self._note(Ledger.stage_began, "between", self.step, None)
        return self.recorder.source is not None

    def _reconcile(self, arguments: Any = None) -> float | None:
        with self.budget, undisturbed():
            census = Census(arguments=arguments)
            self.figures.count(census, self.phase, self.step)
            return self.recorder.reconcile(census) if self.recorder.can_drain() else None

    def census_taken(self, census: Census) -> None:
        if self._is_on:
            self.figures.count(census, self.phase, self.step)
        if self.recorder.can_drain() and self.recorder.reconcile(census) > _MOST_UNHEARD:
            self.figures.inexact.add(self.phase)
        self.recorder.note_booked()
        self._threads.look()

    def loaded(self, batch: Batch) -> None:
        self._loaded = batch if batch.size else None
        self._loaded_rows, self._trained_rows = batch.size, None
        if self.recorder.source:
            self._note(Ledger.batch_came, batch.addresses)
            self.studies.note_boundary()

    def call_began(self, arguments: Any, batch: Batch, site: object, place: Place | None) -> None:
        phase = "training" if torch.is_grad_enabled() else "evaluation"
        entrance = "loader" if self._loaded else site
        first = self._loaded or batch
        is_entrance = first.size and self._entrances.setdefault(phase, entrance) == entrance
        # A loader's first tensor may be the labels, or be padded on its way to the model.
        elements = max(first.elements, batch.elements)
        is_larger = elements > self._largest.get(phase, 0) * _NEW_RECORD
        if is_larger:
            self._largest[phase] = elements
        if phase == "evaluation":
            self._count_down([phase])
        is_new = (phase, site) not in self._sites and len(self._sites) < _MOST_SITES
        if is_new:
            self._sites.add((phase, site))
        self.studies.note_call(site, phase == "training")
        self._enter(phase, is_larger or is_new, first.size if is_entrance else None, arguments)
        if is_larger or is_new:
            self._study()
        self._batch_size = self._given_batch_size or first.size
        self._follows_training = bool(batch.size) and batch.size == self._trained_rows
        if self.recorder.source:
            self._note(Ledger.batch_came, batch.addresses)
            self._begin_stage("forward", phase, place)
            self._first_node = next_node_number()

    def _begin_stage(self, stage: str, phase: str, place: Place | None, outputs: Any = ()) -> None:
        self.studies.tell(Study.stage_began, stage, phase, outputs)
        self._note(Ledger.stage_began, stage, self.step, place)

    def layer_began(self, module: Any, arguments: Any) -> None:
        self.studies.tell(Study.call_began, module, arguments, self._batch_size, self._follows_training)

    def layer_ended(self, module: Any, output: Any) -> None:
        self.studies.tell(Study.call_ended, module, output)

    def _study(self) -> None:
        if self.recorder.source and self._affords_a_window():
            self._window_ends_at = max(self._window_ends_at, self.budget.spent + _SECONDS_A_WINDOW)
            self.studies.begin(self.phase, self._seconds_a_study, self.traces_lines)

    def _send_timeline(self, device: str, **members: object) -> None:
        self._send("timeline", device=self._device_name(device), **members)

    def call_ended(self) -> None:
        self._note(Ledger.call_ended, next_node_number() != self._first_node)

    def backward_began(self, outputs: Any, place: Place | None) -> None:
        self._has_backward, self._trained_rows = True, self._loaded_rows
        self._enter("training", False, self._loaded.size if self._loaded else None)
        if self.recorder.source:
            self._begin_stage("backward", self.phase, place, outputs)
        if self._window and not self.recorder.can_drain():
            self._reconcile()
        if self._variables and not self._variables.is_exhausted:
            start = time.thread_time()
            self._note_saved(outputs)
            self._variables.spent += time.thread_time() - start

    def _note_saved(self, outputs: Any) -> None:
        with undisturbed():
            nodes = nodes_behind(roots_of(outputs))
            saved = [address_of(it) for tensor in saved_by(nodes) for it in storages_of(tensor)]
            is_shown = all(tensor is not None for node in nodes for _, tensor in saved_in(node))
        self._note(Ledger.reading_began, _BACKWARD, saved, None)
        if is_shown:
            self._note(Ledger.graph_shown)

    def backward_ended(self) -> None:
        self._note(Ledger.reading_ended, _BACKWARD, False)
        self._note(Ledger.stage_left, "gradients")
        # Lightning and L-BFGS run the whole step inside the optimizer's.
        self._begin_stage("optimizer" if self._in_optimizer else "between", self.phase, self._optimizer_place)
        self.studies.tell(Study.see_gradients)
        self.studies.note_boundary()
        self.recorder.undecided_since = time.time_ns()

    def optimizer_began(self, optimizer: Any, place: Place | None) -> None:
        self._in_optimizer, self._optimizer_place = True, place
        if self.studies.is_new(optimizer) and self._is_on and self._affords_a_window():
            # With accumulation, the first step comes long after the first calls.
            if self.recorder.source is None:
                self._open_window(self.phase)
            self._study()
        self._begin_stage("optimizer", "training", place)

    def optimizer_ended(self, optimizer: Any) -> None:
        self._in_optimizer, self._optimizer_place = False, None
        if self.recorder.source:
            self.studies.tell(Study.stage_began, "between", "training")
            self.studies.tell(Study.see_optimizer, optimizer)
            self._note(Ledger.stage_left, "state")
        self._enter("training", False, None)
        self._note(Ledger.stage_began, "between", self.step, None)
        self.recorder.undecided_since = time.time_ns()

    def _enter(self, phase: str, is_new: bool, batch_size: int | None, arguments: Any = None) -> None:
        recorder, before, kind = self.recorder, self.phase, self.step_kind
        if not self._is_on:
            return
        if phase != before:
            self.read_gpus()
            self._threads.look()
        self.phase, self._loaded = phase, None
        if recorder.source is None or (recorder.source is recorder.host and not recorder.can_drain()):
            self.figures.inexact.add(phase)
        # What was made since the last step, such as this batch, belongs to this phase.
        since, recorder.undecided_since = recorder.undecided_since, None
        if (phase, kind) not in self._seen or (is_new and self._affords_a_window()):
            self._seen.add((phase, kind))
            self._note(Ledger.phase_began, phase, self._given_batch_size or batch_size, at=since)
            self._open_window(before, arguments)
        self._note(Ledger.phase_began, phase, self._given_batch_size or batch_size, at=since)

    def _affords_a_window(self) -> bool:
        return self.budget.allows(-_SECONDS_FOR_WINDOWS)

    def _open_window(self, phase_before: str, arguments: Any = None) -> None:
        if self.recorder.has_wrong_source():
            self.pause()
        was_recording = self.recorder.source is not None
        self._resume()
        if not was_recording or (self.phase, "counted") not in self._seen:
            self._seen.add((self.phase, "counted"))
            if (self._reconcile(arguments) or 0) > _MOST_UNHEARD:
                self.figures.inexact.add(phase_before)
        # The steps lose nothing if recording begins only with them, or if a GPU lists all that is alive.
        has_lost_nothing = self.recorder.source is self.recorder.gpu or not self.recorder.gaps
        if phase_before == "loading" and self.recorder.source and not was_recording and has_lost_nothing:
            self.figures.inexact, self.recorder.gaps = {"loading"}, 0
        self._window[self.phase], self._extra_steps = _STEPS_IN_A_WINDOW, 0
        self._window_ends_at = self.budget.spent + _SECONDS_A_WINDOW
        self.trace_lines()

    def trace_lines(self) -> None:
        can_trace = self.traces_lines and self.recorder.can_drain() and self._tracer.is_free()
        if can_trace and not self._variables:
            with unobserved():
                self._variables = Variables(self._note, _SECONDS_A_WINDOW, sys._getframe())
            self._tracer.add(self._variables)

    def stop_tracing(self, with_the_program: bool = False) -> None:
        if variables := self._variables:
            self._note_classes()
            self._variables = None
            self._tracer.remove(variables)
            self.budget.spent += variables.spent
            self._note(Ledger.tracing_ended, with_the_program)

    def stepped(self, memory: float, is_main: bool, arguments: Any) -> None:
        """`memory` is what the counters say is in use."""
        if not self._is_on:
            return
        if is_main:
            self._count_down(list(self._window))
            self._step_began = time.time_ns()
        if time.monotonic() > self._tick_overdue:
            self.tick()
        has_risen = time.monotonic() > self._next_reading and self.read_gpus()
        if self.recorder.source:
            self._memory = memory
        elif memory - self._memory > self._reported * (_NEW_RECORD - 1) > 0:
            self._memory, has_risen = memory, True
        if has_risen and not self._window and self._affords_a_window():
            self._open_window(self.phase, arguments)

    def _count_down(self, phases: list[str]) -> None:
        for phase in self._window.keys() & phases:
            self._window[phase] -= 1
            if self._window[phase] <= 0 and not self._is_still_rising():
                del self._window[phase]
                if not self._window:
                    self._close_window()

    def _is_still_rising(self) -> bool:
        if self._extra_steps >= _MOST_EXTRA_STEPS or not self.recorder.can_drain():
            return False
        self._extra_steps += 1
        self.recorder.drain()
        marks = self.recorder.ledger.marks
        return self._extra_steps == 1 or any(mark.time > self._step_began for mark in marks)

    def _close_window(self) -> None:
        self._window.clear()
        if not self.is_borrowed:
            self.stop_tracing()
        self.tick()
        self.report()

    def borrow(self, wanted: bool) -> None:
        """For finding where a leak's tensors are made."""
        self.is_borrowed = wanted
        if wanted:
            self._window_ends_at = self.budget.spent + _SECONDS_A_WINDOW
            if self._resume():
                self.trace_lines()
        elif not self._window:
            self.stop_tracing()

    def catch_up(self) -> None:
        if self.recorder.can_drain():
            self.recorder.drain(everything=True)

    def tick(self) -> None:
        """Takes in what has been recorded, and stops if that has cost too much."""
        self._tick_overdue = time.monotonic() + _LONGEST_WITHOUT_A_TICK
        if self._variables and self._variables.is_exhausted:
            self.stop_tracing()
        if not self.recorder.can_drain():
            return
        is_needed = self._window or self.is_borrowed or self.studies.current
        is_wanted = is_needed and self.budget.spent < self._window_ends_at
        if self.recorder.has_wrong_source() or not (is_wanted or self._records_throughout()):
            self.pause()
        elif self.recorder.source is self.recorder.host or time.process_time() > self._next_snapshot:
            self.recorder.drain()
            self._next_snapshot = time.process_time() + _SECONDS_BETWEEN_SNAPSHOTS
        if self.recorder.source is None:
            self.figures.inexact.add(self.phase)
        if self.recorder.ledger.highest > self._reported * _WORTH_REPORTING:
            self.report()

    def _records_throughout(self) -> bool:
        return not self.recorder.gaps and self.budget.allows()

    def pause(self) -> None:
        self.studies.end("cut short")
        self.stop_tracing()
        self._window.clear()
        self.figures.inexact.add(self.phase)
        if self.recorder.can_drain():
            self.recorder.drain(go_on=False)
            self.report()
            self.recorder.forget()

    def give_way(self) -> None:
        """To the program's own profiler."""
        self.pause()
        if self.recorder.source is self.recorder.host:
            self.recorder.host.displace()

    def give_up_history(self) -> None:
        """The program wants the allocator's history for itself."""
        if self.recorder.source is self.recorder.gpu:
            self.pause()
        self.recorder.gpu.is_taken = True

    def switch_off(self) -> None:
        """In a loader's worker, whose tensors are no part of the peak."""
        self._is_on = False
        self.abandon()

    def read_gpus(self, before_a_reset: bool = False) -> bool:
        """Says whether an allocator's high-water mark has risen well above what was recorded."""
        self._next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS
        self._last_reading = time.time_ns()
        risen_to = self.figures.read_gpus(self.phase, self.step, before_a_reset)
        return self.recorder.source is None and risen_to > self._reported * _NEW_RECORD

    def exit_began(self) -> None:
        if self.phase != "loading":
            self.recorder.undecided_since = self.recorder.undecided_since or time.time_ns()
        self._note(Ledger.stage_began, "between", self.step, None)
        if not self.recorder.source:
            self.read_gpus()

    def finish(self, with_the_program: bool, has_failed: bool) -> None:
        is_settled = with_the_program and bool(self._variables and not self._variables.is_exhausted)
        self.studies.end("failed" if has_failed else "last" if with_the_program else "stopped")
        # A first step that failed may have been on its way to a backward pass.
        self._has_backward |= has_failed and self.step <= 1
        self.stop_tracing(is_settled)
        self._threads.look()
        ledger, ended = self.recorder.ledger, self.recorder.undecided_since if with_the_program else None
        if ended:
            self._note(Ledger.steps_ended)
        if self.recorder.can_drain():
            self.recorder.drain(go_on=False)
            has_risen_since = any("finishing" in account.marks for account in ledger.accounts.values())
        else:
            self.figures.inexact.add(self.phase)
            has_risen_since = ended is not None and ended < self._last_reading
        self.phase = "finishing" if has_risen_since else self.phase
        self.read_gpus()
        self.report(is_settled, final=True)
        self.recorder.forget()

    def abandon(self) -> None:
        """In a forked process, or after a fault."""
        self._threads.stop()
        self.studies.current = None
        if self.recorder.can_drain():
            self.recorder.discard()

    def report(self, is_settled: bool = False, final: bool = False) -> None:
        if self._is_on:
            with self.budget, undisturbed():
                self._reported = self.recorder.ledger.highest
                self._note_classes()
                figures = self.figures.written(is_settled)
                self._send("peaks", **figures, has_backward=self._has_backward, final=final)

    def _note_classes(self) -> None:
        for layout in self._variables.layouts.values() if self._variables else ():
            self.figures.classes.update(layout.names)
