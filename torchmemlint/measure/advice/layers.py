"""Remedies for a model's repeated layers: recomputing them, and freezing them."""

from __future__ import annotations

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial

from torchmemlint.measure.advice.changes import OF_TRANSFORMERS, Change, Run, listed
from torchmemlint.measure.advice.course import Course, reached
from torchmemlint.measure.advice.timeline import Block, Timeline, peak_of
from torchmemlint.runtime.watch.peak.timeline import Call

_OF_PEFT = "peft.peft_model.PeftModel"
_WITH_A_SWITCH = "transformers.modeling_layers.GradientCheckpointingLayer"
# Stages, their blocks, and the parts of those.
_LEVELS = 3
# A class of layer that saves less than this share of what all do is not worth naming.
_LEAST_SHARE = 0.03
_AS_GOOD = 1.05
# For a model of Transformers, and for its Trainer.
_SWITCHES = "activation_checkpointing_enable()", "`activation_checkpointing=True`"
_OLDER_SWITCHES = (
    'gradient_checkpointing_enable({"use_reentrant": False})',
    '`gradient_checkpointing=True, gradient_checkpointing_kwargs={"use_reentrant": False}`',
)
_AT_THE_CALL = "call each as `torch.utils.checkpoint.checkpoint(layer, *inputs, use_reentrant=False)`"
_FROM_OUTSIDE = (
    "for each, set `layer.forward = "
    "functools.partial(torch.utils.checkpoint.checkpoint, layer.forward, use_reentrant=False)`"
)


def checkpointing(run: Run) -> Iterator[Change]:
    timeline = run.training
    if not timeline or any(timeline.course.is_in_backward(call.began) for call in timeline.course.calls):
        return
    course, paths = timeline.course, timeline.course.paths(fold=False)

    # An evaluation with a higher peak would make all choices look alike.
    blocks = [block for block in timeline.blocks if block.is_trainings]

    def peak_with(calls: list[Call]) -> float:
        return peak_of(_recomputed({paths[call.layer] for call in calls}, timeline, blocks))

    built_in = [call for call in course.calls if call.makes_a_graph and _has_a_switch(call, course)]
    levels = (_weighty(level, timeline) for level in _repeated(course))
    peaks = [] if built_in else [(peak_with(level), level) for level in levels]
    # Coarser layers are fewer to change, and more often of the user's own classes.
    good = (level for peak, level in peaks if peak <= min(it for it, _ in peaks) * _AS_GOOD)
    if not (calls := built_in or next(good, [])):
        return
    setting, at = _FROM_OUTSIDE, None
    if built_in:
        setting = _how_to_switch_on(run, built_in, course)
    elif len({call.at for call in calls}) == 1 and _is_called_by_the_user(calls[0], course):
        setting, at = _AT_THE_CALL, course.place(calls[0].at)
    caching = ([it for it in course.lineage(call.layer) if course.layers[it].uses_cache] for call in calls)
    if not built_in and (models := [found[0] for found in caching if found]):
        # A layer that ran twice would add its keys to the cache twice.
        setting += ", and set " + listed(f"{course.expression(it)}.config.use_cache = False" for it in models)
    updating = course.with_state(calls)
    yield Change(
        "checkpointing",
        f"activation checkpointing of {_by_class({call.layer for call in calls}, course)}",
        setting,
        partial(_recomputed, {paths[call.layer] for call in calls}),
        "slightly" if updating else "no",
        "their forward pass runs twice"
        + f", and so updates the buffers of {listed(updating)} twice" * bool(updating),
        at,
    )


def freezing(run: Run) -> Iterator[Change]:
    timeline = run.training
    if not timeline or not (layers := _trained_layers(timeline)):
        return
    course, half = timeline.course, len(layers) // 2
    earlier = _nodes_before(layers[half], course)
    # Layers that work side by side, as heads do, have no earlier half.
    if any(earlier.isdisjoint(range(call.first_node, call.end_node)) for call in layers[:half]):
        return
    # They may be a generator and its critic, of which the first would have nothing left to learn.
    if len(course.optimizers) > 1 and not all(course.layers[it.layer].label.startswith("[") for it in layers):
        return
    weights = {block.weight for block in timeline.blocks if block.role == "parameters"}
    frozen = {it for it, users in timeline.users.items() if it in weights and earlier.intersection(users)}
    yield Change(
        "freezing",
        f"freezing all that comes before {_first_of([call.layer for call in layers[half:]], course)}",
        "`requires_grad_(False)` on those layers, embeddings included, before the optimizer is made",
        partial(_frozen, frozen),
        "yes",
        "those layers learn nothing, so it suits a pretrained model",
    )


def _has_a_switch(call: Call, course: Course) -> bool:
    """That of Transformers is a method of the model, and does nothing in evaluation mode."""
    layer = course.layers[call.layer]
    return (
        _WITH_A_SWITCH in layer.bases and call.is_training and bool(_models_of_transformers([call], course))
    )


