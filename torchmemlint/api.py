"""The Python API. The engine, and torch where it is needed, are imported on the first call."""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from torchmemlint.engine.results import Report
from torchmemlint.findings import Finding, SourceError
from torchmemlint.settings import absolute_path
from torchmemlint.settings.finder import SettingsFinder

if TYPE_CHECKING:
    from torchmemlint.measure.watch.results import Leak, Results
    from torchmemlint.report.measure.memory_report import MemoryReport
else:
    Results = object


def check_source(
    source: str | bytes,
    path: str | os.PathLike[str] | None = None,
    *,
    select: Iterable[str] | None = None,
    ignore: Iterable[str] | None = None,
    isolated: bool = False,
    suspects: bool | None = None,
) -> list[Finding]:
    """The findings in `source`, which is taken for the content of `path`.

    `path` need not exist. It leads to the settings and to the rest of the project, and marks a notebook
    by its ending. Without it, no file is read.

    Raises SourceError if the source cannot be checked, and SettingsError for bad settings or selectors.
    Gives a RuntimeWarning if it is too much work to check to the end.
    """
    from torchmemlint.engine.linter import Linter
    from torchmemlint.engine.run import Run
    from torchmemlint.source.files import ProjectFiles, parse_document

    finder = _finder(select, ignore, None, isolated or path is None, suspects)
    linter = Linter(finder, ProjectFiles(disk=path is not None))
    absolute = absolute_path("<source>" if path is None else os.fspath(path))
    linter.files.buffers[absolute] = parse_document(absolute, source)
    report = Run(linter, [absolute]).outcome().report
    for error in report.errors:
        message = error.message if error.cell is None else f"cell {error.cell}: {error.message}"
        raise SourceError(message, error.line, error.column)
    for file in report.unfinished:
        warnings.warn(f"{file.path}:{file.line}: {file.message}", RuntimeWarning, stacklevel=2)
    return list(report.findings)


def check_paths(
    paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    *,
    select: Iterable[str] | None = None,
    ignore: Iterable[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    isolated: bool = False,
    jobs: int = 1,
    suspects: bool | None = None,
) -> Report:
    """Check files and folders as `torchmemlint check --no-cache` does.

    A file that cannot be checked is one of the report's errors. Raises SettingsError for bad settings or
    selectors.
    """
    from torchmemlint.engine.linter import Linter
    from torchmemlint.engine.run import Run
    from torchmemlint.source.discovery import discover

    if jobs < 1:
        raise ValueError(f"jobs must be at least 1, not {jobs}")
    finder = _finder(select, ignore, config, isolated, suspects)
    named = [paths] if isinstance(paths, str | os.PathLike) else paths
    found = discover([os.fspath(path) for path in named], finder)
    return Run(Linter(finder), found, jobs=jobs).outcome().report


class WatchReport(Results):
    """What `watch` has seen so far, with each key of the JSON report. `str()` gives the command's report."""

    def __init__(self, results: Callable[[], Results], step: Callable[[], None]) -> None:
        self._results = results
        self._step = step

    def step(self) -> None:
        """Marks the end of a step, for code that has none of its own or another unit of work."""
        self._step()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            # A copy asks for its own attributes before it has any.
            if name.startswith("_"):
                raise AttributeError(name)
            return getattr(self._results(), name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *vars(self._results())]

    def to_json(self) -> str:
        from torchmemlint.report.measure import watch_json

        return watch_json.render(self._results())

    def to_html(self) -> str:
        from torchmemlint.report.measure import watch_html

        return watch_html.render(self._results())

    def __repr__(self) -> str:
        from torchmemlint.report.measure import watch_text

        return watch_text.render(self._results()).plain.rstrip()


@contextmanager
def watch(
    *,
    max_growth: str | float | None = None,
    max_peak: str | float | None = None,
    fit: str | float | None = None,
    batch_size: int | None = None,
    quiet: bool = False,
) -> Iterator[WatchReport]:
    """Watches the block as `torchmemlint watch` does a program.

    Unless `quiet`, each leak is announced on standard error, as is the report if memory runs out. Raises
    ValueError for a bad size.
    """
    from rich.text import Text

    from torchmemlint.measure.watch.announcements import Announcer
    from torchmemlint.measure.watch.collector import Collector
    from torchmemlint.report.measure import watch_words
    from torchmemlint.report.progress import above_the_cursor
    from torchmemlint.report.terminal import printable
    from torchmemlint.runtime.watch.in_process import torch_version, watching
    from torchmemlint.runtime.watch.options import Options
    from torchmemlint.settings.sizes import parse_size

    def announce(leak: Leak, still: bool) -> None:
        if not quiet:
            notice = Text(f"torchmemlint: {printable(watch_words.announcement(leak, still))}")
            print(above_the_cursor(notice, sys.stderr), end="", file=sys.stderr, flush=True)

    growth, budget, limit = (
        None if size is None else parse_size(size) for size in (max_growth, max_peak, fit)
    )
    options = Options(None, growth, batch_size, exact_peak=limit is not None or budget is not None)
    collector, ending = Collector(lambda: announcer.note_change(), growth), "running"
    announcer = Announcer(collector.leaks, announce)
    report = WatchReport(
        lambda: collector.results(torch_version(), ending, fit=limit, limit=budget), lambda: None
    )
    try:
        with watching(options, collector.hear, announcer.look) as watcher:
            report._step = lambda: watcher.tell("marked")
            yield report
    finally:
        report._step, ending = lambda: None, "exit"
        if not quiet and report._results().out_of_memory:
            print(report, file=sys.stderr)


def memory() -> MemoryReport:
    """What holds memory now, the largest first, and how to free it. It needs no earlier set-up."""
    from torchmemlint.measure.memory import holdings
    from torchmemlint.report.measure.memory_report import MemoryReport
    from torchmemlint.runtime.inventory import inventory

    shares, gpus = inventory()
    return MemoryReport(holdings(shares), gpus)


def holders(item: object) -> list[str]:
    """The variables that lead to `item`, to a tensor's memory, or to that of a module's tensors.

    To ask about an object whose name has been deleted, pass a `weakref.ref` to it.
    """
    from torchmemlint.runtime.census.owners import owners
    from torchmemlint.runtime.census.sizes import scope, written

    target = [item() if type(item) is weakref.ReferenceType else item]
    del item
    return [] if target[0] is None else [f"{written(path)} ({scope(path)})" for path in owners(target)]


def _finder(
    select: Iterable[str] | None,
    ignore: Iterable[str] | None,
    config: str | os.PathLike[str] | None,
    isolated: bool,
    suspects: bool | None,
) -> SettingsFinder:
    overrides = {
        key: value if isinstance(value, str) else list(value)
        for key, value in (("select", select), ("ignore", ignore))
        if value is not None
    }
    file = None if config is None else os.fspath(config)
    return SettingsFinder({**overrides, "suspects": suspects}, file, isolated)
