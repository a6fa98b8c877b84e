"""How much a census takes in. It reaches further only when the counters gain what it cannot explain."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...census.samples import GrownMembers
from ...census.survey import survey
from ..counters import Budget
from . import books
from .series import Balance

# Searching the libraries takes seconds: two are needed to compare, and more only if there is time.
_SURVEYS_NEEDED, _SECONDS_A_SURVEY = 2, 1
# The members of long containers are weighed after these rises, if mostly unexplained.
# The first is often a warm-up.
_RISES_WORTH_A_WEIGHING = (2, 3, 6)
_GAINS = (books.on_the_heap, books.on_devices, books.in_small_objects)


class Reach:
    def __init__(self, least: float, budget: Budget) -> None:
        self._least, self._budget = least, budget
        # The libraries' roots that censuses take in, and what each weighed at the last survey.
        self.followed: set[str] = set()
        self._weights: dict[str, float] = {}
        self._surveyed_at = self.surveys = 0
        self.grown = GrownMembers()
        # The number of unexplained rises, and the census since which the next is awaited.
        self._rises = 0
        self._level: Balance | None = None

    @property
    def width(self) -> int:
        """Only censuses of the same width can be compared."""
        return len(self.followed) + self.grown.finds

    def plan_weighing(self, balances: Sequence[Balance]) -> None:
        """For the next census."""
        self.grown.is_weighing = False
        if not balances:
            return
        level, now = self._level or balances[-1], balances[-1]
        gain = sum(each(level, now) for each in _GAINS) if level.reach == now.reach else 0
        explained = now.counted.total - level.counted.total
        if gain >= max(books.NOISE, self._least * (now.step - level.step), explained):
            self._rises += 1
            self.grown.is_weighing = self._rises in _RISES_WORTH_A_WEIGHING
        if not 0 < gain < books.NOISE:
            self._level = now

    def wants_a_survey(self, balances: Sequence[Balance]) -> bool:
        """Whether objects that the census does not reach may have been piling up."""
        if self.surveys >= _SURVEYS_NEEDED and not self._budget.allows(_SECONDS_A_SURVEY):
            return False
        since = 0 if self.surveys == 1 else self._surveyed_at
        if balances[-1].step < since * 2**self.surveys:
            return False
        alike = [it for it in balances if it.step >= since and it.reach == self.width]
        return any(books.steady(alike, gain, self._least, parts=3) for gain in _GAINS)

    def survey(self, step: int) -> None:
        """Follows from now on those roots that have grown since the last survey."""
        weights, enough = survey(), self._least * (step - self._surveyed_at)
        self.followed |= {
            root for root, size in weights.items() if size - self._weights.get(root, math.inf) >= enough
        }
        self._weights, self._surveyed_at = weights, step
        self.surveys += 1
