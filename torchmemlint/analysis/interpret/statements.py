"""Runs each kind of statement."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from torchmemlint.analysis.interpret import (
    branches,
    containers,
    expressions,
    functions,
    heap,
    loops,
    managers,
    names,
    networks,
    objects,
    operators,
    tensors,
)
from torchmemlint.analysis.interpret.machine import Exit, Machine
from torchmemlint.analysis.values.base import ANY, Link, Role, Value
from torchmemlint.analysis.values.data import (
    Arguments,
    Carried,
    Const,
    Item,
    Member,
    Plain,
    Test,
    Unknown,
    leaves,
    objects_among,
)
from torchmemlint.analysis.values.objects import (
    Class,
    Container,
    External,
    Function,
    Instance,
    Named,
    Namespace,
    Network,
)
from torchmemlint.knowledge import libraries
from torchmemlint.project.trees import dotted


def assign(m: Machine, target: ast.expr, value: Value) -> None:
    m.frame.seen[target] = value
    if isinstance(target, ast.Name):
        if target.id in m.frame.scope.uses.outer:
            heap.adopt_if_singleton(m, value, target)
        elif value.home and target.id in m.frame.cells:
            heap.note_new_tail(m, m.frame.cells[target.id], value, target)
        names.store(m, target.id, value, target)
    elif isinstance(target, ast.Attribute):
        _store_attribute(m, m.evaluate(target.value), target, value)
    elif isinstance(target, ast.Subscript):
        operators.store_subscript(m, m.evaluate(target.value), m.evaluate(target.slice), value, target)
    elif isinstance(target, ast.Tuple | ast.List):
        for each, part in zip(target.elts, _unpack(m, value, target.elts, target), strict=True):
            assign(m, each.value if isinstance(each, ast.Starred) else each, part)


def _store_attribute(m: Machine, owner: Value, target: ast.Attribute, value: Value) -> None:
    # A module has no such setting, and ignores it.
    if target.attr == "requires_grad" and not isinstance(owner, Network):
        networks.set_requires_grad(m, owner, value, target)
    elif target.attr == "forward" and isinstance(owner, Network):
        # The new one is not followed, and may turn gradients off.
        networks.set_state(m, owner, networks.FROZEN, m.plain(target), target)
    elif target.attr in ("data", "grad") and not owner.is_object:
        m.trace.mutations.append((m.here(target), owner.subject))
    else:
        for leaf in objects_among(owner) or [owner]:
            if isinstance(leaf, Class | Namespace):
                names.store_in(m, leaf, target.attr, value, target)
                if isinstance(leaf, Class) and target.attr not in leaf.scope.locals:
                    objects.set_attribute(m, leaf, target.attr, value, target)
            elif isinstance(leaf, Named | Plain) and not isinstance(leaf, Function):
                m.escape(value, target)
            elif type(leaf) is not Const:
                objects.set_attribute(m, leaf, target.attr, value, target)


def _unpack(m: Machine, value: Value, row: Sequence[ast.AST], target: ast.AST) -> list[Value]:
    """What each of a row of targets or patterns gets."""
    size = len(row)
    stars = (position for position, each in enumerate(row) if isinstance(each, ast.Starred | ast.MatchStar))
    star = next(stars, size)
    fitting = [each for each in objects_among(value) if star < size or loops.count(each) in (None, size)]
    if rows := [_unpack(m, each, row, target) for each in fitting]:
        return [m.join(list(column), target) for column in zip(*rows, strict=True)]
    value = containers.drained(m, value, target) if star < size else value
    known = loops.elements(m, value, target) if value.is_object else None
    if known is not None and len(known) == size and star == size:
        return known
    if known is not None and star < size <= len(known) + 1:
        end = len(known) - (size - star - 1)
        return [*known[:star], heap.sequence(m, "list", known[star:end], target), *known[end:]]
    parts = []
    for position in range(size):
        is_placed = position < star and position in value.cells
        if is_placed and isinstance(value, Container) and value.kind != "dict":
            part = heap.load(m, value, Const(position), target)
        elif value.is_object or isinstance(value, Plain | Const):
            part = m.item_of(value, target)
        else:
            key = position if position < star else ANY if position == star else position - size
            part = heap.member(m, value, key, target, may_change=type(value.subject) is Carried)
        parts.append(heap.some_of(m, "list", [part], target) if position == star else part)
    return parts


def _assignment(m: Machine, node: ast.Assign) -> None:
    value = m.evaluate(node.value)
    for target in node.targets:
        assign(m, target, value)


def _annotated(m: Machine, node: ast.AnnAssign) -> None:
    if node.value:
        assign(m, node.target, m.evaluate(node.value))


def _augmented(m: Machine, node: ast.AugAssign) -> None:
    old, value = m.evaluate(node.target), m.evaluate(node.value)
    name = operators.NAMES.get(type(node.op), "bits")
    is_list = (
        isinstance(value, Container) and value.kind == "list" and not old.is_object and not old.is_tensor
    )
    if name == "add" and (_is_a_list(old) or is_list):
        return containers.extend(m, old, value, node)
    if isinstance(old, Container) and old.kind == "dict":
        return containers.update(m, old, Arguments([value]), node)
    if isinstance(old, Container) and old.kind == "list" and isinstance(node.op, ast.BitOr):
        return containers.extend(m, old, value, node)
    if type(old) is Instance and (method := objects.known_attribute(m, old, f"__i{name}__", node)):
        return assign(m, node.target, m.call(method, Arguments([value]), node))
    if old.is_tensor or old.has_role(Role.TENSOR) or isinstance(old.subject, Item | Member):
        m.trace.mutations.append((m.here(node), tensors.storage_of(old)))
    if old.has_role(Role.LEAF) and m.here(node).grad is False:
        return None
    is_aliased = isinstance(node.target, ast.Name) and old.is_tensor and _is_borrowed(m, old)
    if is_aliased or (old.is_tensor and tensors.goes_with_a_weight(old)):
        tensors.write_in_place(m, old, "add_", [value], node)
    return assign(m, node.target, operators.binary(m, name, old, value, node))


def _is_a_list(value: Value) -> bool:
    return any(isinstance(each, Container) and each.kind == "list" for each in leaves(value))


def _is_borrowed(m: Machine, tensor: Value) -> bool:
    """A function changes its caller's tensor."""
    return tensors.storage_of(tensor).born < m.frame.start and m.frame.caller is not None


