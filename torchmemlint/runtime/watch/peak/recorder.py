"""Keeps a ledger up to date from the source that suits the program, and from censuses."""

from __future__ import annotations

import contextlib
import time
import weakref
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

from ...census.census import Census, undisturbed
from ...census.storages import address_of, rounded_for_cuda
from ..counters import Budget
from .ledger import Address, Block, Ledger, Note
from .sources import Allocation, Gap, GpuHistory, HostProfiler, Source, may_use_a_gpu, uses_a_gpu
from .timeline import FIXED

# Allocations after a step wait to see which phase they prepare, but only so many.
_MOST_WAITING = 2000
_LASTING = {"parameters": "parameters", "gradients": "gradients", "optimizer": "state"}


class Recorder:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.ledger = Ledger()
        self.host, self.gpu = HostProfiler(), GpuHistory()
        self.source: Source | None = None
        # How often allocations have gone unheard, and the booked blocks that were dropped for that.
        self.gaps = self.forgotten = self._booked = 0
        self.has_autocast = False
        # From this time on, the phase is not known yet.
        self.undecided_since: int | None = None
        self._notes: deque[Note] = deque()
        self._waiting: list[Allocation] = []
        self._weights: list[tuple[int, int, int]] = []
        self._last_census = 0

    def note(self, method: Callable[..., None], *arguments: Any, at: int | None = None) -> None:
        if self.source:
            self._notes.append((at or time.time_ns(), method, arguments))

    def start(self, has_steps: bool) -> bool:
        source = self._best_source(has_steps)
        if self.source is None and source and source.can_start():
            try:
                source.start()
            except Gap:
                return False
            self.source = source
            self.ledger.replay(source.alive(), [])
        return self.source is not None

    def _best_source(self, has_steps: bool) -> Source | None:
        if uses_a_gpu():
            return self.gpu
        # Torch's profiler starts the GPU's driver.
        return self.host if has_steps or not may_use_a_gpu() else None

    def can_drain(self) -> bool:
        return self.source is not None and self.source.can_stop()

    def has_wrong_source(self) -> bool:
        return self.source is self.host and uses_a_gpu()

    def drain(self, everything: bool = False, go_on: bool = True) -> None:
        source, self.source = self.source, None
        if source is None:
            return
        with self._budget, undisturbed():
            try:
                self._waiting += source.stop()
                if go_on:
                    source.start()
                    self.source = source
            except Gap:
                self._waiting.clear()
                self.gaps += 1
            self._replay(everything or self.source is None)
        if go_on and self.source is None:
            self.forget()

    def discard(self) -> None:
        source, self.source = self.source, None
        if source is self.host:
            with contextlib.suppress(Gap):
                source.stop()
        self.forget()

    def note_booked(self) -> None:
        """Blocks that come and go between two censuses are in neither's counters."""
        self._booked = sum(len(account.blocks) for account in self.ledger.accounts.values())

    def forget(self) -> None:
        self.gaps += 1
        self.forgotten, self._booked = self.forgotten + self._booked, 0
        self.ledger.forget_blocks()

    def _replay(self, everything: bool) -> None:
        ledger, until = self.ledger, time.time_ns()
        if self.undecided_since and not everything:
            first = bisect_left(self._waiting, (self.undecided_since,))
            until = self.undecided_since if len(self._waiting) - first < _MOST_WAITING else until
        if self.undecided_since and until > self.undecided_since:
            self._notes.append((self.undecided_since, Ledger.phase_assumed, ()))
        if self.has_autocast and not ledger.casts:
            ledger.casts = Counter(2 * count for count, width, _ in self._weights if width > 2)
        # A release may be noted at any moment, in any thread.
        notes = sorted((self._notes.popleft() for _ in range(len(self._notes))), key=lambda note: note[0])
        due, allocated = (
            bisect_left(notes, until, key=lambda note: note[0]),
            bisect_left(self._waiting, (until,)),
        )
        ledger.replay(self._waiting[:allocated], notes[:due])
        self._notes.extendleft(reversed(notes[due:]))
        del self._waiting[:allocated]

    def reconcile(self, census: Census) -> float:
        """Gives each block its role. Enters those that were not heard of, and says what share they are."""
        self.drain(everything=True)
        ledger, now, unheard = self.ledger, time.time_ns(), 0
        ledger.time, self._weights = now, census.tensors.weights
        ledger.weight_sizes = {count * width for count, width, _ in self._weights}
        ledger.filter_sizes = {
            count * it for count, width, rank in self._weights for it in (width, 2) if rank > 2
        }
        for found in census.tensors.blocks.values() if self.source else ():
            address = address_of(found.storage)
            if block := ledger.find(address):
                if found.role in _LASTING:
                    block.role = _LASTING[found.role]
                    ledger.accounts[address[0]].rescale(block, FIXED)
                elif found.role == "other" and block.born < self._last_census:
                    block.role = "other"
            # What is only borrowed, as from NumPy or a file, is not the allocator's.
            elif self.hears(address[0]) and (found.storage.resizable() or found.role == "parameters"):
                block = Block(round(found.size), now, _LASTING.get(found.role, found.role))
                ledger.accounts[address[0]].add(address[1], block)
                block.reference = weakref.ref(found.storage, self._on_release(address, block))
                unheard += block.size
        self._last_census = now
        self._disown_workspaces(census)
        for account in ledger.accounts.values():
            ledger.crest(account)
        return unheard / max(sum(sum(account.totals) for account in ledger.accounts.values()), 1)

    def _disown_workspaces(self, census: Census) -> None:
        """What outlives its pass, and is neither a gradient nor the program's, is a library's own."""
        seen = {self.ledger.find(address_of(it.storage)) for it in census.tensors.blocks.values()}
        # A long list of weights is sampled.
        sizes = {*self.ledger.weight_sizes, *map(rounded_for_cuda, self.ledger.weight_sizes)}

        def has_outlived(block: Block, device: str) -> bool:
            if block.role == "forward":
                return device != "cpu" and block.born < self.ledger.last_step_began
            return block.role in ("gradients", "backward") and block.size not in sizes

        for device, account in self.ledger.accounts.items():
            unseen = (block for block in account.blocks.values() if block not in seen)
            self.ledger.disown(account, [block for block in unseen if has_outlived(block, device)])

    def hears(self, device: str) -> bool:
        return self.source is not None and (self.source is self.gpu) == device.startswith("cuda")

    def _on_release(self, address: Address, block: Block) -> Callable[[object], None]:
        """All of it runs in C. Python would swallow what a signal's handler raised in a callback."""
        notes = zip(iter(time.time_ns, None), repeat(Ledger.released), repeat((address, block)))
        return partial(next, map(self._notes.append, notes))
