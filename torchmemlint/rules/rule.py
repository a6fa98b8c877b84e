"""What every rule has: code to match, a flow to ask about it, and a way to report."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import libcst as cst

from torchmemlint.analysis.flow.answers import UNKNOWN, YES, Answer, Claim, Mark
from torchmemlint.analysis.flow.questions import Flow, Kind, is_in_statement
from torchmemlint.analysis.values.base import Loop, Site, Value
from torchmemlint.findings import Fix, Level
from torchmemlint.project.modules import Scope
from torchmemlint.project.trees import Located
from torchmemlint.rules.edits import Editor
from torchmemlint.rules.syntax import Syntax
from torchmemlint.settings import AnalysisOptions

# In `watches`: the whole definition of each function that the rule wants.
FUNCTIONS = "def"


@dataclass(kw_only=True, eq=False)
class Report(Claim):
    rule: type[Rule]
    node: ast.AST
    message: str
    level: Level
    cost: str
    help: str
    trail: list[Mark]
    # What only names show. The trail gets those that it does not mention.
    guesses: Iterable[Mark]
    # The loop or the function that repeats it.
    step: ast.AST | None
    # Called only if the report becomes a finding.
    fix: Callable[[Editor], Fix | None] | None
    # Of the reports that share a cause, one is the finding.
    causes: list[Hashable]
    # Nor is a report a finding if another explains what it follows from.
    explains: list[Hashable] = field(default_factory=list)
    follows_from: list[Hashable] = field(default_factory=list)
    # What the trail of that finding says about this place.
    aside: str = ""
    # The remedy is right here too, though the answer may doubt that it is worth the trouble.
    is_sure_of_remedy: bool = False
    # The cause ends only if this place is changed too, so its fix joins that of the finding.
    is_part_of_the_fix: bool = False
    others_to_fix: list[Report] = field(default_factory=list)
    # A condition that can be tested only when all the file's runs are over.
    provided: Callable[[], bool] = lambda: True
    # What only a name showed.
    assumption: str = ""


class Rule(cst.CSTVisitor):
    """One is made for each statement that it is shown, and for each call of the function around that."""

    code: ClassVar[str]
    name: ClassVar[str]
    summary: ClassVar[str]
    # It is shown the statements that lead to these events.
    watches: ClassVar[tuple[Kind, ...]]
    # What `report` says, unless it is told otherwise.
    level: ClassVar[Level] = "warning"
    cost: ClassVar[str] = ""
    help: ClassVar[str] = ""
    # Where rules report one cause, the highest is heard.
    precedence: ClassVar[int] = 0
    # What `confirm` measures: a key of `CLAIMS`, in `measure/confirm/claims.py`.
    measure: ClassVar[str | None] = None
    needs_gpu: ClassVar[bool] = False

    def __init__(self, flow: Flow, syntax: Syntax, site: Site, claimed: set[Hashable]) -> None:
        super().__init__()
        self.flow = flow
        self.syntax = syntax
        self.module = flow.project.main
        self.reports: list[Report] = []
        # Where and when the statement ran.
        self.site = site
        self._claimed = claimed

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        """Whether to run that function even if it has no steps. This is asked of all, so it must be quick."""
        return False

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Any) -> bool:
        """Whether to parse the statement at `site`: the event's own, or that of a call which led to it.

        Parsing is slow, so a rule that watches a common event says here which it surely has no use for.
        """
        return site is event.site

    @property
    def statement(self) -> cst.CSTNode | None:
        """The statement that is being visited, unless only a part of it is."""
        return self.syntax.tree_of(self.module, self.site.statement) if is_in_statement(self.site) else None

    def tree_at(self, site: Site, node: ast.AST | None = None) -> cst.CSTNode | None:
        """The code at a site, which may be in another file; or another node of that file."""
        return self.syntax.tree_of(site.frame.scope.module, node or site.node)

    def value_at(self, site: Site, node: cst.CSTNode) -> Value | None:
        """What a part of that code gave."""
        return site.frame.seen.get(self.syntax.source_of(node))

    def argument_for(self, call: cst.Call, value: Value | None) -> cst.BaseExpression | None:
        return next(
            (each.value for each in call.args if value and self.flow.value(each.value) is value), None
        )

    def is_statement(self, node: cst.CSTNode) -> bool:
        """It is an expression whose value is dropped."""
        return isinstance(self.statement, cst.Expr) and self.statement.value is node

    def text(self, node: cst.CSTNode) -> str:
        source = self.syntax.source_of(node)
        assert isinstance(source, Located)
        return self.module.brief(source)

    def quoted(self, node: cst.CSTNode | None) -> str:
        return f"`{self.text(node)}`" if node else "this"

    def mark(self, node: cst.CSTNode, label: str) -> Mark:
        return Mark(self.module, self.syntax.source_of(node), label)

    def claim(self, event: Hashable) -> bool:
        """False if a rule of higher precedence has claimed it."""
        is_free = event not in self._claimed
        self._claimed.add(event)
        return is_free

    def report(
        self,
        node: cst.CSTNode,
        message: str,
        *,
        when: Answer = YES,
        level: Level | None = None,
        cost: str = "",
        help: str = "",
        step: Loop | None = None,
        holder: cst.CSTNode | None = None,
        trail: Iterable[Mark] = (),
        rests_on: Iterable[Value] = (),
        fix: Callable[[Editor], Fix | None] | None = None,
        ask_callers: bool = False,
    ) -> Report:
        """A yes gives a finding, and a maybe a suspect. With `ask_callers`, what those show replaces it.

        The trail says so if only a name shows what the step goes through, or what gave a value in `rests_on`.
        """
        source = self.syntax.source_of(node)
        report = Report(
            statement=self.site.statement,
            answer=when,
            asks_callers=ask_callers,
            holder=self.syntax.source_of(holder) if holder else None,
            rule=type(self),
            node=source,
            message=message,
            level=level or self.level,
            cost=cost or self.cost,
            help=help or self.help,
            trail=list(trail),
            guesses=self.flow.guesses(rests_on, step),
            step=step.node if step and step.frame.scope.module is self.module else None,
            fix=fix,
            causes=[(self.code, source)],
        )
        self.reports += [report] if when else []
        return report

    def ask_callers(self, node: cst.CSTNode) -> Report:
        """Nothing is wrong as far as this function shows, but its callers may show that something is."""
        return self.report(node, "", when=UNKNOWN)
