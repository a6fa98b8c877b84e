"""Functions of torch, and of the libraries that are built on it."""

from __future__ import annotations

import ast

from torchmemlint.analysis.interpret import heap, networks, objects, python_calls, tensors
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.interpret.views import view
from torchmemlint.analysis.values.base import Over, Role, Value
from torchmemlint.analysis.values.data import Arguments, Blend, Const, Unknown, constant, leaves
from torchmemlint.analysis.values.objects import (
    Container,
    Instance,
    Native,
    Optimizer,
    Partial,
    Stream,
    Switch,
)
from torchmemlint.knowledge import libraries
from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.knowledge import torch_operations as operations
from torchmemlint.knowledge.torch_operations import Effect


def call(m: Machine, path: str, arguments: Arguments, node: ast.AST) -> Value | None:
    """None for what is not known."""
    name, first = path.rpartition(".")[2], next(iter(arguments.values()), None)
    if name == "DataLoader" and first:
        return _loader(m, first, arguments, node)
    if libraries.is_factory(path):
        return networks.build(m, path, arguments, node)
    if not path.startswith("torch."):
        return None
    if changed := arguments.keywords.get("out") or (tensors.works_in_place(m, arguments) and first):
        m.trace.mutations.append((m.here(node), tensors.storage_of(changed)))
    if path.startswith("torch.Tensor.") and first:
        return m.call_method(first, name, arguments.after(1), node)
    if name in layers.WRAPPERS and first:
        if not first.is_object:
            first.take_role(Role.MODULE)
        return networks.in_parallel(first) if name in layers.PARALLEL else first
    return (
        switch(m, path, first, node)
        or _autograd(m, path, arguments, node)
        or _operation(m, path, arguments, node)
        or _object(m, path, arguments, node)
    )


def switch(m: Machine, path: str, first: Value | None, node: ast.AST) -> Value | None:
    """The calls whose result may be a context manager."""
    name = path.rpartition(".")[2] if path.startswith("torch.") else ""
    if name in ("no_grad", "enable_grad") or (name == "inference_mode" and (not first or first.is_object)):
        made = Switch(m.here(node), Const(name == "enable_grad"))
        return decorate(m, made, first, node) if first else made
    if name == "inference_mode" and first:
        truth = m.truth(first)
        return Switch(m.here(node), m.plain(node) if truth is None else Const(not truth))
    if name == "set_grad_enabled" and first:
        return turn(m, Switch(m.here(node), first), True, node)
    if name == "is_grad_enabled":
        return m.grad.value
    if name == "autocast":
        return m.plain(node, name=name)
    if name == "device":
        device = m.plain(node, name=name)
        device.place = tensors.place_named_by(first, "device")
        return device
    return None


def turn(m: Machine, switch: Switch, is_entered: bool, node: ast.AST) -> Switch:
    """Enter or leave a grad mode without a `with` statement."""
    if is_entered:
        switch.before = switch.before or m.grad.value
    m.write(m.grad, switch.setting if is_entered else switch.before or m.plain(node), node)
    return switch


def decorate(m: Machine, switch: Switch, function: Value, node: ast.AST) -> Partial:
    """As `torch.no_grad()(function)` does."""

    def run(arguments: Arguments, node: ast.AST) -> Value:
        before = m.grad.value
        m.set(m.grad, switch.setting, m.clock)
        result = m.call(function, arguments.after(1), node)
        m.set(m.grad, before, m.clock)
        return result

    return Partial(m.here(node), Native(run), Arguments([function]))


