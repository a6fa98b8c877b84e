"""What a remedy says of itself, beside its figure."""

import copy
import re
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop
from watch.support import peak_by_the_profiler, watched

from torchmemlint.report.measure import peak_words

ROWS = 96


def advised(program):
    return watched(program, max_peak="1TB")


def kinds(report):
    return {remedy.kind: remedy for remedy in report.advice.remedies}


def dice(x):
    mask = torch.arange(x.shape[1]) % 2
    return 1 - 2 * (x.sigmoid() * mask).sum() / (x.sigmoid() + mask).sum()


LOSSES = {
    "mean": lambda x: x.square().mean(),
    "weighted terms": lambda x: 0.1 * x.abs().mean() + x.logsumexp(-1).mean() * 3,
    "each sample's norm": lambda x: (x / x.norm(dim=1, keepdim=True)).exp().mean(),
    "each sample in turn": lambda x: torch.stack([row.view(ROWS, -1).std(0).sum() for row in x]).mean(),
    "time first": lambda x: x.view(len(x), ROWS * 2, -1).transpose(0, 1).softmax(0).square().mean(),
    "squared norm": lambda x: x.norm().pow(2) / len(x),
    "instance norm": lambda x: functional.instance_norm(x.view(len(x), 4, -1)).exp().mean(),
    "fixed batch norm": lambda x: functional.batch_norm(x, x[0].detach() * 0, x[0].detach() * 0 + 1).mean(),
    "dice": dice,
    "root of a mean": lambda x: x.square().mean().sqrt(),
    "norm": lambda x: x.norm(),
    "centred": lambda x: (x - x.mean(0)).square().mean(),
    "variance": lambda x: x.std(0).mean(),
    "covariance": lambda x: (x[:, :8].T @ x[:, :8]).square().mean(),
    "distances": lambda x: torch.cdist(x, x + 1).mean(),
    "differences": lambda x: (x[:, None, :4] - x[:, :4]).abs().mean(),
    "ranks": lambda x: (x[:, :1] - x[:, 0]).relu().mean(),
    "einsum": lambda x: torch.einsum("id,jd->ij", x, x).logsumexp(1).mean(),
    "several passages": lambda x: (x[:, :8] @ x[:, 8:32].reshape(-1, 8).T).logsumexp(1).mean(),
    "fixed keys": lambda x: torch.einsum("id,jd->ij", x, x.detach()).logsumexp(1).mean(),
    "cosines": lambda x: functional.cosine_similarity(x[:, None, :8], x[None, :, :8], dim=-1).exp().mean(),
    "negatives by index": lambda x: (x * x[torch.arange(len(x)).flip(0)]).mean(),
    "neighbours": lambda x: (x * x.roll(1, 0)).mean(),
    "survival": lambda x: x[:, 0].logcumsumexp(0).mean(),
    "batch norm": lambda x: functional.batch_norm(x, None, None, training=True).exp().mean(),
}


@pytest.mark.parametrize("loss_of", LOSSES.values(), ids=LOSSES.keys())
def test_a_batch_in_parts_is_said_to_learn_the_same_only_if_its_gradient_is_the_same(loss_of):
    net, batch = nn.Sequential(nn.Linear(8, 5000), nn.Tanh(), nn.Linear(5000, ROWS * 4)), torch.randn(ROWS, 8)
    net[2].requires_grad_(False)
    remedy = kinds(advised(lambda: [loss_of(net(batch)).backward() for _ in range(2)]))["batch"]
    whole, parts = (
        torch.autograd.grad(sum(loss_of(net(part)) for part in batch.chunk(count)) / count, net[0].weight)[0]
        for count in (1, 2)
    )
    is_same = (whole - parts).norm() < whole.norm() * 1e-5
    assert remedy.changes_learning == ("no" if is_same else "yes")


