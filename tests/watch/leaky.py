"""Programs that leak. A mark gives the holder, the kind and any rule's code."""

import asyncio
import collections
import contextlib
import contextvars
import dataclasses
import functools
import gc
import heapq
import io
import itertools
import logging.handlers
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader
from watch.support import Task

STEPS = range(30)
REGISTRY = {}


def _block():
    return torch.ones(10_000)


def total():
    task, total = Task(), 0
    for _ in STEPS:
        out = task.model(torch.randn(32, 64))
        loss = out.square().mean()  # made
        total += loss  # keeps: total graphs TML101


def one_list_among_thousands():
    task, index = Task(), {number: [number] for number in range(5000)}
    for _ in STEPS:
        task.learn()
        index[1235].append(_block())  # keeps: index[*] tensors


def rare_tensors_among_numbers():
    task, events = Task(), []
    for step in range(100):
        events.append({"step": step, "loss": task.learn(2)[1].item()})
        if step % 12 == 11:
            events.append({"step": step, "probe": torch.ones(100_000)})  # keeps: events tensors


def hidden_state():
    cell, head, hidden = nn.Linear(64, 64), nn.Linear(64, 64), torch.zeros(32, 64)
    for _ in STEPS:
        out = cell(hidden).tanh()
        hidden = head(out)  # keeps: hidden graphs TML101


def state_on_a_module():
    class Agent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.state = nn.LSTM(16, 16), None

        def forward(self, x):
            out, self.state = self.lstm(x, self.state)  # keeps: agent.state[0] graphs TML103
            return out

    agent = Agent()
    for _ in STEPS:
        agent(torch.randn(2, 4, 16))


def graphs_in_a_long_buffer():
    task, replay = Task(), collections.deque(maxlen=100_000)
    for _ in STEPS:
        replay.append(task.model(torch.randn(32, 64)))  # keeps: replay graphs TML102


def validation_with_gradients():
    task = Task()

    def validate():
        total = 0
        for _ in range(30):
            total += task.model(torch.randn(32, 64)).mean()  # keeps: total graphs TML101

    for _ in range(2):
        for _ in range(10):
            task.learn()
        validate()
    task.learn()


def global_dict():
    task = Task()
    for step in STEPS:
        task.learn()
        block = torch.ones(10_000)  # made
        REGISTRY[f"step {step}"] = block  # keeps: watch.leaky.REGISTRY tensors
    REGISTRY.clear()


def closure():
    def recorder():
        seen = []

        def record(item):
            seen.append(item)  # keeps: record.<closure seen> tensors

        return record

    task, record = Task(), recorder()
    for _ in STEPS:
        task.learn()
        record(_block())


def window_on_a_chain_of_graphs():
    task, recent = Task(), collections.deque([0], maxlen=8)
    for _ in range(60):
        recent.append(recent[-1] + task.learn()[1])  # keeps: recent graphs TML101


def caps_that_prove_nothing():
    task, other, twice, moving, huge, rarely, beside = Task(), [], [], [], [], [], []
    for step in range(20):
        task.learn()
        limit = step + 50
        if len(other) < 50:
            beside.append(_block())  # keeps: beside tensors
        if len(moving) < limit:
            moving.append(_block())  # keeps: moving tensors
        if len(huge) < 1_000_000_000:
            huge.append(_block())  # keeps: huge tensors
        twice.extend([_block(), _block()])  # keeps: twice tensors
        if len(twice) > 500:
            twice.pop(0)
        rarely.append(_block())  # keeps: rarely tensors
        if step % 2:
            continue
        if len(rarely) > 500:
            rarely.pop(0)


def default_argument():
    def record(item, seen=[]):  # noqa: B006
        seen.append(item)  # keeps: record.<default seen> tensors

    task = Task()
    for _ in STEPS:
        task.learn()
        record(_block())


def class_attribute():
    class Sample:
        everyone = set()  # noqa: RUF012

        def __init__(self):
            self.data = np.ones(5000)
            self.everyone.add(self)  # keeps: Sample.everyone arrays

    task = Task()
    for _ in STEPS:
        task.learn()
        Sample()


