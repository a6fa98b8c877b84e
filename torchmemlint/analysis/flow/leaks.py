"""Which graphs pile up in what a loop keeps, whether anything needs them, and what that costs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Set
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property
from itertools import islice

from torchmemlint.analysis.flow.answers import NO, UNKNOWN, Answer, Mark, mark, maybe, unless
from torchmemlint.analysis.flow.graphs import Behind, Graphs
from torchmemlint.analysis.flow.keeps import Keep, keeps_in, picks_first_round
from torchmemlint.analysis.flow.lineage import ingredients, name_of
from torchmemlint.analysis.flow.modules import is_module
from torchmemlint.analysis.flow.reach import Reach
from torchmemlint.analysis.flow.steps import Step, Steps, during
from torchmemlint.analysis.planning import has_signs
from torchmemlint.analysis.values.base import Frame, Link, Loop, Over, Role, Site, Value
from torchmemlint.analysis.values.data import (
    Carried,
    Choice,
    Const,
    Input,
    Item,
    Member,
    Plain,
    Result,
    Tensor,
    constant,
    leaves,
)
from torchmemlint.analysis.values.objects import Container, Instance, Network
from torchmemlint.analysis.values.run import Run
from torchmemlint.analysis.values.trace import Backward
from torchmemlint.knowledge import conventions
from torchmemlint.knowledge.libraries import BACKWARD_METHODS, find_hook
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.project.index import Project
from torchmemlint.project.modules import Scope
from torchmemlint.project.trees import last_name
from torchmemlint.project.work import Counted, reachable

# A detached copy of a state is a few operations away from it.
_NEAR = 20


class Fate(Enum):
    """What becomes of each step's graph."""

    # A backward pass frees its activations, and its nodes stay.
    FREED = auto()
    KEPT = auto()
    # Only operations on weights or totals are recorded, which save next to nothing.
    OF_WEIGHTS = auto()
    # The next step's backward pass runs into it, after it was freed or retained.
    RAISES = auto()
    RETAINED = auto()
    # Its container goes into each step's backward pass, and is never emptied.
    SPENT = auto()
    # It is made in a module's `forward`, whose caller is not known.
    UNSEEN = auto()


@dataclass(eq=False)
class Graph:
    """What each round of a loop adds to a keep."""

    exists: Answer
    fate: Fate
    # The values in which it begins, and all from there to the keep.
    sources: list[Value]
    live: set[Value]
    # The innermost call that both makes it and has it kept. A meter is not to blame for its input.
    blamed: Site
    origin: Mark
    assumption: str


