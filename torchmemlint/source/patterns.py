"""Matches paths against the patterns of settings and of .gitignore files."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from torchmemlint.findings import SourceError
from torchmemlint.settings import PathPattern
from torchmemlint.source.disk import read_bytes

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


def parts_below(folder: str, path: str) -> list[str]:
    """The names that lead from `folder` to `path`; none if it lies elsewhere."""
    prefix = os.path.join(folder, "")
    return path[len(prefix) :].split(os.sep) if path.startswith(prefix) else []


def matches(pattern: PathPattern, path: str, is_folder: bool = False) -> bool:
    """Whether the pattern, without its `!`, names `path` or a folder above it."""
    parts = parts_below(pattern.folder, path)
    spec = _compiled((re.sub("^#", r"\\#", pattern.glob.removeprefix("!")),))
    return any(
        spec.match_file("/".join(parts[:length]) + ("/" if is_folder or length < len(parts) else ""))
        for length in range(1, len(parts) + 1)
    )


def excluded_by(patterns: Sequence[PathPattern], path: str, is_folder: bool = False) -> bool:
    """The last pattern that matches decides."""
    last = next((pattern for pattern in reversed(patterns) if matches(pattern, path, is_folder)), None)
    return last is not None and not last.glob.startswith("!")


class IgnoreFile:
    """A .gitignore file that governs `folder`."""

    def __init__(self, folder: str, path: str) -> None:
        self._folder = folder
        try:
            self._lines = tuple(read_bytes(path).decode("utf-8-sig", "surrogateescape").splitlines())
        except SourceError:
            self._lines = ()
        self._spec = _compiled(self._lines) if self._lines else None

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """Whether `path` is ignored, or None if no line speaks of it."""
        if self._spec is None:
            return None
        relative = "/".join(parts_below(self._folder, path))
        return self._spec.check_file(relative + "/" if is_folder else relative).include


def ignored_by(files: Sequence[IgnoreFile], path: str, is_folder: bool) -> bool:
    """The innermost file that speaks of `path` decides."""
    for file in reversed(files):
        if (verdict := file.verdict(path, is_folder)) is not None:
            return verdict
    return False


@lru_cache(1024)
def _compiled(lines: tuple[str, ...]) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec

    def compile_lines(lines: Iterable[str]) -> GitIgnoreSpec | None:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return GitIgnoreSpec.from_lines(lines)
        except (ValueError, re.error):
            return None

    # To git, a malformed line matches nothing.
    return (
        compile_lines(lines)
        or compile_lines([line for line in lines if compile_lines([line]) is not None])
        or GitIgnoreSpec([])
    )
