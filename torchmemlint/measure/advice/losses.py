"""Whether a loss is a mean or a sum over its batch, as far as the graph shows."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.measure.advice.changes import OF_TRANSFORMERS
from torchmemlint.measure.advice.course import Course, elements
from torchmemlint.runtime.watch.peak.timeline import Node

# A factor could be the batch's size, and a divisor could be too. So either can turn one into the other.
_KEEP_A_SUM = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "View", "Squeeze")
_KEEP_A_MEAN = (*_KEEP_A_SUM, "Div")


def reduction(course: Course, batch: int) -> str | None:
    """That of all terms of all losses, if they have the same."""
    found = {_reduction_of(node, course, batch) for node in _terms(course, _KEEP_A_MEAN)}
    if found == {"mean"}:
        return "mean"
    return "sum" if {node.reduction for node in _terms(course, _KEEP_A_SUM)} == {"sum"} else None


def is_of_transformers(course: Course) -> bool:
    """Whether the loss is a model's own, which Trainer knows how to accumulate."""
    calls = {course.call_of(node.number) for node in _terms(course, (*_KEEP_A_MEAN, "Mul"))}
    layers = (None if call is None else course.layers[course.calls[call].layer] for call in calls)
    return bool(calls) and all(
        it is not None and OF_TRANSFORMERS in it.bases and not it.is_users for it in layers
    )


def _terms(course: Course, passed: tuple[str, ...]) -> Iterator[Node]:
    pending = [root for stage in course.stages for root in stage.roots]
    seen = set()
    while pending:
        number = pending.pop()
        if number in seen or number not in course.nodes:
            continue
        seen.add(number)
        node = course.nodes[number]
        if node.operation in passed and elements(node) == 1:
            pending += node.inputs
        else:
            yield node


def _reduction_of(node: Node, course: Course, batch: int) -> str | None:
    if node.operation != "Mean" or elements(node) != 1:
        return node.reduction
    sources = [course.nodes[number] for number in node.inputs if number in course.nodes]
    # The batch may have been summed over before, as in `errors.sum(0).mean()`.
    has_the_batch = any(it.shape and not it.shape[0] % batch for it in sources)
    return "mean" if has_the_batch else None
