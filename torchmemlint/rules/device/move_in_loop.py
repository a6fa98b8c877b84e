"""The same module or the same host tensor is moved to the device at each step.

Moving a module that is already there allocates nothing, but walks all its parameters: it is a habit to
drop, not a leak. A host tensor that never changes is copied again each time, and the step waits for it.

Moving each batch is right, and is left alone. So are a module that the loop also moves back, and tensors
known to have fewer than 1,000 elements. A move in a loop that has inner loops of steps is a suspect.

## Bad

```python
def train(model, loader, optimizer):
    for x in loader:
        model.cuda()
        optimizer.zero_grad()
        model(x.cuda()).mean().backward()
        optimizer.step()
```

## Good

```python
def train(model, loader, optimizer):
    model.cuda()
    for x in loader:
        optimizer.zero_grad()
        model(x.cuda()).mean().backward()
        optimizer.step()
```

## Fix

Hoists an unconditional move out of the loop. It is safe only if the move names just a device, and surely
runs: the loop goes through a list or a `range` that cannot be empty. A loader may be empty. Besides:

- A module must be a [plain network](../usage.md#safe-fixes) that is only called, trained and moved to that
  device.
- A tensor must have no graph, and both it and its copy must only be read.
"""

from __future__ import annotations

from functools import partial

import libcst as cst

from torchmemlint.analysis.flow.answers import unless
from torchmemlint.analysis.flow.lineage import ingredients, name_of
from torchmemlint.analysis.flow.modules import is_module
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.flow.sizes import elements_of
from torchmemlint.analysis.flow.steps import body_of, during, repetition, varies
from torchmemlint.analysis.values.base import Loop, Role, Site, Value
from torchmemlint.analysis.values.data import Carried, Const, Plain, Tensor, Test
from torchmemlint.analysis.values.trace import Move
from torchmemlint.findings import Fix
from torchmemlint.rules.edits import Editor
from torchmemlint.rules.patterns import dotted, last_name, receiver, targets
from torchmemlint.rules.rule import Rule
from torchmemlint.rules.safety.proof import Proof

# Below this many elements, a copy takes less time than the call that asks for it.
_SMALL_TENSOR = 1000


class MoveInLoop(Rule):
    code, name = "TML201", "move-in-loop"
    summary = "The same module or tensor is moved at each step"
    measure = "move"
    needs_gpu = True
    watches = (Move,)
    level = "note"
    help = "move it once, before the loop"

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Move) -> bool:
        loop = site.context.loop
        return site is event.site and loop is not None and event.value.subject.born < loop.start

    def visit_Call(self, node: cst.Call) -> None:
        """`model.to(device)`, `table.cuda()`"""
        moved = receiver(node)
        for move in self.flow.events(node, Move) if dotted(moved) else ():
            step = self.flow.steps.batch_loop(move.site)
            if moved and step and self._is_the_same_each_step(move, step):
                self.check(node, moved, move, step)

    def _is_the_same_each_step(self, move: Move, step: Loop) -> bool:
        site, subject = move.site, move.value.subject
        # A helper that moves what it is given does so for all its callers, and is right to.
        is_written_in_step = site.frame is step.frame or site.frame.scope.node is step.node
        if not is_written_in_step or site.context.loop is not step or site.context.depth:
            return False
        # Every batch is on the same device.
        is_elsewhere = move.target and name_of(move.target) != "device" and varies(move.target, step)
        is_chosen = move.value.index or subject.fetched_from or is_elsewhere
        if subject.born >= step.start or is_chosen:
            return False
        moves = [each for each in during(self.flow.trace.moves, step) if each.value.subject is subject]
        devices = {each.target.subject for each in moves if not isinstance(each.target, Const | Plain | None)}
        stays = len(devices) < 2 and all(each.place == "device" for each in moves)
        return stays and all(_is_a_setting(guard.test, step) for guard in site.conditions(step))

    def check(self, node: cst.Call, moved: cst.BaseExpression, move: Move, step: Loop) -> None:
        flow, subject = self.flow, move.value.subject
        calls = [each for each in flow.trace.calls if each.callee is subject]
        if is_module(subject) or any(map(flow.modules.runs, calls)):
            cost = "after the first step it allocates nothing, but still walks every parameter"
            hoist = self._hoist_move
        elif self._is_constant_on_host(move.value, step):
            cost = "the tensor never changes, yet each step copies it again and waits for the copy"
            hoist = self._hoist_copy
        else:
            return
        given = {dotted(each) for each in self.syntax.walk(*(each.value for each in node.args))}
        is_unconditional = move.site.statement in body_of(step) and move.site.context.guards == step.guards
        calls_of_each_round = (e for e in flow.steps.models_run_in(step) if not e.site.conditions(step))
        has_inner_steps = any(flow.steps.of(each.site) is not step for each in calls_of_each_round)
        self.report(
            node,
            f"{self.quoted(moved)} is moved to the device again at every step",
            when=unless(has_inner_steps, "each round has steps of its own, beside which this costs little"),
            cost=cost,
            step=step,
            holder=moved,
            trail=[repetition(step), self.mark(node, "it is moved here")],
            rests_on=(each.result for each in calls if each.result),
            fix=partial(hoist, node=node, step=step) if is_unconditional and not given & step.binds else None,
        )

    def _is_constant_on_host(self, tensor: Value, step: Loop) -> bool:
        if not isinstance(tensor, Tensor) or tensor.place != "host" or tensor.has_role(Role.LEAF):
            return False
        size, escape = elements_of(tensor), self.flow.reach.last_escape.get(tensor)
        if (size is not None and size < _SMALL_TENSOR) or self.flow.has_graph(tensor):
            return False
        # An array that shares its memory can be changed without naming it.
        if tensor.name == "from_numpy" or (escape and escape.site.time > step.start):
            return False
        return not any(each is tensor and step.spans(site.time) for site, each in self.flow.trace.mutations)

    def _hoist_move(self, editor: Editor, node: cst.Call, step: Loop) -> Fix | None:
        match statement := self.statement:
            case cst.Expr() if statement.value is node:
                pass
            case cst.Assign() if statement.value is node and {*map(dotted, targets(statement))} == {
                dotted(receiver(node))
            }:
                pass
            case _:
                return None
        return editor.fix(
            "move it before the loop",
            editor.insert_before(step.node, editor.code(statement)),
            editor.remove(statement),
            safe=editor.proves(Proof.can_hoist, node, step.node, True),
        )

    def _hoist_copy(self, editor: Editor, node: cst.Call, step: Loop) -> Fix | None:
        name = f"{last_name(receiver(node))}_on_device"
        if any(name in each.locals | each.uses.names for each in self.module.scopes):
            return None
        return editor.fix(
            "copy it once, before the loop",
            editor.insert_before(step.node, f"{name} = {editor.code(node)}"),
            editor.replace(node, name),
            safe=editor.proves(Proof.can_hoist, node, step.node, False),
        )


def _is_a_setting(test: Value | None, step: Loop) -> bool:
    """The condition is the same in every round."""
    for value in ingredients(test, step.start) if test else ():
        if isinstance(value, Carried):
            if value.next is not value:
                return False
        elif value.born > step.start and (type(value) not in (Plain, Test) or value.link):
            return False
    return test is not None
