"""Picks the entry points that can lead to a finding, and puts callers before what they call."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from torchmemlint.flow.python_module import Module
from torchmemlint.flow.signs import Signs
from torchmemlint.knowledge import frameworks
from torchmemlint.syntax.outline import Block

_CALLED = re.compile(r"\b(\w+)\s?\(")
_CALLS_SELF = re.compile(r"self(?:\.__call__)?\(")
_MAX_ALIKE_ENTRIES = 2
_CALLED_IMPLICITLY = ("forward", "__call__")

# A block, a name that functions are called by, or a class that is built or called.
Node = Block | str | tuple[str, str]


class Gate:
    def __init__(self, module: Module, max_layer_bytes: int) -> None:
        self._module = module
        self._signs = Signs(module, max_layer_bytes)
        self._owners = {block: owner for owner, block in module.routines}
        self._classes = {owner.name for owner in self._owners.values() if owner}
        self._entries_calling: Counter[frozenset[str]] = Counter()
        self._targets: dict[Node, list[Node]] = {}
        for owner, block in module.routines:
            if not block.name.startswith("__"):
                self._targets.setdefault(block.name, []).append(block)
            if owner and block.name == "__init__":
                self._targets.setdefault(owner.name, []).append(block)
            if owner and block.name in _CALLED_IMPLICITLY:
                self._targets.setdefault(("call", owner.name), []).append(block)
        self._names = {name for name in self._targets if isinstance(name, str)}

    @cached_property
    def _promising(self) -> set[Block]:
        return {
            block
            for block in [*self._module.script, *self._owners]
            if self._signs.can_hold_finding(block, self._owners.get(block))
        }

    def is_repetitive(self, block: Block) -> bool:
        """It calls just what other entry points have called, as the factories of a model zoo do."""
        if block in self._promising:
            return False
        calls = frozenset([*_CALLED.findall(block.code), block.decorator_code]) - {block.name}
        self._entries_calling[calls] += 1
        return self._entries_calling[calls] > _MAX_ALIKE_ENTRIES

    def callers_first(self) -> list[Block]:
        finished: list[Block] = []
        seen: set[Node] = set()
        stack: list[tuple[Node | None, Iterator[Node]]] = [(None, reversed(list(self._owners)))]
        while stack:
            following = next((node for node in stack[-1][1] if node not in seen), None)
            if following is not None:
                seen.add(following)
                stack.append((following, iter(self._successors(following))))
            elif isinstance(done := stack.pop()[0], Block):
                finished.append(done)
        return finished[::-1]

    @cached_property
    def worthwhile(self) -> set[Node]:
        """The blocks that can hold a finding, and those that may call one of them."""
        if not self._promising:
            return set()
        script = [block for block in self._module.script if block not in self._module.tables]
        blocks = [*script, *self._owners]
        callers: dict[Node, list[Node]] = {}
        for node in [*blocks, *self._targets]:
            for successor in self._callees(node):
                callers.setdefault(successor, []).append(node)
        pending: list[Node] = [block for block in blocks if block in self._promising]
        found = set(pending)
        while pending:
            fresh = [caller for caller in callers.get(pending.pop(), []) if caller not in found]
            found.update(fresh)
            pending += fresh
        return found

    def _successors(self, node: Node) -> list[Node]:
        if not isinstance(node, Block):
            return self._targets[node]
        owner = self._owners.get(node)
        constructor = owner.methods.get("__init__") if owner else None
        named: list[Node] = [*sorted((node.words & self._names) - {node.name})]
        built = (self._classes & node.words) | (self._classes & constructor.words if constructor else set())
        if owner and _CALLS_SELF.search(node.code):
            built |= {owner.name}
        called: list[Node] = [("call", word) for word in sorted(built) if ("call", word) in self._targets]
        return named if node.name == "__init__" else named + called

    def _callees(self, node: Node) -> list[Node]:
        """The successors that it gives a context to."""
        if not isinstance(node, Block):
            return self._targets[node]
        return [each for each in self._successors(node) if self._gives_context(node, each)]

    def _gives_context(self, caller: Block, callee: Node) -> bool:
        """A constructor or a `__call__` is an entry point anyway. Only a step in it needs its caller."""
        if isinstance(callee, tuple):
            is_step = caller.name in _CALLED_IMPLICITLY or caller.name in frameworks.STEP_NAMES
            return is_step or callee in self._hold_steps
        return f"{callee}(" in caller.code and (callee not in self._classes or callee in self._hold_steps)

    @cached_property
    def _hold_steps(self) -> set[Node]:
        """The classes, as built or as called, whose constructor or `__call__` may hold a step."""
        return {
            node
            for node, blocks in self._targets.items()
            if isinstance(node, tuple) or node in self._classes
            for block in blocks
            if isinstance(block, Block)
            and block in self._promising
            and block.name != "forward"
            and self._signs.has_step(block, self._owners[block])
        }
