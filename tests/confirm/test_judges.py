"""Verdicts on made-up readings, for what needs a GPU or is hard to provoke."""

from types import SimpleNamespace

import pytest

from torchmemlint.measure.confirm.claims import CLAIMS
from torchmemlint.measure.confirm.judge import judge
from torchmemlint.measure.confirm.records import Evidence, Record, median_slope
from torchmemlint.measure.confirm.results import Judgement, Rate
from torchmemlint.measure.confirm.snippets import _overturning
from torchmemlint.registry import RULES
from torchmemlint.rules import load
from torchmemlint.runtime import usage
from torchmemlint.runtime.census.sizes import NODE_BYTES, Size
from torchmemlint.runtime.confirm.plan import Cost
from torchmemlint.runtime.launch import Launch


def judged(code, cost, process=lambda step: {}, steps=20, raised=None, on_gpu=True, used_at=None):
    record = Record(used_at=used_at)
    for step in range(1, steps + 1):
        record.add(
            {"kind": "step", "step": step, "time": step / 100, "host": 0, "device": 0, **process(step)}
        )
        record.add({"kind": "reading", "step": step, "lap": 1, "cost": cost(step), "caller": 0})
    if raised:
        record.add(
            {"kind": "raised", "step": steps + 1, "message": "OutOfMemoryError", "here": False, **raised}
        )
    rule = load(code)
    return judge(Evidence(record, CLAIMS[rule.measure], ("kept",), on_gpu, rule.needs_gpu))


def leak(count):
    graph = Size(device=4096 * count, nodes=10 * count)
    return Cost(Size(device=512 * count), graph, items=count, feeds=True)


def verdict_on(shape, **options):
    return judged("TML102", lambda step: leak(shape(step)), steps=40, **options).verdict


def test_every_rule_has_a_way_to_be_confirmed():
    assert {load(code).measure for code in RULES} == set(CLAIMS) - {None}


def test_device_host_and_payload_stay_apart():
    judgement = judged("TML102", leak)
    assert judgement.verdict == "grows"
    assert (judgement.excess.device, judgement.excess.host) == pytest.approx((4096, 10 * NODE_BYTES))
    assert (judgement.payload.device, judgement.payload.host) == pytest.approx((512, 0))


