"""Finds what a verdict on a site has to wait for, in its own file and in those around it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache
from itertools import islice

from torchmemlint.measure.confirm.conditions import Conditions, stores_numbers
from torchmemlint.measure.confirm.places import Places
from torchmemlint.measure.confirm.uses import backward_calls
from torchmemlint.project.index import ModuleCache, Project
from torchmemlint.project.modules import Module
from torchmemlint.project.work import reachable
from torchmemlint.runtime.confirm.plan import Condition, Site
from torchmemlint.runtime.confirm.syntax import extent
from torchmemlint.source.files import ProjectFiles

# So many take a few seconds to follow, and among more there is always a condition.
_MOST_FILES = 100


class Neighbours:
    """Keep one for all sites, as it remembers the files that it has read."""

    def __init__(self, files: ProjectFiles) -> None:
        self.files = files
        self._modules = ModuleCache()
        self._project = lru_cache(1)(self._project_of)
        self._conditions = lru_cache(1)(_conditions_in)

    def with_conditions(self, site: Site, places: Places) -> Site:
        statement, step = places.statement_of(site), places.step_of(site)
        if step is None or stores_numbers(statement):
            return site
        project = self._project(site.path, places)
        if followed := self._conditions(project):
            conditions = list(followed.feeding(statement, step))
        else:
            conditions = [Condition("unread", site.path, extent(step), f"more than {_MOST_FILES} files")]
        if site.gauge == "holder":
            conditions += backward_calls(project, statement, site)
        return replace(site, conditions=tuple(conditions))

    def _project_of(self, path: str, places: Places) -> Project:
        return Project(self.files, self._modules, Module(path, places.text, places.tree))


def _conditions_in(project: Project) -> Conditions | None:
    """Of the file, those that may call into it, and all that these import. None if they are too many."""
    imported = cache(project.imported_anywhere_by)

    def importers(module: Module) -> Iterator[Module]:
        return (it for it in project.importers(module) if module in imported(it))

    callers = islice(reachable([project.main], importers), _MOST_FILES + 1)
    modules = list(islice(reachable(callers, imported), _MOST_FILES + 1))
    return None if len(modules) > _MOST_FILES or project.is_exhausted else Conditions(modules)
