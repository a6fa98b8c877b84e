"""How near each remedy's predicted peak is to the peak after really making the change.

Each program is watched once. Every remedy that it is offered is then made, in the way that the report says,
and measured with no watcher: by the GPU's allocator if there is one, else by torch's profiler. Needs
transformers and lightning.
"""

import argparse
import functools
import gc
import logging
import sys
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import torchmemlint

# The oracle is the one that the tests use.
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from watch.support import peak_by_the_profiler

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A GPU's batches are larger, or its libraries' workspaces would be most of the peak.
SCALE = 32 if DEVICE == "cuda" else 1


def checkpointed(layers):
    for layer in layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


def trained_by_trainer(model, layers, examples, change):
    import transformers

    if change == "freezing":
        for module in (*layers[0], *layers[1][: len(layers[1]) // 2]):
            module.requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=3,
            per_device_train_batch_size=SCALE * (4 if change == "batch" else 8),
            gradient_accumulation_steps=2 if change == "batch" else 1,
            gradient_checkpointing=change == "checkpointing",
            gradient_checkpointing_kwargs={"use_reentrant": False},
            bf16=change == "mixed precision",
            optim="adafactor" if change == "leaner optimizer" else "adamw_torch_fused",
            use_cpu=DEVICE == "cpu",
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=examples)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def llama_with_trainer(change):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=2000,
        hidden_size=128,
        intermediate_size=344,
        num_hidden_layers=4,
        num_attention_heads=4,
        attn_implementation="sdpa" if change == "fused attention" else "eager",
    )
    model = transformers.LlamaForCausalLM(config)
    length = 256 if change == "shorter sequences" else 512
    examples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2000, (24 * SCALE, length))]
    trained_by_trainer(model, ([model.model.embed_tokens], model.model.layers), examples, change)


def bert_with_trainer(change):
    import transformers

    config = transformers.BertConfig(
        vocab_size=8000, hidden_size=128, intermediate_size=512, num_hidden_layers=4, num_attention_heads=2
    )
    model = transformers.BertForSequenceClassification(config)
    examples = [{"input_ids": ids, "labels": 1} for ids in torch.randint(8000, (24 * SCALE, 96))]
    trained_by_trainer(model, ([model.bert.embeddings], model.bert.encoder.layer), examples, change)


def distillation_with_lightning(change):
    import lightning

    class Student(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True, norm_first=True)
            self.patches, self.head = nn.Conv2d(3, 128, 8, 8), nn.Linear(128, 10)
            self.encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
            convolutions = nn.Conv2d(3, 24, 3), nn.GELU(), nn.Conv2d(24, 10, 3)
            self.teacher = nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten())

        def training_step(self, batch):
            [images] = batch
            scores = self.head(self.encoder(self.patches(images).flatten(2).transpose(1, 2)).mean(1))
            with torch.set_grad_enabled(change != "no_grad"):
                target = self.teacher(images)
            return functional.mse_loss(scores, target.detach())

        def configure_optimizers(self):
            if change == "leaner optimizer":
                return torch.optim.Adafactor(self.parameters())
            return torch.optim.AdamW(self.parameters(), fused=change == "fused optimizer" or None)

    model = Student()
    if change == "checkpointing":
        checkpointed(model.encoder.layers)
    if change == "freezing":
        nn.ModuleList([model.patches, *model.encoder.layers[:2]]).requires_grad_(False)
    trainer = lightning.Trainer(
        max_steps=3,
        accumulate_grad_batches=2 if change == "batch" else 1,
        precision="bf16-mixed" if change == "mixed precision" else 32,
        accelerator=DEVICE,
        devices=1,
        barebones=True,
    )
    images = TensorDataset(torch.randn(48 * SCALE, 3, 64, 64))
    trainer.fit(model, DataLoader(images, SCALE * (8 if change == "batch" else 16)))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = (
            nn.Conv2d(inputs, outputs, 3, stride, 1),
            nn.Conv2d(outputs, outputs, 3, 1, 1),
        )
        self.first_norm, self.second_norm = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        out = self.second_norm(self.second(self.first_norm(self.first(x)).relu_()))
        out += self.shortcut(x)
        return out.relu_()


def resnet(change):
    stem = nn.Sequential(nn.Conv2d(3, 32, 3, 1, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2))
    blocks = [Residual(*widths) for widths in ((32, 32), (32, 32), (32, 64), (64, 64), (64, 128), (128, 128))]
    model = nn.Sequential(stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)).to(DEVICE)
    if change == "checkpointing":
        checkpointed(blocks)
    if change == "freezing":
        model[:4].requires_grad_(False)
    if change == "leaner optimizer":
        optimizer = torch.optim.Adafactor(model.parameters())
    else:
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    parts = 2 if change == "batch" else 1
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(parts):
            batch = 16 * SCALE // parts
            images, labels = torch.randn(batch, 3, 64, 64).to(DEVICE), torch.randint(10, (batch,)).to(DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=change == "mixed precision"):
                loss = functional.cross_entropy(model(images), labels)
            (loss / parts).backward()
        optimizer.step()


class Messages(nn.Module):
    def __init__(self):
        super().__init__()
        self.edge = nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 64))
        self.node = nn.Linear(64, 64)

    def forward(self, x, sources, targets):
        messages = self.edge(torch.cat([x[sources], x[targets]], 1))
        return x + self.node(torch.zeros_like(x).index_add(0, targets, messages)).relu()


def graph_network(change):
    model = nn.ModuleList([nn.Linear(16, 64), *(Messages() for _ in range(4)), nn.Linear(64, 7)]).to(DEVICE)
    stem, *layers, head = model
    if change == "checkpointing":
        checkpointed(layers)
    if change == "freezing":
        model[:3].requires_grad_(False)
    optimizer, nodes = torch.optim.Adam(model.parameters()), 1000 * SCALE
    features, labels = torch.randn(nodes, 16).to(DEVICE), torch.randint(7, (nodes,)).to(DEVICE)
    edges = torch.randint(nodes, (2, 12 * nodes)).to(DEVICE)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=change == "mixed precision"):
            x = stem(features)
            for layer in layers:
                x = layer(x, *edges)
            loss = functional.cross_entropy(head(x), labels)
        loss.backward()
        optimizer.step()


PROGRAMS = {
    it.__name__: it
    for it in (llama_with_trainer, bert_with_trainer, distillation_with_lightning, resnet, graph_network)
}
# These need the library's own code to be changed.
NOT_MADE = ("chunked loss", "dead tensor")


def peak_of(program):
    if DEVICE == "cpu":
        return peak_by_the_profiler(program)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    program()
    return torch.cuda.max_memory_allocated()


def compare(name):
    # What the last program has left in cycles would count as this one's.
    gc.collect()
    with torchmemlint.watch(max_peak="1TB", quiet=True) as report:
        PROGRAMS[name](None)
    print(f"{name}: {report.peak.bytes / 1e6:.1f} MB", report.advice.unknown or "")
    for remedy in report.advice.remedies:
        line = f"  {remedy.kind:<18}predicted {remedy.peak_bytes / 1e6:6.1f} MB"
        if remedy.kind not in NOT_MADE:
            measured = peak_of(functools.partial(PROGRAMS[name], remedy.kind))
            line += f", measured {measured / 1e6:6.1f} MB, {remedy.peak_bytes / measured - 1:+.1%}"
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS), help=f"of: {', '.join(PROGRAMS)}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    for program in parser.parse_args().programs:
        compare(program)
