"""Which loops go through batches or training steps, and which only through the parts of one."""

from __future__ import annotations

import ast
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cache
from itertools import islice
from typing import Protocol, TypeVar

from torchmemlint.analysis.flow.answers import NO, UNKNOWN, YES, Answer, Mark, maybe, unless, with_assumption
from torchmemlint.analysis.flow.modules import Modules, is_given
from torchmemlint.analysis.interpret.loops import over
from torchmemlint.analysis.values.base import Loop, Over, Role, Site, Value
from torchmemlint.analysis.values.data import (
    Alias,
    Call,
    Carried,
    Choice,
    Const,
    Counter,
    Input,
    Item,
    Member,
    Plain,
    Result,
    Tensor,
    Test,
    constant,
)
from torchmemlint.analysis.values.entries import SHORT_WINDOW
from torchmemlint.analysis.values.objects import (
    Container,
    External,
    Generator,
    Instance,
    Network,
    Stream,
)
from torchmemlint.analysis.values.trace import Trace
from torchmemlint.knowledge.libraries import BACKWARD_METHODS
from torchmemlint.project.trees import root_name, target_names
from torchmemlint.project.uses import uses_of
from torchmemlint.project.work import Counted, reachable, spend

# Fewer rounds than the first are the parts of one step. Fewer than the second may not matter.
_FEW_ROUNDS, _MANY_ROUNDS = 4, 16
# From here on, a loop that names its number of rounds is as good as one without end.
_ENDLESS_ROUNDS = 100
# Between two updates, a loop that is no longer than this is a rollout, and no pass over data.
_SHORT_ROLLOUT = 64
# How many values back a key is traced.
_NEAR = 60


class Step(IntEnum):
    NONE = 0
    OTHER = 1
    # Its items go to a model.
    BATCHES = 2
    TRAINING = 3
    # Over a loader, or called for each batch by a framework.
    LOADER = 4


class Event(Protocol):
    @property
    def site(self) -> Site: ...


E = TypeVar("E", bound=Event)


def during(events: Sequence[E], loop: Loop) -> list[E]:
    return [each for each in events if loop.spans(each.site.time)]


def body_of(loop: Loop) -> list[ast.stmt]:
    """Empty unless it is a `for` or a `while`."""
    return loop.node.body if isinstance(loop.node, ast.For | ast.While) else []


def is_loader(source: Value) -> Answer:
    """Maybe, if only a name or a wrapper suggests it."""

    def wrapped(value: Value) -> tuple[Value, ...]:
        return value.parents if isinstance(value, Stream | Choice | Alias) else ()

    for value in reachable([source], wrapped):
        match value:
            case Stream(kind="loader"):
                return YES
            case Input(assumption="") if value.has_role(Role.LOADER):
                return YES
            case Instance() if any(each.endswith(".DataLoader") for each in value.ancestry.external):
                return YES
    if not isinstance(source, Container) and over(source) is Over.LOADER:
        doubt = "the loader is built elsewhere, and its batches may be small"
        return maybe(with_assumption(doubt, source.subject.assumption))
    return UNKNOWN if is_given(source) else NO


def has_workers(loader: Value) -> bool:
    workers = loader.arguments.keywords.get("num_workers") if isinstance(loader, Stream) else None
    return workers is not None and constant(workers) != 0


def repetition(loop: Loop) -> Mark:
    module, node = loop.frame.scope.module, loop.node
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return Mark(module, node, f"`{node.name}` is called once per step")
    if loop.over is Over.LOADER and isinstance(node, ast.For):
        label = f"this runs once per batch of `{module.brief(node.iter)}`"
        return Mark(module, node, with_assumption(label, assumed_about(loop)))
    return Mark(module, node, with_assumption("this loop repeats it", assumed_about(loop)))


def assumed_about(loop: Loop) -> str:
    """A backward pass and an update in the loop show that it has steps, whatever its source is called."""
    called = loop.frame.scope.module.uses_in(loop.node).called
    if loop.over is not Over.LOADER or ("step" in called and called & BACKWARD_METHODS):
        return ""

    def wrapped(value: Value) -> Iterator[Value]:
        yield from value.parents if isinstance(value, Stream | Choice | Result | Generator | Instance) else ()
        yield from filter(None, [value.via if isinstance(value, Alias) else value.subject.home])

    sources = reachable(filter(None, [loop.source]), wrapped)
    return next(filter(None, (each.subject.assumption for each in sources)), "")


