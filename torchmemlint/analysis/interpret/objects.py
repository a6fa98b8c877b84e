"""Classes of the project, their instances and their attributes."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping

from torchmemlint.analysis.interpret import functions, heap, names, tensors
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.values.base import Cell, Frame, Link, Role, Value
from torchmemlint.analysis.values.data import (
    Arguments,
    Const,
    Input,
    Member,
    Unknown,
    constant,
    integer,
    leaves,
)
from torchmemlint.analysis.values.objects import (
    Ancestry,
    Class,
    Container,
    External,
    Function,
    Instance,
    Network,
    RecordType,
    Super,
)
from torchmemlint.knowledge import python
from torchmemlint.knowledge.libraries import HOOK_NAMES, is_module_base
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.project.modules import Scope
from torchmemlint.project.work import COPIES_IN_A_UNIT, spend

_STORAGE = ("storage",)


def ancestry(m: Machine, cls: Class) -> Ancestry:
    if cls.ancestry is not None:
        return cls.ancestry
    found = cls.ancestry = Ancestry([cls])
    assert isinstance(cls.scope.node, ast.ClassDef)
    for node in cls.scope.node.bases:
        with m.aside(cls.closure):
            base = leaves(m.evaluate(node.value if isinstance(node, ast.Subscript) else node))[0]
        if isinstance(base, Class) and base is not cls:
            inherited = ancestry(m, base)
            spend(len(inherited.classes) // COPIES_IN_A_UNIT)
            later = set(inherited.classes[1:]) - {cls}
            earlier = [each for each in found.classes if each not in later]
            found.classes = list(dict.fromkeys([*earlier, *inherited.classes]))
            found.external = list(dict.fromkeys([*found.external, *inherited.external]))
        elif not (isinstance(base, External) and base.path in python.EMPTY_BASES):
            found.external.append(base.path if isinstance(base, External) else "")
    has_forward = any("forward" in each.scope.locals for each in found.classes)
    found.is_network = any(
        is_module_base(path) or (has_forward and not path.endswith("Function")) for path in found.external
    )
    return found


def find(m: Machine, cls: Class, name: str, node: ast.AST, after: Scope | None = None) -> Value | None:
    classes = ancestry(m, cls).classes
    spend(len(classes))
    scopes = [each.scope for each in classes]
    for each in classes[scopes.index(after) + 1 :] if after in scopes else classes:
        if name in each.scope.locals and (value := names.lookup(m, each.body, name, node)):
            return value
    return None


def bound(m: Machine, value: Value, owner: Value, node: ast.AST) -> Value:
    """A class's attribute, as `owner` gives it."""
    if not isinstance(value, Function) or value.receiver or "staticmethod" in value.scope.decorators:
        return value
    decorators = value.scope.decorators
    if "classmethod" in decorators:
        return Function(value.scope, value.closure, getattr(owner, "cls", None) or owner)
    if isinstance(owner, Class):
        return value
    method = Function(value.scope, value.closure, owner)
    if decorators & {"property", "cached_property"}:
        return m.call(method, Arguments(), node)
    return method


def instantiate(m: Machine, cls: Class, arguments: Arguments, node: ast.AST) -> Value:
    known = ancestry(m, cls)
    if "torch.Tensor" in known.external and (data := arguments.get(0)):
        return tensors.derive(m, "as_subclass", Effect.VIEWS, [data], node)
    constructor = find(m, cls, "__init__", node)
    if constructor is None and (fields := fields_of(known)):
        return _record(m, cls, fields, arguments, node)
    if constructor is None and _is_just_a_dict(known):
        return m.call(External("builtins.dict"), arguments, node)
    given = tuple(each for each in arguments.values() if type(each) is not Const)
    instance = Network(m.here(node), cls) if known.is_network else Instance(m.here(node), cls)
    if isinstance(instance, Network):
        m.note("build", node, arguments, instance)
    # Until its base class's constructor has run, it may hold anything that it is given.
    if base := _container_base(instance):
        first = [Unknown(m.here(node), given, Link.MAYBE)] if given else []
        _set_storage(m, instance, heap.some_of(m, python.BASES[base], first, node), node)
    if not isinstance(constructor, Function):
        construct_base(m, instance, arguments, node)
        instance.parents = given
        if any(map(python.is_exception, known.external)):
            heap.store_at(m, instance, "args", heap.sequence(m, "tuple", given, node), node)
        return instance
    method = Function(constructor.scope, constructor.closure, instance)
    _construct(m, instance, lambda: m.call(method, arguments, node), arguments)
    return instance


