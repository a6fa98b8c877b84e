"""How much memory this process uses, on the host and on each GPU, and how much more it could take."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

_GPU_STATS = ("allocated_bytes.all.current", "reserved_bytes.all.current", "allocated_bytes.all.peak")
# The mount, the files of the limit and of the use, and the counts of cached files that can be dropped.
_CGROUP_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file"))
_CGROUP_V1 = (
    *("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ("total_active_file", "total_inactive_file"),
)
# A heap with 200,000 free chunks takes 0.1 s to read. Slower readings than this get only a share of the time.
_QUICK_READING, _SHARE_FOR_SLOW_READINGS = 0.005, 0.05
_MALLINFO = (
    "arena",
    "ordblks",
    "smblks",
    "hblks",
    "hblkhd",
    "usmblks",
    "fsmblks",
    "uordblks",
    "fordblks",
    "keep",
)


class Simulator:
    # What it keeps on the host for the tensors on its GPU, which a real run would not.
    host_bytes = 0
    # Gives the function that wants each new tensor's address, shape and type, if there is one.
    listener: Callable[[], Callable[[int, tuple[int, ...], Any], None] | None] | None = None


class _MallInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _MALLINFO]


@cache
def _mallinfo() -> Callable[[], _MallInfo] | None:
    """glibc's count of its heap, if glibc is the allocator in use."""
    try:
        function = ctypes.CDLL(None).mallinfo2
    except (AttributeError, OSError, TypeError):
        return None
    function.restype = _MallInfo
    return function if function().arena else None


class HeapUsage(NamedTuple):
    in_use: int | None
    # What glibc has taken from the system for it.
    mapped: int | None = None


def heap_usage() -> HeapUsage:
    """glibc walks all its free chunks for this."""
    if mallinfo := _mallinfo():
        heap = mallinfo()
        return HeapUsage(heap.uordblks + heap.hblkhd, heap.arena + heap.hblkhd)
    return HeapUsage(resident_bytes())


class HeapReader:
    """For readings that come at every step, and can be left out."""

    def __init__(self) -> None:
        self._next = 0.0

    @property
    def is_ready(self) -> bool:
        return time.monotonic() >= self._next

    def read(self) -> int | None:
        start = time.thread_time()
        in_use = heap_usage().in_use
        if (seconds := time.thread_time() - start) > _QUICK_READING:
            self._next = time.monotonic() + seconds / _SHARE_FOR_SLOW_READINGS
        return in_use


def anonymous_bytes(heap: HeapUsage) -> int:
    """What the process has mapped for its own writing beside glibc's heap, used or not."""
    if heap.mapped is None:
        return 0
    return _sum_of("/proc/self/status", ("VmData:",)) * 1024 - heap.mapped


def resident_bytes() -> int | None:
    """Without shared and file-backed pages, where the system tells them apart."""
    try:
        with open("/proc/self/statm", "rb") as file:
            _, resident, shared, *_ = file.read().split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE
    except OSError:
        if sys.platform == "win32":
            return None
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def most_resident_bytes() -> int | None:
    """The process's high-water mark."""
    # On Linux, `ru_maxrss` starts from the size of the process that launched this one.
    if marked := _sum_of("/proc/self/status", ("VmHWM:",)):
        return marked * 1024
    return resident_bytes()


def private_bytes() -> int:
    return _sum_of("/proc/self/smaps_rollup", ("Private_Dirty:",)) * 1024


def host_room(root: str = "/") -> int | None:
    """The bytes that this process can still take, within the limits of its container or job. Linux only."""
    rooms = list(_cgroup_rooms(root))
    if available := _sum_of(os.path.join(root, "proc/meminfo"), ("MemAvailable:",)):
        rooms.append(available * 1024)
    return min(rooms, default=None)


def _cgroup_rooms(root: str) -> Iterator[int]:
    """Of the process's own group, and of those above it: a scheduler sets the limit on the job's."""
    with contextlib.suppress(OSError):
        for line in _text(os.path.join(root, "proc/self/cgroup")).splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                mount, limit, used, droppable = _CGROUP_V1 if controllers else _CGROUP_V2
                parts = group.strip("/").split("/")
                for depth in range(len(parts) + 1):
                    folder = os.path.join(root, mount, *parts[:depth], "")
                    # A container does not show the groups above its own, and no limit reads "max".
                    with contextlib.suppress(OSError, ValueError):
                        room = int(_text(folder + limit)) - int(_text(folder + used))
                        yield max(room + _sum_of(folder + "memory.stat", droppable), 0)


def _text(path: str) -> str:
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read()


def _sum_of(path: str, names: tuple[str, ...]) -> int:
    try:
        lines = (line.split() for line in _text(path).splitlines() if line.startswith(names))
        return sum(int(words[1]) for words in lines if words[0] in names)
    except OSError:
        return 0


class GpuUsage(NamedTuple):
    allocated: int
    reserved: int
    peak: int


def gpu_usage(cuda: Any) -> dict[int, GpuUsage]:
    """By index, the GPUs on which this process has allocated. Asking starts CUDA on none of them."""
    if not cuda.is_initialized():
        return {}
    used = {}
    for index in range(cuda.device_count()):
        try:
            stats = cuda.memory_stats(index)
        # A pluggable allocator keeps no counts.
        except RuntimeError:
            continue
        usage = GpuUsage(*(stats.get(key, 0) for key in _GPU_STATS))
        if any(usage):
            used[index] = usage
    return used


def gpu_room(cuda: Any, index: int) -> int:
    """The bytes that tensors can still take. This starts CUDA on that GPU, so ask only about used ones."""
    return int(cuda.mem_get_info(index)[0] + cuda.memory_reserved(index) - cuda.memory_allocated(index))
