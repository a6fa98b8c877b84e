"""What operations do to a tensor's graph, storage and device."""

from __future__ import annotations

import ast

from torchmemlint.analysis.interpret import heap
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.interpret.views import view
from torchmemlint.analysis.values.base import Link, Place, Role, Value
from torchmemlint.analysis.values.data import (
    Alias,
    Arguments,
    Carried,
    Const,
    Input,
    Item,
    Member,
    Plain,
    Tensor,
    Unknown,
    constant,
    integer,
    leaves,
)
from torchmemlint.analysis.values.objects import Container, External, Stream, streams_in
from torchmemlint.analysis.values.trace import Backward, Move
from torchmemlint.knowledge import conventions
from torchmemlint.knowledge.libraries import TORCH_PACKAGES
from torchmemlint.knowledge.torch_operations import (
    IN_PLACE,
    INTEGER_TYPES,
    LEGACY_TYPES,
    OTHER_PRECISIONS,
    SHAPED_FACTORIES,
    SHAPED_METHODS,
    Effect,
)

_SHARES_STORAGE = (Effect.VIEWS, Effect.CONVERTS)
_WEIGHTS = ("weights",)
# Modules have these too.
MOVES = frozenset({"to", "cuda", "cpu", "half", "float", "double", "bfloat16", "type", "xpu", "npu"})


def derive(m: Machine, name: str, effect: Effect, operands: list[Value], node: ast.AST) -> Tensor:
    parents = tuple(view(m, each, node) for each in operands if type(each) is not Const)
    site = m.here(node)
    if effect in (Effect.CUTS, Effect.DETACHES):
        link = Link.NONE
    elif site.grad is False:
        # With gradients off, a view or a needless conversion still holds its operand.
        link = Link.MAYBE if effect in _SHARES_STORAGE else Link.NONE
    else:
        link = Link.GRAPH
    tensor = Tensor(site, name, effect, parents, link)
    tensor.is_tensor = True
    for parent in parents:
        if parent.place == "device" or tensor.place is None:
            tensor.place = parent.place
    return tensor


def operate(m: Machine, name: str, effect: Effect, arguments: Arguments, node: ast.AST) -> Value:
    """`arguments` begin with the receiver, if it is a method."""
    operands = arguments.values()
    if not operands:
        return derive(m, name, effect, [], node)
    first = operands[0]
    if name in MOVES or name == "type_as":
        return convert(m, first, name, arguments.after(1), node)
    first.take_role(Role.TENSOR)
    if effect is Effect.EXTRACTS:
        return m.plain(node, *operands, name=name)
    if effect is Effect.RANKS:
        return _rank(m, name, arguments, node)
    if effect in (Effect.VIEWS, Effect.CONVERTS, Effect.DETACHES):
        operands = [first]
    if (name == "as_tensor" and isinstance(first, Container)) or (name == "where" and len(operands) == 1):
        effect = Effect.CUTS
    result = derive(m, name, effect, operands, node)
    result.is_integer = effect is Effect.CUTS and not name.startswith("new_") and not name.endswith("_like")
    if name in ("clone", "detach", "contiguous") and isinstance(first, Tensor):
        result.shape, result.is_integer = first.shape, first.is_integer
    if name in SHAPED_METHODS:
        result.shape = _shape_in(arguments.after(1))
    note_reduction(result, arguments)
    if "out" in arguments.keywords:
        arguments.keywords["out"].subject.put(result)
    if constant(arguments.keywords.get("requires_grad")) is True:
        result.take_role(Role.LEAF)
    result.place = place_named_by(arguments.keywords.get("device")) or result.place
    return result


def note_reduction(loss: Tensor, options: Arguments) -> None:
    """Without a reduction, a loss has a number for each item."""
    if "reduction" in options.keywords and constant(options.keywords["reduction"]) not in ("mean", "sum"):
        loss.shape = (None,)


