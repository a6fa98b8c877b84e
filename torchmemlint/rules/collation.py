"""Gathers the rules' reports from all of a file's entry points into one finding per cause."""

from __future__ import annotations

from dataclasses import replace

from torchmemlint.catalogue import RULES
from torchmemlint.findings import Finding
from torchmemlint.flow.facts import Facts
from torchmemlint.rules import rule_module
from torchmemlint.syntax import nodes as n

# Where these rules meet on one statement, the first of them wins.
_PRECEDENCE = ("TML104", "TML103", "TML101", "TML102", "TML106", "TML205", "TML204")


class Collation:
    def __init__(self) -> None:
        self._chosen: dict[object, Finding] = {}
        self._needed: set[n.Stmt] = set()

    def add(self, facts: Facts) -> None:
        self._needed |= facts.statements_that_need_graphs()
        for code in RULES:
            for report in rule_module(code).check(facts):
                key = report.site.statement if code in _PRECEDENCE else (code, report.node)
                rival = self._chosen.get(key)
                if rival is None or (
                    rival.code != code and _PRECEDENCE.index(code) < _PRECEDENCE.index(rival.code)
                ):
                    self._chosen[key] = report.finding(code)
                elif rival.code == code and rival.fix and not (report.fix and report.fix.safe):
                    # A fix is safe only if it is so for every way in which the statement is reached.
                    self._chosen[key] = replace(rival, fix=replace(rival.fix, safe=False))

    def findings(self) -> list[Finding]:
        """A statement whose graph is needed on some other path gets no fix."""
        return [
            replace(each, fix=None) if key in self._needed else each for key, each in self._chosen.items()
        ]
