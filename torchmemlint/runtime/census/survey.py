"""A rough weight for each library's own state, in a fraction of the time that naming it would take."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from types import CodeType
from typing import Any

import torch

from .census import Census
from .holder import Holder
from .references import Layouts, array_field, is_array
from .roots import Roots
from .sizes import GARBAGE, OUTSIDE, Size
from .tensors import Tensors

_OBJECT_BYTES = 64
_PLAIN, _TEXT, _TENSOR, _ARRAY, _CLASS, _OWN = range(6)


def survey() -> dict[str, float]:
    """Bytes by root, of what an ordinary census does not reach. To be taken `undisturbed`."""
    scale = Scale([*Census().seen, *map(id, list(sys.modules.values()))])
    weights = {root: scale.weigh(list(names.values())) for root, names in Roots().of_all_libraries()}
    strays = scale.weigh([item for item in gc.get_objects() if id(item) not in scale.seen], strays=True)
    return {**weights, OUTSIDE: strays, GARBAGE: strays}


class Scale:
    def __init__(self, seen: Iterable[int]) -> None:
        self.seen = set(seen)
        self._layouts = Layouts()
        self._kinds: dict[int, int] = {}
        self._tensors = Tensors()

    def weigh(self, level: list[Any], strays: bool = False) -> float:
        """What is left for the strays includes the watcher's own objects, so only their data counts."""
        seen, kinds, holder = self.seen, self._kinds, Holder(None, "")
        data = count = depth = 0
        while level:
            entered = []
            for item in level:
                # Most references are to these. It costs less to count one twice than to remember it.
                cls = type(item)
                if cls is str:
                    data += len(item)
                    continue
                if cls is int or cls is float:
                    count += 1
                    continue
                if item is None or cls is bool or cls is CodeType or id(item) in seen:
                    continue
                if (kind := kinds.get(id(cls))) is None:
                    kind = kinds[id(cls)] = self._kind(item)
                # As in a census, an instance does not lead to its class.
                if kind == _CLASS and depth:
                    continue
                seen.add(id(item))
                if kind == _TEXT:
                    data += len(item)
                elif kind != _OWN:
                    entered.append(item)
                    if kind == _TENSOR:
                        self._tensors.count(item, holder, 1)
                    elif kind == _ARRAY:
                        data += array_field(item, "nbytes")
            level, count, depth = gc.get_referents(*entered), count + len(entered), depth + 1
        list(self._tensors.walk_graphs())
        return data + Size(*holder.own).total + (0 if strays else count * _OBJECT_BYTES)

    def _kind(self, item: Any) -> int:
        kind, layout = type(item), self._layouts.of(item)
        if kind is bytes or kind is bytearray:
            return _TEXT
        if layout.opaque:
            return _OWN
        if issubclass(kind, type):
            return _CLASS
        return _TENSOR if issubclass(kind, torch.Tensor) else _ARRAY if is_array(layout) else _PLAIN
