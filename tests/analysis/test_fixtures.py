import pytest
from analysis_support import PROGRAMS, PROJECT_FILES, check, expectations, name_of, places


@pytest.mark.parametrize("path", PROGRAMS + PROJECT_FILES, ids=name_of)
def test_findings_are_the_marked_ones(path):
    text = path.read_text()
    required, tolerated = expectations(text)
    found = places(check(text, path))
    assert {"missed": required - found, "false": found - tolerated} == {"missed": set(), "false": set()}


@pytest.mark.parametrize("path", PROGRAMS + PROJECT_FILES, ids=name_of)
def test_the_gate_changes_no_finding(path):
    text = path.read_text()
    assert check(text, path, gate=False) == check(text, path)
