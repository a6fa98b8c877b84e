"""A parsed file and its scopes."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property

from torchmemlint.findings import SourceError, Span
from torchmemlint.project.parsing import InvalidSyntax, parse
from torchmemlint.project.trees import Definition, Located, dotted, import_bindings, root_name, target_names
from torchmemlint.project.uses import Uses, uses_of
from torchmemlint.project.work import reachable

MAX_CHARACTERS = 10_000_000
_BRIEF = 60
_APPENDS = frozenset({"append", "appendleft", "extend"})


class Scope:
    """A module's top level, a class body or a function."""

    def __init__(self, node: ast.Module | Definition, module: Module, parent: Scope | None) -> None:
        self.node = node
        self.module = module
        self.parent = parent
        self.name: str = getattr(node, "name", "")
        self.is_class = isinstance(node, ast.ClassDef)
        self.is_method = parent is not None and parent.is_class and not self.is_class

    @cached_property
    def uses(self) -> Uses:
        return uses_of([self.node.body] if isinstance(self.node, ast.Lambda) else self.node.body)

    @cached_property
    def children(self) -> list[Scope]:
        return [self.module.scope_of(child, self) for child in self.uses.children]

    @cached_property
    def parameters(self) -> list[ast.arg]:
        if isinstance(self.node, ast.Module | ast.ClassDef):
            return []
        given = self.node.args
        optional = [each for each in (given.vararg, given.kwarg) if each]
        return [*given.posonlyargs, *given.args, *given.kwonlyargs, *optional]

    @cached_property
    def locals(self) -> set[str]:
        return (self.uses.bound | {each.arg for each in self.parameters}) - self.uses.outer

    @cached_property
    def captured(self) -> set[str]:
        """The names that the functions inside it read, and do not bind."""
        inner = (each for each in self.descendants() if each is not self)
        return {name for each in inner for name in each.uses.names - each.locals}

    @cached_property
    def setters(self) -> dict[str, Scope]:
        """The methods that assigning a property calls."""
        return {each.name: each for each in self.children if "setter" in each.decorators}

    @cached_property
    def free_names(self) -> set[str]:
        """The names that it, or a function inside it, takes from around it."""
        return (self.uses.names | self.uses.outer | self.captured) - self.locals

    @cached_property
    def bindings(self) -> dict[str, list[ast.stmt]]:
        """For each name, the simple statements outside loops that bind it or call one of its methods."""
        found: dict[str, list[ast.stmt]] = {}
        for statement in _straight_statements([] if isinstance(self.node, ast.Lambda) else self.node.body):
            for name in _names_set_up_by(statement):
                found.setdefault(name, []).append(statement)
        return found

    @cached_property
    def imported(self) -> dict[str, tuple[ast.Import | ast.ImportFrom, ast.alias]]:
        """Of two imports of a name the first counts, as the second is usually a fallback."""
        ordered = sorted(self.uses.imports, key=lambda node: -node.lineno)
        return {name: (node, alias) for node in ordered for name, alias in import_bindings(node).items()}

    @cached_property
    def star_imports(self) -> list[ast.ImportFrom]:
        return [
            node
            for node in self.uses.imports
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*"
        ]

    @cached_property
    def is_abstract(self) -> bool:
        """Its body leaves the work to an override."""
        if "abstractmethod" in self.decorators:
            return True
        match getattr(self.node, "body", None):
            case [ast.Raise()] | [_, ast.Raise()]:
                return "NotImplementedError" in self.uses.names
            case [ast.Expr(last)] | [ast.Expr(ast.Constant()), ast.Expr(last)]:
                return isinstance(last, ast.Constant) and last.value is ...
        return False

    @cached_property
    def trains(self) -> bool:
        """It calls `backward`, or mentions a method of its class that does."""
        found = [self]
        for scope in found:
            siblings = self.parent.children if self.parent and self.is_method else []
            found += [each for each in siblings if each.name in scope.uses.attributes and each not in found]
        return any("backward" in each.uses.called for each in found)

    @cached_property
    def helpers(self) -> list[Scope]:
        """The functions of its class and of its file that it may call."""
        beside = (*(self.parent.children if self.parent else ()), *self.module.top.children)
        return [each for each in beside if each.name in self.uses.called and not each.is_class]

    def with_helpers(self) -> Iterator[Scope]:
        return reachable([self], lambda each: each.helpers)

    @cached_property
    def adds_to_outside(self) -> bool:
        """It appends to what is none of its own variables, or is reached from its first argument."""
        if self.uses.called.isdisjoint(_APPENDS):
            return False
        own = self.locals - {each.arg for each in self.parameters[:1]}
        methods = (call.func for call in self.uses.calls if isinstance(call.func, ast.Attribute))
        return any(each.attr in _APPENDS and root_name(each) not in own for each in methods)

    @cached_property
    def attribute_calls(self) -> set[tuple[str, str]]:
        """`(a, b)` for each call of the form `something.a.b(...)`, here or in the scopes inside."""
        return {
            (call.func.value.attr, call.func.attr)
            for scope in self.descendants()
            for call in scope.uses.calls
            if isinstance(call.func, ast.Attribute) and isinstance(call.func.value, ast.Attribute)
        }

    @cached_property
    def called(self) -> set[str]:
        """The last names of what it calls: as they are written, and as they were before `import ... as`."""
        called, imported = self.uses.called, self.module.top.imported
        renamed = {imported[name][1].name for name in called & imported.keys()}
        return called if renamed <= called else called | renamed

    @cached_property
    def calls_within(self) -> set[str]:
        """The last names of what it calls, and of what the scopes inside it call."""
        return set().union(*(scope.uses.called for scope in self.descendants()))

    @cached_property
    def decorators(self) -> set[str]:
        """The last names of its decorators."""
        nodes = getattr(self.node, "decorator_list", [])
        return {dotted(getattr(node, "func", node)).rpartition(".")[2] for node in nodes}

    def is_constant(self, name: str) -> bool:
        """The variable is its own, and is bound once, to a literal."""
        match self.bindings.get(name):
            case [ast.Assign(value=ast.Constant())] if all(each.arg != name for each in self.parameters):
                names = (
                    each for each in ast.walk(self.node) if isinstance(each, ast.Name) and each.id == name
                )
                return sum(isinstance(each.ctx, ast.Store) for each in names) == 1
        return False

    @property
    def code(self) -> str:
        first, last = getattr(self.node, "lineno", 1), getattr(self.node, "end_lineno", None)
        return "\n".join(self.module.lines[first - 1 : last])

    def descendants(self) -> Iterator[Scope]:
        yield self
        for child in self.children:
            yield from child.descendants()


