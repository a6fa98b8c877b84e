"""The simulated GPU, against what programs expect of a real one and against real computation."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from forecast.running import forecast

pytestmark = pytest.mark.gpu
HERE = Path(__file__).parent
FEATURES = re.findall(r"^def ([a-z]\w+)", (HERE / "features.py").read_text(), re.MULTILINE)


def test_what_cuda_programs_do(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        environment = {"PORT_OF_ANOTHER": str(server.getsockname()[1]), "GLOO_SOCKET_IFNAME": "lo"}
        printed = forecast(tmp_path, HERE / "features.py", gpu="h100", environment=environment).printed
    assert dict(re.findall(r"^(\w+_\w+): (.*)", printed, re.MULTILINE)) == dict.fromkeys(FEATURES, "fine"), (
        printed
    )
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("home", ["lib/python3/site-packages/torch", ".", "elsewhere"])
def test_headers_are_found_as_a_wheel_or_conda_installs_them(tmp_path, monkeypatch, home):
    from torchmemlint.runtime.gpu import headers

    package = tmp_path / "lib/python3/site-packages/torch"
    package.mkdir(parents=True)
    (tmp_path / home / "include/ATen").mkdir(parents=True)
    (tmp_path / home / "include/ATen/ATen.h").write_text("#pragma once")
    monkeypatch.setattr(headers.torch, "__file__", str(package / "__init__.py"))
    assert headers.has_headers() == (home != "elsewhere")


@pytest.mark.slow
def test_live_bytes_agree_with_real_computation(tmp_path):
    def series(printed):
        return json.loads(re.search("^alive (.*)", printed, re.MULTILINE)[1])

    program, count = HERE / "generated_models.py", os.environ.get("TORCHMEMLINT_MODEL_SEEDS", "6")
    real = series(
        subprocess.run([sys.executable, program, "cpu", count], capture_output=True, text=True).stdout
    )
    simulated = series(forecast(tmp_path, program, "cuda", count).printed)
    assert len(real) == int(count)
    assert simulated == [pytest.approx(sizes, rel=0.01) for sizes in real]
