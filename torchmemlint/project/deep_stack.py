"""Runs the parser and the analysis on a stack that suits their recursion, and under a clock."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_STACK_BYTES = 255 * 2**20
_RECURSION_LIMIT = 50_000
# CPython keeps its frames in chunks of 16 KiB, and maps and unmaps one whenever a call crosses their edge.
# One frame this large gets a chunk of 1 MiB, whose other half then holds the frames below it.
_FRAME_SLOTS = 2**16
_SECONDS_BETWEEN_LOOKS = 0.5
# Enough to word the findings that an interrupted check has.
_SECONDS_TO_WIND_UP = 3
_lock = threading.Lock()


class OutOfTime(BaseException):
    """Comes from outside, at any line, as KeyboardInterrupt does."""


class _DeepThread(threading.Thread):
    """Work that is already on one stays there."""

    def __init__(self, target: Callable[[], None]) -> None:
        super().__init__(target=target, daemon=True)
        self.deadline = math.inf
        # With it held, OutOfTime cannot come after the work that it is meant for.
        self.clock = threading.Lock()

    def within(self, seconds: float, work: Callable[[], T]) -> T:
        outer = self.deadline
        try:
            self.deadline = min(outer, time.process_time() + seconds)
            return work()
        finally:
            with self.clock:
                self.deadline = outer


def on_deep_stack(work: Callable[[], T], seconds: float = math.inf) -> T:
    """Run `work` with room for the recursion that code within the limits can cause.

    After so many `seconds` of the processor's time, OutOfTime is raised in it. Wrap a row of such calls
    in one more: each new thread may start on another core, with cold caches.
    """
    if isinstance(current := threading.current_thread(), _DeepThread):
        return current.within(seconds, work)
    results: list[T] = []
    failures: list[BaseException] = []
    # After Ctrl-C, `join` may take a running thread for ended.
    done = threading.Event()

    def run() -> None:
        try:
            results.append(thread.within(seconds, work))
        except BaseException as failure:
            failures.append(failure)
        finally:
            done.set()

    run.__code__ = run.__code__.replace(co_stacksize=_FRAME_SLOTS)
    with _lock:
        recursion_limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(recursion_limit, _RECURSION_LIMIT))
        thread = _DeepThread(run)
        stack_size = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
            _wait_for(thread)
        except KeyboardInterrupt:
            # Left running, it would share the meter and the arenas with the next check.
            _raise_in(thread, KeyboardInterrupt)
            done.wait(_SECONDS_TO_WIND_UP)
            raise
        finally:
            threading.stack_size(stack_size)
        sys.setrecursionlimit(recursion_limit)
    if failures:
        raise failures[0]
    return results[0]


def _wait_for(thread: _DeepThread) -> None:
    thread.join(_SECONDS_BETWEEN_LOOKS)
    while thread.is_alive():
        with thread.clock:
            if time.process_time() > thread.deadline:
                _raise_in(thread, OutOfTime)
                thread.deadline = time.process_time() + _SECONDS_TO_WIND_UP
        thread.join(_SECONDS_BETWEEN_LOOKS)


def _raise_in(thread: threading.Thread, error: type[BaseException]) -> None:
    import ctypes

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(error))
