"""A leak is found through Python's own protocols: attributes, patterns, threads and generators."""

import re
import textwrap
from pathlib import Path

import pytest
from analysis.test_written_programs import IMPORTS, PARTS, sections
from analysis_support import check
from oracle.programs import Program
from oracle.running import run

PROGRAMS = sections("===", Path(__file__).with_name("protocols.txt").read_text(encoding="utf-8"))


def leaks(text):
    try:
        return run(Program({"main.py": text})).leaks
    except RuntimeError as error:
        if "backward through the graph a second time" not in str(error):
            raise
        return True


@pytest.mark.parametrize("is_mended", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_only_the_leaking_twin_is_reported(name, is_mended):
    text = re.sub("«(.*?)¦(.*?)»", r"\2" if is_mended else r"\1", PROGRAMS[name])
    text = re.sub(r"(?m)^( *)(SETUP|STEP)$", lambda part: textwrap.indent(PARTS[part[2]], part[1]), text)
    assert leaks(IMPORTS + text) != is_mended
    assert len(check(IMPORTS + text)) == (not is_mended)
