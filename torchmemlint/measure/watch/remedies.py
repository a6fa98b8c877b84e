"""What to do about each kind of growth, and the rule that describes it."""

from __future__ import annotations

from torchmemlint.measure.watch.verdicts import Growth
from torchmemlint.runtime.census.sizes import OUTSIDE, module_root

Remedy = tuple[str | None, str]

_MODULE = "torch.nn.modules.module.Module"
_PARTS_OF_A_GRAPH = {"torch.Tensor", "torch.autograd.function.BackwardCFunction"}
_FINALIZERS = module_root("weakref"), ".finalize"
_DROP = "keep only what is needed, or write it to disk"
# By the holder's own class.
_BOUNDS = {
    "builtins.list": "keep only what is needed, write it to disk, or bound it with `deque(maxlen=...)`",
    "builtins.dict": "remove each entry when it is no longer needed, or evict the oldest beyond a limit",
}
# By a class on the holder's path. The first that fits is taken.
_BY_CLASS: dict[str, Remedy] = {
    "itertools.cycle": (
        "TML404",
        "`itertools.cycle` keeps every batch; start the loader again with `while True: yield from loader`",
    ),
    "functools._lru_cache_wrapper": (
        "TML207",
        "the cache keeps every argument and result; give it a `maxsize`, or key it on something small",
    ),
    "torch.optim.lbfgs.LBFGS": (
        "TML301",
        "L-BFGS keeps two copies of the parameters for each entry of its history; lower `history_size`",
    ),
    "torchmetrics.metric.Metric": (
        "TML405",
        "this metric stores its inputs; `reset()` it after each `compute()`, and give it detached tensors",
    ),
    "transformers.trainer_pt_utils.EvalLoopContainer": (
        "TML406",
        "Trainer collects every prediction; set `eval_accumulation_steps` or `preprocess_logits_for_metrics`",
    ),
    "matplotlib._pylab_helpers.Gcf": (None, "pyplot keeps every figure; call `plt.close(figure)`"),
}
_BY_HOOK: dict[str, Remedy] = {
    "node hook": (
        "TML108",
        "a hook on a graph node leads back to that node, and no collector frees such a cycle; let the hook "
        "refer to its owner through `weakref`",
    ),
    "saved-tensor hook": (
        "TML108",
        "the pack hook keeps a tensor in its own graph node, and no collector frees such a cycle; pack "
        "`tensor.detach()`",
    ),
}
_FOR_CYCLES = "TML409", "only the cycle collector frees these; break the cycle, with `weakref` if need be"
_FOR_CYCLES_OF_GRAPHS = (
    "TML108",
    (
        "a tensor and its graph refer to each other; use `ctx.save_for_backward` for an output, "
        "and detach what a hook keeps"
    ),
)
_UNNAMED = (
    None,
    "no single holder grows steadily enough to be named; `largest` in the JSON report lists the chief ones",
)
UNEXPLAINED: dict[tuple[str, bool], Remedy] = {
    ("unnamed", False): _UNNAMED,
    ("unnamed", True): _UNNAMED,
    ("native", False): (
        None,
        "no Python object accounts for it; `memray run --native` shows which library allocates it. If input "
        "shapes vary, oneDNN caches a kernel for each: set both ONEDNN_PRIMITIVE_CACHE_CAPACITY and "
        "LRU_CACHE_CAPACITY to 64",
    ),
    ("native", True): (
        None,
        "no Python object leads to these tensors, so C++ code holds them; "
        "`torch.cuda.memory._record_memory_history()` shows where they are made",
    ),
    ("shared", False): (
        None,
        "a tensor put on a `multiprocessing` queue stays until it is read, so read the queue or give it a "
        "`maxsize`; `unlink()` each `SharedMemory`, and close each memfd and `mmap`",
    ),
    ("mapped", False): (
        None,
        "a library maps memory outside the C heap and keeps it, or threads pile up; "
        "`memray run --native` shows which code calls `mmap`",
    ),
    ("reserve", True): (
        None,
        "the caching allocator holds freed blocks that fit no later request; pad batches to a few shapes, or "
        "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True",
    ),
    ("reserve", False): (
        None,
        "resident memory outgrows what the C heap has in use: it is fragmented, or a library maps its own. "
        "Try MALLOC_ARENA_MAX=2 and MALLOC_MMAP_THRESHOLD_=131072, or jemalloc",
    ),
    ("copied pages", False): (
        "TML410",
        "a forked worker copies each page of Python objects that it reads; keep the data set in a tensor or "
        "an array, not in a list or dict",
    ),
}


