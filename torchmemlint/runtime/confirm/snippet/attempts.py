"""One attempt at running a snippet: from one entry, under one set of assumptions."""

from __future__ import annotations

import contextlib
import gc
import random
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ...session import Session
from ..plan import FEWEST_READINGS, Cost, Plan
from ..probe import describe
from .driver import Driver
from .entries import Entries, Entry
from .modules import Project
from .runtime import Runtime
from .snippet_probe import SnippetProbe
from .standin import StandIn
from .world import Assumptions, Stop, World

# Gauges that need the statement to run only once.
_SINGLE = ("weights", "burst", "checkpoint", "repeats", "deleted", "traceback")
# A whole `main` may take long to get to the line, and then a nearer function will do.
_SHARE_FOR_A_CALLER = 0.07
# The parent ends a snippet that takes all of its time, and then nothing of it is reported.
_SHARE_IN_RESERVE = 0.2


@dataclass(frozen=True)
class Way:
    entry: Entry
    grad: bool = True
    assumptions: Assumptions = field(default_factory=Assumptions)


@dataclass(frozen=True)
class Attempt:
    number: int
    way: Way
    world: World
    enough: bool
    shows: bool
    last: Cost

    @property
    def is_unfinished(self) -> bool:
        return self.world.is_out_of_time and not self.enough

    @property
    def is_broken(self) -> bool:
        notes = self.world.notes
        return bool(notes.failure or notes.blind) and not self.world.is_graphless


class Attempts:
    def __init__(self, plan: Plan, session: Session, device: torch.device, resolver: Any) -> None:
        self._plan = plan
        self._session = session
        self._device = device
        self._resolver = resolver
        self._count = 0
        self._end = time.monotonic() + plan.seconds

    @property
    def has_time(self) -> bool:
        return self._end - time.monotonic() > self._plan.seconds * _SHARE_IN_RESERVE

    def make(self, entries: Entries, way: Way) -> Attempt:
        self._count += 1
        world = self._world(entries, way)
        probe = world.probe
        assert isinstance(probe, SnippetProbe)
        runtime = Runtime(world)
        project = Project(runtime, entries.own.site, self._resolver)
        leads = entries.leads[way.entry.path]
        if leads is not entries.own:
            project.add(entries.own, is_main=False)
        driver = Driver(runtime, project.add(leads, is_main=True), leads, way.entry.is_uncalled)
        _reset(self._device)
        try:
            with torch.set_grad_enabled(way.grad), _placement(leads.site.gauge, world):
                if way.entry.function is None:
                    driver.run_top_level()
                else:
                    driver.run_function(list(leads.classes)[way.entry.function])
        except Stop:
            world.is_cut_short = True
        except Exception as error:
            if not probe.failed(error) and probe.readings < FEWEST_READINGS:
                world.notes.blind = f"the snippet raised {describe(error)}"
        probe.finish()
        if world.is_graphless:
            world.notes.blind = "the loss had no graph here, so the snippet is not like the program"
        enough = probe.raised or probe.readings >= (1 if probe.single else FEWEST_READINGS)
        attempt = Attempt(self._count, way, world, enough, probe.raised or probe.shows, probe.last)
        project.close()
        return attempt

    def _world(self, entries: Entries, way: Way) -> World:
        site, plan, now = entries.own.site, self._plan, time.monotonic()
        send = partial(self._session.send, site=site.id, run=self._count)
        probe = SnippetProbe(site.gauge, send, self._session.launch.gpu_name, lambda _: None)
        probe.single = site.gauge in _SINGLE
        # Half of what is left, so that a way that goes nowhere leaves time for the next.
        deadline = first_deadline = now + (self._end - now) / 2
        callers = entries.own.callers()
        if callers and (way.entry.path, way.entry.name) != (site.path, callers[0].name):
            first_deadline = min(deadline, now + plan.seconds * _SHARE_FOR_A_CALLER)
        probe.world = StandIn.world = World(
            probe,
            site.holders,
            torch.device("meta") if site.gauge == "weights" else self._device,
            plan.steps,
            deadline,
            first_deadline,
            plan.may_cut_short,
            self._session.launch.memory_limit,
            way.assumptions,
        )
        return probe.world


def _placement(gauge: str, world: World) -> contextlib.AbstractContextManager[Any]:
    if gauge != "weights":
        return contextlib.nullcontext()
    world.notes.say(
        "The layer is built on the meta device, which counts its weights without allocating them."
    )
    return world.device


def _reset(device: torch.device) -> None:
    """Undoes what an earlier attempt may have set for the whole process."""
    gc.enable()
    gc.collect()
    random.seed(0)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    torch.autograd.set_detect_anomaly(False)
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
