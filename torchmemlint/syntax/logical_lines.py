"""Finds the logical lines of code whose strings and comments are blanked."""

from __future__ import annotations

import re
from collections.abc import Iterator


def _bracketed(levels: int) -> str:
    return rf"\([^()]*(?:{_bracketed(levels - 1)}[^()]*)*\)" if levels else r"\([^()]*\)"


# Indentation and a logical line. It stops short at a bracket that is too deep for it, or is never closed.
_LINE = re.compile(
    rf"(?:^|\f)([ \t]*)(?![ \t\f\n]|\\\n|\Z)([^(\n\\]*(?:(?:{_bracketed(5)}|\\\n?)[^(\n\\]*)*)", re.M
)
_BRACKET_OR_LINE_END = re.compile(r"\\\n|[()\n]")


def logical_lines(code: str) -> Iterator[tuple[int, int, str]]:
    """Where each starts and ends, and its indentation."""
    # Which kind of bracket it is makes no difference here.
    code = code.replace("[", "(").replace("{", "(").replace("]", ")").replace("}", ")")
    end = 0
    while match := _LINE.search(code, end):
        start, end = match.span(2)
        if code[end : end + 1] == "(":
            end = _end_of_deep_line(code, end)
        yield start, end, match[1]


def _end_of_deep_line(code: str, position: int) -> int:
    depth = 0
    for token in _BRACKET_OR_LINE_END.finditer(code, position):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth <= 0 and token[0] == "\n":
            return token.start()
    return len(code)
