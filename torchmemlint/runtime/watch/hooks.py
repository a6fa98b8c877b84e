"""The parts of torch that tell of a step. Each wrapper only passes a call on inside compiled code."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.autograd import profiler, profiler_legacy
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch, worker

from .patches import Patches
from .peak.timer import Timer
from .segments import follow_names

AfterImport = Callable[[str, Callable[[ModuleType], None]], None]
_IMPLEMENTATIONS = ("_compiled_call_impl", "_call_impl")
# The program may read its profiler's events at any later time.
_profiled_code: list[object] = []


class Activity(threading.local):
    """What a thread is in the middle of."""

    module = fetching = False
    compiled = 0


def _keeping_code(get_code: Any) -> Any:
    """A profiler with stacks points into the code of what is imported meanwhile, and does not keep it.

    Once that is freed, our own objects may take its place, and reading the events then raises.
    """

    def get_and_keep(*args: Any) -> Any:
        _profiled_code.append(code := get_code(*args))
        return code

    return get_and_keep


class Hooks:
    def __init__(self, tell: Callable[..., None]) -> None:
        self.activity = Activity()
        self.has_steps = self.has_autocast = False
        # Whether the calls of the modules inside a model are told too.
        self.follows_layers = False
        # Whether the ends of a model's call and of a backward pass are.
        self.follows_calls = True
        # One entry for each that is running, in any thread.
        self.backward_passes: list[None] = []
        # The ids of the optimizers that have taken a step.
        self._stepped: set[int] = set()
        self._tell = tell
        self._patches, self._while_profiled = Patches(), Patches()
        self._wrappers: list[Any] = [Timer.__bool__]
        self._installed = False

    def install(self, after_import: AfterImport) -> None:
        self._installed = True
        self._wrap(torch.nn.Module, "__call__", self._module_call)
        self._wrap(torch.autograd, "_engine_run_backward", self._backward)
        self._wrap(dataloader._BaseDataLoaderIter, "__next__", self._next_batch)
        self._wrap(fetch._MapDatasetFetcher, "fetch", self._fetch)
        self._wrap(fetch._IterableDatasetFetcher, "fetch", self._fetch)
        self._wrap(torch.optim.Optimizer, "__init__", self._optimizer_made)
        for name in ("_record_memory_history_impl", "_record_memory_history_legacy"):
            self._wrap(torch.cuda.memory, name, self._telling("history_began"))
        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            if hasattr(torch._C, name):
                self._wrap(torch._C, name, self._telling("peak_reset"))
        self._patches.on_undo(
            register_optimizer_step_pre_hook(self._optimizer_hook("optimizer_began")).remove
        )
        self._patches.on_undo(register_optimizer_step_post_hook(self._optimizer_hook("optimizer")).remove)
        self._patches.on_undo(register_module_parameter_registration_hook(self._parameter_hook()).remove)
        self._watch_profilers()
        after_import("torch._dynamo.eval_frame", self._watch_compiler)
        after_import("multiprocessing.shared_memory", self._watch_segments)

    def _watch_segments(self, module: ModuleType) -> None:
        if self._installed:
            follow_names(module, self._patches)

    def remove(self) -> None:
        self._installed = False
        self._while_profiled.undo()
        self._patches.undo()

    def _wrap(self, owner: Any, name: str, make: Callable[[Any], Any]) -> None:
        self._wrappers.append(self._patches.wrap(owner, name, make))

    def _module_call(self, call: Any) -> Any:
        activity, tell, is_compiling = self.activity, self._tell, torch.compiler.is_compiling
        hooks, is_casting = self, torch._C._is_any_autocast_enabled
        is_dynamo_compiling = torch.compiler.is_dynamo_compiling
        # Torch's own only chooses between these two. Doing that here spares each layer's call a frame.
        only_chooses = type(call) is FunctionType and call.__code__.co_names == _IMPLEMENTATIONS

        def followed(module: Any, args: Any, kwargs: Any) -> Any:
            output = None
            tell("layer", module, (args, kwargs))
            try:
                output = call(module, *args, **kwargs)
                return output
            finally:
                tell("layer_ended", module, output)

        def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return call(self, *args, **kwargs)
            # Nearly all calls are of layers, while nothing is recorded.
            if activity.module and not hooks.follows_calls:
                if only_chooses and self._compiled_call_impl is None:
                    return self._call_impl(*args, **kwargs)
                return call(self, *args, **kwargs)
            if is_compiling() or activity.compiled:
                return call(self, *args, **kwargs)
            if is_casting():
                hooks.has_autocast = True
            if activity.module and not hooks.follows_layers:
                return call(self, *args, **kwargs)
            if activity.fetching or torch._C._get_tracing_state():
                return call(self, *args, **kwargs)
            # A checkpoint's recomputation is no step.
            if activity.module or torch._C._current_graph_task_id() >= 0:
                return followed(self, args, kwargs) if hooks.follows_layers else call(self, *args, **kwargs)
            activity.module = True
            try:
                tell("call", (args, kwargs), self)
                return followed(self, args, kwargs) if hooks.follows_layers else call(self, *args, **kwargs)
            except (RuntimeError, MemoryError) as error:
                tell("raised", error)
                raise
            finally:
                activity.module = False
                if hooks.follows_calls:
                    tell("call_ended")

        self._wrappers.append(followed)
        return __call__

    def _backward(self, run: Any) -> Any:
        activity, tell, is_compiling = self.activity, self._tell, torch.compiler.is_compiling

        def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or activity.compiled or torch._C._current_graph_task_id() >= 0:
                return run(outputs, *args, **kwargs)
            tell("backward", outputs)
            running = self.backward_passes
            try:
                running.append(None)
                return run(outputs, *args, **kwargs)
            except (RuntimeError, MemoryError) as error:
                tell("raised", error)
                raise
            finally:
                del running[-1:]
                if self.follows_calls:
                    tell("backward_ended")

        return run_backward

    def _next_batch(self, take: Any) -> Any:
        activity, tell, is_compiling = self.activity, self._tell, torch.compiler.is_compiling

        def __next__(self: Any) -> Any:
            if is_compiling() or activity.compiled:
                return take(self)
            try:
                batch = take(self)
            except StopIteration:
                tell("pass_ended")
                raise
            tell("batch", self, batch)
            return batch

        return __next__

    def _fetch(self, take: Any) -> Any:
        activity, tell = self.activity, self._tell

        def fetch(self: Any, indices: Any) -> Any:
            if worker.get_worker_info() is not None:
                tell("batch", self, None)
            # A transform may be a module, but its calls are parts of making a batch, and no steps.
            was_fetching, activity.fetching = activity.fetching, True
            try:
                return take(self, indices)
            finally:
                activity.fetching = was_fetching

        return fetch

    def _optimizer_made(self, make: Any) -> Any:
        def __init__(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            if not torch.compiler.is_compiling() and not self.activity.compiled:
                self._stepped.discard(id(optimizer))
                self._tell("optimizer_made", optimizer)
            make(optimizer, *args, **kwargs)

        return __init__

    def _optimizer_hook(self, event: str) -> Any:
        activity, tell, is_compiling = self.activity, self._tell, torch.compiler.is_compiling
        stepped = self._stepped

        def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
            if is_compiling() or activity.compiled:
                return
            # Without a closure, nothing that is heard of happens inside a step.
            is_routine = id(optimizer) in stepped and len(args) + len(kwargs) == 1
            if event == "optimizer_began" and is_routine and not self.follows_calls:
                return
            stepped.add(id(optimizer))
            step = sys._getframe(1)
            # A sharded optimizer's step calls another optimizer's.
            outer, code = step.f_back, step.f_code
            while outer and outer.f_code is not code:
                outer = outer.f_back
            if not outer:
                tell(event, optimizer)

        self._wrappers.append(hook)
        return hook

    def _telling(self, event: str) -> Callable[[Any], Any]:
        def make(function: Any) -> Any:
            def tell_and_call(*args: Any, **kwargs: Any) -> Any:
                self._tell(event)
                return function(*args, **kwargs)

            return tell_and_call

        return make

    def _parameter_hook(self) -> Any:
        is_compiling = torch.compiler.is_compiling

        def hook(module: Any, name: str, parameter: Any) -> None:
            if not is_compiling() and not self.activity.compiled and not self.has_steps:
                self._tell("parameter_made")

        self._wrappers.append(hook)
        return hook

    def _watch_profilers(self) -> None:
        """Every profiler of torch's goes through these. A schedule prepares one a step before it starts."""
        for module, name in (
            (profiler, "_prepare_profiler"),
            (profiler, "_enable_profiler"),
            (profiler_legacy, "_enable_profiler_legacy"),
        ):
            self._wrap(module, name, self._profiler_starts)
        self._wrap(profiler, "_disable_profiler", self._profiler_stops)
        self._wrap(profiler_legacy, "_disable_profiler_legacy", self._profiler_stops)
        if vars(profiler).get("_is_profiler_enabled") or torch._C._autograd._profiler_enabled():
            self._tell("profiler_began")

    def _profiler_starts(self, start: Any) -> Any:
        def start_profiler(*args: Any, **kwargs: Any) -> Any:
            self._tell("profiler_began")
            self._while_profiled.undo()
            self._while_profiled.wrap(SourceFileLoader, "get_code", _keeping_code)
            return start(*args, **kwargs)

        return start_profiler

    def _profiler_stops(self, stop: Any) -> Any:
        def stop_profiler() -> Any:
            try:
                return stop()
            finally:
                self._while_profiled.undo()
                self._tell("profiler_ended")

        return stop_profiler

    def _watch_compiler(self, compiler: Any) -> None:
        if not self._installed:
            return
        # The wrappers are still inlined, but none is compiled as a frame that all models would share.
        for wrapper in self._wrappers:
            compiler.skip_code(wrapper.__code__)
        make = compiler.OptimizeContext.__init__

        def __init__(context: Any, *args: Any, **kwargs: Any) -> None:
            make(context, *args, **kwargs)
            context.enter_exit_hooks.append(self._enter_compiled)

        self._patches.set(compiler.OptimizeContext, "__init__", __init__)

    def _enter_compiled(self) -> Callable[[], None]:
        activity = self.activity
        activity.compiled += 1
        if self._installed and activity.compiled == 1:
            self._tell("compiled_began")
            if not (activity.module or activity.fetching) and torch._C._current_graph_task_id() < 0:
                self._tell("call", None, None)
        return self._leave_compiled

    def _leave_compiled(self) -> None:
        self.activity.compiled -= 1
        if self._installed and not self.activity.compiled:
            self._tell("compiled_ended")
