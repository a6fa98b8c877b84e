"""Which conditions a refutation has to wait for."""

import textwrap

import pytest
from confirm.harness import write

from torchmemlint.measure.confirm.judge import unless_a_use_is_due, unless_early
from torchmemlint.measure.confirm.neighbours import Neighbours
from torchmemlint.measure.confirm.places import Places
from torchmemlint.measure.confirm.records import Record
from torchmemlint.measure.confirm.results import Judgement
from torchmemlint.runtime.confirm.plan import Cost
from torchmemlint.source.files import ProjectFiles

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


def site_in(folder, files, name, line):
    write(folder, files)
    places = Places((folder / name).read_text())
    return Neighbours(ProjectFiles()).with_conditions(places.site_on(0, str(folder / name), line), places)


def site_after(folder, code):
    text = PROGRAM.lstrip().format(textwrap.indent(code, " " * 8))
    return site_in(folder, {"a.py": text}, "a.py", text.count("\n"))


def texts(site, *kinds):
    return [it.text for it in site.conditions if it.kind in kinds]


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
        ("for on in stages:\n    setattr(model.weight, 'requires_grad', on)", ["on"]),
        ("if step % 9:\n    with torch.inference_mode():\n        print(model(x))", []),
        ("def thaw():\n    weight.requires_grad = True\nat[80] = thaw", ["weight.requires_grad = True"]),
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
def test_the_conditions_that_feed_a_line(tmp_path, code, conditions):
    assert [it.text for it in site_after(tmp_path, code).conditions] == conditions


@pytest.mark.parametrize(
    ("branch", "has_run", "verdict"),
    [
        ("total.backward()", False, "inconclusive"),
        ("mean = total / 64\n    accelerator.backward(mean)", False, "inconclusive"),
        ("total.backward()", True, "grows"),
        ("aux.backward()", False, "grows"),
    ],
)
def test_a_graph_whose_backward_pass_has_yet_to_come_is_not_confirmed(tmp_path, branch, has_run, verdict):
    site = site_after(tmp_path, f"if step % 64 == 63:\n    {branch}")
    outcomes = {(number, False): 1 for number, _ in enumerate(site.conditions) if has_run}
    record = Record([(40, 1, Cost())], outcomes=outcomes)
    assert unless_a_use_is_due(Judgement("grows", "", nodes_per_step=9), site, record).verdict == verdict


@pytest.mark.parametrize(
    ("code", "uses"),
    [
        ("hooks[step](lambda: total.backward())", ["total.backward()"]),
        ("def fit(it):\n    it.backward()\nfit(aux)\nfit(it=total)", ["it.backward()", "fit(it=total)"]),
        ("terms = [total]\nfor term in terms:\n    term.backward()", ["term.backward()"]),
        ("(aux - total.detach()).backward()", []),
        ("log(total, aux)\naux.total().backward()", []),
        ("def other():\n    total = model(x)\n    total.backward()", []),
    ],
)
def test_the_backward_passes_that_a_holder_flows_into(tmp_path, code, uses):
    assert texts(site_after(tmp_path, code), "use") == uses


AGENT = """
    import torch
    from tools import descend
    class Agent:
        def __init__(self):
            self.scores, self.others = [], []
        def act(self, x):
            self.scores.append(self.policy(x))
        def learn(self):
            {}
"""


@pytest.mark.parametrize(
    ("code", "uses"),
    [
        ("torch.stack(self.scores).sum().backward()", 1),
        ("sum(-score * 2 for score in self.scores).backward()", 1),
        ("descend(torch.cat(self.scores).mean())", 2),
        ("torch.stack(list(zip(*self.scores))[0]).sum().backward()", 1),
        ("torch.stack(self.others).sum().backward(); print(len(self.scores))", 0),
    ],
)
def test_a_method_that_nothing_is_seen_to_call_may_use_the_graphs(tmp_path, code, uses):
    files = {"agent.py": AGENT.format(code), "tools.py": "def descend(loss):\n    loss.backward()\n"}
    assert len(texts(site_in(tmp_path, files, "agent.py", 7), "use")) == uses


