"""The effect of each kind of statement."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torchmemlint.flow import container_methods, containers, functions, loops, names, stores, tensors
from torchmemlint.flow.conditions import choose
from torchmemlint.flow.grad_mode import grad_set_by
from torchmemlint.flow.joins import branch
from torchmemlint.flow.machine import Machine
from torchmemlint.flow.operators import binary
from torchmemlint.flow.sites import Context, Guard
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.values import UNSET, Value, alternatives
from torchmemlint.syntax import nodes as n


def _assign(m: Machine, statement: n.Assign) -> None:
    if len(statement.targets) == 1 and _extends_list(m, statement.targets[0], statement.value):
        return
    value = m.evaluate(statement.value)
    m.node = statement
    for target in statement.targets:
        m.assign(target, value)


def _extends_list(m: Machine, target: n.Expr, value: n.Expr) -> bool:
    """`xs = xs + [x]` is an append."""
    if not isinstance(value, n.Binary) or value.op != "Add" or not n.dotted(target):
        return False
    for same, other in ((value.left, value.right), (value.right, value.left)):
        if n.dotted(same) == n.dotted(target) and isinstance(other, n.Sequence):
            holder = m.evaluate(same)
            if (
                holder.identity.born > (m.context.loop.start if m.context.loop else 0)
                and holder.identity.is_exact
            ):
                return False
            added = m.evaluate(other)
            m.node = m.statement
            _extend(m, target, holder, added)
            return True
    return False


def _extend(m: Machine, target: n.Expr, holder: Value, added: Value) -> None:
    for member in containers.exact_members(m, added) or [container_methods.element_of(m, added)]:
        stores.append(m, target, holder, member)


def _augmented(m: Machine, statement: n.AugAssign) -> None:
    old, value = m.evaluate(statement.target), m.evaluate(statement.value)
    m.node = statement
    kinds = (old.identity.kind, value.identity.kind)
    if statement.op == "Add" and (kinds[0] is Kind.LIST or kinds == (Kind.UNKNOWN, Kind.LIST)):
        _extend(m, statement.target, old, value)
        return
    cell = m.frame.cells.get(statement.target.id) if isinstance(statement.target, n.Name) else None
    is_alias = (
        old.op is Op.CARRY and cell is not None and old.cell is not cell and old.identity.kind is Kind.TENSOR
    )
    if is_alias:
        tensors.write_into(m, statement.target, old, value, accumulates=True)
    m.assign(statement.target, binary(m, statement.op, old, value))


def _return(m: Machine, statement: n.Return) -> None:
    exits = m.function_exits
    exits.results.append(m.evaluate(statement.value) if statement.value else m.constant(None))
    exits.states.append(m.changes_since(exits.mark))
    m.reachable = False


def _jump(m: Machine, statement: n.Jump) -> None:
    exits = m.loop_exits
    if statement.kind != "raise":
        (exits.breaks if statement.kind == "break" else exits.states).append(m.changes_since(exits.mark))
    m.reachable = False


def _if(m: Machine, statement: n.If) -> None:
    choose(m, statement.test, partial(m.run, statement.body), partial(m.run, statement.orelse))


def _with(m: Machine, statement: n.With) -> None:
    outer = inner = m.context
    for expr, target in statement.items:
        manager = m.evaluate(expr)
        inner = _entered(inner, expr, manager)
        if target:
            m.assign(target, manager)
    m.context = inner
    m.run(statement.body)
    grad = m.context.grad if inner.grad == outer.grad else outer.grad
    m.context = m.context._replace(grad=grad, default_place=outer.default_place)


def _entered(context: Context, expr: n.Expr, manager: Value) -> Context:
    if manager.called == "torch.device":
        return context._replace(default_place=manager.place)
    if "empty_weights" in manager.called:
        return context._replace(default_place="meta")
    grad = grad_set_by(manager)
    # A manager that arrives ready-made, or from a factory that does, may be `no_grad`.
    is_handed_over = manager.kind is Kind.UNKNOWN and (manager.op is Op.INPUT or _is_local(context, expr))
    if grad is UNSET and is_handed_over and not isinstance(expr, n.Attr):
        grad = None
    if grad is UNSET or (grad is None and context.grad is False):
        return context
    return context._replace(grad=grad)


def _is_local(context: Context, expr: n.Expr) -> bool:
    func = expr.func if isinstance(expr, n.Call) else None
    if not isinstance(func, n.Name) or context.frame.function is None or func.id not in context.frame.cells:
        return False
    return any(option.kind is Kind.UNKNOWN for option in alternatives(context.frame.seen[func]))


def _try(m: Machine, statement: n.Try) -> None:
    context = m.context
    if statement.handlers:
        handlers = [(Guard("except", True), partial(m.run, handler)) for handler in statement.handlers]
        branch(m, [(Guard(statement, True, implied=True), partial(m.run, statement.body)), *handlers])
        m.context = context
    else:
        m.run(statement.body)
    reachable, m.reachable = m.reachable, True
    m.run(statement.final)
    m.reachable &= reachable


def _define(m: Machine, statement: n.Define) -> None:
    block = statement.block
    value = names.define(m, block)
    m.write(names.variable(m, block.name), value)
    if m.is_earlier or m.frame.module is not m.project.main:
        return
    if block.header.indent:
        m.closures.append(value)
    if ".on(" in block.decorator_code and (code := functions.definition(m, value)):
        for decorator in code.decorators:
            if isinstance(decorator, n.Call) and isinstance(decorator.func, n.Attr) and decorator.args:
                engine = m.evaluate(decorator.func.value).identity
                engine.hooks += ((n.last_name(decorator.args[0].value), value),)


def _import(m: Machine, statement: n.Import) -> None:
    if statement.member != "*":
        m.write(names.variable(m, statement.name), names.imported(m, statement))


EXECUTORS: dict[type, Callable[[Machine, Any], object]] = {
    n.Assign: _assign,
    n.AugAssign: _augmented,
    n.Evaluate: lambda m, statement: m.evaluate(statement.value),
    n.Return: _return,
    n.Jump: _jump,
    n.Delete: lambda m, statement: stores.delete(m, statement.target),
    n.Outer: lambda m, statement: m.frame.outer_names.update(statement.names if m.frame.function else ()),
    n.Import: _import,
    n.Define: _define,
    n.If: _if,
    n.Loop: loops.run_statement,
    n.With: _with,
    n.Try: _try,
}