def _is_just_a_dict(known: Ancestry) -> bool:
    members = {name for each in known.classes for name in each.scope.locals}
    methods = (method.name for each in known.classes for method in each.scope.children)
    if members & {"__setitem__", "__getattr__", "__missing__"} or not all(
        name.startswith("__") for name in methods
    ):
        return False
    return any(path in python.MAPPINGS for path in known.external)


def with_methods(m: Machine, methods: Mapping[str, Value], node: ast.AST) -> Instance:
    """An object of a library, of which only these methods are known."""
    instance = Instance(m.here(node), None)
    for name, method in methods.items():
        heap.cell_of(instance, name).value = method
        instance.put(method)
    return instance


def _construct(m: Machine, instance: Instance, run: Callable[[], object], arguments: Arguments) -> None:
    """Outside loops, a module or another file's object is constructed only when a member is wanted."""
    assert instance.cls
    is_large = any((integer(each) or 0) >= m.large_size for each in arguments.values())
    is_in_a_loop = m.context.loop is not None and m.clock >= 0
    is_own = instance.cls.scope.module is m.project.main and not isinstance(instance, Network)
    if is_large or is_in_a_loop or is_own or _may_add_hooks(instance.cls, arguments):
        run()
    else:
        instance.parents = tuple(each for each in arguments.values() if type(each) is not Const)
        instance.construct = run


def _may_add_hooks(cls: Class, arguments: Arguments) -> bool:
    """They would run at the module's next call, before any member is wanted."""
    homes = (home for each in arguments.values() for home in each.homes())
    return "register_forward_hook" in cls.scope.module.called and any(type(each) is Network for each in homes)


def _container_base(instance: Instance) -> str | None:
    return next((path for path in instance.ancestry.external if path in python.BASES), None)


def construct_base(m: Machine, instance: Instance, arguments: Arguments, node: ast.AST) -> None:
    """`super().__init__(...)`, if that makes a container."""
    base = _container_base(instance)
    if base and isinstance(storage := m.call(External(base), arguments, node), Container):
        storage.is_exact = False
        if base in python.WRAPPING_BASES:
            heap.store_at(m, instance, "data", storage, node)
        _set_storage(m, instance, storage, node)


def _set_storage(m: Machine, instance: Instance, storage: Container, node: ast.AST) -> None:
    instance.storage = storage
    heap.store_at(m, instance, _STORAGE, storage, node)


def _setter(instance: Instance, name: str) -> Function | None:
    for cls in instance.ancestry.classes:
        scope = cls.scope.setters.get(name)
        if scope:
            return Function(scope, cls.closure, instance)
    return None


def fields_of(known: Ancestry) -> dict[str, ast.expr | None]:
    return {
        statement.target.id: statement.value
        for cls in known.classes[::-1]
        for statement in getattr(cls.scope.node, "body", ())
        if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name)
    }


def _record(
    m: Machine, cls: Class, fields: dict[str, ast.expr | None], arguments: Arguments, node: ast.AST
) -> Value:
    """A dataclass or a named tuple."""
    if "typing.NamedTuple" in ancestry(m, cls).external:
        return named_tuple(m, RecordType(tuple(fields), cls), arguments, node)
    spread = arguments.starred or arguments.double_starred
    instance = Instance(m.here(node), cls, tuple(filter(None, (arguments.starred, arguments.double_starred))))
    given = {**dict(zip(fields, arguments.positional, strict=False)), **arguments.keywords}
    for name, default in fields.items():
        factories = [k.value for k in getattr(default, "keywords", ()) if k.arg == "default_factory"]
        if name not in given and factories:
            with m.aside(cls.body):
                factory = m.evaluate(factories[0])
            given[name] = m.call(factory, Arguments(), node)
        elif name not in given and spread:
            given[name] = functions.spread_to(m, spread, name, node)
    for name, value in given.items():
        set_attribute(m, instance, name, value, node)
    if after := find(m, cls, "__post_init__", node):
        method = bound(m, after, instance, node)
        _construct(m, instance, lambda: m.call(method, Arguments(), node), arguments)
    return instance


