"""`for` and `while` loops and comprehensions: what each runs over, and what it yields."""

from __future__ import annotations

from collections.abc import Callable

from torchmemlint.flow import container_methods, containers, names, stores
from torchmemlint.flow.conditions import choose
from torchmemlint.flow.machine import Exits, Machine
from torchmemlint.flow.sites import Frame, Loop
from torchmemlint.flow.steps import rejoin, run_loop
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.values import UNSET, Value, alternatives
from torchmemlint.knowledge.conventions import LOADER_NAME
from torchmemlint.syntax import nodes as n

# A loop over a few known members is followed once for each, within this many rounds in all.
_MAX_UNROLLED = 16


def run_statement(m: Machine, loop: n.Loop) -> None:
    for name in loop.assigned:
        names.variable(m, name)
    if loop.target is None:
        repeated = _new_loop(m, loop, loop.assigned)
        run_loop(m, repeated, lambda: (m.evaluate(loop.subject), m.run(loop.body)))
    else:
        iterate(m, loop, loop.target, loop.subject, loop.assigned, lambda: m.run(loop.body))
    m.run(loop.orelse)


def _new_loop(m: Machine, node: n.Node, assigned: frozenset[str]) -> Loop:
    return Loop(node, m.frame, m.context.loop, m.context.guards, m.tick(), assigned=assigned)


def iterate(
    m: Machine,
    node: n.Node,
    target: n.Expr,
    subject: n.Expr,
    assigned: frozenset[str],
    body: Callable[[], object],
) -> Loop | None:
    """Follow `body` for the members of `subject`. A few known members are taken in turn, with no Loop."""
    iterable = m.evaluate(subject)
    whole = iterable.identity
    members = containers.exact_members(m, iterable)
    if whole.kind is Kind.DICT and whole.is_exact:
        members = [m.constant(key) for key in whole.items or {}]
    is_settled = m.context.loop is None or whole.born > m.context.loop.start or whole.type_name == "tuple"
    if (
        members
        and m.unrolled * len(members) <= _MAX_UNROLLED
        and (is_settled or whole.kind is Kind.DICT or len(members) > 1)
    ):
        _unroll(m, target, members, body)
        return None
    loop = _new_loop(m, node, assigned)
    loop.subject, loop.count = subject, whole.length
    _classify(m, loop, iterable, subject)

    def step() -> None:
        m.assign(target, _item(m, iterable, loop))
        body()

    run_loop(m, loop, step)
    return loop


def _unroll(m: Machine, target: n.Expr, members: list[Value], body: Callable[[], object]) -> None:
    outer_exits, context, start = m.loop_exits, m.context, len(m.journal)
    m.unrolled *= len(members)
    breaks = []
    for member in members:
        exits = m.loop_exits = Exits(start)
        m.assign(target, member)
        body()
        m.context = context
        breaks += exits.breaks
        if exits.states:
            rejoin(m, start, exits.states)
        if not m.reachable:
            break
    if breaks:
        rejoin(m, start, breaks)
    m.unrolled //= len(members)
    m.loop_exits = outer_exits


def _classify(m: Machine, loop: Loop, iterable: Value, subject: n.Expr | None) -> None:
    for option in alternatives(iterable):
        for inner in option.zipped if option.kind is Kind.LIST else ():
            _classify(m, loop, inner, next((e for e, v in _arguments(m, subject) if v is inner), None))
            loop.count = loop.count or inner.identity.length
        loop.draws_batches |= option.walks == "strides"
        loop.runs_along_tensor |= option.walks == "dimension"
        if option.over == "batches" or _is_named_loader(option, subject):
            loop.over = "batches"
            loop.loader = option if option.kind is Kind.LOADER else loop.loader
        elif loop.over == "anything" and _holds_parts(option):
            loop.over = "parts"


def _arguments(m: Machine, subject: n.Expr | None) -> list[tuple[n.Expr, Value | None]]:
    args = subject.args if isinstance(subject, n.Call) else []
    return [(arg.value, m.frame.seen.get(arg.value)) for arg in args]


def _is_named_loader(value: Value, subject: n.Expr | None) -> bool:
    if value.kind not in (Kind.UNKNOWN, Kind.OBJECT):
        return False
    spelled = [value.name, value.called, n.last_name(subject) if subject else ""]
    # A progress bar or logger around a loader runs over the same batches.
    wraps_loader = value.op is Op.CALL and any(
        parent.identity.over == "batches" for parent in value.parents[:1]
    )
    return wraps_loader or any(
        LOADER_NAME.fullmatch(name.removesuffix("s") if "dataloaders" in name else name) for name in spelled
    )


def _holds_parts(value: Value) -> bool:
    if value.over == "parts" or value.kind in (Kind.MODULE, Kind.DICT) or (value.is_exact and value.items):
        return True
    is_submodule = value.kind is Kind.UNKNOWN and value.owner is not None
    return is_submodule or (value.rest is not None and value.rest.identity.kind is Kind.MODULE)


def _item(m: Machine, iterable: Value, loop: Loop) -> Value:
    whole = iterable.identity
    if whole.zipped and whole.kind is Kind.LIST:
        row = [_item(m, inner, loop) for inner in whole.zipped]
        return containers.new_list(
            m, [_counter(m, loop), *row] if whole.type_name == "enumerate" else row, "tuple"
        )
    if whole.kind is Kind.LIST and whole.type_name == "range":
        return _counter(m, loop)
    if whole.kind is Kind.LOADER:
        batch = m.make(Kind.UNKNOWN, Op.ITEM)
        batch.loaded_in = loop
    else:
        batch = containers.fresh(m, container_methods.element_of(m, iterable))
    if batch.op is Op.ITEM and loop.over != "parts":
        batch.counts = loop.start
    return batch


def _counter(m: Machine, loop: Loop) -> Value:
    counter = m.constant()
    counter.counts = loop.start
    return counter


def comprehend(m: Machine, node: n.Comprehension, is_kept: bool = True) -> Value:
    """A comprehension's result. A generator keeps nothing itself, unless it is collected at once."""
    result = containers.new_container(
        m, Kind.DICT if node.key else Kind.LIST, [], "dict" if node.key else "list"
    )
    targets = [name for clause in node.clauses for name in n.bound_names(clause.target)]
    frame: Frame = m.frame
    shadowed = {name: frame.cells.pop(name, None) for name in targets}
    context = m.context

    def produce() -> None:
        key = m.evaluate(node.key).const if node.key else len(result.items or {})
        element = m.evaluate(node.element)
        m.node = node.element
        is_certain = m.context.loop is context.loop and len(m.context.guards) == len(context.guards)
        if is_certain and key is not UNSET and result.is_exact:
            containers.set_initial(result, key, element)
        elif is_kept:
            stores.append(m, None, result, element)
        else:
            containers.add(m, result, element)

    def filtered(tests: list[n.Expr], depth: int) -> None:
        if tests:
            choose(m, tests[0], lambda: filtered(tests[1:], depth), lambda: None)
        else:
            clauses(depth + 1)

    def clauses(depth: int) -> None:
        if depth == len(node.clauses):
            return produce()
        clause = node.clauses[depth]
        loop = iterate(
            m, node, clause.target, clause.iterable, frozenset(), lambda: filtered(clause.tests, depth)
        )
        if loop and depth == 0:
            result.over = loop.over if loop.over in ("batches", "parts") else "anything"
            result.length = loop.count if len(node.clauses) == 1 else None
        return None

    clauses(0)
    m.context = context
    for name, cell in shadowed.items():
        frame.cells.pop(name, None)
        if cell:
            frame.cells[name] = cell
    return result
