import os
import random
import subprocess
from itertools import product

import pytest
from tooling.programs import LEAKY

from torchmemlint.settings.finder import SettingsFinder
from torchmemlint.source.discovery import discover
from torchmemlint.source.disk import relative_path


def found(*paths, force_exclude=False, **overrides):
    return [
        relative_path(path) for path in discover(paths or ["."], SettingsFinder(overrides), force_exclude)
    ]


def touch(project, *names):
    for name in names:
        project.write(name, "")


def test_scripts_and_notebooks_in_order_and_once(project):
    touch(project, "b.py", "a/z.ipynb", "a/é 1.py", "a/types.pyi", "notes.txt", "._b.py", "dir.py/c.py")
    assert found(".", "b.py", "./a") == ["a/z.ipynb", "a/é 1.py", "b.py", "dir.py/c.py"]


def test_environments_and_tool_folders_are_skipped(project):
    touch(project, "any/pyvenv.cfg", "any/x.py", "conda/conda-meta/history", "conda/x.py")
    touch(project, ".ipynb_checkpoints/x.ipynb", ".history/x.py", "lib/site-packages/x.py", "env/cartpole.py")
    assert found() == ["env/cartpole.py"]


@pytest.mark.parametrize("name", ["build", "site-packages", ".venv"])
def test_the_folders_above_a_project_do_not_matter(project, monkeypatch, name):
    project.write(".gitignore", f"{name}/\n")
    touch(project, f"{name}/app/train.py")
    assert found(f"{name}/app") == [f"{name}/app/train.py"]
    monkeypatch.chdir(f"{name}/app")
    assert found() == found("train.py", force_exclude=True) == ["train.py"]


def test_gitignore_files(project):
    project.write(".gitignore", "\ufeff*_pb2.py\r\n/top.py\r\nruns/\r\n!\r\nbad\\\r\n[z-a]\r\n")
    project.write(".git/info/exclude", "mine.py\n")
    project.write("src/.gitignore", "!keep_pb2.py\nlocal.py\n")
    touch(project, "top.py", "local.py", "runs/a.py")
    touch(project, "src/top.py", "src/local.py", "src/mine.py", "src/a_pb2.py", "src/keep_pb2.py")
    assert found() == ["local.py", "src/keep_pb2.py", "src/top.py"]
    assert found("src") == ["src/keep_pb2.py", "src/top.py"]
    assert found("top.py") == ["top.py"]


def test_a_gitignore_that_lists_what_to_keep(project):
    project.write(".gitignore", "*\n!*/\n!*.py\n")
    touch(project, "a/b/c.py", "a/b/d.ipynb")
    assert found() == found("a/b") == ["a/b/c.py"]


def test_random_gitignore_files_are_read_as_git_reads_them(project):
    subprocess.run(["git", "init", "--quiet"], check=True)
    folders = ["", "a/", "b/", "a/a/", "a/b/", "b/a/b/", "[c] d/"]
    touch(project, *map("".join, product(folders, ["a.py", "bb.py", "#.py"])))
    segments = ["a", "b", "*", "**", "*.py", "?.py", "b*", "[ab]", "[^a]*", r"\[c]\ d", r"\#.py", "#.py"]
    choose = random.Random(0).choice

    def line():
        glob = "/".join(choose(segments) for _ in range(choose([1, 1, 2, 3])))
        return choose(["", "", "!", "/", "!/"]) + glob + choose(["", "", "/", " "]) + "\n"

    for _ in range(150):
        texts = [
            project.write(name, line() + line() + line()).read_text()
            for name in (".gitignore", "a/.gitignore")
        ]
        command = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore", "*.py"]
        assert sorted(found()) == sorted(subprocess.check_output(command, text=True).splitlines()), texts


def git(*arguments):
    subprocess.run(["git", *arguments], check=True, capture_output=True)


