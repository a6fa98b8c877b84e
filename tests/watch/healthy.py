"""Programs that must have no leak. A mark gives a holder that is bounded, and why."""

import collections
import functools
import operator
import pathlib

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from watch.support import Task


def _block():
    return torch.ones(20_000)


def plain_training():
    model = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        for (x,) in DataLoader(TensorDataset(torch.randn(100, 8)), batch_size=8):
            optimizer.zero_grad()
            model(x).mean().backward()
            optimizer.step()


def calls_whose_graphs_no_backward_pass_uses():
    model = nn.Linear(4, 4)
    for _ in range(120):
        model(torch.ones(4))
        for _ in range(200):
            pass


def transforms_that_are_modules():
    transform, task = nn.Tanh(), Task()

    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return 48

        def __getitems__(self, indices):
            return [transform(_block()) for _ in indices]

    for _ in DataLoader(Images(), batch_size=48):
        task.learn()
    for _ in range(12):
        task.learn()


def batches_sorted_by_length():
    task = Task()
    for rows in range(10, 3000, 50):
        _out, _loss = task.learn(rows)


def history_of_floats():
    task, losses, rows = Task(), [], []
    for _ in range(100):
        loss = task.learn()[1].item()
        losses.append(loss)
        rows.append({f"metric {number}": loss + number for number in range(20)})


def cleared_each_epoch():
    task, outputs = Task(), []
    for _ in range(4):
        outputs.clear()
        for _ in range(40):
            task.learn(2)
            outputs.append(_block())  # bounded: outputs released


def buffer_with_a_maxlen():
    task, replay = Task(), collections.deque(maxlen=1000)
    for _ in range(30):
        task.learn()
        replay.append(_block())  # bounded: replay capacity


def buffers_whose_code_caps_them():
    class Replay:
        capacity = 900

        def __init__(self):
            self.entries, self.limit = [], 700

        def push(self, entry):
            if len(self.entries) >= self.limit:
                self.entries[0] = entry
            else:
                self.entries.append(entry)  # bounded: replay.entries capacity

    task, replay, options = Task(), Replay(), {"window": 600}
    samples, recent, last, first = [], [], [], []
    for _ in range(20):
        task.learn()
        replay.push(_block())
        if len(samples) < Replay.capacity:
            samples.append(_block())  # bounded: samples capacity
        recent.append(_block())  # bounded: recent capacity
        if len(recent) > 800:
            recent.pop(0)
        last.append(_block())  # bounded: last capacity
        del last[: -options["window"]]
        if len(first) == 500:
            continue
        first.append(_block())  # bounded: first capacity


def members_that_each_note_something_once():
    class Record:
        @functools.cached_property
        def name(self):
            return f"{id(self):0400}"

    task = Task()
    files, records = [pathlib.Path(f"{n:0100}", "a.png") for n in range(900)], [Record() for _ in range(900)]
    for step in range(20):
        task.learn()
        list(map(str, files[step * 30 : step * 30 + 30]))
        list(map(operator.attrgetter("name"), records[step * 6 : step * 6 + 6]))


def cache_with_a_maxsize():
    task, mask = Task(), functools.lru_cache(64)(lambda _: _block())
    for step in range(30):
        task.learn()
        mask(step)  # bounded: mask capacity


def slots_set_aside():
    task, slots = Task(), [None] * 500
    for step in range(30):
        task.learn()
        slots[step] = _block()  # bounded: slots capacity


def gradient_accumulation():
    task = Task()
    for _ in range(12):
        sum(task.model(torch.randn(32, 64)).mean() for _ in range(20)).backward()
        task.optimizer.step()


def policy_gradient():
    task, log_probs = Task(), []
    for length in (30, 10, 12, 10, 15, 20, 25, 20, 30, 70):
        for _ in range(length):
            log_probs.append(task.model(torch.randn(32, 64)).log_softmax(1).mean())
        torch.stack(log_probs).sum().backward()
        task.optimizer.step()
        log_probs.clear()


def episodes_that_get_longer():
    task = Task()
    for length in range(5, 30):
        states = [_block() for _ in range(length)]
        returns = sum(task.model(torch.randn(32, 64)).mean() for _ in states)
        returns.backward()
        task.optimizer.step()


def actor_that_learns_less_often_than_its_critic():
    actor, critic, log_probs = Task(), Task(), []
    for _ in range(3):
        for _ in range(30):
            critic.learn()
            log_probs.append(actor.model(torch.randn(32, 64)).mean())
        torch.stack(log_probs).sum().backward()
        actor.optimizer.step()
        log_probs.clear()


def truncated_backpropagation():
    cell, hidden = nn.GRUCell(16, 64), torch.zeros(8, 64)
    optimizer = torch.optim.SGD(cell.parameters(), 0.01)
    for _ in range(12):
        hidden = hidden.detach()
        for _ in range(25):
            hidden = cell(torch.randn(8, 16), hidden)
        hidden.sum().backward()
        optimizer.step()


def evaluation_after_training():
    task, predictions = Task(), []
    for _ in range(20):
        task.learn()
    with torch.no_grad():
        for (x,) in DataLoader(TensorDataset(torch.randn(6400, 64)), batch_size=64):
            predictions.append(task.model(x))


def generation_with_a_cache():
    class Attention(nn.Module):
        keys = torch.ones(1, 256)

        def forward(self, key):
            self.keys = torch.cat([self.keys, key])
            return (key @ self.keys.T).softmax(1)

    model = Attention()
    for _ in range(40):
        model(torch.randn(16, 256))


def references_to_what_exists_anyway():
    task, data, seen = Task(), [_block() for _ in range(40)], []
    for block in data:
        task.learn()
        seen.append(block)


def layers_built_in_a_loop():
    model = nn.Sequential(*[nn.Linear(64, 64) for _ in range(30)])
    for _ in range(12):
        model(torch.ones(64))


def cycles_that_are_soon_collected():
    task = Task()
    for _ in range(60):
        task.learn(2)
        cycle = [torch.ones(200_000)]
        cycle.append(cycle)
        del cycle
        _enough_to_run_the_collector = [[] for _ in range(2500)]
        del _enough_to_run_the_collector


def layers_given_to_the_optimizer_in_stages():
    model = nn.Sequential(*[nn.Sequential(nn.Sequential(nn.Linear(128, 128))) for _ in range(12)])
    optimizer = torch.optim.Adam(model.requires_grad_(False)[0].requires_grad_(True).parameters())
    for step in range(4, 48):
        if step % 4 == 0:
            optimizer.add_param_group({"params": model[step // 4].requires_grad_(True).parameters()})
        model(torch.randn(8, 128)).mean().backward()
        optimizer.step()


def layers_unfrozen_in_stages():
    model = nn.Sequential(*[nn.Linear(128, 128) for _ in range(12)]).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(24):
        model[-1 - step // 2].requires_grad_(True)
        model(torch.randn(8, 128)).mean().backward()
        optimizer.step()


def table_that_is_rebuilt_larger_until_the_last_third():
    task, table = Task(), torch.zeros(0)
    for step in range(1, 150):
        task.learn()
        if step <= 100:
            table = torch.zeros(step, 1000)
    return table
