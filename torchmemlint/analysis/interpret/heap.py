"""The heap. Every container, object and closure is made of cells, and these are the only ways to use them.

An entry with a constant key has a cell of its own. The cell `ANY` has the entry that the latest unknown key
chose, and the cell `rest` has all the entries whose places are not known.

An unknown key may be the same as any other. So a load gives each entry that its key may mean, and a drop is
recorded with its key, for `flow.keeps` to apply to each entry that it may have hit.
"""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterable, Mapping
from contextlib import nullcontext

from torchmemlint.analysis.interpret import names
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.interpret.views import view
from torchmemlint.analysis.values.base import ANY, NEVER, REST, Cell, Guard, Loop, Over, Value
from torchmemlint.analysis.values.data import (
    Alias,
    Arguments,
    Carried,
    Choice,
    Const,
    Counter,
    Item,
    Member,
    Plain,
    Tensor,
    constant,
    first_value,
    leaves,
)
from torchmemlint.analysis.values.entries import SHORT_WINDOW, Addition, Entries, Window, is_earlier_rounds
from torchmemlint.analysis.values.objects import (
    Container,
    ContainerKind,
    Function,
    Instance,
    Network,
    Partial,
    streams_in,
)
from torchmemlint.analysis.values.trace import Drop
from torchmemlint.knowledge.torch_operations import ZEROS, Effect
from torchmemlint.project.work import reachable, spend

# Of a choice among more holders, only these are added to.
_MOST_HOLDERS = 4
# Positions in a longer list are not told apart, or doubling one would double the work.
MOST_POSITIONS = 64


def key_of(key: Value) -> Hashable:
    value = constant(key)
    return value if isinstance(value, str | int) else ANY


# Allocate


def allocate(m: Machine, kind: ContainerKind, entries: Mapping[Hashable, Value], node: ast.AST) -> Container:
    container = Container(m.here(node), kind)
    spend(len(entries))
    for key, value in entries.items():
        container.cells[key] = Cell(container, key, value, container.born, container.born)
        if kind == "dict" and type(value) in (Container, Instance):
            _settle(value, container, key)
    container.contents = list(entries.values())
    return container


def sequence(m: Machine, kind: ContainerKind, values: Iterable[Value], node: ast.AST) -> Container:
    return allocate(m, kind, dict(enumerate(values)), node)


def some_of(m: Machine, kind: ContainerKind, values: Iterable[Value], node: ast.AST) -> Container:
    """A container of unknown length."""
    container = Container(m.here(node), kind)
    open_with(container, Entries(container.site, tuple(values)))
    return container


def open_with(container: Container, entries: Value) -> None:
    """Give a new container the entries whose places are not known."""
    container.is_exact = False
    container.rest = Cell(container, REST, entries, container.born, container.born)
    container.put(entries)


def copy(m: Machine, source: Container, kind: ContainerKind, node: ast.AST) -> Container:
    made = allocate(m, kind, {key: _read(m, source, source.cells[key]) for key in source.known_keys()}, node)
    made.count, made.unknown_keys = source.count, source.unknown_keys
    made.fields, made.cls = source.fields, source.cls
    if not source.is_exact:
        open_with(made, _rest(m, source, node))
    if source.fetched_from or not source.is_exact:
        made.fetched_from = (source,)
    return made


def cell_of(owner: Value, key: Hashable) -> Cell:
    if key not in owner.cells:
        owner.cells[key] = Cell(owner, key, None, _age(owner))
    return owner.cells[key]


def _age(owner: Value) -> int:
    """What a round begins with is older than the round."""
    return owner.born - 1 if type(owner) is Carried else owner.born


def adopt(holder: Value, entry: Value, making: range | None = None) -> None:
    """An entry that is made on first use, at the times in `making`, is as old as its holder."""
    making = making or range(holder.born + 1, NEVER)
    holder.put(entry)
    pending = [(holder, entry)]
    for home, value in pending:
        spend()
        is_plain_object = isinstance(value, Container) or type(value) is Instance
        if is_plain_object and value.born in making and value.born != holder.born:
            value.home, value.born = home, holder.born
            for cell in value.all_cells():
                cell.born = cell.written = value.born
            pending += [(value, leaf) for each in value.contents for leaf in leaves(each)]


