"""Which members of a long container are read, and how many each stands for."""

from __future__ import annotations

import gc
import sys
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import compress, repeat
from operator import is_
from typing import Any

import torch

from .references import LONGEST_SCAN, Layouts, Reference, all_members, length, members
from .sizes import ANY
from .storages import storages_of

_SAMPLES, FEWEST_SAMPLES = 512, 16
_MOST_CLASSES = 8
# Few containers can be so many times as long as their mean, so a sample may have none of them.
_FAR_LONGER = 8
# A member is weighed to this depth, without what others refer to: the count includes three of our own.
_DEEPEST_RECORD, _MOST_REFERENCES = 6, 5
# Reading an instance may give it a dict, which takes less.
_LEAST_GAIN = 1000
# If more members have grown, a sample has enough of them.
_MOST_GROWN = 10_000


def samples(item: Any, layouts: Layouts, spread: float) -> Iterator[tuple[list[Reference], float]]:
    """Each with the members that one stands for. A rare class or length is sampled apart, or it is missed."""
    layout, wanted = layouts.of(item), max(_SAMPLES / spread, FEWEST_SAMPLES)
    count = length(item, layout)
    groups = _by_class(all_members(item, layout)) if count <= LONGEST_SCAN / spread else []
    groups = [part for group in groups for part in _by_length(group, layouts)]
    if len(groups) <= 1:
        stride = _prime_from(int(count // wanted))
        yield members(item, layout, stride, collapse=True), count / -(-count // stride)
        return
    for group in groups + ([list(dict.keys(item))] if layout.container is dict else []):
        found = group[:: -_prime_from(int(len(group) // wanted))]
        yield [(ANY, member) for member in found], len(group) / len(found)


def far_longer(item: Any, layouts: Layouts) -> list[list[Any]]:
    """For each class, the members that are containers and far longer than the others."""
    groups = _by_class(all_members(item, layouts.of(item)))
    return [part for group in groups for part in _by_length(group, layouts)[1:]]


def _are_of_one_class(found: list[Any]) -> bool:
    return all(map(is_, map(type, found), repeat(type(found[0]))))


def _by_class(found: list[Any]) -> list[list[Any]]:
    """At the speed of C, and without hashing a class, which may run its metaclass."""
    if _are_of_one_class(found):
        return [found]
    classes = list(map(id, map(type, found)))
    common = [kind for kind, _ in Counter(classes).most_common(_MOST_CLASSES)]
    groups = [list(compress(found, map(kind.__eq__, classes))) for kind in common]
    if sum(map(len, groups)) < len(found):
        groups.append([member for member, kind in zip(found, classes, strict=True) if kind not in common])
    return groups


def _by_length(group: list[Any], layouts: Layouts) -> list[list[Any]]:
    """Of containers of one class, the few that are far longer than the others come after those."""
    layout = layouts.of(group[0])
    if not layout.container or not _are_of_one_class(group):
        return [group]
    lengths = list(map(len if layout.plain else layout.container.__len__, group))
    usual = sum(lengths) * _FAR_LONGER // len(group)
    if max(lengths) <= usual:
        return [group]
    return [list(compress(group, map(test, lengths))) for test in (usual.__ge__, usual.__lt__)]


def _prime_from(number: int) -> int:
    """A prime stride does not keep pace with members that repeat a pattern."""
    number = max(number, 1) | 1
    while any(number % divisor == 0 for divisor in range(3, int(number**0.5) + 1, 2)):
        number += 2
    return number


class GrownMembers:
    """The few members of long containers that have grown from one weighing to the next.

    A sample would miss them, so they are read at each census. It keeps none of them alive.
    """

    def __init__(self) -> None:
        # Weighing all members takes 10 µs for each, so a census does it only when this is set.
        self.is_weighing = False
        # How many weighings have found further ones.
        self.finds = 0
        # Both by the id of a container.
        self._weights: dict[int, array[int]] = {}
        self._positions: dict[int, set[int]] = {}

    def weigh(self, item: Any, layouts: Layouts) -> None:
        now = array("q", (_weight(member, layouts) for member in all_members(item, layouts.of(item))))
        gains = map(int.__sub__, now, self._weights.get(id(item), ()))
        grown = {position for position, gain in enumerate(gains) if gain >= _LEAST_GAIN}
        self._weights[id(item)], known = now, self._positions.get(id(item), set())
        if len(known) < len(known | grown) <= _MOST_GROWN:
            self._positions[id(item)] = known | grown
            self.finds += 1

    def of(self, item: Any, layouts: Layouts) -> list[Any]:
        if not (positions := self._positions.get(id(item))):
            return []
        found = item if type(item) is list else all_members(item, layouts.of(item))
        return [found[position] for position in positions if position < len(found)]


def _weight(member: Any, layouts: Layouts) -> int:
    """The bytes of what it alone leads to, roughly."""
    level, total = [member], 0
    for _ in range(_DEEPEST_RECORD):
        for item in level:
            total += layouts.of(item).sizeof(item)
            if issubclass(type(item), torch.Tensor):
                total += sum(storage.nbytes() for storage in storages_of(item))
        level = [item for item in gc.get_referents(*level) if sys.getrefcount(item) <= _MOST_REFERENCES]
        if not level:
            break
    return total
