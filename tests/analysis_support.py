"""Running the analysis on text, and reading the expectations that fixtures carry."""

import ast
import re
from pathlib import Path

from torchmemlint.rules.checker import Checker
from torchmemlint.settings import AnalysisOptions
from torchmemlint.source.files import ProjectFiles

FIXTURES = Path(__file__).parent / "fixtures"
PROGRAMS = sorted(
    path
    for folder in ("cases", "shapes", "lifetime", "reports")
    for path in (FIXTURES / folder).rglob("*.py")
)
PROJECT_FILES = sorted((FIXTURES / "projects").rglob("*.py"))
MARKER = re.compile(r"  # (expect|allow|suspect): (.*)$")


def check(text, path=None, suspects=False, rules=(), **options):
    """A fixture, or text without a path, is all of its project."""
    files = ProjectFiles(disk=path is not None and path not in PROGRAMS)
    findings = (
        Checker(files, AnalysisOptions(**options), rules)
        .check(str(path or FIXTURES / "unsaved.py"), text)
        .findings
    )
    return tuple(each for each in findings if suspects or not each.suspect)


def places(findings):
    return {(finding.span.line, finding.code) for finding in findings}


def expectations(text, kinds=("expect", "allow")):
    """The findings that the text must get, and those that it may."""
    required, tolerated = set(), set()
    for line, row in enumerate(text.split("\n"), 1):
        if (marker := MARKER.search(row)) and marker[1] in kinds:
            codes = [(line, code) for code in marker[2].split()]
            tolerated.update(codes)
            required.update(codes[:1] if marker[1] != "allow" else ())
    return required, tolerated


def name_of(path):
    return str(path.relative_to(FIXTURES))


def renamed(text):
    """Every variable that the text assigns gets a meaningless name. Lines stay where they are."""
    nodes = list(ast.walk(ast.parse(text)))
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    assigned -= {node.arg for node in nodes if isinstance(node, ast.arg)}
    # A class's variables are read as attributes.
    rows = (row for node in nodes if isinstance(node, ast.ClassDef) for row in node.body)
    assigned -= {getattr(each, "id", "") for row in rows for each in getattr(row, "targets", ())}
    new_names = {name: f"v{number}" for number, name in enumerate(sorted(assigned))}
    rows = text.split("\n")
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id in assigned]
    for node in sorted(uses, key=lambda node: -node.col_offset):
        row = rows[node.lineno - 1]
        rows[node.lineno - 1] = row[: node.col_offset] + new_names[node.id] + row[node.end_col_offset :]
    return "\n".join(rows)


def reformatted(text):
    return re.sub(r"(?m)^(?:    )+", lambda match: "\t" * (len(match[0]) // 4), ast.unparse(ast.parse(text)))


def applied(text, fix):
    starts = [0, *(match.end() for match in re.finditer("\n", text))]
    untouched = len(text)
    for edit in sorted(fix.edits, key=lambda edit: (edit.span.line, edit.span.column), reverse=True):
        start = starts[edit.span.line - 1] + edit.span.column - 1
        end = starts[edit.span.end_line - 1] + edit.span.end_column - 1
        assert end <= untouched and text[start:end] == edit.original
        text, untouched = text[:start] + edit.content + text[end:], start
    return text


def fully_fixed(text, path=None):
    """The text after every fix, safe or not, one at a time. Each must parse and remove its finding."""
    findings = check(text, path)
    for _ in range(100):
        finding = next((each for each in findings if each.fix), None)
        if finding is None:
            return text
        text = applied(text, finding.fix)
        ast.parse(text)
        before, findings = findings, check(text, path)
        # Its line has moved by what was added above it. One that was removed leaves fewer of its kind.
        above = [edit for edit in finding.fix.edits if edit.span.line <= finding.span.line]
        line = finding.span.line + sum(edit.content.count("\n") - edit.original.count("\n") for edit in above)
        count = [sum(each.code == finding.code for each in some) for some in (before, findings)]
        assert count[1] < count[0] or (line, finding.code) not in places(findings), finding
    raise AssertionError("the fixes do not converge")
