import contextlib
import copy
import ctypes
import gc
import json
import mmap
import os
import runpy
import sys
import time
import tracemalloc
from collections import defaultdict, deque
from fnmatch import fnmatchcase
from itertools import pairwise
from multiprocessing.shared_memory import SharedMemory
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from watch import healthy, leaky
from watch.support import Task, marks, programs_in, watched

from torchmemlint.measure.watch.programs import watch_program
from torchmemlint.runtime.watch.counters import _BLOCK_BYTES, read_counters
from torchmemlint.runtime.watch.leaks import finder
from torchmemlint.runtime.watch.leaks.books import ARENA
from torchmemlint.runtime.watch.leaks.own_memory import OwnMemory
from torchmemlint.runtime.watch.leaks.reach import Reach
from torchmemlint.runtime.watch.leaks.recording import Recording
from torchmemlint.runtime.watch.leaks.series import balance_from_json
from torchmemlint.runtime.watch.options import Options
from torchmemlint.runtime.watch.tracing import Listener, Tracer

LIBC = ctypes.CDLL(None)
LIBC.mmap.restype = ctypes.c_void_p


# These are called leaks only after more censuses than a watcher with no time takes.
SLOW_TO_SHOW = (
    leaky.linked_members_of_a_window,
    leaky.window_on_a_chain_of_graphs,
    leaky.chain_that_gains_a_link_now_and_then,
)


def use_up_the_watchers_time(monkeypatch):
    monkeypatch.setattr("torchmemlint.runtime.watch.watcher._SECONDS", 0)
    monkeypatch.setattr("torchmemlint.runtime.watch.watcher._SHARE_OF_THE_RUN", 0)


