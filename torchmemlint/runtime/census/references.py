"""The references that lead out of an object, each with a label. No code of the object's class is run."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import io
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, repeat
from operator import is_
from typing import Any, NamedTuple

import torch

from .frames import HOSTS, is_function, is_own, may_be_a_frames_copy, variables
from .sizes import ANY, KEY, UNNAMED

Reference = tuple[str, Any]

NUMBERS = frozenset({int, float, bool, complex, type(None)})
ATOMS = NUMBERS | {str, bytes, bytearray, range, types.CodeType, types.EllipsisType}
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
_MOST_INDICES, _MOST_KEYS, _LONGEST_KEY = 8, 32, 60
# Going through the classes of this many members takes 50 ms.
LONGEST_SCAN = 1_000_000
_DEEPEST_RECORD = 5
_NO_RECORDS = (torch.Tensor, torch.nn.Module, type, types.FunctionType, types.MethodType, types.FrameType)
_MODULE_MEMBERS = ("_modules", "_parameters", "_buffers")
_RUNNING = {
    types.GeneratorType: "gi_frame",
    types.CoroutineType: "cr_frame",
    types.AsyncGeneratorType: "ag_frame",
}
_DESCRIPTORS = (types.GetSetDescriptorType, types.MemberDescriptorType)
_CACHED = type(functools.lru_cache(len))
_CLASS_NAME, _CLASS_DICT, _CLASS_MRO, _CLASS_FLAGS = (
    vars(type)[name].__get__ for name in ("__name__", "__dict__", "__mro__", "__flags__")
)
_CLASS_WEAK = vars(type)["__weakrefoffset__"].__get__
_CLASS_SIZE = vars(type)["__basicsize__"].__get__
_PLAIN_INSTANCE = _CLASS_SIZE(type("Plain", (), {}))
_HEAP_TYPE = 1 << 9
_TENSOR = torch._C.TensorBase
_TENSOR_FIELDS = dict(vars(_TENSOR))
_SEEN_INTO = (_TENSOR, torch.UntypedStorage, torch.Size, torch.device, torch.dtype, type, type(None))
_READABLE_PACKAGES = sys.stdlib_module_names | {"numpy"}
_PACKAGE = __name__.partition(".")[0]


class Layout(NamedTuple):
    """How to read the instances of one class."""

    # Of the class, and of its bases.
    names: tuple[str, ...]
    container: Any
    instance_dict: Callable[[Any], Any] | None
    slots: tuple[tuple[str, Callable[[Any], Any]], ...]
    # The built-in `__sizeof__`, since the class's own is its author's code.
    sizeof: Callable[[Any], int]
    # Whether it is a built-in container or an atom, with nothing added.
    plain: bool
    # Whether it is not to be entered: ours, or a compiler's stand-in for a tensor.
    opaque: bool
    of_a_host: bool
    # Whether it is a node of an autograd graph. Torch's classes of those have no common base.
    is_node: bool
    # Whether it comes from a C extension, and so may hold memory that cannot be read.
    sealed: bool
    has_weak_references: bool
    # Whether it has room for more than attributes, as a class that is written in C has.
    has_native_fields: bool
    # Keeps the class's id from being used again.
    kind: type


class Layouts(dict[int, Layout]):
    """By the id of a class, since hashing one may run its metaclass. It keeps them alive."""

    def of(self, item: object) -> Layout:
        kind = type(item)
        try:
            return self[id(kind)]
        except KeyError:
            layout = self[id(kind)] = _layout(kind)
            return layout

    def dict_of(self, item: object) -> dict[str, Any]:
        """Not a copy."""
        read = self.of(item).instance_dict
        return read(item) if read else {}


def _layout(kind: type) -> Layout:
    members = [_CLASS_DICT(base) for base in _CLASS_MRO(kind)]
    modules = [_module_of(base) for base in _CLASS_MRO(kind)]
    names = tuple(
        f"{module}.{_CLASS_NAME(base)}".lstrip(".")
        for module, base in zip(modules, _CLASS_MRO(kind), strict=True)
    )
    dicts = (own["__dict__"].__get__ for own in members if type(own.get("__dict__")) in _DESCRIPTORS)
    sizes = (
        own["__sizeof__"] for own in members if type(own.get("__sizeof__")) is types.MethodDescriptorType
    )
    slots = tuple(
        (name, member.__get__)
        for own in members
        if "__slots__" in own
        for name, member in own.items()
        if type(member) is types.MemberDescriptorType
    )
    container = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
    plain = kind is container or is_atom(kind)
    is_node = any("_sequence_nr" in own and "next_functions" in own for own in members)
    package = modules[0].partition(".")[0]
    # A snippet's stand-ins are ours, and real tensors.
    ours = package in (_PACKAGE, "torchmemlint") and not issubclass(kind, torch.Tensor)
    opaque = ours or modules[0].startswith("torch._subclasses.")
    sealed = any(map(_is_of_an_extension, _CLASS_MRO(kind), modules)) and not issubclass(kind, _SEEN_INTO)
    traits = plain, opaque, package in HOSTS, is_node, sealed and not is_node, bool(_CLASS_WEAK(kind))
    sizeof = _text_bytes if issubclass(kind, io.StringIO) else next(sizes)
    instance_dict = next(dicts, None)
    has_native_fields = _CLASS_SIZE(kind) != _PLAIN_INSTANCE or instance_dict is None
    return Layout(names, container, instance_dict, slots, sizeof, *traits, has_native_fields, kind)


def _text_bytes(stream: Any) -> int:
    """Unlike `BytesIO`, it leaves its buffer out of its size."""
    return 0 if io.StringIO.closed.__get__(stream) else io.StringIO.tell(stream)


def _is_of_an_extension(kind: type, module: str) -> bool:
    has_own_new = type(_CLASS_DICT(kind).get("__new__")) is types.BuiltinFunctionType
    if _CLASS_FLAGS(kind) & _HEAP_TYPE and not has_own_new:
        return False
    if module == "builtins":
        # An extension's class that names no module gets this one. Python's own begin with a small letter.
        return _CLASS_NAME(kind)[0].isupper() and not issubclass(kind, BaseException)
    return module.partition(".")[0] not in _READABLE_PACKAGES


def _module_of(kind: type) -> str:
    with contextlib.suppress(AttributeError):
        if type(module := vars(type)["__module__"].__get__(kind)) is str:
            return module
    return ""


def is_atom(kind: type) -> bool:
    return type(kind) is type and kind in ATOMS


def is_array(layout: Layout) -> bool:
    return "numpy.ndarray" in layout.names


def array_field(array: Any, name: str) -> Any:
    return vars(sys.modules["numpy"].ndarray)[name].__get__(array)


def length(item: Any, layout: Layout) -> int:
    if layout.container:
        return int(layout.container.__len__(item))
    return int(array_field(item, "size")) if _holds_objects(item, layout) else 0


def _holds_objects(item: Any, layout: Layout) -> bool:
    return is_array(layout) and array_field(item, "dtype").kind == "O"


def members(
    item: Any, layout: Layout, stride: int = 1, collapse: bool = False, most_keys: int = _MOST_KEYS
) -> list[Reference]:
    """Every `stride`th member of a container, counted from the newest."""
    container = layout.container
    if container is None:
        return [(ANY, member) for member in array_field(item, "flat")[::-stride]]
    count = container.__len__(item)
    if container is dict:
        pairs = list(islice(reversed(dict.items(item)), 0, None, stride))
        named = count <= most_keys and not collapse
        found = [(_key_label(key) if named else ANY, value) for key, value in reversed(pairs)]
        return found + [
            (ANY, key) for key, _ in pairs if type(key) is not str or len(key) > _LONGEST_KEY or not named
        ]
    if container in (list, tuple):
        if count <= _MOST_INDICES and not collapse:
            return [(f"[{index}]", member) for index, member in enumerate(container.__iter__(item))]
        return [(ANY, member) for member in container.__getitem__(item, slice(None, None, -stride))]
    order = deque.__reversed__(item) if container is deque else container.__iter__(item)
    return [(ANY, member) for member in list(islice(order, 0, None, stride))]


def all_members(item: Any, layout: Layout) -> list[Any]:
    """A dict's values."""
    if layout.container is None:
        return list(array_field(item, "flat"))
    return list(dict.values(item) if layout.container is dict else layout.container.__iter__(item))


