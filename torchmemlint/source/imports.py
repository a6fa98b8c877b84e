"""Which of the project's files an import names. Installed packages are never searched."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import lru_cache

_ROOT_MARKERS = (".git", "pyproject.toml", "setup.py", "setup.cfg")
_INSTALL_FOLDERS = ("site-packages", "dist-packages")

Exists = Callable[[str], bool]
# Neighbouring files ask for the same paths again and again.
_join = lru_cache(4096)(os.path.join)


def search_folders(path: str, exists: Exists) -> list[str]:
    """The folders where an absolute import in the file at `path` may find project code, nearest first."""
    ancestors = _ancestors(os.path.dirname(path))
    packages = 0
    while packages < len(ancestors) - 1 and exists(_join(ancestors[packages], "__init__.py")):
        packages += 1
    last = packages
    for depth, folder in enumerate(ancestors):
        if os.path.basename(folder) in _INSTALL_FOLDERS:
            return list(ancestors[packages:depth])
        if any(exists(_join(folder, marker)) for marker in _ROOT_MARKERS):
            last = max(depth, packages)
            break
    # A script's own folder comes last when it is a package too, as it is then rarely on sys.path.
    return [*ancestors[packages : last + 1], _join(ancestors[last], "src"), *ancestors[:packages]]


def find_absolute(name: str, folders: list[str], exists: Exists) -> str | None:
    """The file of the dotted module `name`."""
    for folder in folders:
        if found := _module_file(folder, name, exists):
            return found
    return None


def find_relative(name: str, level: int, importer: str, exists: Exists) -> str | None:
    """The file of `from <level dots><name> import ...` in the file `importer`."""
    folder = importer
    for _ in range(level):
        folder = os.path.dirname(folder)
    return _module_file(folder, name, exists)


def _module_file(folder: str, name: str, exists: Exists) -> str | None:
    stem = _join(folder, *name.split(".")) if name else folder
    return next(filter(exists, (_join(stem, "__init__.py"), stem + ".py")), None)


@lru_cache(256)
def _ancestors(folder: str) -> tuple[str, ...]:
    folders = [folder]
    while (parent := os.path.dirname(folders[-1])) != folders[-1]:
        folders.append(parent)
    return tuple(folders)
