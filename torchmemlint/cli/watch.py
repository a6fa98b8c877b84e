"""`torchmemlint watch`."""

from __future__ import annotations

from functools import partial

from torchmemlint.cli.run_reports import Drafts, complain_of_failure, write_reports
from torchmemlint.cli.streams import USAGE_ERROR, complain, interject
from torchmemlint.cli.watch_options import parse_options
from torchmemlint.measure.processes import LaunchError, with_python
from torchmemlint.measure.signals import INTERRUPTS, RELAYED, noting_signals
from torchmemlint.measure.trial import Trial
from torchmemlint.measure.watch import limits
from torchmemlint.measure.watch.programs import watch_program
from torchmemlint.measure.watch.results import Leak, Results
from torchmemlint.project.garbage import collect_garbage_rarely
from torchmemlint.report.measure import watch_words
from torchmemlint.runtime.watch.options import Options

# A timeline is so many objects, and this process shares its cores with the program.
_OBJECTS_BEFORE_A_COLLECTION = 100_000


def main(argv: list[str]) -> int:
    arguments = parse_options(argv)
    collect_garbage_rarely(after=_OBJECTS_BEFORE_A_COLLECTION)
    is_exact = arguments.fit is not None or arguments.max_peak is not None
    trial = Trial(
        keep_writes=arguments.keep_writes,
        grace=arguments.grace,
        warn=partial(complain, level="warning"),
        on_stop=lambda _: interject("stopping at the end of this step; Ctrl-C again stops at once", "note"),
    )
    drafts = Drafts(arguments)
    # A signal that comes once the program has ended must not cost the report.
    with noting_signals(RELAYED if arguments.steps is None else INTERRUPTS, []):
        try:
            results = watch_program(
                with_python(arguments.command, arguments.python),
                Options(arguments.steps, arguments.max_growth, arguments.batch_size, exact_peak=is_exact),
                trial if arguments.steps else None,
                fit=arguments.fit,
                limit=lambda: arguments.max_peak,
                announce=_announce,
                meanwhile=lambda so_far: drafts.offer(lambda: (so_far(), None)),
            )
        except LaunchError as error:
            complain(str(error))
            return USAGE_ERROR
        write_reports(results, arguments)
    if results.out_of_memory:
        return 1
    if results.ending == "interrupt":
        raise KeyboardInterrupt
    if status := results.program_status:
        complain_of_failure(status)
        return USAGE_ERROR
    return exit_status(results, arguments.max_growth, arguments.max_peak)


def exit_status(results: Results, max_growth: int | None, max_peak: int | None) -> int:
    """Of a program that ended well. A limit is None unless it was given."""
    failure = limits.failure(results, max_growth, max_peak)
    if failure is None:
        return 0
    # The report opens with a leak.
    if failure != limits.GROWTH:
        complain(failure.reason)
    return 1 if failure.is_measured else USAGE_ERROR


def _announce(leak: Leak, still: bool) -> None:
    interject(watch_words.announcement(leak, still), "warning" if still else "note")
