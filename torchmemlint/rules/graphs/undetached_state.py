"""State that is carried from step to step chains each step's graph to the next.

This is a recurrent layer's hidden state, or a running statistic that a module updates in `forward`. With
a `backward()` per step, the second step raises "Trying to backward through the graph a second time".
`retain_graph=True` hides that error, and then memory and time per step grow. With no `backward()`, every
activation stays.

Cut recurrent state where a step begins, not inside a loop over time steps: that would shorten
backpropagation through time. `hidden.detach()` on a line of its own does nothing; assign its result.
Reading or sampling one short text, a token at a time, is a suspect. So are a few retained backward passes
that change no weights, and a statistic that is set only while it holds some number. So is a module's
state if the project resets it in a way that was not followed, as in a loop over `modules()`.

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

Detaches recurrent state, member by member for a tuple, where the step begins. That is unsafe, as gradients
no longer reach earlier steps. There is no fix for a state that is an entry of a dict or a list.

Detaches what goes into a running statistic, which is safe under the conditions of TML101. There is no fix if
the module's output is computed from it.
"""

from __future__ import annotations

import libcst as cst

from torchmemlint.analysis.flow.answers import YES, Answer, maybe, unless
from torchmemlint.analysis.flow.keeps import Keep
from torchmemlint.analysis.flow.leaks import Fate, Graph
from torchmemlint.analysis.flow.lineage import ingredients, name_of
from torchmemlint.analysis.flow.reach import returned_by
from torchmemlint.analysis.flow.steps import body_of
from torchmemlint.analysis.values.base import Value
from torchmemlint.analysis.values.data import Call, Const, Input, Member, Result, first_value, leaves
from torchmemlint.analysis.values.objects import Ancestry, Container, Network
from torchmemlint.findings import Fix
from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.rules.edits import Editor
from torchmemlint.rules.graphs.keeping import SHARED_GRAPH, KeepingRule, piles_up
from torchmemlint.rules.patterns import dotted, store_in, targets
from torchmemlint.rules.rule import Report

_CHAINS = "chains each step's autograd graph to the next"
# A moving average or an extreme is made with these. Unlike a plain sum, it is no term for a loss.
_RUNNING = {"mul", "lerp", "truediv", "max", "min", "maximum", "minimum", "fmax", "fmin"}


class UndetachedState(KeepingRule):
    code, name = "TML103", "undetached-state"
    summary = "State chains each step's graph to the next"
    measure = "graph"
    precedence = 5

    def visit_Assign(self, node: cst.CSTNode) -> None:
        """`output, hidden = model(x, hidden)`, or in a `forward`, `self.mean = 0.9 * self.mean + ...`"""
        kept = list(self.graphs_kept_by(node))
        recurrent = [keep for keep, _ in kept if keep.chain.is_recurrent and not keep.is_entry]
        for keep, graph in kept:
            if keep in recurrent and self.claim(keep):
                self.check_state(node, keep, graph, [each for each in recurrent if each.loop is keep.loop])
            elif _is_a_statistic(keep) and self.claim(keep):
                self.check_statistic(node, keep, graph)

    # `self.mean += ...`, and `self.mean.add_(...)`
    visit_AugAssign = visit_AnnAssign = visit_Call = visit_Assign

    def check_state(self, node: cst.CSTNode, keep: Keep, graph: Graph, states: list[Keep]) -> None:
        """One statement may carry several states on, as in `h, c = cell(x, (h, c))`."""
        holder = self.target(node, keep)
        state = self._named(holder, keep)
        what = f"each tensor in {state}" if _is_a_record(keep) or _is_tuple(keep.holder) else state
        what = f"each entry of {state}" if self._is_an_entry(node, keep) else what
        report = self.report_graph(
            node,
            keep,
            graph,
            f"{state} {_CHAINS}",
            when=self._chains(keep, graph),
            help=f"detach {what} where each step begins",
            holder=holder,
            fix=lambda editor: self._cut(editor, node, states),
        )
        report.level = "error" if graph.fate is Fate.UNSEEN else report.level
        _explain_retention(report, graph)

    def check_statistic(self, node: cst.CSTNode, keep: Keep, graph: Graph) -> None:
        holder, given = self.target(node, keep), store_in(node).values
        terms, name = self.terms(given, keep, graph), self._named(holder, keep)
        advice = f"{self.how_to_detach(terms)}, or update it under `torch.no_grad()`"
        # What goes into a neuron's voltage gets its gradient through that.
        is_computed_with = keep.value in returned_by(keep.site.frame)
        report = self.report_graph(
            node,
            keep,
            graph,
            f"{name} {_CHAINS}",
            when=self._chains(keep, graph),
            help=f"detach or reset {name} where each step begins" if is_computed_with else advice,
            holder=holder,
            fix=None if is_computed_with else lambda editor: self.detach(editor, node, terms, keep),
        )
        _explain_retention(report, graph)

    def _named(self, holder: cst.CSTNode | None, keep: Keep) -> str:
        if holder and dotted(holder) != "self":
            return self.quoted(holder)
        return f"`{keep.cell.key}`" if keep.cell and isinstance(keep.cell.key, str) else "this state"

    def _is_an_entry(self, node: cst.CSTNode, keep: Keep) -> bool:
        """As in `out, states[key] = ...`, where `target` gives `states`."""
        assigned = targets(node) if isinstance(node, cst.Assign) else []
        holder = self.target(node, keep)
        is_indexed = any(isinstance(each, cst.Subscript) and each.value is holder for each in assigned)
        return is_indexed and not keep.in_place

    def _chains(self, keep: Keep, graph: Graph) -> Answer:
        """A module may collect values for its user, who takes them and starts it afresh."""
        flow, module = self.flow, self.flow.run.instance
        if graph.fate is not Fate.UNSEEN or module is None or module.cls is None:
            return piles_up(flow, keep, graph)
        name, chain = keep.attribute_of(module), keep.chain
        is_running = any(name_of(each) in _RUNNING for each in chain)
        is_buffer = name in module.cells and module.cells[name].is_buffer
        is_handed_out = chain.is_joined and keep.holder in flow.reach.returned
        if is_handed_out or not (is_running or is_buffer or chain.is_recurrent):
            return maybe(f"the module's user may take `{name}` and reset it")
        tests = (guard.test for guard in keep.site.conditions(keep.loop) if guard.test)
        if any(_reads_number_from(keep, each) for each in tests):
            return maybe(f"it depends on what `{name}` holds, and may be set only once")
        has_layers = any(isinstance(cell.value, Network) for cell in module.cells.values())
        if chain.is_joined and has_layers and all(isinstance(each, Input) for each in graph.sources):
            return maybe("its input may be plain data")
        ran = {frame.scope for frame in flow.trace.frames if frame.start > 0} - flow.run.afterwards
        classes = (each.scope for each in (module.cls.ancestry or Ancestry()).classes)
        is_reset = keep.addition is None and any(flow.project.is_reset(name, each, ran) for each in classes)
        return unless(is_reset, f"`{name}` is also assigned elsewhere, perhaps at every step")

    def _cut(self, editor: Editor, node: cst.CSTNode, states: list[Keep]) -> Fix | None:
        loop, frame = states[0].loop, self.flow.frame
        named = {name: keep for keep in states if (name := dotted(self.target(node, keep)))}
        if loop.frame is frame and body_of(loop):
            step = loop.node
        elif frame.receiver and all("." in name for name in named):
            step = frame.scope.node
        else:
            return None
        if not named or not self.flow.is_at(node, states[0].site) or any(map(_is_a_record, states)):
            return None
        if any(self._is_an_entry(node, each) or _is_nested(each) for each in states):
            return None
        code = "\n".join(_detaching(name, keep, editor.indent_unit) for name, keep in named.items())
        return editor.fix("detach the state where the step begins", editor.insert_first(step, code))