def _adopt_if_first_use(m: Machine, holder: Value, value: Value) -> None:
    """An empty object that only some rounds make and file is filled by the rounds in between."""
    loop = m.context.loop
    if loop is None or not value.is_object or not holder.born < loop.start < value.born:
        return
    if value.site.context.loop is not loop or not value.site.conditions(loop):
        return
    if is_empty(value):
        adopt(holder, value)
        m.trace.remade[value] = m.context.guards[len(loop.guards) :]


def adopt_if_singleton(m: Machine, value: Value, node: ast.AST) -> None:
    """An object that is put into a global only while that is None is made once."""
    match m.context.guards[-1:]:
        case [Guard(key=("none", _), truth=True)] if m.context.loop and type(value) is Instance:
            with m.aside(m.frame):
                program = sequence(m, "tuple", (), node)
            _adopt_if_first_use(m, program, value)


def is_empty(value: Value) -> bool:
    """It reaches nothing but objects and numbers."""
    held = reachable([value], lambda each: [leaf for inner in _held_by(each) for leaf in leaves(inner)])
    return all(each.is_object or isinstance(each, Const | Plain) for each in held)


def _held_by(value: Value) -> Iterable[Value]:
    if isinstance(value, Function):
        return [*value.captured(), *value.defaults.values()]
    return value.parents if isinstance(value, Partial) else value.contents


# Load


def load(m: Machine, container: Container, key: Value, node: ast.AST, default: Value | None = None) -> Value:
    newest = _newest_at(m, container, key)
    if newest is not None:
        # It is read out of that one addition, and needs no other.
        entry = newest.entry
        return entry if isinstance(entry, Const | Plain) else fetched(m, newest, [entry], node)
    name = _place_in(container, key)
    cell = container.cells.get(name)
    if cell is None or cell.value is None:
        cell = _first_use(m, container, name, default, node)
    options = [_read(m, container, cell)] if cell else []
    if name is ANY:
        chosen = cell and cell.value and first_value(cell.value)
        options += [each for each in container.members() if each is not chosen]
    elif container.rest and not (cell and cell.written > container.rest.written):
        options += container.loose()
    if default is not None and not (cell and container.is_exact):
        options.append(default)
    is_certain = container.is_exact or cell is not None
    if is_certain and len(options) == 1 and name is not ANY and not container.fetched_from:
        return options[0]
    return fetched(m, container, options, node)


def load_known(m: Machine, container: Container, node: ast.AST) -> dict[Hashable, Value]:
    return {key: load(m, container, Const(key), node) for key in container.known_keys()}


def load_any(m: Machine, container: Container, node: ast.AST) -> Value:
    """In a loop, it may also be an entry of the earlier rounds."""
    placed = [_read(m, container, cell) for cell in list(container.cells.values()) if cell.value]
    loose = () if container.is_exact else leaves(_rest(m, container, node))
    return fetched(m, container, [*placed, *loose], node)


def all_of(m: Machine, container: Container, node: ast.AST) -> Entries:
    """Its entries, for another container to share."""
    placed = [_read(m, container, cell) for cell in list(container.cells.values()) if cell.value]
    rest = [] if container.is_exact else [_rest(m, container, node)]
    return Entries(m.here(node), (*placed, *rest))


def fetched(m: Machine, container: Value, options: list[Value], node: ast.AST) -> Value:
    """What is read remembers where it came from, since a backward pass through it needs that container."""
    spend(len(options))
    objects: dict[Value, None] = {}
    data: dict[Value, None] = {}
    for option in map(m.refine, options):
        for each in leaves(option) if any(leaf.is_object for leaf in leaves(option)) else [option]:
            (objects if each.is_object else data)[each] = None
    for each in objects:
        if container not in each.fetched_from:
            each.fetched_from += (container,)
    known = tuple(each for each in data if not _is_a_guess(each))
    if objects and not known:
        return m.join(list(objects), node)
    entry = Alias(m.here(node), container, known if objects else tuple(data))
    return m.join([*objects, entry], node)


def _is_a_guess(value: Value) -> bool:
    """Beside objects, a constant or what earlier rounds have left says nothing more."""
    value = first_value(value)
    return isinstance(value, Const | Entries) or (type(value) is Choice and not value.leaves)


def member(m: Machine, owner: Value, key: Hashable, node: ast.AST, may_change: bool) -> Value:
    """An attribute or an entry of something that is not known to have it."""
    home = owner.subject
    cell = cell_of(home, key)
    if cell.value is None:
        cell.value = Member(m.here(node), home, key)
        cell.value.born = home.born
        if isinstance(key, str):
            names.hint(key, cell.value)
    value = m.read(cell, lambda loop: may_change)
    assert value
    if owner is home or type(value) is not Member:
        return value
    part = Member(m.here(node), owner, key)
    part.subject = value
    return part


