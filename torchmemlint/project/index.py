"""The project as one file sees it: what its imports name, and who uses what it defines."""

from __future__ import annotations

import ast
import os
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Protocol

from torchmemlint.findings import SourceError
from torchmemlint.project.modules import Module, Scope
from torchmemlint.project.trees import last_name
from torchmemlint.project.work import reachable
from torchmemlint.source import imports

# A tree takes about thirty times the memory of its text.
_CHARACTERS_KEPT = 5_000_000
# Of other files, for one check.
MOST_CHARACTERS_READ = 3_000_000
# Factories are looked into only for a class and a method that no more files name.
_FEW_FILES = 20
# A search that would parse more files than this takes the careful answer.
_MANY_FILES = 150
_IMPORT_BY_NAME = {"import_module", "__import__", "spec_from_file_location", "locate", "instantiate"}


class Files(Protocol):
    def read(self, path: str) -> str | None: ...
    def exists(self, path: str) -> bool: ...
    def containing(self, root: imports.Root, word: str) -> tuple[str, ...]: ...


class ModuleCache:
    """Parsed files, kept from one check to the next for as long as their text is the same."""

    def __init__(self) -> None:
        self._modules: OrderedDict[str, Module] = OrderedDict()
        self._characters = 0

    def get(self, path: str, text: str, tree: ast.Module | None = None) -> Module:
        module = self._modules.get(path)
        if module is None or module.text != text:
            fresh = Module(path, text, tree)
            self._characters += len(text) - (len(module.text) if module else 0)
            module = self._modules[path] = fresh
        self._modules.move_to_end(path)
        return module

    def trim(self) -> None:
        while self._characters > _CHARACTERS_KEPT:
            self.forget(next(iter(self._modules)))

    def forget(self, path: str) -> None:
        module = self._modules.pop(path)
        self._characters -= len(module.text)
        module.discard()


