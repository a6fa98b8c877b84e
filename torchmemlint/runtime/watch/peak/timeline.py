"""The rows of a timeline: all that happened in a step or two. Both sides import this file.

Times are nanoseconds from its start. Layers, graph nodes and places are given by their numbers.
"""

from __future__ import annotations

from typing import NamedTuple

from ...census.sizes import PARTS

# How a block's size depends on the batch. A doubtful one may be a weight's copy or a sample's.
FIXED, SCALES, DOUBTFUL = range(3)
# Torch's own functions, by whatever name or module the program comes to them.
SOFTMAXES, ATTENTION = ("softmax", "_softmax", "special_softmax"), "scaled_dot_product_attention"
# A block's role is one of these, "other", or the stage that made it.
LASTING = ("parameters", "gradients", "state")
_PARTS = {"state": "optimizer", "optimizer": "other", "forward": "activations", "backward": "activations"}


def part_of(role: str) -> str:
    return _PARTS.get(role, role if role in PARTS else "other")


class Layer(NamedTuple):
    """A module, where it sits in its model."""

    parent: int | None
    # The model's name, or what leads here from the parent, such as `.mlp` or `[3]`.
    label: str
    name_of_class: str
    # The full names of those of its classes that a library defines.
    bases: tuple[str, ...]
    is_users: bool
    # Whether it is a model known only as the first parameter of its own method, and so named by its class.
    is_self: bool
    # Whether Transformers' `from_pretrained` is known to have made it.
    is_pretrained: bool
    # Whether its configuration has Transformers keep past keys and values.
    uses_cache: bool


class Call(NamedTuple):
    layer: int
    # The index of the call that it is a part of.
    outer: int | None
    began: int
    ended: int
    # The graph nodes that it made have numbers from the first up to the second.
    first_node: int
    end_node: int
    at: int | None
    batch_size: int | None
    # Of an outermost call: the user's lines that led to it, from the nearest, and whose loop it is in.
    callers: tuple[int | None, ...]
    framework: str | None
    # Whether a backward pass has come since a loader last gave a batch, and that batch had as many rows.
    follows_training: bool
    # The module's mode, which differs from call to call.
    is_training: bool
    # Whether it is a batch norm that goes by the batch's own statistics.
    pools_the_batch: bool
    # Whether it changed a buffer of its own, as running averages and spectral norm do.
    updates_buffers: bool = False

    @property
    def site(self) -> tuple[object, ...]:
        """Training and evaluation may share a helper, and differ only in the line that calls it."""
        return self.layer, self.at, self.callers

    @property
    def makes_a_graph(self) -> bool:
        return self.end_node > self.first_node


class Node(NamedTuple):
    number: int
    # Torch's name for it, such as "Addmm".
    operation: str
    # The nodes that made its inputs.
    inputs: tuple[int, ...]
    # Of what it made.
    shape: tuple[int, ...]
    dtype: str
    width: int
    # Of one of torch's losses: "mean" or "sum".
    reduction: str | None
    # Those of its input that it works along, if it names any. They may count from the end.
    dimensions: tuple[int, ...]
    # Of a product of one number and one of Python's.
    factor: float | None


class Sighting(NamedTuple):
    """A tensor that was seen at an address."""

    time: int
    address: int
    # "input" or "output" of a call; "saved" or "used" (as a weight) by a node; "weight" of a layer; or the
    # "gradients" or "state" of the weight at another address.
    relation: str
    # That call, node, layer or address.
    subject: int
    # None if it is a view of only a part of the block.
    shape: tuple[int, ...] | None
    dtype: str
    # The node that made it.
    node: int | None


class Made(NamedTuple):
    """A tensor as the simulated GPU made it. A real device tells only the size."""

    time: int
    address: int
    shape: tuple[int, ...]
    dtype: str


class Operation(NamedTuple):
    """A call of one of `SOFTMAXES` or of `ATTENTION`, while there was no graph to show it."""

    name: str
    began: int
    ended: int


class Stage(NamedTuple):
    # "forward", "backward", "optimizer", or "between" those.
    name: str
    phase: str
    began: int
    # The nodes that a backward pass starts from.
    roots: tuple[int, ...]


class Life(NamedTuple):
    """Of one block."""

    address: int
    size: int
    born: int
    died: int | None
    role: str
    scaling: int
    at: int | None
    is_cast_weight: bool
    # The lines that bound a variable to it, and when a line or the backward pass last had it in hand.
    bound_at: tuple[int | None, ...]
    read: int | None


class Loading(NamedTuple):
    """Its peak, which may be that of making the first batch."""

    time: int
    # The size, birth and death of what was alive then, and gone before the timeline began.
    freed: list[tuple[int, int, int]]
    # When the peak rose, and to what.
    rises: list[tuple[int, int]]


class Optimizer(NamedTuple):
    bases: tuple[str, ...]
    # Whether it has a fused kernel that is not in use, and whether it updates all weights at once.
    could_fuse: bool
    is_foreach: bool