def _models_of_transformers(calls: list[Call], course: Course) -> list[int]:
    """For each call, the outermost module around it that has the methods of one."""
    found = []
    for call in calls:
        lineage = course.lineage(call.layer)
        found += [it for it in lineage if {OF_TRANSFORMERS, _OF_PEFT} & {*course.layers[it].bases}][:1]
    return list(dict.fromkeys(found))


def _how_to_switch_on(run: Run, calls: list[Call], course: Course) -> str:
    method, argument = _SWITCHES if course.has_activation_checkpointing else _OLDER_SWITCHES
    models = _models_of_transformers(calls, course)
    by_hand = listed(f"{course.expression(model)}.{method}" for model in models)
    # Trainer calls that method on the one model that it was given.
    is_trainers = len(models) == 1 and course.layers[models[0]].parent is None
    return run.worded(by_hand, argument if is_trainers else None)


def _is_called_by_the_user(call: Call, course: Course) -> bool:
    return call.outer is None or course.layers[course.calls[call.outer].layer].is_users


def _by_class(layers: set[int], course: Course) -> str:
    groups = defaultdict(list)
    for layer in sorted(layers):
        groups[course.lineage(layer)[0], course.layers[layer].name_of_class].append(layer)
    classes = defaultdict(list)
    for (_, name), group in groups.items():
        classes[_where(group, course)].append(f"`{name}`")
    return ", and ".join(f"each {' and '.join(names)} {where}" for where, names in classes.items())


def _where(layers: list[int], course: Course) -> str:
    """By their paths, if the module that has them all has others of their class that run."""
    home, name = _home(layers, course), course.layers[layers[0]].name_of_class
    paths, folded = course.paths(fold=False), course.paths(fold=True)
    others = {it.layer for it in course.calls if course.layers[it.layer].name_of_class == name} - {*layers}
    is_ambiguous = any(paths[it].startswith((f"{home}.", f"{home}[")) for it in others)
    if not is_ambiguous or not all(_is_spelled_out(paths[layer]) for layer in layers):
        return f"in `{home}`"
    return f"at {listed(folded[layer] for layer in layers)}"


def _first_of(layers: list[int], course: Course) -> str:
    """By its path, unless that has a name which the program made up, and which is therefore hidden."""
    path, name = course.paths(fold=False)[layers[0]], course.layers[layers[0]].name_of_class
    if _is_spelled_out(path):
        return f"`{path}`"
    alike = [layer for layer in layers if course.layers[layer].name_of_class == name]
    return f"the last {len(alike)} x `{name}` in `{_home(alike, course)}`"


def _home(layers: list[int], course: Course) -> str:
    """The path of the innermost module that has them all, and that a user can type."""
    paths, lineages = course.paths(fold=False), [course.lineage(layer)[:-1] for layer in layers]
    shared = [paths[it] for it in lineages[0] if all(it in lineage for lineage in lineages)]
    return next(filter(_is_spelled_out, reversed(shared)), paths[lineages[0][0]])


def _is_spelled_out(path: str) -> bool:
    return all(name.isidentifier() for name in re.sub(r"\[\d+\]", "", path).split("."))


def _repeated(course: Course) -> list[list[Call]]:
    """Ways to cut a pass into calls of layers that have parts and share their class, from the coarsest."""
    composite = {course.calls[call.outer] for call in course.calls if call.outer is not None}
    learning = {
        it.layer for it in composite if course.layers[it.layer].parent is not None and course.learns(it)
    }
    inner = {it for it in composite if it.layer in learning and it.makes_a_graph}
    counts = Counter(course.layers[layer].name_of_class for layer in learning)
    # For each call, the nearest repeated one that it is or is inside.
    nearest: dict[int | None, Call | None] = {None: None}
    inside: dict[Call | None, list[Call]] = defaultdict(list)
    for index, call in enumerate(course.calls):
        nearest[index] = nearest[call.outer]
        if call in inner and counts[course.layers[call.layer].name_of_class] > 1:
            inside[nearest[index]].append(call)
            nearest[index] = call
    levels = [inside[None]]
    while len(levels) < _LEVELS and any(inside[call] for call in levels[-1]):
        levels.append([part for call in levels[-1] for part in inside[call] or [call]])
    return [level for level in levels if len({call.layer for call in level}) > 1]


def _weighty(calls: list[Call], timeline: Timeline) -> list[Call]:
    """Those of the classes that save much."""
    layers, saved = timeline.course.layers, Counter[str]()
    for block in timeline.blocks:
        if block.savers and (call := _maker(block, calls)):
            saved[layers[call.layer].name_of_class] += round(block.size)
    least = saved.total() * _LEAST_SHARE
    return [call for call in calls if saved[layers[call.layer].name_of_class] > least]


def _maker(block: Block, calls: list[Call]) -> Call | None:
    position = bisect_right(calls, block.born, key=lambda call: call.began)
    is_inside = block.role == "forward" and position and block.born < calls[position - 1].ended
    return calls[position - 1] if is_inside else None


