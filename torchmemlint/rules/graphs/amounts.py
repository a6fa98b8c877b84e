"""When the graphs that a loop keeps are known to come to little."""

from __future__ import annotations

from math import prod

from torchmemlint.analysis.flow.activations import batch_of, is_short_text, rounds_of
from torchmemlint.analysis.flow.keeps import Keep
from torchmemlint.analysis.flow.leaks import Graph
from torchmemlint.analysis.flow.lineage import SAME_DATA, effect_of, ingredients, name_of, new_tensors_in
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.sizes import shape_of
from torchmemlint.analysis.flow.stages import layers_behind
from torchmemlint.analysis.values.base import Loop, Over, Value
from torchmemlint.analysis.values.data import Test
from torchmemlint.knowledge.torch_operations import LEGACY_TYPES, Effect

_FROM_VALUES = LEGACY_TYPES | {"tensor"}
# Random numbers stand for a stream of data.
_DRAWN = {"rand", "randn", "randint"}
# A text that is sampled is shorter than this. At a batch of one, its graph takes about 10 MB.
_LONGEST_TEXT = 1000

# A freed graph keeps about 2.5 kB of nodes for each layer, so this many come to 10 MB.
_FEW_LAYERS_KEPT = 4000
# What is assumed of a model whose layers are not known.
_DEEP = 100


def are_few_nodes(flow: Flow, keep: Keep, graph: Graph) -> bool:
    """The freed graphs that it holds at one time come to under about 10 MB."""
    kept, layers = _graphs_kept(flow, keep), layers_behind(graph.sources)
    # The loss has about as many nodes as a layer.
    return kept is not None and kept * ((layers or _DEEP) + 1) <= _FEW_LAYERS_KEPT


def _graphs_kept(flow: Flow, keep: Keep) -> int | None:
    """None if the source sets no bound. A counted loop that draws new data stands for a longer one."""
    tests = (flow.trace.tests.get(reset.key) for reset in keep.resets)
    if periods := [test.period for test in tests if test and test.period]:
        return min(periods)
    loops = flow.leaks.loops[keep.site]
    if keep.loop.over is not Over.LOADER and not _has_fixed_data(flow, keep.loop, loops[-1]):
        return None
    conditions = (guard.test for guard in keep.site.conditions(keep.loop) if guard.truth)
    skipped = prod(each.period or 1 for each in conditions if isinstance(each, Test) and each.sign == "==")
    return prod(rounds_of(each) or 0 for each in loops) // skipped or None


def _has_fixed_data(flow: Flow, step: Loop, outermost: Loop) -> bool:
    given = [value for call in flow.steps.models_run_in(step)[:1] for value in call.arguments.values()]
    return bool(given) and all(_is_older(each, outermost) for each in given)


def _is_older(value: Value, loop: Loop) -> bool:
    """It is made before the loop, but for a move or a change of shape."""
    while value.born > loop.start and effect_of(value) in (Effect.VIEWS, *SAME_DATA) and value.index is None:
        value = value.parents[0]
    return value.born < loop.start


def reads_one_text(flow: Flow, keep: Keep) -> bool:
    """The loop takes neither batches nor observations, and carries a state over a few single tokens."""
    loop = keep.loop
    is_counted = loop.source is not None and loop.over not in (Over.LOADER, Over.CHUNKS)
    if not is_counted or (loop.count or 0) >= _LONGEST_TEXT or flow.steps.steps_environment(loop):
        return False
    states = (
        each
        for each in flow.leaks.keeps
        if each.loop is loop and each.chain.is_recurrent and not each.is_entry
    )
    return any((graph := flow.leaks.graph(each)) and _is_little(flow, each, graph) for each in states)


def _is_little(flow: Flow, keep: Keep, graph: Graph) -> bool:
    return _takes_one_token(keep, graph) or is_short_text(graph.sources, keep.carried, flow.trace)


def _takes_one_token(keep: Keep, graph: Graph) -> bool:
    """It is given one number, or the positions of one sequence for a state with a batch of one."""
    inputs = (each for source in graph.sources for each in source.parents if each not in keep.chain)
    origins = set(map(name_of, new_tensors_in(inputs)))
    is_by_position = getattr(keep.loop.source, "kind", "") == "range" and not origins & _DRAWN
    if (is_by_position or origins & _FROM_VALUES) and batch_of(keep.carried) == 1:
        return True
    made = (each for source in graph.sources for each in ingredients(source, keep.loop.start))
    return any(name_of(each) == "tensor" and shape_of(each) == (1,) for each in made)
