"""Applies edits to text, leaving every other character as it is."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

from torchmemlint.findings import Edit, SourceError, Span

# Python's line ends. `str.splitlines` also splits at form feeds and U+2028.
LINE_END = re.compile(r"\r\n|\r|\n")


def with_newlines(raw: str) -> str:
    """`raw` with "\\n" for every line end."""
    return raw.replace("\r\n", "\n").replace("\r", "\n") if "\r" in raw else raw


def split_lines(raw: str) -> list[str]:
    """The lines of `raw`, with their ends."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", raw)


def splice(raw: str, edits: Iterable[Edit]) -> str:
    """`raw` with the edits made, in its own line ends. Raises SourceError if one does not fit."""
    ends = list(LINE_END.finditer(raw))
    starts = [0, *(end.end() for end in ends)]
    stops = [*(end.start() for end in ends), len(raw)]

    def offset(line: int, column: int) -> int:
        if not 1 <= line <= len(starts) or not 0 <= column - 1 <= stops[line - 1] - starts[line - 1]:
            raise SourceError("a fix lies outside the text", line)
        return starts[line - 1] + column - 1

    pieces, done = [], 0
    last_column = stops[-1] - starts[-1] + 1
    for given in sorted(edits, key=lambda edit: _extent(edit.span)):
        edit = within_last_line(given, len(starts), last_column)
        span = edit.span
        start, stop = offset(span.line, span.column), offset(span.end_line, span.end_column)
        if not done <= start <= stop or with_newlines(raw[start:stop]) != edit.original:
            raise SourceError("a fix does not match the text under it", span.line, span.column)
        line_end = ends[min(span.line, len(ends)) - 1][0] if ends else "\n"
        pieces += [raw[done:start], edit.content.replace("\n", line_end)]
        done = stop
    return "".join([*pieces, raw[done:]])


def within_last_line(edit: Edit, line: int, column: int) -> Edit:
    """Restate an edit that counts on a line end after `line` and `column`, where the text stops."""
    span = edit.span
    if (span.end_line, span.end_column) != (line + 1, 1):
        return edit
    span = replace(span, end_line=line, end_column=column)
    content = edit.content.removesuffix("\n")
    if span.line > line:
        return Edit(replace(span, line=line, column=column), "", "\n" + content)
    return Edit(span, edit.original.removesuffix("\n"), content)


def _extent(span: Span) -> tuple[int, int, int, int]:
    return span.line, span.column, span.end_line, span.end_column
