"""Hears of each event in the program, and hands it to the clock and to what records leaks and the peak."""

from __future__ import annotations

import os
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import torch

from ..census.frames import is_own
from ..census.literals import Source
from ..signals import undisturbed
from ..untraced import untraced
from ..usage import HeapReader, gpu_usage, most_resident_bytes, resident_bytes
from .building import Building
from .clock import Clock, Loop, call_site
from .counters import Budget
from .failures import frames_left_by, message_of, out_of_memory_behind
from .hooks import AfterImport, Hooks
from .leaks.finder import LeakFinder
from .options import Options
from .peak.batches import Batch
from .peak.timer import TIMER
from .peak.tracker import PeakTracker
from .routine import Routine
from .tracing import Tracer

# What looking for leaks may take. Each pass over a loader may start new workers.
_SECONDS, _SECONDS_IN_A_WORKER, _SHARE_OF_THE_RUN = 2.0, 0.3, 0.01
# The counters are read at each of the first steps, and then at a pace that keeps their number small.
_STEPS_ALL_READ, _READING_SHARE, _SECONDS_BETWEEN_READINGS = 32, 0.025, 0.05
_SECONDS_BETWEEN_QUESTIONS = 0.1
# With an optimizer that has not stepped yet, `--steps` waits for this many times as many lesser steps.
_PATIENCE = 64
_MOST_FAULTS = 3
# All that is heard while the program's own profiler runs, beside the main loop's steps.
_HEARD_ASIDE = ("profiler_began", "profiler_ended", "history_began", "peak_reset", "raised", "optimizer_made")


