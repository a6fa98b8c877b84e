"""Each entry of the closed lists is run in torch, with and without the change that it is said not to show."""

import contextlib
import copy
import io
import re

import pytest
import torch
from gpu.presence import needs_a_gpu
from torch import nn

from torchmemlint.rules.safety import lists

# How to use a tensor `t` in each way whose name is not its own code. It leaves `r`.
USES = {
    "+": "r = (-t + 1 - t / 3) * t ** 2",
    "@": "r = t @ t.T",
    "<": "r = (t < 0.5) | (t == t) | (t >= 1)",
    "[]": "r = t[1:, 0]",
    "for": "_, r, *_ = t",
    "is-None": "r = t is None",
    "bool": "r = bool(t[0, 0]), not t[0, 1]",
    "float": "r = float(t[0, 0])",
    "int": "r = int(t[0, 0])",
    ".item()": "r = t[0, 0].item()",
    "number-format": "r = f'{t[0, 0]:.9f}', '%.9e %d' % (t[0, 0], t[0, 1]), '{:8.3%}'.format(t[0, 0])",
    "print": "r = printed(t)",
    "print a mean": r"r = re.sub(r', grad_fn=<\w+>', '', printed(t.mean(), t[0, 0] / 3))",
    "into a total": "r = torch.zeros(2, 4, 4); r += t; r[0] = t",
    "add to a total": "s = t * 1; s += 2; s[0] = 1; s[1] *= 2; r = s.tolist()",
    "network": "r = nn.Flatten(0)(t)",
    "network with new output": "r = nn.Tanh()(t)",
    ".backward()": "w = torch.ones(4, 4, requires_grad=True); t.backward(w); r = w.grad",
    lists.LOADER: "r = next(iter(torch.utils.data.DataLoader(t, batch_size=1)))",
    lists.DATASET: "r = torch.utils.data.TensorDataset(t)[0][0]",
    "torch.cat": "r = torch.cat([t]), torch.cat([t, t], dim=1)",
    "torch.stack": "r = torch.stack([t, t])",
}
ARGUMENTS = {
    **dict.fromkeys(["softmax", "log_softmax", "unsqueeze", "max", "min"], "1"),
    **dict.fromkeys(["cross_entropy", "nll_loss"], "torch.arange(4)"),
    **dict.fromkeys(["view", "reshape"], "4, 4, 1"),
    "mse_loss": "torch.ones(4, 4)",
    "pow": "1",
    "to": "'cpu'",
}
# The arguments of each layer that has some, and the shape of its input.
LAYERS = {
    "AdaptiveAvgPool2d": ([2], (2, 4, 6, 6)),
    "BatchNorm1d": ([4], (8, 4)),
    "BatchNorm2d": ([4], (2, 4, 6, 6)),
    "Conv1d": ([4, 8, 3], (2, 4, 16)),
    "Conv2d": ([4, 8, 3], (2, 4, 16, 16)),
    "Embedding": ([4, 8], (8,)),
    "LayerNorm": ([64], (8, 64)),
    "Linear": ([64, 32], (5, 7, 64)),
    "LogSoftmax": ([1], (8, 4)),
    "MaxPool2d": ([2], (2, 4, 6, 6)),
    "Softmax": ([1], (8, 4)),
}


def each_of(*sets):
    names = sorted(frozenset().union(*sets))
    return pytest.mark.parametrize(
        "use", [pytest.param(n, marks=needs_a_gpu) if n == ".cuda()" else n for n in names]
    )


def printed(*values):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        print(*values)
    return text.getvalue()


def result_of(use, tensor):
    arguments = ARGUMENTS.get(use.removesuffix("()").rpartition(".")[2], "")
    if use in USES:
        code = USES[use]
    elif use.startswith("."):
        code = f"r = t{use.replace('()', f'({arguments})')}"
    else:
        code = f"r = {use}(t, {arguments})"
    variables = {"t": tensor, "torch": torch, "nn": nn, "re": re, "printed": printed}
    exec(code, variables)
    return variables["r"]


def tensors_in(result):
    return [each for each in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(each)]


def bits(result):
    return [(each.dtype, each.shape, each.tolist()) for each in tensors_in(result)] or result


def all_about(result):
    return bits(result), [(each.requires_grad, each.stride()) for each in tensors_in(result)]


def output(*shape):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(shape or (4, 4), generator=generator).requires_grad_().exp()


def shares_memory(result, tensor):
    return tensor.untyped_storage().data_ptr() in [
        each.untyped_storage().data_ptr() for each in tensors_in(result)
    ]


pytestmark = pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")


@each_of(lists.NO_GRAPH.ends)
def test_it_does_not_show_that_the_graph_is_gone(use):
    assert all_about(result_of(use, output().detach())) == all_about(result_of(use, output()))


@each_of(lists.NO_GRAPH.passes)
def test_it_computes_the_same_bits_without_a_graph(use):
    expected = bits(result_of(use, output()))
    assert bits(result_of(use, output().detach())) == expected
    tensor = output()
    with torch.no_grad():
        assert bits(result_of(use, tensor)) == expected


