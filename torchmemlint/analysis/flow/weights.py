"""Which weights a module has, and whose an optimizer is given."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from torchmemlint.analysis.flow.modules import is_module
from torchmemlint.analysis.values.base import Loop, Role, Value
from torchmemlint.analysis.values.data import Alias, Carried, Input, Item, Member, Unknown, leaves
from torchmemlint.analysis.values.objects import Class, Container, Instance, Network, Optimizer, Stream
from torchmemlint.analysis.values.parts import is_weighted, parts_in
from torchmemlint.analysis.values.trace import Trace
from torchmemlint.knowledge.torch_layers import WEIGHTED
from torchmemlint.project.modules import Scope
from torchmemlint.project.work import reachable, walk

_WITH_WEIGHTS = ("optimizer", "load_state_dict", ".load_state_dict", "torch.load", "state_dict")
_PLAIN_MODULE = frozenset({"torch.nn.Module", "torch.nn.modules.Module", "torch.nn.modules.module.Module"})
_ADDS_PARTS = frozenset({"add_module", "register_module", "setattr"})


def has_weights(callee: Value, trace: Trace) -> bool:
    """For a module, or a method or an attribute of one. A class of the project needs some sign of them."""
    owner = next((each for each in callee.homes() if isinstance(each, Network)), None)
    if owner is None or not owner.cls:
        return getattr(callee, "has_weights", True)
    parts = weighted_parts(owner)
    if owner.is_entry or not WEIGHTED.isdisjoint(_called_by(owner)) or any(map(_surely_has_weights, parts)):
        return True
    # Its other parts are not in sight, but the program trains or restores something.
    return bool(parts) and bool(trace.backwards or trace.named(*_WITH_WEIGHTS))


def _surely_has_weights(part: Value) -> bool:
    if isinstance(part, Network) and part.cls:
        return _has_other_base(part) or not WEIGHTED.isdisjoint(_called_by(part))
    return isinstance(part, Network | Input) or part.has_role(Role.LEAF)


def weighted_parts(module: Value) -> list[Value]:
    """Its layers with weights, its own weights, and the parts that may have any."""
    return list(filter(_may_be_weighted, reachable([module], _inside)))


def _inside(part: Value) -> Sequence[Value]:
    """An attribute that nothing calls, and that does not show what it is, is a setting."""
    if not isinstance(part, Instance):
        return parts_in(part)
    used = _called_by(part) | {name for cls in _classes(part) for name, _ in cls.attribute_calls}
    return parts_in(part, lambda name, value: name in used or _is_told(value))


def _is_told(value: Value) -> bool:
    """What it is shows without a use."""
    return any(each.is_object or each.has_role(Role.LEAF) or is_module(each) for each in leaves(value))


def _may_be_weighted(part: Value) -> bool:
    if isinstance(part, Network) and part.cls:
        return bool(
            part.construct or part.is_entry or _has_other_base(part) or _ADDS_PARTS & _called_by(part)
        )
    if isinstance(part, Network):
        return is_weighted(part)
    if isinstance(part, Member) and isinstance(part.home, Class):
        return False
    if isinstance(part, Member) and isinstance(part.home, Instance) and not part.home.is_entry:
        # A method that was not followed.
        return not any(part.key in each.locals for each in _classes(part.home))
    return part.has_role(Role.LEAF) or (isinstance(part, Unknown) and not isinstance(part, Carried))


def _has_other_base(module: Network) -> bool:
    return not _PLAIN_MODULE.issuperset(module.ancestry.external)


def _classes(instance: Instance) -> list[Scope]:
    return [each.scope for each in instance.ancestry.classes]


def _called_by(instance: Instance) -> set[str]:
    return set().union(*(each.calls_within for each in _classes(instance)))


def weight_lists(optimizer: Value, with_filtered: bool = False) -> list[Stream]:
    """The calls of `parameters()` and its kin whose weights all go to it, or with `with_filtered`, some."""

    def parts(value: Value) -> Sequence[Value]:
        match value:
            case Container():
                return value.members()
            case Item(loop=Loop() as loop) if not with_filtered and _may_skip(loop):
                return ()
            case Alias() | Stream(kind="same") | Item():
                return value.parents
        return ()

    given = optimizer.arguments.get(0, "params") if isinstance(optimizer, Optimizer) else None
    found = reachable(filter(None, [given]), parts)
    return [each for each in found if isinstance(each, Stream) and each.kind == "weights"]


def _may_skip(loop: Loop) -> bool:
    return any(isinstance(each, ast.If | ast.IfExp) or getattr(each, "ifs", None) for each in walk(loop.node))
