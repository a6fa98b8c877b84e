"""What a probe tells its gauge."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torch.multiprocessing.reductions import StorageWeakRef

from ...census.contents import Contents, data_in
from ...census.sizes import Size
from ...census.tensors import Block
from ..plan import Cost

if TYPE_CHECKING:
    from ..probe import Probe


class Unmeasurable(Exception):
    """What is kept cannot be told, which is not to say that nothing is."""


class Gauge:
    """Measures nothing. A method that returns a cost has it reported."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        # The last step whose backward pass went through a graph that the site saw in an earlier one.
        self.late_visit = 0
        self._callers_with_graphs: set[int] = set()

    def shows(self, early: Cost, now: Cost) -> bool:
        """Whether it looks like what the rule claims."""
        return now.peak > 0 or now.seconds > 0 or now.held.total > early.held.total

    def tick(self) -> Cost | None:
        """A step begins."""
        return None

    def wants_repeats(self) -> bool:
        """Whether to be told of further executions within one step."""
        return False

    def enter(self, holders: Sequence[object]) -> None:
        """The statement begins."""

    def begin(self) -> None:
        """The flagged call begins."""

    def watch(self, value: Any) -> Cost | None:
        """A part of the statement gave `value`."""
        return None

    def leave(self, holders: Sequence[object]) -> Cost | None:
        """The statement has ended."""
        return None

    def abandon(self) -> None:
        """The statement has raised."""

    def finish(self) -> Cost | None:
        """The experiment is over, and the code will not go on."""
        return None

    def report_visits(self, node: Any, after: int = 0) -> weakref.ref[Any]:
        """Tell when a backward pass reaches the node, so many steps from now. The result dies with it."""
        born, caller = self.probe.steps, self.probe.caller
        if caller not in self._callers_with_graphs:
            self._callers_with_graphs.add(caller)
            self.probe.send("graph", caller=caller)

        def visited(_: object) -> None:
            step = self.probe.steps
            if step > born:
                self.late_visit = step
            if step >= born + after:
                self.probe.send("visit", step=step, caller=caller)

        node.register_prehook(visited)
        return weakref.ref(visited)


class Survivors:
    """Which storages are still alive, without keeping them so."""

    def __init__(self, blocks: Iterable[Block] = ()) -> None:
        self._entries: dict[int, tuple[Any, int, Size]] = {}
        self.add(blocks)

    def add(self, blocks: Iterable[Block], step: int = 0) -> None:
        for block in blocks:
            if block not in self:
                weak = StorageWeakRef(block.storage)  # type: ignore[no-untyped-call]
                self._entries[block.storage._cdata] = weak, step, data_in([block])

    def __contains__(self, block: Block) -> bool:
        return block.storage._cdata in self._entries

    def alive(self, until_step: float = math.inf) -> Size:
        self._entries = {key: entry for key, entry in self._entries.items() if not entry[0].expired()}
        return Size.sum(size for _, step, size in self._entries.values() if step <= until_step)


def blocks_of(objects: Iterable[object]) -> list[Block]:
    return Contents(objects).blocks
