"""All that holds one object."""

from __future__ import annotations

import gc
import sys
import types
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch

from .census import undisturbed
from .graphs import nodes_behind, saved_by
from .literals import Source
from .references import Layouts, Reference, fields, is_atom, labelled, length, members
from .roots import Root, Roots
from .sizes import GARBAGE, OUTSIDE, Path
from .storages import graph_of, storages_of
from .strays import all_strays

_MOST_PATHS = 20
_MOST_NUMBERED = 100_000


def owners(reference: list[Any]) -> list[Path]:
    """The shortest path from each variable that leads to the one object in the list, or to its memory."""
    with undisturbed():
        return _variables(reference[0]) or _stray(reference)


def _variables(target: Any) -> list[Path]:
    roots = Roots()
    search = _Search(target, roots)
    for group in roots.groups():
        search.start_from(group)
    libraries = roots.of_all_libraries()
    if search.can_reach([item for _, names in libraries for item in names.values()]):
        search.start_from(libraries)
    return search.paths()


def _stray(reference: list[Any]) -> list[Path]:
    roots = Roots()
    outside, garbage, _ = all_strays(roots.frames)
    search = _Search(reference[0], roots)
    for root, items in ((GARBAGE, garbage), (OUTSIDE, outside)):
        for item in items:
            name = f".<{search.layouts.of(item).names[0].rpartition('.')[2]}>"
            if item is not reference[0] and item is not reference and search.can_reach([item]):
                search.start((root, name), item)
                if paths := search.paths():
                    return paths[:1]
    return [(OUTSIDE, ".<no variable>")]


class _Search:
    def __init__(self, target: Any, roots: Roots) -> None:
        self.layouts = Layouts()
        self._target = target
        self._memory = set(_memory_of(target, self.layouts))
        self._starts: list[tuple[Path, Any]] = []
        closed = (*roots.frames, *roots.namespaces)
        self._seen: dict[int, Any] = {id(item): item for item in closed}
        self._passed = {*self._seen, *map(id, list(sys.modules.values()))}
        self._referrers: dict[int, list[tuple[int, str]]] = defaultdict(list)
        # The objects that are the target or have its memory, and how.
        self._ends: dict[int, Path] = {}

    def can_reach(self, level: list[Any]) -> bool:
        """A quick look that names nothing. What it has passed in vain is not looked at again."""
        while level:
            new = {id(item): item for item in level if id(item) not in self._passed}
            self._passed.update(new)
            tensors = [item for item in new.values() if issubclass(type(item), torch.Tensor)]
            if id(self._target) in new or any(self._end(item) is not None for item in tensors):
                return True
            level = gc.get_referents(*(item for item in new.values() if not self.layouts.of(item).opaque))
        return False

    def start_from(self, group: list[Root]) -> None:
        for root, names in group:
            for label, item in labelled(names):
                self.start((root, label), item)

    def start(self, path: Path, item: Any) -> None:
        self._starts.append((path, item))
        pending = [item]
        while pending:
            item = pending.pop()
            if id(item) in self._seen:
                continue
            self._seen[id(item)] = item
            if (end := self._end(item)) is not None:
                self._ends[id(item)] = end
                continue
            for label, other in self._references(item):
                if other is self._target or not is_atom(type(other)):
                    self._referrers[id(other)].append((id(item), label))
                    pending.append(other)

    def _references(self, item: Any) -> list[Reference]:
        layout = self.layouts.of(item)
        if layout.opaque or issubclass(type(item), types.ModuleType):
            return []
        try:
            found = fields(item, layout)
            count = length(item, layout)
            if layout.container in (list, tuple, deque) and count <= _MOST_NUMBERED:
                numbered = enumerate(list(layout.container.__iter__(item)))
                return found + [(f"[{index}]", member) for index, member in numbered]
            return found + (members(item, layout, most_keys=_MOST_NUMBERED) if count else [])
        # Another thread changed it meanwhile, or it is only half built.
        except (RuntimeError, TypeError, ValueError, AttributeError, ReferenceError):
            return []

    def _end(self, item: Any) -> Path | None:
        if item is self._target:
            return ()
        if not self._memory or not issubclass(type(item), torch.Tensor) or self.layouts.of(item).opaque:
            return None
        if self._has_memory(item):
            return ()
        in_graph = any(map(self._has_memory, saved_by(nodes_behind([graph_of(item)]))))
        return (".grad_fn",) if in_graph else None

    def _has_memory(self, tensor: Any) -> bool:
        return any(storage._cdata in self._memory for storage in storages_of(tensor))

    def paths(self) -> list[Path]:
        """Walks back from the ends, and stops at what a variable names: the rest only leads to that."""
        named = {id(item) for _, item in self._starts}
        ways = dict(self._ends)
        pending = deque(ways)
        while pending:
            key = pending.popleft()
            for referrer, label in self._referrers.get(key, ()):
                if referrer not in ways:
                    ways[referrer] = (label, *ways[key])
                    if referrer not in named:
                        pending.append(referrer)
        found = [(*path, *ways[id(item)]) for path, item in self._starts if id(item) in ways]
        source = Source()
        source.read()
        on_the_way = (self._seen[key] for key in ways)
        classes = {name for item in on_the_way for name in self.layouts.of(item).names}
        return list(dict.fromkeys(source.shown(path, classes) for path in found))[:_MOST_PATHS]


def _memory_of(target: Any, layouts: Layouts) -> Iterator[int]:
    """The storages of a tensor, or of a module's tensors."""
    if issubclass(type(target), torch.Tensor):
        yield from (storage._cdata for storage in storages_of(target))
    elif issubclass(type(target), torch.nn.Module):
        for group in ("_parameters", "_buffers", "_modules"):
            for member in dict.values(layouts.dict_of(target).get(group, {})):
                yield from _memory_of(member, layouts)
