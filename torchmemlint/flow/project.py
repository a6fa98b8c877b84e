"""The project's modules, read on demand, with a record of what each result depended on."""

from __future__ import annotations

import re
from collections import OrderedDict
from functools import cached_property
from typing import Protocol

from torchmemlint.findings import SourceError
from torchmemlint.knowledge.conventions import GRAD_SWITCHES, RIVAL_PACKAGES, TORCH_PACKAGES
from torchmemlint.knowledge.frameworks import DESCRIBED_PACKAGES
from torchmemlint.source import imports
from torchmemlint.syntax.outline import Block, Source
from torchmemlint.syntax.validity import read_source

_MEMO_CHARACTERS = 2_500_000
_IMPORT_HOPS = 3
_TABLE_LINES = 20
_IMPORT = re.compile(r"\n[ \t]*(?:from[ \t]+(\.*)([\w.]*)[ \t]+import\b|import[ \t]+([\w., \t]+))")
_TORCH_CALL = re.compile(r"\.(?:backward|cuda|register_forward_hook|register_forward_pre_hook)\(")
_STORED_ATTRIBUTE = re.compile(r"\.(\w+)\s*(?:[-+*/]?=(?!=)|,(?=[\w\s.,()]*[^=!<>(\w]=[^=]))")
_TABLE = re.compile(r"(\w+)\s*(?::[^=]*)?=\s*(?:[\[{]|dict\(|\w+\(\{)")
_OUTER_NAMES = re.compile(r"^[ \t]*(?:global|nonlocal)\b(.*)", re.M)


class Files(Protocol):
    def read(self, path: str) -> str | None: ...

    def exists(self, path: str) -> bool: ...


class Module:
    """One file, with summaries that are cheap to take from its text."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.path = source.path

    @cached_property
    def imported(self) -> list[tuple[int, str]]:
        """The level and name of each module that it imports."""
        found = []
        for dots, name, several in _IMPORT.findall("\n" + self.source.code):
            names = [part.split()[0] for part in several.split(",") if part.strip()] if several else [name]
            found += [(len(dots), name) for name in names]
        return found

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


class ModuleMemo:
    """Modules that were read lately. One is reused only while its text is unchanged."""

    def __init__(self) -> None:
        self._modules: OrderedDict[str, Module] = OrderedDict()
        self._characters = 0

    def get(self, path: str, text: str) -> Module:
        module = self._modules.pop(path, None)
        self._characters -= len(module.source.text) if module else 0
        if module is None or module.source.text != text:
            module = Module(read_source(path, text))
        self._modules[path] = module
        self._characters += len(text)
        return module

    def trim(self) -> None:
        """Forget the least recently used modules. No check may be under way."""
        while self._characters > _MEMO_CHARACTERS:
            source = self._modules.popitem(last=False)[1].source
            self._characters -= len(source.text)
            source.discard()


class Project:
    """The view of other files that the check of one module has."""

    def __init__(self, files: Files, memo: ModuleMemo, main: Module) -> None:
        self.main = main
        self.probed: dict[str, bool] = {}
        self._files = files
        self._memo = memo
        self._modules: dict[str, Module | None] = {main.path: main}
        self._folders: dict[str, list[str]] = {}
        self._found: dict[tuple[Module, str, int], Module | None] = {}

    @property
    def read(self) -> frozenset[str]:
        return frozenset(self._modules) - {self.main.path}

    def find(self, importer: Module, name: str, level: int = 0) -> Module | None:
        if (importer, name, level) not in self._found:
            if level:
                path = imports.find_relative(name, level, importer.path, self._exists)
            else:
                path = self._find_absolute(importer, name)
            self._found[importer, name, level] = self._load(path) if path else None
        return self._found[importer, name, level]

    def reaches_torch(self) -> bool:
        """Whether the main module uses torch, itself or through the project's modules that it imports."""
        if self.main.uses_torch or self.main.uses_rival:
            return self.main.uses_torch
        seen, frontier = {self.main}, [self.main]
        for _ in range(_IMPORT_HOPS):
            importers, frontier = frontier, []
            for importer in importers:
                for level, name in importer.imported:
                    module = self.find(importer, name, level)
                    if module and module not in seen:
                        if module.uses_torch:
                            return True
                        seen.add(module)
                        frontier.append(module)
        return False

    def _find_absolute(self, importer: Module, name: str) -> str | None:
        # The tables describe these better than a checkout of their source would.
        if name.partition(".")[0] in DESCRIBED_PACKAGES:
            return None
        if importer.path not in self._folders:
            self._folders[importer.path] = imports.search_folders(importer.path, self._exists)
        path = imports.find_absolute(name, self._folders[importer.path], self._exists)
        if path is None and importer is not self.main:
            return self._find_absolute(self.main, name)
        return None if path == importer.path and not path.endswith("__init__.py") else path

    def _exists(self, path: str) -> bool:
        if path not in self.probed:
            self.probed[path] = self._files.exists(path)
        return self.probed[path]

    def _load(self, path: str) -> Module | None:
        if path not in self._modules:
            text = self._files.read(path)
            try:
                self._modules[path] = None if text is None else self._memo.get(path, text)
            except SourceError:
                self._modules[path] = None
        return self._modules[path]
