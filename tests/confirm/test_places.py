import ast
import copy
import textwrap

import pytest

from torchmemlint.findings import Span
from torchmemlint.measure.confirm.holders import holders_of
from torchmemlint.measure.confirm.places import Places
from torchmemlint.runtime.confirm.instrument import instrument


@pytest.mark.parametrize(
    ("statement", "holders"),
    [
        ("total += loss", ["total"]),
        ("out, (self.h, *rest) = rnn(x)", ["out", "self.h", "rest"]),
        ("totals['fit'] += loss", ["totals['fit']"]),
        ("totals[name]['fit'] += loss", ["totals"]),
        ("self.mean[:] = new", ["self.mean"]),
        ("self.mean.mul_(0.9).add_(new)", ["self.mean"]),
        ("stats.get('loss').add_(loss)", ["stats"]),
        ("next(meters).total += loss", ["next"]),
        ("next(stream).mean()", ["next", "stream"]),
        ("remember(history, loss)", ["remember", "history", "loss"]),
    ],
)
def test_a_holder_calls_nothing_and_is_the_same_place_at_each_step(statement, holders):
    assert list(holders_of(ast.parse(statement).body[0])) == holders


@pytest.mark.parametrize(
    "source",
    [
        """
        for epoch in epochs:
            for x in loader:  # step
                for t in times:
                    total += f(x, t)  # at
                total.backward()
        """,
        """
        for epoch in epochs:
            for x in training:
                f(x).backward()
            for x in validation:  # step
                for name, value in f(x).items():
                    totals[name] += value  # at
        """,
        """
        def forward(self, x):  # step
            for layer in self.layers:
                self.seen.append(layer(x))  # at
        """,
    ],
)
def test_the_step_of_a_line(source):
    lines = textwrap.dedent(source).split("\n")
    line, step = (
        next(n for n, text in enumerate(lines, 1) if text.endswith(mark)) for mark in ("# at", "# step")
    )
    assert Places("\n".join(lines)).site_on(0, "a.py", line).step[0] == step


def test_a_site_follows_its_statement_through_a_fix():
    old = Places("é = 1\nout = torch.Tensor()\nfor x in xs:\n    out = torch.cat([out, f(x)])\n")
    new = Places(
        "é = 1\nout = []\nwith off():\n    for x in xs:\n        out.append(f(x))\nout = torch.cat(out)\n"
    )
    moved = new.moved(old.site_on(0, "a.py", 4), old)
    assert (moved.statement, moved.step, moved.holders) == ((5, 8), (4, 4), ("out",))


def test_a_statement_that_the_fix_hoists_has_no_site():
    old = Places("for x in xs:\n    model.cuda()\n    model(x)\n")
    assert Places("model.cuda()\nfor x in xs:\n    model(x)\n").moved(old.site_on(0, "a.py", 2), old) is None


def test_with_the_move_hoisted_no_other_call_is_timed_for_it():
    old = Places("for x in xs:\n    y = model(table.cuda())\n")
    new = Places("table = table.cuda()\nfor x in xs:\n    y = model(table)\n")
    site = old.site_of(0, "a.py", "duration", Span(2, 15, 2, 27), None, None)
    assert ".begin() or table.cuda()" in ast.unparse(instrument(copy.deepcopy(old.tree), "a.py", [site]))
    assert ".begin()" not in ast.unparse(instrument(new.tree, "a.py", [new.moved(site, old)]))
