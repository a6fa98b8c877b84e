"""A list, dict, deque, buffer or hook keeps values that carry an autograd graph.

A tensor holds on to the graph that made it, also from inside a tuple or dict, and also after `.cpu()`.
Writing into a preallocated tensor ties that tensor to every graph written into it, even when the slots
are reused.

Values that are backpropagated later, such as log-probabilities for a policy gradient or the outputs of
a decoder's time steps, are left alone, unless their container is never emptied between updates. A list that a
module's `forward` appends to at each call is reported if nothing in the project empties it.

## Bad

```python
def train(model, loader, criterion, optimizer):
    history = []
    for x, y in loader:
        loss = criterion(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss)
    return history
```

## Good

```python
def train(model, loader, criterion, optimizer):
    history = []
    for x, y in loader:
        loss = criterion(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())
    return history
```

## Fix

Adds `.detach()` to each member that carries a graph. If the member may be a number, the fix tests it with
`torch.is_tensor`.

It is safe when the file makes both the container and the value, the value is only ever read, and every use
of what is kept is [listed](../usage.md#safe-fixes).
"""

from __future__ import annotations

import libcst as cst

from torchmemlint.analysis.flow.answers import UNKNOWN, YES, Answer
from torchmemlint.analysis.flow.keeps import Keep
from torchmemlint.analysis.flow.leaks import Fate, Graph
from torchmemlint.analysis.flow.mentions import Mention, mentions_anywhere, mentions_in
from torchmemlint.knowledge.python import REMOVES
from torchmemlint.project.trees import last_name
from torchmemlint.rules.graphs.keeping import KeepingRule
from torchmemlint.rules.patterns import dotted, store_in


class GraphInContainer(KeepingRule):
    code, name = "TML102", "graph-in-container"
    summary = "A container keeps every step's graph"
    measure = "graph"
    precedence = 3

    def on_visit(self, node: cst.CSTNode) -> bool:
        """Any store that no other rule has claimed, however it is spelled."""
        for keep, graph in self.graphs_kept_by(node):
            if self.claim(keep):
                self.check(node, keep, graph)
        return True

    def check(self, node: cst.CSTNode, keep: Keep, graph: Graph) -> None:
        holder, given = store_in(node)
        if isinstance(node, cst.Call):
            # As in `heappush(heap, loss)`.
            holder = self.argument_for(node, keep.holder) or holder
        terms = self.terms(given, keep, graph)
        advice = "call `.detach()` on each tensor before it is kept"
        if terms and isinstance(terms[0], cst.Name) and self.can_detach(terms, keep):
            advice = f"keep `{terms[0].value}.detach()` instead"
        is_spent = graph.fate is Fate.SPENT
        if is_spent:
            advice = "empty it after each update, or detach what no backward pass needs"
        self.report_graph(
            node,
            keep,
            graph,
            self.kept_in(holder, terms, node),
            help=advice,
            holder=holder,
            fix=None if is_spent else lambda editor: self.detach(editor, node, terms, keep),
            when=self._is_never_taken(holder, keep) if graph.fate is Fate.UNSEEN else None,
        )

    def _is_never_taken(self, holder: cst.CSTNode | None, keep: Keep) -> Answer:
        """A `forward` may collect values for its user, who must then be able to empty the container."""
        while isinstance(holder, cst.Subscript):
            holder = holder.value
        if not (holder and dotted(holder) and keep.is_entry) or keep.site.conditions(keep.loop):
            return UNKNOWN
        flow, named = self.flow, self.syntax.source_of(holder)
        if flow.project.is_common(last_name(named)) or any(keep.resets()):
            return UNKNOWN
        if isinstance(holder, cst.Name):
            is_shared = len(flow.project.containing(holder.value)) > 1
            mentions = [] if is_shared else mentions_in(self.module.top, named)
        else:
            mentions = mentions_anywhere(flow.project, flow.scope, named)
        made = [each for each in mentions if each.how == "="]
        is_made_once = len(made) == 1 and made[0].scope.name in ("", "__init__") and not made[0].loops
        return YES if is_made_once and not any(map(_may_empty, mentions)) else UNKNOWN


def _may_empty(mention: Mention) -> bool:
    """It replaces entries, or gives the container another name, or its function removes from something."""
    return mention.how in ("", "[]=", "del[]") or bool(mention.scope.uses.called & {*REMOVES, "clear"})
