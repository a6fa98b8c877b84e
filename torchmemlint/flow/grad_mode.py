"""What turns gradients on or off: context managers, decorators and their aliases."""

from __future__ import annotations

from torchmemlint.flow.machine import Machine
from torchmemlint.flow.sites import Frame
from torchmemlint.flow.tags import Kind
from torchmemlint.flow.values import UNSET, GradMode, Value, alternatives
from torchmemlint.knowledge.conventions import GRAD_SWITCHES
from torchmemlint.syntax import nodes as n


def grad_switch(m: Machine, grad: bool | None) -> Value:
    switch = m.make(Kind.GRAD_SWITCH)
    switch.grad = grad
    return switch


def grad_set_by(manager: Value) -> GradMode:
    """The grad mode inside `with manager`, or UNSET if it leaves the mode alone."""
    options = alternatives(manager)
    modes = {_grad_set_by_one(option) for option in options}
    return modes.pop() if len(modes) == 1 else None


def _grad_set_by_one(manager: Value) -> GradMode:
    if manager.kind is Kind.GRAD_SWITCH:
        return manager.grad
    name = (manager.path or manager.name or manager.called).rpartition(".")[2]
    if manager.kind is Kind.LIBRARY and name in ("no_grad", "inference_mode", "enable_grad"):
        return name == "enable_grad"
    block = manager.block or (manager.cls.block if manager.cls else None)
    if block and block.words & GRAD_SWITCHES:
        return None
    return None if any(word in name for word in ("no_grad", "nograd", "inference")) else UNSET


def decorated_grad(m: Machine, code: n.Function, scope: Frame) -> GradMode:
    for decorator in code.decorators:
        with m.earlier(scope):
            named = m.evaluate(decorator.func if isinstance(decorator, n.Call) else decorator)
            is_torch_call = isinstance(decorator, n.Call) and named.path.startswith("torch.")
            grad = grad_set_by(m.evaluate(decorator) if is_torch_call else named)
        if grad is not UNSET:
            return grad
    return UNSET
