"""Smaller batches."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

from torchmemlint.measure.advice import losses
from torchmemlint.measure.advice.changes import Change, Run, listed, worded
from torchmemlint.measure.advice.course import Course
from torchmemlint.measure.advice.samples import (
    are_compared,
    are_connected,
    are_pooled,
    is_normed,
    samples_among,
)
from torchmemlint.measure.advice.timeline import Block, Timeline, peak_of, totals
from torchmemlint.measure.units import size
from torchmemlint.measure.watch.results import Learning, Place
from torchmemlint.runtime.watch.peak.timeline import Call

_SUMS = "any sum over the batch that is not then divided by the batch's size"
# A step with more than this share of further samples may need another learning rate.
_MOST_MORE_SAMPLES = 0.15
_WORTH_MAKING_IN_PARTS = 1.05


class _Evaluation(NamedTuple):
    """A call that is no part of training, with the most bytes that are alive until the next."""

    highest: float
    batch: int
    model: str
    framework: str | None
    at: Place | None


def smaller_batch(run: Run) -> Iterator[Change]:
    if not run.training:
        return
    course = run.training.course
    calls = run.training.calls_on_the_batch
    # Those of the first model: a later one may get the batch's rows flattened.
    rows = max((call.batch_size or 0 for call in calls if call.layer == calls[0].layer), default=0)
    if not rows or are_connected(run.training, rows):
        return
    learning, caveat = _effect(run.training, rows)
    batch = samples_among(run.training, rows)
    each = f"; the model gets {rows // batch:,} rows for each sample" * (batch < rows)
    at = None if course.framework else course.place(course.own_line(calls[0]))
    if not run.trains:
        changes = _without_accumulation(batch, learning, caveat)
        yield from (replace(it, setting=it.setting + each, at=at) for it in changes)
        return
    carrying = "; each part carries its own state from step to step" * _carries_state(run.training)
    for times in _numbers_of_parts(batch):
        smaller, is_uneven = math.ceil(batch / times), batch % times > 0
        uneven = f"{times} does not divide {batch:,}, so a step's samples or their weights differ a little; "
        making = _where_to_split(run.training, smaller / batch)
        yield Change(
            "batch",
            f"a batch of {smaller:,} in place of {batch:,}, accumulated {times:,} times",
            _how_to_accumulate(course, batch, times) + each + making + carrying,
            partial(_accumulated, smaller / batch),
            "slightly" if is_uneven and learning == "no" else learning,
            uneven * is_uneven + caveat.replace("not so if", "more so if" if is_uneven else "not so if"),
            at,
        )


def _effect(timeline: Timeline, batch: int) -> tuple[Learning, str]:
    course = timeline.course
    calls = list(course.within(course.training_calls))
    if are_compared(timeline, batch):
        return "yes", "each sample is compared with fewer others"
    if any(call.pools_the_batch for call in calls) or is_normed(course, batch):
        return "yes", "batch norm sees fewer samples"
    if are_pooled(timeline, batch):
        return "yes", "the loss depends on a statistic of the whole batch, and would get each part's"
    if updating := course.with_state(calls):
        return "slightly", f"the buffers of {listed(updating)} are updated for each part"
    return "no", "not so if the loss compares samples"


def _numbers_of_parts(batch: int) -> list[int]:
    """Only a divisor leaves as many samples in each step. Where none is near, a power of two stands in."""
    divisors = [it for it in range(2, batch + 1) if batch % it == 0]
    powers = (2**exponent for exponent in range(1, batch.bit_length()))
    gaps = (it for it in powers if not any(it <= divisor < 2 * it for divisor in divisors))
    return sorted([*divisors, *(it for it in gaps if -batch % it <= batch * _MOST_MORE_SAMPLES)])


def _without_accumulation(batch: int, learning: Learning, caveat: str) -> Iterator[Change]:
    """The backward passes reach no weight, as in an attack or an attribution."""
    for smaller in _halves(batch):
        title = f"a batch of {smaller:,} in place of {batch:,}"
        setting = f"make batches of {smaller:,}; the gradients of a mean loss then grow in proportion"
        yield Change("batch", title, setting, partial(_accumulated, smaller / batch), learning, caveat)


def _how_to_accumulate(course: Course, batch: int, times: int) -> str:
    """By a factor, since a collator may make several rows of each sample."""
    reduction, step = losses.reduction(course, batch), ""
    match course.framework:
        case "Trainer":
            size, count = "`per_device_train_batch_size`", "`gradient_accumulation_steps`"
            reduction = "mean" if losses.is_of_transformers(course) else reduction
        case "Lightning":
            size, count = "the loader's `batch_size`", "`accumulate_grad_batches`"
        # A critic would also accumulate the gradients of its generator's loss.
        case "Accelerate" if len(course.optimizers) < 2:
            size, count = "the loader's `batch_size`", "the Accelerator's `gradient_accumulation_steps`"
            step = ", with each step inside `with accelerator.accumulate(model):` and ending in `zero_grad()`"
        case _:
            return _how_to_accumulate_by_hand(course, reduction, times)
    setting = f"divide {size} by {times}{', rounding up' * (batch % times > 0)}, and multiply {count} by it"
    setting += step
    if reduction == "mean":
        return setting
    sums = "the loss, which is a sum" if reduction == "sum" else _SUMS
    return f"{setting}; that averages the losses, so also multiply by {times} {sums}"


def _how_to_accumulate_by_hand(course: Course, reduction: str | None, times: int) -> str:
    backward = "`self.manual_backward`" if course.framework == "manual Lightning" else "a backward pass"
    setting = f"split each batch in {times}, with {backward} for each part before the optimizer steps"
    if len(course.optimizers) > 1:
        setting += (
            ", in a loop for each optimizer; end each part with a `del` of any result whose graph got no "
            "backward pass, as a generator's does in its critic's loop"
        )
    match reduction:
        case "mean":
            return f"{setting}; divide the loss by {times}"
        case "sum":
            return f"{setting}; the loss is a sum, so do not divide it"
    return f"{setting}; divide the loss by {times}, except for {_SUMS}"


def _where_to_split(timeline: Timeline, share: float) -> str:
    """The figure is for parts that are made one by one. Slices of a finished batch may save much less."""
    course = timeline.course
    made = [it for it in timeline.blocks if it.scales and it.is_trainings and it.role in ("between", "other")]
    if not made or course.framework in ("Trainer", "Lightning", "Accelerate"):
        return ""
    whole = {id(block) for block in made}
    sliced = [it.but(scales=False) if id(it) in whole else it for it in timeline.blocks]
    lower, higher = (peak_of(_accumulated(share, timeline, it)) for it in (timeline.blocks, sliced))
    if higher <= lower * _WORTH_MAKING_IN_PARTS:
        return ""
    at = course.place(max(made, key=lambda it: (it.born > 0, it.size)).at)
    where = f", at {at}" if at else ""
    return f"; build or load each part in its turn{where}, which takes {size(higher - lower)} less"


def _carries_state(timeline: Timeline) -> bool:
    """Whether a call takes what it returned before the last backward pass, as a recurrent model's does."""
    course = timeline.course
    backwards = [stage.began for stage in course.stages if stage.name == "backward"]
    for block in timeline.blocks:
        for giver, taker in product(block.output_of, block.input_of) if timeline.is_returned(block) else ():
            first, second = course.calls[giver], course.calls[taker]
            # A checkpoint's calls in the backward pass have no outer one either.
            if course.is_in_backward(first.began) or course.is_in_backward(second.began):
                continue
            if first.site == second.site and any(first.began < it < second.began for it in backwards):
                return True
    return False


