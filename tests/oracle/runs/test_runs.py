"""The oracle for whole runs is right. Nothing here scores the watcher."""

import sys

import pytest
import torch

from oracle.draft import block, lines
from oracle.runs import forks, truth
from oracle.runs.programs import KEEPS, STEP, Run, generate
from oracle.runs.scoring import verdicts

FINE = {"leaks": [], "unexplained": [], "doubts": [], "judged": True, "has_faults": False, "peak": None}


def script(*step):
    return Run({"main.py": lines("import torch\nkept = []", block("for i in range(48)", STEP, *step), "")})


@pytest.mark.skipif(sys.platform != "linux", reason="the heap is read from glibc")
@pytest.mark.slow
def test_the_slope_of_known_programs():
    dataset = "torch.utils.data.DataLoader(range(48), num_workers=1, collate_fn=collate)"
    worker = lines("import torch\nkept = []", block("def collate(_)", STEP, "kept.append(bytes(50_000))"))
    runs = {
        "tensors": script("kept.append(torch.ones(10_000))"),
        "small_objects": script("kept += [bytes(200) for _ in range(20)]"),
        "near_the_limit": script("kept.append(bytes(900))"),
        "emptied": script("kept.append(torch.ones(10_000))", "if i % 8 == 0: kept.clear()"),
        "warm_up": script("if i < 12: kept.append(torch.ones(10_000))"),
        "worker": Run({"main.py": lines(worker, f"list({dataset})")}),
        "raises": script("1 / (40 - i)"),
    }
    assert truth.rates(runs) == {
        "tensors": pytest.approx(40_000, rel=0.05),
        "small_objects": pytest.approx(20 * 248, rel=0.1),
        "near_the_limit": pytest.approx(950, rel=0.1),
        "emptied": pytest.approx(0, abs=50),
        "warm_up": pytest.approx(0, abs=50),
        "worker": pytest.approx(50_000, rel=0.05),
    }


def test_the_peak_counts_what_lives_only_inside_a_line(monkeypatch):
    monkeypatch.setattr(forks, "run_main", lambda: [torch.empty(500), torch.empty(1000).clone().numel()])
    assert forks.peak() == 4 * (500 + 2 * 1000)


def test_a_run_hides_its_marks_and_knows_its_keeping_lines():
    run = script("x = torch.ones(9)", f"kept.append(x){KEEPS}")
    assert run.places(KEEPS) == {("main.py", 5)}
    assert run.plain.files["main.py"].splitlines()[4] == "    kept.append(x)"
    for seed in range(50):
        for name, source in generate(seed).plain.files.items():
            compile(source, name, "exec")
            assert "#" not in source


def test_which_rows_a_report_counts_in():
    run = script(f"kept.append(i){KEEPS}")

    def rows(rate, **report):
        return set(verdicts(run, rate, 1000, FINE | report))

    def leak(line):
        return [{"kept_at": {"path": "main.py", "line": line}, "also_kept_at": []}]

    assert rows(5000) >= {"leaking, passed as fine", "line not named"}
    assert rows(5000, judged=False) >= {"leaking, not judged"}
    assert rows(5000, leaks=leak(4)) >= {"leaking, alarm", "line named"}
    assert rows(5000, leaks=leak(3)) >= {"leaking, alarm", "line not named"}
    assert rows(900, leaks=leak(4)) >= {"dead zone, alarm"}
    assert rows(0, unexplained=[{}]) >= {"sound, alarm"}
    assert rows(0, peak={"bytes": 960, "method": "traced"}) >= {"peak right"}
    assert rows(0, peak={"bytes": 940, "method": "traced"}) >= {"peak wrong"}
    assert rows(0, peak={"bytes": 940, "method": "census"}) >= {"peak low, and said to be"}
