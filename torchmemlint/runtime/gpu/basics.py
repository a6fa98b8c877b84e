"""The operations that make, copy and read tensors. All others are built on them."""

from __future__ import annotations

import ctypes
import dis
import functools
import linecache
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import values
from .device import Device, contiguous_strides, is_simulated, place
from .doubts import Site, running_frame
from .kernels import ASKS_FOR_ZEROS, Kernels
from .values import has_values, is_known, is_worth_computing, make_up, on_host, stand_in

_aten: Any = torch.ops.aten
# A larger copy to the host gets untouched pages, which cost nothing and read as zeros.
_MOST_FILLED_IN = 2**25
_SUBSCRIPTS = {dis.opmap.get(name) for name in ("BINARY_SUBSCR", "STORE_SUBSCR")}


class Basics:
    def __init__(self, device: Device, kernels: Kernels) -> None:
        self._device = device
        self._kernels = kernels

    def factories(self) -> dict[str, Callable[..., Any]]:
        return {
            "empty.memory_format": self.empty,
            "empty_strided": self.empty_strided,
            "_efficientzerotensor": lambda size, **options: self.empty(size, **options).zero_(),
        }

    def others(self) -> dict[str, Callable[..., Any]]:
        return {
            "copy_": self.copy,
            "_to_copy": self.to_copy,
            "_local_scalar_dense": self.item,
            "resize_": self.resize,
            "index.Tensor": self.index,
            "set_": lambda tensor: self.set_storage(tensor, self._device.storage(0)),
            "set_.source_Storage": self.set_storage,
            "any": self.any,
            "eq.Scalar": functools.partial(self.compare, _aten.eq.Scalar, False),
            "ne.Scalar": functools.partial(self.compare, _aten.ne.Scalar, True),
            # If the scale overflowed, GradScaler would skip the steps that make the optimizer's state.
            "_amp_foreach_non_finite_check_and_unscale_": lambda *_: None,
            "_amp_update_scale_": lambda scale, *_: scale,
            "record_stream": lambda *_: None,
        }

    def composites(self) -> dict[str, Callable[..., Any]]:
        """Those that torch would take apart before they got here."""
        return {
            # So `Module.cuda()` moves each weight in place, and tied ones stay tied.
            "_has_compatible_shallow_copy_type": lambda *_: True,
            # torch's own checks of arguments, which made-up values would fail.
            "_is_all_true": lambda tensor: torch.ones((), dtype=torch.bool, device=self._device.own),
            "_is_any_true": lambda tensor: torch.zeros((), dtype=torch.bool, device=self._device.own),
            "_linalg_check_errors": lambda *_, **__: None,
            "isnan": functools.partial(self.check_number, torch.isnan, False),
            "isinf": functools.partial(self.check_number, torch.isinf, False),
            "isfinite": functools.partial(self.check_number, torch.isfinite, True),
        }

    def empty(self, size: Sequence[int], memory_format: Any = None, **options: Any) -> Tensor:
        return self.empty_strided(size, contiguous_strides(size, memory_format), **options)

    def empty_strided(
        self, size: Sequence[int], stride: Sequence[int], dtype: Any = None, device: Any = None, **_: Any
    ) -> Tensor:
        # Only the program asks for "cuda". torch's own kernels use the device's true name.
        if device is not None and device.type == "cuda":
            self._device.escapes.making()
        return self._device.tensor(size, stride, dtype or torch.get_default_dtype())

    def resize(self, tensor: Tensor, size: Sequence[int], memory_format: Any = None) -> Tensor:
        return self._device.resize(tensor, size, contiguous_strides(size, memory_format))

    def set_storage(self, tensor: Tensor, storage: Any) -> Tensor:
        place(tensor, storage, 0, [storage.nbytes() // tensor.itemsize], [1])
        return tensor

    def to_copy(
        self, tensor: Tensor, non_blocking: bool = False, pin_memory: Any = None, **options: Any
    ) -> Tensor:
        if not is_simulated(tensor) and tensor.numel() > 1 and not is_hollow(tensor):
            self._device.escapes.uploading()
        if (device := options.get("device")) and device.type == "cuda":
            options["device"] = self._device.own
        return torch.empty_like(tensor, **options).copy_(tensor)

    def copy(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        if not target.numel() or target.is_meta:
            return target
        if not is_simulated(target):
            return self._download(target, source)
        is_upload = not is_simulated(source)
        from_known = not is_hollow(source) if is_upload else is_known(source)
        if is_worth_computing(target) and (from_known if is_upload else from_known or has_values(source)):
            on_host(target).copy_(values.for_the_host(source))
            values.note_written(target, from_known)
            return target
        return make_up(target)

    def _download(self, target: Tensor, source: Tensor) -> Tensor:
        if not is_known(source):
            mark_as_hollow(target)
            if source.numel() > 1:
                self._device.escapes.note_array(source.dtype)
        if has_values(source):
            target.copy_(on_host(source))
        elif target.nbytes <= _MOST_FILLED_IN:
            target.fill_(stand_in(source.dtype))
        else:
            _clear_without_touching(target)
        return target

    def item(self, tensor: Tensor) -> Any:
        """Python's own conversions are wrapped, so it is torch that asks, for an argument of an operation."""
        node = torch._C._current_autograd_node()
        is_allowed_for = node is not None and node.name() in ASKS_FOR_ZEROS
        if not (is_known(tensor) or tensor.is_floating_point() or is_allowed_for):
            note_use_as_index(self._device)
        return on_host(tensor).item() if has_values(tensor) else stand_in(tensor.dtype)

    def index(self, tensor: Tensor, indices: Sequence[Tensor | None]) -> Any:
        positions: list[Tensor | None] = []
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            positions += index.nonzero().unbind(1) if index is not None and is_mask else [index]
        return self._kernels.run(_aten.index.Tensor, tensor, positions)

    def any(self, tensor: Tensor) -> Tensor:
        """It nearly always asks whether something has gone wrong."""
        result = self._kernels.run(_aten.any.default, tensor)
        if not has_values(result):
            on_host(result).fill_(False)
        return result  # type: ignore[no-any-return]

    def compare(self, operation: Any, if_sound: bool, tensor: Tensor, number: Any) -> Any:
        if is_not_finite(number):
            return self.check_number(lambda values: operation(values, number), if_sound, tensor)
        return self._kernels.run(operation, tensor, number)

    def check_number(self, check: Callable[[Tensor], Tensor], if_sound: bool, tensor: Tensor) -> Tensor:
        """A forecast is of a run whose numbers stay finite."""
        if has_values(tensor) and is_known(tensor):
            return self._kernels.upload(check(on_host(tensor)), from_known=True)  # type: ignore[no-any-return]
        return torch.full(tensor.shape, if_sound, dtype=torch.bool, device=self._device.own)


def is_not_finite(number: object) -> bool:
    return type(number) is float and not math.isfinite(number)


def _clear_without_touching(tensor: Tensor) -> None:
    """The allocator may have handed out used memory, whose bytes are any number, or none."""
    storage = tensor.untyped_storage()
    start, size = storage.data_ptr(), storage.nbytes()
    if sys.platform != "linux" or tensor.nbytes != size:
        tensor.zero_()
        return
    head, tail = -start % mmap.PAGESIZE, (start + size) % mmap.PAGESIZE
    ctypes.memset(start, 0, head)
    ctypes.memset(start + size - tail, 0, tail)
    pages = ctypes.c_void_p(start + head), ctypes.c_size_t(size - head - tail)
    ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)


def note_use_as_index(device: Device) -> None:
    """Picking one entry gives the same size whichever it is. A slice or a shape does not."""
    frame = running_frame()
    is_subscript = frame.f_code.co_code[frame.f_lasti] in _SUBSCRIPTS
    if not is_subscript or ":" in linecache.getline(frame.f_code.co_filename, frame.f_lineno).rstrip(": \n"):
        node = torch._C._current_autograd_node()
        where = "" if node is None else f", in the backward pass of `{node.name().partition('Backward')[0]}`"
        device.doubts.note(f"a made-up number is used as a size{where}", "either", Site.here())


def mark_as_hollow(tensor: Tensor) -> None:
    """Of a host tensor whose values are made up."""
    vars(tensor.untyped_storage())["_is_hollow"] = True


def is_hollow(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and "_is_hollow" in vars(tensor.untyped_storage())
