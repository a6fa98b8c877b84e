"""The device as torch's C++ knows it: a back end of its own, whose storages are only counted."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..usage import Simulator
from .allocator import Allocator, Block
from .cards import USUAL_CONTEXT, Card
from .doubts import Doubts
from .escapes import Escapes
from .guard import adapt_guard

KEY, NAME = "PrivateUse1", "simulated"
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_C: Any = torch._C
_SET = torch.ops.aten.set_.source_Storage_storage_offset
_OUR_KEY = torch._C.DispatchKey.PrivateUse1
# Smaller tensors are many, and seldom among a peak's largest.
_LEAST_DESCRIBED = 2**20


class Content:
    """What a storage holds. It is an attribute of the storage, and dies with it."""

    __slots__ = ("_dropped", "_size", "block", "is_made_up", "values")

    def __init__(self, block: Block | None, allocator: Allocator) -> None:
        self.block = block
        # A copy on the host, if the storage is small and has been written.
        self.values: Any = None
        self._size = 0
        self.is_made_up = False
        self._dropped = allocator.dropped

    def keep(self, values: Tensor | None, account: type[Simulator] = Simulator) -> None:
        size = 0 if values is None else values.nbytes
        account.host_bytes += size - self._size
        self.values, self._size = values, size

    # The defaults outlast this module's globals at exit.
    def __del__(self, now: Callable[[], int] = time.time_ns) -> None:
        self.keep(None)
        if self.block:
            self._dropped.append((self.block, now()))


def is_simulated(value: object) -> bool:
    return isinstance(value, Tensor) and _C._dispatch_keys(value).has(_OUR_KEY)


def content_of(tensor: Tensor) -> Content:
    content: Content = vars(_C.TensorBase.untyped_storage(tensor))["_content"]
    return content


def contiguous_strides(size: Sequence[int], memory_format: Any = None) -> Sequence[int]:
    if memory_format not in (None, torch.contiguous_format):
        return torch.empty(size, device="meta", memory_format=memory_format).stride()
    strides = [1] * len(size)
    for index in range(len(size) - 1, 0, -1):
        strides[index - 1] = strides[index] * max(size[index], 1)
    return strides


def _extent(size: Sequence[int], stride: Sequence[int], offset: int = 0) -> int:
    if any(length < 0 for length in size):
        raise RuntimeError(f"Trying to create tensor with negative dimension: {list(size)}")
    return 0 if 0 in size else offset + 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))


class Device:
    def __init__(self, card: Card, doubts: Doubts, on_rise: Callable[[], None]) -> None:
        self.card = card
        self.doubts = doubts
        self.escapes = Escapes(doubts)
        self.allocator = Allocator(card.capacity - USUAL_CONTEXT, on_rise)
        # Weights are loaded, and batches moved, in other threads too.
        self.lock = threading.RLock()
        # Which of the machine's GPUs the program takes this one for.
        self.index = 0
        backends: Any = torch.utils.backend_registration
        backends._setup_privateuseone_for_python_backend(NAME)
        self.own = torch.device(NAME, 0)
        adapt_guard()

    def claim(self, size: int) -> Content:
        """Memory that lasts as long as the result does."""
        with self.lock:
            if self.allocator.allocated.current + size > self.allocator.limit:
                self.doubts.note_running_out()
            return Content(self.allocator.take(size) if size else None, self.allocator)

    def storage(self, size: int) -> Any:
        content = self.claim(size)
        address = content.block.address if content.block else 0
        storage = _C._construct_storage_from_data_pointer(address, self.own, size)
        storage._content = content
        return storage

    def tensor(self, size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor: Tensor = _C._acc.create_empty_tensor((0,), dtype)
        storage = self.storage(_extent(size, stride) * dtype.itemsize)
        place(tensor, storage, 0, size, stride)
        if storage.nbytes() >= _LEAST_DESCRIBED and Simulator.listener and (tell := Simulator.listener()):
            tell(storage.data_ptr(), tuple(size), dtype)
        return tensor

    def resize(self, tensor: Tensor, size: Sequence[int], stride: Sequence[int]) -> Tensor:
        storage, offset = tensor.untyped_storage(), int(tensor.storage_offset())
        needed = _extent(size, stride, offset) * tensor.itemsize
        if needed > storage.nbytes():
            was_written = storage.nbytes() > 0
            storage = self.storage(needed)
            vars(storage)["_content"].is_made_up = was_written
        place(tensor, storage, offset, size, stride)
        return tensor


def place(tensor: Tensor, storage: Any, offset: int, size: Sequence[int], stride: Sequence[int]) -> None:
    _SET.redispatch(CPU_KEYS, tensor, storage, offset, size, stride)
