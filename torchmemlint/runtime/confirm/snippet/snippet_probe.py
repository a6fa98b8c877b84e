"""A probe that also tells the snippet's world where the code is, and how far it got."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

import torch

from ...census.contents import Contents
from ...census.graphs import is_leaf, nodes_behind
from ..gauges.holder import Holder
from ..plan import FEWEST_READINGS, Cost
from ..probe import Probe, values_of
from .world import Stop, World

_WARM_UP = 2


class SnippetProbe(Probe):
    world: World
    is_snippet = True
    single = False
    # Whether it saw what the rule claims, roughly: this only picks among ways of running a snippet.
    shows = False
    _early = last = Cost()
    raised = False

    def condition(self, number: int, value: Any) -> Any:
        self.world.evaluated.add(number)
        return super().condition(number, value)

    def enter(self, holders: Iterable[Any], owner: Any) -> bool:
        self.world.in_site = True
        self.world.ran_with_grad |= torch.is_grad_enabled()
        return super().enter(holders, owner)

    def leave(self, holders: Iterable[Any], error: BaseException | None) -> None:
        self.world.in_site = False
        super().leave(holders, error)
        is_in_doubt = self.world.assumed or self.world.may_be_frozen
        if self.readings <= FEWEST_READINGS and is_in_doubt and isinstance(self.gauge, Holder):
            self._ask(lambda: self._find_sources(values_of(holders)))
        if self.single and self.readings:
            raise Stop

    def report(self, cost: Cost) -> None:
        super().report(cost)
        self.last = cost
        if self.readings <= _WARM_UP:
            self._early = cost
        self.shows = self.shows or self.gauge.shows(self._early, cost)

    def _find_sources(self, holders: list[object]) -> None:
        """Of all the weights that were assumed, only those behind the holder matter."""
        leaves = filter(is_leaf, nodes_behind(Contents(holders).roots))
        self.world.behind_holder = (self.world.behind_holder or set()) | {
            id(leaf.variable) for leaf in leaves
        }

    def tick(self) -> None:
        self.world.in_site = False
        self.world.first_step_time = self.world.first_step_time or time.monotonic()
        super().tick()

    def failed(self, error: BaseException, here: bool = False) -> bool:
        evidence = super().failed(error, here)
        self.raised |= evidence
        return evidence