def empty_slots(item: Any, layout: Layout) -> int:
    """In a list that was made at its full length, of None or of one number, and is being filled."""
    found = item if type(item) is list else all_members(item, layout)
    ends = [end for end in (found[-1], found[0]) if is_atom(type(end)) and type(end) in NUMBERS]
    return max((sum(map(is_, found, repeat(end))) for end in ends), default=0)


def _key_label(key: object) -> str:
    short = (type(key) is str and len(key) <= _LONGEST_KEY) or (type(key) is int and abs(key) < 10**18)
    return f"{KEY}{key!r}]" if short else ANY


def attributes(item: Any, layout: Layout) -> dict[Any, Any]:
    found = dict.copy(layout.instance_dict(item)) if layout.instance_dict else {}
    for name, read in layout.slots:
        with contextlib.suppress(AttributeError):
            found[name] = read(item)
    if issubclass(type(item), torch.nn.Module):
        for name in _MODULE_MEMBERS:
            if issubclass(type(found.get(name)), dict):
                found.update(dict.items(found.pop(name)))
    return found


def labelled(names: dict[Any, Any]) -> list[Reference]:
    return [
        ("." + name if type(name) is str and name.isidentifier() else _odd_label(name, len(names)), value)
        for name, value in names.items()
    ]


def _odd_label(name: object, count: int) -> str:
    if type(name) is not str:
        return ANY
    # `Sequential` names its layers by their positions.
    is_position = name.isdecimal() and len(name) < _LONGEST_KEY and int(name) < count
    return f"[{name}]" if is_position else _key_label(name)


