"""Times flake8 with and without the plugin.

The two runs share one core at the same time, so that a machine whose speed varies slows both alike.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measuring import flake8_command, measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="each is run by itself")
    options = parser.parse_args()
    if not hasattr(os, "sched_setaffinity"):
        sys.exit("this needs Linux; ratios.py times the two runs one after the other")
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    rows = []
    print(f"{'CPU s':40}{'flake8':>8}{'plugin':>8}{'added':>8}")
    for folder in options.folders:
        with ThreadPoolExecutor() as pool:
            runs = [pool.submit(measure, flake8_command(["."], each), folder, (0,)) for each in (False, True)]
        rows.append([run.result()[0].cpu for run in runs])
        show(folder.resolve().name, *rows[-1])
    show("all", *map(sum, zip(*rows, strict=True)))


def show(name, without, with_plugin):
    print(f"{name[:39]:40}{without:8.1f}{with_plugin:8.1f}{with_plugin / without - 1:8.0%}", flush=True)


if __name__ == "__main__":
    main()
