"""Methods, attributes and calls of what is not known to be more than a tensor, if that."""

from __future__ import annotations

import ast

from torchmemlint.analysis.interpret import containers, heap, loops, networks, objects, tensors
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.values.base import ANY, Link, Over, Place, Role, Value
from torchmemlint.analysis.values.data import (
    Arguments,
    Call,
    Const,
    Member,
    Plain,
    Result,
    Tensor,
    Test,
    constant,
    leaves,
)
from torchmemlint.analysis.values.objects import External, Function, Instance, Network, Stream, Switch
from torchmemlint.analysis.values.trace import Escape
from torchmemlint.knowledge import conventions, libraries, python
from torchmemlint.knowledge import torch_operations as operations
from torchmemlint.knowledge.library import Hook
from torchmemlint.knowledge.torch_operations import Effect

# Calling one of these after reading it, as in `keep = history.append`, is a call of the method.
BINDABLE = frozenset({"append", "backward", "put"})


def call(
    m: Machine, callee: Value, arguments: Arguments, node: ast.AST, receiver: Value | None = None
) -> Value:
    """A call whose code is not followed. It may turn out to be a module's."""
    if callee.is_object:
        event = Call(m.here(node), callee, arguments)
    else:
        event = networks.begin_call(m, callee, arguments, node)
    event.receiver, event.method = (
        receiver,
        getattr(getattr(node, "func", None), "attr", "") if receiver else "",
    )
    result = networks.result_of(m, event, node)
    if receiver is not None and not isinstance(receiver, Network):
        result.parents += (receiver,)
        receiver.users.append(result)
    for value in arguments.values():
        if type(value) is not Const:
            m.trace.escapes.append(Escape(event.site, value, event))
    if conventions.FREEZER.means(callee.path if isinstance(callee, External) else event.method):
        for value in filter(None, (*arguments.positional[:1], receiver, result)):
            networks.set_state(m, value, networks.FROZEN, m.plain(node), node)
    module = receiver if receiver and event.method == "forward" else callee
    return networks.run_hooks(m, module, arguments, result, event.site)


def attribute(m: Machine, owner: Value, name: str, node: ast.AST) -> Value:
    effect = operations.ATTRIBUTES.get(name)
    if name in ("requires_grad", "grad_fn", "is_leaf"):
        m.trace.exposures.append(owner)
    if name in ("requires_grad", "grad_fn"):
        return Test(m.here(node), "graph", (owner,))
    if name == "training":
        return networks.state(owner, networks.TRAINING) or heap.member(m, owner, name, node, False)
    if isinstance(owner, Plain):
        option = m.plain(node, owner, name=name)
        if owner.name in ("parse_args", "parse_known_args"):
            option.place = _default_place(m, name)
        return option
    if name in owner.subject.cells or (effect is None and name != "grad"):
        return heap.member(m, owner, name, node, objects.is_rebound(m, owner, name))
    if effect is Effect.EXTRACTS:
        plain = m.plain(node, owner, name=name)
        plain.place = (owner.place or "device") if name == "device" else None
        return plain
    result = tensors.derive(m, name, effect or Effect.CUTS, [owner], node)
    result.is_tensor = owner.is_tensor or name == "grad"
    return result


def _default_place(m: Machine, option: str) -> Place | None:
    """Where the default of a command-line option points."""
    for added in m.trace.named(".add_argument"):
        flags = (str(constant(each)).lstrip("-").replace("-", "_") for each in added.arguments.positional)
        default = added.arguments.keywords.get("default")
        if option in flags and default and all(isinstance(constant(each), str) for each in leaves(default)):
            return tensors.place_named_by(default)
    return None


def call_method(m: Machine, receiver: Value, name: str, arguments: Arguments, node: ast.AST) -> Value:
    first = arguments.get(0)
    if name in libraries.BACKWARD_METHODS:
        is_a_helper = first is not None and not receiver.is_tensor and not _is_computed(receiver)
        if first is not None and is_a_helper:
            tensors.backward(m, first, arguments.after(1), node)
        else:
            tensors.backward(m, receiver, arguments, node)
        return Const(None)
    passes_on = name in libraries.PASSING_METHODS and not isinstance(first, Plain | Const | None)
    if isinstance(receiver, Plain | Const) and not passes_on:
        return _of_plain(m, receiver, name, arguments, node)
    if (result := networks.call_method(m, receiver, name, arguments, node)) is not None:
        return result
    if name in receiver.subject.cells and type(receiver.subject.cells[name].value) is not Member:
        return m.call(attribute(m, receiver, name, node), arguments, node)
    return (
        _of_tensor(m, receiver, name, arguments, node)
        or _of_collection(m, receiver, name, arguments, node)
        or _of_library(m, receiver, name, arguments, node)
        or unknown_method(m, receiver, name, arguments, node)
    )


