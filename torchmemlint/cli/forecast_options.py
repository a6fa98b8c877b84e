"""The options of `torchmemlint forecast`."""

from __future__ import annotations

import argparse
import re
from typing import NamedTuple

from torchmemlint.cli.run_options import add_limits, add_outputs, card, count, parse_with_command

_SECONDS = 150


class Placeholder(NamedTuple):
    name: str
    values: range

    @property
    def mark(self) -> str:
        return f"{{{self.name}}}"


def parse_options(argv: list[str]) -> argparse.Namespace:
    parser = _parser()
    arguments = parse_with_command(parser, argv, "torchmemlint forecast --gpu rtx4090 python train.py")
    if arguments.vary and not any(arguments.vary.mark in word for word in arguments.command):
        parser.error(f"--vary needs {arguments.vary.mark} in the command, where the value is to go")
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "torchmemlint forecast",
        usage="%(prog)s --gpu NAME [OPTION...] COMMAND...",
        description="Run a program on a simulated GPU, and tell whether it fits and whether it leaks.",
        epilog="Exit status: 1 if it does not fit or leaks, 3 if that is unsure, 2 for wrong usage or a "
        "program that failed or cannot be simulated, else 0.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("the run").add_argument
    add(
        "--gpu",
        type=card,
        required=True,
        metavar="NAME",
        help="such as t4, rtx4090 or h100; or a size, as 24GiB",
    )
    add("--vary", type=_placeholder, metavar="NAME=A..B", help="find the largest value of {NAME} that fits")
    add("--timeout", type=count, default=_SECONDS, metavar="SECONDS", help=f"for a run (default: {_SECONDS})")
    add("--steps", type=count, metavar="N", help="stop the program after N steps")
    add("--allow-network", action="store_true", help="let the program download weights and data")
    add("--python", metavar="PATH", help="run the command with this Python")
    add_limits(parser)
    add_outputs(parser)
    return parser


def _placeholder(text: str) -> Placeholder:
    match = re.fullmatch(r"([\w-]+)=([0-9]+)\.\.([0-9]+)", text)
    if not match or int(match[2]) > int(match[3]):
        raise argparse.ArgumentTypeError(f"expected a name and a rising range, as batch=1..64, not {text!r}")
    return Placeholder(match[1], range(int(match[2]), int(match[3]) + 1))
