"""A summary of what some code reads, writes and calls."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from torchmemlint.project.trees import Definition, import_bindings

_DEFINITIONS = frozenset({ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef})
_LOOPS = frozenset(
    {ast.For, ast.AsyncFor, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp}
)
_LEAF_FIELDS = frozenset({"ctx", "op", "ops", "type_comment", "annotation", "type_ignores", "names"})


@dataclass
class Uses:
    """What a scope's own code mentions. That of the functions inside it is in their scopes."""

    names: set[str] = field(default_factory=set)
    bound: set[str] = field(default_factory=set)
    # Declared `global` or `nonlocal`.
    outer: set[str] = field(default_factory=set)
    attributes: set[str] = field(default_factory=set)
    stored_attributes: set[str] = field(default_factory=set)
    # The last names of the functions and methods that it calls.
    called: set[str] = field(default_factory=set)
    calls: list[ast.Call] = field(default_factory=list)
    # The expressions whose value is dropped, or only tested.
    statements_and_tests: set[ast.expr] = field(default_factory=set)
    loops: list[ast.AST] = field(default_factory=list)
    imports: list[ast.Import | ast.ImportFrom] = field(default_factory=list)
    children: list[Definition] = field(default_factory=list)
    yields: bool = False
    # It has an augmented assignment, or assigns to a subscript.
    updates: bool = False
    # It changes a part of an attribute, as `self.queue[i] = x` does.
    stores_into_attributes: bool = False
    # The `a` of each `a[i:j] = b`.
    slices_assigned: list[ast.expr] = field(default_factory=list)
    leaves_early: bool = False
    # It deletes a variable or an attribute.
    deletes: bool = False
    handlers: list[ast.ExceptHandler] = field(default_factory=list)
    largest_number: float = 0


@cache
def _child_fields(fields: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in fields if name not in _LEAF_FIELDS)


def uses_of(body: Iterable[ast.AST]) -> Uses:
    """This pass sees every node of every file, so it tests the commonest types first."""
    uses = Uses()
    pending: list[object] = list(body)
    while pending:
        node = pending.pop()
        if type(node) is ast.Name:
            (uses.names if type(node.ctx) is ast.Load else uses.bound).add(node.id)
        elif type(node) is ast.Attribute:
            (uses.attributes if type(node.ctx) is ast.Load else uses.stored_attributes).add(node.attr)
            pending.append(node.value)
        elif type(node) is ast.Constant:
            if isinstance(node.value, int | float) and node.value > uses.largest_number:
                uses.largest_number = node.value
        elif type(node) is ast.Call:
            uses.calls.append(node)
            if type(node.func) is ast.Attribute:
                uses.called.add(node.func.attr)
            elif type(node.func) is ast.Name:
                uses.called.add(node.func.id)
                if node.func.id == "getattr":
                    uses.attributes.update(str(e.value) for e in node.args[1:2] if type(e) is ast.Constant)
            pending.append(node.func)
            pending += node.args
            for keyword in node.keywords:
                pending.append(keyword.value)
        elif type(node) is ast.Assign:
            pending += node.targets
            pending.append(node.value)
        elif type(node) is ast.BinOp:
            pending += node.left, node.right
        elif type(node) is ast.Tuple or type(node) is ast.List:
            pending += node.elts
        elif type(node) is ast.Expr:
            uses.statements_and_tests.add(node.value)
            pending.append(node.value)
        elif type(node) is ast.If:
            uses.statements_and_tests.add(node.test)
            pending += node.test, *node.body, *node.orelse
        elif type(node) in _DEFINITIONS:
            assert isinstance(node, Definition)
            uses.children.append(node)
            if not isinstance(node, ast.Lambda):
                uses.bound.add(node.name)
                pending += node.decorator_list
        elif isinstance(node, ast.AST):
            _note(uses, node)
            for name in _child_fields(node._fields):
                child = getattr(node, name, None)
                if type(child) is list:
                    pending += child
                elif child is not None:
                    pending.append(child)
    uses.children.sort(key=lambda child: (child.lineno, child.col_offset))
    return uses


def _note(uses: Uses, node: ast.AST) -> None:
    if type(node) in _LOOPS:
        uses.loops.append(node)
    elif type(node) is ast.AugAssign or (type(node) is ast.Subscript and type(node.ctx) is ast.Store):
        uses.updates = True
        if type(node) is ast.Subscript and type(node.slice) is ast.Slice:
            uses.slices_assigned.append(node.value)
        uses.stores_into_attributes |= type(node) is ast.Subscript and type(node.value) is not ast.Name
    elif type(node) is ast.Yield or type(node) is ast.YieldFrom:
        uses.yields = True
    elif type(node) is ast.Import or type(node) is ast.ImportFrom:
        uses.imports.append(node)
        uses.bound.update(import_bindings(node))
    elif type(node) is ast.Global or type(node) is ast.Nonlocal:
        uses.outer.update(node.names)
    elif type(node) is ast.Break or type(node) is ast.Continue:
        uses.leaves_early = True
    elif type(node) is ast.Delete:
        uses.deletes |= not all(type(each) is ast.Subscript for each in node.targets)
    elif type(node) is ast.ExceptHandler:
        uses.handlers.append(node)
