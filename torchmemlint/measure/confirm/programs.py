"""Confirms findings by watching the real program."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace

from torchmemlint.measure.confirm.judge import unless_a_use_is_due, unless_early
from torchmemlint.measure.confirm.options import Options
from torchmemlint.measure.confirm.records import Process, Record, scale_of
from torchmemlint.measure.confirm.results import Confirmation, Judgement, Rate, Result, Unexplained
from torchmemlint.measure.confirm.targets import Target
from torchmemlint.measure.events import Event
from torchmemlint.measure.processes import Ending, with_python
from torchmemlint.measure.trial import Trial, memory_limit, run_trial
from torchmemlint.measure.units import size
from torchmemlint.measure.watch.collector import Collector
from torchmemlint.measure.watch.results import Leak, Results
from torchmemlint.runtime.confirm.plan import Plan, Site
from torchmemlint.source.disk import relative_path

# A line may be behind growth only if so much of that came while its own loop ran.
_SHARE_IN_ITS_LOOP = 0.5


def confirm_program(targets: Sequence[Target], command: Sequence[str], options: Options) -> Confirmation:
    watched = [target for target in targets if target.written and not target.site.path.endswith(".ipynb")]
    sites = [target.site for target in watched]
    limit = memory_limit()
    processes: dict[int, Process] = defaultdict(Process)

    def show(doing: str) -> None:
        steps = min((process.last_step for process in processes.values() if process.last_step), default=0)
        options.progress(doing, min(steps, options.steps), options.steps)

    def hear(process: int, event: Event) -> None:
        processes[process].add(event)
        collector.hear(process, event)

    collector = Collector()
    trial = Trial(
        keep_writes=options.keep_writes,
        grace=options.grace,
        timeout=options.timeout,
        device=options.device,
        memory_limit=limit,
        card=options.card,
        allows_network=not options.card,
        warn=options.warn,
        on_stop=lambda _: show("waiting for the step to end; Ctrl-C kills the program"),
    )
    plan = asdict(Plan(options.steps, sites))
    command = with_python(command, options.python)
    ending = run_trial(command, "confirm.program", plan, hear, lambda: show("running"), trial)
    ranks = _ranks(processes.values())
    results: list[Result] = []
    unexplained: list[Unexplained] = []
    watch = collector.results(ending.torch, ending.why)
    for process in ranks:
        leaks = [leak for leak in watch.leaks if leak.rank == process.rank]
        own = [(_result(target, sites, process, ending, options), target) for target in targets]
        rest = list(_unexplained(watch, process.rank, watched))
        if any(result.judgement.awaits_a_use for result, _ in own):
            rest = [growth for growth in rest if not any(map(_awaits_training, growth.holders))]
        results += [_balanced(result, target, leaks, rest) for result, target in own]
        unexplained += rest
    gpus = sorted({gpu for process in ranks for record in process.records.values() for gpu in record.gpus})
    raised = any(result.judgement.verdict == "raises" for result in results)
    return Confirmation(
        "program",
        ", ".join(gpus) or watch.device,
        ending.torch,
        tuple(sorted(results, key=lambda result: (result.path, result.cell or 0, result.line))),
        tuple(unexplained),
        ending=_in_words(ending, limit, options),
        killed=ending.killed,
        interrupted=ending.why == "interrupt",
        open_files=tuple(map(relative_path, ending.open_files)),
        dropped_writes=ending.dropped_writes,
        notes=_notes(ending, options),
        failed=bool(ending.status) and not raised,
    )


def _unexplained(watch: Results, rank: int | None, targets: Sequence[Target]) -> Iterator[Unexplained]:
    """What the watcher found in this rank and its loaders' workers, and is none of the targets' doing."""
    for leak in watch.leaks:
        if leak.rank == rank and not leak.shares_with and not any(_explains(it, leak) for it in targets):
            rate = Rate(leak.device_bytes_per_step if leak.device else None, leak.host_bytes_per_step)
            yield Unexplained(rank, rate, leak.bytes, leak.curve, (leak,))
    for rest in watch.unexplained:
        if rest.rank == rank:
            curves = (it.curve for it in watch.usage if (it.rank, it.worker) == (rank, rest.worker))
            rate = Rate(rest.device_bytes_per_step or None, rest.host_bytes_per_step)
            yield Unexplained(rank, rate, rest.bytes, next(curves, ()))


def _awaits_training(leak: Leak) -> bool:
    """Before the first backward pass, any graphs may be a part of those that wait for it."""
    return leak.kind == "graphs" and leak.step_kind in ("call", "batch")


def _explains(target: Target, leak: Leak) -> bool:
    holders = target.site.holders if target.claim.is_of_a_holder else ()
    is_its_holder = any(f"{leak.holder}.".startswith((f"{it}.", f"{it}[")) for it in holders)
    lines = (target.blank.path, target.blank.line), *target.trail
    return is_its_holder or any(_is_kept_at(leak, *line) for line in lines)


def _is_kept_at(leak: Leak, path: str, line: int) -> bool:
    places = filter(None, (leak.kept_at, *leak.also_kept_at, leak.kept_in_library))
    return any(at.line == line and os.path.realpath(at.path) == os.path.realpath(path) for at in places)


def _balanced(result: Result, target: Target, leaks: Sequence[Leak], rest: Sequence[Unexplained]) -> Result:
    """A line is not refuted while memory grows that may be its doing."""
    judgement = result.judgement
    if judgement.label != "none":
        return result
    if leak := next((leak for leak in leaks if _is_kept_at(leak, result.path, result.line)), None):
        doubt = f"`{leak.holder}` grows by {size(leak.bytes_per_step)} a step at this line"
    elif any(_may_be_its_doing(growth, result, target) for growth in rest):
        doubt = f"the process grows by {size(result.usage.rate.total)} a step, and no line explains that"
    else:
        return result
    return replace(result, judgement=Judgement("inconclusive", f"{judgement.reason}, but {doubt}"))


def _may_be_its_doing(growth: Unexplained, result: Result, target: Target) -> bool:
    # A finding about a holder has been read whole. Other claims are about memory that no variable need name.
    if result.code and target.claim.is_of_a_holder:
        return False
    has_a_line = any(leak.kept_at for leak in growth.holders)
    in_its_loop = result.usage.rate.total * result.usage.steps
    return not has_a_line and in_its_loop >= growth.bytes * _SHARE_IN_ITS_LOOP


def _in_words(ending: Ending, limit: int, options: Options) -> str:
    how = "killed" if ending.killed else "stopped"
    if ending.why == "memory":
        return f"killed at the memory limit of {size(limit)}"
    if ending.why == "steps":
        return f"stopped after {options.steps} steps"
    if ending.why != "exit":
        when = "on an interrupt" if ending.why == "interrupt" else f"after {options.timeout:g} s (--timeout)"
        return f"{how} {when}, " + ("as no step came to an end" if ending.killed else "between two steps")
    if not ending.torch:
        hint = "; if it lacks torch, name your training environment's Python with --python"
        return f"ended with status {ending.status} and never imported torch" + (hint if ending.status else "")
    return f"failed with status {ending.status}" if ending.status else "ran to its end"


def _notes(ending: Ending, options: Options) -> tuple[str, ...]:
    if ending.overruled is None:
        return ()
    return (f"--device {options.device} overruled the program's CUDA_VISIBLE_DEVICES={ending.overruled}.",)


def _ranks(processes: Iterable[Process]) -> list[Process]:
    """A rank's helpers, such as loader workers, inherit its number. A launcher has none, and no records."""
    ranks: dict[int | None, Process] = {}
    for process in processes:
        if process.records or process.rank is not None:
            merged = ranks.setdefault(process.rank, Process(process.rank)).records
            for key, record in process.records.items():
                merged[key] = max(merged[key], record, key=_extent)
    return sorted(ranks.values(), key=lambda it: -1 if it.rank is None else it.rank) or [Process()]


