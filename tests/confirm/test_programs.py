"""`--run`: the program runs as it would, and each line gets its own figures."""

import json
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
from confirm.harness import ENVIRONMENT, at, confirm, is_gone, wait_until, write

ENDLESS = """
    import atexit, signal
    import torch
    from steps import evaluate, score, warmed, keep, settled

    def save(*_):
        open("checkpoint", "w").write("overwritten")

    atexit.register(save)
    signal.signal(signal.SIGTERM, save)
    signal.signal(signal.SIGINT, save)
    model, teacher = torch.nn.Linear(64, 64), torch.nn.Linear(64, 64)
    getattr(teacher, "_".join(["requires", "grad", ""]))(False)
    total, late, later, targets, unseen = 0, 0, 0, [], []
    try:
        for step in range(1, 10**9):
            x = torch.randn(32, 64)
            loss = model(x).sum()
            loss.backward()
            total += loss
            targets.append(teacher(x))
            score(model, x)
            unseen.append(bytearray(200_000))
            late += loss if step > 100 else 0
            later += warmed(loss)
            keep(0.0)
            calm = settled(loss, step)
            print("step", step)
        evaluate(model, [])
        keep(loss)
    finally:
        save()
"""
STEPS = """
    import torch
    spreads = []

    def score(model, x):
        spreads.append(model(x).tanh().std())

    def evaluate(model, loader):
        total = 0
        for x in loader:
            total += model(x)

    def warmed(value):
        return value if len(spreads) > 100 else 0

    def keep(value, values=[]):
        values.append(value)

    def settled(value, step):
        return value.detach() if step > 3 else None
"""


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endless")
    write(folder, {"train.py": ENDLESS, "steps.py": STEPS, "checkpoint": "precious"})
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    lines = at(
        [("steps.py", 5), ("steps.py", 10), ("steps.py", 16), *(("train.py", it) for it in (23, 24, 26))]
    )
    outcome = confirm(
        folder, "train.py", *lines, "--keep-writes", "--steps", 30, "--run", sys.executable, "train.py"
    )
    return SimpleNamespace(outcome=outcome, folder=folder, before=before)


def test_it_stops_after_the_steps_and_no_handler_saves(endless):
    assert endless.outcome.status == 1
    assert endless.outcome.stderr.splitlines()[-1] == "step 30"
    # A flagged module leaves no instrumented bytecode either.
    assert {path.name: path.read_bytes() for path in endless.folder.iterdir()} == endless.before


def test_each_line_gets_its_own_growth(endless):
    total, spreads = endless.outcome.result("train.py", 19), endless.outcome.result("steps.py", 5)
    activations = 2 * 32 * 64 * 4
    assert (total["verdict"], spreads["verdict"]) == ("grows", "grows")
    assert total["host_bytes_per_step"] < activations < spreads["host_bytes_per_step"] < 2 * activations


def test_a_model_frozen_out_of_sight_refutes_the_finding(endless):
    result = endless.outcome.result("train.py", 20)
    assert (result["code"], result["verdict"], result["host_bytes_per_step"]) == ("TML102", "none", 0)
    assert result["payload"]["host_bytes_per_step"] == 32 * 64 * 4


@pytest.mark.parametrize(("line", "cause"), [(23, "`step > 100`"), (24, "`len(spreads) > 100` at steps.py")])
def test_a_line_is_not_refuted_during_its_warm_up(endless, line, cause):
    result = endless.outcome.result("train.py", line, code=None)
    assert (result["verdict"], cause in result["reason"]) == ("inconclusive", True)


def test_a_line_is_refuted_once_its_warm_up_in_another_file_is_over(endless):
    result = endless.outcome.result("train.py", 26, code=None)
    assert result["verdict"] == "none", result["reason"]


def test_a_line_is_not_refuted_before_each_of_its_callers_has_run(endless):
    result = endless.outcome.result("steps.py", 16, code=None)
    assert (result["verdict"], "the call at train.py:29" in result["reason"]) == ("inconclusive", True)


def test_a_line_that_never_ran_is_inconclusive(endless):
    result = endless.outcome.result("steps.py", 10)
    assert (result["verdict"], result["host_bytes_per_step"]) == ("inconclusive", None)


@pytest.mark.skipif(sys.platform != "linux", reason="needs an exact count of the heap")
def test_growth_that_no_finding_explains_is_told_apart(endless):
    (growth,) = endless.outcome.report["unexplained"]
    assert growth["host_bytes_per_step"] == pytest.approx(200_000, rel=0.1)
    assert [(it["holder"], it["kept_at"]["line"]) for it in growth["holders"]] == [("unseen", 22)]


def test_holders_are_named_with_no_finding_and_no_optimizer(tmp_path):
    service = """
        import torch
        model, answers = torch.nn.Linear(64, 512).requires_grad_(False), {}
        for request in range(30):
            answers[request] = model(torch.randn(32, 64)).numpy().tobytes()
    """
    write(tmp_path, {"serve.py": service})
    outcome = confirm(tmp_path, "serve.py", "--run", sys.executable, "serve.py")
    (growth,) = outcome.report["unexplained"]
    assert (outcome.status, growth["host_bytes_per_step"]) == (0, pytest.approx(65_536, rel=0.02))
    assert [(it["holder"], it["kept_at"]["line"]) for it in growth["holders"]] == [("answers", 4)]


