"""The judged loops of one process, as the report lists them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torchmemlint.measure.units import size
from torchmemlint.measure.watch.loops import Judgement
from torchmemlint.measure.watch.places import place
from torchmemlint.measure.watch.remedies import UNEXPLAINED, remedy
from torchmemlint.measure.watch.results import ONE_PASS, Bounded, Leak, Slight, Unexplained
from torchmemlint.measure.watch.verdicts import Growth
from torchmemlint.runtime.census.sizes import (
    ANY,
    GARBAGE,
    OUTSIDE,
    Path,
    Size,
    scope,
    without_indices,
    written,
)

# A smaller buffer is not worth a line.
_LEAST_BOUNDED = 1_000_000
_MOST_DOUBTS = 3


class _Found(NamedTuple):
    growth: Growth
    loop: Judgement

    def on_host(self, part: Size) -> float:
        return part.host + part.arrays + part.objects + part.bookkeeping * self.loop.scale

    def bytes(self, part: Size) -> float:
        return part.device + self.on_host(part)

    @property
    def kept_at(self) -> list[tuple[str, int]]:
        series = self.growth.series
        # A cycle, or a call that has not returned, is kept by the line that made it.
        keeps_itself = series.path[0] in (GARBAGE, OUTSIDE) or len(series.path) == 1
        places = series.kept_at or ([series.made_at] if series.made_at and keeps_itself else [])
        return [(file, line) for file, line in places]


def leaks_in(loops: Sequence[Judgement]) -> list[Leak]:
    groups = _groups(loops, "leak")
    # A leak in training and one in validation do not grow in the same steps.
    rates: dict[str, Counter[str]] = defaultdict(Counter)
    for found in (found for group in groups for found in group if found.growth.reason in (None, "capacity")):
        rate = found.growth.rate
        rates[found.loop.event["step_kind"]].update(
            {found.growth.series.device or "": round(rate.device), "cpu": round(found.on_host(rate))}
        )
    return [_leak(group, rates[group[0].loop.event["step_kind"]]) for group in groups]


def _leak(group: list[_Found], rates: Counter[str]) -> Leak:
    growth, loop = group[0]
    rooms = (
        (loop.event["rooms"].get(device), rates[device]) for device in (growth.series.device or "", "cpu")
    )
    steps = min((room // rate for room, rate in rooms if room is not None and rate > 0), default=None)
    shared = (it.series.path for it in loop.growths if it.series.number == growth.series.shares_with)
    code, text = remedy(growth, loop.event["worker"] is not None, loop.event["has_backward"])
    return Leak(
        **_common(group),
        steps_until_full=steps if growth.reason in (None, "capacity") else None,
        released=growth.reason == "released",
        released_every=_released_every(growth),
        fits=growth.fits(loop.event["rooms"]) if growth.reason else None,
        shares_with=next(map(written, shared), None),
        code=code,
        help=text,
    )


def bounded_in(loops: Sequence[Judgement]) -> Iterator[Bounded]:
    for group in _groups(loops, "bounded"):
        (growth, loop), common = group[0], _common(group)
        if common["final_bytes"] >= _LEAST_BOUNDED or growth.reason in ("capacity", "pass"):
            yield Bounded(
                **common,
                reason=growth.reason or "",
                capacity=round(growth.climb.last.limit) if growth.reason == "capacity" else None,
                released_every=_released_every(growth),
                fits=growth.fits(loop.event["rooms"]),
                out_of_view_bytes=round(sum((it.growth.final_size or Size()).out_of_view for it in group)),
            )


def unexplained_in(loop: Judgement) -> Iterator[Unexplained]:
    for rest in loop.remainders:
        if rest.is_certain:
            rates = (round(rest.bytes_per_step), 0) if rest.on_device else (0, round(rest.bytes_per_step))
            process = loop.event["rank"], loop.event["worker"]
            yield Unexplained(
                rest.kind, *process, *rates, round(rest.bytes), *UNEXPLAINED[rest.kind, rest.on_device]
            )


def slight_in(loop: Judgement) -> Iterator[Slight]:
    least = round(loop.event["least"])
    for growth in loop.slight:
        rate = round(_Found(growth, loop).bytes(growth.rate))
        yield Slight(written(growth.series.path), rate, growth.reason or "", least)
    if rate := round(loop.slight_remainder):
        yield Slight(None, rate, "slow" if rate < least else "little", least)


def doubts_in(loop: Judgement) -> list[str]:
    doubted = [growth for growth in loop.growths if growth.is_worth_a_doubt]
    gains = [(f"`{written(it.series.path)}`", it.climb.gain.total) for it in doubted]
    gains += [
        (f"`{written(tuple(path))}`, with its graphs,", held) for path, held in loop.event["late_chains"]
    ]
    unheld: dict[str, float] = defaultdict(float)
    for rest in (it for it in loop.remainders if not it.is_certain):
        subject = "the allocator's reserve" if rest.kind == "reserve" else "memory that no holder explains"
        unheld[subject] += rest.bytes
    gains += unheld.items()
    doubts = [
        f"{subject} has gained {size(gain)}; a longer run would tell whether it leaks"
        for subject, gain in sorted(gains, key=lambda entry: -entry[1])[:_MOST_DOUBTS]
    ]
    return doubts + [ONE_PASS for it in loop.growths if (it.verdict, it.reason) == ("bounded", "pass")]


def _released_every(growth: Growth) -> int | None:
    releases = growth.series.pace.releases
    return releases[-1].step - releases[-2].step if len(releases) > 1 else None


def _groups(loops: Sequence[Judgement], verdict: str) -> list[list[_Found]]:
    """One line that fills many holders is one leak. Of two verdicts on a holder, a leak counts."""
    by_holder: dict[tuple[Path, int], _Found] = {}
    leaking = {growth.series.path for loop in loops for growth in loop.growths if growth.verdict == "leak"}
    for loop in loops:
        # Hidden keys make several holders look alike.
        seen: Counter[Path] = Counter()
        for growth in loop.growths:
            path = growth.series.path
            if growth.verdict == verdict and (verdict == "leak" or path not in leaking):
                seen[path] += 1
                by_holder[path, seen[path]] = _Found(growth, loop)
    # Only so many are traced, and the others are taken to be like those.
    lines = {_shape(found): found.kept_at[0] for found in by_holder.values() if found.kept_at}
    # What autograd holds through one hook is of several classes.
    hooked = next((found for found in by_holder.values() if found.growth.series.held_by), None)
    groups: dict[Any, list[_Found]] = defaultdict(list)
    for found in by_holder.values():
        is_unplaced_stray = found.growth.series.path[0] == OUTSIDE and not found.growth.series.kept_at
        like = hooked if hooked and is_unplaced_stray else found
        line = like.kept_at[0] if like.kept_at else lines.get(_shape(like), _shape(like))
        groups[line, like.growth.kind, like.growth.reason, like.loop.event["step_kind"]].append(found)
    return [sorted(group, key=_prominence) for group in groups.values()]


def _prominence(found: _Found) -> tuple[bool, float]:
    return not found.growth.series.kept_at, -found.growth.rate.total


def _shape(found: _Found) -> Path:
    return without_indices(found.growth.series.path)


def _common(group: list[_Found]) -> dict[str, Any]:
    first = group[0]
    series, event = first.growth.series, first.loop.event
    by_shape: dict[Path, list[Path]] = defaultdict(list)
    for found in group:
        by_shape[_shape(found)].append(found.growth.series.path)
    path, *others = map(_shared_path, sorted(by_shape.values(), key=len, reverse=True))
    kept = tuple(map(place, first.kept_at))
    curves = [{step: it.bytes(reading.size) for step, reading in it.growth.series.points} for it in group]
    finals = [it.bytes(final) for it in group if (final := it.growth.final_size)]
    return {
        "holder": written(path),
        "owner": series.owner,
        "scope": scope(path),
        "other_holders": tuple(map(written, others)),
        "kind": first.growth.kind,
        "rank": event["rank"],
        "worker": event["worker"],
        "kept_at": kept[0] if kept else None,
        "also_kept_at": kept[1:],
        "kept_in_library": place(series.kept_in_library),
        "made_at": place(series.made_at),
        "step_kind": event["step_kind"],
        "device": series.device,
        "device_bytes_per_step": max(round(sum(it.growth.rate.device for it in group)), 0),
        "host_bytes_per_step": max(round(sum(it.on_host(it.growth.rate) for it in group)), 0),
        "bytes": round(sum(it.bytes(it.growth.climb.last.size) for it in group)),
        "final_bytes": round(sum(finals)) if finals else None,
        "curve": tuple((step, round(sum(curve.get(step, 0) for curve in curves))) for step in curves[0]),
    }


def _shared_path(paths: list[Path]) -> Path:
    return tuple(labels[0] if len(set(labels)) == 1 else ANY for labels in zip(*paths, strict=True))
