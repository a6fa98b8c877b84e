"""Runs both sides of a condition, and joins what they did."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import TypeVar

from torchmemlint.analysis.interpret.machine import Exit, Machine
from torchmemlint.analysis.values.base import ANY, Cell, Changes, Context, Guard, Link, Loop, Value
from torchmemlint.analysis.values.data import (
    Alias,
    Choice,
    Const,
    Member,
    Plain,
    Tensor,
    Test,
    Unknown,
    constant,
    either,
)
from torchmemlint.project.work import COPIES_IN_A_UNIT, Counted, spend

Side = Callable[[], object]
K = TypeVar("K")
V = TypeVar("V")

# Each branch has its own copy of what is decided. To forget an old condition only leaves it open.
_MOST_REMEMBERED = 128


def branch(m: Machine, test: Value, then: Side, otherwise: Side, node: ast.AST) -> None:
    known = m.truth(test)
    if known is not None:
        _run_folded(m, test, known, then if known else otherwise, node)
        return
    before = m.context
    sides = [(assume(m, test, True), then), (assume(m, test, False), otherwise)]
    key, truth = key_of(test)
    m.trace.tests[key] = _without_negation(test)[0]
    _run_both(m, before, sides, node, key, truth)


def attempt(m: Machine, body: Side, handlers: Side, node: ast.Try) -> None:
    """The body of a `try` counts as unconditional."""
    start, effects = m.clock, _effects(m)

    def fail() -> None:
        # If it only computed, it failed because an operand is no tensor, as `value.item()` does.
        for operand in _operands_in(m, node, start) if _effects(m) == effects else ():
            narrowed = assume(m, Test(m.here(node), "tensor", (operand,)), False).narrowed
            m.context.narrowed = narrowed
        handlers()

    sides = []
    for side in (body, fail):
        context = m.context.copy()
        context.guards += (Guard(node, side is body, is_implied=side is body),)
        context.decided = {**context.decided, node: side is body}
        sides.append((context, side))
    _run_both(m, m.context, sides, node, None, True)


def _effects(m: Machine) -> tuple[int, ...]:
    return len(m.trace.calls), len(m.trace.backwards), len(m.trace.escapes)


def _operands_in(m: Machine, node: ast.Try, start: int) -> list[Value]:
    results = map(m.frame.seen.get, m.frame.scope.module.uses_in(node).calls)
    made = (each for each in results if isinstance(each, Tensor | Plain) and each.born > start)
    operands = (operand for each in made for operand in each.parents[:1])
    return [each for each in operands if isinstance(each, Tensor | Unknown | Alias | Choice)]


def key_of(test: Value) -> tuple[Hashable, bool]:
    test, truth = _without_negation(test)
    return test.key if type(test) is Test else test, truth


def _without_negation(test: Value) -> tuple[Value, bool]:
    truth = True
    while type(test) is Test and test.kind == "not":
        test, truth = test.parents[0], not truth
    return test, truth


def assume(m: Machine, test: Value, truth: bool) -> Context:
    context = m.context.copy()
    key, polarity = key_of(test)
    context.guards += (Guard(key, truth == polarity, test),)
    decided, narrowed = _newest(context.decided), _newest(context.narrowed)
    spend(len(context.guards) // COPIES_IN_A_UNIT)
    pending = [(test, truth)]
    for each, holds in islice(pending, _MOST_REMEMBERED):
        decided[each.key if type(each) is Test else each] = holds
        if type(each) is Test and each.kind == "not":
            pending.append((each.parents[0], not holds))
        elif type(each) is Test and each.kind == ("all" if holds else "any"):
            pending += [(part, holds) for part in each.parents]
        elif type(each) is Test and (narrower := _narrow(m, each, holds)):
            narrowed.update(dict.fromkeys(_spellings(each.parents[0], each), narrower))
    context.decided, context.narrowed = decided, narrowed
    return context


def _newest(known: Mapping[K, V]) -> dict[K, V]:
    spend(len(known) // COPIES_IN_A_UNIT)
    if len(known) > _MOST_REMEMBERED:
        return dict(list(known.items())[-_MOST_REMEMBERED // 2 :])
    return dict(known)


def _spellings(value: Value, test: Test) -> list[Value]:
    """An entry that is read again is another value, with the same ones behind it."""
    if test.kind != "none" and isinstance(value, Alias):
        return [value, *value.parents]
    return (
        [value, value.subject, *value.parents[: value.index is not None]]
        if isinstance(value, Member)
        else [value]
    )


def _narrow(m: Machine, test: Test, holds: bool) -> Value | None:
    node = test.site.node
    if test.kind == "none":
        value = test.parents[0]
        if holds:
            return Const(None)
        if type(value) is Choice and (rest := [each for each in value.leaves if constant(each) is not None]):
            return m.join(rest, node) if len(rest) < len(value.leaves) else None
    elif test.kind == "number" and holds:
        return m.plain(node, test.parents[0])
    elif test.kind in ("tensor", "graph") and not holds:
        # What is no tensor may still be a tuple of them.
        other = Unknown(m.here(node), test.parents[:1], Link.MAYBE if test.kind == "tensor" else Link.NONE)
        if not (subject := test.parents[0].subject).is_tensor or test.kind == "graph":
            other.subject = subject
        return other
    return None


def fold(m: Machine, test: Value, truth: bool, node: ast.AST) -> Guard:
    """Go on under a condition that constants have decided."""
    guard = Guard(node, truth, test, is_folded=True)
    m.context = m.context.copy()
    m.context.guards = _followed_by(m.context.guards, [guard])
    return guard


def _followed_by(guards: tuple[Guard, ...], more: Iterable[Guard]) -> tuple[Guard, ...]:
    """Of a very long row of conditions that were passed, the last stands for the others."""
    spend(len(guards) // COPIES_IN_A_UNIT)
    for guard in more:
        is_replaced = len(guards) > _MOST_REMEMBERED and (guards[-1].is_implied or guards[-1].is_folded)
        guards = (*guards[: len(guards) - is_replaced], guard)
    return guards


def _run_folded(m: Machine, test: Value, truth: bool, side: Side, node: ast.AST) -> None:
    if isinstance(node, ast.If | ast.IfExp) and (skipped := node.orelse if truth else node.body):
        expose(m, skipped if isinstance(skipped, list) else [skipped])
    guard = fold(m, test, truth, node)
    side()
    # A skipped `return` or `continue` leaves what follows just as conditional.
    others = (node.orelse if truth else node.body) if isinstance(node, ast.If) else []
    if not (others and isinstance(others[-1], ast.Return | ast.Continue | ast.Break)):
        inner, m.context = m.context, m.context.copy()
        m.context.guards = tuple(each for each in inner.guards if each is not guard)


def expose(m: Machine, skipped: Iterable[ast.AST]) -> None:
    """Another run may take the code that this one skips."""
    module = m.frame.scope.module
    for name in Counted({name for node in skipped for name in module.uses_in(node).names}):
        cell = m.frame.cells.get(name)
        if cell and (value := m.read(cell, lambda loop: name in loop.binds)):  # noqa: B023
            m.trace.exposures.append(value)


def _run_both(
    m: Machine,
    before: Context,
    sides: Sequence[tuple[Context, Side]],
    node: ast.AST,
    key: Hashable,
    truth: bool,
) -> None:
    outcomes: list[tuple[Changes, Exit | None, Context]] = []
    start = m.clock
    for context, side in sides:
        mark, begun = len(m.journal), m.clock
        m.context = context
        side()
        for loop in _loops_ended(before, m.exit):
            loop.endings.append(range(begun + 1, m.clock + 1))
        changes = {cell: cell.value for cell, _, _ in m.journal[mark:]}
        while len(m.journal) > mark:
            cell, value, written = m.journal.pop()
            cell.value, cell.written = value, written
        outcomes.append((changes, m.exit, m.context))
        m.exit = None
    m.context = before
    going = [outcome for outcome in outcomes if outcome[1] is None]
    for changes, how, _ in outcomes:
        if how is Exit.RETURN:
            before.frame.left.append(changes)
        elif how in (Exit.BREAK, Exit.CONTINUE) and before.loop:
            before.loop.left.append(changes)
    if not going:
        m.exit = max(
            (how for _, how, _ in outcomes if how), key=lambda how: (how is not Exit.RAISE, how.value)
        )
    elif len(going) == 1:
        changes, _, context = going[0]
        m.context = context.copy()
        implied = (Guard(g.key, g.truth, g.test, True) for g in context.guards[len(before.guards) :])
        m.context.guards = _followed_by(before.guards, implied)
        for cell, value in changes.items():
            m.set(cell, value, m.clock)
    else:
        _merge(m, going if truth else going[::-1], node, key, start)


def _loops_ended(context: Context, how: Exit | None) -> Iterator[Loop]:
    loop = context.loop if how in (Exit.BREAK, Exit.RETURN) else None
    while loop and loop.frame is context.frame:
        yield loop
        loop = loop.outer if how is Exit.RETURN else None


def _merge(
    m: Machine, sides: list[tuple[Changes, Exit | None, Context]], node: ast.AST, key: Hashable, start: int
) -> None:
    for cell in {**sides[0][0], **sides[1][0]}:
        if cell.born > start and (cell in sides[0][0]) != (cell in sides[1][0]):
            # Its owner was made on one side, and is not there on the other.
            m.set(cell, sides[cell not in sides[0][0]][0][cell], m.clock)
            continue
        # A loop's own view of the cell may have been made on one side only.
        loop = m.context.loop
        unchanged = loop.carried.get(cell, cell.value) if loop and cell.written < loop.start else cell.value
        options = []
        for changes, _, context in sides:
            if value := changes.get(cell, unchanged):
                options.append(context.narrowed.get(value, value))
        if all(changes.get(cell, unchanged) is unchanged for changes, _, _ in sides):
            m.set(cell, unchanged, loop.start if loop and cell in loop.carried else cell.written)
        elif not options and not _is_a_state(cell):
            m.set(cell, None, m.clock)
        elif len(options) == 1 and _is_a_state(cell) and cell.born <= start:
            # The unset state of a module is a state too, if the module is there on both sides.
            m.set(cell, either(m.here(node), [*options, m.plain(node)]), m.clock)
        elif len(options) == 1 and unchanged is None and type(options[0]) is Const:
            # It is set on first use, so a later round finds what the earlier ones have made of it.
            m.set(cell, options[0], cell.born)
        elif options:
            m.set(cell, either(m.here(node), options, key if len(options) == 2 else None), m.clock)


def _is_a_state(cell: Cell) -> bool:
    return isinstance(cell.key, tuple) and cell.key is not ANY


def rejoin(m: Machine, left: Iterable[Changes], node: ast.AST) -> None:
    """Add what the paths that left early had done."""
    for changes in left:
        spend(len(changes))
        for cell, value in changes.items():
            if value is not None and value is not cell.value and cell is not m.grad:
                options = [cell.value, value] if cell.value else [value]
                m.set(cell, m.join(options, node), m.clock)
