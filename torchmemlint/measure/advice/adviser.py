"""Replays the timelines with each remedy, and finds the least intrusive set that fits."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchmemlint.measure.advice import (
    attention,
    batches,
    chunking,
    layers,
    lifetimes,
    optimizers,
    precision,
    sequences,
)
from torchmemlint.measure.advice.changes import Change, Run, recorded_phase
from torchmemlint.measure.advice.fragments import reserved_for
from torchmemlint.measure.advice.timeline import Block, Timeline, peak_of
from torchmemlint.measure.watch.results import Advice, Aim, Peak, Plan, Remedy
from torchmemlint.runtime.watch.peak.timeline import LASTING
from torchmemlint.settings.sizes import parse_size

# In the order in which they are applied. Each gives its variants, from the mildest.
_REMEDIES = (
    lifetimes.dead_tensors,
    precision.mixed_precision,
    attention.fused_attention,
    attention.fused_attention_in_inference,
    precision.half_precision,
    chunking.chunked_loss,
    lifetimes.no_grad,
    layers.freezing,
    layers.checkpointing,
    optimizers.fused_optimizer,
    optimizers.leaner_optimizer,
    lifetimes.copied_slices,
    lifetimes.reduced_logits,
    lifetimes.results_off_the_device,
    batches.smaller_evaluation_batch,
    batches.smaller_batch,
    sequences.shorter_sequences,
)
# Among those that change learning alike: first what costs nothing, then time, then work on the model's code.
_INTRUSIVENESS = (
    *("dead tensor", "no_grad", "copied slices", "fused optimizer", "reduced logits"),
    *("results off the device", "evaluation batch"),
    *("fused attention", "batch", "checkpointing", "chunked loss", "mixed precision", "half precision"),
    *("leaner optimizer", "freezing", "shorter sequences"),
)
# So their replay leaves alone what runs with gradients off.
_FOUND_IN_THE_GRAPH = ("mixed precision", "fused attention", "chunked loss")
_LEARNING = ("no", "slightly", "yes")
# A smaller saving is within the error of the replay, or not worth anybody's time.
_LEAST_SHARE, _LEAST_BYTES = 0.05, 1_000_000
# A step that was not studied may be this much fuller than one that was, as with longer sequences.
_MOST_STRETCH = 0.25
# A plan must fit by this share, which is about the replay's usual error.
_MARGIN = 0.03
# At a set that leaves room for its own fragments. Each takes a replay through the allocator.
_MOST_TRIES = 4
# A block with less than this share of a peak, such as a scalar, says nothing of what the program was doing.
_NEGLIGIBLE = 0.001

# CUDA's allocator rounds a request up to 2 MiB, or to 20 MiB if it is small.
_REQUEST, _ROUNDING = re.compile(r"ried to allocate ([\d.]+) ([KMG]iB)?"), 20 * 2**20

_AT_MOST = "the figure is only an upper bound, since what it saves in evaluation cannot be told"
_NOT_STUDIED = "the step with the peak was not recorded in detail"
_OUTSIDE_THE_STEPS = {
    "loading": "the peak comes while loading, before any step that a remedy would change",
    "finishing": "the peak comes after the last step, in code that no remedy would change",
}
_RAN_OUT = "the step never got to its peak; `torchmemlint forecast` runs it to its end, and gives them"


def advise(run: Run, limit: int | None, unfinished: Timeline | None) -> Advice:
    """`limit` is the most that the peak may be. `unfinished` ended with its graphs still kept."""
    peak = run.peaks[0]
    if peak.bytes < _LEAST_BYTES:
        return Advice(limit)
    if why := _OUTSIDE_THE_STEPS.get(peak.phase or ""):
        return Advice(limit, unknown=why)
    run = replace(run, timelines=[replace(it) for it in run.timelines])
    unexplained = [it for it in run.peaks if it.phase == "loading" or not _reach(run, it)]
    if peak in unexplained:
        return Advice(limit, unknown=_why_not_studied(unfinished))
    unexplained = [_before_the_first_batch(run, it) if it.phase == "loading" else it for it in unexplained]
    return _Replay(run, unexplained).advice(peak.bytes, limit)


def _before_the_first_batch(run: Run, peak: Peak) -> Peak:
    """If loading peaks as the first batch is made, the making joins a timeline, and shrinks with it."""
    for timeline in run.timelines:
        if not (loading := timeline.course.loading):
            continue
        freed = [Block(*it, "between") for it in loading.freed]
        alive = timeline.alive_at(loading.time)
        large = [it for it in (*alive, *freed) if it.size > peak.bytes * _NEGLIGIBLE]
        newest = max(large, key=lambda it: it.born, default=None)
        is_whole = sum(it.size for it in (*alive, *freed)) >= peak.bytes * (1 - _MARGIN)
        if not (newest and newest.scales and is_whole):
            continue
        # The making begins after the last thing that stays, such as the weights or the data set.
        stays = (it for it in alive if not it.scales and (it.role in LASTING or it in large))
        start = max((it.born for it in stays), default=-math.inf)
        making = [it.but(scales=it.born > start, is_trainings=newest.is_trainings) for it in freed]
        timeline.blocks = [*timeline.blocks, *making]
        began = min((it.born for it in (*alive, *making) if it.scales and it.born > start), default=0)
        return replace(peak, bytes=max(total for time, total in loading.rises if time <= began))
    return peak


def _why_not_studied(unfinished: Timeline | None) -> str:
    if not unfinished:
        return f"{_NOT_STUDIED}; try a shorter run that begins with that step's batch"
    at = unfinished.course.place(unfinished.course.outermost[-1].at)
    return (
        f"{_NOT_STUDIED}. The calls{f' at {at}' * bool(at)} keep their graphs: if no backward pass uses "
        "them, put them in `with torch.no_grad():` (TML106); otherwise backpropagate after fewer of them"
    )


def advise_after_a_failure(
    run: Run, failed: Timeline | None, before: Timeline | None, message: str
) -> Advice:
    """`before` is the part of the failed timeline that has whole passes."""
    if not failed:
        return Advice(unknown=_RAN_OUT)
    reached = round(peak_of(failed.blocks))
    if before and _repeats_a_pass(failed) and _was_usual(message, before):
        # The second step is like the first, but has the optimizer's state from its start.
        steady = replace(
            before, blocks=[it.but(born=-1) if it.role == "state" else it for it in before.blocks]
        )
        if (peak := round(peak_of(steady.blocks))) > reached:
            return _Replay(replace(run, timelines=[steady])).advice(peak, reached)
    # All that can be told is what each would have freed by then.
    remedies = _Replay(replace(run, timelines=[failed])).advice(reached, None).remedies
    return Advice(None, tuple(replace(it, peak_bytes=None) for it in remedies), None, _RAN_OUT)


def _was_usual(message: str, timeline: Timeline) -> bool:
    """Whether what could not be allocated is no larger than what the earlier pass did allocate."""
    request = _REQUEST.search(message)
    largest = max(block.size for block in timeline.blocks)
    return request is not None and parse_size(request[1] + (request[2] or "")) <= largest + _ROUNDING


def _repeats_a_pass(timeline: Timeline) -> bool:
    """Whether its last call is one that came before, with inputs of the same shapes."""
    course, shapes = timeline.course, defaultdict(list)
    for block in timeline.blocks:
        for index in block.input_of:
            shapes[course.calls[index]].append(block.shape)
    calls = [(call.layer, call.at, shapes[call]) for call in course.outermost]
    return bool(calls) and calls[-1] in calls[:-1]


class _Replay:
    def __init__(self, run: Run, unexplained: Sequence[Peak] = ()) -> None:
        """`unexplained` are the peaks of the phases that no timeline explains."""
        self._run, self._unexplained = run, unexplained
        self.variants = [found for find in _REMEDIES if (found := list(find(run)))] if run.timelines else []
        self._order = [variants[0].kind for variants in self.variants]
        # A plan asks about the same set several times.
        self._peaks: dict[frozenset[Change], int] = {}

    def advice(self, peak: int, limit: int | None) -> Advice:
        remedies = [self.remedy(it[0], peak, self.peak_with(it[:1])) for it in self.variants]
        worthwhile = (it for it in remedies if it.saved_bytes >= max(peak * _LEAST_SHARE, _LEAST_BYTES))
        steps = None if limit is None or peak <= limit else _chosen(self, limit)
        if self._run.aim:
            steps = self._with_more_room(steps, peak, self._run.aim)
        plan = None if steps is None else self._plan(steps, peak, limit or peak)
        return Advice(limit, tuple(sorted(worthwhile, key=lambda it: -it.saved_bytes)), plan)

    def _with_more_room(self, steps: list[Change] | None, peak: int, aim: Aim) -> list[Change] | None:
        """Room for a doubt is not worth any change in what the model learns, and fragments a slight one."""
        if aim.peak_bytes and peak > aim.peak_bytes:
            roomier = _chosen(self, aim.peak_bytes)
            if roomier and self.peak_with(roomier) <= aim.peak_bytes and _harm(roomier) <= _harm(steps or []):
                steps = roomier
        if not (steps and aim.reserved_bytes):
            return steps
        roomier = steps
        for _ in range(_MOST_TRIES):
            reserved = max(reserved_for(it, aim.allocator_limit) for it in self._changed(roomier))
            if reserved <= aim.reserved_bytes * (1 - _MARGIN):
                return roomier
            roomier = _chosen(self, round(self.peak_with(roomier) * min(aim.reserved_bytes / reserved, 1)))
            if _harm(roomier) > max(_harm(steps), _LEARNING.index("slightly")):
                break
        return steps

    def _plan(self, steps: list[Change], peak: int, limit: int) -> Plan:
        if (lowest := min(self.peak_with(steps), peak)) > limit or not steps:
            return Plan((), lowest, fits=False)
        remedies = []
        for count, change in enumerate(steps, 1):
            remedies.append(self.remedy(change, peak, peak := self.peak_with(steps[:count])))
        return Plan(tuple(remedies), peak, fits=True)

    def remedy(self, change: Change, before: int, after: int) -> Remedy:
        caveat = change.caveat
        evaluations = (it.bytes for it in self._run.peaks if recorded_phase(it) == "evaluation")
        needs_a_graph = self._run.has_a_graph and change.kind in _FOUND_IN_THE_GRAPH
        if needs_a_graph and any(after <= it * (1 + _MARGIN) for it in evaluations):
            caveat = "; ".join(filter(None, (caveat, _AT_MOST)))
        words = change.kind, change.title, change.setting, change.at, change.changes_learning, caveat
        return Remedy(*words, before - after, after, self._run.trains)

    def peak_with(self, changes: Sequence[Change]) -> int:
        key = frozenset(changes)
        if key not in self._peaks:
            self._peaks[key] = self._replayed(changes)
        return self._peaks[key]

    def _replayed(self, changes: Sequence[Change]) -> int:
        loading = math.prod(change.loading_share for change in changes)
        peaks = [round(it.bytes * (loading if it.phase == "loading" else 1)) for it in self._unexplained]
        return max((*peaks, *(round(peak_of(blocks)) for blocks in self._changed(changes))), default=0)

    def _changed(self, changes: Sequence[Change]) -> Iterator[list[Block]]:
        for timeline in self._run.timelines:
            blocks = timeline.blocks
            for change in sorted(changes, key=lambda it: self._order.index(it.kind)):
                blocks = change.transform(timeline, blocks)
            yield blocks


def _reach(run: Run, peak: Peak) -> bool:
    """Adds to a timeline what it lacks of a phase's peak, if it is known what that is."""
    phase = recorded_phase(peak)
    timeline = max(run.timelines, key=lambda it: it.highest(phase), default=None)
    total, time = timeline.highest(phase) if timeline else (0, 0)
    if not timeline or not total:
        return False
    if _is_in_a_later_batch(peak, timeline):
        timeline.blocks = batches.with_earlier_gradients(timeline, timeline.blocks)
        total, time = timeline.highest(phase)
    alive = timeline.alive_at(time)
    # A validation that was recorded before the first step has none of the optimizer's state.
    later_state = 0 if any(it.role == "state" for it in alive) else peak.parts["optimizer"]
    lacking = max(peak.bytes - total - later_state, 0)
    collects = timeline.results() or any(lifetimes.collected_by_trainer(timeline))
    piled = min(lacking, math.inf if collects else _piled_up(run, peak, alive))
    if lacking - piled > peak.bytes * _MOST_STRETCH:
        return False
    _stretch(timeline, time, lacking - piled)
    stages = [index for index, stage in enumerate(timeline.course.stages) if stage.phase == phase]
    span = timeline.course.stages[stages[0]].began, timeline.course.end_of(stages[-1]) + 1
    rest = max(peak.bytes - timeline.highest(phase)[0] - piled, 0)
    timeline.blocks = [*timeline.blocks, Block(piled, *span, "piled up"), Block(rest, *span, "other")]
    return True


