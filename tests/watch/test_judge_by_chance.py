"""Verdicts on seeded recordings, in which sizes, epochs and the steps of the censuses are all random."""

import itertools
import random
from bisect import bisect_right

import pytest
from watch.recordings import MB, outcome, replay, tensor

from torchmemlint.runtime.census.sizes import Size
from torchmemlint.runtime.watch.leaks.series import Reading

STEPS, SEEDS = 300, range(30)


class Run:
    def __init__(self, seed):
        rng = random.Random(seed)
        spread, keys, epoch = rng.choice((1.2, 2, 20)), rng.choice((5, 20)), rng.choice((10, 20, 40))
        self.slots = rng.choice((8, 20, 50))
        self.sizes = [MB * spread ** rng.random() for _ in range(STEPS + 1)]
        self.keys = [rng.randrange(keys) for _ in self.sizes]
        self.ends = list(itertools.accumulate(rng.randint(epoch // 2, epoch) for _ in self.sizes))
        # The less time the watcher has, the further apart they are.
        spacings, self.censuses = rng.choice(((1.25,), (1.05, 1.25, 1.5, 2), (1.5, 2))), [2, 3, 4, 5, 7]
        while (step := self.censuses[-1]) < STEPS:
            self.censuses.append(min(max(round(step * rng.choice(spacings)), step + 1), STEPS))

    def one_for_each_epoch(self, step):
        return self.sizes[: bisect_right(self.ends, step)]

    def this_epoch(self, step):
        return self.sizes[max((end for end in self.ends if end <= step), default=0) : step]

    def ring(self, step):
        return self.sizes[max(step - self.slots, 0) : step]


def container(members):
    return Reading(Size(host=sum(members), tensors=len(members)), 1, len(members))


LEAKING = {
    "a list": lambda run, step: container(run.sizes[:step]),
    "now and then": lambda run, step: container([*itertools.compress(run.sizes[:step], run.keys)][::9]),
    "once an epoch": lambda run, step: container(run.one_for_each_epoch(step)),
    "cleared but for one": lambda run, step: container(run.one_for_each_epoch(step) + run.this_epoch(step)),
    "half is dropped": lambda run, step: container(run.sizes[step // 2 : step]),
    "a joined tensor": lambda run, step: tensor(sum(run.sizes[:step])),
}
SOUND = {
    "a ring": lambda run, step: container(run.ring(step)),
    "the latest of each key": lambda run, step: container(
        dict(zip(run.keys[:step], run.sizes, strict=False)).values()
    ),
    "cleared each epoch": lambda run, step: container(run.this_epoch(step)),
    "joined and cleared": lambda run, step: tensor(sum(run.this_epoch(step))),
    "an output": lambda run, step: tensor(run.sizes[step]),
}


def outcomes(holder):
    for run in map(Run, SEEDS):
        recorded = replay(
            lambda step, run=run: holder(run, step), steps=run.censuses, facts={"is_traced": True}
        )
        yield outcome(recorded)


@pytest.mark.parametrize("holder", LEAKING.values(), ids=LEAKING)
def test_no_leak_passes(holder):
    assert set(outcomes(holder)) <= {"leak tensors", "not judged"}


def test_a_ring_of_growing_members_seldom_passes():
    """If the last census happens to find small ones, the ring seems to have been emptied."""
    found = outcomes(lambda run, step: container([size * step for size in run.ring(step)]))
    assert sum(it not in ("leak tensors", "not judged") for it in found) <= 1


@pytest.mark.parametrize("holder", SOUND.values(), ids=SOUND)
def test_no_false_alarm(holder):
    assert "leak tensors" not in outcomes(holder)
