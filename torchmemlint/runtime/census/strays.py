"""Objects that no variable leads to. Nothing here collects them, which would change the program."""

from __future__ import annotations

import gc
import sys
from collections import Counter, defaultdict
from itertools import repeat
from types import FrameType
from typing import Any, NamedTuple

from .frames import is_own, may_be_a_frames_copy, variables

Objects = dict[int, Any]

# One run of the collector adds up to the first number to its oldest generation. The second take 0.2 s.
_FEWEST_SURVIVORS, _MOST_SURVIVORS = 8_000, 50_000


class Strays(NamedTuple):
    # What something outside Python's objects holds, as a running loop does its iterator.
    outside: list[Any]
    garbage: list[Any]
    # Of both, and of all that only they lead to.
    ids: set[int]


def all_strays(frames: list[FrameType]) -> Strays:
    start: list[Any] = [sys.modules, *frames]
    for frame in frames:
        if not is_own(frame.f_code.co_filename):
            start += [frame.f_globals, *variables(frame).values()]
    left = _by_id(gc.get_objects())
    left.pop(id(start), None)
    _drop_reachable(left, start)
    del start
    ids = set(left)
    outside = _held_from_outside(left)
    _drop_reachable(left, outside)
    return Strays([it for it in outside if not may_be_a_frames_copy(it)], list(left.values()), ids)


class Survivors:
    """The newest part of the collector's oldest generation. Most of the rest came with the imports."""

    def __init__(self) -> None:
        self._start = sys.maxsize

    def now(self) -> list[Any]:
        old = gc.get_objects(2)
        self._start = min(self._start, len(old) - _FEWEST_SURVIVORS)
        return old[max(self._start, len(old) - _MOST_SURVIVORS, 0) :]


def new_garbage(survivors: Survivors | None) -> Strays:
    """What the collector's next cheap runs would free, and the garbage among the `survivors`."""
    left = _by_id(gc.get_objects(0) + gc.get_objects(1) + (survivors.now() if survivors else []))
    _drop_reachable(left, _held_from_outside(left))
    return Strays([], list(left.values()), set(left))


def classes_on_cycles(garbage: list[Any]) -> set[int]:
    """Their ids. The rest of the garbage only hangs from those."""
    left = _by_id(garbage)
    referrers: dict[int, list[int]] = defaultdict(list)
    references = dict.fromkeys(left, 0)
    for key, item in left.items():
        for other in left.keys() & map(id, gc.get_referents(item)):
            referrers[other].append(key)
            references[key] += 1
    ends = [key for key, count in references.items() if not count]
    while ends:
        del left[(key := ends.pop())]
        for referrer in referrers[key]:
            references[referrer] -= 1
            if not references[referrer]:
                ends.append(referrer)
    return set(map(id, map(type, left.values())))


def _by_id(objects: list[Any]) -> Objects:
    return dict(zip(map(id, objects), objects, strict=True))


def _drop_reachable(left: Objects, level: list[Any]) -> None:
    while level:
        # What is not left any more gives None, which leads nowhere.
        level = gc.get_referents(*map(left.pop, map(id, filter(gc.is_tracked, level)), repeat(None)))


def _held_from_outside(objects: Objects) -> list[Any]:
    inner = Counter(map(id, filter(gc.is_tracked, gc.get_referents(*objects.values()))))
    # An object that nothing else holds shows how many references the counting itself takes.
    objects[0] = []
    counts = {key: sys.getrefcount(item) - inner[key] for key, item in objects.items()}
    del objects[0]
    return [item for key, item in objects.items() if counts[key] > counts[0]]
