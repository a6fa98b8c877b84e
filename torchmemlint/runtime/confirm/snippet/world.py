"""The state of one attempt at running a snippet."""

from __future__ import annotations

import time
from dataclasses import dataclass, field

import torch

from ...usage import resident_bytes
from ..plan import FEWEST_READINGS
from ..probe import Probe
from .notes import Notes

# With a slow step, an attempt ends after so many seconds once it has enough readings, or later with fewer.
_ENOUGH_READINGS, _PATIENCE_SECONDS, _MOST_SECONDS = 10, 1.5, 4.5
# A line may run only now and then, as at a logging interval.
_MOST_QUIET_STEPS = 1000
# The turns of a loop that does not matter: the second may differ from the first.
SHORT_LOOP = 2


class Stop(BaseException):
    """Ends an attempt from within the user's code."""


@dataclass(frozen=True)
class Assumptions:
    """How to settle what the source leaves open, where it is not in the usual way."""

    # Every unknown call has weights.
    generous: bool = False
    # By their labels: calls that have none, calls that cut the graph, and conditions that go the other way.
    frozen: frozenset[str] = frozenset()
    cutting: frozenset[str] = frozenset()
    flipped: frozenset[str] = frozenset()
    # Every stand-in size is the same, so that layers built from them fit stand-in data.
    width: int = 8


@dataclass
class World:
    probe: Probe
    holders: tuple[str, ...]
    device: torch.device
    readings_wanted: int
    # When the attempt must end, and when it must end if it has no second reading yet.
    deadline: float
    first_deadline: float
    may_cut_short: bool
    memory_limit: int | None = None
    assumptions: Assumptions = field(default_factory=Assumptions)

    notes: Notes = field(default_factory=Notes)
    # Counts the answers that stand-ins have made up, so that a condition can tell whether it used one.
    guesses: int = 0
    # How many elements a stand-in yields if it is iterated now.
    length: int = SHORT_LOOP
    # Unknown calls that a backward pass has shown to lead to weights.
    trained: set[str] = field(default_factory=set)
    # Whether stand-ins went into any computation, so that sizes are not the user's.
    sized: bool = False
    # The weights that were made up, each with the kind of note and the label that tell of it.
    assumed: dict[tuple[str, str], torch.nn.Linear] = field(default_factory=dict)
    # The ids of the leaves behind the holder, where the gauge has one.
    behind_holder: set[int] | None = None
    # The unknown calls behind a loss, and those that stand for nothing real.
    behind_loss: set[str] = field(default_factory=set)
    open_ended: set[str] = field(default_factory=set)
    has_backward: bool = False
    # The ids of the leaves behind the first losses, and of the weights that each missing call was given.
    trained_weights: set[int] = field(default_factory=set)
    handed_over: dict[str, set[int]] = field(default_factory=dict)
    # A statement that picked the weights to freeze when there were stand-ins already.
    choice: str | None = None
    # The conditions that a stand-in had a part in, other than those on the way to the line.
    undecided: dict[str, None] = field(default_factory=dict)
    # The numbers of the site's conditions that the latest test went through.
    evaluated: set[int] = field(default_factory=set)
    # Whether we ended the code, and whether that was for lack of time.
    is_cut_short: bool = False
    is_out_of_time: bool = False
    # The names of the functions that were called in time to show a trend.
    entered: set[str] = field(default_factory=set)
    # The last step in which the source ran a backward pass on something that had no graph here.
    graphless_step: int = -1
    # The attributes that real objects lacked in the site's own statement.
    patched: set[str] = field(default_factory=set)
    in_site: bool = False
    ran_with_grad: bool = False
    first_step_time: float | None = None

    @property
    def width(self) -> int:
        return self.assumptions.width

    @property
    def is_graphless(self) -> bool:
        return self.graphless_step >= max(self.probe.steps - 1, 2)

    @property
    def may_be_frozen(self) -> bool:
        return bool(self.choice or self.handed_over)

    def enter(self, function: object) -> None:
        if self.probe.readings <= self.readings_wanted - FEWEST_READINGS:
            self.entered.add(getattr(function, "__name__", ""))

    def assume_weights(self, kind: str, label: str, layer: torch.nn.Linear) -> list[torch.Tensor]:
        """The first layer that is offered for a label stays, as real weights do."""
        if label in self.assumptions.frozen:
            return []
        return [self.assumed.setdefault((kind, label), layer).weight]

    def sources(self) -> list[tuple[str, str]]:
        behind = self.behind_holder
        return [key for key, layer in self.assumed.items() if behind is None or id(layer.weight) in behind]

    def may_keep(self, label: str) -> None:
        """A call that was given a tensor could not be run. If it is the holder's, nothing can be refuted."""
        if self.in_site and any(f"{label}.".startswith(f"{holder}.") for holder in self.holders):
            self.notes.blind = f"`{label}` could not be run, and may keep what it is given"

    def check_time(self) -> None:
        if time.monotonic() > (self.deadline if self.probe.readings > 1 else self.first_deadline):
            self.is_out_of_time = True
            raise Stop

    def is_done(self) -> bool:
        is_done = self._has_run_enough()
        self.is_cut_short |= is_done
        return is_done

    def _has_run_enough(self) -> bool:
        probe = self.probe
        if probe.readings >= self.readings_wanted or probe.steps - probe.last_read_step > _MOST_QUIET_STEPS:
            return True
        waited = time.monotonic() - (self.first_step_time or time.monotonic())
        if probe.readings <= FEWEST_READINGS:
            self.is_out_of_time = not probe.executions and waited > _MOST_SECONDS
            return self.is_out_of_time
        # A fast leak has shown enough before it reaches the limit.
        if self.memory_limit and (resident_bytes() or 0) > self.memory_limit / 2:
            return True
        patience = _PATIENCE_SECONDS if probe.readings >= _ENOUGH_READINGS else _MOST_SECONDS
        return self.may_cut_short and waited > patience
