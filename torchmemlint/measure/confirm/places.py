"""Finds, for a place in a file, the statement to watch, the step that repeats it and its holder."""

from __future__ import annotations

import ast
import difflib
from dataclasses import replace
from itertools import takewhile
from typing import Any

from torchmemlint.findings import SourceError, Span
from torchmemlint.measure.confirm.holders import _receiver, holders_in, holders_of
from torchmemlint.project.trees import parents_in
from torchmemlint.runtime.confirm.plan import Extent, Position, Site
from torchmemlint.runtime.confirm.syntax import COMPREHENSIONS, FUNCTIONS, LOOPS, extent, position

_STEP_CALLS = ("backward", "manual_backward", "zero_grad")
_PARTS_OF_A_STEP = (
    "items",
    "keys",
    "values",
    "parameters",
    "named_parameters",
    "modules",
    "children",
    "chunk",
)
_WITHOUT_STEPS = (
    *("weights", "burst", "checkpoint", "history"),
    *("repeats", "deleted", "traceback", "batches", "resident", "pages"),
)
_REPEATING = (*LOOPS, *FUNCTIONS, *COMPREHENSIONS, ast.Lambda)
_COMPOUND = (*LOOPS, ast.If, ast.With, ast.AsyncWith, ast.Try, ast.Match, ast.ClassDef)


class Places:
    def __init__(self, text: str) -> None:
        """Raises SourceError."""
        try:
            self.tree = ast.parse(text)
        except SyntaxError as error:
            raise SourceError(f"this Python cannot parse the file: {error.msg}", error.lineno) from None
        except (ValueError, RecursionError, MemoryError):
            raise SourceError("this Python cannot parse the file") from None
        self.text = text
        self._lines = text.split("\n")
        self._parents = parents_in(self.tree)
        self.statements = sorted((node for node in self._parents if isinstance(node, ast.stmt)), key=position)
        self._steps = [node for node in self._parents if isinstance(node, _REPEATING)]

    def statement_of(self, site: Site) -> ast.stmt:
        return next(node for node in self.statements if position(node) == site.statement)

    def step_of(self, site: Site) -> ast.AST | None:
        return next((node for node in self._steps if position(node) == site.step), None)

    def _position(self, line: int, column: int) -> Position:
        """`ast` counts columns in bytes and from 0."""
        text = self._lines[line - 1] if line <= len(self._lines) else ""
        return line, len(text[: column - 1].encode())

    def _ancestors(self, node: ast.AST) -> list[ast.AST]:
        found = []
        while node in self._parents:
            node = self._parents[node]
            found.append(node)
        return found

    def statement_on(self, line: int) -> ast.stmt:
        """Raises SourceError."""
        covering = [node for node in self.statements if node.lineno <= line <= (node.end_lineno or 0)]
        simple = [node for node in covering if not isinstance(node, (*_COMPOUND, *FUNCTIONS))]
        if not simple:
            raise SourceError("no statement to try here: name the line that stores or adds up a value", line)
        return simple[0]

    def site_on(self, number: int, path: str, line: int, known_step: Span | None = None) -> Site:
        """For a line that is given by hand. Raises SourceError."""
        statement = self.statement_on(line)
        inner = next((node for node in ast.walk(statement) if _is_own_step(node, statement)), None)
        if isinstance(inner, COMPREHENSIONS) and any(
            isinstance(node, (*LOOPS, *FUNCTIONS)) and _repeats(node) for node in self._ancestors(statement)
        ):
            inner = None
        step = inner or (known_step and self._step_at(known_step, statement)) or self._nearest_step(statement)
        holders = holders_of(inner.body if isinstance(inner, ast.Lambda) else statement, self._modules())
        return Site(number, path, "holder", position(statement), _place(step), _place(inner), None, holders)

    def loop_within_step(self, site: Site) -> int | None:
        """The line of the loop that repeats the statement within one step."""
        statement = self.statement_of(site)
        inside = takewhile(lambda node: _place(node) != site.step, self._ancestors(statement)[:-1])
        loops = [node.lineno for node in inside if isinstance(node, LOOPS)]
        return loops[0] if loops and site.step and not site.inner else None

    def site_of(
        self, number: int, path: str, gauge: str, span: Span, step: Span | None, holder: str | None
    ) -> Site:
        """For a finding, with its spans in this text. Raises SourceError."""
        start, end = self._position(span.line, span.column), self._position(span.end_line, span.end_column)
        covering = [node for node in self.statements if _start(node) <= start < extent(node)[2:]]
        if not covering:
            raise SourceError("the flagged statement was not found", span.line)
        statement = covering[-1]
        if isinstance(statement, FUNCTIONS) != (gauge == "cache"):
            raise SourceError("no experiment fits this form of the finding", span.line)
        parts = [node for node in ast.walk(statement) if isinstance(node, ast.expr)]
        around = [node for node in parts if position(node) <= start and end <= extent(node)[2:]]
        repeating = self._step_at(step, statement) if step else None
        inner = next((node for node in reversed(around) if isinstance(node, ast.Lambda)), None)
        if inner is not None and (gauge == "hooks" or position(inner) == start):
            inner = None
        inside = inner or (
            repeating if isinstance(repeating, COMPREHENSIONS) and repeating in parts else None
        )
        if gauge in _WITHOUT_STEPS:
            repeating = None
        elif gauge == "cache":
            repeating = statement
            around = [node for node in getattr(statement, "decorator_list", ()) if node.lineno == span.line]
        elif repeating is None:
            repeating = inside or self._nearest_step(statement)
        calls = [node for node in around if isinstance(node, ast.Call) or gauge == "cache"]
        holders = holders_in(holder) or holders_of(inner.body if inner else statement)
        focus = extent(calls[-1]) if calls else None
        return Site(
            number, path, gauge, position(statement), _place(repeating), _place(inside), focus, holders
        )

    def _modules(self) -> set[str]:
        imports = (node for node in self.statements if isinstance(node, ast.Import))
        return {alias.asname or alias.name.partition(".")[0] for node in imports for alias in node.names}

    def _step_at(self, span: Span, statement: ast.stmt) -> ast.AST | None:
        start = self._position(span.line, span.column)
        exact = [node for node in self._steps if position(node) == start]
        covering = [
            node
            for node in self._steps
            if _start(node) <= start < extent(node)[2:] or node.lineno == span.line
        ]
        return max(exact or covering, key=position, default=None)

    def _nearest_step(self, statement: ast.stmt) -> ast.AST | None:
        """The innermost loop that trains; or else any over more than a step's parts; or else the function."""
        loops: list[ast.AST] = []
        for node in self._ancestors(statement):
            if isinstance(node, FUNCTIONS):
                # Whatever loops `forward` has, over layers or time, they belong to one step.
                return _best_loop([] if node.name == "forward" else loops) or node
            if isinstance(node, LOOPS):
                loops.append(node)
        return _best_loop(loops) or next(iter(loops), None)

    def moved(self, site: Site, old: Places) -> Site | None:
        """Where a site of `old` lies in this edited text, or None if the edit took its statement away."""
        pairs = _aligned(old, self)
        was = old.statement_of(site)
        if (statement := pairs.get(was)) is None:
            return None

        def counterpart(place: Position | None) -> Position | None:
            by_statement = next((new for node, new in pairs.items() if position(node) == place), None)
            if isinstance(by_statement, (*LOOPS, *FUNCTIONS)):
                return position(by_statement)
            inner = zip(_inner_scopes(was), _inner_scopes(statement), strict=False)
            return next((position(new) for node, new in inner if position(node) == place), None)

        holders = site.holders if site.inner else tuple(dict.fromkeys((*site.holders, *_receiver(statement))))
        return replace(
            site,
            statement=position(statement),
            step=counterpart(site.step),
            inner=counterpart(site.inner),
            focus=site.focus and _same_call(site.focus, was, statement),
            holders=holders,
        )

    def depth(self, statement: ast.stmt) -> int:
        return sum(isinstance(node, LOOPS) for node in self._ancestors(statement))

    def first_lines(self) -> list[str]:
        return [self._lines[node.lineno - 1].encode()[node.col_offset :].decode() for node in self.statements]


