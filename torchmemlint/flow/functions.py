"""Follows a call into one of the project's functions, with the values that this call gives it."""

from __future__ import annotations

from torchmemlint.flow import containers, names
from torchmemlint.flow.grad_mode import decorated_grad, grad_switch
from torchmemlint.flow.joins import either, merge
from torchmemlint.flow.machine import Arguments, Exits, Machine
from torchmemlint.flow.opaque import unseen_call
from torchmemlint.flow.values import UNSET, enclosing_loops, Frame, Kind, Value
from torchmemlint.knowledge.conventions import GRAD_SWITCHES
from torchmemlint.syntax import nodes as n

# Past these limits a call is treated as unknown, which keeps the work per entry point bounded.
MAX_DEPTH = 10
MAX_FOREIGN_DEPTH = 5
MAX_STATEMENTS = 6000
MAX_FOREIGN_STATEMENTS = 3000

_NOT_FOLLOWED = ("abstractmethod", "overload", "triton")


def definition(m: Machine, function: Value) -> n.Function | None:
    if function.function is None and function.block:
        lowered = m.lowered(function.block)
        if lowered and isinstance(lowered[0], n.Function):
            function.function = lowered[0]
    return function.function


def can_follow(m: Machine, function: Value) -> bool:
    if function.scope is None or len(m.stack) >= MAX_DEPTH:
        return False
    if function.block and any(word in function.block.decorator_code for word in _NOT_FOLLOWED):
        return False
    if function.scope.module is m.project.main:
        affordable = m.spent < MAX_STATEMENTS
    else:
        main = m.project.main.source
        foreign_depth = sum(caller.line.source is not main for caller in m.stack)
        affordable = m.spent < MAX_FOREIGN_STATEMENTS and foreign_depth < MAX_FOREIGN_DEPTH
    code = definition(m, function) if affordable else None
    return code is not None and m.stack.count(code) < 2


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
    if not can_follow(m, function):
        return unseen_call(m, function.label, arguments)
    code, scope = function.function, function.scope
    assert code and scope
    frame = Frame(scope.module, code, scope, m.here(), m.tick(), owner_class=function.cls, is_hook=is_hook)
    frame.in_forward = is_forward or m.frame.in_forward
    frame.receiver = function.bound[0].identity if function.bound and function.cls else None
    if block and scope.module is m.project.main and not m.is_earlier:
        in_step = any(loop.over != "calls" or loop.hook for loop in enclosing_loops(m.context))
        m.entered[block] = m.entered.get(block, False) or in_step
    grad = function.grad if function.grad is not UNSET else decorated_grad(m, code, scope)
    context = m.context._replace(frame=frame)
    with m.within(context if grad is UNSET else context._replace(grad=grad)):
        _bind(m, code, arguments, scope)
        if block and "cache" in block.decorator_code and scope.module is m.project.main:
            _watch_cache(m, code, scope)
        result = _run_body(m, code)
    frame.end = m.tick()
    if scope.module is m.project.main:
        m.trace.returns.append((frame, containers.bundle(m, result)))
    return result


def _watch_cache(m: Machine, code: n.Function, scope: Frame) -> None:
    keys = {name: cell.value for name, cell in m.frame.cells.items() if cell.value}
    for decorator in code.decorators:
        with m.earlier(scope):
            named = m.evaluate(decorator.func if isinstance(decorator, n.Call) else decorator)
        if named.label in ("functools.lru_cache", "functools.cache"):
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
    if isinstance(annotation, n.Index) and n.last_name(annotation.value) == "Optional":
        annotation = annotation.index
    elif isinstance(annotation, n.Binary) and isinstance(annotation.right, n.Const):
        annotation = annotation.left
    if not n.dotted(annotation):
        return
    with m.earlier(scope):
        declared = m.evaluate(annotation)
    name = declared.label.rpartition(".")[2]
    if declared.kind is Kind.CLASS and not value.parents:
        value.declared = declared
    elif declared.label.startswith("builtins.") and name in ("int", "bool", "str") and not value.source:
        value.kind = Kind.PLAIN
    elif declared.label.startswith("torch."):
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
