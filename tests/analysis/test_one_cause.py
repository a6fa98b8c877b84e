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


def test_the_parts_of_one_holder_are_one_finding():
    [finding] = check("""
import torch
def embed(first, second, loader, table):
    first.eval(), second.eval()
    table = (torch.zeros(100, 4), torch.zeros(100, 4))
    for x, rows in torch.utils.data.DataLoader(loader):
        table[0][rows] = first(x)
        table[1][rows] = second(x)
    print(table)
""")
    assert {7, 8} <= {each.span.line for each in finding.trail}


def test_one_fix_moves_all_that_a_loop_piles_up_on_the_device():
    [finding] = check("""
import torch
@torch.no_grad()
def encode(encoder, decoder, loader):
    encoder.eval(), decoder.eval()
    codes, images = [], []
    for x in torch.utils.data.DataLoader(loader):
        codes.append(encoder(x.cuda()))
        images.append(decoder(x.cuda()))
    return torch.cat(codes).cpu(), torch.cat(images).cpu()
""")
    assert finding.code == "TML204" and len(finding.fix.edits) == 2


def test_the_callers_of_one_helper_that_lacks_no_grad_are_one_finding():
    helper = "import torch\nmodel = torch.load('a.pt').eval()\ndef embed(x):\n    return model(x)\n"
    callers = "for x in loader:\n    print(embed(x).tolist())\n" * 3
    (finding,) = check(helper + callers)
    assert sum("too" in each.label for each in finding.trail) == 2
    assert check(helper.replace("def", "@torch.no_grad()\ndef") + callers) == ()


def test_a_small_model_that_needs_the_same_remedy_is_in_the_trail():
    [finding] = check("""
import torch
def evaluate(model, loader):
    head = torch.nn.Linear(4, 4).eval()
    model.eval()
    for x in loader:
        print(model(x).tolist())
        print(head(x).tolist())
""")
    assert finding.span.line == 7 and 8 in {each.span.line for each in finding.trail}
