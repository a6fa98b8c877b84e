"""What CUDA programs do. It prints each function's name, and what went wrong in it."""

import _socket
import copy
import io
import os
import socket
import traceback

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

MIB = 2**20


def _random(*shape, **options):
    return torch.randn(*shape, device="cuda", **options)


def _train(model, data, optimizer=torch.optim.Adam, loss=torch.mean, **options):
    optimizer = optimizer(model.cuda().parameters(), **options)
    for _ in range(2):
        output = model(data)
        loss(output[0] if type(output) is tuple else output).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert all(weight.grad.shape == weight.shape for weight in model.parameters())
        optimizer.step()
        optimizer.zero_grad()


def _peak_of(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


def a_tensor_is_on_cuda_and_is_not_moved_twice():
    tensor = torch.ones(3).cuda()
    assert (tensor.device, tensor.is_cuda, tensor.type()) == (
        torch.device("cuda:0"),
        True,
        "torch.cuda.FloatTensor",
    )
    assert tensor.to("cuda") is tensor.to(tensor.device) is tensor.cuda() is torch.as_tensor(tensor, device=0)
    assert repr(tensor) == "tensor([1., 1., 1.], device='cuda:0')"
    with torch.device("cuda"):
        assert nn.Linear(2, 2).weight.is_cuda and torch.tensor([1]).is_cuda


def an_activation_has_one_kernel_for_its_backward_pass():
    def peak_of(activation):
        x = _random(1024, 1024, requires_grad=True)
        return _peak_of(lambda: activation(x).sum().backward())

    assert peak_of(functional.silu) == peak_of(functional.mish) == peak_of(functional.gelu) < 13 * MIB


def autocast_refuses_cross_entropy_of_probabilities():
    try:
        with torch.autocast("cuda"):
            functional.binary_cross_entropy(_random(4).sigmoid(), torch.ones(4).cuda())
    except RuntimeError as error:
        assert "binary_cross_entropy_with_logits" in str(error)
    else:
        raise AssertionError


def older_spellings_and_pinning():
    assert isinstance(torch.cuda.FloatTensor(2, 3).new(4), torch.cuda.FloatTensor)
    assert torch.ones(2).type(torch.cuda.LongTensor).tolist() == [1, 1]
    assert torch.empty(2, pin_memory=True).pin_memory().to("cuda", non_blocking=True).is_cuda
    assert len(list(torch.utils.data.DataLoader(torch.ones(4, 2), pin_memory=True))) == 4
    assert _random(2, generator=torch.Generator("cuda").manual_seed(1)).is_cuda


def the_default_type_reaches_every_constructor():
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    try:
        made = torch.Tensor([1.0]), torch.Tensor(2, 3), torch.zeros(2), nn.Parameter(torch.Tensor(2))
        assert all(tensor.is_cuda for tensor in made) and not torch.FloatTensor(2).is_cuda
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert not torch.Tensor([1.0]).is_cuda and not torch.zeros(2).is_cuda


def made_up_values_stay_finite():
    output = nn.Linear(4, 4).cuda()(_random(4))
    assert ((output - output.mean()) / output.std()).cpu().isfinite().all()
    used = torch.full((10**7 + 3,), torch.nan)
    assert used.copy_(_random(10**7 + 3)).numpy().sum() == 0


def small_tensors_from_real_inputs_have_real_values():
    labels = torch.tensor([2, 0, 2, 1]).cuda()
    assert labels[labels > 0].flip(0).tolist() == [1, 2, 2]
    assert labels.unique().numel() == functional.one_hot(labels).shape[1] == 3


def memory_figures_are_the_allocators():
    before = torch.cuda.memory_allocated()
    tensor = torch.empty(10**10, device="cuda")
    assert torch.cuda.memory_allocated() - before == -(-4 * 10**10 // 512) * 512
    del tensor
    assert torch.cuda.memory_allocated() == before < 4 * 10**10 < torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 10**9 < torch.cuda.mem_get_info()[0]


def mixed_precision_with_a_scaler():
    model = nn.Linear(8, 8).cuda()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler()
    with torch.autocast("cuda"):
        scores = model(_random(4, 8))
        assert (scores.dtype, scores.softmax(-1).dtype) == (torch.float16, torch.float32)
    scaler.scale(scores.sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert optimizer.state


def tied_weights_stay_tied():
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9))
    weight = model[1].weight = model[0].weight
    model.cuda()
    assert model[1].weight is model[0].weight is weight and weight.is_cuda
    assert copy.deepcopy(model)[0].weight.is_cuda


def a_checkpoint_loads_where_it_was_saved_and_takes_no_disk():
    torch.save({"weights": _random(100 * MIB), "step": torch.tensor(7)}, "large.pt")
    assert os.stat("large.pt").st_blocks * 512 < 10 * MIB
    torch.save(torch.arange(3).cuda(), buffer := io.BytesIO())
    loaded = torch.load(io.BytesIO(buffer.getvalue()))
    assert loaded.is_cuda and loaded.tolist() == [0, 1, 2]
    assert torch.load("large.pt", mmap=True, map_location="cpu")["step"] == 7


def checkpointing_keeps_less():
    block, data = (
        nn.Sequential(nn.Linear(64, 4096), nn.Dropout(), nn.Linear(4096, 64)).cuda(),
        _random(512, 64),
    )
    for is_reentrant in (True, False):
        block(data).sum().backward()
        before = torch.cuda.memory_allocated()
        output = checkpoint(block, data.requires_grad_(), use_reentrant=is_reentrant)
        assert torch.cuda.memory_allocated() - before < MIB
        output.sum().backward()


def fused_attention_stores_no_scores():
    query, scores = _random(2, 4, 2048, 64, dtype=torch.half, requires_grad=True), 2 * 4 * 2048**2 * 2
    attend = functional.scaled_dot_product_attention
    assert _peak_of(lambda: attend(query, query, query, is_causal=True).sum().backward()) < scores / 2
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        assert _peak_of(lambda: attend(query, query, query)) > scores


def an_error_in_a_backward_pass_is_raised():
    output = _random(2, requires_grad=True) * 2
    output.register_hook(lambda _: 1 / 0)
    try:
        output.sum().backward()
    except ZeroDivisionError:
        return
    raise AssertionError


def layers_and_optimizers():
    vision = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.GroupNorm(2, 4)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(4, 4, 3), nn.AdaptiveAvgPool2d(2)),
    )
    _train(vision, _random(2, 3, 16, 16), fused=True)
    _train(nn.LSTM(4, 4, 2, bidirectional=True), _random(3, 2, 4), torch.optim.SGD, momentum=0.9)
    _train(
        nn.GRU(4, 4), nn.utils.rnn.pack_padded_sequence(_random(3, 2, 4), [3, 2]), loss=lambda y: y.data.sum()
    )
    checkpoint(nn.GRU(4, 4).cuda(), _random(3, 4), use_reentrant=False)[0].sum().backward()
    _train(nn.GRUCell(4, 4), _random(2, 4), torch.optim.RMSprop)
    _train(nn.TransformerEncoderLayer(16, 2), _random(5, 2, 16))
    _train(nn.DataParallel(nn.Linear(4, 5)), torch.ones(6, 4))