def _is_computed(value: Value) -> bool:
    """It is a loss that is given a gradient, and not a helper that is given a loss."""
    made = value.subject
    if not isinstance(made, Result):
        return isinstance(made, Tensor)
    return not isinstance(made.call.callee, External) and any(
        loop.over is not Over.CALLS for loop in made.site.loops()
    )


def unknown_method(m: Machine, receiver: Value, name: str, arguments: Arguments, node: ast.AST) -> Value:
    result = call(m, heap.member(m, receiver, name, node, False), arguments, node, receiver)
    m.note(f".{name}", node, arguments, result, receiver)
    return result


def _of_plain(m: Machine, receiver: Value, name: str, arguments: Arguments, node: ast.AST) -> Value:
    result = m.plain(node, receiver, *arguments.values(), name=name)
    result.link = Link.MAYBE if receiver.link is Link.MAYBE else Link.NONE
    if name == "add_argument":
        m.note(".add_argument", node, arguments, result)
    if name == "format" and isinstance(receiver, Const) and isinstance(receiver.value, str):
        result.place = tensors.place_in_text(receiver.value)
    return result


def _is_discarded(m: Machine, node: ast.AST) -> bool:
    return isinstance(m.statement, ast.Expr) and m.statement.value is node


def _of_tensor(m: Machine, receiver: Value, name: str, arguments: Arguments, node: ast.AST) -> Value | None:
    if name == "type" and not arguments.values():
        return m.plain(node, receiver, name=name)
    if name in tensors.MOVES:
        return _convert(m, receiver, name, arguments, node)
    if name == "numpy":
        receiver.take_role(Role.TENSOR)
        return m.plain(node, receiver, name=name)
    if name == "detach_":
        if receiver.has_role(Role.LEAF) and _is_discarded(m, node):
            networks.set_requires_grad(m, receiver, Const(False), node)
        m.note("detach_", node, arguments, receiver, receiver)
        tensors.forget_writes(m, receiver, node)
        return tensors.derive(m, "detach", Effect.DETACHES, [receiver], node)
    if name.endswith("_") and not name.startswith("_"):
        written = arguments.after(operations.PLACE_ARGUMENTS.get(name, 0))
        tensors.write_in_place(m, receiver, name, written.values(), node)
        return receiver
    if name in operations.DISTRIBUTION_METHODS and (name != "sample" or isinstance(receiver, Tensor)):
        effect = Effect.KEEPS if operations.DISTRIBUTION_METHODS[name] else Effect.CUTS
        if not (receiver.has_role(Role.MODULE) or isinstance(receiver.subject.home, Network)):
            return tensors.derive(m, name, effect, [receiver, *arguments.values()], node)
    is_telling = name in operations.TELLING_METHODS and not _is_discarded(m, node)
    if name in operations.OPERATIONS and (receiver.is_tensor or is_telling):
        result = tensors.operate(m, name, operations.OPERATIONS[name], arguments.behind(receiver), node)
        return (
            Stream(m.here(node), "same", (result,), Over.CHUNKS)
            if name == "split" and _is_looped(m, node)
            else result
        )
    return None


def _is_looped(m: Machine, node: ast.AST) -> bool:
    return isinstance(m.statement, ast.For) and m.statement.iter is node


def _convert(m: Machine, receiver: Value, name: str, arguments: Arguments, node: ast.AST) -> Value:
    result = tensors.convert(m, receiver, name, arguments, node)
    if result.place and not receiver.is_tensor and _is_discarded(m, node):
        # Only a module is moved in place.
        networks.set_state(m, receiver, networks.PLACE, result, node)
    if not receiver.is_tensor:
        networks.inherit_freezing(m, result, [receiver], node)
    return result


