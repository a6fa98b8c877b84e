"""Which values carry an autograd graph, and where it was made."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Set
from dataclasses import dataclass, field
from functools import cache, cached_property, partial

from torchmemlint.analysis.flow.evidence import Evidence
from torchmemlint.analysis.flow.lineage import is_one_of
from torchmemlint.analysis.flow.modules import Kind, Modules, is_module
from torchmemlint.analysis.flow.weights import has_weights
from torchmemlint.analysis.interpret import networks
from torchmemlint.analysis.values.base import ANY, Link, Loop, Role, Site, Value
from torchmemlint.analysis.values.data import (
    Alias,
    Blend,
    Call,
    Carried,
    Choice,
    Const,
    Input,
    Item,
    Member,
    Result,
    Tensor,
)
from torchmemlint.analysis.values.entries import Entries, Window
from torchmemlint.analysis.values.objects import Network
from torchmemlint.analysis.values.trace import Trace
from torchmemlint.knowledge.libraries import LIVE_OUTPUTS
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.project.index import Project
from torchmemlint.project.work import reachable, spend


@dataclass
class Behind:
    """What lies behind a value, since some time."""

    # The outputs of modules and other values in which a graph begins.
    origins: list[Value] = field(default_factory=list)
    # The values that only a backward pass shows to be live.
    shown: list[Value] = field(default_factory=list)
    # Calls that would be origins if what they call is a module.
    unsure: list[Result] = field(default_factory=list)
    # The further outputs of such calls, which only their use as tensors suggests to have a graph.
    side_outputs: set[Value] = field(default_factory=set)
    # Every value between those and the one asked about.
    live: set[Value] = field(default_factory=set)

    @property
    def sources(self) -> list[Value]:
        return self.origins or sorted(self.shown, key=lambda value: value.born)


class Chain(frozenset[Value]):
    """The values through which a cell's old content gets into its new one."""

    @cached_property
    def is_joined(self) -> bool:
        return any(isinstance(each, Tensor) and each.effect is Effect.JOINS for each in self)

    @cached_property
    def is_computed(self) -> bool:
        """The old content goes into arithmetic, and not only into containers."""
        return any(isinstance(each, Tensor | Result) for each in self)

    @cached_property
    def is_recurrent(self) -> bool:
        callees = (each.call.callee for each in self if isinstance(each, Result))
        return any(not each.is_object or isinstance(each, Network) for each in callees)