def _straight_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        if isinstance(statement, ast.If | ast.With | ast.Try):
            yield from _straight_statements([*statement.body, *getattr(statement, "orelse", [])])
        else:
            yield statement


def _names_set_up_by(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.Import() | ast.ImportFrom():
            return list(import_bindings(statement))
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [statement.name]
        case ast.Assign():
            return [name for target in statement.targets for name in target_names(target)]
        case ast.AnnAssign(value=ast.expr()):
            return list(target_names(statement.target))
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name() | ast.Call()))):
            return [root_name(statement.value)]
    return []


class Module:
    """Raises SourceError for text that cannot be checked."""

    def __init__(self, path: str, text: str, tree: ast.Module | None = None) -> None:
        if len(text) > MAX_CHARACTERS:
            raise SourceError(f"too large to check: more than {MAX_CHARACTERS:,} characters")
        self.path = path
        self.text = text
        try:
            self.tree = tree or parse(text)
        except InvalidSyntax as error:
            raise SourceError(error.message, error.line, error.column) from None
        self.top = Scope(self.tree, self, None)
        self._scopes: dict[ast.AST, Scope] = {}
        self._bodies: dict[ast.AST, Uses] = {}

    def discard(self) -> None:
        """Break its cycles, so that the tree is freed now and not at the next full collection."""
        for each in (self.top, *self._scopes.values(), self):
            vars(each).clear()

    def uses_in(self, node: ast.AST) -> Uses:
        """What a statement or an expression mentions. A loop is among its own loops."""
        if node not in self._bodies:
            self._bodies[node] = uses_of([node]) if not isinstance(node, Definition) else Uses()
        return self._bodies[node]

    def scope_of(self, node: Definition, parent: Scope) -> Scope:
        if node not in self._scopes:
            self._scopes[node] = Scope(node, self, parent)
        return self._scopes[node]

    @cached_property
    def scopes(self) -> list[Scope]:
        return list(self.top.descendants())

    @cached_property
    def packages(self) -> set[str]:
        """The top-level names of what it imports absolutely, outside functions."""
        names = [
            name
            for node in self.top.uses.imports
            for name in ([a.name for a in node.names] if isinstance(node, ast.Import) else [node.module])
            if name and not getattr(node, "level", 0)
        ]
        return {name.partition(".")[0] for name in names}

    @cached_property
    def rebound_attributes(self) -> set[str]:
        """The attributes that are assigned outside constructors."""
        return set().union(*(s.uses.stored_attributes for s in self.scopes if s.name != "__init__"))

    @cached_property
    def called(self) -> set[str]:
        return self.top.calls_within

    @cached_property
    def outer_names(self) -> set[str]:
        """The names that some function declares `global` or `nonlocal`."""
        return set().union(*(scope.uses.outer for scope in self.scopes))

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def span(self, node: Located) -> Span:
        """For a compound statement, the span of its header."""
        line, offset = node.end_lineno or node.lineno, node.end_col_offset or 0
        if isinstance(node, ast.stmt) and (body := getattr(node, "body", None)):
            return Span(node.lineno, self._column(node.lineno, node.col_offset), *self._colon(node, body[0]))
        return Span(node.lineno, self._column(node.lineno, node.col_offset), line, self._column(line, offset))

    def source(self, node: Located) -> str:
        return self.text_in(self.span(node))

    def text_in(self, span: Span) -> str:
        rows = self.lines[span.line - 1 : span.end_line]
        rows[-1] = rows[-1][: span.end_column - 1]
        return "\n".join(rows)[span.column - 1 :]

    def brief(self, node: Located) -> str:
        """Its source on one line, cut short if it is long."""
        text = " ".join(self.source(node).split())
        return text if len(text) <= _BRIEF else f"{text[: _BRIEF - 3]}..."

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        blocks = (
            getattr(node, name, None)
            for node in ast.walk(self.tree)
            for name in ("body", "orelse", "finalbody")
        )
        return next(block for block in blocks if isinstance(block, list) and statement in block)

    def binds_torch(self, scope: Scope) -> bool:
        """Whether the name `torch` surely means the package there."""
        each: Scope | None = scope
        while each and "torch" not in each.locals:
            each = each.parent
        statement, alias = each.imported.get("torch", (None, None)) if each else (None, None)
        is_package = (
            isinstance(statement, ast.Import)
            and alias is not None
            and alias.name.partition(".")[0] == "torch"
        )
        return is_package and each is not None and statement in getattr(each.node, "body", ())

    def _column(self, line: int, offset: int) -> int:
        """`ast` counts bytes, and findings count code points."""
        return len(self.lines[line - 1].encode()[:offset].decode(errors="ignore")) + 1

    def _colon(self, header: ast.stmt, first: ast.stmt) -> tuple[int, int]:
        """The place after the colon that ends a header."""
        ends = [
            (part.end_lineno or 0, part.end_col_offset or 0)
            for name, value in ast.iter_fields(header)
            if name not in ("body", "orelse", "handlers", "finalbody")
            for child in (value if isinstance(value, list) else [value])
            if isinstance(child, ast.AST)
            for part in ast.walk(child)
            if isinstance(part, ast.expr | ast.arg)
        ]
        start, offset = max([(header.lineno, header.col_offset), *ends])
        column = self._column(start, offset)
        for line in range(start, first.lineno + 1):
            code = self.lines[line - 1][column - 1 :].partition("#")[0]
            if ":" in code:
                return line, column + code.index(":") + 1
            column = 1
        return start, self._column(start, offset)
