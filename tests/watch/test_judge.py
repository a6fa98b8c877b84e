"""Verdicts, from recordings."""

import math
import random

import pytest
from watch.recordings import MB, STEPS, blocks, graphs, outcome, replay, tensor

from torchmemlint.cli.watch import exit_status
from torchmemlint.report.measure import watch_words
from torchmemlint.report.measure.opening import opening
from torchmemlint.runtime.census.sizes import Size
from torchmemlint.runtime.watch.leaks.books import ARENA
from torchmemlint.runtime.watch.leaks.series import Reading


def steady(step):
    return 2 * MB * step


def queues(count, entries, maxlen=64):
    size = blocks(entries).size
    return Reading(
        size, 1, count, filled_below=entries, limit_below=count * maxlen, bytes_below_limits=size.total
    )


INFERENCE = {"step_kind": "call", "has_backward": False}
ONE_PASS = {"step_kind": "batch", "has_backward": False, "passes": 1, "at_end_of_pass": True}
HOLDERS = {
    "a list": (blocks, {}, "leak tensors"),
    "once an epoch": (lambda step: blocks(step // 30), {}, "leak tensors"),
    "twice so far": (lambda step: blocks(step // 80), {}, "not judged"),
    "too short": (blocks, {"steps": STEPS[:3]}, "not judged"),
    "a ring": (lambda step: blocks(min(step, 80)), {}, "levelled"),
    "a cache of a few keys": (lambda step: blocks(round(16 * (1 - 0.94**step))), {}, "levelled"),
    "ever more slowly": (lambda step: blocks(min(step, 100) + max(step - 100, 0) // 8), {}, "not judged"),
    "slowly after a cache filled": (lambda step: blocks(20 * min(step, 20) + step // 2), {}, "leak tensors"),
    "cleared each epoch": (lambda step: blocks(step % 50), {}, "released"),
    "cleared all but more and more": (lambda step: blocks(step % 30 + step // 30), {}, "leak tensors"),
    "copied at each step": (lambda step: blocks(step, fresh=True), {}, "leak tensors"),
    "longer episodes": (lambda step: blocks(step, fresh=True), {"work": steady}, "nothing"),
    "a limit that fits": (lambda step: blocks(step, filled=step, limit=1000), {}, "capacity"),
    "a limit on a long queue whose sampled size wobbles": (
        lambda step: blocks(6000 + 2 * step, filled=6000 + 2 * step, limit=7000)._replace(
            size=blocks((6000 + 2 * step) * (0.993 if step == 5 else 1)).size
        ),
        {},
        "capacity",
    ),
    "a limit that cannot": (lambda step: blocks(step, filled=step, limit=10**6), {}, "leak tensors"),
    "a limit that moves": (lambda step: blocks(step, filled=step, limit=step + 1), {}, "leak tensors"),
    "a queue for each class": (lambda step: queues(min(step, 10), step), {}, "capacity"),
    "such queues, full": (lambda step: queues(min(step, 10), min(step, 80), 8), {}, "capacity"),
    "such queues, too long": (lambda step: queues(min(step, 10), step, 10**6), {}, "leak tensors"),
    "ever more queues": (lambda step: queues(step // 4 + 1, step), {}, "leak tensors"),
    "ever fewer new queues": (lambda step: queues(round(50 * (1 - 0.98**step)), step), {}, "not judged"),
    "a list beside such queues": (
        lambda step: queues(min(step, 10), step)._replace(size=blocks(1.05 * step).size),
        {},
        "leak tensors",
    ),
    "one pass": (blocks, {"loop": ONE_PASS}, "pass, not judged"),
    "graphs in one pass": (graphs, {"loop": ONE_PASS}, "leak graphs"),
    "a pass that has not ended": (blocks, {"loop": ONE_PASS | {"passes": 0}}, "leak tensors"),
    "a total for each epoch": (lambda step: graphs(step % 50), {}, "leak graphs"),
    "a total for each log line": (lambda step: graphs(step % 10), {}, "nothing"),
    "activations for ten steps": (lambda step: graphs(step % 10, MB), {}, "leak graphs"),
    "graphs that are used": (
        lambda step: graphs(step % 50, MB),
        {"facts": {"used_at": 49}},
        "released",
    ),
    "graphs that are used and then kept": (graphs, {"facts": {"used_at": 20}}, "leak graphs"),
    "a window on a chain of graphs": (
        lambda step: graphs(step, items=min(step, 10), filled=min(step, 10), limit=10),
        {},
        "leak graphs",
    ),
    "a full window that has doubled between two censuses": (
        lambda step: blocks(step, filled=min(step, 12), limit=12)._replace(items=min(step, 12)),
        {"steps": (2, 3, 5, 7, 8, 9, 18, 36)},
        "not judged",
    ),
    "a ring of ever larger members": (
        lambda step: blocks(step)._replace(items=min(step, 20)),
        {},
        "leak tensors",
    ),
    "cleared once, long ago": (lambda step: blocks(step - 70 * (step > 70)), {}, "not judged"),
    "pruned, but ever less": (lambda step: graphs(step // 2 + 20 * (step % 3)), {}, "leak graphs"),
    "beyond the census": (
        lambda step: graphs(1000 * min(step, 3.5), cut=step > 3),
        {"heap": lambda step: 6 * MB * max(step - 3.5, 0)},
        "leak graphs",
    ),
    "joined and cleared each epoch": (lambda step: tensor(steady(step % 70)), {}, "nothing"),
    "joined and dropped often, and last for longest": (
        lambda step: tensor(steady(step % 20 if step < 100 else step - 100)),
        {"steps": (*range(2, 100, 3), 105, 110, 120, 130, 140, 150, 160)},
        "not judged",
    ),
    "joined and dropped often, and after the longest too": (
        lambda step: tensor(steady(step % 20 if step < 100 else (step - 100) % 62)),
        {"steps": (*range(2, 100, 3), 105, 110, 120, 130, 140, 150, 160, 170)},
        "released",
    ),
    "joined and dropped often, and then never": (
        lambda step: tensor(steady(step % 20 if step < 100 else step - 100)),
        {"steps": (*range(2, 100, 3), 105, 110, 120, 140, 160, 180, 200, 225, 250)},
        "leak tensors",
    ),
    "a joined tensor": (lambda step: tensor(steady(step)), {}, "leak tensors"),
    "batches sorted by length": (lambda step: tensor(steady(step)), {"work": steady}, "nothing"),
    "a mask for ever longer batches": (lambda step: tensor(1000 * step**2), {"work": steady}, "not judged"),
    "a slow chain": (lambda step: graphs(step // 20), {}, "leak graphs"),
    "a cache of keys": (
        lambda step: tensor(steady(step)),
        {"loop": INFERENCE, "facts": {"consumer": "model"}},
        "sequence",
    ),
    "results that are summed up": (
        lambda step: tensor(steady(step)),
        {"loop": INFERENCE, "facts": {"consumer": "program"}},
        "not judged",
    ),
    "metrics": (lambda step: Reading(Size(objects=3000 * step, numbers=20 * step), 1, step), {}, "nothing"),
    "optimizer state": (lambda step: Reading(Size(host=MB * step, per_weight=MB * step), 1), {}, "nothing"),
}


@pytest.mark.parametrize(("holder", "options", "expected"), HOLDERS.values(), ids=HOLDERS)
def test_holders(holder, options, expected):
    assert outcome(replay(holder, **options)) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"heap": steady}, "native"),
        ({"small_objects": steady, "resident": steady}, "native"),
        ({"allocated": steady, "reserved": steady}, "native on a device"),
        ({"reserved": steady}, "reserve on a device"),
        ({"resident": steady}, "reserve"),
        ({"holder": blocks, "resident": steady}, "leak tensors"),
        ({"private": steady}, "copied pages"),
        ({"heap": steady, "work": steady}, "native"),
        ({"heap": lambda step: 30_000 * step, "work": steady}, "not judged"),
        ({"unnamed": steady}, "unnamed"),
        ({"heap": lambda step: steady(max(step - 70, 0))}, "native"),
        ({"heap": lambda step: 50 * MB * (step // 60)}, "not judged"),
        ({"heap": lambda step: 12_000 * step}, "not judged"),
        ({"heap": lambda step: 1500 * step}, "not judged"),
        ({"heap": lambda step: 4000 * step + 3000 * (step % 2), "steps": range(3, 96, 3)}, "not judged"),
        ({"heap": lambda step: 40_000 * max(step - 140, 0), "steps": range(5, 186, 5)}, "not judged"),
        ({"heap": lambda step: 150_000 * math.log(step)}, "nothing"),
        ({"heap": lambda step: 4000 * step - 200_000 * (step > 100)}, "not judged"),
        ({"heap": lambda step: 4000 * step - 200_000 * (step > 130), "wider_from": 75}, "not judged"),
        ({"heap": lambda step: 4000 * min(step, 75), "wider_from": 75}, "nothing"),
        ({"heap": lambda step: 400_000 * (step // 45)}, "not judged"),
        ({"heap": lambda step: 50 * MB * (step > 100)}, "nothing"),
        ({"reserved": lambda step: 20 * MB * min(step, 40)}, "nothing"),
        ({"reserved": lambda step: 20 * MB * min(step, 75), "steps": (*range(5, 80, 5), 185)}, "nothing"),
        ({"holder": lambda step: blocks(min(step, 30)), "heap": steady}, "levelled, native"),
        ({"events": [{"steps": step, "heap": steady(step)} for step in range(186, 200)]}, "not judged"),
        (
            {
                "holder": lambda step: blocks(min(step, 30)),
                "events": [{"steps": step, "heap": steady(step)} for step in range(186, 200)],
            },
            "levelled, not judged",
        ),
        ({"events": [{"kind": "fault", "message": ""}]}, "not judged"),
    ],
)
def test_the_books_must_balance(options, expected):
    results = replay(**options)
    assert outcome(results) == expected
    assert all(it.bytes_per_step == pytest.approx(2 * MB, rel=0.25) for it in results.unexplained)


@pytest.mark.parametrize("steps", [STEPS, (2, 3, 4, 6, 7, 8, 16, 32), (2, 4, 8, 13, 17, 22, 28, 35, 44)])
def test_mappings_are_judged_however_close_the_censuses_are_and_two_arenas_are_no_leak(steps):
    def mapped(gain):
        return outcome(replay(steps=steps, anonymous=gain, resident=gain))

    assert mapped(lambda step: 200_000 * step) == "mapped"
    assert mapped(lambda step: ARENA * ((step > steps[-4]) + (step > steps[-2]))) != "mapped"


def test_a_pace_is_kept_though_an_allocation_falls_on_either_side_of_a_census():
    # A run that loses 4 kB at every other step, in kB.
    read = {2: 0, 7: 28, 14: 45, 23: 61, 29: 72, 37: 98, 47: 115, 59: 140, 74: 171, 92: 207}
    assert outcome(replay(steps=tuple(read), heap=lambda step: read[step] * 1000)) == "not judged"


def test_no_leak_hides_in_noise_and_noise_is_seldom_a_leak():
    alarms = 0
    for seed in range(100):
        chance = random.Random(seed)
        noise = [chance.uniform(0, 10 * MB) for _ in range(STEPS[-1] + 1)]
        alarms += replay(lambda step, noise=noise: tensor(noise[step])).exceeds(0)
        used = [extra + step * MB // 4 for step, extra in enumerate(noise)]
        readings = [{"steps": step, "heap": heap} for step, heap in enumerate(used)]
        leaking = replay(lambda step, used=used: tensor(used[step]), events=readings)
        assert not watch_words.verdict(leaking).startswith("No leak")
    assert alarms <= 1


@pytest.mark.parametrize(
    "name", [name for name, (*_, expected) in HOLDERS.items() if not expected.startswith(("leak", "not j"))]
)
def test_no_excuse_for_a_holder_hides_what_else_the_heap_gains(name):
    holder, options, _ = HOLDERS[name]
    assert replay(holder, heap=steady, **options).exceeds(MB)


@pytest.mark.parametrize(
    ("each", "is_partly_collected", "expected"),
    [(MB // 10, False, "leak cycles"), (MB // 10, True, "not judged"), (MB, True, "leak cycles")],
)
def test_garbage_that_waits_for_a_full_collection(each, is_partly_collected, expected):
    facts = {"path": ("garbage", ".<Model>"), "is_partly_collected": is_partly_collected}
    assert outcome(replay(lambda step: tensor(each * step), facts=facts)) == expected


def test_what_one_pass_collects_is_told_however_small_and_fails_no_run():
    results = replay(lambda step: Reading(Size(host=3000 * step, tensors=step), 1, step), loop=ONE_PASS)
    assert watch_words.verdict(results).startswith("Not judged: memory grew with each batch")
    assert watch_words.bounded(results.bounded).endswith("622 kB in one pass over a loader, 3.36 kB a step")
    assert [exit_status(results, limit, None) for limit in (None, 1000)] == [0, 0]
    assert exit_status(replay(blocks, loop=ONE_PASS, heap=lambda step: 150_000 * step), 1000, None) == 1


@pytest.mark.parametrize(
    ("holder", "verdict"),
    [
        (lambda step: tensor(500 * step), "No leak above 1 kB a step, but `kept` gained 500 B a step."),
        (HOLDERS["metrics"][0], "No leak: `kept` gained 3 kB a step, which is a history of numbers."),
        (HOLDERS["a limit that fits"][0], "No leak: nothing grew without a bound."),
        (lambda step: tensor(500 * min(step, 30)), "No leak: nothing kept growing."),
    ],
)
def test_growth_that_is_no_leak_is_not_denied(holder, verdict):
    results = replay(holder)
    assert watch_words.verdict(results).startswith(verdict) and exit_status(results, None, None) == 0


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        ({"heap": lambda step: 500 * step}, "No leak above 1 kB a step, but {} gained 500 B a step."),
        (
            {"small_objects": lambda step: 96 * step, "steps": [step * 200 for step in STEPS]},
            "No leak above 1 kB a step, but {} gained 96 B a step.",
        ),
        # As Python's free lists fill.
        ({"small_objects": lambda step: 96 * step}, "No leak: nothing kept growing."),
        ({"allocated": lambda step: 512 * step}, "No leak above 1 kB a step, but {} gained 512 B a step."),
        ({"unnamed": lambda step: 4000 * step}, "No leak found, but {} gained 4 kB a step."),
        ({"heap": lambda step: 3000 * step, "steps": STEPS[:9]}, "No leak found, but {} gained 3 kB a step."),
        ({"heap": lambda step: 4000 * step, "work": steady}, "No leak found, but {} gained 4 kB a step."),
        ({"heap": lambda step: 500 * min(step, 30)}, "No leak: nothing kept growing."),
    ],
)
def test_nor_is_growth_that_has_no_holder(options, verdict):
    results = replay(**options)
    assert watch_words.verdict(results).startswith(verdict.format("memory that no holder explains"))
    assert exit_status(results, 1000, None) == 0


@pytest.mark.parametrize("steps", [STEPS[:3], STEPS])
@pytest.mark.parametrize("max_growth", [None, 1000])
@pytest.mark.parametrize("is_exact", [False, True])
def test_a_report_opens_well_only_if_the_run_passes(steps, max_growth, is_exact):
    peaks = {"kind": "peaks", "recorded": [], "counted": [], "inexact": [], "has_backward": True}
    peaks |= {"high_water": [("cuda:0", "training", 500, 1)], "final": is_exact}
    results = replay(steps=steps, events=[peaks], max_growth=max_growth, max_peak=MB)
    first, passes = opening(results, None), exit_status(results, max_growth, MB) == 0
    assert passes == (is_exact and (steps == STEPS or not max_growth))
    assert first.verdict.startswith("Within the limit") == (first.tone == "good") == passes


def test_exit_statuses():
    assert [exit_status(replay(HOLDERS["a slow chain"][0]), limit, None) for limit in (None, 100)] == [0, 1]
    short, failed = replay(steps=STEPS[:3]), replay(events=[{"kind": "fault", "message": ""}])
    assert [exit_status(replay(heap=steady), limit, None) for limit in (None, 3 * MB)] == [1, 0]
    assert [exit_status(short, limit, None) for limit in (None, 1000)] == [0, 2]
    assert exit_status(failed, None, None) == 2
    assert exit_status(replay(lambda step: blocks(step, filled=step, limit=10**6)), 3 * MB, None) == 1
    assert exit_status(replay(), None, max_peak=MB) == 2


def test_objects_of_c_are_charged_only_with_what_their_release_gives_back():
    def handles(step):
        count = step if step < 30 else step - 29
        return Reading(Size(sealed=count), 1, count)

    assert outcome(replay(handles, heap=lambda step: MB * handles(step).items)) == "leak arrays"
    assert outcome(replay(handles, heap=lambda step: MB * step)) == "native"


def test_a_little_native_memory_in_each_epoch_is_not_passed_as_flat():
    each_epoch = replay(heap=lambda step: 160_000 * (step // 32))
    once = replay(heap=lambda step: 800_000 * (step > 100))
    assert watch_words.verdict(each_epoch).startswith("Not judged")
    assert watch_words.verdict(once).startswith("No leak")


def test_a_cache_whose_length_wobbles_at_its_budget_is_bounded():
    def cache(step):
        return blocks(min(step, 40))._replace(items=min(step, 40 + step // 5 % 4 + step // 60))

    assert outcome(replay(cache)) == "levelled"


@pytest.mark.parametrize(("stays", "cost", "is_told"), [(0, 0, True), (90 * MB, 0, False), (0, 2, False)])
def test_a_spike_that_was_not_recorded_is_told(stays, cost, is_told):
    counted = {"device": "cpu", "phase": "training", "bytes": MB, "parts": {"other": MB}, "held": []}
    peaks = {"kind": "peaks", "recorded": [], "counted": [counted], "high_water": [], "inexact": ["training"]}
    before = {"steps": 90, "resident": 100 * MB, "most_resident": 100 * MB}
    after = {"steps": 99, "resident": 100 * MB + stays, "most_resident": 200 * MB, "cost": cost}
    notes = replay(events=[before, after, peaks | {"has_backward": True, "final": True}]).notes
    assert any("rose by 100 MB between steps 90 and 99" in note for note in notes) == is_told
