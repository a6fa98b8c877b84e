"""A line's shape: its keywords and punctuation, with a blank for each name and literal.

`self.fc = nn.Linear(8, 2)` has the shape `$ = $($, $)`. Most lines share theirs with an earlier line,
so libcst has to parse only the first of them.
"""

from __future__ import annotations

import keyword
import re
from typing import NamedTuple

from torchmemlint.syntax.masking import STRING
from torchmemlint.syntax.outline import Line

_BLANK = "$"
_KEYWORD = "|".join(word for word in keyword.kwlist if word.islower())
_NUMBER = r"0[xXoObB][0-9a-fA-F_]+|(?:[0-9][0-9_]*\.?[0-9_]*|\.[0-9][0-9_]*)(?:[eE][-+]?[0-9][0-9_]*)?[jJ]?"
_ATOM = re.compile(
    rf"""(?=[\w"'.])((?:\b[rRbBuU]{{1,2}})?(?:{STRING})|\b(?!(?:{_KEYWORD})\b)[^\W\d]\w*(?:\.[^\W\d]\w*)*|{_NUMBER})""",
    re.S,
)
_COMMENT = re.compile(rf"({STRING})|#[^\n]*", re.S)
_SOFT_KEYWORD = re.compile(r"(?:match|case|type)\b(?!\s*[=.])")
_STRING_WITH_FIELDS = re.compile(r'(?<!\w)(?:[ft]r?|r[ft])"', re.I)


class Shape(NamedTuple):
    outline: str
    # What the blanks stand for: dotted names, numbers and strings, as they are spelled.
    atoms: list[str]


def shape_of(line: Line) -> Shape | None:
    """None for a line that has to be parsed as it stands."""
    code, text = line.code, line.text
    if _BLANK in code or _SOFT_KEYWORD.match(code) or ("{" in code and _STRING_WITH_FIELDS.search(code)):
        return None
    pieces = _ATOM.split(_COMMENT.sub(r"\1", text) if "#" in text else text)
    outline = " ".join(_BLANK.join(pieces[::2]).replace("\\\n", " ").split())
    return Shape(outline, pieces[1::2]) if outline.isascii() else None


def as_code(outline: str) -> str:
    """With each blank an underscore and its place among the atoms."""
    first, *others = outline.split(_BLANK)
    return (first + "".join(f" _{place} {piece}" for place, piece in enumerate(others))).strip()
