"""Lowers libcst statements, keeping in step with the outline's logical lines."""

from __future__ import annotations

from typing import Any

import libcst as cst

from torchmemlint.syntax import nodes as n
from torchmemlint.syntax.lower_expressions import ExpressionLowering, N, operator_name
from torchmemlint.syntax.outline import Line


class StatementLowering(ExpressionLowering):
    def next_line(self) -> Line:
        self.line, self.ordinal = next(self.lines), 0
        return self.line

    def outermost(self, node: cst.CSTNode) -> list[n.Stmt]:
        """Like `statement`, but a definition is lowered instead of being put off."""
        if not isinstance(node, (cst.FunctionDef, cst.ClassDef)):
            return self.statement(node)
        decorators = []
        for decorator in node.decorators:
            self.next_line()
            decorators.append(self.expression(decorator.decorator))
        line = self.next_line()
        if isinstance(node, cst.ClassDef):
            return [_at(line, n.ClassHeader([self.expression(base.value) for base in node.bases]))]
        params = self.parameters(node.params)
        body = self.suite(node.body)
        return [
            _at(
                line,
                n.Function(node.name.value, params, decorators, body, frozenset(self.assigned), self.yields),
            )
        ]

    def suite(self, node: cst.BaseSuite) -> list[n.Stmt]:
        lower = self.statement if isinstance(node, cst.IndentedBlock) else self._small
        return [statement for child in node.body for statement in lower(child)]

    def statement(self, node: Any) -> list[n.Stmt]:
        line = self.next_line()
        if isinstance(node, cst.SimpleStatementLine):
            return [statement for small in node.body for statement in self._small(small)]
        return [_at(line, self._compound(node, line))]

    def _clause(self, node: Any) -> list[n.Stmt]:
        if node is None:
            return []
        self.next_line()
        return self.suite(node.body)

    def _compound(self, node: Any, line: Line) -> n.Stmt:
        if isinstance(node, cst.If):
            test, body = self.expression(node.test), self.suite(node.body)
            is_elif = isinstance(node.orelse, cst.If)
            return n.If(test, body, self.statement(node.orelse) if is_elif else self._clause(node.orelse))
        if isinstance(node, (cst.For, cst.While)):
            before = len(self.assigned)
            target = self.target(node.target) if isinstance(node, cst.For) else None
            subject = self.expression(node.iter if isinstance(node, cst.For) else node.test)
            body = self.suite(node.body)
            assigned = frozenset(self.assigned[before:])
            return n.Loop(target, subject, body, self._clause(node.orelse), assigned)
        if isinstance(node, cst.With):
            items = [
                (self.expression(item.item), self.target(item.asname.name) if item.asname else None)
                for item in node.items
            ]
            return n.With(items, self.suite(node.body))
        if isinstance(node, (cst.Try, cst.TryStar)):
            body = self.suite(node.body)
            handlers = [self._clause(handler) for handler in node.handlers]
            return n.Try(body + self._clause(node.orelse), handlers, self._clause(node.finalbody))
        if isinstance(node, cst.Match):
            return self._match(node)
        block = line.block
        for _ in range(block.stop - line.index - 1):
            next(self.lines)
        self.assigned.append(block.name)
        return n.Define(block)

    def _match(self, node: cst.Match) -> n.Stmt:
        """A chain of `if` statements whose tests are unknown."""
        subject = self.expression(node.subject)
        first = last = n.If(self.stamp(n.Call(self.stamp(n.Unknown(), node), []), node), [], [])
        assert isinstance(first.test, n.Call)
        first.test.args.append(self.stamp(n.Arg(subject, None, ""), node))
        for case in node.cases:
            line = self.next_line()
            branch = _at(line, n.If(self.stamp(n.Unknown(), case), self.suite(case.body), []))
            last.orelse.append(branch)
            last = branch
        return first

    def _small(self, node: Any) -> list[n.Stmt]:
        if isinstance(node, (cst.Import, cst.ImportFrom)):
            return [self.stamp(binding, node) for binding in self._imports(node)]
        statement: n.Stmt
        if isinstance(node, cst.Assign):
            statement = n.Assign(
                [self.target(item.target) for item in node.targets], self.expression(node.value)
            )
        elif isinstance(node, cst.Expr) and not isinstance(node.value, cst.SimpleString):
            statement = n.Evaluate(self.expression(node.value))
        elif isinstance(node, cst.Return):
            statement = n.Return(self.optional(node.value))
        elif isinstance(node, cst.AugAssign):
            statement = n.AugAssign(
                operator_name(node), self.target(node.target), self.expression(node.value)
            )
        elif isinstance(node, cst.AnnAssign) and node.value:
            statement = n.Assign([self.target(node.target)], self.expression(node.value))
        elif isinstance(node, cst.Raise):
            statement = n.Jump("raise")
        elif isinstance(node, (cst.Break, cst.Continue)):
            statement = n.Jump("break" if isinstance(node, cst.Break) else "continue")
        elif isinstance(node, cst.Del):
            statement = n.Delete(self.target(node.target))
        elif isinstance(node, (cst.Global, cst.Nonlocal)):
            statement = n.Outer([item.name.value for item in node.names])
        elif isinstance(node, cst.Assert):
            statement = n.Evaluate(self.expression(node.test))
        else:
            return []
        return [self.stamp(statement, node)]

    def _imports(self, node: cst.Import | cst.ImportFrom) -> list[n.Import]:
        if isinstance(node, cst.Import):
            imports = []
            for alias in node.names:
                package = alias.evaluated_name.partition(".")[0]
                module = alias.evaluated_name if alias.asname else package
                imports.append(n.Import(alias.evaluated_alias or package, module, 0, None))
        else:
            module = (n.dotted(self.expression(node.module)) or "") if node.module else ""
            level = len(node.relative)
            if isinstance(node.names, cst.ImportStar):
                return [n.Import("*", module, level, "*")]
            imports = [
                n.Import(alias.evaluated_alias or alias.evaluated_name, module, level, alias.evaluated_name)
                for alias in node.names
            ]
        self.assigned += [binding.name for binding in imports]
        return imports


def _at(line: Line, node: N) -> N:
    node.line, node.ordinal = line, 0
    return node
