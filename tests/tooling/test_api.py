import os
from pathlib import Path

import pytest
from tooling.programs import BROKEN, IMPORTER, LEAKY, LEAKY_AND_SLOW, LEAKY_NOTEBOOK, LIVE_HELPER

import torchmemlint
from torchmemlint import SettingsError, SourceError, check_paths, check_source


def places(findings):
    return [(finding.path, finding.span.cell, finding.span.line, finding.code) for finding in findings]


def test_source_alone_reads_no_file(project):
    project.configure("select = []")
    assert (
        places(check_source(LEAKY))
        == places(check_source(LEAKY.encode()))
        == [("<source>", None, 13, "TML101")]
    )
    assert places(check_source(LEAKY_AND_SLOW, ignore=["TML1"])) == [("<source>", None, 9, "TML201")]


def test_a_path_brings_imports_settings_and_notebooks(project):
    project.write("helper.py", LIVE_HELPER)
    assert places(check_source(IMPORTER, "train.py")) == [("train.py", None, 12, "TML101")]
    assert places(check_source(LEAKY_NOTEBOOK, Path("a.ipynb"))) == [("a.ipynb", 3, 7, "TML101")]
    project.configure("select = []")
    assert check_source(LEAKY, "train.py") == []
    assert len(check_source(LEAKY, "train.py", isolated=True)) == 1


def test_bad_input_raises(project):
    with pytest.raises(SourceError) as raised:
        check_source(BROKEN)
    assert raised.value.line == 2
    with pytest.raises(SettingsError, match="unknown rule `TML999`"):
        check_source(LEAKY, select=["TML999"])


def test_paths(project):
    project.write("src/a.py", LEAKY_AND_SLOW)
    project.write("src/bad.py", BROKEN)
    report = check_paths("src", select="TML101")
    assert report == check_paths([Path("src")], select=iter(["TML101"]), jobs=2)
    assert places(report.findings) == [("src/a.py", None, 14, "TML101")]
    assert [(error.path, error.line) for error in report.errors] == [("src/bad.py", 2)]
    assert report.files_checked == 1
    assert sorted(os.listdir()) == [".git", "src"]


def test_every_public_name_exists_and_importing_loads_nothing(project):
    assert all(hasattr(torchmemlint, name) for name in torchmemlint.__all__)
    program = "import sys, torchmemlint; print([name for name in sys.modules if 'torchmemlint.' in name])"
    assert project.execute("python", "-c", program).out == "[]\n"
