"""Running the analysis on text, and reading the expectations that fixtures carry."""

import os
import re
from pathlib import Path

from torchmemlint.rules.checker import Checker

FIXTURES = Path(__file__).parent / "fixtures"
PROGRAMS = sorted(path for folder in ("cases", "shapes") for path in (FIXTURES / folder).rglob("*.py"))
PROJECT_FILES = sorted((FIXTURES / "projects").rglob("*.py"))
MARKER = re.compile(r"  # (expect|allow): (.*)$")


class Disk:
    exists = staticmethod(os.path.exists)

    def read(self, path):
        return Path(path).read_text()


def check(text, path=FIXTURES / "unsaved.py", **options):
    return Checker(Disk(), **options).check(str(path), text).findings


def places(findings):
    return {(finding.span.line, finding.code) for finding in findings}


def expectations(text):
    """The findings that the text must get, and those that it may."""
    required, tolerated = set(), set()
    for line, row in enumerate(text.split("\n"), 1):
        if marker := MARKER.search(row):
            codes = [(line, code) for code in marker[2].split()]
            tolerated.update(codes)
            required.update(codes[:1] if marker[1] == "expect" else ())
    return required, tolerated


def name_of(path):
    return str(path.relative_to(FIXTURES))
