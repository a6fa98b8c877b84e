"""Sees at which line a holder grows: the user's nearest, and the one inside an installed package."""

from __future__ import annotations

import sys
import threading
from concurrent.futures import Future
from types import CodeType, FrameType
from typing import NamedTuple

from ...census.frames import (
    Place,
    Position,
    is_installed,
    place_of,
    runs_users_code,
    stack,
    thread_tops,
    users_place,
)
from ...census.references import Layouts
from ...census.sizes import Path
from ...census.storages import unobserved
from ..tracing import Listener, next_node_number
from .caps import cap_of
from .marks import Marks
from .probe import Probe

_WAITING = (threading.Thread.join.__code__, Future.result.__code__)


class _Line(NamedTuple):
    place: Place
    code: CodeType

    def names(self, labels: Path) -> bool:
        """Whether its function has one of these."""
        own = (*self.code.co_names, *self.code.co_varnames, *self.code.co_freevars)
        return any(label[1:] in own for label in labels)


class _Thread(threading.local):
    # Whether a library has run during this line.
    met_a_library = False

    def __init__(self) -> None:
        # The user's nearest line, and those of installed packages that it has led to, innermost first.
        self.users: _Line | None = None
        self.libraries: list[_Line] = []


class KeepingLines(Listener):
    def __init__(self, probes: list[Probe], joined: set[int], seconds: float) -> None:
        """`joined` are the threads that are traced."""
        super().__init__(seconds)
        # How often each probe's holder has been seen to grow.
        self.sightings = dict.fromkeys(probes, 0)
        # A library runs far more lines than the user's code, so it is followed only once it is suspected.
        self.follows_libraries = any(probe.track.may_be_a_librarys for probe in probes)
        self._probes = probes
        self._joined = joined
        self._layouts = Layouts()
        self._extents: dict[Probe, float | None] = {}
        self._thread = _Thread()
        self.nodes = Marks()
        self.aim()

    def aim(self) -> None:
        with unobserved():
            for probe in self._probes:
                self._extents[probe] = probe.extent(self._layouts)

    def follows(self, frame: FrameType) -> bool:
        if is_installed(frame.f_code.co_filename):
            self._thread.met_a_library = True
            return self.follows_libraries
        return runs_users_code(frame)

    def hear(self, frame: FrameType, event: str) -> None:
        # What has grown before a thread joins is not the doing of its line.
        self.check(credit=event != "joined")
        self._enter(frame.f_back if event == "return" else frame)

    def _enter(self, innermost: FrameType | None) -> None:
        thread = self._thread
        thread.users, thread.libraries = None, []
        for frame in stack(innermost):
            if runs_users_code(frame):
                thread.users = _Line(place_of(frame), frame.f_code)
                break
            if is_installed(frame.f_code.co_filename):
                thread.libraries.append(_Line(place_of(frame), frame.f_code))
        thread.met_a_library = bool(thread.libraries)
        self.nodes.mark(next_node_number(), Position(thread.users.place if thread.users else None))

    def check(self, credit: bool = True) -> None:
        """Charges what has grown since the last line to that line."""
        if self.is_exhausted or threading.get_ident() not in self._joined:
            return
        with unobserved():
            for probe in self._probes:
                try:
                    now = probe.extent(self._layouts, afresh=False)
                    before, self._extents[probe] = self._extents[probe], now
                    if credit and now and before is not None and probe.has_grown(before, now):
                        self._credit(probe, now - before)
                # Another thread changed it meanwhile.
                except (RuntimeError, LookupError, StopIteration):
                    continue

    def _credit(self, probe: Probe, gain: float) -> None:
        track, thread = probe.track, self._thread
        if not (thread.users or thread.libraries) or not self._is_credible(probe):
            return
        weight = 1 + int(probe.newest_bytes(self._layouts))
        self.sightings[probe] += 1
        track.heaviest = max(track.heaviest, weight)
        if thread.users:
            track.kept_at[thread.users.place] += weight
        if self.follows_libraries:
            # A helper that changes whatever it is given says less than the caller that gives it this.
            lines = [line for line in thread.libraries if line.names(track.path[-1:])] or thread.libraries
            track.kept_in_library[lines[0].place if lines else None] += weight
        track.may_be_a_librarys |= thread.met_a_library
        if self.follows_libraries or not thread.met_a_library:
            line = thread.libraries[0] if thread.libraries else thread.users
            assert line
            track.caps.add((line.place, self._cap(probe, line) if probe.by_length and gain == 1 else None))

    def _cap(self, probe: Probe, line: _Line) -> int | None:
        found = probe.objects(self._layouts)
        frame = next((it for it in stack(sys._getframe(1)) if it.f_code is line.code), None)
        return cap_of(found[0], line.place[1], frame, self._layouts) if frame and len(found) == 1 else None

    def _is_credible(self, probe: Probe) -> bool:
        """With the user's code running in a thread that is not traced, this one must at least name it."""
        others = (top for ident, top in thread_tops().items() if ident not in self._joined)
        if not any(users_place(top) for top in others if not _awaits_a_thread(top)):
            return True
        line = self._thread.users
        return line is not None and line.names(probe.track.path[1:][-2:])


def _awaits_a_thread(top: FrameType) -> bool:
    return any(frame.f_code in _WAITING for frame in stack(top))
