"""What is known of each phase's peak: from the ledger, from censuses, and from the GPUs' own marks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from ...census.census import Census, undisturbed
from ...census.literals import Source
from ...census.sizes import PARTS
from ...usage import gpu_usage
from .ledger import Ledger
from .records import record

_MOST_HOLDERS, _LEAST_SHARE = 8, 0.01


class Figures:
    def __init__(self, ledger: Ledger, source: Source, device_name: Callable[[str], str]) -> None:
        # The phases in which allocations went unheard.
        self.inexact: set[str] = set()
        # Those whose instances may be on a variable's path.
        self.classes: set[str] = set()
        self._ledger, self._source, self._device_name = ledger, source, device_name
        self._counted: dict[tuple[str, str], dict[str, Any]] = {}
        # The allocators' own marks: as last read, and by device and phase with the step that reached them.
        self._gpu_peaks = {index: gpu.peak for index, gpu in gpu_usage(torch.cuda).items()}
        self._high_water: dict[tuple[str, str], tuple[int, int]] = {}

    def count(self, census: Census, phase: str, step: int) -> None:
        for found in self._by_device(census, phase):
            key = found["device"], phase
            if found["bytes"] > self._counted.get(key, {"bytes": 0})["bytes"]:
                self._counted[key] = {**found, "step": step}

    def read_gpus(self, phase: str, step: int, before_a_reset: bool) -> int:
        """The highest mark that is new, or 0."""
        highest = 0
        for index, gpu in gpu_usage(torch.cuda).items():
            key = f"cuda:{index}", phase
            if gpu.peak != self._gpu_peaks.get(index, 0) and gpu.peak > self._high_water.get(key, (0,))[0]:
                self._high_water[key] = gpu.peak, step
                highest = max(highest, gpu.peak)
            self._gpu_peaks[index] = gpu.allocated if before_a_reset else gpu.peak
        return highest

    def written(self, is_settled: bool) -> dict[str, Any]:
        ledger, name = self._ledger, self._device_name
        self._source.read()
        recorded = [
            {
                **record(ledger, account, mark, lambda it: self._source.shown(it, self.classes), is_settled),
                **{"device": name(device), "phase": phase, "batch_size": ledger.batch_sizes.get(phase)},
            }
            for device, account in ledger.accounts.items()
            for phase, mark in account.marks.items()
        ]
        return {
            "recorded": recorded,
            "counted": list(self._counted.values()),
            "high_water": [(name(device), phase, *it) for (device, phase), it in self._high_water.items()],
            "inexact": sorted(self.inexact),
        }

    def at_failure(self, frames: list[FrameType], phase: str) -> list[dict[str, Any]]:
        with undisturbed():
            return list(self._by_device(Census(failed=frames), phase))

    def _by_device(self, census: Census, phase: str) -> Iterator[dict[str, Any]]:
        """What a census alone says: a lower bound, for moments whose allocations are not heard."""
        self._source.read()
        devices: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(PARTS, 0))
        for block in census.tensors.blocks.values():
            devices[str(block.storage.device)][block.role] += round(block.size)
        for device, parts in devices.items():
            total, name = sum(parts.values()), self._device_name(device)
            largest = census.largest("host" if device == "cpu" else "device", _MOST_HOLDERS)
            held = [
                {"path": self._source.shown(path), "bytes": size}
                for path, size in largest
                if size > total * _LEAST_SHARE
            ]
            yield {"device": name, "phase": phase, "bytes": total, "parts": parts, "held": held}
