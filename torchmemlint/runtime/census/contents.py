"""A census of a few objects alone. It keeps all that it saw alive, so drop it at once."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch

from .references import tensor_field
from .sizes import Size
from .storages import graph_of, storages_of
from .tensors import Block
from .walk import Walk

# These come and go with the optimizer's steps, whatever the holder does.
_PER_WEIGHT = ("gradients", "optimizer")


class Contents:
    """What the objects keep alive, short of the graphs behind their tensors. To be taken `undisturbed`."""

    def __init__(self, objects: Iterable[object]) -> None:
        self._walk = walk = Walk()
        walk.tensors.most_nodes = sys.maxsize
        # As the variables of a module are, so that a second reference to an object is noted.
        parent = walk.holder(walk.holder(None, ""), "")
        walk.offer([(f".{number}", item) for number, item in enumerate(objects)], parent)
        walk.run(graphs=False)
        holders = walk.holders.values()
        # Of a long container, these are a sample.
        self.tensors: list[Any] = [it for it in walk.seen.values() if issubclass(type(it), torch.Tensor)]
        self.blocks = self._blocks()
        self.size = self._counted()
        self.repeated_references = sum(sum(it.shares.values()) for it in holders if it.shares)
        self.is_whole = not any(it.cut or it.unreadable for it in holders)

    @property
    def roots(self) -> list[Any]:
        """The newest node of each tensor that has a graph."""
        return [node for tensor in self.tensors if (node := graph_of(tensor)) is not None]

    def graphs(self) -> tuple[Size, list[Block]]:
        """The nodes and arrays that only the graphs keep, and their tensors. To be asked once."""
        self._walk.run()
        more = self._counted().minus(self.size)
        weights = (it for it in self._walk.seen.values() if issubclass(type(it), torch.nn.Parameter))
        gradients = (gradient for it in weights if (gradient := tensor_field(it, "grad")) is not None)
        known = {storage._cdata for gradient in gradients for storage in storages_of(gradient)}
        known.update(block.storage._cdata for block in self.blocks)
        blocks = [block for block in self._blocks() if block.storage._cdata not in known]
        return Size(nodes=more.nodes, arrays=more.arrays), blocks

    @property
    def serials(self) -> tuple[int, int] | None:
        """The numbers of the oldest and the newest node of the graphs."""
        numbers = [number for holder in self._walk.holders.values() for number in holder.serials or ()]
        return (min(numbers), max(numbers)) if numbers else None

    def _blocks(self) -> list[Block]:
        return [block for block in self._walk.tensors.blocks.values() if block.role not in _PER_WEIGHT]

    def _counted(self) -> Size:
        whole = Size.sum(holder.own for holder in self._walk.holders.values())
        data = data_in(self._blocks())
        return whole._replace(host=data.host, device=data.device, tensors=data.tensors, per_weight=0)


def data_of(storage: Any, size: float) -> Size:
    """So many bytes, in the place where the storage is."""
    return Size(host=size) if storage.device.type == "cpu" else Size(device=size)


def data_in(blocks: Iterable[Block]) -> Size:
    host = device = count = 0.0
    for block in blocks:
        data = data_of(block.storage, block.size)
        host, device, count = host + data.host, device + data.device, count + block.weight
    return Size(host=host, device=device, tensors=count)