class Watcher:
    def __init__(
        self,
        options: Options,
        send: Callable[..., None],
        gpu_name: Callable[[int], str],
        between_steps: Callable[[bool], None],
    ) -> None:
        """`between_steps` may stop the program. It is told whether the steps that were asked for are done."""
        self._options = options
        self._send = send
        self._gpu_name = gpu_name
        self._between_steps = between_steps
        self._hooks = Hooks(self.tell)
        self._begin(forked=False)

    def _begin(self, forked: bool) -> None:
        options, source = self._options, Source()
        self._tracer = Tracer(self._fault)
        self._peak = PeakTracker(options, self._tracer, source, self._send, self._device_name)
        self._budget = Budget(_SECONDS, _SHARE_OF_THE_RUN, beside=self._peak.budget)
        self._clock = Clock(lambda loop: self._leaks.loop_ended(loop))
        self._leaks: LeakFinder = LeakFinder(
            options,
            self._clock,
            self._budget,
            self._tracer,
            self._peak,
            source,
            self._send,
            self._device_name,
        )
        self._leaks.is_forked = forked
        own = (name for name in vars(Watcher) if name.startswith("_on_"))
        self._handlers: dict[str, Callable[..., Loop | None]] = {
            **{name.removeprefix("_on_"): getattr(self, name) for name in own},
            "start": self._peak.start,
            "layer": self._peak.layer_began,
            "layer_ended": self._peak.layer_ended,
            "exit_began": self._peak.exit_began,
            "history_began": self._peak.give_up_history,
            "pass_ended": self._clock.end_pass,
            "raised": lambda error: self.note_failure(error, fatal=False),
            "compiled_ended": lambda: None,
        }
        self._building, self._routine = Building(), Routine()
        self._heap = HeapReader()
        self._lock = threading.RLock()
        self._busy = self._finished = self._in_worker = self._is_aside = self._has_failed = False
        self._stepped_in_backward = False
        self._faults = 0
        self._next_reading = self._next_question = self._memory = 0.0

    def start(self, after_import: AfterImport, fresh: bool) -> None:
        """Unless `fresh`, the program has already been using torch."""
        self._hooks.install(after_import)
        self.tell("start", fresh)

    def start_afresh(self) -> None:
        """In a forked process, which has its own steps."""
        self._abandon()
        self._hooks.activity.module = False
        self._hooks.backward_passes = []
        self._begin(forked=True)

    def _abandon(self) -> None:
        TIMER.stop()
        self._leaks.abandon()
        self._peak.abandon()
        self._tracer.stop()

    @undisturbed
    def tell(self, event: str, *subjects: Any) -> None:
        loop = None
        with self._lock:
            if self._busy or self._finished:
                return
            self._busy = True
            try:
                if self._routine.passes(event, subjects):
                    return
                self._catch_up()
                if self._is_aside and event not in _HEARD_ASIDE:
                    loop = self._only_count(event, subjects)
                elif self._faults < _MOST_FAULTS:
                    loop = self._handle(event, subjects)
                else:
                    self._abandon()
            except Exception as error:
                self._fault(error)
            finally:
                self._busy = False
        if loop or (self._faults >= _MOST_FAULTS and event != "tick"):
            self._ask_whether_to_stop(loop)

    def _catch_up(self) -> None:
        """With the steps that were only counted."""
        if counted := self._routine.counted:
            self._routine.counted, self._peak.step = 0, self._clock.running_step
            self._leaks.passed(counted)

    @untraced
    def _handle(self, event: str, subjects: tuple[Any, ...]) -> Loop | None:
        try:
            loop = self._handlers[event](*subjects)
        finally:
            if self._hooks.follows_calls or self._peak.recorder.source or self._tracer.is_in_use:
                self._adjust_what_is_heard()
        if loop and loop is self._clock.main:
            is_quiet = self._leaks.is_quiet and not self._hooks.follows_calls
            self._routine.step_handled(loop, is_quiet, self._options.steps)
        return loop

    def _adjust_what_is_heard(self) -> None:
        hooks = self._hooks
        needs_ticks = self._peak.recorder.source is not None or self._leaks.slows_the_program
        # Each thread starts and stops its own tracing.
        if self._tracer.is_in_use:
            self._tracer.leave() if hooks.activity.compiled else self._tracer.join()
        hooks.follows_calls = needs_ticks or self._tracer.is_in_use or self._stepped_in_backward
        hooks.follows_layers = self._peak.studies.current is not None
        if not needs_ticks:
            TIMER.stop()
        elif not TIMER.is_running:
            TIMER.start(lambda: self.tell("tick"), hooks.activity)

    def _on_tick(self) -> None:
        self._peak.recorder.has_autocast = self._hooks.has_autocast
        self._peak.tick()
        if not self._hooks.backward_passes:
            self._leaks.tick()

    def _on_marked(self) -> Loop | None:
        return self._step(self._count("marked", None))

    def _on_batch(self, loader: Any, item: Any) -> Loop | None:
        if item is None and not self._in_worker:
            self._in_worker, self._budget.seconds = True, _SECONDS_IN_A_WORKER
            self._peak.switch_off()
        batch = self._measure(item)
        loop = self._step(self._count("batch", id(vars(loader).get("_dataset"))))
        self._peak.loaded(batch)
        return loop

    def _on_call(self, arguments: Any, _: Any) -> Loop | None:
        site, batch = call_site(), self._measure(arguments)
        loop = self._step(self._count("call", site), arguments)
        self._peak.call_began(arguments, batch, site, site[0])
        return loop

    def _on_call_ended(self) -> None:
        self._peak.recorder.has_autocast = self._hooks.has_autocast
        self._peak.call_ended()

    def _on_backward(self, outputs: Any) -> Loop | None:
        site = call_site()
        self._leaks.backward_began(site, outputs)
        loop = self._step(self._count("backward", site))
        self._peak.backward_began(outputs, site[0])
        return loop

    def _on_backward_ended(self) -> Loop | None:
        self._peak.backward_ended()
        stepped, self._stepped_in_backward = self._stepped_in_backward, False
        return self._step(self._count("optimizer", call_site())) if stepped else None

    def _on_optimizer_made(self, optimizer: Any) -> None:
        self._leaks.has_optimizer = True
        self._clock.expect_optimizer(id(optimizer))

    def _on_optimizer_began(self, optimizer: Any) -> None:
        if torch._C._current_graph_task_id() < 0:
            self._peak.optimizer_began(optimizer, call_site()[0])

    def _on_optimizer(self, optimizer: Any) -> Loop | None:
        # Hooks may step an optimizer for each parameter, and all of those are one step.
        if torch._C._current_graph_task_id() >= 0:
            self._stepped_in_backward = self._hooks.follows_calls = True
            return None
        loop = self._count("optimizer", id(optimizer))
        self._peak.optimizer_ended(optimizer)
        return self._step(loop)

    def _on_parameter_made(self) -> None:
        if self._building.begins_again() and (loop := self._clock.count("built", None)):
            self._read_counters()
            self._leaks.step(loop, self._memory, may_count=True)

    def _on_compiled_began(self) -> None:
        self._peak.traces_lines = self._leaks.invites_threads = False
        self._peak.stop_tracing()
        self._tracer.stop_inviting()

    def _on_peak_reset(self) -> None:
        self._peak.read_gpus(before_a_reset=True)

    def _on_profiler_began(self) -> None:
        """One with stacks would record every call of ours, which takes gigabytes."""
        if not self._is_aside:
            self._leaks.stop_search()
            self._peak.give_way()
            self._tracer.stop()
            self._set_aside(True)

    def _on_profiler_ended(self) -> None:
        if self._is_aside:
            self._set_aside(False)

    def _set_aside(self, aside: bool) -> None:
        self._is_aside, main = aside, self._clock.main
        self._send("profiler", running=aside, steps={main.kind: main.steps} if main else {})

    def _only_count(self, kind: str, subjects: tuple[Any, ...]) -> Loop | None:
        if kind not in ("marked", "optimizer", "batch", "call", "backward") or self._clock.is_lesser(kind):
            return None
        if kind == "optimizer":
            return self._count(kind, id(subjects[0]))
        return self._count(kind, call_site() if kind in ("call", "backward") else None)

    def _measure(self, item: Any) -> Batch:
        batch = Batch(item, with_addresses=self._peak.recorder.source is not None)
        self._clock.add_work(batch.elements)
        return batch

    def _count(self, kind: str, source: object) -> Loop | None:
        self._hooks.has_steps = True
        loop = self._clock.count(kind, source)
        if loop and loop is self._clock.main:
            self._peak.step, self._peak.step_kind = self._clock.running_step, kind
        return loop

    def _step(self, loop: Loop | None, arguments: Any = None) -> Loop | None:
        if loop is None:
            return None
        if self._has_failed:
            self._has_failed = False
            self._send("recovered")
        # Every training step has one of these, which is no loop yet.
        if loop.steps == 1 and loop is self._clock.inner:
            return None
        self._read_counters()
        self._peak.stepped(self._memory, loop is self._clock.main, arguments)
        self._leaks.step(loop, self._memory, may_count=not self._hooks.backward_passes, arguments=arguments)
        return loop

    def _read_counters(self, final: bool = False) -> None:
        main, elapsed = self._clock.main, self._budget.elapsed
        is_early = main is not None and main.steps < _STEPS_ALL_READ and self._clock.inner is None
        is_due = is_early or elapsed >= self._next_reading
        if final or (is_due and self._heap.is_ready):
            self._next_reading = elapsed + max(elapsed * _READING_SHARE, _SECONDS_BETWEEN_READINGS)
            gpus = {self._gpu_name(index): gpu for index, gpu in gpu_usage(torch.cuda).items()}
            heap = self._heap.read()
            self._memory = (heap or 0) + sum(gpu.allocated for gpu in gpus.values())
            self._send(
                "progress",
                steps=main.steps if main else 0,
                step_kind=main and main.kind,
                between_steps=self._clock.inner is None,
                heap=heap,
                resident=resident_bytes(),
                most_resident=most_resident_bytes(),
                gpus=gpus,
                cost=self._budget.spent + self._peak.budget.spent,
                final=final,
            )

    def _device_name(self, device: str) -> str:
        kind, _, index = device.partition(":")
        return self._gpu_name(int(index)) if kind == "cuda" else device

    def _ask_whether_to_stop(self, loop: Loop | None) -> None:
        limit, enough = self._options.steps, False
        if limit and loop and loop is self._clock.main and not self._in_worker:
            ended = loop.steps - (not loop.ends_with_its_event)
            # What is measured beside the watcher may come after a short loop of inference.
            awaits = loop.kind != "optimizer" and (self._leaks.has_optimizer or self._options.light)
            enough = ended >= limit * (_PATIENCE if awaits else 1)
            if enough:
                loop.steps = ended
        if enough or time.monotonic() > self._next_question:
            self._next_question = time.monotonic() + _SECONDS_BETWEEN_QUESTIONS
            if torch._C._current_graph_task_id() < 0:
                self._between_steps(enough)

    def _fault(self, error: Exception) -> None:
        """The error's text may quote the program's data."""
        self._faults += 1
        last = [frame for frame in traceback.extract_tb(error.__traceback__) if is_own(frame.filename)][-1]
        self._send(
            "fault", message=f"{type(error).__name__} at {os.path.basename(last.filename)}:{last.lineno}"
        )

    @undisturbed
    def note_failure(self, error: BaseException | None, fatal: bool = True) -> None:
        """Unless `fatal`, it counts only if the program fails before another step."""
        if error := out_of_memory_behind(error):
            with self._lock:
                try:
                    frames, at = frames_left_by(error)
                    facts = {"message": message_of(error), "at": at, "step": self._clock.running_step}
                    self._has_failed = not fatal
                    self._send("out_of_memory", **facts, fatal=fatal, peaks=[])
                    # A program that recovers may run out at every step, and a census takes long.
                    if not self._is_aside and (fatal or self._budget.allows()):
                        with self._budget:
                            peaks = self._peak.figures.at_failure(frames, self._peak.phase)
                        self._send("out_of_memory", **facts, fatal=fatal, peaks=peaks)
                except Exception as fault:
                    self._fault(fault)

    @undisturbed
    def finish(self, error: BaseException | None = None, stopped: bool = False) -> None:
        with self._lock:
            if self._finished:
                return
            self._finished = True
            try:
                self._tracer.leave()
                self._catch_up()
                # A program that failed may have no memory left for a census.
                may_count = error is None and not self._hooks.backward_passes
                self._leaks.finish(stopped or error is not None, may_count)
                self._peak.finish(error is None and not stopped, has_failed=error is not None)
                self.note_failure(error)
                if self._clock.main:
                    self._read_counters(final=True)
            except Exception as fault:
                self._fault(fault)
            finally:
                self._abandon()

    def remove(self) -> None:
        self._hooks.remove()