class Graphs:
    def __init__(self, trace: Trace, project: Project) -> None:
        self.evidence = Evidence(trace)
        self.modules = Modules(self.evidence, project)
        self.carrying = cache(self._carrying)
        self.has_weights = cache(partial(has_weights, trace=trace))
        detached = (operation.result for operation in trace.named("detach_"))
        self._cut_in_place = set(reachable(detached, _read_from))

    def link(self, value: Value) -> Link:
        if value in self._cut_in_place:
            return Link.NONE
        if isinstance(value, Result) and value.link is Link.MAYBE:
            # Inside a module, what is not known is differentiable.
            is_known = self.modules.verdict(value.call).kind is not Kind.UNKNOWN or value.site.context.depth
            return Link.GRAPH if is_known else Link.MAYBE
        is_in_forward = isinstance(value, Blend) and value.site.context.depth and value.site.grad
        return Link.GRAPH if is_in_forward and value.link is Link.MAYBE else value.link

    def makes_graph(self, value: Value) -> bool:
        if isinstance(value, Input):
            return bool(value.live_because)
        if (
            not isinstance(value, Result | Tensor)
            or not value.site.grad
            or self.link(value) is not Link.GRAPH
        ):
            return False
        if isinstance(value, Result) and self.modules.runs(value.call) and self._may_learn(value.call):
            return self.has_weights(value.call.callee)
        if isinstance(value, Tensor) and (value.effect is Effect.VIEWS or value.name == "grad"):
            return value.name == "grad"
        return any(map(is_trainable, reachable(value.parents, _shown_by)))

    def _may_learn(self, call: Call) -> bool:
        return call.is_frozen is False or self.evidence.learns(call)

    def is_live(self, value: Value) -> bool:
        """A graph begins in it, or a backward pass shows that it has one."""
        return self.makes_graph(value) or value in self.evidence.live or value in self.evidence.holders

    def behind(
        self,
        value: Value,
        loop: Loop,
        site: Site,
        sure: Set[Value] = frozenset(),
        is_known: Callable[[Value], bool] = lambda value: False,
    ) -> Behind:
        """The graphs that one round of `loop` has put into `value`, other than through the known values.

        Members in `sure` are live.
        """
        found = Behind()
        seen: dict[Value, bool] = {}
        # An older object is the same one in each round, so to keep it again adds nothing.
        held = {
            each: each.held_since
            for each in reachable([value], held_by_whole)
            if isinstance(each, Alias) and each.is_whole
        }

        def visit(value: Value, is_tensor: bool, is_whole: bool = True) -> bool:
            spend()
            if isinstance(value, Carried) and value.loop is loop and value not in sure and value not in seen:
                # What the last round made joins the chain in this one.
                seen[value] = False
                seen[value] = value.leaves is None and value.next is not None and visit(value.next, is_tensor)
                found.live.update([value] if seen[value] else [])
                return seen[value]
            if not loop.start < value.born <= loop.end or value.is_object or value in self._cut_in_place:
                return False
            if value in held and held[value] <= loop.start:
                return False
            if value not in seen and not is_known(value):
                seen[value] = False
                seen[value] = examine(value, is_tensor, is_whole)
            if seen.get(value):
                found.live.update((value, value.via) if isinstance(value, Alias) else (value,))
            return seen.get(value, False)

        def examine(value: Value, is_tensor: bool, is_whole: bool) -> bool:
            inner = [visit(each, is_tensor) for each in value.contents]
            if inner and is_whole and isinstance(value, Result) and value.cells:
                # Its members have been replaced.
                return any(inner)
            is_shown = self._is_shown(value, site)
            if self.makes_graph(value):
                found.origins.append(value)
                inner.append(True)
            elif is_shown:
                found.shown.append(value)
                inner.append(True)
            elif isinstance(value, Result) and value.site.grad and not value.call.callee.is_object:
                found.unsure.append(value)
            is_member = isinstance(value, Member)
            if not (is_shown or (is_member and value in sure)) and (whole := self._beside_the_first(value)):
                # Beside its loss, a model may return a score, a count or a detached tensor.
                if whole in self.evidence.holders or not (is_tensor or value.has_role(Role.TENSOR)):
                    return any(inner)
                found.side_outputs.add(value)
            if self.link(value) is Link.GRAPH or (is_shown and value.link is Link.MAYBE):
                is_tensor = is_tensor or value.is_tensor
                following = [value.next] if isinstance(value, Carried) and value.next else []
                options = [each for each in (*value.parents, *following) if not self._is_idle(each, value)]
                if value in sure and is_one_of(value):
                    # Its other options take the chain's place, and do not join it.
                    options = [each for each in options if each in sure]
                inner += [visit(each, is_tensor, not is_member) for each in options]
            return any(inner)

        visit(value, False)
        return found

    def _is_shown(self, value: Value, site: Site) -> bool:
        evidence = self.evidence
        backward = evidence.live.get(value) or (isinstance(value, Result) and evidence.holders.get(value))
        if isinstance(value, Member | Item):
            whole = value.parents[0].subject
            backward = backward or evidence.live.get(value.subject) or evidence.all_members.get(whole)
        if not backward or isinstance(value, Alias | Carried) or _is_plain_data(value):
            return False
        return value.site.grad is True or not backward.site.excludes(site)

    def _is_idle(self, option: Value, choice: Value) -> bool:
        """Its grad mode depends on the run, and it is chosen only where its backward pass is skipped."""
        backward = self.evidence.live.get(option)
        if not (backward and isinstance(choice, Choice)) or option.site.grad is not None:
            return False
        is_first = option is choice.parents[0]
        return backward.site.context.decided.get(choice.key, is_first) != is_first

    def _beside_the_first(self, part: Value) -> Result | None:
        """The output of a call that was not followed, if this is a part of it that need have no graph."""
        is_a_slice = isinstance(part, Tensor) and part.index is not None and not part.is_tensor
        whole = part.parents[0].subject if is_a_slice or isinstance(part, Member) else None
        if not isinstance(whole, Result):
            return None
        if not isinstance(part, Member):
            losses = [key for key, cell in whole.cells.items() if cell.value in self.evidence.roots]
            return whole if losses and all(_leaves_out(part.site.node, each) for each in losses) else None
        is_a_layer = isinstance(whole.call.callee, Network) and not whole.call.callee.cls
        is_first = part.key == 0 and whole not in self.evidence.holders
        return None if is_a_layer or is_first or part.key is ANY or part.key in LIVE_OUTPUTS else whole

    def _carrying(self, value: Value, carried: Value) -> Chain:
        """The values on the paths by which `value` holds the graph of `carried`."""
        whole = carried.cell.owner if isinstance(carried, Carried) else None
        seen: dict[Value, bool] = {carried: self._cut_in_place.isdisjoint((carried, whole))}

        def visit(value: Value) -> bool:
            spend()
            if value not in seen:
                seen[value] = False
                if isinstance(value, Carried) and value.born == carried.born and value.next:
                    # Two cells may take turns.
                    seen[value] = visit(value.next)
                elif self._hands_on(value, carried):
                    following = [value.next] if isinstance(value, Carried) and value.next else []
                    seen[value] = any([visit(each) for each in (*value.parents, *following)])  # noqa: C419
            return seen[value]

        visit(value)
        return Chain(each for each, carries in seen.items() if carries and seen[value])

    def _hands_on(self, value: Value, carried: Value) -> bool:
        """It was made in the round, and keeps all of its parents."""
        is_any_entry = isinstance(value, Member) and value.key is ANY and value.born == carried.born
        if value.born <= carried.born and not is_any_entry:
            return False
        return not (value.is_object or isinstance(value, Window)) and self.link(value) is Link.GRAPH

    def may_be_weightless(self, origin: Value) -> bool:
        """What gave it is taken for a layer only because it belongs to a module, or is moved to a device."""
        if not isinstance(origin, Result) or not isinstance(origin.call.callee.home, Network | None):
            return False
        callee = origin.call.callee
        return not (is_module(callee) or callee in self.evidence.trained or self.assumption(origin))

    def assumption(self, origin: Value) -> str:
        if isinstance(origin, Input):
            return origin.live_because
        is_shown = origin in self.evidence.live or origin in self.evidence.holders
        return (
            self.modules.verdict(origin.call).assumption
            if isinstance(origin, Result) and not is_shown
            else ""
        )


