"""Which of the project's files an import names. Installed packages are never searched."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

_ROOT_MARKERS = (".git", "pyproject.toml", "setup.py", "setup.cfg")
# A repository that was downloaded as an archive may have no other mark.
_LICENCES = ("LICENSE", "LICENSE.md", "LICENSE.txt")
_INSTALL_FOLDERS = ("site-packages", "dist-packages")
_FOREIGN_FOLDERS = frozenset({*_INSTALL_FOLDERS, "__pycache__", "node_modules"})

Exists = Callable[[str], bool]
# Neighbouring files ask for the same paths again and again.
_join = lru_cache(4096)(os.path.join)


def search_folders(path: str, exists: Exists) -> list[str]:
    """The folders where an absolute import in the file at `path` may find project code, nearest first."""
    ancestors = _ancestors(os.path.dirname(path))
    packages = 0
    while packages < len(ancestors) - 1 and exists(_join(ancestors[packages], "__init__.py")):
        packages += 1
    depth = _marked_depth(ancestors, exists)
    if depth is not None and _is_installation(ancestors[depth]):
        return list(ancestors[packages:depth])
    last = max(depth or 0, packages)
    # A script's own folder comes last when it is a package too, as it is then rarely on sys.path.
    return [*ancestors[packages : last + 1], _join(ancestors[last], "src"), *ancestors[:packages]]


class Root(NamedTuple):
    """Where a file's callers may be. A folder with no mark of a project may be anything, such as a home."""

    folder: str
    is_marked: bool


def project_root(path: str, exists: Exists) -> Root:
    ancestors = _ancestors(os.path.dirname(path))
    depth = _marked_depth(ancestors, exists)
    if depth is None:
        outside = (each for each in ancestors if not exists(_join(each, "__init__.py")))
        return Root(next(outside, ancestors[-1]), False)
    if _is_installation(ancestors[depth]):
        return Root(ancestors[max(depth - 1, 0)], depth > 0)
    return Root(ancestors[depth], True)


def _marked_depth(ancestors: tuple[str, ...], exists: Exists) -> int | None:
    """Of the nearest that is a project's root, or that packages are installed into."""
    for markers in (_ROOT_MARKERS, _LICENCES):
        for depth, folder in enumerate(ancestors):
            if _is_installation(folder) or any(exists(_join(folder, marker)) for marker in markers):
                return depth
    return None


def _is_installation(folder: str) -> bool:
    return os.path.basename(folder) in _INSTALL_FOLDERS


def python_files(root: Root) -> Iterator[str]:
    """The project's own files. Below an unmarked root, only packages are entered."""
    for folder, folders, names in os.walk(root.folder):
        if folder != root.folder and (
            "pyvenv.cfg" in names or not (root.is_marked or "__init__.py" in names)
        ):
            folders.clear()
            continue
        folders[:] = [name for name in folders if name[0] != "." and name not in _FOREIGN_FOLDERS]
        yield from (os.path.join(folder, name) for name in names if name.endswith(".py"))


def find_absolute(name: str, folders: list[str], exists: Exists) -> str | None:
    """The file of the dotted module `name`, in the first folder that has it."""
    for folder in folders:
        stem = _stem(folder, name)
        if found := next(filter(exists, (f"{stem}{os.sep}__init__.py", f"{stem}.py")), None):
            return found
    return None


def find_relative(name: str, level: int, importer: str, exists: Exists) -> str | None:
    """The file of `from <level dots><name> import ...` in the file `importer`."""
    return find_absolute(name, [folder_above(importer, level)], exists)


def is_folder(name: str, folders: list[str], exists: Exists) -> bool:
    return any(exists(_stem(folder, name) + os.sep) for folder in folders)


def folder_above(path: str, levels: int) -> str:
    for _ in range(levels):
        path = os.path.dirname(path)
    return path


def _stem(folder: str, name: str) -> str:
    """`os.path.join` takes several times as long, and every import comes here."""
    return os.sep.join((folder.rstrip(os.sep), *name.split("."))) if name else folder


@lru_cache(256)
def _ancestors(folder: str) -> tuple[str, ...]:
    folders = [folder]
    while (parent := os.path.dirname(folders[-1])) != folders[-1]:
        folders.append(parent)
    return tuple(folders)
