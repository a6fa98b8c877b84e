"""CUDA programs of many kinds, whose peaks a real GPU has measured. The argument names one."""

import functools
import json
import sys
import tempfile

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

STEPS = 12
WORKLOADS = {}


def workload(function):
    WORKLOADS[function.__name__] = function
    return function


def train(model, loss_of, dtype=None, optimizer=torch.optim.AdamW, clips=False):
    model.cuda().train()
    optimizer = optimizer([weight for weight in model.parameters() if weight.requires_grad], lr=1e-5)
    scaler = torch.amp.GradScaler(init_scale=1, enabled=dtype is torch.float16)
    for _ in range(STEPS):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = loss_of(model)
        scaler.scale(loss).backward()
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def built(name, task, **settings):
    import transformers

    return getattr(transformers, name + task)(getattr(transformers, name + "Config")(**settings))


def noise(*shape):
    return torch.randn(shape, device="cuda")


def ids(count, *shape):
    return torch.randint(3, count, shape).cuda()


def next_tokens(batch, length, padded=False):
    def loss_of(model):
        tokens = ids(model.config.vocab_size, batch, length)
        mask = torch.ones_like(tokens)
        mask[0, length - 9 * padded :] = 0
        return model(input_ids=tokens, attention_mask=mask, labels=tokens).loss

    return loss_of


def classes(batch, side, layout=torch.contiguous_format):
    def loss_of(model):
        images = noise(batch, 3, side, side).contiguous(memory_format=layout)
        return model(images, labels=ids(10, batch)).loss

    return loss_of


MOMENTUM = functools.partial(torch.optim.SGD, momentum=0.9)
LLAMA = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 6,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}


@workload
def wide_mlp():
    layers = (layer for _ in range(12) for layer in (nn.Linear(1024, 1024), nn.ReLU()))
    train(nn.Sequential(*layers), lambda model: model(noise(16384, 1024)).square().mean())


@workload
def resnet50():
    train(built("ResNet", "ForImageClassification", num_labels=10), classes(32, 224), optimizer=MOMENTUM)


@workload
def resnet50_channels_last_fp16():
    model = built("ResNet", "ForImageClassification", num_labels=10).to(memory_format=torch.channels_last)
    train(model, classes(64, 224, torch.channels_last), torch.float16, MOMENTUM)


@workload
def resnet50_benchmarked():
    torch.backends.cudnn.benchmark = True
    train(built("ResNet", "ForImageClassification", num_labels=10), classes(16, 224), optimizer=MOMENTUM)


@workload
def mobilenet():
    train(built("MobileNetV2", "ForImageClassification", num_labels=10), classes(24, 224))


@workload
def convnext_bf16():
    train(built("ConvNext", "ForImageClassification", num_labels=10), classes(32, 224), torch.bfloat16)


@workload
def vit_bf16():
    train(built("ViT", "ForImageClassification", num_labels=10), classes(32, 224), torch.bfloat16, clips=True)


@workload
def swin():
    train(built("Swin", "ForImageClassification", num_labels=10), classes(16, 224))


@workload
def segformer():
    model = built("Segformer", "ForSemanticSegmentation", num_labels=20)
    train(model, lambda model: model(noise(4, 3, 512, 512), labels=ids(20, 4, 512, 512)).loss)


class UNet(nn.Module):
    def __init__(self, dimensions, widths):
        super().__init__()
        kinds = ("Conv", "ConvTranspose", "BatchNorm", "MaxPool")
        convolution, transposed, norm, pool = (getattr(nn, f"{kind}{dimensions}d") for kind in kinds)

        def block(*sizes):
            pairs = (sizes, (sizes[1], sizes[1]))
            layers = ((convolution(*it, 3, padding=1), norm(it[1]), nn.ReLU(True)) for it in pairs)
            return nn.Sequential(*(layer for three in layers for layer in three))

        self.pool, self.head = pool(2), convolution(widths[0], 8, 1)
        self.down = nn.ModuleList(map(block, (1, *widths), widths))
        self.widen = nn.ModuleList(transposed(2 * width, width, 2, 2) for width in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])

    def forward(self, x):
        skips = [x := self.down[0](x)]
        for block in self.down[1:]:
            skips.append(x := block(self.pool(x)))
        for widen, block, skip in zip(self.widen, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, widen(x)], 1))
        return self.head(x)


