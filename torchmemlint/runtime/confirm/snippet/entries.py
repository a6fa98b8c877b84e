"""Where a snippet can start: in its own file, or in another file of the project that calls into it."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ..instrument import instrument
from ..plan import Variant
from .cutting import IMPORTS
from .driver import top_level_seeds
from .leads import DEFINITIONS, Function, Leads, mentioned
from .modules import parsed
from .rewrite import imported


@dataclass(frozen=True)
class Entry:
    """Holds for a file as written and as fixed."""

    path: str
    # The function's place in `Leads.classes`, or None for the top-level code.
    function: int | None
    name: str
    # Whether nothing in the project calls it, so that no real value is replaced by its stand-in arguments.
    is_uncalled: bool


class Entries:
    def __init__(self, variant: Variant, resolver: Any) -> None:
        site = variant.site
        self.own = Leads(site.path, instrument(ast.parse(variant.text), site.path, [site]), site)
        self._calling = cache(lambda leads: list(_files_calling(leads, resolver)))
        self.leads = {leads.path: leads for leads in (self.own, *self._calling(self.own))}

    def outermost(self) -> list[Entry]:
        """Each way into the line that starts as far out as can be followed."""
        found = []
        for leads in self.leads.values():
            if top_level_seeds(leads):
                found.append(Entry(leads.path, None, os.path.basename(leads.path), is_uncalled=True))
            entries = [self._entry(leads, it) for it in leads.callers() if leads.is_outermost(it)]
            found += [entry for entry in entries if entry.is_uncalled or leads is not self.own]
        return found

    def within(self, leads: Leads) -> list[tuple[Entry, Function]]:
        """The functions of a file that lead to the line, nearest first."""
        callers = leads.callers()
        # A constructor only sets the line up, unless the line is in it.
        usable = [it for it in callers if it.name != "__init__" or leads.holds_site(it)]
        return [(self._entry(leads, function), function) for function in usable]

    def _entry(self, leads: Leads, function: Function) -> Entry:
        name = (*leads.classes[function], function)[0].name
        is_imported = any(name in other.inherited.values() for other in self._calling(leads))
        is_uncalled = leads.is_outermost(function) and not is_imported and not leads.is_built(function)
        return Entry(leads.path, list(leads.classes).index(function), function.name, is_uncalled)


def _files_calling(leads: Leads, resolver: Any) -> Iterator[Leads]:
    exported = {node.name for node in leads.tree.body if isinstance(node, DEFINITIONS)} & leads.names
    if not exported:
        return
    for path, content in _sources(resolver.project_root(leads.path, os.path.exists), resolver).items():
        may_call = path != leads.path and any(it.encode() in content for it in exported)
        tree = parsed(path, leads.site) if may_call else None
        # A test calls with toy values, which would refute what the program does.
        if tree and not _is_a_test(tree) and (inherited := _names_taken(tree, leads.path, exported)):
            yield Leads(path, tree, leads.site, leads, inherited)


@cache
def _sources(root: object, resolver: Any) -> dict[str, bytes]:
    paths = sorted(resolver.python_files(root))
    return {
        path: Path(path).read_bytes() for path in paths if os.path.isfile(path) and os.access(path, os.R_OK)
    }


@cache
def _imports_in(tree: ast.Module) -> list[ast.Import | ast.ImportFrom]:
    return [node for node in ast.walk(tree) if isinstance(node, IMPORTS)]


def _is_a_test(tree: ast.Module) -> bool:
    modules = (module for node in _imports_in(tree) for _, (module, *_) in imported(node))
    return any(module in ("pytest", "unittest") for module in modules)


def _names_taken(tree: ast.Module, source: str, exported: set[str]) -> dict[str, str]:
    """The file's own names for what it imports from `source`, or from a package around that."""
    homes = set(Path(source).with_suffix("").parts)
    taken: dict[str, str] = {}
    for node in _imports_in(tree):
        for name, (module, member, level) in imported(node):
            is_from_home = module.rpartition(".")[2] in homes or (level and not module)
            if member in exported and is_from_home:
                taken[name] = member
            # A `*` also brings what its module has imported.
            elif member in (*homes, "*") or (member is None and is_from_home):
                taken.update((it, it) for it in exported & mentioned(tree))
    return taken
