"""Loops, comprehensions and what they iterate over."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

from torchmemlint.analysis.interpret import branches, generators, heap, networks, objects
from torchmemlint.analysis.interpret.machine import Exit, Machine
from torchmemlint.analysis.interpret.rounds import Round
from torchmemlint.analysis.interpret.views import view
from torchmemlint.analysis.values.base import ANY, Frame, Loop, Over, Role, Value
from torchmemlint.analysis.values.data import (
    Alias,
    Arguments,
    Choice,
    Const,
    Counter,
    Item,
    Plain,
    Result,
    Unknown,
    leaves,
    objects_among,
)
from torchmemlint.analysis.values.objects import Container, Generator, Instance, Lazy, Network, Stream
from torchmemlint.knowledge import python
from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.project.trees import Comprehension, target_names
from torchmemlint.project.uses import Uses
from torchmemlint.project.work import spend

_MOST_UNROLLED = 8
# As for the phases "train" and "test". More rounds of a body that has loops cost too much.
_MOST_UNROLLED_AROUND_LOOPS = 3
# Unrolled loops multiply when they nest.
_MOST_COPIES = 32


@contextmanager
def repeating(m: Machine, node: ast.AST, over: Over, source: Value | None = None) -> Iterator[Loop]:
    outer, start = m.context, m.here(node).time
    loop = Loop(node, outer.frame, outer.loop, outer.guards, start, over=over, source=source)
    uses = outer.frame.scope.module.uses_in(node)
    loop.binds = uses.bound
    _open_resized(outer.frame, uses)
    m.trace.loops.append(loop)
    context = outer.copy()
    context.loop = loop
    one_round = Round(m, loop)
    with m.within(context):
        yield loop
        loop.runs_once = m.exit in (Exit.BREAK, Exit.RETURN)
        branches.rejoin(m, loop.left, node)
        m.exit = None
    one_round.finish()
    loop.end = m.here(node).time


def _open_resized(frame: Frame, uses: Uses) -> None:
    """A list that the loop resizes has other entries too, even before the statement that does so."""
    called = (call.func for call in uses.calls)
    receivers = [
        each.value for each in called if isinstance(each, ast.Attribute) and each.attr in python.RESIZES
    ]
    for node in (*receivers, *uses.slices_assigned):
        cell = frame.cells.get(node.id) if isinstance(node, ast.Name) else None
        if cell and isinstance(cell.value, Container) and cell.value.kind == "list":
            cell.value.is_exact = False


def run_for(m: Machine, node: ast.For | ast.AsyncFor) -> None:
    def run_round(item: Value) -> None:
        m.assign(node.target, item)
        m.run(node.body)

    iterate(m, m.evaluate(node.iter), node, run_round)
    m.run(node.orelse)


def run_while(m: Machine, node: ast.While) -> None:
    with repeating(m, node, Over.UNKNOWN):
        m.evaluate(node.test)
        m.run(node.body)
    m.run(node.orelse)


def iterate(m: Machine, source: Value, node: ast.AST, run_round: Callable[[Value], object]) -> None:
    source = _iterator(m, source, node)
    values = elements(m, source, node)
    if values is not None and _can_unroll(m, node, values):
        context, copies = m.context, m.copies
        m.copies *= len(values)
        for value in values:
            run_round(value)
            m.context = context
            if m.exit is not None:
                break
        m.copies = copies
        return
    with repeating(m, node, over(source), source) as loop:
        loop.count = len(values) if values is not None else count(source)
        grad = m.grad.value
        item = m.item_of(source, node, loop)
        is_switched = m.grad.value is not grad
        loop.items.append(item)
        run_round(item)
    if is_switched:
        m.set(m.grad, grad, m.clock)


def _can_unroll(m: Machine, node: ast.AST, values: list[Value]) -> bool:
    if m.is_exhausted or not 0 < len(values) <= _MOST_UNROLLED or m.copies * len(values) > _MOST_COPIES:
        return False
    uses = m.frame.scope.module.uses_in(node)
    return not uses.leaves_early and (len(uses.loops) <= 1 or len(values) <= _MOST_UNROLLED_AROUND_LOOPS)


def for_each(m: Machine, source: Value, node: ast.AST, take: Callable[[Value], object]) -> None:
    """What a builtin does with an iterable. That is a loop only if making the items runs code."""
    values = elements(m, source, node)
    if values is not None:
        for value in values:
            take(value)
    elif runs_code(source):
        iterate(m, source, node, take)
    else:
        take(m.item_of(source, node))


def each_of(m: Machine, source: Value, node: ast.AST) -> list[Value]:
    items: list[Value] = []
    for_each(m, source, node, items.append)
    return items


def spread(m: Machine, row: Value, node: ast.AST) -> Arguments:
    """`*row`."""
    known = elements(m, row, node)
    return Arguments(known) if known is not None else Arguments(starred=m.item_of(row, node))


def some_item_of(m: Machine, source: Value, node: ast.AST) -> Value:
    items = each_of(m, source, node)
    return m.join(items, node) if items else m.plain(node)


def runs_code(source: Value) -> bool:
    if isinstance(source, Lazy | Generator):
        return True
    return isinstance(source, Stream) and source.kind != "loader" and any(map(runs_code, source.parents))


@contextmanager
def _own_names(m: Machine, node: Comprehension) -> Iterator[None]:
    """A comprehension's variables hide the function's for as long as it runs."""
    cells = m.frame.cells
    hidden = {name: cells.pop(name, None) for each in node.generators for name in target_names(each.target)}
    yield
    for name, cell in hidden.items():
        cells.pop(name, None)
        if cell:
            cells[name] = cell


def _run_clause(
    m: Machine,
    clauses: Sequence[ast.comprehension],
    item: Value,
    node: ast.AST,
    produce: Callable[[], object],
) -> None:
    """One round of the first of a comprehension's `for` clauses."""
    clause, *inner = clauses

    def go_on(tests: list[ast.expr]) -> None:
        if tests:
            branches.branch(m, m.evaluate(tests[0]), lambda: go_on(tests[1:]), lambda: None, clause)
        elif inner:
            iterate(
                m, m.evaluate(inner[0].iter), node, lambda each: _run_clause(m, inner, each, node, produce)
            )
        else:
            produce()

    m.assign(clause.target, item)
    go_on(clause.ifs)


