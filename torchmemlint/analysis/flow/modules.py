"""Which unknown callables are modules. Their uses decide, and their names only when those say nothing."""

from __future__ import annotations

import ast
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from torchmemlint.analysis.flow.evidence import Evidence
from torchmemlint.analysis.flow.lineage import becomes_an_array
from torchmemlint.analysis.interpret import networks
from torchmemlint.analysis.values.base import Over, Role, Value
from torchmemlint.analysis.values.data import Call, Const, Input, Item, Member, Plain, Result
from torchmemlint.analysis.values.objects import External, Instance, Network
from torchmemlint.knowledge import conventions, libraries
from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.project.index import Project
from torchmemlint.project.modules import Scope
from torchmemlint.project.trees import last_name, root_name
from torchmemlint.project.work import walk

# How far back from an argument to look for a model's output.
_NEAR = 40


class Kind(Enum):
    MODULE = auto()
    # It carries its arguments' graphs on, and makes none.
    LOSS = auto()
    UNKNOWN = auto()


class Verdict(NamedTuple):
    kind: Kind
    assumption: str = ""


_MODULE, _LOSS, _UNKNOWN = map(Verdict, Kind)


class Modules:
    def __init__(self, evidence: Evidence, project: Project) -> None:
        self._project = project
        self._evidence = evidence
        self.verdict = cache(self._verdict)

    def runs(self, call: Call) -> bool:
        return self.verdict(call).kind is Kind.MODULE

    def _verdict(self, call: Call) -> Verdict:
        callee = call.callee
        if is_module(callee):
            return _MODULE
        function = getattr(call.site.node, "func", call.site.node)
        name = last_name(function)
        is_trained = callee in self._evidence.trained
        if is_trained and call.receiver and is_module(call.receiver):
            return _MODULE
        if callee in self._evidence.losses and self._judges(call):
            return _LOSS
        if callee.is_object or _is_weightless(callee) or _builds_a_part(call):
            return _UNKNOWN
        if conventions.LOSS.means(name) and (self._judges(call) or not callee.roles):
            return Verdict(Kind.LOSS, conventions.LOSS.assumption(name))
        if is_trained or (callee.has_role(Role.MODULE_OR_LOSS) and not self._judges(call)):
            return _MODULE
        if callee.has_role(Role.NO_MODULE) and not _has_to_do_with_tensors(call):
            return _UNKNOWN
        if call.site.frame.scope.module.packages & conventions.RIVAL_PACKAGES:
            return _UNKNOWN
        is_plain_call = not call.receiver or call.receiver.is_object
        is_beside_eval = is_plain_call and "eval" in call.site.frame.scope.uses.called
        if conventions.MODEL.means(name) or (is_beside_eval and conventions.LIKELY_MODEL.means(name)):
            return Verdict(Kind.MODULE, conventions.MODEL.assumption(name))
        return self._of_method(call, function) if _takes_data(call) else _UNKNOWN

    def _of_method(self, call: Call, function: ast.AST) -> Verdict:
        owner = call.receiver or call.callee.home
        name = last_name(getattr(function, "value", function))
        if call.method == "forward":
            return _of_forward(call, owner, name)
        if not call.receiver and isinstance(owner, Network):
            return _MODULE
        if owner is None or call.method in libraries.GRAPHLESS_METHODS:
            return _UNKNOWN
        is_used_as_tensor = call.result is not None and _is_used_as_tensor(call.result)
        gives_a_tensor = is_used_as_tensor or call.site.context.depth > 0
        if not gives_a_tensor or conventions.INFERENCE_METHOD.means(call.method):
            return _UNKNOWN
        is_shown = any(is_module(home) for home in owner.homes())
        if not (is_shown or conventions.MODEL.means(name)):
            return _UNKNOWN
        if call.method and call.site.grad and not call.site.context.depth and self._runs_no_layer(call):
            return _UNKNOWN
        return _MODULE if is_shown else Verdict(Kind.MODULE, conventions.MODEL.assumption(name))

    def _runs_no_layer(self, call: Call) -> bool:
        """None of the project's methods of that name can record a graph, or the result shows to have none."""
        is_defined = False
        for method in self._project.methods(call.method):
            is_defined |= not method.is_abstract
            if not method.decorators & conventions.GRAD_SWITCHES and _uses_its_module(method):
                return False
        return is_defined or (call.result is not None and becomes_an_array(call.result))

    def _judges(self, call: Call) -> bool:
        """It is given another call's result and something to compare it with."""
        given = call.arguments.values()
        found = given[:2] if len(given) > 1 else []
        for value in found:
            if isinstance(value, Result):
                return True
            found += value.parents if len(found) < _NEAR else ()
        return False


