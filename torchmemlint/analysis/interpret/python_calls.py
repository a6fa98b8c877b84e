"""Builtins and the standard library."""

from __future__ import annotations

import ast
import math
from collections.abc import Callable
from typing import TypeVar

from torchmemlint.analysis.interpret import (
    containers,
    generators,
    heap,
    loops,
    networks,
    objects,
    operators,
    tensors,
)
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.interpret.views import view
from torchmemlint.analysis.values.base import ANY, Link, Over, Value
from torchmemlint.analysis.values.data import (
    Arguments,
    Const,
    Counter,
    Member,
    Plain,
    Test,
    TestKind,
    Unknown,
    constant,
    integer,
    leaves,
)
from torchmemlint.analysis.values.objects import (
    Class,
    Container,
    External,
    Function,
    Generator,
    Instance,
    Native,
    Network,
    Partial,
    RecordType,
    Stream,
    Super,
)
from torchmemlint.knowledge import python
from torchmemlint.knowledge.torch_operations import Effect

Handler = Callable[[Machine, Value, Arguments, ast.AST], Value | None]
H = TypeVar("H", bound=Handler)
_HANDLERS: dict[str, Handler] = {}
# The cell for a layer or a buffer that is looked up by a computed name, and not assigned.
_SOME_ATTRIBUTE = ("attribute",)


def _handles(paths: str) -> Callable[[H], H]:
    def register(handler: H) -> H:
        _HANDLERS.update({path if "." in path else f"builtins.{path}": handler for path in paths.split()})
        return handler

    return register


def call(m: Machine, path: str, arguments: Arguments, node: ast.AST) -> Value | None:
    """None for what may do anything with its arguments."""
    package, name = path.partition(".")[0], path.rpartition(".")[2]
    first = next(iter(arguments.values()), None)
    if path in python.COLLECTIONS:
        return _collection(m, path, arguments, node)
    if path in python.MAPPINGS:
        return _mapping(m, path, arguments, node)
    if path in _HANDLERS and (result := _HANDLERS[path](m, first or Const(None), arguments, node)):
        return result
    if path.removesuffix(f".{name}") in python.BASES and path not in _HANDLERS:
        owner = first.storage if isinstance(first, Instance) else first
        if isinstance(owner, Container) and name != "__init__":
            return containers.call_method(m, owner, name, arguments.after(1), node)
    if package == "operator" and (result := _operator(m, name, arguments, node)):
        return result
    if name in python.PASSES_ITEMS and first and package != "torch":
        is_counting = name == "trange" or (name == "track" and isinstance(first, Const))
        stream = _range(m, first, arguments, node) if is_counting else Stream(m.here(node), "same", (first,))
        m.note(path, node, arguments, stream)
        return stream
    if python.is_exception(path) and any(each.is_tensor for each in arguments.positional):
        given_to_it = heap.sequence(m, "tuple", arguments.positional, node)
        return _namespace(m, given_to_it, Arguments([], {"args": given_to_it}), node)
    if python.is_exception(path) or (package == "builtins" and name in python.PLAIN_BUILTINS):
        return m.plain(node, *arguments.values(), name=name)
    if package not in python.DATA_PACKAGES or package in python.CALLING_PACKAGES or package == "builtins":
        return None
    given = [view(m, each, node) for each in arguments.values()]
    if package in python.REARRANGING_PACKAGES:
        return Unknown(m.here(node), tuple(given), Link.MAYBE)
    result = m.plain(node, *given, name=name)
    # `numpy.sum` of a list of tensors is a tensor.
    result.link = Link.MAYBE
    return result


def _operator(m: Machine, name: str, arguments: Arguments, node: ast.AST) -> Value | None:
    match name, arguments.positional:
        case "itemgetter", [key]:
            return _getter(lambda owner, at: m.call_method(owner, "__getitem__", Arguments([key]), at))
        case "attrgetter", [Const(value=str() as attribute)]:
            return _getter(lambda owner, at: m.attribute(owner, attribute, at))
        case "methodcaller", [Const(value=str() as method), *_]:
            return _getter(lambda owner, at: m.call_method(owner, method, arguments.after(1), at))
        case _, [Container() as owner, *_] if name in python.OPERATOR_METHODS:
            return containers.call_method(m, owner, python.OPERATOR_METHODS[name], arguments.after(1), node)
        case _, [left, right] if name.removeprefix("i") in operators.NAMES.values():
            return operators.binary(m, name.removeprefix("i"), left, right, node)
    return None


def _getter(get: Callable[[Value, ast.AST], Value]) -> Native:
    return Native(lambda given, node: get(next(iter(given.values()), Const(None)), node))


