"""Instances and their attributes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

from torchmemlint.flow import autograd, classes, containers, functions, modules, names, tensors
from torchmemlint.flow.joins import either
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.sites import Frame
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.values import Cell, Value, alternatives
from torchmemlint.knowledge import layers, tensor_ops
from torchmemlint.knowledge.tensor_ops import Effect
from torchmemlint.syntax import nodes as n

_LARGE_SIZE = 8192
_SIDE_EFFECTS = frozenset({"requires_grad", "requires_grad_", "freeze", "register_forward_hook"})


def instantiate(m: Machine, cls: Value, arguments: Arguments, instance: Value | None = None) -> Value:
    bases = classes.library_bases(m, cls)
    constructor = classes.find_method(m, cls, "__init__")
    if constructor is None and any(base.endswith(".NamedTuple") for base in bases):
        return named_tuple(m, tuple(classes.field_names(cls)), arguments)
    instance = instance or m.make(Kind.OBJECT)
    instance.kind = Kind.MODULE if classes.is_module_class(m, cls) else Kind.OBJECT
    instance.cls, instance.name, instance.declared = cls, cls.name, None
    if any(base.rpartition(".")[2] in (*layers.WEIGHTED, "Sequential") for base in bases):
        instance.has_weights = True
    if any(base.endswith(".DataLoader") for base in bases):
        instance.over = "batches"
    if constructor is None:
        return record(m, classes.field_names(cls), arguments, instance)
    if _can_wait(m, instance, cls, arguments):
        m.unbuilt[instance] = arguments
    else:
        functions.follow(m, classes.bind(constructor, instance), arguments)
    return m.watch("build", instance, arguments) if instance.kind is Kind.MODULE else instance


def _can_wait(m: Machine, instance: Value, cls: Value, arguments: Arguments) -> bool:
    """A part or another file's object is built when used, unless building may freeze, hook or oversize."""
    is_foreign = cls.scope is not None and cls.scope.module is not m.project.main
    if not (is_foreign or m.is_earlier or any(function.name == "__init__" for function in m.stack)):
        return False
    if instance.kind is Kind.OBJECT and not any(
        value.identity.kind is Kind.MODULE for value in arguments.all()
    ):
        return True
    if any(type(value.const) is int and value.const > _LARGE_SIZE for value in arguments.all()):
        return False
    return not any(block.words & _SIDE_EFFECTS for block in classes.class_blocks(m, cls))


def arbitrary_instance(m: Machine, cls: Value, instance: Value | None = None) -> Value:
    """An instance that was built before the entry point ran, from unknown arguments."""
    with m.earlier(cls.scope or m.frame):
        return instantiate(m, cls, Arguments(spread=[m.unknown()]), instance)


def record(m: Machine, order: Sequence[str], arguments: Arguments, instance: Value | None = None) -> Value:
    """An object that only holds its arguments, such as a dataclass."""
    instance = instance or m.make(Kind.OBJECT)
    for name, value in [*zip(order, arguments.positional, strict=False), *arguments.keywords.items()]:
        m.write(field(instance, name), value)
        containers.tie(instance, value)
        instance.type_name = "record" if instance.kind is Kind.OBJECT else instance.type_name
    return instance


def named_tuple(m: Machine, order: tuple[str, ...], arguments: Arguments) -> Value:
    members = [
        *arguments.positional,
        *(arguments.keywords[name] for name in order if name in arguments.keywords),
    ]
    result = containers.new_list(m, members, "tuple")
    for spread in arguments.spread:
        containers.add(m, result, containers.item(m, spread))
    result.field_order = order if len(members) == len(order) else ()
    return result


def field(holder: Value, name: str) -> Cell:
    if holder.fields is None:
        holder.fields = {}
    if name not in holder.fields:
        holder.fields[name] = Cell(name, owner=holder)
    return holder.fields[name]


def resolved(m: Machine, value: Value) -> Value:
    """The object behind `value`, built now if only an annotation has said what it is."""
    holder = value.identity
    if holder.declared and holder.kind is Kind.UNKNOWN:
        arbitrary_instance(m, holder.declared, holder)
    return holder


def attribute(m: Machine, value: Value, name: str) -> Value:
    found = _attribute(m, value, name)
    return containers.part_of(m, value, found) if value.kind is Kind.OBJECT else found


