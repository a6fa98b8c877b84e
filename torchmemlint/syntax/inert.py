"""Patterns for the lines that need not be parsed. They match code whose strings and comments are blanked."""

from __future__ import annotations

import re

_PLAIN_FUNCTIONS = ("len", "int", "str", "float", "item", "size", "format", "isinstance")
# What may stand before an opening bracket: an operator, or the name of one of those functions.
_BEFORE_BRACKET = "|".join(
    [r"(?<=[,=(\[{%] )", r"(?<=[=(\[{])", *(rf"(?<=\b{name})" for name in _PLAIN_FUNCTIONS)]
)
_CALLS_NOTHING = rf"[^(;]*(?:(?:{_BEFORE_BRACKET})\([^(;]*)*"

_DOCSTRING = r'r?"\s*'
# libcst refuses the valid `(name): int`.
_BRACKETED_ANNOTATION = r"\(+\w+\)+\s*:[^=;]*"
_OPTION = r"\w+\.add_argument\([^;]*"
_ASSERTION = rf"assert\b{_CALLS_NOTHING}"
_MESSAGE = rf"(?:print|\w*log(?:ger|ging)\.(?:debug|info|warning|error)|warnings\.warn)\({_CALLS_NOTHING}"

NO_EFFECT = re.compile("|".join([_DOCSTRING, _BRACKETED_ANNOTATION, _OPTION, _ASSERTION, _MESSAGE]))
ONLY_RAISES = re.compile(r"raise\b[^;]*")
