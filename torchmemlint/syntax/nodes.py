"""The compact tree that the analysis reads. Nodes hold no positions; `positions` finds them on demand."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from torchmemlint.syntax.outline import Block, Line


@dataclass(eq=False, slots=True)
class Node:
    line: Line = field(init=False, repr=False)
    # Counts the nodes of one logical line. Zero stands for the line itself.
    ordinal: int = field(init=False, repr=False)


class Expr(Node):
    __slots__ = ()


class Stmt(Node):
    __slots__ = ()


@dataclass(eq=False, slots=True)
class Name(Expr):
    id: str


@dataclass(eq=False, slots=True)
class Const(Expr):
    value: object


@dataclass(eq=False, slots=True)
class Text(Expr):
    """An f-string: its literal parts and its fields, in order."""

    parts: list[str | Expr]


@dataclass(eq=False, slots=True)
class Attr(Expr):
    value: Expr
    name: str


@dataclass(eq=False, slots=True)
class Index(Expr):
    value: Expr
    index: Expr


@dataclass(eq=False, slots=True)
class Slice(Expr):
    lower: Expr | None
    upper: Expr | None
    step: Expr | None


@dataclass(eq=False, slots=True)
class Arg(Node):
    value: Expr
    keyword: str | None
    star: str


@dataclass(eq=False, slots=True)
class Call(Expr):
    func: Expr
    args: list[Arg]


@dataclass(eq=False, slots=True)
class Binary(Expr):
    """`op` is libcst's name for the operator, such as "Add" or "Multiply"; likewise below."""

    op: str
    left: Expr
    right: Expr


@dataclass(eq=False, slots=True)
class Logical(Expr):
    op: str
    left: Expr
    right: Expr


@dataclass(eq=False, slots=True)
class Compare(Expr):
    op: str
    left: Expr
    right: Expr


@dataclass(eq=False, slots=True)
class Unary(Expr):
    op: str
    operand: Expr


@dataclass(eq=False, slots=True)
class Choice(Expr):
    test: Expr
    then: Expr
    otherwise: Expr


@dataclass(eq=False, slots=True)
class Starred(Expr):
    value: Expr


@dataclass(eq=False, slots=True)
class Sequence(Expr):
    kind: Literal["list", "tuple", "set"]
    items: list[Expr]


@dataclass(eq=False, slots=True)
class Mapping(Expr):
    """A key of None stands for `**value`."""

    items: list[tuple[Expr | None, Expr]]


@dataclass(eq=False, slots=True)
class Clause:
    target: Expr
    iterable: Expr
    tests: list[Expr]


@dataclass(eq=False, slots=True)
class Comprehension(Expr):
    kind: Literal["list", "dict", "generator"]
    key: Expr | None
    element: Expr
    clauses: list[Clause]


@dataclass(eq=False, slots=True)
class Walrus(Expr):
    target: Expr
    value: Expr


@dataclass(eq=False, slots=True)
class Yield(Expr):
    value: Expr | None
    spreads: bool


@dataclass(eq=False, slots=True)
class Unknown(Expr):
    """Something whose value the analysis does not model."""


@dataclass(eq=False, slots=True)
class Param:
    name: str
    default: Expr | None
    # The dotted name of the class that it is annotated with.
    annotation: Expr | None
    # "*" and "**" collect the remaining arguments; "=" is keyword-only.
    star: str


@dataclass(eq=False, slots=True)
class Function(Stmt):
    name: str
    params: list[Param]
    decorators: list[Expr]
    body: list[Stmt]
    assigned: frozenset[str]
    yields: bool


@dataclass(eq=False, slots=True)
class Lambda(Expr):
    function: Function


@dataclass(eq=False, slots=True)
class ClassHeader(Stmt):
    bases: list[Expr]


@dataclass(eq=False, slots=True)
class Define(Stmt):
    """A `def` or `class` statement, which is lowered only when it is used."""

    block: Block


@dataclass(eq=False, slots=True)
class Assign(Stmt):
    targets: list[Expr]
    value: Expr


@dataclass(eq=False, slots=True)
class AugAssign(Stmt):
    op: str
    target: Expr
    value: Expr


@dataclass(eq=False, slots=True)
class Evaluate(Stmt):
    value: Expr


@dataclass(eq=False, slots=True)
class Return(Stmt):
    value: Expr | None


@dataclass(eq=False, slots=True)
class Jump(Stmt):
    kind: Literal["break", "continue", "raise"]


@dataclass(eq=False, slots=True)
class Delete(Stmt):
    target: Expr


@dataclass(eq=False, slots=True)
class Outer(Stmt):
    """`global` or `nonlocal`."""

    names: list[str]


@dataclass(eq=False, slots=True)
class Import(Stmt):
    """Binds `name` to `module`, or to its `member`, which may be "*"."""

    name: str
    module: str
    level: int
    member: str | None


@dataclass(eq=False, slots=True)
class If(Stmt):
    test: Expr
    body: list[Stmt]
    orelse: list[Stmt]


@dataclass(eq=False, slots=True)
class Loop(Stmt):
    """A `for` loop, or without a target a `while` loop whose test is `subject`."""

    target: Expr | None
    subject: Expr
    body: list[Stmt]
    orelse: list[Stmt]
    assigned: frozenset[str]


@dataclass(eq=False, slots=True)
class With(Stmt):
    items: list[tuple[Expr, Expr | None]]
    body: list[Stmt]


@dataclass(eq=False, slots=True)
class Try(Stmt):
    body: list[Stmt]
    handlers: list[list[Stmt]]
    final: list[Stmt]


def at_line(line: Line, statement: Stmt) -> Stmt:
    """`statement`, standing for the line itself."""
    statement.line, statement.ordinal = line, 0
    return statement


def dotted(expr: Expr) -> str | None:
    """`a.b.c` for a chain of plain names."""
    if isinstance(expr, Name):
        return expr.id
    if isinstance(expr, Attr) and (base := dotted(expr.value)):
        return f"{base}.{expr.name}"
    return None


def last_name(expr: Expr) -> str:
    """The final identifier of a name, attribute, call or subscript."""
    while isinstance(expr, (Call, Index)):
        expr = expr.func if isinstance(expr, Call) else expr.value
    return expr.id if isinstance(expr, Name) else expr.name if isinstance(expr, Attr) else ""


def bound_names(target: Expr) -> list[str]:
    if isinstance(target, Name):
        return [target.id]
    if isinstance(target, Starred):
        return bound_names(target.value)
    if isinstance(target, Sequence):
        return [name for item in target.items for name in bound_names(item)]
    return []
