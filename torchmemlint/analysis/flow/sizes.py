"""How large a value is, as far as the source shows."""

from __future__ import annotations

from math import prod

from torchmemlint.analysis.flow.graphs import Graphs
from torchmemlint.analysis.flow.lineage import SAME_DATA, effect_of
from torchmemlint.analysis.values.base import Value
from torchmemlint.analysis.values.data import (
    Alias,
    Call,
    Carried,
    Choice,
    Const,
    Input,
    Item,
    Member,
    Plain,
    Result,
    Tensor,
    constant,
    integer,
)
from torchmemlint.analysis.values.objects import Container, Network
from torchmemlint.knowledge.libraries import scores_vocabulary, transformers
from torchmemlint.knowledge.torch_layers import CONTAINERS, SIZINGS
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.project.work import reachable

Shape = tuple[int | None, ...]
# For 10,000 items, so many floats come to 10 MB.
_WIDE = 256
_KEEP_SIZE = (Effect.KEEPS, Effect.VIEWS, Effect.JOINS, *SAME_DATA)


def shape_of(value: Value) -> Shape | None:
    match value:
        case Tensor(shape=None, parents=[source, *_]) if value.effect in SAME_DATA:
            return shape_of(source)
        case Tensor():
            return value.shape
        case Result():
            return _shape_of_result(value)
        case Alias(parents=[entry], is_whole=False):
            return shape_of(entry)
    sample = _sample_for(value)
    return shape_of(sample) if sample and sample is not value else None


def _shape_of_result(result: Result) -> Shape | None:
    layer, given = result.call.callee, result.call.arguments.positional
    if isinstance(layer, Network) and layer.layer == "Linear" and given and (shape := shape_of(given[0])):
        return *shape[:-1], integer(layer.arguments.get(1, "out_features"))
    return None


def _sample_for(value: Value) -> Value | None:
    """What a list of batches was built from, for one of its items or their members."""
    match value:
        case Item(parents=[Alias(via=Container() as batches)]) if len(batches.members()) == 1:
            return batches.members()[0]
        case Member() if isinstance(row := _sample_for(value.parents[0]), Container):
            return row.cells[value.key].value if value.key in row.cells else None
    return None


def elements_of(value: Value) -> int | None:
    shape = shape_of(value)
    return None if shape is None or None in shape else prod(size or 0 for size in shape)


def sizes_of(layer: Network) -> dict[str, int]:
    """Those of its arguments that are known numbers. None are, if one that makes it smaller is not."""
    names = SIZINGS[layer.layer].arguments if layer.layer in SIZINGS else ()
    given = dict(zip(names, layer.arguments.positional, strict=False)) | layer.arguments.keywords
    sizes = {name: size for name, value in given.items() if isinstance(size := constant(value), int)}
    return {} if (given.keys() - sizes.keys()) & {"groups", "proj_size"} else sizes


def weights_of_layer(layer: Network) -> int | None:
    try:
        return SIZINGS[layer.layer].count(sizes_of(layer))
    except KeyError:
        return None


def has_fewer_weights(network: Value, limit: int) -> bool:
    """Only if the sizes of all its layers are known. A layer that is shared counts once."""
    total = 0
    for part in parts_of(network):
        if not isinstance(part, Network) or part.construct:
            return False
        if part.cls is None and part.layer not in CONTAINERS and part.has_weights:
            total += weights_of_layer(part) or limit
    return 0 < total < limit


def parts_of(network: Value) -> list[Value]:
    """It, and all that may be a layer of it."""

    def inside(each: Value) -> list[Value]:
        parts: list[Value] = []
        if isinstance(each, Network) and each.cls:
            parts = [cell.value for key, cell in each.cells.items() if cell.value and isinstance(key, str)]
        elif isinstance(each, Network) and each.layer in CONTAINERS:
            parts = list(each.parents)
        return [part for part in parts if not isinstance(part, Const | Plain)]

    return list(reachable([network], inside))


def may_have_narrow_output(model: Value) -> bool:
    """It ends in a linear layer that is not known to be wide. Most give class scores or latent codes."""
    match [each for each in parts_of(model) if getattr(each, "has_weights", True)]:
        case [*_, Network(layer="Linear") as last]:
            return (integer(last.arguments.get(1, "out_features")) or 0) < _WIDE
    return False


def is_language_model(model: Value) -> bool:
    """It may be one of several, and be wrapped, as by an adapter."""

    def wrapped(each: Value) -> tuple[Value, ...]:
        is_adapter = isinstance(each, Network) and each.path.endswith(transformers.ADAPTERS)
        return each.parents if is_adapter or isinstance(each, Choice | Alias) else ()

    models = (each.subject for each in reachable([model], wrapped))
    return any(isinstance(each, Network) and scores_vocabulary(each.path) for each in models)


def input_shapes(call: Call) -> set[Shape]:
    """Of the new tensors that its first argument is computed from. One that is not known is empty."""

    def computed_from(value: Value) -> tuple[Value, ...]:
        is_origin = effect_of(value) is Effect.CUTS or value.is_object or isinstance(value, Carried)
        return () if is_origin else value.parents

    inputs = reachable(call.arguments.positional[:1], computed_from)
    return {shape_of(each) or () for each in inputs if effect_of(each) is Effect.CUTS}


class Sizes:
    def __init__(self, graphs: Graphs) -> None:
        self._graphs = graphs

    def models_behind(self, value: Value) -> list[Value]:
        """Those whose output it is, or is as large as."""
        calls = (each.call for each in reachable([value], _as_large) if isinstance(each, Result))
        return [
            each.callee
            for each in calls
            if self._graphs.modules.runs(each) and self._graphs.has_weights(each.callee)
        ]

    def is_batch_sized(self, value: Value) -> bool:
        """It is, or holds, a model's output or a part of a step's batch. A loss or a count is not."""
        for each in reachable([value], self._parts_as_large):
            match each:
                # A module that compares two things gives a score.
                case Result(call=call) if len(call.arguments.positional) < 2 and not self._is_a_loss(each):
                    if self._graphs.modules.runs(call):
                        return True
                case Member(home=Input(is_parameter=True)):
                    return True
        return False

    def _parts_as_large(self, value: Value) -> list[Value]:
        if isinstance(value, Container):
            return value.members()
        if isinstance(value, Tensor):
            return [] if self._is_a_loss(value) else _as_large(value)[:1]
        return list(value.parents) if isinstance(value, Choice | Alias) else []

    def _is_a_loss(self, value: Value) -> bool:
        return value in self._graphs.evidence.roots


def _as_large(value: Value) -> list[Value]:
    """What it is made from, unless it is smaller than that."""
    match value:
        case Tensor() if value.effect not in _KEEP_SIZE or value.is_integer:
            return []
        case Member(key="loss") | Result() | Plain() | Carried():
            return []
    return [] if value.is_object else list(value.parents)
