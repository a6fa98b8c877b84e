"""Where and when a value is made: the frame, the loops and the conditions around it."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from torchmemlint.flow.tags import Kind
from torchmemlint.syntax import nodes as n

if TYPE_CHECKING:
    from torchmemlint.flow.python_module import Module
    from torchmemlint.flow.values import Cell, Place, Value
    from torchmemlint.knowledge.frameworks import Hook


class Guard(NamedTuple):
    """A condition known to hold. An implied one is left over from an early `return` or `continue`."""

    key: object
    holds: bool
    implied: bool = False


@dataclass(eq=False)
class Loop:
    """A loop, a comprehension, or the repeated calling of a function by something out of sight."""

    node: n.Node
    frame: Frame
    parent: Loop | None
    guards: tuple[Guard, ...]
    start: int
    end: int = sys.maxsize
    # "parts" runs over the pieces of one step: layers, parameters, the entries of a dict.
    over: Literal["batches", "parts", "calls", "anything"] = "anything"
    subject: n.Expr | None = None
    loader: Value | None = None
    count: int | None = None
    # Which of the trace's values were made while it was followed.
    made: slice = field(default_factory=lambda: slice(0))
    hook: Hook | None = None
    assigned: frozenset[str] = frozenset()
    moves_items: bool = False
    draws_batches: bool = False
    # Along a dimension other than the batch's, such as time.
    runs_along_tensor: bool = False
    steps_environment: bool = False
    carries: dict[Cell, Value] = field(default_factory=dict)

    def spans(self, time: int) -> bool:
        return self.start <= time <= self.end


@dataclass(eq=False)
class Frame:
    """One activation of a function, or a module's top level."""

    module: Module
    function: n.Function | None = None
    enclosing: Frame | None = None
    # Where it was called from.
    caller: Site | None = None
    start: int = 0
    end: int = sys.maxsize
    receiver: Value | None = None
    owner_class: Value | None = None
    in_forward: bool = False
    is_hook: bool = False
    # Statements with a branch that was skipped for a constant, which another caller may set otherwise.
    specialised: list[n.Stmt] = field(default_factory=list)
    yielded: Value | None = None
    cells: dict[str, Cell] = field(default_factory=dict)
    outer_names: set[str] = field(default_factory=set)
    seen: dict[n.Expr, Value] = field(default_factory=dict)

    @property
    def is_of_module(self) -> bool:
        """A method of a module, or of a class with a `forward` whose base is out of sight and may be one."""
        if self.receiver is None or self.receiver.kind is Kind.MODULE:
            return self.receiver is not None
        ancestors = (self.receiver.cls.lineage if self.receiver.cls else None) or []
        unseen = [base.path.partition(".")[0] for base in ancestors if base.kind is not Kind.CLASS]
        has_forward = any(base.block and "forward" in base.block.methods for base in ancestors)
        return has_forward and not sys.stdlib_module_names.issuperset(unseen)


class Context(NamedTuple):
    frame: Frame
    loop: Loop | None = None
    guards: tuple[Guard, ...] = ()
    # None when it depends on something unknown.
    grad: bool | None = True
    default_place: Place | None = "host"


class Site(NamedTuple):
    """A moment of the analysis: the code, the statement around it, and the circumstances."""

    node: n.Node
    statement: n.Stmt
    context: Context
    time: int

    @property
    def frame(self) -> Frame:
        return self.context.frame


def enclosing_loops(context: Context) -> list[Loop]:
    """Innermost first."""
    loops = []
    loop = context.loop
    while loop:
        loops.append(loop)
        loop = loop.parent
    return loops


def call_stack(site: Site) -> list[Site]:
    """`site` and the calls that led to it, innermost first."""
    sites = [site]
    while caller := sites[-1].frame.caller:
        sites.append(caller)
    return sites
