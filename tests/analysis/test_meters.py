"""A library's meter gives the findings that the same class gives when it is written out."""

import pytest
from analysis_support import check, places

WRITTEN_OUT = """
class AverageMeter:
    def __init__(self):
        self.reset()
    def reset(self):
        self.sum = self.count = 0
    def update(self, val, n=1):
        self.sum += val * n
        self.count += n
        self.avg = self.sum / self.count
"""
PROGRAM = """import torch
{}
def train(model, loader, optimizer):
    meter = AverageMeter()
    for x in loader:
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        {}
    print(meter.avg)
"""


@pytest.mark.parametrize(
    ("line", "leaks"),
    [
        ("meter.update(loss, len(x))", True),
        ("meter.update(val=loss)", True),
        ("meter.update(loss.item(), len(x))", False),
        ("meter.update(loss.detach())", False),
        ("meter.reset(); meter.update(loss)", False),
    ],
)
def test_the_meter_of_timm(line, leaks):
    imported = places(check(PROGRAM.format("from timm.utils import AverageMeter", line)))
    assert imported == places(check(PROGRAM.format("", line) + WRITTEN_OUT))
    assert bool(imported) == leaks