def _rank(m: Machine, name: str, arguments: Arguments, node: ast.AST) -> Value:
    first, second = arguments.values()[0], arguments.get(1, "dim")
    has_dimension = "dim" in arguments.keywords or "axis" in arguments.keywords
    is_pair = has_dimension or name not in ("max", "min", "median", "nanmedian")
    if not is_pair and second is None:
        return derive(m, name, Effect.REDUCES, [first], node)
    if not is_pair and second and not isinstance(second, Const | Plain):
        return derive(m, name, Effect.KEEPS, [first, second], node)
    indices = derive(m, name, Effect.CUTS, [first], node)
    indices.is_integer = True
    pair = heap.sequence(m, "tuple", [derive(m, name, Effect.REDUCES, [first], node), indices], node)
    pair.fields = ("values", "indices")
    return pair


def place_named_by(target: Value | None, by_default: Place | None = None) -> Place | None:
    """Where a device argument points. One path to a device is enough."""
    places = {_place_of_leaf(leaf, by_default) for leaf in leaves(target)} if target else set()
    return "device" if "device" in places else places.pop() if len(places) == 1 else None


def _place_of_leaf(target: Value, by_default: Place | None) -> Place | None:
    value = constant(target)
    if isinstance(value, str):
        return place_in_text(value)
    if type(value) is int:
        return "device"
    if isinstance(target, Plain):
        return target.place or (by_default if target.name != "dtype" else None)
    if isinstance(target, Carried):
        return place_named_by(target.entry, by_default)
    if not isinstance(target, Unknown | Alias) or target.has_role(Role.TENSOR):
        return None
    name = str(target.name if isinstance(target, Input) else target.key if isinstance(target, Member) else "")
    if conventions.DEVICE.means(name):
        target.subject.assumption = conventions.DEVICE.assumption(name)
        return "device"
    return None if conventions.DTYPE.means(name) else by_default


def place_in_text(text: str) -> Place | None:
    if text.startswith(("cuda", "mps", "xpu", "npu")):
        return "device"
    return "host" if text == "cpu" else "meta" if text == "meta" else None


def destination(name: str, arguments: Arguments) -> tuple[Place | None, Value | None]:
    target = arguments.get(0, "device")
    if name == "to":
        return place_named_by(target, by_default="device"), target
    return "device" if name in ("cuda", "xpu", "npu") else "host" if name == "cpu" else None, target


def convert(m: Machine, value: Value, name: str, arguments: Arguments, node: ast.AST) -> Value:
    is_integer = any(map(_is_integer_type, arguments.values())) and name != "cuda"
    result = derive(m, name, Effect.CUTS if is_integer else Effect.CONVERTS, [value], node)
    result.is_tensor, result.is_integer = value.is_tensor or is_integer, is_integer
    if result.link is Link.MAYBE and _changes_nothing(m, name, value):
        result.link = Link.GRAPH
    if isinstance(value, Tensor):
        result.shape = value.shape
        result.is_integer |= value.is_integer and name in ("to", "cuda", "cpu")
    if not result.is_tensor:
        result.subject = value.subject
    place, target = destination(name, arguments)
    if place:
        result.place = place
        m.trace.moves.append(Move(result.site, value, result, place, target))
    if place == "device" and not result.is_tensor:
        value.take_role(Role.MODULE_OR_LOSS)
    return result


def _changes_nothing(m: Machine, conversion: str, value: Value) -> bool:
    """Then it gives the tensor itself, with its graph, even while gradients are off."""
    module = m.project.main
    if module.packages & (TORCH_PACKAGES - {"torch"}) or value.place == "device":
        return False
    if conversion == "float":
        return not any(word in module.text for word in OTHER_PRECISIONS)
    is_on_host = all(each.place == "host" for each in m.trace.moves) and bool(m.trace.operations["build"])
    return conversion == "cpu" and is_on_host


def _is_integer_type(value: Value) -> bool:
    name = value.path if isinstance(value, External) else constant(value)
    is_like_integers = isinstance(value, Tensor) and value.is_integer
    return is_like_integers or (isinstance(name, str) and name.rpartition(".")[2] in INTEGER_TYPES)


