"""Notices threads that may allocate tensors, since the CPU's profiler hears only of the main one."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType

from ...census.frames import is_torchs, other_threads_run_users_code, runs_users_code

# A library's own thread, such as a logger's, is not slowed for longer.
_MOST_EVENTS = 100_000


class _Count(threading.local):
    events = 0


class OtherThreads:
    """Each new thread is followed until it first runs the user's code or torch's."""

    def __init__(self, on_work: Callable[[], None]) -> None:
        self._on_work = on_work
        self._count = _Count()
        self._working: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def follow(self) -> None:
        if threading.getprofile() is None:
            threading.setprofile(self._hear)

    def stop(self) -> None:
        if threading.getprofile() == self._hear:
            threading.setprofile(None)

    @property
    def may_be_working(self) -> bool:
        """Those that are older than the watcher were never followed."""
        is_alive = any(thread in self._working for thread in threading.enumerate())
        return is_alive or other_threads_run_users_code()

    def _hear(self, frame: FrameType, event: str, _: object) -> None:
        self._count.events += 1
        if event == "call" and (runs_users_code(frame) or is_torchs(frame.f_code.co_filename)):
            sys.setprofile(None)
            self._working.add(threading.current_thread())
            self._on_work()
        elif self._count.events > _MOST_EVENTS:
            sys.setprofile(None)
