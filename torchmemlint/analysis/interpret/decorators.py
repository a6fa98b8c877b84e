"""Tries a function's decorators on a stand-in, once, to see what they do to each of its calls."""

from __future__ import annotations

import ast
from contextlib import ExitStack

from torchmemlint.analysis.interpret import managers, objects
from torchmemlint.analysis.interpret.machine import Machine, Wrapping
from torchmemlint.analysis.values.base import Link, Value
from torchmemlint.analysis.values.data import Arguments, Const, Unknown, leaves
from torchmemlint.analysis.values.objects import External, Function, Generator, Instance, Native, Switch
from torchmemlint.knowledge.conventions import GRAD_SWITCHES
from torchmemlint.knowledge.python import DISPATCHERS
from torchmemlint.project.trees import last_name
from torchmemlint.project.work import reachable

_BINDING = frozenset({"classmethod", "property", "staticmethod"})


def wrapping(m: Machine, function: Function) -> Wrapping:
    scope = function.scope
    if scope not in m.wrappings:
        m.wrappings[scope], closures = Wrapping(), len(m.closures)
        if not scope.decorators <= _BINDING:
            with m.aside(function.closure), ExitStack() as leaving:
                m.wrappings[scope] = _try_out(m, function, leaving)
        del m.closures[closures:]
    return m.wrappings[scope]


def _try_out(m: Machine, function: Function, leaving: ExitStack) -> Wrapping:
    node = function.scope.node
    assert isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    m.grad.value = callers_mode = m.plain(node)
    output, *given = [Unknown(m.here(node)) for _ in range(len(function.scope.parameters) + 1)]
    modes: list[Value] = []
    handed_on: list[Value] = []

    def stand_in(arguments: Arguments, at: ast.AST) -> Value:
        modes.append(m.grad.value or callers_mode)
        handed_on.extend(arguments.values())
        return output

    wrapped: Value = Native(stand_in)
    for each in node.decorator_list[::-1]:
        head = m.evaluate(getattr(each, "func", each))
        if isinstance(head, External) and head.path in DISPATCHERS:
            return Wrapping(hides_the_body=True)
        wrapped = _apply(m, head, each, wrapped, leaving)
    result = m.call(wrapped, Arguments([*given]), node)
    if not modes:
        # The wrapper was not followed as far as the call.
        return Wrapping(m.plain(node))
    mode = m.join(modes, node)
    # Unknown code may cut the result. An argument that goes through it is usually only moved.
    is_cut = bool(_links_to([output], [result])) or Link.NONE in _links_to(given, handed_on)
    return Wrapping(None if mode is callers_mode else mode, is_cut)


def _apply(m: Machine, head: Value, node: ast.expr, function: Value, leaving: ExitStack) -> Value:
    if not any(map(_is_known, leaves(head))):
        # It is taken to leave the function as it is. Its name can only hold a finding back.
        if last_name(getattr(node, "func", node)) in GRAD_SWITCHES:
            m.grad.value = Const(False)
        return function
    decorator = m.evaluate(node)
    if _is_a_manager(m, decorator, node):
        managers.enter(m, decorator, node, leaving)
        return function
    wrapper = m.call(decorator, Arguments([function]), node)
    return wrapper if any(each.is_object for each in leaves(wrapper)) else function


def _is_known(decorator: Value) -> bool:
    return decorator.path.startswith("torch.") if isinstance(decorator, External) else decorator.is_object


def _is_a_manager(m: Machine, decorator: Value, node: ast.expr) -> bool:
    """As a decorator, it runs each call in a `with` block."""
    if isinstance(decorator, Instance):
        return not objects.known_attribute(m, decorator, "__call__", node)
    return any(isinstance(each, Switch | Generator) for each in leaves(decorator))


def _links_to(originals: list[Unknown], values: list[Value]) -> set[Link]:
    """On each way from one of the values back to an original, the first link that may not carry a graph."""

    def made_from(value: Value) -> list[Value]:
        return [*value.parents, *value.contents]

    def is_whole(value: Value) -> bool:
        return value.is_object or value.link is Link.GRAPH or value.subject in originals

    carried = reachable(values, lambda each: made_from(each) if is_whole(each) else ())
    breaks = (each for each in carried if not is_whole(each))
    return {each.link for each in breaks if any(far in originals for far in reachable([each], made_from))}
