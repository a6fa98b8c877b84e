"""Runs libcst on one logical line, or on its shape."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from torchmemlint.findings import SourceError
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax import shapes
from torchmemlint.syntax.lower_statements import LineLowering
from torchmemlint.syntax.outline import Line

# libcst raises more than its own syntax error, some of it on valid code.
_PARSER_ERRORS = (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError, TypeError, ValueError)
# A tree takes some kilobytes, and a long shape is seldom seen twice.
_REMEMBERED_SHAPES = 2048
_LONGEST_REMEMBERED = 300
_FIRST_TOKEN = re.compile(r"@|\w*")


class _Setting(NamedTuple):
    """What must stand around a line for it to parse, and where in that statement its own node is."""

    before: str = ""
    after: str = ""
    pick: Callable[[Any], cst.CSTNode] = lambda statement: statement


_SETTINGS = {
    "@": _Setting("", "\ndef f():0", lambda function: function.decorators[0]),
    "elif": _Setting("if 0:0\n", "", lambda branch: branch.orelse),
    "else": _Setting("if 0:0\n", "", lambda branch: branch.orelse),
    "try": _Setting("", "\nfinally:0"),
    "except": _Setting("try:0\n", "", lambda attempt: attempt.handlers[0]),
    "finally": _Setting("try:0\n", "", lambda attempt: attempt.finalbody),
}
_MATCH = _Setting("", "\n case _:0")
_CASE = _Setting("match 0:\n ", "", lambda match: match.cases[0])


class Lowered(NamedTuple):
    statements: list[n.Stmt]
    assigned: list[str]
    yields: bool


def parse(text: str) -> cst.Module:
    try:
        return cst.parse_module(text)
    except cst.ParserSyntaxError as error:
        line = min(error.raw_line, text.rstrip().count("\n") + 1)
        raise SourceError("invalid syntax", line, error.raw_column + 1) from None
    except _PARSER_ERRORS as error:
        raise SourceError(str(error)) from None


def lower_line(line: Line) -> Lowered:
    shape = shapes.shape_of(line)
    node = _parse_shape(shape.outline) if shape else None
    lowering = LineLowering(line, shape.atoms if shape and node else None)
    statements = lowering.statements(node or _parse_line(line)[1])
    return Lowered(statements, lowering.assigned, lowering.yields)


def offsets_on(line: Line) -> dict[int, tuple[int, int]]:
    """Where each node of `line` starts and ends, counted from the start of the line, by ordinal."""
    module, node, before = _parse_line(line)
    lowering = LineLowering(line, None, record=True)
    lowering.statements(node)
    ranges = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
    starts = [-len(before)]
    for row in (before + line.text + "\n").split("\n"):
        starts.append(starts[-1] + len(row) + 1)
    return {
        lowered.ordinal: (
            starts[ranges[origin].start.line - 1] + ranges[origin].start.column,
            min(starts[ranges[origin].end.line - 1] + ranges[origin].end.column, line.end - line.start),
        )
        for lowered, origin in lowering.origins or ()
    }


def _parse_shape(outline: str) -> cst.CSTNode | None:
    """None if it does not parse, as with adjacent strings."""
    return (_shape_tree if len(outline) <= _LONGEST_REMEMBERED else _shape_tree.__wrapped__)(outline)


@lru_cache(_REMEMBERED_SHAPES)
def _shape_tree(outline: str) -> cst.CSTNode | None:
    code = shapes.as_code(outline)
    try:
        return _parse_in(_SETTINGS.get(_first_token(code), _Setting()), code, code.endswith(":"))[1]
    except SourceError:
        return None


def _parse_line(line: Line) -> tuple[cst.Module, cst.CSTNode, str]:
    """A module that holds the line, the line's node, and the text that stands before it."""
    first, code = _first_token(line.code), line.code.rstrip()
    setting = _SETTINGS.get(first, _Setting())
    if first == "match" and line.opens_block:
        setting = _MATCH
    elif line.is_case:
        setting = _CASE
    text = line.text[: len(code)] if line.opens_block else line.text
    try:
        return *_parse_in(setting, text, line.opens_block and setting is not _MATCH), setting.before
    except SourceError as error:
        reason = f"libcst cannot parse this statement: {error}"
        raise SourceError(reason, *line.source.position(line.start)) from None


def _parse_in(setting: _Setting, text: str, needs_body: bool) -> tuple[cst.Module, cst.CSTNode]:
    module = parse(f"{setting.before}{text}{'pass' if needs_body else ''}{setting.after}\n")
    if not module.body:
        raise SourceError("invalid syntax")
    return module, setting.pick(module.body[0])


def _first_token(code: str) -> str:
    match = _FIRST_TOKEN.match(code)
    return match[0] if match else ""
