"""A value under its other names, earlier and later: as it is chosen, looked up, moved or detached."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from torchmemlint.analysis.values.base import Link, Value
from torchmemlint.analysis.values.data import Alias, Carried, Choice, Item, Member, Tensor
from torchmemlint.analysis.values.objects import Container
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.project.work import reachable

# These give the same numbers, in the same shape.
SAME_DATA = (Effect.CONVERTS, Effect.DETACHES)
# These are views only if the layout allows it.
_MAY_COPY = ("reshape", "flatten", "ravel")


def effect_of(value: Value) -> Effect | None:
    return value.effect if isinstance(value, Tensor) else None


def name_of(value: Value | None) -> str:
    """The operation that gave it."""
    return getattr(value, "name", "")


def is_one_of(value: Value) -> bool:
    return isinstance(value, Choice) or (isinstance(value, Alias) and not value.is_whole)


def earlier_forms(value: Value) -> list[Value]:
    """It, and each value that it is but for a move, a detach or a choice."""

    def before(each: Value) -> Iterable[Value]:
        is_same = effect_of(each) in SAME_DATA or is_one_of(each)
        is_from_outer_loop = isinstance(each, Carried) and each is not value
        return each.parents if is_same or is_from_outer_loop else ()

    return list(reachable([value], before))


def later_forms(
    value: Value, effects: Collection[Effect] = (), kinds: tuple[type[Value], ...] = ()
) -> list[Value]:
    """It, and what it becomes through choices, containers, and results of those effects or kinds."""

    def after(each: Value) -> Iterator[Value]:
        for user in each.users:
            if effect_of(user) in effects or isinstance(user, (Choice, Alias, Carried, *kinds)):
                yield user

    return list(reachable([value], after))


def uses_of(forms: list[Value]) -> list[Value]:
    """What is computed from them, other than one another."""
    known = set(forms)
    return [user for each in forms for user in each.users if user not in known]


def becomes_an_array(value: Value) -> bool:
    """`numpy()` refuses a tensor that has a graph, so in a program that works this has none."""

    def carrying(each: Value) -> Iterator[Value]:
        # An output may have members with a graph and members without.
        return (user for user in each.users if user.link is Link.GRAPH and not isinstance(user, Member))

    return any(name_of(user) == "numpy" for each in reachable([value], carrying) for user in each.users)


def same_storage(value: Value, is_on_host: bool = False) -> list[Value]:
    """It, and what it is surely a view or a member of. A move may copy, unless it is known not to."""
    chain = [value]
    while value.parents:
        name, source = name_of(value), value.parents[0]
        is_view = effect_of(value) in (Effect.VIEWS, Effect.DETACHES) and name not in _MAY_COPY
        stays = name == "cpu" and (is_on_host or source.place == "host")
        if not (is_view or stays or name == "numpy" or _is_a_part(value, source)):
            break
        chain.append(value := source)
    return chain


def _is_a_part(value: Value, whole: Value) -> bool:
    """A member, also one that a loop reads by its counter, or a row that a loop over a tensor gets."""
    if isinstance(value, Carried):
        return isinstance(whole, Member) and value.next in (None, value)
    return isinstance(value, Member) or (isinstance(value, Item) and isinstance(whole, Tensor))


def members(value: Value) -> list[Value]:
    """It, and all that is in it if it is a container or one of several."""

    def inside(each: Value) -> Iterable[Value]:
        if isinstance(each, Container):
            return each.members()
        return each.parents if isinstance(each, Choice) else ()

    return list(reachable([value], inside))


def ingredients(value: Value, since: int) -> Iterator[Value]:
    """It, and all that it was computed from after that time, nearest first."""
    return reachable([value], lambda each: each.parents if each.born > since else ())


def new_tensors_in(values: Iterable[Value]) -> list[Value]:
    """The tensors without a past that they are computed from, in a loop's first round."""

    def made_from(value: Value) -> Iterable[Value]:
        if isinstance(value, Container):
            return value.members()
        return () if effect_of(value) is Effect.CUTS or value.is_object else value.parents

    return [each for each in reachable(values, made_from) if effect_of(each) is Effect.CUTS]
