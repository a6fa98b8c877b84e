"""What `confirm` asks of the runtime, and what it gets. Both sides import this file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..census.sizes import Size

# The line and column of an `ast` node.
Position = tuple[int, int]
# Its start, and then its end.
Extent = tuple[int, int, int, int]

# Fewer readings than this show no trend.
FEWEST_READINGS = 5


class Cost(NamedTuple):
    """What a gauge saw in one step."""

    # What is alive, the graphs behind it, and the part of its storages that no tensor shows.
    held: Size = Size()
    graph: Size = Size()
    out_of_view: Size = Size()
    # What the line adds to the peak, and to the time of the step.
    peak: float = 0
    seconds: float = 0
    # The holder's tensors or hooks.
    items: float = 0
    # Whether the line has ever brought in a graph, and whether all of the last step's graph has gone.
    feeds: bool = False
    is_fresh: bool = False
    # Whether the holder has only slices, and others that are alive show all the rest of their tensors.
    is_shared_out: bool = False
    # In words: more about the figures; why they are not the line's doing; why their absence proves nothing.
    remark: str = ""
    refutation: str = ""
    doubt: str = ""

    @staticmethod
    def from_json(members: list[Any]) -> Cost:
        held, graph, out_of_view, *rest = members
        return Cost(Size(*held), Size(*graph), Size(*out_of_view), *rest)


# test: an expression whose outcomes have to be seen.
# schedule: the items of a loop round the steps. It is false once begun, and true at the last item.
# use: a call that may run a backward pass through what the statement keeps.
# caller: a call that leads to the statement.
# hidden: code that may turn at any step, and cannot be followed.
# unread: the project, if it has too many files to follow.
ConditionKind = Literal["test", "schedule", "use", "caller", "hidden", "unread"]
PROBED: tuple[ConditionKind, ...] = ("test", "schedule", "use")


class Condition(NamedTuple):
    """Code that may change the statement's outcome later in a run."""

    kind: ConditionKind
    path: str
    extent: Extent
    text: str
    awaited: tuple[bool, ...] = ()


@dataclass(frozen=True)
class Site:
    """One statement to watch."""

    id: int
    path: str
    gauge: str
    statement: Position
    # The loop, comprehension, function or lambda that repeats it.
    step: Position | None = None
    # The lambda or comprehension in the statement that holds the flagged code.
    inner: Position | None = None
    # The flagged call or decorator.
    focus: Extent | None = None
    # Expressions without calls for what keeps the memory.
    holders: tuple[str, ...] = ()
    conditions: tuple[Condition, ...] = ()

    @property
    def paths(self) -> set[str]:
        """The files that get its probes."""
        return {self.path, *(it.path for it in self.conditions if it.kind in PROBED)}


@dataclass(frozen=True)
class Variant:
    """A file's text, as written or with a remedy, and where the site lies in it."""

    text: str
    site: Site


@dataclass(frozen=True)
class Snippet:
    written: Variant
    remedied: Variant | None
    gpu_only: bool = False


@dataclass(frozen=True)
class Plan:
    steps: int
    # For a real program.
    sites: list[Site] = field(default_factory=list)
    # For snippets: the seconds that each may take, and the file that resolves imports.
    snippets: list[Snippet] = field(default_factory=list)
    seconds: float = 0
    may_cut_short: bool = False
    resolver: str = ""

    @staticmethod
    def from_json(members: dict[str, Any]) -> Plan:
        members = _tupled(members)
        snippets = [
            Snippet(_variant(it["written"]), it["remedied"] and _variant(it["remedied"]), it["gpu_only"])
            for it in members["snippets"]
        ]
        return Plan(**{**members, "sites": list(map(_site, members["sites"])), "snippets": snippets})


def _tupled(value: Any) -> Any:
    """JSON has made lists of the tuples."""
    if isinstance(value, dict):
        return {key: _tupled(item) for key, item in value.items()}
    return tuple(map(_tupled, value)) if isinstance(value, list) else value


def _site(members: Any) -> Site:
    conditions = tuple(Condition(*it) for it in members["conditions"])
    return Site(**{**members, "conditions": conditions})


def _variant(members: Any) -> Variant:
    return Variant(members["text"], _site(members["site"]))
