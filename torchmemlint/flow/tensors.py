"""Operations on tensors: what each does to the graph, the storage and the device."""

from __future__ import annotations

from collections.abc import Sequence

from torchmemlint.flow import containers
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.opaque import is_frozen
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.trace import Keep, Move
from torchmemlint.flow.values import UNSET, Place, Value, alternatives
from torchmemlint.knowledge import tensor_ops
from torchmemlint.knowledge.conventions import DEVICE_NAME
from torchmemlint.knowledge.tensor_ops import Effect
from torchmemlint.syntax import nodes as n

_OPS = {Effect.KEEPS: Op.COMPUTE, Effect.REDUCES: Op.REDUCE, Effect.LOSS: Op.LOSS, Effect.JOINS: Op.CONCAT}
_SAME_STORAGE = (Op.VIEW, Op.SLICE, Op.CONVERT, Op.DETACH)
_SPLITS = ("chunk", "split", "unbind")


def compute(m: Machine, op: Op, operands: Sequence[Value], kind: Kind | None = None) -> Value:
    """The result of a differentiable operation, in the current grad mode."""
    parents = [
        containers.bundle(m, operand)
        for operand in operands
        if operand.identity.kind is not Kind.PLAIN or operand.touches
    ]
    if kind is None:
        is_tensor = any(parent.identity.kind is Kind.TENSOR or parent.source for parent in parents)
        kind = Kind.TENSOR if is_tensor else Kind.UNKNOWN
    link = Link.GRAPH
    if not m.context.grad and op not in (Op.VIEW, Op.SLICE):
        may_be_same = op is Op.CONVERT and any(parent.source for parent in parents)
        link = Link.OPAQUE if m.context.grad is None or may_be_same else Link.DATA
        m.veils += link is Link.OPAQUE
    result = m.make(kind, op, parents, link)
    leaves = [parent for parent in parents if parent.identity.is_leaf and not is_frozen(parent)]
    if leaves and op in _SAME_STORAGE:
        result.is_leaf, result.owner = True, leaves[0].identity.owner
    elif (
        leaves
        and link is Link.GRAPH
        and not (result.source and result.source.born >= m.frame.start and op is not Op.COMPUTE)
    ):
        record_graph(result, leaves[0].identity.owner)
    places = {parent.place for parent in parents}
    result.place = "device" if "device" in places else "host" if places == {"host"} else None
    result.is_wide = op not in (Op.REDUCE, Op.LOSS) and any(parent.is_wide for parent in parents)
    return result


def record_graph(value: Value, module: Value | None = None) -> None:
    value.makes_graph, value.source, value.made_by = True, value, module


def cut(m: Machine, operands: Sequence[Value], kind: Kind = Kind.TENSOR) -> Value:
    result = m.make(kind, Op.COMPUTE, [containers.bundle(m, operand) for operand in operands], Link.DATA)
    result.place = operands[0].place if operands and kind is Kind.TENSOR else None
    return result


def share(m: Machine, op: Op, base: Value) -> Value:
    """A tensor with the storage of `base`, or a conversion that may have it."""
    result = m.make(Kind.TENSOR, op, [base], Link.DATA) if op is Op.DETACH else compute(m, op, [base])
    result.place, result.is_wide, result.loaded_in = base.place, base.is_wide, base.loaded_in
    result.is_volatile = base.is_volatile
    result.shape = base.shape if op in (Op.CONVERT, Op.DETACH) else None
    return result


def apply(m: Machine, name: str, arguments: Arguments, is_function: bool) -> Value:
    """A row of the table of operations. The tensor it acts on is the first argument."""
    operands = arguments.all()
    if not operands:
        return m.unknown()
    first, effect = operands[0], tensor_ops.OPERATIONS[name]
    if effect is Effect.EXTRACTS:
        result = cut(m, [first], Kind.PLAIN)
        result.dimension = operands[1].const if name == "size" and len(operands) > 1 else None
    elif effect is Effect.CUTS:
        result = cut(m, operands)
    elif effect is Effect.DETACHES:
        result = share(m, Op.DETACH, first)
    elif effect is Effect.VIEWS:
        result = share(m, Op.SLICE if name in ("select", "narrow", *_SPLITS) else Op.VIEW, first)
        if name in _SPLITS and result.kind is Kind.TENSOR:
            return containers.list_of(m, result)
    elif effect is Effect.CONVERTS:
        return convert(m, name, first, Arguments(arguments.positional[1:], arguments.keywords))
    elif effect is Effect.RANKS:
        result = _rank(m, name, operands)
    else:
        result = compute(m, _OPS[effect], operands, Kind.TENSOR if is_function else None)
    result.called = name
    if "out" in arguments.keywords:
        containers.tie(storage_of(arguments.keywords["out"]).identity, result)
    return result


def _rank(m: Machine, name: str, operands: list[Value]) -> Value:
    others = operands[1:]
    if name in ("max", "min") and any(other.kind is not Kind.PLAIN for other in others):
        is_pairwise = all(other.identity.kind is Kind.TENSOR for other in others)
        return (
            compute(m, Op.COMPUTE, operands)
            if is_pairwise
            else m.make(Kind.UNKNOWN, Op.CALL, operands, Link.OPAQUE)
        )
    values = compute(m, Op.REDUCE, operands[:1])
    if not others and name in ("max", "min", "median"):
        return values
    pair = containers.new_list(m, [values, cut(m, operands[:1])], "tuple")
    pair.field_order = ("values", "indices")
    return pair


