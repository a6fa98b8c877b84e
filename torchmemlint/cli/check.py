"""`torchmemlint check`."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from importlib import import_module

from torchmemlint.cli.check_options import parse_options, settings_finder
from torchmemlint.cli.streams import USAGE_ERROR, complain, emit
from torchmemlint.engine import baseline, cache
from torchmemlint.engine.linter import Linter
from torchmemlint.engine.run import Change, Outcome, Run
from torchmemlint.project.garbage import collect_garbage_rarely
from torchmemlint.report.check import statistics, summary
from torchmemlint.report.check.concise import complaint
from torchmemlint.report.check.context import Context
from torchmemlint.report.progress import ProgressBar
from torchmemlint.report.terminal import as_lines, counted, printable
from torchmemlint.settings import SettingsError, absolute_path
from torchmemlint.source.discovery import discover, is_excluded
from torchmemlint.source.disk import relative_path


def main(argv: list[str]) -> int:
    options = parse_options(argv)
    collect_garbage_rarely()
    linter = Linter(settings_finder(options), use_baselines=options.write_baseline is None)
    piped = sys.stdin.buffer.read() if options.stdin else None
    paths = _paths(options, linter, piped)
    with closing(ProgressBar(sys.stderr)) as bar:
        run = Run(linter, paths, cache=_cache(options, linter), jobs=options.jobs, progress=bar.update)
    changes = []
    if options.fix or options.diff:
        changes = run.fix(unsafe=options.unsafe_fixes, write=not options.diff and piped is None)
    outcome = run.outcome()
    _complain(outcome, paths, options.show_limits)

    if options.write_baseline is not None:
        _write_baseline(options, linter, run, paths)
        failing = False
    elif options.diff:
        _show_diff(options, outcome, changes)
        failing = bool(changes)
    else:
        if options.fix and piped is not None:
            emit(changes[0].after.to_bytes() if changes else piped, sys.stdout)
        _show_report(options, linter, outcome, changes)
        failing = outcome.failing
    return USAGE_ERROR if outcome.report.errors else int(failing and not options.exit_zero)


def _paths(options: Namespace, linter: Linter, piped: bytes | None) -> list[str]:
    if piped is None:
        return discover(
            options.paths or ["."], linter.finder, options.force_exclude, partial(complain, level="warning")
        )
    path = absolute_path(options.stdin_filename or "-")
    linter.files.supply(path, piped)
    return [] if options.force_exclude and is_excluded(path, linter.finder) else [path]


def _cache(options: Namespace, linter: Linter) -> cache.Cache | None:
    if options.no_cache or options.stdin:
        return None
    default = os.path.join(linter.finder.for_folder(os.getcwd()).root, cache.FOLDER_NAME)
    return cache.Cache(os.path.abspath(os.environ.get("TORCHMEMLINT_CACHE_DIR") or default))


def _complain(outcome: Outcome, paths: Sequence[str], show_limits: bool) -> None:
    report = outcome.report
    notes = (*report.skipped, *(report.limits if show_limits else ()))
    warnings = (*outcome.warnings, *report.unfinished)
    for level, errors in (("note", notes), ("warning", warnings), ("error", report.errors)):
        if errors:
            emit(as_lines(complaint(error, level) for error in errors), sys.stderr)
    if not paths:
        complain("no file was checked: the paths hold no .py or .ipynb file that is not excluded", "warning")


def _write_baseline(options: Namespace, linter: Linter, run: Run, paths: Sequence[str]) -> None:
    settings = linter.finder.for_folder(os.getcwd())
    configured = {linter.finder.for_file(path).baseline for path in paths or [os.path.abspath("-")]}
    if len(configured) > 1 and not options.write_baseline:
        raise SettingsError("these paths have different `baseline` settings; run once for each project")
    default = os.path.join(settings.root, baseline.DEFAULT_NAME)
    file = absolute_path(options.write_baseline or next(iter(configured)) or default)
    shown = printable(relative_path(file))
    message = f"{shown} now lists {counted(run.write_baseline(file), 'finding')}.\n"
    if file not in configured:
        message += (
            f"Pass `--baseline {shown}`, or name it in the `baseline` setting, to report only new ones.\n"
        )
    emit(message, sys.stderr)


def _show_diff(options: Namespace, outcome: Outcome, changes: Sequence[Change]) -> None:
    from torchmemlint.report.check import diff

    if options.output_file:
        options.output_file.save(diff.as_patch(changes))
    elif sys.stdout.isatty():
        emit(diff.as_text(changes), sys.stdout)
    else:
        emit(diff.as_patch(changes), sys.stdout)
    emit(summary.diff_summary(outcome, changes), sys.stderr)


def _show_report(options: Namespace, linter: Linter, outcome: Outcome, changes: Sequence[Change]) -> None:
    # With `--fix -`, standard output carries the code.
    stream = sys.stderr if options.fix and options.stdin else sys.stdout
    for_people = options.output_format in ("full", "concise")
    if options.statistics:
        text = statistics.as_text(outcome.report) if for_people else statistics.as_json(outcome.report)
    else:
        render = import_module(f"torchmemlint.report.check.{options.output_format}").render
        text = render(outcome.report, Context(linter.files))
    if options.output_file:
        options.output_file.save(str(text).encode())
    else:
        emit(text, stream)
    if for_people and not options.output_file:
        emit(summary.closing_summary(outcome, changes), stream)
    elif options.output_file or changes or outcome.stale:
        emit(summary.closing_summary(outcome, changes), sys.stderr)
