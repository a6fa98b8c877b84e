"""A library's meter, which keeps a running total of what it is given."""

from __future__ import annotations

import ast

from torchmemlint.analysis.interpret import objects
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.values.base import Value
from torchmemlint.analysis.values.data import Arguments, Const
from torchmemlint.analysis.values.objects import Instance
from torchmemlint.knowledge.libraries import is_meter


class Meter(Instance):
    pass


def build(m: Machine, path: str, node: ast.AST) -> Value | None:
    if not is_meter(path):
        return None
    meter = Meter(m.here(node), None)
    _set_total(m, meter, Const(0), node)
    return meter


def call_method(m: Machine, meter: Value, name: str, arguments: Arguments, node: ast.AST) -> Value | None:
    if not isinstance(meter, Meter):
        return None
    if name == "update" and (term := arguments.get(0, "val")):
        total = m.read(meter.cells["sum"], lambda loop: True) or Const(0)
        _set_total(m, meter, m.operate("add", total, term, node), node)
    elif name == "reset":
        _set_total(m, meter, Const(0), node)
    return Const(None)


def _set_total(m: Machine, meter: Meter, total: Value, node: ast.AST) -> None:
    for name in ("sum", "avg"):
        objects.set_attribute(m, meter, name, total, node)
