import re
from collections import OrderedDict
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from watch.remedied import DecoderLayer, Setup, convolutional, decoder, encoder, train
from watch.support import Task, marks, peak_by_the_profiler, watched

import torchmemlint
from torchmemlint.measure.advice.changes import Run
from torchmemlint.report.measure import peak_words
from torchmemlint.runtime.watch.peak import study, timer
from torchmemlint.runtime.watch.peak.tracker import PeakTracker
from torchmemlint.settings.sizes import parse_size

ACTIVATIONS = Setup()
WEIGHTS = Setup(batch=1, length=4)
VALIDATION = Setup(batch=1, validation=4, validates_with_graph=True)
# Each remedy, the run that it is tried on, and how it is really made.
REMEDIES = {
    "batch": (ACTIVATIONS, {"batch": 2, "accumulation": 2}),
    "checkpointing": (ACTIVATIONS, {"checkpointing": True}),
    "mixed precision": (ACTIVATIONS, {"mixed_precision": True}),
    "fused attention": (ACTIVATIONS, {"fused_attention": True}),
    "chunked loss": (ACTIVATIONS, {"chunked_loss": True}),
    "freezing": (ACTIVATIONS, {"frozen": True}),
    "dead tensor": (ACTIVATIONS, {"drops_logits": True}),
    "leaner optimizer": (WEIGHTS, {"adafactor": True}),
    "fused optimizer": (WEIGHTS, {"fused_optimizer": True}),
    "no_grad": (VALIDATION, {"validates_with_graph": False}),
    "evaluation batch": (VALIDATION, {"validation": 2}),
}


