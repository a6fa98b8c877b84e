"""A caller in another file decides a finding. Every front end sees it, and sees it change."""

import json
import os

import pytest
from lsprotocol import types
from tooling.programs import LEAKY

from torchmemlint import check_source
from torchmemlint.rules.checker import Checker

# Alone, `score` looks wrong and nothing shows what `collect` is given.
LIBRARY = """\
import torch


def score(model, loader):
    model.eval()
    for x in loader:
        print(model(x).tolist())


def collect(stage, source):
    kept = []
    for x in source:
        kept.append(stage(x).mean())
    print(torch.stack(kept).tolist())
"""
HEAD = """\
import torch
from pkg.library import collect, score

layer = torch.nn.Linear(4, 4096)
data = torch.utils.data.DataLoader(torch.ones(64, 4))
"""
CAREFUL = HEAD + "with torch.no_grad():\n    score(layer, data)\n    collect(layer, data)\n"
CARELESS = HEAD + "score(layer, data)\ncollect(layer, data)\n"
ALONE = ["pkg/library.py:7:15 TML106"]
WITH_CARELESS = [*ALONE, "pkg/library.py:13:9 TML102"]
NAME, CALLER = "pkg/library.py", "scripts/run.py"


@pytest.fixture(autouse=True)
def _library(project):
    project.write("pkg/__init__.py", "")
    project.write(NAME, LIBRARY)


def flake8(project, *arguments, **options):
    form = "--format=%(path)s:%(row)d:%(col)d %(code)s"
    result = project.execute("flake8", "--select", "TML", form, *arguments, **options)
    assert result.err == ""
    return [line.removeprefix("./") for line in result.out.splitlines()]


def places(diagnostics):
    return [
        f"{NAME}:{each.range.start.line + 1}:{each.range.start.character + 1} {each.code}"
        for each in diagnostics
    ]


CASES = pytest.mark.parametrize(
    ("caller", "expected"), [(CAREFUL, []), (CARELESS, WITH_CARELESS)], ids=["careful", "careless"]
)


@CASES
def test_an_archive_gives_what_its_repository_does(project, caller, expected):
    project.write(CALLER, caller)
    project.write("LICENSE", "")
    (project.root / ".git").rmdir()
    assert project.findings("--no-cache", NAME) == expected


@CASES
def test_the_command_agrees_with_itself_whichever_files_are_named(project, caller, expected, monkeypatch):
    project.write(CALLER, caller)
    for named in ([], [NAME], ["pkg"], [NAME, CALLER], [CALLER, NAME], ["--exclude", "scripts"], ["-j2"]):
        assert project.findings("--no-cache", *named) == expected, named
    assert project.findings(CALLER) == []
    assert project.findings("--stdin-filename", NAME, stdin=LIBRARY.encode()) == expected
    assert [each.code for each in check_source(LIBRARY, NAME)] == [each[-6:] for each in expected]
    monkeypatch.chdir("pkg")
    assert project.findings() == [each.removeprefix("pkg/") for each in expected]


@CASES
def test_flake8_agrees_whichever_files_are_named(project, caller, expected):
    project.write(CALLER, caller)
    assert flake8(project, "--jobs=1", CALLER, NAME) == expected
    assert flake8(project, "--jobs=2") == expected
    assert flake8(project, "--stdin-display-name", NAME, "-", stdin=LIBRARY.encode()) == expected