def _attribute(m: Machine, value: Value, name: str) -> Value:
    holder = resolved(m, value)
    if holder.kind in (Kind.LIBRARY, Kind.NAMESPACE) and holder.op is not Op.JOIN:
        return names.member_of(m, holder, name)
    if name in ("grad", "backward") and value.source:
        autograd.want(m, value)
    if name == "__dict__":
        return m.make(Kind.UNKNOWN, Op.CALL, [value], Link.OPAQUE)
    if holder.kind is Kind.UNKNOWN and holder.scope:
        return names.within_package(m, holder.scope, f"{holder.name}.{name}")
    if not (holder.cls and classes.find_method(m, holder.cls, name)):
        modules.finish_building(m, holder)
    if holder.fields and name in holder.fields and (found := m.read(holder.fields[name])):
        return found
    if holder.op is Op.JOIN and holder.kind not in (Kind.UNKNOWN, Kind.TENSOR, Kind.PLAIN):
        options = [
            option for option in alternatives(holder, 4) if not option.is_none and option is not holder
        ]
        return either(m, [attribute(m, option, name) for option in options] or [m.unknown(name)])
    if name in holder.field_order:
        return containers.item(m, value, holder.field_order.index(name))
    cls = holder if holder.kind is Kind.CLASS else holder.cls
    if cls and (found := _from_class(m, holder, cls, name)):
        return found
    if holder.kind is Kind.MODULE:
        return _module_attribute(m, holder, name)
    if holder.kind in (Kind.TENSOR, Kind.UNKNOWN) and (found := _tensor_attribute(m, value, name)):
        return found
    if holder.kind is Kind.PLAIN:
        return m.make(Kind.PLAIN, Op.COMPUTE, [value], Link.DATA)
    if holder.kind is Kind.DICT:
        return containers.item(m, value, name)
    if holder.kind is Kind.LIST:
        return m.make(Kind.UNKNOWN, Op.MEMBER, [containers.item(m, value)])
    if (
        value.source
        or value.hint
        or (value.op is not Op.INPUT and value.site.context.loop and holder.parents)
    ):
        return containers.unseen_member(m, value, name)
    return _remember(m, holder, name, _unknown_attribute(m, holder, name))


def _unknown_attribute(m: Machine, holder: Value, name: str) -> Value:
    return (
        m.unknown(name, holder.born) if holder.op is Op.INPUT else containers.unseen_member(m, holder, name)
    )


def _remember(m: Machine, holder: Value, name: str, value: Value) -> Value:
    cell = field(holder, name)
    cell.value, cell.written = value, holder.born
    modules.adopt(holder, value, name)
    return m.read(cell) or value


def _tensor_attribute(m: Machine, value: Value, name: str) -> Value | None:
    if name == "grad":
        return tensors.cut(m, [value])
    effect = tensor_ops.ATTRIBUTES.get(name)
    is_evident = (
        value.identity.kind is Kind.TENSOR or value.source or value.hint or value.doubt or value.touches
    )
    if effect is Effect.EXTRACTS and (is_evident or name != "device"):
        extracted = tensors.cut(m, [value], Kind.PLAIN)
        extracted.name = extracted.called = name
        return extracted
    if effect is Effect.DETACHES and (is_evident or value.op is not Op.INPUT):
        return tensors.share(m, Op.DETACH, value)
    return tensors.share(m, Op.VIEW, value) if effect is Effect.VIEWS and is_evident else None


def _module_attribute(m: Machine, module: Value, name: str) -> Value:
    if name == "training":
        return modules.mode_of(m, module)
    if name == "module":
        return module
    if name in ("weight", "bias"):
        weight = m.make(Kind.TENSOR)
        weight.is_leaf, weight.born = True, module.born
        return _remember(m, module, name, weight)
    return _remember(m, module, name, m.unknown(name, module.born))


def _from_class(m: Machine, holder: Value, cls: Value, name: str) -> Value | None:
    if method := classes.find_method(m, cls, name):
        bound = classes.bind(method, holder)
        is_property = method.block is not None and "property" in method.block.decorator_code
        return functions.follow(m, bound, Arguments()) if is_property else bound
    found = None
    if holder is not cls and (holder, name) not in m.unresolved:
        m.unresolved.add((holder, name))
        found = _assigned_elsewhere(m, holder, cls, name)
    found = found or classes.class_attribute(m, cls, name)
    return _remember(m, holder, name, found) if found else None


def _assigned_elsewhere(m: Machine, instance: Value, cls: Value, name: str) -> Value | None:
    """An attribute that a method which was not followed gives a newly built object."""
    for base in classes.lineage(m, cls):
        for method_name, method_block in base.block.methods.items() if base.block else ():
            is_setter = name in method_block.built_attributes
            method = classes.method_of(m, base, method_name) if is_setter else None
            code = functions.definition(m, method) if method else None
            if method is None or code is None or method.scope is None or code in m.stack:
                continue
            frame = Frame(method.scope.module, code, method.scope, receiver=instance, owner_class=method.cls)
            for param in code.params:
                names.cell_in(frame, param.name).value = instance if param.name == "self" else None
            with m.earlier(frame, instance.born):
                options = [m.evaluate(each) for each in _assigned_values(code).get(f"self.{name}", [])]
                value = either(m, options[:3]) if options else None
            if value and value.kind is not Kind.PLAIN and not value.source:
                # Other statements may have added to it, or frozen it.
                value.identity.is_exact = False
                value.identity.is_partly_frozen |= "requires_grad" in method_block.code
                if value.type_name[3:] in layers.CONTAINERS and not value.items:
                    value.type_name = ""
                return value
    return None


@lru_cache(16)
def _assigned_values(code: n.Function) -> dict[str | None, list[n.Expr]]:
    values: dict[str | None, list[n.Expr]] = {}
    for statement in _assignments(code.body):
        values.setdefault(n.dotted(statement.targets[0]), []).append(statement.value)
    return values


def _assignments(statements: Sequence[n.Stmt]) -> Iterator[n.Assign]:
    for statement in statements:
        if isinstance(statement, n.Assign):
            yield statement
        elif isinstance(statement, n.If):
            yield from _assignments([*statement.body, *statement.orelse])
        elif isinstance(statement, (n.Try, n.With, n.Loop)):
            yield from _assignments(statement.body)