@pytest.fixture(autouse=True)
def one_thread():
    """A kernel's scratch memory grows with the number of threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def advised(program, limit="1TB"):
    return watched(program, max_peak=limit)


def kinds(report):
    return {remedy.kind: remedy for remedy in report.advice.remedies}


@pytest.mark.parametrize("model", [decoder, encoder, convolutional])
@pytest.mark.parametrize(
    "setup", [ACTIVATIONS, WEIGHTS, VALIDATION], ids=["activations", "weights", "validation"]
)
@pytest.mark.slow
def test_the_predicted_peak_is_that_of_really_making_the_change(model, setup):
    offered = kinds(advised(lambda: train(model, setup)))
    for kind, (tried_on, change) in REMEDIES.items():
        if tried_on == setup:
            measured = peak_by_the_profiler(lambda change=change: train(model, replace(setup, **change)))
            assert offered[kind].peak_bytes == pytest.approx(measured, rel=0.15), kind


def test_the_least_intrusive_set_fits_for_real():
    report = advised(lambda: train(decoder, ACTIVATIONS), "12MB")
    plan = report.advice.plan
    assert [remedy.kind for remedy in plan.remedies] == ["dead tensor", "fused attention", "batch"]
    assert "Within the limit" not in str(report)
    assert str(report).startswith("Over the limit") and "To fit, make 3 changes" in str(report)
    changed = Setup(batch=1, accumulation=4, fused_attention=True, drops_logits=True)
    assert peak_by_the_profiler(lambda: train(decoder, changed)) < 12e6


def test_what_is_already_on_is_not_offered():
    lean = Setup(2, 48, checkpointing=True, mixed_precision=True, fused_attention=True, chunked_loss=True)
    report = advised(lambda: train(encoder, replace(lean, adafactor=True)), "1MB")
    assert set(kinds(report)) <= {"batch", "freezing"}
    assert not report.advice.plan.fits and "No known remedies" in str(report)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(32, 512), nn.Linear(512, 32)

    def forward(self, x):
        hidden = self.wide(x).tanh()  # largest
        return self.narrow(hidden)


def stack(failing_step=None, request=None):
    net = nn.Sequential(Block(), Block(), Block(), nn.BatchNorm1d(32))
    optimizer = torch.optim.Adam(net.parameters())
    for step in range(1, 13):
        loss = net(torch.randn(500, 32)).square().mean()
        if step == failing_step:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {request}.")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def test_the_peak_by_module_and_tensor_and_a_healthy_report_is_short():
    trainer = {"__name__": "transformers.trainer", "stack": stack}
    report = advised(lambda: exec("stack()", trainer))
    module, tensors = report.peak.modules[0], report.peak.tensors[0]
    assert (module.path, module.type, module.count) == ("net[*]", "Block", 3)
    assert (tensors.count, tensors.shape, tensors.dtype) == (3, (500, 512), "float32")
    assert (tensors.bytes, [tensors.at.line]) == (3 * 500 * 512 * 4, list(marks(Block, "largest")))
    assert kinds(report)["batch"].changes_learning == "yes"
    assert "`per_device_train_batch_size` by 2" in kinds(report)["batch"].setting
    assert kinds(report)["checkpointing"].title.endswith("each `Block` in `net`")
    assert kinds(report)["freezing"].title.endswith("before `net[1]`")
    assert peak_words.tensors(replace(tensors, shape=None)) == "3 tensors of unknown shape in `net[*]`"
    assert str(report).startswith("Within the limit") and len(str(report).splitlines()) <= 7
    assert "No leak" in str(report)


@pytest.mark.parametrize(("step", "request_"), [(1, "2.00 MiB"), (2, "2.00 MiB"), (2, "9.00 GiB")])
def test_after_running_out_a_peak_is_given_only_if_a_whole_step_was_seen(step, request_):
    with pytest.raises(RuntimeError), torchmemlint.watch(max_peak="1TB", quiet=True) as report:
        stack(step, request_)
    peaks = {remedy.peak_bytes for remedy in report.advice.remedies}
    assert "checkpointing" in kinds(report) and str(report).startswith(f"Out of memory in step {step}")
    if step == 1 or "GiB" in request_:
        assert (peaks, report.advice.plan) == ({None}, None) and "forecast" in report.advice.unknown
    else:
        assert None not in peaks and report.advice.plan.peak_bytes < report.advice.limit_bytes


def test_a_graph_that_a_later_backward_pass_uses_is_not_called_needless():
    def program():
        cell, kept = nn.GRUCell(256, 256), []
        for _ in range(2):
            for _ in range(8):
                kept.append(cell(torch.randn(128, 256)).sum())
            sum(kept).backward()
            kept.clear()

    assert "no_grad" not in kinds(advised(program))


def test_a_graph_that_is_kept_in_training_is_not_told_to_use_no_grad():
    task, kept = Task(), []
    report = watched(lambda: [kept.append(task.learn()) for _ in range(20)])
    assert report.leaks[0].code == "TML102" and "no_grad" not in report.leaks[0].help


class Unnamed(nn.Module):
    """The names of its layers are in no source, so a report hides them."""

    def __init__(self, is_chain):
        super().__init__()
        self.is_chain = is_chain
        for number in range(6):
            self.add_module(f"part{number}", Block())

    def forward(self, x):
        out = x
        for layer in self.children():
            out = layer(out) if self.is_chain else out + layer(x)
        return out


def adversarial(checkpointed=False):
    """It goes through one graph twice, and makes another that no backward pass uses."""
    net = Unnamed(is_chain=True)
    for layer in net.children() if checkpointed else ():
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    for step in range(3):
        loss = net(torch.randn(500, 32)).square().mean()
        if step != 1:
            torch.autograd.grad(loss, next(net.parameters()), retain_graph=True)
            loss.backward()


def test_checkpointing_counts_retained_and_unused_graphs_and_hidden_layers_can_be_found():
    offered = kinds(advised(adversarial))
    measured = peak_by_the_profiler(lambda: adversarial(checkpointed=True))
    assert offered["checkpointing"].peak_bytes == pytest.approx(measured, rel=0.15)
    assert offered["checkpointing"].title.endswith("each `Block` in `net`")
    assert offered["freezing"].title.endswith("before the last 3 x `Block` in `net`")


ROWS = 512
# A tensor here would count in the peaks of other tests.
EDGES = list(range(ROWS)) * 4


@pytest.mark.parametrize(
    ("mix", "changes_learning"),
    [
        # `Block` is as wide as the batch is long, which mixes nothing.
        pytest.param(lambda x: x, "no", id="separate"),
        pytest.param(lambda x: x @ x.T, "yes", id="contrastive"),
        pytest.param(lambda x: torch.eye(ROWS) @ x, None, id="dense graph"),
        pytest.param(lambda x: torch.eye(ROWS).to_sparse() @ x, None, id="sparse graph"),
        pytest.param(lambda x: x.index_add(0, torch.tensor(EDGES), x[EDGES]), None, id="edges"),
    ],
)
def test_a_batch_is_split_only_if_its_rows_are_samples(mix, changes_learning):
    def program():
        heads = Unnamed(is_chain=False)
        for _ in range(2):
            mix(heads(torch.randn(ROWS, 32))).sum().backward()

    offered = kinds(advised(program))
    assert (offered.get("batch") and offered["batch"].changes_learning) == changes_learning
    assert "checkpointing" in offered and "freezing" not in offered


def test_time_is_no_batch_and_a_peak_that_moves_to_evaluation_is_only_a_bound():
    def program():
        net = nn.Sequential(nn.Embedding(9, 64), nn.TransformerEncoderLayer(64, 2, 1024))
        for _ in range(2):
            net(torch.randint(9, (35, 20))).sum().backward()
        with torch.no_grad():
            net(torch.randint(9, (35, 28)))

    offered = kinds(advised(program))
    assert offered["batch"].title.startswith("a batch of 10 in place of 20")
    assert "upper bound" in offered["mixed precision"].caveat


@pytest.mark.parametrize("backpropagates", [False, True])
def test_a_timeline_that_is_cut_short_counts_only_if_its_passes_are_whole(backpropagates, monkeypatch):
    def program():
        net, total = nn.Sequential(*(Block() for _ in range(4))), 0
        for _ in range(6):
            loss = net(torch.randn(400, 32)).sum()
            total += loss if backpropagates else loss.item()
        if backpropagates:
            total.backward()

    monkeypatch.setattr(study, "_MOST_ROWS", 200)
    advice = advised(program).advice
    assert ("backpropagate after fewer" in (advice.unknown or "")) == backpropagates
    assert [remedy.kind for remedy in advice.remedies[:1]] == ([] if backpropagates else ["no_grad"])


def validating(batches, summed, with_graph=True):
    net, total, kept = nn.Sequential(Block(), Block()), 0, []
    for _ in range(3 * summed):
        net(torch.randn(4, 32)).sum().backward()
    for batch in range(batches) if summed else torch.utils.data.DataLoader(range(batches)):
        with torch.set_grad_enabled(with_graph):
            if summed:
                total += net(torch.randn(400, 32)).sum()
            else:
                kept.append(net(torch.randn(400, 32) + batch)[0])


@pytest.mark.parametrize("summed", [False, True], ids=["embeddings", "a validation's total"])
def test_no_grad_also_frees_the_graphs_that_pile_up(summed):
    remedy = kinds(advised(lambda: validating(4, summed)))["no_grad"]
    measured = peak_by_the_profiler(lambda: validating(4, summed, with_graph=False))
    assert remedy.peak_bytes == pytest.approx(measured, rel=0.15)


def penalized(batch=1200, accumulation=1):
    critic = nn.Sequential(Block(), Block())
    for _ in range(2 * accumulation):
        inputs = torch.randn(batch, 32, requires_grad=True)
        (slope,) = torch.autograd.grad(critic(inputs).sum(), inputs, create_graph=True)
        slope.square().mean().backward()


def test_what_a_gradient_penalty_keeps_grows_with_the_batch():
    report = advised(penalized)
    assert report.peak.parts["gradients"] <= report.peak.parts["parameters"]
    measured = peak_by_the_profiler(lambda: penalized(600, 2))
    assert kinds(report)["batch"].peak_bytes == pytest.approx(measured, rel=0.15)


def attending(mixed=False):
    """With dropout, the CPU's attention falls back to a kernel that computes in 32 bits."""
    layer = nn.TransformerEncoderLayer(32, 8, 512, batch_first=True)
    for _ in range(2):
        outputs = torch.zeros(800_000), None
        inputs = torch.randn(16, 48, 32) + outputs[0][0]
        with torch.autocast("cpu", enabled=mixed):
            loss = layer(inputs).sum()
        loss.backward()