def is_module(value: Value) -> bool:
    if isinstance(value.subject, Network) or value.has_role(Role.MODULE):
        return True
    owner = value.subject.home
    if isinstance(value.subject, Member) and owner and not owner.is_object and type(value.subject.key) is int:
        # It is one of a list whose items are modules.
        return any(isinstance(each, Item) and each.has_role(Role.MODULE) for each in owner.users)
    # Another method of the class may show it.
    if not isinstance(owner, Instance):
        return False
    names = {key for key, cell in owner.cells.items() if cell.value and cell.value.subject is value.subject}
    return any(
        attribute in names and method in layers.MODULE_METHODS
        for cls in owner.ancestry.classes
        for attribute, method in cls.scope.attribute_calls
    )


def has_mode(module: Value) -> bool:
    """The run calls its `train()` or its `eval()`."""
    return networks.state(module, networks.TRAINING) is not None


def loaded_by(scope: Scope) -> list[str]:
    """The classes whose `from_pretrained` a function calls, as they would be named in Transformers."""
    calls = scope.uses.calls if "from_pretrained" in scope.uses.called else ()
    loads = (call.func for call in calls if last_name(call.func) == "from_pretrained")
    return [f"transformers.{last_name(each.value)}" for each in loads if isinstance(each, ast.Attribute)]


def is_given(value: Value) -> bool:
    """It is an argument of the function that the run starts in, or a part of one."""
    return any(isinstance(home, Input) and home.is_parameter for home in value.homes())


def _uses_its_module(method: Scope) -> bool:
    """It calls or computes with something of `self`, and does not only look at a setting."""
    own = method.parameters[0].arg if method.parameters else ""
    operands = (
        operand
        for node in walk(method.node)
        if isinstance(node, ast.Call | ast.BinOp | ast.For | ast.comprehension | ast.Assign)
        and last_name(getattr(node, "func", node)) not in ("hasattr", "isinstance")
        for operand in ast.iter_child_nodes(node)
    )
    return any(root_name(each) in (own, "super") for each in operands)


def _of_forward(call: Call, owner: Value | None, name: str) -> Verdict:
    """Other things have such a method too, as a hidden Markov model or a wrapper of a policy does."""
    if owner is None or is_module(owner) or _has_to_do_with_tensors(call):
        return _MODULE
    is_named = conventions.MODEL.means(name) or conventions.LIKELY_MODEL.means(name)
    if is_named and not isinstance(owner.subject, Result):
        return Verdict(Kind.MODULE, conventions.MODEL.assumption(name))
    return _UNKNOWN


def _is_weightless(callee: Value) -> bool:
    """A library gave it, and is known to give no model there. A metric's result may have no graph."""
    match callee:
        case Result(call=Call(callee=External(path=path))):
            return libraries.is_weightless(path)
    return False


def _builds_a_part(call: Call) -> bool:
    """A constructor may be given the classes of its layers."""
    is_in_constructor = any(each.frame.scope.name == "__init__" for each in call.site.stack())
    return is_in_constructor and not _has_to_do_with_tensors(call)


def _takes_data(call: Call) -> bool:
    return any(not isinstance(each, Const | Plain) for each in call.arguments.values())


def _has_to_do_with_tensors(call: Call) -> bool:
    given = call.arguments.values()
    is_given_one = any(each.is_tensor or each.place or each.has_role(Role.TENSOR) for each in given)
    is_batch = any(loop.over is Over.LOADER for loop in call.site.loops())
    return is_given_one or is_batch or (call.result is not None and _is_used_as_tensor(call.result))


def _is_used_as_tensor(result: Value) -> bool:
    members = [cell.value for cell in result.cells.values() if isinstance(cell.value, Member)]
    is_moved = any(getattr(user, "name", "") in ("cpu", "cuda") for user in result.users)
    return is_moved or any(each.has_role(Role.TENSOR) for each in (result, *members))
