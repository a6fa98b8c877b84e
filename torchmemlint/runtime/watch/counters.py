"""The readings that cost next to nothing."""

from __future__ import annotations

import sys
import time

import torch

from ..usage import Simulator, anonymous_bytes, gpu_usage, heap_usage, private_bytes, resident_bytes
from .leaks.series import Counters
from .segments import shared_bytes

# The mean size of the objects that Python keeps off the C heap, roughly.
_BLOCK_BYTES = 48


def read_counters(forked: bool) -> Counters:
    gpus = gpu_usage(torch.cuda).values()
    heap = heap_usage()
    return Counters(
        (heap.in_use or 0) - Simulator.host_bytes,
        (resident_bytes() or 0) - Simulator.host_bytes,
        small_object_bytes(),
        sum(gpu.allocated for gpu in gpus),
        sum(gpu.reserved for gpu in gpus),
        private_bytes() if forked else 0,
        shared_bytes(),
        anonymous_bytes(heap),
    )


def small_object_bytes() -> int:
    return sys.getallocatedblocks() * _BLOCK_BYTES


class Budget:
    """The time that a part of the watcher may take: some seconds, and a share of the run.

    It is charged with the time of a `with` block, less what `beside` is charged meanwhile.
    """

    def __init__(self, seconds: float, share: float, beside: Budget | None = None) -> None:
        self.spent = 0.0
        self.seconds = seconds
        self._share = share
        self._start, self._start_on_the_processor = time.monotonic(), time.process_time()
        self._beside = beside
        self._blocks, self._block_began = 0, 0.0

    def __enter__(self) -> None:
        if not self._blocks:
            self._block_began = self._clock()
        self._blocks += 1

    def __exit__(self, *error: object) -> None:
        self._blocks -= 1
        if not self._blocks:
            # The other may just have been charged with the tracing of earlier steps.
            self.spent += max(self._clock() - self._block_began, 0)

    def _clock(self) -> float:
        return time.thread_time() - (self._beside.spent if self._beside else 0)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def allows(self, cost: float = 0) -> bool:
        if self.spent + cost <= self.seconds:
            return True
        # A run that waits for a busy machine has earned nothing by that.
        run = min(self.elapsed, time.process_time() - self._start_on_the_processor)
        return self.spent + cost <= self.seconds + self._share * run
