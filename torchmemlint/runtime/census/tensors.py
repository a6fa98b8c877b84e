"""Charges tensors to their holders: each storage once, and the autograd graph behind them."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from . import sizes
from .frames import Place, Position
from .graphs import is_leaf, saved_by, serial
from .holder import Holder
from .references import tensor_field
from .storages import bytes_in_view, graph_of, size_of, storages_of

_TENSOR: Any = torch._C.TensorBase
_LONGEST_EXPRESSION = 24


class Origins(Protocol):
    def of_object(self, item: object) -> Place | None: ...
    def of_storage(self, storage: Any) -> Place | None: ...
    def of_node(self, node: Any) -> Place | None: ...
    def of_hook(self, number: int) -> Position: ...
    def of_pack_hook(self, node: Any) -> Position: ...


class Block(NamedTuple):
    storage: Any
    # "parameters", "gradients", "optimizer", "activations" or "other".
    role: str
    holder: Holder
    # How many storages it stands for.
    weight: float

    @property
    def size(self) -> float:
        return size_of(self.storage) * self.weight


class Tensors:
    # One holder's graph is cut here, since a graph cannot be sampled.
    most_nodes = 60_000

    def __init__(self, origins: Origins | None = None, earlier_heads: Mapping[sizes.Path, int] = {}) -> None:
        self.blocks: dict[int, Block] = {}
        # The count of each parameter's elements, their width in bytes, and its dimensions.
        self.weights: list[tuple[int, int, int]] = []
        # The number of the graph node of each tensor that has a path to itself.
        self.heads: dict[sizes.Path, int] = {}
        self._origins = origins
        self._sampled_graphs = False
        self._earlier_heads = earlier_heads
        self._waiting: list[tuple[int, Any, Holder, float]] = []
        self._nodes: dict[int, Any] = {}
        self._first_graph: dict[Holder, int] = {}
        self._walked: dict[Holder, int] = {}

    def count(self, tensor: Any, holder: Holder, weight: float, saved: bool = False) -> None:
        node = None if saved else graph_of(tensor)
        if _is_parameter(tensor):
            role = "parameters"
            if not saved:
                self.weights.append(
                    (_TENSOR.numel(tensor), _TENSOR.element_size(tensor), _TENSOR.dim(tensor))
                )
        elif holder.label == ".grad" and not saved:
            role = "gradients"
        else:
            role = "activations" if saved or node is not None else holder.role or "other"
        storages = storages_of(tensor)
        # The memory of a wrapper, such as a DTensor, is in its attributes.
        if not storages and not saved and role in ("parameters", "gradients"):
            holder.role = role
        new = sum(self.count_storage(storage, holder, weight, role) for storage in storages)
        if new or not saved:
            holder.own[sizes.TENSORS] += weight
        if not saved and (role == "gradients" or holder.is_optimizer_state):
            holder.own[sizes.PER_WEIGHT] += new + sizes.TENSOR_BYTES * weight
        if new and not saved:
            holder.own[sizes.OUT_OF_VIEW] += max(new - bytes_in_view(tensor) * weight, 0)
            # A view keeps its base, which is a tensor too.
            holder.own[sizes.TENSORS] += weight * (tensor_field(tensor, "_base") is not None)
        if node is not None:
            self.add_graph(node, holder, weight)

    def count_storage(self, storage: Any, holder: Holder, weight: float, role: str) -> float:
        if known := self.blocks.get(storage._cdata):
            if role in ("parameters", "gradients") and known.role != "parameters":
                self.blocks[storage._cdata] = known._replace(role=role)
            if role != "activations":
                holder.note_shared(known.holder, weight)
            return 0
        if weight > 1:
            # The storage's Python object is one of its users, and a view's base may be another.
            users = torch._C._storage_Use_Count(storage._cdata) - 1
            weight = max(weight / users, 1) if users > 4 else weight
        self.blocks[storage._cdata] = Block(storage, role, holder, weight)
        holder.note_data(storage)
        size, device = size_of(storage), storage.device
        if device.type != "cpu":
            holder.device = str(device)
        elif storage.is_shared():
            holder.own[sizes.SHARED_SEGMENTS] += weight
            size = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
            holder.own[sizes.MAPPED] += size * weight
        holder.own[sizes.HOST if device.type == "cpu" else sizes.DEVICE] += size * weight
        if self._origins and role != "activations" and (place := self._origins.of_storage(storage)):
            holder.note_origin(place, size * weight)
        return size * weight

    def may_be_counted(self, tensor: Any) -> bool:
        """With another tensor's graph, which has saved it."""
        return self._sampled_graphs or all(storage._cdata in self.blocks for storage in storages_of(tensor))

    def add_graph(self, node: Any, holder: Holder, weight: float) -> None:
        self._sampled_graphs |= weight > 1
        self._waiting.append((serial(node), node, holder, weight))

    @property
    def has_graphs(self) -> bool:
        return bool(self._waiting)

    def walk_graphs(self) -> Iterator[tuple[Any, Holder, float]]:
        """Gives the Python objects that the graphs hold.

        Oldest first: a newer tensor leads to a chain only through the one that carries it from step to step.
        """
        graphs, self._waiting = sorted(self._waiting, key=lambda graph: graph[0]), []
        single = [graph for graph in graphs if graph[2].count == 1 and not graph[2].collapsed]
        self.heads.update((holder.path, number) for number, _, holder, _ in single)
        carried = [
            (self._earlier_heads[h.path], node, h)
            for _, node, h, _ in single
            if h.path in self._earlier_heads
        ]
        for number, newest, holder, weight in graphs:
            if self._origins:
                self._note_origin(self._origins, newest, holder)
            nodes, leaves, whole = self._new_nodes(newest, self.most_nodes - self._walked.get(holder, 0))
            if nodes and carried and holder.path in self.heads:
                # Of two tensors that feed each other, the later one is what the next step reads.
                numbers = set(map(serial, nodes))
                later = (
                    other
                    for was, node, other in reversed(carried)
                    if was in numbers and _leads_to(node, newest)
                )
                holder = next(later, holder)
            holder.note_nodes(min(map(serial, nodes), default=number), number)
            holder.cut = holder.cut or not whole
            self._walked[holder] = self._walked.get(holder, 0) + len(nodes)
            # Samples that turn out to be links of one chain stand for nothing but themselves.
            if (
                weight > 1
                and len(nodes) > self._first_graph.setdefault(holder, len(nodes)) * (weight + 1) / 2
            ):
                weight = 1
            holder.own[sizes.NODES] += len(nodes) * weight + len(leaves)
            for tensor in saved_by(nodes):
                self.count(tensor, holder, weight, saved=True)
            yield from ((leaf.variable, holder, weight) for leaf in leaves)
            # A custom function's node is also its `ctx`.
            contexts = (node for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction))
            yield from ((vars(node), holder, weight) for node in contexts)

    def _new_nodes(self, newest: Any, most: int) -> tuple[list[Any], list[Any], bool]:
        seen, pending = self._nodes, [newest]
        nodes: list[Any] = []
        leaves: list[Any] = []
        while pending and len(nodes) < most:
            node = pending.pop()
            if node is not None and id(node) not in seen:
                seen[id(node)] = node
                (leaves if is_leaf(node) else nodes).append(node)
                pending += [following for following, _ in node.next_functions]
        return nodes, leaves, not pending

    def _note_origin(self, origins: Origins, node: Any, holder: Holder) -> None:
        holder.lineage()[:2][-1].note_hook("saved-tensor hook", origins.of_pack_hook(node))
        if place := origins.of_node(node):
            holder.note_origin(place, sizes.NODE_BYTES)
            if holder.path in self.heads and _extends_an_older_graph(origins, node, place):
                holder.extended_at = place
            # For a total, what matters is where the term was made.
            for _ in range(_LONGEST_EXPRESSION):
                inputs = [other for other, _ in node.next_functions if other and not is_leaf(other)]
                if not inputs or (earlier := origins.of_node(node := max(inputs, key=serial))) is None:
                    break
                if earlier != place:
                    holder.note_origin(earlier, sizes.NODE_BYTES, of_an_input=True)
                    break


def _extends_an_older_graph(origins: Origins, newest: Any, place: Place) -> bool:
    """Whether this line's own nodes lead back to before the traced steps, as those of a total do."""
    level = [newest]
    for _ in range(_LONGEST_EXPRESSION):
        inputs = {other for node in level for other, _ in node.next_functions if other and not is_leaf(other)}
        if any(origins.of_node(node) is None for node in inputs):
            return True
        level = [node for node in inputs if origins.of_node(node) == place]
    return False


def _is_parameter(tensor: Any) -> bool:
    """A subclass of `Tensor` is marked as one, and keeps its class."""
    if type(tensor) is torch.Tensor:
        return False
    return issubclass(type(tensor), torch.nn.Parameter) or "_is_param" in object.__getattribute__(
        tensor, "__dict__"
    )


def _leads_to(node: Any, older: Any) -> bool:
    pending, seen, number = [node], set(), serial(older)
    while pending and (node := pending.pop()) is not older:
        if serial(node) > number and not is_leaf(node) and serial(node) not in seen:
            seen.add(serial(node))
            pending += [following for following, _ in node.next_functions if following is not None]
    return node is older
