"""On programs as people write them, the analysis agrees with what running them shows."""

import re
import textwrap

import pytest
from analysis_support import FIXTURES, check
from oracle.programs import BATCHES, Program
from oracle.running import run

IMPORTS = """\
import collections, contextlib, dataclasses, functools, heapq, queue, random, threading
import torch
import torch.nn.functional as F
from torch import nn
"""
PARTS = {
    "SETUP": f"""\
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = torch.utils.data.TensorDataset(torch.randn({8 * BATCHES}, 4), torch.randn({8 * BATCHES}, 4))
loader = torch.utils.data.DataLoader(data, batch_size=8)""",
    "STEP": """\
out = model(x)
loss = F.mse_loss(out, y)
optimizer.zero_grad()
loss.backward()
optimizer.step()""",
}


def sections(mark, text):
    _, *parts = re.split(rf"(?m)^{mark} (.*)\n", text)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def variants():
    for name, text in sections("===", (FIXTURES / "programs.txt").read_text(encoding="utf-8")).items():
        text = re.sub(r"(?m)^( *)(SETUP|STEP)$", lambda part: textwrap.indent(PARTS[part[2]], part[1]), text)
        for side in (1, 2) if "«" in text else (1,):
            files = sections("---", "--- main.py\n" + re.sub("«(.*?)¦(.*?)»", rf"\{side}", text))
            yield pytest.param({path: IMPORTS + code for path, code in files.items()}, id=f"{name} {side}")


@pytest.mark.parametrize("files", list(variants()))
def test_a_program_is_reported_if_it_leaks(files, tmp_path):
    (tmp_path / ".git").mkdir()
    for path, text in files.items():
        (tmp_path / path).write_text(text)
    findings = [each for path, text in files.items() for each in check(text, tmp_path / path)]
    assert len(findings) == run(Program(files)).leaks, [each.message for each in findings]
