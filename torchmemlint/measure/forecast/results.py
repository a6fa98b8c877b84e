"""What a forecast adds to the results of `watch`. The fields are the keys of the JSON report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torchmemlint.measure.watch.results import Place
from torchmemlint.runtime.gpu.cards import MOST_CONTEXT

Verdict = Literal["fits", "does not fit", "unsure"]
AFTER_A_FAILURE = "all that comes after the program's failure"
# A changed program's fragmentation is not known. This allows 12% for it, and 5% for the forecast's error.
_NEEDED_FOR_EACH_BYTE = 1.12 * 1.05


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
        return None if self.has_room else round((self.capacity_bytes - MOST_CONTEXT) / _NEEDED_FOR_EACH_BYTE)

    def room_beside_doubts(self, max_peak: int | None = None) -> int | None:
        """The peak that also leaves room for what the doubts could add, if they could add anything."""
        if not (added := max((doubt.most_bytes or 0 for doubt in self.doubts), default=0)):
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
