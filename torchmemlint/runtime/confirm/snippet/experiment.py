"""Finds a way to run one snippet, and then tries to overturn what it showed.

A stand-in may supply the very thing in doubt. So each assumption is made the other way, and if the parent's
verdict changes with it, the snippet has proved nothing.
"""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from ...session import Session
from ..plan import Plan, Snippet
from . import freezing
from .attempts import Attempt, Attempts, Way
from .entries import Entries, Entry
from .notes import listing

_GRAPHS = ("holder", "activations", "retained")
# Each costs an attempt or two, within the snippet's time.
_MOST_ENTRIES = 5
# Beyond the bounds that are written into most slices, and still quick to compute with.
_LARGE_WIDTH = 512


class Experiment:
    def __init__(
        self, plan: Plan, snippet: Snippet, session: Session, device: torch.device, resolver: Any
    ) -> None:
        self._snippet = snippet
        self._session = session
        self._resolver = resolver
        self._entries = Entries(snippet.written, resolver)
        self._attempts = Attempts(plan, session, device, resolver)
        # Each attempt begins with a collection, which need not go through the project's syntax trees again.
        gc.collect()
        gc.freeze()

    def run(self) -> None:
        attempts = self._search()
        best = max(attempts, key=lambda it: (it.enough, it.shows, it.world.probe.readings))
        notes = best.world.notes
        for kind, label in best.world.sources():
            notes.name(kind, label)
        after = self._with_the_fix(best) if best.shows else None
        self._session.send(
            "done",
            site=self._snippet.written.site.id,
            written=best.number,
            remedied=after.number if after else None,
            assumptions=notes.sentences(),
            enlarged=self._enlarged(best),
            blind=notes.blind,
            failure=notes.failure or freezing.doubt(best.world),
            challenges=self._runs(self._challenges(best), best) if best.enough else [],
            other_callers=self._other_callers(attempts, best) if best.enough else [],
            # A function that has returned may be called again, as for the next epoch.
            is_cut_short=best.world.is_cut_short or best.way.entry.function is not None,
            stand_ins=best.world.sized,
        )

    def _attempt(self, way: Way) -> Attempt:
        return self._attempts.make(self._entries, way)

    def _with_the_fix(self, best: Attempt) -> Attempt | None:
        if not self._snippet.remedied:
            return None
        after = self._attempts.make(Entries(self._snippet.remedied, self._resolver), best.way)
        if after.world.notes.failure or after.world.patched - best.world.patched:
            best.world.notes.say("The fixed line could not be run with these stand-ins.")
            return None
        return after

    def _enlarged(self, best: Attempt) -> int | None:
        """Slices may share out a whole tensor only because a stand-in is small."""
        if not (best.world.sized and best.last.is_shared_out and self._attempts.has_time):
            return None
        assumptions = replace(best.way.assumptions, width=_LARGE_WIDTH)
        attempt = self._attempt(replace(best.way, assumptions=assumptions))
        return attempt.number if attempt.enough and attempt.last.is_shared_out else None

    def _search(self) -> list[Attempt]:
        """Callers come first, as they decide grad mode and freezing. Any one of them may leak."""
        attempts: list[Attempt] = []
        outermost = self._entries.outermost()[:_MOST_ENTRIES]
        for entry in outermost:
            attempts.append(self._attempt(Way(entry)))
            if attempts[-1].shows and attempts[-1].enough:
                return attempts
        own = self._entries.own
        for entry, function in reversed(self._entries.within(own)[:_MOST_ENTRIES]):
            if entry not in outermost and not any(attempt.enough for attempt in attempts):
                modes = [it.world.ran_with_grad for it in attempts if it.world.probe.executions]
                grad = any(modes) if modes else own.is_called_with_grad(function)
                attempts.append(self._attempt(Way(entry, grad=grad)))
        return attempts or [self._attempt(Way(Entry(own.path, None, "", is_uncalled=True)))]

    def _runs(self, ways: Iterable[tuple[Way, str]], best: Attempt) -> list[tuple[int | None, str]]:
        """Only an attempt that could be the program counts: it reaches the line, and its loss has a graph.

        A way that could not be tried has no number.
        """
        runs: list[tuple[int | None, str]] = []
        for way, subject in ways:
            attempt = self._attempt(way) if self._attempts.has_time else None
            if attempt is None or attempt.is_unfinished or (attempt.is_broken and not best.shows):
                return [*runs, (None, subject or "whether a graph comes from missing code")]
            if attempt.enough and not attempt.world.is_graphless and not attempt.world.notes.failure:
                runs.append((attempt.number, subject or _made_up_weights(attempt)))
        return runs

    def _challenges(self, best: Attempt) -> Iterator[tuple[Way, str]]:
        def assuming(**changes: Any) -> Way:
            return replace(best.way, assumptions=replace(best.way.assumptions, **changes))

        world = best.world
        if self._snippet.written.site.gauge in _GRAPHS:
            # Where no caller exists, a stand-in replaces nothing, unless a backward pass says more of it.
            granted = set() if world.has_backward else world.open_ended
            sources = sorted({label for _, label in world.sources()} - granted)
            passing = sorted(set(world.notes.named("passing")) - world.behind_loss - granted)
            if best.shows and passing:
                yield (
                    assuming(cutting=frozenset(passing)),
                    f"whether a graph passes through {listing(passing)}",
                )
            if best.shows and sources:
                yield assuming(frozen=frozenset(sources)), _made_up_weights(best)
            if not best.shows and (world.sized or world.notes.named("missing")):
                yield assuming(generous=True), ""
        conditions = list(world.undecided)
        # The last are the nearest to the line.
        for label in reversed(conditions):
            yield assuming(flipped=frozenset([label])), f"the condition `{label}`"
        if len(conditions) > 1:
            yield assuming(flipped=frozenset(conditions)), f"the conditions {listing(conditions)}"

    def _other_callers(self, attempts: list[Attempt], best: Attempt) -> list[tuple[int | None, str]]:
        """Those that did not get their turn, as one before them took all the steps."""
        entered = {name for it in attempts if it.world.probe.executions for name in it.world.entered}
        within = (self._entries.within(leads) for leads in self._entries.leads.values())
        unvisited = [entry for entries in within for entry, _ in entries if entry.name not in entered]
        ways = [(Way(entry), f"whether `{entry.name}` is the caller") for entry in unvisited]
        untried = [(None, subject) for _, subject in ways[_MOST_ENTRIES:]]
        return [*self._runs(ways[:_MOST_ENTRIES], best), *untried]


def _made_up_weights(attempt: Attempt) -> str:
    labels = [label for _, label in attempt.world.sources()]
    return f"whether a graph comes from {listing(labels) or 'missing code'}"