def _extent(record: Record) -> tuple[int, int, bool]:
    return len(record.readings), len(record.steps), record.ran


def _result(
    target: Target, sites: Sequence[Site], process: Process, ending: Ending, options: Options
) -> Result:
    blank = replace(target.blank, rank=process.rank)
    if not target.written:
        return blank
    site = target.site
    if site not in sites:
        return replace(blank, judgement=Judgement("inconclusive", "--run cannot watch a notebook"))
    record = process.records[site.id, None]
    of_its_loop = [
        process.records[it.id, None] for it in sites if (it.path, it.step) == (site.path, site.step)
    ]
    on_gpu = any(other.gpus for other in process.records.values())
    judgement = target.judged(record, on_gpu, bool(options.card), scale_of(record, of_its_loop))
    if judgement.verdict == "none" and (ending.why != "exit" or ending.status):
        judgement = unless_early(judgement, site, record)
    elif ending.why != "exit":
        judgement = unless_a_use_is_due(judgement, site, record)
    if ending.why == "steps" and not record.ran and not record.steps:
        reason = "the line had not run when the program was stopped; raise --steps, or confirm it alone"
        judgement = replace(judgement, reason=reason)
    until_full = record.steps_until_full(judgement.excess.device) if judgement.verdict == "grows" else None
    # The analysis's assumptions are beside the point once the real values have been seen.
    return replace(
        blank,
        judgement=judgement,
        usage=record.usage(),
        assumptions=judgement.assumptions,
        steps_until_full=until_full,
    )
