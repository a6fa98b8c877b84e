"""All that is alive now, by the set of names that would have to let go of it."""

from __future__ import annotations

import builtins
import dis
import gc
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from .census.census import undisturbed
from .census.frames import HOSTS
from .census.holder import Holder
from .census.references import labelled
from .census.roots import Roots
from .census.sizes import Size, module_root, scope, written
from .census.strays import all_strays
from .census.survey import Scale
from .census.walk import Walk
from .usage import GpuUsage, gpu_usage

# Less is not worth a row.
LEAST_BYTES = 1_000_000
_CONTAINERS = (dict, list, set, deque)
_LAST_RESULTS = ("_", "__", "___")
_LAST_ERROR = ("last_traceback", "last_value", "last_exc")


class Name(NamedTuple):
    text: str
    # "variable", "output" of a notebook, "result" of the prompt, "traceback", "garbage" or "library".
    kind: str
    # Whose variable it is, unless it is a global.
    scope: str = ""
    # Whether it is a container that a function names, which `del` would break.
    is_needed: bool = False


class Buffer(NamedTuple):
    identity: int
    device: str
    # One of `PARTS`, or "arrays" or "objects".
    content: str


# Bytes by their content, for each set of names and device.
Shares = dict[tuple[tuple[Name, ...], str], Counter[str]]


def inventory() -> tuple[Shares, dict[int, GpuUsage]]:
    with undisturbed():
        roots = Roots()
        garbage = all_strays(roots.frames)[1]
        starts = [*_variables(roots), *_kept_by_the_prompt(), (Name("garbage", "garbage"), garbage)]
        closed = [*roots.frames, *roots.namespaces, sys.modules, *_shell_and_its_outputs()]
        # Each walk keeps its objects alive, so that no identity is used twice.
        walks = [(name, _walk(objects, closed)) for name, objects in starts if _has_any(objects)]
        reached = [(name, buffer, size) for name, walk in walks for _, buffer, size in _buffers(walk)]
        of_libraries = _walk_libraries(roots, closed)
        for holder, buffer, size in _buffers(of_libraries):
            # Their code and tables are many objects, and nothing that a user can free.
            if buffer.content != "objects":
                reached.append((Name(written(holder.path[:2]), "library"), buffer, size))
        return _shares(reached), gpu_usage(torch.cuda)


def _has_any(objects: list[Any]) -> bool:
    return any(item is not None for item in objects)


def _shell() -> Any:
    return getattr(builtins, "get_ipython", lambda: None)()


def _shell_and_its_outputs() -> list[object]:
    shell = _shell()
    return [shell, shell.displayhook, shell.history_manager.output_hist] if shell else []


def _variables(roots: Roots) -> Iterator[tuple[Name, list[Any]]]:
    shell = _shell()
    shells_own = shell.user_ns_hidden if shell else {}
    named = set(_containers_that_functions_name(roots))
    for root, names in (root for group in roots.groups() for root in group):
        where = scope((root,)) if root.startswith("frame") else ""
        for name, value in names.items():
            if name not in shells_own or shells_own[name] is not value:
                is_needed = not where and (name, id(value)) in named
                yield Name(written((root, f".{name}")), "variable", where, is_needed), [value]


def _containers_that_functions_name(roots: Roots) -> Iterator[tuple[str, int]]:
    """Each global's name, and the id of its value."""
    for function in gc.get_referrers(*(names for _, names in roots.user_modules)):
        if type(function) is FunctionType:
            for name in _globals_read_by(function.__code__):
                if issubclass(type(value := dict.get(function.__globals__, name)), _CONTAINERS):
                    yield name, id(value)


def _globals_read_by(code: CodeType) -> Iterator[str]:
    yield from (it.argval for it in dis.get_instructions(code) if it.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from _globals_read_by(inner)


def _kept_by_the_prompt() -> Iterator[tuple[Name, list[Any]]]:
    if shell := _shell():
        for number in range(shell.execution_count):
            copies = [shell.history_manager.output_hist.get(number), shell.user_ns_hidden.get(f"_{number}")]
            yield Name(f"Out[{number}]", "output"), copies
        for name in _LAST_RESULTS:
            yield Name(name, "output"), [getattr(shell.displayhook, name), shell.user_ns_hidden.get(name)]
    yield Name("_", "result"), [vars(builtins).get("_")]
    yield Name("the last traceback", "traceback"), [vars(sys).get(name) for name in _LAST_ERROR]


def _walk(objects: list[Any], closed: list[Any]) -> Walk:
    walk = Walk(closed)
    walk.offer([(f"[{index}]", item) for index, item in enumerate(objects)], walk.holder(None, ""))
    walk.run()
    return walk


def _walk_libraries(roots: Roots, closed: list[Any]) -> Walk:
    walk = Walk(closed)
    walk.in_libraries = True
    of_the_prompt = {*map(module_root, (*HOSTS, "sys", "builtins"))}
    scale = Scale(map(id, [*closed, *sys.modules.values()]))
    for root, names in roots.of_all_libraries():
        if not root.startswith("module") or root.partition(".")[0] in of_the_prompt:
            continue
        # Weighing is several times quicker than naming.
        if scale.weigh(list(names.values()), strays=True) >= LEAST_BYTES:
            walk.offer(labelled(names), walk.holder(None, root))
    walk.run()
    return walk


def _buffers(walk: Walk) -> Iterator[tuple[Holder, Buffer, float]]:
    """One that was sampled from a long container has the bytes of all that it stands for."""
    for identity, block in walk.tensors.blocks.items():
        buffer = Buffer(identity, str(block.storage.device), block.role)
        yield block.holder, buffer, block.size
    members = Counter(walk.owners.values())
    for identity, holder in walk.owners.items():
        size = Size(*holder.own)
        for content, count in (("arrays", size.arrays), ("objects", size.objects + size.bookkeeping)):
            if count:
                yield holder, Buffer(identity, "cpu", content), count / members[holder]


def _shares(reached: list[tuple[Name, Buffer, float]]) -> Shares:
    by_buffer: dict[tuple[int, bool], list[tuple[Name, Buffer, float]]] = defaultdict(list)
    for name, buffer, size in reached:
        # One name may know a storage as a parameter, and another as a mere tensor.
        by_buffer[buffer.identity, buffer.content == "objects"].append((name, buffer, size))
    shares: Shares = defaultdict(Counter)
    for sightings in by_buffer.values():
        buffer, shared = sightings[0][1], 0.0
        # What a sample stands for beyond itself is held only by the names that sampled it.
        for level in sorted({size for *_, size in sightings}):
            names = tuple(name for name, _, size in sightings if size >= level)
            shares[names, buffer.device][buffer.content] += round(level - shared)
            shared = level
    return shares