def test_graphs_that_wait_for_the_same_backward_pass_are_not_told_apart(tmp_path):
    windows = """
        import torch
        cell, h, total = torch.nn.GRUCell(16, 64), torch.zeros(8, 64), 0
        for t, x in enumerate(torch.randn(400, 8, 16), 1):
            h = cell(x, h)
            total = total + h.mean()
            if t % 64 == 0:
                total.backward()
                h, total = h.detach(), 0
    """
    write(tmp_path, {"a.py": windows})
    outcome = confirm(tmp_path, "--at", "a.py:5", "--run", sys.executable, "a.py")
    assert "has yet to run" in outcome.result("a.py", 5, code=None)["reason"]
    assert not outcome.report["unexplained"]


SELF_AWARE = """
    \"\"\"The docstring.\"\"\"
    import json, sys, weakref
    import torch

    def step(x):
        \"\"\"One step.\"\"\"
        latest["out"] = model(x).tanh()
        return sys._getframe().f_lineno

    torch.manual_seed(0)
    model, latest, alive = torch.nn.Linear(4, 4), {}, []
    for _ in range(10):
        line = step(torch.randn(2, 4))
        latest["out"].sum().backward()
        alive.append(weakref.ref(latest["out"]))
    print(json.dumps([
        [__name__, __doc__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path],
        [line, step.__doc__, sum(ref() is not None for ref in alive)],
        [model.weight.grad.tolist(), torch.rand(1).item()],
    ]))
    sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize(("start", "status"), [(["pkg/__main__.py"], 0), (["-m", "pkg"], 3)])
def test_the_program_sees_no_difference(tmp_path, start, status):
    write(tmp_path, {"pkg/__init__.py": "", "pkg/__main__.py": SELF_AWARE})
    arguments = [*start, str(status), "--steps"]
    alone = subprocess.Popen(
        [sys.executable, *arguments], cwd=tmp_path, stdout=subprocess.PIPE, env=ENVIRONMENT
    )
    outcome = confirm(
        tmp_path, "--python", sys.executable, "--at", "pkg/__main__.py:7", "--run", "python", *arguments
    )
    (printed,) = (line for line in outcome.stderr.splitlines() if line.startswith("[["))
    assert json.loads(printed) == json.loads(alone.communicate()[0])
    assert outcome.result("pkg/__main__.py")["verdict"] == "none"
    assert (outcome.status, "failed with status 3" in outcome.stderr) == (2 if status else 0, bool(status))


DISTRIBUTED = """
    import os
    import torch
    from torch import distributed

    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    open(f"{os.getpid()}.pid", "w").close()
    model = torch.nn.Linear(4, 4).requires_grad_(rank == 0)
    outputs = []
    try:
        while True:
            outputs.append(model(torch.ones(4)))
            distributed.barrier()
    finally:
        open("checkpoint", "w").close()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
@pytest.mark.slow
def test_torchrun_gives_a_result_for_each_rank(tmp_path):
    write(tmp_path, {"train.py": DISTRIBUTED})
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = [
        "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
        "train.py",
    ]
    options = ["--keep-writes", "--python", sys.executable, "--at", "train.py:12", "--steps", 10]
    outcome = confirm(tmp_path, *options, "--run", *launch, environment={"GLOO_SOCKET_IFNAME": "lo"})
    assert [(it["rank"], it["verdict"]) for it in outcome.report["results"]] == [(0, "grows"), (1, "none")]
    assert len(list(tmp_path.glob("*.pid"))) == 2
    wait_until(lambda: is_gone(tmp_path))
    assert not (tmp_path / "checkpoint").exists()


def test_the_environment_keeps_its_own_sitecustomize(tmp_path):
    write(
        tmp_path,
        {
            "site/sitecustomize.py": "MINE = True",
            "a.py": "import sitecustomize\nprint(sitecustomize.MINE)\nif 0: x = 1",
        },
    )
    environment = {"PYTHONPATH": str(tmp_path / "site")}
    outcome = confirm(tmp_path, "--at", "a.py:3", "--run", sys.executable, "a.py", environment=environment)
    assert (outcome.status, outcome.stderr) == (0, "True\n")


def test_the_device_option_outranks_the_script(tmp_path):
    choosing = """
        import os
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        print(os.environ["CUDA_VISIBLE_DEVICES"])
    """
    write(tmp_path, {"a.py": choosing})
    machine = {"CUDA_VISIBLE_DEVICES": "2,3"}
    outcome = confirm(tmp_path, "--run", sys.executable, "a.py", device="cuda:1", environment=machine)
    assert outcome.stderr == "3\n"
    assert outcome.report["notes"] == ["--device cuda:1 overruled the program's CUDA_VISIBLE_DEVICES=0."]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["no-such-program"], "cannot run `no-such-program`"),
        ([sys.executable, "-I", "a.py"], "no -I, -E or -S"),
    ],
)
def test_a_command_that_cannot_be_watched_is_an_error(tmp_path, command, message):
    write(tmp_path, {"a.py": "kept = []"})
    outcome = confirm(tmp_path, "--at", "a.py:1", "--run", *command)
    assert (outcome.status, outcome.stdout) == (2, "")
    assert message in outcome.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs an exact count of the heap")
def test_a_line_that_keeps_memory_out_of_its_holder_is_not_refuted(tmp_path):
    program = """
        import ctypes, torch
        model, kept, libc = torch.nn.Linear(4, 4), [], ctypes.CDLL(None)
        for _ in range(100):
            model(torch.ones(4)).sum().backward()
            nothing = kept.append(torch.ones(90_000))
            address = libc.malloc(1_000_000)
    """
    write(tmp_path, {"a.py": program})
    outcome = confirm(tmp_path, "--at", "a.py:5", "--at", "a.py:6", "--run", sys.executable, "a.py")
    for line, phrase in ((5, "`kept` grows"), (6, "no line explains that")):
        result = outcome.result("a.py", line)
        assert (result["verdict"], phrase in result["reason"]) == ("inconclusive", True), result
