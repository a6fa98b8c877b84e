"""Decides which steps are studied: those that begin with something new, until the program repeats itself."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from ...census.census import undisturbed
from ...census.literals import Source
from ..counters import Budget
from ..tracing import Tracer
from .ledger import Ledger
from .recorder import Recorder
from .study import Study

# In the second pass, the first one's gradients and results are still there.
_PASSES = 2
# A program that keeps coming up with something new is not followed for ever.
_MOST_PASSES = 6


class Studies:
    def __init__(
        self,
        recorder: Recorder,
        tracer: Tracer,
        source: Source,
        budget: Budget,
        send: Callable[..., None],
    ) -> None:
        self.current: Study | None = None
        self._recorder, self._tracer, self._source = recorder, tracer, source
        self._budget, self._send = budget, send
        self._optimizers: dict[int, weakref.ref[Any]] = {}
        self._passes = self._last_pass = self._gaps = 0
        # The calls of this pass, and whether a backward pass or a batch has come since the last of them.
        self._sites: set[object] = set()
        self._site: object = None
        self._may_repeat = False

    @property
    def rows(self) -> int:
        return self.current.rows + len(self._recorder.ledger.freed or ()) if self.current else 0

    def begin(self, phase: str, seconds: float, traces_lines: bool) -> None:
        """Or goes on for longer. Lines are traced for `seconds`."""
        if self.current is None and self._recorder.source:
            self.current = Study(self._source, seconds, phase)
            self._passes, self._gaps = 0, self._recorder.gaps
            self._sites = {self._site}
            self._recorder.note(Ledger.keep_freed, True)
            if traces_lines and self._tracer.is_free():
                self._tracer.add(self.current)
            for reference in self._optimizers.values():
                if (optimizer := reference()) is not None:
                    self.tell(Study.see_optimizer, optimizer)
        self._last_pass = min(self._passes + _PASSES, _MOST_PASSES)

    def tell(self, method: Callable[..., None], *arguments: Any) -> None:
        if study := self.current:
            with self._budget, undisturbed():
                method(study, *arguments)
            if study.is_full:
                self.end("cut short")

    def note_call(self, site: object, makes_a_graph: bool) -> None:
        """A call that comes again begins a pass, unless it may add to one graph, as an RNN's cell does."""
        if self.current and site in self._sites and (self._may_repeat or not makes_a_graph):
            self._sites.clear()
            self._passes += 1
            self.current.whole_until = self.current.now()
            if self._passes >= self._last_pass:
                self.end("repeats")
        elif self.current and site in self._sites and not self._passes:
            # It may never come to a backward pass. The parent can tell whether its graphs were dropped.
            self.current.whole_until = self.current.now()
        self._site = site
        if self.current:
            self._sites.add(site)
        self._may_repeat = False

    def note_boundary(self) -> None:
        self._may_repeat = True

    def is_new(self, optimizer: Any) -> bool:
        """Its first step makes its state."""
        known = self._optimizers.get(id(optimizer))
        if known and known() is optimizer:
            return False
        self._optimizers = {key: it for key, it in self._optimizers.items() if it() is not None}
        self._optimizers[id(optimizer)] = weakref.ref(optimizer)
        return True

    def end(self, ending: str) -> None:
        """It "repeats" a pass, is "cut short" in one, is the "last", or the program "stopped" or "failed"."""
        if study := self.current:
            self.current = None
            self._tracer.remove(study)
            self._budget.spent += study.spent
            if ending not in ("cut short", "failed"):
                study.whole_until = study.now()
            self._recorder.note(partial(self._report, study, self._gaps, ending))

    def _report(self, study: Study, gaps: int, ending: str, ledger: Ledger) -> None:
        """Once the ledger has come to the study's end."""
        if self._recorder.gaps == gaps and (study.whole_until or ending == "failed"):
            for device, rows in study.written(ledger):
                self._send(device, rows=rows, whole_until=study.whole_until, ending=ending)
        ledger.keep_freed(False)
