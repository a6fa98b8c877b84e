"""Validated settings."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torchmemlint.findings import Level
from torchmemlint.registry import RULES

LEVELS: tuple[Level, ...] = ("error", "warning", "note")
_MAX_LAYER_BYTES = 4 * 2**30


class SettingsError(Exception):
    """A settings file, a baseline or an option that cannot be used."""


def absolute_path(path: str) -> str:
    """`path` spelled as the system spells the working directory, where a shell's `$PWD` may hold links.

    Other links stay as they were typed, since settings and baselines name them so.
    """
    path, inside = os.path.abspath(path), os.path.join(os.getcwd(), "")
    if path.startswith(inside) or "\0" in path:
        return path
    for folder in [Path(path), *Path(path).parents]:
        if inside.startswith(os.path.join(real := os.path.realpath(folder), "")):
            return os.path.normpath(os.path.join(real, os.path.relpath(path, folder)))
    return path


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
        if os.path.isabs(glob) and not glob.startswith(inside):
            resolved = absolute_path(glob).replace(os.sep, "/") + "/" * glob.endswith("/")
            glob = resolved if resolved.startswith(inside) else glob
        if glob.startswith(inside):
            glob = glob[len(inside) - 1 :]
        while relative := re.match(r"/?(\.\.?)(/|$)", glob):
            folder = os.path.dirname(folder) if relative[1] == ".." else folder
            glob = "/" + glob[relative.end() :]
        return cls(folder, negation + ("*" if glob == "/" else glob))


class AnalysisOptions(NamedTuple):
    """The part of the settings that changes what the analysis finds."""

    max_layer_bytes: int = _MAX_LAYER_BYTES
    # Without them, tests need no analysis, and libcst is needed for fewer files.
    with_suspects: bool = True
    # The codes of the rules that are not reported, and so cannot speak for another that shares their cause.
    left_out: tuple[str, ...] = ()

    @property
    def large_size(self) -> float:
        """With smaller numbers alone, even a 3 by 3 convolution stays under the limit for a layer."""
        return math.sqrt(self.max_layer_bytes / 4 / 9)


@dataclass(frozen=True)
class Settings:
    """What applies to the files under `root`. Paths are absolute."""

    root: str
    codes: frozenset[str] = frozenset(RULES)
    exclude: tuple[PathPattern, ...] = ()
    per_file_ignores: tuple[tuple[PathPattern, frozenset[str]], ...] = ()
    baseline: str | None = None
    fail_on: Level = "note"
    max_layer_bytes: int = _MAX_LAYER_BYTES
    suspects: bool = False

    @property
    def analysis(self) -> AnalysisOptions:
        # A baseline may list suspects, which would otherwise seem stale.
        return AnalysisOptions(self.max_layer_bytes, with_suspects=self.suspects or self.baseline is not None)
