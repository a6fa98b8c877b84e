"""Makes a timeline from the rows that the watcher has sent, and finds out what each block is."""

from __future__ import annotations

import json
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import starmap
from operator import attrgetter

from torchmemlint.measure.advice.banks import hold_banks_fixed
from torchmemlint.measure.advice.course import Course, elements
from torchmemlint.measure.advice.timeline import Block, Timeline
from torchmemlint.runtime.watch.peak.timeline import DOUBTFUL, LASTING, SCALES, Call, Life, Made, Sighting

# These take no memory, and have a weight's size.
_VIEWS_OF_WEIGHTS = ("T",)
# CUDA's allocator rounds sizes up to a multiple of this.
_GRAIN = 512
# Fewer blocks of one size may match a batch's rows by chance.
_FEWEST_SAMPLES = 8


def read_timeline(text: str, until: int | None, is_last: bool = False) -> Timeline:
    """Up to the end of its last whole pass, or else to where the program failed."""
    rows = json.loads(text)
    course = Course(rows, until)
    lives = sorted(
        (it for it in starmap(Life, rows["lives"]) if it.born < course.ended), key=lambda life: life.born
    )
    timeline = Timeline(course, [_block(life, course) for life in lives], is_last)
    by_address = defaultdict(list)
    for life, block in zip(lives, timeline.blocks, strict=True):
        by_address[life.address].append(block)
    for made in starmap(Made, rows["made"]):
        if made.time < course.ended and (taken := _alive_at(made.time, by_address[made.address])):
            taken.made_as = tuple(made.shape), made.dtype
    sightings = [it for it in starmap(Sighting, rows["sightings"]) if it.time < course.ended]
    _identify(timeline, by_address, sightings)
    _add_hidden_savers(timeline)
    _match_to_nodes(timeline)
    course.training_sites |= set(_sites_on_the_training_batch(timeline))
    _place_in_the_model(timeline, lives)
    _scale_what_builds_a_batch(timeline, lives)
    _scale_samples(timeline)
    hold_banks_fixed(timeline)
    return timeline


def _block(life: Life, course: Course) -> Block:
    lines = course.lines
    block = Block(life.size, life.born, math.inf if life.died is None else life.died, life.role)
    block.is_cast_weight, block.bound_at, block.read = life.is_cast_weight, life.bound_at, life.read
    line = bisect_right(lines, life.born, key=lambda pair: pair[0])
    block.at = life.at if not line or lines[line - 1][1] is None else lines[line - 1][1]
    if life.born >= 0 and block.role not in LASTING:
        stage = course.stages[course.stage_at(life.born)].name
        # What a checkpoint recomputes is a forward pass too.
        is_in_a_call = course.call_at(life.born) is not None
        block.role = "forward" if is_in_a_call else life.role if stage == "between" else stage
        if block.role == "optimizer" and course.is_in_a_closure(course.stage_at(life.born)):
            block.role = "between"
    return block


def _alive_at(time: int, blocks: list[Block]) -> Block | None:
    """Among those of one address."""
    index = bisect_right(blocks, time, key=attrgetter("born"))
    return blocks[index - 1] if index and blocks[index - 1].died >= time else None


def _identify(timeline: Timeline, by_address: dict[int, list[Block]], sightings: list[Sighting]) -> None:
    course = timeline.course
    for seen in sightings:
        if not (block := _alive_at(seen.time, by_address[seen.address])):
            continue
        block.is_seen, block.dtype = True, block.dtype or seen.dtype
        block.shape = block.shape or (tuple(seen.shape) if seen.shape else None)
        block.node = seen.node if block.node is None else block.node
        match seen.relation:
            case "input":
                block.input_of += (seen.subject,)
            case "output":
                block.output_of += (seen.subject,)
            case "saved":
                block.savers += (seen.subject,)
            case "weight":
                block.role, block.weight = "parameters", seen.address
                block.layer = seen.subject if block.layer is None else block.layer
            case "used":
                timeline.users[seen.address].append(seen.subject)
            case "gradients" | "state":
                block.role, block.weight = seen.relation, seen.subject
    for block in timeline.blocks:
        if block.role in LASTING:
            block.node = None
        # An operation in place saves a copy of its input, whose own node is in no graph.
        elif block.savers and (block.node is None or (block.born >= 0 and block.node not in course.nodes)):
            block.node = min(block.savers)


def _add_hidden_savers(timeline: Timeline) -> None:
    """An operation in place on a view is wrapped in a node that does not show what it saves: its result."""
    nodes = timeline.course.nodes
    wrappers = {
        it.inputs[0]: it.number for it in nodes.values() if it.operation == "CopySlices" and it.inputs
    }
    for block in timeline.blocks:
        if block.savers and block.node in nodes and block.role == "forward":
            maker = nodes[block.node or 0]
            bases = maker.number, *(maker.inputs if maker.operation == "View" else ())
            block.savers += tuple(wrappers[base] for base in bases if base in wrappers)


