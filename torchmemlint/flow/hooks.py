"""Hooks on modules: registering them, and running them when the module is called."""

from __future__ import annotations

from functools import partial

from torchmemlint.flow import classes, containers, functions, tensors
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.steps import repeat
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.values import Value, alternatives, owners


def register_hook(m: Machine, method: str, module: Value, arguments: Arguments) -> Value:
    """The hook will run whenever the module, or one that holds it, is called."""
    handle = m.make(Kind.OBJECT)
    handle.type_name = "handle"
    if hook := arguments.get(0, "hook"):
        for holder in {holder: None for option in alternatives(module) for holder in owners(option)}:
            holder.hooks += ((method, hook),)
        _look_for_cycle(m, module.identity)
    handle.called = method
    return m.watch("hook", handle, arguments, module)


def run_hooks(m: Machine, module: Value, arguments: Arguments, result: Value) -> None:
    if m.frame.in_forward:
        return
    for method, hook in module.hooks[:8]:
        if method == "register_forward_hook":
            _call_hook(
                m,
                hook,
                [module, containers.new_list(m, arguments.positional, "tuple"), _activation(m, result)],
            )


def _activation(m: Machine, result: Value) -> Value:
    activation = m.make(Kind.UNKNOWN, Op.FORWARD, [containers.bundle(m, result)])
    activation.is_wide = True
    return activation


def _call_hook(m: Machine, hook: Value, given: list[Value]) -> None:
    function: Value | None = hook.identity
    if hook.identity.kind is not Kind.FUNCTION and hook.identity.cls:
        method = classes.find_method(m, hook.identity.cls, "__call__")
        function = classes.bind(method, hook.identity) if method else None
    if function and function.kind is Kind.FUNCTION:
        functions.follow(m, function, Arguments(given), is_hook=True)


def _look_for_cycle(m: Machine, module: Value) -> None:
    """A graph holds its backward hooks. If their object holds that graph, neither is ever freed."""
    bound = [(method, hook) for method, hook in module.hooks[-4:] if hook.bound]
    holders = {hook.bound[0].identity for method, hook in bound if "backward" in method}
    for method, hook in bound:
        if method == "register_forward_hook" and hook.bound[0].identity in holders and not m.is_earlier:
            activation = m.make(Kind.TENSOR, Op.FORWARD)
            tensors.record_graph(activation)
            repeat(m, m.node, None, partial(_call_hook, m, hook, [module, m.unknown(), activation]))
            m.watch("hook cycle", activation, Arguments(), hook.bound[0].identity)
