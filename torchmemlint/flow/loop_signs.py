"""Tells from a block's text alone whether one of its loops may be a step that holds a finding."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Iterator
from functools import cached_property

from torchmemlint.flow.python_module import Module
from torchmemlint.knowledge.conventions import DATA_PACKAGES, LOADER_NAME
from torchmemlint.syntax.outline import WORD, Block

_PARTS = r"\.(?:items|values|keys|(?:named_)?(?:parameters|modules|children|buffers))\(\)"
# A loop, unless it plainly runs over the parts of a module or a dict.
_LOOP = re.compile(
    rf"\bwhile\b|\bfor\b(?![^\n:]*?\bin (?:(?:enumerate|list|sorted)\()?[\w.]+{_PARTS}[\s)]*(?:[]:)}}]|if\b))"
)
_CALL = re.compile(r"(?<![\w.])(\.?[\w.]+)\s?\(")
_CALLS_RESULT = re.compile(r"[])]\(")
_PLAIN_FUNCTIONS = frozenset([*dir(builtins), *keyword.kwlist]) - {"next", "map"}
# Not `update`, `encode` or `add`, which are as often the names of an agent's or a model's methods.
_PLAIN_METHODS = re.compile(
    r"append|extend|get|items?|join|keys|values|pop|remove|setdefault|numel|size"
    r"|format|lower|upper|replace|[lr]?strip|r?split|startswith|endswith"
)
# With one of these in the file, plain arithmetic can start a graph, or keeping a batch can leak.
_WEIGHTS_OR_WORKERS = re.compile(r"Parameter\(|requires_grad|num_workers")
_ACCUMULATES = re.compile(r"\+=|\.(?:append|extend)\(|\]\s*=[^=]|^[ \t]*([\w.]+) *=.*\b\1\b", re.M)


class LoopSigns:
    def __init__(self, module: Module) -> None:
        self._module = module

    def has_step(self, block: Block) -> bool:
        if block.words.isdisjoint(("for", "while")):
            return False
        return any(self._may_be_step(header, body) for header, body in _loops(block))

    def _may_be_step(self, header: str, body: str) -> bool:
        is_statement = body is not header
        if (is_statement or self._needs_no_call) and any(map(LOADER_NAME.fullmatch, WORD.findall(header))):
            return True
        if _CALLS_RESULT.search(body) or not all(map(self._is_plain, set(_CALL.findall(body)))):
            return True
        return is_statement and self._needs_no_call and bool(_ACCUMULATES.search(body))

    def _is_plain(self, call: str) -> bool:
        receiver, dot, name = call.rpartition(".")
        if not dot:
            return name in _PLAIN_FUNCTIONS
        is_of_library = call.partition(".")[0] in self._data_libraries
        return is_of_library or (receiver != "self" and bool(_PLAIN_METHODS.fullmatch(name)))

    @cached_property
    def _data_libraries(self) -> frozenset[str]:
        """The imported packages that only handle data, and call nothing that they are given."""
        imported = {name for level, name in self._module.imported if not level and name in DATA_PACKAGES}
        return frozenset((imported | ({"np"} if "numpy" in imported else set())) - {"functools", "itertools"})

    @cached_property
    def _needs_no_call(self) -> bool:
        return bool(_WEIGHTS_OR_WORKERS.search(self._module.source.code))


def _loops(block: Block) -> Iterator[tuple[str, str]]:
    """The first line of each loop, and all of it. For a comprehension they are the same."""
    for line in block.source.lines[block.first : block.stop]:
        code = line.code
        if ("for" in code or "while" in code) and _LOOP.search(code):
            yield code, line.block.code if code.startswith(("for", "while", "async")) else code