def test_a_penalty_on_weights_alone_is_no_statistic_of_the_batch():
    def program():
        weight = net[0].narrow.weight
        (net(torch.randn(400, 16)).mean() + (weight.T @ weight).norm()).backward()

    net = nn.Sequential(Stage(), Stage(), Stage(), Stage())
    assert kinds(advised(program))["batch"].changes_learning == "no"


class Remembering(nn.Module):
    def __init__(self, size, is_cache):
        super().__init__()
        self.is_cache = is_cache
        self.register_buffer("offset", None if is_cache else torch.zeros(size))

    def forward(self, x):
        if self.offset is None:
            self.offset = torch.ones(x.shape[1])
        elif not self.is_cache:
            self.offset = self.offset + 1
        return x


class Stage(nn.Module):
    def __init__(self, wrap=lambda it: it, norm=nn.Identity):
        super().__init__()
        self.wide, self.norm, self.narrow = wrap(nn.Linear(16, 400)), norm(400), nn.Linear(400, 16)

    def forward(self, x):
        return self.narrow(self.norm(self.wide(x)).tanh())


@pytest.mark.parametrize(
    ("options", "mode", "batch", "checkpointing"),
    [
        ({"norm": nn.BatchNorm1d}, True, "yes", "slightly"),
        ({"norm": nn.BatchNorm1d}, False, "no", "no"),
        ({"norm": lambda size: nn.BatchNorm1d(size, track_running_stats=False)}, False, "yes", "no"),
        ({"wrap": nn.utils.parametrizations.spectral_norm}, True, "slightly", "slightly"),
        ({"norm": partial(Remembering, is_cache=False)}, True, "slightly", "slightly"),
        ({"norm": partial(Remembering, is_cache=True)}, True, "no", "no"),
    ],
)
def test_a_layer_is_judged_by_its_mode_in_training_not_in_a_check_before(options, mode, batch, checkpointing):
    net, inputs = nn.Sequential(*(Stage(**options) for _ in range(4))), torch.randn(600, 16)

    def program():
        with torch.no_grad():
            net.train(not mode)(inputs[:4])
        for _ in range(2):
            net.train(mode)(inputs).square().mean().backward()

    offered = kinds(advised(program))
    assert offered["batch"].changes_learning == batch
    assert offered["checkpointing"].changes_learning == checkpointing
    plain, recomputed = copy.deepcopy(net), copy.deepcopy(net)
    plain(inputs).sum().backward()
    checkpoint(recomputed, inputs, use_reentrant=False).sum().backward()
    assert all(map(torch.equal, plain.buffers(), recomputed.buffers())) == (checkpointing == "no")


@pytest.mark.parametrize("is_training", [False, True])
def test_a_program_that_trains_nothing_is_told_of_its_results(is_training):
    net, inputs = Stage(norm=nn.BatchNorm1d).train(is_training), torch.randn(2000, 16)
    with torch.no_grad():
        effect = peak_words.effect(kinds(advised(lambda: net(inputs)))["evaluation batch"])
        is_same = torch.allclose(net(inputs)[:1000], net(inputs[:1000]), atol=1e-5)
    assert (effect == "the results are the same") == is_same and "learns" not in effect


@pytest.mark.parametrize("factor", [0.1, 65536 * torch.ones(())], ids=["a weight", "a gradient scaler"])
def test_a_mean_with_a_factor_is_still_a_mean(factor):
    net, batch = Stage(), torch.randn(1024, 16)
    report = advised(lambda: [(net(batch).square().mean() * factor).backward() for _ in range(2)])
    assert kinds(report)["batch"].setting.endswith("divide the loss by 2")


def test_a_smoothed_cross_entropy_is_a_mean():
    net, batch, labels = Stage(), torch.randn(1024, 16), torch.zeros(1024, dtype=torch.long)
    report = advised(lambda: functional.cross_entropy(net(batch), labels, label_smoothing=0.1).backward())
    assert kinds(report)["batch"].setting.endswith("divide the loss by 2")


class Accelerator:
    def backward(self, loss):
        loss.backward()


class AcceleratedOptimizer:
    def step(self, optimizer):
        optimizer.step()


