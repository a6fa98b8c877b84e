"""Verdicts, doubts and refusals, from the command."""

import re
import sys
import textwrap
from types import SimpleNamespace

import pytest
from forecast.running import forecast

from torchmemlint.cli import main
from torchmemlint.measure.forecast.programs import Outcome
from torchmemlint.measure.forecast.results import Doubt, Forecast
from torchmemlint.measure.forecast.varying import vary
from torchmemlint.measure.watch.collector import Collector
from torchmemlint.report.recognition import is_report

pytestmark = pytest.mark.gpu
MIB = 2**20
START = "import sys, torch\nmodel = torch.nn.Linear(1024, 1024).cuda()\n"


def write(folder, source, start=START):
    (folder / "train.py").write_text(start + textwrap.dedent(source))
    return "train.py"


FRAMEWORKS = """
    import accelerate, lightning, transformers
    from torch.optim import AdamW

    # Two steps of GPT-2 at batch 4 by 128, for which a T4's peak is published.
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config()).cuda()
    optimizer, ids = AdamW(gpt2.parameters()), torch.randint(30000, (4, 128), device="cuda")
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            output = gpt2(ids, labels=ids)
        output.loss.backward()
        optimizer.step()
        del output
    print("published", torch.cuda.max_memory_allocated())
    del gpt2, optimizer

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 1)
        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).mean())
            return loss
        def configure_optimizers(self):
            return AdamW(self.parameters())
    saver = lightning.pytorch.callbacks.ModelCheckpoint(monitor="loss")
    trainer = lightning.Trainer(max_epochs=2, precision="16-mixed", callbacks=saver,
                                strategy="ddp")
    trainer.fit(Task(), torch.utils.data.DataLoader(torch.ones(8, 8), batch_size=4))

    # Its longest batch comes only in evaluation.
    rows = lambda length: [{"input_ids": torch.arange(length), "labels": torch.arange(length)}] * 16
    small = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1))
    arguments = transformers.TrainingArguments("out", max_steps=2, eval_strategy="epoch", save_strategy="no")
    transformers.Trainer(small, arguments, None, rows(8), rows(1024)).train()
"""


@pytest.mark.slow
def test_frameworks_run_and_a_published_peak_is_met(tmp_path):
    outcome = forecast(tmp_path, write(tmp_path, FRAMEWORKS, "import torch\n"), gpu="T4")
    assert outcome.report["program_status"] == 0, outcome.printed
    assert int(re.search(r"published (\d+)", outcome.printed)[1]) == pytest.approx(2580 * MIB, rel=0.02)
    logits = 8 * 1024 * 50257 * 4
    assert (outcome.verdict, outcome.allocated_bytes > 2 * logits) == ("fits", True), outcome.doubts


@pytest.mark.slow
def test_a_plan_leaves_room_for_a_doubt_and_an_optimizers_step_is_none(tmp_path):
    source = """
        optimizer = torch.optim.Adafactor(model.parameters())
        model(torch.ones(1, 1024, device="cuda")).sum().backward()
        optimizer.step()
        with torch.no_grad():
            print(int(model(torch.ones(int(sys.argv[1]), 1024, device="cuda")).argmax()))
    """
    script, batch = write(tmp_path, source), 2**21
    before = forecast(tmp_path, script, str(batch), gpu="t4")
    assert [doubt["at"]["line"] for doubt in before.doubts if doubt["most_bytes"]] == [8]
    (remedy,) = before.report["advice"]["plan"]["remedies"]
    smaller = re.search(r"batch of ([\d,]+)", remedy["title"])[1].replace(",", "")
    assert forecast(tmp_path, script, smaller, gpu="t4").verdict == "fits"


@pytest.mark.slow
def test_a_plan_leaves_room_for_a_segment_that_stays_pinned(tmp_path):
    source = """
        torch.empty(3_500_000_000, dtype=torch.uint8, device="cuda")
        pin = torch.empty(2**25, dtype=torch.uint8, device="cuda")
        with torch.no_grad():
            model(torch.ones(int(sys.argv[1]), 1024, device="cuda"))
    """
    script = write(tmp_path, source)
    before = forecast(tmp_path, script, "1500000", gpu="t4")
    assert (before.verdict, [it for it in before.doubts if it["most_bytes"]]) == ("unsure", [])
    (remedy,) = before.report["advice"]["plan"]["remedies"]
    smaller = re.search(r"batch of ([\d,]+)", remedy["title"])[1].replace(",", "")
    assert forecast(tmp_path, script, smaller, gpu="t4").verdict == "fits"


def test_a_temporary_with_no_graph_has_its_shape(tmp_path):
    source = """
        with torch.no_grad():
            for _ in range(3):
                model(torch.ones(64, 1024, device="cuda"))[:, None].repeat(1, 300, 1).double().sum()
    """
    tensors = forecast(tmp_path, write(tmp_path, source)).report["peak"]["tensors"]
    shapes = [(it["dtype"], it["shape"], it["is_inferred"]) for it in tensors[:2]]
    assert shapes == [("float64", [64, 300, 1024], False), ("float32", [64, 300, 1024], False)]


