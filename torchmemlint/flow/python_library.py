"""Python's built-in functions and the parts of its standard library that move values about."""

from __future__ import annotations

from collections.abc import Callable

from torchmemlint.flow import container_methods, containers, objects, stores, tensors
from torchmemlint.flow.joins import either
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.values import CONTAINERS, UNSET, Value
from torchmemlint.syntax import nodes as n

Handler = Callable[[Machine, Arguments], "Value | None"]


def plain_result(m: Machine, arguments: Arguments, name: str = "") -> Value:
    """A result that holds no graph, from a function that keeps nothing."""
    given = arguments.all()
    result = tensors.cut(
        m, [value for value in given if value.kind is not Kind.PLAIN or value.touches], Kind.PLAIN
    )
    result.counts = max((value.counts for value in given), default=0)
    result.called = name
    return result


def _range(m: Machine, arguments: Arguments) -> Value:
    counter = containers.list_of(m, m.constant())
    counter.type_name = "range"
    bounds = [value.const for value in arguments.positional if type(value.const) is int]
    if 0 < len(bounds) == len(arguments.all()) <= 3 and bounds[2:] != [0] and max(map(abs, bounds)) < 2**31:
        counter.length = len(range(*bounds))
    stride = arguments.get(2)
    if stride and stride.const not in (1, -1, 2):
        counter.walks = "strides"
    for bound in arguments.positional:
        if bound.dimension not in (None, 0) and not counter.walks:
            counter.walks = "dimension"
        if bound.called == "len" and bound.over != "anything":
            counter.over = bound.over
    return counter


def _len(m: Machine, arguments: Arguments) -> Value:
    result = plain_result(m, arguments, "len")
    if arguments.positional:
        sized = arguments.positional[0].identity
        result.over = "parts" if sized.kind is Kind.MODULE or sized.is_exact else sized.over
        result.counts = m.context.loop.start if m.context.loop and sized.kind in CONTAINERS else 0
    return result


def _zipped(m: Machine, iterables: list[Value], counted: bool) -> Value:
    columns = [containers.exact_members(m, iterable) for iterable in iterables]
    if columns and all(column is not None for column in columns):
        rows = zip(*(column or [] for column in columns), strict=False)
        return containers.new_list(
            m,
            [
                containers.new_list(m, [m.constant(i), *row] if counted else row, "tuple")
                for i, row in enumerate(rows)
            ],
        )
    zipped = containers.list_of(m, None)
    zipped.type_name, zipped.zipped = "enumerate" if counted else "zip", tuple(iterables)
    row = [container_methods.element_of(m, iterable) for iterable in iterables]
    containers.add(m, zipped, containers.new_list(m, [m.constant(), *row] if counted else row, "tuple"))
    return zipped


def _zip(m: Machine, arguments: Arguments) -> Value:
    if not arguments.spread:
        return _zipped(m, arguments.positional, False)
    # A transposition: the members of each row, gathered by position.
    row = containers.item(m, arguments.spread[0])
    parts = containers.exact_members(m, row)
    if parts is None:
        return containers.list_of(m, containers.list_of(m, containers.item(m, row)))
    return containers.new_list(m, [containers.list_of(m, containers.alias(m, part, row)) for part in parts])


def _same(m: Machine, arguments: Arguments) -> Value | None:
    return arguments.get(0, "iterable")


def _collect(type_name: str) -> Handler:
    def collect(m: Machine, arguments: Arguments) -> Value:
        given = arguments.get(0, "iterable")
        if given is None:
            result = containers.new_list(m, [], type_name)
        elif given.identity.kind is Kind.LIST and not given.identity.zipped:
            result = container_methods.copy_of(m, given, type_name)
        else:
            result = containers.list_of(m, container_methods.element_of(m, given), given)
        if type_name == "deque" and (limit := arguments.get(1, "maxlen")) and type(limit.const) is int:
            result.capacity = limit.const
        result.owner = given.identity.owner if given else None
        return result

    return collect


def _dict(m: Machine, arguments: Arguments) -> Value:
    result = containers.new_container(m, Kind.DICT, arguments.keywords.items(), "dict")
    for other in [*arguments.positional, *arguments.spread]:
        if other.identity.kind is Kind.DICT and not arguments.keywords:
            return container_methods.copy_of(m, other)
        entry = containers.item(m, other)
        containers.add(m, result, containers.item(m, entry, 1) if other.identity.kind is Kind.LIST else entry)
    return result


def _default_dict(m: Machine, arguments: Arguments) -> Value:
    result = containers.new_container(m, Kind.DICT, [], "dict")
    result.is_exact = False
    if factory := arguments.get(0):
        default = m.call(factory, Arguments())
        if default.kind not in (Kind.PLAIN, Kind.UNKNOWN):
            containers.add(m, result, default)
    return result


def _sum(m: Machine, arguments: Arguments) -> Value | None:
    if not arguments.positional:
        return None
    first, *others = arguments.positional
    terms = [containers.item(m, first) if first.identity.kind in CONTAINERS else first, *others]
    if all(term.kind is Kind.PLAIN for term in terms):
        return plain_result(m, arguments)
    result = tensors.compute(m, Op.SUM, terms)
    result.is_wide = False
    return result


def _extreme(m: Machine, arguments: Arguments) -> Value | None:
    options = arguments.positional
    if len(options) == 1:
        return container_methods.element_of(m, options[0])
    return containers.any_of(m, options) if options else None


