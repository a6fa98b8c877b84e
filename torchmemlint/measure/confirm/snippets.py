"""Confirms findings by running code cut from their files."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace

from torchmemlint.findings import IN_A_TEST
from torchmemlint.measure.child import Child, running
from torchmemlint.measure.confirm.claims import VIEWS
from torchmemlint.measure.confirm.judge import unless_a_use_is_due, unless_early
from torchmemlint.measure.confirm.options import Options
from torchmemlint.measure.confirm.records import Process, Record, scale_of
from torchmemlint.measure.confirm.results import Confirmation, Judgement, Rate, Result
from torchmemlint.measure.confirm.targets import Target
from torchmemlint.measure.events import Event
from torchmemlint.measure.processes import (
    BOOT_FOLDER,
    LaunchError,
    available_memory,
    launch_folder,
    no_gpu,
)
from torchmemlint.measure.units import size
from torchmemlint.runtime.confirm.plan import Plan, Snippet
from torchmemlint.runtime.launch import Launch
from torchmemlint.source import imports

_MOST_MEMORY = 8 * 2**30
# Importing torch from a cold network disk can take this long.
_SECONDS_TO_START = 300
# A remedy that leaves more than this share of the cost has not removed it.
_UNCHANGED = 0.95


@dataclass
class _Batch:
    """What one process made of its snippets."""

    process: Process = field(default_factory=Process)
    torch: str | None = None
    gpu: str | None = None
    # Why each GPU that was passed over could not be used.
    unusable: list[str] = field(default_factory=list)
    begun: list[int] = field(default_factory=list)
    done: dict[int, Event] = field(default_factory=dict)
    # Why the snippet that had begun did not finish.
    interruption: str = ""

    def add(self, _: int, event: Event) -> None:
        match event["kind"]:
            case "torch":
                self.torch = event["version"]
            case "chosen":
                self.gpu = event["gpu"]
            case "unusable":
                self.unusable.append(f"{event['gpu']} could not be used: {event['reason']}")
            case "begin":
                self.begun.append(event["site"])
            case "done":
                self.done[event["site"]] = event
            case _:
                self.process.add(event)


def confirm_snippets(targets: Sequence[Target], options: Options) -> Confirmation:
    results = [target.blank for target in targets]
    pending = {index: target for index, target in enumerate(targets) if target.written}
    confirmation = Confirmation("snippets")
    # A snippet that hangs or crashes takes only itself with it: the rest go to a new process.
    while pending:
        batch = _run_batch(list(pending.values()), options, len(targets))
        notes = tuple(f"{reason}." for reason in batch.unusable)
        confirmation = Confirmation("snippets", batch.gpu or "cpu", batch.torch, notes=notes)
        for index, target in list(pending.items()):
            if target.site.id in batch.begun:
                done = target.site.id in batch.done
                results[index] = (
                    _result(target, batch, options) if done else target.inconclusive(batch.interruption)
                )
                del pending[index]
    return replace(confirmation, results=tuple(results))


def _run_batch(targets: list[Target], options: Options, total: int) -> _Batch:
    python = options.python or sys.executable
    # The child starts in another folder.
    command = [os.path.abspath(shutil.which(python) or python) if os.sep in python else python]
    command += ["-B", os.path.join(BOOT_FOLDER, "sitecustomize.py")]
    limit = min(available_memory() // 2, _MOST_MEMORY)
    snippets = [
        Snippet(target.written, target.remedied, target.needs_gpu and not target.claim.time)
        for target in targets
        if target.written
    ]
    plan = Plan(options.steps, [], snippets, options.timeout, not options.steps_given, imports.__file__)
    batch = _Batch()
    with (
        launch_folder() as folder,
        open(os.path.join(folder, "output"), "w+", errors="replace") as output,
    ):
        launch = Launch(
            "confirm.snippet.experiments",
            asdict(plan),
            folder,
            limit,
            options.device,
            is_trial=True,
            card=options.card,
        )
        environment = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), launch.folder)
        # Threads that spin while they wait make small operations crawl on a busy machine.
        environment["OMP_WAIT_POLICY"] = os.environ.get("OMP_WAIT_POLICY", "PASSIVE")
        with running(
            command,
            launch,
            batch.add,
            environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        ) as child:
            timed_out = _follow(child, batch, targets, options, total)
        output.seek(0)
        written = output.read()
    if child.interrupts:
        raise KeyboardInterrupt
    if os.environ.get("TORCHMEMLINT_TRACEBACK"):
        sys.stderr.write(written)
    if "refused" in child.halts.values():
        raise LaunchError(child.refusal)
    if "no GPU" in child.halts.values():
        raise LaunchError("; ".join(batch.unusable)) if batch.unusable else no_gpu(options.device)
    if not batch.begun:
        raise _failure_to_start(child, python, written.strip().rpartition("\n")[2][:300])
    if timed_out:
        batch.interruption = (
            f"the snippet took more than {options.timeout:g} s; raise --timeout, or use --run"
        )
    elif "memory" in child.halts.values():
        batch.interruption = f"the snippet needed more than {size(limit)} of memory; use --run"
    else:
        batch.interruption = f"the snippet ended its process, with status {child.status}"
    return batch


def _follow(child: Child, batch: _Batch, targets: list[Target], options: Options, total: int) -> bool:
    """Whether time ran out."""
    names = {target.site.id: f"{target.blank.path}:{target.blank.line}" for target in targets}
    begun, deadline = 0, time.monotonic() + _SECONDS_TO_START
    while child.status is None and not child.halts and not child.interrupts:
        if time.monotonic() > deadline:
            return True
        child.look()
        if len(batch.begun) > begun:
            begun, deadline = len(batch.begun), time.monotonic() + options.timeout
        doing = names[batch.begun[-1]] if begun else "importing torch"
        options.progress(doing, total - len(targets) + len(batch.done), total)
    return False


def _failure_to_start(child: Child, python: str, last_words: str) -> LaunchError:
    if child.started and not child.torch and child.status is not None:
        return LaunchError(
            f"confirm needs torch, which {python} cannot import ({last_words}); install it with "
            "`pip install torch` (the `confirm` extra), or give --python the Python that has it"
        )
    return LaunchError(
        f"{python} could not start the experiments" + (f": {last_words}" if last_words else "")
    )


def _result(target: Target, batch: _Batch, options: Options) -> Result:
    site, done, process = target.site, batch.done[target.site.id], batch.process
    on_gpu = batch.gpu is not None
    written = process.records.get((site.id, done.get("written")), Record())
    remedied = process.records.get((site.id, done.get("remedied")))

    def judged(record: Record) -> Judgement:
        return target.judged(record, on_gpu, bool(options.card), scale_of(record, [record]))

    before = judged(written)
    after = judged(remedied) if remedied and before.confirms else None
    if after and after.verdict == "inconclusive":
        after = None
    stand_ins = done.get("stand_ins", False)
    enlarged = process.records.get((site.id, done.get("enlarged")))
    holds_at_any_size = enlarged and VIEWS in target.claim.slopes and judged(enlarged).verdict == "none"
    if before.confirms and (failure := done.get("failure")):
        before, after = Judgement("inconclusive", failure), None
    elif doubt := _overturning(before, done, lambda run: judged(process.records[site.id, run])):
        before, after = Judgement("inconclusive", f"{before.reason}; {doubt}, so use --run"), None
    elif before.confirms and target.doubt not in (None, IN_A_TEST) and (stand_ins or done.get("assumptions")):
        reason = f"{before.reason}, but a snippet that is set up by guesses cannot settle the doubt"
        before, after = Judgement("inconclusive", f"{reason} ({target.doubt}); use --run"), None
    elif not before.confirms and (blind := done.get("blind")):
        before = Judgement("inconclusive", f"{before.reason}, but {blind}" if written.ran else blind)
    elif before.verdict == "none" and stand_ins and target.claim.needs_real_sizes and not holds_at_any_size:
        before = Judgement("inconclusive", f"with stand-ins, {before.reason}; use --run")
    elif before.verdict == "none" and done.get("is_cut_short"):
        before = unless_early(before, site, written)
    elif done.get("is_cut_short") and not (due := unless_a_use_is_due(before, site, written)).confirms:
        before, after = due, None
    elif after and after.confirms:
        before = _less_what_remains(before, after, attributed=target.claim.is_of_a_holder)
    # What the holder collects is no part of a rule's claim. The reason still tells of it.
    if before.collected and target.blank.code and not written.last.doubt:
        before = replace(before, collected=None, curve=())
    assumptions = (*target.blank.assumptions, *done.get("assumptions", ()), *before.assumptions)
    if stand_ins:
        assumptions += ("Sizes come from stand-ins, and say nothing of the real program's.",)
    return replace(
        target.blank,
        judgement=before,
        remedied=after,
        usage=written.usage(),
        assumptions=assumptions,
        stand_ins=stand_ins,
    )


def _overturning(verdict: Judgement, done: Event, judged: Callable[[int], Judgement]) -> str | None:
    """What the verdict rests on that the source does not settle."""
    if verdict.verdict == "inconclusive":
        return None
    doubts: list[str] = []
    # One caller that leaks is enough to confirm, but it takes all of them to refute.
    for run, subject in (*done["challenges"], *(() if verdict.confirms else done["other_callers"])):
        other = None if run is None else judged(run)
        if other is None:
            doubts.append(f"that may depend on {subject}, which was not tried")
        elif other.verdict == "inconclusive":
            doubts += [] if verdict.confirms else [f"that may depend on {subject}"]
        elif other.confirms != verdict.confirms:
            return f"that depends on {subject}"
    # What kept the first run from seeing kept these too, and is the better reason.
    return doubts[0] if doubts and (verdict.confirms or not done.get("blind")) else None


def _less_what_remains(before: Judgement, after: Judgement, attributed: bool) -> Judgement:
    """Only what the remedy removes belongs to the line, unless the line was seen to add to its holder."""
    if before.verdict != after.verdict:
        return before
    if _cost(after) < _UNCHANGED * _cost(before):
        was, left = before.excess, after.excess
        device = None if was.device is None else was.device - (left.device or 0)
        host = None if was.host is None else was.host - (left.host or 0)
        return replace(
            before, excess=Rate(device, host), reason=f"{before.reason}; the fix removes a part of it"
        )
    if attributed:
        return replace(before, reason=f"{before.reason}; the fix of this line alone does not stop it")
    return Judgement("inconclusive", f"{before.reason}, but it is the same with the fix")


def _cost(judgement: Judgement) -> float:
    return judgement.excess.total or judgement.peak_bytes or judgement.seconds or 0