def _delete(m: Machine, node: ast.Delete) -> None:
    targets = [each for target in node.targets for each in getattr(target, "elts", [target])]
    for target in targets:
        match target:
            case ast.Name(name):
                names.delete(m, m.frame.cells.get(name), target)
            case ast.Attribute(whole, name):
                objects.delete_attribute(m, m.evaluate(whole), name, target)
            case ast.Subscript(whole, index):
                owner, key = m.evaluate(whole), m.evaluate(index)
                if isinstance(index, ast.Slice):
                    containers.drop_part(m, owner, index, node)
                else:
                    heap.drop(m, owner, key, node)


def _try(m: Machine, node: ast.Try) -> None:
    handlers = [
        each
        for each in node.handlers
        if dotted(each.type or node) not in ("ImportError", "ModuleNotFoundError")
    ]

    def handle(rest: list[ast.ExceptHandler]) -> None:
        def run_first() -> None:
            m.note("except", rest[0], Arguments(), Const(None))
            if rest[0].name:
                names.store(m, rest[0].name, m.plain(rest[0]), rest[0])
            m.run(rest[0].body)

        if len(rest) == 1:
            run_first()
        else:
            branches.branch(m, m.plain(node), run_first, lambda: handle(rest[1:]), node)

    def run_body() -> None:
        m.run([*node.body, *node.orelse])

    if handlers:
        branches.attempt(m, run_body, lambda: handle(handlers), node)
    else:
        run_body()
    how, m.exit = m.exit, None
    m.run(node.finalbody)
    m.exit = m.exit or how


def _match(m: Machine, node: ast.Match) -> None:
    subject = m.evaluate(node.subject)

    def try_cases(cases: list[ast.match_case]) -> None:
        if not cases:
            return
        case = cases[0]
        test = _fits(m, subject, case.pattern)
        if case.guard and m.truth(test) is not False:
            _capture(m, case.pattern, subject)
            test = Test(m.here(case.guard), "all", (test, m.evaluate(case.guard)))

        def run_first() -> None:
            _capture(m, case.pattern, subject)
            m.run(case.body)

        branches.branch(m, test, run_first, lambda: try_cases(cases[1:]), node)

    try_cases(node.cases)


def _capture(m: Machine, pattern: ast.pattern, value: Value) -> None:
    """Bind a pattern's names to the parts of `value` that they stand for."""
    match pattern:
        case ast.MatchMapping(keys) if isinstance(value, Container):
            parts = [heap.load(m, value, m.evaluate(key), pattern) for key in keys]
        case ast.MatchSequence(patterns):
            parts = _unpack(m, value, patterns, pattern)
        case ast.MatchClass(cls, patterns, attributes) if len(patterns) <= len(fields := _fields(m, cls)):
            parts = [m.attribute(value, name, pattern) for name in (*fields[: len(patterns)], *attributes)]
        case ast.MatchAs() | ast.MatchOr():
            parts = [value]
        case _:
            parts = []
    inner = [each for each in ast.iter_child_nodes(pattern) if isinstance(each, ast.pattern)]
    for each, part in zip_longest(inner, parts[: len(inner)]):
        _capture(m, each, part or Unknown(m.here(pattern), (value,), Link.MAYBE))
    if name := getattr(pattern, "name", None):
        names.store(m, name, m.refine(value), pattern)