class Steps:
    def __init__(self, trace: Trace, modules: Modules) -> None:
        self._trace = trace
        self._modules = modules
        self._calls = sorted(trace.calls, key=lambda call: call.site.time)
        self._times = [call.site.time for call in self._calls]
        self._updates = Counted(each.site for each in trace.backwards)
        self._updates += [each.site for each in trace.named("step")]
        self.kind = cache(self._kind)
        self.is_around_batches = cache(self._is_around_batches)

    def around(self, site: Site, at_least: Step = Step.OTHER) -> Iterator[Loop]:
        return (loop for loop in site.loops() if self.kind(loop) >= at_least)

    def of(self, site: Site) -> Loop | None:
        """The innermost loop of steps."""
        return next(self.around(site), None)

    def batch_loop(self, site: Site) -> Loop | None:
        """The innermost loop of steps, if it goes through batches and not through epochs."""
        loop = self.of(site)
        return loop if loop and self.kind(loop) >= Step.BATCHES and not self.is_around_batches(loop) else None

    def calls_in(self, start: int, end: int) -> list[Call]:
        return Counted(self._calls[bisect_left(self._times, start) : bisect_right(self._times, end)])

    def trains(self, loop: Loop) -> bool:
        """Weights change in it, so no later backward pass can use a graph from an earlier round."""
        backwards = during(self._trace.backwards, loop)
        return any(each.fills_grad for each in backwards) or bool(during(self._trace.named("step"), loop))

    def steps_environment(self, loop: Loop) -> bool:
        return any(loop.spans(each.site.time) for each in self._trace.named(".step"))

    def is_long(self, loop: Loop, surely_from: Step = Step.TRAINING) -> Answer:
        """Whether it has enough rounds to matter. A short loop that trains stands for a long one."""
        is_short = loop.count is not None and loop.count < _MANY_ROUNDS and self.kind(loop) < surely_from
        return unless(is_short, f"the loop has only {loop.count} rounds")

    def is_bounded(self, loop: Loop) -> bool:
        """It has a modest number of rounds, and goes through no data."""
        return loop.count is not None and loop.count < _ENDLESS_ROUNDS and self.kind(loop) < Step.BATCHES

    def is_short_rollout(self, loop: Loop) -> bool:
        if loop.count is None or loop.count > _SHORT_ROLLOUT or self.kind(loop) >= Step.TRAINING:
            return False
        return loop.outer is not None and self.kind(loop.outer) >= Step.TRAINING

    def inside(self, loop: Loop) -> list[Loop]:
        """The loops over batches that one of its rounds runs."""
        inner = (each for each in self._trace.loops if loop.start < each.start < loop.end)
        return [each for each in inner if self.kind(each) >= Step.BATCHES]

    def models_run_in(self, loop: Loop) -> list[Call]:
        return list(filter(self._modules.runs, self.calls_in(loop.start, loop.end)))

    def loads_its_input(self, loop: Loop) -> bool:
        """Each round reads what its model is given from outside, as from a file or a camera."""
        given = [value for call in self.models_run_in(loop)[:1] for value in call.arguments.values()]
        return any(self._is_loaded(each, loop) for each in given[:1])

    def _is_loaded(self, value: Value, loop: Loop) -> bool:
        def made_from(each: Value) -> Sequence[Value]:
            if isinstance(each, Result):
                return each.call.arguments.values()
            return () if each.born < loop.start or isinstance(each, Plain) else each.parents

        parts = [each for each in reachable([value], made_from) if not isinstance(each, Const | External)]
        reads = (each for each in parts if isinstance(each, Result | Plain) and not isinstance(each, Counter))
        is_fresh = all(isinstance(each, Plain) or each.born > loop.start for each in parts)
        return is_fresh and any(each.born > loop.start for each in reads)

    def _kind(self, loop: Loop) -> Step:
        if loop.runs_once and loop.over is not Over.CALLS:
            return Step.NONE
        if loop.over is Over.LOADER or (loop.hook and loop.hook.repeats):
            return Step.LOADER
        if loop.count is not None and loop.count < 2:
            return Step.NONE
        if loop.over is Over.PARTS:
            is_own = any(each.site.context.loop is loop for each in self._trace.named("step"))
            return Step.TRAINING if is_own and during(self._trace.backwards, loop) else Step.NONE
        updates = [site for site in self._updates if loop.spans(site.time)]
        if loop.over is Over.CALLS:
            is_own = any(
                next(e for e in site.loops() if e.over is not Over.PARTS) is loop for site in updates
            )
            return Step.TRAINING if is_own else Step.NONE
        if any(each.site in updates for each in self._trace.backwards):
            return Step.TRAINING
        if isinstance(loop.frame.receiver, Network) or self._is_in_module(loop) or self._chooses_layers(loop):
            return Step.NONE
        if loop.count is not None and loop.count < _FEW_ROUNDS:
            return Step.NONE
        return Step.BATCHES if updates or self._feeds_a_model(loop) else Step.OTHER

    def _is_in_module(self, loop: Loop) -> bool:
        caller = loop.frame.caller
        return caller is not None and caller.context.depth > 0

    def _chooses_layers(self, loop: Loop) -> bool:
        targets = set(target_names(getattr(loop.node, "target", ast.Constant(None))))
        functions = [
            getattr(call.site.node, "func", None)
            for call in self.calls_in(loop.start, loop.end)
            if call.site.context.loop is loop and call.site.frame is loop.frame and not call.receiver
        ]
        return any(each and (_is_picked(each, targets) or root_name(each) in targets) for each in functions)

    def _feeds_a_model(self, loop: Loop) -> bool:
        moved = [each.result for each in during(self._trace.moves, loop) if each.place == "device"]
        if loop.count and any(_is_batch(value, loop, False) for value in moved):
            return True
        for call in self.calls_in(loop.start, loop.end):
            for value in call.arguments.values() if self._modules.runs(call) or not call.receiver else ():
                is_marked = loop.over is Over.CHUNKS or value is call.arguments.double_starred
                if _is_batch(value, loop, is_marked):
                    return True
        return False

    def _is_around_batches(self, loop: Loop) -> bool:
        """A loop that only validates now and then has steps of its own."""
        has_own_steps = loop.over is Over.LOADER or any(site.context.loop is loop for site in self._updates)
        return any(
            inner is not loop
            and inner.over is Over.LOADER
            and loop.spans(inner.start)
            and not inner.feeds
            and not (has_own_steps and any(not each.is_implied for each in inner.guards[len(loop.guards) :]))
            for inner in self._trace.loops
        )