def test_what_stays_wide_is_counted_and_a_member_is_dropped_with_its_container():
    offered = kinds(advised(attending))
    measured = peak_by_the_profiler(lambda: attending(mixed=True))
    assert offered["mixed precision"].peak_bytes == pytest.approx(measured, rel=0.15)
    assert "`del outputs`" in offered["dead tensor"].setting


def padding(mixed=False):
    net = nn.Sequential(nn.Linear(8, 256), nn.ReplicationPad1d(128), nn.Tanh(), nn.Linear(512, 1))
    for _ in range(2):
        with torch.autocast("cpu", enabled=mixed):
            loss = net(torch.randn(1000, 8)).sum()
        loss.backward()


def test_an_operation_that_autocast_widens_keeps_all_after_it_wide():
    report = advised(padding)
    predicted = [it.peak_bytes for it in report.advice.remedies if it.kind == "mixed precision"]
    measured = peak_by_the_profiler(lambda: padding(mixed=True))
    assert min([report.peak.bytes, *predicted]) == pytest.approx(measured, rel=0.15)


def inferring(dtype=torch.float32, fused=False):
    layer = DecoderLayer(Setup(fused_attention=fused)).to(dtype)
    with torch.inference_mode():
        for _ in range(2):
            layer(torch.randn(2, 400, 64, dtype=dtype))


class WideSoftmax(nn.Module):
    def forward(self, x):
        return x.softmax(-1, dtype=torch.float32)


def upscaling(last, dtype=torch.float32):
    net = nn.Sequential(nn.PReLU(), nn.Upsample(scale_factor=4), last).to(dtype)
    with torch.no_grad():
        net(torch.randn(1, 4, 100, 100, dtype=dtype))


def test_inference_gets_half_precision_and_fused_attention(monkeypatch):
    monkeypatch.setattr(Run, "device", "cuda")
    remedy = kinds(advised(lambda: upscaling(nn.Tanh())))["half precision"]
    measured = peak_by_the_profiler(lambda: upscaling(nn.Tanh(), torch.half))
    assert remedy.peak_bytes == pytest.approx(measured, rel=0.15)
    # It would widen its input first, and so take more than it does now.
    assert "half precision" not in kinds(advised(lambda: upscaling(WideSoftmax())))
    offered = kinds(advised(inferring))
    measured = peak_by_the_profiler(lambda: inferring(fused=True))
    assert offered["fused attention"].peak_bytes == pytest.approx(measured, rel=0.15)
    assert not {"half precision", "fused attention"} & set(
        kinds(advised(lambda: inferring(torch.half, True)))
    )


