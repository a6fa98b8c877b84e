"""Short programs for the rules about lifetime. Each marks all that it must get, and may get nothing else."""

import importlib
import inspect
import re
import textwrap

import pytest
from analysis_support import applied, check, expectations, places

from torchmemlint.knowledge.libraries.torchmetrics import STORED_BEFORE, STORING

HEAD = """
import gc, itertools, torch, torchmetrics
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments, pipeline
from peft import get_peft_model
"""
PROGRAMS = {
    "TML304 a layer that a list repeats": """
        layers = [nn.Linear(8, 8)] * 3
        optimizer = torch.optim.LBFGS(  # expect: TML304
            [weight for layer in layers for weight in layer.parameters()], history_size=5
        )
        """,
    "TML304 two parts of one model": """
        def optimizer_for(model):
            return torch.optim.Adam([*model.body.parameters(), *model.head.parameters()])
        """,
    "TML304 a model and its part": """
        def optimizer_for(model):
            return torch.optim.Adam([*model.parameters(), *model.head.parameters()])  # expect: TML304
        """,
    "TML401 a model that the caller hands to a step": """
        def step(writer, batch):
            result = writer(**batch)  # suspect: TML401
            result_loss = result.loss
            result_loss.backward()

        def main(name, loader, config):
            writer = get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)
            for batch in loader:
                step(writer, batch)
        """,
    "TML401 scores that are shifted by one": """
        def step(writer, tokens):
            result = writer(tokens)  # expect: TML401
            loss = nn.functional.cross_entropy(result.logits[:, :-1].transpose(1, 2), tokens[:, 1:])
            loss.backward()
        """,
    "TML401 a bare tensor of scores that is shifted": """
        class Recipe:
            def train(self):
                for tokens in self.batches:
                    guesses = self.writer(tokens)  # expect: TML401
                    guesses = guesses[..., :-1, :].contiguous().transpose(1, 2)
                    loss = nn.functional.cross_entropy(guesses, tokens[..., 1:])
                    loss.backward()
        """,
    "TML401 a forecast that is shifted": """
        for series in loader:
            guesses = model(series)
            loss = nn.functional.mse_loss(guesses[:, :-1], series[:, 1:])
            loss.backward()
        """,
    "TML401 scores as wide as the model's vocabulary": """
        for tokens, targets in loader:
            scores = model(tokens).logits  # expect: TML401
            loss = nn.functional.cross_entropy(scores.view(-1, model.config.vocab_size), targets)
            loss.backward()
        """,
    "TML401 scores in a global": """
        def train(writer, loader):
            global result
            for tokens in loader:
                result = writer(tokens)
                loss = nn.functional.cross_entropy(result.logits[:, :-1], tokens[:, 1:])
                loss.backward()
                report()
        """,
    "TML401 no evidence of size": """
        def train(model, loader):
            for batch in loader:
                result = model(**batch)
                loss = result.loss
                loss.backward()
        """,
    "TML401 a module that inherits its forward pass": """
        class Client(nn.Module):
            def fit(self, loader):
                for x, y in loader:
                    result = self(x)
                    loss = nn.functional.mse_loss(result, y)
                    loss.backward()
        """,
    "TML401 one token at a time": """
        writer = AutoModelForCausalLM.from_pretrained(name)
        for token in loader:
            result = writer(token, past_key_values=cache)
            loss = result.loss
            loss.backward()
        """,
    "TML401 scores that are read after the backward pass": """
        writer = AutoModelForCausalLM.from_pretrained(name)
        for batch in loader:
            result = writer(**batch)
            loss = result.loss
            loss.backward()
            print(result.logits.argmax(-1))
        """,
    "TML402 a parameter that the caller still names": """
        def free(it):
            del it  # expect: TML402
            torch.cuda.empty_cache()

        def main(first, second, batch):
            teacher = AutoModel.from_pretrained(first)
            free(teacher)
            student = AutoModel.from_pretrained(second)
            return student
        """,
    "TML402 a loop's own name": """
        def free(things):
            for thing in things:
                del thing  # expect: TML402
            gc.collect()
        """,
    "TML402 a loop that works on what it deletes": """
        def show(loader):
            for batch in loader:
                print(batch.shape)
                del batch
                gc.collect()
        """,
    "TML402 tensors, of which one is known to be large": """
        for batch in loader:
            result = model(batch)
            scores = result.logits
            best = scores.argmax(-1)
            first = best.view(-1)
            del scores  # expect: TML402
            print(first)
            del best  # suspect: TML402
            torch.cuda.empty_cache()
        """,
    "TML402 a scheduler that is never stepped": """
        for fold in folds:
            model = AutoModel.from_pretrained(name)
            optimizer = torch.optim.Adam(model.parameters())
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            del model, optimizer  # expect: TML402
        """,
    "TML402 a pipeline": """
        def main(name):
            model = AutoModel.from_pretrained(name)
            embed = pipeline("feature-extraction", model=model)
            print(embed("a"))
            del model  # expect: TML402
            return AutoModel.from_pretrained(name)
        """,
    "TML402 a holder that is used again": """
        def main(name):
            model = AutoModel.from_pretrained(name)
            embed = pipeline("feature-extraction", model=model)
            del model
            other = AutoModel.from_pretrained(name)
            return embed("a"), other
        """,
    "TML403 a second try on the host": """
        def run(model, batch):
            try:
                return model(batch)
            except torch.OutOfMemoryError:
                return model.cpu()(batch.cpu())
        """,
    "TML403 a fallback": """
        def decode(self, codes):
            try:
                picture = self.decoder(codes)
            except errors.OOM as error:
                picture = self.decode_in_tiles(codes)  # expect: TML403
            return picture
        """,
    "TML403 a result that stands for the failure": """
        def decode(self, codes):
            try:
                return self.decoder(codes)
            except torch.OutOfMemoryError as error:
                return Failure(error)
        """,
    "TML403 another error": """
        def run(model, batch):
            try:
                return model(batch)
            except RuntimeError:
                return model(batch.float())
        """,
    "TML404 a loader that the caller builds": """
        def forever(things):
            return itertools.cycle(things)  # expect: TML404

        stream = forever(DataLoader(rows))
        """,
    "TML404 a parameter's annotation, and only its name": """
        def pairs(few: DataLoader, loader):
            first = itertools.cycle(few)  # expect: TML404
            return first, itertools.cycle(loader)  # suspect: TML404
        """,
    "TML404 several loaders in turn": """
        loader = [DataLoader(first), DataLoader(second)]
        turns = itertools.cycle(loader)
        """,
    "TML405 a metric that Lightning resets": """
        class Task(LightningModule):
            def __init__(self):
                self.area = torchmetrics.AUROC("binary")

            def validation_step(self, batch, index):
                self.area(self(batch[0]), batch[1])
                self.log("area", self.area)
        """,
    "TML405 a metric that is computed in each epoch": """
        class Task(LightningModule):
            def __init__(self):
                self.area = torchmetrics.AUROC("binary")

            def validation_step(self, batch, index):
                self.area.update(self(batch[0]), batch[1])  # expect: TML405

            def on_validation_epoch_end(self):
                self.log("area", self.area.compute())
        """,
    "TML405 a collection": """
        class Scorer:
            def __init__(self):
                self.all = torchmetrics.MetricCollection({"a": torchmetrics.SpearmanCorrCoef()})

            def score(self, guesses, truths):
                return self.all(guesses, truths)  # expect: TML405
        """,
    "TML405 one pass": """
        area = torchmetrics.AUROC("binary")
        for guesses, labels in loader:
            area.update(guesses, labels)
        print(area.compute())
        """,
    "TML405 step outputs in a dict": """
        class Task(LightningModule):
            def __init__(self):
                self.net, self.seen = nn.Linear(8, 8), []

            def validation_step(self, batch, index):
                self.seen.append({"guess": self.net(batch[0]), "index": index})  # expect: TML405
        """,
    "TML406 a tensor that the hook ignores": """
        class Task(LightningModule):
            def validation_step(self, batch, index):
                return self(batch[0])  # expect: TML406

            def validation_epoch_end(self, outputs):
                self.report()

            def test_step(self, batch, index):
                return self(batch[0])

            def test_epoch_end(self, outputs):
                self.report(torch.cat(outputs))
        """,
    "TML406 a trainer that is only for language models": """
        from trl import SFTConfig, SFTTrainer
        SFTTrainer(name, SFTConfig(), compute_metrics=score).train()  # expect: TML406
        """,
    "TML406 settings from elsewhere": """
        def main(name, settings, score):
            model = AutoModelForCausalLM.from_pretrained(name)
            Trainer(model, settings, compute_metrics=score).train()  # suspect: TML406
        """,
    "TML406 a cheaper setting": """
        def main(name, score):
            model = AutoModelForCausalLM.from_pretrained(name)
            Trainer(model, TrainingArguments(batch_eval_metrics=True), compute_metrics=score).train()
        """,
    "TML407 two models, one after the other": """
        def main(first, second, score):
            old = AutoModel.from_pretrained(first).cuda()
            print(score(old))
            new = AutoModel.from_pretrained(second).cuda()  # suspect: TML407
            print(score(new))
        """,
    "TML407 small models": """
        import torchvision
        for seed in seeds:
            net = torchvision.models.resnet18().cuda()
            fit(net, seed)
        """,
    "TML407 two models that work together": """
        def main(first, second, score):
            old = AutoModel.from_pretrained(first).cuda()
            print(score(old))
            new = AutoModel.from_pretrained(second).cuda()
            print(score(new, old))
        """,
    "TML409 a backward pass breaks the cycle": """
        model = nn.Linear(4, 4)
        for x in loader:
            with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
                loss = model(x).sum()
            loss.backward()
        """,
}


