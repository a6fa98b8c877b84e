"""Where a file binds and reads each variable, and whether code elsewhere can do so too."""

from __future__ import annotations

import ast
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from torchmemlint.project.index import Project
from torchmemlint.project.modules import Module
from torchmemlint.project.trees import Comprehension, parents_in
from torchmemlint.project.work import meter, spend, walk
from torchmemlint.rules.safety import lists

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# For all the fixes of a file. A fix that has not been proved by then is unsafe.
_WORK_OF_PROOFS = 2_000_000
_OPERATORS = re.compile(r"__r?(add|sub|mul|truediv|pow|matmul|lt|le|gt|ge|eq|ne)__")


@dataclass(eq=False)
class Variable:
    name: str
    scope: ast.AST
    bindings: list[ast.AST] = field(default_factory=list)
    # The target of `+=` is among these, and among the bindings.
    reads: list[ast.Name] = field(default_factory=list)


class Sight:
    """Of the project's main file. Nothing is worked out until a fix asks."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self.module = project.main
        self._work_ends_at = meter.done + _WORK_OF_PROOFS

    @property
    def work_left(self) -> int:
        return self._work_ends_at - meter.done

    @cached_property
    def parents(self) -> dict[ast.AST, ast.AST]:
        return parents_in(self.module.tree)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            spend()
            node = self.parents[node]
            yield node

    def scope_of(self, node: ast.AST) -> ast.AST:
        """The function, class or module whose code evaluates or binds `node`."""
        child = node
        for parent in self.ancestors(node):
            if isinstance(parent, Function | ast.ClassDef):
                body = parent.body if isinstance(parent.body, list) else [parent.body]
                if isinstance(node, ast.arg) or child in body:
                    return parent
            child = parent
        return self.module.tree

    def variable(self, node: ast.AST) -> Variable | None:
        """What a name or a definition stands for, if every binding and every read of it is in this file."""
        spend()
        variable = self._variables.get(node)
        if variable is None or isinstance(self.scope_of(node), ast.ClassDef):
            return None
        if variable.scope is self.module.tree and self._is_exported(variable.name):
            return None
        return variable

    def qualified(self, node: ast.AST) -> str:
        """`torch.nn.Linear` or `len`, if it surely means that. Otherwise an empty string."""
        name = self._imported_as(node)
        parts = name.split(".")
        is_replaced = any(".".join(parts[: end + 1]) in self._patched for end in range(len(parts)))
        return "" if is_replaced else name

    def has_torch(self, node: ast.stmt | ast.expr) -> bool:
        """Code that a fix adds at `node` can use the name `torch`."""
        spend(len(self.parents))
        bindings = [each for each in self.parents if _bound_by(each) == "torch"]
        is_package = all(self._meaning(each) == "torch" for each in bindings)
        scopes = [self.scope_of(each) for each in bindings]
        if not is_package or any(each is not self.module.tree for each in scopes):
            return False
        imports = {self.parents[each] for each in bindings}
        return any(each in imports for each in self.module.tree.body if each.lineno < node.lineno)

    def is_quoted(self, node: ast.AST) -> bool:
        """An f-string can print its own text, which a fix would change."""
        return any(isinstance(each, ast.FormattedValue) for each in self.ancestors(node))

    def definition(self, node: ast.AST) -> ast.AST | None:
        """The one statement that binds a name."""
        variable = self.variable(node)
        return variable.bindings[0] if variable and len(variable.bindings) == 1 else None

    def calls_of(self, definition: ast.AST) -> list[ast.Call]:
        """Every call of a function or class. There are none if it is used in any other way."""
        variable = self.variable(definition)
        if variable is None or len(variable.bindings) > 1:
            return []
        calls = []
        for read in variable.reads:
            match self.parents[read]:
                case ast.Call() as call if call.func is read:
                    calls.append(call)
                case ast.Call(func=ast.Name(id="super")):
                    pass
                case _:
                    return []
        return calls

    @cached_property
    def stored_attributes(self) -> dict[str, list[ast.Attribute]]:
        stores = defaultdict(list)
        for node in self.parents:
            if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
                stores[node.attr].append(node)
        return dict(stores)

    @cached_property
    def is_clear(self) -> bool:
        """The file's names mean what its text says, and only its text uses them."""
        if self.module.top.star_imports:
            return False
        for node in self.parents:
            match node:
                case ast.Name() | ast.Attribute() if self._imported_as(node) in lists.REFLECTION:
                    return False
                case ast.alias(name=name) | ast.ImportFrom(module=name) if name in lists.REFLECTION:
                    return False
                case ast.Name(id="vars") if not getattr(self.parents[node], "args", None):
                    return False
                case ast.Call(func=ast.Name(id="setattr"), args=[owner, *_]) if self._imported_as(owner):
                    return False
        if any(name.startswith(("torch.Tensor.", "torch.nn.")) for name in self._patched):
            return False
        return not any(map(_reflects, self._neighbours)) and not self._project.is_exhausted

    @cached_property
    def overloads_operators(self) -> bool:
        return any(_OPERATORS.fullmatch(scope.name) for module in self._neighbours for scope in module.scopes)

    @cached_property
    def _neighbours(self) -> list[Module]:
        return [self.module, *self._project.imported_by(self.module)]

    @cached_property
    def _patched(self) -> set[str]:
        stores = (each for stores in self.stored_attributes.values() for each in stores)
        return set(filter(None, map(self._imported_as, stores)))

    def _imported_as(self, node: ast.AST) -> str:
        if isinstance(node, ast.Attribute):
            owner = self._imported_as(node.value)
            return owner and f"{owner}.{node.attr}"
        if not isinstance(node, ast.Name):
            return ""
        # A variable may be assigned thousands of times, so the first binding that is no import ends this.
        meanings = map(self._meaning, self._variables[node].bindings)
        first = next(meanings, node.id)
        return first if first and all(each == first for each in meanings) else ""

    def _meaning(self, binding: ast.AST) -> str:
        match binding, self.parents[binding]:
            case ast.alias(name=name, asname=alias), ast.Import():
                return name if alias else name.partition(".")[0]
            case ast.alias(name=name), ast.ImportFrom(module=module, level=0):
                return f"{module}.{name}"
        return ""

    @cached_property
    def _variables(self) -> dict[ast.AST, Variable]:
        bindings = {node: name for node in self.parents if (name := _bound_by(node))}
        reads = [node for node in self.parents if isinstance(node, ast.Name) and self._is_read(node)]
        declared: dict[tuple[ast.AST, str], ast.AST] = {}
        for node in self.parents:
            if isinstance(node, ast.Global | ast.Nonlocal):
                declared.update({(self.scope_of(node), name): node for name in node.names})
        local = {
            (self._comprehension_of(node, name) or self.scope_of(node), name)
            for node, name in bindings.items()
        } - declared.keys()

        def owner(node: ast.AST, name: str) -> ast.AST:
            while node is not self.module.tree:
                node = self._comprehension_of(node, name) or self.scope_of(node)
                if isinstance(node, ast.ClassDef):
                    continue
                if isinstance(declared.get((node, name)), ast.Global):
                    return self.module.tree
                if (node, name) in local:
                    break
            return node

        known: dict[tuple[ast.AST, str], Variable] = {}
        found: dict[ast.AST, Variable] = {}
        for node, name in (bindings | {each: each.id for each in reads}).items():
            scope = self.scope_of(node)
            is_class_attribute = node in bindings and isinstance(scope, ast.ClassDef)
            if not is_class_attribute or (scope, name) in declared:
                scope = owner(node, name)
            found[node] = known.setdefault((scope, name), Variable(name, scope))
        for node in bindings:
            found[node].bindings.append(node)
        for read in reads:
            found[read].reads.append(read)
        return found

    def _is_read(self, name: ast.Name) -> bool:
        return isinstance(name.ctx, ast.Load) or isinstance(self.parents[name], ast.AugAssign)

    def _comprehension_of(self, node: ast.AST, name: str) -> ast.AST | None:
        """The comprehension whose own variable `name` is at `node`."""
        below = {node}
        for parent in self.ancestors(node):
            if isinstance(parent, ast.stmt | ast.Lambda):
                break
            if isinstance(parent, Comprehension) and parent.generators[0].iter not in below:
                targets = (each for loop in parent.generators for each in walk(loop.target))
                if name in map(_bound_by, targets):
                    return parent
            below.add(parent)
        return None

    def _is_exported(self, name: str) -> bool:
        return self._exported is None or name in self._exported

    @cached_property
    def _exported(self) -> set[str] | None:
        """The globals that other code takes by name. None if it may take any."""
        project = self._project
        stem, _ = os.path.splitext(os.path.basename(self.module.path))
        # A name with a byte that is no text cannot be searched for.
        if not stem.isprintable():
            return None
        # A package's users may not be on the disk.
        if project.has_module("__init__", 1, self.module):
            return None
        if self._has_importer_beside():
            return None
        names: set[str] = set()
        for module in [self.module, *project.matching(stem, lambda text: _may_import(text, stem))]:
            taken = None if module is None else _taken_by(module, stem)
            if taken is None:
                return None
            names |= taken
        return names

    def _has_importer_beside(self) -> bool:
        """A file in its folder imports by a string, which may be computed."""
        folder = os.path.dirname(self.module.path)
        for word in sorted(lists.IMPORTERS - {"exec"}):
            paths = self._project.containing(word)
            if any(os.path.dirname(each) == folder for each in paths):
                return True
        return False


