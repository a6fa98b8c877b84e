"""The `no_memory_growth` marker. Pytest loads this in every project, so it imports nothing until then."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Generator
from typing import Any, NamedTuple

import pytest

_MARKER = "no_memory_growth"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        f"{_MARKER}(max_growth=None, max_peak=None, repeat=None): fail if memory grows, or by more than "
        "`max_growth` a step, or if the tensors on a device pass `max_peak`; with `repeat`, the test runs "
        "that often, and each run is a step",
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, None]:
    marker = item.get_closest_marker(_MARKER)
    if marker is None or not isinstance(item, pytest.Function):
        yield
        return
    test = item.obj
    item.obj = _watched(test, marker)
    try:
        yield
    finally:
        item.obj = test


class _Settings(NamedTuple):
    max_growth: int | None
    max_peak: int | None
    repeat: int | None


def _watched(test: Any, marker: pytest.Mark) -> Any:
    @functools.wraps(test)
    def run(*args: Any, **kwargs: Any) -> None:
        from torchmemlint.api import watch
        from torchmemlint.measure.watch.limits import failure

        max_growth, max_peak, repeat = _settings(test, marker)
        with watch(max_growth=max_growth, max_peak=max_peak, quiet=True) as report:
            for _ in range(repeat or 1):
                test(*args, **kwargs)
                if repeat:
                    report.step()
        if failed := failure(report._results(), max_growth, max_peak):
            hint = "" if failed.is_measured or repeat else "; if steps are few, give `repeat=20`"
            pytest.fail(f"{failed.reason}{hint}\n\n{report}", pytrace=False)

    return run


def _settings(test: Any, marker: pytest.Mark) -> _Settings:
    from torchmemlint.runtime.watch.options import DEFAULT_GROWTH
    from torchmemlint.settings.sizes import parse_size

    def no_memory_growth(
        max_growth: str | float | None = None,
        *,
        max_peak: str | float | None = None,
        repeat: int | None = None,
    ) -> _Settings:
        if repeat is not None and (type(repeat) is not int or repeat < 1):
            raise ValueError(f"`repeat` must be a whole number from 1, not {repeat!r}")
        if inspect.iscoroutinefunction(test):
            raise ValueError("an async test cannot be marked; use `with torchmemlint.watch()` inside it")
        # One step is enough for a test that only asks about its peak.
        if max_growth is None and max_peak is None:
            max_growth = DEFAULT_GROWTH
        growth, peak = (None if size is None else parse_size(size) for size in (max_growth, max_peak))
        return _Settings(growth, peak, repeat)

    try:
        return no_memory_growth(*marker.args, **marker.kwargs)
    except (TypeError, ValueError) as error:
        problem = str(error).rpartition(f"{_MARKER}() ")[2]
    pytest.fail(f"{_MARKER}: {problem}", pytrace=False)
