"""Picks, from the text alone, the code that can hold a finding, and puts callers before what they call."""

from __future__ import annotations

import re
from collections.abc import Iterator

from torchmemlint.flow.project import Module
from torchmemlint.knowledge import frameworks, layers
from torchmemlint.syntax.outline import Block

_WATCHED = frozenset(
    """backward manual_backward register_forward_hook register_forward_pre_hook register_backward_hook
    register_full_backward_hook lru_cache LBFGS load_state_dict TensorDataset dataset Engine""".split()
)
_STEP_NAMES = frameworks.STEP_NAMES | frameworks.EVALUATION_STEP_NAMES
_LOOPS = frozenset({"for", "while"})
_CALLED_IMPLICITLY = ("forward", "__call__")
# A statement that may change an object: an assignment through one, or a call made for its effect.
_CHANGES_STATE = re.compile(
    r"(?:[\w\s,(]*\.\w+[^=\n]*(?<![=!<>])=(?!=)|[\w.\[\]]+\s*\(|global\b)|.*\w_\(", re.S
)
_OWN_CALL = re.compile(r"\bself\.(\w+)\(")
_NUMBER = re.compile(r"(?<![\w.])\d[\d_]*(?:\s*(?:\*\*?|<<)\s*\d[\d_]*)*(?![\w.])")
_NAMED_SIZE = re.compile(rf"\b(?:{'|'.join(layers.SIZINGS)})\([^)]*\b[A-Z_]{{3,}}\b")

# A block, a name that functions are called by, or a class that is built or called.
Node = Block | str | tuple[str, str]


class Gate:
    def __init__(self, module: Module, max_layer_bytes: int) -> None:
        self._module = module
        # No layer reaches the limit unless one of its sizes is about this large.
        self._large_size = int((max_layer_bytes / 4) ** 0.5 / 4)
        self._owners = {block: owner for owner, block in module.routines}
        self._targets: dict[Node, list[Node]] = {}
        for owner, block in module.routines:
            if not block.name.startswith("__"):
                self._targets.setdefault(block.name, []).append(block)
            if owner and block.name == "__init__":
                self._targets.setdefault(owner.name, []).append(block)
            if owner and block.name in _CALLED_IMPLICITLY:
                self._targets.setdefault(("call", owner.name), []).append(block)
        self._large_constants = frozenset(
            block.code.partition("=")[0].partition(":")[0].strip()
            for block in module.script
            if self._is_large(block)
        )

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

    def worthwhile(self) -> set[Node]:
        """The blocks that can hold a finding, and those that may call one of them."""
        blocks = [*self._module.script, *self._owners]
        callers: dict[Node, list[Node]] = {}
        for node in [*blocks, *self._targets]:
            for successor in self._successors(node):
                callers.setdefault(successor, []).append(node)
        pending: list[Node] = [block for block in blocks if self._can_hold_finding(block)]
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
        named: list[Node] = [
            word for word in sorted(node.words) if word in self._targets and word != node.name
        ]
        built = node.words | constructor.words if constructor else node.words
        called: list[Node] = [("call", word) for word in sorted(built) if ("call", word) in self._targets]
        return named if node.name == "__init__" else named + called

    def _can_hold_finding(self, block: Block) -> bool:
        words, owner = block.words, self._owners.get(block)
        if words & _WATCHED or block.name in _STEP_NAMES or "cache" in block.decorator_code:
            return True
        if (
            self._is_large(block)
            or (block.name and words & self._large_constants)
            or _NAMED_SIZE.search(block.code)
        ):
            return True
        if block.name == "__init__":
            return bool(words & _LOOPS and words & {"eval", "cuda", "to", "cat", "empty_cache", "DataLoader"})
        if owner and block.name == "forward":
            return self._may_change_state(owner, block, set())
        return bool(words & _LOOPS) or (block.kind == "other" and "forward" in words)

    def _may_change_state(self, owner: Block, method: Block, seen: set[Block]) -> bool:
        seen.add(method)
        lines = method.source.lines[method.header.index + 1 : method.stop]
        if not lines or any(_CHANGES_STATE.match(line.code[:300]) for line in lines):
            return True
        constructor = owner.methods.get("__init__")
        if constructor and "register_buffer" in constructor.words:
            return True
        for name in _OWN_CALL.findall(method.code):
            if helper := owner.methods.get(name):
                if helper not in seen and self._may_change_state(owner, helper, seen):
                    return True
            elif constructor is None or name not in constructor.words:
                return True
        return False

    def _is_large(self, block: Block) -> bool:
        return any(
            not digits.isdigit() or len(digits) > 18 or int(digits) >= self._large_size
            for digits in (number.replace("_", "") for number in _NUMBER.findall(block.code))
        )