def _taken_by(module: Module, stem: str) -> set[str] | None:
    """The names that it imports from a file called `stem`. None if it may take any."""
    names: set[str] = set()
    for scope in module.scopes:
        if scope.uses.called & lists.IMPORTERS:
            return None
        for node in scope.uses.imports:
            source, taken = getattr(node, "module", None) or "", {each.name for each in node.names}
            # `from train import train` takes a function, and not the file.
            if source != stem and any(stem in each.split(".") for each in taken):
                return None
            if stem in source.split("."):
                names |= taken
    return None if "*" in names or (names and _reflects(module)) else names


def _bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(ctx=ast.Store() | ast.Del()):
            return node.id
        case ast.arg():
            return node.arg
        case ast.alias():
            return node.asname or node.name.partition(".")[0]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return node.name
        case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
            return node.name
        case ast.MatchMapping():
            return node.rest
    return None


def _may_import(text: str, stem: str) -> bool:
    """An import statement has the name, or a string has it in a file that imports by strings."""
    name = re.escape(stem)
    if re.search(rf"(?m)(?:^|[;:])\s*(?:from|import)\b(?:\\\n|[^\n(])*(?:\([^)]*)?\b{name}\b", text):
        return True
    return bool(re.search(rf"\b{name}(?:\.py)?[\"']", text)) and any(
        f"{each}(" in text for each in lists.IMPORTERS
    )


def _reflects(module: Module) -> bool:
    """It may get at other files' variables, or hook into all of torch. A word in a string counts too."""
    return bool(lists.REFLECTION_ACROSS_FILES.search(module.text))
