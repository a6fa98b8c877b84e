"""What the rules about kept graphs share: their wording, and the fix that detaches what is kept."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.findings import Fix, Level
from torchmemlint.flow.facts import Facts
from torchmemlint.flow.leaks import Leak
from torchmemlint.flow.need import Fate, shared_name
from torchmemlint.flow.sites import Frame, Site, call_stack, enclosing_loops
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.trace import between
from torchmemlint.flow.values import CONTAINERS, Value
from torchmemlint.rules import edits
from torchmemlint.rules.reports import Report, quoted, repetition
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax import positions

COSTS: dict[Fate, tuple[Level, str]] = {
    Fate.FREED: ("warning", "backward() has freed the activations, so what grows is mostly host memory"),
    Fate.KEPT: ("error", "no backward() frees the activations, so they all stay on the model's device"),
    Fate.RAISES: ("error", "the second step's backward() runs into the first step's freed graph, and raises"),
    Fate.RETAINED: (
        "error",
        "every step's activations are retained, and each backward() is slower than the last",
    ),
    Fate.UNSEEN: ("warning", "the graph gets longer with every call made with gradients on"),
}
_WEIGHTS_ONLY: tuple[Level, str] = (
    "warning",
    "each step adds graph nodes, so what grows is mostly host memory",
)


def leak_report(facts: Facts, leak: Leak, help_text: str) -> Report:
    """`help_text` may name the live value as {value}."""
    place, source = leak.place, leak.source
    parts = live_parts(leak)
    holder = holder_of(leak)
    subject = quoted(holder) if holder else "this comprehension" if leak.target is None else "this call"
    value = positions.brief(parts[0]) if parts else "value"
    is_of_weights = (
        leak.fate is Fate.KEPT and source.op is not Op.FORWARD and source.made_by and not source.is_wide
    )
    level, cost = _WEIGHTS_ONLY if is_of_weights else COSTS[leak.fate]
    what = f"every step's `{value}`" if parts else "every step"
    return Report(
        place,
        flagged_node(place),
        level,
        f"{subject} keeps the autograd graph of {what}",
        cost,
        help_text.format(
            value=value if parts and isinstance(parts[0], (n.Name, n.Attr, n.Index, n.Call)) else f"({value})"
        ),
        leak_trail(leak),
        detach_fix(facts, leak, parts),
        leak.loop,
        holder,
        parts[0] if parts else None,
        graph=True,
        assumptions=(source.assumed,) if source.assumed else (),
    )


def flagged_node(place: Site) -> n.Node:
    return place.node if isinstance(place.node, n.Expr) else place.statement


def leak_trail(leak: Leak) -> list[tuple[n.Node, str]]:
    trail = [origin_step(leak.source, leak.place), repetition(leak.loop)]
    if leak.place is not leak.stored:
        trail += [
            (flagged_node(leak.place), "it is handed over here"),
            (flagged_node(leak.stored), "and kept here"),
        ]
    else:
        trail.append((flagged_node(leak.place), "and it is kept here"))
    return trail


def origin_step(source: Value, place: Site) -> tuple[n.Node, str]:
    """Where the graph is made: the outermost call of a module, rather than its last layer."""
    stack = call_stack(source.site)
    site = next(
        (site for site in stack if not site.frame.in_forward or site.frame.start <= place.frame.start),
        stack[0],
    )
    if source.op is Op.INPUT:
        return site.node, source.assumed or "the graph arrives here"
    return (
        site.node,
        f"the graph is made here ({source.assumed})" if source.assumed else "the graph is made here",
    )


def holder_of(leak: Leak) -> n.Expr | None:
    node = leak.place.node
    if leak.place is leak.stored and not (isinstance(node, n.Call) and leak.target in (node, node.func)):
        return leak.target
    if isinstance(node, n.Assign) and isinstance(node.targets[0], n.Index):
        return node.targets[0].value
    return node.func.value if isinstance(node, n.Call) and isinstance(node.func, n.Attr) else None


def live_parts(leak: Leak) -> list[n.Expr]:
    """The smallest expressions at the reported place that bring this step's graph in."""
    node, frame = leak.place.node, leak.place.frame
    if isinstance(node, n.Call) and (leak.target or leak.place is not leak.stored):
        given = [arg.value for arg in node.args if not arg.star]
    elif isinstance(node, (n.Assign, n.AugAssign)):
        targets = node.targets if isinstance(node, n.Assign) else [node.target]
        given = [node.value] if len(targets) == 1 and not isinstance(targets[0], n.Sequence) else []
    else:
        given = [node] if isinstance(node, n.Expr) else []
    return [part for expr in given for part in _parts(expr, frame, leak)]


