"""Which blocks each of the user's lines has in hand, and which its variables lead to afterwards."""

from __future__ import annotations

import dis
import gc
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from ...census.frames import Place, is_function, place_of, runs_users_code, users_stack, variables
from ...census.references import Layouts, fields, is_atom, labelled, length, members
from ...census.roots import root_of
from ...census.sizes import Path, module_root
from ...census.storages import address_of, storages_of
from ..tracing import Listener, next_node_number
from .ledger import Address, Ledger

# The walk from a variable is shallow, since it is made at every line.
_DEEPEST, _MOST_OBJECTS = 6, 100
_CLOSED = (type, FunctionType, ModuleType, torch.nn.Parameter, torch.optim.Optimizer)
_ENDS_A_STATEMENT = ("STORE_", "DELETE_", "POP_", "RETURN_", "JUMP_BACKWARD", "JUMP_ABSOLUTE")
_OF_A_VARIABLE = ("_FAST", "_NAME", "_GLOBAL", "_DEREF", "_CLOSURE")


class _Statement(NamedTuple):
    # Each is a variable and the attributes that are taken from it.
    loads: list[list[str]]
    names: set[str]


class _Line(NamedTuple):
    place: Place
    names: set[str]
    first_node: int


class Variables(Listener):
    def __init__(self, note: Callable[..., None], seconds: float, innermost: FrameType) -> None:
        super().__init__(seconds)
        self.layouts = Layouts()
        self._note = note
        self._thread = threading.get_ident()
        # The line that each frame is running.
        self._lines: dict[int, _Line] = {}
        for frame in reversed(users_stack(innermost)):
            for name, item in variables(frame).items():
                self._bind(frame, name, item, None)
            self._begin_line(frame, variables(frame))

    def follows(self, frame: FrameType) -> bool:
        return runs_users_code(frame) and threading.get_ident() == self._thread

    def hear(self, frame: FrameType, event: str) -> None:
        if event not in ("line", "return"):
            return
        names = variables(frame)
        if line := self._lines.pop(id(frame), None):
            self._note(Ledger.reading_ended, id(frame), next_node_number() != line.first_node)
        if event == "return":
            self._note(Ledger.frame_ended, id(frame))
            self._note(Ledger.moved_to, next((it.place for it in reversed(self._lines.values())), None))
            return
        for name in line.names if line else ():
            self._bind(frame, name, names.get(name), line and line.place)
        self._begin_line(frame, names)

    def _begin_line(self, frame: FrameType, names: dict[str, Any]) -> None:
        place = place_of(frame)
        statement = _statements(frame.f_code).get(place[1], _Statement([], set()))
        read: list[Address] = []
        for name, *attributes in statement.loads:
            item = names[name] if name in names else dict.get(frame.f_globals, name)
            read += (address for address, _ in self._blocks(self._attribute(item, attributes), ()))
        self._lines[id(frame)] = _Line(place, statement.names, next_node_number())
        self._note(Ledger.reading_began, id(frame), read, place)
        self._note(Ledger.moved_to, place)

    def _attribute(self, item: Any, names: list[str]) -> Any:
        """As far as it can be followed without running code."""
        for name in names:
            own = self.layouts.dict_of(item)
            if type(own) is not dict or name not in own:
                break
            item = own[name]
        return item

    def _bind(self, frame: FrameType, name: str, item: Any, place: Place | None) -> None:
        module = frame.f_globals.get("__name__", "__main__")
        root = root_of(frame) if is_function(frame) else module_root(module)
        [(label, _)] = labelled({name: None})
        paths = dict(reversed(list(self._blocks(item, (root, label)))))
        self._note(Ledger.bound, id(frame), name, paths, place)

    def _blocks(self, start: Any, path: Path) -> Iterator[tuple[Address, Path]]:
        pending = deque([(path, start)] if _may_hold_data(start) else ())
        seen: dict[int, Any] = {}
        while pending and len(seen) < _MOST_OBJECTS:
            path, item = pending.popleft()
            if id(item) in seen:
                continue
            seen[id(item)] = item
            layout = self.layouts.of(item)
            if layout.opaque or layout.of_a_host:
                continue
            if issubclass(type(item), torch.Tensor) and (storages := storages_of(item)):
                yield from ((address_of(storage), path) for storage in storages)
            # Those that wait already are all that will be seen.
            elif len(path) < _DEEPEST and len(seen) + len(pending) < _MOST_OBJECTS:
                near = [pair for pair in fields(item, layout) if not _is_layers(item, *pair)]
                if count := length(item, layout):
                    near += members(item, layout, -(-count // _MOST_OBJECTS))
                pending += (((*path, label), other) for label, other in near if _may_hold_data(other))


def _may_hold_data(item: Any) -> bool:
    """A dict or a tuple with a tensor in it is tracked by the collector."""
    kind = type(item)
    is_plain = is_atom(kind) or ((kind is dict or kind is tuple) and not gc.is_tracked(item))
    return not (is_plain or issubclass(kind, _CLOSED))


def _is_layers(owner: Any, label: str, item: Any) -> bool:
    """A module's layers and hooks are many, and seldom hold an output."""
    is_module = issubclass(type(owner), torch.nn.Module)
    return is_module and (issubclass(type(item), torch.nn.Module) or label.startswith("._"))


@lru_cache(256)
def _statements(code: CodeType) -> dict[int, _Statement]:
    """By line, all of the statements that it is a part of: an argument is in hand until its call returns."""
    line_at = {offset: line for start, end, line in code.co_lines() for offset in range(start, end, 2)}
    found: dict[int, _Statement] = defaultdict(lambda: _Statement([], set()))
    current, lines = _Statement([], set()), set()
    chain: list[str] = []
    for instruction in dis.get_instructions(code):
        operation, argument = instruction.opname, instruction.argval
        lines.add(line_at.get(instruction.offset) or 0)
        if any(word in operation for word in _OF_A_VARIABLE):
            # From Python 3.13, one instruction may have two variables.
            for name in argument if type(argument) is tuple else [argument]:
                current.names.add(name)
                if "LOAD" in operation:
                    current.loads.append(chain := [name])
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            chain.append(argument)
        else:
            chain = []
        if operation.startswith(_ENDS_A_STATEMENT):
            for line in lines:
                found[line].loads.extend(current.loads)
                found[line].names.update(current.names)
            current, lines = _Statement([], set()), set()
    return dict(found)
