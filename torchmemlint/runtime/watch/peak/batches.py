"""The size of what goes into the model."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from ...census.storages import address_of, bytes_in_view, storages_of, unobserved
from .ledger import Address

_DEEPEST, _MOST_MEMBERS = 4, 64


class Batch:
    """It keeps no tensor."""

    def __init__(self, item: Any, with_addresses: bool) -> None:
        shape = first_shape(item)
        self.size = int(shape[0]) if shape else None
        # Of the first tensor, since the others may be state that the model carries along.
        self.elements = int(math.prod(shape)) if shape else 0
        self.addresses: list[Address] = []
        if with_addresses:
            with unobserved():
                self._find_addresses(item)

    def _find_addresses(self, item: Any) -> None:
        for tensor in tensors_of(item):
            if not tensor.is_nested and not tensor.requires_grad and self.size in tensor.shape:
                # A slice of the whole data set does not make that a batch.
                whole = (it for it in storages_of(tensor) if it.nbytes() < 2 * bytes_in_view(tensor))
                self.addresses += map(address_of, whole)


def tensors_of(item: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    if issubclass(type(item), torch.Tensor):
        yield item
    elif depth:
        for member in _members(item):
            yield from tensors_of(member, depth - 1)


def first_shape(item: Any) -> tuple[int, ...]:
    with torch._C.DisableTorchFunction():
        return _first_shape(item, _DEEPEST)


def _first_shape(item: Any, depth: int) -> tuple[int, ...]:
    """This runs at every step, for which generators are too slow."""
    if issubclass(type(item), torch.Tensor):
        return () if item.is_nested else item.shape
    for member in _members(item) if depth else ():
        if shape := _first_shape(member, depth - 1):
            return shape
    return ()


def _members(item: Any) -> Iterable[Any]:
    for container in (tuple, list, dict):
        if issubclass(type(item), container) and container.__len__(item) <= _MOST_MEMBERS:
            return dict.values(item) if container is dict else container.__iter__(item)
    return ()
