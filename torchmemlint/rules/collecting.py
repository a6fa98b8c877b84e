"""What the rules about graph-free tensors in containers share."""

from __future__ import annotations

from torchmemlint.flow.tags import Op
from torchmemlint.flow.trace import Keep
from torchmemlint.flow.values import Value
from torchmemlint.syntax import nodes as n


def kept_members(keep: Keep) -> list[Value]:
    """The value that is kept, or its members if it is a tuple or dict."""
    return list(keep.value.parents[1:]) if keep.value.op is Op.BUNDLE else [keep.value]


def kept_expression(keep: Keep, value: Value) -> n.Expr | None:
    """The expression in the keeping statement that gives `value`."""
    node = keep.site.node
    pending = [arg.value for arg in node.args] if isinstance(node, n.Call) else []
    if isinstance(node, (n.Assign, n.AugAssign)):
        pending = [node.value]
    for expr in pending:
        if keep.site.frame.seen.get(expr) is value:
            return expr
        if isinstance(expr, n.Sequence):
            pending += expr.items
        elif isinstance(expr, n.Mapping):
            pending += [member for _, member in expr.items]
    return None


def same_storage(value: Value) -> list[Value]:
    """`value` and what it is surely a view or an alias of. A move may copy, unless it is known not to."""
    chain = [value]
    while value.parents and (
        value.op in (Op.VIEW, Op.SLICE, Op.DETACH)
        or (value.called == "cpu" and (value.parents[0].place == "host" or value.loaded_in))
    ):
        if value.called in ("reshape", "flatten", "ravel"):
            break
        value = value.parents[0]
        chain.append(value)
    return chain
