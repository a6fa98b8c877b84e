"""The state of a run: its clock, its cells and its place in the code."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import NamedTuple

from torchmemlint.analysis.values.base import ALWAYS, REST, Cell, Context, Frame, Loop, Place, Site, Value
from torchmemlint.analysis.values.data import (
    Arguments,
    Carried,
    Choice,
    Const,
    Item,
    Plain,
    Test,
    either,
    leaves,
)
from torchmemlint.analysis.values.objects import (
    Container,
    ForwardHook,
    Function,
    Instance,
    Network,
    Optimizer,
    Switch,
)
from torchmemlint.analysis.values.trace import Escape, Operation, Store, Trace
from torchmemlint.project.garbage import track
from torchmemlint.project.index import Project
from torchmemlint.project.modules import Module, Scope
from torchmemlint.project.work import meter, spend

# With the value that is made there, and the evaluation of its operands.
_WORK_OF_A_SITE = 12
# A condition with more terms, as one built from itself again and again, is taken to depend on the run.
_LARGEST_CONDITION = 64


class Exit(Enum):
    RETURN = auto()
    RAISE = auto()
    BREAK = auto()
    CONTINUE = auto()


class Wrapping(NamedTuple):
    """What a function's decorators do to its calls."""

    # The grad mode that they run it in.
    mode: Value | None = None
    # They may cut what it takes or gives, or call another function in its place.
    hides_the_body: bool = False


