"""Every runnable case under `--run`. One program runs them all, so that torch is imported once."""

import sys

import pytest
from confirm.harness import CASES, at, confirm, expectations, expected_verdict, marked

SOUND_LINES = [(path, line) for path, line, _ in marked(CASES, "at$")]
EXPECTED = [entry for entry in expectations() if not entry[0].startswith("fragments/")]
RUN_ALL = """
import runpy, sys
for path in sys.argv[1:]:
    try:
        runpy.run_path(path, run_name="__main__")
    except RuntimeError as error:
        print(path, error)
"""


@pytest.fixture(scope="module")
def outcome():
    paths = sorted({path for path, *_ in (*EXPECTED, *SOUND_LINES)})
    return confirm(
        CASES, *paths, "--steps", 1000, *at(SOUND_LINES), "--run", sys.executable, "-c", RUN_ALL, *paths
    )


@pytest.mark.parametrize(("path", "line", "code"), EXPECTED)
def test_a_finding_gets_its_verdict(outcome, path, line, code):
    result = outcome.result(path, line, code=code)
    # That program builds its layer on the meta device.
    expected = "none" if code == "TML302" else expected_verdict(path, code)
    assert result["verdict"] == expected, result["reason"]
    assert not result["stand_ins"]


@pytest.mark.parametrize(("path", "line"), SOUND_LINES)
def test_a_sound_line_is_refuted(outcome, path, line):
    result = outcome.result(path, line, code=None)
    assert result["verdict"] == "none", result["reason"]
