"""A list, dict, deque, buffer or hook keeps values that carry an autograd graph.

A tensor holds on to the graph that made it, also from inside a tuple or dict, and also after `.cpu()`.
Writing into a preallocated tensor ties that tensor to every graph written into it, even when the slots
are reused.

Values that are backpropagated later, such as log-probabilities for a policy gradient or the outputs of a
decoder's time steps, are left alone, unless their container is never emptied between updates. Then the help
is to empty it if the loss needs the gradients of its entries, and to detach them if the loss takes only their
other members, as from a replay buffer. Where the code shows neither, it gives both. If the loss reads back
only the newest entry, that is to be removed or detached after `backward()`. A list that a module's
`forward` appends to at each call is reported if nothing in the project empties it.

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

from torchmemlint.analysis.flow.answers import UNKNOWN, YES, Answer, Mark, mark
from torchmemlint.analysis.flow.graphs import held_by_whole
from torchmemlint.analysis.flow.keeps import Keep
from torchmemlint.analysis.flow.leaks import Fate, Graph
from torchmemlint.analysis.flow.mentions import Mention, mentions_anywhere, mentions_in
from torchmemlint.analysis.flow.reach import spread
from torchmemlint.analysis.values.base import Link, Value
from torchmemlint.analysis.values.data import Alias, Carried, Member, Result, Unknown
from torchmemlint.analysis.values.entries import Entries
from torchmemlint.analysis.values.objects import Container
from torchmemlint.knowledge.python import REMOVES
from torchmemlint.project.trees import last_name
from torchmemlint.project.work import Counted, reachable
from torchmemlint.rules.graphs.keeping import KeepingRule
from torchmemlint.rules.patterns import dotted, store_in

_EMPTY = "empty it after each update; the loss needs the gradients of what it keeps"
_DETACH_LATER = "detach its entries after each update, and no sooner; the loss needs their gradients"
_DETACH_OR_EMPTY = (
    "if later updates replay its entries, detach them before they are kept; "
    "if not, empty it after each update"
)
_AFTER_BACKWARD = (
    "the loss reads from it, so to detach here may stop the model from learning; "
    "detach the entry after `backward()`, or remove it then if nothing reads it later"
)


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
            holder = self.argument_for(node, keep.holder) or holder or self._global_of_a_helper(keep)
        terms = self.terms(given, keep, graph)
        advice = "call `.detach()` on each tensor before it is kept"
        if terms and isinstance(terms[0], cst.Name) and self.can_detach(terms, keep):
            advice = f"keep `{terms[0].value}.detach()` instead"
        is_read_back = self._is_read_by_the_loss(keep)
        may_be_read = graph.fate is Fate.UNSEEN and self._is_read_elsewhere(holder)
        is_needed = graph.fate is Fate.SPENT or is_read_back or may_be_read
        if graph.fate is Fate.SPENT and self._is_a_term_of_the_loss(keep):
            advice = _DETACH_LATER if self._is_read_after_the_loop(keep) else _EMPTY
        elif graph.fate is Fate.SPENT:
            advice = _DETACH_OR_EMPTY
        elif is_read_back:
            advice = _AFTER_BACKWARD
        elif may_be_read:
            advice = f"if a loss reads it, empty it after each `backward()`; if not, {advice}"
        report = self.report_graph(
            node,
            keep,
            graph,
            self.kept_in(holder, terms, node),
            help=advice,
            holder=holder,
            fix=None if is_needed else lambda editor: self.detach(editor, node, terms, keep),
            when=self._is_never_taken(holder, keep) if graph.fate is Fate.UNSEEN else None,
        )
        report.trail += self._fillings(keep, graph)
        if others := self._other_members_kept(keep, graph):
            report.trail += others
            report.help += ", and detach the other outputs that it keeps"

    def _global_of_a_helper(self, keep: Keep) -> cst.BaseExpression | None:
        """The list that a function of this file adds to, if it has the same name here."""
        helper, tree = keep.site.frame.scope, self.tree_at(keep.site)
        holder = store_in(tree).holder if tree and helper.parent is self.module.top else None
        is_global = isinstance(holder, cst.Name) and holder.value not in helper.locals
        is_hidden = self.flow.scope.parent and dotted(holder) in self.flow.scope.locals
        return holder if is_global and not is_hidden else None

    def _is_read_by_the_loss(self, keep: Keep) -> bool:
        """The step takes the entry out again, or some entry of a table that its container is in."""
        tables = (each for each in keep.owners if isinstance(each, Container) and each is not keep.holder)
        reached, name = self.flow.reach.first_backward, keep.module and keep.attribute_of(keep.module)
        # A loop over a model's modules takes it from one that the run does not tell from the others.
        candidates = Counted(reached) if name else ()
        namesakes = (each for each in candidates if isinstance(each, Member) and each.key == name)
        backwards = map(reached.get, filter(None, (keep.addition, *tables, *namesakes)))
        return any(each and keep.loop.spans(each.site.time) for each in backwards)

    def _is_read_after_the_loop(self, keep: Keep) -> bool:
        is_used = any(each.site.time > keep.loop.end for each in keep.holder.users)
        return is_used or keep.holder in self.flow.reach.returned

    def _is_read_elsewhere(self, holder: cst.CSTNode | None) -> bool:
        """The run did not see the module's user, whose loss may take the entries."""
        holder = _outermost(holder)
        named = self.syntax.source_of(holder) if holder and dotted(holder) else None
        scope = self.module.top if isinstance(holder, cst.Name) else self.flow.scope
        mentions = mentions_anywhere(self.flow.project, scope, named) if named else ()
        return any(each.how in ("[]", "for", "argument", "") and each.taker != "len" for each in mentions)

    def _fillings(self, keep: Keep, graph: Graph) -> list[Mark]:
        """Where the graph is put into the record that is then kept."""
        shown = {each.statement for each in keep.site.stack()}
        stores = (each for each in self.flow.trace.outer_stores if each.site.statement not in shown)
        records = {each.via for each in reachable([keep.value], held_by_whole) if isinstance(each, Alias)}
        filling = (each for each in stores if each.cell.owner in records and each.value in graph.live)
        # To detach a loss before its backward pass would stop the training.
        later = self.flow.reach.first_backward
        filling = (
            each
            for each in filling
            if each.value not in later or later[each.value].site.time < each.site.time
        )
        return [mark(each.site, "the tensor to detach is stored here") for each in filling]

    def _other_members_kept(self, keep: Keep, graph: Graph) -> list[Mark]:
        """The holder also gets members of the same output that no backward pass shows to have a graph."""
        leaks = self.flow.leaks
        outputs: set[Value] = {each for each in graph.live if isinstance(each, Result)}
        outputs |= {each.parents[0] for each in graph.live if isinstance(each, Member)}
        beside = (each for each in leaks.keeps if each.carried is keep.carried and each.addition)
        unsure = (
            each for each in beside if not leaks.has_graph(each) and each.site.node is not keep.site.node
        )
        return [
            mark(each.site, "this may keep the same graph")
            for each in unsure
            if not outputs.isdisjoint(spread([(each.value, True)]))
        ]

    def _is_a_term_of_the_loss(self, keep: Keep) -> bool:
        """What is kept surely gets from the container to a backward pass, and not as a model's input."""
        used = reachable((each.root for each in self.flow.trace.backwards), _operands)
        taken = (each for each in used if isinstance(each, Alias | Entries))
        return any(keep.value in each.parents for each in taken)

    def _is_never_taken(self, holder: cst.CSTNode | None, keep: Keep) -> Answer:
        """A `forward` may collect values for its user, who must then be able to empty the container."""
        holder = _outermost(holder)
        if not (holder and dotted(holder) and keep.is_entry) or keep.site.conditions(keep.loop):
            return UNKNOWN
        flow, named = self.flow, self.syntax.source_of(holder)
        if flow.project.is_common(last_name(named)) or keep.resets:
            return UNKNOWN
        if isinstance(holder, cst.Name):
            is_shared = len(flow.project.containing(holder.value)) > 1
            mentions = [] if is_shared else mentions_in(self.module.top, named)
        else:
            mentions = mentions_anywhere(flow.project, flow.scope, named)
        made = [each for each in mentions if each.how == "="]
        is_made_once = len(made) == 1 and made[0].scope.name in ("", "__init__") and not made[0].loops
        return YES if is_made_once and not any(map(_may_empty, mentions)) else UNKNOWN


def _outermost(holder: cst.CSTNode | None) -> cst.CSTNode | None:
    """`table` for `table[key]`."""
    while isinstance(holder, cst.Subscript):
        holder = holder.value
    return holder


def _operands(value: Value) -> tuple[Value, ...]:
    is_known = isinstance(value, Carried) or not isinstance(value, Unknown)
    whole = (value.via,) if isinstance(value, Alias) and value.is_whole else ()
    return (*value.parents, *value.contents, *whole) if is_known and value.link is not Link.NONE else ()


def _may_empty(mention: Mention) -> bool:
    """It replaces entries, or gives the container another name, or its function removes from something."""
    return mention.how in ("", "[]=", "del[]") or bool(mention.scope.uses.called & {*REMOVES, "clear"})
