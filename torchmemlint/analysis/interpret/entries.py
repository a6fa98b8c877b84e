"""Starts a run in a module's top level, or in a function whose caller is not known."""

from __future__ import annotations

import ast
from collections.abc import Hashable
from typing import NamedTuple

from torchmemlint.analysis.interpret import functions, heap, loops, objects
from torchmemlint.analysis.interpret.interpreter import Interpreter
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.interpret.tensors import backward
from torchmemlint.analysis.values.base import Context, Frame, Over, Role, Value
from torchmemlint.analysis.values.data import Arguments, Const, Input, leaves
from torchmemlint.analysis.values.objects import Class, Container, Function, Instance, Network
from torchmemlint.analysis.values.run import Run
from torchmemlint.knowledge.libraries import find_hook
from torchmemlint.knowledge.library import Hook
from torchmemlint.knowledge.python import CACHES
from torchmemlint.project.index import Project
from torchmemlint.project.modules import Scope

_FORWARD = Hook()


class Entry(NamedTuple):
    scope: Scope
    # For a method, the class of its `self`, if that is not the one that defines it.
    subclass: Scope | None = None


def start(project: Project, entry: Entry, large_size: float, with_other_methods: bool) -> Run:
    scope = entry.scope
    m = Interpreter(project, scope, large_size)
    run = Run(scope, m.trace, with_other_methods)
    if scope.parent is None:
        m.frame.is_lazy = False
        m.trace.frames.append(m.frame)
        m.run(scope.module.tree.body)
        m.exit = None
    else:
        if "set_grad_enabled" in scope.module.top.uses.called:
            m.grad.value = m.plain(scope.node)
        _enter(m, run, entry)
    _run_closures(m, run)
    run.gave_up_at, run.limits, run.visited = m.gave_up_at, m.limits, m.visited
    return run


def _frame_around(m: Machine, scope: Scope) -> Frame:
    """A frame for the function or module that `scope` is written in."""
    parent = scope.parent
    assert parent
    if parent.is_class:
        return _frame_around(m, parent)
    return (
        Frame(parent, _frame_around(m, parent), is_lazy=True) if parent.parent else m.globals_of(scope.module)
    )


def _enter(m: Machine, run: Run, entry: Entry) -> None:
    scope = entry.scope
    closure, hook = _frame_around(m, scope), None
    function = Function(scope, closure)
    if scope.is_method and scope.parent:
        owner = entry.subclass or scope.parent
        cls = Class(owner, _frame_around(m, owner))
        known = objects.ancestry(m, cls)
        hook = find_hook(known.external, scope.name) or (
            _FORWARD if known.is_network and scope.name == "forward" else None
        )
        if "classmethod" in scope.decorators:
            function.receiver = cls
        elif "staticmethod" not in scope.decorators:
            function.receiver = run.instance = _instance(m, cls, is_built=scope.name != "__init__")
    if run.instance and scope.decorators & CACHES:
        m.finish_construction(run.instance)
    _call_repeatedly(m, run, function, hook)
    if run.instance and run.with_other_methods:
        _run_other_methods(m, run, run.instance)


def _instance(m: Machine, cls: Class, is_built: bool) -> Instance:
    node = cls.scope.node
    site = m.here(node)
    instance = Network(site, cls) if objects.ancestry(m, cls).is_network else Instance(site, cls)
    instance.is_entry = True
    constructor = objects.find(m, cls, "__init__", node)
    if is_built and isinstance(constructor, Function):
        method = Function(constructor.scope, constructor.closure, instance)
        instance.construct = lambda: objects.call_openly(m, method)
    return instance


def _call_repeatedly(m: Machine, run: Run, function: Function, hook: Hook | None) -> None:
    scope = function.scope
    if hook:
        m.grad.value = m.grad.value if hook.grad else Const(False)
    with loops.repeating(m, scope.node, Over.CALLS) as loop:
        loop.hook = hook
        arguments = objects.open_arguments(m, function)
        loop.items += arguments.values()
        _describe(arguments, hook)
        if hook and hook.follows:
            _run_step_before(m, run, arguments, hook)
        m.context.depth += hook is _FORWARD
        frame = functions.follow(m, function, arguments, scope.node, is_hook=hook is not None)
        assert frame.result
        run.results += [
            frame.result,
            *([] if hook else arguments.values()),
            *(value for _, value in frame.yields),
        ]
        run.frame = run.frame or frame
        if hook and hook.returns_loss:
            _backpropagate(m, frame.result, scope.node)
        if hook and hook.repeats and run.instance and run.with_other_methods:
            _run_other_methods(m, run, run.instance, each_step=True)


