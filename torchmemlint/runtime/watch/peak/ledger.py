"""The blocks that are alive on each device, as allocations and the program's moves are replayed in order."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ...census.frames import Place
from ...census.sizes import Path
from .sources import Allocation
from .timeline import DOUBTFUL, FIXED, SCALES

# The time, a method of the ledger's, and its arguments.
Note = tuple[int, Callable[..., None], tuple[Any, ...]]
# A device and an address on it.
Address = tuple[str, int]
Fronts = tuple[dict[int, float], dict[int, float]]

# A later step that only equals the peak explains it no better, least of all if its lines are not traced.
_CLEARLY_HIGHER, _CLEARLY_HIGHER_THAN_TRACED = 1.002, 1.01
# The rest of the last step, after its optimizer's, may be so much higher than that of the others.
_HIGHER_THAN_ANY_STEP = 1.05
# Moments whose fixed bytes differ by less count as one, which bounds their number.
GRAIN = 2**16
_MOST_ACTIVATION_SIZES = 1000
# oneDNN's scratch memory is a multiple of this, and so of any shorter row.
_SCRATCH_ALIGNMENT = 128


@dataclass(eq=False, slots=True)
class Block:
    size: int
    born: int
    # A part of the peak, or the stage that made it until it is known whether it outlives that.
    role: str
    place: Place | None = None
    scaling: int = FIXED
    died: float = math.inf
    # When and where a line last had it in hand, and when one that made graph nodes did.
    read: float = 0
    read_at: Place | None = None
    in_graph: int = 0
    # The lines that have bound a variable to it.
    bound_at: tuple[Place, ...] = ()
    # "model" or "program", if a line there other than the one that made it has computed something from it.
    consumer: str | None = None
    is_cast_weight: bool = False
    # For a block whose release no source would tell of.
    reference: object = None


class Name(NamedTuple):
    path: Path
    bound_at: Place | None


# By a frame's id and a variable, outermost and oldest first.
Names = Mapping[tuple[int, str], Mapping[Block, Name]]


@dataclass
class HighWaterMark:
    """Of one device in one phase."""

    # The most that was seen, and the moment that is described, which may be a little lower.
    highest: int = 0
    bytes: int = 0
    time: int = 0
    step: int = 0
    stage: str = ""
    place: Place | None = None
    is_traced: bool = False
    names: Names = field(default_factory=dict)
    # What was alive then, and is no longer.
    freed: list[Block] = field(default_factory=list)
    # The most bytes for each sample, by grains of fixed bytes: with doubtful blocks as scaling, and as fixed.
    fronts: Fronts = field(default_factory=lambda: ({}, {}))
    # The most that was seen since a workspace was last found, and the fronts that took one for the batch's.
    highest_since: int = 0
    stale_fronts: Fronts = field(default_factory=lambda: ({}, {}))

    def set_fronts_aside(self) -> None:
        self.stale_fronts, self.fronts, self.highest_since = self.best_fronts(), ({}, {}), 0

    def best_fronts(self) -> Fronts:
        """The stale ones count until a later step has gone as high."""
        if self.highest_since * _CLEARLY_HIGHER_THAN_TRACED >= self.highest:
            return self.fronts
        first, second = map(_higher, self.fronts, self.stale_fronts)
        return first, second


def _higher(a: dict[int, float], b: dict[int, float]) -> dict[int, float]:
    return {grains: max(a.get(grains, 0), b.get(grains, 0)) for grains in a.keys() | b.keys()}


class Account:
    def __init__(self) -> None:
        self.blocks: dict[int, Block] = {}
        # By `FIXED`, `SCALES` and `DOUBTFUL`.
        self.totals = [0, 0, 0]
        self.marks: dict[str, HighWaterMark] = defaultdict(HighWaterMark)
        # The phase's mark as it was before allocations that may turn out to prepare another phase.
        self.certain: HighWaterMark | None = None
        # When the peak in loading rose, and to what.
        self.rises = [(0, 0)]

    def add(self, address: int, block: Block) -> None:
        self.blocks[address] = block
        self.totals[block.scaling] += block.size

    def remove(self, address: int, time: int) -> Block | None:
        if block := self.blocks.pop(address, None):
            block.died, block.reference = time, None
            self.totals[block.scaling] -= block.size
            for mark in (*self.marks.values(), self.certain):
                if mark and block.born <= mark.time:
                    mark.freed.append(block)
        return block

    def decide(self, assumed: str, phase: str) -> None:
        """Moves a peak that came since `certain` to the phase that it turned out to prepare."""
        certain, self.certain = self.certain, None
        if certain and phase != assumed:
            risen, self.marks[assumed] = self.marks[assumed], certain
            if risen.time > certain.time and risen.highest > (own := self.marks[phase]).highest:
                self.marks[phase] = replace(risen, fronts=own.fronts, stale_fronts=own.stale_fronts)

    def rescale(self, block: Block, scaling: int) -> None:
        self.totals[block.scaling] -= block.size
        self.totals[scaling] += block.size
        block.scaling = scaling

    def since(self, time: int) -> Iterator[Block]:
        for block in reversed(self.blocks.values()):
            if block.born < time:
                return
            yield block

    def alive_at(self, mark: HighWaterMark) -> list[Block]:
        return [*(block for block in self.blocks.values() if block.born <= mark.time), *mark.freed]


class _Reading(NamedTuple):
    blocks: list[Block]
    place: Place | None
    since: int


class Ledger:
    def __init__(self) -> None:
        self.accounts: dict[str, Account] = defaultdict(Account)
        self.time = self.step = 0
        # When this step began, and the one before it.
        self._step_began = self.last_step_began = 0
        self.phase = "loading"
        # The largest so far in each phase.
        self.batch_sizes: dict[str, int] = {}
        # When a backward pass last showed all that its graph had saved.
        self.last_backward = 0
        self.weight_sizes: set[int] = set()
        # Of the weights of convolutions, as they are and in 16 bits.
        self.filter_sizes: set[int] = set()
        # How many more blocks of each size may be the weights that autocast has converted.
        self.casts: Counter[int] = Counter()
        # While a timeline is being made, the blocks that have died.
        self.freed: list[tuple[Address, Block]] | None = None
        # "forward", "backward", "optimizer", or "between" those.
        self._stage, self._stage_began = "between", 0
        self._place: Place | None = None
        self._is_traced = self._is_in_a_call = False
        self._names: Names = {}
        self._readings: dict[int, _Reading] = {}
        self._activation_sizes: set[int] = set()
        self._last_allocation = 0
        self._rising: Account | None = None

    @property
    def marks(self) -> list[HighWaterMark]:
        return [mark for account in self.accounts.values() for mark in account.marks.values()]

    @property
    def highest(self) -> int:
        return max((mark.highest for mark in self.marks), default=0)

    def replay(self, allocations: list[Allocation], notes: list[Note]) -> None:
        """Both are in the order of time."""
        waiting = notes[::-1]
        for index, (time, device, address, size) in enumerate(allocations):
            while waiting and waiting[-1][0] <= time:
                self._apply(waiting.pop())
            self.time, account = time, self.accounts[device]
            if size < 0 or account is not self._rising:
                self.crest()
            # An address that is used again was released unheard.
            self._remove(device, address)
            if size > 0:
                next_note = waiting[-1][0] if waiting else math.inf
                is_scratch = device == "cpu" and self._is_scratch(allocations[index : index + 3], next_note)
                account.add(address, self._new_block(size, is_scratch))
                self._rising, self._last_allocation = account, time
        while waiting:
            self._apply(waiting.pop())
        self.crest()

    def _is_scratch(self, events: list[Allocation], next_note: float) -> bool:
        """Whether a kernel made the first for itself: it is gone before anything is computed from it."""
        (_, _, address, size), *following = events
        if not (self._is_in_a_call or self._stage == "backward"):
            return False
        # A tensor may be used up in place, but then there are others like it.
        if not self._activation_sizes.isdisjoint((size, size * 2, size / 2)):
            return False
        for time, _, other, change in following:
            if other == address:
                return time < next_note and (size in self.filter_sizes or self._follows_a_result(size))
            # Meanwhile the kernel may make a weight's gradient, or its result from a reordered filter.
            is_of_a_weight = self._stage == "backward" and (
                change in self.weight_sizes or change in self.casts
            )
            if change == size or not (is_of_a_weight or size in self.filter_sizes):
                break
        return False

    def _follows_a_result(self, size: int) -> bool:
        """Scratch comes right after one. So does a tensor that is added into it, but that has its rows."""
        if not (result := self._rising and next(self._rising.since(0), None)):
            return False
        row = result.size / self.batch_sizes.get(self.phase, 1)
        return result.scaling == FIXED or row <= _SCRATCH_ALIGNMENT or size % row > 0

    def _remove(self, device: str, address: int) -> None:
        if block := self.accounts[device].remove(address, self.time):
            if block.is_cast_weight:
                self.casts[block.size] += 1
            if self.freed is not None:
                self.freed.append(((device, address), block))

    def _apply(self, note: Note) -> None:
        self.crest()
        self.time, method, arguments = note
        method(self, *arguments)

    def _new_block(self, size: int, is_scratch: bool) -> Block:
        stage = self._stage
        block = Block(size, self.time, stage, self._place)
        is_like_a_weight = size in self.weight_sizes
        if self.phase == "loading" or stage == "optimizer" or is_scratch:
            block.scaling = FIXED
        elif stage == "between":
            block.scaling = FIXED if is_like_a_weight else DOUBTFUL
        elif stage == "backward" and (is_like_a_weight or size in self.casts):
            block.scaling = DOUBTFUL if size in self._activation_sizes else FIXED
        elif self.casts.get(size):
            self.casts[size] -= 1
            block.is_cast_weight = True
        else:
            block.scaling = DOUBTFUL if is_like_a_weight else SCALES
            if len(self._activation_sizes) < _MOST_ACTIVATION_SIZES:
                self._activation_sizes.add(size)
        return block

    def crest(self, account: Account | None = None) -> None:
        """Looks at a total that has stopped rising."""
        account, self._rising = account or self._rising, None
        if account is None:
            return
        fixed, scaling, doubtful = account.totals
        total, mark = fixed + scaling + doubtful, account.marks[self.phase]
        batch = self.batch_sizes.get(self.phase, 1)
        for front, part in zip(mark.fronts, (scaling + doubtful, scaling), strict=True):
            if part / batch > front.get((total - part) // GRAIN, -1):
                front[(total - part) // GRAIN] = part / batch
        mark.highest, mark.highest_since = max(mark.highest, total), max(mark.highest_since, total)
        if self.phase == "loading" and total > account.rises[-1][1] * _CLEARLY_HIGHER:
            account.rises.append((self.time, total))
        if total > mark.bytes * self._margin(mark):
            mark.bytes, mark.time, mark.step, mark.stage = total, self.time, self.step, self._stage
            mark.place, mark.is_traced, mark.names = self._place, self._is_traced, self._names
            mark.freed.clear()

    def _margin(self, mark: HighWaterMark) -> float:
        if mark.is_traced != self._is_traced:
            return _CLEARLY_HIGHER_THAN_TRACED if mark.is_traced else 1 / _CLEARLY_HIGHER
        return 1 if mark.step == self.step else _CLEARLY_HIGHER

    def find(self, address: Address) -> Block | None:
        account = self.accounts.get(address[0])
        return account.blocks.get(address[1]) if account else None

    def disown(self, account: Account, workspaces: list[Block]) -> None:
        for block in workspaces:
            block.role = "other"
            account.rescale(block, FIXED)
            self._activation_sizes.discard(block.size)
        for mark in account.marks.values() if workspaces else ():
            mark.set_fronts_aside()

    def forget_blocks(self) -> None:
        """For when allocations have gone unheard."""
        self.tracing_ended(False)
        self.freed = None
        for device, account in self.accounts.items():
            for address in list(account.blocks):
                self._remove(device, address)

    # What follows is noted as the program runs, and applied in its turn.

    def keep_freed(self, is_wanted: bool) -> None:
        self.freed = [] if is_wanted else None

    def phase_assumed(self) -> None:
        for account in self.accounts.values():
            if not account.certain and (mark := account.marks.get(self.phase)):
                fronts = dict(mark.fronts[0]), dict(mark.fronts[1])
                account.certain = replace(mark, freed=list(mark.freed), fronts=fronts)

    def phase_began(self, phase: str, batch_size: int | None) -> None:
        for account in self.accounts.values():
            account.decide(self.phase, phase)
        self.phase = phase
        if batch_size:
            self.batch_sizes[phase] = max(batch_size, self.batch_sizes.get(phase, 0))

    def steps_ended(self) -> None:
        """What has come since the last one is a phase of its own, if it went higher than they did."""
        for account in self.accounts.values():
            steps, risen = account.certain, account.marks.get(self.phase)
            if steps and risen and risen.highest > steps.highest * _HIGHER_THAN_ANY_STEP:
                # It may still grow with the batch.
                account.marks[self.phase] = replace(steps, fronts=risen.best_fronts())
                account.marks["finishing"] = risen

    def stage_began(self, stage: str, step: int, place: Place | None) -> None:
        # A forward pass need not call a module.
        for account in self.accounts.values() if (self._stage, stage) == ("between", "backward") else ():
            for block in account.since(self._stage_began):
                block.role = "forward" if block.role == "between" else block.role
        if step != self.step:
            self.last_step_began, self._step_began = self._step_began, self.time
        self._stage, self._stage_began, self.step = stage, self.time, step
        self._is_in_a_call = stage == "forward"
        if not self._is_traced:
            self._place = place

    def stage_left(self, role: str) -> None:
        """What outlives a backward pass is a gradient, and what outlives an update is the optimizer's."""
        for account in self.accounts.values():
            for block in account.since(self._stage_began):
                # An activation's gradient is kept for a gradient penalty, and grows with the batch.
                if block.scaling == SCALES and block.size in self._activation_sizes:
                    continue
                block.role = role
                account.rescale(block, FIXED)

    def call_ended(self, made_a_graph: bool) -> None:
        self._is_in_a_call = False
        if not self._is_traced:
            self._place = None
        for account in self.accounts.values() if made_a_graph else ():
            for block in account.since(self._stage_began):
                block.in_graph = self.time

    def batch_came(self, addresses: list[Address]) -> None:
        for address in addresses:
            if (block := self.find(address)) and block.role in ("between", "forward", "optimizer", "other"):
                block.role = "other"
                self.accounts[address[0]].rescale(block, SCALES)

    def released(self, address: Address, block: Block) -> None:
        if self.find(address) is block:
            self._remove(*address)

    def moved_to(self, place: Place | None) -> None:
        self._place, self._is_traced = place, True

    def reading_began(self, reader: int, addresses: list[Address], place: Place | None) -> None:
        blocks = list(filter(None, map(self.find, addresses)))
        self._readings[reader] = _Reading(blocks, place, self.time)
        for block in blocks:
            block.read = math.inf

    def reading_ended(self, reader: int, made_a_graph: bool) -> None:
        if reading := self._readings.pop(reader, None):
            for block in reading.blocks:
                block.read, block.read_at = self.time, reading.place or block.read_at
                block.in_graph = self.time if made_a_graph else block.in_graph
                has_computed = self._last_allocation > reading.since and reading.place != block.place
                if has_computed and block.consumer != "model":
                    block.consumer = "model" if self._is_in_a_call else "program"

    def graph_shown(self) -> None:
        self.last_backward = self.time

    def bound(self, frame: int, variable: str, paths: dict[Address, Path], place: Place | None) -> None:
        before = self._names.get((frame, variable), {})
        found = ((block, path) for address, path in paths.items() if (block := self.find(address)))
        now = {block: before.get(block) or Name(path, place or block.place) for block, path in found}
        for block, name in now.items():
            if name.bound_at and name.bound_at not in block.bound_at:
                block.bound_at += (name.bound_at,)
        # Each mark keeps the names as they were at its time.
        if now != before:
            self._names = {**self._names, (frame, variable): now}

    def frame_ended(self, frame: int) -> None:
        self._names = {key: names for key, names in self._names.items() if key[0] != frame}

    def tracing_ended(self, with_the_program: bool) -> None:
        """From now on, any line may read what is still alive."""
        if self._is_traced and not with_the_program:
            for account in self.accounts.values():
                for block in account.blocks.values():
                    block.read = math.inf
        self._is_traced, self._place, self._names = False, None, {}
        self._readings.clear()
