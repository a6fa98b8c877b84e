"""The sentences about the peak and its remedies. Code is between backquotes."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.measure.units import size
from torchmemlint.measure.watch.results import Fit, Held, Module, Peak, Place, Plan, Remedy, Results, Tensors

PARTS = {"optimizer": "optimizer state"}
_DURING = {
    "forward": "outside the backward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
}
_LEARNING = {
    "no": "the model learns the same",
    "slightly": "it changes the results slightly",
    "yes": "it changes what the model learns",
}
_RESULTS = {
    "no": "the results are the same",
    "slightly": "it changes the results slightly",
    "yes": "it changes the results",
}
# These mend a mistake, and cost nothing.
_FREE = ("dead tensor", "no_grad")
_MOST_IN_BRIEF = 3
AVOIDABLE_HELP = (
    "`del` it after its last use, with every view of it, or compute it inside a function (TML401)"
)
PARTIAL = "not all allocations were recorded; `--fit` records the main thread's whatever it costs"


def peak(found: Peak, failed: bool = False) -> str:
    rank = "" if found.rank is None else f" in rank {found.rank}"
    when = ", when memory ran out" if failed else f", {_DURING[found.during]}" if found.during else ""
    when += f" of step {found.step:,}" if found.step and found.during and not failed else ""
    least = "at least " if found.method != "traced" and not failed else ""
    phase = f" {_phase(found.phase)}" if found.phase and not failed else ""
    return f"Peak{phase}: {least}{size(found.bytes)} of tensors on {found.device}{rank}{when}"


def _phase(name: str) -> str:
    return "after the last step" if name == "finishing" else f"in {name}"


def shares(parts: dict[str, int], total: int) -> str:
    largest = sorted(parts.items(), key=lambda part: -part[1])
    return ", ".join(
        f"{PARTS.get(name, name)} {count / total:.0%}" for name, count in largest if count > total / 100
    )


def facts(results: Results) -> Iterator[str]:
    found, failed = results.peak, results.out_of_memory is not None
    if found.method == "census" and not failed:
        yield "allocations were not recorded then, so this is only what was alive between steps"
    if found.method == "partial":
        yield PARTIAL
    if found.untraced_bytes:
        yield f"{size(found.untraced_bytes)} of it came while nothing was recorded, and is under other"
    # Otherwise a remedy or a leak tells of it.
    if (
        found.unused_graph_bytes > found.bytes / 10
        and results.advice.unknown
        and not (failed or results.leaks)
    ):
        yield (
            f"{size(found.unused_graph_bytes)} was made with gradients on, and no backward pass followed; "
            "for inference, use `torch.no_grad()` (TML106)"
        )


def avoidable(results: Results) -> list[tuple[Held, str]]:
    """Where there are remedies, one of those tells of it, if dropping it would lower the peak."""
    unread = results.peak.avoidable if results.advice.unknown else ()
    return [(it, f"`{it.holder}` keeps {size(it.bytes)} that is never read again") for it in unread]


def module(found: Module, among: Peak) -> str:
    if found.path is None:
        return "outside any module"
    has_parts = any(
        it.path and it.path.startswith((found.path + ".", found.path + "[")) for it in among.modules
    )
    kind = f"{found.count} x {found.type}" if found.count > 1 else found.type
    return f"`{found.path}` ({kind}{', its own lines' * has_parts})"


def tensors(found: Tensors) -> str:
    if found.is_piled_up:
        return "what has piled up from batch to batch"
    if found.shape:
        what = f"{found.count} x " * (found.count > 1) + f"{found.dtype}{list(found.shape)}"
    elif found.count > 1:
        what = f"{found.count} tensors of unknown shape"
    else:
        what = "a tensor of unknown shape"
    where = f" in `{found.module}`" if found.module else ""
    return f"{what}{where}{', made by the backward pass' * found.is_of_backward}"


def short(at: Place) -> Place:
    """An installed package's file is named from that package."""
    path = at.path.rpartition("site-packages/")[2].rpartition("dist-packages/")[2]
    return Place(path, at.line, at.source)


