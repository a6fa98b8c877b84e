"""One census. It keeps all that it saw alive, so drop it at once."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import torch

from .holder import Holder
from .references import Reference, labelled
from .roots import Root, Roots
from .samples import GrownMembers
from .sizes import GARBAGE, OUTSIDE, Path, Size
from .storages import unobserved
from .strays import Survivors, all_strays, classes_on_cycles, new_garbage
from .tensors import Origins
from .walk import Walk


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """A walk makes many objects, which would set off the collector and so change what it measures."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        with unobserved():
            yield
    finally:
        if enabled:
            gc.enable()


class Earlier(NamedTuple):
    """What one census tells the next, so that an object stays with its holder."""

    # The number of the graph node of each tensor that has a path to itself.
    heads: Mapping[Path, int] = {}
    # The ids of the objects that were not charged straight to a variable.
    nested: Collection[int] = ()
    # For each class of strays: their number, their size, and whether both had stayed as they were. Torch's
    # own registries are such, and take a second to walk.
    strays: Mapping[Path, tuple[int, Size, bool]] = {}


class Census:
    """To be taken `undisturbed`.

    It starts from the user's modules and from the running frames. The libraries' own state and the older
    strays cost seconds, so it has only those roots of theirs that are `followed`. `arguments` are those of a
    call that is beginning, which no frame of the program's holds yet.
    """

    def __init__(
        self,
        *,
        followed: Collection[str] = (),
        survivors: Survivors | None = None,
        origins: Origins | None = None,
        earlier: Earlier | None = None,
        grown: GrownMembers | None = None,
        failed: Iterable[FrameType] = (),
        arguments: object = None,
    ) -> None:
        roots = Roots(failed)
        with_strays = OUTSIDE in followed or GARBAGE in followed
        # Before the walk, whose own references would count.
        outside, garbage, ids = all_strays(roots.frames) if with_strays else new_garbage(survivors)
        spaces = (*roots.namespaces, sys.modules)
        self._origins = origins
        self._earlier = earlier or Earlier()
        self._stray_counts: dict[Path, int] = {}
        self._aliases: list[tuple[list[Reference], Holder]] = []
        self._walk = walk = Walk((*roots.frames, *spaces), origins, self._earlier.heads)
        self.tensors = walk.tensors
        walk.grown = grown
        *near, libraries = roots.groups(followed)
        for group in near:
            self._start_from(group)
        if arguments is not None:
            self._start_from([(OUTSIDE, {"args": arguments})])
        for found, holder in self._aliases:
            walk.offer(found, holder)
        walk.run()
        walk.in_libraries, walk.grown = True, None
        self._start_from(libraries)
        walk.run()
        walk.in_libraries, walk.only = False, ids
        # The objects that are held from outside, by their label.
        self.outside = self._start_from_strays(OUTSIDE, [it for it in outside if not _is_tensor(it)])
        self.garbage = self._start_from_strays(GARBAGE, garbage)
        # Torch's own references make a tensor seem held from outside, though a list or garbage holds it.
        self.outside.update(self._start_from_strays(OUTSIDE, list(filter(_is_tensor, outside))))
        self.holders: list[Holder] = list(walk.holders.values())
        # A holder is made after its parent.
        for holder in reversed(self.holders):
            holder.add_to_parent()

    def _start_from(self, group: list[Root]) -> None:
        for root, names in group:
            holder = self._walk.holder(None, root)
            holder.items += len(names)
            # Of two names for one object, a private one is the worse.
            found = sorted(labelled(names), key=lambda reference: reference[0].startswith("._"))
            # A loop's variable would take a different object from its holder each time.
            nested = () if self._walk.in_libraries else self._earlier.nested
            self._aliases.append(([pair for pair in found if id(pair[1]) in nested], holder))
            self._walk.offer([pair for pair in found if id(pair[1]) not in nested], holder)
        self._walk.run(graphs=False)

    def _start_from_strays(self, root: str, items: list[Any]) -> dict[str, list[Any]]:
        walk = self._walk
        by_class: dict[str, list[Any]] = defaultdict(list)
        for item in items:
            layout = walk.layouts.of(item)
            # A census gives storages and graph nodes their Python objects, and is itself held by a statement.
            is_wrapper = type(item) is torch.UntypedStorage or (layout.is_node and not layout.instance_dict)
            if id(item) not in walk.seen and not layout.opaque and not is_wrapper:
                by_class[f".<{layout.names[0].removeprefix('__main__.').removeprefix('builtins.')}>"].append(
                    item
                )
        on_cycles = classes_on_cycles(items) if root == GARBAGE else set()

        def rank(label: str) -> tuple[object, ...]:
            """Any member of a cycle leads to all of it, and the user's own class says most."""
            kind = type(by_class[label][0])
            is_built_in = walk.layouts[id(kind)].names[0].startswith(("builtins.", "collections."))
            return id(kind) not in on_cycles, not walk.is_users(kind), is_built_in, label

        for label in sorted(by_class, key=rank):
            self._start_from_class(root, label, by_class[label])
        return by_class

    def _start_from_class(self, root: str, label: str, items: list[Any]) -> None:
        walk, parent = self._walk, self._walk.holder(None, root)
        self._stray_counts[root, label] = len(items)
        count, size, is_settled = self._earlier.strays.get((root, label), (0, Size(), False))
        if is_settled and count == len(items):
            walk.holder(parent, label).own[:] = size
            return
        if root == OUTSIDE and _is_tensor(items[0]):
            items = [item for item in items if not self.tensors.may_be_counted(item)]
        walk.offer([(label, item) for item in items], parent, spread=len(items))
        walk.run()
        if self._origins and root == OUTSIDE:
            for number in _hook_numbers(items):
                walk.holder(parent, label).note_hook("node hook", self._origins.of_hook(number))

    @property
    def seen(self) -> Iterable[int]:
        return self._walk.seen

    def paths_of(self, items: Iterable[object]) -> list[Path]:
        return [holder.path for item in items if (holder := self._walk.owners.get(id(item)))]

    def total(self) -> Size:
        return Size.sum(holder.whole for holder in self.holders if not holder.parent)

    def largest(self, measure: str, count: int) -> list[tuple[Path, float]]:
        """The variables with the most of one of `Size`'s measures."""
        sizes: list[tuple[Path, float]]
        sizes = [(it.path, getattr(Size(*it.whole), measure)) for it in self.holders if len(it.path) == 2]
        return sorted(sizes, key=lambda entry: -entry[1])[:count]

    def for_the_next(self) -> Earlier:
        owners = self._walk.owners.items()
        nested = {key for key, it in owners if it.items and len(it.path) > 2 and not it.collapsed}
        strays = {}
        for holder in self.holders:
            if holder.path[0] == OUTSIDE and (count := self._stray_counts.get(holder.path)):
                now = count, Size(*holder.whole)
                strays[holder.path] = *now, now == self._earlier.strays.get(holder.path, ())[:2]
        return Earlier(self.tensors.heads, nested, strays)


def _is_tensor(item: object) -> bool:
    return issubclass(type(item), torch.Tensor)


def _hook_numbers(items: list[Any]) -> Iterator[int]:
    """Autograd keeps hooks in an ordered dict, by the numbers of their handles."""
    for item in items:
        if type(item) is OrderedDict:
            yield from (key for key, hook in dict.items(item) if type(key) is int and callable(hook))
