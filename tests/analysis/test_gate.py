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
