"""What a backward pass proves: its root has a graph, and so must some of what the root was made from."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import cache

from torchmemlint.analysis.values.base import ANY, Link, Role, Value
from torchmemlint.analysis.values.data import (
    Alias,
    Call,
    Carried,
    Choice,
    Const,
    Input,
    Item,
    Member,
    Result,
    Tensor,
    leaves,
)
from torchmemlint.analysis.values.objects import Network
from torchmemlint.analysis.values.trace import Backward, Trace
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.project.work import Counted, reachable, spend

_SUMS = frozenset({"add", "sub", "stack", "cat"})


class Evidence:
    def __init__(self, trace: Trace) -> None:
        # Each value that has a graph, and the backward pass that shows it.
        self.live: dict[Value, Backward] = {}
        # The dicts, tuples and outputs that have such a member; and those whose every member is one.
        self.holders: dict[Value, Backward] = {}
        self.all_members: dict[Value, Backward] = {}
        # The callables that gave such values, and those of them that gave a loss itself.
        self.trained: set[Value] = set()
        self.losses: set[Value] = set()
        # What `backward()` is called on.
        self.roots = {leaf for each in trace.backwards for leaf in leaves(each.root)}
        self._freeing = Counted(each.site.time for each in trace.backwards if not each.arguments.keywords)
        self.is_computed = cache(self._comes_from_a_call)
        for backward in trace.backwards:
            self._follow(backward)
        self._learning = set(map(_use_of, self._calls_that_learn(trace)))

    def learns(self, call: Call) -> bool:
        """However it was frozen, training shows that some weights were left, as a new head's are."""
        return _use_of(call) in self._learning

    def _calls_that_learn(self, trace: Trace) -> Iterator[Call]:
        """A backward pass goes through their outputs, though the model's inputs bring no graph."""
        model = None
        for call in trace.calls:
            model = model if call.site.context.depth else call
            is_live = call.result in self.live or call.result in self.holders
            if not (model and call.freezing and call.site.grad and is_live):
                continue
            if not any(map(self.is_computed, model.arguments.values())):
                yield call

    def _follow(self, backward: Backward) -> None:
        pending = [(backward.root, True)]
        while pending:
            spend()
            value, is_loss = pending.pop()
            if value in self.live or not isinstance(
                value, Tensor | Result | Member | Item | Input | Choice | Alias | Carried
            ):
                continue
            if _is_cut(value):
                continue
            if value.has_role(Role.FORMER_LEAF):
                # The graph may have begun at it, and ended with the call.
                continue
            self.live[value] = backward
            if isinstance(value, Member | Item):
                self._note_member(value, backward)
            elif isinstance(value, Result):
                pending += [(each, False) for each in self._behind_result(value, is_loss)]
            elif isinstance(value, Tensor):
                pending += [
                    (each, is_loss and value.effect is not Effect.LOSS) for each in self._operands(value)
                ]
            else:
                following = [value.next] if isinstance(value, Carried) and value.next else []
                pending += [(each, is_loss) for each in (*value.parents, *following)]

    def _note_member(self, member: Value, backward: Backward) -> None:
        self.live.setdefault(member.subject, backward)
        while isinstance(member, Member | Item | Alias) and member.parents:
            whole = member.parents[0]
            if isinstance(member, Item) or getattr(member, "key", None) is ANY:
                self.all_members.setdefault(whole.subject, backward)
            self.holders.setdefault(whole.subject, backward)
            member = whole
        if isinstance(member.subject, Result):
            self.trained.add(member.subject.call.callee)

    def _behind_result(self, result: Result, is_loss: bool) -> list[Value]:
        callee, given = result.call.callee, result.call.arguments.values()
        self.trained.add(callee)
        is_a_model = callee.has_role(Role.MODULE) or (isinstance(callee, Network) and not callee.cls)
        if not is_loss or is_a_model or len(given) < 2:
            return []
        computed = [each for each in given[:2] if self.is_computed(each)]
        if computed:
            self.losses.add(callee)
        return computed if len(computed) == 1 else []

    def _operands(self, tensor: Tensor) -> list[Value]:
        if len(tensor.parents) == 1:
            return list(tensor.parents)
        computed = [each for each in tensor.parents if self.is_computed(each)]
        if tensor.name in _SUMS:
            return computed
        # Of two outputs that a loss compares, the second is often a target.
        if tensor.effect is Effect.LOSS and computed[:1] == [tensor.parents[0]]:
            return computed[:1]
        others = [each for each in tensor.parents if each not in computed]
        return computed if len(computed) == 1 and not any(map(_is_collected, others)) else []

    def _comes_from_a_call(self, value: Value) -> bool:
        """It may have a graph, unlike a batch, a setting or a constant."""
        if isinstance(value, Result):
            callee = value.call.callee
            is_setup = (
                callee.is_object and not isinstance(callee, Network) and value.site.context.loop is None
            )
            return value.link is not Link.NONE and not is_setup
        if isinstance(value, Item) and not isinstance(source := value.parents[0], Alias):
            # The items of an output, and not those of a source of batches.
            is_output = value.loop and value.loop.outer and value.loop.outer.spans(source.born)
            if any(value.loop and value.loop.spans(time) for time in self._freeing):
                # The first round's backward pass would free the graph that the items share.
                return False
            return bool(is_output) and not source.has_role(Role.LOADER) and self.is_computed(source)
        if value.has_role(Role.LEAF):
            return True
        if isinstance(value, Carried) and isinstance(value.entry, Const | Tensor):
            return self.is_computed(value.entry) or not _takes_no_graph(value)
        return value.link is Link.GRAPH and not value.is_object and any(map(self.is_computed, value.parents))


def _is_cut(value: Value) -> bool:
    """It, or whatever it was taken out of, was made without a graph."""
    while isinstance(value, Member | Item):
        value = value.parents[0]
    return all(isinstance(each, Tensor | Result) and each.link is Link.NONE for each in leaves(value))


def _use_of(call: Call) -> Hashable:
    """Inside a model, a layer's output may owe its graph to the layers before it."""
    return call.callee, call.freezing, call.site.node if call.site.context.depth else None


def _takes_no_graph(carried: Carried) -> bool:
    """Its loop puts into it only numbers, settings and what is cut from its graph."""

    def may_bring_one(value: Value) -> bool:
        return value.link is not Link.NONE and value.born >= carried.loop.start

    def made_from(value: Value) -> list[Value]:
        following = [value.next] if isinstance(value, Carried) and value.next else []
        return [*value.parents, *following] if may_bring_one(value) else []

    parts = list(reachable(list[Value]([carried]), made_from))
    kinds = Carried | Choice | Tensor | Input | Member
    are_plain = all(isinstance(each, kinds) for each in parts if may_bring_one(each))
    return are_plain and not any(each.has_role(Role.LEAF) for each in parts)


def _is_left_on_a_module(member: Member) -> bool:
    """As a sampler's last log-probability is. A method's own attributes are mostly settings."""
    owner = member.home
    if owner is None or owner is member.site.frame.receiver:
        return False
    return isinstance(owner, Network) or owner.has_role(Role.MODULE)


def _is_collected(value: Value, depth: int = 6) -> bool:
    """It comes out of a container or a module that other code may have filled with graphs."""
    spend()
    if isinstance(value, Member) and _is_left_on_a_module(value):
        return True
    if isinstance(value, Alias) and (value.via.born < 0 or value.via.home is not None):
        return True
    return (
        depth > 0
        and value.link is Link.GRAPH
        and any(_is_collected(each, depth - 1) for each in value.parents)
    )
