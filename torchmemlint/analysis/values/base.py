"""A value, the cell that holds it, and the place and time at which something happens."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Literal, NamedTuple

from torchmemlint.knowledge.library import Hook
from torchmemlint.project.garbage import track
from torchmemlint.project.modules import Scope
from torchmemlint.project.work import Counted, meter, spend

Place = Literal["device", "host", "meta"]
# The time of what has always been there, such as constants.
ALWAYS = -(10**12)
NEVER = 10**12
# The key of the cell for the entries whose places are not known.
REST = ("rest",)
# The key of an entry that is not a constant. It may be the same as any other.
ANY = ("any",)


class Link(IntEnum):
    """Whether a value carries on the autograd graphs of its parents."""

    NONE = 0
    MAYBE = 1
    GRAPH = 2


class Role(Enum):
    """What the uses of a value show about it."""

    MODULE = auto()
    # It is moved to a device or annotated as a module, as losses and metrics also are.
    MODULE_OR_LOSS = auto()
    # It is annotated with a class of the project that is known to be none.
    NO_MODULE = auto()
    LOADER = auto()
    TENSOR = auto()
    # A tensor that requires a gradient.
    LEAF = auto()
    # It required one for a while.
    FORMER_LEAF = auto()
    VOLATILE = auto()

    # Enum's own hash is written in Python, and roles are looked up all the time.
    __hash__ = object.__hash__


class Over(Enum):
    """What a loop goes through."""

    UNKNOWN = auto()
    LOADER = auto()
    # A range with a stride, or the pieces of a split.
    CHUNKS = auto()
    # Layers, weights, keys or a tensor's dimension.
    PARTS = auto()
    # Not a loop in the source: the calls of a function whose caller is elsewhere.
    CALLS = auto()


class Parents(tuple["Value", ...]):
    """Any walk back through the values is counted as work, whoever writes it."""

    __slots__ = ()

    def __iter__(self) -> Iterator[Value]:
        spend(len(self))
        return tuple.__iter__(self)


class Value:
    parents: tuple[Value, ...] = ()
    link = Link.NONE
    born = ALWAYS
    site: Site
    place: Place | None = None
    # The object that it is a part of.
    home: Value | None = None
    # Its key there, if it is an entry.
    slot: Hashable = ANY
    # It has an identity and members that the interpreter knows, unlike a tensor or a number.
    is_object = False
    is_tensor = False
    # For a subscript, what chose it.
    index: Value | None = None
    roles: frozenset[Role] = frozenset()
    # What was put into it after it was made, and the containers that it was read out of.
    contents: tuple[Value, ...] | list[Value] = ()
    fetched_from: tuple[Value, ...] = ()
    rest: Cell | None = None
    # What only its name says about it.
    assumption = ""
    # The loop that is under way may put another object in its place.
    is_replaced = False
    # If it is one of several values, those.
    leaves: tuple[Value, ...] | None = None
    # A remainder takes this many values. A condition holds once in this many rounds.
    period: int | None = None

    def __init__(self, site: Site, parents: tuple[Value, ...] = (), link: Link = Link.NONE) -> None:
        track(self)
        self.site = site
        self.born = site.time
        self.link = link
        # The object that it stands for, through moves, loops and choices with None.
        self.subject: Value = self
        self.users: list[Value] = Counted()
        self.cells: dict[Hashable, Cell] = {}
        if parents:
            self.parents = Parents(parents)
            meter.done += len(parents)
            for parent in parents:
                parent.users.append(self)

    @property
    def has_cells(self) -> bool:
        return bool(self.cells or self.rest)

    def all_cells(self) -> Iterator[Cell]:
        yield from self.cells.values()
        if self.rest:
            yield self.rest

    def take_role(self, role: Role) -> None:
        if role not in self.subject.roles:
            self.subject.roles |= {role}

    def has_role(self, role: Role) -> bool:
        return role in self.subject.roles

    def put(self, value: Value) -> None:
        if isinstance(self.contents, tuple):
            self.contents = Counted()
        self.contents.append(value)

    def homes(self) -> Iterator[Value]:
        """Itself, and each object that it is a part of."""
        seen: set[Value] = set()
        value: Value | None = self.subject
        while value is not None and value not in seen:
            spend()
            seen.add(value)
            yield value
            value = value.home and value.home.subject


@dataclass(eq=False, slots=True)
class Cell:
    """A variable, an attribute or an entry."""

    owner: Frame | Value | None
    key: Hashable
    value: Value | None
    born: int
    written: int = ALWAYS
    is_buffer: bool = False
    # For variables: each binding (None for `del`).
    history: list[tuple[Site, Value | None]] = field(default_factory=Counted)


Changes = dict[Cell, Value | None]


@dataclass(eq=False)
class Frame:
    scope: Scope
    closure: Frame | None = None
    caller: Site | None = None
    receiver: Value | None = None
    start: int = ALWAYS
    end: int = NEVER
    # Its statements have not been run. A name is worked out when it is first read.
    is_lazy: bool = False
    # Any run of the calling statement calls this very function.
    is_static: bool = True
    # A framework or a module calls it, so its caller is not to blame for what it keeps.
    is_hook: bool = False
    result: Value | None = None
    cells: dict[str, Cell] = field(default_factory=dict)
    seen: dict[ast.AST, Value] = field(default_factory=dict)
    returns: list[tuple[Site, Value]] = field(default_factory=list)
    yields: list[tuple[Site, Value]] = field(default_factory=list)
    # What a generator's `yield` gives, if something is being sent to it.
    sent: Value | None = None
    # What the paths that left early had changed.
    left: list[Changes] = field(default_factory=list)

    def __post_init__(self) -> None:
        track(self)


@dataclass(eq=False)
class Loop:
    node: ast.AST
    frame: Frame
    outer: Loop | None
    guards: tuple[Guard, ...]
    start: int
    end: int = NEVER
    over: Over = Over.UNKNOWN
    count: int | None = None
    source: Value | None = None
    hook: Hook | None = None
    # The names that its body binds.
    binds: Set[str] = frozenset()
    # The loop that takes what this one yields.
    feeds: Loop | None = None
    runs_once: bool = False
    items: list[Value] = field(default_factory=list)
    carried: dict[Cell, Value] = field(default_factory=dict)
    left: list[Changes] = field(default_factory=list)
    # The times spent in branches that end it.
    endings: list[range] = field(default_factory=list)
    # For each value that a round stores, all that it reaches when the round ends.
    left_behind: dict[Value, Value] = field(default_factory=dict)

    def __post_init__(self) -> None:
        track(self)

    def spans(self, time: int) -> bool:
        return self.start <= time <= self.end

    def goes_on_after(self, time: int) -> bool:
        if self.feeds and time > self.frame.end:
            return self.feeds.goes_on_after(time)
        spend(len(self.endings))
        return self.spans(time) and not any(time in each for each in self.endings)


class Guard(NamedTuple):
    """A condition that holds here. Two with one key and opposite truth exclude each other."""

    key: Hashable
    truth: bool
    test: Value | None = None
    # It holds because the other branch left, or nothing was raised.
    is_implied: bool = False
    # Constants decided it in this run. Another caller may decide otherwise.
    is_folded: bool = False


@dataclass(eq=False, slots=True)
class Context:
    frame: Frame
    loop: Loop | None = None
    guards: tuple[Guard, ...] = ()
    decided: Mapping[Hashable, bool] = field(default_factory=dict)
    # What the guards show a value to be.
    narrowed: Mapping[Value, Value] = field(default_factory=dict)
    # How many calls of modules are under way.
    depth: int = 0

    def copy(self) -> Context:
        return Context(self.frame, self.loop, self.guards, self.decided, self.narrowed, self.depth)


@dataclass(eq=False, slots=True)
class Site:
    node: ast.AST
    statement: ast.AST
    context: Context
    time: int
    # None if it depends on the run.
    grad: bool | None

    @property
    def frame(self) -> Frame:
        return self.context.frame

    def stack(self) -> Iterator[Site]:
        """This site, and the calls that led to it."""
        site: Site | None = self
        while site:
            spend()
            yield site
            site = site.frame.caller

    def loops(self) -> Iterator[Loop]:
        loop = self.context.loop
        while loop:
            spend()
            yield loop
            loop = loop.outer

    def conditions(self, loop: Loop) -> list[Guard]:
        """What must hold for a round of `loop` to get here."""
        guards = self.context.guards[len(loop.guards) :]
        spend(len(guards))
        return [guard for guard in guards if not (guard.is_implied or guard.is_folded)]

    def excludes(self, other: Site) -> bool:
        theirs = other.context.decided
        spend(len(self.context.decided))
        return any(theirs.get(key, truth) != truth for key, truth in self.context.decided.items())