def _is_a_statistic(keep: Keep) -> bool:
    """A module computes its own state in `forward`."""
    is_in_forward = keep.module is not None and keep.site.context.depth > 0
    return is_in_forward and not keep.is_entry and (keep.chain.is_computed or bool(keep.in_place))


def _reads_number_from(keep: Keep, test: Value) -> bool:
    numbers = (each for each in ingredients(test, keep.loop.start) if name_of(each) in ("item", "compare"))
    sources = (source for each in numbers for source in ingredients(each, keep.loop.start))
    return any(keep.holder.subject in each.homes() for each in sources)


def _explain_retention(report: Report, graph: Graph) -> None:
    if graph.fate is Fate.UNSEEN and report.answer == YES:
        report.explains.append(SHARED_GRAPH)


def _detaching(name: str, keep: Keep, indent: str) -> str:
    each_part = f"tuple(part.detach() for part in {name})"
    match _is_tuple(keep.holder):
        case True:
            detached = each_part
        case False:
            detached = f"{name}.detach()"
        case _:
            detached = f"{each_part} if isinstance({name}, (tuple, list)) else {name}.detach()"
    first = first_value(keep.carried)
    guard = "" if first.is_tensor or isinstance(first, Container) else f"if {name} is not None:\n{indent}"
    return f"{guard}{name} = {detached}"


def _is_a_record(keep: Keep) -> bool:
    """An object or a dict has no `detach`, and its members are not reached by going through it."""
    objects = (each for each in leaves(keep.holder) if each.is_object)
    return any(not isinstance(each, Container) or each.kind == "dict" or each.fields for each in objects)


def _is_nested(keep: Keep) -> bool:
    """Some of its parts have no `detach` either, at first or later."""
    earlier = [value for _, value in keep.cell.history if value] if keep.cell else []
    forms = (form for each in (keep.holder, first_value(keep.carried), *earlier) for form in leaves(each))
    parts = (part for each in forms if isinstance(each, Container) for part in each.members())
    return any(each.is_object or isinstance(each, Const) or _is_tuple(each) for each in parts)


def _is_tuple(state: Value) -> bool | None:
    """None if it cannot be told."""
    match state:
        case Container():
            return all(each.is_tensor for each in state.members()) or None
        case Result(call=Call(callee=Network(layer=layer))) if layer in layers.RETURN_TUPLES:
            return True
        case Member(parents=[Result(call=Call(callee=Network(layer=layer)))]) if (
            layer in layers.RETURN_TUPLES
        ):
            return layer == "LSTM" and state.key != 0
    return False if state.is_tensor else None