def _is_in_a_later_batch(peak: Peak, timeline: Timeline) -> bool:
    """Whether the program accumulates, and has gradients at its peak that the timeline lacks there."""
    phase = recorded_phase(peak)
    lacking = peak.bytes - timeline.highest(phase)[0]
    if lacking <= peak.bytes * _MARGIN:
        return False
    later = replace(timeline, blocks=batches.with_earlier_gradients(timeline, timeline.blocks))
    total, time = later.highest(phase)
    gradients = sum(block.size for block in timeline.alive_at(time) if block.role == "gradients")
    return peak.parts["gradients"] - gradients > lacking / 2 and abs(peak.bytes - total) < lacking


def _stretch(timeline: Timeline, time: float, lacking: float) -> None:
    """A fuller batch in evaluation says nothing of training's, nor the other way round."""
    course, call = timeline.course, timeline.course.outermost_at(time)
    trains = call is None or call.site in course.training_sites or course.is_in_backward(time)

    def grows(block: Block) -> bool:
        return block.scales and block.is_trainings == trains

    scaling = sum(block.size for block in timeline.alive_at(time) if grows(block))
    if scaling / 100 < lacking < scaling:
        factor = 1 + lacking / scaling
        timeline.blocks = [it.but(size=it.size * factor) if grows(it) else it for it in timeline.blocks]


