"""Follows a call into a function of the project."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from torchmemlint.analysis.interpret import branches, heap, names
from torchmemlint.analysis.interpret.machine import Exit, Machine
from torchmemlint.analysis.values.base import ALWAYS, ANY, Context, Frame, Over, Site, Value
from torchmemlint.analysis.values.data import (
    Arguments,
    Const,
    Member,
    Plain,
    Result,
    Tensor,
    Unknown,
    constant,
    either,
    integer,
)
from torchmemlint.analysis.values.entries import Entries
from torchmemlint.analysis.values.objects import Container, Function, Generator, Instance, Network
from torchmemlint.knowledge import torch_layers
from torchmemlint.knowledge.libraries import BACKWARD_METHODS, find_hook
from torchmemlint.knowledge.python import CACHES
from torchmemlint.project.modules import Scope
from torchmemlint.project.trees import last_name
from torchmemlint.project.work import spend

_FOREIGN_DEPTH = 2
# In a step, calls are followed further, until this many in a row have come to no module.
_MOST_FAR_CALLS = 24
# Containers of tensors seldom nest deeper.
_MOST_RECURSION = 5
_MOST_IDLE_STEPS = 300
_OF_A_MODEL = torch_layers.MODULE_METHODS.union(BACKWARD_METHODS, ["forward", "DataLoader"])


def call(m: Machine, function: Function, arguments: Arguments, node: ast.AST) -> Value | None:
    """None if the call cannot be followed."""
    if function.scope.uses.yields:
        return Generator(m.here(node), function, arguments)
    if not can_follow(m, function.scope) and not _takes_apart(m, function):
        return None
    if function.scope.decorators and m.wrapping(function).hides_the_body:
        return None
    if m.clock < 0 and function.scope.name != "__init__" and function.scope.trains:
        # What runs before the run is followed only for what it sets up.
        return None
    if function.scope.decorators & CACHES and not function.receiver and _are_constants(arguments):
        return _recall(m, function, arguments, node)
    is_given_data = any(each.is_tensor or isinstance(each, Result | Network) for each in arguments.values())
    if _is_a_query(m, function, arguments):
        return m.plain(node, *arguments.values(), name=function.scope.name)
    if not is_given_data and _is_idle(m, function):
        return None
    if _is_far_afield(m, function, arguments):
        if is_given_data:
            depth = "1 call" if _distance(m) == 1 else f"{_FOREIGN_DEPTH} calls"
            m.note_limit(f"this was followed only {depth} deep into other files")
        return None
    start, effects, stores = m.clock, _effects(m), len(m.trace.stores)
    result = follow(m, function, arguments, node).result
    data = (each for each in arguments.values() if each.is_tensor or isinstance(each, Result))
    kept = (each for each in m.trace.stores[stores:] if isinstance(each.value, Tensor))
    if effects != _effects(m) or any(data) or any(kept):
        m.idle_steps[function.scope] = ALWAYS
    else:
        m.idle_steps[function.scope] += m.clock - start
    return result


def _are_constants(arguments: Arguments) -> bool:
    return all(type(each) is Const for each in arguments.values())


def _recall(m: Machine, function: Function, arguments: Arguments, node: ast.AST) -> Value | None:
    """A cached function gives the same object at each call, so that is older than any loop."""
    key = (function.scope, *map(constant, arguments.values()))
    if key not in m.cached_results:
        with m.aside(m.frame):
            m.cached_results[key] = follow(m, function, arguments, node).result
    return m.cached_results[key]


def _effects(m: Machine) -> tuple[object, ...]:
    trace, built = m.trace, m.trace.operations["build"]
    return len(trace.backwards), len(trace.moves), len(built), m.module_calls, m.grad.value


def _is_idle(m: Machine, function: Function) -> bool:
    """Its earlier calls have cost much and did nothing with a model, as in code that saves or configures."""
    return m.idle_steps[function.scope] > _MOST_IDLE_STEPS and not isinstance(function.receiver, Network)


def can_follow(m: Machine, scope: Scope) -> bool:
    if m.is_exhausted:
        m.gave_up_at = m.gave_up_at or m.here(m.statement)
        return False
    frame = m.frame if m.running[scope] else None
    while frame and frame.scope is not scope:
        spend()
        frame = frame.caller.frame if frame.caller else None
    return frame is None and not scope.is_abstract


def _takes_apart(m: Machine, function: Function) -> bool:
    """It calls itself on the members of a container that is known, as one that detaches them all does."""
    frames = [site.frame for site in m.here(m.statement).stack() if site.frame.scope is function.scope]
    if m.is_exhausted or not 0 < len(frames) < _MOST_RECURSION:
        return False
    given = (frames[0].cells[each.arg].history[0][1] for each in function.scope.parameters)
    return any(isinstance(each, Container) for each in list(given)[: 1 + bool(function.receiver)])


def _is_a_query(m: Machine, function: Function, arguments: Arguments) -> bool:
    """Another file is asked about the environment, as in `if is_available("cuda"):`."""
    is_given_settings = all(isinstance(each, Const | Plain) for each in arguments.values())
    if any(
        isinstance(each.site.node, ast.ExceptHandler) for each in arguments.values() if type(each) is Plain
    ):
        return False
    is_tested = isinstance(m.statement, ast.If)
    is_foreign = function.scope.module is not m.project.main
    return is_tested and is_foreign and is_given_settings and function.receiver is None


def _is_far_afield(m: Machine, function: Function, arguments: Arguments) -> bool:
    """Outside this file's steps, other files matter only for what they give back, which shows early."""
    scope = function.scope
    if scope.module is m.project.main or _builds_a_module(scope, function.receiver):
        return False
    if scope.name == "__init__" and function.receiver is m.frame.receiver:
        return False
    distance = _distance(m)
    if distance == 0:
        return False
    if not _is_in_a_step(m, arguments):
        return distance >= _FOREIGN_DEPTH or _is_plain_work(m)
    if distance < _FOREIGN_DEPTH:
        return False
    if scope.trains or isinstance(function.receiver, Network):
        return False
    m.far_calls += 1
    return m.far_calls > _MOST_FAR_CALLS


