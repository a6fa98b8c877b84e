"""Calls a function in the main thread now and then, as a signal would, but without taking one."""

from __future__ import annotations

import _thread
import ctypes
from collections.abc import Callable
from typing import Any

# A busy thread makes 35,000 allocations in this time, and the profiler needs 2 kB to hand over each.
_SECONDS = 0.05
# As it was before `OtherThreads` wrapped it.
_start_thread = _thread.start_new_thread


class Timer:
    """Python may still hold a pointer to it after `stop`, so there is only one."""

    def __init__(self) -> None:
        self._activity: Any = None
        self._action: Callable[[], None] | None = None
        self._stopped = _thread.allocate_lock()
        self._is_pending = False

    @property
    def is_running(self) -> bool:
        return self._action is not None

    def start(self, action: Callable[[], None], activity: Any) -> None:
        self.stop()
        self._activity = activity
        self._action, self._stopped = action, _thread.allocate_lock()
        self._stopped.acquire()
        # Unlike a `threading.Thread`, the program does not find this one among its own.
        _start_thread(self._run, (self._stopped,))

    def stop(self) -> None:
        if self._action:
            self._action = None
            self._stopped.release()

    def _run(self, stopped: _thread.LockType) -> None:
        while not stopped.acquire(timeout=_SECONDS):
            if not self._is_pending:
                self._is_pending = True
                # Unlike a callback of ctypes, this lets a `KeyboardInterrupt` through.
                if ctypes.pythonapi.Py_AddPendingCall(
                    ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(self)
                ):
                    self._is_pending = False

    def __bool__(self) -> bool:
        try:
            # A compiler would try to compile whatever is called from here.
            if (action := self._action) and not self._activity.compiled:
                action()
        finally:
            # Not sooner: a traced Python 3.11 spins for ever on a call that is pending inside another.
            self._is_pending = False
        return False


TIMER = Timer()
