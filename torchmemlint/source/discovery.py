"""Finds the files to check."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from torchmemlint.settings import absolute_path
from torchmemlint.settings.finder import SettingsFinder
from torchmemlint.source.patterns import IgnoreFile, excluded_by, ignored_by, matches, parts_below
from torchmemlint.source.tracked import Tracked

_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages", "__pypackages__"})
_SKIPPED_FOLDERS = _INSTALL_FOLDERS | {
    *(".git", ".hg", ".svn", ".history", ".ipynb_checkpoints"),
    *(".direnv", ".eggs", ".mypy_cache", ".nox", ".pixi"),
    *(".pytest_cache", ".ruff_cache", ".torchmemlint_cache", ".tox", ".venv", "__pycache__", "node_modules"),
}
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
_SUFFIXES = (".py", ".pyw", ".ipynb")


Warn = Callable[[str], object]


@dataclass(frozen=True)
class _Ignoring:
    """What git ignores in one folder."""

    files: tuple[IgnoreFile, ...] = ()
    tracked: Tracked | frozenset[str] = frozenset()
    # In an ignored folder, only what is tracked counts.
    everything: bool = False

    @classmethod
    def in_repository(cls, root: str, warn: Warn) -> _Ignoring:
        return cls((IgnoreFile(root, os.path.join(root, ".git", "info", "exclude")),), Tracked(root, warn))

    def with_file_in(self, folder: str) -> _Ignoring:
        return replace(self, files=(*self.files, IgnoreFile(folder, os.path.join(folder, ".gitignore"))))

    def matches(self, path: str, is_folder: bool) -> bool:
        return self.everything or ignored_by(self.files, path, is_folder)


def discover(
    paths: Iterable[str], finder: SettingsFinder, force_exclude: bool = False, warn: Warn = warnings.warn
) -> list[str]:
    """The sorted absolute paths to check, each file once.

    A path that was named is taken whatever it is, and so is a folder that cannot be listed: reading it
    gives the error.
    """
    found: list[str] = []
    for path in map(absolute_path, paths):
        is_folder = os.path.isdir(path)
        if not (force_exclude and is_excluded(path, finder, is_folder)):
            found += _walk(path, finder, warn) if is_folder else [path]
    # Of a file and the links to it, keep the file.
    by_target = {os.path.realpath(path): path for path in sorted(found, key=_link_first)}
    return sorted(by_target.values(), key=lambda path: path.split(os.sep))


def is_excluded(path: str, finder: SettingsFinder, is_folder: bool = False) -> bool:
    """Whether settings or a skipped folder inside the project rule out a path that was named."""
    settings = finder.for_file(path)
    if not _SKIPPED_FOLDERS.isdisjoint(parts_below(settings.root, path)):
        return True
    return excluded_by(settings.exclude, path, is_folder)


def is_installed(path: str) -> bool:
    return not _INSTALL_FOLDERS.isdisjoint(path.split(os.sep))


def _link_first(path: str) -> tuple[bool, str]:
    return not os.path.islink(path), path


def _walk(top: str, finder: SettingsFinder, warn: Warn) -> Iterator[str]:
    pending = [(top, _ignoring_above(top, warn))]
    while pending:
        folder, ignoring = pending.pop()
        try:
            with os.scandir(folder) as listing:
                entries = {entry.name: entry for entry in listing}
        except OSError:
            yield folder
            continue
        if folder != top and any(marker in entries for marker in _ENVIRONMENT_MARKERS):
            continue
        if ".git" in entries:
            ignoring = _Ignoring.in_repository(folder, warn)
        if ".gitignore" in entries:
            ignoring = ignoring.with_file_in(folder)
        # Naming an excluded folder asks for it.
        exclude = [
            pattern for pattern in finder.for_folder(folder).exclude if not matches(pattern, top, True)
        ]
        for name, entry in entries.items():
            # Links to folders are not followed, so the walk cannot loop.
            is_folder = entry.is_dir(follow_symlinks=False)
            wanted = name not in _SKIPPED_FOLDERS if is_folder else _is_source(entry)
            path = entry.path
            if not wanted or excluded_by(exclude, path, is_folder):
                continue
            ignored = ignoring.matches(path, is_folder)
            if ignored and path not in ignoring.tracked:
                continue
            if is_folder:
                pending.append((path, replace(ignoring, everything=ignored)))
            else:
                yield path


def _is_source(entry: os.DirEntry[str]) -> bool:
    # "._name.py" holds the attributes of "name.py" in archives made on macOS.
    return (
        entry.name.lower().endswith(_SUFFIXES) and not entry.name.startswith("._") and os.path.isfile(entry)
    )


def _ignoring_above(top: str, warn: Warn) -> _Ignoring:
    """The enclosing repository's patterns, unless they ignore the very folder that was named."""
    folders = [top]
    while not os.path.exists(os.path.join(folders[0], ".git")):
        if os.path.dirname(folders[0]) == folders[0]:
            return _Ignoring()
        folders.insert(0, os.path.dirname(folders[0]))
    ignoring = _Ignoring.in_repository(folders[0], warn)
    for folder, child in pairwise(folders):
        ignoring = ignoring.with_file_in(folder)
        if ignoring.matches(child, True):
            ignoring = replace(ignoring, files=())
    return ignoring
