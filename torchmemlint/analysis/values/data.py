"""Values without members of their own: numbers, tensors, and what is not known."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Literal

from torchmemlint.analysis.values.base import NEVER, REST, Cell, Link, Loop, Role, Site, Value
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.project.garbage import track
from torchmemlint.project.work import spend

_MOST_LEAVES = 32


class Const(Value):
    def __init__(self, value: object) -> None:
        track(self)
        self.value = value
        self.subject = self
        self.users = []
        self.cells = {}


def constant(value: Value | None) -> object:
    """What a constant holds, and otherwise `...`."""
    return value.value if type(value) is Const else ...


def integer(value: Value | None) -> int | None:
    return value.value if type(value) is Const and type(value.value) is int else None


class Plain(Value):
    """A number, a string or an array: it holds no graph."""

    def __init__(self, site: Site, parents: tuple[Value, ...] = (), name: str = "") -> None:
        super().__init__(site, parents)
        self.name = name


class Counter(Plain):
    def __init__(self, site: Site, loop: Loop) -> None:
        super().__init__(site)
        self.loop = loop


TestKind = Literal["none", "tensor", "graph", "number", "in", "other", "not", "all", "any"]


class Test(Plain):
    """A condition, kept in a form that says what holds in each branch."""

    # For a comparison, `==` or the name of its operator.
    sign = ""

    def __init__(self, site: Site, kind: TestKind, parents: tuple[Value, ...], key: Hashable = None) -> None:
        super().__init__(site, parents)
        self.kind = kind
        self.key = key or self
        # How many terms it has when it is written out.
        size = 1
        for parent in parents:
            for term in leaves(parent):
                size += term.size if type(term) is Test else 1
        self.size: int = min(size, NEVER)


class Tensor(Value):
    """The result of an operation. Unless `is_tensor`, its operands may as well have been numbers."""

    shape: tuple[int | None, ...] | None = None
    is_integer = False

    def __init__(self, site: Site, name: str, effect: Effect, parents: tuple[Value, ...], link: Link) -> None:
        super().__init__(site, parents, link)
        self.name = name
        self.effect = effect


class Unknown(Value):
    pass


class Blend(Unknown):
    """What a library's function makes of its arguments. It may keep their graphs, and runs none."""

    def __init__(self, site: Site, parents: tuple[Value, ...]) -> None:
        super().__init__(site, parents, Link.MAYBE)


class Input(Unknown):
    """A parameter of the function that a run starts in, or a name that nothing binds."""

    # Why it is taken to carry a graph, if it is.
    live_because = ""

    def __init__(self, site: Site, name: str, is_parameter: bool = False) -> None:
        super().__init__(site)
        self.name = name
        self.is_parameter = is_parameter


class Member(Unknown):
    """An attribute or an entry of something whose members are not known."""

    def __init__(self, site: Site, owner: Value, key: Hashable) -> None:
        super().__init__(site, (owner,), Link.NONE if owner.is_object else Link.GRAPH)
        self.key = key
        self.home = owner.subject
        self.place = owner.place


class Item(Unknown):
    """What a loop gets in one round."""

    def __init__(self, site: Site, source: Value, loop: Loop | None) -> None:
        super().__init__(site, (source,), Link.GRAPH)
        self.loop = loop
        self.home = source.subject
        self.place = source.place


@dataclass(eq=False, slots=True)
class Arguments:
    positional: list[Value] = field(default_factory=list)
    keywords: dict[str, Value] = field(default_factory=dict)
    # What `*` and `**` spread, where the number or the names are not known.
    starred: Value | None = None
    double_starred: Value | None = None

    def values(self) -> list[Value]:
        values = [*self.positional, *self.keywords.values()]
        if self.starred:
            values.append(self.starred)
        if self.double_starred:
            values.append(self.double_starred)
        return values

    def get(self, position: int, name: str = "") -> Value | None:
        return self.positional[position] if position < len(self.positional) else self.keywords.get(name)

    def after(self, count: int) -> Arguments:
        return Arguments(self.positional[count:], self.keywords, self.starred, self.double_starred)

    def behind(self, *first: Value) -> Arguments:
        return Arguments([*first, *self.positional], self.keywords, self.starred, self.double_starred)


