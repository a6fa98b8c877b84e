"""Puts lowered lines together into statements, going by their indentation."""

from __future__ import annotations

import re

from torchmemlint.findings import SourceError
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax.outline import Block, Line
from torchmemlint.syntax.parsing import lower_line

_KEYWORD = re.compile(r"@|(?:async[\s\\]+)?def\b|(?:class|elif|else|try|except|finally|match)\b")
_CLAUSES = ("elif", "else", "except", "finally")
_BARE_CLAUSE = re.compile(r"(?:else|try|finally|except\b[^:]*):\s*")


def lower_block(block: Block) -> list[n.Stmt]:
    """A definition is lowered here, while those inside it are put off."""
    nesting = _Nesting(block)
    return nesting.definition() if block.name else nesting.statement()


class _Nesting:
    def __init__(self, block: Block) -> None:
        self._block = block
        self._lines = block.source.lines
        self._next = block.first
        self._assigned: list[str] = []
        self._yields = False

    def definition(self) -> list[n.Stmt]:
        decorators: list[n.Stmt] = []
        while self._next < self._block.header.index:
            decorators += self._lower(self._take())
        line = self._take()
        lowered = self._lower(line)
        if lowered and isinstance(function := lowered[0], n.Function):
            function.decorators = [each.value for each in decorators if isinstance(each, n.Evaluate)]
            function.body += self._body(line)
            function.assigned, function.yields = frozenset(self._assigned), self._yields
        return lowered

    def statement(self) -> list[n.Stmt]:
        line = self._take()
        keyword = _keyword(line)
        if keyword in _CLAUSES:
            raise SourceError(f"syntax error: a stray `{keyword}`", *line.source.position(line.start))
        if keyword == "try":
            return [n.at_line(line, self._try(line))]
        if keyword not in ("", "match"):
            self._next = line.block.stop
            self._assigned.append(line.block.name)
            return [n.at_line(line, n.Define(line.block))]
        before = len(self._assigned)
        lowered = self._lower(line)
        header = lowered[0] if lowered else None
        if isinstance(header, n.If):
            self._match(header) if keyword else self._if(header)
        elif isinstance(header, n.With):
            header.body += self._body(line)
        elif isinstance(header, n.Loop):
            header.body += self._body(line)
            header.assigned = frozenset(self._assigned[before:])
            header.orelse = self._clause(line, "else") or []
        return lowered

    def _if(self, header: n.If) -> None:
        header.body += self._body(header.line)
        while line := self._take_clause(header.line, "elif"):
            header = self._branch(header, line)
        header.orelse = self._clause(header.line, "else") or []

    def _match(self, header: n.If) -> None:
        line = header.line
        while self._is_inside(line):
            header = self._branch(header, self._take())

    def _branch(self, previous: n.If, line: Line) -> n.If:
        previous.orelse = self._lower(line)
        branch = previous.orelse[0] if previous.orelse else None
        if not isinstance(branch, n.If):
            raise SourceError("syntax error: expected `case`", *line.source.position(line.start))
        branch.body += self._body(line)
        return branch

    def _try(self, line: Line) -> n.Try:
        body = self._suite(line)
        handlers = []
        while (handler := self._clause(line, "except")) is not None:
            handlers.append(handler)
        return n.Try(body + (self._clause(line, "else") or []), handlers, self._clause(line, "finally") or [])

    def _clause(self, header: Line, keyword: str) -> list[n.Stmt] | None:
        line = self._take_clause(header, keyword)
        return self._suite(line) if line else None

    def _suite(self, clause: Line) -> list[n.Stmt]:
        return (
            self._body(clause)
            if _BARE_CLAUSE.fullmatch(clause.code)
            else self._lower(clause) + self._body(clause)
        )

    def _body(self, header: Line) -> list[n.Stmt]:
        statements: list[n.Stmt] = []
        while self._is_inside(header):
            statements += self.statement()
        return statements

    def _lower(self, line: Line) -> list[n.Stmt]:
        if line.is_inert:
            return []
        if line.only_raises:
            return [n.at_line(line, n.Jump("raise"))]
        statements, assigned, yields = lower_line(line)
        self._assigned += assigned
        self._yields |= yields
        return statements

    def _is_inside(self, header: Line) -> bool:
        return self._next < self._block.stop and len(self._lines[self._next].indent) > len(header.indent)

    def _take_clause(self, header: Line, keyword: str) -> Line | None:
        if self._next >= self._block.stop:
            return None
        line = self._lines[self._next]
        return self._take() if len(line.indent) == len(header.indent) and _keyword(line) == keyword else None

    def _take(self) -> Line:
        self._next += 1
        return self._lines[self._next - 1]


def _keyword(line: Line) -> str:
    match = _KEYWORD.match(line.source.code, line.start, line.end)
    return match[0] if match else ""
