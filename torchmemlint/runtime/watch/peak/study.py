"""Looks closely at a step or two: each module's call, the graph, and which tensor is in which block.

It reads what the program has made and intercepts no operation. The parent makes sense of the rows.
"""

from __future__ import annotations

import json
import math
import sys
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import FrameType, FunctionType
from typing import Any

import torch

from ...census.frames import Place, is_installed, place_of, runs_users_code, stack, users_place, users_stack
from ...census.graphs import is_leaf, roots_of, serial
from ...census.literals import Source
from ...census.references import tensor_field
from ...census.storages import address_of, bytes_in_view, graph_of, storages_of
from ...saved import Unreadable, saved_names, saved_values
from ...usage import Simulator
from ..tracing import Listener, next_node_number
from .batches import tensors_of
from .layers import Layers
from .ledger import Account, Block, Ledger
from .timeline import (
    ATTENTION,
    SCALES,
    SOFTMAXES,
    Call,
    Life,
    Loading,
    Made,
    Node,
    Operation,
    Optimizer,
    Sighting,
    Stage,
)

# By the module of a function that is running when the model is called.
_FRAMEWORKS = {
    "transformers.trainer": "Trainer",
    "lightning.pytorch.trainer.trainer": "Lightning",
    "pytorch_lightning.trainer.trainer": "Lightning",
    "lightning.pytorch.loops.optimization.manual": "manual Lightning",
    "pytorch_lightning.loops.optimization.manual": "manual Lightning",
}
# What divides the loss by the batches that are accumulated, and what skips the steps between them.
_OF_ACCELERATE = (
    ("accelerate.accelerator", "Accelerator", "backward"),
    ("accelerate.optimizer", "AcceleratedOptimizer", "step"),
)
# As in `at::Reduction`.
_REDUCTIONS = {1: "mean", 2: "sum"}
# Each thread numbers its graph nodes from 0, and on a GPU a checkpoint is recomputed in another.
_OTHER_THREAD = 2**40
# A step of a model with 70 billion weights has about a third of these calls and nodes.
_MOST_ROWS = 60_000
_AMPERE = 8