def _distance(m: Machine) -> int:
    """How many calls deep in other files the run is, up to the limit."""
    distance, frame = 0, m.frame
    while frame.scope.module is not m.project.main and frame.caller and distance < _FOREIGN_DEPTH:
        spend()
        is_inherited = frame.scope.name == "__init__" and frame.receiver is frame.caller.frame.receiver
        if not (is_inherited or _builds_a_module(frame.scope, frame.receiver)):
            distance += 1
        frame = frame.caller.frame
    # A global of another file is set up one call away.
    is_elsewhere = frame.scope.parent is None and frame.scope.module not in (m.project.main, m.entry.module)
    return distance + is_elsewhere


def _is_plain_work(m: Machine) -> bool:
    """The run has met no module, and is in a loop that is no step or in a class that shows no model."""
    if m.module_calls or m.trace.operations["build"]:
        return False
    loops = m.here(m.statement).loops()
    if any(loop.over is not Over.CALLS and loop.frame.scope.module is m.project.main for loop in loops):
        return True
    cls = m.entry.parent if m.entry.is_method else None
    return cls is not None and not cls.calls_within & _OF_A_MODEL


def _is_in_a_step(m: Machine, arguments: Arguments) -> bool:
    """A loop of this file is under way, and something shows that it may run a model."""
    site = m.here(m.statement)
    loops = [loop for loop in site.loops() if loop.frame.scope.module is m.project.main]
    if loops and any("backward" in each.frame.scope.uses.called for each in site.stack()):
        return True
    if any(loop.hook or loop.over is Over.LOADER for loop in loops):
        return True
    is_given_a_module = any(isinstance(each, Network) for each in arguments.values())
    has_a_module = is_given_a_module or m.module_calls > 0
    return has_a_module and any(loop.over is not Over.CALLS for loop in loops)


def _builds_a_module(scope: Scope, receiver: Value | None) -> bool:
    return scope.name == "__init__" and isinstance(receiver, Network)


def follow(
    m: Machine,
    function: Function,
    arguments: Arguments,
    node: ast.AST,
    is_hook: bool = False,
    is_wrapped: bool = True,
    part: list[ast.stmt] | None = None,
) -> Frame:
    scope, site, outer = function.scope, m.here(node), m.context
    frame = Frame(scope, function.closure, site, function.receiver, site.time, is_hook=is_hook)
    frame.is_static = _is_static(m, node)
    if not frame.is_static:
        m.trace.exposures += arguments.values()
    m.trace.frames.append(frame)
    m.visited.add(scope)
    grad = m.grad.value
    m.running[scope] += 1
    with m.inside(frame):
        bind(m, function, arguments)
        forced = _forced_grad_mode(m, function) if is_wrapped else None
        if forced:
            m.set(m.grad, forced, m.clock)
        if isinstance(scope.node, ast.Lambda):
            frame.returns.append((site, m.evaluate(scope.node.body)))
        else:
            m.run(part or scope.node.body)
        if m.exit is None and not isinstance(scope.node, ast.Lambda):
            frame.returns.append((m.here(scope.node), Const(None)))
        shared = ({c: v for c, v in changes.items() if c.owner is not frame} for changes in frame.left)
        branches.rejoin(m, shared, node)
        m.exit = None
        if forced or scope.uses.yields:
            m.set(m.grad, grad, m.clock)
    m.running[scope] -= 1
    frame.result = _result(m, frame.returns, outer, node)
    frame.end = m.clock
    return frame


def leave(m: Machine, value: Value, node: ast.AST) -> None:
    if m.frame.scope.decorators & CACHES and m.frame.caller:
        _remember(m, value, node)
    m.frame.returns.append((m.here(node), value))
    m.exit = Exit.RETURN


