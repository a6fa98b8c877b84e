"""The same module or the same host tensor is moved to the device at each step.

Moving a module that is already there allocates nothing, but walks all its parameters: it is a habit to
drop, not a leak. A host tensor that never changes is copied again each time, and the step waits for it.

Moving each batch is right, and is left alone. So are a module that the loop also moves back, and tensors
known to have fewer than 1,000 elements.

## Bad

```python
def train(model, loader, optimizer):
    for x in loader:
        model.cuda()
        optimizer.zero_grad()
        model(x.cuda()).mean().backward()
        optimizer.step()
```

## Good

```python
def train(model, loader, optimizer):
    model.cuda()
    for x in loader:
        optimizer.zero_grad()
        model(x.cuda()).mean().backward()
        optimizer.step()
```

## Fix

Hoists an unconditional move out of the loop. It is safe when the loop does not use the module before the
move, or does not change the copy of the tensor.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from torchmemlint.findings import Fix
from torchmemlint.flow.facts import Facts
from torchmemlint.flow.sites import Loop
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.trace import Move, between
from torchmemlint.flow.values import Value
from torchmemlint.rules import edits
from torchmemlint.rules.reports import Report, quoted, repetition
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax import positions
from torchmemlint.syntax.outline import WORD

_SMALL_TENSOR = 1000


def check(facts: Facts) -> Iterator[Report]:
    for move in facts.trace.moves:
        call, subject = move.site.node, move.value.identity
        loop = facts.roles.batch_loop(move.site.context) if move.place == "device" else None
        if (
            loop is None
            or not facts.is_own(move.site)
            or subject.born >= loop.start
            or move.site.frame.in_forward
        ):
            continue
        if not _is_written_in(loop, move):
            continue
        if not (
            isinstance(call, n.Call)
            and isinstance(call.func, n.Attr)
            and _is_invariant(move, call.func.value, loop)
        ):
            continue
        if subject.kind is Kind.MODULE and not _is_moved_elsewhere(facts, move, loop):
            cost = "after the first step it allocates nothing, but still walks every parameter"
            fix = _hoist_statement(facts, move, call, loop)
        elif _is_constant_host_tensor(facts, move.value, loop):
            cost = "the tensor never changes, yet each step copies it again and waits for the copy"
            fix = _hoist_copy(facts, move, call, loop)
        else:
            continue
        moved = call.func.value
        message = f"{quoted(moved)} is moved to the device again at every step"
        trail = [repetition(loop), (call, "it is moved here")]
        yield Report(
            move.site,
            call,
            "note",
            message,
            cost,
            "move it once, before the loop",
            trail,
            fix,
            loop,
            moved,
            call,
        )


def _is_written_in(loop: Loop, move: Move) -> bool:
    """A helper that moves what it is given does so for all its callers, and is right to."""
    frame = move.site.frame
    return frame is loop.frame or (frame.function is loop.node and loop.over == "calls")


def _is_invariant(move: Move, moved: n.Expr, loop: Loop) -> bool:
    """The same thing goes to the same place, under no condition but that there is a device."""
    guards = move.site.context.guards[len(loop.guards) :]
    if not all(
        guard.implied or guard.key == "has device" or _is_setting(guard.key, loop) for guard in guards
    ):
        return False
    target = move.target
    is_same_target = (
        target is None
        or target.born < loop.start
        or (target.kind is Kind.PLAIN and not target.counts and not target.parents)
    )
    return (
        bool(n.dotted(moved))
        and is_same_target
        and move.value.op not in (Op.VIEW, Op.ITEM)
        and move.site.context.loop is loop
    )


def _is_setting(key: object, loop: Loop) -> bool:
    tested = key[1] if isinstance(key, tuple) else key
    return isinstance(tested, Value) and tested.born < loop.start and tested.op is not Op.CARRY


def _is_moved_elsewhere(facts: Facts, move: Move, loop: Loop) -> bool:
    module = move.value.identity
    others = [
        other for other in between(facts.trace.moves, loop.start, loop.end) if other.value.identity is module
    ]
    return any(
        other.place != "device" or other.target is not move.target for other in others if other is not move
    )


def _is_constant_host_tensor(facts: Facts, tensor: Value, loop: Loop) -> bool:
    if (
        tensor.kind is not Kind.TENSOR
        or tensor.place != "host"
        or tensor.is_leaf
        or tensor.source
        or tensor.born >= loop.start
    ):
        return False
    passed = facts.reach.passed_on.get(tensor)
    is_changed = any(loop.spans(time) for time in facts.mutated.get(tensor.identity, []))
    is_small = (
        tensor.shape is not None
        and None not in tensor.shape
        and prod(size or 0 for size in tensor.shape) < _SMALL_TENSOR
    )
    # An array that shares its memory can be changed without naming it.
    return not (
        is_changed or is_small or tensor.called == "from_numpy" or (passed and loop.spans(passed.site.time))
    )


def _can_hoist(move: Move, call: n.Call, loop: Loop) -> bool:
    statement = loop.node
    if (
        not isinstance(statement, n.Loop)
        or loop.frame is not move.site.frame
        or move.site.context.guards != loop.guards
    ):
        return False
    given = {word for arg in call.args for word in WORD.findall(positions.text(arg.value))}
    return move.site.statement in statement.body and not given & statement.assigned


def _hoist_statement(facts: Facts, move: Move, call: n.Call, loop: Loop) -> Fix | None:
    statement = move.site.statement
    assert isinstance(call.func, n.Attr)
    is_rebinding = isinstance(statement, n.Assign) and [n.dotted(t) for t in statement.targets] == [
        n.dotted(call.func.value)
    ]
    is_whole = isinstance(statement, (n.Evaluate, n.Assign)) and statement.value is call
    removal = (
        edits.remove(statement) if is_whole and (is_rebinding or isinstance(statement, n.Evaluate)) else None
    )
    if removal is None or not _can_hoist(move, call, loop):
        return None
    is_first = not between(facts.trace.forwards, loop.start, move.site.time)
    passed = facts.reach.passed_on.get(move.value.identity)
    safe = is_first and not (passed and loop.spans(passed.site.time))
    return Fix(
        "move it before the loop",
        safe,
        (edits.insert_before(loop.node.line, positions.text(statement)), removal),
    )


def _hoist_copy(facts: Facts, move: Move, call: n.Call, loop: Loop) -> Fix | None:
    assert isinstance(call.func, n.Attr)
    name = f"{n.last_name(call.func.value)}_on_device"
    if not _can_hoist(move, call, loop) or name in facts.module.mentions:
        return None
    users = facts.reach.users.get(move.result, [])
    # A copy that gets a name, or goes to a layer that is out of sight, may be changed in place.
    is_only_read = bool(users) and getattr(move.site.statement, "value", None) is not call
    safe = (
        is_only_read
        and not facts.reach.escapes(move.result)
        and not any(loop.spans(time) for times in facts.mutated.values() for time in times)
        and all(user.op is not Op.FORWARD or user.kind is Kind.TENSOR for user in users)
    )
    hoisted = edits.insert_before(loop.node.line, f"{name} = {positions.text(call)}")
    return Fix("copy it once, before the loop", safe, (hoisted, edits.replace(call, name)))
