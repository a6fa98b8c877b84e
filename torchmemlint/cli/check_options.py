"""The options of `torchmemlint check`."""

from __future__ import annotations

import argparse
import os

from torchmemlint.cli.report_files import SOURCE_SUFFIXES, report_file
from torchmemlint.cli.shared_options import parse_with_paths
from torchmemlint.settings import LEVELS
from torchmemlint.settings.finder import SettingsFinder

FORMATS = ("full", "concise", "json", "sarif", "github", "gitlab")
_LIST_OPTIONS = ("select", "extend_select", "ignore", "exclude", "extend_exclude")


def parse_options(argv: list[str]) -> argparse.Namespace:
    parser = _parser()
    options = parse_with_paths(parser, argv)
    options.stdin = "-" in options.paths or options.stdin_filename is not None
    if options.stdin and set(options.paths) - {"-"}:
        parser.error("standard input cannot be checked together with other paths")
    if options.statistics and options.output_format not in ("full", "concise", "json"):
        parser.error(f"--statistics has no {options.output_format} format")
    if options.diff and (options.statistics or options.output_format not in ("full", "concise")):
        parser.error("--diff prints a diff, so it takes neither --statistics nor another --output-format")
    if options.write_baseline is not None and (options.fix or options.diff or options.stdin):
        parser.error("--write-baseline does not go with --fix, --diff or standard input")
    target = options.write_baseline
    if target and (os.path.isdir(target) or target.lower().endswith(SOURCE_SUFFIXES)):
        parser.error(f"--write-baseline would overwrite {target!r}; put the paths to check before it")
    return options


def settings_finder(options: argparse.Namespace) -> SettingsFinder:
    overrides = {name: ",".join(given) for name in _LIST_OPTIONS if (given := getattr(options, name))}
    overrides |= {"baseline": options.baseline, "fail_on": options.fail_on, "suspects": options.suspects}
    return SettingsFinder(overrides, options.config, options.isolated)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "torchmemlint check",
        usage="%(prog)s [OPTION...] [PATH...|-]",
        description="Report memory leaks in PyTorch scripts and notebooks.",
        epilog="Exit status: 1 for findings, 2 for bad usage or a file that was not checked, else 0.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="files and folders (default: .), or - for stdin"
    )

    add = parser.add_argument_group("rules", "RULES are codes, prefixes or names, with commas.").add_argument
    add("--select", action="append", metavar="RULES", help="report only these, whatever the settings select")
    add("--extend-select", action="append", metavar="RULES", help="report these too")
    add("--ignore", action="append", metavar="RULES", help="do not report these")
    add("--suspects", action=argparse.BooleanOptionalAction, help="also report what lacks a fact or is small")

    add = parser.add_argument_group("files").add_argument
    add("--exclude", action="append", metavar="PATTERNS", help="skip these, in place of the settings' list")
    add("--extend-exclude", action="append", metavar="PATTERNS", help="skip these too")
    add("--force-exclude", action="store_true", help="skip excluded paths even when they are named")
    add("--stdin-filename", metavar="PATH", help="check standard input as if it were this file")

    add = parser.add_argument_group("output").add_argument
    add("--output-format", choices=FORMATS, default="full", help="default: full")
    add("-o", "--output-file", type=report_file, metavar="FILE", help="write the report here")
    add("--statistics", action="store_true", help="show only the count for each rule")
    add("--show-limits", action="store_true", help="name the calls and callers that were not followed")
    add("--fail-on", choices=LEVELS, help="the lowest level that gives exit status 1 (default: note)")
    add("--exit-zero", action="store_true", help="findings do not give exit status 1")

    add = parser.add_argument_group("fixes and baselines").add_argument
    add("--fix", action="store_true", help="apply the safe fixes")
    add("--diff", action="store_true", help="show the fixes and change nothing")
    add(
        "--unsafe-fixes",
        action="store_true",
        help="with --fix or --diff, include fixes that may change results",
    )
    add("--baseline", metavar="FILE", help="report only the findings that this file does not list")
    add("--write-baseline", nargs="?", const="", metavar="FILE", help="accept the present findings")

    group = parser.add_argument_group("settings and speed")
    add = group.add_mutually_exclusive_group().add_argument
    add("--config", metavar="FILE", help="use this settings file for all paths")
    add("--isolated", action="store_true", help="use no settings file")
    add = group.add_argument
    add("--no-cache", action="store_true", help="neither read nor write the cache")
    add(
        "-j", "--jobs", type=_count, metavar="N", help="number of processes (default: by cores and code size)"
    )
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)
