"""Where the objects of a traced step were made, and where autograd was handed its hooks."""

from __future__ import annotations

import ctypes
import gc
import sys
import tracemalloc
from collections import deque
from functools import cache
from itertools import filterfalse, takewhile
from types import CellType, FunctionType, ModuleType
from typing import Any

from ...census.frames import Place, Position, is_installed, is_users, other_threads_run_users_code
from ...census.graphs import serial
from ...census.storages import address_of
from ..peak.ledger import Ledger
from .lines import KeepingLines
from .marks import HookMarks

_FRAMES = 16
_LOOK_UP = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_uint, ctypes.c_size_t)
# Before a plain instance: the collector's two pointers, and two for its attributes.
_PREHEADER = 4 * ctypes.sizeof(ctypes.c_void_p)
# Python keeps so many freed tuples of each size, and in one step takes far fewer than the second number.
_TUPLE_SIZES, _FREE_TUPLES, _TUPLES_OF_A_STEP = [1, 2, 3, 4], 2000, 200
# A cycle is looked for from so many new instances, among so many of the objects that are nearest to each.
_MOST_INSTANCES, _MOST_ROUND_A_CYCLE = 16, 5000


class TracedOrigins:
    def __init__(self, lines: KeepingLines, ledger: Ledger, of_objects: bool) -> None:
        self.marks = HookMarks()
        self._lines = lines
        self._ledger = ledger
        # Stopping `tracemalloc` while another thread allocates can crash Python before 3.13.2.
        self.is_slow = of_objects and not tracemalloc.is_tracing() and not other_threads_run_users_code()
        self.was_slow = self.is_slow
        self._spare: list[object] = []
        self.hold_old_tuples(_FREE_TUPLES)
        if self.is_slow:
            tracemalloc.start(_FRAMES)
        self._frozen: dict[int, Place] = {}

    def hold_old_tuples(self, count: int = _TUPLES_OF_A_STEP) -> None:
        """Python reuses freed tuples, and `tracemalloc` knows nothing of those that were made before it."""
        if self.is_slow:
            made = list(map(tuple, [[None] * size for size in _TUPLE_SIZES] * count))
            self._spare += filterfalse(tracemalloc.get_object_traceback, made)

    def close(self) -> None:
        if self.is_slow:
            self.is_slow, self._spare = False, []
            tracemalloc.stop()

    def freeze(self, items: list[Any]) -> None:
        """Looks these objects up and stops tracing allocations, which would slow a census tenfold."""
        for item in items if self.is_slow else ():
            if place := made_at(item).users:
                self._frozen[id(item)] = place
        self.close()

    def of_cycles(self, kind: type) -> list[Position]:
        """Where the references were made that lead back to new instances. To be asked before `freeze`."""
        new: list[Any] = []
        # No generator, which would be among the objects that it goes through, and so keep them all.
        for age in range(len(gc.get_count())):
            new += [item for item in gc.get_objects(age) if type(item) is kind][::-1]
        closing = (link for instance in new[:_MOST_INSTANCES] for link in _last_links(_way_back(instance)))
        return list(dict.fromkeys(filter(any, map(made_at, closing))))

    def of_object(self, item: object) -> Place | None:
        return self._frozen.get(id(item))

    def of_storage(self, storage: Any) -> Place | None:
        block = self._ledger.find(address_of(storage))
        return block.place if block else None

    def of_node(self, node: Any) -> Place | None:
        return self._lines.nodes.at(serial(node)).users

    def of_hook(self, number: int) -> Position:
        return self.marks.hooks.at(number)

    def of_pack_hook(self, node: Any) -> Position:
        return self.marks.pack_hooks.at(serial(node))


def made_at(item: object) -> Position:
    """Only while allocations are traced."""
    library = None
    for file, line in _stack_that_made(item):
        if is_users(file) and file != "<string>":
            return Position((file, line), library)
        if library is None and is_installed(file):
            library = file, line
    return Position(None, library)


def _stack_that_made(item: object) -> list[Place]:
    """Innermost first."""
    if found := tracemalloc.get_object_traceback(item):
        return [(frame.filename, frame.lineno) for frame in reversed(found)]
    # Python 3.11 looks for a plain instance at the wrong address.
    if sys.version_info[:2] == (3, 11):
        return list(_look_up()(0, id(item) - _PREHEADER) or ())
    return []


@cache
def _look_up() -> Any:
    """Each such function is a cycle, which would count as the program's garbage."""
    return _LOOK_UP(("_PyTraceMalloc_GetTraceback", ctypes.pythonapi))


def _last_links(way: list[Any]) -> list[Any]:
    """An older link was made at another line. A tuple is never older than what it holds."""
    return way[:1] + list(takewhile(lambda link: type(link) is tuple, way[1:]))


def _way_back(start: Any) -> list[Any]:
    """The shortest cycle through it, backwards. A cell or an instance's dict is older than what it holds."""
    reached_from: dict[int, Any] = {id(start): None}
    pending = deque([start])
    while pending and len(reached_from) < _MOST_ROUND_A_CYCLE:
        item = pending.popleft()
        near = (item.__closure__ or ()) if type(item) is FunctionType else gc.get_referents(item)
        for other in near:
            if other is start:
                way = []
                while item is not start:
                    way.append(item)
                    item = reached_from[id(item)]
                return [link for link in way if type(link) not in (CellType, dict)]
            if id(other) not in reached_from and not issubclass(type(other), type | ModuleType):
                reached_from[id(other)] = item
                pending.append(other)
    return []