class Machine(ABC):
    def __init__(self, project: Project, scope: Scope, large_size: float) -> None:
        track(self)
        self.project = project
        self.entry = scope
        # A constructor that is given a number this large may build an oversized layer.
        self.large_size = large_size
        # With less work left than this, calls are no longer followed, so that the run can end and be read.
        self._reserve = meter.left // 2
        self.trace = Trace()
        # The statements and functions that this run has been through.
        self.visited: set[ast.AST | Scope] = set()
        self.globals: dict[Module, Frame] = {}
        self.context = Context(self.globals_of(scope.module))
        self.statement: ast.AST = scope.node
        # How the current path has ended, if it has.
        self.exit: Exit | None = None
        self.grad = Cell(None, "grad", Const(True), ALWAYS)
        self.default_place: Place | None = None
        # The old state of each cell that the open branches have written.
        self.journal: list[tuple[Cell, Value | None, int]] = []
        # What each function's calls have cost, for as long as none did anything with a model.
        self.idle_steps: dict[Scope, int] = defaultdict(int)
        self.module_calls = 0
        # The calls deep in other files since a module was last called.
        self.far_calls = 0
        # How often the unrolled loops that are under way repeat the current statement.
        self.copies = 1
        self.running: dict[Scope, int] = defaultdict(int)
        self.closures: list[tuple[Function, Value | None]] = []
        self.hooks: dict[Value, list[ForwardHook]] = {}
        # A compound condition that is written twice has one key.
        self.conditions: dict[Hashable, Test] = {}
        self.wrappings: dict[Scope, Wrapping] = {}
        self.caches: dict[Scope, Container] = {}
        self.cached_results: dict[Hashable, Value | None] = {}
        self.gave_up_at: Site | None = None
        # The calls that were not followed for being too far away or too many, and why.
        self.limits: list[tuple[Site, str]] = []
        self.clock = 0
        self._other_clock = ALWAYS // 2
        self._is_aside = False

    @abstractmethod
    def evaluate(self, node: ast.expr) -> Value: ...

    @abstractmethod
    def run(self, body: list[ast.stmt]) -> None: ...

    @abstractmethod
    def assign(self, target: ast.expr, value: Value) -> None: ...

    @abstractmethod
    def call(self, callee: Value, arguments: Arguments, node: ast.AST) -> Value: ...

    @abstractmethod
    def call_method(self, receiver: Value, name: str, arguments: Arguments, node: ast.AST) -> Value: ...

    @abstractmethod
    def attribute(self, owner: Value, name: str, node: ast.AST) -> Value: ...

    @abstractmethod
    def item_of(self, source: Value, node: ast.AST, loop: Loop | None = None) -> Value: ...

    @abstractmethod
    def some_item_of(self, source: Value) -> Value: ...

    @abstractmethod
    def operate(self, name: str, left: Value, right: Value, node: ast.AST) -> Value: ...

    @abstractmethod
    def wrapping(self, function: Function) -> Wrapping: ...

    @property
    def frame(self) -> Frame:
        return self.context.frame

    @property
    def is_exhausted(self) -> bool:
        return meter.left < self._reserve

    def globals_of(self, module: Module) -> Frame:
        if module not in self.globals:
            self.globals[module] = Frame(module.top, is_lazy=True)
        return self.globals[module]

    def here(self, node: ast.AST) -> Site:
        spend(_WORK_OF_A_SITE)
        self.clock += 1
        mode = self.grad.value
        grad = bool(mode.value) if type(mode) is Const else self.truth(mode) if mode else None
        return Site(node, self.statement, self.context, self.clock, grad)

    def plain(self, node: ast.AST, *parents: Value, name: str = "") -> Plain:
        return Plain(self.here(node), parents, name)

    def join(self, options: list[Value], node: ast.AST) -> Value:
        return options[0] if len(options) == 1 else either(self.here(node), options)

    def note_limit(self, reason: str) -> None:
        self.limits.append((self.here(self.statement), reason))

    def escape(self, value: Value, node: ast.AST) -> None:
        self.trace.escapes.append(Escape(self.here(node), value))

    def note(
        self, name: str, node: ast.AST, arguments: Arguments, result: Value, receiver: Value | None = None
    ) -> None:
        self.trace.operations[name].append(Operation(name, self.here(node), arguments, result, receiver))

    def truth(self, value: Value) -> bool | None:
        """Whether a condition holds here. None if that depends on the run."""
        if type(value) is Const:
            return bool(value.value)
        spend()
        decided = self.context.decided.get(value.key if type(value) is Test else value)
        if decided is not None:
            return decided
        if type(value) is Choice:
            truths = {self.truth(leaf) for leaf in value.leaves}
            return truths.pop() if len(truths) == 1 else None
        if type(value) is Test and value.kind in ("not", "all", "any") and value.size <= _LARGEST_CONDITION:
            parts = [self.truth(part) for part in value.parents]
            if value.kind == "not":
                return None if parts[0] is None else not parts[0]
            decisive = value.kind == "any"
            return decisive if decisive in parts else None if None in parts else not decisive
        if type(value) is Network:
            # A container of layers may be empty.
            return None if value.layer else True
        return True if isinstance(value, Function | Optimizer | Switch) else None

    def refine(self, value: Value) -> Value:
        """What is left of `value` under the conditions that hold here."""
        context = self.context
        while type(value) is Choice and value.key in context.decided:
            value = value.parents[0 if context.decided[value.key] else -1]
        return context.narrowed.get(value, value)

    def read(self, cell: Cell, may_change: Callable[[Loop], bool]) -> Value | None:
        """In a loop that may assign the cell, a read sees the last round's value too."""
        loop = self.context.loop
        if loop is not None and cell.value is not None and cell.written < loop.start > cell.born:
            self._carry(cell, loop, may_change)
        return cell.value and self.refine(cell.value)

    def _carry(self, cell: Cell, loop: Loop, may_change: Callable[[Loop], bool]) -> None:
        if loop.outer is not None and cell.written < loop.outer.start > cell.born:
            self._carry(cell, loop.outer, may_change)
        if cell.value is None or not may_change(loop):
            return
        if cell.key is not REST and _is_changed_in_place(cell.value):
            # An object stays itself, and its own cells are carried.
            for each in leaves(cell.value):
                _note_replaced(each)
            return
        if cell not in loop.carried:
            loop.carried[cell] = Carried(self.here(loop.node), loop, cell, cell.value)
        self.set(cell, loop.carried[cell], loop.start)

    def set(self, cell: Cell, value: Value | None, time: int) -> None:
        meter.done += 1
        self.journal.append((cell, cell.value, cell.written))
        cell.value, cell.written = value, time

    def write(self, cell: Cell, value: Value | None, node: ast.AST) -> None:
        if self._is_aside and cell.written > 0 and isinstance(cell.owner, Instance) and cell.owner.is_entry:
            # This sets `self` up before the run, which has since written the cell itself.
            return
        site = self.here(node)
        if isinstance(cell.owner, Frame):
            cell.history.append((site, value))
        elif cell.owner is not None and value is not None:
            cell.owner.put(value)
            if type(cell.owner) is Item and cell.owner.home and not cell.owner.home.is_object:
                # Whoever takes the items again finds it there.
                cell.owner.home.put(value)
        if value is not None and cell.owner is not self.context.frame:
            self.trace.outer_stores.append(Store(site, cell, value))
        loop = self.context.loop
        if loop is not None and cell.born < loop.start:
            if len(self.context.guards) > len(loop.guards) and cell is not self.grad:
                # On the other side of the branch, it keeps what the last round left.
                self.read(cell, lambda loop: True)
            if value is not None:
                self.trace.stores.append(Store(site, cell, value))
        self.set(cell, value, site.time)

    def within(self, context: Context) -> _Within:
        return _Within(self, context)

    def inside(self, frame: Frame) -> _Within:
        """Run a block among another function's variables, under the loops and conditions that hold here."""
        context = self.context.copy()
        context.frame = frame
        return _Within(self, context)

    @contextmanager
    def aside(self, frame: Frame) -> Iterator[None]:
        """Run code that had run before this run began. Its times are negative, and no branch undoes it."""
        saved = self.journal, self.exit, self.grad.value, self._is_aside
        visited, self.visited = self.visited, set()
        outer, statement, self.context = self.context, self.statement, Context(frame)
        self.journal, self.exit, self.grad.value = [], None, Const(True)
        if not self._is_aside:
            self.clock, self._other_clock, self._is_aside = self._other_clock, self.clock, True
        try:
            yield
        finally:
            self.context, self.statement = outer, statement
            self.visited = visited
            if not saved[3]:
                self.clock, self._other_clock = self._other_clock, self.clock
            self.journal, self.exit, self.grad.value, self._is_aside = saved

    def finish_construction(self, instance: Instance) -> None:
        if construct := instance.construct:
            instance.construct = None
            with self.aside(instance.site.frame):
                construct()
                left = self.grad.value
            if left and self.truth(left) is not True:
                # The constructor turned gradients off, and code since then may have turned them on again.
                self.grad.value = self.plain(self.statement)


class _Within:
    """Runs a block in another context. A generator would take several times as long."""

    def __init__(self, m: Machine, context: Context) -> None:
        self._m, self._saved = m, (m.context, m.statement)
        m.context = context

    def __enter__(self) -> None:
        pass

    def __exit__(self, *failure: object) -> None:
        self._m.context, self._m.statement = self._saved


def _is_changed_in_place(value: Value) -> bool:
    """A state that is a tuple on one path and a tensor on another is replaced whole."""
    objects = [each for each in leaves(value) if each.is_object]
    if all(isinstance(each, Container) and each.kind == "tuple" for each in objects):
        return bool(objects) and all(each.is_object or type(each) is Const for each in leaves(value))
    return True


def _note_replaced(value: Value) -> None:
    """Modules are listed once, before the steps begin."""
    if isinstance(value, Container) and not any(isinstance(each, Network) for each in value.members()):
        value.is_replaced, value.is_exact = True, False
        for each in value.members():
            if isinstance(each, Container) and each.kind == "tuple":
                each.is_replaced = True
    elif type(value) is Instance:
        value.is_replaced = True
