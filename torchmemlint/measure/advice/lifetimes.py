"""Remedies that let go of something sooner."""

from __future__ import annotations

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from torchmemlint.measure.advice.changes import Change, Run
from torchmemlint.measure.advice.course import Course
from torchmemlint.measure.advice.timeline import Block, Timeline
from torchmemlint.measure.units import size
from torchmemlint.measure.watch.results import Growth, Held, Place
from torchmemlint.runtime.watch.peak.timeline import LASTING, Call

# A module's path, and the user's lines that lead to its call.
Site = tuple[str, tuple[Place | None, ...]]

_ROOM = "the host needs {} for them, and as much again if they are joined there"
_IN_TRAINER = "`eval_accumulation_steps=1`"
_BYTES_OF_AN_INDEX = 8


def dead_tensors(run: Run) -> Iterator[Change]:
    if dead := [held for held in run.peaks[0].avoidable if held.bound_at]:
        names = ", ".join(f"`{held.holder}`" for held in dead)
        others = "".join(f"; after {_last_line(held)}, {_how_to_drop(held)}" for held in dead[1:])
        yield Change(
            "dead tensor",
            f"dropping {names}, which nothing reads again",
            f"after this line, {_how_to_drop(dead[0])}{others}; every view must go too (TML401)",
            partial(_dropped, {held.bound_at for held in dead}),
            caveat="first check the branches that did not run",
            at=_last_line(dead[0]),
        )


def _how_to_drop(held: Held) -> str:
    """A container may refuse to lose a member, as a tuple does, or have it twice, as a `ModelOutput` does."""
    variable = re.split(r"\W", held.holder)[0]
    if variable in (held.holder, "self"):
        return f"`del {held.holder}`"
    return f"take what you need from `{variable}`, and `del {variable}`"


def _last_line(held: Held) -> Place | None:
    """Its last use may come before the variable has it, inside the function that returns it."""
    bound, used = held.bound_at, held.last_used_at
    return used if bound and used and used.path == bound.path and used.line > bound.line else bound


def _dropped(bound_at: set[Place | None], timeline: Timeline, blocks: list[Block]) -> list[Block]:
    course = timeline.course
    binding = {line for block in blocks for line in block.bound_at}
    lines = {it for it in binding if course.place(it) in bound_at}
    bound = [
        it for it in blocks if lines.intersection(it.bound_at) and it.role in ("forward", "between", "other")
    ]
    # Tracing may end before the timeline does. The graph then tells when the same line's later ones are read.
    alike = {(it.layer, it.at, it.size) for it in bound}
    sizes = {it.size for it in bound}
    stretches = course.stretches_on(lines)
    changed = []
    for block in blocks:
        key = block.layer, block.at, block.size
        if block.read is not None and lines.intersection(block.bound_at) and key in alike:
            block = block.but(died=min(block.died, max(block.read, _bound(block, lines, stretches, course))))
        elif block.read is None and key in alike and not block.savers:
            earliest = max(timeline.last_use(block), _bound(block, lines, stretches, course))
            block = block.but(died=min(block.died, earliest))
        # What the first step made before it called the model has no line, and the second step replaces it.
        elif block.size in sizes and _is_from_before(block, timeline):
            block = block.but(died=min(block.died, max(block.read or 0, timeline.last_use(block))))
        changed.append(block)
    return changed


def _bound(block: Block, lines: set[int | None], stretches: list[int], course: Course) -> float:
    """`del` comes after the line that binds it, and so after all of the call that the line makes."""
    times = [block.born + 1]
    if block.born < 0:
        return times[0]
    call = course.outermost_at(block.born)
    if call and lines.intersection(call.callers):
        times.append(call.ended)
    index = bisect_left(stretches, block.born)
    return max(times + stretches[index : index + 1])


def _is_from_before(block: Block, timeline: Timeline) -> bool:
    is_replaced = block.born < 0 and block.died < timeline.course.ended
    return is_replaced and block.role not in LASTING and not block.savers


