"""What holds memory at this moment, and how to free each part."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torchmemlint.runtime.inventory import LEAST_BYTES, Name, Shares

_CONTENTS = {"optimizer": "optimizer state", "other": "tensors", "objects": "Python objects"}
_STEPS = (
    ("output", "`%reset -f out`"),
    # That leaves the last three outputs in IPython's hidden namespace.
    ("output", "`get_ipython().push(dict(_='', __='', ___=''), interactive=False)`"),
    ("result", "enter `0` at the prompt"),
    # Whatever the shell has noted about an error, the next one replaces.
    ("traceback", "run `1/0` in a cell of its own"),
    ("garbage", "`gc.collect()`"),
)


@dataclass(frozen=True)
class Holding:
    bytes: int
    device: str
    # Such as "parameters" or "arrays", the largest first.
    contents: tuple[str, ...]
    # The memory is freed only when all of these let go.
    holders: tuple[str, ...]
    to_free: tuple[str, ...]


def holdings(shares: Shares) -> tuple[Holding, ...]:
    """The largest first."""
    found = []
    for (names, device), contents in shares.items():
        if contents.total() >= LEAST_BYTES:
            large = [it for it, size in contents.most_common() if size >= LEAST_BYTES]
            kinds = tuple(_CONTENTS.get(it, it) for it in large or [contents.most_common()[0][0]])
            holders = tuple(f"{it.text} ({it.scope})" if it.scope else it.text for it in names)
            found.append(Holding(contents.total(), device, kinds, holders, tuple(_steps(names))))
    return tuple(sorted(found, key=lambda holding: -holding.bytes))


def _steps(names: tuple[Name, ...]) -> Iterator[str]:
    yield from (f"`{name.text}.clear()`" for name in names if name.is_needed)
    variables = [name for name in names if name.kind == "variable" and not name.is_needed]
    for scope in dict.fromkeys(name.scope for name in variables):
        statement = f"`del {', '.join(name.text for name in variables if name.scope == scope)}`"
        yield f"{statement} ({scope})" if scope else statement
    yield from (f"ask the library to drop it from `{it.text}`" for it in names if it.kind == "library")
    yield from (step for kind, step in _STEPS if any(name.kind == kind for name in names))
