"""A line lowers to the same nodes through its shape as when libcst parses it whole."""

import dataclasses

import pytest
from analysis_support import PROGRAMS

from torchmemlint.syntax import nodes, shapes
from torchmemlint.syntax.outline import Line, Source

AWKWARD = [
    "x = 1or-y",
    "x = [0x1for y in z]",
    "x = 1_000 + 1e-3 + .5 + 2. + 3j + 0b1 + 00",
    "x = a[0].b.c.d(e . f, g=h.i)",
    "x = 1 .real + 'a'.upper().b.c",
    "x = r'a\\'' + b\"#\" + '''\n$'\n''' + '' + Rb''",
    "x = ('a'  # it's\n     'b')",
    "x = y if'a'else z or'b'",
    "x = f'{a.b!r:>{width}}' + 'c'",
    "x = lambda a, *b, c=None, **d: True",
    "x = a \\\n    .b",
    "größe = ℘ + नाम",
    "match = case.type",
    "match(a.b)",
    "case[0]: int = 1",
    "type X = int",
    "def f[T: (a, b), *U, **V = c](x: Optional[T], y: a.B | None): return x",
    "class A[T](B): pass",
    "x = t'{a.b}' + t'c'",
    "try: a\nexcept b, c: d",
    "try: a\nexcept* b: d",
    "from ..a.b import (c as d,\n e)",
    "from .import a",
    "import a.b.c, d.e as f",
    "global a, b",
    "for a, (b, *c) in d: e = f; del g",
    "with a as b, c as (d, e): yield from f",
    "@a.b(c)\nasync def f(a: b.C = 1, /, *, d) -> None: return await e",
    "class A(b.C, metaclass=D): pass",
    "if a: b\nelif c.d: e\nelse: f",
    "try: a\nexcept b.C as d: e\nelse: f\nfinally: g",
    "match a.b:\n    case [c]: d\n    case .5:\n        e",
]


def plain(node):
    if isinstance(node, nodes.Define):
        return node.block.name, plain(node.block.statements)
    if isinstance(node, Line):
        return node.index
    if dataclasses.is_dataclass(node):
        return type(node).__name__, [plain(getattr(node, field.name)) for field in dataclasses.fields(node)]
    return [plain(each) for each in node] if isinstance(node, list | tuple) else node


def lowered(blocks):
    return [
        (plain(block.statements), lowered(block.children if block.kind == "class" else []))
        for block in blocks
    ]


def both_ways(text, monkeypatch):
    through_shapes = lowered(Source("a.py", text).blocks)
    with monkeypatch.context() as patch:
        patch.setattr(shapes, "shape_of", lambda line: None)
        return through_shapes, lowered(Source("a.py", text).blocks)


@pytest.mark.parametrize("text", AWKWARD)
def test_awkward_lines(text, monkeypatch):
    through_shapes, whole = both_ways(text, monkeypatch)
    assert through_shapes == whole


def test_every_fixture(monkeypatch):
    for path in PROGRAMS:
        through_shapes, whole = both_ways(path.read_text(), monkeypatch)
        assert through_shapes == whole, path


def test_lines_that_differ_only_in_names_and_literals_share_a_shape():
    first, second = Source("a.py", "self.fc = nn.Linear(8, 2)\nx = open('a',\n  mode)  # why\n").lines
    assert shapes.shape_of(first) == ("$ = $($, $)", ["self.fc", "nn.Linear", "8", "2"])
    assert shapes.shape_of(second) == ("$ = $($, $)", ["x", "open", "'a'", "mode"])
