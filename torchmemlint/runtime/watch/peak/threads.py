"""Notices threads that may allocate tensors, since the CPU's profiler hears only of the main one.

Frames cannot tell, as in `pool.submit(operator.matmul, a, b)`. But glibc gives a thread its copy of a
library's thread-local variables only when it first uses one, and every allocation uses those of libc10.
"""

from __future__ import annotations

import _thread
import ctypes
import os
import struct
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from ...census.storages import unobserved
from ..patches import Patches

_RTLD_DI_TLS_MODID, _RTLD_DI_TLS_DATA = 9, 10
_WORD = struct.Struct("n")
# A thread's descriptor points to a table with an entry of two words for each library.
_TABLE, _ENTRY, _UNALLOCATED = _WORD.size, 2 * _WORD.size, (0, -1)


@dataclass
class _Thread:
    ident: int
    # Its processor time at the last look.
    nanoseconds: int | None = 0


class OtherThreads:
    """A thread has worked if it has ever been in torch, and has used the processor since the last look."""

    def __init__(self, on_work: Callable[[], None]) -> None:
        self._on_work = on_work
        self._patches = Patches()
        # By the system's number, since an `ident` is soon used again.
        self._alive: dict[int, _Thread] = {}

    def follow(self) -> None:
        with unobserved():
            _library_number()
        for thread in threading.enumerate():
            if thread.ident and thread.native_id and thread is not threading.main_thread():
                self._alive[thread.native_id] = _Thread(thread.ident, _processor_time(thread.native_id))
        self._patches.wrap(threading.Thread, "_bootstrap_inner", self._followed)
        self._patches.wrap(_thread, "start_new_thread", self._starting)
        # From Python 3.11, a thread that is running already ends with this.
        self._patches.wrap(threading.Thread, "_delete", self._ending)

    def stop(self) -> None:
        self._patches.undo()

    def look(self) -> None:
        for native_id, thread in self._alive.copy().items():
            # One that has ended meanwhile has answered for itself.
            if _has_worked(native_id, thread) and native_id in self._alive:
                self._on_work()

    def _starting(self, start: Any) -> Any:
        return lambda function, *rest: start(self._followed(function), *rest)

    def _followed(self, function: Any) -> Any:
        run = self._ending(function)

        def begin(*args: Any, **kwargs: Any) -> Any:
            self._alive[threading.get_native_id()] = _Thread(threading.get_ident())
            return run(*args, **kwargs)

        return begin

    def _ending(self, function: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            finally:
                native_id = threading.get_native_id()
                if (thread := self._alive.get(native_id)) and _has_been_in_torch(thread.ident):
                    self._on_work()
                self._alive.pop(native_id, None)

        return run


def _has_worked(native_id: int, thread: _Thread) -> bool:
    before, thread.nanoseconds = thread.nanoseconds, _processor_time(native_id)
    if thread.nanoseconds == before:
        return False
    # One that has ended unseen leaves nothing to read.
    return thread.nanoseconds is None or _has_been_in_torch(thread.ident)


def _processor_time(native_id: int) -> int | None:
    """None if the thread has ended."""
    # Elsewhere, any thread may have run.
    if sys.platform != "linux":
        return time.monotonic_ns()
    try:
        # Linux's name for the thread's clock. `pthread_getcpuclockid` may crash on one that has ended.
        return time.clock_gettime_ns(~native_id << 3 | 6)
    except OSError:
        return None


def _has_been_in_torch(ident: int) -> bool:
    """True if that cannot be told."""
    library = _library_number()
    return library is None or _variables_at(ident, library) not in _UNALLOCATED


@cache
def _library_number() -> int | None:
    """libc10's place in the table, if that gives what `dlinfo` does. To be first called `unobserved`."""
    number, variables = ctypes.c_size_t(), ctypes.c_ssize_t()
    try:
        handle = ctypes.c_void_p(ctypes.CDLL("libc10.so", os.RTLD_NOLOAD | os.RTLD_LAZY)._handle)
        dlinfo = ctypes.CDLL(None).dlinfo
    except (AttributeError, OSError):
        return None
    dlinfo(handle, _RTLD_DI_TLS_MODID, ctypes.byref(number))
    dlinfo(handle, _RTLD_DI_TLS_DATA, ctypes.byref(variables))
    is_as_expected = variables.value and _variables_at(threading.get_ident(), number.value) == variables.value
    return number.value if is_as_expected else None


def _variables_at(ident: int, library: int) -> int | None:
    """Read through a file, where an address that is no longer valid gives an error and not a crash."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:

            def word(address: int) -> int:
                return int(_WORD.unpack(os.pread(memory.fileno(), _WORD.size, address))[0])

            table = word(ident + _TABLE)
            # The entry before the first is the table's length. An old thread's may lack the library.
            return word(table + library * _ENTRY) if library <= word(table - _ENTRY) else 0
    except (OSError, OverflowError, struct.error):
        return None
