"""Tells from a block's text alone whether a finding can start in it."""

from __future__ import annotations

import re

from torchmemlint.flow.loop_signs import LoopSigns
from torchmemlint.flow.python_module import Module
from torchmemlint.flow.size_signs import SizeSigns
from torchmemlint.knowledge import frameworks, layers
from torchmemlint.knowledge.conventions import LOADER_NAME
from torchmemlint.syntax.outline import Block

_WATCHED = frozenset(
    [
        "backward",
        "manual_backward",
        "register_forward_hook",
        "register_forward_pre_hook",
        "register_backward_hook",
        "register_full_backward_hook",
        "LBFGS",
        "TensorDataset",
        "Engine",
    ]
)
_STEP_NAMES = frameworks.STEP_NAMES | frameworks.EVALUATION_STEP_NAMES
# In a module's method, a loop is a step only with one of these.
_STEP_SIGNS = re.compile(r"\.(?:eval|cuda|cpu|numpy|to|empty_cache)\(|\bnext\(")
_CONSTRUCTOR_STEP_SIGNS = re.compile(r"\.(?:eval|cuda|empty_cache)\(|\bnext\(")
# A statement that may change an object: an assignment through one, or a call made for its effect.
_CHANGES_STATE = re.compile(
    r"(?!(?:return|if|elif|assert|for|while|with|raise)\b)"
    r"(?:[\w\s,(]*\.\w+[^=(\n]*(?<![=!<>])=(?!=)|(?!_assert|torch\._assert)[\w.\[\]]+(?<!\.append)\(|global\b)"
    r"|.*\bself\..*\w_\(|(?:if|else|with)\b.*:\s*\S+\s*[=(]",
    re.S,
)
_OWN_CALL = re.compile(r"\bself\.(\w+)\(")
_BUFFER = re.compile(r"""register_buffer\(\s*['"](\w+)""")


class Signs:
    def __init__(self, module: Module, max_layer_bytes: int) -> None:
        self._modules = frozenset(
            owner.name for owner, _ in module.routines if owner and "Module" in owner.header.code
        )
        self._tables = module.tables
        self._loops = LoopSigns(module)
        self._sizes = SizeSigns(module, max_layer_bytes)

    def can_hold_finding(self, block: Block, owner: Block | None) -> bool:
        words = block.words
        if block in self._tables:
            return False
        if words & _WATCHED or block.name in _STEP_NAMES or "cache" in block.decorator_code:
            return True
        if ("load" in words and "load_state_dict" in words) or "map_location" in words:
            return True
        if self._sizes.may_build_large_layer(block):
            return True
        if owner and block.name == "forward":
            return self._may_change_state(owner, block, set())
        if block.kind == "other" and "forward" in words:
            return True
        return self.has_step(block, owner)

    def has_step(self, block: Block, owner: Block | None) -> bool:
        if not self._loops.has_step(block):
            return False
        if owner and (block.name == "__init__" or "forward" in owner.methods):
            signs = _CONSTRUCTOR_STEP_SIGNS if block.name == "__init__" else _STEP_SIGNS
            return bool(signs.search(block.code)) or any(map(LOADER_NAME.fullmatch, block.words))
        return True

    def _may_change_state(self, owner: Block, method: Block, seen: set[Block]) -> bool:
        """Or builds a layer."""
        seen.add(method)
        lines = method.source.lines[method.header.index + 1 : method.stop]
        if not lines or any(_CHANGES_STATE.match(line.code[:300]) for line in lines):
            return True
        constructor = owner.methods.get("__init__")
        buffers = _BUFFER.findall(constructor.text) if constructor else []
        if method.words & {*buffers, *layers.WEIGHTED, *self._modules} - {owner.name}:
            return True
        for name in _OWN_CALL.findall(method.code):
            if helper := owner.methods.get(name):
                if helper not in seen and self._may_change_state(owner, helper, seen):
                    return True
            elif constructor is None or name not in constructor.words:
                return True
        return False
