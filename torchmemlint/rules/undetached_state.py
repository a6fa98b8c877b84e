"""State that is carried from step to step chains each step's graph to the next.

This is a recurrent layer's hidden state, or a running statistic that a module updates in `forward`. With
a `backward()` per step, the second step raises "Trying to backward through the graph a second time".
`retain_graph=True` hides that error, and then memory and time per step grow. With no `backward()`, every
activation stays.

Cut recurrent state where a step begins, not inside a loop over time steps: that would shorten
backpropagation through time. `hidden.detach()` on a line of its own does nothing; assign its result.

## Bad

```python
def train(model, batches, criterion, optimizer):
    hidden = model.init_hidden()
    for words, targets in batches:
        output, hidden = model(words, hidden)
        optimizer.zero_grad()
        criterion(output, targets).backward()
        optimizer.step()
```

## Good

```python
def train(model, batches, criterion, optimizer):
    hidden = model.init_hidden()
    for words, targets in batches:
        hidden = hidden.detach()
        output, hidden = model(words, hidden)
        optimizer.zero_grad()
        criterion(output, targets).backward()
        optimizer.step()
```

## Fix

Detaches recurrent state, member by member for a tuple, where the step begins; and detaches what goes into
a running statistic. It is safe only when no backward pass can reach the state.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torchmemlint.findings import Fix
from torchmemlint.flow.facts import Facts
from torchmemlint.flow.leaks import Leak
from torchmemlint.flow.need import Fate
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.values import Value
from torchmemlint.knowledge import layers
from torchmemlint.rules import edits, keeping
from torchmemlint.rules.reports import Report, quoted
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax.outline import Line


class _Cut(NamedTuple):
    line: Line
    statement: str
    safe: bool


def check(facts: Facts) -> Iterator[Report]:
    for leak in facts.leaks:
        if leak.kind != "state":
            continue
        report = keeping.leak_report(
            facts, leak, "use `{value}.detach()`, or update it under `torch.no_grad()`"
        )
        state = quoted(report.holder) if report.holder else "this state"
        report.message = f"{state} chains each step's autograd graph to the next"
        if leak.is_recurrent:
            report.level = "error"
            report.help = f"detach {state} where each step begins"
            report.value, report.fix = report.holder, _cut_all(facts, leak)
        yield report


def _cut_all(facts: Facts, leak: Leak) -> Fix | None:
    """One statement may carry several states on, as in `h, c = cell(x, (h, c))`."""
    statement = leak.place.statement
    together = [other for other in facts.leaks if other.is_recurrent and other.place.statement is statement]
    cuts = [cut for other in together if other.loop is leak.loop and (cut := _cut_at_start(facts, other))]
    if not cuts:
        return None
    edit = edits.insert_before(cuts[0].line, "\n".join(dict.fromkeys(cut.statement for cut in cuts)))
    return Fix("detach the state where the step begins", all(cut.safe for cut in cuts), (edit,))


def _cut_at_start(facts: Facts, leak: Leak) -> _Cut | None:
    frame, loop, name = leak.place.frame, leak.loop, n.dotted(leak.target) if leak.target else None
    if loop.frame is frame and isinstance(loop.node, n.Loop):
        step: n.Stmt = loop.node
    elif frame.function and frame.receiver and isinstance(leak.target, n.Attr):
        step = frame.function
    else:
        return None
    source = step.line.source
    body = [
        line
        for line in source.lines[step.line.index + 1 : step.line.index + 3]
        if line.indent > step.line.indent
    ]
    first = next((line for line in body if line.code.strip() != '"'), None)
    entry = leak.carry
    while entry and entry.op is Op.CARRY:
        entry = entry.parents[0] if entry.parents else None
    if name is None or first is None or (entry is None and isinstance(leak.target, n.Name)):
        return None
    is_tuple = _is_tuple(leak.holder)
    each = f"tuple(part.detach() for part in {name})"
    cut = each if is_tuple else f"{name}.detach()"
    if is_tuple is None:
        cut = f"{each} if isinstance({name}, (tuple, list)) else {cut}"
    statement = f"{name} = {cut}"
    if entry is None or entry.kind not in (Kind.TENSOR, Kind.LIST):
        statement = f"if {name} is not None:\n{edits.indent_unit(source)}{statement}"
    is_known = (
        is_tuple is not None and entry is not None and (entry.is_none or entry.kind is not Kind.UNKNOWN)
    )
    safe = is_known and leak.fate is Fate.KEPT and keeping.wants_no_gradient(facts, leak)
    return _Cut(first, statement, safe)


def _is_tuple(state: Value) -> bool | None:
    """None if it cannot be told."""
    if state.op is Op.BUNDLE:
        whole, *members = state.parents
        return (
            True
            if whole.type_name == "tuple" and all(member.kind is Kind.TENSOR for member in members)
            else None
        )
    layer = state.parents[0].called if state.position is not None else ""
    if layer == "nn.LSTM" or state.called == "nn.LSTMCell":
        return state.position != 0 if layer else True
    return False if state.kind is Kind.TENSOR and state.called[3:] not in layers.RETURN_TUPLES else None
