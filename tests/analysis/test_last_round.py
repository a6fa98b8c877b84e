"""A backward pass after which the loop ends is not repeated. Each program is run to see whether it raises."""

import pytest
from analysis_support import check

EPISODE = """
import torch
policy = torch.nn.RNNCell(4, 4)
optimizer = torch.optim.SGD(policy.parameters(), 0.01)
def play(observations):
    scores, state = [], None
    for x, is_done in observations:
        {step}
        if is_done:
            {loss}.sum().backward()
            optimizer.step()
            {then}
"""


def raises(text):
    exec(text + "observations = [(torch.ones(1, 4), step % 2) for step in range(4)]", names := {})
    try:
        names["play"](names["observations"])
    except RuntimeError:
        return True
    return False


@pytest.mark.parametrize("then", ["break", "return", "continue", "pass"])
@pytest.mark.parametrize(
    ("step", "loss"),
    [("scores.append(policy(x))", "torch.cat(scores)"), ("state = policy(x, state)", "state")],
)
def test_it_is_reported_if_a_later_round_runs_into_the_freed_graph(step, loss, then):
    text = EPISODE.format(step=step, loss=loss, then=then)
    assert len(check(text)) == raises(text)
