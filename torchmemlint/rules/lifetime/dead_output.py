"""A language model's scores stay bound after their last use, through `backward()` or the next forward pass.

The scores have a value for every token of the vocabulary at every position, so they are often the largest
tensor of a step. The backward pass of a cross-entropy does not need them, and only their name keeps them.
With 32,000 tokens and 256 positions, deleting the scores and their shifted copy lowered a small model's peak
from 167 MB to 102 MB.

Nearly every loop has a dead variable, so the rule needs evidence of size: a language model from Transformers,
a head as wide as an embedding of 4,096 rows or more, scores that are shifted by one position, `logits` in a
function that reads `vocab_size`, or chunks that are fed with `past_key_values`. It is a suspect if the
vocabulary's size is not known, if the loop evaluates over a loader or with gradients on, or if the code takes
only `loss` from the output.

## Bad

```python
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM


def train(name, loader, optimizer):
    model = AutoModelForCausalLM.from_pretrained(name).train()
    for batch in loader:
        outputs = model(batch["input_ids"])
        loss = cross_entropy(outputs.logits.transpose(1, 2), batch["targets"])
        loss.backward()
        optimizer.step()
```

## Good

```python
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM


def train(name, loader, optimizer):
    model = AutoModelForCausalLM.from_pretrained(name).train()
    for batch in loader:
        outputs = model(batch["input_ids"])
        loss = cross_entropy(outputs.logits.transpose(1, 2), batch["targets"])
        del outputs
        loss.backward()
        optimizer.step()
```

## Fix

Adds `del` after the last use. It is offered if every name is bound on every path to that place. It is unsafe,
as other code may notice that an object is freed sooner.
"""

from __future__ import annotations

import libcst as cst

from torchmemlint.analysis.flow import liveness
from torchmemlint.analysis.flow.answers import NO, UNKNOWN, YES, Answer, mark, maybe, unless
from torchmemlint.analysis.flow.holders import are_dead, loop_around, site_in
from torchmemlint.analysis.flow.lineage import effect_of, is_one_of, name_of
from torchmemlint.analysis.flow.modules import is_given
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.sizes import is_language_model
from torchmemlint.analysis.flow.steps import Step, during
from torchmemlint.analysis.values.base import Loop, Over, Site, Value
from torchmemlint.analysis.values.data import Call, Item, Member, integer
from torchmemlint.analysis.values.objects import Network
from torchmemlint.findings import Fix
from torchmemlint.knowledge.libraries import transformers
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.project.work import reachable, walk
from torchmemlint.rules.edits import Editor, render
from torchmemlint.rules.patterns import dotted, keys, listed, targets
from torchmemlint.rules.rule import Rule

# From this many tokens on, the scores outweigh a transformer's hidden states.
_LARGE_VOCABULARY = 4096
_OVER_CLASSES = frozenset({"cross_entropy", "CrossEntropyLoss", "log_softmax"})


