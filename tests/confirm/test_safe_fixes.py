"""Safe fixes change nothing that a program learns or prints, and end the growth."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from confirm.harness import CASES, ENVIRONMENT, at, confirm, marked

from torchmemlint import check_paths

GRAPH_RULES = ("TML101", "TML102", "TML103", "TML104")


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    """A folder with the runnable cases that the safe fixes change."""
    folder = tmp_path_factory.mktemp("fixed")
    for path in CASES.glob("*.py"):
        shutil.copy(path, folder)
    subprocess.run(
        [sys.executable, "-m", "torchmemlint", "check", "--isolated", "--no-cache", "--fix"],
        cwd=folder,
        capture_output=True,
    )
    for path in folder.glob("*.py"):
        if path.read_bytes() == (CASES / path.name).read_bytes():
            path.unlink()
    assert len(list(folder.glob("*.py"))) >= 10
    return folder


def test_a_seeded_run_learns_and_prints_the_same(fixed):
    pairs = {path.name: (str(CASES / path.name), str(path)) for path in sorted(fixed.glob("*.py"))}
    command = [
        sys.executable,
        Path(__file__).with_name("seeded_runs.py"),
        *(path for pair in pairs.values() for path in pair),
    ]
    environment = {**ENVIRONMENT, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=fixed, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    runs = json.loads(done.stdout.splitlines()[-1])
    assert {name: runs[after] for name, (_, after) in pairs.items()} == {
        name: runs[before] for name, (before, _) in pairs.items()
    }
    assert all(run["weights"] or run["printed"] for run in runs.values())


def test_no_graph_grows_after_the_fixes(fixed):
    findings = check_paths([CASES / path.name for path in fixed.glob("*.py")], isolated=True).findings
    mended = {Path(it.path).name for it in findings if it.code in GRAPH_RULES and it.fix and it.fix.safe}
    lines = [place for place in marked(fixed, "expect: TML10[1-4]") if place[0] in mended]
    assert {path for path, *_ in lines} == mended
    results = confirm(fixed, "--steps", 10, *at(lines)).report["results"]
    assert len(results) == len(lines)
    assert {result["path"]: result["graph_nodes_per_step"] for result in results} == dict.fromkeys(mended, 0)
