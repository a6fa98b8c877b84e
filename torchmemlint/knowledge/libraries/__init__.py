"""One file per library, and the questions that are put to all of them together."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache

from torchmemlint.knowledge.libraries import (
    accelerate,
    ignite,
    lightning,
    pytorch,
    torchmetrics,
    transformers,
    vision,
)
from torchmemlint.knowledge.library import Driver, Hook, Library

LIBRARIES: list[Library] = [
    each.LIBRARY for each in (accelerate, ignite, lightning, pytorch, torchmetrics, transformers, vision)
]
_BY_PACKAGE = {package: library for library in LIBRARIES for package in library.packages}
_NONE = Library(frozenset())

TORCH_PACKAGES = frozenset(_BY_PACKAGE)
BACKWARD_METHODS = frozenset(name for library in LIBRARIES for name in library.backward_methods)
WRAPPING_METHODS = frozenset(name for library in LIBRARIES for name in library.wrapping_methods)
PASSING_METHODS = frozenset(name for library in LIBRARIES for name in library.passing_methods)
GRAPHLESS_METHODS = frozenset(name for library in LIBRARIES for name in library.graphless_methods)
LIVE_OUTPUTS = frozenset(name for library in LIBRARIES for name in library.live_outputs)
SEQUENCE_OUTPUTS = frozenset(name for library in LIBRARIES for name in library.sequence_outputs)
SUBSCRIBE_METHODS = frozenset(name for each in LIBRARIES if each.driver for name in each.driver.subscribe)
HOOK_NAMES = frozenset(name for library in LIBRARIES for hooks in library.hooks.values() for name in hooks)
# They give optimizers whose `step` takes the loss, and differentiates it.
DIFFERENTIATING = frozenset({"higher.innerloop_ctx", "higher.get_diff_optim"})


def library_of(path: str) -> Library:
    return _BY_PACKAGE.get(path.partition(".")[0], _NONE)


@lru_cache(8192)
def _matches(pattern: str, path: str) -> bool:
    """A path that is not known is empty, and so is a pattern that a library does not give."""
    return bool(path and re.fullmatch(pattern, path))


def is_weightless(path: str) -> bool:
    return _matches(library_of(path).weightless, path)


def is_factory(path: str) -> bool:
    return _matches(library_of(path).factories, path) and not is_weightless(path)


def starts_in_eval_mode(path: str) -> bool:
    return _matches(library_of(path).evaluating, path)


def may_start_frozen(path: str) -> bool:
    return _matches(library_of(path).restoring, path)


def is_module_base(path: str) -> bool:
    return _matches(library_of(path).module_bases, path)


def registers_hooks(path: str) -> bool:
    return _matches(library_of(path).hook_adders, path)


def holds_models(path: str) -> bool:
    return _matches(library_of(path).holders, path)


def is_meter(path: str) -> bool:
    return _matches(library_of(path).meters, path)


def scores_vocabulary(path: str) -> bool:
    return _matches(library_of(path).language_models, path)


def driver_named(path: str) -> Driver | None:
    driver = library_of(path).driver
    return driver if driver and path.rpartition(".")[2] == driver.name else None


def find_hook(bases: Iterable[str], method: str) -> Hook | None:
    """How a framework calls `method` of a class with these dotted library bases."""
    for base in bases:
        if hook := library_of(base).hooks.get(base.rpartition(".")[2], {}).get(method):
            return hook
    return None