@pytest.mark.parametrize(
    ("start", "store", "loss"),
    [
        ("kept = 0", "global kept; kept += value", "kept / 9"),
        ("kept = []", "kept.append(value)", "torch.stack(kept).sum()"),
        ("kept = []", "kept.append(value)", "sum([-it * gain for it, gain in zip(kept, gains)])"),
        ("kept = {}", "kept[key] = value", "sum(it.mean() for it in kept.values())"),
    ],
)
def test_a_function_that_nothing_is_seen_to_call_may_use_the_graphs(tmp_path, start, store, loss):
    program = f"""
        import torch
        {start}
        def keep(key, value):
            {store}
        def mean(gains):
            return {loss}
        def learn(gains):
            mean(gains).backward()
    """
    site = site_in(tmp_path, {"a.py": program.replace("; ", "\n" + " " * 12)}, "a.py", 4 + ("; " in store))
    assert texts(site, "use") == ["mean(gains).backward()"]


@pytest.mark.parametrize("main", ["import store\nsum(store.kept)", "from store import kept\nsum(kept)"])
def test_a_backward_pass_in_another_file_may_use_the_graphs(tmp_path, main):
    files = {
        "store.py": "kept = []\ndef keep(value):\n    kept.append(value)\n",
        "main.py": f"{main}.backward()",
    }
    site, growth = site_in(tmp_path, files, "store.py", 3), Judgement("grows", "", nodes_per_step=9)
    found = unless_a_use_is_due(growth, site, Record([(40, 1, Cost())]))
    assert (found.verdict, "main.py:2 may use it" in found.reason) == ("inconclusive", True)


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
    site = site_after(tmp_path, f"import helpers\nhelpers.count()\n{code}")
    found = unless_early(Judgement("none", ""), site, Record([(40, 1, Cost())]))
    assert (found.verdict, (doubt or "") in found.reason) == ("inconclusive" if doubt else "none", True)


@pytest.mark.parametrize(("package", "files"), [("numpy", 2), ("numba", 1)])
def test_a_file_whose_bytecode_is_compiled_gets_no_probe(tmp_path, package, files):
    (tmp_path / "helpers.py").write_text(f"import {package}{HELPERS}")
    site = site_after(tmp_path, "import helpers\naux = helpers.decorated(aux)")
    assert (len(site.paths), "calls > 99" in texts(site, "test", "hidden")) == (files, True)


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
    site = site_after(tmp_path, f"if step > n:\n    {branch}")
    assert unless_early(Judgement("none", ""), site, record).verdict == verdict


def test_a_warm_up_in_a_callers_caller_leaves_a_doubt(tmp_path):
    text = "kept = []\ndef keep(value):\n    kept.append(value)\n"
    main = "from engine import log\nfor step in steps:\n    log(f() if step > 100 else 0)\n"
    engine = "from store import keep as remember\ndef log(loss):\n    remember(loss)\n"
    site = site_in(tmp_path, {"store.py": text, "engine.py": engine, "main.py": main}, "store.py", 3)
    found = unless_early(Judgement("none", ""), site, Record([(40, 1, Cost())]))
    assert (found.verdict, "`step > 100` at" in found.reason) == ("inconclusive", True)


@pytest.mark.parametrize(("outcomes", "verdict"), [([False], "inconclusive"), ([False, True], "none")])
def test_a_schedule_in_another_file_is_waited_for(tmp_path, outcomes, verdict):
    text = "kept = []\ndef train(term):\n    for x in loader:\n        kept.append(term(x))\n"
    main = "from engine import train\nstages = [plain, sparse]\nfor stage in stages:\n    train(stage)\n"
    site = site_in(tmp_path, {"engine.py": text, "main.py": main}, "engine.py", 4)
    record = Record([(40, 1, Cost())], outcomes={(0, outcome): 1 for outcome in outcomes})
    assert unless_early(Judgement("none", ""), site, record).verdict == verdict


def test_a_project_of_too_many_files_leaves_a_doubt(tmp_path):
    write(tmp_path, {f"part{number}.py": f"import part{number + 1}" for number in range(100)})
    found = unless_early(
        Judgement("none", ""), site_after(tmp_path, "import part0"), Record([(40, 1, Cost())])
    )
    assert (found.verdict, "more than 100 files" in found.reason) == ("inconclusive", True)


def test_a_switch_that_is_stored_may_be_called_at_any_step(tmp_path):
    site = site_after(tmp_path, "{100: model.requires_grad_}.get(step, print)()")
    assert "model.requires_grad_" in texts(site, "hidden")