@pytest.mark.parametrize("bypassed", [None, "backward", "step"])
def test_accelerate_accumulates_only_if_it_makes_the_backward_pass_and_the_step(monkeypatch, bypassed):
    def program():
        loss = net(torch.randn(1024, 16)).mean()
        loss.backward() if bypassed == "backward" else Accelerator().backward(loss)
        optimizer.step() if bypassed == "step" else AcceleratedOptimizer().step(optimizer)

    for name in ("accelerate.accelerator", "accelerate.optimizer"):
        monkeypatch.setitem(sys.modules, name, sys.modules[__name__])
    net = Stage()
    optimizer = torch.optim.SGD(net.parameters())
    setting = kinds(advised(program))["batch"].setting
    assert (
        ("`gradient_accumulation_steps`" in setting) == ("divide the loss" not in setting) == (not bypassed)
    )


class Attention(nn.Module):
    def __init__(self, attend, query_size):
        super().__init__()
        self.attend, self.sizes, self.qkv = (
            attend,
            (query_size, query_size, 16),
            nn.Linear(8, query_size * 2 + 16),
        )

    def forward(self, x):
        return self.attend(*self.qkv(x).split(self.sizes, -1))


def attending(attend, query_size=16, learns=True):
    net = Attention(attend, query_size)
    for _ in range(2):
        with torch.set_grad_enabled(learns):
            loss = net(torch.randn(4, 400, 8)).mean()
        if learns:
            loss.backward()


def by_hand(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def with_too_few_dimensions(q, k, v):
    return functional.scaled_dot_product_attention(q, k, v)


def as_the_help_says(setting, *inputs):
    if padded := re.search(r"zeros to (\d+)", setting):
        inputs = [functional.pad(it, (0, int(padded[1]) - it.shape[-1])) for it in inputs]
    if "`q[:, None].contiguous()`" in setting:
        inputs = [it[:, None].contiguous() for it in inputs]
    return functional.scaled_dot_product_attention(*inputs)


@pytest.mark.parametrize("attend", [by_hand, with_too_few_dimensions])
@pytest.mark.parametrize(("query_size", "learns"), [(16, True), (6, True), (16, False)])
def test_fused_attention_says_all_that_the_kernel_needs(attend, query_size, learns):
    report = advised(lambda: attending(attend, query_size, learns))
    remedy = kinds(report)["fused attention"]
    assert ("fell back" in remedy.setting) == (attend is not by_hand)
    assert ("softmax" if attend is by_hand else "scaled_dot") in remedy.at.source

    def changed():
        attending(lambda *inputs: as_the_help_says(remedy.setting, *inputs), query_size, learns)

    measured = peak_by_the_profiler(changed)
    assert remedy.saved_bytes == pytest.approx(report.peak.bytes - measured, rel=0.2)
    assert "fused attention" not in kinds(advised(changed))


def test_attention_with_no_graph_is_found_by_what_runs_and_not_by_its_words():
    def aliased(q, k, v, normalize=torch.softmax):
        return normalize(q @ k.mT, -1) @ v

    def misnamed(q, k, v, softmax=torch.tanh):
        return softmax(q @ k.mT) @ v

    offered = [kinds(advised(partial(attending, it, learns=False))) for it in (aliased, misnamed)]
    assert ["fused attention" in it for it in offered] == [True, False]
    assert sys.getprofile() is None


def test_attention_whose_weights_are_in_the_loss_is_not_fused():
    def penalized(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v + weights.square().mean()

    assert "fused attention" not in kinds(advised(lambda: attending(penalized)))


def test_the_cpu_does_not_fuse_a_bias_that_learns():
    def fused(*inputs):
        return functional.scaled_dot_product_attention(*(it[:, None] for it in inputs), attn_mask=bias)

    bias = nn.Parameter(torch.zeros(400, 400))
    report = advised(lambda: attending(lambda q, k, v: (q @ k.mT + bias).softmax(-1) @ v))
    assert "fused attention" not in kinds(report)
    assert peak_by_the_profiler(lambda: attending(fused)) > report.peak.bytes * 0.8


def test_the_cpu_fuses_attention_only_without_its_dropout():
    def program(dropout):
        layer = nn.TransformerEncoderLayer(32, 8, 64, batch_first=True)
        layer.self_attn.dropout = dropout
        for _ in range(2):
            layer(torch.randn(4, 200, 32)).sum().backward()

    report = advised(lambda: program(0.1))
    remedy, measured = kinds(report)["fused attention"], peak_by_the_profiler(lambda: program(0))
    assert remedy.changes_learning == "yes" and "`dropout` to 0" in remedy.setting
    assert remedy.saved_bytes == pytest.approx(report.peak.bytes - measured, rel=0.1)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 400), nn.Tanh(), nn.Linear(400, 16))

    def forward(self, x):
        return x + self.body(x)


