"""A high-water mark as the parent gets it: what was alive there, and which variables held it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from ...census.frames import Place
from ...census.sizes import PARTS, Path
from .ledger import GRAIN, Account, Block, HighWaterMark, Ledger, Name
from .timeline import part_of

_MOST_LINES = 8
# A variable is worth a remedy from either of these pairs of a share of the peak and bytes.
_WORTH = ((0.05, 256_000), (0.01, 10_000_000))
# One block that is this share of a variable is named by its own path.
_NEARLY_ALL = 0.9


def record(
    ledger: Ledger, account: Account, mark: HighWaterMark, shown: Callable[[Path], Path], is_settled: bool
) -> dict[str, Any]:
    """`is_settled` says that what is still alive and unread will stay so."""
    alive = account.alive_at(mark)
    parts: Counter[str] = Counter(dict.fromkeys(PARTS, 0))
    lines: dict[Place, Counter[str]] = defaultdict(Counter)
    for block in alive:
        parts[part_of(block.role)] += block.size
        if block.place:
            lines[block.place][part_of(block.role)] += block.size
    top = sorted(lines.items(), key=lambda line: -line[1].total())[:_MOST_LINES]
    names: dict[Block, Name] = {}
    for variable in reversed(list(mark.names.values())):
        names.update(variable)
    held = [block for block in alive if block in names and part_of(block.role) in ("activations", "other")]
    unread = (block for block in held if block.read < mark.time and (is_settled or block.died <= ledger.time))
    # If a graph had saved it, a later backward pass would have read it.
    dead = [block for block in unread if block.in_graph <= ledger.last_backward]
    return {
        "bytes": mark.highest,
        "at": mark.place,
        "stage": mark.stage,
        "step": mark.step,
        "parts": dict(parts),
        "lines": [(place, sizes.total(), sizes.most_common(1)[0][0]) for place, sizes in top],
        "held": _by_variable(held, names, mark.bytes, shown),
        "avoidable": _by_variable(dead, names, mark.bytes, shown),
        "fronts": [_pareto(front) for front in mark.best_fronts()],
        "graph_bytes": sum(block.size for block in alive if block.in_graph and block.role == "forward"),
    }


def _by_variable(
    blocks: Iterable[Block], names: dict[Block, Name], peak: int, shown: Callable[[Path], Path]
) -> list[dict[str, Any]]:
    groups: dict[Name, list[Block]] = defaultdict(list)
    for block in blocks:
        groups[Name(names[block].path[:2], names[block].bound_at)].append(block)
    found: list[dict[str, Any]] = []
    for name, group in groups.items():
        size, largest = sum(block.size for block in group), max(group, key=lambda block: block.size)
        last = max(group, key=lambda block: block.read)
        if any(size >= max(peak * share, least) for share, least in _WORTH):
            path = names[largest].path if largest.size > size * _NEARLY_ALL else name.path
            found.append(
                {"path": shown(path), "bytes": size, "bound_at": name.bound_at, "last_used_at": last.read_at}
            )
    return sorted(found, key=lambda part: -part["bytes"])[:_MOST_LINES]


def _pareto(front: dict[int, float]) -> list[tuple[int, float]]:
    """The moments that could be the peak at some batch size. The others are dropped."""
    most = -1.0
    for grains in sorted(front, reverse=True):
        if front[grains] > most:
            most = front[grains]
        else:
            del front[grains]
    return [((grains + 1) * GRAIN, each) for grains, each in front.items()]