def _place_in(container: Value, key: Value) -> Hashable:
    name = key_of(key)
    if isinstance(name, int) and name < 0 and isinstance(container, Container) and container.kind != "dict":
        return len(container.cells) + name if container.is_exact else ANY
    return name


def _newest_at(m: Machine, container: Container, key: Value) -> Addition | None:
    """The latest addition, if `key` surely means it."""
    newest = container.rest.value if container.rest else None
    loop = m.context.loop
    if not isinstance(newest, Addition) or (loop and newest.born < loop.start):
        return None
    is_last = container.kind != "dict" and constant(key) == -1
    return newest if newest.key is key or (is_last and newest.key is None) else None


def _read(m: Machine, container: Container, cell: Cell) -> Value:
    value = m.read(cell, lambda loop: _may_change(m, container, cell.value, loop))
    assert value
    return value


def _may_change(m: Machine, container: Container, entry: Value | None, loop: Loop) -> bool:
    """Whether a later statement of the loop may put another value in the entry's place."""
    if container.kind != "tuple" and m.frame.scope.uses.updates:
        return True
    if isinstance(constant(entry), bool | str):
        return False
    if container.is_replaced:
        return True
    if container.kind == "tuple" or loop.over is Over.CALLS or entry is None:
        return False
    return entry.is_tensor or isinstance(entry, Plain) or constant(entry) in (None, 0)


def _rest(m: Machine, holder: Value, node: ast.AST) -> Value:
    if holder.rest is None:
        nothing = Entries(m.here(node))
        nothing.born = holder.born
        holder.rest = Cell(holder, REST, nothing, _age(holder))
    rest = m.read(holder.rest, lambda loop: True)
    assert rest
    return rest


def _first_use(
    m: Machine, container: Container, key: Hashable, default: Value | None, node: ast.AST
) -> Cell | None:
    """A cell for an entry that is read before the run has stored it, as an earlier round may have."""
    others = container.members() if key is ANY else container.loose()
    if container.default and (chosen := container.cells.get(ANY)) and chosen.value:
        # It may be the entry that an unknown key has made.
        others.append(chosen.value)
    objects = [each for each in others if each.is_object]
    loop = m.context.loop
    if objects:
        value = m.join(objects, node)
    elif container.default is not None and not (key is ANY and others):
        value = made_on_first_use(m, container, container.default, node)
    elif loop and container.born < loop.start and (default or others or _is_updated(m, container)):
        value = default or (m.join(others, node) if others else Const(0))
        adopt(container, value)
    else:
        return None
    cell = cell_of(container, key)
    cell.value = value
    if value.is_object and not objects:
        value.slot = key
    container.is_exact &= key is ANY and bool(others)
    return cell


def _is_updated(m: Machine, container: Container) -> bool:
    is_assigned_to = container.kind == "dict" and m.frame.scope.uses.updates
    return container.is_replaced or container.is_counter or is_assigned_to


def made_on_first_use(m: Machine, holder: Value, factory: Value, node: ast.AST) -> Value:
    loop = m.context.loop
    is_older = loop is not None and holder.born <= loop.start
    with m.aside(m.frame) if is_older else nullcontext():
        start = m.clock
        made = m.call(factory, Arguments(), node)
        if type(made) is Instance:
            m.finish_construction(made)
        adopt(holder, made, range(start, m.clock + 1))
    return made


# Store


def store(m: Machine, owner: Value, key: Value, value: Value, node: ast.AST) -> None:
    """`owner[key] = value`."""
    name = _place_in(owner, key)
    if name is ANY and _is_one_of_many(owner, key):
        _add(m, owner, value, node, key)
        return
    note_if_fresh_start(m, owner, key, value, node)
    if name is ANY and isinstance(owner, Container) and goes_through_all(owner, key):
        for cell in list(owner.cells.values()):
            m.write(cell, value, node)
        _set_rest(m, owner, Entries(m.here(node), (value,)))
        return
    if name is ANY and key.is_tensor and key.link and isinstance(owner, Container) and owner.kind == "dict":
        # A tensor is hashed by its identity, and the table holds it.
        _add(m, owner, key, node)
    if name is ANY:
        _add(m, owner, value, node, key)
    store_at(m, owner, name, value, node)


