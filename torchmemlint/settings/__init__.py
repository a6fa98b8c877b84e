"""Validated settings."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from torchmemlint.catalogue import RULES
from torchmemlint.findings import Level

LEVELS: tuple[Level, ...] = ("error", "warning", "note")


class SettingsError(Exception):
    """A settings file, a baseline or an option that cannot be used."""


@dataclass(frozen=True)
class PathPattern:
    """A pattern in .gitignore syntax, relative to `folder`."""

    folder: str
    glob: str

    @classmethod
    def typed_in(cls, folder: str, text: str) -> PathPattern:
        """Also take the spellings of a shell: `./a`, `../a`, `a\\b` and absolute paths."""
        text = text.strip().replace("\\", "/")
        negation, glob = ("!", text[1:]) if text.startswith("!") else ("", text)
        if not glob:
            raise SettingsError("a path pattern is empty")
        inside = folder.replace(os.sep, "/").rstrip("/") + "/"
        if glob.startswith(inside):
            glob = glob[len(inside) - 1 :]
        while relative := re.match(r"/?(\.\.?)(/|$)", glob):
            folder = os.path.dirname(folder) if relative[1] == ".." else folder
            glob = "/" + glob[relative.end() :]
        return cls(folder, negation + ("*" if glob == "/" else glob))


@dataclass(frozen=True)
class Settings:
    """What applies to the files under `root`. Paths are absolute."""

    root: str
    codes: frozenset[str] = frozenset(RULES)
    exclude: tuple[PathPattern, ...] = ()
    per_file_ignores: tuple[tuple[PathPattern, frozenset[str]], ...] = ()
    baseline: str | None = None
    fail_on: Level = "note"
    max_layer_bytes: int = 4 * 2**30