def _match_to_nodes(timeline: Timeline) -> None:
    """A block that was never seen is taken for the result or gradient of the nearest node of its size."""
    course, by_size = timeline.course, defaultdict(list)
    for node in course.nodes.values():
        if node.inputs or node.operation not in _VIEWS_OF_WEIGHTS:
            by_size[_grains(elements(node) * node.width)].append(node.number)
    # A result that leads to no loss gets no gradient.
    learning = {size: [it for it in numbers if it in course.backward_of] for size, numbers in by_size.items()}
    progress = {stage: sorted((time, node) for node, time in it) for stage, it in timeline.releases.items()}
    for block in timeline.blocks:
        if block.node is not None or block.born < 0 or block.role not in ("forward", "backward"):
            continue
        numbers = (by_size if block.role == "forward" else learning).get(_grains(block.size), [])
        if block.role == "forward":
            first, end = course.nodes_around(block.born)
            numbers = numbers[bisect_left(numbers, first) : bisect_left(numbers, end)][:1]
        else:
            stage = course.stage_at(block.born)
            done = progress.get(stage, [])
            index = bisect_left(done, (block.born,))
            end = done[index - 1][1] if index else max(course.stages[stage].roots, default=0) + 1
            numbers = numbers[: bisect_left(numbers, end)][-1:]
        for number in numbers:
            node = course.nodes[number]
            block.node, block.dtype = number, block.dtype or node.dtype
            block.shape = block.shape or tuple(node.shape)


def _grains(size: float) -> int:
    return math.ceil(size / _GRAIN)


def _sites_on_the_training_batch(timeline: Timeline) -> Iterator[object]:
    """A call that learns nothing is still a part of the step if it takes the step's batch."""
    course = timeline.course
    for block in timeline.batches:
        calls = [course.calls[it] for it in block.input_of if course.calls[it].outer is None]
        rows = {call.batch_size for call in calls if course.learns(call)}
        # Slices of one data set are not one batch.
        for call in calls if block.shape and block.role not in LASTING else ():
            is_shared = call.batch_size in rows and call.batch_size in (block.shape or ())
            # A fixed input outlives the step, and a validation that has no loader calls again and again.
            is_alone = call.follows_training and sum(it.site == call.site for it in course.outermost) == 1
            if is_shared or (is_alone and block.died < course.ended and course.backward_of):
                yield call.site


def _scale_what_builds_a_batch(timeline: Timeline, lives: list[Life]) -> None:
    """What a batch's line makes between two steps grows with it, if it has a part for each sample."""
    course = timeline.course
    made = (it for it in timeline.batches if it.scales and it.born > 0 and it.at is not None)
    batches = {it.at: it for it in made if course.stages[course.stage_at(it.born)].name != "forward"}
    for life, block in zip(lives, timeline.blocks, strict=True):
        if life.scaling == DOUBTFUL and block.role == "between" and (batch := batches.get(block.at)):
            rows = course.calls[batch.input_of[0]].batch_size
            if rows and not block.size % rows and not timeline.outlasts_its_batch(block):
                block.scales, block.is_trainings = True, batch.is_trainings


def _scale_samples(timeline: Timeline) -> None:
    """A data set makes the same blocks for each sample of the next call, and they go once they are joined."""
    course, calls, alike = timeline.course, timeline.course.outermost, defaultdict(list)
    ends = [*(call.began for call in calls), math.inf]
    for block in timeline.blocks:
        index = bisect_right(ends, block.born)
        if (
            index
            and block.layer is None
            and block.role in ("between", "forward")
            and block.died < ends[index]
        ):
            alike[index, block.at, block.size].append(block)
    takers: dict[tuple[float, int], Call] = {}
    for (index, _, size), blocks in alike.items():
        # The timeline ends before the call that takes its last batch, which is like an earlier one.
        call = calls[index] if index < len(calls) else takers.get((size, len(blocks)))
        if call and (rows := call.batch_size or 0) >= _FEWEST_SAMPLES and not len(blocks) % rows:
            takers[size, len(blocks)] = call
            for block in blocks:
                block.scales, block.is_trainings = True, call.site in course.training_sites


def _place_in_the_model(timeline: Timeline, lives: list[Life]) -> None:
    course = timeline.course
    weights = {block.weight: block.layer for block in timeline.blocks if block.role == "parameters"}
    for life, block in zip(lives, timeline.blocks, strict=True):
        if block.role in LASTING:
            block.layer = weights.get(block.weight) if block.weight else None
            continue
        is_gradient = block.role == "backward" and block.node is not None
        call = course.call_of(block.node or 0) if is_gradient else course.call_at(block.born)
        block.layer = None if call is None else course.calls[call].layer
        block.scales = life.scaling == SCALES or (life.scaling == DOUBTFUL and block.node is not None)
        if course.outermost and block.role != "backward":
            outermost = course.outermost_at(timeline.wanted_at(block)) or course.outermost[0]
            block.is_trainings = outermost.site in course.training_sites
