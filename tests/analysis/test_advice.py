"""A finding's help and trail name the change that ends the leak and leaves the training as it was."""

import pytest
from analysis_support import applied, check
from oracle.programs import BATCHES, Program
from oracle.running import run

START = f"""
import collections, contextlib, itertools, random, torch

torch.manual_seed(0)
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(torch.randn({BATCHES}, 4))
"""
UPDATE = """
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
REPLAY = f"""{START}
Entry = collections.namedtuple("Entry", "x priority")
memory = []
for x in loader:
    memory.append(Entry(x, model(x).abs().sum()))
    entry = max(memory, key=lambda each: each.priority.item())
    loss = model(entry.x).square().sum(){UPDATE}"""
PENALTIES = f"""{START}
penalties = []
for x in loader:
    out = model(x)
    penalties.append(out.square().sum())
    loss = out.mean() + sum(penalties[-1:]){UPDATE}"""


def leaks(text):
    return run(Program({"main.py": text})).leaks


def weights(text):
    names = {}
    exec(text, names)
    return names["model"].weight.tolist()


def marked(text, finding, label):
    return [text.split("\n")[each.span.line - 1].strip() for each in finding.trail if label in each.label]


@pytest.mark.parametrize(
    ("text", "advised", "harmful"),
    [(REPLAY, "detach", "empty"), (PENALTIES, "empty", "detach")],
    ids=["replay", "terms"],
)
def test_only_the_remedy_that_keeps_the_training_is_advised(text, advised, harmful):
    holder = "memory" if text is REPLAY else "penalties"
    remedies = {
        "empty": f"{text}    {holder}.clear()\n",
        "detach": text.replace(".sum())", ".sum().detach())"),
    }
    (finding,) = check(text)
    assert advised in finding.help
    assert harmful not in finding.help
    assert leaks(text)
    assert not leaks(remedies[advised])
    assert weights(remedies[advised]) == weights(text) != weights(remedies[harmful])


SIDE_LOSSES = """
penalties = []

def note(penalty):
    penalties.append(penalty)

class Block(torch.nn.Module):
    def forward(self, x):
        {keeping}(x.square().sum())
        return x

whole = torch.nn.Sequential(model, *[Block() for _ in range(2)])
for x in loader:
    loss = whole(x).mean() + sum(penalties[-2:])"""


@pytest.mark.parametrize("keeping", ["penalties.append", "note"])
def test_a_side_loss_that_a_layer_collects_is_never_detached_where_it_is_kept(keeping):
    text = START + SIDE_LOSSES.format(keeping=keeping) + UPDATE
    (finding,) = check(text)
    assert finding.message.startswith("`penalties` keeps")
    assert finding.help.startswith("empty it") and not finding.fix
    emptied = f"{text}    penalties.clear()\n"
    assert leaks(text) and not leaks(emptied) and weights(emptied) == weights(text)
    (alone,) = check(text.partition("whole =")[0] + "def side_loss():\n    return sum(penalties[-2:])\n")
    assert alone.help.startswith("if a loss reads it, empty it") and not alone.fix


def test_a_list_that_is_read_after_the_loop_is_not_to_be_emptied():
    summary = "print(torch.stack(penalties).mean().item())\n"
    (finding,) = check(PENALTIES + summary)
    assert finding.help.startswith("detach its entries after each update")
    detached = f"{PENALTIES}    penalties[:] = [each.detach() for each in penalties]\n{summary}"
    assert not leaks(detached) and weights(detached) == weights(PENALTIES)


@pytest.mark.parametrize(
    "ending",
    [
        "penalties[start:] = [each.detach() for each in penalties[start:]]",
        "del penalties[start:]",
        "penalties[len(penalties):] = []",
    ],
)
def test_entries_are_cut_from_a_length_that_was_taken_before_they_came(ending):
    text = PENALTIES.replace("    out =", "    start = len(penalties)\n    out =") + f"    {ending}\n"
    assert bool(check(text)) == leaks(text) == ("start" not in ending)


def test_only_the_record_that_is_kept_is_marked_for_detaching():
    text = f"""{START}
def adapted_loss(x):
    fast = {{name: weight * 0.9 for name, weight in model.named_parameters()}}
    return torch.func.functional_call(model, fast, x).sum()

