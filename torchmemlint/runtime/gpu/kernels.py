"""One kernel for nearly every operation. It allocates the results, and computes those that are small."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from . import values
from .device import Device, is_simulated
from .shapes import NoRule, results_of
from .values import for_the_host, is_known, is_worth_computing, make_up, mapped, tensors_in
from .workspaces import PRODUCTS, Workspaces

# They write over their first argument without reading it.
_FILLING = frozenset({"fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_"})
# What a layer gives depends on its weights, which are made up from the first update on.
_NEVER_COMPUTED = PRODUCTS | {"convolution", "convolution_backward"}
# Masks have become positions by then, and lengths plain numbers.
_SIZED_ALREADY = ("index", "_ctc_loss")
# By their nodes. The backward pass asks whether the input has zeros, and is simulated as if it had none.
ASKS_FOR_ZEROS = {"CumprodBackward0": "cumprod", "ProdBackward1": "prod"}
# What zeros add for each element. It is above the most measured on a CPU: 25 bytes in float32, 32 in float64.
_INDEX_BYTES_FOR_ZEROS, _COPIES_FOR_ZEROS = 32, 6


class Signature:
    """Which arguments an operation writes."""

    def __init__(self, operation: Any) -> None:
        schema = operation._schema
        self.name = schema.name.partition("::")[2]
        self.is_aten = schema.name.startswith("aten::")
        arguments = list(enumerate(schema.arguments))
        self._written = [(at, it.name) for at, it in arguments if it.alias_info and it.alias_info.is_write]
        self.outs = {it.name for it in schema.arguments if it.is_out}
        self._returns = len(schema.returns)
        self.allocates = not all(it.alias_info for it in schema.returns)
        self.is_sized_by_values = (
            torch.Tag.dynamic_output_shape in operation.tags and self.name not in _SIZED_ALREADY
        )
        self.gives_a_value = torch.Tag.data_dependent_output in operation.tags

    def read(self, args: Any, kwargs: Any) -> list[Tensor]:
        named = [value for name, value in kwargs.items() if name not in self.outs]
        return list(filter(is_simulated, tensors_in([args[self.name in _FILLING :], named])))

    def written(self, args: Any, kwargs: Any) -> list[Tensor]:
        return tensors_in(args[at] if at < len(args) else kwargs.get(name) for at, name in self._written)

    def returned(self, written: list[Tensor]) -> Any:
        if self._returns > 1:
            return tuple(written)
        return written[0] if self._returns else None


signature_of = functools.cache(Signature)


class Kernels:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.workspaces = Workspaces(device)

    def run(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        signature = signature_of(operation)
        read, written = signature.read(args, kwargs), signature.written(args, kwargs)
        from_known = all(map(is_known, read))
        if signature.is_sized_by_values or signature.gives_a_value:
            return self._run_on_values(operation, args, kwargs, from_known)
        if not signature.is_aten:
            self._device.doubts.note(f"the memory of the custom kernel `{operation}` is not known", "larger")
        if signature.name.rstrip("_") in ASKS_FOR_ZEROS.values() and not from_known:
            self._allow_for_zeros(signature.name, args[0])
        if signature.allocates:
            result = mapped(self._like, self._results_of(operation, args, kwargs))
            made = tensors_in([result])
        else:
            if signature.outs and not all(tensor.numel() for tensor in written):
                self._resize(written, tensors_in([self._results_of(operation, args, kwargs)]))
            result, made = signature.returned(written), []
        self.workspaces.use(signature.name, args)
        changed = list(filter(is_simulated, written + made))
        is_small = all(is_worth_computing(tensor, from_known) for tensor in changed + read)
        if is_small and signature.name not in _NEVER_COMPUTED and _compute(operation, args, kwargs, made):
            for tensor in changed:
                values.note_written(tensor, from_known)
                if not from_known:
                    values.keep_finite(tensor)
        else:
            for tensor in changed:
                make_up(tensor)
        return result

    def _allow_for_zeros(self, name: str, given: Tensor) -> None:
        if given.requires_grad and torch.is_grad_enabled():
            most = given.numel() * (_INDEX_BYTES_FOR_ZEROS + _COPIES_FOR_ZEROS * given.itemsize)
            reason = f"the backward pass of `{name}` takes more memory if its input has zeros"
            self._device.doubts.note(reason, "known bytes", bytes=most)

    def _results_of(self, operation: Any, args: Any, kwargs: Any) -> Any:
        try:
            return results_of(operation, args, kwargs)
        except NoRule:
            raise self._device.doubts.refuse(f"the kernel `{operation}`") from None

    def _like(self, model: Any) -> Any:
        if not isinstance(model, Tensor):
            return model
        if model.layout is not torch.strided:
            raise self._device.doubts.refuse("sparse tensors")
        return self._device.tensor(model.shape, model.stride(), model.dtype)

    def _resize(self, outs: list[Tensor], models: list[Tensor]) -> None:
        for out, model in zip(outs, models, strict=False):
            if out.shape != model.shape:
                self._device.resize(out, model.shape, model.stride())

    def _run_on_values(self, operation: Any, args: Any, kwargs: Any, from_known: bool) -> Any:
        """The values decide the result's size. Where they are made up, the largest is taken."""
        signature, doubts = signature_of(operation), self._device.doubts
        if signature.outs:
            raise doubts.refuse(f"`{signature.name}` with `out=`")
        if from_known:
            result = operation(*mapped(for_the_host, args), **mapped(for_the_host, kwargs))
            return mapped(functools.partial(self.upload, from_known=True), result)
        if (largest := _largest_results(operation, args, kwargs)) is not None:
            doubts.note("a size depends on made-up values, and is taken at its largest", "smaller")
            return mapped(lambda model: make_up(self._like(model)), largest)
        result = operation(*mapped(for_the_host, args), **mapped(for_the_host, kwargs))
        if signature.gives_a_value:
            doubts.note("a branch depends on made-up values", "branch", outcome=bool(result))
        else:
            doubts.note(f"the size that `{signature.name}` gives depends on made-up values", "either")
        return mapped(functools.partial(self.upload, from_known=False), result)

    def upload(self, value: Any, from_known: bool) -> Any:
        if not isinstance(value, Tensor):
            return value
        tensor = self._like(value)
        if not is_worth_computing(tensor):
            return make_up(tensor)
        values.on_host(tensor).copy_(value)
        values.note_written(tensor, from_known)
        return tensor


def _compute(operation: Any, args: Any, kwargs: Any, made: list[Tensor]) -> bool:
    try:
        result = operation(*mapped(for_the_host, args), **mapped(for_the_host, kwargs))
        for tensor, computed in zip(made, tensors_in([result]), strict=False):
            values.on_host(tensor).copy_(computed)
    # The CPU has no such kernel, or made-up values do not suit it.
    except (RuntimeError, IndexError, ValueError):
        return False
    return True


def _largest_results(operation: Any, args: Any, kwargs: Any) -> Any:
    """None if there is no largest."""
    name, first = signature_of(operation).name, args[0]
    if name == "nonzero":
        count = first.numel()
        return torch.empty_strided((count, first.dim()), (1, max(count, 1)), dtype=torch.int64, device="meta")
    if name == "masked_select":
        count = torch.broadcast_shapes(first.shape, args[1].shape).numel()  # type: ignore[no-untyped-call]
        return torch.empty(count, dtype=first.dtype, device="meta")
    if "unique" in name:
        distinct = torch.arange(first.numel(), device="cpu").reshape(first.shape)
        found, *counts = operation(distinct, *args[1:], **kwargs)
        return found.to(first.dtype), *counts
    return None
