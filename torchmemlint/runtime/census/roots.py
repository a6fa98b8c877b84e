"""Where a walk starts."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from types import FrameType
from typing import Any

from .frames import HOSTS, is_function, is_own, is_users, runs_users_code, stack, thread_tops, variables
from .sizes import frame_root, module_root

# A root's label, and its names.
Root = tuple[str, dict[str, Any]]

_NAMESPACE = vars(types.ModuleType)["__dict__"].__get__
_IMPORT_MACHINERY = frozenset({"__builtins__", "__loader__", "__spec__", "__doc__"})


def root_of(frame: FrameType) -> str:
    return frame_root(frame.f_code.co_name, frame.f_code.co_filename)


def _is_workers_loop(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch.utils.data._utils.worker"


def _since_fork(frames: list[FrameType]) -> list[FrameType]:
    """A forked worker has its parent's frames too. Reading their objects would copy them."""
    return frames[next((index for index, frame in enumerate(frames) if _is_workers_loop(frame)), 0) :]


class Roots:
    """In the order of how long they last, so that an object keeps its path from one walk to the next."""

    def __init__(self, failed: Iterable[FrameType] = ()) -> None:
        """`failed` are the frames that an exception has just left, outermost first."""
        # The main thread is the oldest, and comes last.
        stacks = [list(stack(frame))[::-1] for frame in reversed(thread_tops().values())]
        stacks = [_since_fork(frames) for frames in stacks]
        self.frames = [*chain.from_iterable(stacks), *failed]
        self.user_frames: list[FrameType] = []
        self.library_frames: list[FrameType] = []
        # What launched the user's code, such as pytest or IPython, is costly and seldom to blame.
        self.launcher_frames: list[FrameType] = []
        for frames in stacks:
            users = [runs_users_code(frame) for frame in frames]
            first = users.index(True) if any(users) else 0
            # A worker's loop holds the data set, and runs no code of the user's between batches.
            first = 0 if frames and _is_workers_loop(frames[0]) else first
            self.launcher_frames += frames[:first]
            self._sort(frames[first:])
        self._sort(self.frames[sum(map(len, stacks)) :])
        # Two may have one name, as a script and what it runs with `exec` do.
        self.user_modules: list[Root] = []
        self.library_modules: dict[str, dict[str, Any]] = {}
        self._sort_modules()

    def _sort(self, frames: list[FrameType]) -> None:
        for frame in frames:
            if runs_users_code(frame):
                self.user_frames.append(frame)
            elif str(frame.f_globals.get("__name__")).partition(".")[0] in HOSTS:
                self.launcher_frames.append(frame)
            elif not is_own(frame.f_code.co_filename):
                self.library_frames.append(frame)

    def _sort_modules(self) -> None:
        # Code that `exec` or a notebook runs has globals that belong to no module.
        running = {id(frame.f_globals): frame.f_globals for frame in self.user_frames}
        for names in running.values():
            if type(name := names.get("__name__", "__main__")) is str:
                self.user_modules.append((module_root(name), names))
        modules = list(sys.modules.values())
        for index, root, users in _sorted_modules(tuple(map(id, modules))):
            if id(names := _NAMESPACE(modules[index])) in running:
                continue
            if users:
                self.user_modules.append((root, names))
            else:
                self.library_modules.setdefault(root, names)

    @property
    def namespaces(self) -> list[dict[str, Any]]:
        return [*(names for _, names in self.user_modules), *self.library_modules.values()]

    def groups(self, libraries: Iterable[str] = ()) -> Iterator[list[Root]]:
        """Each group is walked to its end before the next. Of the libraries' roots, only those given."""
        yield [(root, _globals(names)) for root, names in self.user_modules]
        for frame in (*self.user_frames, *self.library_frames):
            if is_function(frame):
                yield [(root_of(frame), variables(frame))]
        yield self._of_libraries(set(libraries))

    def of_all_libraries(self) -> list[Root]:
        return self._of_libraries({*self.library_modules, *map(root_of, self.launcher_frames)})

    def _of_libraries(self, wanted: set[str]) -> list[Root]:
        modules = [(root, _globals(names)) for root, names in self.library_modules.items() if root in wanted]
        frames = [frame for frame in self.launcher_frames if is_function(frame) and root_of(frame) in wanted]
        return modules + [(root_of(frame), variables(frame)) for frame in frames]


@lru_cache(1)
def _sorted_modules(ids: tuple[int, ...]) -> list[tuple[int, str, bool]]:
    """Each one's index, its root and whether it is the user's. They seldom change."""
    modules, found = {id(module): module for module in list(sys.modules.values())}, []
    for index, key in enumerate(ids):
        if issubclass(type(module := modules.pop(key, None)), types.ModuleType):
            names = _NAMESPACE(module)
            name, file = names.get("__name__", "__main__"), names.get("__file__")
            if type(name) is str and type(file) is not str:
                found.append((index, module_root(name), name == "__main__"))
            elif type(name) is str and not is_own(file):
                found.append((index, module_root(name), is_users(file)))
    return found


def _globals(names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in dict.copy(names).items() if name not in _IMPORT_MACHINERY}


def names_at(root: str) -> list[dict[str, Any]]:
    """The variables that a root has now."""
    kind, _, name = root.partition(" ")
    frames = (frame for top in thread_tops().values() for frame in stack(top))
    if kind == "frame":
        function, _, file = name.partition(" ")
        codes = ((frame, frame.f_code) for frame in frames)
        return [variables(at) for at, code in codes if code.co_name == function and code.co_filename == file]
    if kind != "module":
        return []
    running = (at for at in frames if at.f_globals.get("__name__", "__main__") == name)
    spaces = {id(at.f_globals): at.f_globals for at in running if runs_users_code(at)}
    if issubclass(type(module := sys.modules.get(name)), types.ModuleType):
        spaces[id(_NAMESPACE(module))] = _NAMESPACE(module)
    return list(spaces.values())
