"""The methods of tensors, and of unknown values that may be tensors."""

from __future__ import annotations

from torchmemlint.flow import autograd, containers, stores, tensors
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.values import Value
from torchmemlint.knowledge import tensor_ops
from torchmemlint.knowledge.tensor_ops import Effect
from torchmemlint.syntax import nodes as n


def call(m: Machine, node: n.Attr, receiver: Value, arguments: Arguments) -> Value | None:
    name = node.name
    operands = Arguments([receiver, *arguments.positional], arguments.keywords, arguments.spread)
    effect = tensor_ops.OPERATIONS.get(name)
    if name == "cuda" or effect is Effect.CONVERTS:
        return tensors.convert(m, name, receiver, arguments)
    is_discarded = isinstance(m.statement, n.Evaluate) and m.statement.value is m.node
    if effect and (receiver.identity.kind is Kind.TENSOR or not (is_discarded and arguments.all())):
        return tensors.apply(m, name, operands, is_function=False)
    if name == "numpy":
        array = m.make(Kind.PLAIN, Op.DETACH, [receiver], Link.DATA)
        array.loaded_in, array.called, array.is_wide, array.shape = (
            receiver.loaded_in,
            name,
            receiver.is_wide,
            receiver.shape,
        )
        return array
    if name == "detach_":
        tensors.sever(receiver)
        return tensors.share(m, Op.DETACH, receiver)
    if name == "requires_grad_":
        stores.require_grad(m, receiver, arguments.get(0, "requires_grad") or m.constant(True))
        return receiver
    if name in ("retain_grad", "register_hook"):
        autograd.want(m, receiver)
        return m.constant()
    if name.endswith("_") and not name.startswith("_"):
        return _in_place(m, node, receiver, arguments)
    return None


def _in_place(m: Machine, node: n.Attr, receiver: Value, arguments: Arguments) -> Value:
    given = [value for value in arguments.all() if value.kind is not Kind.PLAIN]
    target = node.value
    while isinstance(target, n.Call) and isinstance(target.func, n.Attr) and target.func.name.endswith("_"):
        target = target.func.value
    if node.name in tensor_ops.IN_PLACE and given:
        value = given[0] if len(given) == 1 else tensors.compute(m, Op.COMPUTE, given)
        overwrites = node.name in tensor_ops.OVERWRITES
        accumulates = not overwrites or stores.reads_from(m, value, tensors.storage_of(receiver).identity)
        tensors.write_into(m, target, receiver, value, accumulates)
    else:
        for value in given:
            containers.tie(tensors.storage_of(receiver).identity, containers.bundle(m, value))
        m.watch("mutate", tensors.storage_of(receiver), Arguments())
    return receiver
