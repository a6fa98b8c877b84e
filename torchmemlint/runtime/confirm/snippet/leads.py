"""Which code in a file leads to the site: the functions that call it, by name, and what holds them."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping
from functools import cache
from types import MappingProxyType

from torch import Tensor, nn

from ..plan import Site
from ..syntax import COMPREHENSIONS, FUNCTIONS, LOOPS, contains, last_name, position, root_name

DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
Function = ast.FunctionDef | ast.AsyncFunctionDef
Names = Mapping[str, str]

# `model.train()` and `optimizer.step()` are no calls of the file's own `train` and `step`.
_COMMON_METHODS = frozenset({*dir(nn.Module), *dir(Tensor), *dir(list), *dir(dict), "step"})
_NOWHERE = (0, 0)
_NONE: Names = MappingProxyType({})
_GRAD_OFF = frozenset({"no_grad", "inference_mode"})


@cache
def mentioned(node: ast.AST) -> frozenset[str]:
    """The variables and attributes that the node reads."""
    return frozenset(name for name, _ in _reads(node))


@cache
def _called(node: ast.AST) -> frozenset[str]:
    """The names by which the node may refer to the file's own definitions."""
    return frozenset(name for name, is_own in _reads(node) if is_own or name not in _COMMON_METHODS)


@cache
def _reads(node: ast.AST) -> frozenset[tuple[str, bool]]:
    reads: set[tuple[str, bool]] = set()
    pending = [node]
    while pending:
        part = pending.pop()
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load):
            reads.add((part.id, True))
        elif isinstance(part, ast.stmt) and part is not node:
            reads |= _reads(part)
        else:
            if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Load):
                owner = part.value.func if isinstance(part.value, ast.Call) else part.value
                reads.add((part.attr, getattr(owner, "id", "") in ("self", "cls", "super")))
            pending += ast.iter_child_nodes(part)
    return frozenset(reads)


