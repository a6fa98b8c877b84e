"""Tells from a block's text alone whether one of its loops may be a step that holds a finding."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Iterator
from functools import cached_property

from torchmemlint.flow.python_module import Module
from torchmemlint.knowledge import tensor_ops
from torchmemlint.knowledge.conventions import DATA_PACKAGES, LOADER_NAME
from torchmemlint.syntax.outline import WORD, Block

_PARTS = r"\.(?:items|values|keys|(?:named_)?(?:parameters|modules|children|buffers))\(\)"
# A loop, unless it plainly runs over the parts of a module or a dict.
_LOOP = re.compile(
    rf"\bwhile\b|\bfor\b(?![^\n:]*?\bin (?:(?:enumerate|list|sorted)\()?[\w.]+{_PARTS}[\s)]*(?:[]:)}}]|if\b))"
)
_CALL = re.compile(r"(?<![\w.])(\.?[\w.]+)\s?\(")
_CALLS_RESULT = re.compile(r"[])]\(")
# Moves, joins and draws: what can make a finding, or a loop over batches, with no graph.
_HANDLES_DATA = frozenset(
    [
        *("to", "cuda", "empty_cache", "next", "map"),
        *(name for name, effect in tensor_ops.OPERATIONS.items() if effect is tensor_ops.Effect.JOINS),
    ]
)
_PLAIN_CALLS = (
    frozenset([*dir(builtins), *dir(str), *dir(dict), *dir(list), *keyword.kwlist, "item", "numel"])
    - _HANDLES_DATA
)
_TENSOR_CALLS = frozenset([*tensor_ops.OPERATIONS, *tensor_ops.FACTORIES, "numpy"]) - _HANDLES_DATA
# With one of these in sight, an operation on tensors can start a graph.
_WEIGHTS = re.compile(r"Parameter|parameters\(|requires_grad|\.(?:weight|bias)\b")
_NO_GRAD = re.compile(r"^\s*@torch\.(?:no_grad|inference_mode)\(\)", re.M)
_SLICES_BATCH = re.compile(r"\[:\s*,")


class LoopSigns:
    def __init__(self, module: Module) -> None:
        self._module = module

    def has_step(self, block: Block) -> bool:
        if block.words.isdisjoint(("for", "while")):
            return False
        has_no_graphs = bool(_NO_GRAD.search(block.decorator_code)) and "enable_grad" not in block.code
        return any(self._may_be_step(header, body, has_no_graphs) for header, body in _loops(block))

    def _may_be_step(self, header: str, body: str, has_no_graphs: bool) -> bool:
        is_statement = body is not header
        if is_statement and any(map(LOADER_NAME.fullmatch, WORD.findall(header))):
            return True
        if ".append(" in body and self._has_workers:
            return True
        calls = set(_CALL.findall(body))
        if any(call.rpartition(".")[2] in _HANDLES_DATA and not self._is_of_library(call) for call in calls):
            return True
        if has_no_graphs and not _SLICES_BATCH.search(body) and not self._joins:
            return False
        return bool(_CALLS_RESULT.search(body)) or not all(map(self._starts_no_graph, calls))

    def _starts_no_graph(self, call: str) -> bool:
        receiver, _, name = call.rpartition(".")
        if name in _PLAIN_CALLS or self._is_of_library(call):
            return True
        is_of_tensor = "." in call and receiver != "self" and (name in _TENSOR_CALLS or name.endswith("_"))
        return is_of_tensor and not self._has_weights

    def _is_of_library(self, call: str) -> bool:
        return call.partition(".")[0] in self._data_libraries

    @cached_property
    def _data_libraries(self) -> frozenset[str]:
        """The imported packages that only handle data, if no variable can be hiding them."""
        imported = {name for level, name in self._module.imported if not level and name in DATA_PACKAGES}
        return frozenset((imported | ({"np"} if "numpy" in imported else set())) - {"functools", "itertools"})

    @cached_property
    def _has_weights(self) -> bool:
        return bool(_WEIGHTS.search(self._module.source.code))

    @cached_property
    def _has_workers(self) -> bool:
        return "num_workers" in self._module.source.code

    @cached_property
    def _joins(self) -> bool:
        """Something in the file may grow a tensor that it keeps."""
        return bool(re.search(r"\.\w+\s*=\s*torch\.\w*(?:cat|stack)", self._module.source.code))


def _loops(block: Block) -> Iterator[tuple[str, str]]:
    """The first line of each loop, and all of it. For a comprehension they are the same."""
    for line in block.source.lines[block.first : block.stop]:
        code = line.code
        if ("for" in code or "while" in code) and _LOOP.search(code):
            yield code, line.block.code if code.startswith(("for", "while", "async")) else code
