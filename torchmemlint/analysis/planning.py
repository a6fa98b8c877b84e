"""Decides from the index which scopes are worth a run."""

from __future__ import annotations

from collections.abc import Callable

from torchmemlint.analysis.loop_signs import may_have_steps, may_take_batches
from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.knowledge.conventions import RIVAL_PACKAGES
from torchmemlint.knowledge.libraries import HOOK_NAMES, TORCH_PACKAGES
from torchmemlint.knowledge.library import words
from torchmemlint.project.index import Project
from torchmemlint.project.modules import Module, Scope

# Methods that give torch away in a file that does not import it.
_OF_TORCH = words("backward cpu cuda detach eval forward load_state_dict parameters train zero_grad")
# Calls by which a module can change itself.
_CHANGING = words("register_buffer setattr") | layers.WEIGHTED
# Calls by which a step can keep or waste something.
_KEEPING = words("append extend update put add register_buffer setattr empty_cache cuda") | layers.WEIGHTED


def reaches_torch(project: Project, module: Module) -> bool:
    if _is_of_a_rival(module):
        return False
    if _shows_torch(module):
        return True
    if not any(map(may_have_steps, module.scopes)):
        return False
    if any(map(_shows_torch, project.imported_by(module))):
        return True
    # A loop over batches needs no import, if it is handed all that it works with.
    return any(map(may_take_batches, module.scopes)) and any(map(_shows_torch, project.importers(module)))


def _is_of_a_rival(module: Module) -> bool:
    """Other frameworks have `backward` and `eval` too."""
    has_torch = bool(module.packages & TORCH_PACKAGES) or "torch" in module.text
    return bool(module.packages & RIVAL_PACKAGES) and not has_torch


def _shows_torch(module: Module) -> bool:
    if module.packages & TORCH_PACKAGES or module.called & _OF_TORCH:
        return True
    return any("torch" in scope.uses.names for scope in module.scopes)


def is_a_step(scope: Scope) -> bool:
    """Its caller is likely to repeat it, so one call outside a loop does not show what it does."""
    return (scope.is_method and scope.name in HOOK_NAMES) or bool(
        scope.uses.called & {"backward", "manual_backward"}
    )


def entries(module: Module, is_wanted: Callable[[Scope], bool]) -> list[Scope]:
    """Callers come before those that they call, as they give them their arguments."""
    chosen = [
        scope
        for scope in module.scopes
        if not scope.is_class and (scope.name or not scope.parent) and (has_signs(scope) or is_wanted(scope))
    ]
    # A nested function needs the variables around it.
    for scope in chosen:
        if scope.parent and scope.parent.parent and not scope.is_method and scope.parent not in chosen:
            chosen.append(scope.parent)
    by_name: dict[str, list[Scope]] = {}
    for scope in chosen:
        for name in scope.uses.called:
            by_name.setdefault(name, []).append(scope)
    return sorted(
        (each for each in chosen if each.name or not each.parent),
        key=lambda scope: _depth(scope, by_name, ()),
    )


def _depth(scope: Scope, by_name: dict[str, list[Scope]], path: tuple[Scope, ...]) -> int:
    if scope.parent is None or len(path) > 3:
        return -1 if scope.parent is None else 0
    is_nested = not scope.parent.is_class and scope.parent.parent is not None
    users = [each for each in by_name.get(scope.name, ())[:4] if each is not scope and each not in path]
    return 10 * is_nested + 1 + max((_depth(each, by_name, (*path, scope)) for each in users), default=-1)


def has_signs(scope: Scope) -> bool:
    """It may be a step, or have steps."""
    if scope.is_method and scope.name in HOOK_NAMES:
        return (
            scope.name != "forward"
            or "backward" in scope.uses.called
            or any(map(_may_keep, scope.with_helpers()))
        )
    return is_a_step(scope) or may_have_steps(scope)


def _may_keep(scope: Scope) -> bool:
    """Whether a module's method can change the module, or builds a layer."""
    uses = scope.uses
    is_in_place = any(name.endswith("_") and not name.startswith("_") for name in uses.called)
    if uses.stored_attributes or uses.stores_into_attributes or is_in_place or uses.called & _CHANGING:
        return True
    return scope.adds_to_outside or any(method in _KEEPING for _, method in scope.attribute_calls)
