"""Checks one file's text with every rule."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from torchmemlint.findings import Finding
from torchmemlint.flow.project import Files, ModuleMemo, Project
from torchmemlint.syntax.deep_stack import on_deep_stack
from torchmemlint.syntax.validity import check_syntax

_COLLECT_AFTER_OBJECTS = 2000


@dataclass(frozen=True)
class Outcome:
    findings: tuple[Finding, ...]
    # The other files whose content the findings depend on, and the paths whose existence they do.
    read: frozenset[str]
    probed: Mapping[str, bool]


@contextmanager
def _collecting_by_hand() -> Iterator[None]:
    """The automatic collector would walk the live graph of values again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Checker:
    """Keep one for many files, as it remembers the modules that they import."""

    def __init__(self, files: Files, max_layer_bytes: int = 4 * 2**30, gate: bool = True) -> None:
        self._files = files
        self._max_layer_bytes = max_layer_bytes
        self._gate = gate
        self._memo = ModuleMemo()

    def check(self, path: str, text: str, parsed: bool = False) -> Outcome:
        """Raises SourceError for text that cannot be checked. `parsed` vouches for its syntax."""
        with _collecting_by_hand():
            return on_deep_stack(lambda: self._check(path, text, parsed))

    def _check(self, path: str, text: str, parsed: bool) -> Outcome:
        self._memo.trim()
        project = Project(self._files, self._memo, self._memo.get(path, text))
        if not parsed:
            check_syntax(text)
        findings = self._findings(project) if project.reaches_torch() else []
        findings.sort(key=lambda finding: (finding.span.line, finding.span.column, finding.code))
        return Outcome(tuple(findings), project.read, project.probed)

    def _findings(self, project: Project) -> list[Finding]:
        from torchmemlint.flow.entries import follow_entries
        from torchmemlint.flow.facts import Facts
        from torchmemlint.rules.collation import Collation

        collation = Collation()
        for trace in follow_entries(project, self._max_layer_bytes, self._gate):
            collation.add(Facts(trace, project.main, self._max_layer_bytes))
            # Dropped first, so that it is freed now and not promoted to an older generation.
            del trace
            if gc.get_count()[0] > _COLLECT_AFTER_OBJECTS:
                gc.collect(0)
        return collation.findings()
