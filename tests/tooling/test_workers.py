import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
from tooling.programs import BROKEN, FAULTS, IMPORTER, LEAKY, LEAKY_NOTEBOOK, LIVE_HELPER

COMMAND = ("check", "--no-cache", "--output-format", "json")
METHODS = multiprocessing.get_all_start_methods()


def starting_by(method):
    return f"import multiprocessing\nmultiprocessing.set_start_method({method!r})\n"


@pytest.mark.parametrize("method", METHODS)
def test_workers_give_the_same_output(project, method):
    for index, text in enumerate([LEAKY, IMPORTER, BROKEN] * 3):
        project.write(f"script{index}.py", text)
    project.write("helper.py", LIVE_HELPER)
    project.write("a.ipynb", LEAKY_NOTEBOOK)
    alone = project.main(*COMMAND, "--jobs", "1")
    assert len(alone.json["findings"]) == 7
    assert (
        project.execute("torchmemlint", *COMMAND, "--jobs", "3", **project.patched(starting_by(method)))
        == alone
    )


@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(METHODS)))
def test_a_failure_loses_only_its_own_file(project, method):
    for name in ("a", "b_dies", "c", "d_dies", "e_raises", "f"):
        project.write(f"{name}.py", LEAKY)
    environment = project.patched(starting_by(method) + FAULTS)
    result = project.execute("python", "-m", "torchmemlint", *COMMAND, "--jobs", "2", **environment)
    assert result.status == 2
    assert [finding["path"] for finding in result.json["findings"]] == ["a.py", "c.py", "f.py"]
    died, _, raised = result.err.splitlines()
    assert died.startswith("b_dies.py: error: the process checking this file died (signal 9)")
    assert raised.startswith("e_raises.py: error: internal error (KeyError at ")
    assert "please report it" in raised


def test_an_internal_error_is_not_cached(project):
    project.write("raises.py", LEAKY)
    assert project.execute("torchmemlint", "check", **project.patched(FAULTS)).status == 2
    assert project.findings() == ["raises.py:13:5 TML101"]


def test_the_work_is_done_in_place_when_no_process_can_start(project, monkeypatch):
    def refuse(self):
        raise BlockingIOError(11, "Resource temporarily unavailable")

    monkeypatch.setattr(multiprocessing.Process, "start", refuse)
    project.write("a.py", LEAKY)
    project.write("b.py", LEAKY)
    assert project.findings("--jobs", "2") == ["a.py:13:5 TML101", "b.py:13:5 TML101"]


def test_an_interrupt_is_quiet_and_leaves_no_process(project):
    project.write("a_hangs.py", LEAKY)
    project.write("b_hangs.py", LEAKY)
    # A shell starts background jobs with the signal ignored.
    patch = FAULTS + "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    with subprocess.Popen(
        [sys.executable, "-m", "torchmemlint", *COMMAND, "--jobs", "2"],
        env=os.environ | project.patched(patch),
        stderr=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        started = [process.stderr.readline(), process.stderr.readline()]
        os.killpg(process.pid, signal.SIGINT)
        # Standard error ends only when the workers, which share it, are gone too.
        _, rest = process.communicate(timeout=120)
    assert (started, rest, process.returncode) == ([b"started\n"] * 2, b"", 130)
