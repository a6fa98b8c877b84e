"""How much a model without images or attention records, by the widths of its layers."""

from __future__ import annotations

from math import prod

from torchmemlint.analysis.flow.sizes import sizes_of
from torchmemlint.analysis.flow.weights import weighted_parts
from torchmemlint.analysis.values.base import Over, Value
from torchmemlint.analysis.values.data import Call, Result, integer
from torchmemlint.analysis.values.objects import External, Network
from torchmemlint.analysis.values.trace import Trace
from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.project.work import reachable

# What is assumed where the source does not say: the length of a sequence or the nodes of a graph; the edges
# of a node; how many layers a loop builds; and how many times wider than its input a head is.
_POSITIONS, _EDGES, _REPEATS, _FAN_OUT = 32, 4, 8, 4
# Few batches have more rows, with the positions of their sequences.
LARGE_BATCH = 2048
_OF_GRAPHS = "message passing"
_FLAT = layers.TABLES | {"Linear", _OF_GRAPHS}
# Inference holds a layer's input and its output anyway, and so many layers record about twice that.
_FEW_LAYERS = 4
# One layer of this width records 10 MB for a large batch.
_WIDE = 1024
# A weight and a bias.
_TENSORS_OF_A_LAYER = 2
_WIDTHS = {
    "Linear": "out_features",
    "Embedding": "embedding_dim",
    "EmbeddingBag": "embedding_dim",
    "Conv1d": "out_channels",
}


def whole_models(sources: list[Value], trace: Trace) -> list[Value]:
    """The whole models that give those outputs. One that is read from a file is the one that was saved."""
    loaded = {each.result for each in trace.named("torch.load")}
    saved = [each.subject for call in trace.named("torch.save") if (each := call.arguments.get(0, "obj"))]
    found: list[Value] = []
    for source in sources:
        running = [each.frame.receiver for each in source.site.stack() if each.context.depth]
        around = [each for each in running if isinstance(each, Network)][-1:]
        if not isinstance(source, Result):
            found += around
            continue
        homes = list(source.call.callee.homes())
        whole = [each for each in homes if isinstance(each, Network)][-1:]
        restored = [each for each in saved if isinstance(each, Network) and loaded.intersection(homes)]
        found += whole or restored or around or [source]
    return list(dict.fromkeys(found))


def numbers_recorded(models: list[Value], batch: int | None) -> int:
    """For a batch of that size, or of one that is not known. 0 if a width is not known."""
    parts = [each for model in models for each in weighted_parts(model) if not each.is_tensor]
    kinds = set(map(kind_of, parts))
    has_positions = not kinds.isdisjoint((*layers.OF_SEQUENCES, _OF_GRAPHS))
    # Attention, whose cost goes with the square of the length, nearly always comes with this.
    if has_positions and "LayerNorm" in kinds:
        return 0
    widths = {each: _width(each) for each in parts if kind_of(each) not in layers.NORMALISATIONS}
    match [each for each, width in widths.items() if not width]:
        case [Network(layer="Linear") as head]:
            widths[head] = _FAN_OUT * sizes_of(head).get("in_features", 0)
    if not all(widths.values()):
        return 0
    rows = batch * (_POSITIONS if has_positions else 1) if batch else LARGE_BATCH
    return rows * sum(width * _copies(each) for each, width in widths.items())


def is_shallow(model: Value) -> bool:
    """It has a few flat layers, so a graph holds little more than the layer that is running."""
    tensors = 0
    for part in weighted_parts(model):
        if kind_of(part) in _FLAT and _width(part) < _WIDE:
            tensors += _TENSORS_OF_A_LAYER * _copies(part)
        elif part.is_tensor:
            tensors += _copies(part)
        elif kind_of(part) not in layers.NORMALISATIONS:
            return False
    return 0 < tensors <= _TENSORS_OF_A_LAYER * _FEW_LAYERS


def reads_tokens(models: list[Value]) -> bool:
    return any(kind_of(part) == "Embedding" for model in models for part in weighted_parts(model))


def kind_of(part: Value) -> str:
    match part:
        case Result(call=Call(callee=External(path=path))) if path.startswith(layers.GRAPH_PACKAGES):
            return _OF_GRAPHS
    return part.layer if isinstance(part, Network) else ""


def _width(layer: Value) -> int:
    if isinstance(layer, Result) and kind_of(layer):
        given = layer.call.arguments.values()
        inner = [_width(part) for each in given if isinstance(each, Network) for part in weighted_parts(each)]
        return _EDGES * max([*inner, *filter(None, map(integer, given))], default=0)
    sizes = sizes_of(layer) if isinstance(layer, Network) else {}
    if gates := layers.GATES.get(kind_of(layer).removesuffix("Cell")):
        directions = 1 + sizes.get("bidirectional", 0)
        return gates * sizes.get("hidden_size", 0) * sizes.get("num_layers", 1) * directions
    return sizes.get(_WIDTHS.get(kind_of(layer), ""), 0)


def _copies(layer: Value) -> int:
    """A layer that a loop builds stands for one from each round."""
    loops = {loop for each in reachable([layer], _builders) for loop in each.site.loops()}
    return prod(each.count or _REPEATS for each in loops if each.over is not Over.CALLS)


def _builders(part: Value) -> list[Value]:
    """A module's constructor may be run only when it is first used, outside the loop that called it."""
    frames = (each.frame for each in part.site.stack() if each.frame.scope.name == "__init__")
    return [each.receiver for each in frames if isinstance(each.receiver, Network)]