def segments(batch, *size):
    return lambda model: functional.cross_entropy(model(noise(batch, 1, *size)), ids(8, batch, *size))


@workload
def unet():
    train(UNet(2, (64, 128, 256, 512)), segments(8, 256, 256))


@workload
def unet_3d_fp16():
    train(UNet(3, (32, 64, 128)), segments(2, 96, 96, 96), torch.float16)


@workload
@torch.no_grad()
def unet_inference():
    model = UNet(2, (64, 128, 256, 512)).cuda().eval()
    for _ in range(STEPS):
        model(noise(2, 1, 1024, 1024)).argmax(1).cpu()


@workload
def gan_with_gradient_penalty():
    widths = (64, 128, 256, 512)
    down = ((nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU(0.2)) for a, b in zip((3, *widths), widths, strict=False))
    critic = nn.Sequential(*(layer for pair in down for layer in pair), nn.Conv2d(512, 1, 4))

    def loss_of(model):
        images = noise(256, 3, 64, 64).requires_grad_()
        [slopes] = torch.autograd.grad(model(images).sum(), images, create_graph=True)
        return (slopes.flatten(1).norm(dim=1) - 1).square().mean() + model(noise(256, 3, 64, 64)).mean()

    train(critic, loss_of)


def recurrent(layer, batch, length, words, dtype=None):
    def loss_of(model):
        tokens = ids(words, length, batch)
        return functional.cross_entropy(
            model[2](model[1](model[0](tokens))[0]).flatten(0, 1), tokens.flatten()
        )

    head = nn.Linear(layer.hidden_size * (1 + layer.bidirectional), words)
    train(nn.ModuleList([nn.Embedding(words, layer.input_size), layer, head]), loss_of, dtype, clips=True)


@workload
def lstm_language_model():
    recurrent(nn.LSTM(650, 650, 2, dropout=0.5), 64, 70, 10_000)


@workload
def deep_bidirectional_lstm():
    recurrent(nn.LSTM(256, 512, 4, bidirectional=True), 32, 500, 50)


@workload
def gru_fp16():
    recurrent(nn.GRU(512, 1024, 3), 128, 256, 100, torch.float16)


@workload
def translation():
    def loss_of(model):
        mask = nn.Transformer.generate_square_subsequent_mask(100, "cuda")
        padding = (torch.arange(120) > torch.arange(60, 124)[:, None]).cuda()
        out = model(noise(120, 64, 512), noise(100, 64, 512), tgt_mask=mask, src_key_padding_mask=padding)
        return out.square().mean()

    train(nn.Transformer(), loss_of)


@workload
def gpt2_fp32():
    train(built("GPT2", "LMHeadModel"), next_tokens(2, 512))


@workload
def bert_padded_fp16():
    train(built("Bert", "ForMaskedLM"), next_tokens(16, 250, padded=True), torch.float16, clips=True)


@workload
def t5():
    train(built("T5", "ForConditionalGeneration", decoder_start_token_id=0), next_tokens(8, 256))


@workload
def llama_bf16_weights():
    model = built("Llama", "ForCausalLM", **LLAMA).bfloat16()
    train(model, next_tokens(2, 2048), optimizer=functools.partial(torch.optim.AdamW, fused=True))


@workload
def llama_padded_checkpointed():
    model = built("Llama", "ForCausalLM", vocab_size=2000, **LLAMA)
    model.gradient_checkpointing_enable()
    train(model, next_tokens(8, 2048, padded=True), torch.bfloat16)


@workload
def llama_eager_attention():
    model = built("Llama", "ForCausalLM", vocab_size=2000, attn_implementation="eager", **LLAMA)
    train(model, next_tokens(2, 1024), torch.bfloat16, torch.optim.Adafactor)


@workload
def llama_generating():
    model = built("Llama", "ForCausalLM", **LLAMA).half().cuda().eval()
    model.generate(
        ids(32000, 32, 1024), min_new_tokens=STEPS, max_new_tokens=STEPS, do_sample=True, top_p=0.9
    )


