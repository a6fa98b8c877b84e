"""Converts between our spans and the client's positions.

pygls has this too, but it also breaks lines at form feeds and U+2028, which no client does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lsprotocol import types

from torchmemlint.findings import Span
from torchmemlint.source.splicing import LINE_END

_CODECS = {"utf-8": ("utf-8", 1), "utf-16": ("utf-16-le", 2), "utf-32": ("utf-32-le", 4)}


@dataclass(frozen=True)
class Positions:
    # The encoding whose units the client counts.
    encoding: str

    def range(self, text: str, span: Span) -> types.Range:
        lines = LINE_END.split(text)
        # The analysis never sees a BOM, so its columns leave it out.
        bom = int(text.startswith("\ufeff"))
        start = self._position(lines, span.line, span.column + bom * (span.line == 1))
        end = self._position(lines, span.end_line, span.end_column + bom * (span.end_line == 1))
        return types.Range(start, end)

    def whole(self, text: str) -> types.Range:
        return self.range(text, Span(1, 1, len(text) + 2, 1))

    def changed(self, text: str, change: types.TextDocumentContentChangeEvent) -> str:
        if not isinstance(change, types.TextDocumentContentChangePartial):
            return change.text
        start, end = self._offset(text, change.range.start), self._offset(text, change.range.end)
        return text[:start] + change.text + text[end:]

    def _position(self, lines: Sequence[str], line: int, column: int) -> types.Position:
        if line > len(lines):
            return types.Position(len(lines) - 1, self._units(lines[-1]))
        return types.Position(line - 1, self._units(lines[line - 1][: column - 1]))

    def _offset(self, text: str, position: types.Position) -> int:
        starts = [0, *(end.end() for end in LINE_END.finditer(text))]
        if position.line >= len(starts):
            return len(text)
        offset, units = starts[position.line], 0
        while units < position.character and offset < len(text) and text[offset] not in "\r\n":
            units += self._units(text[offset])
            offset += 1
        return offset

    def _units(self, text: str) -> int:
        codec, size = _CODECS[self.encoding]
        return len(text.encode(codec, "surrogatepass")) // size