class Staged(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Sequential(Residual()) for _ in range(4))

    def fit(self):
        for _ in range(2):
            x = torch.randn(600, 16)
            for stage in self.stages:
                x = stage(x)
            x.sum().backward()


def test_layers_are_named_by_their_paths_if_their_class_is_elsewhere_too():
    assert kinds(advised(lambda: Staged().fit()))["checkpointing"].title.endswith(
        "each `Sequential` at `Staged.stages[*]`"
    )


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(8, 5000)

    def forward(self, x):
        # No traced line reads the logits, as none does in a library's model.
        return SimpleNamespace(logits=self.head(x), loss=self.head(x).double().log_softmax(-1).mean())


@pytest.mark.parametrize("batches", [2, 6])
def test_a_dropped_result_still_lasts_until_its_call_returns(batches):
    def program(drops=False):
        net, total = Scorer(), 0
        with torch.no_grad():
            for _ in range(batches):
                out = net(torch.randn(200, 8))
                total += out.loss.item()
                if drops:
                    del out

    predicted = kinds(advised(program))["dead tensor"].peak_bytes
    assert predicted == pytest.approx(peak_by_the_profiler(partial(program, True)), rel=0.03)


@pytest.mark.parametrize(("reduce", "batch"), [(lambda it: it.sum(1), 100), (lambda it: it, 300)])
def test_a_batch_is_counted_in_samples_if_each_is_several_rows(reduce, batch):
    def program():
        colours = net(torch.randn(100, 3, 16).view(-1, 16))
        reduce(colours.view(100, 3, 16).sigmoid()).square().mean().backward()

    net = nn.Sequential(Stage(), Stage(), Stage(), Stage(), Stage(), Stage())
    remedy = kinds(advised(program))["batch"]
    assert f"in place of {batch}," in remedy.title
    assert "colours = net(" in remedy.at.source


@pytest.mark.parametrize("carries", [False, True])
def test_only_a_model_that_takes_its_last_result_is_said_to_carry_state(carries):
    class Biased(Stage):
        """It hands its bias on to the next layer, as T5's do."""

        def forward(self, x, bias):
            return super().forward(x + bias), bias

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.part = Biased()

        def forward(self, x, bias):
            return self.part(x, bias)

    class Checkpointed(nn.Sequential):
        def forward(self, x):
            bias = torch.ones(16)
            with set_checkpoint_early_stop(False):
                for layer in self:
                    x, bias = checkpoint(layer, x, bias, use_reentrant=False)
            return x

    def program():
        x = torch.randn(2000, 16)
        for _ in range(3):
            y = net(x)
            y.square().mean().backward()
            x = y.detach() if carries else torch.randn(2000, 16)

    net = Checkpointed(Layer(), Layer(), Layer())
    assert ("carries its own state" in kinds(advised(program))["batch"].setting) == carries


def test_a_run_within_its_limit_opens_with_that():
    net = Stage()
    report = advised(lambda: [net(torch.randn(ROWS, 16)).sum().backward() for _ in range(3)])
    assert str(report).startswith("Within the limit")
