"""Counts the work of a check, so that every check ends, and ends at the same place on any machine.

A unit is one value made, copied or looked at: about a microsecond. Checks run one at a time, on one meter.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)

# Python copies a dict, a set or a tuple much faster than our own loops go through one.
COPIES_IN_A_UNIT = 8
# Listing the children of a node of syntax is slower.
_UNITS_IN_A_NODE = 2


class OutOfWork(Exception):
    pass


class Meter:
    """The busiest code adds to `done` itself, to spare a call. The next `spend` then looks at the limit."""

    __slots__ = ("_limit", "done")

    def __init__(self) -> None:
        self.done = 0
        self._limit = sys.maxsize

    @property
    def left(self) -> int:
        return self._limit - self.done

    def spend(self, units: int = 1) -> None:
        self.done += units
        if self.done > self._limit:
            raise OutOfWork

    @contextmanager
    def allowing(self, units: int) -> Iterator[None]:
        """The block raises OutOfWork as soon as it has done more."""
        outer = self._limit
        self._limit = min(outer, self.done + units)
        try:
            yield
        finally:
            self._limit = outer


meter = Meter()
spend = meter.spend


class Counted(list[T]):
    """A list that grows with the program, so that going through it is work."""

    __slots__ = ()

    def __iter__(self) -> Iterator[T]:
        spend(len(self))
        return super().__iter__()

    def __contains__(self, item: object) -> bool:
        spend(len(self) // COPIES_IN_A_UNIT)
        return super().__contains__(item)


def reachable(roots: Iterable[H], neighbours: Callable[[H], Iterable[H]]) -> Iterator[H]:
    """The roots and all that they lead to, nearest first. Each comes once, however many paths it has."""
    pending, seen = list(roots), set()
    for node in pending:
        spend()
        if node not in seen:
            seen.add(node)
            yield node
            pending += neighbours(node)


def walk(root: ast.AST) -> Iterator[ast.AST]:
    """`ast.walk`, counted. A question that is asked of each statement may walk its whole function."""
    for node in ast.walk(root):
        spend(_UNITS_IN_A_NODE)
        yield node