class Leaks:
    def __init__(self, run: Run, project: Project, graphs: Graphs, steps: Steps, reach: Reach) -> None:
        self._run = run
        self._project = project
        self._graphs = graphs
        self._steps = steps
        self._reach = reach
        self._behind = cache(self._find_behind)
        self.graph = cache(self._graph)

    @cached_property
    def keeps(self) -> list[Keep]:
        return Counted(keeps_in(self._run.trace, self._graphs, self._steps))

    @cached_property
    def _order(self) -> dict[Value, dict[Value, int]]:
        """For each chain, the values that join it, and in which order."""
        order: dict[Value, dict[Value, int]] = defaultdict(dict)
        for keep in (each for each in self.keeps if not each.is_seed):
            order[keep.carried].setdefault(keep.link, len(order[keep.carried]))
        return order

    @cached_property
    def loops(self) -> dict[Site, list[Loop]]:
        """For the site of each keep, all the loops in which it accumulates."""
        loops = defaultdict(list)
        for keep in self.keeps:
            loops[keep.site].append(keep.loop)
        return loops

    def _find_behind(self, keep: Keep, without: Set[Value] = frozenset()) -> Behind:
        """A graph counts for the first keep that puts it on the chain."""
        if keep.is_seed:
            return self._graphs.behind(keep.value, keep.loop, keep.site, is_known=without.__contains__)
        if keep.addition is None and keep.value not in keep.chain:
            return Behind()
        order = self._order[keep.carried]
        own = order[keep.link]

        def is_known(value: Value) -> bool:
            return value in without or order.get(value, own) < own

        return self._graphs.behind(keep.value, keep.loop, keep.site, keep.chain, is_known)

    def has_graph(self, keep: Keep) -> bool:
        return bool(self._behind(keep).sources)

    def _graph(self, keep: Keep) -> Graph | None:
        """None if there is none, or it is cut or backpropagated."""
        behind, backward = self._behind(keep), self._backward_through(keep)
        if keep.chain.is_recurrent and not keep.is_entry and _is_cut(keep):
            return None
        if keep.is_seed and (backward or not behind.sources):
            return None
        if not behind.sources:
            return None if backward else self._possible_graph(keep, behind)
        is_spent = backward and behind.origins and self._is_never_emptied(keep, backward)
        if backward and not (is_spent or _is_never_cut(keep, backward)):
            return None
        if is_spent and self._reach.first_backward.keys().isdisjoint(behind.origins):
            # The loss takes only other members of the entries, as from a replay buffer.
            backward = None
        sources = [each for each in behind.sources if not self._is_used_after_loop(keep, each)]
        if not sources:
            return None
        blamed = self._within_sight(_blamed(keep, [*sources, *behind.shown]), keep)
        assumption = self._graphs.assumption(sources[0])
        origin = _origin(sources[0], blamed, assumption)
        fate = self._fate(keep, sources, backward)
        exists = unless(self._may_be_no_tensor(behind), "nothing shows that it is a tensor")
        exists &= unless(self._may_be_detached(keep, behind), "what the model gives here may have no graph")
        return Graph(exists, fate, sources, behind.live, blamed, origin, assumption)

    def _may_be_detached(self, keep: Keep, behind: Behind) -> bool:
        """It owes its graph to what a model gives beside its main output, and that may well have none.

        A loss that multiplies two values needs only one's graph, as with a reward and a log-probability.
        """
        outputs = (behind.side_outputs & behind.live) | set(filter(self._is_from_a_part, behind.origins))
        if not outputs or self._find_behind(keep, without=outputs).sources:
            return False
        if any(each in self._reach.first_backward for each in outputs):
            return True
        # A model that is given its memory back often detaches that itself.
        given = (each for output in outputs for each in ingredients(output, keep.loop.start))
        return any(isinstance(each, Carried) for each in given) and self.has_a_detaching_model

    def _is_from_a_part(self, origin: Value) -> bool:
        """A method of something that a module has, which need be no module itself."""
        call = origin.call if isinstance(origin, Result) else None
        if not (call and call.receiver) or call.method == "forward" or is_module(call.receiver):
            return False
        return call.callee not in self._graphs.evidence.trained

    @cached_property
    def has_a_detaching_model(self) -> bool:
        """Another file of the program has a `forward`, and detaches something."""
        project = self._project
        others = (each for each in project.in_the_same_program("detach") if each is not project.main)
        return any(scope.is_method and scope.name == "forward" for each in others for scope in each.scopes)

    def _may_be_no_tensor(self, behind: Behind) -> bool:
        """It comes from code that was not followed, which may give numbers or objects as well."""
        if any(map(_is_used_as_tensor, behind.live)):
            return False
        if not self._graphs.evidence.live.keys().isdisjoint(behind.live):
            return False
        is_taken_apart = any(isinstance(each, Item) for each in behind.live)
        return all(self._may_give_anything(each, is_taken_apart) for each in behind.sources)

    def _may_give_anything(self, source: Value, is_taken_apart: bool) -> bool:
        """A module's call mostly gives tensors. Not so its other methods, or what only a name suggests."""
        if not isinstance(source, Result) or isinstance(source.call.callee, Network):
            return False
        is_guessed = isinstance(source.call.callee, Result) and self._graphs.assumption(source)
        return bool(is_guessed or is_taken_apart or source.call.method not in ("", "forward"))

    def _within_sight(self, blamed: Site, keep: Keep) -> Site:
        """Another file reports what it keeps itself, if it has a step of its own that repeats that."""
        main = self._project.main
        repeating = {each.frame for each in self.loops[keep.site]}
        for site in blamed.stack() if keep.loop.frame.scope.module is main else ():
            scope = site.frame.scope
            if scope.module is main:
                return site
            if has_signs(scope) and (_is_a_step(site.frame) or site.frame in repeating):
                break
        return blamed

    def _backward_through(self, keep: Keep) -> Backward | None:
        """A slope that the loop takes to make its next value is a part of the chain, and no use of it."""
        for reached in (self._reach.first_backward, self._reach.last_backward):
            backward = reached.get(keep.carried) or reached.get(keep.holder)
            if not (backward and _extends_graph(backward, keep.loop)):
                return backward
        return None

    def _is_never_emptied(self, keep: Keep, backward: Backward) -> bool:
        """Each round trains on a container and leaves its entries there, though the weights move on."""
        trace, loop = self._run.trace, keep.loop
        if not (keep.is_entry and isinstance(keep.holder, Container)) or loop.over is Over.CALLS:
            return False
        if not (_is_repeated(backward, loop) and during(trace.named("step"), loop)):
            return False
        is_cut_short = not keep.holder.max_length and any(each.holder is keep.holder for each in trace.drops)
        is_dropped = is_cut_short or keep.resets
        return not is_dropped and not any(each in self._reach.last_escape for each in keep.owners)

    def is_beside_what_is_needed(self, keep: Keep) -> bool:
        """It keeps a part of an output that a backward pass after the loop takes from another holder."""
        made = (each for each in ingredients(keep.value, keep.loop.start) if isinstance(each, Result))
        output = next(made, None) if keep.is_entry else None
        return output is not None and self._is_used_after_loop(keep, output)

    def _is_used_after_loop(self, keep: Keep, source: Value) -> bool:
        backward = self._reach.first_backward.get(source)
        if backward is None or keep.loop.goes_on_after(backward.site.time):
            return False
        return backward.site.time > keep.loop.end

    def _fate(self, keep: Keep, sources: list[Value], backward: Backward | None) -> Fate:
        if backward and keep.is_entry:
            return Fate.SPENT
        if backward:
            return Fate.RETAINED if _retains(backward) else Fate.RAISES
        entry = self._run.entry
        is_in_forward = keep.loop.hook and keep.loop.node is entry.node and entry.name == "forward"
        if is_in_forward and (keep.module or keep.is_entry):
            return Fate.UNSEEN
        if keep.is_seed:
            return Fate.OF_WEIGHTS
        unfreed, is_retained = [], False
        for source in sources:
            visit = self._reach.first_backward.get(source)
            if visit and visit.site.time >= source.born and not visit.site.excludes(keep.site):
                is_retained |= _retains(visit)
            else:
                unfreed.append(source)
        if not unfreed:
            return Fate.KEPT if is_retained else Fate.FREED
        # Inside a module, weights meet the batch.
        operations = (each for each in unfreed if isinstance(each, Tensor) and not each.site.context.depth)
        is_of_weights = sum(each.name != "grad" for each in operations) == len(unfreed)
        return Fate.OF_WEIGHTS if is_of_weights else Fate.KEPT

    def _possible_graph(self, keep: Keep, behind: Behind) -> Graph | None:
        """There is one if something that the caller supplies is a module."""
        output = next((each for each in behind.unsure[::-1] if _may_be_an_output(each, keep.loop)), None)
        if output is None or keep.loop.over is Over.CALLS:
            return None
        call = output.call
        name = last_name(getattr(call.site.node, "func", call.site.node))
        is_named = isinstance(call.callee, Input) and conventions.LIKELY_MODEL.means(name)
        is_scored = any(map(self._is_a_score, output.users)) and self._steps.kind(keep.loop) >= Step.BATCHES
        exists = maybe(f"`{name}` may not be a module") if is_named or is_scored else UNKNOWN
        origin = mark(call.site, "the graph is made here, if that is a module")
        assumption = conventions.MODEL.assumption(name)
        return Graph(exists, Fate.KEPT, [], set(), _blamed(keep, [output]), origin, assumption)

    def _is_a_score(self, value: Value) -> bool:
        is_loss = isinstance(value, Tensor) and value.effect is Effect.LOSS
        return (is_loss or isinstance(value, Result)) and self._graphs.link(value) is Link.GRAPH

    def is_needed(self, keep: Keep, graph: Graph) -> Answer:
        """Whether code that this run has not seen backpropagates through what is kept."""
        if graph.fate is Fate.UNSEEN:
            return UNKNOWN
        if graph.fate not in (Fate.KEPT, Fate.OF_WEIGHTS) or self._steps.trains(keep.loop):
            return NO
        if trainer := self._trainer_not_reached(keep):
            return maybe(f"`{trainer.name}` uses it, and may backpropagate through it")
        is_per_batch = self._steps.kind(keep.loop) >= Step.BATCHES
        # What a model in eval mode gives for each batch, or what goes to the host, is no term of a loss.
        is_result = is_per_batch or name_of(keep.value) == "cpu" or self._steps.loads_its_input(keep.loop)
        is_evaluated = any(isinstance(each, Result) and each.call.in_eval_mode for each in graph.sources)
        if is_result and is_evaluated:
            return NO
        way = self._way_out(keep)
        if not way:
            return NO
        if (is_per_batch or is_evaluated) and not isinstance(keep.loop.frame.receiver, Network):
            return maybe(f"it {way}, where it may be backpropagated")
        return UNKNOWN

    def _trainer_not_reached(self, keep: Keep) -> Scope | None:
        """A method of the holder's owner that reads it, and whose backward pass the run did not get to."""
        seen = {each.site.frame.scope for each in self._run.trace.backwards}
        for owner in (each for each in keep.owners if isinstance(each, Instance)):
            name = keep.attribute_of(owner)
            for method in (each for cls in owner.ancestry.classes for each in cls.scope.children):
                if name in method.uses.attributes and "backward" in method.uses.called and method not in seen:
                    return method
        return None

    def _way_out(self, keep: Keep) -> str:
        held, owners = [keep.carried, keep.holder], keep.owners
        if any(each in self._reach.returned for each in held):
            return "gets to the function's caller"
        held += [each for each in owners[1:] if each.is_object and not isinstance(each, Network)]
        if any(each in self._reach.last_escape for each in held):
            return "is passed to code that was not followed"
        if any(map(_is_from_elsewhere, owners)):
            return "belongs to an object that was made elsewhere"
        return "is read outside its class" if self._is_read_outside(keep) else ""

    def _is_read_outside(self, keep: Keep) -> bool:
        instance = self._run.instance
        if not (instance and instance.cls and (name := keep.attribute_of(instance))):
            return False
        readers = self._project.readers(name, instance.cls.scope)
        return self._project.is_common(name) or any(each not in self._run.afterwards for each in readers)


