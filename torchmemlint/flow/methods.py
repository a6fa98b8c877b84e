"""Method calls on things that are not the project's own classes."""

from __future__ import annotations

from torchmemlint.flow import (
    autograd,
    container_methods,
    containers,
    functions,
    hooks,
    modules,
    stores,
    tensor_methods,
    tensors,
)
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.steps import repeat
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.values import CONTAINERS, Value
from torchmemlint.knowledge import frameworks, tensor_ops
from torchmemlint.syntax import nodes as n

_HOOK_METHODS = frozenset(
    [
        "register_forward_hook",
        "register_forward_pre_hook",
        "register_backward_hook",
        "register_full_backward_hook",
    ]
)
_MODULE_LISTINGS = frozenset(["children", "modules", "named_children", "named_modules"])
_ONLY_ON_MODULES = (
    _HOOK_METHODS | _MODULE_LISTINGS | {"eval", "parameters", "named_parameters", "register_buffer"}
)
_MOVES = frozenset({"to", "cuda", "cpu", "half", "float", "double", "bfloat16"})


def call_method(m: Machine, node: n.Attr, receiver: Value, arguments: Arguments) -> Value | None:
    """The result, or None if the method is not one that the tables know for this receiver."""
    name, holder = node.name, receiver.identity
    is_switch = name == "train" and all(type(value.const) is bool for value in arguments.all())
    if holder.kind is Kind.UNKNOWN and (name in _ONLY_ON_MODULES or is_switch) and not receiver.source:
        holder.kind = Kind.MODULE
    if found := _framework_method(m, name, receiver, arguments):
        return found
    if holder.kind is Kind.MODULE:
        return _module_method(m, node, receiver, arguments)
    if holder.kind is Kind.PLAIN:
        return _plain_method(m, receiver, arguments)
    if holder.type_name == "distribution" and name in tensor_ops.DISTRIBUTION_METHODS:
        operands = [receiver, *arguments.all()]
        keeps_graph = tensor_ops.DISTRIBUTION_METHODS[name]
        return (
            tensors.compute(m, Op.COMPUTE, operands, Kind.TENSOR) if keeps_graph else tensors.cut(m, operands)
        )
    if holder.kind in (*CONTAINERS, Kind.UNKNOWN) and (
        found := container_methods.call(m, node, receiver, arguments)
    ):
        return found
    if holder.kind in (Kind.TENSOR, Kind.UNKNOWN):
        return tensor_methods.call(m, node, receiver, arguments)
    return None


def _plain_method(m: Machine, receiver: Value, arguments: Arguments) -> Value:
    result = m.make(Kind.PLAIN, Op.COMPUTE, [receiver], Link.DATA)
    result.counts = max(value.counts for value in [receiver, *arguments.all()])
    return result


def _framework_method(m: Machine, name: str, receiver: Value, arguments: Arguments) -> Value | None:
    first = arguments.get(0, "loss")
    is_tensor = receiver.identity.kind is Kind.TENSOR or receiver.source is not None
    if name in frameworks.BACKWARD_METHODS:
        if is_tensor or first is None or first.kind is Kind.PLAIN:
            autograd.backward(m, receiver, arguments.keywords, is_receiver=True)
        elif first.source or first.doubt or first.hint or not receiver.doubt:
            if receiver.site.context.loop:
                autograd.want(m, receiver)
            autograd.backward(m, first, arguments.keywords)
        else:
            autograd.backward(m, receiver, arguments.keywords)
        return m.constant(None)
    if name == "load_state_dict":
        result = m.constant()
        result.place = receiver.place or receiver.identity.place
        return m.watch(name, result, arguments, receiver)
    if name == "state_dict":
        return tensors.cut(m, [], Kind.UNKNOWN)
    if name == "zero_grad" or (name == "remove" and not arguments.all()):
        return m.watch(name, m.constant(None), arguments, receiver)
    if first is None or is_tensor:
        return None
    if name in frameworks.SCALING_METHODS and (name != "scale" or len(arguments.all()) == 1):
        return tensors.compute(m, Op.SCALE, [first])
    if name in frameworks.GATHERING_METHODS or (
        name in ("gather", "reduce") and receiver.name == "accelerator"
    ):
        # They keep the graph in one process, and may not in several.
        return m.make(Kind.UNKNOWN, Op.CALL, [containers.bundle(m, first)], Link.OPAQUE)
    if name in frameworks.WRAPPING_METHODS or (name == "setup" and first.identity.kind is Kind.MODULE):
        return (
            first if len(arguments.positional) == 1 else containers.new_list(m, arguments.positional, "tuple")
        )
    closure = arguments.get(0, "closure")
    if (
        name == "step"
        and closure
        and closure.kind is Kind.FUNCTION
        and (code := functions.definition(m, closure))
    ):
        results: list[Value] = []
        repeat(m, code, None, lambda: results.append(m.call(closure, Arguments())))
        return results[0]
    return None


def _module_method(m: Machine, node: n.Attr, receiver: Value, arguments: Arguments) -> Value | None:
    name, module, first = node.name, receiver.identity, arguments.get(0, "mode")
    if name in ("eval", "train"):
        modules.set_mode(m, receiver, first or m.constant(name == "train"))
        return receiver
    if name in _MOVES:
        return tensors.convert(m, name, receiver, arguments)
    if name == "requires_grad_":
        stores.require_grad(m, receiver, arguments.get(0, "requires_grad") or m.constant(True))
        return receiver
    if name in ("forward", "__call__"):
        return modules.call_module(m, receiver, arguments)
    if name in _HOOK_METHODS:
        return hooks.register_hook(m, name, receiver, arguments)
    if name.removeprefix("named_") in ("parameters", "buffers", "children", "modules"):
        return _listing(m, name, module)
    if (
        name in ("register_buffer", "register_parameter", "add_module")
        and first
        and len(arguments.positional) > 1
    ):
        value = arguments.positional[1]
        if name == "register_buffer" and (value.is_none or value.kind is Kind.TENSOR) and not value.source:
            value.type_name = "buffer"
        if isinstance(first.const, str):
            stores.set_attribute(m, node, module, first.const, value)
        else:
            modules.adopt(module, value)
        return m.constant(None)
    if name in ("append", "extend") and first:
        stores.append(m, node.value, module, first if name == "append" else containers.item(m, first))
        return receiver
    if name in ("items", "values") and module.type_name == "nn.ModuleDict":
        return container_methods.dict_view(m, name, receiver)
    if name == "apply":
        words = first.block.words if first and first.block else {"requires_grad"}
        module.is_partly_frozen |= bool({"requires_grad", "requires_grad_"} & words)
        return receiver
    return None


def _listing(m: Machine, name: str, module: Value) -> Value:
    element = modules.new_module(m) if name in _MODULE_LISTINGS else m.make(Kind.TENSOR)
    element.owner, element.born = module, module.born
    if name.endswith("parameters"):
        element.is_leaf, element.type_name = True, "parameters"
    if name.startswith("named_"):
        element = containers.new_list(m, [m.constant(), element], "tuple")
    listing = containers.list_of(m, element)
    listing.over, listing.owner, listing.called = "parts", module, name
    return listing
