"""The files that are open in the editor, and which of them need checking."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from pygls.uris import to_fs_path

from torchmemlint.engine.linter import Linter
from torchmemlint.engine.results import Analysis, FileError
from torchmemlint.findings import Finding
from torchmemlint.settings import SettingsError
from torchmemlint.settings.finder import SettingsFinder
from torchmemlint.source.cells import Cells
from torchmemlint.source.discovery import is_excluded, is_installed
from torchmemlint.source.script import Script


@dataclass
class Buffer:
    """A text document: a script, or one cell."""

    uri: str
    text: str
    version: int


@dataclass
class OpenFile:
    path: str
    # By cell number; a script has the one key None.
    buffers: dict[int | None, Buffer]
    analysis: Analysis = field(default_factory=Analysis)
    findings: tuple[Finding, ...] = ()


class Session:
    def __init__(self, root: str) -> None:
        self.linter = Linter(SettingsFinder())
        self.open_files: dict[str, OpenFile] = {}
        # The paths that need checking, most urgent first.
        self.outdated: list[str] = []
        self._root = root

    def path_of(self, uri: str) -> str:
        """A document that is no file gets a made-up path in the workspace."""
        path = to_fs_path(uri)
        return os.path.normpath(
            path or os.path.join(self._root, f"<{uri.encode(errors='replace').hex()[-160:]}>")
        )

    def put(self, path: str, buffers: dict[int | None, Buffer]) -> None:
        self.open_files.setdefault(path, OpenFile(path, buffers)).buffers = buffers
        cells = {number: buffer.text for number, buffer in buffers.items() if number is not None}
        self.linter.files.buffers[path] = Script(buffers[None].text) if None in buffers else Cells(cells)
        self._outdate([path, *self._dependants(path)])

    def close(self, path: str) -> None:
        self.open_files.pop(path, None)
        self.linter.files.buffers.pop(path, None)
        self._outdate(self._dependants(path))

    def outdate_all(self) -> None:
        self._outdate(list(self.open_files))

    def check(self, file: OpenFile) -> None:
        self.outdated = [path for path in self.outdated if path != file.path]
        linter = self.linter
        # Not every client tells us of changes on disk.
        linter.refresh(SettingsFinder())
        try:
            skipped = is_installed(file.path) or is_excluded(file.path, linter.finder)
            file.analysis = Analysis() if skipped else linter.analyse(file.path)
            file.findings = linter.select(file.path, file.analysis).findings
        except SettingsError as error:
            file.analysis, file.findings = Analysis(error=FileError(file.path, str(error))), ()

    def _dependants(self, path: str) -> list[str]:
        return [file.path for file in self.open_files.values() if file.analysis.depends_on(path)]

    def _outdate(self, paths: list[str]) -> None:
        self.outdated = [path for path in dict.fromkeys([*paths, *self.outdated]) if path in self.open_files]
