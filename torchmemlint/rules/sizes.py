"""How many weights a layer has, where its sizes are constants."""

from __future__ import annotations

from torchmemlint.flow.trace import Operation
from torchmemlint.knowledge.layers import SIZINGS


def weight_count(build: Operation) -> int | None:
    type_name = build.result.type_name
    sizing = SIZINGS.get(type_name[3:]) if type_name.startswith("nn.") else None
    if sizing is None:
        return None
    given = {**dict(zip(sizing.arguments, build.args, strict=False)), **build.keywords}
    sizes = {name: value.const for name, value in given.items() if isinstance(value.const, int)}
    # These make a layer smaller, so they must be known if they are given.
    if any(name in given and name not in sizes for name in ("groups", "proj_size")):
        return None
    try:
        return sizing.count(sizes)
    except KeyError:
        return None
