"""The `forward` of an autograd Function keeps its own output on `ctx`.

The output points to its graph node, and that node is `ctx`. The cycle holds the output and the graph
behind it until Python's cycle collector next runs, which can be many steps later. `save_for_backward`
stores outputs without the cycle. A further output that may be an index, which has no graph, is a suspect.
If `backward` removes the output from `ctx`, the cycle remains where no backward pass reaches it.

## Bad

```python
import torch


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = x.exp()
        ctx.out = out
        return out
```

## Good

```python
import torch


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = x.exp()
        ctx.save_for_backward(out)
        return out
```

## Fix

Stores `.detach()` of the output. It is unsafe, as it breaks second derivatives through that value. There is
no fix if `forward` returns the attribute itself, since the alias would then be the output.
"""

from __future__ import annotations

import libcst as cst

from torchmemlint.analysis.flow.answers import unless
from torchmemlint.analysis.flow.lineage import members
from torchmemlint.analysis.flow.mentions import mentions_in
from torchmemlint.analysis.values.base import Value
from torchmemlint.analysis.values.data import Choice, Const, Input, Member, Plain, leaves
from torchmemlint.findings import Fix
from torchmemlint.knowledge.python import REMOVES
from torchmemlint.project.modules import Scope
from torchmemlint.rules.edits import Editor
from torchmemlint.rules.patterns import dotted, elements, targets
from torchmemlint.rules.rule import FUNCTIONS, Rule
from torchmemlint.settings import AnalysisOptions


class OutputOnCtx(Rule):
    code, name = "TML108", "output-on-ctx"
    summary = "An autograd Function keeps its own output on ctx"
    measure = "cycle"
    watches = (FUNCTIONS,)
    cost = "the cycle holds the output and its graph until Python's cycle collector runs"
    help = "use `ctx.save_for_backward`"

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        is_static_forward = scope.name == "forward" and "staticmethod" in scope.decorators
        return is_static_forward and bool(scope.parameters and scope.uses.stored_attributes)

    def visit_Assign(self, node: cst.Assign) -> None:
        context, frame = self.flow.scope.parameters[0].arg, self.flow.frame
        for target in targets(node):
            is_on_context = isinstance(target, cst.Attribute) and dotted(target.value) == context
            if is_on_context and frame.is_hook and frame.result and (stored := self.flow.value(target)):
                self.check(node, target, stored, frame.result)

    def check(self, node: cst.Assign, target: cst.BaseExpression, stored: Value, result: Value) -> None:
        outputs = [each for each in members(result) if not isinstance(each, Const | Plain | Input | Choice)]
        kept = {each for each in members(stored) if each in outputs and not each.is_object}
        if not kept:
            return
        first = result.cells[0].value if 0 in result.cells else None
        may_be_index = first and all(isinstance(each, Member) and each not in members(first) for each in kept)
        report = self.report(
            node,
            f"{self.quoted(target)} keeps an output, which points back at `ctx`",
            when=unless(may_be_index, "this output may be an index, which has no graph"),
            holder=target,
            fix=lambda editor: self._detach(editor, node, kept),
        )
        if self._is_let_go(target):
            # Such code frees or overwrites the output early, which `save_for_backward` would prevent.
            report.cost = f"where no backward pass reaches it, {self.cost}"
            report.help = "store `.detach()` of it"

    def _is_let_go(self, target: cst.BaseExpression) -> bool:
        methods = self.flow.scope.parent.children if self.flow.scope.parent else []
        attribute = self.syntax.source_of(target)
        uses = (use for each in methods if each.name == "backward" for use in mentions_in(each, attribute))
        return any(each.how in ("=", "del[]", "clear", *REMOVES) for each in uses)

    def _detach(self, editor: Editor, node: cst.Assign, kept: set[Value]) -> Fix | None:
        target, *others = targets(node)
        # If the output is read back from `ctx`, its alias would be the output.
        if others or mentions_in(self.flow.scope, self.syntax.source_of(target)):
            return None
        values = {each: self.flow.value(each) for each in elements(node.value)}
        parts = (each for each, value in values.items() if value and not kept.isdisjoint(leaves(value)))
        return editor.fix("store a detached alias", *(editor.add_call(each, "detach") for each in parts))