def _describe(arguments: Arguments, hook: Hook | None) -> None:
    for position, value in enumerate(arguments.positional if hook else ()):
        if hook and position == hook.module_argument:
            value.take_role(Role.MODULE)
        if (
            isinstance(value, Input)
            and hook
            and (position == hook.live_argument or (hook is _FORWARD and not position))
        ):
            value.live_because = f"`{value.name}` is taken to carry a graph, as it does in training"


def _backpropagate(m: Machine, result: Value, node: ast.AST) -> None:
    """As a framework does with what a step returns. A dict with no loss is of a step that trains by hand."""
    for each in () if _has_no_loss(result) else leaves(result):
        cell = each.cells.get("loss" if each.kind == "dict" else 0) if isinstance(each, Container) else None
        backward(m, cell.value if cell and cell.value else each, Arguments(), node)


def _has_no_loss(result: Value) -> bool:
    tables = [each for each in leaves(result) if isinstance(each, Container) and each.kind == "dict"]
    return bool(tables) and all(each.is_exact and "loss" not in each.cells for each in tables)


def _run_step_before(m: Machine, run: Run, arguments: Arguments, hook: Hook) -> None:
    """Give the hook the module and the outputs that the step leaves. Only their loss is detached."""
    position, node = hook.module_argument, m.entry.node
    module = run.instance if position is None else _only_module_with(m, hook.follows)
    step = module and objects.known_attribute(m, module, hook.follows, node)
    if not (module and isinstance(step, Function)):
        return
    result = _run_unreported(m, run, step)
    _backpropagate(m, result, node)
    outputs = heap.copy(m, result, "dict", node) if isinstance(result, Container) else m.plain(node)
    if isinstance(outputs, Container):
        heap.store_at(m, outputs, "loss", m.plain(node), node)
    given = {0: outputs} if position is None else {position: module, position + 1: outputs}
    arguments.positional = [given.get(place, each) for place, each in enumerate(arguments.positional)]


def _only_module_with(m: Machine, method: str) -> Instance | None:
    """A callback serves the module of its own file, if that has just one."""
    match [each for each in m.entry.module.top.children if each.is_class and method in each.locals]:
        case [scope]:
            with m.aside(m.frame):
                return _instance(m, Class(scope, _frame_around(m, scope)), is_built=True)
    return None


def _run_unreported(m: Machine, run: Run, method: Function) -> Value:
    """It has a run of its own, which reports what it does."""
    run.afterwards.add(method.scope)
    visited, m.visited = m.visited, set()
    result = objects.call_openly(m, method)
    m.visited = visited
    return result


def _run_other_methods(m: Machine, run: Run, instance: Instance, each_step: bool = False) -> None:
    """What the entry has kept on `self` may be used or dropped by another method."""
    kept, known = _kept_on(m, instance), instance.ancestry
    done = {frame.scope for frame in m.trace.frames}
    for cls in known.classes if kept else ():
        for scope in cls.scope.children:
            if scope in done or scope.is_class or scope.name == "__init__" or not scope.parameters:
                continue
            hook = find_hook(known.external, scope.name)
            is_its_turn = each_step == bool(hook and hook.repeats and hook.grad)
            if is_its_turn and kept & (scope.uses.attributes | scope.uses.stored_attributes):
                result = _run_unreported(m, run, Function(scope, cls.closure, instance))
                run.results += [] if hook else [result]


def _kept_on(m: Machine, instance: Instance) -> set[Hashable]:
    """The attributes that a loop carries, or through which it adds to something."""
    stored = [each.cell for each in m.trace.stores]
    changed = [*(each.holder for each in m.trace.additions), *(cell.owner for cell in stored)]
    holders = {home for each in changed if isinstance(each, Value) for home in each.homes()}
    carried = {cell for loop in m.trace.loops for cell in loop.carried}.intersection(stored)
    cells = instance.cells.values() if instance in holders else ()
    return {cell.key for cell in cells if cell in carried or (cell.value and cell.value.subject in holders)}


def _run_closures(m: Machine, run: Run) -> None:
    """A nested function that nothing here calls is called by whoever was given it."""
    for function, grad in m.closures:
        scope = function.scope
        if scope in m.visited or scope.module is not m.project.main or not functions.can_follow(m, scope):
            continue
        m.grad.value, m.context = grad, Context(function.closure)
        _call_repeatedly(m, run, function, None)
