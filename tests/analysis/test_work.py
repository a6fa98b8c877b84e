"""Work grows in step with the code, all of it is counted, and every check ends."""

import ast
import gc
import runpy
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest

from torchmemlint.project.deep_stack import OutOfTime, on_deep_stack
from torchmemlint.project.garbage import collector_held_back
from torchmemlint.project.work import meter
from torchmemlint.rules.checker import Checker
from torchmemlint.settings import AnalysisOptions
from torchmemlint.source.files import ProjectFiles

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
with mock.patch.object(sys, "path", [str(BENCHMARKS), *sys.path]):
    TANGLES = runpy.run_path(str(BENCHMARKS / "tangles.py"))["TANGLES"]
PROGRAMS = runpy.run_path(str(BENCHMARKS / "programs.py"))
# Each level calls the one below twice, so running the program would take for ever too.
FAN_OUTS = [name for name in TANGLES if name.endswith("fan_out")]
# Each line looks at all that the earlier ones have made.
QUADRATIC = ["list_in_itself", "growing_list", "doubling_layers", "diamond_of_classes", "long_elif"]


def checked(text):
    before = meter.done
    outcome = Checker(ProjectFiles(disk=False), AnalysisOptions()).check("/project/train.py", text)
    return outcome, meter.done - before


def tangle(name, size):
    return TANGLES[name](size)["train.py"]


@pytest.mark.parametrize("name", sorted(TANGLES.keys() - FAN_OUTS))
def test_ten_times_the_code_is_about_ten_times_the_work(name):
    size = 2 if name == "nested_comprehensions" else 30
    (_, small), (outcome, large) = (checked(tangle(name, each)) for each in (size, 10 * size))
    assert large < (50 if name in QUADRATIC else 20) * small
    assert outcome.unfinished == ()
    assert "TML101" in {finding.code for finding in outcome.findings}


@pytest.mark.parametrize(("shape", "size"), [("function_length", 30), ("call_chain", 300)])
@pytest.mark.slow
def test_ordinary_code_costs_in_step_with_its_size(shape, size):
    (_, small), (outcome, large) = (checked(PROGRAMS[shape](each)["train.py"]) for each in (size, 10 * size))
    assert large < 15 * small
    assert [finding.code for finding in outcome.findings] == ["TML101"]


@pytest.mark.parametrize("name", FAN_OUTS)
def test_a_file_that_reaches_the_limit_is_named_and_its_other_functions_are_checked(name, monkeypatch):
    monkeypatch.setattr("torchmemlint.analysis.survey._WORK_OF_A_FILE", 0)
    other = tangle("doubling_text", 1).replace("def train", "def other")
    text = tangle(name, 30) + other
    outcome, work = checked(text)
    assert work < 50 * len(text)
    assert "too much work" in outcome.unfinished[0][1]
    assert outcome.findings[-1].span.line == text.count("\n") - 1


@pytest.mark.parametrize("name", TANGLES)
def test_the_count_keeps_up_with_the_lines_that_python_runs(name, monkeypatch):
    monkeypatch.setattr("torchmemlint.analysis.survey._WORK_OF_A_FILE", 0)
    lines = [0]

    def count(frame, event, argument):
        lines[0] += 1
        return count if "analysis" in frame.f_code.co_filename else None

    text = tangle(name, 2 if name == "nested_comprehensions" else 20)
    checked(tangle("doubling_text", 1))
    threading.settrace(count)
    try:
        _, work = checked(text)
    finally:
        threading.settrace(None)
    assert work < lines[0] < 50 * work


@pytest.mark.parametrize(
    "text",
    [PROGRAMS["leaking_additions"](40)["train.py"], tangle("many_handlers", 500)],
    ids=["proofs", "handlers"],
)
def test_the_count_keeps_up_with_the_calls_that_rules_make(text):
    calls = []
    checked(tangle("doubling_text", 1))
    threading.setprofile(lambda frame, event, argument: event == "call" and calls.append(None))
    try:
        _, work = checked(text)
    finally:
        threading.setprofile(None)
    assert len(calls) < 10 * work


def test_the_clock_ends_a_step_that_nothing_counts(monkeypatch):
    def spin(*arguments):
        while True:
            pass

    monkeypatch.setattr("torchmemlint.analysis.survey._has_unvisited", spin)
    monkeypatch.setattr("torchmemlint.rules.checker._SECONDS_OF_A_FILE", 0.2)
    inner = "def inner(model):\n    model.eval()\ninner(nn.Linear(1, 1)).eval()\n"
    outcome, _ = checked(tangle("doubling_text", 1) + inner)
    assert "too long" in outcome.unfinished[0][1]
    assert not outcome.repeatable


def test_the_clock_of_one_piece_of_work_leaves_the_next_alone():
    def spin():
        while True:
            pass

    def both():
        with pytest.raises(OutOfTime):
            on_deep_stack(spin, seconds=0.1)
        return (
            threading.current_thread().deadline,
            on_deep_stack(threading.get_ident, 5),
            threading.get_ident(),
        )

    deadline, inner, outer = on_deep_stack(both)
    assert deadline == float("inf") and inner == outer


def test_walks_over_syntax_are_counted():
    term = "        if options.task{0}:\n            totals[{0}] = totals.get({0}, 0) + loss * {0}\n"
    start = "import torch\ndef train(model, loader, options):\n    totals = {}\n    for x in loader:\n"
    text = (
        start
        + "        loss = model(x).sum()\n        loss.backward()\n"
        + "".join(map(term.format, range(60)))
    )
    with mock.patch("ast.iter_child_nodes", wraps=ast.iter_child_nodes) as visits:
        outcome, work = checked(text)
    assert len(outcome.findings[0].trail) > 10 and visits.call_count < work


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs signals for a thread")
def test_ctrl_c_ends_the_work_before_the_caller_goes_on(request):
    # A job in the background inherits an ignored SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    ended = []

    def work():
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while not ended:
                pass
        finally:
            ended.append("work")

    with pytest.raises(KeyboardInterrupt):
        on_deep_stack(work, seconds=5)
    ended.append("caller")
    assert ended == ["work", "caller"]


def test_a_check_leaves_the_cycle_collector_little_to_free():
    checker = Checker(ProjectFiles(disk=False), AnalysisOptions())
    text = "import torch\ndef train(model, loader):\n    for x in loader:\n"
    text += "        model(x + 1).sum().backward()\n" * 50

    checker.check("/project/train.py", text)
    with collector_held_back():
        gc.collect(0)
        checker.check("/project/train.py", text)
        # The run makes thousands of objects, nearly all on cycles.
        assert gc.collect(0) < 100
