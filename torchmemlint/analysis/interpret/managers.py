"""Context managers, and the grad mode that they set."""

from __future__ import annotations

import ast
from contextlib import ExitStack

from torchmemlint.analysis.interpret import generators, objects, torch_calls
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.values.base import Value
from torchmemlint.analysis.values.data import Arguments, Choice, Const, Result, Unknown, leaves
from torchmemlint.analysis.values.objects import Generator, Instance, Switch
from torchmemlint.knowledge import conventions
from torchmemlint.project.trees import last_name


def run_with(m: Machine, node: ast.With | ast.AsyncWith) -> None:
    with ExitStack() as leaving:
        for item in node.items:
            entered = enter(m, m.evaluate(item.context_expr), item.context_expr, leaving)
            if item.optional_vars:
                m.assign(item.optional_vars, entered)
        m.run(node.body)


def enter(m: Machine, manager: Value, node: ast.expr, leaving: ExitStack) -> Value:
    before, entered, mode = m.grad.value, manager, None
    name = last_name(getattr(node, "func", node))
    manager = _switch_behind(m, manager, node)
    if isinstance(manager, Switch):
        before, mode = manager.before or before, manager.setting
    elif any(isinstance(each, Switch) for each in leaves(manager)):
        mode = _mode_chosen(m, manager, node)
    elif isinstance(manager, Generator):
        generators.enter(m, manager, node, leaving)
        entered = manager.yields[0][1] if manager.yields else Unknown(m.here(node))
        mode = generators.waiting_mode(m, manager, node) if manager.yields else None
    elif isinstance(manager, Instance) and (method := objects.known_attribute(m, manager, "__enter__", node)):
        entered, mode = m.call(method, Arguments(), node), m.grad.value
        if finish := objects.known_attribute(m, manager, "__exit__", node):
            leaving.callback(_finish, m, finish, node)
    elif manager.place == "meta" or name in conventions.META_CONTEXTS:
        leaving.callback(setattr, m, "default_place", m.default_place)
        m.default_place = "meta"
    elif name in conventions.GRAD_SWITCHES:
        mode = Const(False)
    elif name == "ExitStack":
        # Whatever mode is entered on it ends with the block.
        mode = before
    elif isinstance(manager, Result | Instance):
        m.note("with", node, Arguments(), manager)
    if mode is not None:
        m.set(m.grad, mode, m.clock)
        leaving.callback(m.set, m.grad, before, m.clock)
    return entered


def _switch_behind(m: Machine, manager: Value, node: ast.expr) -> Value:
    """An instance of a subclass of one of torch's does what that does."""
    bases = manager.ancestry.external if isinstance(manager, Instance) else []
    switches = (torch_calls.switch(m, path, None, node) for path in bases)
    return next((each for each in switches if isinstance(each, Switch)), manager)


def _mode_chosen(m: Machine, manager: Value, node: ast.expr) -> Value:
    """As for `nullcontext() if training else no_grad()`."""
    if isinstance(manager, Switch):
        return manager.setting
    if type(manager) is not Choice:
        return m.grad.value or manager
    return Choice(m.here(node), tuple(_mode_chosen(m, each, node) for each in manager.parents), manager.key)


def _finish(m: Machine, method: Value, node: ast.AST) -> None:
    how, m.exit = m.exit, None
    m.call(method, Arguments(starred=m.plain(node)), node)
    m.exit = how
