"""Building blocks for fixes."""

from __future__ import annotations

import re

from torchmemlint.findings import Edit
from torchmemlint.flow.python_module import Module
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax import positions
from torchmemlint.syntax.outline import Line, Source

_PRIMARIES = (n.Name, n.Attr, n.Index, n.Call)
_IMPORTS_TORCH = re.compile(r"^import +(?:[\w.]+ *, *)*torch(?:\.[\w.]+)? *(?:,|$)", re.M)


def _edit(source: Source, start: int, end: int, content: str) -> Edit:
    return Edit(source.span(start, end), source.text[start:end], content)


def replace(node: n.Node, content: str) -> Edit:
    return _edit(node.line.source, *positions.offsets(node), content)


def with_call(node: n.Expr, call: str) -> str:
    text = positions.text(node)
    return f"{text}.{call}" if isinstance(node, _PRIMARIES) else f"({text}).{call}"


def append_call(node: n.Expr, call: str) -> Edit:
    return replace(node, with_call(node, call))


def insert_before(line: Line, statement: str) -> Edit:
    """Its own text is replaced along with the insertion, so that a stale edit is noticed."""
    content = "".join(f"{row}\n{line.indent}" for row in statement.split("\n"))
    return _edit(line.source, line.start, line.start + 1, content + line.text[0])


def insert_after_block(header: Line, statement: str) -> Edit:
    last = header.source.lines[header.block.stop - 1]
    return _edit(header.source, last.end - 1, last.end, f"{last.text[-1]}\n{header.indent}{statement}")


def is_alone_on_line(statement: n.Stmt) -> bool:
    start, end = positions.offsets(statement)
    line = statement.line
    return statement.ordinal > 0 and start == line.start and not line.source.code[end : line.end].strip()


def remove(statement: n.Stmt) -> Edit | None:
    """Take out a statement that has a line to itself and is not all of its block. A comment on it stays."""
    line, source = statement.line, statement.line.source
    neighbours = [
        *source.lines[max(line.index - 1, 0) : line.index],
        *source.lines[line.index + 1 : line.index + 2],
    ]
    if not is_alone_on_line(statement) or all(other.indent != line.indent for other in neighbours):
        return None
    _, end = positions.offsets(statement)
    rest = source.text[end : line.end]
    if rest.strip():
        return _edit(source, line.start, line.end - len(rest.lstrip()), "")
    return _edit(source, line.start - len(line.indent) - 1, line.end, "")


def remove_argument(call: n.Call, argument: n.Arg) -> Edit:
    source, position = call.line.source, call.args.index(argument)
    start, end = positions.offsets(argument)
    if position + 1 < len(call.args):
        return _edit(source, start, positions.offsets(call.args[position + 1])[0], "")
    comma = re.compile(r"\s*,").match(source.code, end)
    if comma is None and position:
        start = source.code.rindex(",", 0, start)
    return _edit(source, start, comma.end() if comma else end, "")


def wrap_in_no_grad(module: Module, header: Line) -> Edit | None:
    """Put the statement that starts at `header` inside `with torch.no_grad():`."""
    source = header.source
    block = header.block
    last = source.lines[block.stop - 1]
    text = source.text[header.start : last.end]
    # Indenting would change a string that runs over several lines.
    has_long_string = text.count("\n") != source.code.count("\n", header.start, last.end)
    if (
        has_long_string
        or "\f" in text
        or "yield" in block.words
        or not _IMPORTS_TORCH.search(module.source.code)
    ):
        return None
    unit = indent_unit(source)
    rows = f"{header.indent}{text}".split("\n")
    indented = "\n".join(unit + row if row.strip() else row for row in rows)
    return _edit(source, header.start, last.end, f"with torch.no_grad():\n{indented}")


def indent_unit(source: Source) -> str:
    return next((line.indent for line in source.lines if line.indent), "    ")
