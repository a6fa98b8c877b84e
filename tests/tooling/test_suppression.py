import pytest
from tooling.programs import BROKEN, LEAKY, LEAKY_AND_SLOW

from torchmemlint.source.splicing import splice
from torchmemlint.source.suppression import Suppressions, ignoring_edit


def silenced(text, code="TML101"):
    suppressions = Suppressions(text)
    return [line for line in range(1, text.count("\n") + 2) if suppressions.cover(code, line)]


@pytest.mark.parametrize(
    "comment",
    [
        "# noqa",
        "#NOQA:TML101",
        "# noqa: E501, TML101 because of the report",
        "# noqa: TML1",
        "# noqa: graph-in-total",
        "# type: ignore  # noqa: TML101",
        "# torchmemlint: ignore",
        "# torchmemlint: ignore - the loop is short",
        "# torchmemlint:ignore [TML102, graph-in-total] a reason",
        "# noqa: E501  # torchmemlint: ignore[TML101]",
    ],
)
def test_comments_that_silence_their_line(comment):
    assert silenced(f"a\nb  {comment}\nc") == [2]


@pytest.mark.parametrize(
    "line",
    [
        "b  # noqa: E501",
        "b  # noqa: TML102",
        "b  # noqa: E501 not TML101",
        "b  # noqa: all is well",
        "b  # torchmemlint: ignore[TML102]",
        "b  # flake8: noqa",
        "b = '# noqa'",
        'b = """\n# torchmemlint: ignore-file\n"""',
        "b = 'it\\'s # noqa'",
    ],
)
def test_text_that_silences_nothing(line):
    assert silenced(f"a\n{line}\nc") == []


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("f(\n a,\n b,\n)  # noqa: TML101\nc", [1, 2, 3, 4]),
        ("f(\n a,  # noqa: TML101\n b,\n)", [2]),
        ("a = \\\n b  # noqa\nc", [1, 2]),
        ("# torchmemlint: ignore[TML101]\n# why\nf(\n a)\nc", [3, 4]),
        ("f(\n # torchmemlint: ignore[TML101]\n a,\n b)", [3]),
        ("for a in b:  # noqa\n    c", [1]),
        ("f'{d['k']}'\nb  # noqa\nc", [2]),
        ("a\n# torchmemlint: ignore-file[TML101]\nb", [1, 2, 3]),
        ("# flake8: noqa\nb", [1, 2]),
        ("# flake8: noqa: E501\nb", []),
    ],
)
def test_reach(text, lines):
    assert silenced(text) == lines


@pytest.mark.parametrize(
    ("comment", "complaint"),
    [
        ("ignore[TLM101]", "unknown rule `TLM101`; did you mean `TML101`?"),
        ("ignore TML102", "name the rules in square brackets"),
        ("ignore[TML101", "name the rules in square brackets"),
        ("ignore[]", "name the rules in square brackets"),
        ("ignor[TML101]", "did you mean `ignore`?"),
        ("disable=TML101", "write `ignore[CODE]`"),
    ],
)
def test_a_mistyped_comment_warns_and_silences_nothing(project, comment, complaint):
    project.write("train.py", LEAKY.replace("+= loss", f"+= loss  # torchmemlint: {comment}"))
    result = project.check()
    assert result.status == 1
    assert result.err.startswith("train.py:13: warning: ")
    assert complaint in result.err


def test_a_silenced_finding_is_neither_reported_nor_fixed(project):
    text = LEAKY_AND_SLOW.replace("+= loss", "+= loss  # noqa: TML101")
    project.write("train.py", text)
    assert project.findings() == ["train.py:9:5 TML201"]
    project.check("--fix")
    assert "total += loss  # noqa" in project.read("train.py")


def test_a_silenced_file_need_not_parse(project):
    project.write("template.py", "# torchmemlint: ignore-file\n" + BROKEN)
    assert project.check().status == 0


@pytest.mark.parametrize("text", ["a\n", "a  # why\n", "a = \\\n b\n", "a = '''\n'''", "f(\n a)\n"])
def test_the_ignoring_edit_works_on_any_statement(text):
    edited = splice(text, [ignoring_edit(text, "TML101", 1)])
    compile(edited, "edited", "exec")
    assert 1 in silenced(edited)
    assert silenced(edited, "TML102") == []