def fields(item: Any, layout: Layout) -> list[Reference]:
    """All references but a container's members."""
    kind = type(item)
    if layout.plain or issubclass(kind, types.ModuleType):
        return []
    if issubclass(kind, type):
        return labelled(dict(_CLASS_DICT(item)))
    if kind is types.FunctionType:
        return [] if is_own(item.__code__.co_filename) else list(_function_fields(item))
    if kind is types.FrameType:
        return [*_locals(item), (".f_back", item.f_back)]
    found = labelled(attributes(item, layout))
    if issubclass(kind, torch.Tensor):
        found += _tensor_fields(item)
    elif is_array(layout):
        found.append((".base", array_field(item, "base")))
    elif issubclass(kind, BaseException):
        names = ("__traceback__", "__context__", "__cause__", "args")
        found += [("." + name, vars(BaseException)[name].__get__(item)) for name in names]
    elif kind is contextvars.ContextVar:
        found.append((".get()", item.get(None)))
    elif type(kind) is type and kind in _RUNNING:
        frame = getattr(item, _RUNNING[kind])
        found += _locals(frame) if frame else []
    return found + _unnamed(item, layout, found)


def _locals(frame: types.FrameType) -> list[Reference]:
    return (
        [(f".<local {name}>", value) for name, value in variables(frame).items()]
        if is_function(frame)
        else []
    )


def _function_fields(function: Any) -> Iterator[Reference]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=False):
        with contextlib.suppress(ValueError):
            yield f".<closure {name}>", cell.cell_contents
    names = reversed(code.co_varnames[: code.co_argcount])
    defaults = [*zip(names, reversed(function.__defaults__ or ()), strict=False)]
    for name, value in (*defaults, *(function.__kwdefaults__ or {}).items()):
        yield f".<default {name}>", value
    yield from labelled(dict(function.__dict__))


def _tensor_fields(tensor: Any) -> list[Reference]:
    found: list[Reference] = [("._backward_hooks", _TENSOR._backward_hooks.__get__(tensor))]  # type: ignore[union-attr]
    if tensor_field(tensor, "is_leaf") or tensor_field(tensor, "retains_grad"):
        found.append((".grad", tensor_field(tensor, "grad")))
    return found


def tensor_field(tensor: Any, name: str) -> Any:
    return _TENSOR_FIELDS[name].__get__(tensor)


def _unnamed(item: Any, layout: Layout, named: list[Reference]) -> list[Reference]:
    """What else the collector sees, such as the insides of an object written in C."""
    if layout.container or not layout.has_native_fields or issubclass(type(item), torch.Tensor):
        return []
    known = {id(value) for _, value in named}
    known.add(id(type(item)))
    if layout.instance_dict:
        own = layout.instance_dict(item)
        known.add(id(own))
        known.update(id(dict.get(own, name)) for name in _MODULE_MEMBERS)
    return [
        (UNNAMED + _CLASS_NAME(type(other)), other)
        for other in gc.get_referents(item)
        if id(other) not in known and not may_be_a_frames_copy(other)
    ]


def references(item: Any, layout: Layout) -> list[Reference]:
    return fields(item, layout) + (members(item, layout) if length(item, layout) else [])


def tensors_in(items: Iterable[Any]) -> list[Any]:
    """Those in a record or in nested containers. A model that is among them has none of its own."""
    layouts, seen, found, level = Layouts(), {}, [], list(items)
    for _ in range(_DEEPEST_RECORD):
        new = {id(item): item for item in level if id(item) not in seen}
        seen.update(new)
        found += [item for item in new.values() if issubclass(type(item), torch.Tensor)]
        records = (item for item in new.values() if not issubclass(type(item), _NO_RECORDS))
        level = [member for item in records for _, member in references(item, layouts.of(item))]
    return found


def follow(items: Iterable[Any], label: str, layouts: Layouts, most: int) -> list[Any]:
    """Some of what `label` leads to from these objects."""
    found: list[Any] = []
    for item in items:
        layout = layouts.of(item)
        names = layout.instance_dict(item) if layout.instance_dict and label[0] == "." else None
        if type(names) is dict and label[1:] in names:
            found.append(names[label[1:]])
        elif label == ANY and (count := length(item, layout)):
            found += [member for _, member in members(item, layout, -(-count // most), collapse=True)]
        else:
            near = references(item, layout) if length(item, layout) <= _MOST_KEYS else fields(item, layout)
            found += [other for own, other in near if own == label]
    return found[: 2 * most]


def capacity(item: Any, layout: Layout) -> tuple[int, int] | None:
    """How many entries it has and may have, if it is a container with a limit."""
    if layout.container is deque:
        count, limit = deque.__len__(item), vars(deque)["maxlen"].__get__(item)
    elif type(item) is _CACHED:
        _, _, limit, count = _CACHED.cache_info(item)
    elif "queue.Queue" in layout.names:
        own = attributes(item, layout)
        entries = own.get("queue")
        count, limit = len(entries) if type(entries) in (list, deque) else 0, own.get("maxsize")  # type: ignore[arg-type]
    else:
        return None
    return (count, limit) if type(limit) is int and limit > 0 else None
