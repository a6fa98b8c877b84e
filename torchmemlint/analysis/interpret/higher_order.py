"""Library functions that call a function which they are given."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence

from torchmemlint.analysis.interpret import heap, loops, objects, torch_calls
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.values.base import Over, Value
from torchmemlint.analysis.values.data import Arguments, Const, Plain
from torchmemlint.analysis.values.entries import Entries
from torchmemlint.analysis.values.objects import (
    Container,
    External,
    Function,
    Instance,
    Lazy,
    Native,
    Partial,
    Switch,
)
from torchmemlint.knowledge.libraries import library_of

_THREAD = "threading.Thread"
_POOL = "concurrent.futures.ThreadPoolExecutor"
# Containers of tensors seldom nest deeper, and one may hold itself.
_DEEPEST_TREE = 4


def call(m: Machine, path: str, arguments: Arguments, node: ast.AST) -> Value | None:
    """None for any other function."""
    if positions := library_of(path).tree_maps.get(path.rpartition(".")[2]):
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
            return _map(m, function, [rows], lambda row: loops.spread(m, row[0], node), node)
        case _ if path == _THREAD and (target := arguments.get(1, "target")):
            return _thread(m, target, arguments, node)
        case "torch.vmap" | "torch.func.vmap", [function, *_]:
            return function
    return _in_pool(m, path, arguments, node) if path.startswith(_POOL) else None


def _in_pool(m: Machine, path: str, arguments: Arguments, node: ast.AST) -> Value | None:
    if path == _POOL:
        return External(path)
    if path not in (f"{_POOL}.map", f"{_POOL}.submit") or not arguments.positional:
        return None
    function = _in_a_thread(m, arguments.positional[0], node)
    if path.endswith(".map"):
        return m.call(External("builtins.map"), arguments.after(1).behind(function), node)
    result = m.call(function, arguments.after(1), node)
    get = Partial(m.here(node), Native(lambda *_: result), Arguments([result]))
    return objects.with_methods(m, {"result": get}, node)


def _thread(m: Machine, target: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    given = loops.spread(m, row, node) if (row := arguments.get(3, "args")) else Arguments()
    named = arguments.get(4, "kwargs")
    if isinstance(named, Container) and named.is_exact:
        given.keywords = {str(key): each for key, each in heap.load_known(m, named, node).items()}
    elif named:
        return None
    start = _starter(m, target, given, node)
    return start and objects.with_methods(m, {"start": start}, node)


def starter_of(m: Machine, thread: Value, node: ast.AST) -> Value | None:
    """The `start` of a subclass of `Thread`."""
    if not (isinstance(thread, Instance) and _THREAD in thread.ancestry.external):
        return None
    run = objects.known_attribute(m, thread, "run", node)
    return run and _starter(m, run, Arguments(), node)


def _starter(m: Machine, target: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    """A thread does its work when it is started, unless it waits in a loop for what others give it."""
    if isinstance(target, Function) and any(isinstance(each, ast.While) for each in target.scope.uses.loops):
        return None
    if not target.is_object or arguments.starred:
        return None
    return Partial(m.here(node), _in_a_thread(m, target, node), arguments)


def _in_a_thread(m: Machine, function: Value, node: ast.AST) -> Value:
    """A thread has gradients on, whatever the mode of the one that gives it work."""
    return torch_calls.decorate(m, Switch(m.here(node), Const(True)), function, node)


def _map(
    m: Machine,
    function: Value,
    sources: list[Value],
    arguments_for: Callable[[Sequence[Value]], Arguments],
    node: ast.AST,
) -> Lazy:
    frame = m.frame

    def make(row: Sequence[Value]) -> Value:
        with m.inside(frame):
            return m.call(function, arguments_for(row), node)

    lazy = Lazy(m.here(node), tuple(sources), make)
    lazy.put(function)
    return lazy


def _reduce(m: Machine, function: Value, source: Value, start: list[Value], node: ast.AST) -> Value:
    if not start and (known := loops.elements(m, source, node)):
        start, source = known[:1], heap.sequence(m, "tuple", known[1:], node)
    total = heap.sequence(m, "list", start or [loops.some_item_of(m, source, node)], node)

    def add(item: Value) -> None:
        result = m.call(function, Arguments([heap.load(m, total, Const(0), node), item]), node)
        heap.store_at(m, total, 0, result, node)

    go_through = loops.iterate if loops.over(source) is Over.LOADER else loops.for_each
    go_through(m, source, node, add)
    return heap.load(m, total, Const(0), node)


def _on_leaves(m: Machine, function: Value, tree: Value, node: ast.AST, depth: int = _DEEPEST_TREE) -> Value:
    if isinstance(tree, Const | Plain):
        return tree
    if not (isinstance(tree, Container) and depth):
        return m.call(function, Arguments([tree]), node)
    known = heap.load_known(m, tree, node)
    entries = {key: _on_leaves(m, function, value, node, depth - 1) for key, value in known.items()}
    made = heap.allocate(m, tree.kind, entries, node)
    made.fields = tree.fields
    if not tree.is_exact:
        others = _on_leaves(m, function, heap.load_any(m, tree, node), node, depth - 1)
        heap.open_with(made, Entries(made.site, (others,)))
    return made
