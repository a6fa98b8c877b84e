"""Values whose identity and members the interpreter knows."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torchmemlint.analysis.values.base import ALWAYS, ANY, Frame, Link, Over, Site, Value
from torchmemlint.analysis.values.data import Arguments, Unknown, leaves
from torchmemlint.analysis.values.entries import is_earlier_rounds
from torchmemlint.project.garbage import track
from torchmemlint.project.modules import Module, Scope
from torchmemlint.project.work import reachable, spend


class Object(Value):
    is_object = True


ContainerKind = Literal["list", "tuple", "dict"]


class Container(Object):
    # Its cells are all that it holds.
    is_exact = True
    count: int | None = None
    # Those of a named tuple.
    fields: tuple[str, ...] = ()
    cls: Class | None = None
    # What makes a missing entry.
    default: Value | None = None
    # Its `update` adds to the entries.
    is_counter = False
    max_length: int | None = None
    # The latest keys that were not constants.
    unknown_keys: tuple[Value, ...] = ()

    def __init__(self, site: Site, kind: ContainerKind) -> None:
        super().__init__(site)
        self.kind = kind

    def known_keys(self) -> list[Hashable]:
        return [key for key, cell in self.cells.items() if cell.value and key is not ANY]

    def loose(self) -> list[Value]:
        """The entries whose places are not known."""
        entries = leaves(self.rest.value) if self.rest and self.rest.value else ()
        return [each for each in entries if not is_earlier_rounds(each)]

    def members(self) -> list[Value]:
        spend(len(self.cells))
        placed = (cell.value for cell in self.cells.values() if cell.value)
        return list(dict.fromkeys([*placed, *self.loose()]))


# An item is made from an item of each source, and iterators can share sources without end.
_MOST_SOURCES = 32
StreamKind = Literal["range", "zip", "enumerate", "items", "loader", "weights", "modules", "same", "lazy"]


class Stream(Object):
    """Something to iterate over that makes its items from its parents."""

    count: int | None = None
    arguments = Arguments()
    # It passes over none of its parents' items, and makes one item of each.
    is_one_to_one = True
    # For a loader, what its data set gives.
    sample: Value | None = None

    def __init__(self, site: Site, kind: StreamKind, parents: tuple[Value, ...], over: Over = Over.UNKNOWN):
        # How many sources it has when it is written out.
        self.size: int = 1 + sum(each.size for each in parents if isinstance(each, Stream))
        if self.size > _MOST_SOURCES:
            parents, self.size = tuple(Unknown(site, (each,), Link.GRAPH) for each in parents), 1
        super().__init__(site, parents, Link.NONE if kind in ("weights", "modules", "range") else Link.GRAPH)
        self.kind = kind
        self.over = over


def streams_in(source: Value | None) -> Iterator[Value]:
    """It, and what it takes its items from."""
    return reachable(filter(None, [source]), lambda each: each.parents if isinstance(each, Stream) else ())


class Lazy(Stream):
    """A generator expression or a `map`. It makes each item from an item of each of its parents."""

    # Its items, once they have all been made.
    items: list[Value] | None = None

    def __init__(
        self, site: Site, parents: tuple[Value, ...], make: Callable[[Sequence[Value]], Value]
    ) -> None:
        super().__init__(site, "lazy", parents)
        self.make = make


class Named(Object):
    """Something that a statement defines or imports. It is as old as the program."""

    def __init__(self) -> None:
        track(self)
        self.subject = self
        self.users = []
        self.cells = {}
        self.born = ALWAYS


class External(Named):
    """A name from a package whose source is not read."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path


class Native(Named):
    """A function that a library makes, such as a wrapper. `run` does what a call of it does."""

    def __init__(self, run: Callable[[Arguments, ast.AST], Value]) -> None:
        super().__init__()
        self.run = run


class Namespace(Named):
    """A module or a package of the project."""

    def __init__(self, name: str, level: int, importer: Module) -> None:
        super().__init__()
        self.name = name
        self.level = level
        self.importer = importer


