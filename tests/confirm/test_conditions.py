"""Which conditions a refutation has to wait for."""

import textwrap

import pytest

from torchmemlint.measure.confirm.judge import unless_a_use_is_due, unless_early
from torchmemlint.measure.confirm.places import Places
from torchmemlint.measure.confirm.records import Record
from torchmemlint.measure.confirm.results import Judgement
from torchmemlint.runtime.confirm.plan import Cost

PROGRAM = """
LIMIT = 3
def unfreeze():
    model.requires_grad_(True)
class Head(Module):
    def forward(self, x):
        return x if self.calls > 9 else x.detach()
for epoch in range(9):
    for step, x in enumerate(loader):
        aux = model(x)
{}
        total += aux
"""


def site_after(code):
    text = PROGRAM.format(textwrap.indent(code, " " * 8))
    return Places(text).site_on(0, "a.py", text.count("\n"))


@pytest.mark.parametrize(
    ("code", "conditions"),
    [
        ("aux = f(x) if step >= 100 else 0", ["step >= 100"]),
        ("if epoch < 2:\n    aux = aux.detach()", ["epoch < 2"]),
        ("is_warm = step > 100\naux = is_warm and f(x)", ["step > 100"]),
        ("if epoch == 2:\n    on = True\nif on:\n    aux = f(x)", ["epoch == 2"]),
        ("if epoch in (2, 4):\n    unfreeze()", ["epoch in (2, 4)"]),
        ("if step // 100:\n    thaw(model)", ["step // 100"]),
        ("if epoch:\n    aux = f(x)", ["epoch"]),
        ("if schedule.is_warm():\n    aux = f(x)", ["schedule.is_warm()"]),
        ("with torch.inference_mode(step < 100):\n    aux = f(x)", ["step < 100"]),
        ("for on, _ in stages:\n    model.weight.requires_grad = on", ["on"]),
        ("for on in stages:\n    model.requires_grad_(not on)", ["on"]),
        ("aux = Head()(aux)", ["self.calls > 9"]),
        ("if LIMIT > 5 or mode == 'full' or aux is None or isinstance(x, list):\n    aux = f(x)", []),
        ("aux = losses.penalty(x, step)", ["losses.penalty(x, step)"]),
        ("writer.add_scalar('aux', aux, step)", []),
        ("if step > 100:\n    print(aux)", []),
        ("if step > 100:\n    continue", []),
        ("other = f(x) if step > 100 else 0\naux = other.item()", []),
    ],
)
def test_the_conditions_that_feed_a_line(code, conditions):
    assert [it.text for it in site_after(code).conditions] == conditions


@pytest.mark.parametrize(
    ("branch", "outcomes", "verdict"),
    [
        ("total.backward()", [False], "inconclusive"),
        ("mean = total / 64\n    accelerator.backward(mean)", [False], "inconclusive"),
        ("total.backward()", [False, True], "grows"),
        ("aux.backward()", [False], "grows"),
    ],
)
def test_a_graph_whose_backward_pass_has_yet_to_come_is_not_confirmed(branch, outcomes, verdict):
    record = Record([(40, 1, Cost())], outcomes={(0, outcome): 1 for outcome in outcomes})
    site = site_after(f"if step % 64 == 63:\n    {branch}")
    assert unless_a_use_is_due(Judgement("grows", "", nodes_per_step=9), site, record).verdict == verdict


def test_a_call_that_is_told_the_step_leaves_a_doubt():
    site, record = site_after("aux = penalty(x, step)"), Record([(40, 1, Cost())])
    assert unless_early(Judgement("none", ""), site, record).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("branch", "first_steps", "verdict"),
    [
        ("aux = f(x)", {False: 1}, "inconclusive"),
        ("aux = f(x)", {False: 1, True: 38}, "inconclusive"),
        ("aux = f(x)", {False: 1, True: 20}, "none"),
        ("total = 0.0", {False: 1}, "none"),
        ("total = 0.0", {True: 1}, "inconclusive"),
    ],
)
def test_a_refutation_needs_some_steps_after_each_outcome(branch, first_steps, verdict):
    outcomes = {(0, outcome): step for outcome, step in first_steps.items()}
    record = Record([(40, 1, Cost())], outcomes=outcomes)
    site = site_after(f"if step > n:\n    {branch}")
    assert unless_early(Judgement("none", ""), site, record).verdict == verdict
