"""Whose code a frame runs, and its variables."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from functools import lru_cache, partial
from operator import methodcaller
from types import FrameType, ModuleType
from typing import Any, NamedTuple

# A file and a line.
Place = tuple[str, int]

_RUNTIME = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_OWN = os.path.dirname(_RUNTIME) + os.sep
_INSTALLED = tuple(os.sep + name + os.sep for name in ("site-packages", "dist-packages"))
_PYTHONS = (os.path.dirname(os.__file__) + os.sep, os.path.dirname(sys.executable) + os.sep)
# What runs tests and notebooks. Its objects lead everywhere, and are no part of the program.
HOSTS = frozenset({"_pytest", "pluggy", "IPython", "ipykernel", "traitlets", "zmq"})
_OPTIMIZED = 0x1
_CALL = methodcaller("__call__")
# Before 3.13, `f_locals` is a copy that the frame keeps, and with it every value in it.
_COPIES_LOCALS = sys.version_info < (3, 13)


class Position(NamedTuple):
    # The user's nearest line, and the innermost one of an installed package that it has led to.
    users: Place | None = None
    library: Place | None = None


def is_own(file: str) -> bool:
    return file.startswith(_OWN)


@lru_cache(8192)
def is_users(file: str) -> bool:
    """Anything but Python itself, an installed package and generated code."""
    if file.startswith("<"):
        return file in ("<stdin>", "<string>") or file.startswith(("<ipython-input", "<python-input"))
    elsewhere = file.startswith((_OWN, _torchs_folder(), *_PYTHONS)) or f"{os.sep}torchinductor_" in file
    return not elsewhere and not any(folder in file for folder in _INSTALLED)


@lru_cache(8192)
def is_installed(file: str) -> bool:
    """Whether it is of an installed package other than torch, which keeps only what it is told to."""
    return any(folder in file for folder in _INSTALLED) and not file.startswith((_OWN, _torchs_folder()))


def is_torchs(file: str) -> bool:
    return file.startswith(_torchs_folder())


def _torchs_folder() -> str:
    return os.path.dirname(getattr(sys.modules.get("torch"), "__file__", None) or _OWN) + os.sep


def is_users_module(name: str) -> bool:
    module = sys.modules.get(name)
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return is_users(file) if type(file) is str else name == "__main__"


def runs_users_code(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    # `python -c` gives its code the same file name as dataclasses and namedtuple give theirs.
    if file == "<string>":
        return sys.argv[:1] == ["-c"] and frame.f_globals.get("__name__") == "__main__"
    return is_users(file)


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """From the frame outwards."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def thread_tops() -> dict[int, FrameType]:
    """Each thread's innermost frame that is not ours. A frame of ours that held itself would be a cycle."""
    tops, found = sys._current_frames(), {}
    while tops:
        ident = next(iter(tops))
        frame: FrameType | None = tops.pop(ident)
        while frame is not None and is_own(frame.f_code.co_filename):
            frame = frame.f_back
        if frame is not None:
            found[ident] = frame
    return found


def place_of(frame: FrameType) -> Place:
    return frame.f_code.co_filename, frame.f_lineno or frame.f_code.co_firstlineno


def users_place(frame: FrameType | None) -> Place | None:
    return next((place_of(outer) for outer in stack(frame) if runs_users_code(outer)), None)


def other_threads_run_users_code() -> bool:
    return any(users_place(top) for ident, top in thread_tops().items() if ident != threading.get_ident())


def position_of(innermost: FrameType | None) -> Position:
    library = None
    for frame in stack(innermost):
        if runs_users_code(frame):
            return Position(place_of(frame), library)
        if library is None and is_installed(frame.f_code.co_filename):
            library = place_of(frame)
    return Position(None, library)


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & _OPTIMIZED)


def users_stack(frame: FrameType | None) -> list[FrameType]:
    return [outer for outer in stack(frame) if runs_users_code(outer)]


def _may_be_traced(frame: FrameType) -> bool:
    """Another thread may enter its trace function at any moment."""
    return frame.f_trace is not None or (
        threading.active_count() > 1 and frame not in stack(sys._getframe(1))
    )


def may_be_a_frames_copy(item: object) -> bool:
    """`variables` leaves it empty, and would take another reference to it for the program's `locals()`."""
    return type(item) is dict and not item


def variables(frame: FrameType) -> dict[str, Any]:
    """A copy of the frame's variables. The frame keeps none."""
    kept = frame.f_locals
    if not is_function(frame):
        return dict.copy(kept) if type(kept) is dict else {}
    # After a trace function, Python 3.10 always writes the copy back, and unbinds what is missing from it.
    written_back = sys.version_info < (3, 11) and _may_be_traced(frame)
    # More references than the frame's, `kept` and the argument mean that the program called `locals()`.
    if not _COPIES_LOCALS or written_back or sys.getrefcount(kept) > 3:
        return dict(kept)
    code = frame.f_code
    if kept.keys() - {*code.co_varnames, *code.co_cellvars, *code.co_freevars}:
        return dict(kept)
    # Writing back an empty copy changes nothing, and tells later versions that there is nothing to write.
    forget = partial(ctypes.pythonapi.PyFrame_LocalsToFast, ctypes.py_object(frame), 0)
    # No bytecode runs between these, and so the frame's own thread cannot.
    steps = (partial(getattr, frame, "f_locals"), kept.copy, kept.clear, forget)
    found: dict[str, Any] = list(map(_CALL, steps))[1]
    return found
