"""Makes the snippet's calls: for real where that works and is harmless, and otherwise with a stand-in."""

from __future__ import annotations

import inspect
import io
import operator
import time
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from ...census.references import tensors_in
from .standin import StandIn, Trait, computed, direct_tensors, has_graph, has_stand_ins, stand_in
from .unknown import CUTTING, call_unknown, wrapped_module
from .world import Stop, World

# Parts of torch that write files, open connections, start processes or compile.
_OFF_LIMITS = (
    *("torch.distributed", "torch.nn.parallel.distributed", "torch.multiprocessing", "multiprocessing"),
    *("torch.hub", "torch.serialization", "torch.onnx", "torch.export", "torch.package", "torch.profiler"),
    *(
        "torch.autograd.profiler",
        "torch.utils.tensorboard",
        "torch.utils.cpp_extension",
        "torch.cuda.memory._",
    ),
    *("torch.jit._serialization", "torch.ops", "torch._ops", "torch.from_file", "numpy.lib", "numpy.memmap"),
)
_COMPILERS = ("torch.compile", "torch.jit._script.script", "torch.jit._trace.trace")
_FRACTIONS = ("p", "dropout", "eps", "lr", "momentum", "weight_decay", "alpha", "label_smoothing")
# Their results stay stand-ins, so that no loop or condition is decided by a made-up number.
_TO_NUMBERS = (int, float, len)
_MOST_WEIGHTS = 4
_MOST_DEPTH = 40
# The keyword under which a stand-in travels when it is spread with `**`.
SPREAD = "**"

_Arguments = tuple[Any, ...]
_Keywords = dict[str, Any]


