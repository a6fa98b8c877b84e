"""A cheap look at one holder, found again by its path so that nothing is kept alive."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections import deque
from collections.abc import Iterator
from itertools import islice, pairwise
from types import FrameType, FunctionType, ModuleType
from typing import Any

import torch

from ...census.graphs import serial
from ...census.references import (
    LONGEST_SCAN,
    Layouts,
    capacity,
    empty_slots,
    fields,
    follow,
    is_array,
    length,
)
from ...census.roots import names_at
from ...census.samples import GrownMembers, far_longer
from ...census.sizes import ANY, OUTSIDE
from ...census.storages import graph_of, storages_of
from .history import Track
from .series import Release

_MOST_ON_A_PATH, _MOST_OBJECTS = 256, 24
_MOST_BELOW = 48
# Stands for a graph, whose size would take a walk.
_GRAPH_BYTES = 100_000
_MEMBERS_OF_A_CHAIN = 3
_MOST_RELEASES = 64
# A container that keeps less than this share of its members has been emptied.
_EMPTIED = 0.75
_MOST_COUNTED = 20_000
# More members would use up a search's time before it has seen a step.
_MOST_SCANNED = 100_000
_NOT_DATA = (type, ModuleType, FunctionType, FrameType, torch.Tensor, torch.nn.Module, torch.optim.Optimizer)


class Probe:
    """To be used `unobserved`."""

    def __init__(self, track: Track, grown: GrownMembers) -> None:
        self.track = track
        self._grown = grown
        # By depth. It is settled at the first look, so that lengths can be compared.
        self._follows_the_grown: dict[int, bool] = {}
        # Whether it grows by gaining members, and not by what a member holds.
        self.by_length = False
        # Objects that only a running statement holds have no path, so they are held while lines are traced.
        self.held: list[Any] = []
        # The class of garbage, which has no path either.
        self.kind: type | None = None
        self._anchors: list[weakref.ref[Any]] = []
        self._anchor_depth = 0
        self._size: float | None = None

    def objects(self, layouts: Layouts, afresh: bool = True) -> list[Any]:
        """Unless `afresh`, it starts from the last objects on the path that it could refer to weakly."""
        path = self.track.path
        found = [] if afresh else [item for anchor in self._anchors if (item := anchor()) is not None]
        depth = self._anchor_depth
        if not found:
            if len(path) == 1:
                return list(names_at(path[0]))
            name, depth = path[1][1:], 2
            found = self.held if path[0] == OUTSIDE else [at[name] for at in names_at(path[0]) if name in at]
            self._anchors = []
        for label in path[depth:]:
            if afresh and found and not issubclass(type(found[0]), torch.Tensor):
                with contextlib.suppress(TypeError):
                    self._anchors, self._anchor_depth = list(map(weakref.ref, found)), depth
            found = self._follow(found, label, depth, layouts)
            found, depth = list({id(item): item for item in found}.values()), depth + 1
        return found

    def _follow(self, found: list[Any], label: str, depth: int, layouts: Layouts) -> list[Any]:
        """Of one long container, also the members that a sample would miss."""
        longest: list[list[Any]] = []
        if label == ANY and len(found) == 1:
            grown = self._grown.of(found[0], layouts)[:_MOST_ON_A_PATH]
            if self._follows_the_grown.setdefault(depth, bool(grown)):
                return grown
            if _MOST_ON_A_PATH < length(found[0], layouts.of(found[0])) <= _MOST_SCANNED:
                longest = far_longer(found[0], layouts)
        unusual = [member for part in longest for member in part[:_MOST_ON_A_PATH]]
        return unusual + follow(found, label, layouts, _MOST_ON_A_PATH)

    def extent(self, layouts: Layouts, afresh: bool = True) -> float | None:
        """A number that rises, or for a chain changes, when the holder grows. None if it is not there."""
        found = self.objects(layouts, afresh)
        if not found:
            return None
        if self.by_length:
            return sum(self._length(item, layouts) for item in found)
        # A tree grows far from its root, which a first search has then missed.
        if self.track.searches and (count := _count_below(found)):
            return count
        if self.track.chain:
            return sum(map(id, found))
        return sum(_mark(item, layouts) for item in below(found, layouts))

    def has_grown(self, before: float, now: float) -> bool:
        return now > before or (self.track.chain and now != before)

    def _length(self, item: Any, layouts: Layouts) -> float:
        layout = layouts.of(item)
        count = length(item, layout)
        if self.track.last.limit and not capacity(item, layout) and 0 < count <= LONGEST_SCAN:
            return count - empty_slots(item, layout)
        return count if layout.container else count + len(fields(item, layout))

    def bounded(self, layouts: Layouts) -> list[Any]:
        """The containers that have its limit, which may be its members."""
        found = self.objects(layouts)
        if self.track.last.limit:
            return found
        return [item for item in below(found, layouts) if capacity(item, layouts.of(item))]

    def has_linked_members(self, layouts: Layouts) -> bool:
        """Whether each of the newest leads to the one before, so that dropping the oldest frees nothing."""
        newest = newest_members(self.bounded(layouts)[:1], layouts, _MEMBERS_OF_A_CHAIN)
        if len(set(map(id, newest))) < _MEMBERS_OF_A_CHAIN:
            return False
        return all(id(older) in map(id, _near(newer, layouts)) for newer, older in pairwise(newest))

    def newest_bytes(self, layouts: Layouts) -> float:
        """Roughly, of what it has just gained."""
        found = self.objects(layouts, afresh=False)
        if self.by_length:
            found = newest_members(found, layouts)
        return sum(_bytes(item, layouts) for item in below(found, layouts))

    def note_size(self, step: int, layouts: Layouts) -> None:
        """Notes when it last changed, if it is only tensors or arrays, whose whole size is seen at once."""
        found, pace = self.objects(layouts), self.track.pace
        is_flat = all(issubclass(type(it), torch.Tensor) or is_array(layouts.of(it)) for it in found)
        if not is_flat or not 0 < len(found) < _MOST_ON_A_PATH:
            return
        before, self._size = self._size, sum(_mark(item, layouts) for item in found)
        pace.last_seen = step
        if before is None:
            pace.last_rise = step
        elif self._size != before:
            pace.longest_gap, pace.last_rise = max(pace.longest_gap, step - pace.last_rise), step

    def keep_pace(self, step: int, layouts: Layouts) -> bool:
        """Notes its length at this step, and says whether it has been emptied."""
        pace, now = self.track.pace, self.extent(layouts) or 0
        before, pace.length, pace.last_seen = pace.length, now, step
        if before is None or now > before:
            if before is not None:
                pace.first_rise = pace.first_rise if pace.rises else (step, now)
                pace.gap = step - pace.last_rise
                pace.longest_gap, pace.rises = max(pace.longest_gap, pace.gap), pace.rises + 1
            pace.last_rise = step
        elif now < before * _EMPTIED:
            pace.releases = [*pace.releases[-_MOST_RELEASES:], Release(step, before, now)]
            pace.last_rise = step
            return True
        return False


def below(items: list[Any], layouts: Layouts) -> Iterator[Any]:
    """The objects themselves, and the nearest of those that they hold."""
    pending = deque(items)
    seen: set[int] = set()
    while pending and len(seen) < _MOST_BELOW + len(items):
        item = pending.popleft()
        if id(item) not in seen and not issubclass(type(item), type):
            seen.add(id(item))
            yield item
            near = _near(item, layouts)
            pending += [other for other in near if not layouts.of(other).plain or _is_large(other, layouts)]


def _near(item: Any, layouts: Layouts) -> list[Any]:
    layout = layouts.of(item)
    members = follow([item], ANY, layouts, _MOST_OBJECTS) if length(item, layout) else []
    return members + [other for _, other in fields(item, layout)]


def _count_below(level: list[Any]) -> int | None:
    seen: set[int] = set()
    while level and len(seen) < _MOST_COUNTED:
        new = {id(item): item for item in level if id(item) not in seen and gc.is_tracked(item)}
        seen.update(new)
        level = gc.get_referents(*(item for item in new.values() if not issubclass(type(item), _NOT_DATA)))
    return None if level or len(seen) <= _MOST_BELOW else len(seen)


def _is_large(item: Any, layouts: Layouts) -> bool:
    layout = layouts.of(item)
    return bool(length(item, layout)) or layout.sizeof(item) > 256


def newest_members(containers: list[Any], layouts: Layouts, count: int = 1) -> list[Any]:
    found: list[Any] = []
    for item in containers:
        container = layouts.of(item).container
        if container in (list, deque, dict):
            found += islice(
                reversed(dict.values(item)) if container is dict else container.__reversed__(item), count
            )
    return found


def _mark(item: Any, layouts: Layouts) -> float:
    layout = layouts.of(item)
    if issubclass(type(item), torch.Tensor):
        node = graph_of(item)
        return (serial(node) + 1 if node else 0) + sum(storage.nbytes() for storage in storages_of(item))
    return length(item, layout) if layout.container and not is_array(layout) else layout.sizeof(item)


def _bytes(item: Any, layouts: Layouts) -> float:
    if issubclass(type(item), torch.Tensor):
        return sum(storage.nbytes() for storage in storages_of(item)) + _GRAPH_BYTES * bool(graph_of(item))
    return layouts.of(item).sizeof(item)
