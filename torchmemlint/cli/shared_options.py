"""What the command lines of `check` and `confirm` have in common."""

from __future__ import annotations

import argparse


def parse_with_paths(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    """Paths may stand among the options, and everything after `--` is one."""
    # `parse_intermixed_args` mishandles `--` before Python 3.13.
    split = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_intermixed_args(argv[:split])
    options.paths += argv[split + 1 :]
    return options
