"""Library functions that call a function which they are given."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence

from torchmemlint.analysis.interpret import containers, heap, loops, objects, torch_calls
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.values.base import Value
from torchmemlint.analysis.values.data import ANY, Arguments, Const, Plain
from torchmemlint.analysis.values.entries import Entries
from torchmemlint.analysis.values.objects import Container, External, Instance, Lazy, Partial, Switch
from torchmemlint.knowledge.python import TREE_MAPS

_POOL = "concurrent.futures.ThreadPoolExecutor"
# No function of Python's: it gives its argument.
_IDENTITY = "builtins.<identity>"
# Containers of tensors seldom nest deeper, and one may hold itself.
_DEEPEST_TREE = 4


def call(m: Machine, path: str, arguments: Arguments, node: ast.AST) -> Value | None:
    """None for any other function."""
    if positions := TREE_MAPS.get(path.rpartition(".")[2]):
        function, tree = arguments.get(positions[0], "function"), arguments.get(positions[1], "data")
        if function and tree and (tree.is_tensor or isinstance(tree, Container)):
            return _on_leaves(m, function, tree, node)
    match path, arguments.positional:
        case "functools.partial", [function, *_]:
            return Partial(m.here(node), function, arguments.after(1))
        case "functools.reduce", [function, source, *start]:
            return _reduce(m, function, source, start, node)
        case "builtins.map", [function, *sources]:
            return _map(m, function, sources, lambda row: Arguments(list(row)), node)
        case "itertools.starmap", [function, rows]:
            return _map(m, function, [rows], lambda row: _spread(m, row[0], node), node)
        case "torch.vmap" | "torch.func.vmap", [function, *_]:
            return function
        case _, [value, *_] if path == _IDENTITY:
            return value
    return _in_pool(m, path, arguments, node) if path.startswith(_POOL) else None


def _in_pool(m: Machine, path: str, arguments: Arguments, node: ast.AST) -> Value | None:
    """A pool's threads have gradients on, whatever the mode of the thread that gives them work."""
    if path == _POOL:
        return External(path)
    if path not in (f"{_POOL}.map", f"{_POOL}.submit") or not arguments.positional:
        return None
    function = torch_calls.decorate(m, Switch(m.here(node), Const(True)), arguments.positional[0], node)
    if path.endswith(".map"):
        return m.call(External("builtins.map"), arguments.after(1).behind(function), node)
    result = m.call(function, arguments.after(1), node)
    future = Instance(m.here(node), None)
    objects.set_attribute(
        m, future, "result", Partial(m.here(node), External(_IDENTITY), Arguments([result])), node
    )
    return future


def _map(
    m: Machine,
    function: Value,
    sources: list[Value],
    arguments_for: Callable[[Sequence[Value]], Arguments],
    node: ast.AST,
) -> Lazy:
    frame = m.frame

    def make(row: Sequence[Value]) -> Value:
        context = m.context.copy()
        context.frame = frame
        with m.within(context):
            return m.call(function, arguments_for(row), node)

    lazy = Lazy(m.here(node), tuple(sources), make)
    lazy.put(function)
    return lazy


def _spread(m: Machine, row: Value, node: ast.AST) -> Arguments:
    known = loops.elements(m, row, node)
    return Arguments(known) if known else Arguments(starred=m.item_of(row, node))


def _reduce(m: Machine, function: Value, source: Value, start: list[Value], node: ast.AST) -> Value:
    items: list[Value] = []
    loops.for_each(m, containers.collect(m, "list", [source], node), node, items.append)
    result, *others = [*start, *items] or [Const(None)]
    for item in others or items:
        result = m.call(function, Arguments([result, item]), node)
    return result


def _on_leaves(m: Machine, function: Value, tree: Value, node: ast.AST, depth: int = _DEEPEST_TREE) -> Value:
    if isinstance(tree, Const | Plain):
        return tree
    if not (isinstance(tree, Container) and depth):
        return m.call(function, Arguments([tree]), node)
    keys = [key for key, cell in tree.cells.items() if cell.value and key is not ANY]
    entries = {
        key: _on_leaves(m, function, heap.load(m, tree, Const(key), node), node, depth - 1) for key in keys
    }
    made = heap.allocate(m, tree.kind, entries, node)
    made.fields = tree.fields
    if not tree.is_exact:
        others = _on_leaves(m, function, heap.load_any(m, tree, node), node, depth - 1)
        heap.open_with(made, Entries(made.site, (others,)))
    return made
