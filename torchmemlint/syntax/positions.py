"""Where a node is, and what it reads. Computed per line, and only for findings."""

from __future__ import annotations

from torchmemlint.findings import Span
from torchmemlint.syntax.nodes import Node
from torchmemlint.syntax.outline import Line

_REMEMBERED_LINES = 1024
# By a line's text, so that an edit elsewhere in its file costs no new parse.
_offsets: dict[tuple[str, bool], dict[int, tuple[int, int]]] = {}


def offsets(node: Node) -> tuple[int, int]:
    """The node's range in its file. For a compound statement, that of its header."""
    line = node.line
    if node.ordinal == 0:
        return line.start, line.start + len(line.code.rstrip())
    start, end = _offsets_on(line)[node.ordinal]
    return line.start + start, line.start + end


def _offsets_on(line: Line) -> dict[int, tuple[int, int]]:
    key = line.text, line.is_case
    if key not in _offsets:
        from torchmemlint.syntax.parsing import offsets_on

        if len(_offsets) >= _REMEMBERED_LINES:
            _offsets.clear()
        _offsets[key] = offsets_on(line)
    return _offsets[key]


def span(node: Node) -> Span:
    return node.line.source.span(*offsets(node))


def text(node: Node) -> str:
    start, end = offsets(node)
    return node.line.source.text[start:end]


def brief(node: Node, limit: int = 48) -> str:
    """The node's text on one line, shortened for a message."""
    words = " ".join(text(node).split())
    return words if len(words) <= limit else words[: limit - 3] + "..."
