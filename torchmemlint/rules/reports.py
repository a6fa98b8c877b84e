"""What a rule says about a place, and its translation into a Finding."""

from __future__ import annotations

from dataclasses import dataclass, field

from torchmemlint.catalogue import RULES
from torchmemlint.findings import Finding, Fix, Level, Subject, TrailStep
from torchmemlint.flow.sites import Loop, Site
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax import positions


@dataclass(eq=False)
class Report:
    site: Site
    node: n.Node
    level: Level
    message: str
    cost: str
    help: str
    trail: list[tuple[n.Node, str]] = field(default_factory=list)
    fix: Fix | None = None
    loop: Loop | None = None
    holder: n.Node | None = None
    value: n.Node | None = None
    graph: bool = False
    assumptions: tuple[str, ...] = ()

    def finding(self, code: str) -> Finding:
        source = self.node.line.source
        step = self.loop.node if self.loop and self.loop.node.line.source is source else None
        subject = Subject(
            positions.span(step) if step else None,
            positions.text(self.holder) if self.holder else None,
            positions.text(self.value) if self.value else None,
            self.graph,
            self.assumptions,
        )
        trail = tuple(
            TrailStep(node.line.source.path, positions.span(node), label) for node, label in self.trail
        )
        span, name = positions.span(self.node), RULES[code].name
        return Finding(
            source.path,
            span,
            code,
            name,
            self.level,
            self.message,
            self.help,
            self.cost,
            trail,
            self.fix,
            subject,
        )


def quoted(node: n.Node) -> str:
    return f"`{positions.brief(node)}`"


def repetition(loop: Loop) -> tuple[n.Node, str]:
    """The step of a trail that says what repeats."""
    if isinstance(loop.node, n.Function):
        return loop.node, f"`{loop.node.name}` is called once per step"
    if loop.over == "batches" and loop.subject:
        return loop.node, f"this runs once per batch of {quoted(loop.subject)}"
    return loop.node, "this loop repeats it"