def slots_and_a_heap():
    @dataclasses.dataclass(slots=True)
    class Miner:
        hardest: list

    task, miner = Task(), Miner([])
    for step in STEPS:
        score = task.learn()[1].item()
        heapq.heappush(miner.hardest, (score, step, _block()))  # keeps: miner.hardest tensors


def exceptions():
    def fail():
        scratch = _block()
        raise ValueError(len(scratch))

    task, errors = Task(), []
    for _ in STEPS:
        task.learn()
        try:
            fail()
        except ValueError as error:
            errors.append(error)  # keeps: errors tensors


def suspended_generator():
    def averager():
        seen = []
        while True:
            item = yield
            seen.append(item)  # keeps: sink.<local seen> tensors

    task, sink = Task(), averager()
    next(sink)
    for _ in STEPS:
        task.learn()
        sink.send(_block())


def unread_queue():
    task, results = Task(), queue.SimpleQueue()
    for _ in STEPS:
        task.learn()
        results.put(_block())  # keeps: results tensors


def function_cache():
    @functools.cache
    def mask(length):
        return _block()

    task = Task()
    for step in STEPS:
        task.learn()
        mask(step)  # keeps: mask tensors TML207


def cycle_in_a_for_statement():
    loader = DataLoader(range(1000), collate_fn=lambda _: torch.ones(50_000))
    for step, _ in enumerate(itertools.cycle(loader)):  # keeps: <enumerate>.<cycle> tensors TML404
        if step == 60:
            break


def library_state():
    task, log = Task(), logging.getLogger("watched")
    log.propagate = False
    log.addHandler(logging.handlers.MemoryHandler(10**9))
    del log
    for _ in range(80):
        task.learn()
        logging.getLogger("watched").warning("%s", torch.ones(50_000))  # keeps: *.buffer tensors
    logging.getLogger("watched").handlers.pop().buffer.clear()


def hooks():
    task = Task()
    for _ in STEPS:
        task.model.register_forward_hook(lambda *_: None)  # keeps: task.model._forward_hooks hooks TML107
        task.learn()


def joined_tensor():
    model, features = nn.Linear(64, 512), torch.empty(0, 512)
    with torch.no_grad():
        for _ in STEPS:
            features = torch.cat([features, model(torch.randn(8, 64))])  # keeps: features tensors TML104


def joined_array():
    task, seen = Task(), np.empty(0)
    for _ in STEPS:
        task.learn()
        seen = np.concatenate([seen, np.ones(1000)])  # keeps: seen arrays


def views():
    task, firsts = Task(), []
    for _ in STEPS:
        task.learn()
        firsts.append(_block()[:2])  # keeps: firsts tensors TML205


def arrays_over_tensors():
    task, seen = Task(), []
    for _ in STEPS:
        task.learn()
        seen.append(_block().numpy())  # keeps: seen tensors


def texts():
    task, rows = Task(), []
    for step in STEPS:
        task.learn()
        row = {"text": str(step) * 4000}  # made
        rows.append(row)  # keeps: rows objects


def text_buffer():
    task, log = Task(), io.BytesIO()
    for _ in STEPS:
        task.learn()
        log.write(b"x" * 50_000)  # keeps: log objects


def linked_list():
    class Link:
        def __init__(self, previous):
            self.previous, self.data = previous, _block()

    task, last = Task(), None
    for _ in range(60):
        task.learn()
        last = Link(last)  # keeps: last tensors


def wrapped_again_and_again():
    task, callback = Task(), print
    for _ in range(60):
        task.learn()
        callback = (lambda inner, data: lambda: inner(data))(callback, _block())  # keeps: callback tensors


def cycles_with_the_collector_off():
    class Step:
        def __init__(self):
            self.me, self.data = self, torch.ones(100_000)  # keeps: <*Step> cycles TML409

    task = Task()
    gc.disable()
    try:
        for _ in STEPS:
            task.learn()
            Step()
    finally:
        gc.enable()