def _collection(m: Machine, path: str, arguments: Arguments, node: ast.AST) -> Value:
    kind = python.COLLECTIONS[path]
    source = arguments.get(0, "iterable") if not path.startswith("queue.") else None
    if isinstance(source, Stream) and source.kind in ("weights", "modules"):
        return source
    if isinstance(source, Container) and source.kind == "dict" and path not in python.ORDERED:
        return heap.some_of(m, kind, [loops.any_key(m, source, node)], node)
    limit = arguments.get(0, "maxsize") if path.startswith("queue.") else arguments.get(1, "maxlen")
    if not integer(limit):
        made = containers.collect(m, kind, [source] if source else [], node)
        made.is_exact &= path in python.ORDERED or not made.cells
        return made
    made = heap.some_of(m, kind, (), node)
    made.max_length = integer(limit)
    if source:
        containers.extend(m, made, source, node)
    return made


def _mapping(m: Machine, path: str, arguments: Arguments, node: ast.AST) -> Value:
    table = heap.allocate(m, "dict", {}, node)
    if path == "collections.defaultdict":
        table.default, arguments = arguments.get(0), arguments.after(1)
    containers.update(m, table, arguments, node)
    if path == "collections.Counter":
        table.default, table.is_counter = External("builtins.int"), True
    return table


