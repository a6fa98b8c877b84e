"""A tensor is grown by `cat`, `vstack` or the like at each step.

Each step allocates a larger block and copies everything so far, so the time is quadratic. On a GPU the
freed blocks are too small to be reused, and reserved memory grows far past the size of the result. If the
pieces carry a graph, all their activations stay as well.

A fixed window is left alone, and so is a tensor that the loop itself computes with, such as the tokens of
an autoregressive model. Pieces that are no outputs of a model, such as labels, give a suspect unless the
tensor starts out empty. So does a loop of fewer than 16 rounds.

## Bad

```python
import torch


@torch.no_grad()
def predict(model, loader):
    results = torch.Tensor()
    for x in loader:
        results = torch.cat([results, model(x).cpu()])
    return results
```

## Good

```python
import torch


@torch.no_grad()
def predict(model, loader):
    results = []
    for x in loader:
        results.append(model(x).cpu())
    return torch.cat(results)
```

## Fix

Collects the pieces in a list and joins them after the loop. It is unsafe: an empty float seed promotes
integer and half pieces to float32, which a list does not, and joining an empty list raises. Pieces that carry
a graph are detached, so a caller can no longer backpropagate the result.
"""

from __future__ import annotations

import libcst as cst

from torchmemlint.analysis.flow import liveness
from torchmemlint.analysis.flow.answers import YES, Answer, unless
from torchmemlint.analysis.flow.keeps import Keep
from torchmemlint.analysis.flow.leaks import Graph
from torchmemlint.analysis.flow.lineage import (
    SAME_DATA,
    earlier_forms,
    effect_of,
    ingredients,
    later_forms,
    uses_of,
)
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.sizes import shape_of
from torchmemlint.analysis.flow.steps import Step, repetition
from torchmemlint.analysis.values.base import ANY, Site, Value
from torchmemlint.analysis.values.data import Alias, Input, Member, Plain, Tensor, first_value, integer
from torchmemlint.findings import Fix
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.rules.edits import Editor, Node, method_call, render
from torchmemlint.rules.graphs.keeping import KeepingRule, piles_up
from torchmemlint.rules.patterns import arguments, dotted

_COPIES = (
    "each step copies everything so far into a larger block, and the freed blocks are too small to reuse"
)


