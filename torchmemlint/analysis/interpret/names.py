"""Variables, globals and imports."""

from __future__ import annotations

import ast
import builtins

from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.values.base import ALWAYS, Cell, Frame, Over, Role, Value
from torchmemlint.analysis.values.data import Arguments, Const, Input, leaves
from torchmemlint.analysis.values.objects import Class, Container, External, Named, Namespace, Network, Stream
from torchmemlint.knowledge import conventions
from torchmemlint.knowledge.libraries import TORCH_PACKAGES
from torchmemlint.knowledge.python import DATA_PACKAGES
from torchmemlint.project.modules import Module

_BUILTINS = frozenset(vars(builtins))
# These do not bind an imported name to anything else.
_LEAVES_AN_IMPORT = ast.Import | ast.ImportFrom | ast.Expr


def load(m: Machine, name: str, node: ast.AST) -> Value:
    context = m.context
    frame = context.frame
    cell = frame.cells.get(name)
    if cell and cell.value and cell.written >= (context.loop.start if context.loop else ALWAYS):
        return m.refine(cell.value)
    frame = _frame_of(m, name)
    return lookup(m, frame, name, node) or _unbound(m, frame, name, node)


def lookup(m: Machine, frame: Frame, name: str, node: ast.AST) -> Value | None:
    """The value of a name that `frame` itself binds or imports."""
    cell = frame.cells.get(name) or _work_out(m, frame, name)
    if cell is None or cell.value is None:
        return _imported(m, frame, name, node)
    loop = m.context.loop
    if loop is None or cell.written >= loop.start:
        return m.refine(cell.value)
    if isinstance(cell.value, Named) and cell.written < 0 and not frame.closure:
        # An import or a definition is the same in every round.
        return cell.value
    module = frame.scope.module
    is_shared = name in module.outer_names or frame.sent is not None
    if frame.scope.is_class or (frame.scope.parent is None and module is not m.project.main):
        is_shared |= name in module.rebound_attributes or name in m.frame.scope.module.rebound_attributes
    return m.read(cell, lambda loop: is_shared or (loop.frame is frame and name in loop.binds))


def store(m: Machine, name: str, value: Value | None, node: ast.AST) -> None:
    frame = m.context.frame
    if name in frame.scope.uses.outer:
        frame = _frame_of(m, name)
    if name not in frame.cells:
        frame.cells[name] = Cell(frame, name, None, frame.start)
    if value is not None:
        hint(name, value)
    m.write(frame.cells[name], value, node)


def delete(m: Machine, cell: Cell | None, node: ast.AST) -> None:
    if cell and cell.value:
        m.note("del", node, Arguments(), cell.value)
        m.write(cell, None, node)


def store_in(m: Machine, owner: Class | Namespace, name: str, value: Value, node: ast.AST) -> None:
    """Assign an attribute of a class, or a global of another file."""
    frame = owner.body if isinstance(owner, Class) else None
    if isinstance(owner, Namespace) and (
        module := m.project.imported(owner.name, owner.level, owner.importer)
    ):
        frame = m.globals_of(module)
    if frame is None or name not in frame.scope.locals or not lookup(m, frame, name, node):
        m.escape(value, node)
    else:
        m.write(frame.cells[name], value, node)


def hint(name: str, value: Value) -> None:
    """A name may suggest a loader, unless the value is known to be something else."""
    if (
        conventions.LOADER.means(name)
        and not value.has_role(Role.LOADER)
        and any(map(_may_be_a_loader, leaves(value)))
    ):
        value.take_role(Role.LOADER)
        if not any(isinstance(each, Stream) and each.over is Over.LOADER for each in leaves(value.subject)):
            value.subject.assumption = conventions.LOADER.assumption(name)


def _may_be_a_loader(value: Value) -> bool:
    match value:
        case Container():
            has_loaders = any(isinstance(each, Stream) and each.kind == "loader" for each in value.members())
            return not (has_loaders or (value.is_exact and value.cells))
        case Stream():
            return value.kind not in ("range", "weights", "modules")
    return not (isinstance(value, Const | Named | Network) or value.is_tensor)


