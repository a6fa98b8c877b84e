"""A notebook's code cells, joined into one text and mapped back."""

from __future__ import annotations

import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torchmemlint.findings import Edit, SourceError, Span
from torchmemlint.source.document import Document
from torchmemlint.source.magics import plain_python
from torchmemlint.source.script import python_text
from torchmemlint.source.splicing import splice, with_newlines, within_last_line

_BACKWARD = re.compile(r"\b(?:backward|grad)\s*\(")


@dataclass(frozen=True)
class _Cell:
    number: int
    # Its first line in the joined text.
    start: int
    written: list[str]
    plain: list[str]
    # IPython strips the first line's indentation from every line.
    margins: list[int]

    def margin(self, line: int) -> int:
        return self.margins[line - 1] if 1 <= line <= len(self.margins) else 0


class Cells(Document):
    """`sources` maps the number of each Python cell to its text."""

    def __init__(self, sources: Mapping[int, str]) -> None:
        self.sources = dict(sources.items())
        self._cells: list[_Cell] = []
        lines: list[str] = []
        for number, source in sources.items():
            cell = _cell(number, len(lines) + 1, source)
            self._cells.append(cell)
            # The blank line gives "after this cell" and "before the next" different positions.
            lines += [*cell.plain, ""]
        self._starts = [cell.start for cell in self._cells]
        self._by_number = {cell.number: cell for cell in self._cells}
        self.text = "".join(line + "\n" for line in lines)
        self.hides_backward = any(
            written != plain and _BACKWARD.search(written) and not _BACKWARD.search(plain)
            for cell in self._cells
            for written, plain in zip(cell.written, cell.plain, strict=True)
        )

    def locate(self, span: Span) -> Span:
        if not self._cells:
            return span
        cell = self._cell_at(span.line)
        start, end = _clamped(cell, span.line, span.column), _clamped(cell, span.end_line, span.end_column)
        return Span(*start, *end, cell.number)

    def locate_edit(self, edit: Edit) -> Edit | None:
        span, cell = edit.span, self._cell_at(edit.span.line)
        line, end_line = span.line - cell.start + 1, span.end_line - cell.start + 1
        moved = Edit(
            Span(line, span.column, end_line, span.end_column, cell.number), edit.original, edit.content
        )
        located = within_last_line(moved, len(cell.written), len(cell.written[-1]) + 1)
        touched = slice(located.span.line - 1, located.span.end_line)
        if located.span.end_line > len(cell.written) or cell.written[touched] != cell.plain[touched]:
            return None
        return located

    def in_text(self, span: Span) -> Span:
        if (cell := self._by_number.get(span.cell or 0)) is None:
            raise SourceError(f"cell {span.cell} is not a Python cell")
        return Span(
            cell.start + span.line - 1,
            max(span.column - cell.margin(span.line), 1),
            cell.start + span.end_line - 1,
            max(span.end_column - cell.margin(span.end_line), 1),
        )

    def edited(self, edits: Iterable[Edit]) -> Cells:
        return Cells(self._edited_sources(edits))

    def to_bytes(self) -> bytes:
        return json.dumps(self.sources).encode()

    def _edited_sources(self, edits: Iterable[Edit]) -> dict[int, str]:
        by_cell: dict[int | None, list[Edit]] = {}
        for edit in edits:
            by_cell.setdefault(edit.span.cell, []).append(edit)
        if by_cell.keys() - self.sources.keys():
            raise SourceError("a fix lies outside the notebook's code")
        return {number: splice(self.sources[number], by_cell.get(number, [])) for number in self._by_number}

    def _cell_at(self, line: int) -> _Cell:
        return self._cells[max(bisect_right(self._starts, line) - 1, 0)]


def _cell(number: int, start: int, source: str) -> _Cell:
    lines = python_text(source).split("\n")
    first = next((line for line in lines if line.strip()[:1] not in ("", "#")), "")
    indent = first[: len(first) - len(first.lstrip(" \t"))]
    margins = [len(indent) if line.startswith(indent) else 0 for line in lines]
    plain = plain_python("\n".join(line[margin:] for line, margin in zip(lines, margins, strict=True)))
    return _Cell(number, start, with_newlines(source).split("\n"), plain, margins)


def _clamped(cell: _Cell, joined_line: int, column: int) -> tuple[int, int]:
    line = max(joined_line - cell.start + 1, 1)
    if line > len(cell.written):
        return len(cell.written), len(cell.written[-1]) + 1
    return line, min(column + cell.margin(line), len(cell.written[line - 1]) + 1)