def named_tuple(m: Machine, kind: RecordType, arguments: Arguments, node: ast.AST) -> Container:
    spread = arguments.starred or arguments.double_starred
    values = []
    for position, name in enumerate(kind.fields):
        value = arguments.get(position, name) or spread
        if value is None and kind.cls:
            value = find(m, kind.cls, name, node)
        values.append(value or Const(None))
    record = heap.sequence(m, "tuple", values, node)
    record.fields, record.cls = kind.fields, kind.cls
    return record


def known_attribute(m: Machine, instance: Instance, name: str, node: ast.AST) -> Value | None:
    """None if neither the instance nor its classes are known to have it."""
    m.finish_construction(instance)
    cell = instance.cells.get(name)
    if cell is None or cell.value is None:
        inherited = instance.cls and find(m, instance.cls, name, node)
        if isinstance(inherited, Function) and "cached_property" in inherited.scope.decorators:
            getter = Function(inherited.scope, inherited.closure, instance)
            inherited = heap.made_on_first_use(m, instance, getter, node)
        elif isinstance(inherited, Function):
            return bound(m, inherited, instance, node)
        if inherited is None and instance.is_entry:
            _prepare(m, instance, name, node)
        if inherited is not None:
            instance.cells[name] = Cell(instance, name, inherited, instance.born)
        cell = instance.cells.get(name)
    elif instance.is_entry and type(cell.value) is Const and cell.value.value is None and cell.written < 0:
        _prepare(m, instance, name, node)
        if type(cell.value) is Const:
            # A subclass or the user fills it in.
            with m.aside(instance.site.frame):
                cell.value = m.join([cell.value, Member(m.here(node), instance, name)], node)
    if cell is None or cell.value is None:
        return None
    is_open = instance.is_replaced or "setattr" in m.frame.scope.uses.called
    is_replaced = is_open and not _is_a_setting(cell.value)
    value = m.read(cell, lambda loop: cell.is_buffer or is_replaced or is_rebound(m, instance, name))
    assert value
    return heap.fetched(m, instance, [value], node) if instance.fetched_from else value


def _is_a_setting(value: Value) -> bool:
    """A flag, a name or a row of names."""
    members = value.members() if isinstance(value, Container) and value.is_exact else [value]
    return bool(members) and all(isinstance(constant(each), bool | str) for each in members)


def is_rebound(m: Machine, owner: Value, name: str) -> bool:
    if "setattr" in m.frame.scope.uses.called and name not in owner.cells:
        return True
    cls = getattr(owner, "cls", None)
    return name in m.frame.scope.module.rebound_attributes or bool(
        cls and name in cls.scope.module.rebound_attributes
    )


def _prepare(m: Machine, instance: Instance, name: str, node: ast.AST) -> None:
    """Run the method that sets `name` up, as the class's users must have."""
    running = {site.frame.scope for site in m.here(node).stack()}
    for cls in instance.ancestry.classes:
        for scope in cls.scope.children:
            uses = scope.uses
            is_done = scope in instance.prepared_by or scope.name == "__init__"
            if is_done or name not in uses.stored_attributes:
                continue
            is_a_step = scope.name in HOOK_NAMES or scope.trains or (uses.updates and name in uses.attributes)
            if scope not in running and not is_a_step:
                instance.prepared_by.add(scope)
                with m.aside(cls.closure):
                    call_openly(m, Function(scope, cls.closure, instance))
                return


def _intercept(m: Machine, owner: Value, hook: str, given: list[Value], node: ast.AST) -> Value | None:
    """Run `__getattr__` or `__setattr__`. A base class that is not in sight may get round them."""
    if type(owner) is not Instance or not owner.cls or owner.is_entry:
        return None
    m.finish_construction(owner)
    if not all(path in python.BASES for path in owner.ancestry.external):
        return None
    match find(m, owner.cls, hook, node):
        case Function(scope=scope, closure=closure):
            return functions.call(m, Function(scope, closure, owner), Arguments(given), node)
        case External() as method:
            return m.call(method, Arguments([owner, *given]), node)
    return None


def missing_attribute(m: Machine, owner: Instance, name: str, node: ast.AST) -> Value | None:
    """What `__getattr__` gives. Any entry of a dict would say less than the attribute's name does."""
    if name == "__dict__" or (owner.storage and name not in owner.storage.cells):
        return None
    return _intercept(m, owner, "__getattr__", [Const(name)], node)


def set_attribute(m: Machine, owner: Value, name: str, value: Value, node: ast.AST) -> None:
    names.hint(name, value)
    if not _intercept(m, owner.subject, "__setattr__", [Const(name), value], node):
        store_attribute(m, owner, name, value, node)