errors = [adapted_loss(x) for x in loader]
print(torch.stack(errors).mean().item())
"""
    (finding,) = check(text)
    assert marked(text, finding, "to detach") == []


def test_a_total_that_is_backpropagated_is_reset_and_its_term_is_not_detached():
    text = f"{START}loss = 0\nfor x in loader:\n    loss = loss + model(x).sum(){UPDATE}"
    (finding,) = check(text)
    assert finding.help == "reset or detach `loss` where each step begins"
    reset = text.replace("    loss = loss", "    loss = 0\n    loss = loss")
    detached = text.replace("    loss = loss", "    loss = torch.as_tensor(loss).detach()\n    loss = loss")
    assert not leaks(reset) and weights(reset) == weights(detached) != weights(START)
    with pytest.raises(RuntimeError, match="does not require grad"):
        weights(text.replace(".sum()", ".sum().detach()"))


def test_a_weight_that_is_rebound_is_not_to_be_detached():
    start = f"{START}mix = torch.zeros(4, requires_grad=True)\noptimizer = torch.optim.SGD([mix], 0.01)\n"
    (finding,) = check(
        f"{start}for x in loader:\n    mix = mix.softmax(0)\n    loss = (mix * x).sum(){UPDATE}"
    )
    assert finding.help.startswith("give the result another name")


def test_both_remedies_have_their_condition_where_the_use_of_the_entries_is_not_known():
    text = REPLAY.replace("max(memory, key=lambda each: each.priority.item())", "random.choice(memory)")
    (finding,) = check(text.replace("model(entry.x)", "model(entry.x * entry.priority)"))
    assert finding.help.startswith("if later updates replay its entries, detach")


def test_a_state_in_a_dict_is_not_detached_as_a_whole():
    text = """
import torch

class Service:
    def __init__(self):
        self.rnn, self.states = torch.nn.GRU(4, 4), {}

    def feed(self, key, x):
        out, self.states[key] = self.rnn(x, self.states.get(key))
        return out.sum().item()

service, level = Service(), 0
for step in range(100000):
    level += service.feed("odd" if step % 2 else "even", torch.randn(9, 4))
"""
    (finding,) = check(text)
    assert finding.help == "detach each entry of `self.states` where each step begins"
    assert finding.fix is None


def test_another_member_of_the_output_in_the_same_holder_is_marked():
    text = """
import torch

def train(model, loader):
    table = torch.zeros(3, 100000)
    for step, (x, y) in enumerate(loader):
        logits, scores = model(x)
        loss = torch.nn.functional.cross_entropy(logits, y)
        loss.backward()
        table[0, step] = scores.argmax()
        table[1, step] = scores[0, 1]
        table[2, step] = loss
"""
    (finding,) = check(text)
    assert marked(text, finding, "may keep the same graph") == ["table[1, step] = scores[0, 1]"]


def test_the_line_that_fills_a_kept_record_is_marked():
    text = f"""{START}
rows = []
for x in loader:
    row = {{}}
    loss = model(x).mean(){UPDATE}
    row["size"] = len(x)
    row["loss"] = loss
    rows.append(row)
"""
    (finding,) = check(text)
    assert marked(text, finding, "to detach") == ['row["loss"] = loss']


def test_the_graph_is_made_at_the_call_of_the_outermost_module():
    text = f"""{START}
class Net(torch.nn.Module):
    def forward(self, x):
        return model(x)

def main():
    net, kept = Net(), []
    for x in loader:
        out = net(x)
        out.sum().backward()
        kept.append(out)

main()
"""
    (finding,) = check(text)
    assert marked(text, finding, "is made here") == ["out = net(x)"]


def test_one_line_has_no_other_lines():
    text = f"""{START}
import operator

sums = (0.0, 0.0)
for x in loader:
    sums = tuple(map(operator.add, sums, (model(x).mean(), model(x).std())))
"""
    (finding,) = check(text)
    assert "other marked lines" not in finding.help


def test_a_mapped_cycle_names_the_loaders():
    (finding,) = check(f"{START}loaders = [loader]\nstreams = list(map(itertools.cycle, loaders))\n")
    assert finding.message == "`cycle` keeps every batch that each loader in `loaders` gives"


READ_BACK = {
    "list": ("features = []", "features", "features"),
    "table": (
        "features = collections.defaultdict(list)",
        "features[layer._get_name()]",
        'features["Linear"]',
    ),
}


@pytest.mark.parametrize("name", READ_BACK)
def test_an_entry_that_the_loss_reads_back_is_not_to_be_detached(name):
    made, written, read = READ_BACK[name]
    text = f"""{START}
{made}
model.register_forward_hook(lambda layer, inputs, out: {written}.append(out))
for x in loader:
    loss = model(x).mean() + {read}[-1].square().mean(){UPDATE}"""
    [finding] = check(text)
    assert finding.fix is None and "after `backward()`" in finding.help
    removed, detached = f"{text}    {read}.pop()\n", text.replace("append(out)", "append(out.detach())")
    assert leaks(text) and not leaks(removed)
    assert weights(removed) == weights(text) != weights(detached)


def test_a_line_that_trains_in_one_phase_is_graded_by_the_other():
    text = f"""{START}
for phase in ("train", "validate"):
    total = 0
    for x in loader:
        loss = model(x).sum()
        if phase == "train":
            loss.backward()
        total += loss
"""
    assert [each.level for each in check(text)] == ["error"]


def test_an_inner_loop_that_training_differentiates_through_is_not_to_be_changed():
    text = f"""{START}
def adapted_loss(x):
    weights = dict(model.named_parameters())
    for _ in range(3):
        loss = torch.func.functional_call(model, weights, x).square().sum()
        slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
        weights = {{name: each - 0.1 * slope for (name, each), slope in zip(weights.items(), slopes)}}
    return torch.func.functional_call(model, weights, x).square().sum()

