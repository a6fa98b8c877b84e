"""Abstract values, and the cells that hold them."""

from __future__ import annotations

from enum import Enum, auto
from typing import TYPE_CHECKING, Literal

from torchmemlint.flow.sites import Frame, Loop, Site
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.syntax import nodes as n

if TYPE_CHECKING:
    from torchmemlint.syntax.outline import Block


class _Unset(Enum):
    UNSET = auto()


UNSET = _Unset.UNSET
# On, off, unknown (None), or left as it is.
GradMode = bool | None | _Unset
Place = Literal["host", "device", "meta"]
CONTAINERS = (Kind.LIST, Kind.DICT)
DATA_KINDS = (Kind.UNKNOWN, Kind.TENSOR, Kind.PLAIN)


class Cell:
    """A variable, an attribute or a keyed entry."""

    __slots__ = ("frame", "name", "owner", "value", "written")

    def __init__(self, name: object, frame: Frame | None = None, owner: Value | None = None) -> None:
        self.name = name
        self.frame = frame
        self.owner = owner
        self.value: Value | None = None
        self.written = 0


class Value:
    """A node in the data-flow graph. Most attributes keep their class defaults."""

    parents: tuple[Value, ...] = ()
    link = Link.GRAPH
    const: object = UNSET
    # What the user's code calls it: a function, a class and its instances, or an unknown value as it arrived.
    name = ""
    # What Python or torch calls its kind, such as "tuple", "nn.Linear" or "buffer". Never the user's word.
    type_name = ""
    # The dotted name of something in a library.
    path = ""
    # The name of the function or operation that returned it.
    called = ""

    # The newest operation that surely recorded a graph behind this value, the newest that probably did,
    # and the time of the newest that could not be seen into.
    source: Value | None = None
    hint: Value | None = None
    doubt = 0
    makes_graph = False
    # The module whose weights a graph was recorded for.
    made_by: Value | None = None
    is_leaf = False
    # backward() is called on it on every path, so it is a tensor.
    is_backward_root = False
    # Its graph was cut in place, somewhere.
    severed = False
    # Why it is taken to carry a graph, where the code does not show it.
    assumed = ""

    # Bit sets of carries: those whose graph it holds, those it depends on at all, and those that some
    # path has replaced by something new.
    carries = 0
    touches = 0
    resets = 0
    # The carries that it stands in for while they are still None.
    initialises = 0
    # The start of the innermost loop that it counts the steps of.
    counts = 0

    place: Place | None = None
    shape: tuple[int | None, ...] | None = None
    is_integer = False
    # Made with `volatile=True`, which shows that no gradient is wanted.
    is_volatile = False
    # It has the size of a model's output for a batch.
    is_wide = False
    # The loop whose loader yielded this very storage.
    loaded_in: Loop | None = None

    # Which of a tensor's dimensions it is the size of.
    dimension: object = None
    # The start of the loop whose counter chose this slice.
    sliced_by = 0
    # Its place in the tuple that a recurrent layer returned.
    position: int | None = None

    # Containers. `is_exact` says that `items` holds everything.
    items: dict[object, Cell] | None = None
    rest: Value | None = None
    newest: Value | None = None
    is_read_back = False
    # It was taken out of a container.
    is_taken = False
    is_exact = False
    # The names of a named tuple's members.
    field_order: tuple[str, ...] = ()
    over: Literal["batches", "parts", "anything"] = "anything"
    length: int | None = None
    # A range that goes through data in strides, or along a dimension other than the batch's.
    walks: Literal["strides", "dimension", ""] = ""
    # A deque's `maxlen`.
    capacity: int | None = None
    # What `zip` or `enumerate` was given.
    zipped: tuple[Value, ...] = ()
    # The members that have been asked of a value whose structure is not known.
    unseen: dict[object, Value] | None = None
    # What was put in or tied to it after it was made.
    later: list[Value] | None = None

    # Objects and modules.
    fields: dict[str, Cell] | None = None
    cls: Value | None = None
    # The class that an annotation gives an unknown value; it is built when a member is first used.
    declared: Value | None = None
    owner: Value | None = None
    # Built by a library that is not torch's, so no name makes it a module.
    is_foreign = False
    has_weights: bool | None = None
    # Holds `training`.
    mode: Cell | None = None
    frozen_at = 0
    is_partly_frozen = False
    hooks: tuple[tuple[str, Value], ...] = ()

    # Functions, classes and namespaces.
    block: Block | None = None
    function: n.Function | None = None
    scope: Frame | None = None
    # What a `partial`, a `super()` or a loader stands in front of.
    wrapped: Value | None = None
    bound: tuple[Value, ...] = ()
    bound_keywords: dict[str, Value] | None = None
    lineage: list[Value] | None = None
    # The grad mode that a switch sets, or that a wrapped function runs in.
    grad: GradMode = UNSET

    # For a test: a key that is equal for tests that must agree, and whether it affirms or denies that.
    states: tuple[object, bool] | None = None

    # Carries and joins.
    cell: Cell | None = None
    bit = 0
    successor: Value | None = None
    guard: object = None

    def __init__(self, kind: Kind, op: Op, site: Site) -> None:
        self.kind = kind
        self.op = op
        self.site = site
        self.born = site.time
        # The object that this value is, seen through loops and branches.
        self.identity = self

    @property
    def is_none(self) -> bool:
        return self.const is None

    @property
    def title(self) -> str:
        return self.type_name or self.name

    def stand_for(self, other: Value) -> None:
        """Become the same object as `other`, reached in another way."""
        self.kind, self.identity = other.kind, other.identity
        self.name, self.type_name, self.path = other.name, other.type_name, other.path

    def inherit_graph(self) -> None:
        """Derive what is known about this value's graph from its parents."""
        source = hint = None
        if self.link is Link.GRAPH:
            for parent in self.parents:
                if parent.source and (source is None or parent.source.born > source.born):
                    source = parent.source
                if parent.hint and (hint is None or parent.hint.born > hint.born):
                    hint = parent.hint
                if parent.doubt > self.doubt:
                    self.doubt = parent.doubt
        if self.makes_graph:
            source = self
        elif self.op is Op.LOSS and hint and (source is None or hint.born > source.born):
            source = hint
        elif self.op is Op.MEMBER:
            source, hint = None, source or hint
        if source or hint or self.source:
            self.source, self.hint = source, hint


def alternatives(value: Value, limit: int = 8) -> list[Value]:
    """The distinct objects that `value` may be."""
    if value.identity.op is not Op.JOIN:
        return [value.identity]
    found: list[Value] = []
    pending = [value]
    for _ in range(8 * limit):
        if not pending or len(found) == limit:
            break
        candidate = pending.pop().identity
        if candidate.op is Op.JOIN:
            pending += reversed(candidate.parents)
        elif candidate not in found:
            found.append(candidate)
    return found


def owners(value: Value) -> list[Value]:
    """`value` and the modules or objects that hold it, innermost first."""
    chain = [value.identity]
    while chain[-1].owner and chain[-1].owner not in chain:
        chain.append(chain[-1].owner)
    return chain
