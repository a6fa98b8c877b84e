"""What instrumented code calls. A probe keeps no tensor, changes no value and raises nothing.

Code that `torch.compile` traces is left as it is.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import time
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling

from ..census.census import undisturbed
from ..census.frames import is_own, place_of, stack
from ..usage import HeapReader, gpu_room, gpu_usage
from ..watch.failures import is_out_of_memory
from .gauges import GAUGES
from .gauges.base import Unmeasurable
from .instances import Instances
from .plan import FEWEST_READINGS, Cost

_Value = TypeVar("_Value")
_Holder = Callable[[], object]
# More items than this are data, of which a few stand for all.
_MOST_STAGES = 16
_SECOND_USE = ("backward through the graph a second time", "modified by an inplace operation")


def _cause_of(error: BaseException) -> str | None:
    if is_out_of_memory(error):
        return "memory"
    is_second_use = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _SECOND_USE)
    return "backward" if is_second_use else None


def _outcomes_in(value: object) -> tuple[bool, ...]:
    """A mask is data, and decides nothing. Reading a tensor's one value would wait for its device."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        with undisturbed():
            return (True, False) if torch.Tensor.dim(value) else ()  # type: ignore[arg-type]
    if kind.__module__ == "numpy" and getattr(value, "shape", None):
        return True, False
    return (bool(value),) if kind.__module__ in ("builtins", "numpy") else ()


def describe(error: BaseException) -> str:
    first = str(error).strip().partition("\n")[0].partition(" (or directly")[0]
    return f"{type(error).__name__}: {first[:160]}" if first else type(error).__name__


