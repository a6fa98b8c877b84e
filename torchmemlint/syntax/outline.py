"""Splits a file into logical lines and blocks, so that each block can be parsed when it is needed."""

from __future__ import annotations

import re
import string
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from torchmemlint.findings import Span
from torchmemlint.syntax import inert
from torchmemlint.syntax.logical_lines import logical_lines
from torchmemlint.syntax.masking import mask

if TYPE_CHECKING:
    from torchmemlint.syntax import nodes

WORD = re.compile(r"[^\W\d]\w*")
_PUNCTUATION_TO_BLANKS = str.maketrans(dict.fromkeys(string.punctuation.replace("_", ""), " "))
_DEFINITION = re.compile(r"(?:async[\s\\]+)?(def|class)[\s\\]+([^\s(\[:\\]+)")
_CLAUSE = re.compile(r"(?:elif|else|except|finally)\b")
_BINDING = re.compile(
    r"(?:import|from)\b.*|(?:async\s+)?(?:def|class)\s+\w+|[^=]*=(?:\s*\w+\s*=(?!=))*", re.S
)
_BUILT_ATTRIBUTE = re.compile(r"self\.(\w+)\s*(?::[^=\n]*)?=\s*(?:[\w.]+\(|[\[{])")
_IMPORT = re.compile(r"(?:import|from)\b")


@dataclass(eq=False, slots=True)
class Line:
    """A logical line. `start` and `end` are offsets that leave out its indentation and line end."""

    source: Source
    index: int
    start: int
    end: int
    indent: str

    @property
    def code(self) -> str:
        return self.source.code[self.start : self.end]

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def is_inert(self) -> bool:
        """Nothing in it can matter to the analysis, so it need not be parsed."""
        return bool(inert.NO_EFFECT.fullmatch(self.source.code, self.start, self.end))

    @property
    def only_raises(self) -> bool:
        return bool(inert.ONLY_RAISES.fullmatch(self.source.code, self.start, self.end))

    @property
    def opens_block(self) -> bool:
        return self.code.rstrip().endswith(":")

    @property
    def is_case(self) -> bool:
        """It opens a branch of a `match`. No other line's meaning depends on where it stands."""
        if not self.source.code.startswith("case", self.start):
            return False
        lines = self.source.lines
        earlier = (lines[index] for index in reversed(range(self.index)))
        parent = next((line for line in earlier if len(line.indent) < len(self.indent)), None)
        return parent is not None and parent.code.startswith("match")

    @property
    def block(self) -> Block:
        """The whole statement that starts here."""
        return self.source.block_at(self.index)


class Source:
    """The text of one file, and the same with strings and comments blanked."""

    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self.text = text
        self.code = mask(text)
        self.lines = [Line(self, index, *line) for index, line in enumerate(logical_lines(self.code))]
        # The last entry ends every block.
        self._widths = [len(line.indent) for line in self.lines] + [-1]
        self._blocks: dict[int, Block] = {}

    @cached_property
    def blocks(self) -> list[Block]:
        return self.blocks_between(0, len(self.lines))

    def blocks_between(self, first: int, stop: int) -> list[Block]:
        blocks = []
        while first < stop:
            blocks.append(self.block_at(first))
            first = blocks[-1].stop
        return blocks

    def block_at(self, first: int) -> Block:
        """The whole statement that starts on logical line `first`."""
        if first not in self._blocks:
            lines, code = self.lines, self.code
            header = first
            while header + 1 < len(lines) and code[lines[header].start] == "@":
                header += 1
            widths, stop = self._widths, header + 1
            width = widths[first]
            while widths[stop] > width or (widths[stop] == width and _CLAUSE.match(code, lines[stop].start)):
                stop += 1
            self._blocks[first] = Block(self, first, header, stop)
        return self._blocks[first]

    def discard(self) -> None:
        """Break its reference cycles, so that it is freed at once. It cannot be used afterwards."""
        for block in self._blocks.values():
            vars(block).clear()
        vars(self).clear()

    def span(self, start: int, end: int) -> Span:
        return Span(*self.position(start), *self.position(end))

    def position(self, offset: int) -> tuple[int, int]:
        line = bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]


class Block:
    """A statement with all its clauses and decorators: logical lines `first` up to `stop`."""

    def __init__(self, source: Source, first: int, header: int, stop: int) -> None:
        self.source = source
        self.first = first
        self.header = source.lines[header]
        self.stop = stop
        self.decorator_code = source.code[source.lines[first].start : self.header.start]
        self.name = ""
        self.kind: Literal["def", "class", "import", "other"] = "other"
        if definition := _DEFINITION.match(source.code, self.header.start):
            self.kind = "def" if definition[1] == "def" else "class"
            self.name = definition[2]
        elif _IMPORT.match(source.code, self.header.start):
            self.kind = "import"

    @property
    def code(self) -> str:
        return self.source.code[self.source.lines[self.first].start : self.source.lines[self.stop - 1].end]

    @property
    def text(self) -> str:
        return self.source.text[self.source.lines[self.first].start : self.source.lines[self.stop - 1].end]

    @cached_property
    def words(self) -> frozenset[str]:
        code = self.code
        if not code.isascii():
            return frozenset(WORD.findall(code))
        return frozenset(filter(str.isidentifier, set(code.translate(_PUNCTUATION_TO_BLANKS).split())))

    @cached_property
    def binds(self) -> frozenset[str]:
        """At least the names that its assignments, imports and definitions bind."""
        lines = self.source.lines[self.first : self.stop]
        found = (_BINDING.match(self.source.code, line.start, line.end) for line in lines)
        return frozenset(word for match in found if match for word in WORD.findall(match[0]))

    @cached_property
    def built_attributes(self) -> frozenset[str]:
        """The attributes of `self` that it gives a new object or container."""
        return frozenset(_BUILT_ATTRIBUTE.findall(self.code))

    @cached_property
    def children(self) -> list[Block]:
        """The statements in the body of a class or function."""
        return self.source.blocks_between(self.header.index + 1, self.stop)

    @cached_property
    def methods(self) -> dict[str, Block]:
        found: dict[str, Block] = {}
        for child in self.children:
            if child.kind == "def" and not re.search(r"\.(setter|deleter)\b", child.decorator_code):
                found[child.name] = child
        return found

    @cached_property
    def statements(self) -> list[nodes.Stmt]:
        """The block, lowered. A class comes without its body, which `children` holds."""
        if self.stop == self.first + 1 and self.header.is_inert:
            return []
        from torchmemlint.syntax.nesting import lower_block

        return lower_block(self)
