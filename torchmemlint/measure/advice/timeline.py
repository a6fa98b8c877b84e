"""A step or two as blocks of memory, each with its life and what it was for."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from operator import attrgetter, itemgetter
from typing import Any

from torchmemlint.measure.advice.course import Course, elements
from torchmemlint.measure.watch.results import Place
from torchmemlint.runtime.watch.peak.timeline import Call


@dataclass(slots=True)
class Block:
    size: float
    born: float
    died: float
    # One of `LASTING`; "other"; "piled up" over many steps; or the stage that made it.
    role: str
    # Whether it grows with the batch, and whether that is the training step's.
    scales: bool = False
    is_trainings: bool = True
    # It would be taken to, but is made from an input that is the same whatever the batch.
    is_of_a_bank: bool = False
    layer: int | None = None
    at: int | None = None
    # The node that made it, or whose result it is the gradient of, and those that saved it.
    node: int | None = None
    savers: tuple[int, ...] = ()
    # The calls that took it and that returned it.
    input_of: tuple[int, ...] = ()
    output_of: tuple[int, ...] = ()
    # The address of the weight that it is, or belongs to.
    weight: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    # The shape and type that a simulated GPU gave it. Only for show, so advice is the same on any device.
    made_as: tuple[tuple[int, ...], str] | None = None
    # Whether the tensor was seen, and not only matched to a node by its size and its turn.
    is_seen: bool = False
    is_cast_weight: bool = False
    bound_at: tuple[int | None, ...] = ()
    read: float | None = None

    def but(self, **changes: Any) -> Block:
        """As `dataclasses.replace`, which is ten times slower."""
        block = Block(*_FIELDS(self))
        for name, value in changes.items():
            setattr(block, name, value)
        return block


_FIELDS = attrgetter(*Block.__slots__)


def totals(blocks: Iterable[Block]) -> list[tuple[float, float]]:
    """The bytes that are alive from each moment on."""
    changes: dict[float, float] = defaultdict(float)
    for block in blocks:
        if block.born < block.died:
            changes[block.born] += block.size
            changes[block.died] -= block.size
    times = sorted(changes)
    return list(zip(times, accumulate(changes[time] for time in times), strict=True))


def peak_of(blocks: Iterable[Block]) -> float:
    return max((total for _, total in totals(blocks)), default=0)


@dataclass
class Timeline:
    course: Course
    blocks: list[Block]
    # Whether no backward pass came after it.
    is_last: bool
    # The nodes that use each weight which learns.
    users: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    # The calls whose inputs are the same whatever the batch, and the nodes that come from those alone.
    bank_calls: set[Call] = field(default_factory=set)
    bank_nodes: set[int] = field(default_factory=set)

    def alive_at(self, time: float) -> list[Block]:
        return [block for block in self.blocks if block.born <= time < block.died]

    def highest(self, phase: str | None) -> tuple[float, float]:
        """The most bytes in a phase, and when."""
        course = self.course
        moments = ((total, time) for time, total in totals(self.blocks) if 0 <= time < math.inf)
        during = (it for it in moments if phase in (None, course.stages[course.stage_at(it[1])].phase))
        return max(during, default=(0, 0))

    @cached_property
    def batches(self) -> list[Block]:
        """What the program has given to its models."""
        return [it for it in self.blocks if it.input_of and self.course.calls[it.input_of[0]].outer is None]

    @property
    def calls_on_the_batch(self) -> list[Call]:
        """The outermost ones of training."""
        return [it for it in self.course.training_calls if it.batch_size and it not in self.bank_calls]

    @cached_property
    def uses_of_weights(self) -> Counter[int]:
        """How many of its inputs each node takes straight from a weight."""
        return Counter(node for nodes in self.users.values() for node in nodes)

    @cached_property
    def releases(self) -> dict[int, list[tuple[int, float]]]:
        """How far each backward pass has come: the nodes that let go of a block, and when."""
        found = defaultdict(list)
        for block in self.blocks:
            if block.savers and self.course.is_in_backward(block.died) and block.died < self.course.ended:
                found[self.course.stage_at(block.died)].append((min(block.savers), block.died))
        return {stage: sorted(pairs) for stage, pairs in found.items()}

    def undone(self, node: int) -> float | None:
        """When a backward pass had gone through a node, if one did."""
        if (stage := self.course.backward_of.get(node)) is None:
            return None
        if not (pairs := self.releases.get(stage)):
            return self.course.at_an_even_pace(node)
        index = bisect_right(pairs, (node, math.inf))
        return pairs[index - 1][1] if index else self.course.end_of(stage)

    def reached(self, node: int) -> float:
        """When a backward pass came to it: at the lull between the last sign of a later node and its own."""
        stage = self.course.backward_of[node]
        if not self.releases.get(stage):
            return self.course.at_an_even_pace(node) - 1
        signs = (*self.releases[stage], *self._gradients_made[stage])
        start = max((time for other, time in signs if other > node), default=self.course.stages[stage].began)
        end = min((time for other, time in signs if other <= node and time > start), default=start)
        between = self._totals[bisect_left(self._totals, (start,)) : bisect_left(self._totals, (end,))]
        # The last rise is the node's own work, and what is freed after that is no lull.
        rises = (index for index in range(1, len(between)) if between[index][1] > between[index - 1][1])
        return min(between[: max(rises, default=0)], key=itemgetter(1), default=(start,))[0]

    @cached_property
    def _totals(self) -> list[tuple[float, float]]:
        return totals(self.blocks)

    @cached_property
    def _gradients_made(self) -> dict[int, list[tuple[int, float]]]:
        """For each backward pass, the nodes that made a weight's gradient, and when."""
        found = defaultdict(list)
        for block in self.blocks:
            stage = self.course.stage_at(block.born)
            users = self.users.get(block.weight or 0, ()) if block.role == "gradients" else ()
            if here := [node for node in users if self.course.backward_of.get(node) == stage]:
                found[stage].append((min(here), block.born))
        return found

    @property
    def awaits_its_backward(self) -> bool:
        """Whether it ends while calls are still adding to one graph, and so is only a part of a step."""
        calls = self.course.outermost
        saved = [it for it in self.blocks if it.savers and it.role == "forward" and it.born >= 0]
        is_kept = bool(saved) and all(block.died > self.course.ended for block in saved)
        return is_kept and _has_repeats({*calls}) and not (self.course.backward_of or self.is_last)

    def results(self) -> list[Block]:
        """What one line makes again and again, and is still alive at the end. So it piles up."""
        kept = [it for it in self.blocks if it.born > 0 and it.died > self.course.ended and it.scales]
        calls = defaultdict(set)
        for block in kept:
            calls[block.at, block.layer].add(self.course.outermost_at(block.born))
        return [block for block in kept if _has_repeats(calls[block.at, block.layer]) and not block.savers]

    def outlasts_its_batch(self, block: Block) -> bool:
        """Whether it was made before the last pass, and is still alive after it."""
        return block.died > self.course.ended and self.wanted_at(block) < self.course.last_pass_began

    def left_behind(self, blocks: Iterable[Block]) -> float:
        """The bytes that its earlier passes have made and not freed."""
        return sum(it.size for it in blocks if it.born > 0 and it.scales and self.outlasts_its_batch(it))

    def wanted_at(self, block: Block) -> float:
        """A batch is made before the call that it is for."""
        return self.course.calls[block.input_of[0]].began if block.input_of else block.born

    def is_returned(self, block: Block) -> bool:
        """By the whole model, to the program."""
        return any(self.course.calls[call].outer is None for call in block.output_of)

    def is_of_its_node(self, block: Block) -> bool:
        """And not something smaller that the node has saved, such as an input."""
        is_made = block.role in ("forward", "backward") and block.node in self.course.nodes
        return is_made and block.size >= elements(self.course.nodes[block.node or 0])

    def lines_of(self, groups: Iterable[Iterable[int]]) -> list[Place]:
        """For each group of nodes, the line that made the largest block saved of it. Largest first."""
        group_of = {node: index for index, nodes in enumerate(groups) for node in nodes}
        made = (it for it in self.blocks if it.node in group_of and it.role == "forward" and it.savers)
        lines: dict[int, int | None] = {}
        for block in sorted(made, key=lambda block: -block.size):
            lines.setdefault(group_of[block.node or 0], block.at)
        return list(filter(None, (self.course.place(at) for at in dict.fromkeys(lines.values()))))

    def unsaved(self, block: Block) -> Block:
        """As it would be if no graph kept it: gone with the last operation or call that takes it."""
        course = self.course
        if block.role != "forward" or (self.is_returned(block) and not course.is_in_backward(block.died)):
            return block.but(savers=())
        return block.but(died=min(block.died, self.last_use(block)), savers=())

    def last_use(self, block: Block) -> float:
        """In the forward pass, as far as the graph and the calls show."""
        course = self.course
        readers = (*block.savers, *(() if block.node is None else course.consumers.get(block.node, ())))
        times = [*map(course.made_by, readers), *(course.calls[call].ended for call in block.input_of)]
        return max([block.born + 1, *times])


def _has_repeats(calls: set[Call | None]) -> bool:
    sites = [(call.layer, call.at) for call in calls if call]
    return len(set(sites)) < len(sites)