def no_grad(run: Run) -> Iterator[Change]:
    # Graphs that are kept are told as a leak.
    if any(leak.kind == "graphs" and leak.step_kind != "optimizer" for leak in run.leaks):
        return
    used: set[Site] = set()
    wasted: dict[Site, float] = defaultdict(float)
    for timeline in run.timelines:
        for call, site in _sites(timeline.course).items():
            if timeline.course.backpropagated(call):
                used.add(site)
            elif call.makes_a_graph:
                wasted[site] += _dropped_unused(timeline, call, timeline.is_last or not run.has_backward)
    if sites := sorted((it for it in wasted if wasted[it] and it not in used), key=lambda it: -wasted[it]):
        # A helper that training shares is no place for it.
        shared = {line for _, lines in used for line in lines}
        nearest = (next((it for it in lines if it not in shared), lines[0]) for _, lines in sites)
        at, *others = dict.fromkeys(nearest)
        also = f", and those at {', '.join(map(str, others))} too" * bool(others)
        yield Change(
            "no_grad",
            f"no graph for this call of `{sites[0][0]}`, which no backward pass used",
            f"put it, but nothing that learns, in `with torch.no_grad():`{also} (TML106)",
            partial(_without_graphs, set(sites)),
            caveat="not so if only later steps backpropagate through it",
            at=at,
        )


def _sites(course: Course) -> dict[Call, Site]:
    """Of the outermost calls, and of those that the user's own modules make on the way to a loss."""
    paths, lines = course.paths(fold=False), {it: it.callers or (it.at,) for it in course.outermost}
    for call in course.calls:
        outer = None if call.outer is None else course.calls[call.outer]
        if outer and outer in lines and course.layers[outer.layer].is_users and course.backpropagated(outer):
            lines[call] = call.at, *lines[outer]
    return {call: (paths[call.layer], tuple(map(course.place, lines[call]))) for call in lines}


def _dropped_unused(timeline: Timeline, call: Call, is_final: bool) -> float:
    """The bytes that the call saved, if it is certain that no later backward pass could want them."""
    made = (it for it in timeline.blocks if call.began <= it.born < call.ended and it.role == "forward")
    # A variable may keep a result for longer than its graph.
    kept = (block for block in made if block.savers and not timeline.is_returned(block))
    saved = [block for block in kept if min(block.savers) < call.end_node]
    # An error that ends the program drops every graph.
    last = timeline.course.outermost[-1].began if timeline.course.has_failed else timeline.course.ended
    is_certain = (is_final and not timeline.course.has_failed) or all(block.died < last for block in saved)
    return sum(block.size for block in saved) if is_certain else 0


def _without_graphs(sites: set[Site], timeline: Timeline, blocks: list[Block]) -> list[Block]:
    course = timeline.course
    calls = [call for call, site in _sites(course).items() if site in sites]
    nodes = {number for call in calls for number in range(call.first_node, call.end_node)}
    for node in course.nodes.values():
        if node.inputs and nodes.issuperset(node.inputs):
            nodes.add(node.number)
    saved = (it for it in blocks if it.savers and it.role == "forward" and not timeline.is_returned(it))
    release = partial(_with_its_graph, timeline) if timeline.left_behind(saved) else timeline.unsaved
    changed = [release(it) if it.savers and nodes.issuperset(it.savers) else it for it in blocks]
    changed = _without_unseen_graphs(calls, timeline, changed)
    # What piles up after the timeline is more of what its own passes have left behind.
    before, after = timeline.left_behind(blocks), timeline.left_behind(changed)
    return _unpiled(1 - after / before, timeline, changed) if before else changed


