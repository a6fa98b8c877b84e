"""A step is tried again inside the `except` block that caught its out-of-memory error.

Until the block ends, the error's traceback holds every frame of the failed step, with their tensors. The
retry gets only what is left, and `empty_cache()` cannot return them. A retry that needed 40 MB, after a
failure at 80 MB, peaked at 120 MB inside the block and added nothing to the peak outside it.

A fallback that makes the same result in another way counts as a retry. One on the host is not reported.
`empty_cache()` in the block without a retry is a suspect, since the memory is reused as soon as the block
ends.

## Bad

```python
import torch


def encode(model, batch):
    try:
        return model(batch)
    except torch.OutOfMemoryError:
        return torch.cat([model(half) for half in batch.chunk(2)])
```

## Good

```python
import torch


def encode(model, batch):
    try:
        return model(batch)
    except torch.OutOfMemoryError:
        pass
    return torch.cat([model(half) for half in batch.chunk(2)])
```
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

import libcst as cst

from torchmemlint.analysis.flow.answers import maybe, with_assumption
from torchmemlint.analysis.flow.questions import Flow
from torchmemlint.analysis.values.base import Site
from torchmemlint.analysis.values.trace import Operation
from torchmemlint.knowledge.conventions import OUT_OF_MEMORY_TEST
from torchmemlint.knowledge.torch_operations import OUT_OF_MEMORY_ERROR, OUT_OF_MEMORY_MESSAGE
from torchmemlint.project.modules import Module, Scope
from torchmemlint.project.uses import uses_of
from torchmemlint.rules.edits import render
from torchmemlint.rules.patterns import arguments, dotted, is_literal, last_name, receiver, targets
from torchmemlint.rules.rule import Rule
from torchmemlint.rules.syntax import statements
from torchmemlint.settings import AnalysisOptions

_LETS_GO = frozenset({"clear_frames", "__traceback__", "with_traceback"})


class RetryInExcept(Rule):
    code, name = "TML403", "retry-in-except"
    summary = "A retry runs inside the out-of-memory handler"
    measure = "traceback"
    watches = ("except",)
    cost = "what filled the device stays there until the `except` block ends"
    help = "only note the failure in the `except` block, and do this after it"

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        return any(_may_be_for_memory(each, scope.module) for each in scope.uses.handlers)

    @classmethod
    def notices(cls, flow: Flow, site: Site, event: Operation) -> bool:
        handler, module = site.node, site.frame.scope.module
        return isinstance(handler, ast.ExceptHandler) and _may_be_for_memory(handler, module)

    def visit_Try(self, node: cst.Try) -> None:
        attempt = [each for each in self.syntax.children(node) if not isinstance(each, cst.ExceptHandler)]
        attempt = attempt[: len(statements(node.body.body))]
        tried = list(filter(self._has_frames, self._calls(*attempt)))
        for handler in node.handlers if tried else ():
            if _LETS_GO.isdisjoint(map(last_name, self.syntax.walk(handler))):
                self.check(handler, attempt, tried)

    def check(self, handler: cst.ExceptHandler, attempt: list[cst.CSTNode], tried: list[cst.Call]) -> None:
        assumption = self._why_for_memory(handler)
        if assumption is None or not self.flow.operations(handler, "except"):
            return
        trail = [
            self.mark(handler, with_assumption("the error holds the failed step until this ends", assumption))
        ]
        body = statements(handler.body.body)
        calls, fallbacks = self._calls(*body), list(self._fallbacks(handler, attempt))
        holds = "while the out-of-memory error still holds the failed step's tensors"
        for call in calls:
            is_retry = call in fallbacks or self._repeats(call, tried, handler)
            if is_retry and not self._is_on_host(call, handler):
                self.report(call, f"this retry runs {holds}", trail=trail)
                return
        flush = next((each for each in calls if last_name(each) == "empty_cache"), None)
        if flush and not isinstance(body[-1], cst.Raise):
            doubt = "the memory is reused once the handler ends, so only another process would miss it"
            self.report(flush, f"the cache is emptied {holds}", when=maybe(doubt), trail=trail)

    def _calls(self, *trees: cst.CSTNode) -> list[cst.Call]:
        return [each for each in self.syntax.walk(*trees) if isinstance(each, cst.Call)]

    def _names(self, *trees: cst.CSTNode) -> set[str]:
        return {each.value for each in self.syntax.walk(*trees) if isinstance(each, cst.Name)}

    def _has_frames(self, call: cst.Call) -> bool:
        """Only a call that has frames of its own leaves tensors in the traceback."""
        source = self.syntax.source_of(call)
        is_opaque = any(each.site.node is source for each in self.flow.trace.calls)
        return is_opaque or bool(self.flow.functions_called_by(call))

    def _why_for_memory(self, handler: cst.ExceptHandler) -> str | None:
        """None if it does not handle running out of memory. Otherwise what was assumed, if anything."""
        tests = [each.test for each in handler.body.body if isinstance(each, cst.If)]
        tests += [handler.type] if handler.type else []
        if any(_names_the_error(render(each)) for each in tests):
            return ""
        error = dotted(handler.name and handler.name.name)
        asking = (each for each in self._calls(*tests) if error in self._names(*arguments(each)))
        if asked := [function for each in asking for function in self.flow.functions_called_by(each)]:
            return "" if any(_names_the_error(each.code) for each in asked) else None
        name = next(filter(OUT_OF_MEMORY_TEST.means, map(last_name, self.syntax.walk(*tests))), None)
        return name and OUT_OF_MEMORY_TEST.assumption(name)

    def _repeats(self, call: cst.Call, tried: list[cst.Call], handler: cst.ExceptHandler) -> bool:
        """It calls its own function, or gives data to what was tried. A message or a reset is given none."""
        if last_name(call) == self.flow.scope.name and dotted(call.func).count(".") < 2:
            return True
        is_dropped = any(
            isinstance(each, cst.Expr) and each.value is call for each in self.syntax.walk(handler)
        )
        works = not is_dropped or not all(map(is_literal, (each.value for each in call.args)))
        return works and any(render(each.func) == render(call.func) for each in tried)

    def _fallbacks(self, handler: cst.ExceptHandler, attempt: list[cst.CSTNode]) -> Iterator[cst.Call]:
        """Calls that make what the attempt was to make, from the same data, in another way."""
        assignments = (each for each in self.syntax.walk(*attempt) if isinstance(each, cst.Assign))
        results = {dotted(target) for each in assignments for target in targets(each)} - {""}
        for node in self.syntax.walk(handler):
            match node:
                case cst.Return(value=cst.Call() as call) if isinstance(attempt[-1], cst.Return):
                    pass
                case cst.Assign(value=cst.Call() as call) if results.intersection(map(dotted, targets(node))):
                    pass
                case _:
                    continue
            if self._has_frames(call) and self._names(*attempt).intersection(map(last_name, arguments(call))):
                yield call

    def _is_on_host(self, call: cst.Call, handler: cst.ExceptHandler) -> bool:
        """A second try there needs none of the device's memory."""
        moves: list[cst.CSTNode] = [call]
        for node in self.syntax.walk(handler):
            is_a_move = isinstance(node, cst.Expr) and receiver(node.value, "cpu", "to")
            if is_a_move or isinstance(node, cst.Assign):
                moves.append(node)
        return any("cpu" in (last_name(each), self.flow.constant(each)) for each in self.syntax.walk(*moves))


def _may_be_for_memory(handler: ast.ExceptHandler, module: Module) -> bool:
    """It names the error, or may ask a function about it."""
    tests = [each.test for each in handler.body if hasattr(each, "test")]
    for test in filter(None, [handler.type, *tests]):
        uses = uses_of([test])
        asks = handler.name in uses.names and uses.called & module.top.locals
        is_named = any(map(OUT_OF_MEMORY_TEST.means, uses.names | uses.attributes))
        if asks or is_named or _names_the_error(module.source(test)):
            return True
    return False


def _names_the_error(code: str) -> bool:
    return OUT_OF_MEMORY_ERROR in code or OUT_OF_MEMORY_MESSAGE.search(code) is not None
