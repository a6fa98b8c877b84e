"""Checks single files under their settings. Every front end goes through here, so all agree."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from torchmemlint.engine.analyser import Analyser
from torchmemlint.engine.baseline import Baseline, match, read_baseline
from torchmemlint.engine.identity import Identity, identities
from torchmemlint.engine.results import Analysis
from torchmemlint.findings import Finding
from torchmemlint.registry import RULES
from torchmemlint.settings import AnalysisOptions
from torchmemlint.settings.finder import SettingsFinder
from torchmemlint.source.files import ProjectFiles
from torchmemlint.source.patterns import matches


@dataclass(frozen=True)
class Selection:
    """The findings to report, and the counts of those in the baseline and of its unused entries."""

    findings: tuple[Finding, ...]
    accepted: int = 0
    stale: int = 0


class Linter:
    """Paths are absolute. Methods raise SettingsError for bad settings or a bad baseline."""

    def __init__(
        self, finder: SettingsFinder, files: ProjectFiles | None = None, use_baselines: bool = True
    ) -> None:
        self.finder = finder
        self.files = files or ProjectFiles()
        self.baselines: dict[str, Baseline] = {}
        self._use_baselines = use_baselines
        self._analyser = Analyser(self.files)

    def refresh(self, finder: SettingsFinder) -> None:
        """Look at the disk anew, and keep the analysis of the modules that have not changed."""
        self.finder = finder
        self.files.forget()
        self.baselines.clear()

    def analyse(self, path: str, *, tree: ast.Module | None = None, noqa: bool = True) -> Analysis:
        return self._analyser.analyse(path, self.options_for(path), tree=tree, noqa=noqa)

    def all_findings(self, path: str) -> tuple[Finding, ...]:
        """Silenced ones too, and those of rules that are not selected."""
        return self._analyser.analyse(path, self.finder.for_file(path).analysis, noqa=False).findings

    def options_for(self, path: str) -> AnalysisOptions:
        left_out = sorted(set(RULES) - self.enabled_codes(path))
        return self.finder.for_file(path).analysis._replace(left_out=tuple(left_out))

    def enabled_codes(self, path: str) -> frozenset[str]:
        settings = self.finder.for_file(path)
        codes = settings.codes
        for pattern, ignored in settings.per_file_ignores:
            if matches(pattern, path) != pattern.glob.startswith("!"):
                codes -= ignored
        return codes

    def enabled(self, path: str, analysis: Analysis) -> list[Finding]:
        return [each for each in analysis.findings if not each.suspect or self.finder.for_file(path).suspects]

    def select(self, path: str, analysis: Analysis) -> Selection:
        findings = self.enabled(path, analysis)
        entries = self.baseline_for(path).get(path)
        if not entries or analysis.error:
            return Selection(tuple(findings))
        known, unused = match(identities(findings, self.files.readable(path)), entries)
        return Selection(
            tuple(finding for finding, accepted in zip(findings, known, strict=True) if not accepted),
            accepted=sum(known),
            stale=len(self.stale(path, analysis, unused)),
        )

    def stale(self, path: str, analysis: Analysis, unused: list[Identity]) -> list[Identity]:
        """Of the entries that no reported finding uses, those that no other settings would use either."""
        # An unused entry may belong to a cell that is half-typed just now.
        if analysis.cell_errors:
            return []
        if unused and not self.finder.for_file(path).suspects:
            hidden = [each for each in analysis.findings if each.suspect]
            _, unused = match(identities(hidden, self.files.readable(path)), unused)
        codes = self.enabled_codes(path)
        return [entry for entry in unused if entry.code in codes]

    def baseline_for(self, path: str) -> Baseline:
        file = self.finder.for_file(path).baseline
        if file is None or not self._use_baselines:
            return {}
        if file not in self.baselines:
            self.baselines[file] = read_baseline(file)
        return self.baselines[file]