@dataclass(eq=False)
class Call:
    """A call of a module, or of something unknown that its other uses may show to be one."""

    site: Site
    callee: Value
    arguments: Arguments
    # For `receiver.method(...)`.
    receiver: Value | None = None
    method: str = ""
    # The state of the module at the time. None if it depends on the run.
    in_eval_mode: bool | None = None
    is_frozen: bool | None = False
    # What last froze or thawed it. The calls between two such changes share this.
    freezing: Value | None = None
    result: Value | None = None
    # Set if the module's `forward` was followed.
    end: int | None = None


class Result(Unknown):
    def __init__(self, site: Site, call: Call, parents: tuple[Value, ...]) -> None:
        super().__init__(site, parents, Link.NONE if site.grad is False else Link.MAYBE)
        self.call = call


class Alias(Value):
    """One of `parents`, read out of the container `via`. With `is_whole`, all that it holds just now."""

    def __init__(self, site: Site, via: Value, parents: tuple[Value, ...], is_whole: bool = False) -> None:
        super().__init__(site, parents, Link.GRAPH)
        self.via = via
        self.is_whole = is_whole
        self.held_since = via.born
        self.place = next((parent.place for parent in parents if parent.place), None)
        via.users.append(self)
        known = [each for each in parents if type(each) is not Carried or each.leaves is None]
        if len(known) == 1 and not is_whole:
            self.subject = known[0].subject
            self.is_tensor = known[0].is_tensor


class Choice(Value):
    """One of several values. With a `key`, the first if that condition holds and else the second."""

    leaves: tuple[Value, ...]

    def __init__(self, site: Site, options: tuple[Value, ...], key: Hashable = None) -> None:
        super().__init__(site, options, Link.GRAPH)
        self.key = key
        self.leaves = leaves_of(site, options)
        self.is_tensor = all(leaf.is_tensor for leaf in self.leaves)
        places = {leaf.place for leaf in self.leaves if type(leaf) is not Const}
        self.place = places.pop() if len(places) == 1 else None
        subjects = {leaf.subject for leaf in self.leaves if constant(leaf) is not None}
        if len(subjects) == 1:
            self.subject = subjects.pop()


def leaves_of(site: Site, options: tuple[Value, ...]) -> tuple[Value, ...]:
    found = tuple(dict.fromkeys(chain.from_iterable(map(leaves, options))))
    spend(len(found))
    return found if len(found) <= _MOST_LEAVES else _pooled(site, found)


def _pooled(site: Site, options: tuple[Value, ...]) -> tuple[Value, ...]:
    """One value stands for many options, or a long chain of choices would take quadratic time."""
    objects = [each for each in options if each.is_object]
    numbers = [each for each in options if isinstance(each, Const | Plain)]
    newest = sorted(objects, key=lambda each: each.born)[-_MOST_LEAVES // 4 :]
    apart = [*newest, *(each for each in numbers if constant(each) is None)][: _MOST_LEAVES // 2]
    rest = tuple(each for each in options if each not in apart)
    if set(rest) <= set(numbers):
        return Plain(site, rest), *apart
    pool = Unknown(site, rest, Link.GRAPH)
    pool.is_tensor = all(each.is_tensor for each in rest)
    return pool, *apart


def leaves(value: Value) -> tuple[Value, ...]:
    return (value,) if value.leaves is None else value.leaves


def objects_among(value: Value) -> list[Value]:
    """For a choice that has objects, each option that can be used as one. Otherwise none."""
    if type(value) is not Choice or not any(leaf.is_object for leaf in value.leaves):
        return []
    return [leaf for leaf in value.leaves if type(leaf) is not Const]


def either(site: Site, options: Iterable[Value], key: Hashable = None) -> Value:
    distinct = tuple(dict.fromkeys(options))
    first = distinct[0]
    if type(first) is Const and all(type(each) is Const and each.value is first.value for each in distinct):
        return first
    return first if len(distinct) == 1 else Choice(site, distinct, key)


class Carried(Unknown):
    """What a cell holds when a round begins: `entry` in the first, and afterwards the last round's `next`."""

    next: Value | None = None

    def __init__(self, site: Site, loop: Loop, cell: Cell, entry: Value) -> None:
        super().__init__(site, (entry,), Link.GRAPH)
        self.born = loop.start
        self.loop = loop
        self.cell = cell
        self.entry = entry
        self.place = entry.place
        if cell.key is REST:
            self.leaves = (*leaves(entry), self)
        elif isinstance(entry.subject, Unknown) or entry.has_role(Role.LEAF) or cell.is_buffer:
            self.subject = self if type(entry) is Const else entry.subject


def first_value(value: Value) -> Value:
    """What a variable that loops carry had before their first round."""
    while type(value) is Carried:
        value = value.entry
    return value