def comprehend(m: Machine, node: Comprehension) -> Container:
    first = node.generators[0]
    source = m.evaluate(first.iter)
    result = heap.allocate(m, "dict" if isinstance(node, ast.DictComp) else "list", {}, node)
    if len(node.generators) == 1 and not first.ifs:
        result.count = count(source)

    def produce() -> None:
        if isinstance(node, ast.DictComp):
            heap.store(m, result, m.evaluate(node.key), m.evaluate(node.value), node)
        else:
            heap.add(m, result, m.evaluate(node.elt), node)

    with _own_names(m, node):
        iterate(m, source, node, lambda item: _run_clause(m, node.generators, item, node, produce))
    return result


def defer(m: Machine, node: ast.GeneratorExp) -> Lazy:
    frame, first = m.frame, node.generators[0]

    def make(row: Sequence[Value]) -> Value:
        made: list[Value] = []
        with m.inside(frame), _own_names(m, node):
            _run_clause(m, node.generators, row[0], node, lambda: made.append(m.evaluate(node.elt)))
        return m.join(made, node) if made else m.plain(node)

    source = m.evaluate(first.iter)
    lazy = Lazy(m.here(node), (source,), make)
    lazy.is_one_to_one = len(node.generators) == 1 and not first.ifs
    for name in sorted(frame.scope.module.uses_in(node).names & frame.cells.keys()):
        if value := frame.cells[name].value:
            lazy.put(value)
    return lazy


