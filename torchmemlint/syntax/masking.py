"""Blanks out strings and comments, so that plain text searches see only code."""

from __future__ import annotations

import re

_OPENING = re.compile(r"""#[^\n]*|'''|\"\"\"|['"]""")
_BODY = {
    "'": re.compile(r"[^'\\\n]*(?:\\.[^'\\\n]*)*'", re.S),
    '"': re.compile(r'[^"\\\n]*(?:\\.[^"\\\n]*)*"', re.S),
    "'''": re.compile(r"[^'\\]*(?:(?:\\.|'(?!''))[^'\\]*)*'''", re.S),
    '"""': re.compile(r'[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*"""', re.S),
}
# Matches a string with no fields, under re.S. The longer quotes come first.
STRING = "|".join(quote + _BODY[quote].pattern for quote in sorted(_BODY, key=len, reverse=True))
_TEMPLATE_PREFIX = re.compile(r"(?<!\w)(?:[ft]r?|r[ft])\Z", re.I)
_TEMPLATE_TOKEN = re.compile(r"""\\[^{}]|'''|\"\"\"|[][(){}'":#]""", re.S)


def mask(text: str) -> str:
    """Return `text` at the same length, with each string a single `"` and blanks.

    The expressions inside an f-string are kept, as they are code.
    """
    pieces: list[str] = []
    _mask_code(text, pieces)
    return "".join(pieces)


def _mask_code(text: str, pieces: list[str]) -> None:
    position = 0
    while match := _OPENING.search(text, position):
        start, end = match.span()
        pieces.append(text[position:start])
        if text[start] == "#":
            pieces.append(" " * (end - start))
        elif _is_template(text, start):
            end, kept = _scan_template(text, start, match[0])
            pieces.append(kept)
        else:
            end = _string_end(text, end, match[0])
            pieces.append('"'.ljust(end - start))
        position = end
    pieces.append(text[position:])


def _is_template(text: str, quote: int) -> bool:
    return text[quote - 1] in "fFrRtT" and bool(_TEMPLATE_PREFIX.search(text, max(quote - 2, 0), quote))


def _string_end(text: str, position: int, quote: str) -> int:
    body = _BODY[quote].match(text, position)
    return body.end() if body else position


def _scan_template(text: str, start: int, quote: str) -> tuple[int, str]:
    """Find the end of an f-string, whose fields may hold any quotes since Python 3.12."""
    # Each entry is a quote (literal text), ":" (a format specification) or an open bracket (code).
    stack, pieces = [quote], ['"'.ljust(len(quote))]
    position = start + len(quote)
    while stack and (match := _TEMPLATE_TOKEN.search(text, position)):
        token, end = match[0], match.end()
        in_code = stack[-1] in "([{"
        between = text[position : match.start()]
        pieces.append(between.replace("\n", " ") if in_code else " " * len(between))
        shown = ""
        if not in_code:
            if token == "{" and stack[-1] != ":" and text.startswith("{", end):
                end += 1
            elif token == "{":
                stack.append("{")
                shown = "{"
            elif token == "}" and stack[-1] == ":":
                stack.pop()
                shown = "}"
            elif stack[-1] != ":" and token.startswith(stack[-1]):
                end = match.start() + len(stack.pop())
        elif token[0] in "'\"":
            if _is_template(text, match.start()):
                stack.append(token)
            else:
                end = _string_end(text, end, token)
        elif token == "#":
            end = max(text.find("\n", end), end)
        elif token in "([{":
            stack.append(token)
            shown = token
        elif token in ")]}":
            stack.pop()
            shown = token
        elif token == ":" and stack[-1] == "{" and stack[-2] not in "([{":
            stack[-1] = ":"
        pieces.append(shown.ljust(end - match.start()))
        position = end
    return position, "".join(pieces)
