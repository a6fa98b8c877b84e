"""Compares the findings with the gate on and off, on real code into which leaks have been put."""

import argparse
import os
import re
import sys
from functools import cache
from pathlib import Path

from torchmemlint.findings import SourceError
from torchmemlint.rules.checker import Checker


def with_leaks(text):
    """Nothing is detached any more, and gradients are always on."""
    text = re.sub(r"\.(item|detach|numpy|tolist)\(\)", "", text)
    return re.sub(r"\b(\w+\.)?(no_grad|inference_mode)\(\)", "torch.enable_grad()", text)


class Files:
    def __init__(self, change):
        self.exists = cache(os.path.exists)
        self.read = cache(lambda path: change(Path(path).read_text("utf-8-sig", "replace")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--unchanged", action="store_true", help="check the code as it is")
    options = parser.parse_args()

    total = differences = 0
    for folder in options.folders:
        files = Files(str if options.unchanged else with_leaks)
        checkers = [Checker(files, gate=gate) for gate in (True, False)]
        for path in sorted(str(path) for path in folder.resolve().rglob("*.py") if path.is_file()):
            try:
                on, off = (set(checker.check(path, files.read(path)).findings) for checker in checkers)
            except SourceError:
                continue
            total += len(off)
            differences += len(on ^ off)
            for finding in on ^ off:
                state = "on" if finding in on else "off"
                print(f"{path}:{finding.span.line}: {finding.code} with the gate {state}")
    print(f"{total} findings with the gate off, {differences} differences")
    return bool(differences)


if __name__ == "__main__":
    sys.exit(main())
