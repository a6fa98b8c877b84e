"""`torchmemlint confirm`."""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

from torchmemlint.cli.confirm_options import DEFAULT_STEPS, PROGRAM_SECONDS, SNIPPET_SECONDS, parse_options
from torchmemlint.cli.streams import USAGE_ERROR, complain, emit
from torchmemlint.engine.linter import Linter
from torchmemlint.engine.results import FileError
from torchmemlint.engine.run import Run
from torchmemlint.findings import SourceError
from torchmemlint.measure.confirm.neighbours import Neighbours
from torchmemlint.measure.confirm.options import Options
from torchmemlint.measure.confirm.programs import confirm_program
from torchmemlint.measure.confirm.results import Confirmation
from torchmemlint.measure.confirm.snippets import confirm_snippets
from torchmemlint.measure.confirm.targets import Target, finding_target, line_target
from torchmemlint.measure.processes import LaunchError
from torchmemlint.report.check.concise import complaint
from torchmemlint.report.measure import confirm_json, confirm_text
from torchmemlint.report.progress import ProgressBar
from torchmemlint.report.terminal import as_lines
from torchmemlint.settings.finder import SettingsFinder
from torchmemlint.source.discovery import discover
from torchmemlint.source.disk import relative_path


def main(argv: list[str]) -> int:
    arguments = parse_options(argv)
    try:
        targets, errors, hidden = _targets(arguments)
        emit(as_lines(complaint(error, "error") for error in errors), sys.stderr)
        confirmation = replace(_confirm(targets, arguments), errors=tuple(errors), hidden=hidden)
    except LaunchError as error:
        complain(str(error))
        return USAGE_ERROR
    if arguments.output_format == "json":
        emit(confirm_json.render(confirmation), sys.stdout)
    else:
        is_full = arguments.output_format == "full"
        emit(confirm_text.render(confirmation, is_full, sys.stdout.encoding), sys.stdout)
    if confirmation.failed:
        complain(f"the program {confirmation.ending}")
    if arguments.html:
        from torchmemlint.report.measure import confirm_html

        arguments.html.save(confirm_html.render(confirmation).encode())
    if confirmation.interrupted:
        raise KeyboardInterrupt
    return USAGE_ERROR if errors or confirmation.failed else int(bool(confirmation.confirmed))


def _confirm(targets: list[Target], arguments: argparse.Namespace) -> Confirmation:
    with closing(ProgressBar(sys.stderr, delay=0)) as bar:
        options = Options(
            arguments.steps or DEFAULT_STEPS,
            arguments.steps is not None,
            arguments.timeout or (PROGRAM_SECONDS if arguments.run else SNIPPET_SECONDS),
            arguments.grace,
            arguments.device,
            arguments.gpu,
            arguments.python,
            arguments.keep_writes,
            partial(complain, level="warning"),
            lambda doing, done, total: bar.update(done, total, doing),
        )
        if arguments.run:
            confirmation = confirm_program(targets, arguments.run, options)
        else:
            confirmation = confirm_snippets(targets, options)
    if arguments.gpu and confirmation.device not in (None, "cpu"):
        return replace(confirmation, device=arguments.gpu.simulated_name)
    return confirmation


def _targets(arguments: argparse.Namespace) -> tuple[list[Target], list[FileError], int]:
    """Also the errors, and the number of findings that a baseline hides."""
    overrides: dict[str, object] = {
        name: ",".join(given) for name in ("select", "ignore") if (given := getattr(arguments, name))
    }
    overrides["suspects"] = arguments.suspects
    linter = Linter(SettingsFinder(overrides, arguments.config, arguments.isolated))
    neighbours = Neighbours(linter.files)
    targets: list[Target] = []
    errors: list[FileError] = []
    hidden = 0
    if arguments.paths or not arguments.at:
        scripts = [word for word in arguments.run or () if word.endswith(".py") and os.path.isfile(word)]
        paths = discover(arguments.paths or [".", *scripts[:1]], linter.finder)
        if not paths:
            complain(
                "no file was checked: the paths hold no .py or .ipynb file that is not excluded", "warning"
            )
        outcome = Run(linter, paths, jobs=None).outcome()
        report, hidden = outcome.report, outcome.accepted
        errors += report.errors
        for finding in report.findings:
            limit = linter.finder.for_file(os.path.abspath(finding.path)).max_layer_bytes
            targets.append(finding_target(len(targets), finding, neighbours, limit))
    for path, cell, line, code in dict.fromkeys(arguments.at):
        try:
            findings = linter.all_findings(os.path.abspath(path))
            targets.append(line_target(len(targets), path, cell, line, code, neighbours, findings))
        except SourceError as error:
            errors.append(FileError(relative_path(os.path.abspath(path)), error.message, line, cell=cell))
    return targets, errors, hidden
