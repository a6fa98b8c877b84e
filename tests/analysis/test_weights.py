"""What is computed from a model's weights has a graph. Each program is run to see whether that grows."""

import pytest
from analysis_support import check

PROGRAM = """import torch
from torch.nn.utils import parameters_to_vector
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
kept = {}
for x in torch.utils.data.DataLoader(torch.randn(STEPS, 4)):
    model(x.requires_grad_()).sum().backward()
    optimizer.step()
    {}
"""
COPIES = "[each.detach().clone() for each in model.parameters()]"
PAIRS = "for copy, weight in zip(kept, model.parameters()): "
TWIN = "[*(twin := torch.nn.Linear(4, 4).requires_grad_(False)).parameters()]"
ENTRIES = "for name, copy in twin.state_dict({}).items(): "
CALL = "kept.append(torch.func.functional_call(model, {}, x))"


def nodes(text, steps):
    exec(text, names := {"STEPS": steps})
    pending = [each.grad_fn for each in names["kept"]]
    for node in pending:
        pending += {each for each, _ in node.next_functions} - set(pending) if node else ()
    return len(set(pending) - {None})


@pytest.mark.parametrize(
    ("start", "line"),
    [
        (COPIES, PAIRS + "copy.mul_(0.9).add_(weight, alpha=0.1)"),
        (COPIES, PAIRS + "copy.mul_(0.9).add_(weight.data, alpha=0.1)"),
        (COPIES, PAIRS + "copy.data.mul_(0.9).add_(weight.data, alpha=0.1)"),
        (COPIES, PAIRS + "copy -= 0.1 * (copy - weight)"),
        (COPIES, PAIRS + "copy.lerp_(weight, 0.1)"),
        (COPIES, PAIRS + "copy.lerp_(weight.detach(), 0.1)"),
        (TWIN, ENTRIES.format("keep_vars=True") + "copy.lerp_(model.weight.sum(), 0.1)"),
        (TWIN, ENTRIES.format("") + "copy.lerp_(model.weight.sum(), 0.1)"),
        ("[]", "kept.append(parameters_to_vector(model.parameters()))"),
        ("[]", "kept.append(parameters_to_vector(model.parameters()).detach())"),
        ("[]", "kept.append(parameters_to_vector(each.grad for each in model.parameters()))"),
        ("[]", "kept.append(torch.cat([each.flatten() for each in model.parameters()]))"),
        ("[]", "kept.append(torch.cat([each.data.flatten() for each in model.parameters()]))"),
        ("[]", "kept.append(torch.cat([each.grad.flatten() for each in model.parameters()]))"),
        ("[]; model.requires_grad_(False)", "kept.append(parameters_to_vector(model.parameters()))"),
        ("[]; model.bias.requires_grad_(False)", "kept.append(parameters_to_vector(model.parameters()))"),
        ("[]", CALL.format("dict(model.named_parameters())")),
        ("[]", CALL.format("{name: each.detach() for name, each in model.named_parameters()}")),
    ],
)
def test_it_is_reported_if_its_graph_grows(start, line):
    text = PROGRAM.format(start, line)
    assert len(check(text)) == (nodes(text, 6) > nodes(text, 3))
