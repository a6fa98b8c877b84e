"""Whether a backward pass runs into an earlier round's graph. Each program is run to see if it raises."""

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


AVERAGE = """
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def play(observations):
    prior = torch.ones(4)
    for x, _ in observations:
        with torch.no_grad():
            guess = model(x)
        output = model(x).exp()
        prior = 0.9 * prior + 0.1 * {}.mean(0)
        (output + prior.log()).sum().backward()
        optimizer.step()
"""


@pytest.mark.parametrize("term", ["guess", "output.data", "output.detach()", "output"])
def test_an_average_that_goes_into_the_loss_has_a_graph_only_from_its_terms(term):
    assert len(check(AVERAGE.format(term))) == raises(AVERAGE.format(term))
