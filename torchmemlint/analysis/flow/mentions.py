"""What the source does with a variable or an attribute, also in code that no run goes through."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from torchmemlint.analysis.flow.liveness import blocks_around, parents
from torchmemlint.project.index import Project
from torchmemlint.project.modules import Scope
from torchmemlint.project.trees import last_name
from torchmemlint.project.work import spend

# The use that each of these makes of the attribute that it names.
_BY_STRING = {"getattr": "", "setattr": "="}


class Mention(NamedTuple):
    # The method or attribute that is taken from it. Or "()", "[]", "[]=", "del[]", "=", "for", or "argument";
    # and for any other use, an empty string.
    how: str
    scope: Scope
    node: ast.expr

    @property
    def call(self) -> ast.AST:
        """The call of it, or of the method that is taken from it."""
        table = parents(self.scope.node)
        return table[self.node] if self.how == "()" else table[table[self.node]]

    @property
    def taker(self) -> str:
        """For an argument, the name of the function that is given it."""
        call = parents(self.scope.node)[self.node]
        return last_name(call.func) if isinstance(call, ast.Call) and self.how == "argument" else ""

    @property
    def owner(self) -> ast.expr:
        """For an attribute, what it is taken from."""
        return (
            self.node.args[0] if isinstance(self.node, ast.Call) else getattr(self.node, "value", self.node)
        )

    @property
    def loops(self) -> list[ast.AST]:
        return loops_around(self.scope, self.node)


def loops_around(scope: Scope, node: ast.AST) -> list[ast.AST]:
    """Innermost first."""
    return [each for each, _, _ in blocks_around(scope, node) if isinstance(each, ast.For | ast.While)]


def mentions_in(scope: Scope, node: ast.AST) -> list[Mention]:
    """The other mentions of a variable or an attribute in a function, and in those inside it."""
    return [mention for each in scope.descendants() for mention in _own_mentions(each, node)]


def mentions_anywhere(project: Project, scope: Scope, node: ast.AST) -> list[Mention]:
    """For an attribute of `self`, also those in its class, in related classes and on other objects."""
    if not isinstance(node, ast.Attribute):
        return mentions_in(scope, node)
    scopes = (each for module in project.mentioning(node.attr) for each in module.scopes)
    return [each for other in scopes for each in _own_mentions(other, node) if _may_share(each, scope)]


def of_entries(mention: Mention) -> list[Mention]:
    """For a mention of a table, what is done with the entries that it takes. Otherwise, itself."""
    scope, table = mention.scope, parents(mention.scope.node)
    taken = table[mention.node]
    if mention.how == "[]" and isinstance(taken, ast.Subscript):
        return [Mention(_how(taken, table[taken]), scope, taken)]
    loop = table.get(mention.call) if mention.how in ("items", "values") else None
    target = loop.target if isinstance(loop, ast.For | ast.comprehension) else None
    match mention.how, target:
        case ("values", ast.Name() as entry) | ("items", ast.Tuple([_, ast.Name() as entry])):
            return mentions_in(scope, entry)
    return [] if mention.how in ("for", "keys") else [mention]


def _own_mentions(scope: Scope, wanted: ast.AST) -> Iterator[Mention]:
    name, uses = last_name(wanted), scope.uses
    if isinstance(wanted, ast.Attribute) and not uses.called.isdisjoint(_BY_STRING):
        spend(len(uses.calls))
        for call in uses.calls:
            match call:
                case ast.Call(ast.Name(function), [_, ast.Constant(key), *_]) if key == name:
                    yield from [Mention(_BY_STRING[function], scope, call)] if function in _BY_STRING else []
    if not any(name in each for each in (uses.names, uses.bound, uses.attributes, uses.stored_attributes)):
        return
    table = parents(scope.node)
    spend(len(table))
    for node, parent in table.items():
        if isinstance(node, ast.Name | ast.Attribute) and type(node) is type(wanted) and node is not wanted:
            is_own = last_name(node) == name and not any(node in parents(e.node) for e in scope.children)
            yield from [Mention(_how(node, parent), scope, node)] if is_own else []


def _how(node: ast.Name | ast.Attribute | ast.Subscript, parent: ast.AST) -> str:
    if not isinstance(node.ctx, ast.Load):
        return "="
    match parent:
        case ast.Attribute():
            return parent.attr
        case ast.Call() | ast.keyword():
            return "()" if getattr(parent, "func", None) is node else "argument"
        case ast.Subscript() if parent.value is node:
            return {ast.Store: "[]=", ast.Del: "del[]"}.get(type(parent.ctx), "[]")
        case ast.For() | ast.comprehension():
            return "for"
    return ""


def _may_share(mention: Mention, scope: Scope) -> bool:
    """In a method of an unrelated class, `self` has attributes of its own."""
    ours, theirs = scope.parent, mention.scope.parent
    if not (mention.scope.is_method and ours and theirs) or ours is theirs:
        return True
    if all(each.arg != last_name(mention.owner) for each in mention.scope.parameters[:1]):
        return True
    bases = [last_name(base) for cls in (ours, theirs) for base in getattr(cls.node, "bases", ())]
    return ours.name in bases or theirs.name in bases
