"""Programs that are both run and checked: there is a finding exactly if what they keep has a graph."""

import pytest
import torch
from analysis_support import check

pytestmark = pytest.mark.filterwarnings("ignore")

PROGRAM = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn.utils.rnn import pad_sequence

model = nn.Linear(4, 4)
{setup}
loader = torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=4)
kept = []
for x in loader:
    out = model(x)
    labels = x.argmax(1)
    kept.append({value})
    out.sum().backward()
print(kept)
"""


def kept_codes(text):
    return [finding.code for finding in check(text) if finding.code in ("TML101", "TML102", "TML103")]


def run(text):
    names = {}
    exec(text, names)
    return names


def assert_verdict(has_graph, value, setup=""):
    text = PROGRAM.format(value=value, setup=setup)
    last = run(text)["kept"][-1]
    assert getattr(last[0] if isinstance(last, tuple) else last, "requires_grad", False) == has_graph
    assert kept_codes(text) == ["TML102"] * has_graph


@pytest.mark.parametrize(
    "value",
    [
        "torch.as_tensor([out.sum(), out.mean()])",
        "out.type('torch.LongTensor')",
        "out.type(torch.ShortTensor)",
        "out.type()",
        "torch.where(out)",
        "out.type_as(labels)",
        "out.to(labels)",
        "out.to(dtype=torch.int32)",
        "torch.tensor(out)",
        "out.new_tensor(out)",
        "out.numpy(force=True)",
        "out.max(1).indices",
        "out.nanmedian(1)[1]",
        "out.cummax(1)[1]",
        "Normal(out, 1).sample()",
        "torch.autograd.Variable(out)",
        "torch.linalg.matrix_rank(out)",
        "torch.linalg.inv_ex(out).info",
        "torch.special.bessel_j0(out)",
        "torch.zeros(4, 4).copy_(out.data)",
        "torch.bucketize(out, x[0])",
    ],
)
def test_no_graph(value):
    assert_verdict(False, value)


@pytest.mark.parametrize(
    "value",
    [
        "torch.as_tensor(out)",
        "torch.Tensor(out)",
        "out.type('torch.DoubleTensor')",
        "out.type_as(x)",
        "torch.where(out > 0, out, x)",
        "out.round()",
        "out.max(1).values",
        "out.nanmedian()",
        "torch.linalg.norm(out)",
        "torch.linalg.svd(out)[1]",
        "torch.fft.rfft(out)",
        "torch.special.expit(out)",
        "torch.std_mean(out)[0]",
        "torch.quantile(out, 0.5)",
        "pad_sequence([out, out])",
        "Normal(out, 1).rsample()",
        "kl_divergence(Normal(out, 1), Normal(x, 1))",
        "F.ctc_loss(out[:, None], labels[None, :1] + 1, (4,), (1,))",
        "F.embedding(labels, out)",
        "F.batch_norm(out, None, None, training=True)",
        "F.grid_sample(out[None, None], x.view(1, 2, 4, 2))",
        "F.gaussian_nll_loss(out, x, x)",
        "torch.zeros(4, 4).index_put_((labels,), out)",
        "torch.zeros(4).fill_(out.sum())",
    ],
)
def test_a_graph(value):
    assert_verdict(True, value)


@pytest.mark.parametrize(
    ("layer", "has_weights"),
    [
        ("nn.LazyConv1d(2, 1)", True),
        ("nn.LazyConvTranspose1d(2, 1)", True),
        ("nn.InstanceNorm1d(4, affine=True)", True),
        ("nn.InstanceNorm1d(4)", False),
        ("nn.LayerNorm(4)", True),
        ("nn.LayerNorm(4, elementwise_affine=False)", False),
        ("nn.BatchNorm1d(4, affine=False)", False),
        ("nn.Sequential(nn.Flatten(), nn.ReLU())", False),
    ],
)
def test_only_a_layer_with_weights_starts_a_graph(layer, has_weights):
    assert_verdict(has_weights, "layer(x)", f"layer = {layer}")


def test_a_buffer_is_a_tensor_and_no_module():
    assert_verdict(False, "scale * x", "scale = nn.Buffer(torch.ones(4))")


def test_a_part_that_is_named_like_a_function_is_no_operation():
    text = """
import torch

def embed(model, loader):
    model.eval()
    kept = []
    for x in loader:
        kept.append(model.embedding(x).cpu())
    return torch.cat(kept).detach().numpy()
"""
    assert (
        [each.code for each in check(text)]
        == [each.code for each in check(text.replace("embedding", "part"))]
        != []
    )


@pytest.mark.skipif(torch.accelerator.is_available(), reason="is about machines with no accelerator")
def test_pin_memory_may_copy_nothing_so_a_kept_batch_stays_a_suspect():
    text = """
import torch
from torch.utils.data import DataLoader, TensorDataset

