"""What training needs in any run of a file, so that one caller's remedy does not harm another."""

from __future__ import annotations

import ast

from torchmemlint.analysis.flow.keeps import Keep
from torchmemlint.analysis.flow.leaks import Fate, Graph, Leaks
from torchmemlint.analysis.flow.reach import Reach
from torchmemlint.analysis.values.run import Run
from torchmemlint.project.modules import Scope


class Needs:
    """What the backward passes of all a file's runs need. It is complete only after the last of them."""

    def __init__(self) -> None:
        # The calls and targets that keep what a backward pass then takes.
        self.keeping: set[ast.AST] = set()
        # The statements that make or keep such a graph, and leak none in that run.
        self.statements: set[ast.AST] = set()
        # Those of them that run the model.
        self.recording: set[ast.AST] = set()
        # The functions that collect graphs for their caller's backward pass.
        self.collectors: set[Scope] = set()

    def is_kept_for_training(self, keep: Keep, graph: Graph) -> bool:
        """One call may keep several things, and a backward pass need only some."""
        return {graph.blamed.node, keep.site.node} <= self.keeping

    def note(self, run: Run, reach: Reach, leaks: Leaks) -> None:
        trace, reached = run.trace, reach.first_backward
        if not reached:
            return
        keeping = [each.site for each in trace.additions if each.holder in reached]
        chained = {keep.site for keep in leaks.keeps if leaks.graph(keep) and not keep.addition}
        stores = [each for each in trace.stores if each.value in reached and each.site not in chained]
        # What follows its backward pass gets there only by a state, which may be reset unseen.
        late = {each.site for each in stores if each.site.time > reach.last_backward[each.value].site.time}
        keeping += [each.site for each in stores]
        keeping += [keep.site for keep in leaks.keeps if leaks.is_beside_what_is_needed(keep)]
        # A backward pass may take an entry, and not the graph in it.
        graphs = (
            (keep, leaks.graph(keep)) for keep in leaks.keeps if keep.is_entry and keep.holder in reached
        )
        idle = {keep.site.statement for keep, graph in graphs if graph and graph.fate is Fate.KEPT}
        keeping = [each for each in keeping if each.statement not in idle]
        making = [each.site for each in trace.calls if each.result in reached]
        leaking = {graph.blamed.statement for graph in map(leaks.graph, leaks.keeps) if graph}
        for keep in (each for each in leaks.keeps if each.holder in reached):
            if keep.loop.frame.end < reached[keep.holder].site.time:
                self.collectors.add(keep.loop.frame.scope)
        self.keeping |= {each.node for site in keeping if site not in late for each in site.stack()}
        self.statements |= {each.statement for site in keeping + making for each in site.stack()} - leaking
        self.recording |= {each.statement for site in making for each in site.stack()} - leaking