def _fields(m: Machine, node: ast.expr) -> list[str]:
    cls = m.evaluate(node)
    return list(objects.fields_of(objects.ancestry(m, cls))) if isinstance(cls, Class) else []


def _fits(m: Machine, subject: Value, pattern: ast.pattern) -> Value:
    options = pattern.patterns if isinstance(pattern, ast.MatchOr) else [pattern]
    classes = [each.cls for each in options if isinstance(each, ast.MatchClass) and _is_bare(each)]
    match pattern:
        case _ if len(classes) == len(options):
            kinds = heap.sequence(m, "tuple", map(m.evaluate, classes), pattern)
            given = Arguments([subject, kinds if len(classes) > 1 else m.frame.seen[classes[0]]])
            return m.call(External("builtins.isinstance"), given, pattern)
        case ast.MatchOr():
            return Test(m.here(pattern), "any", tuple(_fits(m, subject, each) for each in options))
        case ast.MatchAs(inner):
            return _fits(m, subject, inner) if inner else Const(True)
        case ast.MatchValue(value):
            return operators.compare(m, ast.Eq(), subject, m.evaluate(value), pattern)
        case ast.MatchSingleton(value):
            return operators.compare(m, ast.Eq(), subject, Const(value), pattern)
        case ast.MatchSequence() | ast.MatchMapping() if subject.is_tensor:
            return Const(False)
    return m.plain(pattern)


def _is_bare(pattern: ast.MatchClass) -> bool:
    return not (pattern.patterns or pattern.kwd_patterns)


def _function(m: Machine, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
    function = expressions.define(m, node)
    is_setter = function.scope.decorators & {"setter", "deleter", "overload", "register"}
    if not (is_setter and m.frame.scope.is_class):
        names.store(m, node.name, _decorated(m, function, node), node)
    for decorator in node.decorator_list:
        match decorator:
            case ast.Call(ast.Attribute(owner, method), args) if method in libraries.SUBSCRIBE_METHODS:
                m.call_method(
                    m.evaluate(owner), method, Arguments([*map(m.evaluate, args), function]), decorator
                )


def _decorated(m: Machine, function: Value, node: ast.FunctionDef | ast.AsyncFunctionDef) -> Value:
    """A decorator of this file is run if it may keep something: the function, or what that gives."""
    match node.decorator_list:
        case [decorator]:
            name, top = dotted(getattr(decorator, "func", decorator)), m.frame.scope.module.top
            own = (each for each in top.children if each.name == name) if name in top.bindings else ()
            if any(scope.adds_to_outside for each in own for scope in each.descendants()):
                result = m.call(m.evaluate(decorator), Arguments([function]), decorator)
                return result if isinstance(result, Function | Instance) else function
    return function


def _class(m: Machine, node: ast.ClassDef) -> None:
    frame = m.frame
    closure = frame.closure if frame.scope.is_class and frame.closure else frame
    names.store(m, node.name, Class(frame.scope.module.scope_of(node, frame.scope), closure), node)


def _if(m: Machine, node: ast.If) -> None:
    branches.branch(m, m.evaluate(node.test), lambda: m.run(node.body), lambda: m.run(node.orelse), node)


def _exits(how: Exit) -> Callable[[Machine, ast.stmt], None]:
    return lambda m, node: setattr(m, "exit", how)


RUNNERS: dict[type[ast.AST], Callable[[Machine, Any], object]] = {
    ast.Expr: lambda m, node: m.evaluate(node.value),
    ast.Assign: _assignment,
    ast.AnnAssign: _annotated,
    ast.AugAssign: _augmented,
    ast.Return: lambda m, node: functions.leave(
        m, m.evaluate(node.value) if node.value else Const(None), node
    ),
    ast.If: _if,
    ast.For: loops.run_for,
    ast.AsyncFor: loops.run_for,
    ast.While: loops.run_while,
    ast.With: managers.run_with,
    ast.AsyncWith: managers.run_with,
    ast.Try: _try,
    getattr(ast, "TryStar", ast.Try): _try,
    ast.Match: _match,
    ast.Delete: _delete,
    ast.FunctionDef: _function,
    ast.AsyncFunctionDef: _function,
    ast.ClassDef: _class,
    ast.Assert: lambda m, node: m.evaluate(node.test),
    ast.Raise: _exits(Exit.RAISE),
    ast.Break: _exits(Exit.BREAK),
    ast.Continue: _exits(Exit.CONTINUE),
}
