"""One tracing of lines and allocations, for the holders whose lines are not known yet."""

from __future__ import annotations

from typing import Any

import torch

from ...census.frames import Position
from ...census.references import Layouts
from ...census.sizes import GARBAGE, OUTSIDE
from ...census.storages import address_of, storages_of, unobserved
from ..peak.tracker import PeakTracker
from ..tracing import Tracer, next_node_number
from .attribution import Growing
from .lines import KeepingLines
from .origins import TracedOrigins, made_at
from .probe import Probe, below, newest_members

# It begins in the middle of a step, so it takes two to see a whole one.
_STEPS = 2
_MOST_STEPS = 256
# Python's allocations are traced for at most twice this many steps.
_LONGEST_SLOW_GAP = 8
SECONDS_TO_TRACE = 1.0
# Tracing slows a step by up to this factor, and following its lines takes less than so many seconds more.
_SLOWDOWN, _SPARE_SECONDS = 10, 2.0


class Search:
    def __init__(
        self, wanted: list[tuple[Growing, Probe]], tracer: Tracer, peak: PeakTracker, step_seconds: float
    ) -> None:
        self._wanted, self._tracer, self._peak = wanted, tracer, peak
        # If a step takes longer, the loop seems to have ended, and tracing would slow all that follows.
        self.patience = _SLOWDOWN * step_seconds + _SPARE_SECONDS
        self._steps = self._libraries_since = 0
        self._is_stopped = False
        peak.borrow(True)
        # Its notes are tuples, which once freed would be used again unseen by `tracemalloc`.
        peak.catch_up()
        self.lines = KeepingLines([probe for _, probe in wanted], tracer.joined, SECONDS_TO_TRACE)
        # Tracing Python's allocations is slow, so it is for what the ledger cannot explain.
        needs_objects = any(_is_of_objects(own) and own.gap <= _LONGEST_SLOW_GAP for own, _ in wanted)
        self.origins = TracedOrigins(self.lines, peak.recorder.ledger, needs_objects)
        if any(own.track.path[0] == OUTSIDE for own, _ in wanted):
            self.origins.marks.start()
        tracer.add(self.lines)

    def step(self) -> bool:
        """Says whether it has seen enough."""
        lines = self.lines
        self._steps += 1
        lines.check()
        lines.aim()
        if self._steps > 2 * _LONGEST_SLOW_GAP:
            self.freeze()
        self.origins.hold_old_tuples()
        if lines.is_exhausted or self._steps >= _MOST_STEPS:
            return True
        unsure = [
            own for own, _ in self._wanted if own.track.may_be_a_librarys and not own.track.kept_in_library
        ]
        if unsure and not lines.follows_libraries:
            lines.follows_libraries, self._libraries_since = True, self._steps
            # So that the library's frames that are already running are followed too.
            self._tracer.leave()
        # One that grows only now and then is waited for.
        unseen = [own for own, probe in self._wanted if not lines.sightings[probe] or own.lacks_its_line]
        waited = self._steps - self._libraries_since
        return self._steps >= _STEPS and all(waited > 2 * own.gap for own in (*unseen, *unsure))

    def stop(self) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        try:
            self.lines.check()
            if not self.lines.is_exhausted:
                self.lines.nodes.mark(next_node_number(), Position())
            self._tracer.remove(self.lines)
            self._peak.catch_up()
            layouts = Layouts()
            for own, probe in self._wanted:
                own.track.searches += 1
                with unobserved():
                    own.track.consumer = own.track.consumer or self._consumer(probe, layouts)
            self.freeze()
        finally:
            self.abandon()

    def close(self) -> None:
        """The ledger is needed until a census has asked it where things were made."""
        self._peak.borrow(False)

    def abandon(self) -> None:
        self.origins.close()
        self.origins.marks.stop()
        self._tracer.remove(self.lines)
        self._tracer.stop_inviting()
        for _, probe in self._wanted:
            probe.held = []

    def freeze(self) -> None:
        """Stops tracing Python's allocations."""
        layouts = Layouts()
        gained: list[Any] = []
        with unobserved():
            for own, probe in self._wanted if self.origins.is_slow else ():
                for position in self.origins.of_cycles(probe.kind) if probe.kind else ():
                    own.track.note_kept(position)
                found = probe.objects(layouts)
                for link in newest_members(probe.bounded(layouts), layouts) if own.track.is_linked else ():
                    own.track.linked_at = made_at(link).users
                gained += below(
                    newest_members(found, layouts, _STEPS + 1) if probe.by_length else found, layouts
                )
        self.origins.freeze(gained)

    def _consumer(self, probe: Probe, layouts: Layouts) -> str | None:
        tensors = [it for it in below(probe.objects(layouts), layouts) if issubclass(type(it), torch.Tensor)]
        addresses = (address_of(storage) for tensor in tensors for storage in storages_of(tensor))
        blocks = filter(None, map(self._peak.recorder.ledger.find, addresses))
        largest = max(blocks, key=lambda block: block.size, default=None)
        return largest.consumer if largest else None


def _is_of_objects(own: Growing) -> bool:
    rate = own.rate
    return (
        own.track.path[0] == GARBAGE or own.track.is_linked or 2 * (rate.arrays + rate.objects) > rate.total
    )