def _trained_layers(timeline: Timeline) -> list[Call]:
    """The first call of each repeated layer that has weights which learn, in the first model to have some."""
    course, users = timeline.course, set(timeline.uses_of_weights)
    first_calls: dict[int, Call] = {}
    for call in next(iter(_repeated(course)), []):
        if course.learns(call) and users.intersection(range(call.first_node, call.end_node)):
            first_calls.setdefault(call.layer, call)
    models = [course.lineage(layer)[0] for layer in first_calls]
    calls = [call for call, model in zip(first_calls.values(), models, strict=True) if model == models[0]]
    return calls if len(calls) > 1 else []


def _nodes_before(call: Call, course: Course) -> set[int]:
    """Those that its results depend on, and that it has not made."""
    behind = reached(course.numbered(range(call.first_node, call.end_node)), course.inputs_of)
    return {node.number for node in behind if node.number < call.first_node}


def _recomputed(paths: set[str], timeline: Timeline, blocks: list[Block]) -> list[Block]:
    """A layer keeps only its inputs. It runs again, in an instant, when the backward pass comes to it."""
    course, all_paths = timeline.course, timeline.course.paths(fold=False)
    # One that saves nothing, such as a frozen one, is not run again.
    savers = sorted({saver for block in blocks for saver in block.savers})
    calls = [
        call
        for call in course.calls
        if all_paths[call.layer] in paths
        and bisect_left(savers, call.first_node) < bisect_left(savers, call.end_node)
    ]
    spans = {call: span for call in calls if (span := _backward_through(call, timeline))}
    # When each lets go of its inputs. If no backward pass comes, that is when its graph is dropped.
    ends: dict[Call, float] = dict.fromkeys(calls, math.inf)
    changed = []
    for block in blocks:
        if call := _maker(block, calls):
            if block.savers:
                ends[call] = min(ends[call], block.died)
            if call in spans:
                changed.append(_again(block, call, spans[call][0], timeline))
                # Only what comes after the layer keeps the first one.
                if block.savers and min(block.savers) < call.end_node <= max(block.savers):
                    block = block.but(died=min(block.died, spans[call][0]))
            block = _forgotten(block, call, timeline)
        changed.append(block)
    ends.update((call, end) for call, (_, end) in spans.items())
    for index, block in enumerate(changed):
        if until := [ends[course.calls[it]] for it in block.input_of if course.calls[it] in ends]:
            changed[index] = block.but(died=max(block.died, *until))
    return changed


def _backward_through(call: Call, timeline: Timeline) -> tuple[float, float] | None:
    """From when the nodes after it have let go of what they saved, until it has done so too."""
    nodes = timeline.course.backpropagated(call)
    if nodes and (last := timeline.undone(nodes[0])):
        return timeline.reached(nodes[-1]), last
    return None


def _forgotten(block: Block, call: Call, timeline: Timeline) -> Block:
    course = timeline.course
    if not block.savers or max(block.savers) >= call.end_node:
        return block
    if block.is_cast_weight:
        # Autocast keeps it until its `with` block ends.
        return block.but(died=min(block.died, course.end_of(course.stage_at(block.born))))
    return timeline.unsaved(block)


def _again(block: Block, call: Call, start: float, timeline: Timeline) -> Block:
    def instant(time: float) -> float:
        """The whole call takes half a nanosecond, so that nothing else happens meanwhile."""
        return start + (min(time, call.ended) - call.began) / (call.ended - call.began) / 2

    inside = [saver for saver in block.savers if saver < call.end_node]
    released = timeline.undone(min(inside)) if inside else None
    died = max(released, instant(call.ended)) if released else instant(block.died)
    return block.but(born=instant(block.born), died=died, input_of=())


def _frozen(weights: set[int], timeline: Timeline, blocks: list[Block]) -> list[Block]:
    """A node is made only if a weight that learns leads to it."""
    course = timeline.course
    users = (node for weight, nodes in timeline.users.items() if weight not in weights for node in nodes)
    learning = {node.number for node in reached(course.numbered(users), course.consumers_of)}
    trained = [it for it in blocks if it.role == "parameters" and it.weight in timeline.users]
    before = Counter(block.size for block in trained)
    after = Counter(block.size for block in trained if block.weight not in weights)
    is_foreach = any(optimizer.is_foreach for optimizer in timeline.course.optimizers)
    changed = []
    for block in blocks:
        if block.role in ("gradients", "state", "backward") and block.weight in weights:
            continue
        if block.role == "backward" and block.node is not None and block.node not in learning:
            continue
        if block.role == "optimizer" and block.size in before:
            share = after[block.size] / before[block.size]
            block = block.but(size=block.size * (share if is_foreach else math.ceil(share)))
        elif block.savers and not learning.intersection(block.savers):
            block = timeline.unsaved(block)
        changed.append(block)
    return changed
