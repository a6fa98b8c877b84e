import json
import textwrap

import pytest
from tooling.programs import BROKEN, FIXED, LEAKY, LEAKY_AND_SLOW, LEAKY_NOTEBOOK, LOOP, SETUP, notebook

from torchmemlint.engine.identity import identities
from torchmemlint.findings import Finding, Span
from torchmemlint.source.script import Script


def in_function(name):
    return f"def {name}():\n" + textwrap.indent(LOOP, "    ")


def entries(project):
    return [(each["path"], each["code"]) for each in json.loads(project.read("base.json"))["findings"]]


@pytest.fixture
def accepted(project):
    project.configure('baseline = "base.json"')

    def accept(**files):
        for stem, text in files.items():
            project.write(f"{stem}.py", text)
        assert project.check("--write-baseline").status == 0

    return accept


def test_only_new_findings_fail(project):
    project.write("old.py", LEAKY)
    assert "base.json now lists 1 finding." in project.check("--write-baseline", "base.json").err
    result = project.check("--baseline", "base.json")
    assert result.status == 0
    assert result.out == "No new findings in 1 file checked.\nThe baseline hides 1 finding.\n"
    project.write("new.py", LEAKY)
    assert project.findings("--baseline", "base.json") == ["new.py:13:5 TML101"]


def test_the_stored_form_is_stable(project):
    project.write("src/train.py", SETUP + in_function("fit"))
    project.check("--write-baseline")
    assert project.read(".torchmemlint-baseline.json") == (
        '{\n  "version": 1,\n  "findings": [\n'
        '    {"path": "src/train.py", "code": "TML101", "scope": "fit", "fingerprint": "8c64266ad111bf04"}\n'
        "  ]\n}\n"
    )


def test_entries_survive_moves_reformatting_and_another_working_directory(project, accepted, monkeypatch):
    accepted(train=SETUP + in_function("fit"))
    moved = "# header\n\n" + SETUP + in_function("renamed")
    project.write(
        "train.py", moved.replace("total += loss", "total+=(  # sum\n loss\n)").replace("    ", "\t")
    )
    project.write("sub/empty.py", "")
    monkeypatch.chdir("sub")
    assert project.findings("..") == []
    assert len(project.findings("..", "--isolated")) == 1


def fingerprint(code):
    lines = code.split("\n")
    finding = Finding("a.py", Span(1, 1, len(lines), len(lines[-1]) + 1), "TML101", "", "error", "", "")
    return identities([finding], Script(code))[0].fingerprint


def test_fingerprints_ignore_what_formatters_change_and_nothing_else():
    same = fingerprint("d['a'] += f(x, .5, 1E3, 0XFF)")
    assert same == fingerprint('d[u"a"] += f(\n    x,  # why\n    0.5,\n    1e3,\n    0xff,\n)')
    assert same != fingerprint("d['b'] += f(x, .5, 1E3, 0XFF)")
    assert same != fingerprint("d['a'] += f(x, .6, 1E3, 0XFF)")
    assert fingerprint("for x in y:\n    a") == fingerprint("for x in y:\n    b")


def test_a_copy_of_an_accepted_statement_is_new(project, accepted):
    accepted(train=SETUP + in_function("old"))
    project.write("train.py", SETUP + in_function("new") + in_function("old"))
    assert project.findings() == ["train.py:14:9 TML101"]


def test_notebook_entries_survive_new_cells(project, accepted):
    project.write("a.ipynb", LEAKY_NOTEBOOK)
    accepted()
    project.write("a.ipynb", notebook("%pip install x", "md:a", "md:b", SETUP, LOOP))
    assert project.findings() == []


def test_stale_entries_are_those_known_to_be_gone(project, accepted):
    accepted(mended=LEAKY, deleted=LEAKY, unchecked=LEAKY, broken=LEAKY, deselected=LEAKY_AND_SLOW)
    project.write("mended.py", FIXED)
    project.write("broken.py", BROKEN)
    (project.root / "deleted.py").unlink()
    assert "2 stale entries" in project.check("--ignore", "TML201", "--exclude", "unchecked.py").out


def test_a_partial_run_keeps_the_other_entries(project, accepted):
    accepted(a=LEAKY_AND_SLOW, b=LEAKY, broken=LEAKY, deleted=LEAKY)
    project.write("a.py", FIXED)
    project.write("broken.py", BROKEN)
    (project.root / "deleted.py").unlink()
    assert project.check("a.py", "broken.py", "--select", "TML101", "--write-baseline").status == 2
    assert entries(project) == [("a.py", "TML201"), ("b.py", "TML101"), ("broken.py", "TML101")]


def test_accepted_findings_are_not_fixed(project, accepted):
    accepted(train=LEAKY)
    project.check("--fix")
    assert project.read("train.py") == LEAKY


@pytest.mark.parametrize("target", ["train.py", ".", "data.json"])
def test_writing_never_overwrites_another_file(project, target):
    project.write("train.py", LEAKY)
    project.write("data.json", '{"epochs": 3}')
    assert project.check("--write-baseline", target).status == 2
    assert (project.read("train.py"), project.read("data.json")) == (LEAKY, '{"epochs": 3}')


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "create it with --write-baseline"),
        ("", "not valid JSON"),
        ('{\n<<<<<<< HEAD\n"version": 1', "it has a merge conflict"),
        ('{"version": 2}', "it has version 2"),
        ('{"version": 1}', 'no list of "findings"'),
        ('{"version": 1, "findings": [{"path": "a.py"}]}', 'entry 1 has no text for "code"'),
    ],
)
def test_a_bad_baseline_stops_the_run(project, content, complaint):
    project.write("train.py", LEAKY)
    if content is not None:
        project.write("base.json", content)
    result = project.check("--baseline", "base.json")
    assert (result.status, result.out) == (2, "")
    assert "baseline base.json: " in result.err
    assert complaint in result.err
