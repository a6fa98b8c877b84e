"""What every remedy is: a change to the blocks of a timeline, with its words."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from torchmemlint.measure.advice.timeline import Block, Timeline, peak_of
from torchmemlint.measure.watch.results import Aim, Bounded, Growth, Leak, Learning, Peak, Place

Transformation = Callable[[Timeline, list[Block]], list[Block]]

OF_TRANSFORMERS = "transformers.modeling_utils.PreTrainedModel"


@dataclass(frozen=True)
class Change:
    kind: str
    title: str
    setting: str
    transform: Transformation
    changes_learning: Learning = "no"
    # What else it costs.
    caveat: str | None = None
    at: Place | None = None
    # Otherwise it may save less than its figure, and no plan relies on it.
    is_sure: bool = True
    # What is left of the peak while loading.
    loading_share: float = 1


@dataclass
class Run:
    """What was seen of one device in one process."""

    timelines: list[Timeline]
    # Of each phase, highest first.
    peaks: list[Peak]
    leaks: list[Leak]
    bounded: list[Bounded]
    has_backward: bool
    aim: Aim | None = None

    @property
    def device(self) -> str:
        return (self.peaks[0].device or "cpu").partition(":")[0]

    def is_here(self, growth: Growth) -> bool:
        """One on the host has no device."""
        return (growth.device or "cpu") == self.peaks[0].device

    @cached_property
    def training(self) -> Timeline | None:
        """The fullest of those that train, or that were about to when memory ran out."""
        found = [it for it in self.timelines if it.course.backward_of or (it.course.has_failed and it.users)]
        return max(found, key=lambda it: peak_of(it.blocks), default=None)

    @property
    def trains(self) -> bool:
        """A backward pass may reach no weight, as in an attack. A step that failed may not have got there."""
        if not (timeline := self.training):
            return False
        has_gradients = any(block.role == "gradients" for block in timeline.blocks)
        return bool(timeline.course.optimizers) or timeline.course.has_failed or has_gradients

    @property
    def has_a_graph(self) -> bool:
        return any(timeline.course.nodes for timeline in self.timelines)

    def worded(self, plain: str, trainer: str | None = None, lightning: str | None = None) -> str:
        """The setting for the framework that trains the model, or else for any that calls it."""
        timelines = [self.training] if self.training else self.timelines
        framework = next(filter(None, (it.course.framework for it in timelines)), None)
        return worded(framework, plain, trainer, lightning)


def worded(framework: str | None, plain: str, trainer: str | None, lightning: str | None) -> str:
    settings = {"Trainer": trainer, "Lightning": lightning, "manual Lightning": lightning}
    return settings.get(framework or "") or plain


def listed(names: Iterable[str]) -> str:
    return " and ".join(f"`{name}`" for name in dict.fromkeys(names))


def recorded_phase(peak: Peak) -> str | None:
    """A program that trains nothing is evaluating, though gradients may be on."""
    return "training" if peak.unused_graph_bytes and peak.phase == "evaluation" else peak.phase
