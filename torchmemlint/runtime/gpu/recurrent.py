"""cuDNN's recurrent layers, each of which is one node of the graph however long its sequence is."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .cards import MIB
from .device import NAME, Device
from .values import make_up

# How many tensors of the output's size cuDNN reserves for the backward pass, for each layer. Those of LSTM
# and GRU are fitted to an H100's figures; the plain ones follow from their one gate.
_RESERVED_OUTPUTS = {"lstm": 5, "gru": 6, "rnn_tanh": 2, "rnn_relu": 2}
_RESERVE_HEADER = 512
# For small layers an H100 took 13 to 36 MiB of workspace, mostly about 14. The rest is a doubt.
_WORKSPACE, _MORE_WORKSPACE = 14 * MIB, 26 * MIB


def recurrent_kernels(device: Device) -> dict[str, Callable[..., Any]]:
    return {
        f"{name}.{overload}": functools.partial(_run, device, name, overload == "data")
        for name in _RESERVED_OUTPUTS
        for overload in ("input", "data")
    }


def _run(device: Device, name: str, is_packed: bool, sequence: Tensor, *args: Any) -> Any:
    state, weights, _, layers, _, _, is_bidirectional = args[is_packed : is_packed + 7]
    states = [state] if isinstance(state, Tensor) else list(state)
    if torch.is_autocast_enabled(NAME):
        sequence, *states = (tensor.half() for tensor in (sequence, *states))
    shape = (*sequence.shape[:-1], states[0].shape[-1] * (1 + is_bidirectional))
    # Between layers, the output and its dropout mask are kept too.
    outputs = _RESERVED_OUTPUTS[name] * layers + 2 * (layers - 1)
    reserved = outputs * torch.Size(shape).numel() * sequence.itemsize + _RESERVE_HEADER
    unknown = _MORE_WORKSPACE + 2 * reserved + sum(weight.nbytes for weight in weights)
    # Rounded up, so that sequences of many lengths make few doubts.
    device.doubts.note(
        "cuDNN's workspace for RNNs is an estimate", "known bytes", bytes=1 << unknown.bit_length()
    )
    return _Layer.apply(shape, reserved, len(states), sequence.contiguous(), *states, *weights)  # type: ignore[no-untyped-call]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: Any, reserved: int, states: int, sequence: Tensor, *rest: Tensor) -> Any:
        results = sequence.new_empty(shape), *map(torch.empty_like, rest[:states])
        reserve = sequence.new_empty(reserved if any(ctx.needs_input_grad) else 0, dtype=torch.uint8)
        sequence.new_empty(_WORKSPACE, dtype=torch.uint8)
        ctx.save_for_backward(results[0], reserve, sequence, *rest)
        return tuple(map(make_up, results))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        output, _reserve, *saved = ctx.saved_tensors
        inputs = zip(saved, ctx.needs_input_grad[3:], strict=True)
        gradients = [make_up(torch.empty_like(tensor)) if is_needed else None for tensor, is_needed in inputs]
        output.new_empty(_WORKSPACE, dtype=torch.uint8)
        return None, None, None, *gradients