def convert(m: Machine, name: str, value: Value, arguments: Arguments) -> Value:
    """`.to()`, `.cuda()`, `.cpu()` and casts, on a tensor, a module or something unknown."""
    options = [option for given in arguments.all() for option in alternatives(given)]
    if any(
        option.path.rpartition(".")[2] in tensor_ops.INTEGER_TYPES
        for option in options
        if option.kind is Kind.LIBRARY
    ):
        return cut(m, [value])
    target = arguments.get(0, "device") if name in ("to", "cuda") else arguments.keywords.get("device")
    place: Place | None = "device" if name == "cuda" else "host" if name == "cpu" else place_named_by(target)
    if value.identity.kind is Kind.MODULE:
        result = value
        value.identity.place = place or value.identity.place
    else:
        result = share(m, Op.CONVERT, value)
        result.called = name
        if value.identity.kind is not Kind.TENSOR and not value.source:
            # It may yet turn out to be a module, which these methods return as it is.
            result.stand_for(value)
        if place and place != value.place:
            result.place, result.loaded_in = place, value.loaded_in if place == "host" else None
        elif not place and name != "contiguous":
            result.loaded_in = None
    if place:
        m.trace.moves.append(Move(m.here(), value, result, target, place))
        if place == "device":
            _note_moved_item(value)
    return result


def _note_moved_item(value: Value) -> None:
    for _ in range(8):
        loop = value.site.context.loop
        if loop and (value.op is Op.ITEM or value.sliced_by == loop.start):
            loop.moves_items = True
        if value.op is Op.ITEM or not value.parents or value.op is Op.FORWARD:
            return
        value = value.parents[0]


def place_named_by(device: Value | None) -> Place | None:
    if device is None:
        return None
    if isinstance(device.const, str):
        return "host" if device.const == "cpu" else "meta" if device.const == "meta" else "device"
    if type(device.const) is int:
        return "device"
    if device.op is Op.JOIN:
        places = {place_named_by(option) for option in alternatives(device) if option is not device}
        return "device" if "device" in places else places.pop() if len(places) == 1 else None
    if device.identity.kind is Kind.TENSOR:
        return None
    is_named = any(DEVICE_NAME.fullmatch(name) for name in (device.name, device.called))
    return device.identity.place or ("device" if is_named else None)


def create(m: Machine, name: str, arguments: Arguments) -> Value:
    """A tensor from one of torch's factories."""
    given = arguments.positional
    if name == "Tensor" and given and given[0].source:
        return share(m, Op.VIEW, given[0])
    tensor = cut(m, [value for value in given if value.kind is not Kind.PLAIN])
    device = arguments.keywords.get("device")
    tensor.place = place_named_by(device) if device else None if arguments.spread else m.context.default_place
    tensor.called = name
    contents = containers.exact_members(m, given[0]) if len(given) == 1 else None
    takes_shape = name in tensor_ops.SHAPED_FACTORIES
    if takes_shape or (name in tensor_ops.LEGACY_TYPES and all(type(size.const) is int for size in given)):
        sizes = contents if contents is not None else given
        is_known = not arguments.spread and (
            len(given) != 1 or contents is not None or given[0].const is not UNSET
        )
        shape = tuple(size.const if type(size.const) is int else None for size in sizes)
        tensor.shape = (shape if takes_shape or shape else (0,)) if is_known else None
    elif contents is not None and all(member.kind is Kind.PLAIN for member in contents):
        tensor.shape = (len(contents),)
    elif name == "tensor" and given and given[0].const is not UNSET:
        tensor.shape = ()
    wants_grad = arguments.keywords.get("requires_grad")
    tensor.is_leaf = wants_grad is not None and wants_grad.const is True
    dtype = arguments.keywords.get("dtype")
    type_name = dtype.path.rpartition(".")[2] if dtype else name
    tensor.is_integer = type_name in tensor_ops.INTEGER_TYPES or name in ("randint", "randperm")
    return tensor


def storage_of(value: Value) -> Value:
    """The tensor that a write through `value` changes."""
    while value.parents and (
        value.op in (Op.VIEW, Op.SLICE, Op.CONVERT, Op.DETACH) or value.identity is not value
    ):
        if value.op in (Op.DETACH, Op.CARRY):
            break
        value = value.parents[0]
    return value


def write_into(m: Machine, target: n.Expr | None, tensor: Value, value: Value, accumulates: bool) -> None:
    """An in-place write, which ties the whole tensor to the graph of `value`."""
    storage = storage_of(tensor)
    is_through_data = storage.op is Op.DETACH and storage.site.statement is m.statement
    if m.context.grad and not is_through_data and not storage.identity.is_integer:
        held = containers.bundle(m, value)
        containers.tie(storage.identity, held)
        m.trace.keeps.append(Keep(m.here(), target, storage, held, "accumulate" if accumulates else "write"))
    m.watch("mutate", storage, Arguments())


def sever(value: Value) -> None:
    """`detach_()`: the value, and whatever it was taken out of, no longer leads back to a graph."""
    pending = [value]
    while pending:
        value = pending.pop()
        if not value.severed:
            value.severed = value.identity.severed = True
            if value.op in (Op.VIEW, Op.SLICE, Op.MEMBER, Op.ITEM, Op.JOIN, Op.BUNDLE):
                pending += value.parents
