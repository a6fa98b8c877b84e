"""Autograd's graphs: their nodes, and the tensors that those have saved. Nothing here keeps either."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from torch import Tensor

from ..saved import Unreadable, saved_names, saved_values
from .references import tensors_in
from .storages import graph_of


def serial(node: Any) -> int:
    """Names a node without keeping it: torch numbers them as they are made."""
    return int(node._sequence_nr())


def is_leaf(node: Any) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def roots_of(outputs: Iterable[Any]) -> list[Any]:
    """The nodes that a backward pass starts from. It may be given edges in place of tensors."""
    roots = (graph_of(it) if isinstance(it, Tensor) else it.node for it in outputs)
    return [node for node in roots if node is not None]


def nodes_behind(roots: Iterable[Any], stop_at: Collection[int] = ()) -> list[Any]:
    seen: dict[int, Any] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node is not None and id(node) not in seen and not (stop_at and serial(node) in stop_at):
            seen[id(node)] = node
            pending += [following for following, _ in node.next_functions]
    return list(seen.values())


def saved_in(node: Any) -> Iterator[tuple[str, Tensor | None]]:
    """By name. None is for one that cannot be seen, since nothing is unpacked or recomputed to show it."""
    for name in saved_names(node.__class__):
        try:
            values = saved_values(node, name)
        except Unreadable:
            values = [None]
        for value in values:
            tensors = [value] if isinstance(value, Tensor) else tensors_in([value])
            yield from ((name, tensor) for tensor in tensors or [None])
    # A custom function's node is also its `ctx`.
    if attributes := getattr(node, "__dict__", None):
        yield from (("ctx", tensor) for tensor in tensors_in(attributes.values()))


def saved_by(nodes: Iterable[Any]) -> Iterator[Tensor]:
    """The tensors that nodes keep for the backward pass, and the leaves that they lead to."""
    for node in nodes:
        yield from (tensor for _, tensor in saved_in(node) if tensor is not None)
        if is_leaf(node):
            yield node.variable
