"""Calls of torch's functions and classes, and of the libraries around it."""

from __future__ import annotations

import re

from torchmemlint.flow import autograd, containers, modules, objects, python_library, tensors
from torchmemlint.flow.grad_mode import grad_switch
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.opaque import unseen_call
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.values import Value
from torchmemlint.knowledge import frameworks, tensor_ops
from torchmemlint.knowledge.conventions import DATA_PACKAGES, RIVAL_PACKAGES, TORCH_PACKAGES
from torchmemlint.syntax import nodes as n

_OPERATION_MODULES = ("torch", "torch.nn.functional", "torch.linalg", "torch.special", "torch.Tensor")
_MODULE_WRAPPERS = ("DataParallel", "DistributedDataParallel", "convert_sync_batchnorm", "compile", "script")
_PRETRAINED_MODEL = re.compile(
    r"torchvision\.models\.(?:\w+\.)*[a-z]\w+|timm\.(?:models\.)?create_model"
    r"|transformers\.(?:\w*Model\w*|\w+For[A-Z]\w+)\.from_(?:pretrained|config)"
)
_PASSING_BUILTINS = frozenset(
    ["divmod", "eval", "filter", "frozenset", "globals", "locals", "map", "max", "min", "round", "vars"]
)
_RESHAPERS = ("einops.rearrange", "einops.repeat", "einops.reduce", "einops.einsum")


def call_library(m: Machine, callee: Value, arguments: Arguments) -> Value:
    path = callee.path
    package, name = path.partition(".")[0], path.rpartition(".")[2]
    handler = python_library.HANDLERS.get(path)
    if (
        result := handler(m, arguments)
        if handler
        else _torch(m, path, arguments)
        if package == "torch"
        else None
    ):
        return result
    if path == "collections.namedtuple()":
        return objects.named_tuple(m, callee.field_order, arguments)
    if path in _RESHAPERS:
        return tensors.compute(m, Op.COMPUTE, arguments.all())
    if path == "einops.pack":
        return containers.new_list(
            m, [tensors.compute(m, Op.COMPUTE, arguments.all()), m.constant()], "tuple"
        )
    if _PRETRAINED_MODEL.fullmatch(path) and not name.startswith(("get_", "list_")):
        return m.watch("build", modules.new_module(m, path, has_weights=True), arguments)
    if package == "ignite" and name == frameworks.IGNITE_ENGINE and arguments.positional:
        engine = m.make(Kind.OBJECT)
        engine.type_name, engine.wrapped = "engine", arguments.positional[0]
        m.engines.append(engine)
        return engine
    if name in frameworks.SCALING_METHODS and arguments.positional:
        return tensors.compute(m, Op.SCALE, arguments.positional[:1])
    takes_code = any(value.kind is Kind.FUNCTION for value in arguments.all())
    if not takes_code and _gives_plain_result(m, package, name, arguments):
        return python_library.plain_result(m, arguments, path)
    if package in DATA_PACKAGES and not takes_code:
        given = [containers.bundle(m, value) for value in arguments.all() if value.kind is not Kind.PLAIN]
        result = m.make(Kind.UNKNOWN, Op.CALL, given, Link.OPAQUE)
    else:
        result = unseen_call(m, name, arguments)
    result.is_foreign = (
        "." in path and package not in TORCH_PACKAGES and name[:1].isupper()
    ) or name == "pipeline"
    result.name = "accelerator" if name == "Accelerator" else ""
    return result


def _gives_plain_result(m: Machine, package: str, name: str, arguments: Arguments) -> bool:
    """NumPy and `math` pass tensors in a list through as objects, graph and all."""
    if package == "builtins":
        return name not in _PASSING_BUILTINS
    if package in ("numpy", "math"):
        return not any(
            value.kind is Kind.LIST and containers.bundle(m, value).source for value in arguments.all()
        )
    return package in ("time", "os", *RIVAL_PACKAGES)