def test_a_change_that_leaves_learning_alone_comes_first_if_it_may_be_enough():
    def program():
        net = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
        optimizer = torch.optim.AdamW(net.parameters(), foreach=True)
        for _ in range(2):
            net(torch.randn(1, 256)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    # Weights, gradients and two moments take 8.42 MB.
    report = advised(program, "8.6MB")
    assert [remedy.kind for remedy in report.advice.plan.remedies] == ["leaner optimizer"]
    words = " ".join(str(report).split())
    assert re.search(r"may be enough \(if not: leaner optimizer, for \S+ MB\): a fused optimizer step", words)


def room_on_the_host(remedy):
    return parse_size(re.search(r"the host needs (\S+ \S+)", remedy.caveat)[1])


def collect(moved=False, batches=16):
    model, results = nn.Linear(64, 4096), []
    for batch in torch.utils.data.DataLoader(torch.zeros(batches * 32, 64), 32):
        with torch.no_grad():
            result = model(batch)
        results.append(result.numpy().copy() if moved else result)  # kept


def test_results_that_are_moved_off_the_device_leave_the_predicted_peak(monkeypatch):
    """Torch's allocator stands for the device, and NumPy's for the host."""
    monkeypatch.setattr(Run, "device", "cuda")
    remedy = kinds(advised(collect))["results off the device"]
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: collect(moved=True)), rel=0.15)
    assert [remedy.at.line] == list(marks(collect, "kept"))
    assert room_on_the_host(remedy) == pytest.approx(16 * 32 * 4096 * 4, rel=0.15)
    trainer = {"__name__": "transformers.trainer", "collect": collect}
    remedy = kinds(advised(lambda: exec("collect(batches=4)", trainer)))["results off the device"]
    assert "`eval_accumulation_steps=1`" in remedy.setting
    assert room_on_the_host(remedy) == pytest.approx(4 * 32 * 4096 * 4, rel=0.15)


def test_results_that_carry_graphs_are_not_moved_since_the_graphs_would_stay(monkeypatch):
    def program():
        model, results = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 1024)), []
        for batch in torch.utils.data.DataLoader(torch.zeros(3 * 1024, 64), 1024):
            results.append(model(batch))

    monkeypatch.setattr(Run, "device", "cuda")
    assert kinds(advised(program)).keys() & {"no_grad", "results off the device"} == {"no_grad"}


@pytest.mark.parametrize(
    ("loss_of", "words"),
    [
        (lambda x: functional.mse_loss(x, x.detach() + 1) + x.abs().mean(), "divide the loss by 2"),
        (lambda x: functional.mse_loss(x, x.detach() + 1, reduction="sum"), "so do not divide it"),
        (lambda x: x.square().sum(0).mean(), "except for any sum over the batch that is not then divided"),
        (lambda x: x.square().mean() * len(x), "except for any sum over the batch that is not then divided"),
        (lambda x: x.square().sum() / len(x), "except for any sum over the batch that is not then divided"),
    ],
)
def test_only_a_mean_is_divided_when_it_is_accumulated(loss_of, words):
    net, batch = Block(), torch.randn(1000, 32)
    setting = kinds(advised(lambda: [loss_of(net(batch)).backward() for _ in range(2)]))["batch"].setting
    assert words in setting
    if "except" not in words:
        parts = sum(loss_of(net(half)) / (2 if "by 2" in words else 1) for half in batch.chunk(2))
        torch.testing.assert_close(parts, loss_of(net(batch)))


def test_passes_that_reach_no_weight_are_not_accumulated():
    def attack(rows):
        for _ in range(2):
            x = torch.randn(rows, 32, requires_grad=True)
            torch.autograd.grad(net(x).square().mean(), x)

    net = Block()
    remedy = kinds(advised(lambda: attack(4000)))["batch"]
    assert remedy.setting.startswith("make batches of 2,000")
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: attack(2000)), rel=0.15)


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("lightning.pytorch.trainer.trainer", "`accumulate_grad_batches` by it; that averages the losses"),
        ("lightning.pytorch.loops.optimization.manual", "`self.manual_backward`"),
    ],
)
def test_each_call_gets_the_setting_of_the_loop_that_it_is_in(module, words):
    def program(evaluated):
        net = Block()
        loop = "for _ in range(2): net(torch.randn(1000, 32)).sum().backward()"
        exec(loop, {"__name__": module, "net": net, "torch": torch})
        with torch.no_grad():
            net(torch.randn(evaluated, 32))

    assert words in kinds(advised(lambda: program(1)))["batch"].setting
    assert kinds(advised(lambda: program(4000)))["evaluation batch"].setting.startswith("give `net` batches")


def score(model):
    return model(torch.randn(600, 32)).log_softmax(-1).sum()


