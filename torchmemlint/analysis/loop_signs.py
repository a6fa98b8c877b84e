"""Tells from the index whether a function's loops can be loops of steps."""

from __future__ import annotations

import ast
import builtins
import io

from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.knowledge.conventions import LOADER, REPORTING_METHODS
from torchmemlint.knowledge.libraries import BACKWARD_METHODS
from torchmemlint.knowledge.library import words
from torchmemlint.knowledge.python import DATA_PACKAGES, PASSES_ITEMS
from torchmemlint.knowledge.torch_operations import OPERATIONS, TELLING_METHODS, Effect
from torchmemlint.project.modules import Scope
from torchmemlint.project.trees import dotted, iterables, last_name, root_name
from torchmemlint.project.uses import uses_of
from torchmemlint.project.work import COPIES_IN_A_UNIT, spend

_UPDATES = {*BACKWARD_METHODS, "grad", "step"}
_COLLECTORS = words("list tuple sum dict sorted deque extend zip")
_JOINS = {name for name, effect in OPERATIONS.items() if effect is Effect.JOINS} - {"stack"}
_OF_PLAIN_TYPES = {name for kind in (str, list, dict, set, int, io.TextIOWrapper) for name in dir(kind)}
_HARMLESS_METHODS = (_OF_PLAIN_TYPES - {"encode", "decode", "update", "translate"}).union(
    REPORTING_METHODS, TELLING_METHODS, layers.MODULE_METHODS, words("cuda numpy state_dict")
)


def may_have_steps(scope: Scope) -> bool:
    uses = scope.uses
    if scope.name == "__init__":
        return bool(uses.loops) and _goes_through_a_loader(scope)
    if uses.called & _COLLECTORS and any(_drains_steps(scope, call) for call in uses.calls):
        return True
    if not uses.loops:
        return False
    if _goes_through_a_loader(scope):
        return True
    spans = [(getattr(loop, "lineno", 0), getattr(loop, "end_lineno", 0)) for loop in uses.loops]
    lines = {line for first, last in spans for line in range(first, last + 1)}
    calls = [call for call in uses.calls if call.lineno in lines]
    if is_of_a_module(scope):
        # Its other loops go through layers or positions.
        return any(_updates(scope, call, {scope}) for call in calls)
    sums_weights = uses.updates and bool(uses.called & layers.WEIGHT_METHODS)
    return (
        sums_weights
        or _moves_the_same(scope, calls)
        or any(last_name(call.func) in _JOINS or _may_run_a_model(scope, call, {scope}) for call in calls)
    )


def may_take_batches(scope: Scope) -> bool:
    """It goes through something that it is handed, and passes the items to something else that it is."""
    given = {each.arg for each in scope.parameters}
    for loop in scope.uses.loops:
        sources = uses_of(iterables(loop))
        if not sources.names & given or sources.called - PASSES_ITEMS - {"enumerate"}:
            continue
        inside = scope.module.uses_in(loop)
        for call in inside.calls:
            names = uses_of(call.args).names
            if names & inside.bound and given & {*names, root_name(call.func)}:
                return _may_run_a_model(scope, call, {scope}) or may_have_steps(scope)
    return False


def _drains_steps(scope: Scope, call: ast.Call) -> bool:
    """As `list(losses_of(model, loader))` does."""
    source = call.args[0] if call.args and last_name(call.func) in _COLLECTORS else None
    source = source.value if isinstance(source, ast.Starred) else source
    while isinstance(source, ast.Call) and last_name(source.func) == "enumerate" and source.args:
        source = source.args[0]
    if not isinstance(source, ast.Call) or not source.args:
        return False
    if last_name(source.func) == "map":
        return any(map(LOADER.means, map(last_name, source.args)))
    if known := _definitions(scope, source.func):
        return any(each.uses.yields and each.uses.loops for each in known)
    is_imported = root_name(source.func) in scope.module.top.imported
    return is_imported and len(source.args) > 1 and _may_run_a_model(scope, source, {scope})


def _moves_the_same(scope: Scope, calls: list[ast.Call]) -> bool:
    moved = {
        dotted(getattr(call.func, "value", call)) for call in calls if last_name(call.func) in ("to", "cuda")
    }
    moved &= scope.locals
    return bool(moved and moved.difference(*(scope.module.uses_in(loop).bound for loop in scope.uses.loops)))