def _of_collection(
    m: Machine, receiver: Value, name: str, arguments: Arguments, node: ast.AST
) -> Value | None:
    first, second = arguments.get(0), arguments.get(1)
    if name in ("append", "appendleft") and first and not second:
        heap.add(m, receiver, first, node)
    elif name in python.ADDS_MANY and first:
        containers.extend(m, receiver, first, node)
    elif name == "clear":
        heap.drop_all(m, receiver, node)
    elif name in ("get", "pop", "setdefault", "popleft"):
        if name.startswith("pop"):
            heap.drop(m, receiver, first, node)
        key = heap.key_of(first) if first else ANY
        entry = heap.member(m, receiver, key, node, m.frame.scope.uses.updates)
        return m.join([entry, second], node) if second and not second.is_object else entry
    elif name in ("items", "values", "keys") and not first:
        values = heap.some_of(m, "dict", [heap.member(m, receiver, ANY, node, False)], node)
        return (
            Stream(m.here(node), "items", (values,))
            if name == "items"
            else (values if name == "keys" else heap.some_of(m, "tuple", values.loose(), node))
        )
    elif name == "copy" and not first:
        return (
            tensors.derive(m, name, Effect.KEEPS, [receiver], node)
            if receiver.is_tensor
            else Member(m.here(node), receiver, name)
        )
    else:
        return None
    return Const(None)


def _of_library(m: Machine, receiver: Value, name: str, arguments: Arguments, node: ast.AST) -> Value | None:
    first, given = arguments.get(0), arguments.positional
    if name in libraries.WRAPPING_METHODS and given:
        given = [networks.in_parallel(each) if isinstance(each, Network) else each for each in given]
        return given[0] if len(given) == 1 else heap.sequence(m, "tuple", given, node)
    if first and (name in libraries.PASSING_METHODS) and not receiver.is_tensor:
        return tensors.derive(m, name, Effect.CONVERTS, [first], node)
    if name == "enter_context" and isinstance(first, Switch):
        return m.call_method(first, "__enter__", Arguments(), node)
    if name in ("step", "zero_grad"):
        return step(m, receiver, name, arguments, node)
    if name in conventions.REPORTING_METHODS and (name != "log" or given):
        result = m.plain(node, *arguments.values(), name=name)
        m.note("report", node, arguments, result, receiver)
        return result
    return None


def step(m: Machine, optimizer: Value, name: str, arguments: Arguments, node: ast.AST) -> Value:
    """`step` of an optimizer, a scheduler or an environment."""
    closure = arguments.get(0, "closure")
    if closure and isinstance(function := leaves(closure)[0], Function):
        with loops.repeating(m, function.scope.node, Over.CALLS) as loop:
            loop.hook = Hook()
            result = m.call(function, Arguments(), node)
    elif _is_discarded(m, node) and not _takes_the_loss(optimizer):
        result = m.plain(node)
    else:
        return unknown_method(m, optimizer, name, arguments, node)
    m.note(name, node, arguments, result, optimizer)
    return result


def _takes_the_loss(optimizer: Value) -> bool:
    makers = (each.call.callee for each in optimizer.homes() if isinstance(each, Result))
    return any(isinstance(each, External) and each.path in libraries.DIFFERENTIATING for each in makers)


def inherited(m: Machine, receiver: Value, name: str, arguments: Arguments, node: ast.AST) -> Value:
    """A method of an object whose class, or a base of it, is not in the project."""
    first = arguments.get(0)
    if name in libraries.BACKWARD_METHODS and first:
        tensors.backward(m, first, arguments.after(1), node)
        return Const(None)
    if name in conventions.REPORTING_METHODS or name == "__init__":
        receiver.parents += tuple(arguments.values()) if name == "__init__" else ()
        return m.plain(node, *arguments.values())
    if name == "enter_context" and isinstance(first, Switch):
        return m.call_method(first, "__enter__", Arguments(), node)
    if name in ("eval", "train") and not arguments.values():
        return networks.call_method(m, receiver, name, arguments, node) or receiver
    result = unknown_method(m, receiver, name, arguments, node)
    if not (isinstance(receiver, Instance) and receiver.cls and isinstance(result, Result)):
        return result
    if not any(path.partition(".")[0] in libraries.TORCH_PACKAGES for path in receiver.ancestry.external):
        m.trace.escapes.append(Escape(result.site, receiver, result.call))
    return result
