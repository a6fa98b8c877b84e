"""The lines to confirm, each with its site and its remedy."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache

from torchmemlint.findings import Finding, SourceError, Span
from torchmemlint.measure.confirm.claims import CLAIMS, Claim
from torchmemlint.measure.confirm.judge import judge
from torchmemlint.measure.confirm.neighbours import Neighbours
from torchmemlint.measure.confirm.places import Places
from torchmemlint.measure.confirm.records import Evidence, Record
from torchmemlint.measure.confirm.results import Judgement, Result
from torchmemlint.rules import load
from torchmemlint.runtime.confirm.plan import Site, Variant
from torchmemlint.source.disk import relative_path
from torchmemlint.source.document import Document
from torchmemlint.source.splicing import with_newlines

_LINES_BEFORE, _MOST_LINES_BEFORE, _LINES_AFTER = 3, 14, 2
_places = lru_cache(4)(Places)


@dataclass(frozen=True)
class Target:
    # With an inconclusive judgement that says why, if there is no site.
    blank: Result
    # For a line that was given, anything that its holder shows counts.
    claim: Claim = CLAIMS[None]
    needs_gpu: bool = False
    written: Variant | None = None
    remedied: Variant | None = None
    layer_limit: int = 0
    # For a suspect, what is missing for a finding.
    doubt: str | None = None
    # The files and lines of the finding's trail, at any of which `watch` may see the same leak.
    trail: tuple[tuple[str, int], ...] = ()

    @property
    def site(self) -> Site:
        assert self.written
        return self.written.site

    def judged(self, record: Record, on_gpu: bool, is_simulated: bool, scale: float) -> Judgement:
        facts = on_gpu, self.needs_gpu, is_simulated, self.layer_limit, scale
        return judge(Evidence(record, self.claim, self.site.holders, *facts))

    def inconclusive(self, reason: str) -> Result:
        return replace(self.blank, judgement=Judgement("inconclusive", reason))


def finding_target(number: int, finding: Finding, neighbours: Neighbours, layer_limit: int) -> Target:
    rule, subject, span = load(finding.code), finding.subject, finding.span
    document = neighbours.files.document(os.path.abspath(finding.path))
    blank = replace(
        _blank(finding.path, document, span, subject.step),
        code=finding.code,
        assumptions=subject.assumptions,
        message=finding.message,
        help=finding.help,
    )
    claim, trail = CLAIMS[rule.measure], tuple((it.path, it.span.line) for it in finding.trail)
    target = Target(blank, claim, rule.needs_gpu, layer_limit=layer_limit, doubt=finding.suspect, trail=trail)
    try:
        places = _places(document.text)
        step = subject.step and document.in_text(subject.step)
        site = places.site_of(
            number, os.path.abspath(finding.path), claim.gauge, document.in_text(span), step, subject.holder
        )
    except SourceError as error:
        return Target(target.inconclusive(error.message))
    written = Variant(document.text, neighbours.with_conditions(site, places))
    return replace(target, written=written, remedied=_remedied(finding, document, site))


def line_target(
    number: int,
    path: str,
    cell: int | None,
    line: int,
    code: str | None,
    neighbours: Neighbours,
    findings: Iterable[Finding] = (),
) -> Target:
    """`code` is that of the rule whose claim is tried, if not all are. Raises SourceError.

    Where one of the file's `findings` is on the line, its step is the one in which memory piles up.
    """
    document = neighbours.files.document(os.path.abspath(path))
    rule = load(code) if code else None
    claim = CLAIMS[rule.measure if rule else None]
    if not claim.is_of_a_holder:
        raise SourceError(f"{code} is not about what a line stores, so only its findings can be tried", line)
    if cell not in document.sources:
        wanted = (
            "give a Python cell, as FILE:cellN:LINE" if None not in document.sources else "it has no cells"
        )
        raise SourceError(f"no such place: {wanted}")
    if line > len(with_newlines(document.sources[cell]).removesuffix("\n").split("\n")):
        raise SourceError(f"there is no line {line}")
    span = Span(line, 1, line, 1, cell)
    here = (
        each for each in findings if (each.span.cell, each.span.line) == (cell, line) and not each.suspect
    )
    known = next((document.in_text(each.subject.step) for each in here if each.subject.step), None)
    places = _places(document.text)
    site = places.site_on(number, os.path.abspath(path), document.in_text(span).line, known)
    step = site.step and document.locate(Span(site.step[0], 1, site.step[0], 1))
    blank = replace(_blank(path, document, span, step), code=code)
    if step and (inner := places.loop_within_step(site)):
        within = document.locate(Span(inner, 1, inner, 1)).line
        remark = (
            f"A step is a round of line {step.line}. What line {within} piles up within one is not measured."
        )
        blank = replace(blank, assumptions=(remark,))
    written = Variant(document.text, neighbours.with_conditions(site, places))
    return Target(blank, claim, bool(rule and rule.needs_gpu), written)


def _remedied(finding: Finding, document: Document, site: Site) -> Variant | None:
    if finding.fix is None:
        return None
    try:
        places = Places(document.edited(finding.fix.edits).text)
    except SourceError:
        return None
    moved = places.moved(site, _places(document.text))
    return Variant(places.text, moved) if moved else None


def _blank(path: str, document: Document, span: Span, step: Span | None) -> Result:
    lines = with_newlines(document.sources[span.cell]).removesuffix("\n").split("\n")
    first = span.line - _LINES_BEFORE
    if step and step.cell == span.cell and 0 <= span.line - step.line <= _MOST_LINES_BEFORE:
        first = min(first, step.line)
    numbers = range(max(first, 1), min(span.end_line + _LINES_AFTER, len(lines)) + 1)
    excerpt = tuple((number, lines[number - 1]) for number in numbers)
    judgement = Judgement("inconclusive", "")
    return Result(
        relative_path(os.path.abspath(path)), span.cell, span.line, None, judgement, excerpt=excerpt
    )
