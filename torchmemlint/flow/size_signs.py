"""Tells from a block's text alone whether it may build an oversized layer."""

from __future__ import annotations

import re
from functools import cached_property

from torchmemlint.flow.python_module import Module
from torchmemlint.knowledge.conventions import DATA_PACKAGES
from torchmemlint.knowledge.layers import SIZINGS
from torchmemlint.syntax.outline import WORD, Block

_NUMBER = re.compile(r"\d(?<![\w.]\d)[\d_]{0,24}(?:\s*(?:\*\*?|<<)\s*\d[\d_]{0,24})*(?![\w.])")
_FACTOR = re.compile(r"(\d+)(?:\s*(\*\*|<<)\s*(\d+))?")
_CONSTANT = re.compile(r"([\w, ]+)(?::[^=]*)?=[\w\s*<(),]+")
# Small numbers in variables come to a large one through a power or three factors, as in `c * h * w`.
_LONG_PRODUCT = re.compile(r"\*\s*[\w.]+\s*\*|[\w)]\s*(?:\*\*|<<)\s*[\w(]+(?![\w.])")
_LAYER_ARGUMENTS = re.compile(rf"\b(?:{'|'.join(SIZINGS)})\(([^)]*)")
_CALLED_FROM = re.compile(r"(?<![\w.])(\w+)(?:\.[\w.]*)?\(")
_IMPORT = re.compile(r"(?:import|from)\W+\w")
_NOT_THE_PROJECT = DATA_PACKAGES | {"torch"}


class SizeSigns:
    def __init__(self, module: Module, max_layer_bytes: int) -> None:
        self._module = module
        # No layer reaches the limit unless one of its sizes is about this large.
        self._large_size = int((max_layer_bytes / 4) ** 0.5 / 4)

    def may_build_large_layer(self, block: Block) -> bool:
        """A size that may be large is in the same block as a layer, or as a call of the project's code."""
        code, words = block.code, block.words
        if words.isdisjoint(SIZINGS):
            is_large = not words.isdisjoint(self._large_names) or self._has_large_number(code)
            return is_large and self._calls_project(code)
        sizes = WORD.findall(" ".join(_LAYER_ARGUMENTS.findall(code)))
        return (
            any(word in self._imported or (len(word) > 2 and word.isupper()) for word in sizes)
            or not words.isdisjoint(self._large_names)
            or self._may_be_large(code)
        )

    def _calls_project(self, code: str) -> bool:
        called = set(_CALLED_FROM.findall(code))
        return bool(
            called & self._defined or called & self._imported or (called and self._module.star_imports)
        )

    @cached_property
    def _defined(self) -> frozenset[str]:
        return frozenset(block.name for block in self._module.source.blocks if block.name)

    @cached_property
    def _imported(self) -> frozenset[str]:
        """The names that come from anything but torch and the libraries that only handle data."""
        code = self._module.source.code
        lines = [line.code for line in self._module.source.lines if _IMPORT.match(code, line.start)]
        ours = [words for words in map(WORD.findall, lines) if _NOT_THE_PROJECT.isdisjoint(words[1:2])]
        return frozenset(word for words in ours for word in words)

    @cached_property
    def _large_names(self) -> frozenset[str]:
        """The constants, at the top level or in a class, that may be large."""
        blocks = self._module.source.blocks
        members = [child for block in blocks if block.kind == "class" for child in block.children]
        others = [block for block in [*blocks, *members] if block.kind == "other"]
        names: set[str] = set()
        for block in others:
            match = _CONSTANT.fullmatch(block.header.code[:200])
            if match and (self._may_be_large(match[0]) or not names.isdisjoint(block.words)):
                names.update(WORD.findall(match[1]))
        return frozenset(names)

    def _may_be_large(self, code: str) -> bool:
        return self._has_large_number(code) or bool(_LONG_PRODUCT.search(code))

    def _has_large_number(self, code: str) -> bool:
        return any(_magnitude(number) >= self._large_size for number in set(_NUMBER.findall(code)))


def _magnitude(number: str) -> int:
    """The value of a product of integers and their powers."""
    if number.isdecimal():
        return int(number)
    value = 1
    for base, operator, exponent in _FACTOR.findall(number.replace("_", "")):
        power = min(int(exponent or 1), 64)
        value *= int(base) << power if operator == "<<" else int(base) ** power
    return value