class Probe:
    is_snippet = False

    def __init__(
        self,
        gauge: str,
        send: Callable[..., None],
        gpu_name: Callable[[int], str],
        on_tick: Callable[[Probe], None],
    ) -> None:
        self.steps = 0
        self.executions = 0
        self.readings = 0
        self.last_read_step = 0
        self.is_measuring = False
        self.gauge = GAUGES[gauge](self)
        self.send = send
        self._on_tick = on_tick
        self.laps = 0
        self.instances = Instances()
        # Whether the line runs for the object that it first ran for in this step.
        self.leads = True
        self._leader: object = None
        self._entered_in_step = -1
        self._collected: list[object] = []
        self._outcomes: set[tuple[int, bool]] = set()
        self._stages_left: dict[int, int] = {}
        # Stands for all the lines that have led to the one that is measured.
        self.caller = 0
        self._callers: set[tuple[str, int]] = set()
        self._spent = 0.0
        self._heap = HeapReader()
        self._broken = False
        self._gpu_name = gpu_name
        self._told_gpus: set[int] = set()

    def tick(self) -> None:
        """A step begins."""
        if is_compiling():
            return
        self.steps += 1
        now = time.perf_counter()
        usage = {"host": self._heap.read() if self._heap.is_ready else None, **self._device_usage()}
        self.send("step", step=self.steps, time=now - self._spent, **usage)
        self._spent += time.perf_counter() - now
        self._ask(self.gauge.tick)
        self._on_tick(self)

    def tick_for(self, owner: object) -> None:
        """The step's function is called for this object."""
        if not is_compiling() and self.instances.comes_round(owner, self.steps):
            self.tick()

    def clock(self) -> float:
        """The time once the GPUs have done their queued work. That wait is the program's, and not ours."""
        if not self._told_gpus:
            self._device_usage()
        start = time.perf_counter()
        for index in self._told_gpus:
            torch.cuda.synchronize(index)
        now = time.perf_counter()
        self._spent -= now - start
        return now

    @contextlib.contextmanager
    def lap(self) -> Iterator[None]:
        """Around the loop, which may run once for each epoch."""
        self.laps += 1
        try:
            yield
        except Exception as error:
            self.failed(error)
            raise
        finally:
            self._collected.clear()

    def statement(
        self, *holders: _Holder, owner: _Holder | None = None
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if is_compiling() else _Execution(self, holders, owner)

    def evaluate(self, expression: Callable[[], _Value], *holders: _Holder) -> _Value:
        with self.statement(*holders):
            return expression()

    def collect(self, element: _Value) -> _Value:
        """A comprehension's result has no name yet, so its elements are listed here until it is complete."""
        with self.statement(lambda: self._collected):
            self._collected.append(element)
        return element

    def begin(self) -> None:
        self._ask(self.gauge.begin)

    def watch(self, value: _Value) -> _Value:
        self._ask(functools.partial(self.gauge.watch, value))
        return value

    def condition(self, number: int, value: _Value) -> _Value:
        if not is_compiling():
            self.saw(number, _outcomes_in(value))
        return value

    def stages(self, number: int, items: _Value) -> _Value:
        """A loop round the steps begins. If it does so again, it has been through its items."""
        if not is_compiling():
            self.saw(number, [number in self._stages_left])
            count = operator.length_hint(items) if type(items).__module__ == "builtins" else 0
            self._stages_left[number] = count if 0 < count <= _MOST_STAGES else FEWEST_READINGS
        return items

    def next_stage(self, number: int) -> None:
        if not is_compiling():
            self._stages_left[number] -= 1
            self.saw(number, [self._stages_left[number] <= 0])

    def saw(self, condition: int, outcomes: Iterable[bool]) -> None:
        for outcome in outcomes:
            if (condition, outcome) not in self._outcomes:
                self._outcomes.add((condition, outcome))
                self.send("outcome", condition=condition, outcome=outcome, step=self.steps)

    def called(self, *arguments: object) -> None:
        self.tick()
        self.executions += 1
        self._ask(functools.partial(self.gauge.leave, arguments))

    def finish(self) -> None:
        self._ask(self.gauge.finish)

    def failed(self, error: BaseException, here: bool = False) -> bool:
        """Reports an error that is evidence: no memory, or a backward pass into an earlier step."""
        cause = _cause_of(error)
        if cause == "memory" or (cause == "backward" and self.gauge.late_visit == self.steps > 0):
            self.send("raised", step=self.steps, cause=cause, message=describe(error), here=here)
            return True
        return False

    def report(self, cost: Cost) -> None:
        self.readings += 1
        self.last_read_step = self.steps
        self.send("reading", step=self.steps, lap=self.laps, cost=cost, caller=self.caller)

    def enter(self, holders: Iterable[_Holder], owner: _Holder | None) -> bool:
        """Whether this execution is measured: only an object's first in a step, so that readings compare."""
        self.executions += 1
        if self.executions == 1:
            self.send("ran")
        lines = tuple(place_of(it) for it in stack(sys._getframe()) if not is_own(it.f_code.co_filename))
        for line in () if self.is_snippet else lines:
            if line not in self._callers:
                self._callers.add(line)
                self.send("caller", path=line[0], line=line[1])
        is_first = any(self.instances.visit(it, self.steps) for it in values_of([owner] if owner else []))
        if not self.steps or self.steps != self._entered_in_step:
            self._entered_in_step, self._leader = self.steps, self.instances.current
        elif not is_first and not self.gauge.wants_repeats():
            return False
        self.leads, self.caller = self._leader is self.instances.current, hash(lines)
        self._ask(lambda: self.gauge.enter(values_of(holders)))
        return True

    def leave(self, holders: Iterable[_Holder], error: BaseException | None) -> None:
        if error is None:
            self._ask(lambda: self.gauge.leave(values_of(holders)))
        else:
            self._ask(self.gauge.abandon)
            self.failed(error, here=True)
        if not self._told_gpus:
            self._device_usage()

    def _device_usage(self) -> dict[str, object]:
        """Summed over the GPUs in use. Each is introduced to the parent when it is first seen."""
        gpus = gpu_usage(torch.cuda)
        for index in sorted(gpus.keys() - self._told_gpus):
            self._told_gpus.add(index)
            self.send("gpu", name=self._gpu_name(index), room=gpu_room(torch.cuda, index))
        if not gpus:
            return {}
        allocated, reserved, peak = map(sum, zip(*gpus.values(), strict=True))
        by_name = {self._gpu_name(index): usage.allocated for index, usage in gpus.items()}
        return {"device": allocated, "reserved": reserved, "device_peak": peak, "gpus": by_name}

    def _ask(self, question: Callable[[], Cost | None]) -> None:
        if self._broken or is_compiling():
            return
        start = time.perf_counter()
        self.is_measuring = True
        try:
            with undisturbed():
                cost = question()
        except Exception as error:
            self._broken = True
            failure = f"the probe failed ({describe(error)})"
            self.send("doubt", text=str(error) if isinstance(error, Unmeasurable) else failure)
            return
        finally:
            self.is_measuring = False
        if cost is not None:
            self.report(cost)
        self._spent += time.perf_counter() - start


class _Execution(contextlib.AbstractContextManager[None]):
    def __init__(self, probe: Probe, holders: tuple[_Holder, ...], owner: _Holder | None) -> None:
        self._probe = probe
        self._holders = holders
        self._owner = owner

    def __enter__(self) -> None:
        self._measured = self._probe.enter(self._holders, self._owner)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._measured:
            self._probe.leave(self._holders, error)


def values_of(holders: Iterable[_Holder]) -> list[object]:
    values = []
    for holder in holders:
        # Before the first step, the holder may not exist yet.
        with contextlib.suppress(Exception):
            value = holder()
            values.append(value.__self__ if isinstance(value, types.MethodType) else value)
    return values
