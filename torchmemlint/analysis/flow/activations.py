"""Whether the graph of one forward pass is small, by the sizes that the source gives."""

from __future__ import annotations

import ast
from math import prod

from torchmemlint.analysis.flow.lineage import earlier_forms, members, new_tensors_in
from torchmemlint.analysis.flow.sizes import shape_of
from torchmemlint.analysis.flow.stages import is_unrolled, outputs_for_one_item
from torchmemlint.analysis.flow.widths import (
    LARGE_BATCH,
    is_shallow,
    numbers_recorded,
    reads_tokens,
    whole_models,
)
from torchmemlint.analysis.values.base import Loop, Over, Value
from torchmemlint.analysis.values.data import Call, Item, Result, integer
from torchmemlint.analysis.values.objects import External, Stream, streams_in
from torchmemlint.analysis.values.trace import Trace
from torchmemlint.knowledge.libraries import vision
from torchmemlint.project.modules import Module

# With each layer's input and output saved in float32, so many outputs come to 10 MB.
_SMALL_GRAPH = 1_250_000
# So few items to a batch are large ones, such as all the pixels of an image.
_TINY_BATCH = 4


def is_small_graph(sources: list[Value], trace: Trace, module: Module) -> bool:
    """`sources` are the outputs of the layers that record it, and `module` is the checked file."""
    models = _own_models(sources, trace, module)
    if models and 0 < _numbers_recorded(sources, models, trace) < _SMALL_GRAPH:
        return True
    return _are_shallow(models, sources) and not _has_batches(sources)


def is_shallow_graph(sources: list[Value], trace: Trace, module: Module) -> bool:
    """Its size is not known, but it holds little more than the forward pass needs without one."""
    models = _own_models(sources, trace, module)
    return _are_shallow(models, sources) and not _numbers_recorded(sources, models, trace)


def _own_models(sources: list[Value], trace: Trace, module: Module) -> list[Value]:
    """A helper that another file gives a small model may serve large ones too."""
    models = whole_models(sources, trace)
    return models if all(each.site.frame.scope.module is module for each in models) else []


def _are_shallow(models: list[Value], sources: list[Value]) -> bool:
    return bool(models) and all(map(is_shallow, models)) and not any(map(is_unrolled, sources))


def _has_batches(sources: list[Value]) -> bool:
    """Otherwise their size is a mere guess."""
    loops = (loop for each in sources for loop in each.site.loops())
    shapes = (shape_of(given) for each in sources if isinstance(each, Result) for given in each.parents)
    return any(loop.over is Over.LOADER or loop.hook for loop in loops) or any(shapes)


def _numbers_recorded(sources: list[Value], models: list[Value], trace: Trace) -> int:
    """0 if a size is not known."""
    outputs = sorted((each for each in sources if isinstance(each, Result)), key=lambda each: each.born)
    if not outputs:
        return 0
    loader = _loader_of(outputs[0]) or _like_training(outputs[0], trace)
    batch = _batch_size(outputs[0], loader)
    size = outputs_for_one_item(outputs, _pixels(loader)) * (batch or LARGE_BATCH)
    return size or numbers_recorded(models, batch)


def is_narrow(model: Value) -> bool:
    """It records little for a large batch."""
    return 0 < numbers_recorded([model], None) < _SMALL_GRAPH


def is_short_text(sources: list[Value], state: Value, trace: Trace) -> bool:
    """A small model reads tokens, and the graphs of one text are few."""
    models = whole_models(sources, trace)
    return reads_tokens(models) and 0 < numbers_recorded(models, batch_of(state)) < _SMALL_GRAPH


def rounds_of(loop: Loop) -> int | None:
    """At most so many. A loader's are known for the well-known data sets."""
    for loader in streams_in(loop.source):
        match loader:
            case Stream(kind="loader", parents=[Result(call=Call(callee=External(path=dataset)))]):
                batch = integer(loader.arguments.get(1, "batch_size"))
                return vision.images_in(dataset) // batch or None if batch else None
    return loop.count if loop.over is Over.UNKNOWN else None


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