def preferring(with_graph=True):
    policy, reference = (nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 800)) for _ in range(2))
    for _ in range(3):
        margin = score(policy) - score(policy)
        with torch.set_grad_enabled(with_graph):
            baseline = score(reference) - score(reference)  # unused
        (margin - baseline.detach()).backward()


class Distiller(nn.Module):
    def __init__(self, with_graph):
        super().__init__()
        self.with_graph, self.student = with_graph, Block()
        self.teacher = nn.Sequential(*(Block() for _ in range(5)))

    def forward(self, x):
        guess = self.student(x)
        with torch.set_grad_enabled(self.with_graph):
            target = self.teacher(x).detach()  # unused
        return functional.mse_loss(guess, target)


def distilling(with_graph=True):
    model = Distiller(with_graph)
    for _ in range(3):
        model(torch.randn(600, 32)).backward()


@pytest.mark.parametrize(("program", "marked"), [(preferring, preferring), (distilling, Distiller)])
def test_no_grad_goes_on_a_line_that_training_does_not_share(program, marked):
    remedy = kinds(advised(program))["no_grad"]
    assert [remedy.at.line] == list(marks(marked, "unused"))
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: program(False)), rel=0.15)


def sampling(batch=1000):
    denoiser, decoder = nn.Linear(32, 32), Block()
    with torch.no_grad():
        latents = torch.randn(batch, 32)
        for _ in range(3):
            latents = denoiser(latents)
        decoder(latents)  # peak


def test_the_evaluation_batch_is_that_of_the_call_with_the_peak():
    remedy = kinds(advised(sampling))["evaluation batch"]
    assert [remedy.at.line] == list(marks(sampling, "peak")) and "denoiser" not in remedy.setting
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: sampling(500)), rel=0.15)


def validating_each_step(validation=4000):
    net = Block()
    for _ in range(4):
        net(torch.randn(100, 32)).mean().backward()
        with torch.no_grad():
            net(torch.randn(validation, 32))


def test_a_validation_after_each_step_is_no_part_of_the_training_batch():
    offered = kinds(advised(validating_each_step))
    measured = peak_by_the_profiler(lambda: validating_each_step(2000))
    assert offered["evaluation batch"].peak_bytes == pytest.approx(measured, rel=0.15)
    assert "batch" not in offered


def accumulating(batch=512, accumulation=2):
    net = nn.Sequential(nn.Linear(32, 500), nn.Tanh(), nn.Linear(500, 380), nn.Tanh(), nn.Linear(380, 490))
    optimizer = torch.optim.SGD(net.parameters(), momentum=0.9, fused=True)
    for _ in range(3):
        for _ in range(accumulation):
            net(torch.randn(batch, 32)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_gradients_are_counted_once_if_the_program_accumulates_already():
    remedy = kinds(advised(accumulating))["batch"]
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: accumulating(256, 4)), rel=0.05)


def segmenting(activation, mixed=False):
    stages = ((nn.Conv1d(16, 16, 1), nn.InstanceNorm1d(16, affine=True), activation()) for _ in range(6))
    net = nn.Sequential(*(nn.Sequential(*stage) for stage in stages), nn.Conv1d(16, 1, 1))
    for _ in range(2):
        with torch.autocast("cpu", enabled=mixed):
            loss = net(torch.randn(1, 16, 8000)).sum()
        loss.backward()


@pytest.mark.parametrize("activation", [nn.PReLU, partial(nn.LeakyReLU, inplace=True)])
def test_a_weight_or_a_change_in_place_does_not_keep_what_follows_wide(activation):
    remedy = kinds(advised(lambda: segmenting(activation)))["mixed precision"]
    measured = peak_by_the_profiler(lambda: segmenting(activation, mixed=True))
    assert remedy.peak_bytes == pytest.approx(measured, rel=0.15)


def test_no_plan_changes_learning_to_save_next_to_nothing():
    def program():
        net = nn.Linear(64, 64)
        optimizer = torch.optim.Adam(net.parameters(), fused=True)
        for _ in range(3):
            net(torch.randn(1, 5000, 64)).square().sum().backward()
            optimizer.step()

    peak = advised(program).peak.bytes
    for limit in (peak - 10_000, round(peak * 0.75)):
        assert "leaner optimizer" not in [it.kind for it in advised(program, limit).advice.plan.remedies]


class Messages(nn.Module):
    def __init__(self):
        super().__init__()
        self.edge = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 32))
        self.node = nn.Linear(32, 32)

    def forward(self, x, sources, targets):
        messages = self.edge(torch.cat([x[sources], x[targets]], 1))
        return x + self.node(torch.zeros_like(x).index_add(0, targets, messages)).relu()


def passing_messages(checkpointed=False):
    layers, edges = nn.ModuleList(Messages() for _ in range(3)), torch.randint(400, (2, 5000))
    for _ in range(2):
        x = torch.randn(400, 32, requires_grad=True)
        for layer in layers:
            x = checkpoint(layer, x, *edges, use_reentrant=False) if checkpointed else layer(x, *edges)
        x.square().mean().backward()


