"""The fix of a finding that stands for several lines ends their common cause."""

from analysis_support import applied, check
from oracle.programs import BATCHES, Program
from oracle.running import run

PROGRAM = f"""
import torch

model, total, outputs = torch.nn.Linear(4, 4), 0, []
for x in torch.utils.data.DataLoader(torch.ones({BATCHES}, 4)):
    out = model(x)
    loss = out.mean()
    loss.backward()
    total += loss
    outputs.append(out)
"""


def test_one_fix_frees_a_graph_that_two_holders_keep():
    (finding,) = check(PROGRAM)
    assert run(Program({"main.py": PROGRAM.replace("+= loss", "+= loss.item()")})).leaks
    assert not run(Program({"main.py": applied(PROGRAM, finding.fix)})).leaks


def test_a_whole_data_set_that_goes_through_the_model_twice_is_one_finding():
    [finding] = check("""
import torch
from torch.utils.data import DataLoader, TensorDataset
def split(model, rows):
    loader = DataLoader(TensorDataset(rows), batch_size=32)
    positive = rows[model(rows) > 0]
    return loader, positive, rows[model(rows) < 0]
""")
    assert finding.code == "TML303" and "and again here" in [each.label for each in finding.trail]