@pytest.mark.parametrize("has_time", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("program", programs_in(leaky))
def test_each_leak_is_named_at_its_line(program, has_time, monkeypatch):
    if not (has_time or program in SLOW_TO_SHOW):
        use_up_the_watchers_time(monkeypatch)
    report = watched(program)
    found = {
        it.kept_at and it.kept_at.line: f"{it.holder} {it.kind} {it.code or ''}".strip()
        for it in report.leaks
    }
    expected = marks(program, "keeps")
    assert found.keys() == expected.keys() and len(report.leaks) == len(expected), report
    assert all(fnmatchcase(found[line], expected[line].replace("[", "[[]")) for line in expected), report
    if program is leaky.once_an_epoch:
        assert report.leaks[0].host_bytes_per_step == pytest.approx(80_000 / 50, rel=0.03)
    if made := marks(program, "made"):
        assert {leak.made_at and leak.made_at.line for leak in report.leaks} == made.keys(), report


@pytest.mark.parametrize("program", programs_in(healthy))
def test_no_false_alarm(program):
    report = watched(program)
    assert report.judged and not report.leaks and not report.unexplained, report
    if expected := marks(program, "bounded"):
        assert {
            it.kept_at and it.kept_at.line: f"{it.holder} {it.reason}" for it in report.bounded
        } == expected


SEGMENT = 50 * 4096


def by_descriptor(cleanup):
    descriptor = os.memfd_create("preview")
    os.write(descriptor, bytes(SEGMENT))
    cleanup.callback(os.close, descriptor)


def by_name(cleanup):
    segment = SharedMemory(create=True, size=SEGMENT)
    segment.close()
    cleanup.callback(segment.unlink)


def by_mapping(cleanup, flags=mmap.MAP_SHARED):
    access = mmap.PROT_READ | mmap.PROT_WRITE
    address = LIBC.mmap(None, SEGMENT, access, flags | mmap.MAP_ANONYMOUS, -1, 0)
    ctypes.memset(address, 1, SEGMENT)
    cleanup.callback(LIBC.munmap, ctypes.c_void_p(address), SEGMENT)


def by_private_mapping(cleanup):
    by_mapping(cleanup, mmap.MAP_PRIVATE)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("keep", [by_descriptor, by_name, by_mapping, by_private_mapping])
def test_memory_outside_the_heap_is_counted_until_it_is_released(keep):
    def program(is_released):
        task = Task()
        for _ in range(60):
            task.learn()
            keep(cleanup)
            if is_released:
                cleanup.close()

    with contextlib.ExitStack() as cleanup:
        report = watched(lambda: program(is_released=True))
        assert report.judged and not report.unexplained, report
        [growth] = watched(lambda: program(is_released=False)).unexplained
    assert growth.kind == ("mapped" if keep is by_private_mapping else "shared")
    assert growth.host_bytes_per_step == pytest.approx(SEGMENT, rel=0.1)


@pytest.mark.parametrize(("steps", "leaks"), [(118, 1), (130, 0)])
def test_a_holder_whose_next_gain_is_overdue_is_not_judged(steps, leaks):
    def program():
        task, averages = Task(), {}
        for step in range(steps):
            task.learn(2)
            averages[min(step // 12, 8 + leaks)] = torch.ones(20_000)

    report = watched(program)
    assert (len(report.leaks), len(report.doubts)) == (leaks, 1 - leaks), report


def test_growth_below_the_limit_is_told():
    def program():
        task, means, losses = Task(), [], []
        for _ in range(60):
            out, loss = task.learn()
            means.append(out.detach().mean())
            losses.append(loss.item())

    report = watched(program)
    assert not report.leaks and "No leak above 1 kB a step, but `means`" in str(report)
    slight = json.loads(report.to_json())["slight"]
    assert [(it["holder"], it["reason"]) for it in slight] == [("means", "slow"), ("losses", "numbers")]


def test_rates_and_final_sizes():
    [leak] = watched(leaky.closure).leaks
    assert leak.host_bytes_per_step == pytest.approx(40_000, rel=0.03)
    assert leak.device_bytes_per_step == 0
    [buffer] = watched(healthy.buffer_with_a_maxlen).bounded
    assert (buffer.capacity, buffer.final_bytes) == (1000, pytest.approx(80_000_000, rel=0.03))


@pytest.mark.parametrize("kind", [list, dict])
def test_a_growing_object_that_no_sample_has_is_not_native_memory(kind):
    def program():
        task, users = Task(), [SimpleNamespace(seen=[]) for _ in range(3000)]
        users = users if kind is list else dict(enumerate(users))
        for _ in range(60):
            task.learn(2)
            users[1235].seen.append(torch.ones(25_000))  # keeps

    report = watched(program)
    assert [it.holder for it in report.leaks] == ["users[*].seen"] and not report.unexplained, report
    assert report.leaks[0].kept_at.line in marks(program, "keeps")
    assert report.leaks[0].host_bytes_per_step == pytest.approx(100_000, rel=0.05)


def test_the_rate_of_many_containers_that_grow_once_an_epoch():
    def program():
        task, scores = Task(), [[] for _ in range(1200)]
        for step in range(90):
            task.learn(2)
            for own in scores if step % 10 == 0 else ():
                own.append(bytes(1000))

    [leak] = watched(program).leaks
    assert leak.host_bytes_per_step == pytest.approx(1200 * 1050 / 10, rel=0.3)


@pytest.mark.parametrize("maxlen", [64, None])
def test_a_queue_for_each_class(maxlen):
    def program():
        task, bank = Task(), defaultdict(lambda: deque(maxlen=maxlen))
        for step in range(100):
            task.learn(2)
            bank[step // 3 % 8].append(torch.ones(10_000))

    report = watched(program)
    [found] = report.bounded if maxlen else report.leaks
    assert report.judged and bool(report.leaks) == (not maxlen), report
    assert found.host_bytes_per_step == pytest.approx(40_000, rel=0.05)
    assert found.final_bytes == (maxlen and pytest.approx(8 * 64 * 40_000, rel=0.05))


@pytest.mark.slow
def test_a_few_of_many_like_holders_are_traced_for_all(monkeypatch):
    def program():
        task, layers = Task(), nn.ModuleList(nn.Identity() for _ in range(96))
        for layer in layers:
            layer.seen = []
        for _ in range(30):
            task.learn(2)
            for layer in layers:
                layer.seen.append(torch.ones(1000))  # keeps

    traced, search = set(), finder.Search

    def counted(wanted, *others):
        traced.update(own.track.path for own, _ in wanted)
        return search(wanted, *others)

    monkeypatch.setattr(finder, "Search", counted)
    [leak] = watched(program).leaks
    assert leak.kept_at.line in marks(program, "keeps") and 0 < len(traced) < 48
    assert leak.host_bytes_per_step == pytest.approx(96 * 4000, rel=0.25)


def test_a_script_that_another_runs_with_exec():
    script = "seen = []\nfor _ in range(20):\n    task.learn()\n    seen.append(bytes(50_000))\n"
    namespace = {"__name__": __name__, "task": Task()}
    [leak] = watched(lambda: exec(compile(script, "script.py", "exec"), namespace)).leaks
    assert (leak.holder, leak.kept_at.line) == (f"{__name__}.seen", 4)


def test_a_holder_behind_a_framework_is_also_named_by_its_class():
    def program():
        trainer = SimpleNamespace(_loop=SimpleNamespace(instance=Task()))
        trainer._loop.instance.outputs = []
        for _ in range(20):
            trainer._loop.instance.learn()
            trainer._loop.instance.outputs.append(bytes(50_000))

    [leak] = watched(program).leaks
    assert (leak.holder, leak.owner) == ("trainer._loop.instance.outputs", "Task.outputs")


def three_snapshots():
    task, snapshots = Task(), []
    for _ in range(3):
        for _ in range(20):
            task.learn(2)
        snapshots.append(bytes(2_000_000))


def test_growth_that_was_seen_too_few_times_is_mentioned():
    report = watched(three_snapshots)
    assert not report.leaks and "`snapshots` has gained 4 MB; a longer run" in str(report)


@pytest.mark.parametrize("program", [three_snapshots, *SLOW_TO_SHOW])
def test_a_watcher_that_has_no_time_left_passes_no_leak_as_fine(program, monkeypatch):
    use_up_the_watchers_time(monkeypatch)
    report = watched(program)
    assert report.leaks or not report.judged, report


def test_allocations_are_not_traced_on_when_the_loop_takes_no_further_step(monkeypatch):
    monkeypatch.setattr("torchmemlint.runtime.watch.leaks.search._SPARE_SECONDS", 0.1)

    def program():
        task, kept = Task(), []
        while not tracemalloc.is_tracing():
            task.learn()
            kept.append(bytes(50_000))
        give_up = time.process_time() + 60
        while tracemalloc.is_tracing():
            assert time.process_time() < give_up

    watched(program)


def test_the_helper_that_adds_to_a_total_is_named_beside_the_line_that_stores_it():
    def program():
        def smoothed(mean, term):
            return 0.9 * mean + 0.1 * term  # adds

        task, mean = Task(), 0.0
        for _ in range(20):
            loss = task.model(torch.randn(32, 64)).mean()  # made
            mean = smoothed(mean, loss)  # keeps

    [leak] = watched(program).leaks
    lines = [place.line for place in (leak.kept_at, *leak.also_kept_at, leak.made_at)]
    assert lines == [*marks(program, "keeps"), *marks(program, "adds"), *marks(program, "made")]


def test_a_model_and_its_loss_on_one_line_are_one_step():
    def program():
        task, criterion, total = Task(), nn.MSELoss(), 0.0
        for _ in range(30):
            total += criterion(task.model(torch.randn(32, 64)), torch.ones(32, 8))  # keeps

    report = watched(program)
    assert (report.steps, [leak.kept_at.line for leak in report.leaks]) == (30, [*marks(program, "keeps")])


def test_the_line_inside_an_installed_package_is_named_too(tmp_path):
    file = tmp_path / "site-packages" / "layers.py"
    file.parent.mkdir()
    file.write_text(
        "import torch\nclass Cell(torch.nn.Identity):\n    everyone = []\n    def __init__(self):\n"
        "        super().__init__()\n        self.state = torch.ones(10_000)\n"
        "        add(Cell.everyone, self)\n"
        "def add(items, item):\n    items.append(item)\n"
    )
    library = runpy.run_path(str(file))

    def program():
        task, everyone = Task(), library["Cell"].everyone
        for _ in range(20):
            task.learn()
            library["Cell"]()  # keeps
        assert everyone

    [leak] = watched(program).leaks
    assert ([leak.kept_at.line], leak.kept_in_library.line) == (list(marks(program, "keeps")), 7)
    assert "whole modules" in leak.help and "`.detach()`" not in leak.help


def test_a_class_that_lists_its_instances_is_told_so():
    assert "the class lists every instance" in watched(leaky.class_attribute).leaks[0].help


def test_an_optimizer_inside_another_is_one_step():
    class Sharded(torch.optim.Optimizer):
        def step(self):
            task.optimizer.step()

    task = Task()
    outer = Sharded(task.model[2].parameters(), {})
    assert watched(lambda: [outer.step() for _ in range(7)]).steps == 7


@pytest.mark.parametrize("change", ["swapped", "remade", "all remade", "remade beside another"])
def test_each_step_counts_whatever_becomes_of_the_optimizer_and_its_weights(change):
    def program():
        kept = [nn.Parameter(torch.ones(1))]
        optimizer, other = torch.optim.SGD(kept[:]), torch.optim.SGD(kept[:])
        for _ in range(4):
            kept += [optimizer, nn.Parameter(torch.ones(1))]
            if change == "swapped":
                optimizer.param_groups[0]["params"] = kept[-1:]
            else:
                optimizer = torch.optim.SGD(kept[:1] if change == "remade" else kept[-1:])
            optimizer.step()
            if change == "remade beside another":
                other.step()

    assert watched(program).steps == 4


def test_the_first_batch_of_each_new_data_set_counts():
    sets = [[1], [2, 3], [4]]
    assert watched(lambda: [list(torch.utils.data.DataLoader(it)) for it in sets]).steps == 4


@pytest.mark.slow
def test_a_native_leak_is_told_beside_a_holder_whose_objects_are_traced():
    def program():
        task, libc, names = Task(), ctypes.CDLL(None), []
        for step in range(30):
            task.learn()
            names.extend(f"{step:0200}{index}" for index in range(40))
            libc.malloc(500_000)

    report = watched(program)
    assert [leak.holder for leak in report.leaks] == ["names"]
    assert [it.host_bytes_per_step for it in report.unexplained] == [pytest.approx(500_000, rel=0.1)]


def test_a_rare_gain_is_named_however_many_censuses_fall_between(monkeypatch):
    def program():
        task, snapshots = Task(), []
        for _ in range(6):
            for _ in range(12):
                task.learn(2)
            snapshots.append((0.5, copy.deepcopy(task.model)))  # keeps

    def is_due(recording, _):
        return recording.loop.steps % 12 == 2 or 38 < recording.loop.steps < 45

    monkeypatch.setattr(Recording, "census_is_due", is_due)
    [leak] = watched(program).leaks
    assert (leak.holder, leak.kept_at.line) == ("snapshots", *marks(program, "keeps"))


def test_cycles_that_were_in_use_when_the_collector_ran_are_not_native_memory(monkeypatch):
    def program():
        task = Task()
        for step in range(60):
            task.learn(2)
            cycle = [torch.ones(100_000)]
            cycle.append(cycle)
            gc.collect(2 if step == 5 else 1)

    monkeypatch.setattr(Reach, "wants_a_survey", lambda *_: False)
    report = watched(program)
    assert not report.leaks and not report.unexplained and "`<list>`" in str(report), report


LOSES_FLOATS = """
import ctypes, torch
model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(150)))
for step in range(20):
    model.zero_grad()
    model(torch.ones(1, 2)).sum().backward()
    for _ in range(200):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(step + 0.5))
"""


@pytest.mark.slow
def test_what_the_watcher_frees_hides_no_growth():
    """It drops its study of the first steps, and each census leaves objects that go with the gradients."""
    events = []
    watch_program(
        [sys.executable, "-c", LOSES_FLOATS], Options(), None, listener=lambda _, it: events.append(it)
    )
    *_, loop = (event for event in events if event["kind"] == "loop")
    balances = list(map(balance_from_json, loop["balances"]))
    counts = [(it.step, it.counters.small_objects / _BLOCK_BYTES) for it in balances]
    # Only the step after the next shows what a census has left.
    late = [(b - a) / (end - start) for (start, a), (end, b) in pairwise(counts) if end - start >= 2]
    assert min(b - a for (_, a), (_, b) in pairwise(counts)) > -200
    assert late and late == [pytest.approx(200, abs=50)] * len(late)


def test_a_buffer_that_each_census_frees_is_no_growth(monkeypatch):
    libc, buffers = ctypes.CDLL(None), []
    libc.malloc.restype, attribute = ctypes.c_void_p, Recording._attribute

    def freeing(recording):
        attribute(recording)
        while buffers:
            libc.free(ctypes.c_void_p(buffers.pop()))

    def program():
        task = Task()
        for _ in range(12):
            task.learn()
            buffers[:] = buffers or [libc.malloc(1_000_000)]

    monkeypatch.setattr(Recording, "_attribute", freeing)
    report = watched(program)
    assert report.judged and not report.unexplained, report


def test_a_limit_binds_only_its_own_container():
    def program():
        task = Task()
        logs = [deque([0.5], maxlen=80) for _ in range(9)] + [[]]
        for _ in range(30):
            task.learn()
            logs[-1].append(bytes(50_000))

    report = watched(program)
    assert [it.holder for it in report.leaks] == ["logs[*]"] and not report.bounded, report


def test_a_limit_that_fills_beside_what_has_none_is_not_judged():
    def program():
        task = Task()
        logs = [deque(maxlen=80) for _ in range(9)] + [bytearray(1000)]
        for _ in range(30):
            task.learn()
            logs[0].append(bytes(50_000))
            logs[-1].extend(bytes(50_000))

    report = watched(program)
    assert not report.bounded and (report.leaks or not report.judged), report


def _average_late(task, averages):
    for step in range(400):
        task.learn(2)
        if step >= 300 and step % 10 == 0:
            averages[0] = sum(it.mean() for it in task.model.parameters()) + averages[0]


def test_a_slow_chain_that_begins_late_brings_a_census():
    def program():
        _average_late(Task(), [torch.zeros(8)])

    report = watched(program)
    assert "`averages" in str(report) and (report.leaks or not report.judged), report


def test_a_chain_in_the_last_sixth_of_a_run_is_a_leak():
    def program():
        task, centre = Task(), torch.zeros(8)
        for step in range(600):
            task.learn(2)
            if step >= 500:
                centre.lerp_(task.model(torch.randn(32, 64)).mean(0), 0.01)  # keeps

    assert [it.kept_at.line for it in watched(program).leaks] == list(marks(program, "keeps"))


def test_a_chain_that_no_counter_shows_is_found_at_the_end(monkeypatch):
    monkeypatch.setattr(Recording, "census_is_due", lambda self, memory: self.loop.steps in range(2, 20))
    averages = [torch.zeros(8)]
    report = watched(lambda: _average_late(Task(), averages))
    assert not report.judged and "`averages`, with its graphs, has gained" in str(report), report


def test_the_arenas_that_a_search_leaves_are_not_the_programs():
    own, before = OwnMemory(), read_counters(forked=False)
    kept = [(number,) for number in range(500_000)][::1000]
    own.note_census(before, after := read_counters(forked=False))
    assert kept and own.taken_from(after).anonymous <= before.anonymous + ARENA


def test_a_librarys_import_takes_none_of_a_listeners_time(tmp_path, monkeypatch):
    class Lines(Listener):
        def follows(self, frame):
            return True

        def hear(self, frame, event):
            heard.add(frame.f_code.co_name)

    for folder, name in ((tmp_path / "site-packages", "installed"), (tmp_path / "project", "local")):
        folder.mkdir()
        (folder / f"{name}.py").write_text(
            f"def {name}_setup(): pass\ndef {name}_use(): pass\n{name}_setup()"
        )
        monkeypatch.syspath_prepend(folder)
    heard, tracer = set(), Tracer(pytest.fail)
    tracer.add(Lines(seconds=60))
    tracer.join()
    try:
        __import__("installed").installed_use()
        __import__("local")
    finally:
        tracer.stop()
    assert heard & {"installed_setup", "installed_use", "local_setup"} == {"installed_use", "local_setup"}
    del sys.modules["installed"], sys.modules["local"]