class Leads:
    def __init__(
        self, path: str, tree: ast.Module, site: Site, inner: Leads | None = None, inherited: Names = _NONE
    ) -> None:
        """If the site is in another file, `inner` is of that, and `inherited` gives our names for its own."""
        self.path = path
        self.tree = tree
        self.site = site
        self.has_site = inner is None
        self.inherited = inherited
        self._place = (site.inner or site.statement) if self.has_site else _NOWHERE
        # Each function that is not inside another, with the classes around it.
        self.classes: dict[Function, tuple[ast.ClassDef, ...]] = dict(_outer_functions(tree, ()))
        kinds = (*LOOPS, *FUNCTIONS, *COMPREHENSIONS, ast.Lambda)
        steps = (node for node in ast.walk(tree) if isinstance(node, kinds) and position(node) == site.step)
        self.step: ast.AST | None = inner.step if inner else next(steps, None)
        self.names: set[str] = set(inherited)
        self._taken = set(inherited)
        makers: set[str] = set()
        for function, owners in inner.classes.items() if inner else ():
            aliases = {alias for alias, name in inherited.items() if owners and owners[0].name == name}
            if aliases and inner and inner.reaches(function):
                makers |= aliases
                self._taken.add(function.name)
        self.names |= self._taken - {"__init__"}
        self._spread(makers)

    def _spread(self, makers: set[str]) -> None:
        kinds = (*DEFINITIONS, ast.Assign, ast.Call)
        nodes = [node for node in ast.walk(self.tree) if isinstance(node, kinds)]
        count = -1
        while count != len(self.names):
            count = len(self.names)
            for node in nodes:
                if isinstance(node, DEFINITIONS) and self.reaches(node):
                    self.names.add(node.name)
                    if isinstance(node, ast.ClassDef) or not makers.isdisjoint(mentioned(node)):
                        makers.add(node.name)
                elif isinstance(node, ast.Assign) and self._gives_a_lead(node, makers):
                    self.names.update(filter(None, map(last_name, node.targets)))
                elif isinstance(node, ast.Call) and self._registers_a_lead(node):
                    self.names.update({root_name(node.func) or "self"} - {"self"})
            self.names -= {"__init__"}

    def _gives_a_lead(self, node: ast.Assign, makers: set[str]) -> bool:
        # With no step of its own, what the site makes is used later: an optimizer, say.
        is_the_site = self.site.step is None and contains(node, self._place)
        return is_the_site or not makers.isdisjoint(mentioned(node.value))

    def _registers_a_lead(self, node: ast.Call) -> bool:
        is_registration = isinstance(node.func, ast.Attribute) and node.func.attr.startswith("register")
        return is_registration and any(map(self.reaches, node.args))

    def holds_site(self, node: ast.AST) -> bool:
        return contains(node, self._place)

    def reaches(self, node: ast.AST) -> bool:
        return self.holds_site(node) or not self.names.isdisjoint(_called(node))

    def is_later_in_scope(self, node: ast.AST) -> bool:
        """Whether the site comes after the node in the same function, or in the top-level code."""
        own = next((function for function in self.classes if self.holds_site(function)), None)
        return self._scope_of(node) is own and position(node) < self._place

    def is_step(self, node: ast.AST) -> bool:
        return self.has_site and position(node) == self.site.step

    def repeats_the_step(self, loop: ast.AST) -> bool:
        return self.is_step(loop) or (self.reaches(loop) and not self._is_in_step(loop))

    def is_on_the_way(self, node: ast.AST) -> bool:
        """It is in the top-level code, or in a function on the way to the site, and in no step."""
        scope = self._scope_of(node)
        return (scope is None or self.reaches(scope)) and not self._is_in_step(node)

    def _is_in_step(self, node: ast.AST) -> bool:
        return self.has_site and self.step is not None and contains(self.step, position(node))

    def _scope_of(self, node: ast.AST) -> Function | None:
        return next((function for function in self.classes if contains(function, position(node))), None)

    def guards(self) -> set[str]:
        """The names in the conditions on the way to the site."""
        branching = (node for node in ast.walk(self.tree) if isinstance(node, ast.If) and self.reaches(node))
        return {name for node in branching for name in mentioned(node.test)}

    def callers(self) -> list[Function]:
        """The function around the step, then those that name it, and so on."""
        place = self.site.step or self.site.statement
        if self.has_site:
            found = [function for function in self.classes if contains(function, place)]
        else:
            found = [function for function in self.classes if self._taken & _called(function)]
        for function in found:
            names = {function.name} - {"__init__"}
            if function.name in ("forward", "__call__", "__init__"):
                names |= {owner.name for owner in self.classes[function]}
            found += [other for other in self.classes if other not in found and names & _called(other)]
        return found

    def is_called_with_grad(self, function: Function) -> bool:
        """False if the file names the function only where gradients are off."""

        def uses(node: ast.AST, grad: bool) -> Iterator[bool]:
            headers = getattr(node, "decorator_list", None) or (
                node.items if isinstance(node, ast.With) else ()
            )
            grad = grad and not any(_GRAD_OFF & mentioned(header) for header in headers)
            if isinstance(node, ast.Name | ast.Attribute) and last_name(node) == function.name:
                yield grad
            for child in ast.iter_child_nodes(node):
                if not isinstance(child, ast.stmt) or function.name in _called(child):
                    yield from uses(child, grad)

        modes = list(uses(self.tree, True))
        return any(modes) or not modes

    def is_built(self, method: Function) -> bool:
        """Whether the file uses the method's class."""
        owners = self.classes[method][:1]
        return any(
            owner.name in _called(node) for owner in owners for node in self.tree.body if node is not owner
        )

    def is_outermost(self, function: Function) -> bool:
        top_level = (node for node in self.tree.body if not isinstance(node, DEFINITIONS))
        others = (node for node in (*self.classes, *top_level) if node is not function)
        return function.name != "__init__" and not any(function.name in _called(node) for node in others)


def _outer_functions(
    node: ast.AST, classes: tuple[ast.ClassDef, ...]
) -> Iterator[tuple[Function, tuple[ast.ClassDef, ...]]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, FUNCTIONS):
            yield child, classes
        elif isinstance(child, ast.stmt | ast.ExceptHandler):
            yield from _outer_functions(
                child, (*classes, child) if isinstance(child, ast.ClassDef) else classes
            )