def _torch(m: Machine, path: str, arguments: Arguments) -> Value | None:
    module, _, name = path.rpartition(".")
    first = arguments.positional[0] if arguments.positional else None
    if module in ("torch", "torch.cuda") and (
        name in tensor_ops.FACTORIES or name in tensor_ops.LEGACY_TYPES
    ):
        tensor = tensors.create(m, name, arguments)
        tensor.place = "device" if module == "torch.cuda" else tensor.place
        return tensor
    if module in _OPERATION_MODULES and name in tensor_ops.OPERATIONS:
        return tensors.apply(m, name, arguments, is_function=True)
    if name in ("no_grad", "enable_grad", "inference_mode", "set_grad_enabled"):
        return _grad_switch(m, name, arguments)
    if name in _MODULE_WRAPPERS and first:
        if first.identity.kind is Kind.UNKNOWN and name.endswith("Parallel"):
            first.identity.kind = Kind.MODULE
        return first
    if name == "Parameter":
        parameter = m.make(Kind.TENSOR)
        trained = arguments.get(1, "requires_grad")
        parameter.is_leaf = trained is None or trained.const is True
        return parameter
    if module == "torch.nn" and name[0].isupper() and not name.startswith("Parameter"):
        return modules.build_layer(m, name, arguments)
    if module.startswith("torch.optim") and name[0].isupper():
        is_optimizer = "scheduler" not in module and "swa" not in module
        optimizer = m.make(Kind.OPTIMIZER if is_optimizer else Kind.OBJECT)
        optimizer.type_name = name
        return m.watch("optimizer", optimizer, arguments) if is_optimizer else optimizer
    if module.startswith("torch.distributions") and name[0].isupper():
        distribution = tensors.compute(m, Op.COMPUTE, arguments.all(), Kind.OBJECT)
        distribution.type_name = "distribution"
        return distribution
    if module.startswith("torch.autograd") and (found := _autograd(m, name, arguments)):
        return found
    if module.startswith("torch.utils.data") and (found := _data(m, name, arguments)):
        return found
    if name == "checkpoint" and first:
        return m.call(first, Arguments(arguments.positional[1:], spread=arguments.spread))
    return _other(m, path, arguments)


def _grad_switch(m: Machine, name: str, arguments: Arguments) -> Value:
    first = arguments.get(0, "mode")
    grad: bool | None = name == "enable_grad"
    if first and first.kind is Kind.FUNCTION:
        return wrap_in_mode(m, first, grad)
    if first and name in ("set_grad_enabled", "inference_mode"):
        grad = first.const == (name == "set_grad_enabled") if type(first.const) is bool else None
    if name == "set_grad_enabled" and isinstance(m.statement, n.Evaluate):
        m.context = m.context._replace(grad=grad)
    return grad_switch(m, grad)


def wrap_in_mode(m: Machine, function: Value, grad: bool | None) -> Value:
    wrapper = m.make(Kind.FUNCTION)
    wrapper.wrapped, wrapper.grad = function, grad
    return wrapper


def _autograd(m: Machine, name: str, arguments: Arguments) -> Value | None:
    first = arguments.get(0, "tensors")
    if name == "grad":
        return autograd.grad(m, arguments)
    if name == "backward" and first:
        autograd.backward(m, first, arguments.keywords)
        return m.constant(None)
    if name == "Variable" and first:
        variable = tensors.share(m, Op.DETACH, first)
        wants_grad, volatile = arguments.keywords.get("requires_grad"), arguments.keywords.get("volatile")
        variable.is_leaf = wants_grad is not None and wants_grad.const is True
        variable.is_volatile = volatile is not None and volatile.const is True
        return variable
    return None


def _data(m: Machine, name: str, arguments: Arguments) -> Value | None:
    if name == "TensorDataset":
        dataset = m.make(Kind.OBJECT)
        dataset.type_name, dataset.zipped = name, tuple(arguments.positional)
        return dataset
    if name != "DataLoader":
        return None
    loader = m.make(Kind.LOADER)
    loader.over, loader.wrapped, loader.bound_keywords = (
        "batches",
        arguments.get(0, "dataset"),
        arguments.keywords,
    )
    if loader.wrapped:
        m.write(objects.field(loader, "dataset"), loader.wrapped)
    return m.watch("loader", loader, arguments)


def _other(m: Machine, path: str, arguments: Arguments) -> Value:
    if path == "torch.device":
        device = m.constant()
        device.place = tensors.place_named_by(arguments.get(0, "type"))
        device.name, device.called = "device", path
        return device
    if path == "torch.load":
        checkpoint = m.make(Kind.UNKNOWN, Op.CALL, [], Link.DATA)
        checkpoint.called = path
        return m.watch("load", checkpoint, arguments)
    if path == "torch.cuda.empty_cache":
        return m.watch("empty_cache", m.constant(None), arguments)
    if path.startswith(
        ("torch.cuda.is_", "torch.is_", "torch.save", "torch.nn.utils.clip_", "torch.nn.init.")
    ):
        result = python_library.plain_result(m, arguments, path)
        result.states = ("has device", True) if path == "torch.cuda.is_available" else None
        return result
    given = [containers.bundle(m, value) for value in arguments.all() if value.kind is not Kind.PLAIN]
    if path.startswith(("torch.autograd", "torch.distributed", "torch.func", "torch.multiprocessing")):
        return unseen_call(m, path.rpartition(".")[2], arguments)
    result = m.make(Kind.UNKNOWN, Op.CALL, given, Link.OPAQUE if m.context.grad is not False else Link.DATA)
    result.called = path
    return result