@_handles("builtins.dict.fromkeys collections.OrderedDict.fromkeys")
def _from_keys(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    table, value = heap.allocate(m, "dict", {}, node), arguments.get(1) or Const(None)
    loops.for_each(m, first, node, lambda key: heap.store(m, table, key, value, node))
    return table


@_handles("itertools.count")
def _count(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Stream:
    return Stream(m.here(node), "range", ())


@_handles("range six.moves.range numpy.arange xrange")
def _range(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Stream:
    bounds = arguments.positional
    stream = Stream(m.here(node), "range", ())
    stream.arguments = arguments
    numbers = [number for number in map(integer, bounds) if number is not None]
    if len(numbers) == len(bounds) and 0 < len(numbers) < 4 and 0 not in numbers[2:]:
        stream.count = len(range(*(max(-(2**61), min(number, 2**61)) for number in numbers)))
    if len(bounds) == 3 and integer(bounds[2]) not in (-1, 1, 2):
        stream.over = Over.CHUNKS
    elif bounds:
        stream.over = _measured_by(bounds[min(len(bounds), 2) - 1])
    return stream


def _measured_by(size: Value) -> Over:
    """What a loop up to `size` goes through."""
    if not isinstance(size, Plain) or not size.parents:
        return Over.PARTS if isinstance(size.subject.home, Network) else Over.UNKNOWN
    measured, dimension = size.parents[0], integer(size.parents[-1])
    if size.name == "len":
        return loops.over(measured)
    if size.name == "size" or (size.name == "[]" and getattr(measured, "name", "") in ("shape", "size")):
        return Over.UNKNOWN if dimension == 0 else Over.PARTS
    return _measured_by(measured) if size.name in ("add", "sub") else Over.UNKNOWN


@_handles("zip itertools.zip_longest itertools.product")
def _zip(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    rows = arguments.starred
    if rows is None:
        return Stream(m.here(node), "zip", tuple(arguments.positional))
    if isinstance(rows, Container) and rows.is_exact:
        columns = [heap.some_of(m, "tuple", [each], node) for each in loops.elements(m, rows, node) or ()]
        return heap.sequence(m, "tuple", columns, node)
    return Member(m.here(node), view(m, rows, node), "zip")


@_handles("gc.collect")
def _collect(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    m.note("gc.collect", node, arguments, count := m.plain(node))
    return count


@_handles("enumerate")
def _enumerate(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    return Stream(m.here(node), "enumerate", (first,))


@_handles("itertools.chain heapq.merge")
def _chain(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    if arguments.starred:
        return _some_of(m, [*arguments.positional, arguments.starred], node)
    return Stream(m.here(node), "same", tuple(arguments.positional))


@_handles("itertools.chain.from_iterable")
def _flatten(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    return _some_of(m, loops.each_of(m, first, node), node)


@_handles("filter itertools.filterfalse itertools.takewhile itertools.dropwhile")
def _filter(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    return _some_of(m, arguments.positional[1:], node)


def _some_of(m: Machine, sources: list[Value], node: ast.AST) -> Value:
    if len(sources) == 1 and isinstance(sources[0], Stream) and sources[0].kind == "weights":
        return sources[0]
    stream = Stream(m.here(node), "same", tuple(sources))
    stream.is_one_to_one = False
    return stream


@_handles("random.choice")
def _choice(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    return loops.some_item_of(m, first, node) if first.is_object else None


@_handles("random.sample random.choices")
def _sample(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    item = _choice(m, first, arguments, node)
    return item and heap.some_of(m, "list", [item], node)


@_handles("next")
def _next(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    loop = m.context.loop
    item = m.item_of(first, node)
    if isinstance(first, Generator) and first.site.statement is not m.statement:
        generators.suspend(m, first, node)
    is_older = loop is not None and first.subject.born < loop.start
    if loop and is_older and loop.over is Over.UNKNOWN and loops.over(first) is Over.LOADER:
        loop.over, loop.source = Over.LOADER, first
        loop.items.append(item)
    return item


@_handles("itertools.accumulate")
def _accumulate(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    return heap.some_of(m, "tuple", [_sum(m, first, Arguments([first]), node)], node)


@_handles("numpy.prod")
def _elements_in(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    """Of a shape whose sides are known."""
    sides = loops.elements(m, first, node) if isinstance(first, Container) else None
    product = math.prod(integer(each) or 0 for each in sides or [first])
    return Const(product) if 0 < product <= operators.LARGEST_FOLDED else None


@_handles("math.prod")
def _product(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    folded = None if arguments.keywords else _elements_in(m, first, arguments, node)
    return folded or _sum(m, first, arguments, node)


@_handles("sum")
def _sum(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    if isinstance(first, Plain):
        return m.plain(node, first)
    if isinstance(start := arguments.get(1, "start"), Container):
        return containers.collect(m, start.kind, [start, *loops.each_of(m, first, node)], node)
    if isinstance(first, Stream | Generator):
        first = containers.collect(m, "list", [first], node)
    terms = [first if isinstance(first, Container) else m.item_of(first, node), *arguments.values()[1:]]
    total = tensors.derive(m, "add", Effect.KEEPS, terms, node)
    total.is_tensor = False
    return total


@_handles("max min")
def _extreme(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    options = arguments.positional if len(arguments.positional) > 1 else [loops.some_item_of(m, first, node)]
    if all(isinstance(each, Const | Plain) for each in options):
        return m.plain(node, *options, name="extreme")
    if len(options) == 1 and options[0].subject.is_object:
        return options[0]
    # It keeps one of them, and so never more than one graph.
    return Unknown(m.here(node), tuple(options), Link.MAYBE)


@_handles("abs round pow")
def _arithmetic(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    return operators.combine(m, "abs", [first], node)


@_handles("int")
def _number(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    number = constant(first)
    return Const(int(number)) if isinstance(number, int | float) and abs(number) < 1e30 else None


@_handles("copy.deepcopy")
def _deep_copy(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    copy: Value = Unknown(m.here(node), (first,))
    if isinstance(first, Network):
        copy = Network(m.here(node), None)
        copy.path, copy.has_weights = "copy.deepcopy", first.has_weights
    networks.inherit_freezing(m, copy, [first], node)
    return copy


@_handles("copy.copy")
def _copy(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    if isinstance(first, Network):
        return _deep_copy(m, first, arguments, node)
    if isinstance(first, Container):
        return heap.copy(m, first, first.kind, node)
    if type(first) is Instance and not first.is_entry:
        return objects.copy(m, first, node)
    return first if isinstance(first, Function | Partial | Const | Plain) or first.is_tensor else None


@_handles("collections.namedtuple")
def _named_tuple(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    given = arguments.get(1, "field_names")
    text = constant(given)
    if isinstance(given, Container) and given.is_exact:
        text = " ".join(str(constant(each)) for each in given.members())
    return RecordType(tuple(text.replace(",", " ").split())) if isinstance(text, str) else None


@_handles("types.SimpleNamespace argparse.Namespace")
def _namespace(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    instance = Instance(m.here(node), None, tuple(filter(None, [arguments.double_starred])))
    for name, value in arguments.keywords.items():
        objects.set_attribute(m, instance, name, value, node)
    return instance


@_handles("heapq.heappush bisect.insort bisect.insort_left bisect.insort_right")
def _push(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    return m.call_method(first, "appendleft", Arguments(arguments.positional[1:2]), node)


@_handles("heapq.heappop")
def _pop(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    return m.call_method(first, "pop", Arguments(), node)


@_handles("super")
def _super(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    receiver, cls = m.frame.receiver, m.frame.scope.parent
    return Super(m.here(node), receiver, cls) if receiver and cls else None


@_handles("getattr")
def _get_attribute(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    name, default = constant(arguments.get(1)), arguments.get(2)
    if isinstance(name, str):
        value = m.attribute(first, name, node)
    elif isinstance(first, Instance) and m.frame.scope.uses.called & {"setattr", "register_buffer"}:
        return heap.member(m, first, ANY, node, may_change=True)
    elif isinstance(first, Network):
        return heap.member(m, first, _SOME_ATTRIBUTE, node, may_change=False)
    else:
        if type(first) is Instance and "clear" in m.frame.scope.uses.called:
            # Any of its containers may be the one that is emptied.
            m.escape(first, node)
        return Unknown(m.here(node), (first,), Link.MAYBE)
    return m.join([value, default], node) if default and isinstance(value, Unknown) else value


@_handles("setattr")
def _set_attribute(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    name, value = constant(arguments.get(1)), arguments.get(2)
    if name == "requires_grad" and value:
        networks.set_requires_grad(m, first, value, node)
        return Const(None)
    if isinstance(name, str) and value and not isinstance(first, Const):
        objects.set_attribute(m, first, name, value, node)
        return Const(None)
    if value and type(first) is Instance:
        heap.store(m, first, arguments.positional[1], value, node)
        return Const(None)
    if value and isinstance(first, Network) and not value.is_object and m.clock > 0:
        # A module has a fixed set of names, so this replaces a value.
        heap.store_at(m, first, ANY, value, node)
        return Const(None)
    return None


@_handles("builtins.object.__setattr__")
def _store_attribute(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    match arguments.positional:
        case [Instance(), Const(value=str() as name), value]:
            objects.store_attribute(m, first, name, value, node)
            return Const(None)
    return None


@_handles("delattr")
def _delete_attribute(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    name = constant(arguments.get(1))
    if not isinstance(name, str):
        return None
    objects.delete_attribute(m, first, name, node)
    return Const(None)


@_handles("typing.cast")
def _cast(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    return arguments.get(1, "val")


@_handles("hasattr")
def _has_attribute(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    if constant(arguments.get(1)) in ("item", "detach", "grad_fn", "requires_grad", "cpu", "numpy"):
        return is_tensor(m, first, node)
    return Test(m.here(node), "other", (first,), ("hasattr", first.subject, repr(constant(arguments.get(1)))))


@_handles("vars")
def _vars(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    if arguments.positional:
        return objects.attributes_of(m, first, node)
    return _reflect(m, first, arguments, node)


@_handles("type")
def _type(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    if isinstance(first, Container):
        return RecordType(first.fields, first.cls) if first.fields else External(f"builtins.{first.kind}")
    if not first.is_object:
        return m.plain(node, first, name="type")
    return first.cls if isinstance(first, Instance) else None


@_handles("dataclasses.fields")
def _fields(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    cls = first.cls if isinstance(first, Instance) else first
    if not isinstance(cls, Class):
        return None
    described = (Arguments([], {"name": Const(name)}) for name in objects.fields_of(objects.ancestry(m, cls)))
    return heap.sequence(m, "tuple", [_namespace(m, first, each, node) for each in described], node)


@_handles("dataclasses.replace")
def _replace(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value | None:
    if type(first) is not Instance:
        return None
    made = objects.copy(m, first, node)
    for name, value in arguments.keywords.items():
        objects.set_attribute(m, made, name, value, node)
    return made


@_handles("locals globals eval exec")
def _reflect(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    reachable = [first, *(cell.value for cell in m.frame.cells.values() if cell.value)]
    return Unknown(m.here(node), tuple(reachable), Link.MAYBE)


def is_tensor(m: Machine, value: Value, node: ast.AST) -> Value:
    if value.is_tensor or all(each.is_object or isinstance(each, Const | Plain) for each in leaves(value)):
        return Const(value.is_tensor)
    return Test(m.here(node), "tensor", (value,), ("tensor", value))


@_handles("isinstance")
def _is_instance(m: Machine, first: Value, arguments: Arguments, node: ast.AST) -> Value:
    kinds = arguments.get(1) or Const(None)
    given = kinds.members() if isinstance(kinds, Container) else [kinds]
    names = {each.path.rpartition(".")[2] if isinstance(each, External) else "" for each in given}
    if names <= python.TENSOR_TYPES:
        return is_tensor(m, first, node)
    if isinstance(first, Container) and names <= python.KNOWN_TYPES:
        return Const(bool(names & python.TYPES_OF_KIND[first.kind]))
    if (first.is_tensor or first.is_object) and names <= python.KNOWN_TYPES and not isinstance(first, Stream):
        return Const(first.is_tensor and bool(names & python.TENSOR_TYPES))
    if isinstance(first, Const) and names <= python.KNOWN_TYPES - python.NUMBER_TYPES:
        return Const(False)
    if isinstance(first, Instance) and first.cls and isinstance(kinds, Class) and not first.is_entry:
        return Const(any(each.scope is kinds.scope for each in first.ancestry.classes))
    kind: TestKind = "number" if names <= python.NUMBER_TYPES and not isinstance(first, Counter) else "other"
    classes = (each for each in given if isinstance(each, Class))
    return Test(m.here(node), kind, (first,), ("isinstance", first, *sorted(names), *classes))
