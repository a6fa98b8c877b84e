"""The sizes of the holders that change, from census to census. Its own size is bounded."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass, field

from ...census.frames import Place, Position
from ...census.holder import Holder
from ...census.sizes import GARBAGE, OUTSIDE, Path, Size
from . import books
from .series import Balance, Facts, Reading

# Beyond so many censuses, older ones are dropped, but none of the newest.
_MOST_CENSUSES, _NEWEST = 48, 8
_MOST_TRACKS = 1500
# A holder that gains less between two censuses is not followed for that: it is one small object.
_LEAST_GAIN = 64
_NOTHING = Reading(Size())


@dataclass(eq=False)
class Track(Facts):
    path: Path
    readings: dict[int, Reading]
    # Whether it has ever risen enough for the parent to hear of it.
    has_climbed: bool = False
    chain: bool = False
    # The number of its newest graph node.
    serial: int | None = None
    witnesses: tuple[weakref.ref[object], ...] = ()
    shares_with: Path | None = None
    # Where the newest member was made, if it `is_linked`.
    linked_at: Place | None = None
    searches: int = 0
    kept_at: Counter[Place] = field(default_factory=Counter)
    # Roughly, the most bytes that a line was seen to add.
    heaviest: int = 0
    # None stands for the user's own line.
    kept_in_library: Counter[Place | None] = field(default_factory=Counter)
    # Each line that was seen to add to it, with the length at which the code there stops that.
    caps: set[tuple[Place, int | None]] = field(default_factory=set)
    # Whether a library ran while it grew.
    may_be_a_librarys: bool = False
    extended_at: Place | None = None
    made_at: Counter[tuple[Place, bool]] = field(default_factory=Counter)
    # Garbage that would still be there if a census had not set off the collector.
    swept: Size | None = None

    @property
    def is_stray(self) -> bool:
        """Whether it is the instances of one class that no variable leads to."""
        return self.path[0] in (GARBAGE, OUTSIDE) and len(self.path) == 2

    @property
    def is_held_by_a_statement(self) -> bool:
        """As a comprehension's list is. Of what autograd or C keeps, there are ever more."""
        counts = [reading.objects for reading in self.readings.values()]
        return self.path[0] == OUTSIDE and counts[-1] <= counts[len(counts) // 2 - 1]

    @property
    def cap(self) -> int | None:
        """The most members that it can have, if one line adds them, always under the same limit."""
        cap = next(iter(self.caps))[1] if len(self.caps) == 1 else None
        # One more is allowed by `<=`, or until it is trimmed.
        is_kept = cap is not None and all(it.items <= cap + 1 for it in self.readings.values())
        return cap if is_kept else None

    def note_kept(self, position: Position, weight: int = 1) -> None:
        if position.users:
            self.kept_at[position.users] += weight
        self.kept_in_library[position.library] += weight

    @property
    def is_much_garbage(self) -> bool:
        """Any program leaves some."""
        return self.path[0] == GARBAGE and any(it.size.total >= books.NOISE for it in self.readings.values())

    @property
    def last(self) -> Reading:
        return next(reversed(self.readings.values()))


class History:
    def __init__(self) -> None:
        self.balances: list[Balance] = []
        self.tracks: dict[Path, Track] = {}
        # By the hash of a path, to spare the memory of thousands that never change.
        self._latest: dict[int, Reading] = {}

    def add(self, balance: Balance, holders: list[Holder]) -> None:
        # What a wider census finds is not new.
        is_wider = self.balances and self.balances[-1].reach != balance.reach
        before, self._latest = {} if is_wider else self._latest, {}
        unreadable = set()
        for holder in holders:
            reading = self._latest[hash(holder.path)] = _reading(holder)
            track = self.tracks.get(holder.path) or self._new_track(holder, reading, before)
            if track and holder.unreadable:
                unreadable.add(track)
            elif track:
                _update(track, balance.step, reading, holder)
        for track in self.tracks.values():
            track.readings.setdefault(balance.step, track.last if track in unreadable else _NOTHING)
        self.balances.append(balance)
        self._thin()

    def _new_track(self, holder: Holder, reading: Reading, before: dict[int, Reading]) -> Track | None:
        earlier = before.get(hash(holder.path))
        # An empty container has no path.
        if earlier is None and holder.items and holder.parent and hash(holder.parent.path) in before:
            earlier = _NOTHING._replace(objects=holder.count)
        if earlier is None or reading.size.total <= earlier.size.total + _LEAST_GAIN:
            return None
        classes = tuple(outer.types for outer in holder.lineage())
        track = self.tracks[holder.path] = Track(
            holder.path, {self.balances[-1].step: earlier}, classes=classes
        )
        return track

    def may_have_old_garbage(self) -> bool:
        """A cycle that was in use when the collector ran waits long, and would pass for native growth."""
        if any(track.is_much_garbage for track in self.tracks.values()):
            return True
        last = self.balances[-2:]
        # The census that first finds it has more than the counters gained, and a track takes two.
        return len(last) == 2 and abs(books.on_the_heap(*last) + books.on_devices(*last)) >= books.NOISE

    def note_collection(self, by_the_program: bool, of_all_the_young: bool = False) -> None:
        for path, track in self.tracks.items():
            if path[0] == GARBAGE and by_the_program:
                track.is_partly_collected |= of_all_the_young and any(it() is None for it in track.witnesses)
                track.swept = None
            elif path[0] == GARBAGE and all(witness() is None for witness in track.witnesses):
                track.swept = track.last.size

    def _thin(self) -> None:
        if len(self.balances) > _MOST_CENSUSES:
            steps = [balance.step for balance in self.balances]
            # The one that is closest to its neighbours for its age.
            index = min(
                range(1, len(steps) - _NEWEST), key=lambda at: (steps[at + 1] - steps[at - 1]) / steps[at]
            )
            del self.balances[index]
            for track in self.tracks.values():
                if len(track.readings) > 2:
                    track.readings.pop(steps[index], None)
        if len(self.tracks) > _MOST_TRACKS:
            ranked = sorted(self.tracks.values(), key=_promise, reverse=True)
            self.tracks = {track.path: track for track in ranked[:_MOST_TRACKS]}


def _reading(holder: Holder) -> Reading:
    shared = sum(holder.shares.values()) if holder.shares else 0
    filled, limit = holder.capacity or (0, 0)
    counts = holder.count, holder.items, shared
    unlimited = holder.unlimited if limit else 0
    bounds = filled, limit, holder.unset_attributes, unlimited, *holder.capped
    return Reading(Size(*holder.whole), *counts, False, holder.cut, *bounds)


def _update(track: Track, step: int, reading: Reading, holder: Holder) -> None:
    if track.swept:
        track.readings[step] = reading._replace(size=reading.size.plus(track.swept))
    else:
        track.readings[step] = reading._replace(fresh=_is_fresh(track, reading, holder))
    track.chain, track.device = holder.chain, holder.device or track.device
    track.lists_instances |= holder.lists_instances
    track.serial = holder.serials[1] if holder.serials else None
    track.witnesses = tuple(map(weakref.ref, holder.witnesses))
    track.extended_at = holder.extended_at or track.extended_at
    track.made_at.update(holder.made or ())
    if holder.hooks and track.is_stray and (track.held_by or not track.kept_at):
        [((track.held_by, position), count)] = holder.hooks.most_common(1)
        track.note_kept(position, count)
    if holder.shares:
        track.shares_with = holder.shares.most_common(1)[0][0]


def _is_fresh(track: Track, reading: Reading, holder: Holder) -> bool:
    """An episode that is longer than the last has not grown out of it."""
    before = track.last
    if reading.cut:
        return False
    if holder.serials and track.serial is not None and reading.size.nodes > before.size.nodes:
        return holder.serials[0] > track.serial
    has_more = reading.size.tensors > before.size.tensors or reading.items > before.items
    return has_more and bool(track.witnesses) and all(witness() is None for witness in track.witnesses)


def _promise(track: Track) -> tuple[bool, bool, int]:
    totals = [reading.size.total for reading in track.readings.values()][-3:]
    return track.has_climbed, len(totals) > 1 and totals[-1] > totals[0], -len(track.path)