def smaller_evaluation_batch(run: Run) -> Iterator[Change]:
    found = sorted((it for line in run.timelines for it in _evaluations(line)), key=lambda it: -it.highest)
    if not found or any(are_connected(timeline, found[0].batch) for timeline in run.timelines):
        return
    top = found[0]
    is_pooled = any(map(_evaluates_by_batch_statistics, run.timelines))
    for smaller in _halves(top.batch):
        share = smaller / top.batch
        left = max(peak_of(_evaluated(share, it, it.blocks)) for it in run.timelines)
        # The figure holds only if the other calls that would pass it get smaller batches too.
        settings = {(top.framework, top.at): _how_to_evaluate(top, share)}
        for other in (it for it in found if it.highest > left):
            where = f" at {other.at}" if other.at else ""
            settings.setdefault((other.framework, other.at), _how_to_evaluate(other, share) + where)
        yield Change(
            "evaluation batch",
            f"an evaluation batch of {smaller:,} in place of {top.batch:,}",
            "; also ".join(settings.values()),
            partial(_evaluated, share),
            "slightly" if is_pooled else "no",
            "batch norm goes by each batch's own statistics there; `eval()` may be missing"
            if is_pooled
            else None,
            top.at,
        )


def _evaluates_by_batch_statistics(timeline: Timeline) -> bool:
    course = timeline.course
    calls = course.within(call for call in course.outermost if call.site not in course.training_sites)
    return any(call.pools_the_batch for call in calls)


