"""Where a node is, and what it reads. Computed per line, and only for findings."""

from __future__ import annotations

from torchmemlint.findings import Span
from torchmemlint.syntax.nodes import Node


def offsets(node: Node) -> tuple[int, int]:
    """The node's range in its file. For a compound statement, that of its header."""
    line = node.line
    if node.ordinal == 0:
        return line.start, line.start + len(line.code.rstrip())
    known = line.source.offsets
    if line.index not in known:
        from torchmemlint.syntax.parsing import offsets_on

        known[line.index] = offsets_on(line)
    return known[line.index][node.ordinal]


def span(node: Node) -> Span:
    return node.line.source.span(*offsets(node))


def text(node: Node) -> str:
    start, end = offsets(node)
    return node.line.source.text[start:end]


def brief(node: Node, limit: int = 48) -> str:
    """The node's text on one line, shortened for a message."""
    words = " ".join(text(node).split())
    return words if len(words) <= limit else words[: limit - 3] + "..."
