"""The one question: does a graph outlive the step that made it, with no later use that needs it?"""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import cached_property

from torchmemlint.flow.python_module import Module
from torchmemlint.flow.reach import Reach
from torchmemlint.flow.roles import PER_BATCH, Role, Roles
from torchmemlint.flow.sites import Frame, Loop, Site, enclosing_loops
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.trace import Backward, Trace
from torchmemlint.flow.values import Value, owners
from torchmemlint.knowledge import frameworks
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax.outline import Block

_MAKES_LOSS = re.compile(r"loss|forward|objective|penalty|closure", re.I)
_RESETS_STATE = re.compile(r"reset(?!_param)|detach|repackage|clear|^init_?(hidden|state)", re.I)


class Fate(Enum):
    FREED = auto()  # backward() has freed the activations, and the graph's nodes stay
    KEPT = auto()  # the activations stay too
    RAISES = auto()  # the next backward() runs into the freed graph
    RETAINED = auto()  # each backward() runs through all earlier steps
    UNSEEN = auto()  # the steps are taken out of sight, so any of these


def shared_name(target: n.Expr | None, frame: Frame) -> str:
    """How other functions would name a holder: ".attribute", or a global's name. A local has none."""
    while isinstance(target, n.Index):
        target = target.value
    if isinstance(target, n.Attr):
        return f".{target.name}"
    is_global = isinstance(target, n.Name) and (frame.function is None or target.id not in frame.cells)
    return n.last_name(target) if target and is_global else ""


