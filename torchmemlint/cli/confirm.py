"""`torchmemlint confirm`."""

from __future__ import annotations

import argparse
import math
import os
import re
import sys
from contextlib import closing
from dataclasses import replace

from torchmemlint.cli.streams import USAGE_ERROR, complain, emit
from torchmemlint.confirm.processes import Options
from torchmemlint.confirm.programs import confirm_program
from torchmemlint.confirm.results import Confirmation, ConfirmError
from torchmemlint.confirm.snippets import confirm_snippets
from torchmemlint.confirm.targets import Target, finding_target, line_target
from torchmemlint.engine.linter import Linter
from torchmemlint.engine.results import FileError
from torchmemlint.engine.run import Run
from torchmemlint.findings import SourceError
from torchmemlint.report import confirm_json, confirm_text
from torchmemlint.report.concise import complaint
from torchmemlint.report.confirm_progress import StatusLine
from torchmemlint.report.terminal import Painter
from torchmemlint.settings import SettingsFinder
from torchmemlint.source.discovery import discover
from torchmemlint.source.disk import relative_path, write_atomically

_DEFAULT_STEPS = 40
_FEWEST_STEPS = 8
_SNIPPET_SECONDS, _PROGRAM_SECONDS = 60, 600
_PLACE = re.compile(r"(.+?)(?::cell ?([0-9]+))?:([0-9]+)(?::[0-9]+)?")

_Place = tuple[str, int | None, int]


def main(argv: list[str]) -> int:
    arguments = _parse(argv)
    try:
        targets, errors = _targets(arguments)
        emit(
            "".join(complaint(error, "error", Painter.for_stream(sys.stderr)) for error in errors), sys.stderr
        )
        confirmation = replace(_confirm(targets, arguments), errors=tuple(errors))
    except ConfirmError as error:
        complain(str(error))
        return USAGE_ERROR
    if arguments.output_format == "json":
        emit(confirm_json.render(confirmation), sys.stdout)
    else:
        paint = Painter.for_stream(sys.stdout)
        emit(
            confirm_text.render(confirmation, paint, arguments.output_format == "full", sys.stdout.encoding),
            sys.stdout,
        )
    if confirmation.failed:
        complain(f"the program {confirmation.ending}")
    if arguments.html:
        from torchmemlint.report import confirm_html

        os.makedirs(os.path.dirname(arguments.html) or ".", exist_ok=True)
        write_atomically(os.path.realpath(arguments.html), confirm_html.render(confirmation).encode())
    return USAGE_ERROR if errors or confirmation.failed else int(bool(confirmation.confirmed))


def _confirm(targets: list[Target], arguments: argparse.Namespace) -> Confirmation:
    with closing(StatusLine(sys.stderr)) as status:
        options = Options(
            arguments.steps or _DEFAULT_STEPS,
            arguments.steps is not None,
            arguments.timeout or (_PROGRAM_SECONDS if arguments.run else _SNIPPET_SECONDS),
            arguments.device,
            arguments.python,
            status.update,
        )
        return (
            confirm_program(targets, arguments.run, options)
            if arguments.run
            else confirm_snippets(targets, options)
        )


def _targets(arguments: argparse.Namespace) -> tuple[list[Target], list[FileError]]:
    overrides = {
        name: ",".join(given) for name in ("select", "ignore") if (given := getattr(arguments, name))
    }
    linter = Linter(SettingsFinder(overrides, arguments.config, arguments.isolated))
    targets: list[Target] = []
    errors: list[FileError] = []
    if arguments.paths or not arguments.at:
        scripts = [word for word in arguments.run or () if word.endswith(".py") and os.path.isfile(word)]
        paths = discover(arguments.paths or [".", *scripts[:1]], linter.finder)
        if not paths:
            complain(
                "no file was checked: the paths hold no .py or .ipynb file that is not excluded", "warning"
            )
        report = Run(linter, paths, jobs=None).outcome().report
        errors += report.errors
        for finding in report.findings:
            path = os.path.abspath(finding.path)
            limit = linter.finder.for_file(path).max_layer_bytes
            targets.append(finding_target(len(targets), finding, linter.files.document(path), limit))
    for path, cell, line in dict.fromkeys(arguments.at):
        try:
            targets.append(
                line_target(len(targets), path, cell, line, linter.files.document(os.path.abspath(path)))
            )
        except SourceError as error:
            errors.append(FileError(relative_path(os.path.abspath(path)), error.message, line, cell=cell))
    return targets, errors


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = _parser()
    split = argv.index("--run") if "--run" in argv else len(argv)
    own = argv[:split]
    # `parse_intermixed_args` mishandles `--` before Python 3.13.
    end = own.index("--") if "--" in own else len(own)
    arguments = parser.parse_intermixed_args(own[:end])
    arguments.paths += own[end + 1 :]
    if split < len(argv) or arguments.run:
        arguments.run = argv[split + 1 + (argv[split + 1 : split + 2] == ["--"]) :]
        if not arguments.run or arguments.run[0].startswith("-"):
            parser.error("--run comes last, followed by the command: --run python train.py")
    if arguments.html and (
        os.path.isdir(arguments.html) or arguments.html.lower().endswith((".py", ".ipynb"))
    ):
        parser.error(f"--html would overwrite {arguments.html!r}; give it a file such as report.html")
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
        help="this line, flagged or not",
    )
    add("--select", action="append", metavar="RULES", help="only the findings of these rules")
    add("--ignore", action="append", metavar="RULES", help="not the findings of these rules")

    add = parser.add_argument_group("the experiment").add_argument
    add("--run", metavar="COMMAND...", help="watch this program; all that follows is its command line")
    add("--device", type=_device, default="auto", help="auto (the default), cpu, cuda or cuda:N")
    add("--steps", type=_steps, metavar="N", help=f"steps to measure (default: {_DEFAULT_STEPS})")
    limits = f"{_SNIPPET_SECONDS} for each snippet, {_PROGRAM_SECONDS} for a program"
    add("--timeout", type=_seconds, metavar="SECONDS", help=f"default: {limits}")
    add("--python", metavar="PATH", help="the Python that has torch (default: this one, or the command's)")

    add = parser.add_argument_group("output").add_argument
    add("--output-format", choices=("full", "concise", "json"), default="full", help="default: full")
    add("--html", metavar="FILE", help="also write a page with the code and its memory curves")

    add = parser.add_argument_group("settings").add_mutually_exclusive_group().add_argument
    add("--config", metavar="FILE", help="use this settings file for all paths")
    add("--isolated", action="store_true", help="use no settings file")
    return parser


def _place(text: str) -> _Place:
    match = _PLACE.fullmatch(text)
    if not match or not int(match[3]):
        raise argparse.ArgumentTypeError(
            f"expected FILE:LINE, or FILE:cellN:LINE for a notebook, not {text!r}"
        )
    return match[1], int(match[2]) if match[2] else None, int(match[3])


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
