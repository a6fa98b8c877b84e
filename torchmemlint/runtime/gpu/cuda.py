"""`torch.cuda`, answered by the simulated device. The memory figures are those of its allocator."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from ..session import loader_worker
from .allocator import Allocator, Block
from .cards import USUAL_CONTEXT
from .device import NAME, Device

_AMPERE = 80
_NOTHING_TO_DO = (
    *("init", "_lazy_init", "_lazy_call", "synchronize", "set_stream", "ipc_collect", "set_sync_debug_mode"),
    *("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all"),
    *("reset_accumulated_memory_stats", "_dump_snapshot"),
)
_ACCELERATOR = (
    *("is_available", "device_count", "current_stream", "set_stream", "synchronize", "empty_cache"),
    *("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved", "memory_stats"),
    "reset_peak_memory_stats",
)


def _nothing(*_: Any, **__: Any) -> None:
    pass


class Stream(torch.Stream):
    """All work is done at once, so there is nothing to wait for."""

    cuda_stream = 0

    def __new__(cls, *_: Any, **__: Any) -> Stream:
        return super().__new__(cls, device="cpu")

    __init__ = synchronize = wait_stream = wait_event = __enter__ = __exit__ = _nothing  # type: ignore[assignment]

    def record_event(self, event: Any = None) -> Any:
        return event or Event()

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False


class Event(torch.Event):
    recorded = 0.0

    def __new__(cls, *_: Any, **__: Any) -> Event:
        return super().__new__(cls, device="cpu")

    __init__ = synchronize = wait = _nothing

    def record(self, stream: Any = None) -> None:
        self.recorded = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, other: Any) -> float:
        return float(other.recorded - self.recorded) * 1000


class _Context(contextlib.nullcontext[None]):
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()


def install(device: Device) -> None:
    cuda: Any = torch.cuda
    answers = {**dict.fromkeys(_NOTHING_TO_DO, _nothing), **_of_the_card(device), **_of_memory(device)}
    for name, answer in answers.items():
        homes = [home for home in (cuda, cuda.memory, cuda.random) if name in vars(home)]
        # Each is an object of its own, which the compiler relies on as it is imported.
        function = functools.wraps(vars(homes[0])[name])(_calling(answer)) if homes else None
        for home in homes:
            setattr(home, name, function)
    cuda.Stream, cuda.Event = Stream, Event
    for name in ("device", "device_of", "stream"):
        setattr(cuda, name, type(name, (_Context,), {}))
    for name in ("range_push", "range_pop", "mark"):
        setattr(cuda.nvtx, name, _calling(_nothing))
    _answer_for_the_accelerator(cuda)
    # Autocast and checkpointing ask these of a device by its true name.
    module = getattr(torch, NAME)
    module.device, module.get_rng_state, module.set_rng_state = cuda.device, cuda.get_rng_state, _nothing
    module.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    vars(torch._C)["_cuda_isHistoryEnabled"] = lambda: device.allocator.trace is not None
    vars(torch._C)["_cuda_resetPeakMemoryStats"] = _settled(device, device.allocator.reset_peaks)
    vars(torch.version)["cuda"] = torch.version.cuda or "12.8"
    vars(torch.backends.cuda)["is_built"] = lambda: True
    # The fast path needs nested tensors, and takes no more than the usual one.
    torch.backends.mha.set_fastpath_enabled(False)
    # An RNN would ask cuDNN to lay its weights out.
    vars(getattr(torch.backends.cudnn, "m", torch.backends.cudnn))["is_acceptable"] = lambda tensor: False


def _calling(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)


def _always(value: object) -> Callable[..., Any]:
    return lambda *_, **__: value


def _of_the_card(device: Device) -> dict[str, Callable[..., Any]]:
    card = device.card
    major, minor = divmod(card.capability, 10)
    properties = SimpleNamespace(
        name=f"{card.name} (simulated)",
        major=major,
        minor=minor,
        total_memory=card.capacity,
        multi_processor_count=100,
        memory_clock_rate=10**6,
        memory_bus_width=4096,
        is_integrated=False,
    )

    def set_device(given: Any) -> None:
        device.index = given if isinstance(given, int) else torch.device(given).index or 0

    owner = os.getpid()

    def is_initialized() -> bool:
        """Not in a loader's forked worker, which has only a copy of its parent's figures."""
        return os.getpid() == owner or loader_worker() is None

    def generator_state(*_: Any, **__: Any) -> torch.Tensor:
        return torch.zeros(16, dtype=torch.uint8, device="cpu")

    return {
        "is_available": _always(True),
        "is_initialized": is_initialized,
        "_is_in_bad_fork": _always(False),
        "is_current_stream_capturing": _always(False),
        # Each rank of a launcher has a GPU of its own.
        "device_count": lambda: max(int(os.environ.get("LOCAL_WORLD_SIZE", 1)), device.index + 1),
        "current_device": lambda: device.index,
        "set_device": lambda device: set_device(device),
        "get_device_properties": _always(properties),
        "get_device_name": _always(properties.name),
        "get_device_capability": _always((major, minor)),
        "get_arch_list": _always([f"sm_{card.capability}"]),
        "is_bf16_supported": lambda including_emulation=True: (
            including_emulation or card.capability >= _AMPERE
        ),
        "is_tf32_supported": _always(card.capability >= _AMPERE),
        "current_stream": _always(stream := Stream()),
        "default_stream": _always(stream),
        "get_rng_state": generator_state,
        "get_rng_state_all": lambda: [generator_state()],
        "utilization": _always(0),
    }


def _settled(device: Device, function: Callable[[], Any]) -> Callable[..., Any]:
    def call(*_: Any, **__: Any) -> Any:
        with device.lock:
            device.allocator.settle()
            return function()

    return call


def _of_memory(device: Device) -> dict[str, Callable[..., Any]]:
    allocator, capacity = device.allocator, device.card.capacity
    settled = functools.partial(_settled, device)

    def set_fraction(fraction: float, device: Any = None) -> None:
        allocator.limit = min(int(capacity * fraction), capacity - USUAL_CONTEXT)

    def record_history(enabled: Any = "all", *_: Any, max_entries: int | None = None, **__: Any) -> None:
        with device.lock:
            allocator.settle()
            allocator.trace = deque(maxlen=max_entries) if enabled else None

    def statistics(index: Any = None, **named: Any) -> dict[str, Any]:
        is_another = isinstance(index, int) and index != device.index
        return {} if is_another else settled(lambda: _statistics(allocator))()

    return {
        "memory_stats_as_nested_dict": lambda device=None: statistics(device),
        "memory_summary": settled(lambda: f"simulated: {allocator.allocated.current:,} bytes allocated"),
        "mem_get_info": settled(
            lambda: (max(capacity - USUAL_CONTEXT - allocator.reserved.current, 0), capacity)
        ),
        "empty_cache": settled(allocator.empty_cache),
        "get_allocator_backend": _always("native"),
        "set_per_process_memory_fraction": set_fraction,
        # The watcher listens to these, and so learns when the history is the program's.
        "_record_memory_history_impl": record_history,
        "_record_memory_history_legacy": record_history,
        "_snapshot": settled(lambda: _snapshot(device)),
        "memory_snapshot": settled(lambda: _snapshot(device)["segments"]),
    }


def _statistics(allocator: Allocator) -> dict[str, Any]:
    counters = {
        "allocated_bytes": allocator.allocated,
        "active_bytes": allocator.allocated,
        "reserved_bytes": allocator.reserved,
        "requested_bytes": allocator.requested,
    }
    figures = {name: {"all": {"current": it.current, "peak": it.peak}} for name, it in counters.items()}
    return {**figures, "num_alloc_retries": allocator.retries, "num_ooms": 0}


def _snapshot(device: Device) -> dict[str, Any]:
    def described(blocks: list[Block]) -> Iterator[dict[str, Any]]:
        for block in blocks:
            state = "active_allocated" if block.requested else "inactive"
            yield {
                "address": block.address,
                "size": block.size,
                "requested_size": block.requested,
                "state": state,
            }

    segments = [
        {
            "device": device.index,
            "address": blocks[0].address,
            "total_size": sum(block.size for block in blocks),
            "blocks": list(described(blocks)),
        }
        for blocks in device.allocator.segments()
    ]
    return {"segments": segments, "device_traces": [*[[]] * device.index, list(device.allocator.trace or ())]}


def _answer_for_the_accelerator(cuda: Any) -> None:
    answers = {
        **{name: getattr(cuda, name) for name in _ACCELERATOR},
        "current_accelerator": _always(torch.device("cuda")),
        "current_device_index": cuda.current_device,
        "set_device_index": cuda.set_device,
    }
    for name, answer in answers.items():
        setattr(torch.accelerator, name, _calling(answer))
