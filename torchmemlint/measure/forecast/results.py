"""What a forecast adds to the results of `watch`. The fields are the keys of the JSON report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torchmemlint.measure.watch.results import Place
from torchmemlint.runtime.gpu.cards import MOST_CONTEXT

Verdict = Literal["fits", "does not fit", "unsure"]
AFTER_A_FAILURE = "all that comes after the program's failure"
# A changed program's fragmentation is not known. This allows 12% for it, and 5% for the forecast's error.
_FRAGMENTATION, _MARGIN = 1.12, 1.05
_NEEDED_FOR_EACH_BYTE = _FRAGMENTATION * _MARGIN
# Idle memory beyond this share of the card is taken to go with the peak that caused it.
_MOST_IDLE = 1 / 3


@dataclass(frozen=True)
class Doubt:
    at: Place | None
    reason: str
    # The most that it could add to the peak, or None if there is no telling.
    most_bytes: int | None
    # Whether the real peak could be lower for it.
    could_be_less: bool = False


@dataclass(frozen=True)
class Varied:
    name: str
    # The largest for which there is room, if any.
    value: int | None
    # Pairs of a value and the bytes that it allocated.
    tried: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Forecast:
    gpu: str
    capacity_bytes: int
    # The peaks that torch would give.
    allocated_bytes: int
    reserved_bytes: int
    # What the card must have, with the context, fragmentation, our error and the doubts that have a bound.
    least_needed_bytes: int
    most_needed_bytes: int
    verdict: Verdict
    doubts: tuple[Doubt, ...]
    not_reached: tuple[str, ...]
    varied: Varied | None = None

    @property
    def has_room(self) -> bool:
        """For all that was seen."""
        return self.most_needed_bytes <= self.capacity_bytes

    @property
    def room_for_tensors(self) -> int | None:
        """The peak that a changed program should keep to, if this one is not sure of room."""
        if self.has_room:
            return None
        usual = self._usable / _FRAGMENTATION
        if 0 < self.allocated_bytes <= usual:
            # If it lacks room even so, that is for its own fragmentation.
            return round(min(usual, self._usable / (1 + self._idle / self.allocated_bytes)))
        return round(usual)

    @property
    def room_beside_fragments(self) -> int | None:
        """Unusually many may be another phase's segments, which stay however small the peak becomes."""
        if self.has_room or self._idle <= self.allocated_bytes * (_FRAGMENTATION - 1):
            return None
        return round(self._usable - min(self._idle, self._usable * _MOST_IDLE))

    @property
    def room_for_segments(self) -> int | None:
        """What a changed program's allocator may reserve, if this one is not sure of room."""
        return None if self.has_room else round(self._usable)

    @property
    def _usable(self) -> float:
        return (self.capacity_bytes - MOST_CONTEXT) / _MARGIN

    @property
    def _idle(self) -> float:
        """What the allocator must reserve beyond the tensors."""
        return max(
            (self.most_needed_bytes - MOST_CONTEXT - self._doubted) / _MARGIN - self.allocated_bytes, 0
        )

    @property
    def _doubted(self) -> int:
        return max((doubt.most_bytes or 0 for doubt in self.doubts), default=0)

    def is_surely_within(self, limit: int) -> bool:
        return self.verdict == "fits" and self.allocated_bytes + self._doubted <= limit

    def room_beside_doubts(self, max_peak: int | None = None) -> int | None:
        """The peak that also leaves room for what the doubts could add, if they could add anything."""
        if not (added := self._doubted):
            return None
        # One that allows for the whole peak again shrinks with it.
        fixed, share = (0, 1) if added == self.allocated_bytes else (added, 0)
        rooms = [] if max_peak is None else [(max_peak - fixed) / (1 + share)]
        if not self.has_room:
            rooms.append((self.capacity_bytes - MOST_CONTEXT - fixed) / (_NEEDED_FOR_EACH_BYTE + share))
        return round(min(rooms)) if rooms else None

    def stays_unsure_at(self, peak: int) -> bool:
        room = self.room_beside_doubts()
        return any(it.most_bytes is None for it in self.doubts) or (room is not None and peak > room)
