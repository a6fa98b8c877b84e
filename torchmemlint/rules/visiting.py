"""Shows each rule the statements that it could report on, and makes one finding of each cause."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import libcst as cst

from torchmemlint.analysis.flow.answers import Claim, Mark, Truth, unless
from torchmemlint.analysis.flow.questions import Flow, Kind, anchor, is_in_statement
from torchmemlint.analysis.values.base import Context, Frame, Site
from torchmemlint.findings import IN_A_TEST, Finding, Fix, Subject, TrailStep
from torchmemlint.project.index import Project
from torchmemlint.project.modules import Module, Scope
from torchmemlint.project.trees import Located
from torchmemlint.rules.edits import Editor, joined
from torchmemlint.rules.rule import FUNCTIONS, Report, Rule
from torchmemlint.rules.safety.sight import Sight
from torchmemlint.rules.syntax import Syntax
from torchmemlint.settings import AnalysisOptions


class Visitors:
    """The rules, at work on one file."""

    def __init__(self, rules: Sequence[type[Rule]], project: Project, options: AnalysisOptions) -> None:
        self._rules = sorted(rules, key=lambda rule: -rule.precedence)
        self._project = project
        self._options = options
        self._syntax = Syntax()
        self._codes: dict[tuple[ast.AST, ast.AST], ast.AST] = {}

    def wants(self, scope: Scope) -> bool:
        return any(rule.wants(scope, self._options) for rule in self._rules)

    def claims(self, flow: Flow) -> Iterator[Claim]:
        claimed: set[Hashable] = set()
        for rule in self._rules:
            for (frame, code), site in self._shown(rule, flow).items():
                tree = self._syntax.tree_of(self._project.main, code)
                if tree is None:
                    flow.run.limits.append((site, "libcst cannot parse this, so no rule saw it"))
                    continue
                visitor = rule(flow.within(frame, self._syntax.source_of), self._syntax, site, claimed)
                # As with libcst's batched visitors, a rule sees each node that it has a method for.
                for node in self._syntax.walk(tree):
                    if _visits(rule, type(node)):
                        visitor.on_visit(node)
                yield from visitor.reports

    def _shown(self, rule: type[Rule], flow: Flow) -> dict[tuple[Frame, ast.AST], Site]:
        """The code to visit, in each call of its function."""
        shown: dict[tuple[Frame, ast.AST], Site] = {}
        for kind in rule.watches:
            for site in self._definitions(rule, flow) if kind == FUNCTIONS else _noticed(rule, flow, kind):
                if (place := (site.statement, site.node)) not in self._codes:
                    self._codes[place] = self._code_at(site)
                shown.setdefault((site.frame, self._codes[place]), site)
        return shown

    def _definitions(self, rule: type[Rule], flow: Flow) -> Iterator[Site]:
        for frame in flow.trace.frames:
            scope = frame.scope
            if scope.module is self._project.main and scope.name and rule.wants(scope, self._options):
                yield Site(scope.node, scope.node, Context(frame), frame.start, None)

    def _code_at(self, site: Site) -> ast.AST:
        """The statement. Of a loop or a branch, only the part of its header."""
        if isinstance(site.node, ast.ExceptHandler):
            return site.statement
        if is_in_statement(site):
            tree = self._syntax.tree_of(self._project.main, site.statement)
            # The parts of a few expressions, such as f-strings, are parsed only on their own.
            if tree and site.node in map(self._syntax.source_of, self._syntax.walk(tree)):
                return site.statement
        return anchor(site)

    def findings(self, claims: list[Claim], is_a_test: bool) -> list[Finding]:
        reports = [each for each in claims if isinstance(each, Report) and each.answer.truth >= Truth.MAYBE]
        reports = [each for each in reports if each.rule.code not in self._options.left_out]
        sight, findings = Sight(self._project), []
        for report in _one_for_each_cause(reports, self._project.main):
            doubt = (report.answer & unless(is_a_test, IN_A_TEST)).reason
            if self._options.with_suspects or not doubt:
                editor = Editor(self._project.main, self._syntax, None if doubt else sight)
                findings.append(_finding(report, doubt, editor))
        return sorted(findings, key=lambda finding: (finding.span.line, finding.span.column, finding.code))


def _noticed(rule: type[Rule], flow: Flow, kind: Kind) -> Iterator[Site]:
    for events in flow.places(kind).values():
        yield from (site for site, event in events if rule.notices(flow, site, event))


@cache
def _visits(rule: type[Rule], kind: type[cst.CSTNode]) -> bool:
    methods = ("on_visit", f"visit_{kind.__name__}")
    return any(getattr(rule, each, None) is not getattr(Rule, each, None) for each in methods)


def _one_for_each_cause(reports: list[Report], module: Module) -> list[Report]:
    """The surest comes first, then the rule of highest precedence, then what follows from no other.

    A line that trains in one phase and only piles up in another gets the graver of its two reports.
    """
    heard: dict[Hashable, Report] = {}
    chosen = []
    # A run that several callers lead to gives the same reports each time.
    for report in sorted(dict.fromkeys(reports), key=_rank):
        first = next(filter(None, map(heard.get, (*report.causes, *report.follows_from))), report)
        if not report.provided():
            continue
        for cause in report.explains:
            heard.setdefault(cause, first)
        if first is report:
            chosen.append(report)
            heard.update(dict.fromkeys(report.causes, report))
        elif _belongs_in_trail(report, first):
            first.trail.append(Mark(module, report.node, report.aside))
            if report.is_part_of_the_fix and first.is_part_of_the_fix and report.answer == first.answer:
                first.others_to_fix.append(report)
    return chosen


def _belongs_in_trail(report: Report, first: Report) -> bool:
    """The reader will make the same change there, so a doubt about that keeps it out."""
    if not report.aside or report.node in (first.node, *(each.node for each in first.trail)):
        return False
    return report.is_part_of_the_fix or report.is_sure_of_remedy or report.answer.truth is first.answer.truth


def _rank(report: Report) -> tuple[int, int, bool, bool]:
    return -report.answer.truth, -report.rule.precedence, bool(report.follows_from), report.level != "error"


def _fix(report: Report, editor: Editor) -> Fix | None:
    """A safe fix leaves out the places that it cannot change safely. They are reported once it is made."""
    fix = report.fix(editor) if report.fix else None
    for other in report.others_to_fix:
        more = other.fix(editor) if fix and other.fix else None
        if fix and more and more.title == fix.title and (more.safe or not fix.safe):
            fix = replace(fix, edits=joined((*fix.edits, *more.edits)) or fix.edits)
    return fix


def _finding(report: Report, doubt: str, editor: Editor) -> Finding:
    module = editor.module
    assert isinstance(report.node, Located)
    for guess in report.guesses:
        if not any(guess.label in each.label for each in report.trail):
            report.trail.append(guess)
    others = {each.rule for each in report.others_to_fix if each.statement is not report.statement}
    needed = "the same" if others == {report.rule} else "a change too"
    return Finding(
        module.path,
        module.span(report.node),
        report.rule.code,
        report.rule.name,
        "warning" if doubt and report.level == "error" else report.level,
        f"{report.message} (suspect: {doubt})" if doubt else report.message,
        f"{report.help}; the other marked lines need {needed}" if others else report.help,
        report.cost,
        tuple(
            TrailStep(each.module.path, each.module.span(each.node), each.label)
            for each in report.trail
            if isinstance(each.node, Located)
        ),
        _fix(report, editor),
        _subject(report, module),
        doubt or None,
    )


def _subject(report: Report, module: Module) -> Subject:
    return Subject(
        module.span(report.step) if isinstance(report.step, Located) else None,
        module.source(report.holder) if isinstance(report.holder, Located) else None,
        (report.assumption,) if report.assumption else (),
    )
