"""Fixes: edits that leave every other character as it is, and the proof that they are safe."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import libcst as cst

from torchmemlint.findings import Edit, Fix, Span
from torchmemlint.project.modules import Module, Scope
from torchmemlint.project.work import OutOfWork, meter, walk
from torchmemlint.rules.safety.proof import Proof
from torchmemlint.rules.safety.sight import Sight
from torchmemlint.rules.syntax import Syntax, parse

# A node that a rule has matched, or one that a site or a loop names.
Node = cst.CSTNode | ast.AST
_RENDERER = cst.Module([])


def render(tree: cst.CSTNode) -> str:
    return _RENDERER.code_for_node(tree)


def bracketed(value: cst.BaseExpression) -> cst.BaseExpression:
    return value.with_changes(lpar=[cst.LeftParen(), *value.lpar], rpar=[*value.rpar, cst.RightParen()])


def method_call(value: cst.BaseExpression, method: str, *arguments: cst.BaseExpression) -> cst.Call:
    is_primary = bool(value.lpar) or isinstance(value, cst.Name | cst.Attribute | cst.Subscript | cst.Call)
    receiver = value if is_primary else bracketed(value)
    return cst.Call(cst.Attribute(receiver, cst.Name(method)), [cst.Arg(each) for each in arguments])


def joined(edits: Iterable[Edit]) -> tuple[Edit, ...] | None:
    """None if two overlap. But one that only adds to the end of another's text becomes a part of that."""
    apart: list[Edit] = []
    for edit in sorted(dict.fromkeys(edits), key=lambda each: (each.span.line, each.span.column)):
        if not apart or _end(apart[-1]) <= (edit.span.line, edit.span.column):
            apart.append(edit)
        elif _end(apart[-1]) == _end(edit) and edit.content.startswith(edit.original):
            apart[-1] = replace(
                apart[-1], content=apart[-1].content + edit.content.removeprefix(edit.original)
            )
        else:
            return None
    return tuple(apart)


def _end(edit: Edit) -> tuple[int, int]:
    return edit.span.end_line, edit.span.end_column


