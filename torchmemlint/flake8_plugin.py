"""The flake8 plugin. It reports what `torchmemlint check` reports, under the same settings."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from torchmemlint import __version__

if TYPE_CHECKING:
    import ast
    from argparse import Namespace

    from torchmemlint.engine.linter import Linter


class Plugin:
    name = "torchmemlint"
    version = __version__

    # Shared by the files of one run, so that an imported module is analysed once.
    # There is one for each set of rules that flake8 ignores.
    _linters: ClassVar[dict[tuple[str, ...], Linter]] = {}
    _guides: ClassVar[Any] = None

    def __init__(self, tree: ast.Module, lines: list[str], filename: str, options: Namespace) -> None:
        self._tree = tree
        self._text = "".join(lines)
        self._filename = filename
        self._options = options

    @classmethod
    def add_options(cls, parser: Any) -> None:
        help_text = "torchmemlint: also report what lacks one fact, or is small"
        parser.add_option("--suspects", action="store_true", parse_from_config=True, help=help_text)

    @classmethod
    def parse_options(cls, options: Namespace) -> None:
        """Starts a run. An editor may do many in one process."""
        cls._linters, cls._guides = {}, None

    def run(self) -> Iterator[tuple[int, int, str, type[Plugin]]]:
        from torchmemlint.engine.analyser import internal_error
        from torchmemlint.settings import SettingsError

        # An exception would make flake8 discard the findings of every file.
        try:
            problems = self._problems()
        except SettingsError as error:
            problems = [(1, 1, f"TML000 {error}")]
        except Exception as error:
            problems = [(1, 1, f"TML000 {internal_error(error)}")]
        for line, column, text in problems:
            # It loads rich, which most runs can do without.
            from torchmemlint.report.terminal import printable

            yield line, column - 1, printable(text), Plugin

    def _problems(self) -> list[tuple[int, int, str]]:
        from torchmemlint.engine.linter import Linter
        from torchmemlint.project.garbage import collect_garbage_rarely
        from torchmemlint.settings import absolute_path
        from torchmemlint.settings.finder import SettingsFinder
        from torchmemlint.source.discovery import is_excluded
        from torchmemlint.source.script import Script

        if (ignored := self._ignored()) not in Plugin._linters:
            overrides = {"suspects": self._options.suspects or None, "ignore": list(ignored)}
            Plugin._linters[ignored] = Linter(SettingsFinder(overrides))
            collect_garbage_rarely()
        linter = Plugin._linters[ignored]
        path = absolute_path(self._filename)
        if is_excluded(path, linter.finder):
            return []
        script = Script(self._text)
        tree = self._tree if script.text == self._text else None
        with linter.files.holding(path, script):
            analysis = linter.analyse(path, tree=tree, noqa=not self._options.disable_noqa)
            findings = linter.select(path, analysis).findings
        remarks = (analysis.error,) if analysis.error else analysis.unfinished
        problems = [(each.span, f"TML000 {each.message}") for each in remarks]
        problems += [(each.span, f"{each.code} {each.message}") for each in findings]
        return [(span.line, span.column, text) for span, text in problems]

    def _ignored(self) -> tuple[str, ...]:
        """A finding that flake8 will drop must not stand for one that it would show."""
        from flake8.style_guide import Decision, StyleGuideManager  # type: ignore[import-untyped]

        from torchmemlint.registry import RULES

        Plugin._guides = Plugin._guides or StyleGuideManager(self._options, formatter=None)
        guide = Plugin._guides.style_guide_for(self._filename)
        return tuple(code for code in RULES if guide.should_report_error(code) is Decision.Ignored)