@pytest.mark.parametrize(
    "shape",
    [lambda n: n, lambda n: n * n, lambda n: n // 4, lambda n: n + 5 * (n % 3), lambda n: n + 900 * (n < 5)],
    ids=["steady", "faster and faster", "in stairs", "under a sawtooth", "after a costly warm-up"],
)
def test_growth(shape):
    assert verdict_on(shape) == "grows"


def test_a_plateau_is_refuted_if_it_is_long_and_is_never_confirmed():
    verdicts = [verdict_on(lambda n, top=top: min(n, top)) for top in range(39)]
    assert set(verdicts[:31]) == {"none"}
    assert "grows" not in verdicts


def test_graphs_that_are_dropped_are_a_leak_after_as_long_as_for_watch():
    verdicts = [verdict_on(lambda n, period=period: n % period) for period in range(2, 41)]
    assert verdicts == ["none"] * 15 + ["grows"] * 24


def test_graphs_that_a_backward_pass_uses_must_be_dropped_after_it():
    assert verdict_on(lambda n: n % 20, used_at=19) == verdict_on(lambda n: n, used_at=40) == "none"
    assert verdict_on(lambda n: n, used_at=2) == "grows"


def test_a_counters_slope_leaves_out_warm_up_and_one_jump():
    assert median_slope([(n, 3 * n - 1000 * (n < 5) + 1000 * (n > 35)) for n in range(40)]) == 3


@pytest.mark.parametrize("steps", [2, 20])
def test_running_out_of_memory_while_the_graph_grows_is_evidence(steps):
    assert judged("TML101", leak, steps=steps, raised={"cause": "memory"}).verdict == "raises"


def test_running_out_of_memory_is_not_blamed_on_a_line_that_keeps_nothing():
    assert judged("TML101", lambda step: Cost(), raised={"cause": "memory"}).verdict == "none"


def test_a_growing_cat_shows_in_reserved_memory():
    def process(step):
        return {"device": 1000 * step, "reserved": 9000 * step}

    judgement = judged("TML104", lambda step: Cost(Size(device=1000 * step), peak=1000 * (step - 1)), process)
    assert (judgement.verdict, judgement.excess.device) == ("grows", 8000)
    assert judgement.payload.device == pytest.approx(1000)


@pytest.mark.parametrize("code", ["TML201", "TML203"])
@pytest.mark.parametrize(("seconds", "verdict"), [(0.002, "time"), (0.000_005, "none")])
def test_lost_time_is_no_growth(code, seconds, verdict):
    judgement = judged(code, lambda step: Cost(seconds=seconds))
    assert (judgement.verdict, judgement.excess, judgement.seconds) == (verdict, Rate(0, 0), seconds)


@pytest.mark.parametrize(
    ("code", "leaking", "sound", "verdict"),
    [
        ("TML204", lambda n: Cost(Size(device=512 * n)), lambda n: Cost(Size(host=512 * n)), "grows"),
        ("TML206", lambda n: Cost(peak=4096), lambda n: Cost(), "peak"),
    ],
)
def test_rules_about_the_device_need_one(code, leaking, sound, verdict):
    verdicts = [judged(code, leaking), judged(code, sound), judged(code, leaking, on_gpu=False)]
    assert [judgement.verdict for judgement in verdicts] == [verdict, "none", "inconclusive"]


@pytest.mark.parametrize(
    ("device", "visible", "seen"),
    [
        ("cpu", "0", ""),
        ("auto", "2,3", None),
        ("cuda:1", "2,3", "3"),
        ("cuda:2", "2,3", ""),
        ("cuda:1", None, "1"),
    ],
)
def test_the_child_sees_the_device_that_was_named(device, visible, seen):
    assert Launch("", None, "", device=device, visible=visible).pinned == seen


@pytest.mark.parametrize(
    ("visible", "own", "name"),
    [
        (None, "", "cuda:0"),
        (None, "1", "cuda:1"),
        ("2,3", "3", "cuda:1"),
        ("2,3", "0", "GPU 0 of the machine"),
    ],
)
def test_a_gpu_is_named_as_the_user_numbers_it(monkeypatch, visible, own, name):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", own)
    assert Launch("", None, "", visible=visible).gpu_name(0) == name


def test_of_two_gpus_the_one_that_fills_first_sets_the_forecast():
    record = Record()
    for name, room in (("cuda:0", 8_000_000), ("cuda:1", 1_000_000)):
        record.add({"kind": "gpu", "name": name, "room": room})
    for step in range(1, 9):
        record.add({"kind": "step", "step": step, "gpus": {"cuda:0": 4000 * step, "cuda:1": 1000 * step}})
    assert record.steps_until_full(5000) == 1000


@pytest.mark.parametrize("verdict", ["none", "grows"])
def test_a_counter_run_that_was_not_made_leaves_a_doubt(verdict):
    done = {"challenges": [(None, "the condition `a`")], "other_callers": []}
    assert "`a`, which was not tried" in _overturning(Judgement(verdict, ""), done, None)


def test_a_heap_that_is_slow_to_read_is_read_for_a_twentieth_of_the_time(monkeypatch):
    clock = SimpleNamespace(now=0.0, reading=0.0)

    def slow_reading():
        clock.now += clock.reading
        return usage.HeapUsage(1)

    monkeypatch.setattr(usage, "heap_usage", slow_reading)
    monkeypatch.setattr(
        usage, "time", SimpleNamespace(monotonic=lambda: clock.now, thread_time=lambda: clock.now)
    )
    for clock.reading, expected in ((0.001, 1000), (0.1, 5)):
        reader, readings = usage.HeapReader(), 0
        for _ in range(1000):
            clock.now += 0.01
            readings += reader.is_ready and reader.read()
        assert readings == expected