def _is_used_as_tensor(value: Value) -> bool:
    return isinstance(value, Tensor) or value.is_tensor or value.has_role(Role.TENSOR)


def _is_a_step(frame: Frame) -> bool:
    """Its own file takes it for one: it trains, or a framework or a module calls it."""
    owner, name = frame.receiver, frame.scope.name
    bases = owner.ancestry.external if isinstance(owner, Instance) else []
    if find_hook(bases, name) or (isinstance(owner, Network) and name == "forward"):
        return True
    return not frame.scope.uses.called.isdisjoint(BACKWARD_METHODS)


def _retains(backward: Backward) -> bool:
    given = backward.arguments
    if backward.fills_grad and (len(given.positional) > 1 or given.double_starred):
        return True
    flags = filter(None, map(given.keywords.get, ("retain_graph", "create_graph")))
    return any(type(each) is not Const or each.value for each in flags)


def _extends_graph(backward: Backward, loop: Loop) -> bool:
    is_differentiable = constant(backward.arguments.keywords.get("create_graph")) is True
    return is_differentiable and not backward.fills_grad and loop.spans(backward.site.time)


def _is_repeated(backward: Backward, loop: Loop) -> bool:
    return backward.fills_grad and loop.goes_on_after(backward.site.time)


def _is_never_cut(keep: Keep, backward: Backward) -> bool:
    """Each round's backward pass runs into the graph of all the earlier ones."""
    if not _is_repeated(backward, keep.loop):
        return False
    if keep.addition:
        return bool(keep.in_place) and keep.module is not None
    return not _is_cut(keep)


