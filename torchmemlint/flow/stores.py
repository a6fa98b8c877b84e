"""Assignments, and the other ways in which a value gets a holder."""

from __future__ import annotations

from torchmemlint.flow import classes, containers, functions, modules, names, objects, tensors
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.opaque import freeze
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.trace import Keep, KeepKind, Release, Store
from torchmemlint.flow.values import CONTAINERS, UNSET, Cell, Value, alternatives
from torchmemlint.syntax import nodes as n

_MAX_SEARCH = 60


def assign(m: Machine, target: n.Expr, value: Value) -> None:
    node = m.node
    if isinstance(target, n.Name):
        store(m, target, names.variable(m, target.id), value)
    elif isinstance(target, n.Attr):
        holder, m.node = m.evaluate(target.value), node
        set_attribute(m, target, holder, target.name, value)
    elif isinstance(target, n.Index):
        holder, key, m.node = m.evaluate(target.value), m.evaluate(target.index), node
        set_item(m, target, holder, key, value)
    elif isinstance(target, n.Starred):
        assign(m, target.value, containers.list_of(m, value))
    elif isinstance(target, n.Sequence):
        _unpack(m, target, value)


def _unpack(m: Machine, target: n.Sequence, value: Value) -> None:
    if value.called == "step" and len(target.items) in (4, 5) and m.context.loop:
        m.context.loop.steps_environment = True
    star = next((i for i, item in enumerate(target.items) if isinstance(item, n.Starred)), len(target.items))
    is_tensor = value.identity.kind is Kind.TENSOR
    parts = []
    for position in range(len(target.items)):
        key = position if position < star else UNSET if position == star else position - len(target.items)
        parts.append(tensors.share(m, Op.VIEW, value) if is_tensor else containers.item(m, value, key))
        if is_tensor:
            parts[-1].position = position
    for item, part in zip(target.items, parts, strict=True):
        assign(m, item, part)


def store(m: Machine, target: n.Expr, cell: Cell, value: Value) -> None:
    loop = m.context.loop
    old = m.read(cell) if cell.value or (loop and cell in loop.carries) else None
    if (
        old
        and old.identity is not value.identity
        and old.identity.kind in (*CONTAINERS, Kind.UNKNOWN)
        and loop
    ):
        m.trace.releases += [Release(m.here(), option) for option in alternatives(old)]
    if old and old.touches and loop:
        m.trace.stores.append(Store(m.here(), target, cell, old, containers.bundle(m, value)))
    if (
        old
        and old.carries
        and any(guard.key == ("is None", old) and guard.holds for guard in m.context.guards)
    ):
        value.initialises |= old.carries
    if cell.owner and m.context.guards and (old is None or old.identity.kind not in CONTAINERS):
        _outlive(m, value, cell.owner)
    if cell in m.trace.bindings or _holds_checkpoint(value):
        m.trace.bindings.setdefault(cell, []).append((m.clock, value))
    m.write(cell, value)


def _holds_checkpoint(value: Value) -> bool:
    while value.op in (Op.MEMBER, Op.VIEW) and value.parents:
        value = value.parents[0]
    return value.called == "torch.load"


def _outlive(m: Machine, value: Value, holder: Value) -> None:
    """A container that is made on first use lives as long as what holds it."""
    if value.kind in CONTAINERS and value.op is Op.INPUT and value.site.statement is m.statement:
        value.born = min(value.born, holder.born)


def set_attribute(m: Machine, target: n.Expr, value_of_holder: Value, name: str, value: Value) -> None:
    holder = objects.resolved(m, value_of_holder)
    modules.finish_building(m, holder)
    if name == "requires_grad":
        require_grad(m, value_of_holder, value)
    elif name in ("data", "grad") and holder.kind in (Kind.TENSOR, Kind.UNKNOWN):
        m.watch("mutate", holder, Arguments())
    elif holder.kind is not Kind.PLAIN:
        if holder.name == "ctx":
            m.watch("ctx", value, Arguments(), holder)
        if holder.kind is Kind.MODULE and name in ("weight", "bias"):
            m.watch("mutate", holder, Arguments())
        modules.adopt(holder, value, name)
        if holder.type_name == "record":
            containers.tie(holder, value)
        store(m, target, objects.field(holder, name), value)