def _without_unseen_graphs(calls: list[Call], timeline: Timeline, blocks: list[Block]) -> list[Block]:
    """The graph after a call is not seen if no backward pass comes, but it is dropped with the call's."""
    course = timeline.course
    deaths: dict[Call | None, list[float]] = {call: [] for call in calls}
    for block in timeline.blocks:
        call = course.outermost_at(block.born)
        if call in deaths and block.savers and block.role == "forward" and not timeline.is_returned(block):
            deaths[call].append(block.died)
    births = sorted(block.born for block in timeline.blocks)
    # Nothing is made while a graph is being dropped.
    drops = {
        call: (births[bisect_left(births, min(times)) - 1], max(times))
        for call, times in deaths.items()
        if times and max(times) < course.ended
    }

    def kind(block: Block) -> object:
        call = course.outermost_at(block.born)
        is_after = call in deaths and call is not None and block.born > call.ended
        is_unseen = block.role == "forward" and not (block.is_seen or block.bound_at)
        return (call.site, block.at, block.size) if call and is_after and is_unseen else None

    def went_with_a_graph(block: Block) -> bool:
        start, end = drops.get(course.outermost_at(block.born), (0, 0))
        return start < block.died <= end

    kinds = {kind(block) for block in blocks if went_with_a_graph(block)} - {None}
    return [
        it.but(died=min(it.died, course.end_of(course.stage_at(it.born)))) if kind(it) in kinds else it
        for it in blocks
    ]


def _with_its_graph(timeline: Timeline, block: Block) -> Block:
    """Where graphs are kept, they are taken to be what keeps a batch once the next has come."""
    if block.role != "forward" and block.born > 0 and block.input_of and block.scales:
        later = (it.began for it in timeline.course.outermost if it.began > timeline.last_use(block))
        block = block.but(died=min(block.died, next(later, block.died)))
    return timeline.unsaved(block)


def copied_slices(run: Run) -> Iterator[Change]:
    growths = [it for it in run.bounded if run.is_here(it)]
    holder = max(growths, key=lambda it: it.out_of_view_bytes, default=None)
    # A copy would keep the graph, and a leak has its own remedy.
    if not holder or holder.kind != "tensors" or any(map(run.is_here, run.leaks)):
        return
    if holder.out_of_view_bytes > _final_bytes(holder) / 2:
        yield Change(
            "copied slices",
            f"copying the slices that `{holder.holder}` collects, each of which keeps a whole tensor",
            "keep `.clone()` of each, or `.copy()` if it is a NumPy array (TML205)",
            partial(_thinned, holder.out_of_view_bytes / sum(map(_final_bytes, growths))),
            at=holder.kept_at,
        )


def _thinned(share: float, timeline: Timeline, blocks: list[Block]) -> list[Block]:
    earlier = {it.born for it in timeline.results() if timeline.outlasts_its_batch(it)}
    changed = [it.but(size=it.size * (1 - share)) if it.born in earlier else it for it in blocks]
    return _unpiled(share, timeline, changed)


def reduced_logits(run: Run) -> Iterator[Change]:
    logits = [block for timeline in run.timelines for block in collected_by_trainer(timeline)]
    if not logits or any(map(run.is_here, run.leaks)):
        return
    shape = max(logits, key=lambda block: block.size).shape or (1,)
    kept = math.prod(shape[:-1]) * _BYTES_OF_AN_INDEX / max(block.size for block in logits)
    growths = [it for it in run.bounded if run.is_here(it)]
    own = sum(_final_bytes(it) for it in growths if not it.kept_in_library)
    if kept < 1 and len(shape) > 1:
        yield Change(
            "reduced logits",
            "keeping only the argmax of the logits that Trainer collects",
            "give Trainer `preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1)`, "
            "over the dimension of the classes; `predictions` then holds the classes (TML406)",
            partial(_reduced, (1 - kept) * (1 - own / sum(map(_final_bytes, growths)) if own else 1)),
            caveat="if your metric needs more than the argmax, compute that there",
        )


