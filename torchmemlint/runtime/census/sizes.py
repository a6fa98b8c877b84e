"""What a census counts, and how it names paths. Both sides import this file."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

# A path is a root, and then labels such as `.name` and `[0]`.
Path = tuple[str, ...]
# Stands for all the members of a large container.
ANY = "[*]"
# Stands for an attribute whose name is the program's data.
ANY_ATTRIBUTE = ".*"
# Starts the label of a dict's key, until it is known whether that may be shown.
KEY = "[key "
# Starts the label of a reference that has no name in Python, as from `itertools.cycle` to its list.
UNNAMED = "~"
# The roots of what no variable leads to: held from outside Python, or by nothing but itself.
OUTSIDE, GARBAGE = "outside", "garbage"

# A container with no more members is always read whole.
FEWEST_SAMPLED = 128

# What a tensor can be for.
PARTS = ("parameters", "gradients", "optimizer", "activations", "other")

# What torch allocates on the host beside the data, as measured with glibc. Reports scale these to the heap.
NODE_BYTES, TENSOR_BYTES = 600, 360


class Size(NamedTuple):
    # Bytes: tensors' data on devices and on the host, other libraries' buffers, Python objects.
    device: float = 0
    host: float = 0
    arrays: float = 0
    objects: float = 0
    # Counts.
    nodes: float = 0
    tensors: float = 0
    shared_segments: float = 0
    frames: float = 0
    numbers: float = 0
    # Bytes among the above: of storages outside the views that keep them, of shared and mapped memory, and
    # of large Python objects, which unlike small ones are on the C heap.
    out_of_view: float = 0
    mapped: float = 0
    large_objects: float = 0
    # The count of objects of C extensions, whose memory cannot be read.
    sealed: float = 0
    # Bytes among the above that a weight can have only once: its gradient and its optimizer's state.
    per_weight: float = 0
    # The count of torch's modules.
    modules: float = 0

    @property
    def bookkeeping(self) -> float:
        return self.nodes * NODE_BYTES + self.tensors * TENSOR_BYTES

    @property
    def data(self) -> float:
        return self.device + self.host

    @property
    def total(self) -> float:
        return self.device + self.host + self.arrays + self.objects + self.bookkeeping

    @property
    def on_heap(self) -> float:
        return self.host + self.arrays - self.mapped + self.large_objects + self.bookkeeping

    @property
    def small_objects(self) -> float:
        return self.objects - self.large_objects

    @staticmethod
    def sum(sizes: Iterable[Iterable[float]]) -> Size:
        return Size(*map(sum, zip(*sizes, strict=True)))

    def minus(self, other: Size) -> Size:
        return Size(*(mine - theirs for mine, theirs in zip(self, other, strict=True)))

    def plus(self, other: Size) -> Size:
        return Size(*(mine + theirs for mine, theirs in zip(self, other, strict=True)))

    def unsealed(self, bytes_each: float) -> Size:
        return self._replace(arrays=self.arrays + self.sealed * bytes_each)

    def times(self, factor: float) -> Size:
        return Size(*(part * factor for part in self))


DEVICE, HOST, ARRAYS, OBJECTS, NODES, TENSORS, SHARED_SEGMENTS, FRAMES, NUMBERS = range(9)
OUT_OF_VIEW, MAPPED, LARGE_OBJECTS, SEALED, PER_WEIGHT, MODULES = range(9, 15)


def module_root(name: str) -> str:
    return f"module {name}"


def frame_root(function: str, file: str) -> str:
    return f"frame {function} {file}"


def without_indices(path: Path) -> Path:
    return tuple(ANY if label.startswith("[") else label for label in path)


def written(path: Path) -> str:
    """The path as one would type it."""
    kind, _, name = path[0].partition(" ")
    text = "".join(_written(label, kind == OUTSIDE) for label in path[1:]).lstrip(".")
    if not text and kind == "frame":
        return f"<calls of {name.partition(' ')[0]}>"
    if not text and kind == "module":
        return "globals()" if name == "__main__" else f"vars({name})"
    return (
        f"{name}.{text}".rstrip(".") if kind == "module" and name not in ("__main__", "__mp_main__") else text
    )


def _written(label: str, by_class: bool) -> str:
    if not label.startswith(UNNAMED):
        return label
    return f".<{label[1:]}>" if by_class and label[1:] not in ("list", "dict", "tuple") else ""


def scope(path: Path) -> str:
    """What the path's first name is."""
    kind, _, name = path[0].partition(" ")
    if kind == "frame":
        function, _, file = name.partition(" ")
        return f"a local of {function}() in {file.replace(chr(92), '/').rpartition('/')[2]}"
    return {OUTSIDE: "held by a running statement or by C code", GARBAGE: "unreachable"}.get(kind, "a global")
