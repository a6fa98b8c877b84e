"""Follows a call into one of the project's functions, with the values that this call gives it."""

from __future__ import annotations

from torchmemlint.flow import budget, containers, names
from torchmemlint.flow.grad_mode import decorated_grad, grad_switch
from torchmemlint.flow.joins import either, merge
from torchmemlint.flow.machine import Arguments, Exits, Machine
from torchmemlint.flow.opaque import unseen_call
from torchmemlint.flow.sites import Frame
from torchmemlint.flow.tags import Kind
from torchmemlint.flow.trace import Backward
from torchmemlint.flow.values import UNSET, Value
from torchmemlint.knowledge.conventions import GRAD_SWITCHES
from torchmemlint.syntax import nodes as n

# These need no lookup. `float` shows nothing, as people give tensors to such a parameter.
_SIMPLE_TYPES = ("int", "bool", "str", "float")
_WORTH_A_VISIT = frozenset({"load", "empty_cache", "cuda", "backward", "LBFGS"})


def definition(m: Machine, function: Value) -> n.Function | None:
    if function.function is None and function.block:
        lowered = m.lowered(function.block)
        if lowered and isinstance(lowered[0], n.Function):
            function.function = lowered[0]
    return function.function


def follow(
    m: Machine, function: Value, arguments: Arguments, *, is_forward: bool = False, is_hook: bool = False
) -> Value:
    block = function.block
    if block and "contextmanager" in block.decorator_code:
        return grad_switch(m, None) if block.words & GRAD_SWITCHES else m.constant()
    arguments = Arguments(
        [*function.bound, *arguments.positional],
        {**(function.bound_keywords or {}), **arguments.keywords},
        arguments.spread,
    )
    if not budget.allows(m, function, arguments) or definition(m, function) is None:
        return _unfollowed(m, function, arguments)
    code, scope = function.function, function.scope
    assert code and scope
    frame = Frame(scope.module, code, scope, m.here(), m.tick(), owner_class=function.cls, is_hook=is_hook)
    frame.in_forward = is_forward or m.frame.in_forward
    frame.receiver = function.bound[0].identity if function.bound and function.cls else None
    if block and scope.module is m.project.main and not m.is_earlier:
        m.entered[block] = m.entered.get(block, False) or budget.is_in_step(m)
    budget.charge(m, block)
    grad = function.grad if function.grad is not UNSET else decorated_grad(m, code, scope)
    context = m.context._replace(frame=frame)
    with m.within(context if grad is UNSET else context._replace(grad=grad)):
        _bind(m, code, arguments, scope)
        if block and "cache" in block.decorator_code and scope.module is m.project.main:
            _watch_cache(m, code, scope)
        result = _run_body(m, code)
    frame.end = m.tick()
    if block in m.entered and any(
        _WORTH_A_VISIT & statement.line.block.words for statement in frame.specialised
    ):
        m.abridged.add(block)
    if scope.module is m.project.main:
        m.trace.returns.append((frame, containers.bundle(m, result)))
    return result


def _unfollowed(m: Machine, function: Value, arguments: Arguments) -> Value:
    """Its text still shows whether it may freeze a model or backpropagate."""
    words = function.block.words if function.block else frozenset()
    result = unseen_call(m, function.name, arguments)
    if words & {"requires_grad", "requires_grad_"}:
        for value in [result, *arguments.all()]:
            value.identity.is_partly_frozen = True
    elif function.scope and function.scope.module.freezes:
        result.is_partly_frozen = True
    if words & {"backward", "grad"} and result.parents:
        m.trace.backwards.append(Backward(m.here(), result, False, "maybe"))
    return result


def _watch_cache(m: Machine, code: n.Function, scope: Frame) -> None:
    keys = {name: cell.value for name, cell in m.frame.cells.items() if cell.value}
    for decorator in code.decorators:
        with m.earlier(scope):
            named = m.evaluate(decorator.func if isinstance(decorator, n.Call) else decorator)
        if named.path in ("functools.lru_cache", "functools.cache"):
            m.node = decorator
            m.watch("cache", named, Arguments(keywords=keys))


def _bind(m: Machine, code: n.Function, arguments: Arguments, scope: Frame) -> None:
    positional, keywords = list(arguments.positional), dict(arguments.keywords)
    for param in code.params:
        if param.star == "*":
            value = containers.new_list(m, positional, "tuple")
            for spread in arguments.spread:
                containers.add(m, value, containers.item(m, spread))
            positional = []
        elif param.star == "**":
            value = containers.new_container(m, Kind.DICT, keywords.items(), "dict")
            value.is_exact &= not arguments.spread
        elif positional and not param.star:
            value = positional.pop(0)
        elif param.name in keywords:
            value = keywords.pop(param.name)
        elif arguments.spread:
            value = containers.unseen_member(m, containers.bundle(m, arguments.spread[0]), param.name)
        elif isinstance(param.default, n.Const):
            value = m.constant(param.default.value)
        elif param.default:
            with m.earlier(scope):
                value = m.evaluate(param.default)
        else:
            value = m.unknown(param.name)
        if value.identity.kind is Kind.UNKNOWN and param.annotation:
            _apply_annotation(m, value.identity, param.annotation, scope)
        cell = names.cell_in(m.frame, param.name)
        cell.value, cell.written = value, m.tick()


def _apply_annotation(m: Machine, value: Value, annotation: n.Expr, scope: Frame) -> None:
    if isinstance(annotation, n.Name) and annotation.id in _SIMPLE_TYPES:
        value.kind = value.kind if value.source or annotation.id == "float" else Kind.PLAIN
        return
    with m.earlier(scope):
        declared = m.evaluate(annotation)
    name = declared.path.rpartition(".")[2]
    if declared.kind is Kind.CLASS and not value.parents:
        value.declared = declared
    elif declared.path.startswith("torch."):
        kinds = {"Module": Kind.MODULE, "DataLoader": Kind.LOADER, "Optimizer": Kind.OPTIMIZER}
        value.kind = kinds.get(name, Kind.TENSOR if name.endswith("Tensor") else Kind.UNKNOWN)
        value.place = "device" if name == "device" else value.place
        value.over = "batches" if name == "DataLoader" else value.over


def _run_body(m: Machine, code: n.Function) -> Value:
    outer_exits, outer_loop_exits = m.function_exits, m.loop_exits
    exits = m.function_exits = Exits(len(m.journal))
    m.loop_exits = Exits(exits.mark)
    m.stack = [*m.stack, code]
    yielded = containers.list_of(m, None) if code.yields else None
    m.frame.yielded = yielded
    context = m.context
    m.run(code.body)
    m.context = context
    m.stack = m.stack[:-1]
    m.function_exits, m.loop_exits = outer_exits, outer_loop_exits
    if m.reachable:
        exits.results.append(m.constant(None))
        exits.states.append(m.changes_since(exits.mark))
    locals_ = {cell: cell.value for cell in m.frame.cells.values()}
    m.undo_to(exits.mark)
    merge(
        m, [{cell: value for cell, value in state.items() if cell not in locals_} for state in exits.states]
    )
    # Closures go on reading the locals, which no branch outside can change.
    for cell, value in locals_.items():
        cell.value = value or next((state[cell] for state in exits.states if state.get(cell)), None)
    # A function that only raises is overridden somewhere out of sight.
    m.reachable = True
    if not exits.results:
        given = [cell.value for cell in m.frame.cells.values() if cell.value]
        return unseen_call(m, code.name, Arguments(given))
    return yielded or either(m, exits.results)
