"""Where graphs can get to: a backward pass, or code that was not followed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TypeVar

from torchmemlint.analysis.flow.modules import Kind, Modules
from torchmemlint.analysis.values.base import Frame, Link, Value
from torchmemlint.analysis.values.data import Alias, Carried, Input, Member, Plain
from torchmemlint.analysis.values.objects import Function, Network
from torchmemlint.analysis.values.run import Run
from torchmemlint.analysis.values.trace import Backward, Escape
from torchmemlint.project.work import spend

T = TypeVar("T")


class Reach:
    def __init__(self, run: Run, modules: Modules) -> None:
        self._run = run
        self._modules = modules

    @cached_property
    def first_backward(self) -> dict[Value, Backward]:
        return spread(((each.root, each) for each in self._run.trace.backwards), through_numbers=True)

    @cached_property
    def last_backward(self) -> dict[Value, Backward]:
        return spread(((each.root, each) for each in self._run.trace.backwards[::-1]), through_numbers=True)

    @cached_property
    def escapes(self) -> list[Escape]:
        return [
            each
            for each in self._run.trace.escapes
            if each.call is None or self._modules.verdict(each.call).kind is Kind.UNKNOWN
        ]

    @cached_property
    def last_escape(self) -> dict[Value, Escape]:
        return spread((each.value, each) for each in self.escapes[::-1])

    @cached_property
    def returned(self) -> dict[Value, bool]:
        return spread((each, True) for each in self._run.results)

    @cached_property
    def exposed(self) -> dict[Value, bool]:
        """What another run, with other callers or subclasses, might do anything with."""
        return spread(((each, True) for each in self._run.trace.exposures), through_numbers=True)

    def is_lost_sight_of(self, value: Value) -> bool:
        return value in self.last_escape or value in self.returned


def returned_by(frame: Frame) -> dict[Value, bool]:
    return spread((value, True) for _, value in (*frame.returns, *frame.yields))


def spread(roots: Iterable[tuple[Value, T]], through_numbers: bool = False) -> dict[Value, T]:
    """Each value whose graph may get to a root, with the first such root's label."""
    reached: dict[Value, T] = {}
    opened: set[Value] = set()
    for root, label in roots:
        pending = [root]
        while pending:
            spend()
            value = pending.pop()
            if value in opened or (isinstance(value, Plain) and not through_numbers):
                continue
            opened.add(value)
            reached.setdefault(value, label)
            pending += _behind(value)
            if not through_numbers and isinstance(value, Input | Member):
                pending += [cell.value for cell in value.cells.values() if cell.value and cell.value.contents]
            # Taking one entry needs the container, but not its other entries.
            tapped = [*value.fetched_from, *([value.via] if isinstance(value, Alias) else [])]
            for container in tapped:
                if container not in reached:
                    reached[container] = label
                    tapped += container.fetched_from
    return reached


def _behind(value: Value) -> Iterator[Value]:
    if value.link is not Link.NONE:
        yield from value.parents
    if not isinstance(value, Network):
        yield from value.contents
    if isinstance(value, Alias) and value.is_whole:
        yield value.via
    elif isinstance(value, Carried) and value.next:
        yield value.next
    elif isinstance(value, Function):
        yield from value.captured()
