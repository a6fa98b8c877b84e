"""Metrics and loaders hold as much in a table as they do alone."""

import weakref

import lightning
import pytest
import torch
from analysis_support import check

MODULE = """\
import lightning, torch, torchmetrics
class Scorer(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.metrics = torch.nn.ModuleDict({{"auc": torchmetrics.AUROC("binary")}})
    def validation_step(self, batch, position):
        {step}
    def on_validation_epoch_end(self):
        for name, metric in self.metrics.items():
            {end}
"""
BY_KEY = 'self.metrics["auc"].update(*batch)'


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("step", "end", "leaks"),
    [
        (BY_KEY, "self.log(name, metric.compute())", True),
        ("for each in self.metrics.values(): each(*batch)", "self.log(name, metric.compute())", True),
        (BY_KEY, "self.log(name, metric.compute()); metric.reset()", False),
        (BY_KEY, "self.log(name, metric.compute()); self.metrics[name].reset()", False),
        (BY_KEY, "self.log(name, metric)", False),
    ],
)
def test_a_metric_in_a_module_dict_needs_a_reset(step, end, leaks):
    text, names = MODULE.format(step=step, end=end), {}
    exec(text, names)
    scorer = names["Scorer"]()
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    trainer.validate(scorer, iter([(torch.rand(2), torch.arange(2))]), verbose=False)
    assert bool(scorer.metrics["auc"].preds) == leaks
    assert [each.code for each in check(text)] == ["TML405"] * leaks


@pytest.mark.parametrize(("function", "leaks"), [("itertools.cycle", True), ("iter", False)])
def test_cycle_is_found_where_it_is_only_mapped(function, leaks):
    text = f"""\
import itertools
from torch.utils.data import DataLoader
def streams(one, other):
    return list(map({function}, [DataLoader(one), DataLoader(other)]))
"""
    names = {}
    exec(text, names)
    stream, _ = names["streams"](torch.ones(2, 2), torch.ones(2, 2))
    batch = weakref.ref(next(stream))
    assert (batch() is not None) == leaks
    assert [each.code for each in check(text)] == ["TML404"] * leaks
