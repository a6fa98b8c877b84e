"""Tells listeners of each line that runs, for a step or two."""

from __future__ import annotations

import functools
import sys
import threading
import time
from collections.abc import Callable, Collection
from types import BuiltinFunctionType, FrameType
from typing import Any

import torch

from ..census.frames import is_own, is_torchs, is_users, stack, variables
from ..census.storages import unobserved
from ..signals import undisturbed
from .patches import Patches

# What a trace function costs for each call that it only declines, roughly.
_SECONDS_A_CALL, _SECONDS_TO_TURN_AWAY = 1e-6, 3e-7


@functools.lru_cache(8192)
def _is_never_followed(file: str) -> bool:
    return is_own(file) or is_torchs(file)


def _imports_a_library(frame: FrameType) -> bool:
    if frame.f_code.co_name != "<module>" or is_users(frame.f_code.co_filename):
        return False
    return frame.f_back is not None and frame.f_back.f_code.co_filename == "<frozen importlib._bootstrap>"


def next_node_number() -> int:
    """Torch numbers the graph nodes that each thread makes."""
    return int(torch._C._autograd._get_sequence_nr())


class Listener:
    """It hears no more once it has taken `seconds`."""

    # The names of the C functions whose calls it hears of, for as long as it has any.
    functions: Collection[str] = ()

    def __init__(self, seconds: float) -> None:
        self.spent = 0.0
        self._seconds = seconds

    @property
    def is_exhausted(self) -> bool:
        return self.spent > self._seconds

    def follows(self, frame: FrameType) -> bool:
        raise NotImplementedError

    def hear(self, frame: FrameType, event: str) -> None:
        """The event is one of `sys.settrace`'s, or "joined" when a thread's tracing begins or goes on."""
        raise NotImplementedError

    def hear_function(self, name: str, is_beginning: bool) -> None:
        raise NotImplementedError


class Tracer:
    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self.met_another = False
        # The threads that are traced.
        self.joined: set[int] = set()
        self._listeners: list[Listener] = []
        self._on_fault = on_fault
        self._lock = threading.RLock()
        self._invitations = Patches()
        self._function, self._profiler = self._trace, self._profile
        self._declined = 0
        # The threads that are importing a library.
        self._importing: set[int] = set()

    @property
    def is_in_use(self) -> bool:
        return bool(self._listeners or self.joined)

    def is_free(self) -> bool:
        """Whether no debugger or coverage tool traces this thread."""
        return sys.gettrace() in (None, self._function)

    def add(self, listener: Listener) -> None:
        self._listeners = [*self._listeners, listener]
        # So that it hears of the frames that are already running.
        self.leave()

    def remove(self, listener: Listener) -> None:
        self._listeners = [other for other in self._listeners if other is not listener]
        if not self._listeners:
            self.stop()

    def stop(self) -> None:
        self._listeners = []
        self.stop_inviting()
        self.leave()

    def stop_inviting(self) -> None:
        self._invitations.undo()

    def invite_threads(self) -> None:
        """Python cannot trace a thread from another, so each joins when it next waits or takes a lock."""
        self._invitations.undo()
        for owner, name in ((threading.Condition, "__enter__"), (threading.Thread, "run"), (time, "sleep")):
            self._invitations.wrap(owner, name, self._joining)

    def _joining(self, function: Any) -> Any:
        def join_and_call(*args: Any, **kwargs: Any) -> Any:
            self.join(is_invited=True)
            return function(*args, **kwargs)

        return join_and_call

    @undisturbed
    def join(self, is_invited: bool = False) -> None:
        listeners = [listener for listener in self._listeners if not listener.is_exhausted]
        if not listeners:
            self.leave()
        elif not self.is_free():
            self.met_another = True
        elif sys.gettrace() is None:
            self.joined.add(threading.get_ident())
            frames = [frame for frame in stack(sys._getframe(1)) if not is_own(frame.f_code.co_filename)]
            followed = [frame for frame in frames if any(listener.follows(frame) for listener in listeners)]
            for frame in followed:
                frame.f_trace = self._function
            # Listeners call torch, after which an idle thread would pass for one that allocates.
            if followed or (frames and not is_invited):
                self._tell(listeners, frames[0], "joined")
            sys.settrace(self._function)
        self._set_profiler(sys.gettrace() is self._function and any(it.functions for it in listeners))

    def _set_profiler(self, is_wanted: bool) -> None:
        if sys.getprofile() is (None if is_wanted else self._profiler):
            sys.setprofile(self._profiler if is_wanted else None)

    def _profile(self, _: FrameType, event: str, function: Any) -> None:
        self._declined += 1
        if type(function) is BuiltinFunctionType and event != "return":
            for listener in self._listeners:
                if function.__name__ in listener.functions:
                    listener.hear_function(function.__name__, event == "c_call")

    def leave(self) -> None:
        self._importing.discard(threading.get_ident())
        self._set_profiler(False)
        if sys.gettrace() is self._function:
            sys.settrace(None)
        if sys.gettrace() is None and threading.get_ident() in self.joined:
            self.joined.discard(threading.get_ident())
            for frame in stack(sys._getframe(1)):
                if frame.f_trace is self._function:
                    frame.f_trace = None
                # Python 3.10 has left a copy of the variables, even in the frames that were declined.
                if sys.version_info < (3, 11) and not is_own(frame.f_code.co_filename):
                    variables(frame)

    def _trace(self, frame: FrameType, event: str, _: object) -> Any:
        # Nearly all calls are of these, so they are turned away at the least cost.
        if _is_never_followed(frame.f_code.co_filename):
            self._declined += 1
            return None
        if self._importing and threading.get_ident() in self._importing:
            return None
        # Torch imports its compiler at a first use, whose lines would take all of a listener's time.
        if event == "call" and _imports_a_library(frame):
            self._importing.add(threading.get_ident())
            return self._await_import
        return self._offer(frame, event)

    def _await_import(self, frame: FrameType, event: str, _: object) -> Any:
        if event == "return":
            self._importing.discard(threading.get_ident())
        return self._await_import

    @undisturbed
    def _offer(self, frame: FrameType, event: str) -> Any:
        listeners, is_wanted = [], False
        cost, self._declined = _SECONDS_A_CALL + self._declined * _SECONDS_TO_TURN_AWAY, 0
        for listener in self._listeners:
            if not listener.is_exhausted:
                is_wanted = True
                listener.spent += cost
                if listener.follows(frame):
                    listeners.append(listener)
        if not is_wanted and sys.gettrace() is self._function:
            sys.settrace(None)
            self._set_profiler(False)
        if not listeners:
            frame.f_trace = None
            return None
        # Python would set this only afterwards, and `variables` must know of it.
        frame.f_trace = self._function
        self._tell(listeners, frame, event)
        return self._function

    def _tell(self, listeners: list[Listener], frame: FrameType, event: str) -> None:
        with self._lock, unobserved():
            for listener in listeners:
                start = time.thread_time()
                try:
                    listener.hear(frame, event)
                # The program is at its limit of depth, or another thread changed a container meanwhile.
                except RuntimeError:
                    pass
                except Exception as error:
                    self._listeners = []
                    self._on_fault(error)
                listener.spent += time.thread_time() - start
