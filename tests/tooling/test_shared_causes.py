"""A rule that is left out hides no finding of another rule, though the two share a cause."""

import re

import pytest

TWO_HOLDERS = """\
import torch
def train(model, loader):
    total, losses = 0, []
    for x in loader:
        loss = model(x).mean()
        loss.backward()
        total += loss
        losses.append(loss)
    print(total, losses)
"""


def places(result):
    return re.findall(r"a\.py:(\d+):\d+: (TML\d+)", result.out)


@pytest.mark.parametrize("choice", ["--select=TML102", "--ignore=TML101"])
def test_the_command_and_flake8(project, choice):
    project.write("a.py", TWO_HOLDERS)
    assert places(project.check()) == [("7", "TML101")]
    assert places(project.check(choice)) == [("8", "TML102")]
    assert places(project.execute("flake8", choice, "a.py")) == [("8", "TML102")]
    assert places(project.check()) == [("7", "TML101")]


def test_a_rule_that_one_file_ignores(project):
    project.write("a.py", TWO_HOLDERS)
    project.write("b.py", TWO_HOLDERS)
    result = project.execute("flake8", "--per-file-ignores=a.py:TML101", "--jobs=1", "a.py", "b.py")
    assert places(result) == [("8", "TML102")] and "b.py:7:9: TML101" in result.out
    project.configure('per-file-ignores = { "a.py" = ["TML101"] }')
    assert places(project.check()) == [("8", "TML102")]


def test_only_the_selected_rules_line_is_fixed(project):
    project.write("a.py", TWO_HOLDERS)
    changes = project.check("--select=TML101", "--diff", "--unsafe-fixes").out
    assert re.findall(r"(?m)^- +(.*)", changes) == ["total += loss"]