def _evaluations(timeline: Timeline) -> Iterator[_Evaluation]:
    course, paths = timeline.course, timeline.course.paths(fold=False)
    highest: dict[Call, float] = defaultdict(float)
    for time, total in totals(timeline.blocks):
        call = course.outermost_at(time)
        if call and call.site not in course.training_sites and not course.is_in_backward(time):
            highest[call] = max(highest[call], total)
    for call, total in highest.items():
        if (batch := _samples_of(call, timeline)) > 1:
            at = None if call.framework else course.place(course.own_line(call, course.training_calls))
            yield _Evaluation(total, batch, paths[call.layer], call.framework, at)


def _samples_of(call: Call, timeline: Timeline) -> int:
    """Its rows may be those of a batch that an earlier call took, flattened. That batch is still there."""
    course, rows = timeline.course, call.batch_size or 0
    for block in timeline.batches:
        first = course.calls[block.input_of[0]]
        is_alongside = first.began < call.began < block.died and first.callers[1:] == call.callers[1:]
        is_a_multiple = (first.batch_size or 0) > 1 and not rows % (first.batch_size or 1)
        is_of_another = first.layer != call.layer and first.site not in course.training_sites
        if is_alongside and is_a_multiple and is_of_another:
            return min(rows, first.batch_size or rows)
    return rows


def _how_to_evaluate(evaluation: _Evaluation, share: float) -> str:
    batch = _smaller(evaluation.batch, share)
    return worded(
        evaluation.framework,
        f"give `{evaluation.model}` batches of {batch:,}, from where they are made",
        f"`per_device_eval_batch_size={batch}`",
        f"`batch_size={batch}` for the loaders of validation, test and prediction",
    )


def _smaller(batch: int, share: float) -> int:
    return math.ceil(round(batch * share, 6))


def _halves(batch: int) -> Iterator[int]:
    while batch > 1:
        batch = -(-batch // 2)
        yield batch


def _evaluated(share: float, timeline: Timeline, blocks: list[Block]) -> list[Block]:
    """Results that are kept add up to as much, whatever the batch."""
    changed = []
    for block in blocks:
        if block.scales and not block.is_trainings and not timeline.outlasts_its_batch(block):
            call = timeline.course.outermost_at(timeline.wanted_at(block))
            # Each call's batch stays a whole number, so one of a single sample does not shrink.
            batch = call.batch_size if call else None
            block = block.but(size=block.size * (_smaller(batch, share) / batch if batch else share))
        changed.append(block)
    return changed


def _accumulated(share: float, timeline: Timeline, blocks: list[Block]) -> list[Block]:
    changed = []
    for block in blocks:
        is_workspace = not block.is_seen and timeline.outlasts_its_batch(block)
        shrinks = block.scales and block.is_trainings and not is_workspace
        changed.append(block.but(size=block.size * share) if shrinks else block)
    return with_earlier_gradients(timeline, changed)


def with_earlier_gradients(timeline: Timeline, blocks: list[Block]) -> list[Block]:
    """With accumulation, the gradients of the earlier batches are there all through the later ones."""
    changed: list[Block] = []
    freed: dict[int | None, float] = {}
    for block in blocks:
        if block.role == "gradients" and block.weight and timeline.course.is_in_backward(block.born):
            start = max(_start_of_pass(timeline, block.born), freed.get(block.weight, 0))
            addend = block.but(died=block.born + 1, role="backward")
            changed += block.but(born=min(start, block.born)), addend
        else:
            changed.append(block)
        if block.role == "gradients":
            freed[block.weight] = block.died
    return changed


def _start_of_pass(timeline: Timeline, time: float) -> float:
    stages, index = timeline.course.stages, timeline.course.stage_at(time)
    while index and stages[index - 1].name == "forward":
        index -= 1
    return stages[index].began