def make(m: Machine, path: str, arguments: Arguments, node: ast.AST) -> Tensor:
    """A new tensor, from a factory or a legacy constructor."""
    name, given = path.rpartition(".")[2], arguments.positional
    keeps_graph = name == "Tensor" and len(given) == 1 and given[0].is_tensor
    tensor = derive(m, name, Effect.CONVERTS if keeps_graph else Effect.CUTS, given, node)
    device = arguments.keywords.get("device")
    by_default = m.default_place or ("device" if ".cuda." in path else "host")
    tensor.place = place_named_by(device, "device") if device else by_default
    tensor.is_integer = name in INTEGER_TYPES or name in ("arange", "randint", "randperm")
    tensor.is_integer |= any(map(_is_integer_type, arguments.keywords.values()))
    first = given[0] if given else None
    if name in SHAPED_FACTORIES or (name in LEGACY_TYPES and integer(first) is not None):
        tensor.shape = _shape_in(arguments)
    elif name == "tensor" or name in LEGACY_TYPES:
        if first is None or (isinstance(first, Container) and first.is_exact):
            tensor.shape = (len(first.cells) if first else 0,)
        elif type(first) is Const:
            tensor.shape = ()
    wants_gradient = arguments.keywords.get("requires_grad")
    if wants_gradient and m.truth(wants_gradient) is not False:
        tensor.take_role(Role.LEAF)
    return tensor


def _shape_in(arguments: Arguments) -> tuple[int | None, ...] | None:
    """Sizes come one by one, or in a tuple."""
    sizes, first = arguments.positional, arguments.get(0)
    if isinstance(first, Container) and first.is_exact:
        sizes = [cell.value for cell in first.cells.values() if cell.value]
    return tuple(map(integer, sizes)) if sizes and not arguments.starred else None


def storage_of(value: Value) -> Value:
    """The tensor that an in-place write to `value` ties to a graph."""
    while isinstance(value, Tensor) and value.effect is Effect.VIEWS and value.parents:
        value = value.parents[0]
    first = value.subject
    while type(first) is Carried:
        first = first.entry.subject
    return first if first.is_tensor else value.subject


def works_in_place(m: Machine, options: Arguments) -> bool:
    return "inplace" in options.keywords and m.truth(options.keywords["inplace"]) is not False


def write_in_place(m: Machine, target: Value, name: str, values: list[Value], node: ast.AST) -> None:
    holder, site = storage_of(target), m.here(node)
    m.trace.mutations.append((site, holder))
    if isinstance(holder, Tensor) and holder.effect is Effect.DETACHES and holder.parents:
        m.trace.mutations.append((site, storage_of(holder.parents[0])))
    if site.grad is False or (isinstance(holder, Tensor) and holder.is_integer):
        return
    holder = _weights_with(m, holder, node)
    for value in values if name == "[]" or name in IN_PLACE else ():
        # A weight has no graph, but the write makes one that leads to it.
        if value.has_role(Role.LEAF):
            heap.write_into(m, holder, derive(m, name, Effect.KEEPS, [value], node), name, node)
        elif type(value) is not Const:
            heap.write_into(m, holder, value, name, node)


def forget_writes(m: Machine, tensor: Value, node: ast.AST) -> None:
    heap.drop_all(m, _weights_with(m, storage_of(tensor), node), node)


def _weights_with(m: Machine, tensor: Value, node: ast.AST) -> Value:
    """A weight that a loop takes from a module is as old as the module, and so is its copy in a list."""
    for each in tensor.parents if isinstance(tensor, Alias) else [tensor]:
        match each:
            case Item(parents=[Stream(kind="weights", parents=[module])]):
                return heap.member(m, module, _WEIGHTS, node, may_change=False).subject
    match tensor:
        case Alias(via=table) | Item(parents=[table]) if goes_with_a_weight(tensor):
            return heap.member(m, table, _WEIGHTS, node, may_change=False).subject
    return tensor


def goes_with_a_weight(value: Value) -> bool:
    """A loop takes it from a list, beside each of a module's weights."""
    loop = value.site.context.loop if isinstance(value, Alias | Item) and value.subject is value else None
    streams = streams_in(loop.source) if loop else ()
    return any(isinstance(each, Stream) and each.kind == "weights" for each in streams)


def backward(m: Machine, root: Value, arguments: Arguments, node: ast.AST, fills_grad: bool = True) -> None:
    whole = view(m, root, node)
    # This counts among the uses of the root.
    m.plain(node, root)
    m.trace.backwards.append(Backward(m.here(node), whole, arguments, fills_grad))