def _is_one_of_many(row: Value, key: Value) -> bool:
    """The last position leaves the others that a finished loop's counter has filled as they are."""
    if not isinstance(row, Container) or constant(key) != -1:
        return False
    return any(isinstance(each, Counter) and each.loop.end < NEVER for each in row.unknown_keys)


def _settle(value: Value, owner: Value, key: Hashable) -> None:
    """An object is a part of the first that it is put into."""
    if value.is_object and value.home in (None, owner) and value is not owner:
        value.home, value.slot = owner, key


def note_if_fresh_start(m: Machine, table: Value, key: Value, value: Value, node: ast.AST) -> None:
    """To store what a total or a history begins with, or a detached entry, drops what was there."""
    match value:
        case Tensor(effect=Effect.DETACHES, parents=[source]):
            entries = (cell.value for cell in table.cells.values())
            is_fresh = source.via is table if isinstance(source, Alias) else source in entries
        case Tensor():
            is_fresh = value.name in ZEROS
        case Const():
            is_fresh = value.value in (None, 0) and value.value is not False
        case _:
            # The table's own entry has what earlier rounds put into it.
            is_fresh = type(value) in (Container, Instance) and value.home is not table and is_empty(value)
    if is_fresh:
        _note_drop(m, table, key, node)


def store_at(m: Machine, owner: Value, name: Hashable, value: Value, node: ast.AST) -> None:
    _adopt_if_first_use(m, owner, value)
    _settle(value, owner, name)
    note_new_tail(m, cell_of(owner, name), value, node)
    _note_filled_item(m, owner, value, node)
    m.write(cell_of(owner, name), value, node)


def goes_through_all(table: Container, key: Value) -> bool:
    """It stands for each key of the table, or of the one that this is a copy of."""
    keys = reachable([key], lambda each: each.parents if isinstance(each, Alias | Choice) else ())
    return any(each.home in (table, *table.fetched_from) for each in keys if isinstance(each, Plain))


def add(m: Machine, holder: Value, value: Value, node: ast.AST) -> None:
    """`holder.append(value)`, for each thing that `holder` may be."""
    for each in holders(m, holder, node):
        if isinstance(each, Container) and _has_known_end(m, each):
            position = len(each.cells)
            each.cells[position] = Cell(each, position, value, each.born, m.clock)
            each.put(value)
        else:
            _add(m, each, value, node)
        if value.is_object and value.home is None and not isinstance(value, Network):
            value.home = each


def add_all(m: Machine, holder: Value, source: Container, node: ast.AST, key: Value | None = None) -> None:
    """Add the entries of `source` whose places are not known, or all of them if `key` is None."""
    entries = all_of(m, source, node) if key is None else Entries(m.here(node), (_rest(m, source, node),))
    for each in leaves(entries):
        if each.is_object and source not in each.fetched_from:
            each.fetched_from += (source,)
    for each in holders(m, holder, node):
        _add(m, each, entries, node, key)
        each.fetched_from += (source,) if each is not source else ()


def note_new_tail(m: Machine, cell: Cell, link: Value, node: ast.AST) -> None:
    """After `tail.next = link`, `tail = link` moves on. Whatever still has the head then holds each link."""
    tail, loop = cell.value, m.context.loop
    if type(tail) is not Instance or link.home is not tail or loop is None or cell.owner is None:
        return
    is_held = any(each is not cell and each.value is tail for each in cell.owner.cells.values())
    if is_held and tail.born < loop.start < link.born:
        links = some_of(m, "list", (), node)
        adopt(tail, links)
        _add(m, links, link, node)


def _note_filled_item(m: Machine, item: Value, value: Value, node: ast.AST) -> None:
    """One object stands for each that a loop takes from a container, and each keeps what it is given."""
    loop = m.context.loop
    if loop is None or loop.over is not Over.UNKNOWN or isinstance(item, Network) or type(value) is Const:
        return
    taken_from = item.fetched_from if item.is_object else (item.via,) if isinstance(item, Alias) else ()
    sources = streams_in(loop.source)
    for container in (each for each in sources if each in taken_from and each.born < loop.start):
        fields = some_of(m, "list", (), node)
        adopt(container, fields)
        _add(m, fields, value, node, Counter(m.here(node), loop))


def write_into(m: Machine, tensor: Value, value: Value, method: str, node: ast.AST) -> None:
    """A tensor keeps the graph of all that was ever written into it."""
    _add(m, tensor, value, node).in_place = method
    tensor.put(value)