data = TensorDataset(torch.ones(2, 2))
kept = []
for (x,) in DataLoader(data, num_workers=2, pin_memory=True):
    kept.append(x.cpu())
"""
    assert not any(each.is_pinned() for each in run(text.replace("workers=2", "workers=0"))["kept"])
    (finding,) = check(text, suspects=True)
    assert "pin_memory" in finding.suspect


METRIC = """\
from torchmetrics import Metric

class Summed({base}):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(())

    def update(self, value):
        self.total += value.sum()

    def compute(self):
        return self.total

metric = Summed()
"""


@pytest.mark.parametrize(("base", "has_graph"), [("Metric", False), ("nn.Module", True)])
def test_torchmetrics_updates_without_gradients_even_when_called_directly(base, has_graph):
    text = PROGRAM.format(setup=METRIC.format(base=base), value="0").replace(
        "kept.append(0)", "metric.update(out)"
    )
    assert run(text)["metric"].total.requires_grad == has_graph
    assert kept_codes(text) == ["TML101"] * has_graph


def test_lightning_calls_each_hook_as_the_table_says(tmp_path):
    import lightning

    from torchmemlint.knowledge.libraries.lightning import LIBRARY

    calls = {}

    def spying(base, label):
        def spy(name):
            def method(self, *arguments, **keywords):
                calls.setdefault((label, name), []).append((torch.is_grad_enabled(), arguments))
                return getattr(base, name)(self, *arguments, **keywords)

            return method

        names = [name for name in LIBRARY.hooks[label] if hasattr(base, name)]
        return type(label, (base,), {name: spy(name) for name in names})

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, index):
            return self.layer(batch).sum()

        validation_step = test_step = predict_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    model, batches = spying(Model, "LightningModule")(), torch.utils.data.DataLoader(torch.ones(3, 1))
    trainer = lightning.Trainer(
        accelerator="cpu",
        callbacks=[spying(lightning.Callback, "Callback")()],
        default_root_dir=tmp_path,
        max_epochs=1,
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, batches, batches)
    trainer.test(model, batches, verbose=False)
    trainer.predict(model, batches)

    assert {name for label, name in calls if label == "LightningModule"} == LIBRARY.hooks[
        "LightningModule"
    ].keys() & dir(Model)
    for (label, name), made in calls.items():
        hook, (grad, arguments) = LIBRARY.hooks[label][name], made[-1]
        assert (grad, len(made) > 1) == (hook.grad, hook.repeats), (label, name)
        assert hook.module_argument is None or arguments[hook.module_argument] is model
        assert hook.live_argument is None or arguments[hook.live_argument].requires_grad


INFERENCE = """\
import torch
from transformers import AutoModel
{imports}
model = {model}
for batch in torch.utils.data.DataLoader(torch.zeros(4, 2).long(), batch_size=2):
    output = model(batch).last_hidden_state
    print(output.tolist())
"""


@pytest.fixture
def pretrained(tmp_path, monkeypatch):
    """A tiny model, saved as `base` in the current folder."""
    from transformers import GPT2Config, GPT2Model

    monkeypatch.chdir(tmp_path)
    model = GPT2Model(GPT2Config(n_layer=1, n_head=1, n_embd=4, n_positions=4, vocab_size=4))
    model.save_pretrained("base")
    return model


def infers_with_grad(text):
    names = run(text)
    return not names["model"].training and names["output"].requires_grad


def test_a_pretrained_model_starts_in_eval_mode(pretrained):
    text = INFERENCE.format(imports="", model="AutoModel.from_pretrained('base')")
    assert infers_with_grad(text)
    assert [finding.code for finding in check(text)] == ["TML106"]


@pytest.mark.parametrize("is_trainable", [False, True])
def test_a_loaded_adapter_is_frozen_or_else_in_training_mode(pretrained, is_trainable):
    model = f"PeftModel.from_pretrained(AutoModel.from_pretrained('base'), 'lora', {is_trainable=})"
    text = INFERENCE.format(imports="from peft import PeftModel", model=model)
    assert check(text) == ()
    peft = pytest.importorskip("peft")
    peft.get_peft_model(pretrained, peft.LoraConfig()).save_pretrained("lora")
    assert not infers_with_grad(text)


# torchvision is not among the test dependencies, so the programs are only checked.
@pytest.mark.parametrize(
    ("made", "codes"),
    [
        ("resnet18()", ["TML102"]),
        ("ResNet18_Weights.DEFAULT.transforms()", []),
        ("Weights(url, resize, {}).transforms", []),
    ],
)
def test_the_transforms_of_weights_have_no_parameters(made, codes):
    setup = f"import torchvision\nstage = torchvision.models.{made}"
    assert kept_codes(PROGRAM.format(setup=setup, value="stage(x)")) == codes
