"""Whether the graph of one forward pass is small, by the sizes that the source gives."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from math import prod

from torchmemlint.analysis.flow.lineage import earlier_forms, name_of, new_tensors_in
from torchmemlint.analysis.flow.sizes import parts_of, shape_of
from torchmemlint.analysis.flow.steps import streams_in
from torchmemlint.analysis.values.base import Loop, Over, Site, Value
from torchmemlint.analysis.values.data import Call, Result, Tensor, integer
from torchmemlint.analysis.values.objects import External, Network, Stream
from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.knowledge.libraries import vision
from torchmemlint.project.work import reachable

# With each layer's input and output saved in float32, so many outputs come to 10 MB.
_SMALL_GRAPH = 1_250_000
# What is assumed where the source gives no batch size. Few batches are larger.
_LARGE_BATCH = 2048
# Pooling nearly always halves both sides of an image.
_POOLED = 4


def is_small_graph(sources: list[Value]) -> bool:
    """`sources` are the outputs of the layers that record it."""
    outputs = sorted((each for each in sources if isinstance(each, Result)), key=lambda each: each.born)
    if not outputs:
        return False
    loader = _loader_of(outputs[0])
    size = _outputs_for_one_item(outputs, _pixels(loader)) * _batch_size(outputs[0], loader)
    return 0 < size < _SMALL_GRAPH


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


def rounds_of(loop: Loop) -> int | None:
    """At most so many. A loader's are known for the well-known data sets."""
    for loader in streams_in(loop.source):
        match loader:
            case Stream(kind="loader", parents=[Result(call=Call(callee=External(path=dataset)))]):
                batch = integer(loader.arguments.get(1, "batch_size"))
                return vision.images_in(dataset) // batch or None if batch else None
    return loop.count if loop.over is Over.UNKNOWN else None


def _outputs_for_one_item(outputs: list[Result], pixels: int) -> int:
    """0 if a size is not known."""
    total = size = 0
    for stage, repeats in _stages(outputs):
        if name_of(stage) in layers.POOLING or getattr(stage, "layer", "") in layers.POOLING:
            pixels //= _POOLED
            continue
        if not isinstance(stage, Network) or stage.construct:
            return 0
        if stage.cls or stage.layer in layers.CONTAINERS or not stage.has_weights:
            continue
        if stage.layer == "Conv2d":
            pixels //= (integer(stage.arguments.get(3, "stride")) or 1) ** 2
        if stage.layer not in layers.NORMALISATIONS:
            size = _output_size(stage, pixels)
            if not size * repeats:
                return 0
        total += size * repeats
    return total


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


def _rounds_inside_modules(site: Site) -> int:
    loops = (each for each in site.loops() if isinstance(each.frame.receiver, Network))
    return prod(each.count or 0 for each in loops if each.frame.scope.name == "forward" and _is_written(each))


def _rounds_since(part: Site, whole: Site) -> int:
    """A layer that a loop builds stands for one from each round."""
    return prod(each.count or 0 for each in set(part.loops()) - set(whole.loops()) if _is_written(each))


def _is_written(loop: Loop) -> bool:
    return loop.over is not Over.CALLS


def _loader_of(output: Value) -> Stream | None:
    sources = (each for loop in output.site.loops() for each in streams_in(loop.source))
    return next((each for each in sources if isinstance(each, Stream) and each.kind == "loader"), None)


def _batch_size(output: Result, loader: Stream | None) -> int:
    """For linear layers, each position of a sequence is an item."""
    shape = next(map(shape_of, output.call.arguments.positional), None)
    if shape and None not in shape[:-1]:
        return prod(size or 0 for size in shape[:-1])
    return (loader and integer(loader.arguments.get(1, "batch_size"))) or _LARGE_BATCH


def _pixels(loader: Stream | None) -> int:
    """Of each image, if the data set is one of the well-known small ones. Otherwise 0."""
    dataset = loader and loader.parents[0]
    if not isinstance(dataset, Result) or vision.RESIZING & dataset.site.frame.scope.module.called:
        return 0
    return vision.pixels_in(getattr(dataset.call.callee, "path", ""))


def has_batch_of_one(state: Value) -> bool:
    """A recurrent state began as `zeros(layers, 1, width)` or `zeros(1, width)`."""
    shapes = map(shape_of, new_tensors_in([state]))
    return {shape[-2] for shape in shapes if shape and len(shape) in (2, 3)} == {1}


def is_one_row(batch: Value) -> bool:
    """It is cut from a batch as `rows[i : i + 1]` is."""
    for form in earlier_forms(batch):
        index = getattr(form.site.node, "slice", None) if form.index else None
        match index.elts[0] if isinstance(index, ast.Tuple) and index.elts else index:
            case ast.Slice(ast.Name(first), ast.BinOp(ast.Name(last), ast.Add(), ast.Constant(1))):
                return first == last
    return False
