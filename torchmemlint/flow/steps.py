"""Repetition: one step is followed, and what it leaves behind is linked to where the next begins."""

from __future__ import annotations

from collections.abc import Callable

from torchmemlint.flow import containers
from torchmemlint.flow.joins import merge
from torchmemlint.flow.machine import Changes, Exits, Machine
from torchmemlint.flow.sites import Context, Loop
from torchmemlint.knowledge.frameworks import Hook
from torchmemlint.syntax import nodes as n


def repeat(m: Machine, node: n.Node, hook: Hook | None, step: Callable[[], object]) -> Loop:
    """Follow `step` as something that is called again and again from out of sight."""
    context: Context = m.context
    loop = Loop(node, context.frame, context.loop, context.guards, m.tick(), over="calls", hook=hook)
    run_loop(m, loop, step)
    return loop


def run_loop(m: Machine, loop: Loop, step: Callable[[], object]) -> None:
    """Follow one step, and link what it leaves in each cell to what the next would find there."""
    m.trace.loops.append(loop)
    outer_exits, first_made = m.loop_exits, len(m.trace.values)
    exits = m.loop_exits = Exits(len(m.journal))
    context = m.context._replace(loop=loop)
    with m.within(context):
        step()
        m.context = context
        if exits.states:
            rejoin(m, exits.mark, exits.states)
        for cell, carry in list(loop.carries.items()):
            if cell.written >= loop.start and cell.value and m.reachable:
                carry.successor = containers.bundle(m, cell.value)
        if exits.breaks:
            rejoin(m, exits.mark, exits.breaks)
    m.loop_exits, m.reachable = outer_exits, True
    loop.end, loop.made = m.tick(), slice(first_made, len(m.trace.values))


def rejoin(m: Machine, mark: int, states: list[Changes]) -> None:
    """Go on from here, and also from the `states` that left early since the journal stood at `mark`."""
    current = [m.changes_since(mark)] if m.reachable else []
    m.undo_to(mark)
    merge(m, [*current, *states])