class Study(Listener):
    def __init__(self, source: Source, seconds: float, phase: str) -> None:
        super().__init__(seconds)
        self._began = time.time_ns()
        # When the last whole pass ended.
        self.whole_until: int | None = None
        self._thread = threading.get_ident()
        self._layers = Layers(source)
        self._models: list[weakref.ref[Any]] = []
        self._calls: list[Call] = []
        # The index of each call that has not returned, its module's id, and its buffers' versions.
        self._open: list[tuple[int, int, int]] = []
        self._nodes: dict[int, Node] = {}
        self._sightings: dict[str, list[Sighting]] = defaultdict(list)
        self._stages = [Stage("between", phase, 0, ())]
        self._optimizers: dict[int, Optimizer] = {}
        self._lines: list[tuple[int, int | None]] = []
        self._places: dict[Place, int] = {}
        self._has_autocast = False
        # Whether Accelerate has made a backward pass, and whether an optimizer has stepped without it.
        self._has_accelerate = self._steps_by_itself = False
        self._operations: list[Operation] = []
        self._made: list[Made] = []
        Simulator.listener = weakref.WeakMethod(self._see_made)

    @property
    def is_full(self) -> bool:
        return len(self._calls) + len(self._nodes) > _MOST_ROWS

    @property
    def rows(self) -> int:
        tables = self._calls, self._nodes, self._lines, self._stages, self._made, self._operations
        return sum(map(len, (*tables, *self._sightings.values())))

    def now(self) -> int:
        return time.time_ns() - self._began

    def follows(self, frame: FrameType) -> bool:
        is_wanted = _has_telling_lines(frame) if self._open else runs_users_code(frame)
        return is_wanted and threading.get_ident() == self._thread

    def hear(self, frame: FrameType, event: str) -> None:
        if event == "line":
            self._lines.append((self.now(), self._place(place_of(frame))))
        elif event == "return":
            back = frame.f_back
            at = self._nearest_line(back) if self._open else self._place(users_place(back))
            self._lines.append((self.now(), at))

    def hear_function(self, name: str, is_beginning: bool) -> None:
        if is_beginning:
            self._operations.append(Operation(name, self.now(), 0))
        elif self._operations:
            self._operations[-1] = self._operations[-1]._replace(ended=self.now())

    def stage_began(self, name: str, phase: str, outputs: Iterable[Any] = ()) -> None:
        """`outputs` are those that a backward pass starts from."""
        roots = roots_of(outputs)
        numbers = tuple(map(self._number, roots))
        self._walk(roots)
        if name == "optimizer":
            self._steps_by_itself |= not _is_inside_accelerate()
        elif roots:
            self._has_accelerate |= _is_inside_accelerate()
        self._stages.append(Stage(name, phase, self.now(), numbers))

    def call_began(self, module: Any, arguments: Any, batch_size: int | None, follows_training: bool) -> None:
        is_recomputed = torch._C._current_graph_task_id() >= 0
        if threading.get_ident() != self._thread and not is_recomputed:
            return
        outer = self._open[-1][0] if self._open else None
        if self._layers.number_of(module) is None:
            self._meet(module, None if outer is None else self._calls[outer].layer)
        layer = self._layers.number_of(module)
        assert layer is not None
        self._has_autocast |= torch._C._is_any_autocast_enabled()
        now, first, at = self.now(), self._next_number(), self._nearest_line(sys._getframe())
        self._open.append((len(self._calls), id(module), self._layers.buffer_versions(module)))
        self._see(tensors_of(arguments), "input", len(self._calls))
        origin = self._origin() if outer is None else ((), None)
        mode = self._layers.mode(module, layer)
        self._calls.append(
            Call(layer, outer, now, 0, first, first, at, batch_size, *origin, follows_training, *mode)
        )
        self._listen_for_attention()
        if self._layers.layouts.dict_of(module).get("batch_first") is False:
            self._see_time_first(next(tensors_of(arguments), None))

    def _origin(self) -> tuple[tuple[int | None, ...], str | None]:
        callers = tuple(self._place(place_of(it)) for it in users_stack(sys._getframe()))
        frameworks = (_FRAMEWORKS.get(it.f_globals.get("__name__", "")) for it in stack(sys._getframe()))
        return callers, next(filter(None, frameworks), None)

    def _see_time_first(self, sequences: Any) -> None:
        """If what was taken for the batch is such a layer's time, the batch is its second dimension."""
        if sequences is None or tensor_field(sequences, "is_nested"):
            return
        outermost = self._open[0][0]
        match tuple(tensor_field(sequences, "shape")):
            case (length, batch, _) if length == self._calls[outermost].batch_size:
                self._calls[outermost] = self._calls[outermost]._replace(batch_size=batch)

    def call_ended(self, module: Any, output: Any) -> None:
        if not self._open or self._open[-1][1] != id(module):
            return
        index, _, versions = self._open.pop()
        has_updated = self._layers.buffer_versions(module) != versions
        self._calls[index] = self._calls[index]._replace(
            ended=self.now(), end_node=self._next_number(), updates_buffers=has_updated
        )
        outputs = [tensor for tensor in tensors_of(output) if storages_of(tensor)]
        self._see(outputs, "output", index)
        self._walk(map(graph_of, outputs))
        self._listen_for_attention()
        if not self._open:
            self._lines.append((self.now(), self._place(users_place(sys._getframe()))))

    def _listen_for_attention(self) -> None:
        """A graph shows it at less cost."""
        self.functions = (*SOFTMAXES, ATTENTION) if self._open and not self._nodes else ()

    def see_gradients(self) -> None:
        for reference in self._models:
            self._see_gradients_of(reference())

    def see_optimizer(self, optimizer: Any) -> None:
        attributes = self._layers.layouts.dict_of(optimizer)
        state: Any = attributes.get("state")
        groups = attributes.get("param_groups")
        if not issubclass(type(state), dict) or type(groups) is not list or not groups:
            return
        for weight, entry in list(dict.items(state)):
            if issubclass(type(weight), torch.Tensor):
                self._see_with(weight, tensors_of(entry), "state")
        group = groups[0]
        is_on_host = all(tensor_field(weight, "is_cpu") for weight in group["params"][:1])
        is_foreach = not is_on_host if group.get("foreach", False) is None else group.get("foreach") is True
        is_fused = group.get("fused") is True
        self._optimizers[id(optimizer)] = Optimizer(
            self._layers.bases(optimizer), "fused" in group and not is_fused, is_foreach and not is_fused
        )

    def _meet(self, module: Any, outer: int | None) -> None:
        model = self._layers.add_model_of(module, outer is None, outer)
        self._models.append(weakref.ref(model))
        for member, *_ in self._layers.members(model):
            own = self._layers.tensors(member, "_parameters") + self._layers.tensors(member, "_buffers")
            self._see(own, "weight", self._layers.number_of(member) or 0)
        self._see_gradients_of(model)

    def _see_gradients_of(self, model: Any) -> None:
        for member, *_ in self._layers.members(model):
            for weight in self._layers.tensors(member, "_parameters"):
                if tensor_field(weight, "is_leaf"):
                    self._see_with(weight, tensors_of(tensor_field(weight, "grad")), "gradients")

    def _see_with(self, weight: Any, tensors: Iterable[Any], relation: str) -> None:
        for storage in storages_of(weight)[:1]:
            self._see(tensors, relation, storage.data_ptr())

    def _see(self, tensors: Iterable[Any], relation: str, subject: int) -> None:
        for tensor in tensors:
            for storage in storages_of(tensor):
                device, address = address_of(storage)
                is_whole = not tensor_field(tensor, "is_nested") and bytes_in_view(tensor) == storage.nbytes()
                shape = tuple(tensor_field(tensor, "shape")) if is_whole else None
                node = graph_of(tensor)
                maker = None if node is None else self._number(node)
                dtype = _name_of(tensor_field(tensor, "dtype"))
                self._sightings[device].append(
                    Sighting(self.now(), address, relation, subject, shape, dtype, maker)
                )

    def _see_made(self, address: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        if len(self._made) < _MOST_ROWS:
            self._made.append(Made(self.now(), address, shape, _name_of(dtype)))

    def _walk(self, newest: Iterable[Any]) -> None:
        """Takes in the nodes that are new. Those of earlier steps lead to nothing that is replayed."""
        pending = [node for node in newest if node is not None and not is_leaf(node)]
        while pending and not self.is_full:
            node = pending.pop()
            if (number := self._number(node)) in self._nodes:
                continue
            inputs = [following for following, _ in node.next_functions if following is not None]
            computed = [following for following in inputs if not is_leaf(following)]
            operation = type(node).__name__.partition("Backward")[0]
            sources = tuple(map(self._number, computed))
            shape, dtype, width = _result(node)
            factor = _factor(node) if operation == "Mul" and not shape else None
            arguments = _reduction(node), _dimensions(node), factor
            self._nodes[number] = Node(number, operation, sources, shape, dtype, width, *arguments)
            self._see((leaf.variable for leaf in inputs if is_leaf(leaf)), "used", number)
            self._see(_saved(node), "saved", number)
            pending += computed

    def _number(self, node: Any) -> int:
        number = serial(node)
        if threading.get_ident() == self._thread or not self._open:
            return number
        # What is recomputed also leads to the nodes of the forward pass.
        is_recomputed = (
            self._calls[self._open[0][0]].first_node <= number + _OTHER_THREAD < self._next_number()
        )
        return number + _OTHER_THREAD if is_recomputed else number

    def _next_number(self) -> int:
        return next_node_number() + (0 if threading.get_ident() == self._thread else _OTHER_THREAD)

    def _nearest_line(self, frame: FrameType | None) -> int | None:
        return self._place(next((place_of(it) for it in stack(frame) if _has_telling_lines(it)), None))

    def _place(self, place: Place | None) -> int | None:
        return self._places.setdefault(place, len(self._places)) if place else None

    def written(self, ledger: Ledger) -> Iterator[tuple[str, str]]:
        """Each device's timeline, as JSON: many small objects would disturb the heap that is being judged."""
        ended = ledger.time - self._began
        lives: dict[str, list[Life]] = defaultdict(list)
        for (device, address), block in ledger.freed or ():
            lives[device].append(self._life(address, block))
        for device, account in ledger.accounts.items():
            lives[device] += (self._life(address, block) for address, block in account.blocks.items())
        for device, rows in lives.items():
            timeline = {
                "ended": ended,
                "lives": rows,
                "loading": self._loading(ledger.accounts[device], rows),
                "sightings": self._sightings[device],
                "made": self._made if device != "cpu" else [],
                "layers": self._layers.rows,
                "calls": [call._replace(ended=call.ended or ended) for call in self._calls],
                "nodes": list(self._nodes.values()),
                "stages": self._stages,
                "optimizers": list(self._optimizers.values()),
                "lines": self._traced_lines(),
                "places": list(self._places),
                "has_autocast": self._has_autocast,
                "operations": self._operations,
                "has_accelerate": self._has_accelerate and not self._steps_by_itself,
                "has_activation_checkpointing": _has_activation_checkpointing(),
                "has_bfloat16": _has_bfloat16(device),
            }
            yield device, json.dumps(timeline, separators=(",", ":"))

    def _loading(self, account: Account, lives: list[Life]) -> Loading | None:
        mark, began = account.marks.get("loading"), self._began
        if not mark or not any(it.scaling == SCALES and it.born + began <= mark.time for it in lives):
            return None
        freed = [(it.size, it.born - began, int(it.died) - began) for it in mark.freed if it.died < began]
        return Loading(mark.time - began, freed, [(time - began, total) for time, total in account.rises])

    def _traced_lines(self) -> list[tuple[int, int | None]]:
        """If tracing ran out of time, its last line must not be charged with all that came later."""
        return [*self._lines, *((time + 1, None) for time, _ in self._lines[-1:] if self.is_exhausted)]

    def _life(self, address: int, block: Block) -> Life:
        died = None if block.died == math.inf else int(block.died) - self._began
        read = int(block.read) - self._began if 0 < block.read < math.inf else None
        at, bound_at = self._place(block.place), tuple(map(self._place, block.bound_at))
        facts = block.role, block.scaling, at, block.is_cast_weight, bound_at, read
        return Life(address, block.size, block.born - self._began, died, *facts)


def _is_inside_accelerate() -> bool:
    running = {frame.f_code for frame in stack(sys._getframe())}
    for module, kind, method in _OF_ACCELERATE:
        function = getattr(getattr(sys.modules.get(module), kind, None), method, None)
        if type(function) is FunctionType and function.__code__ in running:
            return True
    return False


def _has_bfloat16(device: str) -> bool:
    """Whether it has kernels of its own for that type."""
    if device.startswith("cuda"):
        return torch.cuda.get_device_capability(device)[0] >= _AMPERE
    return bool(torch._C._has_mkldnn and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _has_activation_checkpointing() -> bool:
    """Later releases of Transformers have this name for gradient checkpointing, and deprecate the other."""
    module = sys.modules.get("transformers.modeling_utils")
    return hasattr(vars(module).get("PreTrainedModel") if module else None, "activation_checkpointing_enable")


def _has_telling_lines(frame: FrameType) -> bool:
    """A line of torch's own, such as that of `Linear.forward`, says no more than the module's name."""
    return runs_users_code(frame) or is_installed(frame.f_code.co_filename)


@lru_cache(64)
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _result(node: Any) -> tuple[tuple[int, ...], str, int]:
    try:
        first = node._input_metadata[0]
        return tuple(map(int, first.shape)), _name_of(first.dtype), first.dtype.itemsize
    # A nested tensor has no shape, and some nodes have no result.
    except (RuntimeError, AttributeError, IndexError):
        return (), "", 0


def _reduction(node: Any) -> str | None:
    return _REDUCTIONS.get(node._saved_reduction) if hasattr(type(node), "_saved_reduction") else None


def _dimensions(node: Any) -> tuple[int, ...]:
    # Batch norm, when it goes by the batch's own statistics.
    if hasattr(type(node), "_saved_running_mean") and hasattr(type(node), "_saved_training"):
        return (0,) if node._saved_training else ()
    name = _name_of_dimensions(node.__class__)
    given = getattr(node, name) if name else None
    numbers = (given,) if isinstance(given, int) else given or ()
    # Torch gives a negative one as unsigned.
    return tuple(number - 2**64 if number >= 2**63 else number for number in numbers)


@lru_cache(1024)
def _name_of_dimensions(kind: type) -> str | None:
    return next((name for name in ("_saved_dim", "_saved_dims") if hasattr(kind, name)), None)


def _factor(node: Any) -> float | None:
    """Torch wraps a number of Python's in a tensor of 64 bits on the host."""
    for saved in _saved(node):
        if type(saved) is torch.Tensor and saved.is_cpu and saved.dtype in (torch.float64, torch.int64):
            return float(saved) if saved.numel() == 1 and not saved.requires_grad else None
    return None


def _saved(node: Any) -> Iterator[Any]:
    for name in saved_names(node.__class__):
        try:
            yield from (it for it in saved_values(node, name) if issubclass(type(it), torch.Tensor))
        except Unreadable:
            continue