def collected_by_trainer(timeline: Timeline) -> Iterator[Block]:
    """What the model returns in evaluation, if it is still there after the next batch."""
    calls = [it for it in timeline.course.outermost if it.framework == "Trainer" and not it.makes_a_graph]
    for call, following in pairwise(it for it in calls if it.site not in timeline.course.training_sites):
        made = (it for it in timeline.blocks if call.began <= it.born < following.began)
        yield from (it for it in made if timeline.is_returned(it) and it.died > following.ended)


def _reduced(share: float, timeline: Timeline, blocks: list[Block]) -> list[Block]:
    if not (logits := {block.born for block in collected_by_trainer(timeline)}):
        return blocks
    changed = [it.but(died=timeline.course.last_pass_began) if it.born in logits else it for it in blocks]
    return _on_the_host(timeline, changed, share)


def results_off_the_device(run: Run) -> Iterator[Change]:
    # A leak is told as that, with its own remedy.
    if run.device == "cpu" or any(map(run.is_here, run.leaks)):
        return
    setting = "keep `.cpu()` of each result"
    change = partial(Change, "results off the device")
    growths = [it for it in run.bounded if run.is_here(it)]
    if holders := [it for it in growths if it.reason in ("pass", "released") and it.kind == "tensors"]:
        holder = max(holders, key=_final_bytes)
        yield change(
            f"moving what `{holder.holder}` collects off the device",
            _IN_TRAINER if holder.kept_in_library and _evaluates_in_trainer(run) else setting,
            partial(_unpiled, _final_bytes(holder) / sum(map(_final_bytes, growths))),
            caveat=_ROOM.format(size(_final_bytes(holder) - holder.out_of_view_bytes)),
            at=holder.kept_at,
        )
    elif not growths and (found := [(block, it.course) for it in run.timelines for block in it.results()]):
        block, course = max(found, key=lambda pair: pair[0].size)
        call = course.outermost_at(block.born)
        # The line that made a model's result may be a library's.
        made_at = course.own_line(call) if call and block.layer is not None else block.at
        at = course.place(block.bound_at[-1] if block.bound_at else made_at)
        # A copy on the host would keep its graph on the device.
        if call and call.makes_a_graph and not course.backpropagated(call):
            return
        if call and call.framework == "Trainer":
            # What it keeps in training is a loss or a batch, and it has no setting for those.
            if call.makes_a_graph:
                return
            setting = _IN_TRAINER
        caveat = _ROOM.format(size(max(map(_collected, run.timelines))))
        yield change("moving this line's results off the device", setting, _on_the_host, caveat=caveat, at=at)


def _collected(timeline: Timeline) -> float:
    return sum(
        it.size for it in (*timeline.results(), *(it for it in timeline.blocks if it.role == "piled up"))
    )


def _evaluates_in_trainer(run: Run) -> bool:
    calls = (call for timeline in run.timelines for call in timeline.course.outermost)
    return any(call.framework == "Trainer" and not call.makes_a_graph for call in calls)


def _on_the_host(timeline: Timeline, blocks: list[Block], share: float = 1) -> list[Block]:
    """A result that is larger than all that the first pass made joins several, as the host now does."""
    last_pass = timeline.course.last_pass_began
    largest = max((it.size for it in blocks if 0 < it.born < last_pass), default=math.inf)
    kept = (it for it in timeline.blocks if it.born > 0 and it.died > timeline.course.ended and it.scales)
    joined = {it.born for it in kept if it.size > largest and it.layer is None and not it.savers}
    changed = []
    for block in blocks:
        is_a_part = 0 < block.born < last_pass and block.died > min(joined, default=math.inf)
        if is_a_part and timeline.is_returned(block) and not block.bound_at:
            changed.append(block.but(died=last_pass))
        elif block.born not in joined:
            changed.append(block)
    return _unpiled(share, timeline, changed)


def _final_bytes(growth: Growth) -> int:
    return max(growth.final_bytes or growth.bytes, 1)


def _unpiled(share: float, timeline: Timeline, blocks: list[Block]) -> list[Block]:
    return [it.but(size=it.size * (1 - share)) if it.role == "piled up" else it for it in blocks]
