"""The options of `torchmemlint confirm`."""

from __future__ import annotations

import argparse
import math
import re

from torchmemlint.cli.report_files import report_file
from torchmemlint.cli.run_options import card
from torchmemlint.cli.shared_options import parse_with_paths
from torchmemlint.measure.trial import GRACE_SECONDS
from torchmemlint.registry import RULES

DEFAULT_STEPS = 40
SNIPPET_SECONDS, PROGRAM_SECONDS = 60, 600
_FEWEST_STEPS = 8
_PLACE = re.compile(r"(.+?)(?::cell ?([0-9]+))?:([0-9]+)(?::[0-9]+)?(?::(TML[0-9]+))?")

Place = tuple[str, int | None, int, str | None]


def parse_options(argv: list[str]) -> argparse.Namespace:
    parser = _parser()
    split = argv.index("--run") if "--run" in argv else len(argv)
    arguments = parse_with_paths(parser, argv[:split])
    if split < len(argv) or arguments.run:
        arguments.run = argv[split + 1 + (argv[split + 1 : split + 2] == ["--"]) :]
        if not arguments.run or arguments.run[0].startswith("-"):
            parser.error("--run comes last, followed by the command: --run python train.py")
    if arguments.gpu and (arguments.device != "auto" or arguments.keep_writes):
        parser.error("--gpu makes its numbers up, so it goes with neither --device nor --keep-writes")
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "torchmemlint confirm",
        usage="%(prog)s [OPTION...] [PATH...] [--run COMMAND...]",
        description="Run the flagged code, as snippets or in the real program, and measure its memory.",
        epilog="Exit status: 1 if a finding is confirmed, 2 for bad input or a failed program, else 0.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("what to confirm").add_argument
    add("paths", nargs="*", metavar="PATH", help="the findings in these files and folders (default: .)")
    add(
        "--at",
        action="append",
        default=[],
        type=_place,
        metavar="FILE:LINE",
        help="this line, flagged or not; FILE:LINE:CODE tries only what that rule claims",
    )
    add("--select", action="append", metavar="RULES", help="only the findings of these rules")
    add("--ignore", action="append", metavar="RULES", help="not the findings of these rules")
    add("--suspects", action="store_true", default=None, help="the suspects too")

    add = parser.add_argument_group("the experiment").add_argument
    add("--run", metavar="COMMAND...", help="watch this program; all that follows is its command line")
    add("--gpu", type=card, metavar="NAME", help="measure on this simulated GPU, such as t4 or h100")
    add("--device", type=_device, default="auto", help="auto (the default), cpu, cuda or cuda:N")
    add("--steps", type=_steps, metavar="N", help=f"steps to measure (default: {DEFAULT_STEPS})")
    limits = f"{SNIPPET_SECONDS} for each snippet, {PROGRAM_SECONDS} for a program"
    add("--timeout", type=_seconds, metavar="SECONDS", help=f"default: {limits}")
    add(
        "--grace",
        type=_seconds,
        default=GRACE_SECONDS,
        metavar="SECONDS",
        help=f"how long a program that is to stop may take to end its step (default: {GRACE_SECONDS})",
    )
    add("--keep-writes", action="store_true", help="with --run: let the program change your files")
    add("--python", metavar="PATH", help="the Python that has torch (default: this one, or the command's)")

    add = parser.add_argument_group("output").add_argument
    add("--output-format", choices=("full", "concise", "json"), default="full", help="default: full")
    add(
        "--html",
        type=report_file,
        metavar="FILE",
        help="also write a page with the code and its memory curves",
    )

    add = parser.add_argument_group("settings").add_mutually_exclusive_group().add_argument
    add("--config", metavar="FILE", help="use this settings file for all paths")
    add("--isolated", action="store_true", help="use no settings file")
    return parser


def _place(text: str) -> Place:
    match = _PLACE.fullmatch(text)
    if not match or not int(match[3]):
        raise argparse.ArgumentTypeError(
            f"expected FILE:LINE, or FILE:cellN:LINE for a notebook, not {text!r}"
        )
    if match[4] and match[4] not in RULES:
        raise argparse.ArgumentTypeError(f"there is no rule {match[4]}")
    return match[1], int(match[2]) if match[2] else None, int(match[3]), match[4]


def _device(text: str) -> str:
    if not re.fullmatch("auto|cpu|cuda(:[0-9]+)?", text):
        raise argparse.ArgumentTypeError(f"expected auto, cpu, cuda or cuda:N, not {text!r}")
    return text


def _steps(text: str) -> int:
    if not text.isdecimal() or int(text) < _FEWEST_STEPS:
        raise argparse.ArgumentTypeError(f"a trend needs a whole number from {_FEWEST_STEPS}, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")
    return seconds
