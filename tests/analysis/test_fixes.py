import re
import textwrap

import pytest
from analysis_support import PROGRAMS, PROJECT_FILES, applied, check, fully_fixed, name_of

FIXABLE = [path for path in PROGRAMS + PROJECT_FILES if "# expect" in path.read_text()]
HEAD = "import torch\nfrom torch import nn\n"
BATCHES = "loader = [torch.randn(64, 512) for _ in range(100)]\n"


def only_fix(body, start=""):
    text = HEAD + start + textwrap.dedent(body)
    (finding,) = check(text) or check(text, suspects=True)
    return finding.fix, applied(text, finding.fix) if finding.fix else None


@pytest.mark.parametrize("path", FIXABLE, ids=name_of)
@pytest.mark.parametrize("has_comments", [True, False])
def test_fixes_parse_remove_their_finding_and_converge(path, has_comments):
    text = path.read_text()
    fixed = fully_fixed(text if has_comments else re.sub("  # .*", "", text), path)
    assert [finding for finding in check(fixed, path) if finding.fix] == []


SAFE = {
    "a term of a total": (
        """
        def train(model, loader):
            total = 0
            for x in loader:
                loss = model(x)
                loss.backward()
                total += loss * len(x)
        """,
        "total += loss.detach() * len(x)",
    ),
    "a sum over a loop that may not run": (
        """
        model, total = nn.Linear(4, 4), 0
        for x in loader:
            penalty = 0
            for part in x:
                penalty += model(part).mean()
            (model(x).mean() + penalty).backward()
            total += penalty
        """,
        "total += penalty.detach() if torch.is_tensor(penalty) else penalty",
    ),
    "one member of a tuple": (
        """
        model, kept = nn.Linear(4, 4), []
        for x in loader:
            kept.append((x, model(x)))
        """,
        "kept.append((x, model(x).detach()))",
    ),
    "a needless flag": (
        """
        model = nn.Linear(4, 1_000_000)
        for x in loader:
            model(x).sum().backward(retain_graph=True)
        """,
        "model(x).sum().backward()",
    ),
    "an evaluation loop": (
        """
        model = nn.Linear(4, 1_000_000).eval()
        for x in loader:
            print(model(x).argmax())
        """,
        "for x in loader:\n    with torch.no_grad():\n        print(",
    ),
    "a module's move, keeping its comment": (
        """
        model = nn.Linear(4, 4)
        for x in loader:
            model.cuda()  # why not
            model(x).backward()
        """,
        "model.cuda()\nfor x in loader:\n    # why not\n    model(x)",
    ),
    "a constant's copy": (
        """
        table = torch.ones(512, 512)
        for x in loader:
            print(x @ table.cuda())
        """,
        "table_on_device = table.cuda()\nfor x in loader:\n    print(x @ table_on_device)",
    ),
}

UNSAFE = {
    "a total that another caller may backpropagate": """
        def score(loader):
            model, total = nn.Linear(4, 4), 0
            for x in loader:
                total += model(x).mean()
            return total
        """,
    "a total that a constant keeps from being trained on": """
        TRAIN = False
        model, total = nn.Linear(4, 4), 0
        for x in loader:
            total += model(x).mean()
        if TRAIN:
            total.backward()
        """,
    "a value that may be a tuple": """
        for x in loader:
            losses = step(x)
            (sum(losses) if isinstance(losses, tuple) else losses).backward()
            history.append(losses)
        """,
    "state that gradients flow through": """
        gru, hidden = nn.GRU(4, 4), torch.zeros(1, 4)
        for x in loader:
            out, hidden = gru(x, hidden)
            out.mean().backward(retain_graph=True)
        """,
    "an encoder with a fast path": """
        model = nn.TransformerEncoderLayer(4, 2).eval()
        for x in loader:
            print(model(x).argmax())
        """,
    "a model that is handed in": """
        def evaluate(model, loader):
            model.eval()
            for x in loader:
                print(model(x).argmax())
        """,
    "a seed that promotes integers": """
        labels = torch.Tensor()
        for x, y in loader:
            labels = torch.cat([labels, y])
        """,
    "a model that may carry state": """
        for x in loader:
            model(x).mean().backward(retain_graph=True)
        """,
    "a copy that is changed in place": """
        table = torch.ones(512, 512)
        for x in loader:
            copy = table.cuda()
            copy += x
        """,
    "a move after the first use": """
        model = nn.Linear(4, 4)
        for x in loader:
            model(x).backward()
            model.cuda()
        """,
    "a history whose newest entry is backpropagated": """
        model, history = nn.Linear(4, 4), []
        for x in loader:
            history.append(model(x).mean())
            history[-1].backward()
        """,
    "a history that unseen code gets before the backward pass": """
        model, history = nn.Linear(4, 4), []
        for x in loader:
            loss = model(x).mean()
            history.append(loss)
            regularise(history)
            loss.backward()
        """,
    "a meter that also backpropagates": """
        class Tracker:
            def __init__(self):
                self.total = 0

            def add(self, loss):
                self.total += loss
                loss.backward()

        model, tracker = nn.Linear(4, 4), Tracker()
        for x in loader:
            tracker.add(model(x).mean())
        """,
}


