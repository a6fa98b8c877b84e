"""What the command lines that run a program have in common."""

from __future__ import annotations

import argparse
import re

from torchmemlint.cli.report_files import report_file
from torchmemlint.runtime.gpu.cards import CARDS, MOST_CONTEXT, USUAL_CAPABILITY, Card
from torchmemlint.settings.sizes import parse_size


def parse_with_command(parser: argparse.ArgumentParser, argv: list[str], example: str) -> argparse.Namespace:
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND...", help="such as: python train.py"
    )
    arguments = parser.parse_args(argv)
    arguments.command = arguments.command[arguments.command[:1] == ["--"] :]
    if not arguments.command:
        parser.error(f"give the command to run: {example}")
    return arguments


def add_limits(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("questions")
    group.add_argument("--max-growth", type=size, metavar="SIZE", help="allowed a step (default: 1kB)")
    group.add_argument("--max-peak", type=size, metavar="SIZE", help="allowed for the tensors on one device")
    return group


def add_outputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("output").add_argument
    add("--output-format", choices=("full", "json"), default="full", help="default: full")
    add(
        "--output-file",
        type=report_file,
        metavar="FILE",
        help="write the report here, not to standard output",
    )
    add("--details", action="store_true", help="show the peak and its remedies in full, even if it fits")
    add("--html", type=report_file, metavar="FILE", help="also write a page with charts and the code")


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def card(text: str) -> Card:
    """`RTX 4090` and `A100-40GB` will do."""
    spelled = {name.replace("-", ""): card for name, card in CARDS.items()}
    if known := spelled.get(re.sub(r"[ _-]|gb$", "", text.lower())):
        return known
    try:
        capacity = parse_size(text)
    except ValueError:
        capacity = 0
    if capacity <= MOST_CONTEXT:
        names = ", ".join(sorted(CARDS))
        raise argparse.ArgumentTypeError(f"expected a size such as 24GiB, or one of {names}; not {text!r}")
    return Card(f"a GPU of {text}", capacity, USUAL_CAPABILITY)