class Editor:
    """For one finding. An edit is None where the layout of the code does not allow it."""

    def __init__(self, module: Module, syntax: Syntax, sight: Sight | None) -> None:
        self.module = module
        self._syntax = syntax
        # None for a suspect, about which nothing is proved.
        self._sight = sight

    def fix(self, title: str, *edits: Edit | None, safe: bool = False) -> Fix | None:
        made = joined(filter(None, edits)) if all(edits) else None
        return Fix(title, safe, made) if made else None

    def proves(self, claim: Callable[..., bool], node: Node | list[Node], *more: object) -> bool:
        """Whether that method of `Proof` holds for these arguments."""
        if (sight := self._sight) is None:
            return False
        nodes = [self._source(each) for each in (node if isinstance(node, list) else [node])]
        others = (self._source(each) if isinstance(each, cst.CSTNode) else each for each in more)
        try:
            with meter.allowing(sight.work_left):
                holds = claim(Proof(sight), nodes if isinstance(node, list) else nodes[0], *others)
                return holds and sight.is_clear and not any(map(sight.is_quoted, nodes))
        except (RecursionError, OutOfWork):
            return False

    def _source(self, node: Node) -> ast.stmt | ast.expr:
        source = self._syntax.source_of(node) if isinstance(node, cst.CSTNode) else node
        assert isinstance(source, ast.stmt | ast.expr)
        return source

    def _edit(self, span: Span, content: str) -> Edit:
        return Edit(span, self.module.text_in(span), content)

    def code(self, node: Node) -> str:
        return self.module.source(self._source(node))

    def expression(self, node: Node) -> cst.BaseExpression:
        """Without the brackets around it, which `replace` leaves where they are."""
        tree = parse(self.module, self._source(node))
        assert isinstance(tree, cst.BaseExpression)
        return tree

    def replace(self, node: Node, code: cst.CSTNode | str) -> Edit:
        return self._edit(
            self.module.span(self._source(node)), code if isinstance(code, str) else render(code)
        )

    def add_call(self, node: Node, method: str) -> Edit:
        return self.replace(node, method_call(self.expression(node), method))

    @property
    def indent_unit(self) -> str:
        blocks = (getattr(each, "body", None) for each in self.module.tree.body)
        return next(filter(None, (self._indent_of(block[0]) for block in blocks if block)), "    ")

    def _indent_of(self, statement: ast.stmt | ast.expr) -> str | None:
        """None unless the statement begins its line."""
        lines, line = self.module.lines, statement.lineno
        before = lines[line - 1][: self.module.span(statement).column - 1]
        is_continuation = line > 1 and lines[line - 2].endswith("\\")
        if before.strip(" \t") or is_continuation or getattr(statement, "decorator_list", None):
            return None
        return before

    def insert_before(self, node: Node, code: str) -> Edit | None:
        """A character of the statement is replaced along with it, so that a stale edit is noticed."""
        statement = self._source(node)
        if (indent := self._indent_of(statement)) is None:
            return None
        span = Span(statement.lineno, len(indent) + 1, statement.lineno, len(indent) + 2)
        content = "".join(f"{row}\n{indent}" for row in code.split("\n"))
        return self._edit(span, content + self.module.text_in(span))

    def insert_first(self, compound: Node, code: str) -> Edit | None:
        """At the start of a loop's or a function's body, after its docstring."""
        body = getattr(self._source(compound), "body", None)
        if not isinstance(body, list):
            return None
        has_docstring = isinstance(body[0], ast.Expr) and isinstance(body[0].value, ast.Constant)
        return self.insert_before(body[has_docstring and len(body) > 1], code)

    def insert_after(self, node: Node, code: str) -> Edit | None:
        statement = self._source(node)
        if (indent := self._indent_of(statement)) is None:
            return None
        line = statement.end_lineno or statement.lineno
        last = self.module.lines[line - 1]
        return self._edit(Span(line, len(last), line, len(last) + 1), f"{last[-1]}\n{indent}{code}")

    def remove(self, node: Node) -> Edit | None:
        """Take out a statement that is alone on its lines, and not all of its block. Its comment stays."""
        statement = self._source(node)
        assert isinstance(statement, ast.stmt)
        span, lines = self.module.span(statement), self.module.lines
        rest = lines[span.end_line - 1][span.end_column - 1 :]
        comment = rest.lstrip()
        is_alone = self._indent_of(statement) is not None and comment[:1] in ("", "#")
        if not is_alone or len(self.module.block_of(statement)) < 2:
            return None
        start = (span.line, span.column) if comment else (span.line - 1, len(lines[span.line - 2]) + 1)
        return self._edit(Span(*start, span.end_line, span.end_column + len(rest) - len(comment)), "")

    def wrap(self, scope: Scope, block: Sequence[Node], context: str) -> Edit | None:
        """Put statements that follow one another under `with` and a context manager of torch's."""
        module, statements = self.module, [self._source(each) for each in block]
        indent, final = self._indent_of(statements[0]), statements[-1]
        if indent is None or not module.binds_torch(scope) or any(map(_cannot_be_wrapped, statements)):
            return None
        assert isinstance(final, ast.stmt)
        first, last = statements[0].lineno, final.end_lineno or 0
        following = module.block_of(final)
        rows, unit = module.lines[first - 1 : last], self.indent_unit
        shares_line = any(each.lineno == last for each in following[following.index(final) + 1 :])
        if shares_line or any("\f" in row for row in rows):
            return None
        indented = "\n".join(unit + row if row.strip() else row for row in rows)
        return self._edit(
            Span(first, len(indent) + 1, last, len(rows[-1]) + 1), f"with {context}:\n{indented}"
        )


def _cannot_be_wrapped(statement: ast.AST) -> bool:
    """The context would leak out through a pause, and indenting would change a long string."""
    return any(
        isinstance(node, ast.Yield | ast.YieldFrom | ast.Await)
        or (isinstance(node, ast.Constant | ast.JoinedStr) and node.lineno != node.end_lineno)
        for node in walk(statement)
    )
