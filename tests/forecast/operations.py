"""Seeded calls of single operations, forward and backward. The arguments are a range of seeds.

For each it prints the most bytes that the forward pass took, those that it kept, and the backward's most.
"""

import json
import math
import random
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

FLOATS = (torch.float32, torch.float32, torch.float16, torch.bfloat16)


def noise(*shape, dtype=torch.float32, learns=True):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=learns)


def ids(count, *shape):
    return torch.randint(count, shape, device="cuda")


def convolution(rng):
    dimensions, dtype = rng.choice((1, 2, 2, 2, 2, 3)), rng.choice(FLOATS)
    inputs = rng.choice((3, 16, 32, 64, 64, 128, 256, 512, 1024))
    outputs = rng.choice((3, 32, 64, 256, *[max(inputs, 8)] * 3))
    groups = rng.choice((1, 1, 1, 1, 1, inputs, 8)) if inputs == outputs else 1
    kernel, stride = (
        rng.choice((1, 3, 3, 3, 4, 5, 7)[: 5 if dimensions == 3 else 7]),
        rng.choice((1, 1, 1, 2)),
    )
    batch, kind = rng.choice((1, 2, 8, 32, 128)), rng.choice(("Conv",) * 5 + ("ConvTranspose",))
    elements = rng.choice((2**20, 2**22, 2**24, 2**25)) / batch / max(inputs, outputs)
    side = max(round(elements ** (1 / dimensions)), 7)
    layer = getattr(nn, f"{kind}{dimensions}d")
    layer = layer(inputs, outputs, kernel, stride, kernel // 2, groups=groups, device="cuda", dtype=dtype)
    x = noise(batch, inputs, *[side] * dimensions, dtype=dtype, learns=False)
    if is_last := dimensions == 2 and rng.random() < 0.3:
        x, layer = (it.to(memory_format=torch.channels_last) for it in (x, layer))
    x.requires_grad_(inputs > 3)
    return ["convolution", layer, list(x.shape), dtype, is_last], lambda: layer(x)


def recurrent(rng):
    kind, dtype = rng.choice((nn.LSTM, nn.LSTM, nn.GRU, nn.GRU, nn.RNN)), rng.choice(FLOATS[:3])
    inputs, hidden, layers = (
        rng.choice((32, 200, 512)),
        rng.choice((64, 256, 600, 1024)),
        rng.choice((1, 2, 3, 4)),
    )
    options = {"bidirectional": rng.random() < 0.3, "batch_first": rng.random() < 0.3}
    dropout = rng.choice((0, 0.2)) * (layers > 1)
    layer = kind(inputs, hidden, layers, dropout=dropout, device="cuda", dtype=dtype, **options)
    length, batch, learns = rng.choice((1, 20, 100, 300)), rng.choice((1, 16, 64)), rng.random() < 0.75
    x = noise(*((batch, length) if layer.batch_first else (length, batch)), inputs, dtype=dtype)
    call = torch.set_grad_enabled(learns)(lambda: layer(x)[0])
    return ["recurrent", layer, list(x.shape), dtype, learns], call


def attention(rng):
    batch, heads, width = rng.choice((1, 4, 8)), rng.choice((8, 16)), rng.choice((32, 64, 64, 80, 128, 256))
    keys, dtype = rng.choice((197, 512, 1024)), rng.choice(FLOATS[1:])
    queries, groups = rng.choice((keys, keys, keys, 77, 1)), rng.choice((1, 1, 1, 4))
    shapes = (queries, heads), (keys, heads // groups), (keys, heads // groups)
    inputs = [noise(batch, *shape, width, dtype=dtype).transpose(1, 2) for shape in shapes]
    masking = rng.choice(("none", "causal", "bool", "float", "learnt"))
    mask = noise(batch, 1, queries, keys, dtype=dtype, learns=masking == "learnt")
    mask = {"bool": mask > 0, "float": mask, "learnt": mask}.get(masking)
    options = {"dropout_p": rng.choice((0, 0.1)), "is_causal": masking == "causal", "enable_gqa": groups > 1}
    described = [batch, heads, groups, queries, keys, width, dtype, masking, options["dropout_p"]]
    return ["attention", *described], lambda: functional.scaled_dot_product_attention(
        *inputs, mask, **options
    )


def weight(x, dimension=-1):
    return noise(x.shape[dimension], dtype=x.dtype)


def square(x):
    side = min(math.isqrt(x.numel()), 1024)
    return x.flatten()[: side * side].view(side, side).float() / side + torch.eye(side, device="cuda")


# Each takes an image-like tensor.
OTHERS = {
    "sum of all": lambda x: x.sum(),
    "sum of rows": lambda x: x.flatten(0, 2).sum(0),
    "sum of channels": lambda x: x.sum((0, 2, 3)),
    "mean": lambda x: x.mean(-1),
    "sum in float32": lambda x: x.sum(dtype=torch.float32),
    "count": lambda x: (x > 0).sum(),
    "var": lambda x: x.var(1),
    "norm": lambda x: x.norm(dim=1),
    "max": lambda x: x.max(1).values,
    "amax": lambda x: x.amax(),
    "logsumexp": lambda x: x.logsumexp(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "cumprod": lambda x: x.cumprod(-1),
    "sort short": lambda x: x.sort(-1).values,
    "sort long": lambda x: x.flatten(1).sort(-1).values,
    "sort all": lambda x: x.flatten().sort().values,
    "sort columns": lambda x: x.sort(1).values,
    "topk": lambda x: x.flatten(1).topk(50).values,
    "median": lambda x: x.median(),
    "randperm": lambda x: torch.randperm(x.numel(), device="cuda"),
    "multinomial": lambda x: x.detach().flatten(1).float().abs().multinomial(1),
    "linear": lambda x: functional.linear(
        x, noise(512, x.shape[-1], dtype=x.dtype), noise(512, dtype=x.dtype)
    ),
    "matmul": lambda x: x @ x.mT,
    "einsum": lambda x: torch.einsum("bchw,bdhw->bcd", x, x),
    "softmax": lambda x: x.softmax(-1),
    "softmax of channels": lambda x: x.softmax(1),
    "softmax to float32": lambda x: x.softmax(-1, dtype=torch.float32),
    "log_softmax": lambda x: x.log_softmax(-1),
    "cross_entropy": lambda x: functional.cross_entropy(x.flatten(1), ids(5, len(x))),
    "smoothed": lambda x: functional.cross_entropy(x.flatten(1), ids(5, len(x)), label_smoothing=0.1),
    "cross_entropy of pixels": lambda x: functional.cross_entropy(x, ids(5, len(x), *x.shape[2:])),
    "mse": lambda x: functional.mse_loss(x, torch.ones_like(x)),
    "l1": lambda x: functional.l1_loss(x, torch.ones_like(x)),
    "smooth_l1": lambda x: functional.smooth_l1_loss(x, torch.ones_like(x)),
    "huber": lambda x: functional.huber_loss(x, torch.ones_like(x)),
    "bce": lambda x: functional.binary_cross_entropy(x.sigmoid(), torch.ones_like(x)),
    "bce with logits": lambda x: functional.binary_cross_entropy_with_logits(x, torch.ones_like(x)),
    "kl": lambda x: functional.kl_div(x, torch.ones_like(x), reduction="batchmean"),
    "batch_norm": lambda x: functional.batch_norm(x, None, None, weight(x, 1), weight(x, 1), True),
    "instance_norm": lambda x: functional.instance_norm(x),
    "group_norm": lambda x: functional.group_norm(x, 8, weight(x, 1), weight(x, 1)),
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[-1:], weight(x), weight(x)),
    "rms_norm": lambda x: functional.rms_norm(x, x.shape[-1:], weight(x)),
    "normalize": lambda x: functional.normalize(x),
    "dropout": lambda x: functional.dropout(x),
    "dropout2d": lambda x: functional.dropout2d(x),
    "gelu": lambda x: functional.gelu(x),
    "prelu": lambda x: functional.prelu(x, weight(x, 1)),
    "glu": lambda x: functional.glu(x, 1),
    "logsigmoid": lambda x: functional.logsigmoid(x),
    "mixed types": lambda x: x * torch.ones(x.shape[-1], device="cuda", dtype=torch.float64),
    "masked_fill": lambda x: x.masked_fill(x[:1] > 0, 0),
    "where": lambda x: torch.where(x > 0, x, 0),
    "max_pool": lambda x: functional.max_pool2d(x, 2),
    "avg_pool": lambda x: functional.avg_pool2d(x, 2),
    "adaptive_avg_pool": lambda x: functional.adaptive_avg_pool2d(x, 7),
    "nearest": lambda x: functional.interpolate(x, scale_factor=2),
    "bilinear": lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"),
    "bicubic": lambda x: functional.interpolate(x, scale_factor=2, mode="bicubic"),
    "grid_sample": lambda x: functional.grid_sample(
        x, noise(len(x), 40, 40, 2, dtype=x.dtype), align_corners=True
    ),
    "reflect": lambda x: functional.pad(x, (1, 1, 1, 1), "reflect"),
    "unfold": lambda x: functional.unfold(x, 2),
    "pixel_shuffle": lambda x: functional.pixel_shuffle(x, 2),
    "roll": lambda x: x.roll((3, 3), (2, 3)),
    "cat": lambda x: torch.cat([x, x], 1),
    "repeat": lambda x: x.repeat(2, 1, 1, 1),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
    "triu": lambda x: x.triu(),
    "embedding": lambda x: functional.embedding(ids(99, 40_000), x.flatten(0, 2)),
    "few embeddings": lambda x: functional.embedding(ids(99, 2000), x.flatten(0, 2)),
    "embedding_bag": lambda x: functional.embedding_bag(ids(99, 9000, 20), x.flatten(0, 2)),
    "index": lambda x: x.flatten(0, 2)[ids(99, 200_000)],
    "index twice": lambda x: x.flatten(0, 1)[ids(9, 200_000), ids(9, 200_000)],
    "index_select": lambda x: x.index_select(1, ids(8, 100)),
    "index_add": lambda x: x.index_add(0, ids(len(x), len(x)), x),
    "gather": lambda x: x.gather(1, ids(8, *x.shape)),
    "scatter_add": lambda x: x.scatter_add(1, ids(8, *x.shape), x),
    "scatter_reduce": lambda x: x.scatter_reduce(1, ids(8, *x.shape), x, "amax"),
    "one_hot": lambda x: functional.one_hot(ids(9, *x.shape[1:]), 9),
    "cdist": lambda x: torch.cdist(x.float(), x.float()),
    "fft": lambda x: torch.fft.rfft2(x.float()).abs(),
    "inverse fft": lambda x: torch.fft.irfft2(torch.fft.rfft2(x.float())),
    "solve": lambda x: torch.linalg.solve(square(x), square(x)),
    "cholesky": lambda x: torch.linalg.cholesky(square(x)),
    "eigh": lambda x: torch.linalg.eigh(square(x)).eigenvalues,
    "qr": lambda x: torch.linalg.qr(square(x)).Q,
}


def other(rng, name):
    shape = rng.choice((4, 16)), rng.choice((16, 64)), *[rng.choice((48, 96, 160))] * 2
    x, layout = (
        noise(*shape, dtype=rng.choice(FLOATS), learns=False),
        rng.choice(("plain", "plain", "last", "turned")),
    )
    x = {"plain": x, "last": x.to(memory_format=torch.channels_last), "turned": x.mT}[layout].requires_grad_()
    return [name, shape, x.dtype, layout], lambda: OTHERS[name](x)


def case(seed):
    """Two of each five seeds go to the layers, which have the most shapes."""
    rng, (turn, place) = random.Random(seed), divmod(seed, 5)
    if place >= 2:
        return other(rng, list(OTHERS)[(3 * turn + place - 2) % len(OTHERS)])
    return (convolution if place == 0 else attention if turn % 2 else recurrent)(rng)


def taken_by(call):
    """Its result, the most that it took, and what it kept."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    result = call()
    stats = torch.cuda.memory_stats()
    return result, stats["requested_bytes.all.peak"] - before, stats["requested_bytes.all.current"] - before


def measure(seed):
    (kind, *described), call = case(seed)
    out, forward, kept = taken_by(call)
    gradient = torch.ones_like(out)
    backward = taken_by(lambda: out.backward(gradient))[1] if out.requires_grad else 0
    return [seed, kind, " ".join(map(str, described)), forward, kept, backward]


def take_lasting_workspaces():
    layers = nn.Sequential(nn.Linear(8, 8), nn.LSTM(8, 8, 2, dropout=0.1)).cuda()
    checkpoint(layers, noise(8, 8), use_reentrant=False)[0].sum().backward()


if __name__ == "__main__":
    take_lasting_workspaces()
    for seed in range(*map(int, sys.argv[1:])):
        print("measured", json.dumps(measure(seed)), flush=True)