def _leaves_out(subscript: ast.AST, position: Hashable) -> bool:
    """As `[1:]` does the first, and `[:-1]` the last."""
    match getattr(subscript, "slice", None), position:
        case ast.Slice(ast.Constant(int() as lower), _, None), int() as place:
            return 0 <= place < lower
        case ast.Slice(_, ast.UnaryOp(ast.USub(), ast.Constant(int() as upper)), None), int() as place:
            return -upper <= place < 0
    return False


def _shown_by(value: Value) -> tuple[Value, ...]:
    """What it is a view of, as `weight.t()` is, or the entries that it stands for."""
    is_a_view = isinstance(value, Tensor) and value.effect is Effect.VIEWS and value.link is Link.GRAPH
    return value.parents if is_a_view or isinstance(value, Alias | Entries) else ()


def _is_plain_data(value: Value) -> bool:
    """It is a new tensor in another shape or place, whatever loss it goes into."""
    while isinstance(value, Tensor) and not (value.contents or value.roles - {Role.TENSOR}):
        if value.effect is Effect.CUTS or len(value.parents) != 1:
            return value.effect is Effect.CUTS
        value = value.parents[0]
    return False


def _read_from(value: Value) -> tuple[Value, ...]:
    return value.parents if isinstance(value, Member | Item | Alias | Choice | Carried) else ()


def held_by_whole(value: Value) -> tuple[Value, ...]:
    return value.parents if isinstance(value, Alias) and value.is_whole else ()


def is_trainable(value: Value) -> bool:
    if not value.has_role(Role.LEAF):
        return False
    frozen = networks.state(value, networks.FROZEN)
    return frozen is None or (isinstance(frozen, Const) and not frozen.value)
