"""Calls that cannot be seen into: whatever they are given may be kept, frozen or backpropagated."""

from __future__ import annotations

from torchmemlint.flow.containers import bundle
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.trace import Backward
from torchmemlint.flow.values import Value, alternatives, owners
from torchmemlint.knowledge.conventions import DIFFERENTIATES, FREEZES, REPORTING_METHODS


def unseen_call(m: Machine, name: str, arguments: Arguments, receiver: Value | None = None) -> Value:
    given = [
        value
        for value in [*arguments.all(), *([receiver] if receiver else [])]
        if value.kind is not Kind.PLAIN
    ]
    inputs = [bundle(m, value) for value in given]
    result = m.make(Kind.UNKNOWN, Op.CALL, inputs, Link.OPAQUE)
    result.called = name
    if name in REPORTING_METHODS:
        return result
    if inputs:
        m.escape(result, "call")
    has_optimizer = any(value.identity.kind is Kind.OPTIMIZER for value in arguments.all())
    if arguments.all() and (has_optimizer or DIFFERENTIATES.search(name)) and name != "step":
        m.trace.backwards.append(Backward(m.here(), result, False, "maybe"))
    if FREEZES.search(name):
        for value in given:
            freeze(m, value)
    return result


def freeze(m: Machine, value: Value, frozen: bool = True) -> None:
    """Set `requires_grad` on a module's parameters, or on one parameter."""
    for target in alternatives(value):
        is_parameter = target.kind is not Kind.MODULE
        if is_parameter and target.owner is None:
            m.froze_something |= frozen and not target.is_leaf and target.kind is not Kind.TENSOR
        # A parameter from `parameters()` stands for all of its module's.
        subject = target.owner if target.owner and target.type_name == "parameters" else target
        subject.frozen_at = m.clock if frozen else 0
        for holder in owners(subject)[1:]:
            holder.is_partly_frozen |= frozen


def is_frozen(value: Value) -> bool:
    """A layer that replaced a frozen module's own afterwards is not frozen."""
    return any(holder.frozen_at > option.born for option in alternatives(value) for holder in owners(option))
