"""What the simulation does not know, and where it came up."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Literal

import torch

from ..census.frames import is_own, runs_users_code, stack

# What a doubt can do to the peak. The parent judges a "branch" by the code of its arms.
Effect = Literal["smaller", "larger", "either", "branch", "unseen", "known bytes"]

# The error, its message, and the functions by which Accelerate and Lightning know it.
_OUT_OF_MEMORY = re.compile(
    r"OutOfMemoryError|(CUDA )?out of memory\.?|should_reduce_batch_size|is_oom_error"
)
# Trainer only tells other ranks of the error. With `auto_find_batch_size`, Accelerate catches it.
_PASSES_IT_ON = "transformers.trainer"
_TORCH = os.path.dirname(torch.__file__) + os.sep


class Unsupported(RuntimeError):
    """The program needs something that cannot be simulated."""


class Doubts:
    def __init__(self, send: Callable[..., None]) -> None:
        self._send = send
        self._told: set[object] = set()
        self._thread = threading.local()

    def note(self, reason: str, effect: Effect, at: Site | None = None, **details: Any) -> None:
        at = at or Site.here()
        key = reason, at.line, at.inner, *details.values()
        if key not in self._told and not self.is_muted:
            self._told.add(key)
            self._send("unknown", reason=reason, effect=effect, at=at.line, inner=at.inner, **details)

    def note_once(self, reason: str, effect: Effect, **details: Any) -> None:
        """For what holds of the whole run. It is given with the first line that needs it."""
        if reason not in self._told:
            self._told.add(reason)
            self.note(reason, effect, **details)

    def note_running_out(self) -> None:
        """A real card would raise here, and some programs then try a smaller batch."""
        if "ran out" not in self._told:
            self._told.add("ran out")
            frames = stack(running_frame())
            codes = (it.f_code for it in frames if it.f_globals.get("__name__") != _PASSES_IT_ON)
            words = (
                word for code in codes for word in (*code.co_names, *code.co_consts) if type(word) is str
            )
            if any(map(_OUT_OF_MEMORY.fullmatch, words)):
                self.note(
                    "memory runs out here, and the program may catch that and go on with less", "smaller"
                )

    def refuse(self, what: str) -> Unsupported:
        """The program may catch the error, so the parent is told too."""
        self._send("refused", what=what, at=Site.here().line)
        return Unsupported(f"torchmemlint cannot simulate {what}")

    @property
    def is_muted(self) -> bool:
        return bool(vars(self._thread).get("is_muted"))

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        before, self._thread.is_muted = self.is_muted, True
        try:
            yield
        finally:
            self._thread.is_muted = before


class Site:
    """The user's nearest line, and the line that is running, which may be a library's."""

    __slots__ = ("inner", "line")

    def __init__(self, line: tuple[str, int] | None, inner: tuple[str, int] | None) -> None:
        self.line = line
        self.inner = inner

    @staticmethod
    def here() -> Site:
        inner = running_frame()
        own = next(filter(runs_users_code, stack(inner)), None)
        return Site(_place(own), _place(inner))


def running_frame() -> FrameType:
    """The innermost that is not ours, nor one of the wrappers around a tensor's methods."""
    frame = sys._getframe(1)
    while frame.f_back and (is_own(path := frame.f_code.co_filename) or path == _TORCH + "_tensor.py"):
        frame = frame.f_back
    return frame


def _place(frame: FrameType | None) -> tuple[str, int] | None:
    return frame and (os.path.abspath(frame.f_code.co_filename), frame.f_lineno)