def _is_cut(keep: Keep) -> bool:
    """Some rounds detach what is carried, or start it afresh."""

    def made_from(value: Value) -> tuple[Value, ...] | list[Value]:
        is_output = isinstance(value, Result) and isinstance(value.call.callee, Network)
        if is_output or value.born <= keep.loop.start:
            return ()
        return value.members() if isinstance(value, Container) else value.parents

    for key, others in keep.resets:
        is_detached = any(each in keep.chain for each in islice(reachable(others, made_from), _NEAR))
        if is_detached or _holds_now_and_then(key, keep):
            return True
    return False


def _holds_now_and_then(condition: Hashable, keep: Keep) -> bool:
    """It is neither a setting, nor a test for the first round."""
    match condition:
        case (_, Value() as tested, *_) | (Value() as tested) if not picks_first_round(condition):
            return tested.subject.born >= keep.loop.start
    return False


def _blamed(keep: Keep, sources: list[Value]) -> Site:
    made = max(each.born for each in sources)
    for site in keep.site.stack():
        frame = site.frame
        is_own_state = keep.module is not None and frame.receiver is keep.module
        is_a_layer = site.context.depth and (is_own_state or frame.scope.name == "forward")
        if frame.start <= made or frame.is_hook or is_a_layer or frame.caller is None:
            break
    return site


def _origin(source: Value, blamed: Site, assumption: str) -> Mark:
    """The outermost call of a module, rather than its last layer."""
    if isinstance(source, Input):
        is_near = source.site.frame.scope.module is blamed.frame.scope.module
        return mark(source.site if is_near else blamed, assumption or "the graph arrives here")
    # The call of a module counts as inside it.
    inside = [each for each in source.site.stack() if each.context.depth > blamed.context.depth]
    return mark(inside[-1] if inside else source.site, "the graph is made here", assumption)


def _may_be_an_output(result: Result, loop: Loop) -> bool:
    """It is computed from this round's data, by something that a caller supplies."""
    call = result.call
    if not isinstance(call.callee, Input | Member):
        return False
    if call.receiver and not isinstance(call.receiver.subject, Input | Member):
        return False
    given = [*call.arguments.positional, *filter(None, [call.arguments.double_starred])]
    return any(each.born > loop.start and not (isinstance(each, Plain) or each.is_object) for each in given)


def _is_from_elsewhere(owner: Value) -> bool:
    match owner:
        case Input():
            return owner.is_parameter
        case Member():
            return False
    return not _is_made_here(owner)


def _is_made_here(value: Value) -> bool:
    if isinstance(value, Choice | Carried):
        return all(map(_is_made_here, leaves(value.entry if isinstance(value, Carried) else value)))
    return value.is_object or value.is_tensor
