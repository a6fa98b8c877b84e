"""The shared memory that this process keeps, which no heap counts. Linux only."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from .patches import Patches

_FOLDER = "/dev/shm/"
# Named segments, memfd, anonymous mappings and System V's. Any other file's pages can be dropped.
_IN_MEMORY = (_FOLDER, "/memfd:", "/dev/zero", "/anon_hugepage", "[anon_shmem:", "/SYSV")
_OF_TORCH = _FOLDER + "torch_"
# The rest of a line of /proc/self/maps, after the addresses, for a mapping that is shared and writable.
_SHARED = re.compile(r" rw.s \S+ \S+ (\d+) +(.*)")
# The paths of those that `multiprocessing.shared_memory` has made here. They last until they are unlinked.
_made: set[str] = set()


class _Segment(NamedTuple):
    path: str
    inode: int
    # All that is set aside, as on the heap: a buffer that fills up has not grown.
    size: int


def shared_bytes() -> int:
    sizes: dict[tuple[str, int], int] = {}
    # A worker's are batches on their way, and it is for the process that takes them to let them go.
    is_worker = get_worker_info() is not None
    for source in (_mapped, _open, _named):
        with contextlib.suppress(OSError):
            for path, inode, size in source():
                if not (is_worker and path.startswith(_OF_TORCH)):
                    sizes[path, inode] = max(size, sizes.get((path, inode), 0))
    return sum(sizes.values())


def _mapped() -> Iterator[_Segment]:
    with open("/proc/self/maps", "rb") as file:
        maps = os.fsdecode(file.read())
    for found in _SHARED.finditer(maps):
        if found[2].startswith(_IN_MEMORY):
            start, end = maps[maps.rfind("\n", 0, found.start()) + 1 : found.start()].split("-")
            yield _Segment(found[2], int(found[1]), int(end, 16) - int(start, 16))


def _open() -> Iterator[_Segment]:
    """Only those that the descriptor keeps alive. A data set's files may be in /dev/shm too."""
    for number in os.listdir("/proc/self/fd"):
        link = f"/proc/self/fd/{number}"
        with contextlib.suppress(OSError):
            if (path := os.readlink(link)).startswith(_IN_MEMORY) and path.endswith(" (deleted)"):
                yield _segment(path, link)


def _named() -> Iterator[_Segment]:
    """With the `file_system` strategy, torch's wait for their reader under the maker's number."""
    paths = {_FOLDER + name for name in os.listdir(_FOLDER)}
    _made.intersection_update(paths)
    own = f"{_OF_TORCH}{os.getpid()}_"
    for path in paths:
        if path in _made or path.startswith(own):
            with contextlib.suppress(OSError):
                yield _segment(path, path)


def _segment(path: str, link: str) -> _Segment:
    status = os.stat(link)
    return _Segment(path, status.st_ino, status.st_size)


def follow_names(module: ModuleType, patches: Patches) -> None:
    """Of `multiprocessing.shared_memory`, whose segments may be neither mapped nor open."""

    def making(original: Any) -> Any:
        def make(segment: Any, name: Any = None, create: bool = False, *args: Any, **kwargs: Any) -> None:
            original(segment, name, create, *args, **kwargs)
            if create:
                _made.add(_FOLDER + segment.name)

        return make

    def unlinking(original: Any) -> Any:
        def unlink(segment: Any) -> None:
            _made.discard(_FOLDER + segment.name)
            original(segment)

        return unlink

    patches.wrap(module.SharedMemory, "__init__", making)
    patches.wrap(module.SharedMemory, "unlink", unlinking)