class Project:
    """Notes every question that it puts to the disk, so that a cached result can be checked later."""

    def __init__(self, files: Files, modules: ModuleCache, main: Module) -> None:
        self.main = main
        self.read: set[str] = set()
        self.probed: dict[str, bool] = {}
        self.searched: dict[str, tuple[str, ...]] = {}
        self._characters_read = 0
        self._files = files
        self._modules = modules
        # Cached methods would make a cycle, which only a full collection frees.
        self._folders_of: dict[str, list[str]] = {}
        self._loaded: dict[str, Module | None] = {main.path: main}
        self._paths: dict[tuple[str, int, Module], str | None] = {}
        self._packages: dict[tuple[str, int, Module], bool] = {}

    @cached_property
    def root(self) -> imports.Root:
        return imports.project_root(self.main.path, self._exists)

    @property
    def is_exhausted(self) -> bool:
        """From then on, further files are like installed packages."""
        return self._characters_read > MOST_CHARACTERS_READ

    def callers(self, function: Scope) -> Iterator[Scope]:
        """The scopes that may call or hand on `function`. Those in its own file come first."""
        owner = function.parent if function.is_method and function.parent else function
        name = owner.name if function.name == "__init__" else function.name
        for module in self._users(owner, name):
            if module is not function.module and name in module.top.locals - module.top.imported.keys():
                continue
            for scope in module.scopes:
                is_named = name in scope.uses.names and (name != function.name or not function.is_method)
                if scope is not function and (is_named or name in scope.uses.attributes):
                    yield scope

    def _users(self, definition: Scope, word: str) -> Iterator[Module]:
        """The files with `word` that can get at a function or class: by importing it, or from a factory."""
        yield definition.module
        candidates = [path for path in self.containing(word) if path != definition.module.path]
        if not candidates:
            return
        near = self._importers(definition.module.path)
        if definition.is_class and word != definition.name:
            near &= set(self.containing(definition.name))
        yield from filter(None, (self._module(path) for path in candidates if path in near))
        is_rare = (
            definition.is_class and word != definition.name and max(len(near), len(candidates)) <= _FEW_FILES
        )
        factories = near if is_rare else ()
        further = set().union(*(self.containing(_stem(path)) for path in factories)) - near
        for module in filter(None, (self._module(path) for path in candidates if path in further)):
            imported = (each for each in self.imported_by(module) if each is not definition.module)
            if any(definition.name in each.called for each in imported):
                yield module

    def _importers(self, path: str) -> set[str]:
        """The files that name the one at `path`, or a package around it that may hand its names on."""
        found = set(self.containing(_stem(path)))
        while (path := os.path.dirname(path)) and self._exists(package := os.path.join(path, "__init__.py")):
            found.update(self.containing(_stem(package)) if package in found else ())
        return found

    def subclasses(self, cls: Scope) -> Iterator[Scope]:
        """The classes that name it as a base. Those in its own file come first."""
        for module in self._users(cls, cls.name):
            for scope in module.scopes:
                if scope is not cls and cls.name in map(last_name, getattr(scope.node, "bases", ())):
                    yield scope

    def methods(self, name: str) -> Iterator[Scope]:
        for module in self.mentioning(f"def {name}"):
            yield from (scope for scope in module.scopes if scope.is_method and scope.name == name)

    def readers(self, attribute: str, cls: Scope) -> Iterator[Scope]:
        """The scopes that may read that attribute of an instance of `cls`, other than its own methods."""
        for scope in self._around(cls, attribute):
            if attribute in scope.uses.attributes and _mentions_on_other(scope, attribute, cls, ast.Load):
                yield scope

    def is_reset(self, attribute: str, cls: Scope, besides: set[Scope]) -> bool:
        """Whether its user assigns or detaches the attribute, or calls a method that does."""
        if self.is_common(attribute):
            return True
        for scope in self._around(cls, attribute):
            if not scope.children and (attribute, "detach_") in scope.attribute_calls:
                return True
            if attribute in scope.uses.stored_attributes and _mentions_on_other(
                scope, attribute, cls, ast.Store
            ):
                return True
        methods = (each for each in cls.children if each not in besides)
        setters = [each for each in methods if _may_reset(each, attribute)]
        # A model's parts often come from a factory, so their user need not import the class.
        names = {each.name for each in setters} - {"__init__"}
        users = (scope for name in names for scope in self._around(cls, name) if name in scope.uses.called)
        callers = (caller for setter in setters if setter.name in names for caller in self.callers(setter))
        return any(each.name != "__init__" for each in callers) or any(map(_runs_a_step, users))

    def _around(self, cls: Scope, word: str) -> Iterator[Scope]:
        is_alone = cls.module is self.main and self._stands_alone()
        for module in [self.main] if is_alone else self.mentioning(word):
            yield from (scope for scope in module.scopes if scope.parent is not cls)

    def _stands_alone(self) -> bool:
        """The checked file is a script that shares no object with another file."""
        return not any(self.imported_by(self.main)) and not any(self.importers(self.main))

    def in_the_same_program(self, word: str) -> Iterable[Module]:
        """The files with `word`. A script that nothing imports runs only with those that it imports."""
        if self.is_common(_stem(self.main.path)) or any(map(self._imports_main, self.importers(self.main))):
            return self.mentioning(word)
        program = list(islice(reachable([self.main], self.imported_anywhere_by), _MANY_FILES + 1))
        if len(program) > _MANY_FILES or any(each.called & _IMPORT_BY_NAME for each in program):
            return self.mentioning(word)
        return (each for each in program if word in each.text)

    def imported_anywhere_by(self, module: Module) -> list[Module]:
        """Also within its functions."""
        found = (self.imported(name, level, module) for name, level in _names_imported_by(module))
        return list(filter(None, found))

    @cached_property
    def exported_names(self) -> set[str]:
        """The globals that other files may take from this one."""
        if self.main.path.endswith("__init__.py") or self.is_common(_stem(self.main.path)):
            return self.main.top.locals
        names: set[str] = set()
        for module in filter(self._imports_main, self.importers(self.main)):
            if module.top.star_imports:
                return self.main.top.locals
            for scope in module.scopes:
                names |= scope.uses.attributes | {
                    each.name for node in scope.uses.imports for each in node.names
                }
        return names

    def is_common(self, word: str) -> bool:
        return len(self.containing(word)) > _MANY_FILES

    def importers(self, module: Module) -> Iterator[Module]:
        """The other files that name it, and so may import it."""
        return (each for each in self.mentioning(_stem(module.path)) if each not in (module, self.main))

    def _imports_main(self, module: Module) -> bool:
        names = _names_imported_by(module)
        return any(self._path_of(name, level, module) == self.main.path for name, level in names)

    def mentioning(self, word: str) -> Iterator[Module]:
        """This file, and those worth parsing in a search for `word`."""
        yield self.main
        for path in self.containing(word):
            if path != self.main.path and (module := self._module(path)):
                yield module

    def matching(self, word: str, is_wanted: Callable[[str], bool]) -> Iterator[Module | None]:
        """Parses only those other files with `word` whose text is wanted. None is one that fails."""
        for path in self.containing(word):
            if path != self.main.path:
                self.read.add(path)
                text = self._files.read(path)
                if text is None or is_wanted(text):
                    yield self._module(path)

    def containing(self, word: str) -> tuple[str, ...]:
        if word not in self.searched:
            self.searched[word] = self._files.containing(self.root, word)
        return self.searched[word]

    def has_module(self, name: str, level: int, importer: Module) -> bool:
        """A folder is a package even without an `__init__.py`."""
        if (key := (name, level, importer)) not in self._packages:
            folders = self._folders(importer, level)
            self._packages[key] = bool(self._path_of(*key)) or imports.is_folder(name, folders, self._exists)
        return self._packages[key]

    def imported_by(self, module: Module) -> Iterator[Module]:
        """The project's modules that `module` imports at its top."""
        for node in module.top.uses.imports:
            for name, level in _names_in(node):
                if found := self.imported(name, level, module):
                    yield found

    def imported(self, name: str, level: int, importer: Module) -> Module | None:
        path = self._path_of(name, level, importer)
        return self._module(path) if path else None

    def _path_of(self, name: str, level: int, importer: Module) -> str | None:
        if (key := (name, level, importer)) not in self._paths:
            self._paths[key] = imports.find_absolute(name, self._folders(importer, level), self._exists)
        return self._paths[key]

    def _folders(self, importer: Module, level: int) -> list[str]:
        if level:
            return [imports.folder_above(importer.path, level)]
        if (folder := os.path.dirname(importer.path)) not in self._folders_of:
            self._folders_of[folder] = imports.search_folders(importer.path, self._exists)
        return self._folders_of[folder]

    def _module(self, path: str) -> Module | None:
        if path not in self._loaded:
            self._loaded[path] = self._load(path)
        return self._loaded[path]

    def _load(self, path: str) -> Module | None:
        if self.is_exhausted:
            return None
        self.read.add(path)
        text = self._files.read(path)
        self._characters_read += len(text or "")
        try:
            return None if text is None else self._modules.get(path, text)
        except SourceError:
            # It is reported when that file is checked. Here it is like an installed package.
            return None

    def _exists(self, path: str) -> bool:
        if path not in self.probed:
            self.probed[path] = self._files.exists(path)
        return self.probed[path]


