"""What a snippet keeps, assumes and may not do. Comments give each verdict and a part of its reason."""

import json
import shutil
import socket
from types import SimpleNamespace

import pytest
from confirm.harness import CASES, at, confirm, marked, verdicts_in, write

PROGRAMS = CASES.parent / "confirm" / "snippets"
LINES = verdicts_in(PROGRAMS)
CLAIMED = marked(PROGRAMS, r"claim (\w+) (\w+): (.*)")
CELLS = [
    "%matplotlib inline\nimport torch\nnet = torch.nn.Linear(4, 4)",
    "total = 0\nfor _ in range(50):\n    q = net(torch.ones(4)).sum()\n    q.backward()\n    total += q",
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = shutil.copytree(PROGRAMS, tmp_path_factory.mktemp("snippets") / "project")
    folder = tmp_path_factory.mktemp("untouched")
    (folder / "precious").write_text("kept")
    cells = [
        {"cell_type": "markdown", "source": "# Title"},
        *({"cell_type": "code", "source": cell} for cell in CELLS),
    ]
    (project / "study.ipynb").write_text(json.dumps({"cells": cells}))
    with socket.create_server(("127.0.0.1", 0)) as server:
        for path in project.glob("*.py"):
            text = path.read_text().replace("FOLDER", folder.as_posix())
            path.write_text(text.replace("PORT", str(server.getsockname()[1])))
        files = sorted(project.rglob("*"))
        outcome = confirm(
            project,
            "study.ipynb",
            "uncalled.py",
            "--suspects",
            "--steps",
            24,
            "--at",
            "study.ipynb:cell3:5",
            *at(LINES),
            *at((path, f"{line}:{match[1]}") for path, line, match in CLAIMED),
        )
        yield SimpleNamespace(outcome=outcome, folder=folder, server=server, project=project, files=files)


@pytest.mark.parametrize(("path", "line", "verdict", "phrase"), LINES)
def test_verdict(run, path, line, verdict, phrase):
    result = run.outcome.result(path, line)
    assert (result["verdict"], phrase in result["reason"]) == (verdict, True), result


@pytest.mark.parametrize(("path", "line", "match"), CLAIMED)
def test_a_line_is_tried_for_one_rules_claim(run, path, line, match):
    code, verdict, phrase = match.groups()
    result = run.outcome.result(path, line, code=code)
    assert (result["verdict"], result["collected"]) == (verdict, None), result
    assert phrase in result["reason"]


@pytest.mark.parametrize(
    ("code", "complaint"), [("TML999", "no rule TML999"), ("TML301", "not about what a line stores")]
)
def test_a_claim_that_no_line_can_be_tried_for(code, complaint):
    outcome = confirm(PROGRAMS, "--at", f"claims.py:11:{code}")
    assert outcome.status == 2 and complaint in outcome.stderr


@pytest.mark.parametrize(("path", "line", "match"), marked(PROGRAMS, r"(TML\d+) (\w+)"))
def test_rules_are_confirmed_in_code_that_nothing_calls(run, path, line, match):
    assert run.outcome.result(path, line, code=match[1])["verdict"] == match[2]


def test_a_snippet_has_no_side_effect(run):
    assert run.outcome.result("side_effects.py")["verdict"] == "grows"
    assert [(path.name, path.read_text()) for path in run.folder.iterdir()] == [("precious", "kept")]
    assert sorted(run.project.rglob("*")) == run.files
    assert "a snippet's output" not in run.outcome.stdout + run.outcome.stderr
    run.server.setblocking(False)
    with pytest.raises(BlockingIOError):
        run.server.accept()


def test_assumptions_name_what_was_made_up(run):
    def assumptions(phrase):
        (line,) = (line for path, line, _, text in LINES if (path, text) == ("context.py", phrase))
        return " ".join(run.outcome.result("context.py", line)["assumptions"])

    assert "a small trainable module stands in for `objective`" in assumptions("`history`")
    assert "taken as true: `step % options.log_every == 0`" in assumptions("`history`")
    assert "Stand-in sizes were given to `torch.nn.Linear`" in assumptions("`self.mean`")


def test_notebook_lines_count_within_their_cell(run):
    flagged, given = (run.outcome.result("study.ipynb", code=code) for code in ("TML101", None))
    assert [(it["cell"], it["line"], it["verdict"]) for it in (flagged, given)] == [(3, 5, "grows")] * 2
    assert flagged["fixed"]["verdict"] == "none"


@pytest.mark.slow
def test_a_snippet_that_hangs_loses_only_itself(tmp_path):
    loop = "import torch\nw = torch.ones(1, requires_grad=True)\nkept = []\nfor _ in range(50):\n"
    write(
        tmp_path,
        {
            "hangs.py": loop + "    kept.append(sum(range(10**14)))",
            "leaks.py": loop + "    kept.append(w * 2)",
        },
    )
    outcome = confirm(tmp_path, "--timeout", 3, "--steps", 8, "--at", "hangs.py:5", "--at", "leaks.py:5")
    assert "--timeout" in outcome.result("hangs.py", verdict="inconclusive")["reason"]
    assert outcome.result("leaks.py")["verdict"] == "grows"


def test_graphs_that_pile_up_within_an_update_are_not_refuted(tmp_path):
    program = """
        import torch
        policy = torch.nn.Linear(8, 1)
        for update in range(50):
            values = []
            for _ in range({}):
                values.append(policy(torch.randn(16, 8)))
            (policy(torch.randn(16, 8)) - torch.cat(values).detach().mean()).sum().backward()
    """
    write(tmp_path, {"long.py": program.format(2000), "short.py": program.format(5)})
    outcome = confirm(tmp_path, "--steps", 8, "--at", "long.py:6:TML102", "--at", "short.py:6")
    assert outcome.result("long.py", code="TML102")["verdict"] == "grows"
    assert any("line 5 piles up" in each for each in outcome.result("short.py")["assumptions"])


def test_without_torch_it_says_what_to_install(tmp_path):
    write(
        tmp_path, {"bare/torch.py": "raise ModuleNotFoundError('No module named torch')", "a.py": "kept = []"}
    )
    outcome = confirm(tmp_path, "--at", "a.py:1", environment={"PYTHONPATH": str(tmp_path / "bare")})
    assert (outcome.status, outcome.stdout) == (2, "")
    assert "pip install torch" in outcome.stderr
    assert "--python" in outcome.stderr


def test_asking_for_a_gpu_that_is_not_there_is_an_error(tmp_path):
    write(tmp_path, {"a.py": "kept = []"})
    outcome = confirm(tmp_path, "--at", "a.py:1", device="cuda", environment={"CUDA_VISIBLE_DEVICES": ""})
    assert (outcome.status, outcome.stdout) == (2, "")
    assert "no such GPU" in outcome.stderr
