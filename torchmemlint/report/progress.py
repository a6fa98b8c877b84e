"""A progress bar that appears only on a terminal, and only once a run has turned out long."""

from __future__ import annotations

import shutil
import time
from typing import TextIO

from torchmemlint.report.terminal import is_terminal

_CLEAR_LINE = "\r\x1b[K"
_SECONDS_BETWEEN_DRAWS = 0.1
_BAR_WIDTH = 30


class ProgressBar:
    """Draws without a thread, as workers may be forked while it shows."""

    def __init__(self, stream: TextIO, delay: float = 0.5) -> None:
        self._stream = stream
        self._enabled = is_terminal(stream)
        self._next_draw = time.monotonic() + delay
        self._drawn = False

    def update(self, done: int, total: int) -> None:
        if self._enabled and time.monotonic() >= self._next_draw:
            bar = "#" * (_BAR_WIDTH * done // total)
            line = f"{done}/{total} files [{bar:<{_BAR_WIDTH}}]"
            self._write(_CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1])
            self._next_draw = time.monotonic() + _SECONDS_BETWEEN_DRAWS
            self._drawn = True

    def close(self) -> None:
        if self._drawn:
            self._write(_CLEAR_LINE)

    def _write(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()
