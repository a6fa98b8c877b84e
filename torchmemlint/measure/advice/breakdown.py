"""The peak in the user's terms: by module, and its largest tensors."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace

from torchmemlint.measure.advice.course import Course
from torchmemlint.measure.advice.timeline import Block, Timeline
from torchmemlint.measure.watch.results import Module, Peak, Tensors
from torchmemlint.runtime.census.sizes import PARTS
from torchmemlint.runtime.watch.peak.timeline import LASTING, part_of

_MOST_MODULES, _MOST_TENSORS = 12, 5
_LEAST_SHARE = 0.005
# A studied step stands for the peak if it came this near to it.
_NEARLY = 0.75


def broken_down(peak: Peak, timelines: list[Timeline], phase: str | None) -> Peak:
    """`phase` is as the timelines name it, or None for any."""
    timeline = max(timelines, key=lambda it: it.highest(phase), default=None)
    if not timeline:
        return peak
    total, time = timeline.highest(phase)
    if timeline.course.has_failed and total > peak.bytes:
        # The peak is then what was alive when memory ran out.
        time = timeline.course.ended
    alive, least = timeline.alive_at(time), peak.bytes * _LEAST_SHARE
    if total < peak.bytes * _NEARLY:
        results = [it for it in timeline.results() if it.size > total * _LEAST_SHARE and it in alive]
        if not results:
            return peak
        call = timeline.course.outermost_at(max(results, key=lambda it: it.size).born)
        at = call and timeline.course.own_line(call)
        alive.append(Block(peak.bytes - total, time, time, "piled up", at=at))
    modules = [it for it in _modules(timeline.course, alive) if it.bytes >= least]
    tensors = [it for it in _tensors(timeline, alive) if it.bytes >= least]
    # The largest single one is shown, though many small ones may outweigh it.
    single = max(tensors, key=lambda it: it.bytes / it.count, default=None)
    others = [it for it in tensors if it is not single][: _MOST_TENSORS - 1]
    shown = tuple(it for it in tensors if it is single or it in others)
    return replace(peak, modules=tuple(modules[:_MOST_MODULES]), tensors=shown)


def _shown_layers(course: Course, paths: list[str]) -> list[int]:
    """The layer that each is counted with: itself, or the part of a repeated layer that it is in."""
    shown: list[int] = []
    for index, layer in enumerate(course.layers):
        outer = "" if layer.parent is None else paths[layer.parent]
        is_inside_a_part = "." in outer.partition("[*]")[2]
        shown.append(shown[layer.parent or 0] if is_inside_a_part else index)
    return shown


def _modules(course: Course, alive: list[Block]) -> list[Module]:
    paths = course.paths(fold=True)
    shown = _shown_layers(course, paths)
    keys = [(paths[index], course.layers[index].name_of_class) for index in shown]
    parts: dict[tuple[str | None, str | None], Counter[str]] = defaultdict(
        lambda: Counter(dict.fromkeys(PARTS, 0))
    )
    for block in alive:
        parts[(None, None) if block.layer is None else keys[block.layer]][part_of(block.role)] += round(
            block.size
        )
    counts: Counter[object] = Counter(keys[index] for index in set(shown))
    modules = [Module(*key, counts[key], sizes.total(), dict(sizes)) for key, sizes in parts.items()]
    return sorted(modules, key=lambda module: -module.bytes)


def _tensors(timeline: Timeline, alive: list[Block]) -> list[Tensors]:
    course, paths = timeline.course, timeline.course.paths(fold=True)
    lines: dict[int | None, int | None] = {
        it.node: it.at for it in reversed(timeline.blocks) if it.role == "forward" and it.node is not None
    }
    groups: dict[object, list[Block]] = defaultdict(list)
    for block in alive:
        # The modules account for these.
        if block.role in LASTING:
            continue
        if block.role == "backward":
            block = block.but(at=lines.get(block.node, block.at))
        if block.made_as and not (block.is_seen and block.shape):
            block = block.but(shape=block.made_as[0], dtype=block.made_as[1], is_seen=True)
        path = None if block.layer is None else paths[block.layer]
        groups[path, block.shape or block.size, block.dtype, block.at, block.role].append(block)
    found = []
    for blocks in groups.values():
        first = blocks[0]
        found.append(
            Tensors(
                len(blocks),
                round(sum(block.size for block in blocks)),
                first.shape,
                first.dtype,
                part_of(first.role),
                first.role == "backward",
                None if first.layer is None else paths[first.layer],
                course.place(first.at),
                bool(first.shape) and not first.is_seen,
                first.role == "piled up",
            )
        )
    return sorted(found, key=lambda tensors: -tensors.bytes)
