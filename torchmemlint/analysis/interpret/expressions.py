"""Evaluates each kind of expression."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from torchmemlint.analysis.interpret import branches, containers, heap, loops, operators, tensors
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.values.base import ANY, Value
from torchmemlint.analysis.values.data import Arguments, Const, Test, constant, either
from torchmemlint.analysis.values.objects import Container, ContainerKind, Function
from torchmemlint.project.trees import Definition


def _call(m: Machine, node: ast.Call) -> Value:
    if isinstance(node.func, ast.Attribute):
        receiver = m.evaluate(node.func.value)
        return m.call_method(receiver, node.func.attr, _arguments(m, node), node)
    callee = m.evaluate(node.func)
    return m.call(callee, _arguments(m, node), node)


def _arguments(m: Machine, node: ast.Call) -> Arguments:
    arguments = Arguments()
    for argument in node.args:
        if isinstance(argument, ast.Starred):
            source = containers.drained(m, m.evaluate(argument.value), argument)
            if (values := loops.elements(m, source, argument)) is not None and not arguments.starred:
                arguments.positional += values
                continue
            value = m.item_of(source, argument)
        else:
            value = m.evaluate(argument)
        if arguments.starred or isinstance(argument, ast.Starred):
            arguments.starred = m.join([*filter(None, [arguments.starred]), value], argument)
        else:
            arguments.positional.append(value)
    for keyword in node.keywords:
        value = m.evaluate(keyword.value)
        if keyword.arg:
            arguments.keywords[keyword.arg] = value
        elif isinstance(value, Container):
            arguments.keywords |= {str(key): each for key, each in heap.load_known(m, value, node).items()}
            if not value.is_exact:
                arguments.double_starred = heap.fetched(m, value, value.loose(), keyword)
        else:
            arguments.double_starred = value
            # What the code has put into a mapping from elsewhere is known to be there.
            for key, cell in value.subject.cells.items():
                if isinstance(key, str) and cell.value and cell.written > value.subject.born:
                    arguments.keywords[key] = cell.value
    return arguments


def _sequence(m: Machine, node: ast.List | ast.Tuple | ast.Set) -> Value:
    kind: ContainerKind = "tuple" if isinstance(node, ast.Tuple) else "list"
    if not any(isinstance(each, ast.Starred) for each in node.elts):
        return heap.sequence(m, kind, [m.evaluate(each) for each in node.elts], node)
    parts = [
        m.evaluate(each.value)
        if isinstance(each, ast.Starred)
        else heap.sequence(m, kind, [m.evaluate(each)], node)
        for each in node.elts
    ]
    return containers.collect(m, kind, parts, node)


def _dict(m: Machine, node: ast.Dict) -> Value:
    pairs = [
        (m.evaluate(key) if key else None, m.evaluate(value))
        for key, value in zip(node.keys, node.values, strict=True)
    ]
    if all(key and heap.key_of(key) is not ANY for key, _ in pairs):
        return heap.allocate(m, "dict", {heap.key_of(key): value for key, value in pairs if key}, node)
    table = heap.allocate(m, "dict", {}, node)
    for key, value in pairs:
        if key is None:
            containers.update(m, table, Arguments([value]), node)
        else:
            heap.store(m, table, key, value, node)
    return table


def _choice(m: Machine, node: ast.IfExp) -> Value:
    test = m.evaluate(node.test)
    options: list[Value] = []
    branches.branch(
        m,
        test,
        lambda: options.append(_option(m, node.body, node.test)),
        lambda: options.append(_option(m, node.orelse, node.test)),
        node,
    )
    key, truth = branches.key_of(test)
    return either(m.here(node), options if truth else options[::-1], key)


def _option(m: Machine, node: ast.expr, test: ast.expr) -> Value:
    """In `... if is_tensor(a[1:]) else a[1:]`, the lookup gives again what the test has narrowed."""
    match node, test:
        case ast.Subscript() | ast.Attribute(), ast.Call(args=[tested, *_]):
            is_tested = ast.dump(tested) == ast.dump(node)
            if is_tested and (narrower := m.context.narrowed.get(m.frame.seen[tested])):
                m.frame.seen[node] = narrower
                return narrower
    return m.evaluate(node)


def _boolean(m: Machine, node: ast.BoolOp) -> Value:
    is_and = isinstance(node.op, ast.And)
    open_parts: list[Value] = []
    with m.within(m.context):
        for part in node.values:
            value = m.evaluate(part)
            truth = m.truth(value)
            if truth is not is_and or part is node.values[-1]:
                open_parts.append(value)
            if truth is (not is_and):
                branches.expose(m, node.values[node.values.index(part) + 1 :])
                break
            if truth is None and part is not node.values[-1]:
                m.context = branches.assume(m, value, is_and)
            elif truth is not None:
                branches.fold(m, value, truth, part)
    if len(open_parts) == 1 or (
        not any(type(each) is Test for each in open_parts) and not _is_condition(m, node)
    ):
        return m.join(open_parts, node)
    test = Test(m.here(node), "all" if is_and else "any", tuple(open_parts))
    test.key = m.conditions.setdefault((test.kind, *map(branches.key_of, open_parts)), test)
    if not is_and:
        test.period = min((each.period for each in open_parts if each.period), default=None)
    return test


def _is_condition(m: Machine, node: ast.expr) -> bool:
    return getattr(m.statement, "test", None) is node


def _unary(m: Machine, node: ast.UnaryOp) -> Value:
    operand = m.evaluate(node.operand)
    if isinstance(node.op, ast.Not):
        return operators.negate(m, operand, node)
    number = constant(operand)
    if isinstance(number, int | float) and isinstance(node.op, ast.USub):
        return Const(-number)
    return operators.combine(m, "bits" if isinstance(node.op, ast.Invert) else "neg", [operand], node)


def _binary(m: Machine, node: ast.BinOp) -> Value:
    left, right = m.evaluate(node.left), m.evaluate(node.right)
    return operators.binary(m, operators.NAMES.get(type(node.op), "bits"), left, right, node)


def _compare(m: Machine, node: ast.Compare) -> Value:
    operands = [m.evaluate(each) for each in (node.left, *node.comparators)]
    if len(operands) > 2:
        return m.plain(node, *operands)
    return operators.compare(m, node.ops[0], operands[0], operands[1], node)


def _text(m: Machine, node: ast.JoinedStr) -> Value:
    parts = [m.evaluate(each.value if isinstance(each, ast.FormattedValue) else each) for each in node.values]
    if all(isinstance(constant(each), str | int) for each in parts):
        return Const("".join(str(constant(each)) for each in parts)[: operators.LONGEST_TEXT])
    text = m.plain(node, *parts)
    start = constant(parts[0])
    text.place = tensors.place_in_text(start) if isinstance(start, str) else None
    return text


def define(m: Machine, node: Definition) -> Function:
    frame = m.frame
    closure = frame.closure if frame.scope.is_class and frame.closure else frame
    function = Function(frame.scope.module.scope_of(node, frame.scope), closure)
    is_made_anew = closure.closure or m.context.loop
    if is_made_anew and not frame.scope.is_class and not isinstance(node, ast.ClassDef):
        defaults = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
        function.defaults = {each: m.evaluate(each) for each in defaults}
    if closure.closure and not frame.scope.is_class and not isinstance(node, ast.Lambda):
        m.closures.append((function, m.grad.value))
    return function


def _yield(m: Machine, node: ast.Yield | ast.YieldFrom) -> Value:
    value = m.evaluate(node.value) if node.value else Const(None)
    if isinstance(node, ast.Yield):
        m.frame.yields.append((m.here(node), value))
    else:
        loops.iterate(m, value, node, lambda item: m.frame.yields.append((m.here(node), item)))
    return m.frame.sent or m.plain(node)


def _literal(m: Machine, node: ast.Constant) -> Value:
    value = node.value
    if type(value) is str or type(value) is bytes:
        return Const(value[: operators.LONGEST_TEXT])
    return m.plain(node) if type(value) is int and value > operators.LARGEST_FOLDED else Const(value)


def _named(m: Machine, node: ast.NamedExpr) -> Value:
    value = m.evaluate(node.value)
    m.assign(node.target, value)
    return value


def _slice(m: Machine, node: ast.Slice) -> Value:
    return m.plain(
        node, *(m.evaluate(each) for each in (node.lower, node.upper, node.step) if each), name="slice"
    )


EVALUATORS: dict[type[ast.AST], Callable[[Machine, Any], Value]] = {
    ast.Constant: _literal,
    ast.Attribute: lambda m, node: m.attribute(m.evaluate(node.value), node.attr, node),
    ast.Subscript: lambda m, node: operators.subscript(
        m, m.evaluate(node.value), m.evaluate(node.slice), node
    ),
    ast.Call: _call,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: _boolean,
    ast.Compare: _compare,
    ast.IfExp: _choice,
    ast.List: _sequence,
    ast.Tuple: _sequence,
    ast.Set: _sequence,
    ast.Dict: _dict,
    ast.ListComp: loops.comprehend,
    ast.SetComp: loops.comprehend,
    ast.DictComp: loops.comprehend,
    ast.GeneratorExp: loops.defer,
    ast.JoinedStr: _text,
    ast.Lambda: define,
    ast.Yield: _yield,
    ast.YieldFrom: _yield,
    ast.NamedExpr: _named,
    ast.Slice: _slice,
    ast.Await: lambda m, node: m.evaluate(node.value),
    ast.Starred: lambda m, node: m.evaluate(node.value),
}
