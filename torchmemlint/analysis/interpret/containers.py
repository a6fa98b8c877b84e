"""The methods and operators of lists, tuples, dicts and their kin, written over the heap."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from torchmemlint.analysis.interpret import heap, loops
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.values.base import ANY, Value
from torchmemlint.analysis.values.data import Alias, Arguments, Const, Plain, constant, first_value, integer
from torchmemlint.analysis.values.objects import Container, ContainerKind, Lazy, Stream
from torchmemlint.knowledge import python


def collect(m: Machine, kind: ContainerKind, sources: Sequence[Value], node: ast.AST) -> Container:
    """A new container with the items of each source in turn."""
    columns = [loops.elements(m, source, node) for source in sources]
    known = [item for column in columns for item in column or ()]
    if None not in columns and len(known) <= heap.MOST_POSITIONS:
        return heap.sequence(m, kind, known, node)
    made = heap.some_of(m, kind, (), node)
    for source in sources:
        extend(m, made, source, node)
    made.count = loops.count(sources[0]) if len(sources) == 1 else None
    return made


def drained(m: Machine, source: Value, node: ast.AST) -> Value:
    """`*source` holds all of a generator's items at once."""
    return collect(m, "tuple", [source], node) if loops.runs_code(source) else source


def extend(m: Machine, holder: Value, source: Value, node: ast.AST) -> None:
    if isinstance(source, Container) and source.kind != "dict" and not source.is_exact:
        heap.add_all(m, holder, source, node)
        return
    if isinstance(source, Stream) and source.kind == "same" and len(source.parents) > 1:
        for each in source.parents:
            extend(m, holder, each, node)
        return
    place = source.site.node if isinstance(source, Lazy) and source.site.frame is m.frame else node
    known = loops.elements(m, source, node)
    if known is None and isinstance(holder, Container):
        holder.is_exact = False
    loops.for_each(m, source, place, lambda item: heap.add(m, holder, item, place))


def update(m: Machine, table: Container, arguments: Arguments, node: ast.AST) -> None:
    if spread := arguments.double_starred:
        match spread:
            case Alias(via=Container() as mapping):
                _store(m, table, m.plain(node, *mapping.unknown_keys), spread, node)
            case _:
                _store(m, table, m.plain(node), m.item_of(spread, node), node)
    for source in arguments.positional:
        if isinstance(source, Container) and source.kind == "dict":
            _merge(m, table, source, node)
        else:
            loops.for_each(m, source, node, lambda pair: _store_pair(m, table, pair, node))
    for name, value in arguments.keywords.items():
        _store(m, table, Const(name), value, node)


def _merge(m: Machine, table: Container, source: Container, node: ast.AST) -> None:
    for name, value in heap.load_known(m, source, node).items():
        _store(m, table, Const(name), value, node)
    if source.is_exact:
        return
    key = m.plain(node, *source.unknown_keys)
    if table.is_counter:
        _store(m, table, key, heap.load_any(m, source, node), node)
    elif own := [each for each in source.unknown_keys if heap.goes_through_all(table, each)]:
        heap.store(m, table, own[0], heap.load_any(m, source, node), node)
    else:
        heap.add_all(m, table, source, node, key)
        if (chosen := source.cells.get(ANY)) and chosen.value:
            heap.note_if_fresh_start(m, table, key, chosen.value, node)
            heap.store_at(m, table, ANY, chosen.value, node)


def _store_pair(m: Machine, table: Container, pair: Value, node: ast.AST) -> None:
    if isinstance(pair, Container) and pair.kind != "dict":
        _store(m, table, heap.load(m, pair, Const(0), node), heap.load(m, pair, Const(1), node), node)
    else:
        _store(m, table, m.plain(node), pair, node)


def _store(m: Machine, table: Container, key: Value, value: Value, node: ast.AST) -> None:
    if table.is_counter:
        value = m.operate("add", heap.load(m, table, key, node), value, node)
    heap.store(m, table, key, value, node)


def combine(m: Machine, name: str, left: Value, right: Value, node: ast.AST) -> Value:
    """`left + right` and the like, where one of them is a container."""
    container, other = (left, right) if isinstance(left, Container) else (right, left)
    assert isinstance(container, Container)
    if name == "mul":
        repeated = heap.some_of(m, container.kind, container.members(), node)
        repeated.count = integer(other)
        return repeated
    if container.kind != "dict":
        return collect(m, container.kind, [left, right], node)
    table = heap.allocate(m, "dict", {}, node)
    table.is_counter = container.is_counter and name == "add"
    update(m, table, Arguments([left, right]), node)
    table.is_counter = container.is_counter
    return table


