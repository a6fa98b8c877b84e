"""One file of the project, with summaries that are cheap to take from its text."""

from __future__ import annotations

import os
import re
from functools import cached_property

from torchmemlint.knowledge.conventions import GRAD_SWITCHES, RIVAL_PACKAGES, TORCH_PACKAGES
from torchmemlint.syntax.outline import Block, Source

_TABLE_LINES = 20
_IMPORT = re.compile(r"\n[ \t]*(?:from[ \t]+(\.*)([\w.]*)[ \t]+import\b|import[ \t]+([\w., \t]+))")
_TORCH_CALL = re.compile(r"\.(?:backward|cuda|register_forward_hook|register_forward_pre_hook)\(")
_STORED_ATTRIBUTE = re.compile(r"\.(\w+)\s*(?:[-+*/]?=(?!=)|,(?=[\w\s.,()]*[^=!<>(\w]=[^=]))")
_TABLE = re.compile(r"(\w+)\s*(?::[^=]*)?=\s*(?:[\[{]|dict\(|\w+\(\{)")
_OUTER_NAMES = re.compile(r"^[ \t]*(?:global|nonlocal)\b(.*)", re.M)


class Module:
    """One file, with summaries that are cheap to take from its text."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.path = source.path
        self.folder = os.path.dirname(source.path)

    @cached_property
    def imported(self) -> list[tuple[int, str]]:
        """The level and name of each module that it imports."""
        found = []
        for dots, name, several in _IMPORT.findall("\n" + self.source.code):
            names = [part.split()[0] for part in several.split(",") if part.strip()] if several else [name]
            found += [(len(dots), name) for name in names]
        return list(dict.fromkeys(found))

    @cached_property
    def uses_torch(self) -> bool:
        packages = {name.partition(".")[0] for level, name in self.imported if not level}
        if packages & RIVAL_PACKAGES:
            return "torch" in packages
        return bool(packages & TORCH_PACKAGES or _TORCH_CALL.search(self.source.code))

    @cached_property
    def uses_rival(self) -> bool:
        return any(not level and name.partition(".")[0] in RIVAL_PACKAGES for level, name in self.imported)

    @cached_property
    def freezes(self) -> bool:
        return "requires_grad" in self.source.code

    @cached_property
    def routines(self) -> list[tuple[Block | None, Block]]:
        """Every function and method outside other functions, with its class."""
        found: list[tuple[Block | None, Block]] = []
        pending: list[tuple[Block | None, Block]] = [(None, block) for block in reversed(self.source.blocks)]
        while pending:
            owner, block = pending.pop()
            if block.kind == "def":
                found.append((owner, block))
            elif block.kind == "class":
                pending += [(block, child) for child in reversed(block.children)]
        return found

    @cached_property
    def script(self) -> list[Block]:
        """The top-level statements other than imports and definitions."""
        return [block for block in self.source.blocks if block.kind == "other"]

    @cached_property
    def tables(self) -> frozenset[Block]:
        """Long literals, each the only binding of its name: they are read when they are used."""
        return frozenset(
            block
            for block in self.script
            if block.code.count("\n") > _TABLE_LINES
            and (match := _TABLE.match(block.header.code))
            and not block.words & {"for", "nn", "torch"}
            and len(re.findall(rf"{match[1]}(?<!\w{match[1]})\s*=", self.source.code)) < 2
        )

    @cached_property
    def script_words(self) -> frozenset[str]:
        return frozenset().union(*(block.words for block in self.script))

    @cached_property
    def switches_grad_globally(self) -> bool:
        return any(block.code.startswith("torch.") and block.words & GRAD_SWITCHES for block in self.script)

    @cached_property
    def mentions(self) -> dict[str, list[Block]]:
        """For each identifier, the routines and top-level statements that contain it."""
        index: dict[str, list[Block]] = {}
        for block in [*self.script, *(block for _, block in self.routines)]:
            for word in block.words:
                index.setdefault(word, []).append(block)
        return index

    @cached_property
    def binders(self) -> dict[str, list[Block]]:
        """For each identifier, the top-level statements that may bind it."""
        index: dict[str, list[Block]] = {}
        for block in self.source.blocks:
            for word in [block.name] if block.name else block.binds:
                index.setdefault(word, []).append(block)
        return index

    @cached_property
    def star_imports(self) -> list[Block]:
        return [block for block in self.source.blocks if block.kind == "import" and "*" in block.code]

    @cached_property
    def attribute_writers(self) -> dict[str, list[Block]]:
        """For each attribute name, the code outside constructors that assigns it."""
        index: dict[str, list[Block]] = {}
        for block in [*self.script, *(block for _, block in self.routines if block.name != "__init__")]:
            lines = self.source.lines[block.header.index + (block.kind == "def") : block.stop]
            codes = [line.code for line in lines or [block.header]]
            for name in {
                name for code in codes if "=" in code for name in _STORED_ATTRIBUTE.findall(code[:400])
            }:
                index.setdefault(name, []).append(block)
        return index

    @cached_property
    def outer_names(self) -> frozenset[str]:
        """Variables that some function declares `global` or `nonlocal`."""
        code = self.source.code
        declared = _OUTER_NAMES.findall(code) if "global" in code or "nonlocal" in code else []
        return frozenset(re.findall(r"\w+", " ".join(declared)))