def test_a_layer_is_recomputed_only_once_the_next_has_freed_its_edges_gradients():
    remedy = kinds(advised(passing_messages))["checkpointing"]
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: passing_messages(True)), rel=0.08)


@pytest.mark.parametrize(("fused", "learns"), [(False, True), (True, True), (False, False)])
def test_long_sequences_can_be_cut_and_short_ones_are_left(fused, learns):
    def program(length):
        net = nn.Sequential(
            nn.Embedding(9, 64), DecoderLayer(Setup(fused_attention=fused)), nn.Linear(64, 300)
        )
        for _ in range(2):
            with torch.set_grad_enabled(learns):
                loss = net(torch.randint(9, (1, length))).log_softmax(-1).mean()
            if learns:
                loss.backward()

    remedy = kinds(advised(lambda: program(600)))["shorter sequences"]
    assert (remedy.title, remedy.changes_learning) == ("sequences of 300 tokens in place of 600", "yes")
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: program(300)), rel=0.15)
    assert "shorter sequences" not in kinds(advised(lambda: program(300)))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_weights_are_narrowed_in_the_way_that_the_model_was_made(is_loaded):
    def program():
        net = type("PreTrainedModel", (nn.Linear,), {"__module__": "transformers.modeling_utils"})(600, 600)
        if is_loaded:
            net._weight_conversions = []
        with torch.no_grad():
            net(torch.randn(600, 600))

    setting = kinds(advised(program))["half precision"].setting
    assert setting.startswith(
        "load `net` with `from_pretrained" if is_loaded else "call `.to(torch.bfloat16)`"
    )


def test_a_generator_is_not_frozen_as_the_earlier_half_of_its_critic():
    def program(optimizers):
        net = nn.Sequential(OrderedDict(generator=Block(), critic=Block()))
        steppers = [torch.optim.Adam(part.parameters()) for part in (net if optimizers == 2 else [net])]
        for _ in range(2):
            net(torch.randn(1000, 32)).mean().backward()
            for optimizer in steppers:
                optimizer.step()

    assert "freezing" in kinds(advised(lambda: program(1)))
    assert "freezing" not in kinds(advised(lambda: program(2)))


@pytest.mark.parametrize("mixed", [False, True])
def test_a_loss_inside_a_librarys_model_is_chunked_from_the_users_call(mixed):
    source = "def forward(self, x, labels): return functional.cross_entropy(self.head(x), labels)"
    library = {"__name__": "transformers.modeling_utils", "functional": functional}
    exec(source, library)
    members = {"__module__": library["__name__"], "forward": library["forward"]}

    def program():
        net = type("PreTrainedModel", (nn.Module,), members)()
        net.head = nn.Linear(8, 2000)
        for _ in range(2):
            with torch.autocast("cpu", enabled=mixed):
                loss = net(torch.randn(400, 8), torch.randint(9, (400,)))  # call
            loss.backward()

    remedy = kinds(advised(lambda: in_trainer(program)))["chunked loss"]
    assert ("`with self.accelerator.autocast():`" in remedy.setting) == mixed
    assert "`base_model`" in remedy.setting and [remedy.at.line] == list(marks(program, "call"))


def in_trainer(program, *arguments):
    exec(
        "program(*arguments)",
        {"__name__": "transformers.trainer", "program": program, "arguments": arguments},
    )


class WideningHead(nn.Linear):
    """As under Accelerate, it also returns a wide copy of its logits, which leads to no loss."""

    def loss(self, x, labels):
        logits = super().forward(x)
        return functional.cross_entropy(logits.float(), labels), logits

    def forward(self, x, labels):
        loss, logits = self.loss(x, labels)
        return loss, logits.float()


def test_a_wide_copy_of_the_logits_goes_with_a_chunked_loss():
    def program(chunked):
        head = WideningHead(8, 2000, dtype=torch.bfloat16)
        for _ in range(2):
            x, labels = torch.randn(800, 8, dtype=torch.bfloat16), torch.randint(9, (800,))
            if chunked:
                parts = zip(x.chunk(8), labels.chunk(8), strict=True)
                sum(checkpoint(head.loss, *it, use_reentrant=False)[0] for it in parts).backward()
            else:
                head(x, labels)[0].backward()

    remedy = kinds(advised(lambda: program(False)))["chunked loss"]
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: program(True)), rel=0.15)


def test_what_a_closure_makes_is_not_the_optimizers():
    def program(fused):
        net = nn.Linear(500, 1000)
        optimizer = torch.optim.SGD(net.parameters(), momentum=0.9, fused=fused)
        for _ in range(3):
            optimizer.step(lambda: net(torch.randn(1200, 500)).tanh().sum().backward())

    report = advised(lambda: program(False))
    assert peak_by_the_profiler(lambda: program(True)) == pytest.approx(report.peak.bytes, rel=0.02)
    assert "fused optimizer" not in kinds(report)


