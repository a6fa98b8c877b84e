"""Which calls are followed. The others are treated as unknown, which bounds the work per entry point."""

from __future__ import annotations

import re

from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.tags import Kind
from torchmemlint.flow.values import Value
from torchmemlint.syntax.outline import Block

MAX_DEPTH = 10
MAX_STATEMENTS = 5000
# How often a long function is followed, for calls that give it no graph.
MAX_VISITS = 3
# For one call into another file: while a step runs, and while things are being set up.
MAX_DEPTH_ABROAD = {True: 5, False: 2}
MAX_STATEMENTS_ABROAD = {True: 250, False: 60}

_ACCESSOR_LINES = 3
_SHORT_LINES = 12
_LONG_CONSTRUCTOR_LINES = 25
_SETS_ATTRIBUTE = re.compile(r"self\.\w+\s*=[^=]|register_")
_WHOLE_CONSTRUCTOR = frozenset(
    ["eval", "freeze", "register_buffer", "register_forward_hook", "requires_grad", "requires_grad_"]
)
_ABOUT_MODELS = frozenset(
    [
        "DataLoader",
        "criterion",
        "eval",
        "load_state_dict",
        "model",
        "nn",
        "net",
        "no_grad",
        "requires_grad",
        "requires_grad_",
    ]
)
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
    if block is None:
        return True
    if block.decorator_code and any(word in block.decorator_code for word in _NOT_FOLLOWED):
        return False
    # One level of recursion is enough to see what a helper does to the members of a tuple.
    recursion = sum(caller.line is block.header for caller in m.stack)
    if recursion > 1 or (recursion and _length(block) > _SHORT_LINES * 2):
        return False
    is_accessor = _length(block) <= _ACCESSOR_LINES and "property" in block.decorator_code
    # An instance needs all of its constructors, or it would lack attributes.
    if is_accessor or function.name == "__init__" or (not m.stack and function.scope.module is main):
        return True
    is_hot = not m.is_earlier and (
        is_in_step(m) or m.trains or any(value.source for value in arguments.all())
    )
    if _is_worn_out(m, block, arguments):
        return False
    if not is_hot and not _may_matter_before_steps(m, function, block, arguments):
        return False
    if function.scope.module is main:
        return True
    if _length(block) > _SHORT_LINES and not _may_touch_graphs(block, arguments, function):
        return False
    if m.frame.module is main:
        return True
    depth = sum(caller.line.source is not main.source for caller in m.stack)
    return m.spent_abroad < MAX_STATEMENTS_ABROAD[is_hot] and depth < MAX_DEPTH_ABROAD[is_hot]


def charge(m: Machine, block: Block | None) -> None:
    """For a call that is about to be followed."""
    m.visits[block] += 1
    if m.frame.module is m.project.main:
        m.spent_abroad = 0


def _is_worn_out(m: Machine, block: Block, arguments: Arguments) -> bool:
    return (
        m.visits[block] >= MAX_VISITS
        and _length(block) > _SHORT_LINES
        and block.name != "forward"
        and block.words.isdisjoint(("backward", "grad"))
        and not any(value.source or value.hint for value in arguments.all())
    )


def _may_matter_before_steps(m: Machine, function: Value, block: Block, arguments: Arguments) -> bool:
    """Outside a step, a call matters if it leads to one, or builds or changes what a step will use."""
    is_own = function.scope is not None and function.scope.module is m.project.main
    if is_own and not m.is_earlier:
        return True
    receiver = function.bound[0].identity if function.bound else None
    if receiver is not None and receiver is m.frame.receiver:
        return bool(_SETS_ATTRIBUTE.search(block.code) or block.words & _ABOUT_MODELS)
    if receiver is not None and receiver.kind is Kind.OBJECT:
        return False
    return bool(block.words & _ABOUT_MODELS) or any(
        value.identity.kind is Kind.MODULE for value in arguments.all()
    )


def _may_touch_graphs(block: Block, arguments: Arguments, function: Value) -> bool:
    given = [*arguments.all(), *function.bound]
    given += [member for value in given for member in (value.identity.later or ())[:8]]
    is_given_one = any(value.source or value.hint or value.identity.kind is Kind.MODULE for value in given)
    return is_given_one or bool(block.words & {"backward", *_ABOUT_MODELS})


def is_read_piecemeal(m: Machine, instance: Value, arguments: Arguments) -> bool:
    """A long constructor is not followed if it cannot freeze or hook a model that it is given or makes.

    Each attribute is then worked out from its own assignment, when it is first used.
    """
    blocks = [base.block for base in instance.cls.lineage or [] if base.block] if instance.cls else []
    constructors = [block.methods["__init__"] for block in blocks if "__init__" in block.methods]
    return (
        sum(map(_length, constructors)) > _LONG_CONSTRUCTOR_LINES
        and not any(value.identity.kind is Kind.MODULE for value in arguments.all())
        and not any(block.words & _WHOLE_CONSTRUCTOR for block in constructors)
    )


def _length(block: Block) -> int:
    return block.stop - block.header.index
