"""Generator functions, which run when something takes an item or sends one."""

from __future__ import annotations

import ast
from contextlib import ExitStack

from torchmemlint.analysis.interpret import functions
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.values.base import Frame, Value
from torchmemlint.analysis.values.data import Const, Unknown
from torchmemlint.analysis.values.objects import Generator
from torchmemlint.project.uses import uses_of


def run(m: Machine, generator: Generator, node: ast.AST) -> None:
    function = generator.callee
    if functions.can_follow(m, function.scope):
        generator.yields = functions.follow(m, function, generator.arguments, generator.site.node).yields
    else:
        m.escape(generator, node)
        generator.yields = ()


def suspend(m: Machine, generator: Generator, node: ast.AST) -> None:
    """While it waits in a `with` block, its consumer has that block's grad mode. A decorator's is undone."""
    function, now = generator.callee, m.here(node).grad
    is_decorated = function.scope.decorators and m.wrapping(function).mode
    if not is_decorated and any(site.grad is not now for site, _ in generator.yields):
        m.set(m.grad, waiting_mode(m, generator, node), m.clock)


def waiting_mode(m: Machine, generator: Generator, node: ast.AST) -> Value:
    modes = (site.grad for site, _ in generator.yields)
    return m.join([m.plain(node) if each is None else Const(each) for each in modes], node)


def send(m: Machine, generator: Generator, value: Value, node: ast.AST) -> Value:
    """Each value that is sent runs one round of the loop in which the generator waits."""
    function = generator.callee
    body = function.scope.node.body
    assert isinstance(body, list)
    loop = next((each for each in body if isinstance(each, ast.While) and uses_of([each]).yields), None)
    if loop is None or not functions.can_follow(m, function.scope) or function.scope is m.frame.scope:
        m.escape(value, node)
        return Unknown(m.here(node))
    if generator.frame is None:
        generator.frame = Frame(function.scope, function.closure, receiver=function.receiver)
        is_older = m.context.loop is not None and generator.born < m.context.loop.start
        if not is_older:
            generator.frame.start = m.clock
        with m.aside(generator.frame) if is_older else m.inside(generator.frame):
            functions.bind(m, function, generator.arguments)
            m.run(body[: body.index(loop)])
    frame = generator.frame
    frame.caller, frame.sent = m.here(node), value
    frame.start = frame.caller.time
    with m.inside(frame):
        m.run(loop.body)
        m.exit = None
    return frame.yields[-1][1] if frame.yields else Unknown(m.here(node))


def enter(m: Machine, manager: Generator, node: ast.AST, leaving: ExitStack) -> None:
    """A context manager runs as far as its `yield`, and on from there when the block is left."""
    function = manager.callee
    body = function.scope.node.body
    if not isinstance(body, list) or not functions.can_follow(m, function.scope):
        run(m, manager, node)
        return
    before, after = _split_at_yield(body)
    frame = functions.follow(m, function, manager.arguments, manager.site.node, part=before)
    leaving.callback(_resume, m, frame, after)
    manager.yields = frame.yields


def _split_at_yield(body: list[ast.stmt]) -> tuple[list[ast.stmt], list[ast.stmt]]:
    end = max(
        (position for position, each in enumerate(body) if uses_of([each]).yields), default=len(body) - 1
    )
    last = body[end]
    if not (isinstance(last, ast.Try) and uses_of(last.body).yields):
        return body[: end + 1], body[end + 1 :]
    before, after = _split_at_yield(last.body)
    return [*body[:end], *before], [*after, *last.orelse, *last.finalbody, *body[end + 1 :]]


def _resume(m: Machine, frame: Frame, rest: list[ast.stmt]) -> None:
    how, m.exit, grad = m.exit, None, m.grad.value
    with m.inside(frame):
        m.run(rest)
    m.exit = how
    m.set(m.grad, grad, m.clock)
