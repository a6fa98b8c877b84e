"""The text search that picks entry points passes over nothing that the analysis would report."""

import pytest
from analysis_support import PROGRAMS, PROJECT_FILES, check, name_of

LAYERS = """
from torch import nn
width = 2_000_000
class Table(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows = nn.Embedding(rows, 1024)
def table(rows):
    return nn.Embedding(rows, 1024)
"""
# Nothing else in these files draws the search's attention.
LARGE_LAYERS = {
    "given to another file's class": "from parts import Table\ntable = Table(2_000_000)",
    "given to another file's function": "import parts\ndef build():\n    return parts.table(2_000_000)",
    "given through a star import": "from parts import *\nrows = Table(2_000_000)",
    "imported": "from parts import width\nlayer = nn.Linear(width, 1024)",
    "a product": "def build():\n    c, h, w = 512, 224, 224\n    return nn.Linear(c * h * w, 512)",
    "a power": "def build():\n    side = 2000\n    return nn.Linear(side**2, 512)",
    "a named product": "c = h = 1024\nsize = c * h * 3\ndef build():\n    return nn.Linear(size, 512)",
    "a class's constant": "class Config:\n    rows = 2_000_000\nlayer = nn.Embedding(Config.rows, 1024)",
}


@pytest.mark.parametrize("path", PROGRAMS + PROJECT_FILES, ids=name_of)
def test_the_gate_changes_no_finding(path):
    text = path.read_text()
    assert check(text, path, gate=False) == check(text, path)


@pytest.mark.parametrize("code", LARGE_LAYERS.values(), ids=LARGE_LAYERS)
def test_a_large_size_is_noticed_wherever_it_comes_from(code, tmp_path):
    (tmp_path / "parts.py").write_text(LAYERS)
    findings = check(f"from torch import nn\n{code}\n", tmp_path / "build.py")
    assert [finding.code for finding in findings] == ["TML302"]


def test_the_last_of_many_callers_is_followed_if_it_calls_something_else():
    callers = [
        f"@torch.no_grad()\ndef test{n}(model, data):\n    model.eval()\n    run(model, data)\n"
        for n in range(5)
    ]
    careless = "def careless(model, data):\n    model.eval()\n    run(model, data)\n"
    run = "def run(model, loader):\n    for x in loader:\n        print(model(x).sum().item())\n"
    for ordered in ([*callers, careless], [careless, *callers]):
        assert [finding.code for finding in check("".join(["import torch\n", run, *ordered]))] == ["TML106"]


HEAD = """
import torch
from torch import nn
from torch.utils.data import DataLoader
from parts import Agent, Coder
"""
AGENTS = """
from torch import nn
class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
    def encode(self, x):
        return self.linear(x)
class Agent:
    def __init__(self):
        self.coder = Coder()
    def update(self, x):
        loss = self.coder.encode(x).sum()
        loss.backward()
        return loss
"""
# Loops that look harmless.
QUIET_LOOPS = {
    "a method named like a dict's": (
        "TML101",
        "agent, total = Agent(), 0\nfor x in data:\n    total += agent.update(x)",
    ),
    "a method named like a string's": (
        "TML102",
        "coder, codes = Coder(), []\nfor x in data:\n    codes.append(coder.encode(x))",
    ),
    "a layer named like a tensor operation": (
        "TML102",
        "coder, codes = Coder(), []\nfor x in data:\n    codes.append(coder.linear(x))",
    ),
    "arithmetic on a weight": (
        "TML101",
        "w, total = nn.Parameter(torch.ones(4)), 0\nfor x in data:\n    total += w * x",
    ),
    "a loader by another name": (
        "TML208",
        "data = DataLoader(rows, num_workers=2)\nlabels = []\nfor _, y in data:\n    labels += [y]\n"
        "print(torch.cat(labels))",
    ),
    "a helper that moves batches with gradients off": (
        "TML204",
        "def run(model, x):\n    return model(x.cuda())\n@torch.no_grad()\ndef predict(model, data):\n"
        "    outputs = []\n    for x in data:\n        outputs.append(run(model, x))\n"
        "    return torch.cat(outputs).cpu()",
    ),
    "a method that empties the cache": (
        "TML203",
        "class Net(nn.Module):\n    def forward(self, x):\n        return x\n"
        "    def scan(self, data):\n        for x in data:\n            self(self.fetch(x))\n"
        "            torch.cuda.empty_cache()\n    def fetch(self, x):\n        return x.cuda()",
    ),
}


@pytest.mark.parametrize(("code", "text"), QUIET_LOOPS.values(), ids=QUIET_LOOPS)
def test_a_loop_is_followed_whatever_its_calls_are_named(code, text, tmp_path):
    (tmp_path / "parts.py").write_text(AGENTS)
    assert [finding.code for finding in check(f"{HEAD}{text}\n", tmp_path / "run.py")] == [code]


SAMPLER = """
import torch
class Sampler:
    def __call__(self, encoder, data):
        codes = []
        for x in data:
            codes.append(encoder(x))
"""


@pytest.mark.parametrize("call", ["self", "self.__call__"])
def test_a_method_that_calls_its_own_object_gives_it_a_context(call):
    text = f"{SAMPLER}    def sample(self, data):\n        {call}(torch.nn.Linear(4, 4), data)\n"
    assert [finding.code for finding in check(text)] == ["TML102"]


def test_what_builds_an_object_gives_its_constructor_a_context():
    text = SAMPLER.replace("__call__", "__init__").replace("(x))", "(x.cuda()))")
    assert [finding.code for finding in check(f"{text}Sampler(torch.nn.Linear(4, 4), rows)\n")] == ["TML102"]


def test_what_calls_an_object_gives_it_a_context():
    text = f"{SAMPLER}def sample(data):\n    Sampler()(torch.nn.Linear(4, 4), data)\n"
    assert [finding.code for finding in check(text)] == ["TML102"]