@pytest.mark.parametrize(("body", "wanted"), SAFE.values(), ids=SAFE)
def test_safe_fix(body, wanted):
    fix, fixed = only_fix(body, BATCHES)
    assert fix.safe
    assert wanted in fixed


@pytest.mark.parametrize("body", UNSAFE.values(), ids=UNSAFE)
def test_a_fix_that_could_change_a_result_is_not_safe(body):
    fix, _ = only_fix(body, BATCHES)
    assert fix is None or not fix.safe


def test_the_state_of_an_lstm_is_detached_member_by_member():
    _, fixed = only_fix(
        """
        lstm, state = nn.LSTM(4, 4), None
        for x in loader:
            out, state = lstm(x, state)
        """
    )
    assert (
        "    if state is not None:\n        state = tuple(part.detach() for part in state)\n    out, state"
        in fixed
    )


def test_the_other_arguments_of_backward_stay():
    _, fixed = only_fix(
        """
        model = nn.Linear(4, 1)
        for x in loader:
            model(x).backward(torch.ones(1), retain_graph=True)
        """
    )
    assert "model(x).backward(torch.ones(1))" in fixed


def test_a_growing_tensor_becomes_a_list_and_one_join():
    _, fixed = only_fix(
        """
        rows = torch.Tensor().cuda()
        with torch.no_grad():
            for x in loader:
                rows = torch.cat((rows, x), dim=1)
        """
    )
    assert fixed.endswith(
        "rows = []\nwith torch.no_grad():\n    for x in loader:\n        rows.append(x)\n"
        "rows = torch.cat(rows, dim=1)\n"
    )


@pytest.mark.parametrize("part", ["", "[0]", "[1:]", "[:, 0]", "[i]", ".logits", ".hidden_states[-1][:, 0]"])
@pytest.mark.parametrize("target", ["out", "out, _"])
def test_a_detach_that_tests_for_a_tensor_ends_the_finding(target, part):
    text = f"""{HEAD}
def embed(model, loader):
    model.eval()
    firsts = []
    for i, x in enumerate(loader):
        {target} = model(x)
        firsts.append(out{part})
    print(torch.cat(firsts).mean().item())
"""
    assert "TML102" in {each.code for each in check(text)}
    assert "TML102" not in {each.code for each in check(fully_fixed(text))}


@pytest.mark.parametrize("last", ["", "; n += 1", "\n        n += 1"])
@pytest.mark.parametrize(
    ("start", "is_fixed"),
    [
        ("n = 0; scores = torch.empty(0, 4)", True),
        ("n, scores = 0, torch.empty(0, 4)", False),
        ("n = scores = torch.empty(0, 4); n = 0", False),
        ("n = 0; empty = torch.empty(0, 4); scores = empty", False),
    ],
)
def test_joining_once_gives_the_same_result(start, is_fixed, last):
    text = f"""{HEAD}
@torch.no_grad()
def predict(model, loader):
    {start}
    for x in loader:
        scores = torch.cat([scores, model(x)]){last}
    return n, scores.tolist()
result = predict(nn.Tanh(), torch.utils.data.DataLoader(torch.arange(24.0).view(6, 4)))
"""
    fixed = fully_fixed(text)
    exec(text, before := {})
    exec(fixed, after := {})
    assert after["result"] == before["result"] and (fixed != text) == is_fixed
