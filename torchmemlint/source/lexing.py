"""Finds comments and the ends of statements in any text.

`tokenize` will not do: it raises on IPython's syntax and on Python newer than the interpreter.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

STRING = (
    r'"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*(?:""")?'
    r"|'''[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*(?:''')?"
    r'|"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
    r"|'[^'\\\n]*(?:\\.[^'\\\n]*)*'?"
)
_TOKEN = re.compile(rf"{STRING}|#[^\n]*|\\\n|[\n()\[\]{{}}]", re.DOTALL)


@dataclass(frozen=True)
class Comment:
    line: int
    text: str
    # Whether no code precedes it on its line.
    alone: bool


@dataclass(frozen=True)
class LogicalLine:
    """A simple statement, the header of a compound one, or a line without code."""

    line: int
    end_line: int
    text: str
    comments: tuple[Comment, ...]

    @property
    def has_code(self) -> bool:
        return self.text.lstrip()[:1] not in ("", "#")


def logical_line_at(text: str, start: int, line: int) -> LogicalLine:
    """The logical line that begins at offset `start`, which is on `line`. Its line end is left out."""
    depth, stop, comments = 0, len(text), []
    end_line, line_start = line, start
    for match in _TOKEN.finditer(text, start):
        token = match[0]
        if token == "\n" and depth == 0:
            stop = match.start()
            break
        if token[0] == "#":
            comments.append(Comment(end_line, token, not text[line_start : match.start()].strip()))
        elif token in "([{":
            depth += 1
        elif token in ")]}":
            depth = max(depth - 1, 0)
        elif "\n" in token:
            end_line += token.count("\n")
            line_start = match.start() + token.rindex("\n") + 1
    return LogicalLine(line, end_line, text[start:stop], tuple(comments))


def logical_lines(text: str) -> Iterator[LogicalLine]:
    start, line = 0, 1
    while start < len(text):
        logical = logical_line_at(text, start, line)
        yield logical
        start, line = start + len(logical.text) + 1, logical.end_line + 1
