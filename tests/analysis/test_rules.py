"""A rule is one file, and it is the rule that decides."""

import re
import shutil
from pathlib import Path

import example_rule
import pytest
from analysis_support import PROGRAMS, applied, check, expectations, places

from torchmemlint.analysis.flow.answers import NO, UNKNOWN, YES, maybe
from torchmemlint.registry import RULES, discover
from torchmemlint.rules import load, visiting
from torchmemlint.rules.rule import Rule

ROOT = Path(__file__).parents[2]
ALL = [load(code) for code in RULES]
TEXTS = sorted((path.read_text() for path in PROGRAMS), key=len)
MATCHERS = [
    (rule, method)
    for rule in ALL
    for method in dir(rule)
    if re.match("visit_|on_visit$", method) and getattr(rule, method) is not getattr(Rule, method)
]
TRAINING = """\
import torch
FREE = {free}
def clear(optimizer, free):
    optimizer.zero_grad(set_to_none=free)
def train(model, loader, optimizer):
    for x in loader:
        clear(optimizer, FREE)
        model(x).sum().backward()
        optimizer.step()
"""


def test_a_rule_from_outside_the_package_gets_its_finding_and_its_fix():
    rules, text = [*ALL, example_rule.GradientsKept], TRAINING.format(free=False)
    [finding] = check(text, rules=rules)
    assert (finding.code, finding.span.line, finding.trail[0].span.line) == ("TML901", 4, 6)
    fixed = applied(text, finding.fix)
    assert "optimizer.zero_grad(set_to_none=True)" in fixed
    assert check(fixed, rules=rules) == check(TRAINING.format(free=True), rules=rules) == check(text) == ()


def test_that_rule_is_short_and_the_guide_shows_all_of_it():
    code = Path(example_rule.__file__).read_text()
    assert code.count("\n") < 60
    assert code in (ROOT / "docs" / "contributing.md").read_text()


def test_a_rule_is_found_by_its_file_alone(tmp_path):
    (tmp_path / "graphs").mkdir()
    shutil.copy(example_rule.__file__, tmp_path / "graphs" / "new.py")
    assert discover(str(tmp_path), "rules") == {"TML901": ("TML901", "gradients-kept", "rules.graphs.new")}


def test_every_file_that_has_a_page_is_found_as_a_rule():
    pages = [path for path in (ROOT / "torchmemlint" / "rules").rglob("*.py") if "## Bad" in path.read_text()]
    assert sorted(path.stem for path in pages) == sorted(rule.name.replace("-", "_") for rule in ALL)


def marked(text, code):
    return {place for place in expectations(text, ("expect", "suspect"))[0] if place[1] == code}


@pytest.mark.parametrize(("rule", "method"), MATCHERS, ids=lambda each: getattr(each, "code", each))
def test_a_fixture_fails_without_each_matcher(rule, method, monkeypatch):
    monkeypatch.setattr(rule, method, getattr(Rule, method))
    # What is remembered of a rule without its matcher must not reach later tests.
    monkeypatch.setattr(visiting, "_visits", visiting._visits.__wrapped__)
    # Only a statement of that kind can show it, which spares checking the other fixtures.
    sign = {"visit_AnnAssign": r": [\w.]+ = .*# expect", "visit_NamedExpr": ":=", "visit_AugAssign": r"\+="}
    texts = (each for each in TEXTS if marked(each, rule.code) and re.search(sign.get(method, ""), each))
    assert any(marked(text, rule.code) - places(check(text, suspects=True)) for text in texts)


def test_a_total_that_its_rule_does_not_claim_is_still_reported():
    text = (
        TRAINING.format(free=True)
        + "        total = 0\n        for y in loader:\n            total += model(y)\n"
    )
    others = [rule for rule in ALL if rule.code != "TML101"]
    assert [each.code for each in (*check(text), *check(text, rules=others))] == ["TML101", "TML102"]


def test_what_a_rule_declines_to_notice_it_would_not_have_reported(monkeypatch):
    texts = [next(each for each in TEXTS if marked(each, code)) for code in RULES]
    found = [check(each, suspects=True) for each in texts]
    for rule in ALL:
        monkeypatch.setattr(rule, "notices", lambda flow, site, event: True)
    assert [check(each, suspects=True) for each in texts] == found


def test_answers_combine_to_the_weaker_or_the_stronger_and_keep_their_reason():
    doubt = maybe("it may be small")
    assert (YES & doubt, doubt & NO, doubt & UNKNOWN) == (doubt, NO, UNKNOWN)
    assert (YES | doubt, doubt | NO, UNKNOWN | doubt) == (YES, doubt, doubt)
    assert (~YES, ~NO, ~doubt, ~UNKNOWN) == (NO, YES, doubt, UNKNOWN)
