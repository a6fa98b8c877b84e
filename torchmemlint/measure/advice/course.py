"""What the program was doing at each moment of a timeline: its stages, its modules' calls and its graph."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import pairwise, starmap
from operator import attrgetter
from typing import Any

from torchmemlint.measure.watch.places import place
from torchmemlint.measure.watch.results import Place
from torchmemlint.runtime.watch.peak.timeline import Call, Layer, Loading, Node, Operation, Optimizer, Stage

Rows = dict[str, Any]

# Operations, by the names of their nodes. A view keeps its input's numbers, and a reshape their order too.
RESHAPES = ("View", "UnsafeView", "ReshapeAlias")
VIEWS = (*RESHAPES, "Expand", "Slice", "Squeeze", "Unsqueeze", "Clone", "Alias")
TRANSPOSES = ("Permute", "Transpose")
PRODUCTS = ("Mm", "Addmm")
DISTANCES = ("Cdist", "EuclideanDist")
# On a real GPU, and on the simulated one.
RECURRENT = ("CudnnRnn", "_Layer")


def elements(node: Node) -> int:
    return math.prod(node.shape)


def follow(start: Node, neighbours: Callable[[Node], list[Node]], ends: tuple[str, ...]) -> list[Node]:
    """The nodes from `start` to one of `ends`, if none in between makes less than `start` does."""
    chain = [start]
    while True:
        near = neighbours(chain[-1])
        if end := next((node for node in near if node.operation in ends), None):
            return [*chain, end]
        if not (large := [node for node in near if elements(node) >= elements(start)]):
            return []
        chain.append(large[0])


def reached(starts: Iterable[Node], onward: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """These and all that they lead to, each once."""
    pending, seen = list(starts), set()
    while pending:
        if (node := pending.pop()).number not in seen:
            seen.add(node.number)
            yield node
            pending += onward(node)


def _call(row: list[Any]) -> Call:
    """JSON has no tuples, and a call is used as a key."""
    call = Call(*row)
    return call._replace(callers=tuple(call.callers))


class Course:
    def __init__(self, rows: Rows, until: int | None) -> None:
        self.has_failed = until is None
        self.ended: int = until or rows["ended"]
        self.layers = [Layer(*row) for row in rows["layers"]]
        self.calls = [call for call in map(_call, rows["calls"]) if call.began < self.ended]
        self.stages = [stage for stage in starmap(Stage, rows["stages"]) if stage.began < self.ended]
        self.optimizers = [Optimizer(*row) for row in rows["optimizers"]]
        self.operations = [Operation(*row) for row in rows["operations"]]
        self.loading = Loading(*rows["loading"]) if rows["loading"] else None
        # Oldest first, so each comes after those that made its inputs.
        self.nodes = {row[0]: Node(*row) for row in sorted(rows["nodes"])}
        self.places = list(map(place, rows["places"]))
        # When each traced line began, and its place.
        self.lines: list[list[Any]] = rows["lines"]
        self.has_autocast: bool = rows["has_autocast"]
        # Whether it makes the backward passes and the optimizers' steps.
        self.has_accelerate: bool = rows["has_accelerate"]
        self.has_bfloat16: bool = rows["has_bfloat16"]
        self.has_activation_checkpointing: bool = rows["has_activation_checkpointing"]
        self._stage_times = [stage.began for stage in self.stages]
        # From each of these moments on: the innermost call, and the number of the next node.
        self._turns = sorted(self._all_turns(), key=lambda turn: turn[0])
        self._turn_times = [time for time, _, _ in self._turns]
        self._by_node = sorted(self._turns, key=lambda turn: turn[2])
        self._turn_nodes = [node for _, _, node in self._by_node]

    def _all_turns(self) -> Iterator[tuple[int, int | None, int]]:
        yield 0, None, -1
        for index, call in enumerate(self.calls):
            yield call.began, index, call.first_node
            yield call.ended, call.outer, call.end_node

    def place(self, number: int | None) -> Place | None:
        return None if number is None else self.places[number]

    def stretches_on(self, places: set[int | None]) -> list[int]:
        """Each time that the program left one of these lines, as far as it was traced."""
        return [end for (_, at), (end, _) in pairwise(self.lines) if at is not None and at in places]

    def stage_at(self, time: float) -> int:
        return max(bisect_right(self._stage_times, time) - 1, 0)

    def end_of(self, stage: int) -> int:
        return self._stage_times[stage + 1] if stage + 1 < len(self.stages) else self.ended

    def call_at(self, time: float) -> int | None:
        return self._turns[max(bisect_right(self._turn_times, time) - 1, 0)][1]

    def operation_at(self, time: float) -> str | None:
        index = bisect_right(self.operations, time, key=attrgetter("began"))
        return self.operations[index - 1].name if index and time <= self.operations[index - 1].ended else None

    def nodes_around(self, time: float) -> tuple[int, float]:
        """The range of the nodes that were made between the calls' nearest beginnings or ends."""
        index = max(bisect_right(self._turn_times, time), 1)
        return self._turns[index - 1][2], self._turns[index][2] if index < len(self._turns) else math.inf

    def call_of(self, node: int) -> int | None:
        return self._by_node[bisect_right(self._turn_nodes, node) - 1][1]

    def made_by(self, node: int) -> float:
        """A time by which the node's operation had run."""
        index = bisect_right(self._turn_nodes, node)
        time = self._by_node[index][0] if index < len(self._by_node) else self.ended
        if node not in self.backward_of or self.is_recomputed(node):
            return time
        later = (stage.began for stage in self.stages if stage.roots and max(stage.roots) >= node)
        return min(time, next(later, time))

    def is_recomputed(self, node: int) -> bool:
        call = self.call_of(node)
        return call is not None and self.is_in_backward(self.calls[call].began)

    def is_in_backward(self, time: float) -> bool:
        return self.stages[self.stage_at(time)].name == "backward"

    def numbered(self, numbers: Iterable[int]) -> list[Node]:
        return [self.nodes[number] for number in numbers if number in self.nodes]

    def inputs_of(self, node: Node) -> list[Node]:
        return self.numbered(node.inputs)

    def consumers_of(self, node: Node) -> list[Node]:
        return self.numbered(self.consumers.get(node.number, ()))

    def is_in_a_closure(self, stage: int) -> bool:
        """Lightning's forward and backward passes come inside the optimizer's step, before its own work."""
        return any(it.name in ("forward", "backward") for it in self.stages[stage + 1 : stage + 2])

    @cached_property
    def consumers(self) -> dict[int, list[int]]:
        found = defaultdict(list)
        for node in self.nodes.values():
            for source in node.inputs:
                found[source].append(node.number)
        return dict(found)

    @cached_property
    def backward_of(self) -> dict[int, int]:
        """The stage of the last backward pass through each node. Earlier ones had to retain the graph."""
        found: dict[int, int] = {}
        for index, stage in reversed(list(enumerate(self.stages))):
            pending = list(stage.roots)
            while pending:
                if (number := pending.pop()) in self.nodes and number not in found:
                    found[number] = index
                    pending += self.nodes[number].inputs
        for number in self.nodes.keys() - found.keys():
            if (call := self.call_of(number)) is not None and self.is_recomputed(number):
                found[number] = self.stage_at(self.calls[call].began)
        return found

    @cached_property
    def _backpropagated(self) -> list[int]:
        return sorted(self.backward_of)

    def backpropagated(self, call: Call) -> list[int]:
        """Those of its nodes that a backward pass went through."""
        nodes = self._backpropagated
        return nodes[bisect_left(nodes, call.first_node) : bisect_left(nodes, call.end_node)]

    def at_an_even_pace(self, node: int) -> float:
        """When its backward pass came to it, for one that retains the graph and so shows no progress."""
        stage = self.backward_of[node]
        share_left = bisect_left(self._backpropagated, node) / len(self._backpropagated)
        return self.end_of(stage) - (self.end_of(stage) - self.stages[stage].began) * share_left

    def learns(self, call: Call) -> bool:
        """Or would have, if memory had not run out before the backward pass."""
        return bool(self.backpropagated(call)) or (self.has_failed and call.makes_a_graph)

    @cached_property
    def outermost(self) -> list[Call]:
        return [call for call in self.calls if call.outer is None and not self.is_in_backward(call.began)]

    @cached_property
    def last_pass_began(self) -> float:
        times = defaultdict(list)
        for call in self.outermost:
            times[call.site].append(call.began)
        return min((it[-1] for it in times.values() if len(it) > 1), default=-math.inf)

    @cached_property
    def training_sites(self) -> set[object]:
        """The calls that belong to a training step. A teacher's does, since it comes again after each one."""
        backwards = [stage.began for stage in self.stages if stage.name == "backward"]
        passes = {(it.site, bisect_right(backwards, it.began)) for it in self.outermost}
        counts = Counter(site for site, _ in passes)
        learning: set[object] = {it.site for it in self.outermost if self.backpropagated(it)}
        if self.has_failed and not (backwards or self.optimizers):
            # The first backward pass was still to come.
            learning = {it.site for it in self.outermost if it.makes_a_graph}
        batches = defaultdict(set)
        for call in self.outermost:
            if call.site in learning:
                batches[call.layer].add(call.batch_size)
        # So does a validation, but that gives the model that learns a batch of another size.
        alike = {it.site for it in self.outermost if it.batch_size in batches.get(it.layer, {it.batch_size})}
        return learning | {site for site in alike if counts[site] > 1}

    @property
    def training_calls(self) -> list[Call]:
        return [call for call in self.outermost if call.site in self.training_sites]

    @cached_property
    def framework(self) -> str | None:
        """That of its training, if it has any."""
        calls = [it for it in self.outermost if self.learns(it)] or self.outermost
        found = next((call.framework for call in calls if call.framework), None)
        return found or ("Accelerate" if self.has_accelerate else None)

    def outermost_at(self, time: float) -> Call | None:
        """The last to have begun."""
        index = bisect_right(self.outermost, time, key=attrgetter("began"))
        return self.outermost[index - 1] if index else None

    def within(self, calls: Iterable[Call]) -> Iterator[Call]:
        """These, and all that they make."""
        wanted, found = set(calls), set()
        for index, call in enumerate(self.calls):
            if call in wanted or call.outer in found:
                found.add(index)
                yield call

    def with_state(self, calls: Iterable[Call]) -> list[str]:
        """The classes in these calls that keep changing their buffers. A cache is filled only once."""
        last = {call.layer: call for call in self.within(calls)}
        return [self.layers[layer].name_of_class for layer, call in last.items() if call.updates_buffers]

    def own_line(self, call: Call, others: Iterable[Call] = ()) -> int | None:
        """The user's nearest line that leads to a call, and if possible to none of the others."""
        shared = {line for other in others for line in other.callers}
        lines = [line for line in call.callers if line not in shared]
        return (*lines, *call.callers, call.at)[0]

    def paths(self, fold: bool) -> list[str]:
        """Of each layer. With `fold`, those of one class in one list have the same."""
        alike = Counter((layer.parent, layer.name_of_class) for layer in self.layers)
        found: list[str] = []
        for layer in self.layers:
            is_folded = fold and layer.label.startswith("[") and alike[layer.parent, layer.name_of_class] > 1
            start = "" if layer.parent is None else found[layer.parent]
            found.append(start + ("[*]" if is_folded else layer.label))
        return found

    def expression(self, layer: int) -> str:
        """Its path as code."""
        model, *parts = (self.layers[it] for it in self.lineage(layer))
        return ("self" if model.is_self else model.label) + "".join(part.label for part in parts)

    def lineage(self, layer: int) -> list[int]:
        """From its model down to itself."""
        parent = self.layers[layer].parent
        return [layer] if parent is None else [*self.lineage(parent), layer]

    def has_layer(self, base: str) -> bool:
        return any(base in self.layers[call.layer].bases for call in self.calls)