for x in loader:
    loss = adapted_loss(x){UPDATE}
errors = []
for x in loader:
    errors.append(adapted_loss(x))
"""
    [finding] = check(text)
    assert (finding.code, finding.subject.holder) == ("TML102", "errors")


@pytest.mark.parametrize("trains", [True, False], ids=["in this file", "elsewhere"])
def test_terms_that_a_loss_takes_from_any_module_are_not_to_be_detached(trains):
    text = f"""{START}
class Gate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.terms = torch.nn.Linear(4, 4), []
    def forward(self, x):
        self.terms.append(self.layer(x).square().mean())
        return x

def penalty(model):
    return sum(each.terms[-1] for each in model.modules() if isinstance(each, Gate))
"""
    training = f"""model = torch.nn.Sequential(Gate())
for x in loader:
    loss = model(x).sum() + penalty(model){UPDATE}"""
    [finding] = check(text + training * trains)
    assert finding.fix is None and "loss reads" in finding.help


@pytest.mark.parametrize("reduction", ["none", "sum"])
def test_item_is_offered_only_for_one_number(reduction):
    text = f"""{START}
total = 0
for x in loader:
    errors = torch.nn.functional.mse_loss(model(x), x, reduction={reduction!r})
    errors.mean().backward()
    total += errors
"""
    (finding,) = check(text)
    names = {}
    exec(text, names)
    assert ("item()" in finding.help) == (names["errors"].numel() == 1)


def test_the_help_for_an_evaluation_leaves_no_finding():
    loop = "model.eval()\nkept = []\nfor x in loader:\n    {}kept.append(model(x){})\n"
    (finding,) = check(START + loop.format("", ""))
    assert "no_grad" in finding.help
    assert not check(START + loop.format("with torch.no_grad(): ", ".detach()"))


def test_a_generator_that_outlasts_its_no_grad_is_explained():
    text = (
        f"{START}with torch.no_grad():\n    outputs = (model(x) for x in loader)\n{{}}kept = list(outputs)\n"
    )
    (finding,) = check(text.format(""))
    assert "where its items are taken" in finding.help
    assert leaks(text.format(""))
    assert not leaks(text.format("    "))


PHASES = f"""{START}
model, recorded = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(400)), model), []
def run(training):
    model.train(training)
    for x in loader:
        loss = model(x).square().mean()
        recorded.append(loss.requires_grad and not training)
        if training:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
"""


def outcome(text):
    names = {}
    exec(text.replace("range(400)", "range(1)"), names)
    return names["model"][-1].weight.tolist(), any(names["recorded"])


def test_a_function_that_also_trains_is_mended_at_the_call_that_evaluates():
    text = PHASES + "for epoch in range(2):\n    run(True)\n    run(False)\n"
    (finding,) = check(text)
    (learned, wasted), mended = outcome(text), outcome(applied(text, finding.fix))
    assert marked(text, finding, "this call does not") == ["run(False)"]
    assert wasted
    assert mended == (learned, False)


def test_where_one_call_trains_and_evaluates_the_advice_has_a_condition():
    text = PHASES + "def epoch(mode):\n    model.eval()\n    run(mode)\nepoch(True)\nepoch(False)\n"
    (finding,) = check(text)
    mended = text.replace("loss = model", "with torch.set_grad_enabled(training): loss = model")
    assert finding.fix is None
    assert "set_grad_enabled" in finding.help
    assert outcome(mended) == (outcome(text)[0], False)
    assert check(mended) == ()


def test_a_sum_is_detached_whole_if_another_term_may_have_a_graph():
    text = f"""{START}
def scores(prior):
    kept = []
    for x in loader:
        kept.append(model(x).sum() + prior(x))
    print(torch.stack(kept).mean().item())
    return torch.stack(kept).requires_grad
"""
    (finding,) = check(text)
    names = {}
    exec(applied(text, finding.fix), names)
    assert not names["scores"](names["model"])


@pytest.mark.parametrize("first", ["(torch.zeros(1, 4), torch.zeros(1, 4))", "None"])
def test_states_that_are_pairs_or_none_get_no_fix_that_would_raise(first):
    text = f"""{START}
cells = torch.nn.ModuleList([torch.nn.LSTMCell(4, 4) for _ in range(2)])
states = [{first}, {first}]
for x in loader:
    states = [cell(x, state) for cell, state in zip(cells, states)]
    loss = states[0][0].sum(){UPDATE}"""
    (finding,) = check(text)
    assert (finding.code, finding.fix) == ("TML103", None)


@pytest.mark.parametrize("call", ["unbind()", "split(1)", "chunk(2)", "aminmax()", "flatten()", "max(0)"])
def test_no_fix_detaches_a_tuple(call):
    text = f"{START}kept = []\nfor x in loader:\n    kept.append(model(x).{call})\n"
    (finding,) = check(text)
    assert not leaks(applied(text, finding.fix)) if finding.fix else "each tensor" in finding.help