DOUBTS = """
    scores = model(torch.randn(4096, 1024).cuda())
    loss, best, right = scores.mean(), float("inf"), 0
    print(loss, f"{loss.item():.3f}", float(loss.detach()))
    right += (scores.argmax(1) == 0).sum().item()
    print(right / 4096)
    assert not torch.isnan(scores).any() and loss < 0.1
    for _ in range(2):
        if loss.item() < best:  # harmless
            best = loss.item()
            torch.ones(9).cuda()
    if loss > 9:  # harmless
        print("diverged")
    if loss.item() > 9:  # unbounded
        torch.empty(10**12, device="cuda")
    value = loss.item()
    if (scores == float("inf")).any() or value == -float("inf") or value != value:
        torch.empty(10**12, device="cuda")
    chosen = scores[scores > 1]  # smaller
    rows = (scores[:, 0] > 1).sum()
    scores[: rows.item()]  # unbounded
    torch.zeros(rows)  # unbounded
    scores[rows]
    share = 0.0
    share += (scores[:, 0] > 1).sum().item()
    classes = set(scores.argmax(1).tolist())
    torch.empty(len(classes), device="cuda")  # unbounded
    products = scores.cumprod(1)  # harmless
    totals = scores.prod(1)  # harmless
    (products.sum() + totals.sum()).backward()
"""


@pytest.mark.slow
def test_doubts_are_where_made_up_values_decide_and_nowhere_else(tmp_path):
    outcome = forecast(tmp_path, write(tmp_path, DOUBTS))
    lines = enumerate((tmp_path / "train.py").read_text().split("\n"), 1)
    expected = {number: line.partition("  # ")[2] for number, line in lines if "  # " in line}

    def kind(doubt):
        return (
            "unbounded"
            if doubt["most_bytes"] is None
            else "smaller"
            if doubt["could_be_less"]
            else "harmless"
        )

    assert {doubt["at"]["line"]: kind(doubt) for doubt in outcome.doubts} == expected
    assert (outcome.status, outcome.verdict) == (3, "unsure")


LEAKING = """
    kept = []
    for _ in range(10**9):
        kept.append(model(torch.ones(int(sys.argv[1]), 1024, device="cuda")))
    evaluate(model)
"""


def test_it_names_a_leak_and_what_it_did_not_reach(tmp_path):
    outcome = forecast(tmp_path, "--steps=30", "--html=page.html", write(tmp_path, LEAKING), 256)
    [leak] = outcome.report["leaks"]
    assert (leak["holder"], leak["device_bytes_per_step"]) == ("kept", pytest.approx(2 * MIB, rel=0.01))
    assert outcome.not_reached == ["train.py:5: the rest of the loop", "train.py:7: evaluate(model)"]
    assert (outcome.status, outcome.verdict, outcome.report["device"]) == (1, "unsure", "a simulated a100-40")
    assert "Unsure whether it fits on a100-40" in (tmp_path / "page.html").read_text()


# The simulator keeps the values of tensors as small as those in the buffer on the host.
BUFFERING = """
    from collections import deque
    replay = deque(maxlen=100)
    for _ in range(30):
        replay.append(torch.ones(60_000).cuda())
        model(torch.ones(9000, 1024, device="cuda")).tanh().sum().backward()
"""


def test_a_librarys_workspace_is_no_gradient_and_the_simulators_memory_no_leak(tmp_path):
    report = forecast(tmp_path, write(tmp_path, BUFFERING)).report
    assert report["peak"]["parts"]["gradients"] == report["peak"]["parts"]["parameters"] == 1025 * 1024 * 4
    assert report["judged"] and not report["leaks"] and not report["unexplained"]


def test_a_first_step_that_fails_is_not_taken_for_inference(tmp_path):
    source = "out = model(torch.ones(9000, 1024).cuda()).tanh()\n1 / 0"
    peak = forecast(tmp_path, write(tmp_path, source)).report["peak"]
    assert (peak["phase"], peak["unused_graph_bytes"]) == ("training", 0)


