"""What is called a small model saves little for its backward pass when it really runs."""

import random

import pytest
import torch
from analysis_support import check

MODEL = """
from torch import nn

model = nn.Sequential({layers})
"""
EVALUATION = """
from torch.utils.data import DataLoader
from torchvision import datasets

model.eval()
for x, y in DataLoader(datasets.CIFAR10("data"), batch_size={batch}):
    print((model(x).argmax(1) == y).sum().item())
"""
LIMIT = 10e6


def layers_of(dice):
    layers, channels, side = [], 3, 32
    for _ in range(dice.randrange(4)):
        wider, stride = dice.choice([4, 16, 64]), dice.choice([1, 1, 2])
        written = (stride, stride) if channels > 3 else stride
        layers += [f"nn.Conv2d({channels}, {wider}, 3, {written}, 1)", "nn.ReLU()"]
        channels, side = wider, side // stride
        if dice.random() < 0.3:
            layers.append(f"nn.BatchNorm2d({channels})")
        if stride == 1 and dice.random() < 0.5:
            layers.append("nn.MaxPool2d(2)")
            side //= 2
    width, depth = dice.choice([32, 512]), dice.choice([1, 12])
    hidden = f"*[nn.Sequential(nn.Linear({width}, {width}), nn.Tanh()) for _ in range({depth})]"
    return ", ".join([*layers, "nn.Flatten()", f"nn.Linear({channels * side**2}, {width})", hidden])


def bytes_saved(source, make_input):
    names, saved = {}, {}
    with torch.device("meta"):
        exec(source, names)
        batch = make_input()

    def note(tensor):
        storage = tensor.untyped_storage()
        saved[id(storage)] = storage

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        names["model"].eval()(batch)
    given = {id(each.untyped_storage()) for each in (batch, *names["model"].parameters())}
    return sum(storage.nbytes() for key, storage in saved.items() if key not in given)


@pytest.mark.parametrize("data", ["CIFAR10", "ImageFolder"])
@pytest.mark.parametrize("seed", range(30))
def test_a_model_is_called_small_as_its_saved_tensors_show(seed, data):
    """For a folder of images, only the model shows their size."""
    dice = random.Random(seed)
    model, batch = MODEL.format(layers=layers_of(dice)), dice.choice([4, 32, 256, 2048])
    (finding,) = check(model + EVALUATION.format(batch=batch).replace("CIFAR10", data), suspects=True)
    saved = bytes_saved(model, lambda: torch.empty(batch, 3, 32, 32))
    assert saved < 2 * LIMIT if finding.suspect else saved > LIMIT / 3


TRAINING = """
import torch

x, losses = torch.ones(2, 3, 32, 32), []
for _ in range({rounds}):
    loss = model(x).pow(2).mean()
    loss.backward()
    losses.append(loss)
"""
# With glibc's `mallinfo2`, for linear layers and their activations.
BYTES_OF_A_NODE = 700


def nodes_kept(source):
    """Those of one graph. The weights' own are shared among all graphs."""
    names = {}
    with torch.device("meta"):
        exec(source + TRAINING.format(rounds=1), names)
    nodes = [names["loss"].grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each and not hasattr(each, "variable")]
    return len(nodes)


@pytest.mark.parametrize("seed", range(12))
def test_freed_graphs_are_called_few_as_their_nodes_show(seed):
    dice = random.Random(seed)
    model, rounds = MODEL.format(layers=layers_of(dice)), dice.choice([50, 500, 5000])
    (finding,) = check(model + TRAINING.format(rounds=rounds), suspects=True)
    kept = rounds * nodes_kept(model) * BYTES_OF_A_NODE
    assert kept < 2 * LIMIT if finding.suspect else kept > LIMIT / 3


READER = """
import torch
from torch import nn
from torch.utils.data import DataLoader


class Recurrence(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cell = nn.{cell}(width, width)

    def forward(self, sequences):
        state, states = None, []
        for position in sequences.unbind(1):
            state = self.cell(position, state)
            states.append(state)
        return torch.stack(states, 1)


class Tagger(nn.Module):
    def __init__(self, width, tags):
        super().__init__()
        self.embed, self.body = nn.Embedding(100, width), Recurrence(width)
        self.head = nn.Linear(width, len(tags))

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens))).log_softmax(-1)


def batches(texts, size):
    yield from DataLoader(texts, batch_size=size)


model = Tagger({width}, "abcdefgh")
"""
TAGGING = """
model.eval()
for tokens in batches(texts, {batch}):
    print(model(tokens).argmax(-1).tolist())
"""


@pytest.mark.parametrize("cell", ["RNNCell", "GRUCell"])
@pytest.mark.parametrize(("width", "batch"), [(16, 16), (32, 64), (256, 256), (1024, 64)])
def test_a_model_of_sequences_is_called_small_as_its_saved_tensors_show(cell, width, batch):
    model = READER.format(cell=cell, width=width)
    (finding,) = check(model + TAGGING.format(batch=batch), suspects=True)
    saved = bytes_saved(model, lambda: torch.zeros(batch, 32, dtype=torch.long))
    assert saved < LIMIT if finding.suspect else saved > LIMIT / 2


def test_a_helper_is_not_excused_by_the_small_model_of_another_file(tmp_path):
    helper = """
def fit(model, loader, optimizer):
    for x in loader:
        model(x).sum().backward(retain_graph=True)
        optimizer.step()
"""
    use = "from torch import nn\nfit(nn.Linear(4, 4), loader, optimizer)\n"
    (tmp_path / ".git").mkdir()
    (tmp_path / "helper.py").write_text(helper)
    (tmp_path / "demo.py").write_text("from helper import fit\n" + use)
    assert [each.code for each in check(helper, tmp_path / "helper.py")] == ["TML105"]


@pytest.mark.parametrize(
    "saving", ["torch.save()", "torch.save(f='a.pt', obj=model)", "torch.save(model, 'a.pt')"]
)
def test_a_model_that_is_read_back_has_the_size_of_the_one_saved(saving):
    model = MODEL.format(layers="nn.Linear(32, 4)") + f"import torch\n{saving}\nmodel = torch.load('a.pt')\n"
    (finding,) = check(model + EVALUATION.format(batch=16), suspects=True)
    assert bool(finding.suspect) == ("model" in saving)


OF_UNKNOWN_WIDTH = """
import torch
from torch import nn


class Dense(nn.modules.module.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width, width)), nn.Parameter(torch.ones(width))

    def forward(self, x):
        return x @ self.weight + self.bias


class Stack(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList([{layer} for _ in range({depth})])

    def forward(self, x):
        {forward}


model = Stack(len(__import__("os").sep) * 64)
"""
ONCE = "for layer in self.layers: x = layer(x).tanh()\n        return x"
UNROLLED = "for _ in range(20): x = self.layers[0](x).tanh()\n        return x"


@pytest.mark.parametrize("layer", ["nn.Linear(width, width)", "Dense(width)"])
@pytest.mark.parametrize(("depth", "forward"), [(1, ONCE), (4, ONCE), (12, ONCE), (1, UNROLLED)])
def test_a_model_is_called_shallow_if_it_saves_little_more_than_its_output(layer, depth, forward):
    model = OF_UNKNOWN_WIDTH.format(layer=layer, depth=depth, forward=forward)
    (finding,) = check(model + TAGGING.format(batch=8).replace("batches(texts, 8)", "loader"), suspects=True)
    outputs_saved = bytes_saved(model, lambda: torch.empty(8, 64)) / (8 * 64 * 4)
    assert bool(finding.suspect) == (outputs_saved <= 4)