def any_key(m: Machine, table: Container, node: ast.AST) -> Value:
    key = m.plain(node)
    key.home = table
    return key


def _iterator(m: Machine, source: Value, node: ast.AST) -> Value:
    if type(source) is Instance and not source.has_role(Role.LOADER):
        method = objects.known_attribute(m, source, "__iter__", node)
        return m.call(method, Arguments(), node) if method else source.storage or source
    return source


def elements(m: Machine, source: Value, node: ast.AST) -> list[Value] | None:
    """Its items one by one, if they are known."""
    spend()
    if isinstance(source, Container):
        if not source.is_exact or source.has_role(Role.LOADER) or len(source.cells) > heap.MOST_POSITIONS:
            return None
        if source.kind == "dict":
            return list(map(Const, source.known_keys()))
        return list(heap.load_known(m, source, node).values())
    if not isinstance(source, Stream) or source.kind not in ("zip", "enumerate", "items", "same", "lazy"):
        return None
    if not source.is_one_to_one:
        return None
    if isinstance(source, Lazy) and source.items is not None:
        return source.items
    columns = [elements(m, parent, node) for parent in source.parents]
    known = [column for column in columns if column is not None]
    if not known or len(known) < len(columns):
        return None
    if source.kind == "same":
        items = [item for column in known for item in column]
        return items if len(items) <= heap.MOST_POSITIONS else None
    if isinstance(source, Lazy):
        return _make_all(m, source, list(zip(*known, strict=False)))
    if source.kind == "enumerate":
        known.insert(0, [Const(position) for position in range(len(known[0]))])
    elif source.kind == "items" and isinstance(table := source.parents[0], Container):
        known.append([heap.load(m, table, key, node) for key in known[0]])
    return [heap.sequence(m, "tuple", row, node) for row in zip(*known, strict=False)]


def _make_all(m: Machine, lazy: Lazy, rows: list[tuple[Value, ...]]) -> list[Value] | None:
    if len(rows) <= _MOST_UNROLLED and m.copies * len(rows) <= _MOST_COPIES:
        copies, m.copies = m.copies, m.copies * max(len(rows), 1)
        lazy.items = [lazy.make(row) for row in rows]
        m.copies = copies
    return lazy.items


def over(source: Value) -> Over:
    spend()
    if source.has_role(Role.LOADER) or any(home.has_role(Role.LOADER) for home in _indexed(source)):
        return Over.LOADER
    if isinstance(source, Stream) and source.over is not Over.UNKNOWN:
        return source.over
    if isinstance(source.subject, Network) or isinstance(source.subject.home, Network):
        return Over.PARTS
    if isinstance(source, Container):
        holds_modules = any(isinstance(each, Network) for each in source.members())
        return Over.PARTS if holds_modules and source.kind != "dict" else Over.UNKNOWN
    # A wrapper, such as a progress bar, goes through what it wraps.
    inner = source.parents if isinstance(source, Stream | Choice | Result | Generator | Instance) else ()
    found = {over(each) for each in inner if isinstance(source, Stream | Choice) or _is_loader(each)}
    return next((each for each in (Over.LOADER, Over.CHUNKS, Over.PARTS) if each in found), Over.UNKNOWN)


def _is_loader(value: Value) -> bool:
    return value.has_role(Role.LOADER) or (isinstance(value, Stream) and over(value) is Over.LOADER)


def _indexed(source: Value) -> list[Value]:
    """`loaders` for `loaders[phase]`."""
    is_entry = isinstance(getattr(getattr(source, "site", None), "node", None), ast.Subscript)
    table = source.via if isinstance(source, Alias) else source.subject.home
    return [table] if is_entry and table else []


