"""Recordings of a run, written out from formulas for what a holder and the counters have."""

import json

from torchmemlint.measure.watch.collector import Collector
from torchmemlint.report.measure import watch_words
from torchmemlint.runtime.census.sizes import Size
from torchmemlint.runtime.watch.leaks.series import Balance, Counters, Pace, Reading, Release, Series

MB = 1_000_000
KEPT = "module __main__", ".kept"
STEPS = (2, 3, 4, 5, 7, 9, 12, 15, 19, 24, 30, 38, 48, 60, 75, 94, 118, 148, 185)


def blocks(count, **more):
    """A list of tensors of 1 MB."""
    return Reading(Size(host=count * MB, tensors=count), 1, count, **more)


def graphs(count, activations=0, **more):
    return Reading(Size(host=count * activations, nodes=count * 10), 1, **more)


def tensor(size):
    return Reading(Size(host=size, tensors=1), 1)


def pace_of(holder, last):
    pace, lengths = Pace(), [holder(step).items for step in range(last + 1)]
    for step in range(5, last + 1):
        if lengths[step] > lengths[step - 1]:
            pace.gap = step - (pace.last_rise or step - 1)
            pace.first_rise = pace.first_rise if pace.rises else (step, lengths[step])
            pace.rises, pace.last_rise = pace.rises + 1, step
            pace.longest_gap = max(pace.longest_gap, pace.gap)
        elif lengths[step] < lengths[step - 1] * 0.75:
            pace.releases.append(Release(step, lengths[step - 1], lengths[step]))
            pace.last_rise = step
    pace.length, pace.last_seen = lengths[-1], last
    return pace if any(lengths) else Pace()


def replay(
    holder=None,
    *,
    steps=STEPS,
    wider_from=0,
    unnamed=None,
    work=None,
    facts=None,
    loop=None,
    events=(),
    max_growth=None,
    max_peak=None,
    **counters,
):
    """`counters` give what each has beyond the holder and the `unnamed` bytes that the census counts."""
    balances = []
    for step in steps:
        counted = (holder(step).size if holder else Size()).plus(Size(host=unnamed(step) if unnamed else 0))
        read = {name: extra(step) for name, extra in counters.items()}
        read["heap"] = read.get("heap", 0) + counted.on_heap
        read["resident"] = read.get("resident", 0) + read["heap"]
        balances.append(
            Balance(
                step,
                Counters(**read),
                counted,
                work(step) if work else 0,
                step >= wider_from,
                step * bool(work),
            )
        )
    series = []
    if holder:
        points, pace = [(step, holder(step)) for step in steps], pace_of(holder, steps[-1])
        series = [Series(points=points, classes=((), ()), pace=pace, **{"path": KEPT} | (facts or {}))]
    recorded = {
        "kind": "loop",
        "number": 0,
        "state": "running",
        "is_main": True,
        "least": 1000,
        "largest": [],
        "slow": [],
        "late_chains": [],
    }
    recorded |= {"step_kind": "optimizer", "passes": 0, "at_end_of_pass": False, "has_backward": True}
    recorded |= {"balances": balances, "series": [it.to_json() for it in series], "rooms": {"cpu": 8000 * MB}}
    progress = {
        "kind": "progress",
        "step_kind": "optimizer",
        "between_steps": True,
        "final": False,
        "gpus": {},
    }
    progress |= {"heap": 0, "resident": 0, "most_resident": 0, "cost": 0}
    collector = Collector(max_growth=max_growth)
    for event in (progress, recorded | (loop or {}), *(progress | event for event in events)):
        collector.hear(1, json.loads(json.dumps({"rank": None, "worker": None, "steps": steps[-1], **event})))
    return collector.results("2.13", "exit", 0, limit=max_peak)


def outcome(results):
    found = [f"leak {leak.kind}" for leak in results.leaks] + [it.reason for it in results.bounded]
    found += [it.kind + " on a device" * bool(it.device_bytes_per_step) for it in results.unexplained]
    assert watch_words.verdict(results).startswith("No leak") == (results.judged and not results.exceeds(0))
    return ", ".join(found + ["not judged"] * (not results.judged)) or "nothing"
