"""The CUDA paths, against what the allocator itself counts.

They run on the simulated GPU, and on a real one if there is one.
"""

import json

import pytest
from confirm.harness import (
    CASES,
    CONFIRMING,
    LIFETIME,
    ON_A_GPU,
    confirm,
    expectations,
    project_of_cases,
    run_all,
    write,
)
from gpu.presence import needs_a_gpu

from torchmemlint.cli import main
from torchmemlint.runtime.gpu.cards import CARDS

pytestmark = pytest.mark.gpu
REAL = pytest.param("real", marks=needs_a_gpu)

# Device bytes per step of the cases at their full sizes, from `torch.cuda.memory_allocated()` at each step
# (one H100, torch 2.11). They are shapes times bytes, so they hold on other GPUs; cuDNN's workspaces do not.
ALLOCATED = {
    "cat_with_graph.py": 2_359_611,
    "hook_keeps_outputs.py": 262_144,
    "list_of_losses.py": 512,
    "list_of_outputs.py": 592_384,
    "outputs_pile_up_on_device.py": 1_048_576,
    "queue_buffer.py": 2560,
    "replay_buffer.py": 279_040,
    "running_buffer.py": 2560,
    "slot_in_preallocated.py": 589_824,
    "total_after_backward.py": 0,
    "total_of_side_metric.py": 328_192,
    "total_without_backward.py": 593_408,
}
# What was shrunk in a case, apart from the width of its layers.
FULL_SIZES = {
    "replay_buffer.py": ("128", "4096"),
    "outputs_pile_up_on_device.py": ("1024, 256", "1024, 1024"),
}
WITH_TWINS = [*ON_A_GPU, *(name.replace(".py", "_ok.py") for name in ON_A_GPU)]
# The simulated GPU does its work at once, so this program makes it slow.
QUEUEING = """
    import time
    import torch
    model, table, queued = torch.nn.Linear(256, 256).cuda(), torch.randn(2000, 256), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    synchronize = torch.cuda.synchronize
    torch.cuda.synchronize = lambda device=None: time.sleep(queued.pop() if queued else 0)
    for _ in range(6):
        loss = model(table.cuda()).tanh().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        queued.append(0.1)
    torch.cuda.synchronize = synchronize
"""
# The simulated GPU becomes the one that the program chooses, and any other is empty.
ON_THE_SECOND = """
    import torch
    torch.cuda.set_device(1)
    model, outputs = torch.nn.Linear(256, 256).to("cuda:1"), []
    for _ in range(20):
        outputs.append(model(torch.randn(64, 256, device="cuda:1")).tanh().sum())
"""
only_simulated = pytest.mark.parametrize("gpu", ["simulated"], indirect=True)


@pytest.fixture(scope="module", params=["simulated", REAL])
def gpu(request):
    """The options that choose it."""
    return ["--gpu", "h100"] if request.param == "simulated" else ["--device", "cuda:0"]


@pytest.fixture(scope="module")
def programs(gpu, tmp_path_factory):
    folder = project_of_cases(tmp_path_factory.mktemp("full_size"))
    for name in ALLOCATED:
        text = (CASES / name).read_text().replace("96", "1024")
        (folder / name).write_text(text.replace(*FULL_SIZES[name]) if name in FULL_SIZES else text)
    staged = {"queueing.py": QUEUEING, "second.py": ON_THE_SECOND} if "--gpu" in gpu else {}
    write(folder, staged)
    paths = [*ALLOCATED, *WITH_TWINS, *staged]
    return confirm(folder, *paths, "--suspects", *gpu, *run_all(paths), device="auto")


def close_to(expected):
    return pytest.approx(expected, rel=0.05, abs=1000)


def test_a_report_says_whether_it_was_simulated(programs, gpu):
    assert programs.report["device"] == ("a simulated h100" if "--gpu" in gpu else "cuda:0")


@pytest.mark.parametrize(("name", "expected"), ALLOCATED.items())
def test_device_bytes_agree_with_the_allocator(programs, name, expected):
    result = programs.result(name)
    assert result["verdict"] == "grows"
    assert result["process"]["device_bytes_per_step"] == close_to(expected)
    assert result["device_bytes_per_step"] + result["payload"]["device_bytes_per_step"] == close_to(expected)
    assert (result["steps_until_full"] is not None) == (result["device_bytes_per_step"] > 0)


@pytest.mark.parametrize(("path", "line", "code"), [it for it in expectations(LIFETIME) if it[0] in ON_A_GPU])
def test_what_is_left_on_the_device_is_confirmed(programs, path, line, code):
    result = programs.result(path, line, code=code)
    assert result["verdict"] in CONFIRMING, result["reason"]


def test_the_programs_and_their_twins_run_to_their_ends(programs):
    assert (programs.status, programs.report["program"]["ending"]) == (1, "ran to its end"), programs.stderr
    assert not any(f"{name} " in programs.stderr for name in WITH_TWINS)


@only_simulated
def test_waiting_for_queued_work_is_part_of_the_step(programs):
    assert programs.result("queueing.py", code="TML201")["process"]["seconds_per_step"] >= 0.099


@only_simulated
def test_a_program_on_the_second_gpu_is_read_there(programs):
    result, per_step = programs.result("second.py", code="TML102"), 2 * 64 * 256 * 4
    assert result["process"]["device_bytes_per_step"] == pytest.approx(per_step, rel=0.01)
    assert result["steps_until_full"] == pytest.approx(CARDS["h100"].capacity / per_step, rel=0.02)


def test_snippets_pass_over_each_gpu_that_is_nearly_full(tmp_path, monkeypatch, capsys):
    write(tmp_path, {"second.py": ON_THE_SECOND})
    monkeypatch.chdir(tmp_path)
    # A launcher with two ranks has two simulated GPUs, and the option would refuse any as small as these.
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("torchmemlint.cli.run_options.MOST_CONTEXT", 0)
    assert main(["confirm", "--isolated", "--gpu", "600MB", "--output-format", "json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["notes"] == [f"cuda:{it} could not be used: it is nearly full." for it in (0, 1)]
    assert report["device"] == "cpu"


# The last case of each rule. All of them run on the CPU.
ONE_OF_EACH = list({code: (path, line, code) for path, line, code in expectations()}.values())


@pytest.fixture(scope="module")
def snippets(gpu, tmp_path_factory):
    folder, paths = project_of_cases(tmp_path_factory.mktemp("gpu")), {path for path, *_ in ONE_OF_EACH}
    return confirm(folder, *sorted(paths), "--suspects", "--steps", 10, *gpu, device="auto")


@pytest.mark.parametrize(("path", "line", "code"), ONE_OF_EACH)
def test_snippets_on_a_gpu(snippets, gpu, path, line, code):
    result = snippets.result(path, line, code=code)
    assert result["steps_until_full"] is None
    if code in ("TML201", "TML203"):
        # Whether the time matters depends on the machine.
        assert result["verdict"] in (["inconclusive"] if "--gpu" in gpu else ["time", "none"])
        assert not result["device_bytes_per_step"]
    elif code == "TML301" and "--gpu" in gpu:
        # How fast the history fills depends on values.
        assert result["verdict"] in ("peak", "inconclusive")
    else:
        assert result["verdict"] in CONFIRMING, result["reason"]