class DeadOutput(Rule):
    code, name = "TML401", "dead-output"
    summary = "A large output stays bound after its last use"
    measure = "leftover"
    watches = (Call,)
    cost = "a value for each token at each position is added to the peak"

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Call) -> bool:
        if site is not event.site or site.context.loop is None or event.result is None:
            return False
        # Each kind of evidence has one of these signs.
        module, model = site.frame.scope.module, event.callee
        is_own_model = "Embedding" in module.called or (
            isinstance(model, Network) and _tables_in(flow, model)
        )
        is_indexed = any(name_of(each) == "[]" or type(each) is Member for each in _copies(event.result))
        is_loss_read = "loss" in event.result.cells
        is_cached = transformers.CACHE in event.arguments.keywords
        return bool(is_own_model or is_indexed or is_loss_read or is_cached or is_language_model(model))

    def visit_Assign(self, node: cst.Assign) -> None:
        """`outputs = model(batch)`"""
        for part in self.syntax.walk(node.value):
            for call in self.flow.events(part, Call):
                if (loop := call.site.context.loop) and call.result:
                    self.check(node, part, call, *self._scores(call, call.result, loop), loop)

    def _scores(self, call: Call, result: Value, loop: Loop) -> tuple[Value, Answer]:
        """What may have a score for each token at each position, and whether it does."""
        model, keywords = call.callee, call.arguments.keywords.keys()
        # With the earlier positions in a cache, a model is given one token, unless it is fed in chunks.
        is_cached = transformers.CACHE in keywords
        if keywords & transformers.FEWER_SCORES or (is_cached and loop.over is not Over.CHUNKS):
            return result, NO
        if isinstance(model, Network) and call.end:
            return self._from_own_head(call, result, model)
        copies = _copies(result)
        is_read = any(isinstance(each, Member) and each.key == transformers.SCORES for each in copies)
        is_scored = is_read or bool(self.module.called & _OVER_CLASSES)
        if is_cached or (is_scored and any(map(self._drops_last_position, copies))):
            return result, YES
        is_sized = is_read and transformers.VOCABULARY in self.flow.scope.uses.attributes
        if is_sized or is_language_model(model):
            return result, unless(not is_read, "the batches may be small")
        # The caller may hand in a language model: one from Transformers, or one that this file defines.
        is_likely = is_read or "loss" in result.cells or {"Embedding", "Linear"} <= self.module.called
        return result, UNKNOWN if is_likely and not call.receiver and is_given(model) else NO

    def _from_own_head(self, call: Call, result: Value, model: Network) -> tuple[Value, Answer]:
        """A layer with as many outputs as one of the model's embeddings has rows."""
        tables = _tables_in(self.flow, model)
        rows = [count for each in tables if (count := each.arguments.get(0, "num_embeddings"))]
        for inner in self.flow.steps.calls_in(call.site.time, call.end or 0) if rows else ():
            head = inner.callee
            if not isinstance(head, Network) or head.layer != "Linear":
                continue
            width = head.arguments.get(1, "out_features")
            if not (width and inner.result and inner.result in self.flow.holders.held_by(result)):
                continue
            size = integer(width)
            if size and size >= _LARGE_VOCABULARY and size in map(integer, rows):
                return inner.result, YES
            if size is None and any(each.subject is width.subject for each in rows):
                return inner.result, maybe("the vocabulary may be small")
        return result, NO

    def _drops_last_position(self, value: Value) -> bool:
        """As in `scores[:, :-1]`, which lines each position up with the next token."""
        match keys(self.tree_at(value.site)) if name_of(value) == "[]" else []:
            case [_, cst.Slice(lower=None, upper=cst.BaseExpression() as upper, step=None), *_]:
                return render(upper) == "-1"
        return False

    def check(
        self,
        statement: cst.Assign,
        node: cst.CSTNode,
        call: Call,
        output: Value,
        is_large: Answer,
        loop: Loop,
    ) -> None:
        flow, scores = self.flow, _copies(output) if is_large else set()
        if not scores or self._are_kept(scores, loop):
            return
        later = (each.site for each in during(flow.trace.backwards, loop) if each.site.time > call.site.time)
        first = None if call.site.grad is False else next(later, None)
        backward = first and site_in(flow.frame, first)
        holders = flow.holders.of(scores, backward or call.site)
        names = sorted(each.name for each in holders)
        if not are_dead(holders, backward or call.site, including=True):
            return
        if not backward and not self._meet_the_next(names, call.site, loop):
            return
        until = "through `backward()`" if backward else "while the next ones are made"
        deletion = f"del {', '.join(names)}"
        report = self.report(
            node,
            f"this model's scores stay in {listed(names)} {until}, after their last use",
            when=is_large
            & unless(
                not backward and loop.over is not Over.CHUNKS, "evaluation may not be where memory peaks"
            )
            & unless(
                not backward and call.site.grad, "the graph may hold as much, which `no_grad` would end"
            ),
            help=f"add `{deletion}` after the last use",
            step=loop,
            holder=next((each for each in targets(statement) if dotted(each) in names), None),
            trail=[mark(backward, "they are still bound here")] if backward else [],
            rests_on=[output],
            fix=lambda editor: self._delete(editor, deletion, names, loop, backward),
        )
        # Both sides of a condition may make the same output.
        report.causes = [(self.code, loop.node, name) for name in names]

    def _are_kept(self, scores: set[Value], loop: Loop) -> bool:
        trace = self.flow.trace
        kept = [each.value for each in trace.additions if each.holder.born < loop.start]
        kept += [each.value for each in trace.stores if each.cell.owner is not self.flow.frame]
        return bool(scores & self.flow.holders.held_by(*kept))

    def _meet_the_next(self, names: list[str], site: Site, loop: Loop) -> bool:
        """The next round's forward pass runs while they are bound, and nothing wants them after the loop."""
        is_stepping = loop.over is Over.CHUNKS or self.flow.steps.kind(loop) >= Step.BATCHES
        is_read = any(liveness.is_read_after(self.flow.scope, name, loop.node) for name in names)
        return is_stepping and loop is loop_around(site) and not is_read

    def _delete(
        self, editor: Editor, deletion: str, names: list[str], loop: Loop, backward: Site | None
    ) -> Fix | None:
        scope = self.flow.scope
        for owner, block, position in liveness.blocks_around(scope, self.site.statement):
            for statement in block[position:]:
                if backward and backward.statement in walk(statement):
                    return None
                if all(liveness.can_delete(scope, name, statement) for name in names):
                    return editor.fix(f"add `{deletion}`", editor.insert_after(statement, deletion))
            if owner is loop.node:
                break
        return None


def _tables_in(flow: Flow, model: Network) -> list[Network]:
    parts = flow.holders.held_by(model)
    return [each for each in parts if isinstance(each, Network) and each.layer == "Embedding"]


def _copies(scores: Value) -> set[Value]:
    """It, and the views and copies of it that are about as large."""

    def is_as_large(user: Value) -> bool:
        # In an output that is read as a tuple, the scores come after the loss.
        is_scores = isinstance(user, Member) and user.key in (transformers.SCORES, 1)
        is_a_view = effect_of(user) in (Effect.VIEWS, Effect.CONVERTS)
        return is_scores or is_a_view or is_one_of(user) or isinstance(user, Item)

    return set(reachable([scores], lambda each: filter(is_as_large, each.users)))
