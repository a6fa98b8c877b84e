"""Everything that is known about one entry point, for the rules to read."""

from __future__ import annotations

from functools import cached_property

from torchmemlint.flow.growth import Growth, GrowthFinder
from torchmemlint.flow.leaks import Leak, LeakFinder
from torchmemlint.flow.need import Need
from torchmemlint.flow.python_module import Module
from torchmemlint.flow.reach import Reach
from torchmemlint.flow.roles import Roles
from torchmemlint.flow.sites import Loop, Site, call_stack
from torchmemlint.flow.trace import Keep, Trace
from torchmemlint.flow.values import Value
from torchmemlint.syntax import nodes as n


class Facts:
    def __init__(self, trace: Trace, module: Module, max_layer_bytes: int) -> None:
        self.trace = trace
        self.module = module
        self.max_layer_bytes = max_layer_bytes
        self.reach = Reach(trace)
        self.roles = Roles(trace)
        self.need = Need(trace, module, self.reach, self.roles)
        self._finder = LeakFinder(trace, self.roles, self.need)

    def is_own(self, site: Site) -> bool:
        return site.node.line.source is self.module.source and site.frame.module is self.module

    def own_site(self, site: Site) -> Site | None:
        """The innermost of `site` and its callers that is in the checked file."""
        return next((each for each in call_stack(site) if self.is_own(each)), None)

    @cached_property
    def growth(self) -> list[Growth]:
        finder = GrowthFinder(self.reach, self.roles, self.need)
        return [
            found for store in self.trace.stores if self.is_own(store.site) and (found := finder.at(store))
        ]

    @cached_property
    def all_leaks(self) -> list[Leak]:
        leaks = list(self._finder.find())
        # A holder that is fed from another which leaks already is no second cause.
        innermost: dict[Value, int] = {}
        for leak in leaks:
            innermost[leak.source] = max(innermost.get(leak.source, 0), leak.loop.start)
        return [leak for leak in leaks if leak.loop.start == innermost[leak.source]]

    @cached_property
    def leaks(self) -> list[Leak]:
        """One that is both made and kept in another file is that file's to report."""
        return [leak for leak in self.all_leaks if self.is_own(leak.place)]

    @cached_property
    def collections(self) -> list[tuple[Keep, Loop]]:
        """Graph-free values that a container collects, each with the step that it collects across."""
        found = []
        for keep in self.trace.keeps:
            if keep.how in ("append", "slot") and not keep.value.source and self.is_own(keep.site):
                found += [(keep, loop) for loop in self._finder.accumulating_loops(keep)][:1]
        return found

    @cached_property
    def mutated(self) -> dict[Value, list[int]]:
        """When each tensor or module was changed in place."""
        times: dict[Value, list[int]] = {}
        for operation in self.trace.named("mutate"):
            times.setdefault(operation.result.identity, []).append(operation.site.time)
        return times

    def statements_that_need_graphs(self) -> set[n.Stmt]:
        """Where this entry point needs a graph, whatever another finds at the same statement."""
        needed = self.reach.first_need
        leaking = {leak.stored.statement for leak in self.all_leaks}
        sites = [event.site for event in self.trace.forwards if any(value in needed for value in event.made)]
        sites += [store.site for store in self.trace.stores if store.value in needed]
        sites += [keep.site for keep in self.trace.keeps if keep.holder.identity in needed]
        return {site.statement for site in sites} - leaking
