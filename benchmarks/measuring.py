"""Runs a command and measures it. Needs a Unix."""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

CHECK = [sys.executable, "-m", "torchmemlint", "check", "--isolated", "--output-format", "json"]
# flake8 has no option that keeps an installed plugin from running.
FLAKE8 = """
import sys
from flake8.main.cli import main
from flake8.plugins import finder
find, left_out = finder.find_plugins, sys.argv[1]
finder.find_plugins = lambda *args: [plugin for plugin in find(*args) if plugin.package != left_out]
sys.exit(main(["--isolated", "--jobs=1", "--exit-zero", *sys.argv[2:]]))
"""

# An installed package has its bytecode, so an editable one must be allowed it too.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@dataclass(frozen=True)
class Cost:
    wall: float = 0.0
    # Of the process and the children that it waited for.
    cpu: float = 0.0
    # Of the largest of those processes.
    peak_mb: float = 0.0

    def __add__(self, other):
        return Cost(self.wall + other.wall, self.cpu + other.cpu, max(self.peak_mb, other.peak_mb))


def flake8_command(paths, with_plugin):
    return [sys.executable, "-c", FLAKE8, "" if with_plugin else "torchmemlint", *paths]


def measure(command, folder, statuses=(0, 1), **environment):
    """The cost and the output. A status outside `statuses` ends the benchmark, as its time means nothing."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, stdout=output, stderr=errors, env=os.environ | environment
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode not in statuses:
            sys.exit(f"exit status {process.returncode} in {folder}:\n{errors.read().decode()[-2000:]}")
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Cost(wall, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6), output.read()
