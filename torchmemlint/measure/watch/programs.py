"""Watches a command."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from torchmemlint.measure.events import Event, Listener
from torchmemlint.measure.processes import Ending
from torchmemlint.measure.real_run import run_to_its_end
from torchmemlint.measure.trial import Trial, run_trial
from torchmemlint.measure.watch.announcements import Announcer
from torchmemlint.measure.watch.collector import Collector
from torchmemlint.measure.watch.results import Aim, Leak, Results
from torchmemlint.runtime.watch.options import Options


def watch_program(
    command: Sequence[str],
    options: Options,
    trial: Trial | None,
    *,
    fit: int | None = None,
    limit: Callable[[], int | None] = lambda: None,
    aim: Callable[[], Aim | None] = lambda: None,
    listener: Listener = lambda process, event: None,
    announce: Callable[[Leak, bool], None] = lambda leak, still: None,
    meanwhile: Callable[[Callable[[], Results]], None] = lambda so_far: None,
) -> Results:
    """Raises LaunchError.

    `limit` gives the most that the peak may be, and `aim` what is better still, if it is harmless.
    `announce` hears of each leak, and again with False if it proves to be none. `meanwhile` is called often
    while the program runs, and may ask for the results so far.
    """
    collector = Collector(lambda: announcer.note_change(), options.max_growth)
    announcer = Announcer(collector.leaks, announce)
    kills = _kills_for_memory()
    details = asdict(options)

    def hear(process: int, event: Event) -> None:
        collector.hear(process, event)
        listener(process, event)

    def look() -> None:
        announcer.look()
        meanwhile(lambda: collector.results(None, "running", fit=fit, limit=limit(), aim=aim()))

    if trial:
        ending = run_trial(command, "watch", details, hear, look, trial)
    else:
        ending = run_to_its_end(command, "watch", details, hear, look)
    _note_ending(collector, ending)
    # A shell or a launcher passes on the signal as 128 and its number, or only fails.
    was_killed = ending.status not in (0, None) and _kills_for_memory() > kills
    was_killed = was_killed and (
        ending.status in (-signal.SIGKILL, 128 + signal.SIGKILL) or collector.is_cramped()
    )
    results = collector.results(ending.torch, ending.why, ending.status, fit, was_killed, limit(), aim())
    return replace(results, dropped_writes=ending.dropped_writes)


def _note_ending(collector: Collector, ending: Ending) -> None:
    if ending.torch is None:
        collector.note("the program never imported torch")
    if ending.killed:
        collector.note("the program came to no step's end in time, and was killed")
    if ending.open_files and ending.status is None:
        collector.note(f"these were open for writing, and may be incomplete: {', '.join(ending.open_files)}")


def _kills_for_memory() -> int:
    """How many processes Linux has killed for want of memory."""
    with contextlib.suppress(OSError), open("/proc/vmstat", encoding="ascii") as file:
        return sum(int(line.split()[1]) for line in file if line.startswith("oom_kill "))
    return 0