def _parts(expr: n.Expr, frame: Frame, leak: Leak) -> Iterator[n.Expr]:
    value = frame.seen.get(expr)
    if value is None or (leak.target and positions.text(expr) == positions.text(leak.target)):
        return
    children: list[n.Expr] = []
    if isinstance(expr, n.Sequence):
        children = expr.items
    elif isinstance(expr, n.Mapping):
        children = [member for _, member in expr.items]
    elif isinstance(expr, n.Binary):
        children = [expr.left, expr.right]
    elif isinstance(expr, n.Choice):
        children = [expr.then, expr.otherwise]
    elif isinstance(expr, n.Call) and leak.carry and value.carries & leak.carry.bit:
        children = [
            *([expr.func.value] if isinstance(expr.func, n.Attr) else []),
            *(arg.value for arg in expr.args),
        ]
    elif isinstance(expr, n.Index) and frame.seen[expr.value].identity is leak.holder:
        return
    elif _is_live(value, leak) and not (leak.carry and value.carries & leak.carry.bit):
        yield expr
    for child in children:
        yield from _parts(child, frame, leak)


def _is_live(value: Value, leak: Leak) -> bool:
    if value.identity.kind in CONTAINERS:
        return any(
            _is_live(member, leak) for member in value.identity.later or () if member.kind not in CONTAINERS
        )
    return value.identity.is_leaf or (value.source is not None and leak.loop.spans(value.source.born))


def detach_fix(facts: Facts, leak: Leak, parts: list[n.Expr]) -> Fix | None:
    values = [leak.place.frame.seen[part] for part in parts]
    if not parts or any(value.identity.kind not in (Kind.TENSOR, Kind.UNKNOWN) for value in values):
        return None
    if leak.holder.is_read_back and leak.source in facts.reach.first_need:
        # As in `losses[-1].backward()`: the gradient goes through what is kept.
        return None
    are_tensors = all(is_surely_tensor(value, leak.place) for value in values)
    # A callee may do more with its argument than keep it.
    is_only_kept = leak.place is leak.stored or not _is_used_by_callee(facts, leak)
    safe = are_tensors and is_only_kept and wants_no_gradient(facts, leak)
    return Fix("detach what is kept", safe, tuple(edits.append_call(part, "detach()") for part in parts))


def _is_used_by_callee(facts: Facts, leak: Leak) -> bool:
    stack = call_stack(leak.stored)
    callee = stack[stack.index(leak.place) - 1].frame
    is_discarded = (
        isinstance(leak.place.statement, n.Evaluate) and leak.place.statement.value is leak.place.node
    )
    trace, during = facts.trace, (callee.start, callee.end)
    return not is_discarded or bool(between(trace.backwards, *during) or between(trace.escapes, *during))


def is_surely_tensor(value: Value, site: Site) -> bool:
    """A sum from a loop that never ran is still the number that it began as."""
    loop = value.site.context.loop
    is_from_finished_loop = (
        bool(value.carries) and loop is not None and loop not in enclosing_loops(site.context)
    )
    is_sum_of_list = value.op is Op.SUM and isinstance(value.site.node, n.Call)
    if value.op in (Op.JOIN, Op.VIEW) and value.kind is Kind.UNKNOWN and not value.is_backward_root:
        return value.op is Op.VIEW and value.identity is not value and is_surely_tensor(value.identity, site)
    is_tensor = value.kind is Kind.TENSOR and value.op is not Op.CARRY
    return value.is_backward_root or (is_tensor and not is_from_finished_loop and not is_sum_of_list)


def wants_no_gradient(facts: Facts, leak: Leak) -> bool:
    reach, holder = facts.reach, leak.holder
    name = n.last_name(leak.target) if leak.target else ""
    if leak.fate in (Fate.RAISES, Fate.RETAINED) or may_differ_elsewhere(leak.place, name):
        return False
    if leak.fate is Fate.FREED:
        # Until its own backward pass, other code could still take a loss from the holder.
        visit = reach.backpropagated[leak.source].site.time
        is_named = facts.need.is_wanted_by_name(shared_name(leak.target, leak.stored.frame))
        is_shared = is_named or holder in reach.maybe_needed
        is_passed_on = holder in reach.passed_on and between(facts.trace.escapes, leak.stored.time, visit)
        return visit < leak.stored.time or not (is_shared or is_passed_on)
    is_visible = holder in reach.returned or reach.escapes(holder) or leak.stored.frame.in_forward
    return not (is_visible or leak.source.assumed)


def may_differ_elsewhere(site: Site, name: str) -> bool:
    """A branch that was skipped for a constant touches `name` or gradients, and another run may take it."""
    words = {name, "backward", "grad"}
    return any(
        words & statement.line.block.words
        for each in call_stack(site)
        for statement in each.frame.specialised
    )