def _autograd(m: Machine, path: str, arguments: Arguments, node: ast.AST) -> Value | None:
    name, first = path.rpartition(".")[2], next(iter(arguments.values()), None)
    if first is None:
        return None
    if path in ("torch.autograd.backward", "torch.autograd.grad"):
        tensors.backward(m, first, arguments.after(1), node, fills_grad=name == "backward")
        makes_graph = arguments.keywords.get("create_graph")
        is_differentiable = makes_graph is not None and m.truth(makes_graph) is not False
        slope = tensors.derive(m, "grad", Effect.KEEPS if is_differentiable else Effect.CUTS, [first], node)
        return heap.some_of(m, "tuple", [slope], node)
    if name in ("Variable", "Parameter", "Buffer"):
        tensor = tensors.derive(m, name, Effect.DETACHES, [first], node)
        tensor.shape = getattr(first, "shape", None)
        wanted = arguments.get(1, "requires_grad") or Const(name == "Parameter")
        if m.truth(wanted) is not False:
            tensor.take_role(Role.LEAF)
        if constant(arguments.keywords.get("volatile")) is True:
            tensor.take_role(Role.VOLATILE)
        return tensor
    if name == "is_tensor":
        return python_calls.is_tensor(m, first, node)
    if path == "torch.nn.utils.parameters_to_vector":
        return tensors.derive(m, name, Effect.KEEPS, [m.some_item_of(first)], node)
    if name == "functional_call" and (weights := arguments.get(1, "parameter_and_buffer_dicts")):
        # Its graph comes from the weights that it is given, which may be detached, and not from the module's.
        return tensors.derive(m, name, Effect.KEEPS, [weights, *arguments.after(2).values()], node)
    if path == "torch.utils.checkpoint.checkpoint":
        return m.call(first, Arguments(arguments.positional[1:], starred=arguments.starred), node)
    if name == "checkpoint_sequential" and (batch := arguments.get(2, "input")):
        return m.call(first, Arguments([batch]), node)
    return None


def _operation(m: Machine, path: str, arguments: Arguments, node: ast.AST) -> Value | None:
    package, _, name = path.rpartition(".")
    if package in ("torch", "torch.cuda") and (
        name in operations.FACTORIES or name in operations.LEGACY_TYPES
    ):
        return tensors.make(m, path, arguments, node)
    if package in operations.OPERATION_PACKAGES and name in operations.OPERATIONS:
        return tensors.operate(m, name, operations.OPERATIONS[name], arguments, node)
    if package.startswith("torch.distributions"):
        result = tensors.derive(m, name, Effect.KEEPS, arguments.values(), node)
        result.is_tensor = False
        return result
    if package == "torch.nn.init" and arguments.positional:
        tensors.write_in_place(m, arguments.positional[0], name, [], node)
        return arguments.positional[0]
    return None


def _object(m: Machine, path: str, arguments: Arguments, node: ast.AST) -> Value | None:
    package, _, name = path.rpartition(".")
    if package.startswith("torch.nn") and name in layers.WEIGHT_CONTAINERS:
        return python_calls.call(m, layers.WEIGHT_CONTAINERS[name], Arguments(arguments.values()), node)
    if package.startswith("torch.nn") and name[:1].isupper():
        return networks.build(m, path, arguments, node)
    if package.startswith("torch.optim") and "lr_scheduler" not in package:
        optimizer = Optimizer(m.here(node), path, arguments)
        m.note("optimizer", node, arguments, optimizer)
        return optimizer
    given = tuple(view(m, each, node) for each in arguments.values())
    if path == "torch.load":
        result: Value = Unknown(m.here(node))
    elif path.startswith(operations.QUIET_PREFIXES):
        result = m.plain(node, *given, name=name)
        result.place = "device" if name == "current_device" else None
    elif (
        package.startswith(("torch.utils.data", "torch.nn.utils", "torch.optim"))
        or package in operations.OPERATION_PACKAGES
    ):
        # None of these runs a backward pass.
        result = Blend(m.here(node), given)
    else:
        return None
    m.note(path, node, arguments, result)
    return result


def _loader(m: Machine, dataset: Value, arguments: Arguments, node: ast.AST) -> Stream:
    loader = Stream(m.here(node), "loader", (dataset,), Over.LOADER)
    loader.arguments = arguments
    dataset = leaves(dataset)[0]
    is_own = isinstance(dataset, Instance) and dataset.cls and dataset.cls.scope.module is m.project.main
    if isinstance(dataset, Instance) and is_own and "num_workers" in arguments.keywords:
        with m.aside(m.frame):
            method = objects.known_attribute(m, dataset, "__getitem__", node)
            sample = method and m.call(method, Arguments([m.plain(node)]), node)
        loader.sample = sample if isinstance(sample, Container) or (sample and sample.is_tensor) else None
    m.note("loader", node, arguments, loader)
    return loader