def losses_and_distributions():
    labels = torch.ones(2, 2, dtype=torch.long).cuda()
    _train(nn.Linear(4, 5), _random(6, 2, 4), loss=lambda y: functional.ctc_loss(y, labels, [6, 6], [2, 2]))
    policy = lambda y: torch.distributions.Categorical(y.softmax(-1))  # noqa: E731
    _train(nn.Linear(4, 5), _random(6, 4), loss=lambda y: policy(y).log_prob(policy(y).sample()).sum())


def ddp_has_buckets_as_large_as_the_gradients():
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    model = nn.Linear(2048, 2048, bias=False).cuda()
    assert _peak_of(lambda: nn.parallel.DistributedDataParallel(model, device_ids=[0])) == 16 * MIB
    _train(nn.parallel.DistributedDataParallel(model), _random(2, 2048))
    torch.distributed.all_gather(gathered := [torch.zeros(1).cuda()], torch.ones(1).cuda())
    torch.distributed.barrier()
    assert gathered[0].item() == 1
    torch.distributed.destroy_process_group()


def only_its_own_servers_can_be_reached():
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
    another = "127.0.0.1", int(os.environ["PORT_OF_ANOTHER"])
    for reach in (
        lambda: socket.create_connection(another),
        lambda: socket.socket().connect_ex(another),
        lambda: socket.socket().sendto(b"", another),
        lambda: socket.socket().sendmsg([b""], [], 0, another),
        lambda: _socket.socket().connect(another),
        # With this flag, no name server is asked.
        lambda: socket.getaddrinfo("elsewhere.invalid", 80, flags=socket.AI_NUMERICHOST),
    ):
        try:
            reach()
        except ConnectionRefusedError as error:
            assert "--allow-network" in str(error)
        else:
            raise AssertionError


for name, function in list(globals().items()):
    if getattr(function, "__module__", "") == "__main__" and not name.startswith("_"):
        try:
            function()
            print(f"{name}: fine")
        except Exception:
            print(f"{name}: {traceback.format_exc()!r}")