def _frame_of(m: Machine, name: str) -> Frame:
    frame = m.context.frame
    while frame.closure and name not in frame.scope.locals:
        frame = frame.closure
    return frame


def _work_out(m: Machine, frame: Frame, name: str) -> Cell | None:
    """Run the statements that set up one name of a module or a class."""
    statements = frame.scope.bindings.get(name) if frame.is_lazy else None
    if not statements:
        return None
    cell = frame.cells[name] = Cell(frame, name, None, ALWAYS)
    if name in frame.scope.imported:
        statements = [each for each in statements if not isinstance(each, _LEAVES_AN_IMPORT)]
    if statements:
        with m.aside(frame):
            m.run(statements)
    return cell


def _remember(frame: Frame, name: str, value: Value) -> Value:
    if name not in frame.cells:
        frame.cells[name] = Cell(frame, name, None, ALWAYS)
    frame.cells[name].value = value
    return value


def _unbound(m: Machine, frame: Frame, name: str, node: ast.AST) -> Value:
    if name == "__name__":
        return Const("__main__")
    if name in _BUILTINS and frame.closure is None:
        return _remember(frame, name, External(f"builtins.{name}"))
    if name in conventions.USUAL_IMPORTS and name not in frame.scope.locals:
        return _remember(frame, name, External(conventions.USUAL_IMPORTS[name]))
    with m.aside(frame):
        value = Input(m.here(node), name)
    if frame.caller and name in frame.scope.locals:
        # An earlier round of one of this call's loops has bound it.
        value.born = frame.start
    hint(name, value)
    _remember(frame, name, value)
    return lookup(m, frame, name, node) or value


def _imported(m: Machine, frame: Frame, name: str, node: ast.AST) -> Value | None:
    scope = frame.scope
    if name not in scope.imported:
        return _from_stars(m, frame, name, node)
    statement, alias = scope.imported[name]
    # Stands in while modules that import each other are resolved.
    _remember(frame, name, External(name))
    if isinstance(statement, ast.Import):
        return _remember(frame, name, _package(m, alias.name if alias.asname else name, 0, scope.module))
    package = _package(m, statement.module or "", statement.level, scope.module)
    return _remember(frame, name, m.attribute(package, alias.name, node))


def _from_stars(m: Machine, frame: Frame, name: str, node: ast.AST) -> Value | None:
    frames = [frame]
    for each in frames if name not in _BUILTINS else ():
        for statement in each.scope.star_imports:
            module = m.project.imported(statement.module or "", statement.level, each.scope.module)
            if module is None or (other := m.globals_of(module)) in frames:
                continue
            if name in module.top.locals and (value := lookup(m, other, name, node)):
                return _remember(frame, name, value)
            frames.append(other)
    return None


def _package(m: Machine, name: str, level: int, importer: Module) -> Value:
    top = name.partition(".")[0]
    if not level and top in TORCH_PACKAGES:
        return External(name)
    if level or (top not in DATA_PACKAGES or m.project.imported(name, 0, importer)):
        return Namespace(name, level, importer)
    return External(name)


def member_of_namespace(m: Machine, package: Namespace, name: str, node: ast.AST) -> Value:
    module = m.project.imported(package.name, package.level, package.importer)
    inner = Namespace(f"{package.name}.{name}".strip("."), package.level, package.importer)
    is_submodule = m.project.has_module(inner.name, inner.level, inner.importer)
    if module is not None:
        frame = m.globals_of(module)
        statement, _ = module.top.imported.get(name, (None, None))
        # `from . import name` in a package's own `__init__` means the submodule.
        is_own = is_submodule and not (isinstance(statement, ast.ImportFrom) and statement.module)
        if not is_own and (value := lookup(m, frame, name, node)):
            return value
    if is_submodule:
        return inner
    return External(inner.name if module is None and not package.level else f"?.{name}")
