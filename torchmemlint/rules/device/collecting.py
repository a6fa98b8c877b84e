"""What the rules about collected tensors without a graph share: their patterns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import libcst as cst

from torchmemlint.analysis.flow.answers import YES
from torchmemlint.analysis.flow.keeps import Keep
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.values.base import Site, Value
from torchmemlint.analysis.values.data import Alias
from torchmemlint.rules.patterns import store_in
from torchmemlint.rules.rule import Report, Rule


class Piece(NamedTuple):
    """A value that each step adds to a container."""

    keep: Keep
    value: Value
    # None for a comprehension.
    holder: cst.BaseExpression | None
    # None if the statement does not spell it out.
    expression: cst.CSTNode | None


class CollectingRule(Rule):
    watches = (Keep,)

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Keep) -> bool:
        return site is event.site and any(map(cls.may_hold_too_much, _pieces(event)))

    @classmethod
    def may_hold_too_much(cls, value: Value) -> bool:
        raise NotImplementedError

    def check(self, node: cst.CSTNode, piece: Piece) -> Report | None:
        raise NotImplementedError

    def visit_Call(self, node: cst.CSTNode) -> None:
        """`kept.append(piece)`, `kept += [piece]`, `kept[key] = piece` and `[piece for ...]`"""
        holder, given = store_in(node)
        for keep in self.flow.events(node, Keep):
            if (holder is None and isinstance(node, cst.Call)) or self.flow.is_backpropagated(
                keep.holder
            ) == YES:
                continue
            for value in filter(self.may_hold_too_much, _pieces(keep)):
                spelled = (each for each in self.syntax.walk(*given) if self.flow.value(each) is value)
                if report := self.check(node, Piece(keep, value, holder, next(spelled, None))):
                    report.causes.append(keep.site.statement)
                    report.aside = "and kept here too"

    visit_Assign = visit_AugAssign = visit_ListComp = visit_DictComp = visit_Call

    def named(self, piece: Piece) -> str:
        return self.quoted(piece.holder) if piece.holder else "this comprehension"


def _pieces(keep: Keep) -> Sequence[Value]:
    """What it adds to a container; for a tuple or a dict, its members."""
    if not (keep.addition and keep.is_entry) or keep.addition.value in keep.chain:
        return ()
    added = keep.addition.value
    return added.parents if isinstance(added, Alias) and added.is_whole else [added]
