"""Changes to other code that can be taken back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def set(self, owner: Any, name: str, value: object) -> None:
        original = getattr(owner, name)

        def restore() -> None:
            # Another patch may lie on top, and goes on calling this one.
            if getattr(owner, name) is value:
                setattr(owner, name, original)

        setattr(owner, name, value)
        self.on_undo(restore)

    def wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> Any:
        original = getattr(owner, name)
        self.set(owner, name, wrapper := functools.wraps(original)(make(original)))
        return wrapper

    def on_undo(self, action: Callable[[], None]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
