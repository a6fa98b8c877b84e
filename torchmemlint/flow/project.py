"""The project's modules, read on demand, with a record of what each result depended on."""

from __future__ import annotations

import sys
from collections import OrderedDict
from typing import Protocol

from torchmemlint.findings import SourceError
from torchmemlint.flow.python_module import Module
from torchmemlint.knowledge.frameworks import DESCRIBED_PACKAGES
from torchmemlint.source import imports
from torchmemlint.syntax.validity import read_source

_MEMO_CHARACTERS = 2_500_000
_IMPORT_HOPS = 3
# The tables describe torch and its frameworks better than a checkout of their source would.
_NEVER_FOLLOWED = sys.stdlib_module_names | frozenset(DESCRIBED_PACKAGES)


class Files(Protocol):
    def read(self, path: str) -> str | None: ...

    def exists(self, path: str) -> bool: ...


class ModuleMemo:
    """Modules that were read lately. One is reused only while its text is unchanged."""

    def __init__(self) -> None:
        self._modules: OrderedDict[str, Module] = OrderedDict()
        self._characters = 0

    def get(self, path: str, text: str) -> Module:
        module = self._modules.pop(path, None)
        self._characters -= len(module.source.text) if module else 0
        if module is None or module.source.text != text:
            if module:
                module.source.discard()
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
        # Files in one folder mean the same module by the same import.
        asked: set[tuple[str, int, str]] = set()
        for _ in range(_IMPORT_HOPS):
            importers, frontier = frontier, []
            for importer in importers:
                for level, name in importer.imported:
                    if (importer.folder, level, name) in asked:
                        continue
                    asked.add((importer.folder, level, name))
                    module = self.find(importer, name, level)
                    if module and module not in seen:
                        if module.uses_torch:
                            return True
                        seen.add(module)
                        frontier.append(module)
        return False

    def _find_absolute(self, importer: Module, name: str) -> str | None:
        if name.partition(".")[0] in _NEVER_FOLLOWED:
            return None
        if importer.folder not in self._folders:
            self._folders[importer.folder] = imports.search_folders(importer.path, self._exists)
        path = imports.find_absolute(name, self._folders[importer.folder], self._exists)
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
