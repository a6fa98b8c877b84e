"""Writing to standard output and standard error."""

from __future__ import annotations

import os
import sys
from typing import TextIO

from torchmemlint.report.terminal import Painter, printable

USAGE_ERROR = 2


def emit(content: str | bytes, stream: TextIO) -> None:
    """Write and flush. A reader that has gone, as `head` does, is no error."""
    try:
        if isinstance(content, bytes):
            stream.buffer.write(content)
        else:
            stream.write(content)
        stream.flush()
    except OSError as error:
        # Python flushes again on exit, and would print the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def complain(message: str, level: str = "error") -> None:
    emit(f"torchmemlint: {Painter.for_stream(sys.stderr)(level, level)}: {printable(message)}\n", sys.stderr)
