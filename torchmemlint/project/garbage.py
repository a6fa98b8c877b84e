"""Frees what a check has made without the cycle collector, which goes over it many times."""

from __future__ import annotations

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

# About 200 MB of new objects. The syntax trees that are kept come to less.
_OBJECTS_BEFORE_A_COLLECTION = 1_600_000

# Checks run one at a time, so one list serves all arenas.
_tracked: list[object] = []
# For an object that is on cycles. It must not be used once the arena that it was made in is freed.
track = _tracked.append


class Arena:
    """The objects that are tracked from now on."""

    def __init__(self) -> None:
        self._start = len(_tracked)

    def free(self) -> None:
        """Emptying them breaks their cycles."""
        for each in _tracked[self._start :]:
            each.__dict__.clear()
        del _tracked[self._start :]


def collect_garbage_rarely(after: int = _OBJECTS_BEFORE_A_COLLECTION) -> None:
    """For processes of our own. The collector would keep scanning trees or timelines, and free nothing."""
    gc.set_threshold(after)
    # Spares the last collection, as the system takes the memory back anyway.
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)


@contextmanager
def collector_held_back() -> Iterator[None]:
    """For one check, in any process."""
    usual = gc.get_threshold()[0]
    gc.set_threshold(usual and max(usual, _OBJECTS_BEFORE_A_COLLECTION))
    try:
        yield
    finally:
        gc.set_threshold(usual)