class Calls:
    def __init__(self, world: World) -> None:
        self._world = world
        self._depth = 0

    def call(self, label: str, function: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        self._world.check_time()
        if isinstance(function, StandIn):
            module = wrapped_module(function._trait) if function._trait else None
            if module is None:
                self._hand_over(label, [*args, *kwargs.values()])
                return call_unknown(label, function, args, kwargs)
            function = module
        self._world.enter(function.forward if isinstance(function, nn.Module) else function)
        self._depth += 1
        try:
            if self._depth > _MOST_DEPTH:
                raise RecursionError
            return self._real(label, function, args, _spread(function, args, kwargs))
        except Exception as error:
            self.weigh(error)
        finally:
            self._depth -= 1
        return self._second_try(label, function, args, kwargs)

    def _hand_over(self, label: str, arguments: list[Any]) -> None:
        """Missing code that is given a module before the steps may freeze a part of it."""
        modules = [it for it in arguments if isinstance(it, nn.Module)]
        if modules and not self._world.probe.steps:
            weights = self._world.handed_over.setdefault(label, set())
            weights.update(id(weight) for module in modules for weight in module.parameters())

    def weigh(self, error: BaseException) -> None:
        """Ends the attempt if the error is evidence."""
        if self._world.probe.failed(error, here=self._world.in_site):
            raise Stop

    def _real(self, label: str, function: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        name = _full_name(function)
        if name in _COMPILERS:
            return args[0] if args else lambda function: function
        if name.startswith(_OFF_LIMITS) and not any(isinstance(argument, io.BytesIO) for argument in args):
            return _as_if_missing(label, args, kwargs)
        if function is DataLoader:
            return self._loader(label, *args, **kwargs)
        if function is time.sleep:
            return None
        if function is range and any(isinstance(argument, StandIn) for argument in args):
            self._world.guesses += 1
            return stand_in(Trait(label, is_range=True))
        if any(function is it for it in _TO_NUMBERS) and args and isinstance(args[0], StandIn):
            return args[0].item()
        if (
            (function is isinstance or function is hasattr)
            and isinstance(args[0], StandIn)
            and args[1] is not Tensor
        ):
            self._world.guesses += 1
        if name.startswith("torch") or isinstance(getattr(function, "__self__", None), Tensor | nn.Module):
            return self._on_device(function, args, kwargs)
        return function(*args, **kwargs)

    def _on_device(self, function: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        """Every GPU that the source names is the experiment's device."""
        device, name = self._world.device, getattr(function, "__name__", "")
        replaced = ("cuda", "cpu") if device.type == "meta" else ("cuda",)

        def mapped(value: Any, names_a_device: bool) -> Any:
            is_named = isinstance(value, str | torch.device) and str(value).startswith(replaced)
            return device if is_named or (names_a_device and isinstance(value, StandIn | int)) else value

        receiver = getattr(function, "__self__", None)
        if name in ("cuda", "pin_memory") and isinstance(receiver, Tensor | nn.Module):
            return receiver.to(device) if name == "cuda" else receiver
        args = tuple(
            mapped(value, name in ("to", "device") and not index) for index, value in enumerate(args)
        )
        kwargs = {key: mapped(value, key in ("device", "map_location")) for key, value in kwargs.items()}
        return function(*args, **kwargs)

    def _loader(self, label: str, dataset: Any, batch_size: Any = 1, *_: Any, **kwargs: Any) -> Any:
        """It loads in this process, as workers would open connections."""
        workers = kwargs.get("num_workers", 0)
        shared = isinstance(workers, StandIn) or workers > 0
        if shared:
            self._world.notes.say("The loader runs without workers, and puts its batches in shared memory.")
        is_made_up = isinstance(dataset, StandIn) or isinstance(batch_size, StandIn)
        is_short = is_made_up or len(dataset) < (batch_size or 1) * self._world.readings_wanted
        # A data set that lists missing files has a made-up length.
        if is_made_up or (is_short and self._world.guesses):
            self._world.notes.name("missing", label + "(...)")
            return stand_in(Trait(label, in_shared_memory=shared))
        collate = kwargs.get("collate_fn")
        if collate is None or isinstance(collate, StandIn):
            collate = default_collate
        return DataLoader(dataset, batch_size, collate_fn=_sharing(collate) if shared else collate)

    def _second_try(self, label: str, function: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        world = self._world
        is_library = not isinstance(function, nn.Module) and _full_name(function).startswith(
            ("torch", "math")
        )
        if is_library and not has_graph([args, kwargs]):
            numbers = _as_numbers(function, args, kwargs)
            if numbers:
                try:
                    result = self._real(label, function, *numbers)
                except Exception as error:
                    self.weigh(error)
                else:
                    world.notes.name("sized", label)
                    world.sized = True
                    return result
        return self._instead(label, function, args, kwargs)

    def _instead(self, label: str, function: Any, args: _Arguments, kwargs: _Keywords) -> Any:
        """A result with the graph that the real one would have."""
        receiver = getattr(function, "__self__", function)
        name, full_name = getattr(function, "__name__", ""), _full_name(function)
        if name in CUTTING or function in (float, round, str) or full_name.startswith("numpy"):
            return computed(label, ())
        weights = list(receiver.parameters()) if isinstance(receiver, nn.Module) else []
        is_library = isinstance(function, type) or full_name.startswith(("torch", "_operator"))
        # An abstract model, say. One that has weights has shown them, frozen or not.
        if not weights and not is_library:
            return _as_if_missing(label, args, kwargs)
        trainable = [weight for weight in weights if weight.requires_grad]
        result = computed(label, [receiver, args, kwargs], trainable[:_MOST_WEIGHTS])
        if result.grad_fn is not None:
            self._world.notes.name("passing", label)
            if not isinstance(receiver, Tensor):
                self._world.may_keep(label)
        if isinstance(receiver, Tensor) and name.endswith("_") and not name.endswith("__"):
            return tied(receiver, result)
        return result

    def operate(self, label: str, name: str, left: Any, right: Any) -> Any:
        function = getattr(operator, name)
        try:
            return function(left, right)
        except Exception as error:
            self.weigh(error)
        if type(left) is Tensor and name.startswith("i"):
            return tied(left, right)
        return self._instead(label, function, (left, right), {})


def _as_if_missing(label: str, args: _Arguments, kwargs: _Keywords) -> Any:
    return call_unknown(label, stand_in(Trait(label)), args, kwargs)


def tied(target: Tensor, value: object) -> Tensor:
    """What an in-place operation does to the graph, when the shapes of stand-ins do not fit."""
    if target.is_floating_point() and not (target.is_leaf and target.requires_grad):
        for source in direct_tensors([value]):
            if source.requires_grad:
                target.add_(source.mean().to(target) * 0)
    return target


def _spread(function: Any, args: _Arguments, kwargs: _Keywords) -> _Keywords:
    """A spread stand-in supplies the required arguments that are not given."""
    if SPREAD not in kwargs:
        return kwargs
    given = {key: value for key, value in kwargs.items() if key != SPREAD}
    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    bound = signature.bind_partial(*args, **given).arguments
    return given | {name: kwargs[SPREAD][name] for name in required(signature) if name not in bound}


def required(signature: inspect.Signature) -> list[str]:
    return [
        name
        for name, parameter in signature.parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def _full_name(function: Any) -> str:
    if isinstance(function, types.MethodType):
        function = function.__func__
    module = getattr(function, "__module__", None)
    if module is None and isinstance(getattr(function, "__self__", None), Tensor):
        module = "torch"
    return f"{module}.{getattr(function, '__name__', '')}"


def _sharing(collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def collate_into_shared_memory(samples: Any) -> Any:
        batch = collate(samples)
        for tensor in tensors_in([batch]):
            tensor.share_memory_()
        return batch

    return collate_into_shared_memory


def _as_numbers(function: Any, args: _Arguments, kwargs: _Keywords) -> tuple[_Arguments, _Keywords] | None:
    """The arguments with stand-ins read as sizes and rates, if there are any."""

    def number(value: Any, key: str) -> Any:
        if type(value) in (tuple, list):
            return type(value)(number(item, key) for item in value)
        if not isinstance(value, StandIn):
            return value
        return 0.1 if key in _FRACTIONS or "Dropout" in _full_name(function) else StandIn.world.width

    if not has_stand_ins([args, kwargs]):
        return None
    return tuple(number(value, "") for value in args), {
        key: number(value, key) for key, value in kwargs.items()
    }
