"""What a value is, how it was made, and how it depends on what it was made from."""

from __future__ import annotations

from typing import ClassVar


class _Tag:
    """An enumeration of its subclass's annotated names. Looking up an Enum's member is much slower."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __init_subclass__(cls) -> None:
        for name in cls.__annotations__:
            setattr(cls, name, cls(name))

    def __repr__(self) -> str:
        return f"{type(self).__name__}.{self.name}"


class Kind(_Tag):
    UNKNOWN: ClassVar[Kind]
    TENSOR: ClassVar[Kind]
    PLAIN: ClassVar[Kind]  # numbers, strings, None, NumPy arrays
    LIST: ClassVar[Kind]  # also tuples, sets, deques and iterators
    DICT: ClassVar[Kind]
    OBJECT: ClassVar[Kind]
    MODULE: ClassVar[Kind]  # a torch.nn.Module
    OPTIMIZER: ClassVar[Kind]
    LOADER: ClassVar[Kind]
    FUNCTION: ClassVar[Kind]
    CLASS: ClassVar[Kind]
    LIBRARY: ClassVar[Kind]  # something imported from outside the project, by dotted name
    NAMESPACE: ClassVar[Kind]  # one of the project's Python modules
    GRAD_SWITCH: ClassVar[Kind]


class Link(_Tag):
    """How a value depends on its parents."""

    GRAPH: ClassVar[Link]  # it carries their graphs on
    DATA: ClassVar[Link]  # it is computed from them, with no graph
    OPAQUE: ClassVar[Link]  # it may carry their graphs


class Op(_Tag):
    INPUT: ClassVar[Op]  # comes from outside: a parameter, an unknown attribute, a literal
    COMPUTE: ClassVar[Op]
    SUM: ClassVar[Op]  # `+`
    SCALE: ClassVar[Op]  # `*`, `/` or negation
    REDUCE: ClassVar[Op]
    LOSS: ClassVar[Op]
    CONCAT: ClassVar[Op]
    VIEW: ClassVar[Op]  # the whole of its parent, reshaped
    SLICE: ClassVar[Op]
    CONVERT: ClassVar[Op]  # its parent, perhaps on another device or in another type
    DETACH: ClassVar[Op]
    FORWARD: ClassVar[Op]  # the output of a module
    CALL: ClassVar[Op]  # the result of a function that cannot be seen into
    MEMBER: ClassVar[Op]  # a part of something whose structure is not known
    ITEM: ClassVar[Op]  # what a loop's iterable yields
    BUNDLE: ClassVar[Op]  # a container together with what it holds
    JOIN: ClassVar[Op]  # one of its parents
    CARRY: ClassVar[Op]  # what a cell holds when a loop's step begins
