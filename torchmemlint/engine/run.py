"""One run over many files."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count

from torchmemlint.engine.baseline import match, read_baseline, write_baseline
from torchmemlint.engine.cache import Cache
from torchmemlint.engine.fixing import applicable_fixes, fixed_document
from torchmemlint.engine.identity import identities
from torchmemlint.engine.linter import Linter
from torchmemlint.engine.results import Analysis, FileError, Report
from torchmemlint.findings import Finding, SourceError
from torchmemlint.project.deep_stack import on_deep_stack
from torchmemlint.settings import LEVELS, AnalysisOptions
from torchmemlint.source.disk import relative_path, replace_unchanged
from torchmemlint.source.document import Document

# Below this much code for each, starting a worker costs more than it saves.
_BYTES_PER_WORKER = 100_000
# Fixing a module can change the findings of its importers, which can then be fixed.
_FIX_PASSES = 10

# Called with the number of files done and their total.
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Change:
    """The fixes of one file."""

    path: str
    before: Document
    after: Document
    fixes: int


@dataclass(frozen=True)
class Outcome:
    """A report, with what the command says besides. Paths are relative."""

    report: Report
    warnings: tuple[FileError, ...]
    # Whether a finding reaches the `fail-on` level of its file.
    failing: bool
    # Findings that the baseline hides, and its entries that match nothing any more.
    accepted: int
    stale: int


class Run:
    """Analyses absolute `paths`. With `jobs` None, the amount of code sets the number of workers."""

    def __init__(
        self,
        linter: Linter,
        paths: Sequence[str],
        *,
        cache: Cache | None = None,
        jobs: int | None = 1,
        progress: Progress | None = None,
    ) -> None:
        self._linter = linter
        self._unfixable: dict[str, FileError] = {}
        self._analyses = dict.fromkeys(paths, Analysis())
        # A bad baseline should stop the run before the work, not after it.
        for path in paths:
            linter.baseline_for(path)
        done = count(1)

        def take(path: str, analysis: Analysis) -> None:
            self._analyses[path] = analysis
            if progress:
                progress(next(done), len(paths))

        self._analyse(paths, cache, jobs, take)

    def outcome(self) -> Outcome:
        linter = self._linter
        selections = [linter.select(path, analysis) for path, analysis in self._analyses.items()]
        findings = [finding for selection in selections for finding in selection.findings]
        analyses = self._analyses.values()
        errors = [error for analysis in analyses for error in analysis.errors]
        warnings = [warning for analysis in analyses for warning in analysis.warnings]
        of_deleted_files = sum(
            len(entries)
            for baseline in linter.baselines.values()
            for path, entries in baseline.items()
            if not linter.files.exists(path)
        )
        return Outcome(
            Report(
                tuple(map(_with_relative_paths, findings)),
                _with_relative_path([*errors, *self._unfixable.values()]),
                files_checked=sum(analysis.has_checked_code and not analysis.error for analysis in analyses),
                skipped=_with_relative_path([each for analysis in analyses for each in analysis.skipped]),
                limits=_with_relative_path([each for analysis in analyses for each in analysis.limits]),
                unfinished=_with_relative_path([each for one in analyses for each in one.unfinished]),
            ),
            _with_relative_path(warnings),
            failing=any(
                LEVELS.index(finding.level) <= LEVELS.index(linter.finder.for_file(finding.path).fail_on)
                for finding in findings
            ),
            accepted=sum(selection.accepted for selection in selections),
            stale=sum(selection.stale for selection in selections) + of_deleted_files,
        )

    def fix(self, *, unsafe: bool, write: bool) -> list[Change]:
        """Fix what is reported, on disk if `write`. The outcome then has what is left."""
        linter = self._linter
        changes: dict[str, Change] = {}
        for _ in range(_FIX_PASSES):
            fixable = [
                path
                for path, analysis in self._analyses.items()
                if path not in self._unfixable
                and applicable_fixes(linter.select(path, analysis).findings, unsafe)
            ]
            if not fixable:
                break
            for path in fixable:
                if change := self._fix_file(path, unsafe, write):
                    earlier = changes.get(path, replace(change, fixes=0))
                    changes[path] = Change(path, earlier.before, change.after, earlier.fixes + change.fixes)
            touched = set(fixable)
            for path, analysis in self._analyses.items():
                if path in touched or not touched.isdisjoint(analysis.read):
                    self._analyses[path] = linter.analyse(path)
        return [
            replace(changes[path], path=relative_path(path)) for path in self._analyses if path in changes
        ]

    def write_baseline(self, file: str) -> int:
        """Accept every finding, and keep the entries of files, cells, rules and suspects that it left out.

        Returns the number of entries. Reading the file first also keeps us from overwriting anything else.
        """
        linter = self._linter
        old = read_baseline(file) if os.path.exists(file) and os.path.getsize(file) else {}
        baseline = {path: entries for path, entries in old.items() if linter.files.exists(path)}
        for path, analysis in self._analyses.items():
            if not analysis.error and (analysis.findings or path in baseline):
                found = identities(linter.enabled(path, analysis), linter.files.readable(path))
                _, unused = match(found, baseline.get(path, []))
                kept = Counter(unused) - Counter(linter.stale(path, analysis, unused))
                baseline[path] = [*kept.elements(), *found]
        write_baseline(file, baseline)
        return sum(map(len, baseline.values()))

    def _fix_file(self, path: str, unsafe: bool, write: bool) -> Change | None:
        files = self._linter.files
        try:
            before = files.document(path)
            after, fixes = fixed_document(self._linter, path, unsafe)
            if fixes and write:
                replace_unchanged(path, before.to_bytes(), after.to_bytes())
        except SourceError as error:
            self._unfixable[path] = FileError(path, f"not fixed: {error.message}")
            return None
        files.buffers[path] = after
        return Change(path, before, after, fixes) if fixes else None

    def _analyse(
        self,
        paths: Sequence[str],
        cache: Cache | None,
        jobs: int | None,
        take: Callable[[str, Analysis], None],
    ) -> None:
        linter = self._linter
        missed: dict[str, AnalysisOptions] = {}
        for path in paths:
            options = linter.options_for(path)
            if cache and (analysis := cache.load(path, options, linter.files)):
                take(path, analysis)
            else:
                missed[path] = options
        workers = min(jobs or _worthwhile_workers(list(missed)), len(missed))
        if workers > 1 and not linter.files.buffers:
            from torchmemlint.engine.workers import analyse_in_workers

            for path, analysis in analyse_in_workers(list(missed.items()), workers, cache):
                del missed[path]
                take(path, analysis)

        def analyse_here() -> None:
            for path, options in missed.items():
                analysis = linter.analyse(path)
                if cache:
                    cache.store(path, options, linter.files, analysis)
                take(path, analysis)

        if missed:
            on_deep_stack(analyse_here)


def _worthwhile_workers(paths: Sequence[str]) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    size = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
    # Each worker loads the analysis for itself, so a training server's hundred cores are not all put to use.
    return min(cores, size // _BYTES_PER_WORKER, 16)


def _with_relative_paths(finding: Finding) -> Finding:
    trail = tuple(replace(step, path=relative_path(step.path)) for step in finding.trail)
    return replace(finding, path=relative_path(finding.path), trail=trail)


def _with_relative_path(errors: Sequence[FileError]) -> tuple[FileError, ...]:
    return tuple(replace(error, path=relative_path(error.path)) for error in errors)