def _is_picked(function: ast.expr, targets: set[str]) -> bool:
    return isinstance(function, ast.Subscript) and bool(uses_of([function.slice]).names & targets)


def _is_batch(value: Value, loop: Loop, is_marked: bool, depth: int = 0) -> bool:
    """It is the loop's item, and is moved, unpacked or sliced out as a batch is."""
    spend()
    if value.born <= loop.start or depth > 8:
        return False
    if value in loop.items or (isinstance(value, Item) and value.loop is loop):
        return is_marked
    if isinstance(value, Alias) and value.via in loop.items:
        return True
    if value.index is not None and varies(value.index, loop):
        return is_marked or isinstance(getattr(value.site.node, "slice", None), ast.Slice)
    match value:
        case Member() | Tensor(place="device"):
            is_marked = True
        case Result() if not is_marked:
            return False
    is_computed = isinstance(value, Member | Tensor | Alias | Result)
    return is_computed and any(_is_batch(each, loop, is_marked, depth + 1) for each in value.parents)


def varies(key: Value, loop: Loop) -> bool:
    """Whether it is likely to be another value in each round."""
    ingredients = reachable([key], lambda value: _ingredients(value, loop))
    return any(_counts_rounds(each, loop) for each in islice(ingredients, _NEAR))


def _counts_rounds(value: Value, loop: Loop) -> bool:
    match value:
        case Carried() if loop in (value.loop, value.loop.feeds):
            return value.next is not value
        case Counter(loop=Loop() as own) | Item(loop=Loop() as own) if loop in (own, own.feeds):
            return True
        case Plain(name="id"):
            return value.born > loop.start and isinstance(value.parents[0], Result | Tensor)
        case Plain(name="len") if value.parents[0].is_object:
            return True
        case Plain(home=Container()):
            # It is a key of a dict that some loop goes through.
            return value.site.context.loop is loop
        case Alias() if value.via in loop.items:
            return True
    return value in loop.items


def _ingredients(value: Value, loop: Loop) -> Sequence[Value]:
    if isinstance(value, Container):
        return value.members()
    if value.born <= loop.start or isinstance(value, Result | Test):
        return ()
    if value.period and value.period <= SHORT_WINDOW:
        return ()
    is_a_key = isinstance(value, Item) and isinstance(value.parents[0].subject, Result | Member)
    return () if is_a_key else value.parents
