"""Lowers one logical line. A compound statement gets only the body that stands on that line."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import libcst as cst

from torchmemlint.syntax import nodes as n
from torchmemlint.syntax.lower_expressions import ExpressionLowering, operator_name


class LineLowering(ExpressionLowering):
    def statements(self, node: Any) -> list[n.Stmt]:
        """A decorator comes as an `Evaluate`, and a clause with no test as the statements on its line."""
        kind = type(node).__name__
        if kind == "Decorator":
            return [self.stamp(n.Evaluate(self.expression(node.decorator)), node)]
        if kind not in _HEADERS:
            return self._suite(node if kind == "SimpleStatementLine" else node.body)
        return [n.at_line(self.line, _HEADERS[kind](self, node))]

    def _suite(self, node: Any) -> list[n.Stmt]:
        return [statement for small in node.body for statement in self._small(small)]

    def _function(self, node: cst.FunctionDef) -> n.Stmt:
        params = self.parameters(node.params)
        return n.Function(self.spelling(node.name), params, [], self._suite(node.body), frozenset(), False)

    def _with(self, node: cst.With) -> n.Stmt:
        items = [
            (self.expression(item.item), self.target(item.asname.name) if item.asname else None)
            for item in node.items
        ]
        return n.With(items, self._suite(node.body))

    def _loop(self, target: n.Expr | None, subject: cst.CSTNode, body: cst.BaseSuite) -> n.Stmt:
        return n.Loop(target, self.expression(subject), self._suite(body), [], frozenset())

    def _match(self, node: cst.Match) -> n.Stmt:
        """The head of a chain of `if` statements whose tests are unknown."""
        subject = self.stamp(n.Arg(self.expression(node.subject), None, ""), node.subject)
        return n.If(self.stamp(n.Call(self.stamp(n.Unknown(), node), [subject]), node), [], [])

    def _small(self, node: Any) -> list[n.Stmt]:
        kind = type(node).__name__
        if kind in ("Import", "ImportFrom"):
            return [self.stamp(binding, node) for binding in self._imports(node)]
        statement = _SMALL[kind](self, node) if kind in _SMALL else None
        return [self.stamp(statement, node)] if statement else []

    def _evaluate(self, node: cst.Expr) -> n.Stmt | None:
        value = self.expression(node.value)
        return None if isinstance(value, n.Const) else n.Evaluate(value)

    def _annotated(self, node: cst.AnnAssign) -> n.Stmt | None:
        return n.Assign([self.target(node.target)], self.expression(node.value)) if node.value else None

    def _imports(self, node: cst.Import | cst.ImportFrom) -> list[n.Import]:
        if isinstance(node, cst.Import):
            imports = []
            for name, alias in map(self._alias, node.names):
                package = name.partition(".")[0]
                imports.append(n.Import(alias or package, name if alias else package, 0, None))
        else:
            module, level = self._dotted(node.module), len(node.relative)
            if isinstance(node.names, cst.ImportStar):
                return [n.Import("*", module, level, "*")]
            imports = [
                n.Import(alias or name, module, level, name) for name, alias in map(self._alias, node.names)
            ]
        self.assigned += [binding.name for binding in imports]
        return imports

    def _alias(self, node: cst.ImportAlias) -> tuple[str, str]:
        return self._dotted(node.name), self._dotted(node.asname.name if node.asname else None)

    def _dotted(self, node: cst.CSTNode | None) -> str:
        return (n.dotted(self.expression(node)) or "") if node else ""


_L = LineLowering
_HEADERS: dict[str, Callable[[LineLowering, Any], n.Stmt]] = {
    "If": lambda s, e: n.If(s.expression(e.test), s._suite(e.body), []),
    "For": lambda s, e: s._loop(s.target(e.target), e.iter, e.body),
    "While": lambda s, e: s._loop(None, e.test, e.body),
    "With": _L._with,
    "Match": _L._match,
    "MatchCase": lambda s, e: n.If(s.stamp(n.Unknown(), e), s._suite(e.body), []),
    "FunctionDef": _L._function,
    "ClassDef": lambda s, e: n.ClassHeader([s.expression(base.value) for base in e.bases]),
}
_SMALL: dict[str, Callable[[LineLowering, Any], n.Stmt | None]] = {
    "Assign": lambda s, e: n.Assign([s.target(item.target) for item in e.targets], s.expression(e.value)),
    "AugAssign": lambda s, e: n.AugAssign(operator_name(e), s.target(e.target), s.expression(e.value)),
    "AnnAssign": _L._annotated,
    "Expr": _L._evaluate,
    "Assert": lambda s, e: n.Evaluate(s.expression(e.test)),
    "Return": lambda s, e: n.Return(s.optional(e.value)),
    "Raise": lambda s, e: n.Jump("raise"),
    "Break": lambda s, e: n.Jump("break"),
    "Continue": lambda s, e: n.Jump("continue"),
    "Del": lambda s, e: n.Delete(s.target(e.target)),
    **dict.fromkeys(
        ("Global", "Nonlocal"), lambda s, e: n.Outer([s.spelling(each.name) for each in e.names])
    ),
}