def count(source: Value) -> int | None:
    spend()
    if isinstance(source, Container):
        return len(source.cells) if source.is_exact and source.cells else source.count
    if isinstance(source, Stream):
        counts = [count(each) for each in source.parents if source.kind not in ("range", "loader")]
        if source.kind == "same" and len(counts) > 1:
            return None
        return source.count or min(filter(None, counts), default=None)
    return None


def item_of(m: Machine, source: Value, node: ast.AST, loop: Loop | None) -> Value:
    spend()
    source = _iterator(m, source, node)
    if options := objects_among(source):
        items = (item_of(m, leaf, node, loop) for leaf in options)
        # With a progress bar or without, the items are the same.
        distinct = {each.parents[0].subject if type(each) is Item else each: each for each in items}
        return m.join(list(distinct.values()), node)
    if isinstance(source, Container) and source.kind == "dict":
        return any_key(m, source, node)
    if isinstance(source, Container) and not source.has_role(Role.LOADER):
        item = heap.load_any(m, source, node)
        if loop and isinstance(item, Alias):
            item.subject = item
        return item
    if isinstance(source, Lazy) and source.items:
        return m.join(source.items, node)
    if isinstance(source, Stream):
        return _item_of_stream(m, source, node, loop)
    if isinstance(source, Generator):
        return _item_of_generator(m, source, node, loop)
    if (
        type(source) is Instance
        and (method := objects.known_attribute(m, source, "__next__", node))
        and not source.has_role(Role.LOADER)
    ):
        return m.call(method, Arguments(), node)
    if isinstance(source, Plain | Const):
        return Counter(m.here(node), loop) if loop else m.plain(node, source)
    if loop is None and not source.is_object and over(source) is not Over.LOADER:
        return heap.member(m, source, ANY, node, may_change=False)
    item = Item(m.here(node), view(m, source, node), loop)
    # A slice of a list of layers is one too.
    wholes = (each for each in (source, source.subject.home) if isinstance(each, Network))
    if any(each.layer in layers.CONTAINERS for each in wholes):
        item.take_role(Role.MODULE)
    return item


def _item_of_stream(m: Machine, stream: Stream, node: ast.AST, loop: Loop | None) -> Value:
    position = Counter(m.here(node), loop) if loop else m.plain(node, *stream.arguments.positional)
    if stream.kind == "range":
        return position
    if stream.kind == "items" and isinstance(table := stream.parents[0], Container):
        return heap.sequence(m, "tuple", [any_key(m, table, node), heap.load_any(m, table, node)], node)
    if stream.kind in ("loader", "weights", "modules"):
        item = Item(m.here(node), stream, loop)
        if stream.kind == "modules":
            item.take_role(Role.MODULE)
            item.home = stream.parents[0]
        elif stream.kind == "weights":
            item.take_role(
                Role.FORMER_LEAF if networks.may_be_all_frozen(m, stream.parents[0]) else Role.LEAF
            )
            item.home, item.is_tensor = stream, True
        return item
    items = [item_of(m, parent, node, loop) for parent in stream.parents]
    if isinstance(stream, Lazy):
        if loop:
            loop.items += items
        return stream.make(items)
    if stream.kind == "same":
        return m.join(items, node) if items else Unknown(m.here(node))
    return heap.sequence(m, "tuple", [position, *items] if stream.kind == "enumerate" else items, node)


def _item_of_generator(m: Machine, generator: Generator, node: ast.AST, loop: Loop | None) -> Value:
    """The generator runs inside the round that takes its item, and its own loop counts as that one."""
    generators.run(m, generator, node)
    if loop:
        generators.suspend(m, generator, node)
        for site, _ in generator.yields:
            for inner in takewhile(lambda each: each is not loop, site.loops()):
                inner.feeds = loop
                loop.items += inner.items
                if inner.over in (Over.LOADER, Over.CHUNKS):
                    loop.over = inner.over
    values = [leaf for _, value in generator.yields for leaf in leaves(value)]
    return m.join(values, node) if values else Item(m.here(node), generator, loop)
