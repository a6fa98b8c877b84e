import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from tooling.programs import BROKEN, CUTTING_HELPER, FIXED, IMPORTER, LEAKY, LEAKY_NOTEBOOK, LIVE_HELPER

from torchmemlint.engine import cache
from torchmemlint.engine.analyser import Analyser
from torchmemlint.engine.codec import decode
from torchmemlint.engine.results import Analysis
from torchmemlint.settings import AnalysisOptions
from torchmemlint.source.files import ProjectFiles

JSON = ("--output-format", "json")


@pytest.fixture
def analysed(monkeypatch):
    """The names of the files that were analysed, as opposed to found in the cache."""
    names = []
    analyse = Analyser.analyse

    def recording(self, path, *arguments, **options):
        names.append(os.path.basename(path))
        return analyse(self, path, *arguments, **options)

    monkeypatch.setattr(Analyser, "analyse", recording)
    return names


@pytest.fixture
def filled(project):
    files = {"train.py": IMPORTER, "helper.py": LIVE_HELPER, "a.ipynb": LEAKY_NOTEBOOK, "bad.py": BROKEN}
    for name, text in files.items():
        project.write(name, text)
    return project.check(*JSON)


def entry_files(project):
    return [path for path in (project.root / cache.FOLDER_NAME).iterdir() if len(path.name) == 32]


def test_a_warm_run_gives_the_same_and_loads_no_analysis(project, filled):
    assert (len(filled.json["findings"]), len(filled.json["errors"])) == (2, 1)
    assert project.check(*JSON) == filled
    warm = project.execute("python", "-X", "importtime", "-m", "torchmemlint", "check")
    assert "TML101" in warm.out
    assert "libcst" not in warm.err
    assert "torchmemlint.flow" not in warm.err
    assert project.read(f"{cache.FOLDER_NAME}/.gitignore") == "*\n"


def test_a_changed_helper_outdates_only_its_importers(project, filled, analysed):
    project.write("helper.py", CUTTING_HELPER)
    assert [each["path"] for each in project.check(*JSON).json["findings"]] == ["a.ipynb"]
    assert analysed == ["helper.py", "train.py"]


def test_a_new_file_that_shadows_a_helper_is_noticed(project):
    project.write("train.py", IMPORTER)
    project.write("helper.py", LIVE_HELPER)
    assert project.findings() == ["train.py:12:5 TML101"]
    project.write("helper/__init__.py", CUTTING_HELPER)
    assert project.findings() == []
    shutil.rmtree("helper")
    assert project.findings() == ["train.py:12:5 TML101"]


def test_content_counts_and_not_size_or_time(project):
    path = project.write("train.py", LEAKY.ljust(len(FIXED)))
    before = path.stat()
    assert len(project.findings()) == 1
    project.write("train.py", FIXED)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.findings() == []


def test_another_selection_or_version_checks_again(project, analysed, monkeypatch):
    project.write("train.py", LEAKY)
    assert project.findings("--ignore", "TML101") == []
    assert len(project.findings()) == 1 and len(analysed) == 2
    monkeypatch.setattr(cache, "_tool_digest", lambda: "next version")
    project.check()
    assert len(analysed) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data.replace(b"TML101", b"TML102"),
        lambda data: b"\x80\x04cos\nabort\n)R.",
    ],
)
def test_damage_changes_no_result(project, filled, damage):
    assert len(entry_files(project)) == 4
    for path in entry_files(project):
        path.write_bytes(damage(path.read_bytes()))
    assert project.check(*JSON) == filled


@pytest.mark.parametrize("obstacle", [os.mkdir, os.mkfifo])
def test_entries_that_cannot_be_read_or_written_change_no_result(project, filled, obstacle):
    for path in entry_files(project):
        path.unlink()
        obstacle(path)
    assert project.check(*JSON) == filled


def test_a_cache_that_cannot_be_made_changes_no_result(project, filled, monkeypatch):
    monkeypatch.setenv("TORCHMEMLINT_CACHE_DIR", "train.py/cache")
    assert project.check(*JSON) == filled


def test_nothing_is_written_through_a_link_or_with_no_cache(project, tmp_path):
    project.write("train.py", LEAKY)
    project.check("--no-cache")
    assert not os.path.exists(cache.FOLDER_NAME)
    (tmp_path / "elsewhere").mkdir()
    os.symlink(tmp_path / "elsewhere", cache.FOLDER_NAME)
    assert len(project.findings()) == 1
    assert os.listdir(tmp_path / "elsewhere") == []


def test_runs_at_the_same_time_agree(project, filled):
    shutil.rmtree(cache.FOLDER_NAME)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: project.execute("torchmemlint", "check", *JSON), range(3)))
    assert [*results, project.check(*JSON)] == [filled] * 4


def test_a_planted_fix_is_never_applied(project):
    path = str(project.write("train.py", LEAKY))
    files = ProjectFiles()
    options = AnalysisOptions(with_suspects=False)
    honest = json.dumps(Analyser(files).analyse(path, options), default=vars)
    planted = decode(Analysis, json.loads(honest.replace(".detach()", ".planted()")))
    cache.Cache(os.path.abspath(cache.FOLDER_NAME)).store(path, options, files, planted)
    assert "planted" in project.check(*JSON).out
    project.check("--fix")
    assert project.read("train.py") == FIXED


@pytest.mark.parametrize("change", [{"findings": [1]}, {"read": "a"}, {"error": {}}, {"extra": 1}])
def test_values_of_the_wrong_type_are_refused(change):
    stored = json.loads(json.dumps(Analysis(), default=vars))
    assert decode(Analysis, stored) == Analysis()
    with pytest.raises(ValueError, match="not a"):
        decode(Analysis, stored | change)
