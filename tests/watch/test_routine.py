"""Steps that are only counted lose nothing."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset
from watch.support import Task, marks, watched

from torchmemlint.runtime.watch.routine import Routine


@pytest.fixture(autouse=True)
def passed(monkeypatch):
    """Recording ends early, and a tenth of the steps may be passed at a time."""
    monkeypatch.setattr("torchmemlint.runtime.watch.peak.tracker._SECONDS", 0)
    monkeypatch.setattr("torchmemlint.runtime.watch.routine._SHARE_OF_THE_STEPS", 0.1)
    answers, passes = [], Routine.passes
    monkeypatch.setattr(Routine, "passes", lambda *args: answers.append(passes(*args)) or answers[-1])
    yield
    assert sum(answers) > 100


@pytest.mark.parametrize("trains", [True, False])
def test_each_step_is_counted_and_a_larger_batch_is_recorded(trains):
    def program():
        task, data = Task(), TensorDataset(torch.randn(100, 2, 64))
        for epoch in range(4):
            for index, (x,) in enumerate(DataLoader(data)):
                rows = 4000 if (epoch, index) == (3, 50) else 2
                task.learn(rows) if trains else task.model(x.new_zeros(rows, 64))

    report = watched(program)
    assert (report.steps, report.judged, report.leaks) == (400, True, ())
    assert report.peak.step == 351 and report.peak.bytes > 4000 * 128 * 4


def test_a_validation_and_a_leak_that_come_among_them():
    def program():
        task, kept = Task(), []
        for step in range(400):
            task.learn(2)
            for _ in range(30 * (step == 310)):
                kept.append(task.model(torch.randn(200, 64)))  # keeps

    assert [it.kept_at.line for it in watched(program).leaks] == list(marks(program, "keeps"))
