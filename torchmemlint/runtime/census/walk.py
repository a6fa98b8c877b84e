"""The walk over Python's objects. It keeps all that it saw alive, so drop it at once."""

from __future__ import annotations

import gc
import mmap
import sys
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from . import sizes
from .frames import is_users_module
from .holder import Holder
from .references import (
    LONGEST_SCAN,
    NUMBERS,
    Layout,
    Layouts,
    Reference,
    array_field,
    capacity,
    empty_slots,
    fields,
    is_array,
    is_atom,
    length,
    members,
)
from .samples import FEWEST_SAMPLES, GrownMembers, samples
from .sizes import ANY, FEWEST_SAMPLED, UNNAMED
from .tensors import Origins, Tensors

_DEEPEST = 24
# A container of up to this many members is read whole, and a longer one is sampled. Containers inside
# containers share the allowance.
_WHOLE = 1024
# An atom that is smaller has no path of its own. Python takes larger objects from the C heap.
_LARGE = 512
_HEADER = 16
_MOST_ATTRIBUTES = 512
_FEW_REFERENCES = 8
# A linked list is cut here, since it cannot be sampled.
_MOST_LINKS = 100_000


class Walk:
    def __init__(
        self,
        closed: Iterable[object] = (),
        origins: Origins | None = None,
        heads: Mapping[sizes.Path, int] = {},
    ) -> None:
        """It never enters `closed`. `heads` are those of an earlier walk's tensors."""
        self.holders: dict[tuple[int, str], Holder] = {}
        self.layouts = Layouts()
        self.seen: dict[int, Any] = {id(item): item for item in closed}
        # Whether the attributes of libraries' classes are walked too.
        self.in_libraries = False
        # If given, the ids of the only containers and instances that it enters.
        self.only: set[int] | None = None
        self.grown: GrownMembers | None = None
        self.tensors = Tensors(origins, heads)
        self._origins = origins
        self.owners: dict[int, Holder] = {}
        self._classes: dict[Holder, type] = {}
        self._links: dict[Holder, int] = {}
        # By the cost of their paths.
        self._pending: dict[int, deque[tuple[Any, Holder, float, float, bool]]] = defaultdict(deque)

    def holder(self, parent: Holder | None, label: str, types: tuple[str, ...] = ()) -> Holder:
        key = id(parent), label
        if (holder := self.holders.get(key)) is None:
            holder = self.holders[key] = Holder(parent, label, types)
        return holder

    def is_users(self, kind: type) -> bool:
        name = vars(type)["__dict__"].__get__(kind).get("__module__")
        return type(name) is str and is_users_module(name)

    def offer(
        self, found: list[Reference], parent: Holder, weight: float = 1, spread: float = 1, flat: bool = False
    ) -> None:
        """`weight` is how many objects each stands for, and `spread` how many siblings share its path.

        If `flat`, all is charged to `parent` itself.
        """
        seen, layouts, own = self.seen, self.layouts, parent.own
        for label, item in found:
            key = id(item)
            if key in seen:
                if owner := self.owners.get(key):
                    parent.note_shared(owner, weight)
                continue
            kind, layout = type(item), layouts.of(item)
            # A module has a dozen of these for its hooks, nearly all empty.
            is_plain = layout.plain or (kind is OrderedDict and not gc.get_referents(item))
            if not is_plain and self._is_out_of_bounds(item, layout):
                continue
            if self.only is not None and key not in self.only and _is_tracked(item):
                continue
            share = weight
            # What many members share is there once, however many they are.
            if weight > 1 and (users := sys.getrefcount(item)) > _FEW_REFERENCES:
                share = max(weight / users, 1)
            seen[key] = item
            if is_plain and not (layout.container and item) and (size := layout.sizeof(item)) < _LARGE:
                own[sizes.OBJECTS] += size * share
                own[sizes.NUMBERS] += share if kind in NUMBERS else 0
            elif flat:
                self._pending[parent.cost].append((item, parent, share, spread, True))
            elif len(parent.path) > _DEEPEST:
                self._pending[parent.cost].append((item, parent.head_of_chain(), share, spread, True))
            else:
                holder = self.holder(parent, label, layout.names)
                holder.count += share
                self.owners[key] = holder
                self._pending[holder.cost].append((item, holder, share, spread, False))

    def _is_out_of_bounds(self, item: Any, layout: Layout) -> bool:
        if layout.opaque or issubclass(type(item), types.ModuleType):
            return True
        if self.in_libraries:
            return False
        return layout.of_a_host or (issubclass(type(item), type) and not self.is_users(item))

    def run(self, graphs: bool = True) -> None:
        while self._pending or (graphs and self.tensors.has_graphs):
            while self._pending:
                waiting = self._pending.pop(min(self._pending))
                while waiting:
                    self._try(*waiting.popleft())
            for item, holder, weight in self.tensors.walk_graphs() if graphs else ():
                if id(item) not in self.seen:
                    self.offer([(UNNAMED, item)], holder, weight, flat=True)

    def _try(self, item: Any, holder: Holder, weight: float, spread: float, flat: bool) -> None:
        if flat:
            self._links[holder] = self._links.get(holder, 0) + 1
        if flat and self._links[holder] > _MOST_LINKS:
            holder.cut = True
            return
        try:
            self._visit(item, holder, weight, spread, flat)
        # Another thread changed it meanwhile, or it is only half built.
        except Exception:
            holder.unreadable = True

    def _visit(self, item: Any, holder: Holder, weight: float, spread: float, flat: bool) -> None:
        layout, own = self.layouts.of(item), holder.own
        size = layout.sizeof(item) + _HEADER
        if self._origins and (place := self._origins.of_object(item)):
            holder.note_origin(place, size * weight)
        if not layout.plain:
            size -= self._count_data(item, layout, holder, weight)
            # Members that last have not been replaced, even if all their tensors have.
            if holder.label.startswith("[") and layout.has_weak_references and not layout.container:
                holder.note_data(item)
            found = fields(item, layout)
            if not flat and not layout.container and type(item) is not types.FrameType:
                holder.items += len(found) * weight
                if holder.label == ANY:
                    holder.note_attributes((label for label, _ in found), weight)
            if len(found) > _MOST_ATTRIBUTES:
                found = [(ANY, other) for _, other in found]
            if layout.instance_dict and type(names := layout.instance_dict(item)) is dict:
                self.seen[id(names)] = names
                size += names.__sizeof__()
            self.offer(found, holder, weight, spread, flat)
        own[sizes.OBJECTS] += size * weight
        if size > _LARGE:
            own[sizes.LARGE_OBJECTS] += size * weight
        count = filled = length(item, layout)
        if not flat:
            limit = capacity(item, layout)
            if not limit and (empty := _slots_set_aside(item, layout, count, spread)):
                filled -= empty
                limit = filled, count
            holder.items += filled * weight
            if limit:
                holder.note_capacity(*limit, weight)
            # A tuple beside bounded containers is a key of their dict.
            elif layout.container is not tuple:
                holder.unlimited += (1 + count) * weight
        if count:
            self._visit_members(item, layout, count, holder, weight, spread, flat)

    def _count_data(self, item: Any, layout: Layout, holder: Holder, weight: float) -> int:
        """Gives the bytes of it that the object's own size includes."""
        kind, own = type(item), holder.own
        if is_array(layout):
            data: int = array_field(item, "nbytes") if array_field(item, "flags").owndata else 0
            own[sizes.ARRAYS] += data * weight
            holder.note_data(item)
            return data
        if issubclass(kind, torch.Tensor):
            self.tensors.count(item, holder, weight)
        elif issubclass(kind, torch.UntypedStorage):
            self.tensors.count_storage(item, holder, weight, "other")
        elif issubclass(kind, torch.optim.Optimizer):
            holder.role = "optimizer"
        elif issubclass(kind, torch.nn.Module):
            own[sizes.MODULES] += weight
        elif issubclass(kind, type):
            self._classes[holder] = item
        elif kind is types.TracebackType:
            own[sizes.FRAMES] += weight
        elif kind is mmap.mmap and not item.closed:
            own[sizes.ARRAYS] += len(item) * weight
            own[sizes.MAPPED] += len(item) * weight
        elif layout.is_node:
            self.tensors.add_graph(item, holder, weight)
        elif layout.sealed:
            own[sizes.SEALED] += weight
        return 0

    def _visit_members(
        self, item: Any, layout: Layout, count: int, holder: Holder, weight: float, spread: float, flat: bool
    ) -> None:
        if count <= max(_WHOLE / spread, FEWEST_SAMPLED):
            strata = [(members(item, layout, 1, holder.collapsed and layout.container is not dict), 1.0)]
        else:
            strata = list(samples(item, self.layouts, spread))
            if self.grown and weight == 1 and count <= LONGEST_SCAN:
                strata[:0] = self._grown_members(self.grown, item, strata[0][0])
        for found, each in strata:
            self._offer_members(found, holder, weight * each, spread, flat)
        if holder.parent and (owner := self._classes.get(holder.parent)):
            newest = (member for found, _ in strata for _, member in found[-1:])
            holder.lists_instances |= any(type.__subclasscheck__(owner, type(member)) for member in newest)

    def _grown_members(
        self, grown: GrownMembers, item: Any, sample: list[Reference]
    ) -> list[tuple[list[Reference], float]]:
        """Each stands for itself alone."""
        if grown.is_weighing and not _are_numbers(sample):
            grown.weigh(item, self.layouts)
        found = [(ANY, member) for member in grown.of(item, self.layouts)]
        return [(found, 1)] if found else []

    def _offer_members(
        self, found: list[Reference], holder: Holder, weight: float, spread: float, flat: bool
    ) -> None:
        if _are_numbers(found):
            numbers = {id(member): member for _, member in found if member is not None}
            # One number that fills many slots is there once.
            each = weight if len(numbers) > 1 else 1
            holder.own[sizes.OBJECTS] += sum(map(sys.getsizeof, numbers.values())) * each
            holder.own[sizes.NUMBERS] += len(found) * weight
        else:
            self.offer(found, holder, weight, spread * len(found) if found[0][0] == ANY else spread, flat)


def _are_numbers(found: list[Reference]) -> bool:
    return all(is_atom(kind := type(member)) and kind in NUMBERS for _, member in found)


def _slots_set_aside(item: Any, layout: Layout, count: int, spread: float) -> int:
    if layout.container not in (list, None) or not FEWEST_SAMPLES < count <= LONGEST_SCAN / spread:
        return 0
    empty = empty_slots(item, layout)
    # A few such members are markers, or numbers like the others.
    return empty if _FEW_REFERENCES < empty < count else 0


def _is_tracked(item: Any) -> bool:
    """By the collector. A tensor's Python object may have been made only now, by the walk."""
    return gc.is_tracked(item) and not issubclass(type(item), torch.Tensor)