def test_the_cache_follows_a_caller_that_comes_changes_moves_and_goes(project):
    assert project.findings(NAME) == ALONE
    caller = project.write(CALLER, CAREFUL)
    assert project.findings(NAME) == []
    # An edit that keeps the size and the time of the file.
    before = caller.stat()
    project.write(CALLER, CAREFUL.replace("torch.no_grad()", "open('abcdefg')"))
    os.utime(caller, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.findings(NAME) == WITH_CARELESS
    moved = caller.rename("main.py")
    findings = project.check(NAME, "--output-format", "json").json["findings"]
    assert CALLER not in {step["path"] for each in findings for step in each["trail"]}
    moved.write_text(CAREFUL + "def broken(:\n")
    assert project.findings(NAME) == ALONE
    moved.write_text(CAREFUL)
    assert project.findings(NAME) == []
    moved.unlink()
    assert project.findings(NAME) == ALONE


def test_the_cache_sees_an_old_file_become_a_caller(project):
    project.write(CALLER, "import torch\n")
    assert project.findings() == ALONE
    project.write(CALLER, CAREFUL)
    assert project.findings() == []


def test_a_change_to_another_file_costs_no_analysis(project, monkeypatch):
    project.write(CALLER, CARELESS)
    project.findings(NAME)
    project.write("other.py", "import torch\n")
    monkeypatch.delattr(Checker, "check")
    assert project.findings(NAME) == WITH_CARELESS


def test_a_function_of_the_same_name_elsewhere_is_no_caller(project):
    project.write("pkg/other.py", "def score(a, b):\n    pass\n\n\ncollect = score\n")
    project.write(CALLER, CAREFUL.replace("pkg.library", "pkg.other"))
    assert project.findings() == ALONE


def test_one_careless_caller_among_many_is_enough(project):
    for number in range(6):
        project.write(f"scripts/careful_{number}.py", CAREFUL)
    project.write(CALLER, CARELESS)
    assert project.findings() == WITH_CARELESS


@pytest.mark.asyncio
async def test_the_server_follows_a_caller_on_disk_and_in_a_buffer(project, editor):
    async def shown():
        return places(await editor.published(NAME))

    assert places(await editor.open(NAME, LIBRARY)) == ALONE
    caller = project.write(CALLER, CAREFUL)
    editor.changed_on_disk(CALLER, types.FileChangeType.Created)
    assert await shown() == []
    project.write(CALLER, CARELESS)
    editor.changed_on_disk(CALLER)
    assert await shown() == WITH_CARELESS

    assert await editor.open(CALLER, CAREFUL) == []
    assert await shown() == []
    editor.change(CALLER, "")
    assert await shown() == ALONE
    editor.close(CALLER)
    assert await shown() == WITH_CARELESS

    caller.unlink()
    editor.changed_on_disk(CALLER, types.FileChangeType.Deleted)
    assert await shown() == ALONE
    await editor.open("never_saved.py", CAREFUL)
    assert await shown() == []


def test_a_call_that_is_not_followed_is_named_on_request(project):
    project.write("first.py", "from second import two\ndef one(x):\n    return two(x)\n")
    project.write("second.py", "from third import three\ndef two(x):\n    return three(x)\n")
    project.write("third.py", "def three(x):\n    return x\n")
    project.write("main.py", "import torch\nfrom first import one\nmodel.eval()\none(torch.ones(1))\n")
    note = "this was followed only 2 calls deep into other files"
    assert "The analysis met a limit at 1 place; `--show-limits` names each." in project.check().out
    assert project.check("--show-limits").err == f"main.py:4: note: {note}\n"
    [limit] = json.loads(project.check("--output-format", "json").out)["limits"]
    assert (limit["path"], limit["line"], limit["message"]) == ("main.py", 4, note)


def test_no_fix_is_safe_if_the_project_was_not_read_to_its_end(project, monkeypatch):
    project.write("helper.py", "def scale(x):\n    return x\n")
    project.write("train.py", LEAKY + "from helper import scale\nscale(1)\n")

    def report():
        return json.loads(project.check("train.py", "--no-cache", "--output-format", "json").out)

    assert report()["findings"][0]["fix"]["safe"]
    monkeypatch.setattr("torchmemlint.project.index.MOST_CHARACTERS_READ", 10)
    assert not report()["findings"][0]["fix"]["safe"]
    assert "characters of other files" in report()["limits"][0]["message"]