def remedy(growth: Growth, in_worker: bool, trains: bool) -> Remedy:
    series, rate, kind = growth.series, growth.rate, growth.kind
    bases = {name for names in series.classes for name in names}
    if series.shares_with is not None:
        return None, "it refers to the same objects as that leak, so mend both"
    if series.held_by:
        return _BY_HOOK[series.held_by]
    if series.path[:2] == _FINALIZERS:
        return (
            None,
            "a finalizer's callback and arguments must not lead to its object, as a bound method does",
        )
    if series.lists_instances:
        return (
            None,
            "the class lists every instance, so none is ever freed; clear the list, or use a `WeakSet`",
        )
    if series.is_linked:
        return (
            None,
            "each member keeps the one before, so the limit frees none; cut that link, or use `weakref`",
        )
    if growth.reason == "capacity":
        return None, "it has a limit, but memory is full long before that; lower the limit"
    if kind == "cycles":
        return _FOR_CYCLES_OF_GRAPHS if rate.nodes and bases & _PARTS_OF_A_GRAPH else _FOR_CYCLES
    if kind == "hooks":
        return "TML107", "register the hook once, or call `remove()` on its handle"
    if known := next((found for name, found in _BY_CLASS.items() if name in bases), None):
        return known
    if rate.frames * growth.climb.span >= 1:
        return None, "an exception keeps every variable of the frames that it left; keep `str(error)` instead"
    if len(series.path) == 1 and series.path[0].startswith("frame "):
        return None, "ever more calls have not returned; let threads end, and use a loop for recursion"
    if kind == "arrays" and rate.sealed:
        return (
            None,
            f"C objects hide their size, but native memory grows in step with these; {_how_to_drop(growth)}",
        )
    if rate.modules * growth.climb.span >= 1:
        return None, "it keeps whole modules, which no `detach` frees; drop each when it has been used"
    if kind == "graphs":
        return _for_graphs(growth, _MODULE in bases, trains)
    if in_worker:
        return None, "each worker fills its own copy; bound this cache, or prepare the data once on disk"
    return _for_tensors(growth) if kind == "tensors" else (None, _how_to_drop(growth))


def _for_graphs(growth: Growth, on_a_module: bool, trains: bool) -> Remedy:
    series = growth.series
    if series.path[0] == OUTSIDE and "torch.Tensor" in series.classes[1]:
        return (
            "TML105",
            "`backward(create_graph=True)` ties a tensor to its gradient; use `torch.autograd.grad`",
        )
    if growth.gains_items:
        for_inference = "" if trains else "; for inference, use `torch.no_grad()`"
        return "TML102", f"keep `.detach()` of it, or `.item()` for a number{for_inference}"
    if on_a_module or "builtins.tuple" in series.classes[-1]:
        return "TML103", "each step's graph is chained to the next; detach this state where a step begins"
    return "TML101", (
        "each step's graph is chained to the last; `.detach()` what goes into it, or use `.item()`"
    )


def _for_tensors(growth: Growth) -> Remedy:
    rate = growth.rate
    if growth.is_replaced and not growth.gains_items:
        return (
            "TML104",
            "ever larger tensors replace it; limit its size, or if it is joined to more, fill a list and "
            "join once",
        )
    if rate.out_of_view > (rate.host + rate.device) / 2:
        return "TML205", "what is kept is a view that keeps a larger tensor; keep its `.clone()`"
    if rate.shared_segments * 2 > rate.tensors:
        return (
            "TML208",
            "a tensor from a worker holds shared memory and a file descriptor; keep its `.clone()`",
        )
    if rate.device > rate.host:
        return "TML204", f"move it off the device with `.cpu()`; or {_how_to_drop(growth)}"
    return None, _how_to_drop(growth)


def _how_to_drop(growth: Growth) -> str:
    own = growth.series.classes[-1] if growth.series.classes and growth.gains_items else ()
    return next((text for name, text in _BOUNDS.items() if name in own), _DROP)