def embedding(copied=False):
    net, vectors = nn.Linear(8, 512), []
    for batch in torch.utils.data.DataLoader(torch.zeros(20 * 8, 32, 8), 8):
        with torch.no_grad():
            vectors.append(net(batch)[:, 0].clone() if copied else net(batch)[:, 0])  # kept


def test_slices_that_are_kept_as_arrays_are_copied_as_arrays():
    def program(kept):
        net, vectors = nn.Linear(8, 512), []
        for batch in DataLoader(torch.zeros(20 * 8, 32, 8), 8):
            with torch.no_grad():
                vectors.append(kept(net(batch)[:, 0].numpy()))

    remedy = kinds(advised(lambda: program(lambda it: it)))["copied slices"]
    assert "`.copy()` if it is a NumPy array" in remedy.setting
    measured = peak_by_the_profiler(lambda: program(lambda it: it.copy()))
    # The profiler does not see the copies, which are NumPy's.
    assert remedy.peak_bytes == pytest.approx(measured + 20 * 8 * 512 * 4, rel=0.15)


def test_slices_that_pile_up_are_copied_and_the_pile_is_among_the_tensors():
    report = advised(embedding)
    remedy, pile = kinds(report)["copied slices"], report.peak.tensors[0]
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: embedding(True)), rel=0.15)
    assert [remedy.at.line] == [pile.at.line] == list(marks(embedding, "kept")) and pile.is_piled_up
    assert sum(it.bytes for it in report.peak.modules) == pytest.approx(report.peak.bytes, rel=0.02)
    assert "copied slices" not in kinds(advised(collect))


def predicting(preprocess):
    net, kept = nn.Sequential(nn.Linear(8, 1000), nn.Linear(1000, 1000)), None
    for batch in torch.zeros(4, 8, 32, 8):
        with torch.no_grad():
            logits = preprocess(net(batch))
        kept = logits if kept is None else torch.cat([kept, logits])
        del logits


def test_logits_that_trainer_collects_are_reduced_unless_they_are_already():
    argmax = partial(torch.argmax, dim=-1)
    remedy = kinds(advised(lambda: in_trainer(predicting, lambda it: it)))["reduced logits"]
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: predicting(argmax)), rel=0.15)
    assert "reduced logits" not in kinds(advised(lambda: in_trainer(predicting, argmax)))


def checking_first(batch=600, accumulation=1):
    """As in Lightning, the first validation comes before the optimizer has any state."""
    net = nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 200), nn.Tanh())
    optimizer = torch.optim.Adam(net.parameters(), fused=True)
    for steps in (3, 0):
        with torch.no_grad():
            net(torch.randn(700, 32))
        for _ in range(steps):
            for _ in range(accumulation):
                net(torch.randn(batch, 32)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def test_what_a_later_validation_has_more_is_not_added_to_training():
    remedy = kinds(advised(lambda: checking_first(2000)))["batch"]
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: checking_first(1000, 2)), rel=0.05)


def test_a_batch_with_no_small_divisor_is_still_halved():
    remedy = kinds(advised(lambda: accumulating(1009, 1)))["batch"]
    assert (remedy.title, remedy.changes_learning) == (
        "a batch of 505 in place of 1,009, accumulated 2 times",
        "slightly",
    )
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: accumulating(505, 2)), rel=0.05)


def test_a_gan_is_split_as_its_help_says():
    def program(parts):
        generator, critic = nn.Sequential(*(Block() for _ in range(4))), Block()
        for_generator, for_critic = (torch.optim.SGD(it.parameters()) for it in (generator, critic))
        for _ in range(2):
            noise = torch.randn(1200, 32)
            for part in noise.chunk(parts):
                fake = generator(part)
                critic(fake.detach()).mean().backward()
                if parts > 1:
                    del fake
            for_critic.step()
            for part in noise.chunk(parts):
                critic(generator(part) if parts > 1 else fake).mean().backward()
            for_generator.step()

    remedy = kinds(advised(lambda: program(1)))["batch"]
    assert "a `del` of any result whose graph got no backward pass" in remedy.setting
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: program(2)), rel=0.15)


def test_a_first_forward_pass_that_fails_is_told_as_it_was_then():
    with pytest.raises(RuntimeError), torchmemlint.watch(max_peak="1TB", quiet=True) as report:
        net = nn.Sequential(nn.Linear(32, 512), nn.Tanh(), nn.Linear(512, 1))
        loss = net(torch.randn(2000, 32)).sum()
        raise torch.OutOfMemoryError(f"CUDA out of memory after {loss.shape}.")
    assert sum(it.bytes for it in report.peak.modules) == pytest.approx(report.peak.bytes, rel=0.02)
    assert "accumulated 2 times" in kinds(report)["batch"].title


@pytest.mark.parametrize("has_cache", [False, True])
def test_only_a_cache_that_is_on_is_switched_off(has_cache):
    def program():
        members = {"__module__": "transformers.modeling_utils"}
        net = type("PreTrainedModel", (nn.Sequential,), members)(Block(), Block(), Block(), Block())
        net.config = SimpleNamespace(use_cache=True) if has_cache else SimpleNamespace()
        for _ in range(2):
            net(torch.randn(600, 32)).sum().backward()

    assert ("use_cache = False" in kinds(advised(program))["checkpointing"].setting) == has_cache