class GrowingTensor(KeepingRule):
    code, name = "TML104", "growing-tensor"
    summary = "A tensor is grown by concatenation at each step"
    measure = "copies"
    precedence = 6

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Keep) -> bool:
        return site is event.site and _join_in(event) is not None

    def visit_Assign(self, node: cst.Assign) -> None:
        """`results = torch.cat([results, piece])`"""
        self.check(node, node.targets[0].target)

    def visit_AnnAssign(self, node: cst.AnnAssign) -> None:
        self.check(node, node.target)

    def check(self, node: cst.Assign | cst.AnnAssign, target: cst.BaseExpression) -> None:
        flow = self.flow
        for keep in flow.events(node, Keep):
            join = _join_in(keep)
            if join is None or _is_used(keep, join) or not self._collects(keep, join):
                continue
            self.claim(keep)
            message = f"{self.quoted(target)} is grown by `{join.name}` at every step"
            is_large = _is_empty(keep) or any(map(flow.sizes.models_behind, join.parents[0].parents))
            is_a_column = shape_of(first_value(keep.carried)) == (1,)
            when = flow.steps.is_long(keep.loop, Step.LOADER) & unless(
                is_a_column or not is_large, "the pieces may be small"
            )
            if not flow.leaks.has_graph(keep):
                self._report_copies(node, target, keep, message, when)
            elif graph := flow.leaks.graph(keep):
                self._report_graphs(node, target, keep, graph, message)

    def _collects(self, keep: Keep, join: Tensor) -> bool:
        """It gathers results, and is no sequence that is continued, such as a prompt."""
        kind, is_empty = self.flow.steps.kind(keep.loop), _is_empty(keep)
        if keep.module and not keep.loop.hook:
            return False
        if kind < Step.BATCHES and not (is_empty and (keep.site.grad is False or _are_detached(keep, join))):
            return False
        if kind is Step.LOADER:
            return True
        if any(isinstance(each.subject, Input | Member) for each in earlier_forms(first_value(keep.carried))):
            return False
        return is_empty or not (keep.carried.cell.key is ANY or self._is_sideways(join))

    def _is_sideways(self, join: Tensor) -> bool:
        call = self.tree_at(join.site)
        given = arguments(call)[1:] if isinstance(call, cst.Call) else []
        return any(integer(self.value_at(join.site, each)) for each in given)

    def _report_graphs(
        self, node: cst.CSTNode, target: cst.BaseExpression, keep: Keep, graph: Graph, message: str
    ) -> None:
        when = piles_up(self.flow, keep, graph)
        if when != YES and self.flow.steps.kind(keep.loop) is Step.LOADER:
            # The copying is certain, whatever becomes of the graph.
            self._report_copies(node, target, keep, message, YES)
            return
        report = self.report_graph(
            node,
            keep,
            graph,
            f"{message}, and keeps each step's autograd graph",
            when=when,
            help="append the detached pieces to a list, and join them after the loop",
            holder=target,
            fix=lambda editor: self._join_once(editor, node, keep),
        )
        report.trail[-1] = self.mark(node, "and it is rebuilt here")

    def _report_copies(
        self, node: cst.CSTNode, target: cst.BaseExpression, keep: Keep, message: str, when: Answer
    ) -> None:
        report = self.report(
            node,
            message,
            when=when,
            cost=_COPIES,
            help="append the pieces to a list, and join them after the loop",
            step=keep.loop,
            holder=target,
            trail=[repetition(keep.loop), self.mark(node, "and it is rebuilt here")],
            rests_on=ingredients(keep.value, keep.loop.start),
            fix=lambda editor: self._join_once(editor, node, keep),
        )
        report.causes = [keep.site.statement]

    def _join_once(self, editor: Editor, node: cst.CSTNode, keep: Keep) -> Fix | None:
        match node:
            case cst.Assign(
                targets=[cst.AssignTarget(target=cst.Name(value=name) as target)],
                value=cst.Call(args=[cst.Arg(value=cst.List() | cst.Tuple() as pieces), *_]) as join,
            ) if len(pieces.elements) == 2 and dotted(pieces.elements[0].value) == name:
                piece = editor.expression(pieces.elements[1].value)
            case _:
                return None
        if not _is_empty(keep):
            return None
        seed = first_value(keep.carried).site
        match seed.frame is self.flow.frame and self.tree_at(seed, seed.statement):
            case cst.Assign(targets=[only]) if dotted(only.target) == name:
                loop = self._only_statement_after(seed, keep, target)
                call = cst.ensure_type(editor.expression(join), cst.Call)
            case _:
                return None
        if loop is None:
            return None
        call = call.with_changes(args=[call.args[0].with_changes(value=cst.Name(name)), *call.args[1:]])
        piece = method_call(piece, "detach") if self.flow.leaks.has_graph(keep) else piece
        return editor.fix(
            "collect a list and join it once",
            editor.replace(seed.statement, f"{name} = []"),
            editor.replace(node, method_call(cst.Name(name), "append", piece)),
            editor.insert_after(loop, f"{name} = {render(call)}"),
        )

    def _only_statement_after(self, seed: Site, keep: Keep, target: cst.Name) -> Node | None:
        """The statement after the seed that has the loop, if nothing else up to its end uses the tensor."""
        scope = self.flow.scope
        for _, block, position in liveness.blocks_around(scope, keep.site.statement):
            if seed.statement in block[:position]:
                between = block[[*block].index(seed.statement) : position + 1]
                inside = list(self.syntax.walk(*filter(None, (self.tree_at(seed, each) for each in between))))
                mentions = sum(dotted(each) == target.value for each in inside)
                returns = any(isinstance(each, cst.Return) for each in inside)
                return block[position] if mentions == 3 and not returns else None
        return None


def _join_in(keep: Keep) -> Tensor | None:
    """The join that makes the new tensor out of the old one."""
    if keep.addition or keep.site.context.depth or keep.carried.next is None:
        return None
    match next((each for each in earlier_forms(keep.value) if effect_of(each) is Effect.JOINS), None):
        case Tensor(parents=[Alias() as pieces, *_]) as join if join.name != "stack":
            is_grown = any(_is_the_whole(each, keep) for each in pieces.parents)
            return join if is_grown and join in earlier_forms(keep.carried.next) else None
    return None


def _is_the_whole(piece: Value, keep: Keep) -> bool:
    """A list may stand in for the tensor until the first round."""
    is_the_list = isinstance(piece, Alias) and piece.is_whole and piece.via is keep.carried.entry
    return is_the_list or keep.carried in earlier_forms(piece)


def _is_empty(keep: Keep) -> bool:
    return 0 in (shape_of(first_value(keep.carried)) or ())


def _are_detached(keep: Keep, join: Tensor) -> bool:
    pieces = (forms for forms in map(earlier_forms, join.parents[0].parents) if keep.carried not in forms)
    return all(Effect.DETACHES in map(effect_of, forms) for forms in pieces)


def _is_used(keep: Keep, join: Tensor) -> bool:
    """Each round computes with all of it, as with the tokens of an autoregressive model."""
    for use in uses_of([*later_forms(keep.carried, SAME_DATA), *later_forms(join, SAME_DATA)]):
        is_measured = isinstance(use, Plain) and use.name not in ("tolist", "numpy")
        if not is_measured and keep.loop.spans(use.site.time) and not use.site.conditions(keep.loop):
            return True
    return False
