"""Apply every fix to generated programs, the unsafe ones too."""

import subprocess
import sys
import tempfile
from pathlib import Path

from oracle.programs import generate


def mended(seeds):
    """Of those seeds' programs, the ones that a fix changes."""
    programs = {seed: generate(seed) for seed in seeds}
    command = [sys.executable, "-m", "torchmemlint", "check", "--isolated", "--no-cache", "--fix"]
    with tempfile.TemporaryDirectory() as folder:
        for seed, program in programs.items():
            program.write(Path(folder, str(seed)))
        done = subprocess.run([*command, "--unsafe-fixes", "."], cwd=folder, capture_output=True, text=True)
        if done.returncode not in (0, 1):
            raise RuntimeError(f"the linter failed: {done.stderr}")
        for seed, program in programs.items():
            files = {name: Path(folder, str(seed), name).read_text() for name in program.files}
            if files != program.files:
                yield seed, program._replace(files=files)
