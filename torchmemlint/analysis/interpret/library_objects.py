"""Objects of libraries that run the user's code, or keep what they are given."""

from __future__ import annotations

import ast

from torchmemlint.analysis.interpret import functions, loops, objects
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.values.base import Link, Over, Value
from torchmemlint.analysis.values.data import Arguments, Const, Item, Unknown, constant
from torchmemlint.analysis.values.objects import Container, External, Function, Instance, Native
from torchmemlint.knowledge.libraries import driver_named, is_meter
from torchmemlint.knowledge.library import Driver


def build(m: Machine, path: str, arguments: Arguments, node: ast.AST) -> Value | None:
    if (driver := driver_named(path)) and isinstance(step := arguments.get(0), Function):
        return _engine(m, driver, step, node)
    return _meter(m, node) if is_meter(path) else None


def _engine(m: Machine, driver: Driver, step: Function, made_at: ast.AST) -> Value:
    """It runs the step for each batch, and then the handlers of its event."""
    handlers: list[Function] = []

    def subscribe(arguments: Arguments, node: ast.AST) -> Value:
        match arguments.positional:
            case [External(path=event), Function() as handler, *_] if event.endswith(driver.event):
                handlers.append(handler)
        return m.plain(node)

    def run(arguments: Arguments, node: ast.AST) -> Value:
        if not functions.can_follow(m, step.scope):
            return m.plain(node)
        with loops.repeating(m, step.scope.node, Over.LOADER) as loop:
            batch = Item(m.here(node), arguments.get(0) or m.plain(node), loop)
            output = functions.follow(m, step, Arguments([engine, batch]), node, is_hook=True).result
            owner: Value = engine
            for part in driver.output[:-1]:
                owner = m.attribute(owner, part, node)
            objects.set_attribute(m, owner, driver.output[-1], output or batch, node)
            for handler in handlers:
                functions.follow(m, handler, Arguments([engine]), node, is_hook=True)
        return m.plain(node)

    methods = {driver.run: Native(run), **dict.fromkeys(driver.subscribe, Native(subscribe))}
    engine = objects.with_methods(m, methods, made_at)
    return engine


def _meter(m: Machine, made_at: ast.AST) -> Value:
    """It keeps a running total."""

    def set_total(total: Value, node: ast.AST) -> Value:
        for name in ("sum", "avg"):
            objects.set_attribute(m, meter, name, total, node)
        return Const(None)

    def update(arguments: Arguments, node: ast.AST) -> Value:
        total = m.read(meter.cells["sum"], lambda loop: True) or Const(0)
        return set_total(m.operate("add", total, arguments.get(0, "val") or Const(0), node), node)

    reset = Native(lambda _, node: set_total(Const(0), node))
    meter = objects.with_methods(m, {"update": Native(update), "reset": reset}, made_at)
    set_total(Const(0), made_at)
    return meter


def call_metric(m: Machine, metric: Instance, arguments: Arguments, node: ast.AST) -> Value | None:
    """A call of some torchmetrics runs `update` with gradients on, and joins its state to the earlier one."""
    if not (metric.cls and any(path.startswith("torchmetrics.") for path in metric.ancestry.external)):
        return None
    if constant(objects.find(m, metric.cls, "full_state_update", node)) is not False:
        return None
    update = objects.known_attribute(m, metric, "update", node)
    if not isinstance(update, Function) or not functions.can_follow(m, update.scope):
        return None
    totals = {cell: cell.value for cell in metric.cells.values() if not isinstance(cell.value, Container)}
    functions.follow(m, update, arguments, node, is_wrapped=False)
    # Totals are joined with gradients off. Lists are joined as they are.
    for cell, value in totals.items():
        if cell.value is not value:
            m.set(cell, Unknown(m.here(node)), m.clock)
    return Unknown(m.here(node), tuple(arguments.values()), Link.MAYBE)