@pytest.mark.parametrize("body", PROGRAMS.values(), ids=PROGRAMS)
def test_the_reports_are_the_marked_ones(body):
    text = HEAD + textwrap.dedent(body)
    found = [each for each in check(text, suspects=True) if each.code == "TML304" or each.code > "TML400"]
    assert places(each for each in found if not each.suspect) == expectations(text, ["expect"])[0]
    assert places(each for each in found if each.suspect) == expectations(text, ["suspect"])[0]


def test_a_name_that_one_path_does_not_bind_is_not_deleted():
    text = HEAD + textwrap.dedent(
        """
        def train(name, loader, weighted):
            writer = AutoModelForCausalLM.from_pretrained(name)
            for batch in loader:
                result = writer(**batch)
                loss = result.loss
                if weighted:
                    scores = result.logits
                    loss = loss + scores.mean()
                loss.backward()
        """
    )
    (finding,) = check(text)
    assert (finding.code, finding.fix) == ("TML401", None)


def test_scores_that_were_unpacked_are_deleted_too():
    text = HEAD + textwrap.dedent(
        """
        def train(name, loader):
            writer = AutoModelForCausalLM.from_pretrained(name)
            for batch in loader:
                result = writer(**batch)
                loss, _ = result[0], result[1]
                loss.backward()
        """
    )
    assert "del _, result\n        loss.backward()" in applied(text, check(text, suspects=True)[0].fix)