def holders(m: Machine, holder: Value, node: ast.AST) -> list[Value]:
    """What `holder` may be. An entry that is not known is as old as its container."""
    found = []
    for each in reachable([holder], _stands_for):
        if isinstance(each, Alias) and not any(map(_may_hold, each.parents)):
            found.append(member(m, each.via, ("entry",), node, may_change=False).subject)
        elif _may_hold(each) and not _stands_for(each):
            found.append(each.subject)
    return list(dict.fromkeys(found))[:_MOST_HOLDERS]


def _stands_for(value: Value) -> tuple[Value, ...]:
    if value.subject is not value:
        return ()
    if type(value) is Carried:
        return (value.entry,) if value.leaves is None and _may_hold(value.entry) else ()
    return value.parents if isinstance(value, Choice | Alias) else ()


def _may_hold(value: Value) -> bool:
    return type(value) is not Const and not is_earlier_rounds(value)


def _has_known_end(m: Machine, container: Container) -> bool:
    """Whatever path the run takes, it has appended the same entries."""
    made, now = container.site.context, m.context
    is_adopted = container.born < container.site.time
    if not container.is_exact or is_adopted or container.born < 0 or len(container.cells) >= MOST_POSITIONS:
        return False
    spend(len(now.guards))
    return made.loop is now.loop and all(guard.is_folded for guard in now.guards[len(made.guards) :])


def _add(m: Machine, holder: Value, entry: Value, node: ast.AST, key: Value | None = None) -> Addition:
    replaced = _newest_at(m, holder, key) if key and isinstance(holder, Container) else None
    earlier = replaced.earlier if replaced else _rest(m, holder, node)
    value = view(m, entry, node, with_closures=True)
    addition = Addition(m.here(node), holder, earlier, entry, value)
    addition.key = replaced.key if replaced else key
    if isinstance(holder, Container) and key is not None:
        holder.unknown_keys = (*holder.unknown_keys[-1:], key)
    m.trace.additions.append(addition)
    _set_rest(m, holder, addition)
    if isinstance(holder, Container) and holder.max_length is not None:
        keep_last(m, holder, holder.max_length, node)
    if type(holder) is Item and holder.home and not holder.home.is_object:
        holder.home.put(value)
    return addition


def _set_rest(m: Machine, holder: Value, entries: Value) -> None:
    _rest(m, holder, entries.site.node)
    assert holder.rest
    m.set(holder.rest, entries, m.clock)
    holder.put(entries)
    if isinstance(holder, Container):
        holder.is_exact = False


# Drop


def drop(m: Machine, holder: Value, key: Value | None, node: ast.AST) -> None:
    """Drop the entry at `key`, or some entry."""
    for each in holders(m, holder, node):
        if key and isinstance(each, Container) and each.kind == "dict" and key_of(key) is not ANY:
            _note_drop(m, each, key, node)
            if cell := each.cells.get(key_of(key)):
                m.write(cell, None, node)
        else:
            keep_last(m, each, _length_tested(m), node, key_of(key) if key else ANY)


def _note_drop(m: Machine, table: Value, key: Value, node: ast.AST) -> None:
    """Only in a table that outlives the round can an entry have piled up."""
    if m.context.loop and table.born < m.context.loop.start:
        m.trace.drops.append(Drop(m.here(node), table, key_of(key)))


def keep_last(m: Machine, holder: Value, count: int | None, node: ast.AST, key: Hashable = ANY) -> None:
    """Drop as many entries as are added. A long window is as good as a history."""
    m.trace.drops.append(Drop(m.here(node), holder, key))
    if isinstance(holder, Container):
        holder.is_exact = False
    if count is None or count <= SHORT_WINDOW:
        _set_rest(m, holder, Window(m.here(node), _rest(m, holder, node)))


def drop_all(m: Machine, holder: Value, node: ast.AST) -> None:
    for each in holders(m, holder, node):
        m.trace.drops.append(Drop(m.here(node), each, None))
        for cell in list(each.cells.values()) if isinstance(each, Container) else ():
            m.write(cell, None, node)
        _set_rest(m, each, Entries(m.here(node)))


def _length_tested(m: Machine) -> int | None:
    """As in `if len(queue) > 100: queue.pop(0)`, or the same with `while`."""
    loop = m.context.loop
    if loop and isinstance(loop.node, ast.While) and m.statement in loop.node.body:
        test = m.frame.seen.get(loop.node.test)
        return test.period if test else None
    guards = [each for each in m.context.guards[-1:] if each.test and not each.is_implied]
    return guards[0].test.period if guards and guards[0].test else None
