"""The level and the stated cost follow what was measured for each kind of leak."""

import pytest
from analysis_support import FIXTURES, check


@pytest.mark.parametrize(
    ("name", "level", "cost"),
    [
        ("total_after_backward", "warning", "host memory"),
        ("total_in_meter", "warning", "host memory"),
        ("weight_average", "warning", "host memory"),
        ("total_without_backward", "error", "device"),
        ("total_of_side_metric", "error", "device"),
        ("state_across_backward", "error", "raises"),
        ("state_with_retain_graph", "error", "retained"),
        ("eval_with_gradients", "warning", "peak"),
        ("module_moved_every_step", "note", "allocates nothing"),
    ],
)
def test_level_and_cost(name, level, cost):
    finding = check((FIXTURES / "cases" / f"{name}.py").read_text())[0]
    assert finding.level == level
    assert cost in finding.cost


def test_the_trail_says_when_a_name_is_all_the_evidence():
    (finding,) = check((FIXTURES / "cases/fragments/total_with_conventional_names.py").read_text())
    assert "`model` is taken for a module" in finding.trail[0].label


def test_the_trail_leads_into_the_file_that_keeps_the_value():
    path = FIXTURES / "projects/src_layout/train.py"
    assert check(path.read_text(), path)[0].trail[-1].path.endswith("average.py")
