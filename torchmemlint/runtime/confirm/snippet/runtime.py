"""What rewritten code calls. Each operation runs for real if it can, and falls back on a stand-in."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import time
import types
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ..probe import describe
from .calls import SPREAD, Calls, tied
from .standin import StandIn, as_key, computed, missing
from .unknown import NOT_SPECIAL, backward, special_method, unpacked, wrapped_module
from .world import SHORT_LOOP, World

# The targets of an assignment: None for a plain one, and "*" for a starred one.
Shape = tuple[Any, ...] | None

# A loop that takes no steps may build the data for one that does, so it gets some turns however slow it is.
_FEWEST_TURNS, _MOST_TURNS, _MOST_IDLE_SECONDS = 10, 10_000, 1.0
# The elements of a stand-in that steps go through: enough for a line that runs at one in a hundred.
_LONG_LOOP = 1000


class Runtime:
    Error = Exception
    count = itertools.count
    missing = staticmethod(missing)

    def __init__(self, world: World) -> None:
        self.world = world
        self.calls = Calls(world)
        # The step function or lambda, once its definition has run.
        self.captured: Any = None

    def call(self, label: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is getattr and len(args) == 2:
            return self.attribute(label, args[0], str(args[1]))
        return self.calls.call(label, function, args, kwargs)

    def method(self, label: str, owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name == "backward" and isinstance(owner, Tensor) and not _is_loss(args):
            return self.calls.call(label, backward, (owner, *args), kwargs)
        if isinstance(owner, StandIn):
            # A stand-in answers these as a tensor would, though it may stand for a queue or a set.
            if name in ("put", "add") and owner._trait:
                self.world.may_keep(label)
            with contextlib.suppress(Exception):
                if (result := special_method(owner, name, args, kwargs)) is not NOT_SPECIAL:
                    return result
        if name == "get" and isinstance(owner, dict) and args and isinstance(args[0], StandIn):
            return self.item(label, owner, args[0])
        function = self._look_up(label, owner, name)
        is_unknown = isinstance(function, StandIn) or isinstance(owner, StandIn)
        if is_unknown and name in ("backward", "manual_backward") and _is_loss(args):
            return self.calls.call(label, backward, args[:1], {})
        return self.calls.call(label, function, args, kwargs)

    def attribute(self, label: str, owner: Any, name: str) -> Any:
        value = self._look_up(label, owner, name)
        # `options.mode` and `options.split` are settings, though tensors have such methods.
        if isinstance(owner, StandIn) and owner._trait and inspect.isroutine(value) and hasattr(Tensor, name):
            return owner.member("." + name)
        return value

    def _look_up(self, label: str, owner: Any, name: str) -> Any:
        try:
            return getattr(owner, name)
        except Exception as error:
            self.calls.weigh(error)
        if isinstance(owner, StandIn):
            module = wrapped_module(owner._trait) if owner._trait else None
            if module is not None and (name == "module" or hasattr(module, name)):
                return getattr(module, name, module)
            value = owner.member("." + name)
        elif isinstance(owner, Tensor):
            return computed(label, [owner])
        else:
            value = missing(label)
            self.world.patched |= {name} if self.world.in_site else set()
            if value._trait and isinstance(owner, nn.Module):
                value._trait.is_module = True
        # Real classes and modules outlive the attempt.
        if not isinstance(owner, type | types.ModuleType):
            with contextlib.suppress(Exception):
                vars(owner)[name] = value
        return value

    def item(self, label: str, owner: Any, key: Any) -> Any:
        key = as_key(key) if isinstance(owner, Mapping) else key
        try:
            return owner[key]
        except Exception as error:
            self.calls.weigh(error)
        if isinstance(owner, dict):
            with contextlib.suppress(TypeError):
                return owner.setdefault(key, missing(label))
        if isinstance(owner, list | tuple | nn.ModuleList | nn.Sequential) and len(owner):
            return owner[-1]
        return computed(label, [owner])

    def store(self, owner: Any, key: Any, value: Any) -> None:
        try:
            owner[as_key(key) if isinstance(owner, Mapping) else key] = value
        except Exception as error:
            self.calls.weigh(error)
            if not isinstance(owner, Tensor):
                raise
            tied(owner, value)

    def slots(self, owner: Any) -> _Slots:
        return _Slots(self, owner)

    def operate(self, label: str, name: str, left: Any, right: Any) -> Any:
        if name in ("is_", "is_not", "eq", "ne"):
            self.world.guesses += any(isinstance(side, StandIn) and side._trait for side in (left, right))
        return self.calls.operate(label, name, left, right)

    def is_in(self, item: Any, container: Any) -> bool:
        if isinstance(item, StandIn) and isinstance(container, Mapping) and as_key(item) in container:
            return True
        if not isinstance(item, StandIn):
            with contextlib.suppress(Exception):
                return item in container
        self.world.guesses += 1
        return False

    def unpack(self, shape: Shape, value: Any) -> Any:
        if shape is None:
            return value
        if isinstance(value, StandIn):
            parts = unpacked(value, len(shape))
        else:
            try:
                parts = list(itertools.islice(value, _MOST_TURNS))
            except Exception:
                parts = []
            if "*" in shape and len(parts) >= len(shape) - 1:
                return parts
            if len(parts) != len(shape):
                parts = unpacked(computed("a result", [value]), len(shape))
        return [
            part if inner == "*" else self.unpack(inner, part)
            for inner, part in zip(shape, parts, strict=True)
        ]

    def keywords(self, value: Any) -> Mapping[str, Any]:
        if isinstance(value, Mapping):
            return {key: item for key, item in value.items() if isinstance(key, str)}
        return {SPREAD: value}

    @contextlib.contextmanager
    def context(self, label: str, manager: Any) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            try:
                value = manager if isinstance(manager, StandIn) else stack.enter_context(manager)
            except Exception:
                self.skipped(label, matters="grad" in label or "inference" in label)
                value = missing(label)
            yield value

    def decorator(self, label: str, decorator: Any) -> Any:
        def decorate(definition: Any) -> Any:
            result = decorator if isinstance(decorator, StandIn) else self.call(label, decorator, definition)
            if isinstance(result, StandIn):
                self.world.notes.name("decorator", label)
                return definition
            return result

        return decorate

    def bases(self, is_module: bool, *bases: Any) -> list[Any]:
        """A class with a `forward` or a framework's step has nn.Module among its missing ancestors."""
        unknown = any(isinstance(base, StandIn) for base in bases)
        has_module = any(isinstance(base, type) and issubclass(base, nn.Module) for base in bases)
        return [*bases, nn.Module] if is_module and unknown and not has_module else list(bases)

    def capture(self, function: Any) -> Any:
        self.captured = function
        return function

    def skipped(self, label: str, matters: bool) -> None:
        error = sys.exc_info()[1]
        assert error is not None
        self.calls.weigh(error)
        self.world.notes.name("skipped", label)
        if matters:
            self.world.notes.failure = f"`{label}` could not be run ({describe(error)})"

    def mark(self) -> int:
        self.world.evaluated.clear()
        return self.world.guesses

    def mark_within(self) -> int:
        return self.world.guesses

    def truth(self, label: str, mark: int, value: Any) -> Any:
        """A plain bool keeps no sign of the stand-in that decided it, so it is tried both ways here."""
        if type(value) is not bool or self.world.guesses == mark:
            return value
        self.world.evaluated.clear()
        return self.decide(label, None, False, False, mark, value)

    def chose_weights(self, label: str) -> None:
        if self.world.notes.named("missing") or self.world.guesses:
            self.world.choice = label

    def decide(
        self, label: str, prefer: bool | None, leads: bool, is_a_cap: bool, mark: int, test: Any
    ) -> bool:
        """The real answer, unless a stand-in had a part in it."""
        world = self.world
        try:
            answer = bool(test)
        except Exception:
            answer, mark = False, -1
        if world.guesses != mark:
            answer = answer if prefer is None else prefer
            if is_a_cap:
                doubt = f"`{label}` may be a limit, and a stand-in decided it; use --run"
                world.notes.blind = world.notes.failure = doubt
            if not leads:
                world.undecided[label] = None
                # Another attempt takes the other branch.
                for condition in world.evaluated:
                    world.probe.saw(condition, (True, False))
                answer ^= label in world.assumptions.flipped
            world.notes.name("true" if answer else "false", label)
        return answer

    def each(self, label: str, shape: Shape, role: str, iterable: Any) -> Iterator[Any]:
        """`role` is "leading" for a loop on the way to the line, "training" or "other"."""
        try:
            iterator = iter(iterable)
        except Exception:
            iterator = iter(missing(label))
        return (self.unpack(shape, element) for element in self._turns(label, role, iterator))

    def _turns(self, label: str, role: str, iterator: Iterator[Any]) -> Iterator[Any]:
        """A loop that takes steps goes on until there are enough. Any other is cut short if it is costly."""
        world = self.world
        is_wanted, idle_turns, idle_since = role == "leading", 0, time.monotonic()
        while idle_turns < (SHORT_LOOP if role == "training" else _MOST_TURNS):
            world.check_time()
            world.length = _LONG_LOOP if is_wanted else SHORT_LOOP
            try:
                element = next(iterator)
            except StopIteration:
                return
            except Exception as error:
                self.calls.weigh(error)
                iterator = iter(missing(label))
                continue
            finally:
                world.length = SHORT_LOOP
            steps = world.probe.steps
            yield element
            idle_turns += 1
            if world.probe.steps > steps:
                is_wanted, idle_turns, idle_since = True, 0, time.monotonic()
                # Only here, as a loop that takes no step lies within one, which must not be cut in half.
                if world.is_done():
                    return
            elif idle_turns >= _FEWEST_TURNS and time.monotonic() - idle_since > _MOST_IDLE_SECONDS:
                return


def _is_loss(args: tuple[Any, ...]) -> bool:
    """Whether the first argument of a `backward` is the loss, as in `accelerator.backward(loss)`."""
    first = args[0] if args else None
    return isinstance(first, Tensor) and (first.grad_fn is not None or bool(getattr(first, "_origins", ())))


class _Slots:
    def __init__(self, runtime: Runtime, owner: Any) -> None:
        self._runtime = runtime
        self._owner = owner

    def __setitem__(self, key: Any, value: Any) -> None:
        self._runtime.store(self._owner, key, value)
