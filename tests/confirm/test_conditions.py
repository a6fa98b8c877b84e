"""Which conditions a refutation has to wait for."""

import textwrap

import pytest
from confirm.harness import write

from torchmemlint.measure.confirm.judge import unless_a_use_is_due, unless_early
from torchmemlint.measure.confirm.places import Places
from torchmemlint.measure.confirm.records import Record
from torchmemlint.measure.confirm.results import Judgement
from torchmemlint.runtime.census.sizes import Size
from torchmemlint.runtime.confirm.plan import Cost, Variant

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


def variant_after(code, path="a.py"):
    text = PROGRAM.format(textwrap.indent(code, " " * 8))
    return Variant(text, Places(text).site_on(0, str(path), text.count("\n")))


def site_after(code):
    return variant_after(code).site


@pytest.mark.parametrize(
    ("code", "conditions"),
    [
        ("aux = f(x) if step >= 100 else 0", ["step >= 100"]),
        ("if epoch < 2:\n    aux = aux.detach()", ["epoch < 2"]),
        ("is_warm = step > 100\naux = is_warm and f(x)", ["step > 100"]),
        ("if epoch == 2:\n    on = True\nif on:\n    aux = f(x)", ["epoch == 2"]),
        ("if epoch in (2, 4):\n    unfreeze()", ["epoch in (2, 4)"]),
        ("at[80] = lambda: model.requires_grad_()", ["model.requires_grad_()"]),
        ("at[80] = unfreeze", ["model.requires_grad_(True)"]),
        ("model.apply(lambda part: part.requires_grad_(False))", []),
        ("if step // 100:\n    thaw(model)", ["step // 100"]),
        ("if epoch:\n    aux = f(x)", ["epoch"]),
        ("if schedule.is_warm():\n    aux = f(x)", ["schedule.is_warm()"]),
        ("with torch.inference_mode(step < 100):\n    aux = f(x)", ["step < 100"]),
        ("for on, _ in stages:\n    model.weight.requires_grad = on", ["on"]),
        ("for on in stages:\n    model.requires_grad_(not on)", ["on"]),
        ("aux = (f(x) if step > 100 else aux).float()", ["step > 100"]),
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
    if True in outcomes:
        record.outcomes[1, False] = 1
    variant = variant_after(f"if step % 64 == 63:\n    {branch}")
    assert unless_a_use_is_due(Judgement("grows", "", nodes_per_step=9), variant, record).verdict == verdict


@pytest.mark.parametrize(
    ("code", "uses"),
    [
        ("hooks[step](lambda: total.backward())", ["total.backward()"]),
        ("def mean():\n    return total / 9\ndef learn():\n    mean().backward()", ["mean().backward()"]),
        ("def fit(it):\n    it.backward()\nfit(aux)\nfit(it=total)", ["it.backward()", "fit(it=total)"]),
        ("terms.append(total)\nfor term in terms:\n    term.backward()", ["term.backward()"]),
        ("(aux - total.detach()).backward()", []),
        ("log(total, aux)\naux.total().backward()", []),
    ],
)
def test_the_backward_passes_that_a_holder_flows_into(code, uses):
    assert [it.text for it in site_after(code).conditions if it.is_a_use] == uses


@pytest.mark.parametrize(("saved", "verdict"), [(100, "inconclusive"), (0, "grows")])
def test_a_backward_pass_in_another_file_may_use_whole_graphs(tmp_path, saved, verdict):
    text = "kept = []\ndef keep(value):\n    kept.append(value)\n"
    write(tmp_path, {"store.py": text, "main.py": "import store\nsum(store.kept).backward()\n"})
    variant = Variant(text, Places(text).site_on(0, str(tmp_path / "store.py"), 3))
    record = Record([(1, 1, Cost()), (40, 1, Cost(graph=Size(host=saved)))])
    assert unless_a_use_is_due(Judgement("grows", "", nodes_per_step=9), variant, record).verdict == verdict


HELPERS = """
import torch
calls = 0
is_warm = False
def count():
    global calls, is_warm
    calls += 1
    if calls == 100:
        is_warm = True
def when_warm(value):
    return value if is_warm else 0
def trim(values):
    if calls < 100:
        values.clear()
def delayed(function):
    def wrapper(value):
        return function(value) if calls > 99 else 0
    return wrapper
@delayed
def decorated(value):
    return value
def doubled(value):
    return value * 2
"""


@pytest.mark.parametrize(
    ("code", "doubt"),
    [
        ("aux = penalty(x, step)", "`penalty(x, step)` may give"),
        ("aux = helpers.when_warm(aux)", "`calls == 100` at"),
        ("aux = aux if helpers.is_warm else 0", "`calls == 100` at"),
        ("helpers.trim(total)", "`calls < 100` at"),
        ("aux = helpers.decorated(aux)", "`calls > 99` at"),
        ("aux = helpers.doubled(aux)", None),
    ],
)
def test_a_warm_up_in_another_file_leaves_a_doubt(tmp_path, code, doubt):
    (tmp_path / "helpers.py").write_text(HELPERS)
    variant = variant_after(f"import helpers\nhelpers.count()\n{code}", tmp_path / "a.py")
    found = unless_early(Judgement("none", ""), variant, Record([(40, 1, Cost())]))
    assert (found.verdict, (doubt or "") in found.reason) == ("inconclusive" if doubt else "none", True)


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
def test_a_refutation_needs_some_steps_after_each_outcome(tmp_path, branch, first_steps, verdict):
    outcomes = {(0, outcome): step for outcome, step in first_steps.items()}
    record = Record([(40, 1, Cost())], outcomes=outcomes)
    variant = variant_after(f"if step > n:\n    {branch}", tmp_path / "a.py")
    assert unless_early(Judgement("none", ""), variant, record).verdict == verdict


def test_a_warm_up_in_a_callers_caller_leaves_a_doubt(tmp_path):
    text = "kept = []\ndef keep(value):\n    kept.append(value)\n"
    main = "from engine import log\nfor step in steps:\n    log(f() if step > 100 else 0)\n"
    engine = "from store import keep as remember\ndef log(loss):\n    remember(loss)\n"
    write(tmp_path, {"store.py": text, "engine.py": engine, "main.py": main})
    variant = Variant(text, Places(text).site_on(0, str(tmp_path / "store.py"), 3))
    found = unless_early(Judgement("none", ""), variant, Record([(40, 1, Cost())]))
    assert (found.verdict, "`step > 100` at" in found.reason) == ("inconclusive", True)


@pytest.mark.parametrize(("items", "verdict"), [("[plain, sparse]", "inconclusive"), ("load()", "none")])
def test_a_schedule_in_another_file_leaves_a_doubt(tmp_path, items, verdict):
    text = "kept = []\ndef train(term):\n    for x in loader:\n        kept.append(term(x))\n"
    main = f"from engine import train\nstages = {items}\nfor stage in stages:\n    train(stage)\n"
    write(tmp_path, {"engine.py": text, "main.py": main})
    variant = Variant(text, Places(text).site_on(0, str(tmp_path / "engine.py"), 4))
    assert unless_early(Judgement("none", ""), variant, Record([(40, 1, Cost())])).verdict == verdict
