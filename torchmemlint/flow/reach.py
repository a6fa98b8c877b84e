"""Which values a backward pass, a caller or unseen code can get at."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TypeVar

from torchmemlint.flow.sites import Frame, Loop
from torchmemlint.flow.tags import Kind, Link
from torchmemlint.flow.trace import Backward, Escape, Trace
from torchmemlint.flow.values import Value

T = TypeVar("T")


def graph_behind(value: Value) -> Iterator[Value]:
    """The values whose graph `value` may hold, one link back."""
    if value.link is not Link.DATA:
        yield from value.parents
    yield from value.later or ()
    if value.successor:
        yield value.successor


def _mark(roots: Iterable[tuple[Value, T]], into_objects: bool = False) -> dict[Value, T]:
    """For each value, the first of `roots` that reaches it."""
    marks: dict[Value, T] = {}
    for root, mark in roots:
        pending = [root]
        while pending:
            value = pending.pop()
            if value in marks:
                continue
            marks[value] = mark
            pending += graph_behind(value)
            if into_objects and value.kind is not Kind.PLAIN:
                cells = [*(value.fields or {}).values(), *(value.items or {}).values()]
                pending += [cell.value for cell in cells if cell.value]
                pending += [held for held in (value.rest, value.identity) if held]
    return marks


class Reach:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        # Backward passes have proved some values live after others were made from them.
        for value in trace.values if trace.backwards or trace.forwards else ():
            value.inherit_graph()

    @cached_property
    def first_need(self) -> dict[Value, Backward]:
        return _mark((event.root, event) for event in self._trace.backwards)

    @cached_property
    def last_need(self) -> dict[Value, Backward]:
        return _mark((event.root, event) for event in reversed(self._trace.backwards))

    @cached_property
    def maybe_needed(self) -> dict[Value, Backward]:
        """Also what lies in an object that unseen code made a loss from."""
        return _mark(((event.root, event) for event in self._trace.backwards), into_objects=True)

    @cached_property
    def backpropagated(self) -> dict[Value, Backward]:
        return _mark((event.root, event) for event in self._trace.backwards if event.how == "backward")

    @cached_property
    def passed_on(self) -> dict[Value, Escape]:
        """What is given to code that cannot be seen, by the last such call."""
        escapes = reversed(self._trace.escapes)
        return _mark(((event.value, event) for event in escapes if event.how == "call"), into_objects=True)

    @cached_property
    def left_behind(self) -> dict[Value, Escape]:
        """What the entry point returns, or leaves in something that outlives it."""
        return _mark(
            ((event.value, event) for event in self._trace.escapes if event.how != "call"), into_objects=True
        )

    @cached_property
    def returned(self) -> dict[Value, Frame]:
        """What a function of this file returns, by the outermost such function."""
        return _mark((value, frame) for frame, value in reversed(self._trace.returns))

    @cached_property
    def users(self) -> dict[Value, list[Value]]:
        users: dict[Value, list[Value]] = {}
        for value in self._trace.values:
            for parent in value.parents:
                users.setdefault(parent, []).append(value)
        return users

    def escapes(self, value: Value) -> bool:
        return value in self.passed_on or value in self.left_behind

    def is_needed_outside(self, value: Value, loop: Loop) -> bool:
        needs = (self.first_need.get(value), self.last_need.get(value))
        return any(need and not loop.spans(need.site.time) for need in needs)