class Need:
    def __init__(self, trace: Trace, module: Module, reach: Reach, roles: Roles) -> None:
        self._trace = trace
        self._module = module
        self._reach = reach
        self._roles = roles

    def is_fresh(self, source: Value | None, loop: Loop) -> bool:
        """Made anew in each round of `loop`. One graph per pass over a data set is too few to count."""
        if source is None or not loop.spans(source.born):
            return False
        loops = enclosing_loops(source.site.context)
        inner = loops[: loops.index(loop)] if loop in loops else []
        return not any(
            each.over == "batches" or (each.moves_items and self._roles[each] in PER_BATCH) for each in inner
        )

    def fate(
        self, holder: Value, name: str, source: Value, loop: Loop, site: Site, is_chain: bool
    ) -> Fate | None:
        """What becomes of the graph from `source` that `holder` takes at `site`; None if it may be needed."""
        role, reach = self._roles[loop], self._reach
        if role is Role.PART or reach.is_needed_outside(holder, loop):
            return None
        visit = reach.backpropagated.get(source)
        # Where only a backward pass shows that there is a graph, that pass must be on this path.
        is_only_proved = source.site.context.grad is None or source.link is Link.OPAQUE
        if is_only_proved and (visit is None or not _on_path(visit, site)):
            return None
        if holder in reach.first_need:
            use = reach.backpropagated.get(holder)
            if not is_chain or use is None or reach.first_need[holder].how != "backward":
                return None
            return Fate.RAISES if use.frees else Fate.RETAINED
        if role is Role.FORWARD:
            return Fate.UNSEEN if is_chain and not self.is_reset_elsewhere(name, site) else None
        if visit and loop.spans(visit.site.time) and _on_path(visit, site):
            return Fate.FREED if visit.frees else Fate.KEPT if not self._may_be_wanted(holder, name) else None
        if visit and not _on_path(visit, site) and loop.parent and loop.parent.over == "calls":
            return None
        if self.is_wanted_by_name(name) or holder in reach.maybe_needed or self._last_blind_pass > loop.start:
            return None
        if not reach.escapes(holder) or self._is_trained(source, loop) or self._is_evaluated(source):
            return Fate.KEPT
        # A module's own method leaves the grad mode to its caller, as `forward` does.
        is_loss = loop.frame.is_of_module or self._is_returned_as_loss(holder)
        return Fate.KEPT if role is Role.LOADER and not is_loss else None

    def _may_be_wanted(self, holder: Value, name: str) -> bool:
        return (
            self.is_wanted_by_name(name)
            or self._is_returned_as_loss(holder)
            or holder in self._reach.maybe_needed
        )

    def _is_returned_as_loss(self, holder: Value) -> bool:
        frame = self._reach.returned.get(holder) if holder in self._reach.left_behind else None
        return bool(frame and frame.function and _MAKES_LOSS.search(frame.function.name))

    def is_wanted_by_name(self, name: str) -> bool:
        """Code that was not followed names the holder and may backpropagate it."""
        return any(
            "backward" in block.words or "grad" in block.words or _MAKES_LOSS.search(block.name)
            for block in self._naming(name)
        )

    def _naming(self, name: str, followed_by: str = "") -> Iterator[Block]:
        """The functions that were not followed and that name the holder."""
        pattern = re.compile(rf"{re.escape(name)}\b{followed_by}")
        for block in self._module.mentions.get(name.lstrip("."), []):
            is_unseen = block.name not in ("", "__init__") and block not in self._trace.entered
            if is_unseen and pattern.search(block.code):
                yield block

    def is_reset_elsewhere(self, name: str, site: Site) -> bool:
        """The module's users are given a way to cut its state, so they may well do so at each step."""
        if any(self._naming(name, r".*detach_")):
            return True
        module, receiver, name = site.frame.module, site.frame.receiver, name.lstrip(".")
        writers = [
            block for block in module.attribute_writers.get(name, []) if block not in self._trace.entered
        ]
        if writers:
            return True
        if receiver is None or receiver.cls is None:
            return False
        cell = (receiver.fields or {}).get(name)
        if cell is None or _is_buffer(name, receiver):
            return False
        blocks = [base.block for base in receiver.cls.lineage or [] if base.block]
        return any(_RESETS_STATE.search(method) for block in blocks for method in block.methods)

    def is_released_each_step(self, name: str) -> bool:
        """Another of the framework's per-batch hooks handles the holder."""
        others = self._naming(name, r"\s*(=[^=]|\.(clear|pop|detach))")
        return any(block.name in frameworks.STEP_NAMES for block in others)

    @cached_property
    def _last_blind_pass(self) -> int:
        """When a loss that came from nowhere in sight was last backpropagated. It may need any graph."""
        roots = [(event.site.time, event.root) for event in self._trace.backwards if event.how == "backward"]
        return max((time for time, root in roots if _is_from_nowhere(root)), default=0)

    @cached_property
    def _trained(self) -> dict[Value, list[Backward]]:
        trained: dict[Value, list[Backward]] = {}
        for value, event in self._reach.backpropagated.items():
            if value.made_by and event.frees:
                trained.setdefault(owners(value.made_by)[-1], []).append(event)
        return trained

    def _is_trained(self, source: Value, loop: Loop) -> bool:
        """The weights behind `source` are updated in `loop`, which makes its older graphs useless."""
        events = self._trained.get(owners(source.made_by)[-1], []) if source.made_by else []
        return self._roles[loop] in PER_BATCH and any(loop.spans(event.site.time) for event in events)

    @cached_property
    def _evaluated(self) -> set[Value]:
        return {value for event in self._trace.forwards if event.in_eval for value in event.made}

    def _is_evaluated(self, source: Value) -> bool:
        loops = self._roles.steps(source.site.context)
        return source in self._evaluated and bool(loops) and self._roles[loops[0]] in PER_BATCH


def _is_from_nowhere(value: Value) -> bool:
    while len(value.parents) == 1 and value.link is not Link.DATA and value.op is not Op.FORWARD:
        value = value.parents[0]
    return value.kind is Kind.PLAIN or (value.op is Op.CALL and not value.parents)


def _is_buffer(name: str, module: Value) -> bool:
    pattern = re.compile(rf"""register_buffer\(\s*['"]{re.escape(name)}['"]""")
    blocks = [base.block for base in (module.cls.lineage or [] if module.cls else []) if base.block]
    return any(pattern.search(block.source.text) for block in blocks)


def _on_path(visit: Backward, site: Site) -> bool:
    """No condition rules out that both the backward pass and `site` are reached in one step."""
    held = {guard.key: guard.holds for guard in visit.site.context.guards}
    if any(held.get(guard.key, guard.holds) != guard.holds for guard in site.context.guards):
        return False
    is_switched = visit.root.site.context.grad is None or visit.site.context.grad is None
    return not is_switched or all(guard.implied or guard.key in held for guard in site.context.guards)
