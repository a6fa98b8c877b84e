"""Scopes and imports. Another module's names are bound when they are first asked for."""

from __future__ import annotations

import builtins
import os
import re
from collections.abc import Iterator, Sequence

from torchmemlint.flow.joins import either
from torchmemlint.flow.machine import Machine
from torchmemlint.flow.python_module import Module
from torchmemlint.flow.sites import Frame
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.values import Cell, Value
from torchmemlint.knowledge import layers, tensor_ops
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax.outline import Block

_MAX_PENDING_LOOKUPS = 24
# Other spellings of the same thing.
_SYNONYMS = re.compile(
    r"^torch\.nn\.modules(\.[a-z_]+)*(?=\.[A-Z])|^torch\.autograd\.(grad_mode|variable)(?=\.)"
)


def load(m: Machine, node: n.Name) -> Value:
    frame, name = m.context.frame, node.id
    while frame.function:
        if cell := frame.cells.get(name):
            return m.read(cell) or m.unknown(name)
        if name in frame.function.assigned and name not in frame.outer_names:
            return m.read(cell_in(frame, name)) or m.unknown(name)
        if frame.enclosing is None:
            break
        frame = frame.enclosing
    if found := global_value(m, frame.module, name):
        return found
    if hasattr(builtins, name):
        return m.library(f"builtins.{name}")
    # Code as people paste it: whatever this is, it is the same thing at each mention.
    cell = cell_in(m.scope_of(m.frame.module), name)
    cell.value = m.unknown(name, born=0)
    return m.read(cell) or cell.value


def cell_in(frame: Frame, name: str) -> Cell:
    if name not in frame.cells:
        frame.cells[name] = Cell(name, frame)
    return frame.cells[name]


def variable(m: Machine, name: str) -> Cell:
    """The cell that an assignment to `name` writes."""
    frame = m.context.frame
    if name in frame.outer_names:
        while frame.enclosing and frame.function:
            frame = frame.enclosing
            if name in frame.cells:
                break
        else:
            global_value(m, frame.module, name)
    return cell_in(frame, name)


def global_value(m: Machine, module: Module, name: str) -> Value | None:
    scope = m.scope_of(module)
    if (known := scope.cells.get(name)) and (found := m.read(known)):
        return found
    if name not in module.binders and not module.star_imports:
        return None
    if (module, name) in m.unresolved or m.pending_lookups >= _MAX_PENDING_LOOKUPS:
        return None
    m.unresolved.add((module, name))
    m.pending_lookups += 1
    with m.earlier(scope):
        value = _bind_global(m, module, name)
    m.pending_lookups -= 1
    if value is None:
        return None
    cell = cell_in(scope, name)
    cell.value, cell.written = value, 0
    return m.read(cell)


def _bind_global(m: Machine, module: Module, name: str) -> Value | None:
    options: list[Value] = []
    is_running = m.runs_script and module is m.project.main
    for block in module.binders.get(name, []):
        if is_running and block.kind == "other" and block not in module.tables:
            continue
        if block.name:
            options = [define(m, block)]
        else:
            for statement in _bindings(m.lowered(block), name):
                m.statement = m.node = statement
                m.run([statement])
                if bound := cell_in(m.frame, name).value:
                    options.append(bound)
    if not options:
        return _from_star_imports(m, module, name)
    value = either(m, options[-3:])
    if value.kind is Kind.MODULE and module.script_words & {"requires_grad", "requires_grad_"}:
        value.identity.is_partly_frozen = True
    return value


def _bindings(statements: Sequence[n.Stmt], name: str) -> Iterator[n.Stmt]:
    for statement in statements:
        if (
            (isinstance(statement, n.Import) and statement.name == name)
            or (isinstance(statement, n.Define) and statement.block.name == name)
            or (isinstance(statement, n.Assign) and any(name in n.bound_names(t) for t in statement.targets))
        ):
            yield statement
        elif isinstance(statement, n.If):
            yield from _bindings([*statement.body, *statement.orelse], name)
        elif isinstance(statement, (n.Try, n.With)):
            yield from _bindings(statement.body, name)


def _from_star_imports(m: Machine, module: Module, name: str) -> Value | None:
    for block in reversed(module.star_imports):
        for statement in m.lowered(block):
            if isinstance(statement, n.Import) and statement.member == "*":
                if origin := m.project.find(module, statement.module, statement.level):
                    if found := global_value(m, origin, name):
                        return found
                elif _is_exported(statement.module, name):
                    return m.library(f"{statement.module}.{name}")
    return None


def _is_exported(library: str, name: str) -> bool:
    if library == "torch.nn":
        return name in layers.WEIGHTED | layers.CONTAINERS or name == "Module" or name.endswith("Loss")
    if library in ("torch", "torch.nn.functional") and not hasattr(builtins, name):
        known = ("nn", "optim", "no_grad", "inference_mode", *tensor_ops.FACTORIES, *tensor_ops.LEGACY_TYPES)
        return name in tensor_ops.OPERATIONS or name in known
    return False


def define(m: Machine, block: Block) -> Value:
    value = Value(Kind.FUNCTION if block.kind == "def" else Kind.CLASS, Op.INPUT, m.here())
    value.block, value.scope, value.name = block, m.frame, block.name
    return value


def imported(m: Machine, statement: n.Import) -> Value:
    module = m.project.find(m.frame.module, statement.module, statement.level)
    if statement.level and statement.member:
        inner = f"{statement.module}.{statement.member}".lstrip(".")
        found = module and module is not m.frame.module and global_value(m, module, statement.member)
        if not found and (submodule := m.project.find(m.frame.module, inner, statement.level)):
            found = namespace(m, submodule)
        return found or m.unknown(statement.member)
    whole = namespace(m, module) if module else m.library(statement.module)
    return member_of(m, whole, statement.member) if statement.member else whole


def namespace(m: Machine, module: Module) -> Value:
    value = Value(Kind.NAMESPACE, Op.INPUT, m.here())
    value.scope = m.scope_of(module)
    return value


def member_of(m: Machine, whole: Value, name: str) -> Value:
    """An attribute of a library or of one of the project's modules."""
    if whole.scope:
        module = whole.scope.module
        if found := global_value(m, module, name):
            return found
        is_package = os.path.basename(module.path) == "__init__.py"
        return within_package(m, whole.scope, name) if is_package else m.unknown(name)
    dotted = f"{whole.path}.{name}"
    if dotted.startswith(("torch.nn.modules", "torch.autograd")):
        return m.library(_SYNONYMS.sub(lambda match: ".".join(match[0].split(".")[:2]), dotted))
    # A folder with no __init__.py looks like a library until one of its files is named.
    submodule = (
        None
        if dotted.startswith(("torch.", "builtins.", "numpy."))
        else m.project.find(m.frame.module, dotted)
    )
    return namespace(m, submodule) if submodule else m.library(dotted)


def within_package(m: Machine, package: Frame, dotted: str) -> Value:
    if submodule := m.project.find(package.module, dotted, 1):
        return namespace(m, submodule)
    # It may be a folder with no __init__.py.
    folder = m.unknown(dotted)
    folder.scope = package
    return folder