def require_grad(m: Machine, value: Value, flag: Value) -> None:
    target = value.identity
    if flag.const is True and target.kind is not Kind.MODULE and not target.is_leaf and target.owner is None:
        value.is_leaf = target.is_leaf = True
    else:
        freeze(m, value, flag.const is not True)


def set_item(m: Machine, target: n.Index, value_of_holder: Value, key: Value, value: Value) -> None:
    holder = objects.resolved(m, value_of_holder)
    modules.finish_building(m, holder)
    if holder.cls and (method := classes.find_method(m, holder.cls, "__setitem__")):
        functions.follow(m, classes.bind(method, holder), Arguments([key, value]))
    elif holder.kind is Kind.TENSOR:
        storage = tensors.storage_of(value_of_holder).identity
        tensors.write_into(m, target.value, value_of_holder, value, reads_from(m, value, storage))
    elif holder.kind is Kind.MODULE:
        modules.adopt(holder, value)
        containers.add(m, holder, value)
    elif holder.kind is not Kind.PLAIN:
        for container in alternatives(holder):
            if not container.is_none:
                _set_entry(m, target, container, key, value)


def _set_entry(m: Machine, target: n.Index, container: Value, key: Value, value: Value) -> None:
    containers.tie(container, value)
    if isinstance(target.index, n.Slice) and container.kind is Kind.LIST:
        m.trace.releases.append(Release(m.here(), container))
        containers.add(m, container, containers.item(m, value))
    elif key.const is not UNSET and not (key.const == -1 and container.newest):
        if container.items is None:
            container.items = {}
        if key.const not in container.items:
            container.items[key.const] = Cell(key.const, owner=container)
            container.is_exact &= container.kind is Kind.DICT
        store(m, target, container.items[key.const], value)
    else:
        if m.context.guards or key.counts:
            _outlive(m, value, container)
        if reads_from(m, value, container):
            _keep(m, target.value, container, value, "accumulate")
        elif container.kind in CONTAINERS and key.counts:
            _keep(m, target.value, container, value, "slot", key.counts)
        containers.add(m, container, value)


def reads_from(m: Machine, value: Value, holder: Value) -> bool:
    """Whether `value` was computed, graph and all, from what `holder` had in it."""
    pending = [(value, False)]
    for _ in range(_MAX_SEARCH):
        if not pending:
            break
        current, is_computed = pending.pop()
        if current.identity is holder and is_computed:
            return True
        if current.link is Link.GRAPH and current.op not in (Op.FORWARD, Op.CARRY, Op.ITEM):
            is_computed |= current.op in (Op.SUM, Op.SCALE, Op.COMPUTE, Op.CONCAT)
            is_recent = current.site.statement is m.statement
            pending += [
                (parent, is_computed) for parent in current.parents if is_recent or current.op is Op.VIEW
            ]
    return False


def append(m: Machine, target: n.Expr | None, holder: Value, value: Value) -> None:
    for container in alternatives(holder):
        if container.kind is Kind.MODULE:
            modules.adopt(container, value)
        elif container.is_none:
            continue
        else:
            _keep(m, target, container, value, "append")
        containers.add(m, container, value)


def _keep(
    m: Machine, target: n.Expr | None, container: Value, value: Value, how: KeepKind, counts: int = 0
) -> None:
    if m.context.loop:
        m.trace.keeps.append(Keep(m.here(), target, container, containers.bundle(m, value), how, counts))


def release(m: Machine, holder: Value, partly: bool) -> None:
    for container in alternatives(holder):
        container.is_exact = False
        m.trace.releases.append(Release(m.here(), container, partly))


def delete(m: Machine, target: n.Expr) -> None:
    if isinstance(target, n.Sequence):
        for item in target.items:
            delete(m, item)
    elif isinstance(target, n.Index):
        is_whole = isinstance(target.index, n.Slice) and not (target.index.lower or target.index.upper)
        release(m, m.evaluate(target.value), partly=not is_whole)
    else:
        assign(m, target, m.constant(None))
