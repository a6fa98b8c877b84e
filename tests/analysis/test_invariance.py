"""Findings follow values, so names and layout do not change them."""

import ast

import pytest
from analysis_support import PROGRAMS, check, name_of, places, reformatted, renamed


@pytest.mark.parametrize("path", PROGRAMS, ids=name_of)
def test_renaming_assigned_variables_changes_no_finding(path):
    text = path.read_text()
    assert places(check(renamed(text))) == places(check(text))


@pytest.mark.parametrize("path", PROGRAMS, ids=name_of)
def test_reformatting_changes_no_finding(path):
    text = path.read_text()
    before, after = check(text), check(reformatted(text))
    assert [(each.code, each.level) for each in after] == [(each.code, each.level) for each in before]


def test_renaming_does_rename():
    names = {
        node.id for node in ast.walk(ast.parse(renamed("loss = model(x)\n"))) if isinstance(node, ast.Name)
    }
    assert names == {"v0", "model", "x"}