def now_and_then_among_many_lines():
    task, state = Task(), {str(number): [] for number in range(100)}
    for step in range(1, 130):
        task.learn(2)
        for _ in range(30):
            pass
        if step % 15 == 0:
            state["57"].append(_block())  # keeps: state[*] tensors


def starts_late():
    task, seen = Task(), []
    for step in range(300):
        task.learn(2)
        if step > 220:
            seen.append(torch.ones(100_000))  # keeps: seen tensors


def starts_late_and_slowly():
    task, seen = Task(), []
    for step in range(500):
        task.learn(2)
        if step > 360 and step % 4 == 0:
            seen.append(_block())  # keeps: seen tensors


def starts_late_and_gains_little():
    task, seen, table = Task(), [], torch.ones(500_000)
    for step in range(300):
        task.learn(2)
        table = table if step < 200 else None
        if step > 225:
            seen.append(torch.ones(1000))  # keeps: seen tensors


def linked_members_of_a_window():
    class Transition:
        def __init__(self, state, previous):
            self.state, self.previous = state, previous

    task, recent, last = Task(), collections.deque(maxlen=12), None
    for _ in range(60):
        task.learn(2)
        block = _block()
        last = Transition(block, last)  # keeps: recent tensors
        recent.append(last)


def two_holders_of_one_tensor():
    task, first, second = Task(), [], {}
    for step in STEPS:
        task.learn()
        block = _block()
        first.append(block)  # keeps: first tensors
        second[step] = block  # keeps: second *


def the_same_line_for_many_objects():
    task, meters = Task(), {name: [] for name in "abc"}
    for _ in STEPS:
        task.learn()
        for values in meters.values():
            values.append(_block())  # keeps: meters[*] tensors


def through_a_changing_alias():
    task, banks = Task(), [[], [], []]
    for step in range(60):
        task.learn()
        bank = banks[step % 3]
        bank.append(_block())  # keeps: banks[*] tensors


def consumer_thread():
    task, inbox, seen = Task(), queue.Queue(), []

    def consume():
        while (item := inbox.get()) is not None:
            seen.append(item)  # keeps: seen tensors
            inbox.task_done()

    thread = threading.Thread(target=consume)
    thread.start()
    for _ in STEPS:
        task.learn()
        inbox.put(_block())
        inbox.join()
    inbox.put(None)
    thread.join()


def model_in_a_thread_pool():
    model, answers = nn.Linear(64, 2048), {}

    @torch.inference_mode()
    def serve(request):
        answers[request] = model(torch.randn(8, 64))  # keeps: answers tensors

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(serve, range(80)))


def coroutine():
    async def serve():
        model, answers = nn.Linear(64, 2048).requires_grad_(False), []
        for _ in STEPS:
            await asyncio.sleep(0)
            answers.append(model(torch.randn(8, 64)))  # keeps: answers tensors

    asyncio.run(serve())


def exit_callbacks():
    task = Task()
    with contextlib.ExitStack() as stack:
        for _ in STEPS:
            task.learn()
            stack.callback(len, _block())  # keeps: stack._exit_callbacks tensors


def once_an_epoch():
    task, snapshots = Task(), []
    for _ in range(6):
        for _ in range(50):
            task.learn(2)
        snapshots.append(torch.ones(20_000))  # keeps: snapshots tensors


def comprehension():
    task = Task()
    return [task.model(torch.randn(64, 64)) for _ in range(100)]  # keeps: <list> graphs TML102


def context_variable():
    task, seen = Task(), contextvars.ContextVar("seen", default=())
    for _ in STEPS:
        task.learn()
        seen.set((*seen.get(), _block()))  # keeps: seen.get() tensors


def objects_of_a_c_extension():
    task, streams = Task(), []
    for _ in range(60):
        task.learn(2)
        # The copy of the text is C++'s own.
        streams.append(torch._C.FileCheck().check("x" * 400_000))  # keeps: streams arrays


def search_tree():
    class Node:
        def __init__(self):
            self.children, self.state = {}, _block()

    def expand(node):
        while (action := choices.randrange(2)) in node.children:
            node = node.children[action]
        node.children[action] = Node()  # keeps: root* tensors

    task, root, choices = Task(), Node(), random.Random(0)
    for _ in range(80):
        task.learn(2)
        expand(root)