def _stem(path: str) -> str:
    """The name by which the file is imported."""
    folder, name = os.path.split(os.path.splitext(path)[0])
    return os.path.basename(folder) if name == "__init__" else name


def _names_imported_by(module: Module) -> Iterator[tuple[str, int]]:
    return (each for scope in module.scopes for node in scope.uses.imports for each in _names_in(node))


def _names_in(node: ast.Import | ast.ImportFrom) -> list[tuple[str, int]]:
    """Each module that the statement may import, with its number of leading dots."""
    base, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
    names = [base, *(f"{base}.{alias.name}".strip(".") for alias in node.names)]
    return [(name, level) for name in names if name or level]


def _runs_a_step(scope: Scope) -> bool:
    return scope.is_method and scope.name == "forward"


def _may_reset(scope: Scope, attribute: str) -> bool:
    names = (call.args[1] for call in scope.uses.calls if last_name(call.func) == "setattr" and call.args[1:])
    is_named = (not isinstance(each, ast.Constant) or each.value == attribute for each in names)
    is_cut = (attribute, "detach_") in scope.attribute_calls
    return attribute in scope.uses.stored_attributes or is_cut or any(is_named)


def _mentions_on_other(scope: Scope, attribute: str, cls: Scope, use: type[ast.AST]) -> bool:
    """`self.attribute` in an unrelated class is another attribute."""
    is_subclass = scope.parent is not None and cls.name in map(
        last_name, getattr(scope.parent.node, "bases", [])
    )
    own = scope.parameters[0].arg if scope.is_method and scope.parameters and not is_subclass else None
    return any(
        isinstance(node, ast.Attribute)
        and node.attr == attribute
        and isinstance(node.ctx, use)
        and getattr(node.value, "id", "") != own
        for node in ast.walk(scope.node)
    )