def test_the_fix_deletes_the_holders_too():
    text = HEAD + textwrap.dedent(PROGRAMS["TML402 a pipeline"])
    (finding,) = check(text)
    assert not finding.fix.safe
    assert "    del model, embed  #" in applied(text, finding.fix)


def metric_class(name):
    """Some are exported only if a further package is installed."""
    modules = """aggregation classification clustering detection.mean_ap image image.inception image.kid
        image.mifid regression retrieval"""
    found = (getattr(importlib.import_module(f"torchmetrics.{each}"), name, None) for each in modules.split())
    return next(filter(None, found))


def built(name, **options):
    sizes = {"Binary": {}, "Multic": {"num_classes": 3}, "Multil": {"num_labels": 3}}
    return metric_class(name)(**sizes.get(name[:6], {"task": "binary"}), **options)


def has_list(metric):
    return any(isinstance(state, list) for state in metric.metric_state.values())


@pytest.mark.parametrize("name", sorted(STORING))
def test_what_is_listed_as_storing_has_a_list_for_its_state(name):
    cls = type(built(name)) if name == "CalibrationError" else metric_class(name)
    owner = next(each for each in cls.__mro__ if "update" in vars(each))
    assert re.search(r"add_state\(.*\[\]|super\(\).__init__\(.cat., \[\]", inspect.getsource(owner))


@pytest.mark.parametrize(
    "call", ["BinaryROC()", "BinaryROC(5)", "BinaryAUROC(0.5)", "BinaryAUROC(None, 5)", "BinaryEER()"]
)
def test_a_curve_is_reported_if_it_really_stores(call):
    source = f"""\
import torch
from torchmetrics import classification

metric = classification.{call}
for epoch in range(2):
    for step in range(2):
        metric.update(torch.rand(2), torch.tensor([0, 1]))
    metric.compute()
"""
    made = {}
    exec(source, made)
    assert any(each.code == "TML405" for each in check(source)) == has_list(made["metric"])


@pytest.mark.parametrize("name", STORED_BEFORE)
def test_what_is_listed_as_having_stored_no_longer_does(name):
    assert not has_list(metric_class(name)())


@pytest.mark.parametrize("ending", ["", "metric.reset()"])
@pytest.mark.parametrize(
    "made",
    [
        "metric = BinaryAUROC().clone()",
        "both = MetricCollection([BinaryAUROC()])\nmetric = both.clone(prefix='a')",
    ],
)
def test_a_clone_of_a_metric_is_reported_if_it_really_stores(made, ending):
    text = f"""import torch
from torchmetrics import MetricCollection
from torchmetrics.classification import BinaryAUROC
{made}
for epoch in range(3):
    for scores in torch.rand(2, 8):
        metric.update(scores, torch.arange(8) % 2)
    metric.compute()
    {ending}
"""
    exec(text, names := {})
    stores = any(getattr(each, "preds", None) for each in names["metric"].modules())
    assert [each.code for each in check(text)] == ["TML405"] * stores