def _remember(m: Machine, result: Value, node: ast.AST) -> None:
    """`functools.cache` is a dict on the function, from its arguments to its result."""
    frame, scope = m.frame, m.frame.scope
    if scope not in m.caches:
        with m.aside(frame):
            m.caches[scope] = heap.allocate(m, "dict", {}, node)
            m.caches[scope].max_length = integer(next(map(m.evaluate, _limits_of_cache(scope)), None))
    given = (frame.cells[each.arg].history[0][1] for each in scope.parameters)
    heap.store(m, m.caches[scope], m.plain(node, *filter(None, given)), result, node)


def _limits_of_cache(scope: Scope) -> Iterator[ast.expr]:
    for decorator in getattr(scope.node, "decorator_list", ()):
        if isinstance(decorator, ast.Call) and last_name(decorator.func) in CACHES:
            yield from (
                *decorator.args,
                *(each.value for each in decorator.keywords if each.arg == "maxsize"),
            )


def _result(m: Machine, returns: list[tuple[Site, Value]], outer: Context, node: ast.AST) -> Value:
    if not returns:
        return Unknown(m.here(node))
    if len(returns) == 2:
        (first, one), (second, other) = returns
        for key, truth in first.context.decided.items():
            if key not in outer.decided and second.context.decided.get(key) is (not truth):
                return either(m.here(node), (one, other) if truth else (other, one), key)
    return m.join([value for _, value in returns], node)


def _is_static(m: Machine, node: ast.AST) -> bool:
    """A method of `self`, and whatever is passed in, may be another in another run."""
    callee = getattr(node, "func", None)
    while isinstance(callee, ast.Attribute):
        callee = callee.value
    if not isinstance(callee, ast.Name):
        return False
    frame: Frame | None = m.frame
    while frame and callee.id not in frame.scope.locals:
        frame = frame.closure
    return frame is None or all(each.arg != callee.id for each in frame.scope.parameters)


def bind(m: Machine, function: Function, arguments: Arguments) -> None:
    node = function.scope.node
    assert not isinstance(node, ast.Module | ast.ClassDef)
    if function.receiver:
        arguments = arguments.behind(function.receiver)
    signature, keywords = node.args, dict(arguments.keywords)
    ordered = [*signature.posonlyargs, *signature.args]
    defaults = dict(zip(ordered[::-1], signature.defaults[::-1], strict=False))
    defaults |= {
        each: value for each, value in zip(signature.kwonlyargs, signature.kw_defaults, strict=True) if value
    }
    for position, parameter in enumerate([*ordered, *signature.kwonlyargs]):
        is_ordered = position < len(ordered)
        spread = (arguments.starred if is_ordered else None) or arguments.double_starred
        if is_ordered and position < len(arguments.positional):
            value = arguments.positional[position]
        elif parameter.arg in keywords:
            value = keywords.pop(parameter.arg)
        elif spread:
            value = spread_to(m, spread, parameter.arg, parameter)
        elif parameter in defaults:
            value = _default(m, function, defaults[parameter])
        else:
            value = Unknown(m.here(parameter))
        names.store(m, parameter.arg, value, parameter)
    if signature.vararg:
        rest = heap.sequence(m, "tuple", arguments.positional[len(ordered) :], node)
        names.store(m, signature.vararg.arg, _with(rest, arguments.starred), node)
    if signature.kwarg:
        named = heap.allocate(m, "dict", dict(keywords.items()), node)
        spread = arguments.double_starred
        rest_named = spread and heap.member(m, spread, ANY, node, may_change=False)
        names.store(m, signature.kwarg.arg, _with(named, rest_named), node)


def spread_to(m: Machine, spread: Value, parameter: str, node: ast.AST) -> Value:
    """What a parameter gets of a `*` or `**` whose entries are not known one by one."""
    return spread if spread.is_object else Member(m.here(node), spread, parameter)


def _with(container: Container, more: Value | None) -> Container:
    if more:
        heap.open_with(container, Entries(container.site, (more,)))
    return container


def _default(m: Machine, function: Function, node: ast.expr) -> Value:
    """It is made once, so a list there outlives every call."""
    if node in function.defaults:
        return function.defaults[node]
    if isinstance(node, ast.Constant):
        return m.evaluate(node)
    if node not in function.closure.seen:
        with m.aside(function.closure):
            function.closure.seen[node] = m.evaluate(node)
    return function.closure.seen[node]


def _forced_grad_mode(m: Machine, function: Function) -> Value | None:
    """The mode that a decorator, or a library's base class, runs it in."""
    scope, receiver = function.scope, function.receiver
    hook = find_hook(receiver.ancestry.external, scope.name) if isinstance(receiver, Instance) else None
    if hook and hook.wraps:
        return Const(hook.grad)
    return m.wrapping(function).mode if scope.decorators else None
