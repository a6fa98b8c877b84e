"""The form in which each library's file describes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Hook:
    """How a framework calls a method."""

    grad: bool = True
    # Once per step. False for a method that is listed only for its grad mode.
    repeats: bool = True
    # The base class wraps it, so the grad mode holds whoever calls it.
    wraps: bool = False
    # The framework calls backward() on what it returns.
    returns_loss: bool = False
    # Positions, after `self`: of an argument that carries a graph, and of one that is a module.
    live_argument: int | None = None
    module_argument: int | None = None
    # The module's step that runs just before it. Its result is the argument after the module, or the first.
    follows: str = ""


@dataclass(frozen=True)
class Driver:
    """A class that runs the function that it is given once per batch, and then that event's handlers."""

    name: str
    run: str
    subscribe: frozenset[str]
    event: str
    # The attributes that lead from the driver to the function's latest result.
    output: tuple[str, ...]


@dataclass(frozen=True)
class Library:
    """Patterns are regular expressions, matched against a whole dotted name."""

    packages: frozenset[str]
    # Calls that give a module with weights; those of them that give it in eval mode; callables without.
    factories: str = ""
    evaluating: str = ""
    weightless: str = ""
    # Factories whose module is frozen or not as it was saved.
    restoring: str = ""
    module_bases: str = ""
    # Calls that register hooks on the model that they are given.
    hook_adders: str = ""
    # Calls whose result keeps the models that it is given; models with a score per token at each position.
    holders: str = ""
    language_models: str = ""
    # Classes whose `update` adds its argument to `sum` as it is, and whose `reset` starts that afresh.
    meters: str = ""
    # By the last name of a base class.
    hooks: Mapping[str, Mapping[str, Hook]] = field(default_factory=dict)
    driver: Driver | None = None
    # Its functions that apply a function to each tensor in nested containers, with the positions of the two.
    tree_maps: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    # Methods, whatever they are called on, that run backward() on their argument; that give it back; that
    # give back a tensor with its graph; that run a model with gradients off; and that step an environment.
    backward_methods: frozenset[str] = frozenset()
    wrapping_methods: frozenset[str] = frozenset()
    passing_methods: frozenset[str] = frozenset()
    graphless_methods: frozenset[str] = frozenset()
    # Members of a model's output that carry its graph, and those of them with a value for each position.
    live_outputs: frozenset[str] = frozenset()
    sequence_outputs: frozenset[str] = frozenset()


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def each(hook: Hook, names: str) -> dict[str, Hook]:
    return dict.fromkeys(names.split(), hook)
