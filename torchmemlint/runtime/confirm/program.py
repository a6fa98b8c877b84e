"""Watches a real program: flagged files are instrumented as they load, and stay as they are on disk."""

from __future__ import annotations

import ast
import atexit
import builtins
import importlib.machinery
import os
import runpy
import sys
from functools import partial
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from ..session import Session
from .instrument import PROBES, instrument
from .plan import Plan, Site

if TYPE_CHECKING:
    from ..watch.watcher import Watcher
    from .probe import Probe

_Loader = importlib.machinery.SourceFileLoader


def start(session: Session) -> None:
    plan = Plan.from_json(session.launch.details)
    observer = _Observer(plan, session)
    setattr(builtins, PROBES, lambda site: observer.probes.get(site) or observer.add_probe(site))
    session.after_import("torch", observer.torch_loaded)
    _Loading(plan.sites).install()


class _Observer:
    """The probes by site, and the decision to stop."""

    def __init__(self, plan: Plan, session: Session) -> None:
        self.probes: dict[int, Probe] = {}
        self._plan = plan
        self._session = session
        self._gauges = {site.id: site.gauge for site in plan.sites}
        self._has_steps = any(site.step or site.gauge in ("history", "cache") for site in plan.sites)
        self._past_limit: dict[int, int] = {}
        self._finished = False
        self._watcher: Watcher | None = None

    def add_probe(self, site: int) -> Probe:
        from .probe import Probe

        self.probes[site] = Probe(
            self._gauges[site],
            partial(self._session.send, site=site),
            self._session.launch.gpu_name,
            partial(self._stepped, site),
        )
        return self.probes[site]

    def torch_loaded(self, torch: ModuleType) -> None:
        from ..watch.options import Options
        from ..watch.program import attach

        # A probe's first use may be in code that `torch.compile` traces, where it cannot be made.
        for site in self._gauges.keys() - self.probes.keys():
            self.add_probe(site)
        # It names the holders of what no finding explains. Its steps end the run if no site has its own.
        options = Options(steps=None if self._has_steps else self._plan.steps, light=True)
        self._watcher = attach(self._session, options, self._between_steps)
        atexit.register(self._exiting)

    def _between_steps(self, enough: bool) -> None:
        if self._session.should_stop() or enough:
            self._finish()
            if self._watcher:
                self._watcher.finish(stopped=True)
            self._session.halt("steps" if enough else "asked")

    def _stepped(self, site: int, probe: Probe) -> None:
        steps, enough = self._plan.steps, False
        if probe.steps <= steps:
            self._past_limit.clear()
        else:
            # A site in an inner loop waits for those in outer ones, as long as they advance.
            self._past_limit[site] = self._past_limit.get(site, 0) + 1
            waiting = any(0 < other.steps <= steps for other in self.probes.values())
            enough = not waiting or self._past_limit[site] > steps
        self._between_steps(enough)

    def _finish(self) -> None:
        if not self._finished:
            self._finished = True
            for probe in list(self.probes.values()):
                if probe.executions or probe.steps:
                    probe.finish()

    def _exiting(self) -> None:
        if error := getattr(sys, "last_value", None):
            for probe in list(self.probes.values()):
                probe.failed(error)
        self._finish()


class _Loading:
    """The three ways in which Python loads a file: an import, the main script, and `runpy.run_path`."""

    def __init__(self, sites: list[Site]) -> None:
        self._sites = sites
        paths = {path for site in sites for path in site.paths}
        self._paths = set(map(os.path.realpath, paths))
        self._names = set(map(os.path.basename, paths | self._paths))

    def install(self) -> None:
        get_code = _Loader.get_code

        def instrumented_code(loader: Any, name: str) -> CodeType | None:
            # The bytecode cache is neither read nor written for a flagged file.
            if self.is_flagged(loader.path):
                return self.compile(loader.get_data(loader.path), loader.path)
            return get_code(loader, name)

        _Loader.get_code = instrumented_code  # type: ignore[method-assign,assignment]
        # Spawned workers load the main script again through `runpy`.
        vars(runpy)["compile"] = lambda source, path, mode: self.compile(source, path)
        script = sys.argv[0] if getattr(sys, "argv", None) else ""
        if os.path.isfile(script) and os.path.realpath(script) in self._paths:
            sys.path_hooks.insert(0, _MainScript(script, self))

    def is_flagged(self, path: str) -> bool:
        return os.path.basename(path) in self._names and os.path.realpath(path) in self._paths

    def compile(self, source: bytes, path: str) -> CodeType:
        tree = instrument(ast.parse(source, path), path, self._sites)
        return compile(tree, path, "exec", dont_inherit=True)


class _MainScript:
    """Python asks the path hooks about its script, and runs `__main__` from the finder that answers."""

    def __init__(self, script: str, loading: _Loading) -> None:
        self._path = os.path.abspath(script)
        self._loading = loading

    def __call__(self, entry: str) -> Any:
        if os.path.abspath(entry) != self._path:
            raise ImportError(entry)
        sys.path_hooks.remove(self)
        return self

    def find_spec(self, name: str, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name != "__main__":
            return None
        return importlib.machinery.ModuleSpec(name, self, origin=self._path)  # type: ignore[arg-type]

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.run(globals())", __file__, "exec")

    def run(self, namespace: dict[str, object]) -> None:
        """Sets everything as it is for a script, and runs it."""
        sys.path_importer_cache.pop(sys.path[0], None)
        sys.path[0] = os.path.dirname(os.path.realpath(self._path))
        loader = _Loader("__main__", self._path)
        namespace.update(__spec__=None, __package__=None, __loader__=loader, __file__=self._path)
        exec(self._loading.compile(loader.get_data(self._path), self._path), namespace)
