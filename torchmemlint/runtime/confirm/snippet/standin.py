"""One kind of object for everything that is missing: a batch, a model, a setting or a whole library.

It is a small real tensor, so torch treats it as one. It also answers to calls, keys and iteration.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from ...census.references import tensors_in
from .world import World

_MOST_NAME = 60


@dataclass(eq=False)
class Trait:
    """What is known of the missing thing. The results of tensor operations have none."""

    name: str
    owner: Trait | None = None
    is_module: bool = False
    is_range: bool = False
    in_shared_memory: bool = False
    # Nothing in the project says what it is: it is an argument of what nothing calls, or is never defined.
    is_open_ended: bool = False
    # The arguments of the unknown call that gave it, which it may wrap.
    wraps: tuple[Any, ...] = ()
    _layer: nn.Linear | None = field(default=None, repr=False)

    @property
    def layer(self) -> nn.Linear:
        if self._layer is None:
            world = StandIn.world
            with torch.inference_mode(False):
                self._layer = nn.Linear(world.width, world.width, bias=False, device=world.device)
        return self._layer

    def lineage(self) -> Iterator[Trait]:
        trait: Trait | None = self
        while trait:
            yield trait
            trait = trait.owner

    def is_frozen(self) -> bool:
        return any(trait._layer and not trait._layer.weight.requires_grad for trait in self.lineage())


class StandIn(Tensor):
    world: ClassVar[World]
    # Set on instances. Names that a user's attribute will not have.
    _trait: Trait | None = None
    _entries: dict[object, Any] | None = None
    # The unknown calls that the value came through.
    _origins: frozenset[str] = frozenset()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if getattr(func, "__name__", "") == "__get__" and not isinstance(result, Tensor):
                return result
            inputs = _flat([*args, *(kwargs or {}).values()])
            for output in _flat([result]):
                if type(output) is Tensor and not any(output is given for given in inputs):
                    output.__class__ = StandIn
                    vars(output)["_origins"] = origins_of(inputs)
                    cls.world.sized = True
        return result

    def member(self, suffix: str) -> StandIn:
        """A part of this thing. It shares its graph, whatever the grad mode is now."""
        owner = self._trait
        trait = Trait((owner.name if owner else "a result") + suffix, owner)
        if self.grad_fn is None:
            part = stand_in(trait)
        else:
            with torch.inference_mode(False), torch.enable_grad():
                part = stand_in(trait, self.clone())
        part._origins = self._origins
        return part

    def entries(self) -> dict[object, Any]:
        if self._entries is None:
            self._entries = {}
        return self._entries

    def __getitem__(self, key: Any) -> Any:
        key = as_key(key)
        if not isinstance(key, str | int | float):
            return super().__getitem__(key)
        entries = self.entries()
        if key not in entries:
            entries[key] = self.member(f"[{key!r}]")
        return entries[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        key = as_key(key)
        if isinstance(key, str | int | float):
            self.entries()[key] = value
        else:
            super().__setitem__(key, value)

    def __iter__(self) -> Iterator[Any]:
        self.world.guesses += 1
        for wrapped in self._trait.wraps[:1] if self._trait else ():
            is_real = isinstance(wrapped, Iterable) and not isinstance(wrapped, str | Tensor | nn.Module)
            if is_real or (isinstance(wrapped, StandIn) and wrapped._trait and wrapped._trait.is_range):
                return cast("Iterator[Any]", iter(wrapped))
        return self._elements()

    def _elements(self) -> Iterator[Any]:
        """As many as the loop that asks for them wants."""
        index = 0
        while index < self.world.length:
            yield index if self._trait and self._trait.is_range else self.member(f"[{index}]")
            index += 1

    def __iadd__(self, other: Any) -> Any:  # type: ignore[misc]
        # It may stand for a number, which other names share.
        return self + other

    def __bool__(self) -> bool:
        self.world.guesses += 1
        return False

    def __contains__(self, item: object) -> bool:
        self.world.guesses += 1
        return isinstance(item, str) and item in (self._entries or ())

    def __len__(self) -> int:
        self.world.guesses += 1
        return self.world.width

    def __index__(self) -> int:
        return len(self)

    def __int__(self) -> int:
        return len(self)

    def __float__(self) -> float:
        self.world.guesses += 1
        return 0.5

    def item(self) -> Any:
        """Still a stand-in, so that conditions on it count as undecided."""
        return stand_in(Trait(name_of(self) + ".item()"))

    def __format__(self, spec: str) -> str:
        return name_of(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return name_of(self)

    def __deepcopy__(self, memo: Any) -> StandIn:
        return stand_in(Trait(name_of(self), is_module=bool(self._trait and self._trait.is_module)))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """For calls from real code, such as `map`."""
        return computed(name_of(self), [args, kwargs])

    def __mro_entries__(self, bases: object) -> tuple[type, ...]:
        return (type(name_of(self), (UnknownBase,), {}),)

    __hash__ = Tensor.__hash__


class UnknownBase:
    """For a base class that is missing."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def __init_subclass__(cls, **kwargs: object) -> None:
        pass


