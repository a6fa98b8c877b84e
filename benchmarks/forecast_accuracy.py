"""Holds `forecast` to the GPU of this machine: each program runs on it, and then on its simulated twin.

The programs are those of tests/forecast/workloads.py and operations.py. Needs transformers and lightning.
"""

import argparse
import json
import re
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PROGRAMS = Path(__file__).parents[1] / "tests" / "forecast"
WORKLOADS = re.findall(r"@workload\n(?:@.*\n)?def (\w+)", (PROGRAMS / "workloads.py").read_text())
MIB = 2**20


def real_and_simulated(card, word, program, *arguments):
    """What each run prints after this word."""
    command = [sys.executable, PROGRAMS / program, *arguments]
    forecast = [sys.executable, "-m", "torchmemlint", "forecast", "--gpu", card, "--timeout", "600"]
    for prefix in ([], forecast):
        done = subprocess.run([*prefix, *command], capture_output=True, text=True)
        printed = re.findall(rf"^{word} (.*)", done.stdout + done.stderr, re.MULTILINE)
        if not printed:
            sys.exit(f"{program} {' '.join(arguments)} failed:\n{done.stderr}")
        yield list(map(json.loads, printed))


def workload(card, name):
    [real], [simulated] = real_and_simulated(card, "peaks", "workloads.py", name)
    allocated, reserved = (
        f"{a / MIB:7,.0f} MiB {b / a - 1:+7.1%}" for a, b in zip(real, simulated, strict=True)
    )
    return f"{name:<30}allocated {allocated}, reserved {reserved}"


def operations(card, seeds):
    """For each kind of operation, the most by which a forecast was too low and too high."""
    errors = defaultdict(list)
    for real, simulated in zip(
        *real_and_simulated(card, "measured", "operations.py", str(seeds)), strict=True
    ):
        _seed, kind, _described, *figures = real
        errors[kind] += (b - a for a, b in zip(figures, simulated[3:], strict=True))
    for kind, found in errors.items():
        yield f"{kind:<30}{min(found) / MIB:+9.1f} to {max(found) / MIB:+9.1f} MiB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", help="this machine's GPU, as `--gpu` names it")
    parser.add_argument("--workloads", nargs="*", default=WORKLOADS, choices=WORKLOADS, metavar="NAME")
    parser.add_argument("--seeds", type=int, default=500, help="how many single operations; 0 for none")
    parser.add_argument("--jobs", type=int, default=1, help="workloads at once; each takes up to 10 GB")
    options = parser.parse_args()
    with ThreadPoolExecutor(options.jobs) as pool:
        for line in pool.map(lambda name: workload(options.card, name), options.workloads):
            print(line, flush=True)
    for line in operations(options.card, options.seeds) if options.seeds else ():
        print(line)
