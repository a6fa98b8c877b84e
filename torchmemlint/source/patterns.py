"""Matches paths against the patterns of settings and of .gitignore files.

pathspec is not used: it misjudges folders under `!*/`, and so skips all of a project that lists what to keep.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from torchmemlint.findings import SourceError
from torchmemlint.settings import PathPattern
from torchmemlint.source.disk import read_bytes


class _Glob:
    """One pattern. As in git, it speaks of a path itself, and not of what lies below it."""

    def __init__(self, text: str) -> None:
        self.negated = text.startswith("!")
        text = text.removeprefix("!")
        self._folders_only = text.endswith("/")
        text = text.removesuffix("/")
        self._anchored = "/" in text
        self._segments = [
            re.sub(r"\\(.)|\[\^", _for_fnmatch, part) for part in text.removeprefix("/").split("/")
        ]
        if self._anchored and self._segments[-1] == "**":
            self._segments.append("*")

    def matches(self, names: Sequence[str], is_folder: bool) -> bool:
        if self._folders_only and not is_folder:
            return False
        if not self._anchored:
            return fnmatchcase(names[-1], self._segments[0])
        # How many names the segments so far can have used up.
        reached = [0]
        for segment in self._segments:
            if segment == "**":
                reached = list(range(reached[0], len(names) + 1))
            else:
                reached = [
                    used + 1 for used in reached if used < len(names) and fnmatchcase(names[used], segment)
                ]
            if not reached:
                return False
        return len(names) in reached


_glob = lru_cache(1024)(_Glob)


def _for_fnmatch(match: re.Match[str]) -> str:
    if match[1] is None:
        return "[!"
    return f"[{match[1]}]" if match[1] in "*?[" else match[1]


def parts_below(folder: str, path: str) -> list[str]:
    """The names that lead from `folder` to `path`; none if it lies elsewhere."""
    prefix = os.path.join(folder, "")
    return path[len(prefix) :].split(os.sep) if path.startswith(prefix) else []


def matches(pattern: PathPattern, path: str, is_folder: bool = False) -> bool:
    """Whether the pattern, without its `!`, names `path` or a folder above it."""
    names, glob = parts_below(pattern.folder, path), _glob(pattern.glob)
    return any(
        glob.matches(names[:count], is_folder or count < len(names)) for count in range(1, len(names) + 1)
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
            lines = read_bytes(path).decode("utf-8-sig", "surrogateescape").splitlines()
        except SourceError:
            lines = []
        stripped = (line.rstrip(" ") + " " * line.rstrip(" ").endswith("\\") for line in lines)
        self._globs = [_Glob(line) for line in stripped if line and not line.startswith("#")]

    def verdict(self, path: str, is_folder: bool) -> bool | None:
        """Whether `path` is ignored, or None if no line speaks of it."""
        names = parts_below(self._folder, path)
        return next(
            (not glob.negated for glob in reversed(self._globs) if glob.matches(names, is_folder)), None
        )


def ignored_by(files: Sequence[IgnoreFile], path: str, is_folder: bool) -> bool:
    """The innermost file that speaks of `path` decides."""
    for file in reversed(files):
        if (verdict := file.verdict(path, is_folder)) is not None:
            return verdict
    return False
