"""One loop in the situations that only a real GPU has. The arguments are a situation and a batch size.

It prints the allocator's own peak and a sum of what it has learnt. With `LEAKS` set, it keeps 4 MiB a step.
"""

import json
import os
import sys
import tempfile
import threading

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

STEPS, BATCH = 40, int(sys.argv[2])
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Dropout(), nn.Linear(4096, 1024)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
kept, peaks, seen = [], [], []


def learn(x, forward=model):
    optimizer.zero_grad()
    out = forward(x)
    out.square().mean().backward()
    optimizer.step()
    return out.detach()


def plain(step=learn, batches=None):
    for x in batches or (torch.randn(BATCH, 1024, device="cuda") for _ in range(STEPS)):
        out = step(x.cuda(non_blocking=True))
        if "LEAKS" in os.environ:
            kept.append(out[:1024].clone())  # keeps


def in_a_thread():
    thread = threading.Thread(target=plain)
    thread.start()
    thread.join()


def on_a_side_stream():
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        plain()
    torch.cuda.synchronize()


def with_pinning_workers():
    plain(batches=DataLoader([torch.ones(BATCH, 1024)] * STEPS, None, num_workers=2, pin_memory=True))


def checkpointed():
    plain(lambda x: learn(x.requires_grad_(), lambda x: checkpoint(model, x, use_reentrant=True)))


def compiled(mode=None):
    forward = torch.compile(model, mode=mode)
    plain(lambda x: learn(x, forward))


def compiled_to_graphs():
    compiled("reduce-overhead")


def captured():
    static, graph, stream = (
        torch.ones(BATCH, 1024, device="cuda"),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        learn(static)
    with torch.cuda.graph(graph):
        out = learn(static)
    plain(lambda x: (static.copy_(x), graph.replay(), out)[2], DataLoader([static] * STEPS, None))


def distributed():
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("nccl", f"file://{folder}/store", rank=0, world_size=1)
        forward = nn.parallel.DistributedDataParallel(model)
        plain(lambda x: learn(x, forward))
        torch.distributed.destroy_process_group()


def resetting_the_peak():
    def step(x):
        peaks.append(torch.cuda.max_memory_allocated())
        torch.cuda.reset_peak_memory_stats()
        return learn(x.repeat(3, 1) if len(peaks) == 25 else x)

    plain(step)


def with_its_own_history():
    def step(x):
        peaks.append(0)
        if len(peaks) == 2:
            torch.cuda.memory._record_memory_history()
        return learn(x)

    plain(step)
    [trace] = torch.cuda.memory._snapshot()["device_traces"][:1]
    seen.append(sum(entry["action"] == "alloc" and bool(entry["frames"]) for entry in trace))
    torch.cuda.memory._record_memory_history(None)


def profiled():
    with torch.profiler.profile(profile_memory=True) as profile:
        learn(torch.ones(BATCH, 1024, device="cuda"))
    seen.append(sum(event.name == "aten::gelu" and event.device_time_total > 0 for event in profile.events()))
    plain()


def saving():
    plain(lambda x: (torch.save(model.state_dict(), "last.pt"), learn(x))[1])


def running_out():
    torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.mem_get_info()[1])
    plain()


globals()[sys.argv[1]]()
peak = max(torch.cuda.max_memory_allocated(), *peaks, 0)
print(
    "\nended", json.dumps({"peak": peak, "learnt": model[0].weight.detach().cpu().sum().item(), "seen": seen})
)
