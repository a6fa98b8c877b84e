"""Which calls are followed. The others are treated as unknown, which bounds the work per entry point."""

from __future__ import annotations

from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.values import Kind, Value

MAX_DEPTH = 10
MAX_STATEMENTS = 5000
# For one call into another file: while a step runs, and while things are being set up.
MAX_DEPTH_ABROAD = {True: 5, False: 2}
MAX_STATEMENTS_ABROAD = {True: 250, False: 60}

_ACCESSOR_LINES = 3
_NOT_FOLLOWED = ("abstractmethod", "overload", "triton")


def is_in_step(m: Machine) -> bool:
    loop = m.context.loop
    while loop and loop.over in ("calls", "parts") and not loop.hook:
        loop = loop.parent
    return loop is not None


def allows(m: Machine, function: Value, arguments: Arguments) -> bool:
    block, main = function.block, m.project.main
    if function.scope is None or len(m.stack) >= MAX_DEPTH or m.spent >= MAX_STATEMENTS:
        return False
    if block and any(word in block.decorator_code for word in _NOT_FOLLOWED):
        return False
    if block and sum(caller.line is block.header for caller in m.stack) >= 2:
        return False
    if function.scope.module is main:
        return True
    if block and block.stop - block.header.index <= _ACCESSOR_LINES and "property" in block.decorator_code:
        return True
    is_hot = is_in_step(m) or m.trains or any(value.source for value in arguments.all())
    is_method = bool(function.bound) and function.bound[0].identity.kind is Kind.OBJECT
    if (
        is_method
        and not is_hot
        and function.label != "__init__"
        and m.frame.module is main
        and not m.is_earlier
    ):
        return False
    depth = sum(caller.line.source is not main.source for caller in m.stack)
    is_affordable = m.spent_abroad < MAX_STATEMENTS_ABROAD[is_hot] and depth < MAX_DEPTH_ABROAD[is_hot]
    # An instance needs all of its own constructors, or it would lack attributes.
    builds = function.label == "__init__" and bool(function.bound) and function.bound[0].kind is Kind.MODULE
    builds |= function.label == "__init__" and function.bound[:1] == (m.frame.receiver,)
    return is_affordable or builds or m.frame.module is main