def store_attribute(m: Machine, owner: Value, name: str, value: Value, node: ast.AST) -> None:
    """`object.__setattr__`."""
    home = owner.subject
    if isinstance(home, Instance):
        m.finish_construction(home)
        if (setter := _setter(home, name)) and functions.can_follow(m, setter.scope):
            m.call(setter, Arguments([value]), node)
            return
        if name not in home.cells and home.cls:
            default = find(m, home.cls, name, node)
            heap.cell_of(home, name).value = None if isinstance(default, Function) else default
    if value.subject.home is None and value.subject is not home and type(value) is not Const:
        value.subject.home = home
    cell = heap.cell_of(home, name)
    cell.is_buffer |= isinstance(home, Network) and value.is_tensor and m.frame.scope.name == "__init__"
    heap.store_at(m, home, name, value, node)


def delete_attribute(m: Machine, owner: Value, name: str, node: ast.AST) -> None:
    if isinstance(owner.subject, Instance):
        m.finish_construction(owner.subject)
    names.delete(m, owner.subject.cells.get(name), node)


def attributes_of(m: Machine, owner: Value, node: ast.AST) -> Value:
    """`vars(owner)`. For a plain object, it is a dict of the very same cells."""
    if type(owner) is not Instance or owner.is_entry:
        return Unknown(m.here(node), (owner,), Link.MAYBE)
    m.finish_construction(owner)
    table = heap.allocate(m, "dict", {}, node)
    table.cells, table.born = owner.cells, owner.born
    table.put(owner)
    return table


def copy(m: Machine, instance: Instance, node: ast.AST) -> Instance:
    m.finish_construction(instance)
    made = Instance(m.here(node), instance.cls)
    for name in [name for name, cell in instance.cells.items() if cell.value and isinstance(name, str)]:
        heap.store_at(m, made, name, m.attribute(instance, name, node), node)
    return made


def of_super(m: Machine, proxy: Super, name: str, node: ast.AST) -> Value | None:
    instance = proxy.parents[0]
    cls = instance.cls if isinstance(instance, Instance) else None
    found = cls and find(m, cls, name, node, after=proxy.after)
    return found and bound(m, found, instance, node)


def open_arguments(m: Machine, function: Function) -> Arguments:
    """Arguments about which nothing is known but their annotations."""
    scope = function.scope
    signature = getattr(scope.node, "args", None)
    assert isinstance(signature, ast.arguments)
    ordered = [*signature.posonlyargs, *signature.args][function.receiver is not None :]
    arguments = Arguments([_input(m, each, function.closure) for each in ordered])
    arguments.keywords = {each.arg: _input(m, each, function.closure) for each in signature.kwonlyargs}
    arguments.starred = _input(m, signature.vararg, function.closure) if signature.vararg else None
    arguments.double_starred = _input(m, signature.kwarg, function.closure) if signature.kwarg else None
    return arguments


def call_openly(m: Machine, function: Function) -> Value:
    if not functions.can_follow(m, function.scope):
        return Unknown(m.here(function.scope.node))
    frame = functions.follow(m, function, open_arguments(m, function), function.scope.node)
    return m.join([*filter(None, [frame.result]), *(value for _, value in frame.yields)], function.scope.node)


def _input(m: Machine, parameter: ast.arg, closure: Frame) -> Value:
    value = Input(m.here(parameter), parameter.arg, is_parameter=True)
    annotation = parameter.annotation
    if not isinstance(annotation, ast.Name | ast.Attribute):
        return value
    with m.aside(closure):
        kind = m.evaluate(annotation)
    path = kind.path if isinstance(kind, External) else ""
    if path.endswith(".DataLoader"):
        value.take_role(Role.LOADER)
    elif path in ("torch.Tensor", "torch.FloatTensor"):
        value.is_tensor = True
        value.take_role(Role.TENSOR)
    elif path in ("builtins.int", "builtins.str", "builtins.bool"):
        return m.plain(parameter, name=parameter.arg)
    elif path.startswith("torch.nn.") and is_module_base(path):
        value.take_role(Role.MODULE_OR_LOSS)
    elif is_module_base(path) or (isinstance(kind, Class) and ancestry(m, kind).is_network):
        value.take_role(Role.MODULE)
    elif isinstance(kind, Class) and not ancestry(m, kind).external:
        value.take_role(Role.NO_MODULE)
    return value
