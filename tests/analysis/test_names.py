"""A name decides nothing that the code shows, and a finding that rests on one says so."""

import pytest
from analysis_support import PROGRAMS, check, name_of, places

from torchmemlint.knowledge import conventions

HOLD_BACK = (conventions.DTYPE, conventions.INFERENCE_METHOD, conventions.FREEZER)

RETRY = """
import torch
{helper}
def encode(model, batch):
    try:
        return model(batch)
    except RuntimeError as error:
        if {name}(error):
            return model(batch[:1])
"""
METRIC = """
import torch, torchmetrics
class Scorer:
    def __init__(self):
        self.curve = torchmetrics.AUROC("binary")
    def feed(self, scores, labels):
        self.curve.update(scores, labels)
    def {name}(self):
        return self.curve.compute()
def main(batches):
    scorer = Scorer()
    for epoch in range(100):
        for scores, labels in batches:
            scorer.feed(scores, labels)
        print(scorer.{name}())
"""
LEAK = """
def train(model, batches):
    total = 0
    for x in batches:
        loss = model(x)
        loss.backward()
        total += loss
"""


def labels(finding):
    return " ".join(step.label for step in finding.trail)


@pytest.mark.parametrize("name", ["is_oom", "is_full"])
@pytest.mark.parametrize(("text", "count"), [("out of memory", 1), ("connection lost", 0)])
def test_what_a_helper_looks_for_shows_which_error_is_handled(name, text, count):
    helper = f"def {name}(error):\n    return {text!r} in str(error)"
    assert len(check(RETRY.format(helper=helper, name=name))) == count


def test_a_helper_from_elsewhere_is_judged_by_its_name_and_the_trail_says_so():
    [finding] = check(RETRY.format(helper="from elsewhere import is_oom", name="is_oom"))
    assert "`is_oom` is taken for a test" in labels(finding)


@pytest.mark.parametrize("name", ["on_epoch_end", "summary"])
def test_a_metric_that_each_epoch_computes_is_found_under_any_name(name):
    assert len(check(METRIC.format(name=name))) == 1


@pytest.mark.parametrize("name", ["loader", "loaders"])
def test_what_is_done_with_the_items_of_a_cycle_shows_whether_they_are_batches(name):
    start = f"import itertools, torch\ndef run(model, {name}):\n    for item in itertools.cycle({name}):\n"
    assert len(check(start + "        model(item).backward()\n", suspects=True)) == 1
    assert check(start + "        for x in item:\n            model(x).backward()\n", suspects=True) == ()


@pytest.mark.parametrize("folder", ["tests", "test_utils", "scripts"])
def test_a_file_is_a_test_by_what_it_defines_and_not_by_its_folder(tmp_path, folder):
    path = tmp_path / folder / "test_model.py"
    assert len(check(LEAK, path)) == 1
    assert check(LEAK.replace("def train", "def test_training"), path) == ()


def test_the_trail_says_that_a_loader_is_known_only_by_its_name():
    [finding] = check(
        "def run(net, loader):\n    net.eval()\n    for x in loader:\n        print(net(x).sum())\n"
    )
    assert "`loader` is taken for a data loader" in labels(finding)


@pytest.mark.parametrize("name", ["loader", "widths"])
@pytest.mark.parametrize("items", ["[1, 2]", "range(2)"])
def test_a_name_does_not_make_a_loader_of_what_is_known_to_be_none(name, items):
    text = (
        f"import torch\n{name} = {items}\nfor size in {name}:\n    torch.nn.Linear(64, 64)(torch.ones(64))\n"
    )
    assert check(text) == ()


@pytest.mark.parametrize(("function", "count"), [("copy", 1), ("deepcopy", 0)])
@pytest.mark.parametrize("name", ["clone", "deepcopy_of"])
def test_a_function_is_known_by_what_was_imported(function, count, name):
    text = f"from copy import {function} as {name}\n" + LEAK.replace("+= loss", f"+= {name}([loss])[0]")
    assert len(check(text)) == count


@pytest.mark.parametrize("path", [each for each in PROGRAMS if "# expect" in each.read_text()], ids=name_of)
def test_a_finding_that_rests_on_a_name_says_so(path, monkeypatch):
    text = path.read_text()
    silent = places(each for each in check(text, path) if "is taken for" not in labels(each))
    for guess in vars(conventions).values():
        if isinstance(guess, conventions.Guess) and guess not in HOLD_BACK:
            monkeypatch.setattr(guess, "means", lambda name: False)
    # Names also pick the functions that are worth a run, which decides nothing about them.
    monkeypatch.setattr("torchmemlint.analysis.planning.has_signs", lambda scope: True)
    assert not silent or silent <= places(check(text, path))
