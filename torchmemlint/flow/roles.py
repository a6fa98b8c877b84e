"""Which loops are steps, and which only run over the parts of one."""

from __future__ import annotations

from enum import Enum, auto

from torchmemlint.flow.sites import Context, Loop, enclosing_loops
from torchmemlint.flow.trace import Trace
from torchmemlint.knowledge import frameworks

# A loop of fewer rounds is over parts, such as heads or crops; or, if it trains, too short to matter.
_FEW_ROUNDS = 17
_FEW_TRAINING_ROUNDS = 5


class Role(Enum):
    PART = auto()
    LOADER = auto()  # over a data loader, or a framework's hook for each batch
    TRAINING = auto()  # each round runs a backward pass
    BATCHES = auto()  # each round takes something new to the device
    FORWARD = auto()  # the calls of a module, from out of sight
    OTHER = auto()


PER_BATCH = (Role.LOADER, Role.TRAINING, Role.BATCHES)


class Roles:
    def __init__(self, trace: Trace) -> None:
        self._trains: set[Loop] = set()
        self.with_backward: set[Loop] = set()
        for event in trace.backwards:
            if event.how == "backward":
                loops = enclosing_loops(event.site.context)
                self.with_backward.update(loops)
                self._trains.update([loop for loop in loops if not _is_short(loop, _FEW_TRAINING_ROUNDS)][:1])
        self._roles: dict[Loop, Role] = {}
        self._inside_batch: set[Loop] = set()
        # Loops such as those over epochs, which have a loop over batches in them.
        self.around_batches: set[Loop] = set()
        for loop in trace.loops:
            parent = loop.parent
            if parent and (parent in self._inside_batch or self._roles.get(parent) in PER_BATCH):
                self._inside_batch.add(loop)
            self._roles[loop] = self._decide(loop)
            while self._roles[loop] in PER_BATCH and parent and parent not in self.around_batches:
                self.around_batches.add(parent)
                parent = parent.parent

    def __getitem__(self, loop: Loop) -> Role:
        return self._roles.get(loop, Role.PART)

    def steps(self, context: Context) -> list[Loop]:
        """The steps that `context` lies in, innermost first."""
        return [loop for loop in enclosing_loops(context) if self[loop] is not Role.PART]

    def batch_loop(self, context: Context) -> Loop | None:
        """The innermost step around `context`, if it is taken once per batch."""
        loop = next(iter(self.steps(context)), None)
        if loop is None or self[loop] not in PER_BATCH:
            return None
        return loop if self[loop] is Role.LOADER or loop not in self.around_batches else None

    def _decide(self, loop: Loop) -> Role:
        if loop.hook is frameworks.FORWARD:
            return Role.FORWARD
        if loop.hook and loop.hook.repeats:
            return Role.LOADER
        if loop.over == "batches" and not loop.frame.in_forward:
            return Role.LOADER
        if loop in self._trains:
            return Role.TRAINING
        if (
            loop.over == "calls"
            or loop.frame.in_forward
            or loop in self._inside_batch
            or _is_short(loop, _FEW_ROUNDS)
        ):
            return Role.PART
        if loop.moves_items and not loop.runs_along_tensor:
            return Role.BATCHES
        # A module's own methods make up its forward pass, whatever they are called.
        if loop.runs_along_tensor or loop.frame.is_of_module:
            return Role.PART
        return Role.BATCHES if loop.draws_batches else Role.OTHER


def _is_short(loop: Loop, rounds: int) -> bool:
    return loop.over == "parts" or (
        loop.over == "anything" and loop.count is not None and loop.count < rounds
    )
