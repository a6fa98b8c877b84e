"""What the watcher itself adds to the counters, and takes off them. Neither is the program's doing."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from . import books
from .series import Balance, Counters

# A row of the peak's records is a list's slot, with its spare room, and two to six small objects.
_BYTES_OF_A_SLOT, _MOST_BYTES_OF_A_ROW = 9, 300


class OwnMemory:
    def __init__(self) -> None:
        self._own = Counters()
        # The small objects that the last census is taken to have added, and their count before it and at
        # each step since, until those have shown how much lasts.
        self._left = 0.0
        self._counts: list[float] = []
        self._rows = 0
        # The bytes of Python's arenas that its lasting objects are taken to fill.
        self._arenas = 0.0

    def taken_from(self, counters: Counters) -> Counters:
        return Counters(*map(operator.sub, counters, self._own))

    def _add(self, more: Counters) -> None:
        self._own = Counters(*map(operator.add, self._own, more))

    def note_census(self, before: Counters, after: Counters) -> None:
        self._left, self._counts = after.small_objects - before.small_objects, [before.small_objects]
        # A buffer that each census frees, and each step makes again, would add up to growth.
        self._add(Counters(heap=max(after.heap - before.heap, 0), small_objects=self._left))
        # A search of all objects leaves Python with many arenas. One may come and go at any step.
        arenas = max(after.anonymous - before.anonymous, -self._own.anonymous)
        if abs(arenas) > books.ARENA:
            self._add(Counters(resident=arenas, anonymous=arenas))

    @property
    def is_unsettled(self) -> bool:
        return bool(self._counts)

    def settle(self, small_objects: float) -> None:
        """Much of what a census leaves goes with the next step, as the wrappers of the gradients do.

        The step after that shows what the program gains in one.
        """
        self._counts.append(small_objects)
        before, first, *later = self._counts
        programs_gain = later[0] - first if later else 0
        lasting = _up_to(first - before - programs_gain, self._left)
        self._add(Counters(small_objects=lasting - self._left))
        self._left, self._counts = lasting, [] if later else self._counts

    def booked(self, balance: Balance, earlier: Sequence[Balance], rows: int, was_traced: bool) -> Balance:
        """`rows` are those of the peak's records, and `was_traced` is whether `tracemalloc` has run."""
        new_rows, self._rows = rows - self._rows, rows
        if earlier:
            so_far = balance._replace(counters=self.taken_from(balance.counters))
            surplus = books.beyond_its_pace(earlier, so_far, books.in_small_objects)
            objects = _up_to(surplus, new_rows * _MOST_BYTES_OF_A_ROW)
            heap: float = new_rows * _BYTES_OF_A_SLOT
            # Before Python 3.12.5, `tracemalloc` never frees its stacks.
            if was_traced:
                heap = max(heap, books.beyond_its_pace(earlier, so_far, books.on_the_heap))
            self._add(Counters(heap=heap, small_objects=objects))
            self._note_arenas(so_far.counters.anonymous - earlier[-1].counters.anonymous)
        return balance._replace(counters=self.taken_from(balance.counters))

    def _note_arenas(self, mapped: float) -> None:
        """Its small objects are taken off the counters, so the arenas for them must be too."""
        room = max(self._own.small_objects * books.ARENAS_FOR_OBJECTS - self._arenas, 0)
        # Anything but whole arenas has the program's own mappings in it.
        if 0 < mapped <= room and mapped % books.ARENA == 0:
            self._arenas += mapped
            self._add(Counters(resident=mapped, anonymous=mapped))


def _up_to(value: float, limit: float) -> float:
    """The nearest to it that lies between 0 and the limit, which may be negative."""
    return sorted((0, value, limit))[1]
