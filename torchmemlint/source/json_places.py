"""Where the values lie in a JSON text that is known to be valid."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

_GAP = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder(strict=False)


def items(text: str, start: int) -> Iterator[tuple[object, slice]]:
    """The values of the array at offset `start`; for an object, its keys and values in turn."""
    position = _after_gap(text, start + 1)
    while text[position] not in "]}":
        value, stop = _DECODER.raw_decode(text, position)
        yield value, slice(position, stop)
        position = _after_gap(text, stop)


def member(text: str, start: int, key: str) -> slice | None:
    """The value of `key` in the object at or after offset `start`. As in `json.loads`, the last counts."""
    stream = items(text, _after_gap(text, start))
    places = {name: place for (name, _), (_, place) in zip(stream, stream, strict=True)}
    return places.get(key)


def _after_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    return gap.end() if gap else position
