"""The expressions that may have made a value, on any path and in any round."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import wraps
from typing import Any, NamedTuple, TypeVar, cast

from torchmemlint.project.work import spend, walk
from torchmemlint.rules.safety import lists
from torchmemlint.rules.safety.lists import Harmless
from torchmemlint.rules.safety.sight import Sight

# Proofs in the fixtures take a few hundred at most. One that takes far more is given up.
_MOST_STEPS = 20_000
_WORK_OF_A_STEP = 5
# Data is seldom nested deeper than a list of tuples of dicts. A container that holds itself has no end.
DEEPEST = 6


class Item(Enum):
    # What iterating gives.
    EACH = auto()
    # What a key that is no constant gives.
    ANY = auto()


@dataclass(frozen=True)
class Field:
    name: str


# The way from a container to a value in it.
Path = tuple[Item | Field | int | str, ...]


class Origin(NamedTuple):
    """The value is at `path` in what `node` gives. Where the trace is lost, it is of no known kind."""

    node: ast.AST
    path: Path = ()


Claim = TypeVar("Claim", bound=Callable[..., bool])


def claim(method: Claim) -> Claim:
    """A claim may rest on itself, as one about `total = total + x` does. So never act on its negation."""

    @wraps(method)
    def checked(self: Origins, *arguments: Any) -> bool:
        key = (method, *arguments)
        if key in self.claims:
            return True
        if not self.take_step():
            return False
        earlier = len(self.claims)
        self.claims[key] = None
        if method(self, *arguments):
            return True
        # What was shown since may rest on it.
        while len(self.claims) > earlier:
            self.claims.popitem()
        return False

    return cast(Claim, checked)


class Origins(ABC):
    def __init__(self, sight: Sight) -> None:
        self.sight = sight
        self.claims: dict[Hashable, None] = {}
        self._steps = 0

    @abstractmethod
    def is_harmless(self, node: ast.AST, uses: Harmless, path: Path, /) -> bool:
        """Whether every use of the value at `path` in what `node` gives is on the list."""

    def take_step(self) -> bool:
        spend(_WORK_OF_A_STEP)
        self._steps += 1
        return self._steps <= _MOST_STEPS

    def origins(self, node: ast.AST, path: Path = (), items: Harmless = lists.SAME_ITEMS) -> list[Origin]:
        """`items` has what may be done with the containers that the value is taken from."""
        found, seen, pending = [], set(), [Origin(node, path)]
        while pending:
            origin = pending.pop()
            if origin in seen:
                continue
            seen.add(origin)
            if len(origin.path) > DEEPEST or not self.take_step():
                return [Origin(self.sight.module.tree)]
            sources = self._sources(*origin, items)
            if sources is None:
                found.append(origin)
            else:
                pending += sources
        return found or [Origin(self.sight.module.tree)]

    def _sources(self, node: ast.AST, path: Path, items: Harmless) -> list[Origin] | None:
        match node:
            case ast.Name():
                return self._bound_to(node, path)
            case ast.IfExp():
                return [Origin(node.body, path), Origin(node.orelse, path)]
            case ast.Subscript(slice=ast.Slice() | ast.Tuple()):
                return None
            case ast.Subscript():
                return [Origin(node.value, (key_of(node.slice), *path))]
            case ast.Attribute():
                return self._stored_in(node, path)
            case ast.Call():
                return self._returned_by(node, path)
            case ast.Tuple() if path:
                return _items_of(node, path)
            case ast.List() | ast.ListComp() | ast.Dict() if path and self.is_harmless(node, items, ()):
                return _items_of(node, path)
        return None

    def _bound_to(self, name: ast.Name, path: Path) -> list[Origin] | None:
        variable = self.sight.variable(name)
        if variable is None or not variable.bindings:
            return None
        return [each for binding in variable.bindings for each in self._given_to(binding, path)]

    def _given_to(self, target: ast.AST, path: Path) -> Iterator[Origin]:
        parent = self.sight.parents[target]
        match parent:
            case ast.arguments() if isinstance(target, ast.arg):
                yield from (Origin(each, path) for each in self._arguments_for(target))
            case ast.Tuple() | ast.List() if not has_star(parent.elts):
                yield from self._given_to(parent, (parent.elts.index(cast(ast.expr, target)), *path))
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                yield Origin(value, path)
            case ast.For() | ast.comprehension() if target is parent.target:
                yield Origin(parent.iter, (Item.EACH, *path))
            case ast.AugAssign():
                yield Origin(parent, path)
            case ast.Delete():
                pass
            case _:
                yield Origin(self.sight.module.tree)

    def _arguments_for(self, parameter: ast.arg) -> list[ast.AST]:
        function = self.sight.scope_of(parameter)
        owner = self.sight.parents[function]
        if not isinstance(function, ast.FunctionDef):
            return [parameter]
        if isinstance(owner, ast.ClassDef):
            is_self = function.args.args[:1] == [parameter] and self.is_plain_class(owner)
            return [*self.sight.calls_of(owner)] if is_self else [parameter]
        defaults = dict(zip(function.args.args[::-1], function.args.defaults[::-1], strict=False))
        given = [defaults | (arguments_of(call, function) or {}) for call in self.calls_of(function)]
        return [each.get(parameter, parameter) for each in given] or [parameter]

    def _returned_by(self, call: ast.Call, path: Path) -> list[Origin] | None:
        if function := self.function(call.func):
            if not isinstance(function.body[-1], ast.Return):
                return None
            return [Origin(each.value or each, path) for each in self.returns_of(function)]
        if not call.args or has_star(call.args):
            return None
        match self.sight.qualified(call.func), path:
            case "enumerate", (Item.EACH, 1, *rest):
                return [Origin(call.args[0], (Item.EACH, *rest))]
            case "zip", (Item.EACH, int(position), *rest) if position < len(call.args):
                return [Origin(call.args[position], (Item.EACH, *rest))]
            case name, (Item.EACH, *_) if name in lists.PROGRESS_BARS:
                return [Origin(call.args[0], path)]
        return None

    def _stored_in(self, attribute: ast.Attribute, path: Path) -> list[Origin] | None:
        stores = self.sight.stored_attributes.get(attribute.attr)
        classes = self.classes_of(attribute.value) if stores else []
        if not stores or not classes or any(method_of(each, attribute.attr) for each in classes):
            return None
        return [each for store in stores for each in self._given_to(store, path)]

    def classes_of(self, node: ast.AST) -> list[ast.ClassDef]:
        """The value's classes, if they are plain and only this file can change its attributes."""
        classes = []
        for made, path in self.built(node):
            cls = self.class_of(made)
            if path or cls is None:
                return []
            if not self.is_harmless(made, lists.SAME_LAYERS if cls.bases else lists.SAME_FIELDS, ()):
                return []
            classes.append(cls)
        return classes

    def built(self, node: ast.AST, path: Path = ()) -> list[Origin]:
        """Its origins, seen through the methods with which a module gives itself back."""
        found, seen, pending = [], set(), self.origins(node, path)
        while pending:
            origin = pending.pop()
            if origin in seen:
                continue
            seen.add(origin)
            match origin.node:
                case ast.Call(func=ast.Attribute(value=receiver, attr=name)) if (
                    f".{name}()" in lists.MOVES | lists.MODES and len(origin.path) <= DEEPEST
                ):
                    pending += self.origins(receiver, origin.path)
                case _:
                    found.append(origin)
        return found or [Origin(self.sight.module.tree)]

    def class_of(self, node: ast.AST) -> ast.ClassDef | None:
        """The plain class that `node` calls."""
        cls = self.sight.definition(node.func) if isinstance(node, ast.Call) else None
        return cls if isinstance(cls, ast.ClassDef) and self.is_plain_class(cls) else None

    def is_plain_class(self, cls: ast.ClassDef) -> bool:
        """It has only ordinary methods, no subclass, and no base but `nn.Module`."""
        bases = [self.sight.qualified(each) for each in cls.bases]
        if cls.decorator_list or cls.keywords or bases not in ([], ["torch.nn.Module"]):
            return False
        for node in walk(cls):
            match node:
                # It would use `self` without naming it.
                case ast.Attribute(value=ast.Call(func=ast.Name(id="super"))) if node.attr != "__init__":
                    return False
        return all(map(_is_plain_member, cls.body)) and bool(self.sight.calls_of(cls))

    def function(self, node: ast.AST) -> ast.FunctionDef | None:
        """The function of this file that a name means, if calling it does no more than run its body."""
        function = self.sight.definition(node)
        if not isinstance(function, ast.FunctionDef):
            return None
        decorators = (getattr(each, "func", each) for each in function.decorator_list)
        if any(self.sight.qualified(each) not in lists.GRAD_MODES for each in decorators):
            return None
        return None if _yields(function) else function

    def calls_of(self, function: ast.AST) -> list[ast.Call]:
        if not (isinstance(function, ast.FunctionDef) and self.function(function)):
            return []
        calls = self.sight.calls_of(function)
        return calls if all(arguments_of(each, function) is not None for each in calls) else []

    def returns_of(self, function: ast.FunctionDef) -> list[ast.Return]:
        returns = (each for each in walk(function) if isinstance(each, ast.Return))
        return [each for each in returns if self.sight.scope_of(each) is function]


