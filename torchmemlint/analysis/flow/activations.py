"""Whether the graph of one forward pass is small, by the sizes that the source gives."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from math import prod

from torchmemlint.analysis.flow.lineage import earlier_forms, members, name_of, new_tensors_in
from torchmemlint.analysis.flow.sizes import parts_of, shape_of
from torchmemlint.analysis.flow.widths import (
    LARGE_BATCH,
    is_shallow,
    numbers_recorded,
    reads_tokens,
    whole_models,
)
from torchmemlint.analysis.values.base import Loop, Over, Site, Value
from torchmemlint.analysis.values.data import Call, Item, Result, Tensor, integer
from torchmemlint.analysis.values.objects import Container, External, Network, Stream, streams_in
from torchmemlint.analysis.values.trace import Trace
from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.knowledge.libraries import vision
from torchmemlint.project.modules import Module
from torchmemlint.project.work import reachable

# With each layer's input and output saved in float32, so many outputs come to 10 MB.
_SMALL_GRAPH = 1_250_000
# So few items to a batch are large ones, such as all the pixels of an image.
_TINY_BATCH = 4
# Pooling nearly always halves both sides of an image.
_POOLED = 4
_NO_REPEATS = (Over.CALLS, Over.PARTS)


def is_small_graph(sources: list[Value], trace: Trace, module: Module) -> bool:
    """`sources` are the outputs of the layers that record it, and `module` is the checked file."""
    models = whole_models(sources, trace)
    # A helper that another file gives a small model may serve large ones too.
    if any(each.site.frame.scope.module is not module for each in models):
        return False
    if size := _numbers_recorded(sources, models, trace):
        return size < _SMALL_GRAPH
    return is_shallow(models) and not any(map(_is_unrolled, sources))


def _numbers_recorded(sources: list[Value], models: list[Value], trace: Trace) -> int:
    """0 if a size is not known."""
    outputs = sorted((each for each in sources if isinstance(each, Result)), key=lambda each: each.born)
    if not outputs:
        return 0
    loader = _loader_of(outputs[0]) or _like_training(outputs[0], trace)
    batch = _batch_size(outputs[0], loader)
    size = _outputs_for_one_item(outputs, _pixels(loader)) * (batch or LARGE_BATCH)
    return size or numbers_recorded(models, batch)


def is_narrow(model: Value) -> bool:
    """It records little for a large batch."""
    return 0 < numbers_recorded([model], None) < _SMALL_GRAPH


def is_short_text(sources: list[Value], state: Value, trace: Trace) -> bool:
    """A small model reads tokens, and the graphs of one text are few."""
    models = whole_models(sources, trace)
    return reads_tokens(models) and 0 < numbers_recorded(models, batch_of(state)) < _SMALL_GRAPH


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
            pixels //= _area(stage.arguments.get(3, "stride"))
        if stage.layer not in layers.NORMALISATIONS:
            size = _output_size(stage, pixels)
            if not size * repeats:
                return 0
        total += size * repeats
    return total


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


def _is_unrolled(output: Value) -> bool:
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


def _loader_of(output: Value) -> Stream | None:
    loops = list(output.site.loops())
    # A generator's loop hands its items on to the one that takes what it yields.
    items = (
        part for loop in loops for item in loop.items for part in members(item) if isinstance(part, Item)
    )
    given = [*(loop.source for loop in loops), *(item.parents[0] for item in items)]
    sources = (each for source in given for each in streams_in(source))
    return next((each for each in sources if isinstance(each, Stream) and each.kind == "loader"), None)


def _like_training(output: Result, trace: Trace) -> Stream | None:
    """What a loop picks for each of its rounds is taken to be no larger than the program's batches."""
    call = next(
        (each for each in trace.calls if each.site.time <= output.born <= (each.end or 0)), output.call
    )
    loop, given = call.site.context.loop, call.arguments.values()[:1]
    if not (loop and given and loop.over is Over.UNKNOWN and earlier_forms(given[0])[-1].born > loop.start):
        return None
    loaders = [each.result for each in trace.named("loader") if isinstance(each.result, Stream)]
    return max(
        loaders, key=lambda each: integer(each.arguments.get(1, "batch_size")) or LARGE_BATCH, default=None
    )


def _batch_size(output: Result, loader: Stream | None) -> int | None:
    """For linear layers, each position of a sequence is an item."""
    shape = next(map(shape_of, output.call.arguments.positional), None)
    if shape and None not in shape[:-1]:
        return prod(size or 0 for size in shape[:-1])
    size = (loader and integer(loader.arguments.get(1, "batch_size"))) or 0
    return size if size >= _TINY_BATCH or (size and _pixels(loader)) else None


def _pixels(loader: Stream | None) -> int:
    """Of each image, if the data set is one of the well-known small ones. Otherwise 0."""
    dataset = loader and loader.parents[0]
    if not isinstance(dataset, Result) or vision.RESIZING & dataset.site.frame.scope.module.called:
        return 0
    return vision.pixels_in(getattr(dataset.call.callee, "path", ""))


def batch_of(state: Value) -> int | None:
    """For a recurrent state that began as `zeros(layers, batch, width)` or `zeros(batch, width)`."""
    shapes = map(shape_of, new_tensors_in([state]))
    sizes = {shape[-2] for shape in shapes if shape and len(shape) in (2, 3)}
    return sizes.pop() if len(sizes) == 1 else None


def is_one_row(batch: Value) -> bool:
    """It is cut from a batch as `rows[i : i + 1]` is."""
    for form in earlier_forms(batch):
        index = getattr(form.site.node, "slice", None) if form.index else None
        match index.elts[0] if isinstance(index, ast.Tuple) and index.elts else index:
            case ast.Slice(ast.Name(first), ast.BinOp(ast.Name(last), ast.Add(), ast.Constant(1))):
                return first == last
    return False