def _piled_up(run: Run, peak: Peak, alive: list[Block]) -> float:
    """The most that can have been kept from earlier steps."""
    if any(run.is_here(it) and it.kind in ("tensors", "graphs") for it in (*run.leaks, *run.bounded)):
        return math.inf
    other = sum(it.size for it in alive if it.role in ("other", "between", "optimizer"))
    return max(peak.parts["other"] - peak.untraced_bytes - other, 0)


def _chosen(replay: _Replay, limit: int) -> list[Change]:
    """The least intrusive set that fits, or else all that help."""
    ordered = sorted((it for it in replay.variants if it[0].is_sure), key=lambda it: _intrusiveness(it[0]))
    steps = _enough(replay, ordered, limit)
    while slight := next((it for it in reversed(steps) if _is_not_worth_it(it, steps, replay, limit)), None):
        ordered = [variants for variants in ordered if variants[0].kind != slight.kind]
        steps = _enough(replay, ordered, limit)
    for change in steps[::-1]:
        others = [it for it in steps if it is not change]
        # A whole change is too much to ask for the last of the margin.
        if others and replay.peak_with(others) <= limit * (1 - _MARGIN / 2):
            steps = others
    return steps


def _enough(replay: _Replay, ordered: list[list[Change]], limit: int) -> list[Change]:
    """Takes remedies from the least intrusive until they fit, and then gives back all that it can."""
    chosen: dict[str, Change] = {}
    room, lowest = limit * (1 - _MARGIN), replay.peak_with([])
    for *_, strongest in ordered:
        if lowest <= room:
            break
        # One that saves nothing yet may do so once the peak has moved. One that adds to it is left out.
        if (lower := replay.peak_with([*chosen.values(), strongest])) <= lowest * (1 + _MARGIN):
            chosen[strongest.kind], lowest = strongest, lower
    if lowest > limit:
        return list(chosen.values())
    for variants in reversed([it for it in ordered if it[0].kind in chosen]):
        others = [change for change in chosen.values() if change.kind != variants[0].kind]
        options = ([*others, *milder] for milder in ([], *([it] for it in variants)))
        enough = next(it for it in options if replay.peak_with(it) <= max(room, lowest))
        chosen = {change.kind: change for change in enough}
    return sorted(chosen.values(), key=_intrusiveness)


def _is_not_worth_it(change: Change, steps: list[Change], replay: _Replay, limit: int) -> bool:
    """Whether it changes what the model learns to save less than the replay can be wrong by."""
    peak = replay.peak_with(steps)
    if change.changes_learning != "yes" or peak > limit:
        return False
    return peak > replay.peak_with([it for it in steps if it is not change]) * (1 - _LEAST_SHARE)


def _harm(steps: list[Change]) -> int:
    return max((_LEARNING.index(it.changes_learning) for it in steps), default=0)


def _intrusiveness(change: Change) -> tuple[int, int]:
    return _LEARNING.index(change.changes_learning), _INTRUSIVENESS.index(change.kind)