def key_of(index: ast.AST | None) -> Item | int | str:
    match index:
        case ast.Constant(value=int(key) | str(key)):
            return key
    return Item.ANY


def has_star(nodes: list[ast.expr]) -> bool:
    return any(isinstance(each, ast.Starred) for each in nodes)


def method_of(cls: ast.ClassDef, name: str) -> ast.FunctionDef | None:
    methods = [each for each in cls.body if isinstance(each, ast.FunctionDef) and each.name == name]
    return methods[-1] if methods else None


def arguments_of(call: ast.Call, function: ast.FunctionDef, bound: int = 0) -> dict[ast.arg, ast.expr] | None:
    """By parameter, if each argument has a parameter of its own. `bound` parameters have theirs already."""
    parameters = function.args.args[bound:]
    named: dict[str | None, ast.arg] = {each.arg: each for each in parameters}
    if function.args.posonlyargs or has_star(call.args) or len(call.args) > len(parameters):
        return None
    if any(each.arg not in named for each in call.keywords):
        return None
    given = dict(zip(parameters, call.args, strict=False))
    return given | {named[each.arg]: each.value for each in call.keywords}


def _items_of(node: ast.Tuple | ast.List | ast.ListComp | ast.Dict, path: Path) -> list[Origin] | None:
    step, rest = path[0], path[1:]
    match node:
        case ast.ListComp():
            return [Origin(node.elt, rest)]
        case ast.Dict():
            # Iterating and unpacking give the keys.
            if None in node.keys or not (isinstance(step, str) or step is Item.ANY):
                return None
            pairs = zip(map(key_of, node.keys), node.values, strict=True)
            return [Origin(value, rest) for key, value in pairs if Item.ANY in (key, step) or key == step]
    if has_star(node.elts):
        return None
    return [
        Origin(each, rest) for each in (node.elts[step : step + 1] if isinstance(step, int) else node.elts)
    ]


def _yields(function: ast.FunctionDef) -> bool:
    return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in walk(function))


def _is_plain_member(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Constant()):
            return True
        case ast.FunctionDef(name=name, decorator_list=[], args=ast.arguments(posonlyargs=[], args=[_, *_])):
            is_special = (
                name.startswith("_") or f".{name}()" in lists.SAME_LAYERS.ends | lists.SAME_LAYERS.passes
            )
            return (name == "__init__" or not is_special) and not _yields(statement)
    return False
