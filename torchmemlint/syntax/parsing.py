"""Runs libcst on one block, or on one logical line when positions are wanted."""

from __future__ import annotations

from itertools import chain, repeat

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from torchmemlint.findings import SourceError
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax.lower_statements import StatementLowering
from torchmemlint.syntax.outline import WORD, Block, Line

# libcst raises more than its own syntax error, some of it on valid code.
_PARSER_ERRORS = (cst.ParserSyntaxError, cst.CSTValidationError, SyntaxError, TypeError, ValueError)

# What must stand before and after a clause for it to parse alone.
_SURROUNDINGS = {
    "elif": ("if 0:0\n", ""),
    "else": ("if 0:0\n", ""),
    "try": ("", "\nfinally:0"),
    "except": ("try:0\n", ""),
    "finally": ("try:0\n", ""),
}


def parse(text: str) -> cst.Module:
    try:
        return cst.parse_module(text)
    except cst.ParserSyntaxError as error:
        line = min(error.raw_line, text.rstrip().count("\n") + 1)
        raise SourceError("invalid syntax", line, error.raw_column + 1) from None
    except _PARSER_ERRORS as error:
        raise SourceError(str(error)) from None


def lower_block(block: Block) -> list[n.Stmt]:
    source = block.source
    lines = source.lines[block.first : block.header.index + 1 if block.kind == "class" else block.stop]
    indent = lines[0].indent
    text = "".join(f"{line.indent}{line.essence}\n" for line in lines)
    if block.kind == "class" and block.header.code.rstrip().endswith(":"):
        text += indent + " 0\n"
    try:
        statement = parse("if 0:\n" + text if indent else text).body[0]
    except SourceError as error:
        reason = f"libcst cannot parse this statement: {error}"
        raise SourceError(reason, *source.position(lines[0].start)) from None
    inner = cst.ensure_type(statement, cst.If).body.body[0] if indent else statement
    return StatementLowering(iter(lines)).outermost(inner)


def offsets_on(line: Line) -> dict[int, tuple[int, int]]:
    """Where each node of `line` starts and ends in the file, by ordinal."""
    before, after = _surroundings(line)
    text = before + line.text + after + "\n"
    module = parse(text)
    other = Line(line.source, -1, 0, 0, "")
    lowering = StatementLowering(chain(repeat(other, before.count("\n")), [line], repeat(other)), record=True)
    lowering.outermost(module.body[0])
    ranges = MetadataWrapper(module, unsafe_skip_copy=True).resolve(PositionProvider)
    starts = [line.start - len(before)]
    for row in text.split("\n"):
        starts.append(starts[-1] + len(row) + 1)
    return {
        node.ordinal: (
            starts[ranges[origin].start.line - 1] + ranges[origin].start.column,
            min(starts[ranges[origin].end.line - 1] + ranges[origin].end.column, line.end),
        )
        for node, origin in lowering.origins or ()
        if node.line is line
    }


def _surroundings(line: Line) -> tuple[str, str]:
    code = line.code.rstrip()
    if code.startswith("@"):
        return "", "\ndef f():0"
    word = WORD.match(code)
    keyword = word[0] if word else ""
    before, after = _SURROUNDINGS.get(keyword, ("", ""))
    if keyword == "match" and code.endswith(":"):
        return "", "\n case _:0"
    if keyword == "case" and _parent(line).code.startswith("match"):
        before = "match 0:\n "
    return before, ("\n  0" if code.endswith(":") else "") + after


def _parent(line: Line) -> Line:
    earlier = reversed(line.source.lines[: line.index])
    return next((other for other in earlier if len(other.indent) < len(line.indent)), line)