def part(m: Machine, container: Container, bounds: ast.Slice, node: ast.AST) -> Container:
    """`container[a:b:c]`."""
    given = (bounds.lower, bounds.upper, bounds.step)
    lower, upper, step = limits = [integer(m.frame.seen.get(each)) if each else None for each in given]
    if container.is_exact and limits.count(None) == given.count(None) and step != 0:
        keys = container.known_keys()[lower:upper:step]
        entries = [heap.load(m, container, Const(key), node) for key in keys]
        return heap.sequence(m, container.kind, entries, node)
    made = heap.some_of(m, container.kind, [heap.all_of(m, container, node)], node)
    made.fetched_from = (container,)
    if bounds.lower or bounds.upper:
        heap.keep_last(m, made, -lower if lower and lower < 0 else upper, node)
    return made


def drop_part(m: Machine, holder: Value, bounds: ast.Slice, node: ast.AST) -> None:
    """`del holder[a:b]`."""
    lower, upper = (m.frame.seen.get(each) if each else None for each in (bounds.lower, bounds.upper))
    if lower is None and upper is None:
        heap.drop_all(m, holder, node)
    elif not _is_the_end(lower, holder) and constant(upper) != 0:
        last = integer(upper) or 0
        for each in heap.holders(m, holder, node):
            heap.keep_last(m, each, -last if last < 0 else integer(lower), node)


def _is_the_end(position: Value | None, holder: Value) -> bool:
    """Its length, with nothing added since."""
    if not (isinstance(position, Plain) and position.name == "len" and position.parents[0] is holder):
        return False
    return holder.rest is None or holder.rest.written < position.born


def call_method(m: Machine, container: Container, name: str, arguments: Arguments, node: ast.AST) -> Value:
    first, second = arguments.get(0), arguments.get(1)
    is_table = container.kind == "dict"
    if name in python.ADDS_ONE and first:
        container.is_exact &= name == "append"
        heap.add(m, container, second if name == "insert" and second else first, node)
    elif (name in python.ADDS_MANY or (name == "update" and not is_table)) and first:
        extend(m, container, first, node)
    elif name == "__iadd__" and first and container.kind == "list":
        extend(m, container, first, node)
        return container
    elif name in ("__add__", "__iadd__", "__or__", "union") and first:
        return combine(m, name.strip("_"), container, first, node)
    elif name == "__setitem__" and first and second:
        heap.store(m, container, first, second, node)
    elif name == "__getitem__" and first:
        return heap.load(m, container, first, node)
    elif name in ("update", "subtract"):
        update(m, container, arguments, node)
    elif name == "clear":
        heap.drop_all(m, container, node)
    elif name in python.REMOVES or (name == "get" and not is_table):
        is_keyed = first is not None and is_table and name == "pop"
        entry = heap.load(m, container, first, node, second) if first and is_keyed else None
        entry = entry or heap.load_any(m, container, node)
        heap.drop(m, container, first if is_keyed else None, node)
        return entry
    elif name == "get" and first:
        return heap.load(m, container, first, node, second or Const(None))
    elif name == "setdefault" and first and second:
        return _set_default(m, container, first, second, node)
    elif name == "items":
        return Stream(m.here(node), "items", (container,))
    elif name == "values":
        return _values(m, container, node)
    elif name == "keys":
        return container
    elif name in ("copy", "_asdict", "_replace"):
        return _copy(m, container, arguments if name == "_replace" else Arguments(), node)
    elif name == "new_child" and first:
        chained = heap.some_of(m, "dict", [heap.all_of(m, container, node)], node)
        heap.add(m, chained, heap.load_any(m, first, node) if isinstance(first, Container) else first, node)
        return chained
    elif name in ("reverse", "sort", "rotate"):
        container.is_exact = False
    elif name in ("qsize", "__len__"):
        return m.plain(node, container, name="len")
    else:
        return m.plain(node)
    return Const(None)


def _set_default(m: Machine, table: Container, key: Value, default: Value, node: ast.AST) -> Value:
    cell = heap.cell_of(table, heap.key_of(key))
    if cell.key is ANY and not heap.is_empty(default):
        heap.store(m, table, key, default, node)
    elif cell.value is None or constant(first_value(cell.value)) is None:
        cell.value, table.is_exact = default, False
        heap.adopt(table, default)
        default.slot = cell.key
    return heap.load(m, table, key, node)


def _values(m: Machine, table: Container, node: ast.AST) -> Container:
    if table.is_exact:
        values = heap.sequence(m, "tuple", heap.load_known(m, table, node).values(), node)
    else:
        values = heap.some_of(m, "tuple", [heap.all_of(m, table, node)], node)
    if table.fetched_from or not table.is_exact:
        values.fetched_from = (table,)
    return values


def _copy(m: Machine, container: Container, changes: Arguments, node: ast.AST) -> Container:
    made = heap.copy(m, container, container.kind, node)
    for name, value in changes.keywords.items():
        if name in made.fields:
            heap.store_at(m, made, made.fields.index(name), value, node)
    return made
