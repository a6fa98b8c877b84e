"""What a call to something missing is taken to do."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ...census.graphs import is_leaf, nodes_behind
from ..plan import FEWEST_READINGS
from .standin import StandIn, Trait, computed, direct_tensors, has_graph, name_of, stand_in

_CONVENTIONAL = ("model", "net")
_MODULE_SETTINGS = ("train", "eval", "zero_grad", "requires_grad_", "apply")
_MODULE_CONTENTS = ("parameters", "named_parameters", "buffers", "named_buffers", "state_dict")
_MODULE_PARTS = ("modules", "children")
_MOVES = ("to", "cuda", "cpu", "half", "float", "bfloat16", "pin_memory")
_KEYS = ("first", "second")
# Whatever they are called on, their results have no graph.
CUTTING = frozenset(
    {
        *("detach", "item", "tolist", "numpy", "int", "long", "bool", "len", "size", "numel", "dim"),
        *("argmax", "argmin", "argsort", "sample", "multinomial", "generate", "tensor", "new_tensor"),
        *("zeros_like", "ones_like", "empty_like", "rand_like", "randn_like", "full_like", "new_zeros"),
        *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isfinite", "deepcopy", "format"),
    }
)
NOT_SPECIAL: Any = object()


def special_method(receiver: StandIn, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Methods that tell what the stand-in is: a module or a dict. Otherwise NOT_SPECIAL."""
    trait = receiver._trait
    if trait is None:
        return NOT_SPECIAL
    is_hook = name.startswith("register_") and name.endswith("hook") and name != "register_hook"
    if is_hook or name in (*_MODULE_SETTINGS, *_MODULE_CONTENTS, *_MODULE_PARTS):
        # On a batch, this asks for gradients; on a model that is not frozen, it changes nothing.
        if name == "requires_grad_" and not trait.is_module and (*args, *kwargs.values(), True)[0]:
            return NOT_SPECIAL
        _make_module(receiver, trait)
        if name in _MODULE_PARTS:
            return [receiver]
        result = (
            getattr(wrapped_module(trait) or trait.layer, name)(*args, **kwargs) if name != "apply" else None
        )
        return receiver if name in _MODULE_SETTINGS else result
    leaves_the_gpu = receiver.is_cuda and not trait.is_module and "cpu" in (name, *map(str, args))
    if name in _MOVES and receiver.grad_fn is None and not leaves_the_gpu:
        return receiver
    if name == "clear":
        return receiver.entries().clear()
    if name in ("get", "setdefault") and args and isinstance(args[0], str):
        return receiver.entries().setdefault(args[0], args[1]) if name == "setdefault" else receiver[args[0]]
    if name in ("items", "keys", "values") and not args:
        keys = [key for key in receiver.entries() if isinstance(key, str)] or _KEYS
        return getattr({key: receiver[key] for key in keys}, name)()
    return NOT_SPECIAL


def _make_module(value: StandIn, trait: Trait) -> None:
    trait.is_module = True
    if value.grad_fn is not None and not value._is_view():
        value.detach_()


def wrapped_module(trait: Trait) -> nn.Module | None:
    return next((item for item in trait.wraps[:1] if isinstance(item, nn.Module)), None)


def call_unknown(label: str, callee: StandIn, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """It passes on the graph of its arguments, and adds weights if there is a sign that it has some."""
    world, trait = callee.world, callee._trait or Trait(label)
    if trait.name.rpartition(".")[2] in CUTTING:
        return computed(label, ())
    arguments = [callee, args, kwargs] if trait.owner else [args, kwargs]
    if label in world.assumptions.cutting:
        arguments = []
    if any(owner.is_open_ended for owner in trait.lineage()):
        world.open_ended.add(label)
    if has_graph([args, kwargs]):
        world.notes.name("passing", label)
        world.may_keep(label)
    elif any(type(tensor) is Tensor for tensor in direct_tensors([args, kwargs])):
        world.may_keep(label)
    takes_tensors = bool(direct_tensors([args, kwargs]))
    weights: list[Tensor] = []
    if _has_weights(label, trait, takes_tensors) and not trait.is_frozen() and torch.is_grad_enabled():
        weights = world.assume_weights("weights", label, trait.layer)
    elif args and all(isinstance(argument, str) for argument in args) and not kwargs:
        # A getter: the same name gives the same thing.
        return callee[", ".join(args)]
    result = computed(label, arguments, weights)
    result._origins |= {label} if takes_tensors or not result._origins else set()
    if not has_graph([args]) and result._trait:
        result._trait.wraps = args
    return result


def _has_weights(label: str, trait: Trait, takes_tensors: bool) -> bool:
    world = StandIn.world
    if label in world.assumptions.cutting:
        return False
    if world.assumptions.generous or label in world.trained:
        return True
    names = {part.strip("_") for part in label.split(".")[-2:]}
    is_module = any(owner.is_module for owner in trait.lineage()) or not names.isdisjoint(_CONVENTIONAL)
    return takes_tensors and is_module


def backward(loss: object, *args: Any, **kwargs: Any) -> None:
    """The source says that `loss` has a graph. If it has none here, the calls behind it get weights."""
    world = StandIn.world
    world.has_backward = True
    world.behind_loss.update(getattr(loss, "_origins", ()))
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        world.trained |= world.behind_loss
        world.graphless_step = world.probe.steps
        return
    if world.may_be_frozen and world.probe.readings <= FEWEST_READINGS:
        leaves = filter(is_leaf, nodes_behind([loss.grad_fn] if loss.grad_fn else []))
        world.trained_weights.update(id(leaf.variable) for leaf in leaves)
    if isinstance(loss, StandIn) and not args and kwargs.get("gradient") is None:
        loss = loss.mean()
    loss.backward(*args, **kwargs)  # type: ignore[no-untyped-call]


def unpacked(value: StandIn, count: int) -> list[Any]:
    """As many results as arguments are taken for those arguments, prepared in some way."""
    wraps = value._trait.wraps if value._trait else ()
    if len(wraps) == count > 1 and any(map(_is_module, wraps)):
        return list(wraps)
    return [value.member(f"[{index}]") for index in range(count)]


def _is_module(value: object) -> bool:
    if isinstance(value, StandIn):
        return bool(value._trait and value._trait.is_module) or name_of(value) in _CONVENTIONAL
    return isinstance(value, nn.Module)


def live_argument(name: str, function: str) -> StandIn:
    trait = Trait(name)
    weights = StandIn.world.assume_weights("live", function, trait.layer)
    with torch.enable_grad():
        return stand_in(trait, computed(name, (), weights))