def test_tracked_files_are_checked_whatever_gitignore_says(project, monkeypatch):
    project.write(".gitignore", "data/\nlocal_*.py\n")
    project.write("src/data/.gitignore", "!scratch.py\n")
    tracked = ["local_é.py", "src/data/deep/sets.py", "src/data/loader.py"]
    touch(project, *tracked, "local_mine.py", "src/data/scratch.py", "src/data/cache/x.py")
    touch(project, "nested/.gitignore", "nested/a.py", "nested/b.py")
    project.write("nested/.gitignore", "*.py")
    git("init")
    git("add", "--force", *tracked)
    git("init", "nested")
    git("-C", "nested", "add", "--force", "a.py")
    # As in a hook.
    monkeypatch.setenv("GIT_INDEX_FILE", str(project.root / ".git/index"))
    assert found() == [tracked[0], "nested/a.py", *tracked[1:]]
    assert found("src") == tracked[1:]


def test_a_missing_git_is_named(project, monkeypatch):
    project.write(".gitignore", "a.py")
    touch(project, "a.py", "b.py")
    git("init")
    git("add", "--force", "a.py")
    monkeypatch.setenv("PATH", "")
    result = project.check()
    assert "git cannot say what it tracks" in result.err
    assert (result.status, result.out) == (0, "No findings in 1 file checked.\n")


@pytest.mark.parametrize("has_settings", [False, True])
def test_a_working_directory_behind_a_link(project, monkeypatch, has_settings):
    link = project.root.with_name("link")
    link.symlink_to(project.root)
    monkeypatch.chdir(link)
    if has_settings:
        project.configure('fail-on = "note"')
    for name in ("a.py", "old/b.py"):
        project.write(name, LEAKY)
    baselines = set()
    for folder, other in product([".", str(link)], repeat=2):
        assert project.findings(folder, "--exclude", f"{other}/old") == ["a.py:13:5 TML101"]
        project.check(folder, "--write-baseline", f"{other}/accepted.json")
        baselines.add(project.read("accepted.json"))
        assert project.findings(other, "--baseline", f"{folder}/accepted.json") == []
        os.remove("accepted.json")
    [baseline] = baselines
    project.write("accepted.json", baseline.replace('"path": "', '"path": "../link/'))
    assert project.findings("--baseline", "accepted.json") == []


def test_exclusions_yield_to_named_paths_unless_forced(project):
    project.configure('exclude = ["vendor", "*_gen.py", "!keep_gen.py"]')
    touch(project, "vendor/a.py", "vendor/b_gen.py", "keep_gen.py", "main.py")
    assert found() == ["keep_gen.py", "main.py"]
    assert found("vendor") == found("vendor/a.py") == ["vendor/a.py"]
    assert found("vendor", "vendor/a.py", "main.py", force_exclude=True) == ["main.py"]


def test_exclusions_on_the_command_line(project, monkeypatch):
    project.configure('exclude = ["a.py"]')
    touch(project, "a.py", "b.py", "sub/b.py")
    assert found(exclude="b.py") == ["a.py"]
    assert found(extend_exclude="./b.py") == found(extend_exclude=str(project.root / "b.py")) == ["sub/b.py"]
    monkeypatch.chdir("sub")
    assert found("..", extend_exclude="../b.py") == ["b.py"]


def test_links_and_fifos(project):
    project.write("real.py", LEAKY)
    os.symlink(".", "loop")
    os.symlink("real.py", "alias.py")
    os.symlink("self.py", "self.py")
    os.symlink("nowhere.py", "dangling.py")
    for name in ("pipe.py", ".gitignore", "pyproject.toml"):
        os.mkfifo(name)
    assert found() == ["real.py"]
    result = project.check("--output-format", "concise", "pipe.py", "self.py", "gone.py", "real.py")
    assert result.status == 2
    assert result.out.startswith("real.py:13:5: TML101")
    assert result.err.splitlines() == [
        "gone.py: error: cannot be read: No such file or directory",
        "pipe.py: error: cannot be read: not a regular file",
        "self.py: error: cannot be read: Too many levels of symbolic links",
    ]


def test_a_folder_that_cannot_be_listed_is_an_error(project, monkeypatch):
    touch(project, "locked/a.py", "open.py")

    def refusing(original):
        def listing(path="."):
            if str(path).endswith("locked"):
                raise PermissionError(13, "Permission denied")
            return original(path)

        return listing

    # Modes do not stop root, who runs the tests in containers.
    monkeypatch.setattr(os, "scandir", refusing(os.scandir))
    monkeypatch.setattr(os, "listdir", refusing(os.listdir))
    result = project.check()
    assert (result.status, result.err) == (2, "locked: error: cannot be read: Permission denied\n")
