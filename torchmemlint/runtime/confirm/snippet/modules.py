"""The user's files as namespaces that define a name only when it is first used."""

from __future__ import annotations
import __future__

import ast
import builtins
import contextlib
import functools
import importlib
import os
import pickle
import sys
import tokenize
import types
from typing import Any

from ..instrument import PROBES, instrument
from ..plan import Site
from .cutting import IMPORTS, bound, flattened
from .leads import DEFINITIONS, Leads
from .rewrite import IMPORTER, RUNTIME, Rewriter, imported
from .runtime import Runtime
from .standin import missing

# Importing these runs nothing of the user's, and calling them reaches nothing outside the process.
_REAL = frozenset(
    {
        *("torch", "numpy", "abc", "array", "bisect", "collections", "contextlib", "copy", "dataclasses"),
        *("datetime", "enum", "fractions", "functools", "gc", "heapq", "io", "itertools", "math", "numbers"),
        *("operator", "random", "re", "statistics", "string", "time", "types", "typing", "weakref"),
        *("ast", "base64", "cmath", "contextvars", "decimal", "difflib", "fnmatch", "graphlib", "hashlib"),
        *("json", "keyword", "shlex", "struct", "textwrap", "unicodedata", "zlib"),
    }
)
_NOT_IMPORTED = (
    "torch.utils.tensorboard",
    "torch.distributed.",
    "torch.onnx",
    "torch._dynamo",
    "torch._inductor",
)
_REPLACED_BUILTINS = ("open", "input", "exit", "quit", "breakpoint", "exec", "eval", "help")
_HELPER_MODULE = "snippet_helper"


def parsed(path: str, site: Site) -> ast.Module | None:
    """With the probes for the site's conditions. A file that has none is parsed once for all sites."""
    return _parsed(path, site if path in site.paths else None)


@functools.cache
def _parsed(path: str, site: Site | None) -> ast.Module | None:
    try:
        with tokenize.open(path) as file:
            tree = ast.parse(file.read(), path)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None
    return instrument(tree, path, [site]) if site else tree


@functools.lru_cache(1024)
def _compiled(statement: ast.stmt, path: str, leads: Leads | None) -> types.CodeType:
    # Pickling copies a tree several times faster than `deepcopy`.
    body = ast.Module([pickle.loads(pickle.dumps(statement))], [])
    Rewriter(leads).generic_visit(body)
    code: types.CodeType = compile(body, path, "exec", __future__.annotations.compiler_flag, True)
    return code


class Project:
    def __init__(self, runtime: Runtime, site: Site, resolver: Any) -> None:
        self._site = site
        self.runtime = runtime
        self._resolver = resolver
        self._namespaces: dict[str, Namespace] = {}
        # `dataclass` looks up the module of its class.
        sys.modules.setdefault(_HELPER_MODULE, types.ModuleType(_HELPER_MODULE))

    def add(self, leads: Leads, is_main: bool) -> Namespace:
        namespace = self._namespaces[leads.path] = Namespace(self, leads.path, leads.tree, leads)
        if is_main:
            namespace.globals["__name__"] = "__main__"
        return namespace

    def close(self) -> None:
        for namespace in self._namespaces.values():
            namespace.globals.clear()
            namespace.clear()

    def module(self, importer: str, name: str, level: int) -> Any:
        """A real module, one of the project's, or None."""
        if not level and name.partition(".")[0] in _REAL:
            with contextlib.suppress(Exception):
                return None if name.startswith(_NOT_IMPORTED) else importlib.import_module(name)
            return None
        resolver, exists = self._resolver, os.path.isfile
        if level:
            path = resolver.find_relative(name, level, importer, exists)
        else:
            path = resolver.find_absolute(name, resolver.search_folders(importer, os.path.exists), exists)
        if path and path not in self._namespaces and (tree := parsed(path, self._site)):
            self._namespaces[path] = Namespace(self, path, tree, None)
        return _Module(self._namespaces[path]) if path in self._namespaces else None

    def value(self, importer: str, name: str, member: str | None, level: int) -> Any:
        module = self.module(importer, name, level)
        if member is None:
            return missing(name) if module is None else module
        with contextlib.suppress(AttributeError):
            return getattr(module, member)
        inner = self.module(importer, f"{name}.{member}" if name else member, level)
        return missing(member) if inner is None else inner


class _Module(types.ModuleType):
    def __init__(self, namespace: Namespace) -> None:
        super().__init__(_HELPER_MODULE)
        self.__namespace = namespace

    def __getattr__(self, name: str) -> Any:
        namespace = self.__namespace
        if name.startswith("__"):
            raise AttributeError(name)
        if namespace.define(name):
            return namespace.globals[name]
        if namespace.path.endswith("__init__.py") and (
            inner := namespace.project.module(namespace.path, name, 1)
        ):
            return inner
        raise AttributeError(name)


class Namespace(dict[str, Any]):
    """Serves as the builtins of a file, which Python asks for every name that the file has not bound."""

    def __init__(self, project: Project, path: str, tree: ast.Module, leads: Leads | None) -> None:
        super().__init__()
        self.project = project
        self.path = path
        self._leads = leads
        self._statements = list(flattened(tree.body))
        self._asked: set[str] = set()
        self[RUNTIME] = project.runtime
        self[PROBES] = lambda _: project.runtime.world.probe
        self[IMPORTER] = functools.partial(project.value, path)
        self["__build_class__"] = builtins.__build_class__
        # C code that imports looks it up here.
        self["__import__"] = builtins.__import__
        self.globals: dict[str, Any] = {"__builtins__": self, "__name__": _HELPER_MODULE, "__file__": path}

    def __missing__(self, name: str) -> Any:
        if not self.define(name):
            if name == "print":
                self[name] = lambda *args, **kwargs: None
            elif hasattr(builtins, name) and name not in _REPLACED_BUILTINS:
                self[name] = getattr(builtins, name)
            elif self.project.runtime.world.probe.is_measuring:
                raise KeyError(name)
            else:
                self[name] = missing(name, is_open_ended=not any(_binds(it, "*") for it in self._statements))
            return self[name]
        return self.globals[name]

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            exec(_compiled(statement, self.path, self._leads), self.globals)

    def define(self, name: str) -> bool:
        """Runs the one top-level statement that binds the name."""
        if name in self.globals or name in self._asked:
            return name in self.globals
        self._asked.add(name)
        with contextlib.suppress(Exception):
            self._define(name)
        return name in self.globals

    def _define(self, name: str) -> None:
        binding = [node for node in self._statements if _binds(node, name)]
        if (leads := self._leads) and leads.has_site:
            # A notebook may define a name again further down.
            binding = [node for node in binding if node.lineno <= leads.site.statement[0]] or binding
        if binding and isinstance(node := binding[-1], IMPORTS):
            self.globals[name] = self.project.value(self.path, *dict(imported(node))[name])
        elif binding:
            self.run(binding[-1:])
        else:
            self._from_star_imports(name)

    def _from_star_imports(self, name: str) -> None:
        for node in reversed(self._statements):
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                module = self.project.module(self.path, node.module or "", node.level)
                if module is not None and hasattr(module, name):
                    self.globals[name] = getattr(module, name)
                    return


def _binds(node: ast.stmt, name: str) -> bool:
    if isinstance(node, DEFINITIONS):
        return node.name == name
    if isinstance(node, IMPORTS):
        return name in dict(imported(node))
    return isinstance(node, ast.Assign | ast.AnnAssign) and name in bound(node)
