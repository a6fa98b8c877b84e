import pytest
from analysis_support import PROGRAMS, PROJECT_FILES, Disk, check, expectations, name_of, places

from torchmemlint.rules.checker import Checker


@pytest.mark.parametrize("path", PROGRAMS + PROJECT_FILES, ids=name_of)
def test_findings_are_the_marked_ones(path):
    text = path.read_text()
    required, tolerated = expectations(text)
    found = places(check(text, path))
    assert {"missed": required - found, "false": found - tolerated} == {"missed": set(), "false": set()}


def test_findings_do_not_depend_on_what_the_checker_remembers(monkeypatch):
    monkeypatch.setattr("torchmemlint.flow.project._MEMO_CHARACTERS", 1500)
    checker = Checker(Disk())
    for path in PROJECT_FILES * 2:
        assert checker.check(str(path), path.read_text()).findings == check(path.read_text(), path)
