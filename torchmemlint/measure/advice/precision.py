"""Narrower types: which results autocast would make narrower, and which copies it would add."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from functools import partial

from torchmemlint.measure.advice.attention import plain_kernel
from torchmemlint.measure.advice.changes import OF_TRANSFORMERS, Change, Run, listed
from torchmemlint.measure.advice.course import RECURRENT, Course, elements
from torchmemlint.measure.advice.timeline import Block, Timeline, peak_of

# Autocast's lists (https://docs.pytorch.org/docs/stable/amp.html), by the names of the graph's nodes.
_NARROW = (
    *RECURRENT,
    "Addmm",
    "Mm",
    "Bmm",
    "Baddbmm",
    "Addbmm",
    "Mv",
    "Addmv",
    "Convolution",
    "Linear",
    "ScaledDotProduct",
    "PreluKernel",
    "ThnnFused",
    "Addr",
    "ConvTbc",
)
_WIDE = (
    *("LogSoftmax", "NllLoss", "MseLoss", "SmoothL1Loss", "HuberLoss", "BinaryCrossEntropy", "Prod"),
    *("SoftMarginLoss", "MultiMarginLoss", "MultilabelMarginLoss", "Cdist", "EuclideanDist"),
)
_WIDE_ON_CUDA = (
    *("Softmax", "NativeLayerNorm", "NativeGroupNorm", "Pow", "Exp", "Log", "Log1P", "Rsqrt", "Reciprocal"),
    *("Sum", "Cumsum", "Softplus", "LinalgVectorNorm", "Norm", "FusedRmsNorm", "Logsumexp", "Cumprod"),
    *("Log2", "Log10", "Expm1", "Acos", "Asin", "Cosh", "Sinh", "Tan", "Erfinv", "Dist", "Pdist", "Renorm"),
    # `F.interpolate`.
    *("UpsampleLinear1D", "UpsampleTrilinear3D"),
    *(f"Upsample{mode}2D{filtered}" for mode in ("Bilinear", "Bicubic") for filtered in ("", "Aa")),
    *(f"Upsample{mode}{rank}D" for mode in ("Nearest", "NearestExact") for rank in (1, 2, 3)),
)
_WIDE_ON_THE_CPU = (
    *("AvgPool3D", "MaxPool3DWithIndices", "AdaptiveAvgPool3D", "AdaptiveMaxPool3D", "MaxUnpool2D"),
    *("MaxUnpool3D", "GridSampler2D", "GridSampler3D", "ReflectionPad1D", "ReflectionPad2D"),
    *("ReplicationPad1D", "ReplicationPad2D", "ReplicationPad3D"),
)
# Autocast leaves these alone, so a weight in 32 bits widens their result.
_PROMOTING = ("Add", "Sub", "Mul", "Div", "Cat", "Addcmul")
# Their result has the type of their first input, whatever the others have.
_LIKE_THEIR_FIRST = ("NativeBatchNorm", "CudnnBatchNorm", "CopySlices")
_ASKS_FOR_FLOAT32 = re.compile(r"\.float\(\)|\btorch\.float(32)?\b")
# More than the replay's usual error.
_NOTABLY_HIGHER = 1.1


def mixed_precision(run: Run) -> Iterator[Change]:
    if not run.training or any(it.course.has_autocast for it in run.timelines):
        return
    products = [node for node in run.training.course.nodes.values() if node.operation.startswith(_NARROW)]
    if not products or any(node.dtype != "float32" for node in products):
        return
    course, on_cuda = run.training.course, run.device != "cpu"
    operations = {node.operation for node in course.nodes.values()}
    # It would raise.
    if "MkldnnRnnLayer" in operations and not course.has_bfloat16:
        return
    if course.has_bfloat16 or not on_cuda:
        setting = run.worded(
            f'run the model and the loss in `with torch.autocast("{run.device}", torch.bfloat16):`',
            "`bf16=True`",
            '`Trainer(precision="bf16-mixed")`',
        )
    else:
        setting = run.worded(
            'run the model and the loss in `with torch.autocast("cuda"):`, and use `torch.amp.GradScaler`',
            "`fp16=True`",
            '`Trainer(precision="16-mixed")`',
        )
    if "BinaryCrossEntropy" in operations and on_cuda:
        setting += "; autocast refuses `binary_cross_entropy`, so use `binary_cross_entropy_with_logits`"
    caveat = "numbers are rounded to 16 bits"
    is_sure = on_cuda or not course.has_bfloat16
    if not is_sure:
        caveat += "; the figure is rough, since this CPU's 16-bit kernels take other scratch memory"
    elif not on_cuda:
        caveat += ", which is slow on this CPU"
    transform = partial(_autocast, on_cuda)
    yield Change(
        "mixed precision", "mixed precision", setting, transform, "slightly", caveat, is_sure=is_sure
    )


def half_precision(run: Run) -> Iterator[Change]:
    """For a program that trains nothing, and so needs no weights in 32 bits."""
    timeline = max(run.timelines, key=lambda it: peak_of(it.blocks))
    types = {block.dtype or "" for block in timeline.blocks if block.role == "parameters"}
    if run.has_backward or run.training or timeline.course.has_autocast:
        return
    if {name for name in types if "float" in name} != {"float32"}:
        return
    on_cuda = run.device != "cpu"
    dtype = "torch.bfloat16" if timeline.course.has_bfloat16 or not on_cuda else "torch.float16"
    models = [model for it in run.timelines for model in _models_with_weights(it)]
    loaded, built = (listed(name for name, is_loaded in models if is_loaded == it) for it in (True, False))
    ways = (
        loaded and f"load {loaded} with `from_pretrained(..., dtype={dtype})`",
        built and f"call `.to({dtype})` on {built}{', before the move to the GPU' * on_cuda}",
    )
    setting = ", ".join(filter(None, ways))
    precision = "bf16-true" if dtype == "torch.bfloat16" else "16-true"
    setting = run.worded(
        f"{setting}, and give float inputs that type", lightning=f'`Trainer(precision="{precision}")`'
    )
    caveat = "numbers are rounded to 16 bits"
    halved = _halved(timeline, timeline.blocks)
    all_halved = (block.but(size=block.size / 2) for block in timeline.blocks)
    if not on_cuda:
        caveat += "; the figure is without the scratch memory of this CPU's kernels"
    elif peak_of(halved) > peak_of(all_halved) * _NOTABLY_HIGHER:
        caveat += "; the figure is only an upper bound, since some tensors may stay in 32 bits"
    yield Change(
        "half precision",
        "half precision",
        setting,
        _halved,
        "slightly",
        caveat,
        is_sure=on_cuda,
        loading_share=0.5 if on_cuda or not built else 1,
    )


def _models_with_weights(timeline: Timeline) -> list[tuple[str, bool]]:
    """Each with whether it is pretrained."""
    course = timeline.course
    owners = {it.layer for it in timeline.blocks if it.role == "parameters" and it.layer is not None}
    models = sorted({course.lineage(layer)[0] for layer in owners})
    return [(course.expression(model), course.layers[model].is_pretrained) for model in models]


def _halved(timeline: Timeline, blocks: list[Block]) -> list[Block]:
    """A block of unknown type counts as float32 only if one of its size was seen to be that."""
    sizes = {block.size for block in blocks if block.dtype == "float32"}
    course, widening = timeline.course, _calls_that_widen(timeline.course)
    changed: list[Block] = []
    for block in blocks:
        takers = (course.calls[call].outer for call in block.output_of)
        if block.role == "forward" and widening.intersection((course.call_at(block.born), *takers)):
            # At worst it stays wide, and is made from a wide copy.
            changed += block, block.but(died=block.born + 1)
        elif block.dtype == "float32" or (block.dtype is None and block.size in sizes):
            changed.append(block.but(size=block.size / 2))
        else:
            changed.append(block)
    return changed


def _calls_that_widen(course: Course) -> set[int]:
    """Those of the classes with a line that asks for float32, which does nothing while all is that."""
    asking = {
        at for at, line in enumerate(course.places) if line and _ASKS_FOR_FLOAT32.search(line.source or "")
    }
    calls = (course.call_at(time) for time, at in course.lines if at in asking)
    names = [course.layers[call.layer].name_of_class for call in course.calls]
    classes = {names[call] for call in calls if call is not None}
    return {call for call, name in enumerate(names) if name in classes}


def _casts(course: Course, on_cuda: bool) -> dict[int, bool]:
    """For the nodes that convert their inputs, whether they make them narrow."""
    # Transformers asks for a wide softmax on any device.
    wide = {"Softmax"} if course.has_layer(OF_TRANSFORMERS) else set()
    wide.update(_WIDE_ON_CUDA if on_cuda else _WIDE_ON_THE_CPU)
    found = {}
    for node in course.nodes.values():
        if node.operation.startswith(_NARROW):
            found[node.number] = True
        elif node.operation.startswith(_WIDE) or node.operation in wide:
            found[node.number] = False
    # It computes in 32 bits. On a GPU, narrow inputs may let a fused kernel take its place.
    found.update((node.number, False) for node in plain_kernel(course) if not on_cuda)
    return found


def _autocast(on_cuda: bool, timeline: Timeline, blocks: list[Block]) -> list[Block]:
    course, casts = timeline.course, _casts(timeline.course, on_cuda)
    narrow: set[int | None] = set()
    for node in course.nodes.values():
        is_promoted = node.operation in _PROMOTING and node.number in timeline.uses_of_weights
        inputs = node.inputs[:1] if node.operation in _LIKE_THEIR_FIRST else node.inputs
        if casts.get(node.number, bool(inputs) and narrow.issuperset(inputs) and not is_promoted):
            narrow.add(node.number)
    changed = []
    for block in blocks:
        if block.dtype != "float32":
            changed.append(block.but(size=block.size / 2) if _is_reserve(block, course) else block)
            continue
        is_narrow = block.role in ("forward", "backward") and block.node in narrow
        converting = [saver for saver in dict.fromkeys(block.savers) if saver in casts]
        if not _is_of_the_other_narrow_type(block, course):
            converting = [saver for saver in converting if casts[saver] != is_narrow]
        changed += (_converted(block, saver, casts[saver], timeline) for saver in converting)
        if _widens(block, course, casts, narrow):
            copy = Block(block.size, block.born - 1, block.born + 1, "forward", node=block.node)
            changed.append(copy.but(scales=block.scales, is_trainings=block.is_trainings))
        if converting:
            others = tuple(saver for saver in block.savers if saver not in converting)
            block = block.but(savers=others) if others else timeline.unsaved(block)
        # Accelerate, which Trainer runs on, widens what the model returns.
        is_widened = course.framework == "Trainer" and timeline.is_returned(block)
        changed.append(block.but(size=block.size / 2) if is_narrow and not is_widened else block)
    if not on_cuda and not course.has_bfloat16:
        changed += _unfolded_inputs(timeline, blocks)
    return changed


def _unfolded_inputs(timeline: Timeline, blocks: list[Block]) -> Iterator[Block]:
    """A CPU with no 16-bit convolution copies out each patch of the input, and again for a gradient."""
    course = timeline.course
    for weight in blocks:
        if weight.role != "parameters" or not weight.shape or math.prod(weight.shape[2:]) == 1:
            continue
        for node in (course.nodes[number] for number in weight.savers):
            if node.operation != "Convolution":
                continue
            size = elements(node) / node.shape[1] * math.prod(weight.shape[1:]) * 2
            undone = timeline.undone(node.number) if weight.weight in timeline.users else None
            for time in filter(None, (course.made_by(node.number), undone)):
                yield Block(size, time - 1, time, "forward", scales=True)


def _is_of_the_other_narrow_type(block: Block, course: Course) -> bool:
    """cuDNN's recurrent layers give float16, though all else is to be bfloat16."""
    maker = course.nodes.get(-1 if block.node is None else block.node)
    return course.has_bfloat16 and maker is not None and maker.operation in RECURRENT


def _is_reserve(block: Block, course: Course) -> bool:
    """cuDNN keeps the gates of a recurrent layer as bytes."""
    return block.dtype == "uint8" and any(course.nodes[it].operation in RECURRENT for it in block.savers)


def _widens(block: Block, course: Course, casts: dict[int, bool], narrow: set[int | None]) -> bool:
    """Whether it is the result of an operation that first makes a wide copy of its input."""
    if block.role != "forward" or block.node is None or casts.get(block.node, True):
        return False
    return block.node in block.savers and bool(narrow.intersection(course.nodes[block.node].inputs))


def _converted(block: Block, saver: int, is_narrow: bool, timeline: Timeline) -> Block:
    """The copy that an operation saves in place of its input."""
    course, is_weight = timeline.course, block.role == "parameters"
    born, died = course.made_by(saver) - 1, block.died
    if undone := timeline.undone(saver):
        died = undone
    elif is_weight:
        died = course.end_of(course.stage_at(born))
    return block.but(
        size=block.size / 2 if is_narrow else block.size,
        born=born,
        died=died,
        role="forward",
        savers=(saver,),
        input_of=(),
        output_of=(),
        bound_at=(),
        is_cast_weight=is_weight and block.weight in timeline.users,
    )