def effect(remedy: Remedy) -> str:
    words = _LEARNING if remedy.program_trains else _RESULTS
    return words[remedy.changes_learning] + (f"; {remedy.caveat}" if remedy.caveat else "")


def figure(remedy: Remedy) -> str:
    return f"-{size(remedy.saved_bytes)}" if remedy.peak_bytes is None else size(remedy.peak_bytes)


def first_remedies(results: Results, likely_room: float) -> tuple[str, tuple[Remedy, ...]] | None:
    """What to do about the peak before anything else, if it needs anything."""
    advice, plan = results.advice, results.advice.plan
    if plan and (harmless := _may_be_enough(plan, advice.remedies, likely_room)):
        verdict = f"Try this first, for a peak of {figure(harmless)}, which may be enough"
        if plan.fits:
            kinds = " with ".join(remedy.kind for remedy in plan.remedies)
            verdict += f" (if not: {kinds}, for {size(plan.peak_bytes)})"
        return verdict, (harmless,)
    if plan and plan.fits:
        count = "one change" if len(plan.remedies) == 1 else f"{len(plan.remedies)} changes together"
        return f"To fit, make {count}, for a peak of {size(plan.peak_bytes)}", plan.remedies
    if plan:
        room, left = size(advice.limit_bytes or 0), size(plan.peak_bytes)
        verdict = f"No known remedies get the peak down to {room}; all together leave {left}"
        if (weights := results.peak.parts["parameters"]) > plan.peak_bytes / 2:
            verdict += f". The weights take {size(weights)}: load them in a narrower type, or use more GPUs"
        return verdict, ()
    if advice.unknown and advice.remedies:
        mildest = min(advice.remedies, key=lambda remedy: remedy.changes_learning != "no")
        return f"Try this first, which frees {size(mildest.saved_bytes)} of what was allocated by then", (
            mildest,
        )
    if free := next((it for it in advice.remedies if it.kind in _FREE), None):
        return f"One change that costs nothing lowers the peak to {figure(free)}", (free,)
    return None


def _may_be_enough(plan: Plan, remedies: tuple[Remedy, ...], room: float) -> Remedy | None:
    """One that leaves learning alone, where the plan had to change that or has failed."""
    if plan.fits and all(remedy.changes_learning == "no" for remedy in plan.remedies):
        return None
    # One that a light set has to add to is not worth a run of its own.
    is_light = all(remedy.changes_learning != "yes" for remedy in plan.remedies)
    taken = {remedy.title for remedy in plan.remedies if is_light}
    harmless = (it for it in remedies if it.changes_learning == "no" and it.title not in taken)
    return next((it for it in harmless if it.peak_bytes is not None and it.peak_bytes <= room), None)


def other_remedies(results: Results, first: tuple[Remedy, ...]) -> tuple[str, list[Remedy]]:
    told = {remedy.kind for remedy in first}
    others = [remedy for remedy in results.advice.remedies if remedy.kind not in told]
    others.sort(key=lambda remedy: list(_LEARNING).index(remedy.changes_learning))
    outcome = "what it would have freed" if results.advice.unknown else "the peak that it leaves"
    return f"{'Other ways' if told else 'Ways'} to lower the peak, each alone, with {outcome}", others


def unknown(results: Results) -> str | None:
    return results.advice.unknown and f"No figures for remedies: {results.advice.unknown}"


def in_brief(others: list[Remedy]) -> str | None:
    listed = ", ".join(f"{remedy.kind} {figure(remedy)}" for remedy in others[:_MOST_IN_BRIEF])
    return f"it could be lower: {listed}; `--details` says how" if listed else None


def fit(found: Fit) -> str:
    room = size(found.limit) + (f", {_phase(found.phase)}" if found.phase else "")
    if found.largest_batch is None:
        return f"It is unknown which batch fits in {room}"
    if not found.largest_batch:
        return f"No batch fits in {room}"
    return f"A batch of {found.largest_batch:,} fits in {room}"
