"""Which of the project's files an import names. Installed packages are never searched."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

_ROOT_MARKERS = (".git", "pyproject.toml", "setup.py", "setup.cfg")
_INSTALL_FOLDERS = ("site-packages", "dist-packages")

Exists = Callable[[str], bool]


def search_folders(path: str, exists: Exists) -> list[str]:
    """The folders where an absolute import in the file at `path` may find project code, nearest first."""
    ancestors = _ancestors(os.path.dirname(path))
    packages = 0
    while packages < len(ancestors) - 1 and exists(os.path.join(ancestors[packages], "__init__.py")):
        packages += 1
    last = packages
    for depth, folder in enumerate(ancestors):
        if os.path.basename(folder) in _INSTALL_FOLDERS:
            return ancestors[packages:depth]
        if any(exists(os.path.join(folder, marker)) for marker in _ROOT_MARKERS):
            last = max(depth, packages)
            break
    # A script's own folder comes last when it is a package too, as it is then rarely on sys.path.
    return [*ancestors[packages : last + 1], os.path.join(ancestors[last], "src"), *ancestors[:packages]]


def find_absolute(name: str, folders: list[str], exists: Exists) -> str | None:
    """The file of the dotted module `name`."""
    if name.partition(".")[0] in sys.stdlib_module_names:
        return None
    for folder in folders:
        if found := _module_file(os.path.join(folder, *name.split(".")), exists):
            return found
    return None


def find_relative(name: str, level: int, importer: str, exists: Exists) -> str | None:
    """The file of `from <level dots><name> import ...` in the file `importer`."""
    folder = importer
    for _ in range(level):
        folder = os.path.dirname(folder)
    return _module_file(os.path.join(folder, *name.split(".")) if name else folder, exists)


def _module_file(stem: str, exists: Exists) -> str | None:
    return next((path for path in (os.path.join(stem, "__init__.py"), stem + ".py") if exists(path)), None)


def _ancestors(folder: str) -> list[str]:
    folders = [folder]
    while (parent := os.path.dirname(folders[-1])) != folders[-1]:
        folders.append(parent)
    return folders