def _absolute(m: Machine, arguments: Arguments) -> Value:
    is_plain = all(value.kind is Kind.PLAIN for value in arguments.all())
    return plain_result(m, arguments) if is_plain else tensors.compute(m, Op.COMPUTE, arguments.all())


def _next(m: Machine, arguments: Arguments) -> Value | None:
    if not arguments.positional:
        return None
    iterator = arguments.positional[0]
    if iterator.identity.over == "batches" and (loop := m.context.loop) and loop.over == "anything":
        loop.draws_batches = iterator.identity.born < loop.start
    return containers.fresh(m, container_methods.element_of(m, iterator))


def _map(m: Machine, arguments: Arguments) -> Value | None:
    if len(arguments.positional) != 2:
        return None
    function, iterable = arguments.positional
    if (members := containers.exact_members(m, iterable)) is not None and len(members) <= 8:
        return containers.new_list(m, [m.call(function, Arguments([member])) for member in members])
    return containers.list_of(
        m, m.call(function, Arguments([container_methods.element_of(m, iterable)])), iterable
    )


def _reduce(m: Machine, arguments: Arguments) -> Value | None:
    if len(arguments.positional) < 2:
        return None
    element = container_methods.element_of(m, arguments.positional[1])
    return m.call(arguments.positional[0], Arguments([arguments.get(2) or element, element]))


def _partial(m: Machine, arguments: Arguments) -> Value | None:
    if not arguments.positional:
        return None
    result = m.make(Kind.FUNCTION)
    result.wrapped, *given = arguments.positional
    result.bound, result.bound_keywords = tuple(given), arguments.keywords
    return result


def _getattr(m: Machine, arguments: Arguments) -> Value | None:
    if len(arguments.positional) < 2 or not isinstance(arguments.positional[1].const, str):
        unknown = m.make(Kind.UNKNOWN, Op.CALL, arguments.positional[:1], Link.OPAQUE)
        unknown.owner = arguments.positional[0].identity if arguments.positional else None
        return unknown
    found = objects.attribute(m, arguments.positional[0], arguments.positional[1].const)
    return either(m, [found, *arguments.positional[2:]]) if found.kind is Kind.UNKNOWN else found


def _setattr(m: Machine, arguments: Arguments) -> Value | None:
    if len(arguments.positional) != 3 or not isinstance(m.node, n.Expr):
        return None
    holder, name, value = arguments.positional
    if isinstance(name.const, str):
        stores.set_attribute(m, m.node, holder, name.const, value)
    else:
        m.escape(value, "call")
    return m.constant(None)


def _deepcopy(m: Machine, arguments: Arguments) -> Value | None:
    original = arguments.positional[0].identity if arguments.positional else None
    if original is None or original.kind not in (Kind.MODULE, Kind.UNKNOWN):
        return None
    copy = m.make(original.kind)
    copy.is_partly_frozen = original.is_partly_frozen or bool(original.frozen_at)
    return copy


def _named_tuple_class(m: Machine, arguments: Arguments) -> Value | None:
    given = arguments.get(1, "field_names")
    if given is None:
        return None
    members = containers.exact_members(m, given) or [given]
    cls = m.library("collections.namedtuple()")
    if all(member.const is not UNSET for member in members):
        cls.field_order = tuple(" ".join(str(member.const) for member in members).replace(",", " ").split())
    return cls


def _super(m: Machine, arguments: Arguments) -> Value:
    proxy = m.make(Kind.OBJECT)
    proxy.type_name, proxy.wrapped, proxy.declared = "super", m.frame.receiver, m.frame.owner_class
    return proxy


def _table(handler: Handler, names: str) -> dict[str, Handler]:
    return dict.fromkeys(names.split(), handler)


HANDLERS: dict[str, Handler] = {
    **_table(_range, "builtins.range six.moves.range six.moves.xrange tqdm.trange tqdm.auto.trange"),
    "itertools.count": lambda m, arguments: _range(m, Arguments()),
    **_table(
        _same,
        """builtins.iter builtins.reversed itertools.cycle itertools.islice tqdm.tqdm tqdm.auto.tqdm
        tqdm.notebook.tqdm tqdm.autonotebook.tqdm tqdm.tqdm_notebook rich.progress.track copy.copy""",
    ),
    **_table(_collect("list"), "builtins.list builtins.sorted builtins.set"),
    **_table(_dict, "builtins.dict collections.OrderedDict collections.Counter"),
    **_table(_extreme, "builtins.max builtins.min"),
    **_table(_absolute, "builtins.abs builtins.pow"),
    "builtins.tuple": _collect("tuple"),
    "collections.deque": _collect("deque"),
    "collections.defaultdict": _default_dict,
    "collections.namedtuple": _named_tuple_class,
    "builtins.enumerate": lambda m, arguments: _zipped(m, arguments.all()[:1], True),
    "builtins.zip": _zip,
    "builtins.len": _len,
    "builtins.sum": _sum,
    "builtins.next": _next,
    "builtins.map": _map,
    "builtins.getattr": _getattr,
    "builtins.setattr": _setattr,
    "builtins.super": _super,
    "functools.reduce": _reduce,
    "functools.partial": _partial,
    "copy.deepcopy": _deepcopy,
    "types.SimpleNamespace": lambda m, arguments: objects.record(m, (), arguments),
    "typing.cast": lambda m, arguments: arguments.get(1),
}