def _goes_through_a_loader(scope: Scope) -> bool:
    """A name shows one, or an annotation, or the method or the script that builds it."""
    uses = scope.uses
    wrapped = [each for call in uses.calls if last_name(call.func) in PASSES_ITEMS for each in call.args]
    iterated = uses_of([*(each for loop in uses.loops for each in iterables(loop)), *wrapped])
    names = iterated.names | iterated.attributes
    if "DataLoader" in names | uses.called or any(map(LOADER.means, names)):
        return True
    if any(each.annotation and last_name(each.annotation) == "DataLoader" for each in scope.parameters):
        return True
    builders = [scope.module.top, *(scope.parent.children if scope.is_method and scope.parent else ())]
    built = (
        each.uses.stored_attributes if each.parent else each.locals
        for each in builders
        if "DataLoader" in each.uses.called
    )
    return any(names & each for each in built)


def is_of_a_module(scope: Scope) -> bool:
    bases = getattr(scope.parent.node, "bases", ()) if scope.parent else ()
    return any(last_name(base) == "Module" for base in bases)


def _definitions(scope: Scope, function: ast.expr) -> list[Scope]:
    """The functions of this file that a call surely means."""
    name, around = last_name(function), scope.parent
    if isinstance(function, ast.Name):
        is_variable = name in scope.locals or (around is not None and around.parent and not around.is_class)
        candidates = scope.children if is_variable else scope.module.top.children
    else:
        candidates = around.children if around and _is_own_attribute(scope, function) else []
    spend(len(candidates) // COPIES_IN_A_UNIT)
    return [each for each in candidates if each.name == name and not each.is_abstract]


def _is_own_attribute(scope: Scope, function: ast.expr) -> bool:
    owner = dotted(getattr(function, "value", function))
    return scope.is_method and any(each.arg == owner for each in scope.parameters[:1])


def _updates(scope: Scope, call: ast.Call, seen: set[Scope]) -> bool:
    inner = [each for each in _definitions(scope, call.func) if each not in seen]
    seen.update(inner)
    return last_name(call.func) in _UPDATES or any(
        _updates(each, other, seen) for each in inner for other in each.uses.calls
    )


def _is_built_from_an_import(scope: Scope, name: str) -> bool:
    match scope.bindings.get(name):
        case [ast.Assign(value=ast.Call(func=ast.Name(id=cls))), *_] if cls in scope.module.top.imported:
            statement, _ = scope.module.top.imported[cls]
            package = (getattr(statement, "module", None) or "").partition(".")[0]
            return package != "torch" and package not in DATA_PACKAGES
    return False


def _may_run_a_model(scope: Scope, call: ast.Call, seen: set[Scope]) -> bool:
    function, name = call.func, last_name(call.func)
    if name in _UPDATES or name in layers.HOOK_METHODS:
        return True
    if scope.name == "__init__":
        return False
    if known := _definitions(scope, function):
        constructors = [
            each for cls in known if cls.is_class for each in cls.children if each.name == "__init__"
        ]
        inner = [each for each in (*known, *constructors) if each not in seen]
        seen.update(inner)
        return any(_may_run_a_model(each, other, seen) for each in inner for other in each.uses.calls)
    root, top = root_name(function), scope.module.top
    # Of another file's code, only a result can matter here, or what an object that is built here keeps.
    is_unused = call in scope.uses.statements_and_tests and not _is_built_from_an_import(scope, root)
    owner = scope if root in scope.locals else top
    if root in owner.imported and dotted(function):
        statement, alias = owner.imported[root]
        package = (getattr(statement, "module", None) or alias.name).partition(".")[0]
        is_known = (package in DATA_PACKAGES or package == "torch") and not getattr(statement, "level", 0)
        is_class = name[:1].isupper() and not name.isupper()
        return not (is_known or is_class or is_unused) or name in ("checkpoint", "functional_call")
    if isinstance(function, ast.Attribute):
        return _is_own_attribute(scope, function) or not (name in _HARMLESS_METHODS or is_unused)
    if root == "next":
        # Of an expression in place, it only picks the first.
        return any(not isinstance(each, ast.GeneratorExp) for each in call.args[:1])
    return root in owner.locals or not hasattr(builtins, root) or root == "map"
