"""What a model is made of."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torchmemlint.analysis.values.base import Role, Value
from torchmemlint.analysis.values.data import Alias, Carried, Choice
from torchmemlint.analysis.values.objects import Container, Instance, Network
from torchmemlint.knowledge.torch_layers import CONTAINERS


def parts_in(
    whole: Value, counts: Callable[[str, Value], bool] = lambda name, value: True
) -> Sequence[Value]:
    """Its layers, its entries, or those of its attributes that count."""
    if isinstance(whole, Container):
        return whole.members()
    if not isinstance(whole, Instance):
        return whole.parents if isinstance(whole, Choice | Alias | Carried) else ()
    is_a_row = isinstance(whole, Network) and whole.layer in CONTAINERS
    parts = []
    for name, cell in whole.cells.items() if whole.cls or is_a_row else ():
        if isinstance(name, str) and name != "forward" and cell.value and counts(name, cell.value):
            parts.append(cell.value)
    return [*parts, *whole.parents] if is_a_row else parts


def is_weighted(part: Value) -> bool:
    """It is a weight, or a library's layer that has some."""
    if isinstance(part, Network):
        return part.has_weights and not part.cls and part.layer not in CONTAINERS
    return part.has_role(Role.LEAF)
