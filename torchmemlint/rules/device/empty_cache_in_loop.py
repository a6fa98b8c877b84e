"""`torch.cuda.empty_cache()` is called for every batch.

It frees no live tensor, so it cures no leak and does not lower the peak. It hands cached blocks back to the
driver, and the next step has to allocate them again.

Calls between phases, every so many steps, or after an out-of-memory error are left alone. So are those in a
loop whose every round builds the model that it trains. It is a suspect in a loop that trains nothing, that
has inner loops of steps, or that hands a loader to code that was not followed.

## Bad

```python
import torch


def train(model, loader, optimizer):
    for x in loader:
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
        torch.cuda.empty_cache()
```

## Good

```python
import torch


def train(model, loader, optimizer):
    for x in loader:
        optimizer.zero_grad()
        model(x).mean().backward()
        optimizer.step()
```

## Fix

Removes the call where it is a statement of its own. It is safe.
"""

from __future__ import annotations

from functools import partial

import libcst as cst

from torchmemlint.analysis.flow.answers import YES, mark, unless
from torchmemlint.analysis.flow.lineage import name_of
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.steps import body_of, during, is_loader, repetition
from torchmemlint.analysis.values.base import Loop, Over, Site, Value
from torchmemlint.analysis.values.data import Test, constant
from torchmemlint.analysis.values.trace import Operation
from torchmemlint.findings import Fix
from torchmemlint.rules.edits import Editor, Node
from torchmemlint.rules.rule import Rule
from torchmemlint.rules.safety.proof import Proof

_EMPTY_CACHE = "torch.cuda.empty_cache"
# A function this short that empties the cache is a wrapper. A longer one may be a whole phase.
_WRAPPER_STATEMENTS = 3


class EmptyCacheInLoop(Rule):
    code, name = "TML203", "empty-cache-in-loop"
    summary = "empty_cache() is called for each batch"
    measure = "flush"
    needs_gpu = True
    watches = (_EMPTY_CACHE,)
    level = "note"
    cost = "it frees no live tensor, and the next step allocates the same blocks again"
    help = "remove it; if memory grows, something still holds a tensor"

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Operation) -> bool:
        return flow.steps.of(event.site) is not None

    def visit_Call(self, node: cst.Call) -> None:
        flow = self.flow
        for emptying in flow.operations(node, _EMPTY_CACHE, with_callees=True):
            site, step = emptying.site, flow.steps.batch_loop(emptying.site)
            if step is None or not self._is_in_every_step(site, step):
                continue
            if not flow.is_at(node, self._call_in(step, site)):
                continue
            report = self.report(
                node,
                "`empty_cache()` is called at every step",
                when=flow.steps.is_long(step)
                & unless(self._hands_on_a_loader(step), "each round may go through a whole loader")
                & unless(not self._is_training(step), "in inference, it may cost little beside a large input")
                & unless(self._has_inner_steps(step), "each round may take so long that it costs little"),
                step=step,
                trail=[repetition(step), mark(site, "the cache is emptied here")],
                fix=partial(_remove, call=node, statement=site.statement)
                if flow.is_at(node, site) and self.is_statement(node)
                else None,
            )
            # Several in one function are one habit.
            report.causes.append((self.code, flow.scope))
            report.aside = "and here too"

    def _is_in_every_step(self, site: Site, step: Loop) -> bool:
        updates = during(self.flow.trace.named("step"), step)
        is_a_step = step.over is not Over.CALLS or step.hook or updates
        if self._is_an_experiment(step):
            return False
        # A `while` around a `try` retries after an error.
        retries = step.source is None and any(hasattr(each, "handlers") for each in body_of(step))
        is_unconditional = all(self._asks_for_a_gpu(guard.test) for guard in site.conditions(step))
        return bool(is_a_step) and is_unconditional and not retries and self.flow.is_own(site)

    def _is_training(self, step: Loop) -> bool:
        return self.flow.steps.trains(step) or bool(step.hook and step.hook.returns_loss)

    def _has_inner_steps(self, step: Loop) -> bool:
        return any(not each.feeds for each in self.flow.steps.inside(step))

    def _is_an_experiment(self, step: Loop) -> bool:
        """Each round builds the model that it trains."""
        models = [call.callee for call in self.flow.steps.models_run_in(step)]
        is_fresh = all(step.spans(home.born) for model in models for home in model.homes())
        return bool(models) and is_fresh and self.flow.steps.trains(step)

    def _hands_on_a_loader(self, step: Loop) -> bool:
        """To code that was not followed, as an epoch's loop does."""
        given = (each.value for each in during(self.flow.reach.escapes, step))
        return step.over is not Over.LOADER and any(is_loader(each) == YES for each in given)

    def _asks_for_a_gpu(self, test: Value | None) -> bool:
        """As `is_available()` and `device.type == "cuda"` do."""
        compared = test.parents if isinstance(test, Test) and test.sign == "==" else ()
        return name_of(test) == "is_available" or "cuda" in map(constant, compared)

    def _call_in(self, step: Loop, site: Site) -> Site | None:
        """The call in the step's own code, if only wrappers lie between."""
        for call in site.stack():
            frame = call.frame
            if frame is step.frame or frame.scope.node is step.node:
                return call
            body = frame.scope.node.body
            is_short = isinstance(body, list) and len(body) <= _WRAPPER_STATEMENTS
            if not is_short or self.flow.steps.calls_in(frame.start, frame.end):
                break
        return None


def _remove(editor: Editor, call: Node, statement: Node) -> Fix | None:
    return editor.fix(
        "remove the call", editor.remove(statement), safe=editor.proves(Proof.can_leave_cache, call)
    )
