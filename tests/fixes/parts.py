"""What all composed programs are made of: a set-up, a loop, and a place for that loop."""

import ast
import random
import re
import textwrap
from dataclasses import dataclass

# Inference in a model of a few layers is only a suspect, and gets no fix.
SETUP = """\
import contextlib
import copy
import functools
import os

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

ROWS, WIDTH = int(os.environ["ROWS"]), int(os.environ["WIDTH"])
ON, OFF = bool(os.environ["ON"]), bool(os.environ["OFF"])
device = torch.device(os.environ["DEVICE"])
other_device = torch.device(os.environ["OTHER_DEVICE"])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(WIDTH, WIDTH)
        self.neck = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.head(self.neck(torch.tanh(self.body(x))))


model = Net().to(device)
criterion = nn.MSELoss()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
inputs, targets = torch.randn(ROWS, WIDTH), torch.randn(ROWS, 1)
loader = DataLoader(TensorDataset(inputs, targets), batch_size=ROWS // 3)
"""


class Dice(random.Random):
    def part(self, plain, tricky=()):
        """Mostly a plain part, so that a tricky one is often the only reason why a fix is wrong."""
        return self.choice(tricky if tricky and self.random() < 0.3 else plain)


@dataclass
class Loop:
    """`work` may read the flag `training`, and leaves `result`. `use` reads only those two."""

    work: str
    use: str = "print(float(result))"
    definitions: str = ""


def lines(*blocks):
    return "\n".join(textwrap.dedent(block).strip("\n") for block in blocks if block)


def under(header, *blocks):
    return header + "\n" + textwrap.indent(lines(*blocks), "    ")


_BOTH_WAYS = "for training in (ON, OFF):"


# A place gives the code that holds the loop, the names that it defines, and the code that drives it.
def _script(loop):
    return lines("training = OFF", loop.work), "result, training", loop.use


def _function(loop):
    return under("def run(training):", loop.work, loop.use), "run", "run(ON)\nrun(OFF)"


def _returned(loop):
    holder = under("def run(training=False):", loop.work, "return result")
    return holder, "run", under(_BOTH_WAYS, "result = run(True) if training else run()", loop.use)


def _yielded(loop):
    holder = under("def run(training):", loop.work, "yield result")
    return holder, "run", under(_BOTH_WAYS, under("for result in run(training):", loop.use))


def _given_to_callback(loop):
    holder = under("def run(training, report=print):", loop.work, "report(result, training)")
    callback = under("def finish(result, training):", loop.use)
    return holder, "run", lines(callback, "run(ON, finish)\nrun(OFF, report=finish)")


def _given_to_override(loop):
    holder = under(
        "class Job:",
        under("def run(self, training):", loop.work, "self.finish(result, training)"),
        under("def finish(self, result, training):", "print(float(result))"),
    )
    subclass = under("class OwnJob(Job):", under("def finish(self, result, training):", loop.use))
    return holder, "Job", lines(subclass, "OwnJob().run(ON)\nOwnJob().run(OFF)")


def _left_on_self(loop):
    holder = under("class Job:", under("def run(self, training):", loop.work, "self.outcome = result"))
    override = under("def run(self, training):", "super().run(training)\nresult = self.outcome", loop.use)
    return holder, "Job", lines(under("class OwnJob(Job):", override), "OwnJob().run(ON)\nOwnJob().run(OFF)")


def _left_in_registry(loop):
    holder = lines("RESULTS = {}", under("def run(training):", loop.work, 'RESULTS["last"] = result'))
    return holder, "RESULTS, run", under(_BOTH_WAYS, 'run(training)\nresult = RESULTS["last"]', loop.use)


def _needed(definitions, code):
    """Those that `code` comes to use. An idle one could keep a fix from being tried."""
    text = lines(definitions)
    idle = [ast.unparse(statement) for statement in ast.parse(text).body]
    ordered, used = list(idle), code
    while found := [each for each in idle if re.search(rf"\b{_name_of(each)}\b", used)]:
        idle = [each for each in idle if each not in found]
        used = lines(used, *found)
    return lines(*(each for each in ordered if each not in idle))


def _name_of(definition):
    return re.match(r"(?:def |class )?(\w+)", definition)[1]


def placed(loop, dice):
    """The program's files, by name."""
    place = dice.part(
        [_script, _script, _function, _function, _returned],
        [_yielded, _given_to_callback, _given_to_override, _left_on_self, _left_in_registry],
    )
    holder, names, driver = place(loop)
    library = lines(SETUP, _needed(loop.definitions, holder), holder) + "\n"
    if dice.random() < 0.7:
        return {"main.py": library + driver + "\n"}
    imported = dice.part([f"OFF, ON, model, optimizer, {names}"], ["*"])
    header = f"import contextlib\nimport copy\nimport torch\nfrom library import {imported}"
    return {"main.py": lines(header, driver) + "\n", "library.py": library}