@workload
def whisper_bf16():
    def loss_of(model):
        return model(noise(8, 80, 3000), labels=ids(50000, 8, 100)).loss

    train(built("Whisper", "ForConditionalGeneration"), loss_of, torch.bfloat16)


@workload
def wav2vec2():
    model = built("Wav2Vec2", "ForCTC", num_hidden_layers=4, layerdrop=0, apply_spec_augment=False)
    train(model, lambda model: model(noise(4, 160_000), labels=ids(32, 4, 80)).loss)


@workload
def recommender():
    tables = nn.ModuleList(nn.EmbeddingBag(200_000, 64) for _ in range(8))
    top = nn.Sequential(
        nn.Linear(512, 1024), nn.BatchNorm1d(1024), nn.ReLU(), nn.Dropout(), nn.Linear(1024, 1)
    )

    def loss_of(_):
        scores = top(torch.cat([table(ids(200_000, 32768, 20)) for table in tables], 1))
        return functional.binary_cross_entropy_with_logits(scores, torch.ones_like(scores))

    train(nn.ModuleList([tables, top]), loss_of, optimizer=torch.optim.Adagrad)


@workload
def message_passing():
    def loss_of(layers):
        x, (sources, targets) = noise(100_000, 128), ids(100_000, 2, 1_000_000)
        for layer in layers:
            x = torch.zeros_like(x).index_add_(0, targets, layer(x)[sources]).relu()
        return x.mean()

    train(nn.ModuleList(nn.Linear(128, 128) for _ in range(3)), loss_of)


@workload
def radiance_field():
    layers = (layer for _ in range(5) for layer in (nn.Linear(256, 256), nn.ReLU(True)))

    def loss_of(model):
        depths = torch.rand(2048, 128, device="cuda").sort(-1).values
        angles = depths[..., None] * 2 ** torch.arange(30, device="cuda")
        out = model(torch.cat([angles.sin(), angles.cos()], -1))
        weights = torch.cumprod(1 - out[..., 3].sigmoid(), -1)
        return (weights[..., None] * out[..., :3].sigmoid()).sum(1).square().mean()

    train(nn.Sequential(nn.Linear(60, 256), *layers, nn.Linear(256, 4)), loss_of)


@workload
def contrastive():
    def loss_of(model):
        views = functional.normalize(checkpoint(model, noise(12_000, 512), use_reentrant=False))
        scores = (views @ views.T / 0.1).fill_diagonal_(-9)
        return functional.cross_entropy(scores, torch.arange(12_000, device="cuda").flip(0))

    train(nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 128)), loss_of)


@workload
@torch.inference_mode()
def nearest_neighbours():
    model, index = nn.Linear(256, 256).cuda(), noise(200_000, 256)
    for _ in range(STEPS):
        torch.cdist(model(noise(512, 256)), index).argsort(1)[:, :10].cpu()


@workload
def trainer_with_evaluation():
    import transformers

    def rows(length):
        return [{"input_ids": torch.arange(length), "labels": torch.arange(length)}] * 16

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, max_steps=STEPS, bf16=True, eval_strategy="epoch", save_strategy="no", report_to=[]
        )
        model = built("GPT2", "LMHeadModel", n_layer=4, vocab_size=16000)
        transformers.Trainer(model, arguments, None, rows(256), rows(1024)).train()


@workload
def lightning_autoencoder():
    import lightning

    class Autoencoder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            down = nn.Conv2d(3, 128, 3, 2, 1), nn.GroupNorm(32, 128), nn.SiLU(), nn.Conv2d(128, 256, 3, 2, 1)
            up = nn.Upsample(scale_factor=4), nn.Conv2d(256, 64, 3, 1, 1), nn.SiLU(), nn.Conv2d(64, 3, 1)
            self.layers = nn.Sequential(*down, *up)

        def training_step(self, images):
            return functional.l1_loss(self.layers(images), images)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = lightning.Trainer(max_steps=STEPS, precision="bf16-mixed", devices=1, barebones=True)
    trainer.fit(Autoencoder(), torch.utils.data.DataLoader(torch.randn(64, 3, 128, 128), 32))


if __name__ == "__main__":
    torch.manual_seed(0)
    WORKLOADS[sys.argv[1]]()
    print("\npeaks", json.dumps([torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]))
