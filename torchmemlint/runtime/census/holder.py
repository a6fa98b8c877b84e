"""One path of a census, and what is charged to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from operator import add
from typing import TYPE_CHECKING, Any

from .sizes import ANY, UNNAMED, Path, Size

if TYPE_CHECKING:
    from .frames import Place, Position

_REPEATS_OF_A_CHAIN = 4
# More than any path to a weight, which would otherwise move from its model when an optimizer is given it.
_OPTIMIZER, _COST_OF_AN_OPTIMIZER = "torch.optim.optimizer.Optimizer", 100
_CALLABLES = (
    "builtins.method",
    "builtins.function",
    "builtins.builtin_function_or_method",
    "functools.partial",
)


class Holder:
    # What follows has a default, since few holders need their own.
    # The entries that a bounded container has, and may have.
    capacity: tuple[float, float] | None = None
    # The objects at this path that have no such limit, and their members.
    unlimited = 0.0
    # Those three of the paths below it that have bounded containers, and their bytes.
    capped: tuple[float, ...] = ()
    # Of a large container's members, how many have each attribute.
    attributes: dict[str, float] | None = None
    # Whether it heads a linked list, whose links have no paths of their own.
    chain = False
    # Whether it was too large to be walked to its end.
    cut = False
    # Whether an object here could not be read, so that its size says nothing.
    unreadable = False
    # Whether it is a class's container of its own instances.
    lists_instances = False
    # Of its tensors that are not on the host.
    device: str | None = None
    # The numbers of the oldest and the newest graph node below it.
    serials: tuple[int, int] | None = None
    # The first and last storage, array or member below it. If both are gone next time, all was replaced.
    witnesses: tuple[Any, ...] = ()
    # Bytes by the line that made them, and by whether that is only the line of an input.
    made: Counter[tuple[Place, bool]] | None = None
    # The line that makes its new graph out of its old one.
    extended_at: Place | None = None
    # What autograd holds below it, by the kind of hook and the line that gave it that.
    hooks: Counter[tuple[str, Position]] | None = None
    # How many large objects it refers to that are charged to other containers.
    shares: Counter[Path] | None = None

    def __init__(self, parent: Holder | None, label: str, types: tuple[str, ...] = ()) -> None:
        self.parent = parent
        self.label = label
        # The class of its first object, and the bases of that.
        self.types = types
        self.path: Path = (*parent.path, label) if parent else (label,)
        # How hard the path is to read. Of two that lead to an object, it is charged to the easier.
        self.cost: int = (parent.cost if parent else 0) + 1 + label.startswith("._")
        self.cost += 4 * (label.startswith(UNNAMED) or (bool(types) and types[0] in _CALLABLES))
        self.cost += _COST_OF_AN_OPTIMIZER * (_OPTIMIZER in types)
        self.collapsed: bool = label == ANY or bool(parent and parent.collapsed)
        # "optimizer" from an optimizer down.
        self.role: str | None = parent.role if parent else None
        # Laid out as a `Size`: what is charged here, and that with all below it.
        self.own = [0.0] * len(Size._fields)
        self.whole = self.own
        # The objects at this path, and their members.
        self.count = self.items = 0.0

    @property
    def is_optimizer_state(self) -> bool:
        """Whether it is `optimizer.state[weight][name]`."""
        return self.role == "optimizer" and self.path[-3:-2] == (".state",)

    @property
    def unset_attributes(self) -> float:
        """Those that some of the members have and the others have not, as with a cached property."""
        return sum(max(self.count - count, 0) for count in (self.attributes or {}).values())

    def lineage(self) -> list[Holder]:
        """From the root down to this one."""
        return [*self.parent.lineage(), self] if self.parent else [self]

    def head_of_chain(self) -> Holder:
        """Where a path that has become too long began to repeat itself."""
        lineage = self.lineage()[1:]
        links = Counter((holder.label, holder.types) for holder in lineage)
        repeated = {types for (_, types), count in links.items() if count >= _REPEATS_OF_A_CHAIN}
        head = next((holder for holder in lineage if holder.types in repeated), self)
        head.chain = True
        return head

    def note_capacity(self, filled: int, limit: int, weight: float) -> None:
        before = self.capacity or (0, 0)
        self.capacity = before[0] + filled * weight, before[1] + limit * weight

    def note_origin(self, place: Place, size: float, of_an_input: bool = False) -> None:
        if self.made is None:
            self.made = Counter()
        self.made[place, of_an_input] += round(size)

    def note_hook(self, kind: str, position: Position) -> None:
        if any(position):
            self.hooks = (self.hooks or Counter()) + Counter([(kind, position)])

    def note_attributes(self, labels: Iterable[str], weight: float) -> None:
        if self.attributes is None:
            self.attributes = {}
        for label in labels:
            self.attributes[label] = self.attributes.get(label, 0) + weight

    def note_nodes(self, oldest: int, newest: int) -> None:
        before = self.serials or (oldest, newest)
        self.serials = min(before[0], oldest), max(before[1], newest)

    def note_data(self, data: object) -> None:
        self.witnesses = self.witnesses[0] if self.witnesses else data, data

    def note_shared(self, owner: Holder, weight: float) -> None:
        if owner is not self and len(owner.path) > 2:
            if self.shares is None:
                self.shares = Counter()
            self.shares[owner.path] += round(weight)

    def add_to_parent(self) -> None:
        if parent := self.parent:
            parent.whole = list(map(add, parent.whole, self.whole))
            capped = self.capped
            if self.capacity:
                capped = *self.capacity, self.unlimited, Size(*self.whole).total
            if capped:
                parent.capped = tuple(map(add, parent.capped or (0, 0, 0, 0), capped))
            if self.cut:
                parent.cut = True
            if self.device:
                parent.device = self.device
            if self.serials:
                parent.note_nodes(*self.serials)
            if self.witnesses:
                # Children come last to first.
                parent.witnesses = self.witnesses[0], (parent.witnesses or self.witnesses)[1]
            if self.made:
                parent.made = self.made + (parent.made or Counter())
            if self.shares:
                parent.shares = self.shares + (parent.shares or Counter())
