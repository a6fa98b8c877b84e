"""The layers that a forward pass goes through, and how large the output of each is."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile
from math import isqrt, prod

from torchmemlint.analysis.flow.lineage import name_of
from torchmemlint.analysis.flow.sizes import parts_of, sizes_of
from torchmemlint.analysis.flow.widths import kind_of
from torchmemlint.analysis.values.base import Loop, Over, Site, Value
from torchmemlint.analysis.values.data import Result, Tensor, integer
from torchmemlint.analysis.values.objects import Container, Network
from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.project.work import reachable

# Pooling nearly always halves both sides of an image.
_POOLED_SIDE = 2
_NO_REPEATS = (Over.CALLS, Over.PARTS)


def layers_behind(sources: list[Value]) -> int:
    """How many layers with weights give those outputs. 0 if that is not known."""
    outputs = sorted((each for each in sources if isinstance(each, Result)), key=lambda each: each.born)
    total = 0
    for stage, repeats in _stages(outputs) if outputs else ():
        if isinstance(stage, Tensor):
            continue
        if not (isinstance(stage, Network) and repeats) or stage.construct or not (stage.cls or stage.layer):
            return 0
        if stage.layer in layers.RETURN_TUPLES | layers.FAST_PATH:
            # It has nodes for each position or each of its own layers.
            return 0
        total += repeats * (stage.layer in layers.WEIGHTED)
    return total


def outputs_for_one_item(outputs: list[Result], pixels: int) -> int:
    """0 if a size is not known."""
    total = size = 0
    stages = list(_stages(outputs))
    pixels = pixels or _pixels_that_fit([stage for stage, _ in stages])
    for stage, repeats in stages:
        if _pools(stage):
            pixels //= _POOLED_SIDE**2
            continue
        if not isinstance(stage, Network) or stage.construct:
            return 0
        if stage.cls or stage.layer in layers.CONTAINERS or not stage.has_weights:
            continue
        if stage.layer == "Conv2d":
            pixels //= _area(stage.arguments.get(3, "stride"))
        if stage.layer not in layers.NORMALISATIONS:
            size = _output_size(stage, pixels)
            if not size * repeats:
                return 0
        total += size * repeats
    return total


def _pools(stage: Value) -> bool:
    return name_of(stage) in layers.POOLING or kind_of(stage) in layers.POOLING


def _pixels_that_fit(stages: list[Value]) -> int:
    """A linear layer that takes the flattened maps leaves only one size of image. 0 if there is none."""
    front = list(takewhile(lambda each: kind_of(each) != "Linear", stages))
    convolutions = [each for each in front if kind_of(each) == "Conv2d"]
    takes_any_size = any(kind_of(each).startswith("Adaptive") for each in stages)
    if takes_any_size or not convolutions or len(front) == len(stages):
        return 0
    side = _side_of_maps(convolutions[-1], stages[len(front)])
    for stage in reversed(front) if side else ():
        if _pools(stage):
            side *= _POOLED_SIDE
        elif isinstance(stage, Network) and stage.layer == "Conv2d":
            side = _side_before(stage, side)
    return side**2


def _side_of_maps(convolution: Value, linear: Value) -> int:
    """0 if they are no squares, or are pooled to single numbers."""
    assert isinstance(convolution, Network) and isinstance(linear, Network)
    channels, features = _output_size(convolution, 1), sizes_of(linear).get("in_features", 0)
    side = isqrt(features // channels) if channels else 0
    return side if side > 1 and side**2 * channels == features else 0


def _side_before(convolution: Network, side: int) -> int:
    given = convolution.arguments
    kernel, stride = (isqrt(_area(each)) for each in (given.get(2, "kernel_size"), given.get(3, "stride")))
    padding = integer(given.get(4, "padding")) or 0
    return side * stride + max(kernel - 1 - 2 * padding, 0)


def _area(sides: Value | None) -> int:
    """Of a square, or of a pair of sides. What is not known counts as 1."""
    pair = [each.value for each in sides.cells.values()] if isinstance(sides, Container) else [sides, sides]
    return prod(integer(each) or 1 for each in pair)


def _output_size(layer: Network, pixels: int) -> int:
    match layer.layer:
        case "Linear":
            return integer(layer.arguments.get(1, "out_features")) or 0
        case "Conv2d":
            return (integer(layer.arguments.get(1, "out_channels")) or 0) * pixels
    return 0


def _stages(outputs: list[Result]) -> Iterator[tuple[Value, int]]:
    """The layers and the pooling functions in their order, each with how often it runs, or 0."""
    start, given = outputs[0].born, set(outputs)
    computed = reachable(list[Value](outputs), lambda each: each.parents if each.born > start else ())
    for value in sorted(computed, key=lambda each: each.born):
        if value in given:
            assert isinstance(value, Result)
            calls = _rounds_inside_modules(value.site)
            callee = value.call.callee
            for part in parts_of(callee):
                is_listed = isinstance(part, Network) and part is not callee
                yield part, calls * (_rounds_since(part.site, callee.site) if is_listed else 1)
        elif isinstance(value, Tensor) and value.name in layers.POOLING:
            yield value, 1


def is_unrolled(output: Value) -> bool:
    """A module's own loop may run its layers many times."""
    loops = (each for each in output.site.loops() if isinstance(each.frame.receiver, Network))
    return any(each.frame.scope.name == "forward" and each.over not in _NO_REPEATS for each in loops)


def _rounds_inside_modules(site: Site) -> int:
    loops = (each for each in site.loops() if isinstance(each.frame.receiver, Network))
    return prod(each.count or 0 for each in loops if each.frame.scope.name == "forward" and _is_written(each))


def _rounds_since(part: Site, whole: Site) -> int:
    """A layer that a loop builds stands for one from each round."""
    return prod(each.count or 0 for each in set(part.loops()) - set(whole.loops()) if _is_written(each))


def _is_written(loop: Loop) -> bool:
    return loop.over is not Over.CALLS
