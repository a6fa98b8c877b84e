"""Whether a loss is a mean or a sum over its batch, as far as the graph shows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import filterfalse

from torchmemlint.measure.advice.changes import OF_TRANSFORMERS
from torchmemlint.measure.advice.course import Course, elements, reached
from torchmemlint.runtime.watch.peak.timeline import Node

_NEUTRAL = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "View", "Squeeze")
_SMOOTHING = ("Sum", "Neg", "MaskedFill", "Where")


def reduction(course: Course, batch: int) -> str | None:
    """That of all terms of all losses, if they have the same."""

    def keeps_a_mean(node: Node) -> bool:
        """A factor that counts the batch's rows makes a sum of it."""
        if node.operation == "Mul":
            return not (node.factor and node.factor >= batch and node.factor % batch == 0)
        return node.operation == "Div" or node.operation in _NEUTRAL

    if {_reduction_of(node, course, batch) for node in _terms(course, keeps_a_mean)} == {"mean"}:
        return "mean"
    # A factor or a divisor may stand for the batch's size.
    terms = _terms(course, lambda node: node.operation in _NEUTRAL)
    return "sum" if {node.reduction for node in terms} == {"sum"} else None


def is_of_transformers(course: Course) -> bool:
    """Whether the loss is a model's own, which Trainer knows how to accumulate."""
    terms = _terms(course, lambda node: node.operation in (*_NEUTRAL, "Div", "Mul"))
    calls = {course.call_of(node.number) for node in terms}
    layers = (None if call is None else course.layers[course.calls[call].layer] for call in calls)
    return bool(calls) and all(
        it is not None and OF_TRANSFORMERS in it.bases and not it.is_users for it in layers
    )


def _terms(course: Course, is_passed: Callable[[Node], bool]) -> Iterator[Node]:
    def leads_on(node: Node) -> bool:
        return is_passed(node) and elements(node) == 1

    roots = course.numbered(number for stage in course.stages for number in stage.roots)
    # A reentrant checkpoint's backward pass starts from no loss, nor does one for an input's gradient.
    losses = (root for root in roots if elements(root) == 1)
    return filterfalse(leads_on, reached(losses, lambda it: course.inputs_of(it) if leads_on(it) else ()))


def _smoothed_by(node: Node, course: Course) -> Node | None:
    """Label smoothing adds a sum of a cross-entropy's own logarithms, and reduces it in the same way."""
    while node.operation in _SMOOTHING and (sources := course.inputs_of(node)):
        node = sources[0]
    readers = course.consumers_of(node) if node.operation == "LogSoftmax" else ()
    return next((reader for reader in readers if reader.reduction), None)


def _reduction_of(node: Node, course: Course, batch: int) -> str | None:
    if node.operation == "Sum" and (smoothed := _smoothed_by(node, course)):
        return smoothed.reduction
    if node.operation != "Mean" or elements(node) != 1:
        return node.reduction
    # The batch may have been summed over before, as in `errors.sum(0).mean()`.
    has_the_batch = any(
        it.shape and (not it.shape[0] % batch or batch in it.shape[1:2]) for it in course.inputs_of(node)
    )
    return "mean" if has_the_batch else None