def _place(node: ast.AST | None) -> Position | None:
    return None if node is None else position(node)


def _same_call(focus: Extent, old: ast.stmt, new: ast.stmt) -> Extent:
    """Where the flagged call is after the edit. If it has left the statement, a place where no call is."""
    texts = {
        ast.unparse(node) for node in ast.walk(old) if isinstance(node, ast.expr) and extent(node) == focus
    }
    same = (node for node in ast.walk(new) if isinstance(node, ast.expr) and ast.unparse(node) in texts)
    return next(map(extent, same), (0, 0, 0, 0))


def _start(node: Any) -> Position:
    """A definition begins at its first decorator's `@`."""
    decorators = getattr(node, "decorator_list", None)
    return (decorators[0].lineno, 0) if decorators else position(node)


def _repeats(node: ast.AST) -> bool:
    return isinstance(node, LOOPS) or getattr(node, "name", "") == "forward"


def _is_own_step(node: ast.AST, statement: ast.stmt) -> bool:
    """A hook written as a lambda, or a comprehension that gives the statement's whole value."""
    value = getattr(statement, "value", None)
    if isinstance(node, ast.Lambda):
        return isinstance(value, ast.Call) and "register" in ast.unparse(value.func) and node in value.args
    return isinstance(node, COMPREHENSIONS) and isinstance(statement, ast.Assign) and node is value


def _best_loop(loops: list[Any]) -> ast.AST | None:
    def calls(node: ast.AST, names: tuple[str, ...]) -> bool:
        return any(getattr(getattr(part, "func", None), "attr", None) in names for part in ast.walk(node))

    training = (loop for loop in loops if calls(loop, _STEP_CALLS))
    whole = [loop for loop in loops if not calls(getattr(loop, "iter", None) or loop.test, _PARTS_OF_A_STEP)]
    best = next(training, None)
    # An evaluation loop beside the training loop of an epoch is a step of its own.
    if whole and (
        best is None or any(calls(inner, _STEP_CALLS) for inner in best.body if isinstance(inner, LOOPS))
    ):
        best = whole[0]
    return best


def _inner_scopes(statement: ast.stmt) -> list[ast.AST]:
    return [node for node in ast.walk(statement) if isinstance(node, (ast.Lambda, *COMPREHENSIONS))]


def _aligned(old: Places, new: Places) -> dict[ast.stmt, ast.stmt]:
    """Each statement's counterpart: the same text, or the most similar new one within as many loops."""
    before, after = old.first_lines(), new.first_lines()
    pairs: dict[ast.stmt, ast.stmt] = {}
    matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        if tag == "equal":
            pairs.update(zip(old.statements[start:end], new.statements[new_start:new_end], strict=True))
            continue
        added = list(zip(after[new_start:new_end], new.statements[new_start:new_end], strict=True))
        for text, node in zip(before[start:end], old.statements[start:end], strict=True):
            candidates = {line: other for line, other in added if new.depth(other) == old.depth(node)}
            for line in difflib.get_close_matches(text, candidates, 1, 0):
                pairs[node] = candidates[line]
    return pairs
