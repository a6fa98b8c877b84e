"""Measures what a holder keeps after each step: its own tensors, and the graph behind them."""

from __future__ import annotations

import builtins
import gc
import types
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...census.contents import Contents, data_in, data_of
from ...census.graphs import is_leaf, nodes_behind, serial
from ...census.sizes import Size
from ...census.storages import bytes_in_view, storages_of
from ...census.tensors import Block
from ..plan import Cost
from .base import Gauge, Survivors

if TYPE_CHECKING:
    from ..probe import Probe

# A line may store many tensors, and a backward pass that uses them reaches the newest.
_HOOKED_ROOTS = 8
# A line that runs often in a step may bring in a graph only at some turns. So many are looked at.
_REPEATS = 200
# A search for other slices goes through every object, so it is given up when it finds none.
_MOST_VAIN_SEARCHES = 3
# Walking a growing graph at every step takes quadratic time, so a step is left out for so many nodes.
_NODES_FOR_A_STEP, _MOST_LEFT_OUT = 50_000, 4


class Holder(Gauge):
    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._old_roots: set[int] = set()
        self._old_sizes: dict[int, int] = {}
        self._old_references = self._most_copied = self._vain_searches = 0
        self._newest_node, self._next_walk = -1, 0.0
        # The weights that the first graph leads to are there anyway.
        self._lasting: Survivors | None = None
        # Whether the statement has brought in a graph, as opposed to building on the holder's own.
        self._feeds = False

    def shows(self, early: Cost, now: Cost) -> bool:
        def signs(cost: Cost) -> tuple[float, ...]:
            held = cost.held
            return cost.graph.nodes, cost.peak, cost.out_of_view.total, held.shared_segments, held.device

        return any(after > before for before, after in zip(signs(early), signs(now), strict=True))

    def wants_repeats(self) -> bool:
        return not self._feeds and self.probe.executions < _REPEATS

    def enter(self, holders: Sequence[object]) -> None:
        contents = Contents(holders)
        self._old_roots = set(map(serial, contents.roots))
        self._old_references = _references_to_graphs(contents)
        self._old_sizes = _sizes(contents.blocks)

    def leave(self, holders: Sequence[object]) -> Cost | None:
        if not holders:
            return None
        probe, contents = self.probe, Contents(holders)
        self._note_changes(contents)
        probe.instances.remember(contents.tensors, contents.size.objects + contents.size.arrays)
        if not probe.leads or 0 < probe.steps < self._next_walk:
            return None
        if others := probe.instances.others(probe.steps):
            contents = Contents([*holders, [tensor for other in others for tensor in other.alive_tensors()]])
        graph, is_fresh = self._graph(contents)
        copied, self._most_copied = self._most_copied, 0
        unshown = _unshown(contents.blocks, contents.tensors)
        out_of_view = self._out_of_view(contents, unshown)
        return Cost(
            contents.size.plus(Size(objects=sum(other.other_bytes for other in others))),
            graph,
            out_of_view,
            peak=copied,
            items=contents.size.tensors,
            feeds=self._feeds,
            is_fresh=is_fresh,
            is_shared_out=unshown.total > out_of_view.total == 0 and all(map(_is_a_slice, contents.tensors)),
            doubt=_doubt(holders, contents),
        )

    def _note_changes(self, contents: Contents) -> None:
        new_roots = sorted((it for it in contents.roots if serial(it) not in self._old_roots), key=serial)
        if not self._feeds:
            has_more = _references_to_graphs(contents) > self._old_references
            self._feeds = has_more or any(map(is_leaf, nodes_behind(new_roots, stop_at=self._old_roots)))
        for root in new_roots[-_HOOKED_ROOTS:]:
            self.report_visits(root, after=1)
        before, after = self._old_sizes, _sizes(contents.blocks)
        gone = max((size for key, size in before.items() if key not in after), default=0)
        if any(size > gone for key, size in after.items() if key not in before):
            self._most_copied = max(self._most_copied, gone)

    def _graph(self, contents: Contents) -> tuple[Size, bool]:
        """And whether all of it is newer than the last reading."""
        size, blocks = contents.graphs()
        self._next_walk = self.probe.steps + min(size.nodes // _NODES_FOR_A_STEP, _MOST_LEFT_OUT) + 1
        if not (serials := contents.serials):
            return size, False
        self._lasting = self._lasting or Survivors(it for it in blocks if it.role != "activations")
        is_fresh, self._newest_node = serials[0] > self._newest_node >= 0, serials[1]
        return size.plus(data_in(block for block in blocks if block not in self._lasting)), is_fresh

    def _out_of_view(self, contents: Contents, unshown: Size) -> Size:
        """What no slice shows, in any holder. `unshown` is what none of this one's does."""
        if not unshown.total or self._vain_searches >= _MOST_VAIN_SEARCHES:
            return unshown
        alive = (item for item in gc.get_objects() if issubclass(type(item), Tensor))
        left = _unshown(contents.blocks, [*contents.tensors, *filter(_is_a_slice, alive)])
        self._vain_searches += left == unshown
        return left


def _references_to_graphs(contents: Contents) -> int:
    """A further one counts too: the value may come from elsewhere in the same holder."""
    return len(roots) + contents.repeated_references if (roots := contents.roots) else 0


def _doubt(holders: Sequence[object], contents: Contents) -> str:
    if any(map(_is_code, holders)):
        return "the call may keep its arguments elsewhere; try the line in it that stores them"
    return "" if contents.is_whole else "a part of it could not be read"


def _is_code(holder: object) -> bool:
    """It may store into a global, which no reference of its own leads to."""
    is_built_in = any(holder is built_in for built_in in vars(builtins).values())
    return issubclass(type(holder), types.FunctionType | types.ModuleType | type) and not is_built_in


def _sizes(blocks: list[Block]) -> dict[int, int]:
    return {block.storage._cdata: block.storage.nbytes() for block in blocks}


def _is_a_slice(tensor: Any) -> bool:
    return any(bytes_in_view(tensor) < storage.nbytes() for storage in storages_of(tensor))


def _unshown(blocks: list[Block], tensors: Iterable[Any]) -> Size:
    shown: Counter[int] = Counter()
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        shown.update({storage._cdata: bytes_in_view(tensor) for storage in storages_of(tensor)})
    rests = ((block, block.storage.nbytes() - shown[block.storage._cdata]) for block in blocks)
    return Size.sum(data_of(block.storage, rest * block.weight) for block, rest in rests if rest > 0)
