"""The state of the analysis while it follows one entry point: values made so far, and cells' contents."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from torchmemlint.findings import SourceError
from torchmemlint.flow.project import Project
from torchmemlint.flow.python_module import Module
from torchmemlint.flow.sites import Context, Frame, Loop, Site
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.trace import Escape, Operation, Trace
from torchmemlint.flow.values import CONTAINERS, DATA_KINDS, UNSET, Cell, Value
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax.outline import Block, Line

Changes = dict[Cell, "Value | None"]
_new_tuple = tuple.__new__


@dataclass
class Arguments:
    positional: list[Value] = field(default_factory=list)
    keywords: dict[str, Value] = field(default_factory=dict)
    # Starred arguments whose members are not known.
    spread: list[Value] = field(default_factory=list)

    def all(self) -> list[Value]:
        return [*self.positional, *self.keywords.values(), *self.spread]

    def get(self, position: int, keyword: str = "") -> Value | None:
        return self.positional[position] if position < len(self.positional) else self.keywords.get(keyword)


@dataclass
class Exits:
    """The states in which control leaves a function or a loop's body early."""

    mark: int
    states: list[Changes] = field(default_factory=list)
    breaks: list[Changes] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)


class Machine(ABC):
    def __init__(self, project: Project) -> None:
        self.project = project
        self.trace = Trace()
        self.scopes: dict[Module, Frame] = {}
        self.context = Context(self.scope_of(project.main))
        self.statement = _nowhere(project.main)
        self.node: n.Node = self.statement
        self.clock = 1
        # False after a `return`, `raise`, `break` or `continue`.
        self.reachable = True
        self.journal: list[tuple[Cell, Value | None, int]] = []
        self.function_exits = Exits(0)
        self.loop_exits = Exits(0)
        self.stack: list[n.Function] = []
        # Statements followed inside calls, which is what the budget limits.
        self.spent = 0
        self.spent_abroad = 0
        self.visits: Counter[Block | None] = Counter()
        # The entry point runs a backward pass itself, so all of it may be a step.
        self.trains = False
        # How many times over the current statement is followed, by loops taken member by member.
        self.unrolled = 1
        # The generator expression that the current call collects.
        self.collected: n.Expr | None = None
        self.is_earlier = False
        # Functions of the checked file that were followed, and whether inside a loop.
        self.entered: dict[Block, bool] = {}
        # Those in which a constant ruled out a branch that may hold a finding.
        self.abridged: set[Block] = set()
        self.closures: list[Value] = []
        # Instances whose constructors are followed only if they are used, with their arguments.
        self.unbuilt: dict[Value, Arguments] = {}
        self.engines: list[Value] = []
        # Names whose binding has been looked for, which also ends import cycles.
        self.unresolved: set[tuple[object, str]] = set()
        self.pending_lookups = 0
        # The entry point is the file's top level, so its globals are bound as it goes.
        self.runs_script = False
        # Counts the times that gradients may or may not have been recorded.
        self.veils = 0
        self.froze_something = False
        # `self.training`, where it is not known.
        self.training = self.constant()
        self._bits = 0
        self._earlier_time = 0
        self._unread_trace = Trace(self.trace.values)

    @abstractmethod
    def evaluate(self, expr: n.Expr) -> Value: ...

    @abstractmethod
    def run(self, statements: Sequence[n.Stmt]) -> None: ...

    @abstractmethod
    def assign(self, target: n.Expr, value: Value) -> None: ...

    @abstractmethod
    def call(self, callee: Value, arguments: Arguments) -> Value: ...

    def scope_of(self, module: Module) -> Frame:
        if module not in self.scopes:
            self.scopes[module] = Frame(module)
        return self.scopes[module]

    def lowered(self, block: Block) -> list[n.Stmt]:
        """The block's statements. Bad syntax in another file is that file's error, not this one's."""
        try:
            return block.statements
        except SourceError:
            if block.source is self.project.main.source:
                raise
            return []

    @property
    def frame(self) -> Frame:
        return self.context.frame

    def tick(self) -> int:
        if self.is_earlier:
            return self._earlier_time
        self.clock += 1
        return self.clock

    def here(self) -> Site:
        # The hottest lines of the analysis, so they go round `tick` and the named tuple's constructor.
        if self.is_earlier:
            return _new_tuple(Site, (self.node, self.statement, self.context, self._earlier_time))
        self.clock = time = self.clock + 1
        return _new_tuple(Site, (self.node, self.statement, self.context, time))

    def within(self, context: Context) -> _Visit:
        return _Visit(self, context)

    @contextmanager
    def earlier(self, frame: Frame, time: int = 0) -> Iterator[None]:
        """Follow code that ran at another `time`, by default before the entry point. It leaves no events."""
        outer_time, self._earlier_time = self._earlier_time, time
        before = self.is_earlier, self.trace, self.journal, self.reachable, self.stack
        self.is_earlier, self.journal, self.reachable, self.trace = True, [], True, self._unread_trace
        with self.within(Context(frame)):
            yield
        self.is_earlier, self.trace, self.journal, self.reachable, self.stack = before
        self._earlier_time = outer_time

    def make(
        self, kind: Kind, op: Op = Op.INPUT, parents: Sequence[Value] = (), link: Link = Link.GRAPH
    ) -> Value:
        value = Value(kind, op, self.here())
        if parents:
            value.parents, value.link = tuple(parents), link
            for parent in parents:
                if parent.touches:
                    value.touches = _union(value.touches, parent.touches)
                    if link is Link.GRAPH:
                        value.carries = _union(value.carries, parent.carries)
                        value.resets = _union(value.resets, parent.resets)
            value.inherit_graph()
        if link is Link.OPAQUE:
            value.link, value.doubt = link, value.born or 1
        if kind in DATA_KINDS or op is not Op.INPUT:
            self.trace.values.append(value)
        return value

    def constant(self, const: object = UNSET) -> Value:
        value = Value(Kind.PLAIN, Op.INPUT, self.here())
        value.const = const
        return value

    def unknown(self, name: str = "", born: int | None = None) -> Value:
        value = self.make(Kind.UNKNOWN)
        value.name = name
        if born is not None:
            value.born = born
        return value

    def library(self, name: str) -> Value:
        value = Value(Kind.LIBRARY, Op.INPUT, self.here())
        value.path = name
        return value

    def escape(self, value: Value, how: Literal["call", "return", "outlives"]) -> None:
        self.trace.escapes.append(Escape(self.here(), value, how))

    def watch(self, name: str, result: Value, arguments: Arguments, receiver: Value | None = None) -> Value:
        operation = Operation(self.here(), name, result, receiver, arguments.positional, arguments.keywords)
        self.trace.operations.setdefault(name, []).append(operation)
        return result

    def write(self, cell: Cell, value: Value | None) -> None:
        self.journal.append((cell, cell.value, cell.written))
        cell.value, cell.written = value, self.tick()

    def read(self, cell: Cell) -> Value | None:
        """The cell's content. Inside a loop that may change it, that is what the previous step left."""
        value = cell.value
        loop = self.context.loop
        if loop and cell.written < loop.start:
            value = self._carried(cell, loop)
        while value and value.guard is not None:
            holds = next((guard.holds for guard in self.context.guards if guard.key == value.guard), None)
            if holds is None:
                break
            value = value.parents[0 if holds else 1]
        return value

    def changes_since(self, mark: int) -> Changes:
        return {cell: cell.value for cell, _, _ in self.journal[mark:]}

    def undo_to(self, mark: int) -> None:
        while len(self.journal) > mark:
            cell, value, written = self.journal.pop()
            cell.value, cell.written = value, written

    def _carried(self, cell: Cell, loop: Loop | None) -> Value | None:
        if loop is None or cell.written >= loop.start:
            return cell.value
        if cell in loop.carries:
            return loop.carries[cell]
        entry = self._carried(cell, loop.parent)
        if not self._may_change(cell, loop):
            return entry
        carry = loop.carries[cell] = self.make(Kind.UNKNOWN, Op.CARRY, [entry] if entry else [])
        carry.cell, carry.bit = cell, 1 << self._bits
        self._bits += 1
        carry.carries |= carry.bit
        carry.touches |= carry.bit
        if entry and entry.identity.kind is not Kind.PLAIN:
            carry.is_taken = entry.is_taken
            carry.stand_for(entry)
        if entry and (type(entry.const) is int or entry.counts or entry.op is Op.INPUT):
            carry.counts = loop.start if entry.kind in (Kind.PLAIN, Kind.UNKNOWN) else 0
        return carry

    def _may_change(self, cell: Cell, loop: Loop) -> bool:
        if cell.frame:
            shared = cell.name in cell.frame.module.outer_names
            return shared or (cell.frame is loop.frame and cell.name in loop.assigned)
        kind = cell.value.identity.kind if cell.value else None
        if cell.owner is None or kind is None or kind not in (*DATA_KINDS, *CONTAINERS):
            return False
        if cell.owner.items and cell.owner.items.get(cell.name) is cell:
            return (
                cell.owner.type_name != "tuple"
                and kind in DATA_KINDS
                and not (cell.value and cell.value.is_leaf)
            )
        if kind is Kind.TENSOR:
            return not (cell.value and cell.value.is_leaf)
        modules = (self.frame.module, self.project.main)
        is_buffer = cell.value is not None and cell.value.type_name == "buffer"
        return is_buffer or any(cell.name in module.attribute_writers for module in modules)


class _Visit:
    """Switches the machine to a context, and back to where it was."""

    __slots__ = ("before", "machine")

    def __init__(self, machine: Machine, context: Context) -> None:
        self.machine, self.before = machine, (machine.context, machine.statement, machine.node)
        machine.context = context

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.machine.context, self.machine.statement, self.machine.node = self.before


def _union(bits: int, more: int) -> int:
    # Reusing an operand keeps large bit sets shared.
    return bits | more if bits and more and bits is not more else bits or more


def _nowhere(module: Module) -> n.Stmt:
    return n.at_line(Line(module.source, 0, 0, 0, ""), n.Outer([]))