def stand_in(trait: Trait, data: Tensor | None = None) -> StandIn:
    if data is None:
        with torch.inference_mode(False):
            data = _random()
        if any(owner.in_shared_memory for owner in trait.lineage()):
            data = data.cpu().share_memory_()  # type: ignore[no-untyped-call]
    trait.name = trait.name[-_MOST_NAME:]
    assert data is not None
    data.__class__ = StandIn
    assert isinstance(data, StandIn)
    data._trait = trait
    return data


def _random() -> Tensor:
    world = StandIn.world
    return torch.rand(world.width, world.width, device=world.device)


def missing(name: str, is_open_ended: bool = False) -> StandIn:
    StandIn.world.notes.name("missing", name)
    return stand_in(Trait(name, is_open_ended=is_open_ended))


def computed(name: str, arguments: Iterable[object], weights: Iterable[Tensor] = ()) -> StandIn:
    """The result of a computation that cannot be run. It has a graph if an argument or weight needs one."""
    tensors = direct_tensors(arguments)
    device = StandIn.world.device
    with torch._C.DisableTorchFunctionSubclass():
        data = _random()
        sources = [tensor for tensor in (*tensors, *weights) if tensor.requires_grad]
        if sources and torch.is_grad_enabled():
            StandIn.world.sized = True
            for source in sources:
                data = data + source.mean().to(device, torch.float32)
            data = data.tanh()
    result = stand_in(Trait(name + "(...)"), data)
    result._origins = origins_of(tensors)
    return result


def direct_tensors(arguments: Iterable[object]) -> list[Tensor]:
    """The tensors among arguments. What a module or another large object holds is no argument."""
    found: list[Tensor] = []
    for item in _flat(arguments):
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, torch.distributions.Distribution) or hasattr(
            type(item), "__dataclass_fields__"
        ):
            found += tensors_in([item])
    return found


def has_stand_ins(value: object) -> bool:
    return any(isinstance(tensor, StandIn) for tensor in direct_tensors([value]))


def has_graph(arguments: Iterable[object]) -> bool:
    return any(tensor.grad_fn is not None for tensor in direct_tensors(arguments))


def _flat(items: Iterable[object], depth: int = 4) -> list[object]:
    flat: list[object] = []
    for item in items:
        if isinstance(item, list | tuple | dict) and depth:
            flat += _flat(item.values() if isinstance(item, dict) else item, depth - 1)
        else:
            flat.append(item)
    return flat


def origins_of(values: Iterable[object]) -> frozenset[str]:
    return frozenset().union(*(value._origins for value in values if isinstance(value, StandIn)))


def name_of(value: StandIn) -> str:
    return value._trait.name if value._trait else "a result"


def as_key(key: Any) -> Any:
    """The same missing thing must be the same key at every step, or a dict would grow by our doing."""
    if not isinstance(key, StandIn):
        return key
    if key.dtype in (torch.bool, torch.int64):
        return key
    if StandIn.world.in_site:
        StandIn.world.notes.blind = "the key is a stand-in"
    return name_of(key)