@each_of(lists.FREED_GRAPH.ends - {"the backward pass"}, lists.FREED_GRAPH.passes)
def test_it_does_not_show_that_the_graph_was_freed(use):
    retained, freed = output(), output()
    retained.sum().backward(retain_graph=True)
    freed.sum().backward()
    assert all_about(result_of(use, freed)) == all_about(result_of(use, retained))


@each_of(lists.ONLY_READ.ends, lists.ONLY_READ.passes)
def test_it_only_reads(use):
    tensor = output()
    result = result_of(use, tensor)
    assert (all_about(tensor), tensor._version, vars(tensor)) == (all_about(output()), 0, {})
    assert use in lists.ONLY_READ.passes or not shares_memory(result, tensor)


@each_of(lists.COPIED.ends, lists.COPIED.passes)
def test_it_does_not_tell_a_copy_from_a_view(use):
    view = output(4, 9, 4)[:, 0]
    seen = all_about if use in lists.COPIED.ends else bits
    assert seen(result_of(use, view.clone())) == seen(result_of(use, view))


@each_of(lists.FACTORIES)
def test_a_factory_gives_a_new_tensor_without_a_graph(use):
    name, source = use.removeprefix("torch."), output()[0, 0]
    arguments = {
        "Tensor": [[source]],
        "tensor": [[source]],
        "full": [(2,), source.item()],
        "randint": [2, (2,)],
    }
    made = getattr(torch, name)(*arguments.get(name, [2]))
    assert not made.requires_grad
    assert not shares_memory(made, source)


@pytest.mark.parametrize("training", [False, True])
@each_of(lists.LAYERS, lists.MOST_ARGUMENTS)
def test_a_layer_only_computes_and_does_so_alike_without_gradients(use, training):
    name = use.removeprefix("torch.nn.")
    arguments, shape = LAYERS.get(name, ([0.5] * lists.MOST_ARGUMENTS.get(use, 0), (8, 4)))
    layer = getattr(nn, name)(*arguments).train(training)
    given = output(*shape) - 1.5
    if name == "Embedding":
        given = given.abs().long()
    elif name == "Linear":
        given = given.transpose(0, 1)
    targets = [torch.ones(shape) / 4] if name.endswith("Loss") else []

    def run(tensor, with_gradients):
        twin = copy.deepcopy(layer)
        torch.manual_seed(0)
        with torch.set_grad_enabled(with_gradients):
            result = twin(tensor, *targets)
        assert use in lists.SHARING_LAYERS or not shares_memory(result, tensor)
        return bits((result, torch.rand(1), *twin.state_dict().values())), vars(twin).keys()

    assert run(given, False) == run(given.detach(), True) == run(given, True)
    assert given._version == 0


ITEM_USES = {
    "[]": "t[0]",
    "[]+=": "t[0] += 0",
    "for": "for _ in t: pass",
    "*": "[*t]",
    ".values()": "list(d.values())",
    ".items()": "list(d.items())",
    "enumerate": "list(enumerate(t))",
    "zip": "list(zip(t))",
    lists.LOADER: "list(torch.utils.data.DataLoader(t))",
}


@each_of(lists.SAME_TOTALS.ends)
def test_it_leaves_a_container_its_items(use):
    item = torch.ones(2)
    variables = {"t": [item], "d": {"key": item}, "torch": torch}
    exec(ITEM_USES.get(use, f"{use}(t)"), variables)
    assert [id(each) for each in (*variables["t"], *variables["d"].values())] == [id(item)] * 2


NETWORK_USES = {
    "call": "n(torch.ones(2))",
    "optimize": "torch.optim.SGD(n.parameters(), 0.1).step()",
    ".load_state_dict()": "n.load_state_dict(nn.Linear(2, 2).state_dict(), strict=True)",
    "[]": "nn.Sequential(n)[0]",
    lists.SEQUENTIAL: "nn.Sequential(n)",
    ".to()": "n.to('cpu')",
    "the move": "n.to('cpu')",
}
# These name a part of one of the file's own classes. The composed programs run them.
OF_OWN_CLASSES = {"field", "weight", "set-up"}


@each_of((lists.SAME_LAYERS.ends | lists.SAME_LAYERS.passes | lists.SAME_DEVICE.passes) - OF_OWN_CLASSES)
def test_it_leaves_a_network_its_weights_and_adds_no_hook(use):
    def state(network):
        others = {
            name: value for name, value in vars(network).items() if name not in ("training", "_parameters")
        }
        return [id(each) for each in network.parameters()], repr(others)

    network = nn.Linear(2, 2)
    before = state(network)
    exec(NETWORK_USES.get(use, f"n{use}"), {"n": network, "torch": torch, "nn": nn})
    assert state(network) == before


def test_loading_weights_copies_them_from_any_device():
    assert lists.Harmless(frozenset({"load_state_dict"}), frozenset({"[]"})) == lists.ON_HOST
    network, checkpoint = nn.Linear(2, 2, device="meta"), {"model": nn.Linear(2, 2).state_dict()}
    with pytest.warns(UserWarning, match="copying from a non-meta parameter"):
        network.load_state_dict(checkpoint["model"])
    assert network.weight.is_meta
