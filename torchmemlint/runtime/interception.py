"""The parts of the standard library that are wrapped in the user's process."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from .launch import VISIBLE_GPUS

if TYPE_CHECKING:
    from .session import Session


def _after(owner: Any, name: str, report: Callable[..., None]) -> None:
    """`report` gets the result of each call, and then its arguments."""
    function = getattr(owner, name)

    def call_and_report(*args: Any, **kwargs: Any) -> Any:
        report(result := function(*args, **kwargs), *args, **kwargs)
        return result

    setattr(owner, name, call_and_report)


def report_temporary_folders(session: Session) -> None:
    """Those that the program would remove as it exits. If it is killed, the parent does so."""

    def made(_: None, folder: Any, /, *args: Any, delete: bool = True, **kwargs: Any) -> None:
        if delete:
            found(os.path.abspath(os.fsdecode(folder.name)))

    def found(path: str) -> None:
        session.send("temporary", path=path)

    session.after_import("tempfile", lambda it: _after(it.TemporaryDirectory, "__init__", made))
    session.after_import("multiprocessing.util", lambda it: _after(it, "get_temp_dir", found))


def report_shared_memory(session: Session) -> None:
    """A segment that is closed but not yet unlinked is in no process's map."""

    def made(_: None, segment: Any, /, *args: Any, **kwargs: Any) -> None:
        session.send("segment", name=segment.name)

    session.after_import(
        "multiprocessing.shared_memory", lambda it: _after(it.SharedMemory, "__init__", made)
    )


def pin_environment(pinned: Mapping[str, str], session: Session) -> None:
    """These outrank the program's own choice, such as a GPU that someone else is using."""
    environment: Any = type(os.environ)
    assign, delete = environment.__setitem__, environment.__delitem__

    def __setitem__(self: Any, key: str, value: str) -> None:
        if key == VISIBLE_GPUS and value != pinned.get(key, value):
            session.send("overruled", value=str(value))
        assign(self, key, pinned.get(key, value))

    def __delitem__(self: Any, key: str) -> None:
        # `os.environ.clear()` deletes until nothing is left, and so must be let through.
        if key not in pinned or sys._getframe(1).f_code.co_name == "popitem":
            delete(self, key)

    environment.__setitem__, environment.__delitem__ = __setitem__, __delitem__
    # A launcher may have given this process other values.
    for key, value in pinned.items():
        os.environ[key] = os.environ.get(key, value)
