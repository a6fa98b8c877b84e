"""Python's builtins, and the packages that hold no autograd graph."""

from __future__ import annotations

import sys
from typing import Literal

from torchmemlint.knowledge.library import words

# These never run a backward pass through what they are given.
DATA_PACKAGES = sys.stdlib_module_names | words(
    "PIL cv2 matplotlib mlflow numpy pandas scipy seaborn sklearn tensorboardX tqdm wandb"
)
# Among those, the ones that may call a function or hand their arguments on.
CALLING_PACKAGES = words("asyncio atexit concurrent functools multiprocessing sched threading")

# Builtins whose result has nothing of their arguments' memory.
PLAIN_BUILTINS = words(
    """all any ascii bin bool bytes callable chr complex divmod float format hash hex id input int issubclass
    len oct open ord print repr str"""
)
# Functions that give the items of their first argument, and keep none for good.
PASSES_ITEMS = words(
    """iter reversed tqdm trange track progress_bar islice cycle prefetch_generator BackgroundGenerator"""
)
# Functions that build a container from an iterable.
COLLECTIONS: dict[str, Literal["list", "tuple"]] = {
    "builtins.list": "list",
    "builtins.tuple": "tuple",
    "builtins.set": "list",
    "builtins.sorted": "list",
    "builtins.frozenset": "tuple",
    "collections.UserList": "list",
    "collections.deque": "list",
    "queue.Queue": "list",
    "queue.LifoQueue": "list",
    "queue.PriorityQueue": "list",
    "queue.SimpleQueue": "list",
}
# Those that leave the items in their order.
ORDERED = words("builtins.list builtins.tuple collections.UserList collections.deque")
MAPPINGS = words(
    """builtins.dict collections.ChainMap collections.Counter collections.OrderedDict collections.UserDict
    collections.defaultdict"""
)
# The kind of container that a subclass of each of these is.
BASES: dict[str, Literal["list", "dict"]] = {
    **{path: "list" for path, kind in COLLECTIONS.items() if kind == "list"},
    **dict.fromkeys(MAPPINGS, "dict"),
}
# These have that container in their attribute `data`.
WRAPPING_BASES = words("collections.UserDict collections.UserList")

ADDS_ONE = words("append appendleft add insert put put_nowait")
ADDS_MANY = words("extend extendleft")
REMOVES = words("pop popleft popitem remove discard get_nowait")
RESIZES = ADDS_ONE | ADDS_MANY | REMOVES
# What the functions of `operator` call on a container.
OPERATOR_METHODS = {
    **{name: f"__{name}__" for name in words("getitem iadd setitem")},
    **{"concat": "__add__", "iconcat": "__iadd__", "ior": "__or__", "or_": "__or__"},
}
CONTAINER_METHODS = RESIZES | words("__getitem__ __setitem__ clear get items keys setdefault update values")

# Among the data packages, those whose results may be their arguments, or members of them.
REARRANGING_PACKAGES = words(
    "collections contextlib copy dataclasses itertools operator random typing weakref"
)
EMPTY_BASES = words("builtins.object abc.ABC typing.Generic typing.Protocol")

# Last names of classes, as `isinstance` is given them.
TENSOR_TYPES = words("Tensor Variable FloatTensor")
NUMBER_TYPES = words("int float bool str Number ndarray generic")
TYPES_OF_KIND = {
    "list": words("list List Sequence Iterable"),
    "tuple": words("tuple Tuple Sequence Iterable"),
    "dict": words("dict Dict Mapping MutableMapping OrderedDict Iterable"),
}
KNOWN_TYPES = TENSOR_TYPES.union(NUMBER_TYPES, *TYPES_OF_KIND.values()) - {"Iterable"}
# These choose another function to call, by the type of the first argument.
DISPATCHERS = words("functools.singledispatch functools.singledispatchmethod")
CACHES = words("lru_cache cache")


def is_exception(path: str) -> bool:
    return path.startswith("builtins.") and path.endswith(("Error", "Exception"))
