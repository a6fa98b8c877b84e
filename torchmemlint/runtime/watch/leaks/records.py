"""A growing holder as the parent gets it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields

from ...census.frames import Place, is_users_module
from ...census.literals import Source
from ...census.sizes import UNNAMED, Path, written
from .attribution import Growing
from .history import Track
from .series import Facts, Point, Series

# A second line is named if it adds this share of what the first does.
_ALSO = 0.1


def series_of(own: Growing, source: Source, device_name: Callable[[str], str]) -> Series:
    track = own.track
    path = source.shown(track.path, {name for names in track.classes for name in names})
    kept = [] if own.lacks_its_line else track.kept_at.most_common()
    places = [place for place, weight in kept if weight >= kept[0][1] * _ALSO]
    if track.linked_at:
        places = [track.linked_at]
    # A helper may add to a total, and leave it to its caller to store that.
    if track.extended_at and track.extended_at not in places:
        places.append(track.extended_at)
    facts = {it.name: getattr(track, it.name) for it in fields(Facts)}
    facts["device"] = track.device and device_name(track.device)
    return Series(
        path,
        _capped(own.points, track.cap) if track.cap else own.points,
        **facts,
        owner=_owner(track, path, source),
        shares_with=own.shares_with.number if own.shares_with else None,
        is_traced=bool(track.searches),
        kept_at=places,
        kept_in_library=next((place for place, _ in track.kept_in_library.most_common(1)), None),
        made_at=_made_at(own, places),
    )


def slow_series_of(track: Track, source: Source) -> Series:
    path = source.shown(track.path, {name for names in track.classes for name in names})
    return Series(path, list(track.readings.items()), number=track.number, classes=track.classes)


def _capped(points: list[Point], cap: int) -> list[Point]:
    return [(step, it._replace(filled=min(it.items, cap), limit=cap)) for step, it in points]


def _owner(track: Track, path: Path, source: Source) -> str | None:
    """`Classifier.outputs` says more than the way by which a framework's trainer leads to it."""
    classes = [names[0].rpartition(".") if names else ("", "", "") for names in track.classes]
    depth = max((at for at, (module, _, _) in enumerate(classes[:-1]) if is_users_module(module)), default=0)
    if not any(label.startswith(("._", UNNAMED)) for label in track.path[2 : depth + 1]):
        return None
    return written((*source.shown(("", "." + classes[depth][2])), *path[depth + 1 :]))


def _made_at(own: Growing, kept: list[Place]) -> Place | None:
    """For a total, what matters is where its terms were made."""
    ranked = [key for key, _ in own.track.made_at.most_common()]
    direct = next((place for place, of_an_input in ranked if not of_an_input), None)
    if own.rate.nodes and direct in kept:
        return next((place for place, of_an_input in ranked if of_an_input), direct)
    return direct