class Function(Named):
    def __init__(self, scope: Scope, closure: Frame, receiver: Value | None = None) -> None:
        super().__init__()
        self.scope = scope
        self.closure = closure
        self.receiver = receiver
        # Those of a nested function. The others are made when they are first wanted.
        self.defaults: dict[ast.expr, Value] = {}

    def captured(self) -> Iterator[Value]:
        """Its receiver, and all that its free variables have held."""
        yield from filter(None, [self.receiver])
        frame: Frame | None = self.closure
        while frame:
            for name in self.scope.free_names & frame.cells.keys():
                yield from (value for _, value in frame.cells[name].history if value)
            frame = frame.closure


@dataclass
class Ancestry:
    classes: list[Class] = field(default_factory=list)
    # The dotted names of the bases that are not in the project. An empty one stands for the unknown.
    external: list[str] = field(default_factory=list)
    is_network: bool = False


_NO_ANCESTRY = Ancestry()


class Class(Named):
    ancestry: Ancestry | None = None

    def __init__(self, scope: Scope, closure: Frame) -> None:
        super().__init__()
        self.scope = scope
        self.closure = closure
        self.body = Frame(scope, closure, is_lazy=True)


class Instance(Object):
    # Its constructor, if that is put off until a member is wanted.
    construct: Callable[[], object] | None = None
    # It is the `self` of the method that the run starts in.
    is_entry = False
    # Its items, if its class is derived from a list or a dict.
    storage: Container | None = None

    def __init__(self, site: Site, cls: Class | None, parents: tuple[Value, ...] = ()) -> None:
        super().__init__(site, parents, Link.MAYBE)
        self.cls = cls
        self.prepared_by: set[Scope] = set()
        # Its class's is worked out before any instance is made.
        self.ancestry = (cls and cls.ancestry) or _NO_ANCESTRY


class Network(Instance):
    """An `nn.Module`: of a class of the project, or the library's `path`."""

    path = ""
    arguments = Arguments()
    has_weights = True
    # The constructors of its parts have been run, as far as they are wanted.
    is_complete = False

    @property
    def layer(self) -> str:
        """Empty for a bare `nn.Module()`, which stands in for one that is set later."""
        name = self.path.rpartition(".")[2]
        return name if self.path.startswith("torch.nn.") and name != "Module" else ""


@dataclass
class ForwardHook:
    layer: Value
    function: Value
    handle: Value
    # False for one that runs before the layer.
    takes_output: bool
    ran_at: int = ALWAYS


class Optimizer(Object):
    def __init__(self, site: Site, path: str, arguments: Arguments) -> None:
        super().__init__(site, tuple(arguments.values()))
        self.path = path
        self.arguments = arguments


class Partial(Object):
    def __init__(self, site: Site, callee: Value, arguments: Arguments) -> None:
        super().__init__(site, (callee, *arguments.values()), Link.MAYBE)
        self.callee = callee
        self.arguments = arguments


class Generator(Partial):
    """A call of a generator function. It runs when something takes its items."""

    callee: Function
    # What its latest run yielded, and where.
    yields: Sequence[tuple[Site, Value]] = ()
    # Where it waits for what is sent to it.
    frame: Frame | None = None


class RecordType(Named):
    """What `namedtuple` returns."""

    def __init__(self, fields: tuple[str, ...], cls: Class | None = None) -> None:
        super().__init__()
        self.fields = fields
        self.cls = cls


class Super(Object):
    def __init__(self, site: Site, instance: Value, after: Scope) -> None:
        super().__init__(site, (instance,), Link.MAYBE)
        self.after = after


class Switch(Object):
    """A context manager that sets the grad mode. `before` is set if making it already switched."""

    before: Value | None = None

    def __init__(self, site: Site, setting: Value) -> None:
        super().__init__(site)
        self.setting = setting
