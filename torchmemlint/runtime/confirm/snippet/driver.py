"""Starts the cut code: top-level statements that lead to the site, or a function given stand-ins."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..syntax import COMPREHENSIONS, LOOPS
from .branches import trains
from .calls import required
from .cutting import IMPORTS, cut, flattened
from .leads import DEFINITIONS, Function, Leads, mentioned
from .modules import Namespace
from .runtime import Runtime
from .standin import missing
from .unknown import backward, live_argument

# A framework backpropagates what these return.
_TRAINING_STEPS = ("training_step", "compute_loss")
# Lightning runs these with gradients off.
_EVALUATION_STEPS = (
    *("validation_step", "test_step", "predict_step"),
    *(f"on_{stage}_batch_{end}" for stage in ("validation", "test", "predict") for end in ("start", "end")),
)
_MOST_IDLE_CALLS = 2


def top_level_seeds(leads: Leads) -> list[ast.stmt]:
    statements = [
        node for node in flattened(leads.tree.body) if not isinstance(node, (*DEFINITIONS, *IMPORTS))
    ]
    seeds = [node for node in statements if leads.reaches(node)]
    if isinstance(leads.step, (*LOOPS, *COMPREHENSIONS)) and (
        own := [node for node in seeds if leads.holds_site(node)]
    ):
        # A backward pass right after the loop may be what the graph is kept for.
        later = [node for node in statements if node.lineno > own[0].lineno and not isinstance(node, LOOPS)]
        return own + [node for node in later if trains(node)][:1]
    if seeds and leads.site.gauge == "burst":
        # The gauge compares the statement with a loader's batch.
        earlier = (
            node for node in statements if isinstance(node, ast.Assign) and node.lineno < seeds[0].lineno
        )
        return [node for node in earlier if "DataLoader" in mentioned(node)] + seeds
    return seeds


class Driver:
    def __init__(self, runtime: Runtime, namespace: Namespace, leads: Leads, is_uncalled: bool) -> None:
        self._is_uncalled = is_uncalled
        self._runtime = runtime
        self._world = runtime.world
        self._namespace = namespace
        self._leads = leads
        self._guards = leads.guards()
        self._repeats = not isinstance(leads.step, (*LOOPS, *COMPREHENSIONS))

    def run_top_level(self) -> None:
        seeds = top_level_seeds(self._leads)
        self._namespace.run(cut(self._leads.tree, seeds, lambda node: node.lineno <= seeds[-1].lineno))
        if not self._leads.callers():
            self._drive_captured()

    def run_function(self, function: Function) -> None:
        classes = self._leads.classes[function]
        seed = classes[0] if classes else function

        def is_set_up(node: ast.stmt) -> bool:
            return not self._leads.reaches(node) and not trains(node)

        self._namespace.run(cut(self._leads.tree, [seed], is_set_up))
        target = self._namespace[seed.name]
        for inner in classes[1:]:
            target = getattr(target, inner.name)
        is_layer = bool(classes) and isinstance(target, type) and issubclass(target, nn.Module)
        if classes and isinstance(target, type) and issubclass(target, torch.autograd.Function):
            self._drive_autograd_function(target)
        elif classes:
            self._drive_method(target, function, is_layer)
        else:
            self._drive(function.name, target, live=self._is_hook(function))
        if self._leads.step is not function:
            self._drive_captured()

    def _is_hook(self, function: Function) -> bool:
        calls = (node for node in ast.walk(self._leads.tree) if isinstance(node, ast.Call))
        hooks = (call for call in calls if getattr(call.func, "attr", "") == "register_forward_hook")
        return any(
            ast.unparse(call.args[0]).rpartition(".")[2] == function.name for call in hooks if call.args
        )

    def _drive_method(self, owner: Any, function: Function, is_layer: bool) -> None:
        name = function.name
        if name == "__init__":
            self._drive(owner.__name__, owner, live=False)
        elif self._leads.site.gauge == "cache":
            for _ in range(self._world.readings_wanted):
                self._drive(name, getattr(self._instance(owner), name), live=False, once=True)
        else:
            takes_data = name.endswith("_step") or name.startswith("on_") or name in _TRAINING_STEPS
            live = (is_layer and self._repeats and not takes_data) or self._is_hook(function)
            mangled = f"_{owner.__name__.lstrip('_')}{name}" if not hasattr(owner, name) else name
            self._drive(name, getattr(self._instance(owner), mangled), live)

    def _instance(self, owner: Any) -> Any:
        owner.__abstractmethods__ = frozenset()
        instance = owner.__new__(owner)
        if isinstance(instance, nn.Module):
            nn.Module.__init__(instance)
        if owner.__init__ is not object.__init__:
            self._call(owner.__name__, instance.__init__, {}, live=False)
        return instance.to(self._world.device) if isinstance(instance, nn.Module) else instance

    def _drive_autograd_function(self, owner: Any) -> None:
        names = required(inspect.signature(owner.forward))[1:]
        self._world.enter(owner.forward)
        while not self._world.is_done():
            steps = self._world.probe.steps
            self._runtime.call(
                owner.__name__, owner.apply, *(live_argument(name, "forward") for name in names)
            )
            if self._world.probe.steps == steps:
                break

    def _drive_captured(self) -> None:
        """A hook or closure that the code defined, and handed to something that is missing."""
        function = self._runtime.captured
        is_inner = "<" in getattr(function, "__qualname__", "").rpartition(".")[0] + getattr(
            function, "__name__", ""
        )
        if is_inner and not self._world.probe.steps:
            self._drive(function.__name__, function, live=len(required(inspect.signature(function))) == 3)

    def _drive(self, name: str, function: Any, live: bool, once: bool = False) -> None:
        world = self._world
        grad = torch.is_grad_enabled() and name not in _EVALUATION_STEPS
        how = "again and again" if self._repeats else "once"
        world.notes.say(f"`{name}` is called {how}, with gradients {'on' if grad else 'off'}.")
        if self._is_uncalled:
            world.open_ended.add(name)
        arguments: dict[str, Any] = {}
        idle = 0
        while idle < _MOST_IDLE_CALLS:
            steps = world.probe.steps
            if self._leads.site.gauge == "cache":
                arguments.clear()
            with torch.set_grad_enabled(grad):
                result = self._call(
                    name, function, arguments, live or (world.assumptions.generous and self._repeats)
                )
            # Under manual optimization, the step returns nothing.
            if name in _TRAINING_STEPS and result is not None:
                self._runtime.call("backward", backward, _loss_in(result))
            del result
            idle = 0 if world.probe.steps > steps else idle + 1
            if once or not self._repeats or world.is_done():
                return

    def _call(self, name: str, function: Any, arguments: dict[str, Any], live: bool) -> Any:
        """Plain stand-ins in `arguments` last from call to call; those with a graph are new each time."""
        signature = inspect.signature(function)
        names = required(signature)
        # An option that is off by default may be what leads to the site.
        options = sorted(signature.parameters.keys() & self._guards)
        names += [key for key in options if signature.parameters[key].default in (None, False)]
        for key in names:
            if live:
                arguments[key] = live_argument(key, name)
            elif key not in arguments:
                arguments[key] = missing(key, self._is_uncalled)
        by_place = [
            key for key in names if signature.parameters[key].kind is inspect.Parameter.POSITIONAL_ONLY
        ]
        by_name = {key: arguments[key] for key in names if key not in by_place}
        result = self._runtime.call(name, function, *map(arguments.get, by_place), **by_name)
        if live:
            arguments.clear()
        if inspect.isgenerator(result):
            for _ in self._runtime.each(name, None, "other", result):
                pass
        return result


def _loss_in(result: object) -> object:
    if isinstance(result, Mapping):
        return result.get("loss")
    return result[0] if isinstance(result, tuple | list) and result else result
