"""The sentences that the terminal report and the page share. Code is between backquotes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from torchmemlint.measure.units import rounded, size
from torchmemlint.measure.watch.results import (
    Bounded,
    Growth,
    Leak,
    OutOfMemory,
    Place,
    Results,
    Slight,
    Unexplained,
    Usage,
)

G = TypeVar("G", bound=Growth)

KINDS = {
    "graphs": "autograd graphs",
    "tensors": "tensors",
    "arrays": "arrays",
    "objects": "Python objects",
    "hooks": "hooks",
    "cycles": "garbage in reference cycles",
}
_STEPS = {
    "optimizer": ("optimizer step", "optimizer steps"),
    "batch": ("batch", "batches"),
    "call": ("model call", "model calls"),
    "backward": ("backward pass", "backward passes"),
    "built": ("model built", "models built"),
    "marked": ("step", "steps"),
}
_ENDINGS = {
    "interrupt": ", until interrupted",
    "steps": ", then stopped the program",
    "running": "; the program had not ended",
}
_HARMLESS = {"numbers": "which is a history of numbers", "batch": "as the batches became larger"}
_UNEXPLAINED = {
    "native": "Native memory",
    "shared": "Shared memory",
    "mapped": "Mapped memory",
    "unnamed": "Memory in no one holder",
    "reserve": "The allocator's reserve",
    "copied pages": "Copied memory",
}


def step(kind: str) -> str:
    return _STEPS[kind][0]


def steps(count: int, kind: str | None) -> str:
    return f"{count:,} {_STEPS[kind or 'marked'][count != 1]}"


def run(results: Results) -> str:
    where = f" on {results.device}, torch {results.torch}" if results.torch else ""
    ending = _ENDINGS.get(results.ending, ", until the program failed" if results.program_status else "")
    return f"Watched {steps(results.steps, results.step_kind)}{where}{ending}."


def verdict(results: Results) -> str:
    if results.leaks:
        count = len(alike(results.leaks))
        return f"{count} {'leak' if count == 1 else 'leaks'} found."
    if results.unexplained:
        return "Memory grows, but no holder was found."
    if results.has_faults:
        return "Not judged: the watcher failed."
    if results.is_doubted_only_for_one_pass:
        return "Not judged: memory grew with each batch, and the run ended after one pass over the data."
    if results.doubts:
        return "Not judged: memory has grown, but too briefly or too slowly to tell."
    if not results.steps:
        return "Not judged: no optimizer step, loader batch, model call or backward pass was seen."
    if not results.judged and results.unwatched_steps:
        return "Not judged: too few steps ran without the program's own profiler."
    if not results.judged:
        return "Too few steps to tell a leak from warm-up; that takes about 10."
    return _no_leak(results)


def _no_leak(results: Results) -> str:
    unheld = [it for it in results.slight if it.holder is None]
    if unheld and unheld[0].reason == "little":
        return f"No leak found, but {_gaining(unheld)}. A longer run would tell whether that goes on."
    if slow := [it for it in results.slight if it.reason == "slow"]:
        hint = "names the line" if slow[0].holder else "judges it"
        return (
            f"No leak above {size(slow[0].limit)} a step, but {_gaining(slow)}. A lower --max-growth {hint}."
        )
    if results.slight:
        return f"No leak: {_gaining(results.slight)}, {_HARMLESS[results.slight[0].reason]}."
    if results.bounded:
        return "No leak: nothing grew without a bound."
    return "No leak: nothing kept growing."


def _gaining(holders: Sequence[Slight]) -> str:
    first = holders[0]
    more = f", the fastest of {len(holders)}," if len(holders) > 1 else ""
    subject = f"`{first.holder}`" if first.holder else "memory that no holder explains"
    return f"{subject}{more} gained {size(first.bytes_per_step)} a step"


def alike(growths: Sequence[G]) -> list[list[G]]:
    """The same growth in several ranks or workers is told once."""
    groups: dict[object, list[G]] = {}
    for growth in growths:
        groups.setdefault((growth.holder, growth.scope, growth.worker is None), []).append(growth)
    return list(groups.values())


def processes(entries: Sequence[Growth | Unexplained | Usage]) -> str:
    parts = []
    for noun, numbers in (("worker", {it.worker for it in entries}), ("rank", {it.rank for it in entries})):
        if known := sorted(number for number in numbers if number is not None):
            parts.append(f"{noun}{'s' * (len(known) > 1)} {', '.join(map(str, known))}")
    return " in " + " of ".join(parts) if parts else ""


def rate(growth: Growth, step_kind: str | None = None) -> str:
    unit = "step" if step_kind in (None, growth.step_kind) else step(growth.step_kind)
    on_device, on_host = growth.device_bytes_per_step, growth.host_bytes_per_step
    if not on_device:
        return f"{size(on_host)} a {unit}"
    host = f" and {size(on_host)} on the host" if on_host >= max(on_device / 100, 1000) else ""
    return f"{size(on_device)} a {unit} on {growth.device}{host}"


def leak(group: Sequence[Leak], step_kind: str | None = None) -> str:
    first = group[0]
    if first.shares_with:
        return f"`{first.holder}` also keeps what `{first.shares_with}` does{processes(group)}"
    return f"`{first.holder}` grows by {rate(first, step_kind)}{processes(group)} ({KINDS[first.kind]})"


def places(growth: Growth) -> list[tuple[str, Place]]:
    found = [("kept at", growth.kept_at), *(("and at", at) for at in growth.also_kept_at)]
    found += [("in library", growth.kept_in_library)]
    found += [("made at", growth.made_at)] * (growth.made_at != growth.kept_at)
    return [(label, at) for label, at in found if at]


def leak_facts(leak: Leak) -> list[str]:
    facts = [] if leak.scope == "a global" or leak.owner else [f"it is {leak.scope}"]
    if leak.owner:
        facts.append(f"in your code it is `{leak.owner}`")
    if others := leak.other_holders:
        names = ", ".join(f"`{name}`" for name in others[:3]) + f" and {len(others) - 3} more" * (
            len(others) > 3
        )
        facts.append(f"the same line fills {names}, which the figures include")
    if not leak.kept_at:
        facts.append("no line of yours was seen to add to it")
    if leak.released:
        when = f"every {leak.released_every:,} steps" if leak.released_every else "now and then"
        facts.append(f"it is dropped {when}, at {size(leak.final_bytes or leak.bytes)}")
    elif leak.final_bytes and leak.fits is False:
        facts.append(f"it would stop at {size(leak.final_bytes)}, which does not fit")
    elif leak.final_bytes:
        facts.append(f"it stops at {size(leak.final_bytes)}")
    elif leak.steps_until_full is not None:
        facts.append(f"memory is full in about {rounded(leak.steps_until_full, 2)} steps")
    return facts


def first_leak(found: Leak) -> str:
    where = f", which is kept at {found.kept_at}" if found.kept_at else ""
    return f"Start with `{found.holder}`{where}"


def remedy(entry: Leak | Unexplained) -> str:
    return entry.help + (f" ({entry.code})" if entry.code else "")


def announcement(found: Leak, still: bool) -> str:
    if not still:
        return f"`{found.holder}` has been emptied or has slowed down, so that warning is taken back"
    return leak([found]) + (f", kept at {found.kept_at}" if found.kept_at else "")


def bounded(group: Sequence[Bounded]) -> str:
    first = group[0]
    final = size(first.final_bytes or first.bytes)
    if first.reason == "capacity":
        entries = f" with {first.capacity:,} entries" if first.capacity else ""
        full = (first.final_bytes or 0) <= first.bytes * 1.001
        what = f"is full at {final}{entries}" if full else f"will stop at {final}{entries}"
    else:
        every = f"every {first.released_every:,} steps" if first.released_every else "again"
        what = {
            "members": f"will stop at about {final}, once each member has been used",
            "levelled": f"has levelled off at about {final}",
            "released": f"reaches {final} and is cut back {every}",
            "pass": f"has collected {final} in one pass over a loader, {rate(first)}",
            "sequence": f"grows with the sequence, and has reached {final}",
        }[first.reason]
    return f"`{first.holder}` {what}{processes(group)}"


def unexplained(entry: Unexplained) -> str:
    where = "the device" if entry.device_bytes_per_step else "the host"
    growth = size(entry.bytes_per_step)
    return f"{_UNEXPLAINED[entry.kind]} on {where} grows by {growth} a step{processes([entry])}"


def out_of_memory(failure: OutOfMemory) -> str:
    step = f" in step {failure.step:,}" if failure.step else " before the first step"
    return f"Out of memory{step}" + ("" if failure.rank is None else f" in rank {failure.rank}")


def usage(entry: Usage) -> str:
    most = "resident" if entry.device == "cpu" else "allocated"
    where = "host" if entry.device == "cpu" else entry.device
    between = f"{size(entry.steady_bytes)} in use between steps"
    return f"{where}{processes([entry])}: {between}, at most {size(entry.highest_bytes)} {most}"
