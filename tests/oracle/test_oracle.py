"""The oracle itself is right. Nothing here scores the linter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from oracle.draft import block, lines
from oracle.mending import mended
from oracle.programs import BATCHES, Program, generate
from oracle.running import Outcome, run
from oracle.scoring import is_right, score

START = f"""\
import collections
import torch
model = torch.nn.Linear(4, 1)
batches = enumerate(torch.randn({BATCHES}, 2, 4))
"""
TRAIN = "loss = model(x).sum()\nloss.backward()"


def script(setup, step, finish="", work=TRAIN):
    return lines(START, setup, block("for i, x in batches", work, step), finish)


@pytest.mark.parametrize(
    ("source", "leaks"),
    [
        (script("kept = 0", "kept += loss"), True),
        (script("kept = 0", "kept += loss.detach()"), False),
        (script("kept = []", "kept.append({'loss': loss.cpu()})"), True),
        (script("kept = []", "kept.append({'loss': loss.item()})"), False),
        (script("kept = []", "if i % 2: kept.append(loss)"), True),
        (script("kept = []", "kept.append(loss)", finish="kept.clear()"), True),
        (script("kept = collections.deque(maxlen=4)", "kept.append(loss)"), False),
        (script("kept = torch.zeros(4)", "kept[i % 4] = loss"), True),
        (script("kept = []", "kept.append(lambda loss=loss: loss)"), True),
        (script("kept = []", "kept.append(lambda: loss)"), False),
        (script("", "cycle = [loss]; cycle.append(cycle)"), False),
        (script("kept = []", "kept.append(model(x))", work=""), True),
        (script("kept = []", "with torch.no_grad(): kept.append(model(x))", work=""), False),
        (script("kept = 0", "kept += model(x).sum()", finish="kept.backward()", work=""), False),
        (script("kept = 0", "kept = kept + model(x).sum(); kept.backward(retain_graph=True)", work=""), True),
    ],
    ids=range(15),
)
def test_known_programs(source, leaks):
    assert run(Program({"main.py": source})).leaks == leaks


def test_a_second_file_is_read_anew_for_each_program():
    main = script("from utils import keep", "keep(loss)")
    for argument, leaks in (("loss", True), ("loss.item()", False)):
        utils = f"kept = []\ndef keep(loss): kept.append({argument})"
        assert run(Program({"main.py": main, "utils.py": utils})).leaks == leaks
    assert "utils" not in sys.modules


def test_inference_with_gradients_is_told_from_a_leak():
    source = script("model.eval()", "model(x)", work="")
    assert run(Program({"main.py": source})) == Outcome(idle_graphs=0, infers_with_grad=True)


def test_a_program_that_runs_no_model_gets_no_verdict():
    with pytest.raises(ValueError, match="ran no module"):
        run(Program({"main.py": START}))


def test_both_outcomes_are_drawn_and_a_leak_is_what_grows_with_the_data():
    outcomes = {seed: run(generate(seed)) for seed in range(30)}
    assert 9 <= sum(outcome.leaks for outcome in outcomes.values()) <= 21
    for seed, outcome in outcomes.items():
        with_half_the_data = run(generate(seed, batches=BATCHES // 2))
        assert outcome.leaks == (outcome.idle_graphs > with_half_the_data.idle_graphs), seed


def test_a_seed_gives_the_same_program_in_every_process():
    programs = [generate(seed) for seed in range(100)]
    assert len(set(map(repr, programs))) == len(programs)
    code = "from oracle.programs import generate; print([generate(seed) for seed in range(100)])"
    printed = subprocess.check_output(
        [sys.executable, "-c", code],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "PYTHONHASHSEED": "1"},
        text=True,
    )
    assert printed.strip() == repr(programs)


@pytest.mark.parametrize(
    ("outcome", "codes", "right"),
    [
        (Outcome(BATCHES, False), {"TML102"}, True),
        (Outcome(BATCHES, False), {"TML204"}, False),
        (Outcome(1, False), {"TML101"}, False),
        (Outcome(1, False), {"TML104", "TML105"}, True),
        (Outcome(1, False), {"TML106"}, False),
        (Outcome(1, True), {"TML106"}, True),
    ],
)
def test_which_codes_count(outcome, codes, right):
    assert is_right(outcome, codes) == right


def test_check_agrees_with_running_on_a_slice_of_programs():
    leaking, sound, missed, false_alarms = score(range(80))
    assert min(len(leaking), len(sound)) > 20
    assert (missed, false_alarms) == ([], [])


def test_after_all_fixes_a_program_runs_and_leaks_no_more():
    # In the last four, what is kept is a number for some keys.
    programs = dict(mended([*range(80), 218, 1166, 2003, 2629]))
    assert len(programs) > 20
    assert [seed for seed, program in programs.items() if run(program).leaks] == []
