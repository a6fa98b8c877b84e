"""Checks one file's text with every rule."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from torchmemlint.findings import Finding, SourceError
from torchmemlint.project.deep_stack import OutOfTime, on_deep_stack
from torchmemlint.project.garbage import Arena, collector_held_back
from torchmemlint.project.index import Files, ModuleCache, Project
from torchmemlint.registry import RULES
from torchmemlint.rules import load
from torchmemlint.settings import AnalysisOptions

if TYPE_CHECKING:
    from torchmemlint.rules.rule import Rule
    from torchmemlint.rules.visiting import Visitors

# Counted work ends a check long before this. The clock is for a step that nothing counts.
_SECONDS_OF_A_FILE, _SECONDS_OF_A_CHARACTER = 20, 50e-6
_OUT_OF_TIME = "not checked to the end, as it took too long; a finding may be missing"
_OUT_OF_WORK = "not checked to the end, as the code from here on is too much work; a finding may be missing"


@dataclass(frozen=True)
class Outcome:
    # Suspects are among them.
    findings: tuple[Finding, ...]
    # The other files whose content the findings depend on, and the paths whose existence they do.
    read: frozenset[str]
    probed: Mapping[str, bool]
    # For each word that the project was searched for, the files that have it.
    searched: Mapping[str, tuple[str, ...]]
    # Each with its line: where the work ran out, and single calls or callers that were not followed.
    unfinished: tuple[tuple[int, str], ...]
    limits: tuple[tuple[int, str], ...] = ()
    # False if the clock ended it.
    repeatable: bool = True


class Checker:
    """Keep one for many files, as it remembers the modules that they import."""

    def __init__(self, files: Files, options: AnalysisOptions, rules: Sequence[type[Rule]] = ()) -> None:
        """Without `rules`, those of the package."""
        self._rules = rules
        self._files = files
        self._options = options
        self._modules = ModuleCache()

    def check(self, path: str, text: str, tree: ast.Module | None = None) -> Outcome:
        """Raises SourceError for text that cannot be checked. `tree` spares parsing it."""
        seconds = _SECONDS_OF_A_FILE + _SECONDS_OF_A_CHARACTER * len(text)
        try:
            with collector_held_back():
                return on_deep_stack(lambda: self._check(path, text, tree), seconds)
        except OutOfTime:
            return Outcome((), frozenset(), {}, {}, ((1, _OUT_OF_TIME),), repeatable=False)
        except RecursionError:
            raise SourceError("too deep to check: the code is nested or chained too far") from None

    def _check(self, path: str, text: str, tree: ast.Module | None) -> Outcome:
        from torchmemlint.analysis.survey import Survey

        self._modules.trim()
        project = Project(self._files, self._modules, self._modules.get(path, text, tree))
        survey = Survey(project, self._options, cache(lambda: self._visitors(project)))
        arena = Arena()
        try:
            claims = survey.claims()
            findings = survey.rules().findings(claims, survey.is_a_test) if claims else []
        finally:
            arena.free()
        unfinished = [(line, _OUT_OF_WORK) for line in sorted(survey.gave_up_at)[:1]]
        if survey.is_a_test:
            # Hardly any file imports a test.
            self._modules.forget(path)
        return Outcome(
            tuple(findings),
            frozenset(project.read),
            project.probed,
            project.searched,
            ((1, _OUT_OF_TIME),) if survey.is_out_of_time else tuple(unfinished),
            tuple(sorted(survey.limits)),
            repeatable=not survey.is_out_of_time,
        )

    def _visitors(self, project: Project) -> Visitors:
        """libcst is imported only once a file uses torch."""
        from torchmemlint.rules.visiting import Visitors

        return Visitors(self._rules or _all_rules(), project, self._options)


@cache
def _all_rules() -> list[type[Rule]]:
    return list(map(load, RULES))
