"""Backward passes, and the evidence that they give about what fed them."""

from __future__ import annotations

from torchmemlint.flow import containers, tensors
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.trace import Backward
from torchmemlint.flow.values import Value

_MAX_PROOF_STEPS = 200
_MIRRORS = (Op.JOIN, Op.BUNDLE, Op.VIEW, Op.CONVERT, Op.ITEM)


def backward(
    m: Machine, loss: Value, keywords: dict[str, Value] | None = None, is_receiver: bool = False
) -> None:
    keywords = keywords or {}
    root = containers.bundle(m, loss)
    _prove(root)
    if is_receiver and loss.kind in (Kind.UNKNOWN, Kind.TENSOR):
        is_unconditional = all(
            guard.implied or guard in loss.site.context.guards for guard in m.context.guards
        )
        if is_unconditional:
            loss.kind, loss.is_backward_root = Kind.TENSOR, True
    m.trace.backwards.append(Backward(m.here(), root, _frees(keywords), "backward", keywords))


def grad(m: Machine, arguments: Arguments) -> Value:
    """`torch.autograd.grad`."""
    operands = [containers.bundle(m, value) for value in arguments.all() if value.kind is not Kind.PLAIN]
    root = m.make(Kind.UNKNOWN, Op.BUNDLE, operands)
    m.trace.backwards.append(Backward(m.here(), root, False, "grad", arguments.keywords))
    creates = arguments.keywords.get("create_graph")
    if creates is None or creates.const is False:
        return containers.list_of(m, tensors.cut(m, operands))
    result = m.make(Kind.TENSOR, Op.COMPUTE, operands, Link.GRAPH if creates.const is True else Link.OPAQUE)
    if creates.const is True:
        tensors.record_graph(result)
    return containers.list_of(m, result)


def want(m: Machine, value: Value) -> None:
    """Something reads the gradient at `value`, so its graph is there for a reason."""
    m.trace.backwards.append(Backward(m.here(), value, False, "maybe"))


def _frees(keywords: dict[str, Value]) -> bool:
    flags = [keywords[name] for name in ("retain_graph", "create_graph") if name in keywords]
    return all(flag.const in (False, None) for flag in flags)


def _prove(root: Value) -> None:
    """A backward pass from `root` shows that it has a graph. Pass that on as far as it is certain."""
    # The flag says that the value is a term of the loss itself, as opposed to an input of one.
    pending = [(root, True)]
    seen: set[Value] = set()
    while pending and len(seen) < _MAX_PROOF_STEPS:
        value, is_term = pending.pop()
        if value in seen or value.makes_graph or value.kind is Kind.PLAIN or value.link is Link.DATA:
            continue
        seen.add(value)
        if value.op in (Op.CALL, Op.MEMBER) or (
            value.op is Op.INPUT and value.kind in (Kind.UNKNOWN, Kind.TENSOR)
        ):
            if value.op is Op.MEMBER and value.hint:
                value.made_by = value.hint.made_by
                first = (value.parents[0].unseen or {}).get(0)
                if first and is_term:
                    # An output that puts its loss second may put anything first.
                    first.op = Op.MEMBER
            value.makes_graph = not value.is_leaf
            if value.op is Op.MEMBER and value.parents[0].op is Op.CALL:
                value.parents[0].makes_graph = True
            continue
        uncertain = [parent for parent in value.parents if parent.doubt or parent.hint]
        if value.link is Link.OPAQUE and value.op is not Op.JOIN:
            # Made while the grad mode was unknown: it was on, on the path that leads here.
            value.makes_graph = True
        if value.op in _MIRRORS or (is_term and value.op is Op.SUM):
            pending += [
                (parent, is_term) for parent in uncertain or value.parents[:1] if parent.op is not Op.CARRY
            ]
        elif value.op is Op.LOSS and value.parents[:1] == tuple(uncertain[:1]) and not value.source:
            pending += [(parent, False) for parent in value.parents[:1]]
        elif len(uncertain) == 1 and (
            not value.source or all(not p.source for p in value.parents if p not in uncertain)
        ):
            is_scaled = value.op is Op.SCALE or (value.op is Op.REDUCE and value.parents[0].op is Op.BUNDLE)
            pending.append((uncertain[0], is_term and is_scaled))
        elif not value.source and value.op is not Op.CARRY:
            value.makes_graph = True
