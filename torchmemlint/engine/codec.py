"""Rebuilds frozen dataclasses from JSON, checking every value against its declared type."""

from __future__ import annotations

from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_field_types = cache(get_type_hints)


def decode(kind: Any, value: object) -> Any:
    """The inverse of `json.dumps(value, default=vars)`. Raises ValueError."""
    if type(value) is kind:
        return value
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is tuple and isinstance(value, list):
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return tuple(decode(item_kind, item) for item_kind, item in zip(kinds, value, strict=True))
    if origin is Literal and value in arguments:
        return value
    if origin in (Union, UnionType):
        return None if value is None and type(None) in arguments else decode(arguments[0], value)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        fields = _field_types(kind)
        if fields.keys() == value.keys():
            return kind(**{name: decode(fields[name], item) for name, item in value.items()})
    raise ValueError(f"not a {kind}")
