"""`watch` on a real GPU, against the allocator's own figures in an unwatched run."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from gpu.presence import needs_a_gpu

pytestmark = [pytest.mark.gpu, needs_a_gpu]
PROGRAM, BATCH, MIB = Path(__file__).with_name("situations.py"), 8192, 2**20
KEEPING_LINE = next(at for at, line in enumerate(PROGRAM.read_text().split("\n"), 1) if "# keeps" in line)
SITUATIONS = [
    *("plain", "in_a_thread", "on_a_side_stream", "with_pinning_workers", "checkpointed", "compiled"),
    *(
        "compiled_to_graphs",
        "captured",
        "distributed",
        "resetting_the_peak",
        "with_its_own_history",
        "profiled",
    ),
]
ALLOCATORS = ["expandable_segments:True", "backend:cudaMallocAsync", "roundup_power2_divisions:2"]
CASES = [*((it, "") for it in SITUATIONS), *(("plain", it) for it in ALLOCATORS)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*command):
    return subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)


def ending(printed):
    assert "\nended " in printed, printed
    return json.loads(re.search("^ended (.*)", printed, re.MULTILINE)[1])


def watch(situation, *options, batch=BATCH):
    command = "watch", "--output-format=json", *options, sys.executable, PROGRAM, situation, batch
    done = run("-m", "torchmemlint", *command)
    return done, json.loads(done.stdout)


@pytest.mark.parametrize(("situation", "allocator"), CASES)
def test_a_sound_run_is_unchanged_and_has_its_peak(situation, allocator, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    unwatched = ending(run(PROGRAM, situation, BATCH).stdout)
    done, report = watch(situation)
    assert ending(done.stderr) == unwatched
    assert (done.returncode, report["judged"], report["has_faults"]) == (0, True, False), report["notes"]
    peak = report["peak"]
    assert (peak["device"], peak["method"], peak["bytes"]) == ("cuda:0", "traced", unwatched["peak"])


@pytest.mark.parametrize(("situation", "allocator"), CASES)
def test_a_leak_is_named_and_sized(situation, allocator, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", allocator)
    monkeypatch.setenv("LEAKS", "1")
    done, report = watch(situation)
    [leak] = report["leaks"]
    assert (done.returncode, leak["holder"], report["unexplained"]) == (1, "kept", [])
    assert leak["device_bytes_per_step"] == pytest.approx(4 * MIB, rel=0.01)
    assert leak["kept_at"]["line"] == KEEPING_LINE


def test_the_parts_of_the_peak():
    parts, weights = watch("plain")[1]["peak"]["parts"], 4 * (2 * 1024 * 4096 + 4096 + 1024)
    assert (parts["parameters"], parts["optimizer"]) == pytest.approx((weights, 2 * weights), rel=0.001)


@pytest.mark.parametrize("batch", [1024, BATCH])
def test_the_batch_that_is_said_to_fit_does_and_nearly_fills_the_limit(batch):
    largest = watch("plain", "--fit=3GB", batch=batch)[1]["fit"]["largest_batch"]
    assert 0.9 * 3e9 < ending(run(PROGRAM, "plain", largest).stdout)["peak"] <= 3e9


def test_a_trial_can_use_the_gpu_and_leaves_no_file():
    done, report = watch("saving", "--steps=12")
    assert (done.returncode, report["steps"], report["device"]) == (0, 12, "cuda:0"), done.stderr
    assert ([Path(it["path"]).name for it in report["dropped_writes"]], os.listdir()) == (["last.pt"], [])


def test_running_out_is_explained():
    done, report = watch("running_out")
    assert (done.returncode, report["peak"]["device"]) == (1, "cuda:0")
    assert "CUDA out of memory" in report["out_of_memory"]["message"]


def test_what_holds_memory_now():
    source = "import torch, torchmemlint\nx = torch.ones(2**24, device='cuda')\n"
    source += "print([(it.bytes, it.device) for it in torchmemlint.memory().holdings])"
    assert run("-c", source).stdout.strip() == str([(64 * MIB, "cuda:0")])
