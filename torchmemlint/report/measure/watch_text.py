"""The results of `watch` for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.text import Text

from torchmemlint.measure.forecast.results import Forecast
from torchmemlint.measure.units import size
from torchmemlint.measure.watch.results import Fit, Peak, Place, Remedy, Results
from torchmemlint.report.measure import peak_words
from torchmemlint.report.measure import watch_words as words
from torchmemlint.report.measure.opening import Opening, opening
from torchmemlint.report.measure.trial_words import dropped_writes
from torchmemlint.report.terminal import as_lines, printable

_TONES = {"good": "bold green", "bad": "bold red", "unsure": "bold yellow"}
_BAR = 24
# Lines up with the text after a figure.
_UNDER_A_FIGURE = " " * 13
_MOST_LINES, _MOST_BOUNDED, _MOST_USAGE = 5, 8, 8
_LONGEST_SOURCE = 100


def render(results: Results, forecast: Forecast | None = None, details: bool = False) -> Text:
    """Without `details`, a peak that is no problem takes a few lines."""
    sections = filter(None, map(list, _sections(results, forecast, details)))
    return Text("\n").join(map(as_lines, sections))


def _sections(results: Results, forecast: Forecast | None, details: bool) -> Iterator[Iterator[Text]]:
    first = opening(results, forecast)
    details = details or first.is_too_high or results.fit is not None
    yield _verdict(results, first)
    yield _remedies(first.to_do, first.remedies, with_figures=len(first.remedies) > 1)
    for number, group in enumerate(words.alike(results.leaks), 1):
        yield iter(
            [
                Text.assemble((f"Leak {number}: ", "bold red"), _text(words.leak(group, results.step_kind))),
                *_places(words.places(group[0])),
                *(_text("  " + fact) for fact in words.leak_facts(group[0])),
                _help(words.remedy(group[0])),
            ]
        )
    for entry in results.unexplained:
        yield iter([_text(words.unexplained(entry), "bold yellow"), _help(words.remedy(entry))])
    yield _bounded(results)
    heading, others = peak_words.other_remedies(results, first.remedies)
    if details:
        yield _peak(results)
        yield _other_peaks(results)
        yield _remedies(heading if others else None, others, with_figures=True)
        if (unknown := peak_words.unknown(results)) and unknown != first.to_do:
            yield iter([_text(unknown)])
    else:
        yield _peak_in_brief(results, others)
    if results.fit:
        yield _fit(results.fit)
    yield _notes(results, details, can_keep=not forecast)


def _verdict(results: Results, first: Opening) -> Iterator[Text]:
    yield _text(first.verdict, _TONES[first.tone])
    if failure := results.out_of_memory:
        yield from _places([("at", failure.at)] if failure.at else [])
        if failure.message:
            yield Text("  " + printable(failure.message))
    yield from (_text("  " + line) for line in first.details)


def _remedies(heading: str | None, remedies: Sequence[Remedy], with_figures: bool) -> Iterator[Text]:
    if heading:
        yield _text(heading + ":" * bool(remedies), "bold")
    indent = _UNDER_A_FIGURE if with_figures else "  "
    for remedy in remedies:
        yield _text(
            f"  {peak_words.figure(remedy):>9}  " * with_figures + "  " * (not with_figures) + remedy.title
        )
        yield from _places([("at", peak_words.short(remedy.at))] if remedy.at else [], indent)
        yield _help(remedy.setting, indent)
        yield _text(indent + peak_words.effect(remedy), "dim")


def _text(sentence: str, style: str = "") -> Text:
    text = Text(printable(sentence), style)
    text.highlight_regex("`[^`]+`", "cyan")
    return text


def _help(sentence: str, indent: str = "  ") -> Text:
    return Text.assemble(indent, ("help: ", "bold green"), _text(sentence))


def _places(rows: Sequence[tuple[str, Place]], indent: str = "  ") -> Iterator[Text]:
    labels, wheres = (max((len(str(row[column])) for row in rows), default=0) for column in (0, 1))
    for label, at in rows:
        source = at.source if len(at.source) <= _LONGEST_SOURCE else at.source[: _LONGEST_SOURCE - 3] + "..."
        line = Text.assemble(f"{indent}{label:<{labels}}  ", (printable(f"{at!s:<{wheres}}"), "blue"), "   ")
        line.append(printable(source))
        line.rstrip()
        yield line


def _bounded(results: Results) -> Iterator[Text]:
    groups = sorted(words.alike(results.bounded), key=lambda group: -(group[0].final_bytes or 0))
    for group in groups[:_MOST_BOUNDED]:
        yield Text.assemble(("Bounded: ", "bold"), _text(words.bounded(group)))
        yield from _places(words.places(group[0])[:1])
    if len(groups) > _MOST_BOUNDED:
        yield Text(f"{len(groups) - _MOST_BOUNDED} smaller ones are in the JSON report")


def _peak_in_brief(results: Results, remedies: list[Remedy]) -> Iterator[Text]:
    if (peak := results.peak).bytes:
        yield _text(peak_words.peak(peak), "bold")
        yield Text("  " + peak_words.shares(peak.parts, peak.bytes))
        if peak.method == "partial":
            yield _text("  " + peak_words.PARTIAL)
        if lower := peak_words.in_brief(remedies):
            yield _text("  " + lower)
        yield from _avoidable(results)


def _peak(results: Results) -> Iterator[Text]:
    peak, failed = results.peak, results.out_of_memory is not None
    if not peak.bytes:
        return
    yield _text(peak_words.peak(peak, failed), "bold")
    yield from _places([("at", peak.at)] if peak.at and not failed else [])
    for part, count in peak.parts.items():
        share = count / peak.bytes
        figures = f"  {peak_words.PARTS.get(part, part):<16}{size(count):>9}{share:>6.0%}"
        bar = "#" * round(share * _BAR)
        yield Text.assemble(figures, ("  " + bar if bar else "", "magenta"))
    yield from _makers(peak)
    if failed and peak.held:
        yield Text("  held by")
        yield from (_sized(it.bytes, f"`{it.holder}`, {it.scope}") for it in peak.held[:_MOST_LINES])
    yield from (_text("  " + fact) for fact in peak_words.facts(results))
    yield from _avoidable(results)


def _makers(peak: Peak) -> Iterator[Text]:
    if peak.modules:
        yield Text("  by module")
    for module in peak.modules[:_MOST_LINES]:
        yield _sized(
            module.bytes,
            f"{peak_words.module(module, peak)}: {peak_words.shares(module.parts, module.bytes)}",
        )
    if peak.tensors:
        yield Text("  largest tensors")
    for tensors in peak.tensors:
        yield _sized(tensors.bytes, peak_words.tensors(tensors))
        yield from _places([("at", peak_words.short(tensors.at))] if tensors.at else [], _UNDER_A_FIGURE)
    lines = [line for line in peak.lines[:_MOST_LINES] if line.bytes >= peak.bytes / 100]
    if lines and not peak.modules:
        yield Text("  made at")
        yield from _places([(f"{size(line.bytes):>9}", line.at) for line in lines], "  ")


def _sized(count: int, sentence: str) -> Text:
    return _text(f"  {size(count):>9}  {sentence}")


def _avoidable(results: Results) -> Iterator[Text]:
    unread = peak_words.avoidable(results)
    for held, sentence in unread:
        yield Text.assemble(("  Avoidable: ", "bold yellow"), _text(sentence))
        rows = (("bound at", held.bound_at), ("last used at", held.last_used_at))
        yield from _places([(label, at) for label, at in rows if at], "    ")
    if unread:
        yield _help(peak_words.AVOIDABLE_HELP)


def _other_peaks(results: Results) -> Iterator[Text]:
    return (_text(peak_words.peak(it)) for it in results.other_peaks if it.bytes > results.peak.bytes / 100)


def _fit(fit: Fit) -> Iterator[Text]:
    yield _text(peak_words.fit(fit), "bold")
    yield from (Text(f"  batch {batch:>7,}  {size(count):>9}") for batch, count in fit.predictions)
    yield from (_text(("  assumes: " if fit.predictions else "  ") + text) for text in fit.assumptions)
    yield from (_text(peak_words.fit(other)) for other in fit.other_phases)


def _notes(results: Results, details: bool, can_keep: bool) -> Iterator[Text]:
    usage = [it for it in results.usage if it.worker is None and (details or results.unexplained)]
    yield from (Text(words.usage(it)) for it in usage[:_MOST_USAGE])
    yield from (Text.assemble(("note: ", "bold cyan"), printable(note)) for note in results.notes)
    yield from (Text(printable(line)) for line in dropped_writes(results.dropped_writes, can_keep))