def models_that_are_never_run():
    count_weights = functools.cache(lambda model: len(list(model.parameters())))
    for _ in STEPS:
        count_weights(nn.MultiheadAttention(128, 2))  # keeps: count_weights tensors TML207


def hooks_that_each_keep_the_last_output():
    def tap(layer):
        box = {}
        layer.register_forward_hook(lambda *_: box.update(out=_block()))  # keeps: *_hooks hooks TML107

    task = Task()
    for _ in STEPS:
        tap(task.model)
        task.learn()


def output_on_a_context():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.out = x.exp()
            return ctx.out

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.out

    weight = torch.ones(100_000, requires_grad=True)
    # Once the collector has freed them, so few are rightly called bounded.
    gc.disable()
    try:
        for _ in STEPS:
            Exp.apply(weight * 0.1).sum().backward()  # keeps: * cycles TML108
    finally:
        gc.enable()


def rare_members_of_a_long_list():
    task, events = Task(), [0.5] * 10_000
    for step in STEPS:
        task.learn()
        events[step * 301 + 7] = torch.empty(10**7)  # keeps: events tensors


def list_that_is_copied():
    task, seen = Task(), []
    for _ in STEPS:
        task.learn()
        seen = [*(it.clone() for it in seen), _block()]  # keeps: seen tensors


def optimizers_that_step_inside_backward():
    model, seen = nn.Linear(64, 512), []
    optimizers = {weight: torch.optim.SGD([weight]) for weight in model.parameters()}
    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(lambda it: optimizers[it].step())
    for _ in STEPS:
        model(torch.ones(64)).sum().backward()
        seen.append(_block())  # keeps: seen tensors


def text_stream():
    task, log = Task(), io.StringIO()
    for _ in STEPS:
        task.learn()
        log.write("x" * 50_000)  # keeps: log objects


def hook_that_leads_back_to_its_node():
    class Solver:
        def __init__(self, out):
            self.out = out
            out.grad_fn.register_hook(self.forget)  # keeps: * graphs TML108

        def forget(self, *_):
            self.out = None

    model = nn.Sequential(nn.Linear(64, 1024), nn.Tanh())
    for _ in range(50):
        Solver(model(torch.randn(64, 64)))


def pack_hook_that_keeps_its_tensor():
    model = nn.Sequential(nn.Linear(64, 1024), nn.Tanh())
    for _ in range(50):
        with torch.autograd.graph.saved_tensors_hooks(_same, _same):  # keeps: * graphs TML108
            model(torch.randn(64, 64))


def _same(tensor):
    return tensor


def cycle_closed_long_after_its_start():
    class Engine:
        def __init__(self):
            self.data, self.handlers = torch.ones(100_000), []

    task = Task()
    gc.disable()
    try:
        for _ in STEPS:
            engine = Engine()
            task.learn()
            engine.handlers.append((print, engine))  # keeps: <*Engine> cycles TML409
    finally:
        gc.enable()


def cycle_closed_by_a_tuple_of_one():
    task, freed_at_each_step = Task(), [(number,) for number in range(1000)]
    gc.disable()
    try:
        for _ in STEPS:
            del freed_at_each_step[-10:]
            task.learn()
            part = Task()
            part.handler = (part,)  # keeps: <*Task> cycles TML409
            part.data = torch.ones(100_000)
    finally:
        gc.enable()


def small_views():
    task, kept = Task(), []
    for _ in STEPS:
        task.learn()
        kept.append(torch.ones(4, 32)[:1])  # keeps: kept tensors TML205


def helper_in_a_second_thread():
    def remember(items, value):
        items.append(value)  # keeps: kept tensors

    def train():
        task, kept = Task(), []
        for _ in STEPS:
            task.learn()
            remember(kept, torch.ones(9000))

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()


def chain_that_gains_a_link_now_and_then():
    task, average = Task(), 0
    for step in range(120):
        _, loss = task.learn()
        if step % 12 == 0:
            average = average + loss  # keeps: average graphs TML101
