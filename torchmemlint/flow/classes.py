"""The project's classes: their ancestry and their members."""

from __future__ import annotations

from torchmemlint.flow import names
from torchmemlint.flow.machine import Machine
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.values import Value
from torchmemlint.knowledge.frameworks import is_module_base
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax.outline import Block

_MAX_LINEAGE = 24


def lineage(m: Machine, cls: Value) -> list[Value]:
    """The class and its ancestors in the order of lookup. Those outside the project are not of kind CLASS."""
    if cls.lineage is None:
        cls.lineage = [cls]
        if cls.block and cls.scope and "(" in cls.block.header.code and m.pending_lookups < _MAX_LINEAGE:
            m.pending_lookups += 1
            with m.earlier(cls.scope):
                headers = [header for header in m.lowered(cls.block) if isinstance(header, n.ClassHeader)]
                bases = [m.evaluate(base).identity for header in headers for base in header.bases]
            ancestors = [ancestor for base in bases for ancestor in lineage(m, base) if ancestor is not cls]
            m.pending_lookups -= 1
            cls.lineage = [cls, *reversed(dict.fromkeys(reversed(ancestors)))][:_MAX_LINEAGE]
    return cls.lineage


def library_bases(m: Machine, cls: Value) -> list[str]:
    return [base.path for base in lineage(m, cls) if base.kind is Kind.LIBRARY]


def is_module_class(m: Machine, cls: Value) -> bool:
    return any(is_module_base(base) for base in library_bases(m, cls))


def class_blocks(m: Machine, cls: Value) -> list[Block]:
    return [base.block for base in lineage(m, cls) if base.kind is Kind.CLASS and base.block]


def find_method(m: Machine, cls: Value, name: str, after: Value | None = None) -> Value | None:
    """The unbound method, looked up from `cls`, or from the ancestor that follows `after`."""
    ancestors = lineage(m, cls)
    if after:
        blocks = [ancestor.block for ancestor in ancestors]
        ancestors = ancestors[blocks.index(after.block) + 1 :] if after.block in blocks else []
    for ancestor in ancestors:
        if ancestor.kind is Kind.CLASS and ancestor.block and name in ancestor.block.methods:
            return method_of(m, ancestor, name)
    return None


def method_of(m: Machine, cls: Value, name: str) -> Value:
    method = Value(Kind.FUNCTION, Op.INPUT, m.here())
    method.block = cls.block.methods[name] if cls.block else None
    method.scope, method.cls, method.name = cls.scope, cls, name
    return method


def bind(method: Value, receiver: Value) -> Value:
    decorators = method.block.decorator_code if method.block else ""
    if "classmethod" in decorators:
        method.bound = (receiver.identity.cls or receiver,)
    elif "staticmethod" not in decorators and receiver.kind is not Kind.CLASS:
        method.bound = (receiver,)
    return method


def class_attribute(m: Machine, cls: Value, name: str) -> Value | None:
    """A value assigned, or a class defined, in the body of the class or of an ancestor."""
    for ancestor in lineage(m, cls):
        if ancestor.kind is not Kind.CLASS or not ancestor.block or not ancestor.scope:
            continue
        for child in ancestor.block.children:
            if child.kind == "def" or not (child.name == name or child.code.startswith(name)):
                continue
            with m.earlier(ancestor.scope):
                if child.kind == "class":
                    return names.define(m, child)
                for statement in m.lowered(child):
                    if isinstance(statement, n.Assign) and name in n.bound_names(statement.targets[0]):
                        return m.evaluate(statement.value)
    return None


def field_names(cls: Value) -> list[str]:
    """The annotated names of a dataclass or named tuple, in order."""
    children = cls.block.children if cls.block else []
    heads = [
        child.code.partition(":")[0].strip()
        for child in children
        if child.kind == "other" and ":" in child.code
    ]
    return [head for head in heads if head.isidentifier()]