def attack_then_score(rows, scored=None):
    net = nn.Sequential(Block())
    for batch in DataLoader(torch.zeros(800, 4, 32), batch_size=rows):
        for _ in range(3):
            batch = batch.detach().requires_grad_()
            batch = batch + torch.autograd.grad(net(batch).sum(), batch)[0]
        with torch.no_grad():
            net(batch if scored is None else scored)


def test_a_call_without_a_graph_shrinks_with_the_batch_only_if_it_takes_it():
    for scored in (lambda: None, lambda: torch.zeros(400, 4, 32)):
        remedy = kinds(advised(lambda scored=scored: attack_then_score(400, scored())))["batch"]
        measured = peak_by_the_profiler(lambda scored=scored: attack_then_score(200, scored()))
        assert remedy.peak_bytes == pytest.approx(measured, rel=0.05)


def test_a_reference_model_shrinks_with_the_batch_that_it_shares():
    def program(parts):
        policy, reference = Block(), Block()
        optimizer = torch.optim.SGD(policy.parameters())

        def score(net, batch):
            return net(batch).mean()

        for _ in range(3):
            for _ in range(parts):
                good, bad = torch.zeros(2000 // parts, 32), torch.ones(2000 // parts, 32)
                margin = score(policy, good) - score(policy, bad)
                with torch.no_grad():
                    usual = score(reference, good) - score(reference, bad)
                (margin - usual).backward()
            optimizer.step()

    remedy = kinds(advised(lambda: program(1)))["batch"]
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: program(2)), rel=0.05)
    assert "in its turn" not in remedy.setting


def test_loading_a_validation_batch_is_no_part_of_training(monkeypatch):
    def program(rows):
        net = nn.Linear(4000, 2)
        samples = type("Samples", (), {"__getitem__": lambda *_: torch.ones(4000), "__len__": lambda _: 512})
        for _ in range(3):
            net(torch.ones(4, 4000)).sum().backward()
        with torch.no_grad():
            for batch in DataLoader(samples(), batch_size=rows, collate_fn=collate):
                net(batch).add(batch.exp().add(batch.sin()).sum())

    def collate(samples):
        batch = torch.stack(samples)
        # The watcher takes in what it has recorded, as its timer makes it do during a slow load.
        trackers[-1].catch_up()
        return batch

    # The real timer must not come in the middle of that.
    monkeypatch.setattr(timer, "_SECONDS", 60)
    trackers, start = [], PeakTracker.start
    monkeypatch.setattr(PeakTracker, "start", lambda self, fresh: (trackers.append(self), start(self, fresh)))
    remedy = kinds(advised(lambda: program(256)))["evaluation batch"]
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: program(128)), rel=0.05)


@pytest.mark.parametrize("unpacked", [0, 11_000_000])
def test_a_batch_whose_building_is_the_peak_is_built_in_parts(unpacked):
    def program(parts):
        torch.zeros(unpacked, dtype=torch.uint8)
        net, replay = nn.Linear(3000, 2), torch.zeros(500, 3000, dtype=torch.uint8)
        optimizer = torch.optim.SGD(net.parameters())
        for _ in range(4):
            for rows in torch.arange(400).chunk(parts):
                states = replay[rows] / 255
                net(states).mean().backward()
            optimizer.step()

    remedy = kinds(advised(lambda: program(1)))["batch"]
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: program(2)), rel=0.05)
    assert "build or load each part in its turn, at " in remedy.setting


def test_the_samples_that_a_loader_joins_shrink_with_its_batch():
    def program(rows):
        # A sample is as large as the weight.
        net = nn.Linear(4000, 1)
        samples = type("Samples", (), {"__getitem__": lambda *_: torch.ones(4000), "__len__": lambda _: 768})
        with torch.no_grad():
            for batch in DataLoader(samples(), batch_size=rows):
                net(batch)

    remedy = kinds(advised(lambda: program(256)))["evaluation batch"]
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: program(128)), rel=0.05)


@pytest.mark.slow
def test_a_peak_in_a_later_batch_may_be_where_the_first_batch_has_no_gradients_yet():
    def program(rows, parts):
        layers = nn.ModuleList(nn.Sequential(nn.Linear(400, 400), nn.Tanh()) for _ in range(8))
        optimizer = torch.optim.Adam(layers.parameters(), fused=True)
        for _ in range(2):
            for _ in range(parts):
                x = torch.randn(rows, 400)
                for layer in layers:
                    x = checkpoint(layer, x, use_reentrant=False)
                x.mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    remedy = kinds(advised(lambda: program(360, 2)))["batch"]
    assert remedy.peak_bytes == pytest.approx(peak_by_the_profiler(lambda: program(180, 4)), rel=0.03)