def test_a_program_that_does_not_fit_runs_on_and_says_by_how_much(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    script = write(tmp_path, "model(torch.ones(10**7, 1024, device='cuda'))")
    assert main(["forecast", "--gpu", "24GiB", "--python", sys.executable, "python", script]) == 1
    report = capfd.readouterr().out
    assert report.startswith("Does not fit on a GPU of 24GiB: 81.9 GB of its 25.8 GB") and is_report(
        report.encode()
    )


def test_a_program_that_recovers_from_running_out_is_not_said_not_to_fit(tmp_path):
    source = "try:\n    torch.empty(10**11, device='cuda')\nexcept torch.OutOfMemoryError:\n    pass"
    outcome = forecast(tmp_path, write(tmp_path, source + "\nsys.exit(4)"))
    assert (outcome.verdict, [doubt["at"]["line"] for doubt in outcome.doubts]) == ("unsure", [4])
    assert re.search(r"failed with status 4\n.* made-up values .* train.py:4", outcome.printed)


def test_what_cannot_be_simulated_is_refused_even_if_the_program_catches_that(tmp_path):
    outcome = forecast(
        tmp_path, write(tmp_path, "try:\n    torch.cuda.CUDAGraph()\nexcept Exception:\n    pass")
    )
    assert (outcome.status, outcome.report) == (2, None)
    assert "cannot simulate CUDA graphs (train.py:4)" in outcome.printed


@pytest.mark.parametrize(("limit", "status"), [(99, 1), (120, 3), (150, 0)])
def test_a_peak_is_within_its_limit_only_with_room_for_each_doubt(monkeypatch, limit, status):
    results = Collector().results("2.13", "exit", 0)
    doubts = (Doubt(None, "a workspace", 50),)
    outcome = Outcome(results, Forecast("t4", 10**9, 100, 100, 100, 200, "fits", doubts, ()))
    monkeypatch.setattr("torchmemlint.cli.forecast.forecast_program", lambda *_: outcome)
    assert main(["forecast", "--gpu", "t4", "--max-peak", str(limit), "python", "train.py"]) == status


@pytest.mark.slow
def test_vary_fills_in_the_placeholder(tmp_path):
    script = write(tmp_path, "torch.empty(int(sys.argv[1]) * 6 * 10**9, dtype=torch.uint8, device='cuda')")
    outcome = forecast(tmp_path, "--vary=size=2..3", script, "{size}", gpu="t4")
    assert (outcome.status, outcome.varied["value"], len(outcome.varied["tried"])) == (0, 2, 2)


@pytest.mark.parametrize(
    ("need", "most_runs"),
    [(lambda value: 900 + 37 * value, 5), (lambda value: value**2 // 9, 9), (lambda value: 10**6, 12)],
    ids=["linear", "square", "never"],
)
def test_vary_finds_the_largest_in_few_runs(need, most_runs):
    def run(value):
        figures = 20_000, need(value), 0, 0, need(value)
        return Outcome(
            SimpleNamespace(program_status=0, ending="exit"), Forecast("", *figures, "fits", (), ())
        )

    varied = vary("batch", range(1, 1025), run).forecast.varied
    assert varied.value == max((value for value in range(1, 1025) if need(value) <= 20_000), default=None)
    assert len(varied.tried) <= most_runs


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["python"], "--gpu"),
        (["--gpu", "h9000", "python"], "rtx4090"),
        (["--gpu", "t4"], "give the command"),
        (["--gpu", "t4", "--vary", "batch=9..1", "python", "{batch}"], "rising range"),
        (["--gpu", "t4", "--vary", "batch=1..9", "python"], "needs {batch}"),
    ],
)
def test_wrong_usage(capfd, arguments, complaint):
    with pytest.raises(SystemExit) as stopped:
        main(["forecast", *arguments])
    assert stopped.value.code == 2 and complaint in capfd.readouterr().err


UNET = """
    from functools import partial
    from torch import nn
    from torch.utils.checkpoint import checkpoint

    class Block(nn.Sequential):
        def __init__(self, inputs, size):
            convolutions = (nn.Conv3d(it, size, 3, padding=1) for it in (inputs, size))
            norm = partial(nn.InstanceNorm3d, size, affine=True)
            super().__init__(*(it for layer in convolutions for it in (layer, norm(), nn.LeakyReLU())))

    down = nn.ModuleList([Block(1, 32), Block(32, 64), Block(64, 128), Block(128, 256)])
    up = nn.ModuleList([Block(384, 128), Block(192, 64), Block(96, 32)])
    net = nn.ModuleList([down, up, nn.Conv3d(32, 4, 1)]).cuda()
    for block in (*down, *up) if "checkpointing" in sys.argv else ():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def predict(x):
        skips = []
        for block in down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool3d(skips[-1], 2)
        x = down[-1](x)
        for block in up:
            x = block(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
        return net[2](x)

    for _ in range(3):
        with torch.autocast("cuda", enabled="mixed precision" in sys.argv):
            labels = torch.zeros(1, 192, 192, 192, dtype=torch.long, device="cuda")
            loss = nn.functional.cross_entropy(predict(labels[None].float()), labels)
        loss.backward()
"""


@pytest.mark.slow
def test_a_set_leaves_room_for_the_fragments_of_the_changed_program(tmp_path):
    plan = forecast(tmp_path, write(tmp_path, UNET), gpu="t4").report["advice"]["plan"]
    assert (
        forecast(tmp_path, "train.py", *(it["kind"] for it in plan["remedies"]), gpu="t4").verdict == "fits"
    )
