"""Lowers libcst expressions, reading fields directly: a libcst visitor would rebuild the tree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import libcst as cst

from torchmemlint.syntax import nodes as n
from torchmemlint.syntax.outline import Line

N = TypeVar("N", bound=n.Node)
_CONSTANTS = {"True": True, "False": False, "None": None}


class ExpressionLowering:
    """Lowers the tree of one logical line, or with `atoms` the tree of its shape."""

    def __init__(self, line: Line, atoms: list[str] | None, record: bool = False) -> None:
        self.line = line
        self.atoms = atoms
        self.ordinal = 0
        self.assigned: list[str] = []
        self.yields = False
        self.origins: list[tuple[n.Node, cst.CSTNode]] | None = [] if record else None

    def stamp(self, node: N, origin: cst.CSTNode) -> N:
        self.ordinal += 1
        node.line, node.ordinal = self.line, self.ordinal
        if self.origins is not None:
            self.origins.append((node, origin))
        return node

    def expression(self, node: cst.CSTNode) -> n.Expr:
        if type(node) is not cst.Name:
            lower = _EXPRESSIONS.get(type(node).__name__)
            return self.stamp(lower(self, node) if lower else n.Unknown(), node)
        spelling = self.spelling(node)
        if spelling.isidentifier() and spelling not in _CONSTANTS:
            return self.stamp(n.Name(spelling), node)
        return self._atom(spelling, node)

    def spelling(self, node: cst.Name) -> str:
        return node.value if self.atoms is None else self.atoms[int(node.value[1:])]

    def optional(self, node: cst.CSTNode | None) -> n.Expr | None:
        return None if node is None else self.expression(node)

    def target(self, node: cst.CSTNode) -> n.Expr:
        target = self.expression(node)
        self.assigned += n.bound_names(target)
        return target

    def parameters(self, node: cst.Parameters) -> list[n.Param]:
        groups: list[tuple[str, Sequence[object]]] = [
            ("", [*node.posonly_params, *node.params]),
            ("*", [node.star_arg]),
            ("=", node.kwonly_params),
            ("**", [node.star_kwarg]),
        ]
        return [
            n.Param(
                self.spelling(param.name),
                self.optional(param.default),
                self._class_in(param.annotation.annotation) if param.annotation else None,
                star,
            )
            for star, group in groups
            for param in group
            if isinstance(param, cst.Param)
        ]

    def _class_in(self, annotation: cst.CSTNode) -> n.Expr | None:
        """`A` for the annotations `A`, `Optional[A]` and `A | None`."""
        if isinstance(annotation, cst.Subscript):
            index = annotation.slice[0].slice
            if n.last_name(self.expression(annotation.value)) != "Optional" or not isinstance(
                index, cst.Index
            ):
                return None
            annotation = index.value
        named = self.expression(annotation)
        if isinstance(named, n.Binary) and isinstance(named.right, n.Const):
            named = named.left
        return named if n.dotted(named) else None

    def _atom(self, spelling: str, origin: cst.CSTNode) -> n.Expr:
        if spelling[-1] in "'\"":
            return self.stamp(_string(spelling), origin)
        if spelling[0] in ".0123456789":
            return self.stamp(_number(spelling), origin)
        name, *attributes = spelling.split(".")
        result: n.Expr = self.stamp(n.Const(_CONSTANTS[name]) if name in _CONSTANTS else n.Name(name), origin)
        for attribute in attributes:
            result = self.stamp(n.Attr(result, attribute), origin)
        return result

    def _attribute(self, node: cst.Attribute) -> n.Expr:
        result = self.expression(node.value)
        *inner, last = self.spelling(node.attr).split(".")
        for attribute in inner:
            result = self.stamp(n.Attr(result, attribute), node)
        return n.Attr(result, last)

    def _text(self, node: cst.BaseString) -> n.Expr:
        parts: list[str | n.Expr] = []
        pending: list[cst.CSTNode] = [node]
        while pending:
            piece = pending.pop()
            if isinstance(piece, cst.ConcatenatedString):
                pending += [piece.right, piece.left]
            elif isinstance(piece, cst.SimpleString):
                parts.append(piece.raw_value)
            else:
                for part in getattr(piece, "parts", ()):
                    parts.append(
                        self.expression(part.expression) if hasattr(part, "expression") else part.value
                    )
        return n.Text(parts)

    def _subscript(self, node: cst.Subscript) -> n.Expr:
        value = self.expression(node.value)
        indices = [
            self.expression(item.slice.value if isinstance(item.slice, cst.Index) else item.slice)
            for item in node.slice
        ]
        return n.Index(
            value, indices[0] if len(indices) == 1 else self.stamp(n.Sequence("tuple", indices), node)
        )

    def _call(self, node: cst.Call) -> n.Expr:
        func = self.expression(node.func)
        args = [
            self.stamp(
                n.Arg(
                    self.expression(arg.value), self.spelling(arg.keyword) if arg.keyword else None, arg.star
                ),
                arg,
            )
            for arg in node.args
        ]
        return n.Call(func, args)

    def _comparison(self, node: cst.Comparison) -> n.Expr:
        result = self.expression(node.left)
        for link in node.comparisons:
            op = type(link.operator).__name__ if len(node.comparisons) == 1 else "Chain"
            result = self.stamp(n.Compare(op, result, self.expression(link.comparator)), node)
        return result

    def _sequence(self, node: cst.List | cst.Tuple | cst.Set) -> n.Expr:
        items = [
            self.expression(item if isinstance(item, cst.StarredElement) else item.value)
            for item in node.elements
        ]
        if isinstance(node, cst.Set):
            return n.Sequence("set", items)
        return n.Sequence("list" if isinstance(node, cst.List) else "tuple", items)

    def _dict(self, node: cst.Dict) -> n.Expr:
        return n.Mapping(
            [
                (self.optional(getattr(item, "key", None)), self.expression(item.value))
                for item in node.elements
            ]
        )

    def _comprehension(self, node: cst.ListComp | cst.SetComp | cst.GeneratorExp | cst.DictComp) -> n.Expr:
        clauses = []
        clause: cst.CompFor | None = node.for_in
        while clause:
            tests = [self.expression(test.test) for test in clause.ifs]
            clauses.append(n.Clause(self.expression(clause.target), self.expression(clause.iter), tests))
            clause = clause.inner_for_in
        if isinstance(node, cst.DictComp):
            return n.Comprehension("dict", self.expression(node.key), self.expression(node.value), clauses)
        element = self.expression(node.elt)
        return n.Comprehension(
            "generator" if isinstance(node, cst.GeneratorExp) else "list", None, element, clauses
        )

    def _lambda(self, node: cst.Lambda) -> n.Expr:
        params = self.parameters(node.params)
        body = self.stamp(n.Return(self.expression(node.body)), node.body)
        return n.Lambda(self.stamp(n.Function("lambda", params, [], [body], frozenset(), False), node))

    def _yield(self, node: cst.Yield) -> n.Expr:
        self.yields = True
        if isinstance(node.value, cst.From):
            return n.Yield(self.expression(node.value.item), True)
        return n.Yield(self.optional(node.value), False)


def _number(spelling: str) -> n.Expr:
    try:
        is_integer = spelling.replace("_", "").isdecimal() or spelling[1:2] in ("x", "X", "o", "O", "b", "B")
        return n.Const(int(spelling, 0) if is_integer else float(spelling))
    except ValueError:
        return n.Unknown()


def _string(spelling: str) -> n.Expr:
    quoted = spelling.lstrip("rRbBuU")
    width = 3 if quoted.startswith(quoted[0] * 3) else 1
    return n.Const(quoted[width:-width])


def operator_name(node: Any) -> str:
    return type(node.operator).__name__.removesuffix("Assign")


_L = ExpressionLowering
_EXPRESSIONS: dict[str, Callable[[ExpressionLowering, Any], n.Expr]] = {
    **dict.fromkeys(("Integer", "Float"), lambda s, e: _number(e.value)),
    "SimpleString": lambda s, e: _string(e.value),
    **dict.fromkeys(("ConcatenatedString", "FormattedString", "TemplatedString"), _L._text),
    **dict.fromkeys(("List", "Tuple", "Set"), _L._sequence),
    **dict.fromkeys(("ListComp", "SetComp", "DictComp", "GeneratorExp"), _L._comprehension),
    "Ellipsis": lambda s, e: n.Const(...),
    "Attribute": _L._attribute,
    "Subscript": _L._subscript,
    "Slice": lambda s, e: n.Slice(s.optional(e.lower), s.optional(e.upper), s.optional(e.step)),
    "Call": _L._call,
    "BinaryOperation": lambda s, e: n.Binary(operator_name(e), s.expression(e.left), s.expression(e.right)),
    "BooleanOperation": lambda s, e: n.Logical(operator_name(e), s.expression(e.left), s.expression(e.right)),
    "UnaryOperation": lambda s, e: n.Unary(operator_name(e), s.expression(e.expression)),
    "Comparison": _L._comparison,
    "IfExp": lambda s, e: n.Choice(s.expression(e.test), s.expression(e.body), s.expression(e.orelse)),
    "StarredElement": lambda s, e: n.Starred(s.expression(e.value)),
    "Dict": _L._dict,
    "Lambda": _L._lambda,
    "NamedExpr": lambda s, e: n.Walrus(s.target(e.target), s.expression(e.value)),
    "Yield": _L._yield,
    "Await": lambda s, e: n.Unary("Plus", s.expression(e.expression)),
}
