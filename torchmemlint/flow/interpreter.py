"""Ties the parts of the analysis together into one machine."""

from __future__ import annotations

from collections.abc import Sequence

from torchmemlint.flow import calls, stores
from torchmemlint.flow.expressions import EVALUATORS
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.statements import EXECUTORS
from torchmemlint.flow.values import Value
from torchmemlint.syntax import nodes as n


class Interpreter(Machine):
    def evaluate(self, expr: n.Expr) -> Value:
        self.node = expr
        value = self.context.frame.seen[expr] = EVALUATORS[type(expr)](self, expr)
        return value

    def run(self, statements: Sequence[n.Stmt]) -> None:
        outer = self.statement
        is_in_call = len(self.stack) > 1 or self.is_earlier or (self.runs_script and bool(self.stack))
        is_abroad = self.context.frame.module is not self.project.main
        for statement in statements:
            if not self.reachable:
                break
            self.spent += is_in_call
            self.spent_abroad += is_abroad
            self.statement = self.node = statement
            EXECUTORS[type(statement)](self, statement)
        self.statement = outer

    def assign(self, target: n.Expr, value: Value) -> None:
        stores.assign(self, target, value)

    def call(self, callee: Value, arguments: Arguments) -> Value:
        return calls.call(self, callee, arguments)
