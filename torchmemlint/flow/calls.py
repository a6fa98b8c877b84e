"""Works out what a call expression calls, and hands it to the part that knows about that."""

from __future__ import annotations

from functools import partial

from torchmemlint.flow import classes, containers, functions, methods, modules, objects, tensors
from torchmemlint.flow.joins import branch, either
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.opaque import unseen_call
from torchmemlint.flow.sites import Guard
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.torch_library import call_library, wrap_in_mode
from torchmemlint.flow.values import UNSET, Value, alternatives
from torchmemlint.knowledge import frameworks
from torchmemlint.knowledge.conventions import LOSS_NAME, MEASURE_NAME, MODEL_NAME, RIVAL_ALIASES
from torchmemlint.syntax import nodes as n

_MAX_TARGETS = 3
_NAMESPACES = (Kind.LIBRARY, Kind.NAMESPACE)


def evaluate_call(m: Machine, node: n.Call) -> Value:
    func = node.func
    target = m.evaluate(func.value if isinstance(func, n.Attr) else func)
    arguments = _arguments(m, node)
    m.node = node
    loop = m.context.loop
    if (
        isinstance(func, n.Index)
        and loop
        and loop.over == "anything"
        and m.frame.seen[func.index].counts == loop.start
    ):
        # Its counter picks what to call, as in `layers[i](x)`.
        loop.over = "parts"
    if isinstance(func, n.Attr):
        return _call_attribute(m, func, target, arguments)
    return call(m, target, arguments, n.last_name(func) if isinstance(func, n.Name) else "")


def _arguments(m: Machine, node: n.Call) -> Arguments:
    arguments = Arguments()
    for arg in node.args:
        value = m.evaluate(arg.value)
        whole = value.identity
        if arg.keyword:
            arguments.keywords[arg.keyword] = value
        elif not arg.star:
            (arguments.spread if arguments.spread else arguments.positional).append(value)
        elif (
            arg.star == "*"
            and not arguments.spread
            and (members := containers.exact_members(m, value)) is not None
        ):
            arguments.positional += members
        elif whole.kind is Kind.DICT and whole.is_exact:
            arguments.keywords |= {
                str(key): containers.item(m, value, key) for key in list(whole.items or {})
            }
        else:
            arguments.spread.append(value)
    return arguments


def _call_attribute(m: Machine, func: n.Attr, receiver: Value, arguments: Arguments) -> Value:
    name, holder = func.name, objects.resolved(m, receiver)
    if holder.type_name == "super" and holder.kind is Kind.OBJECT:
        return _call_inherited(m, holder, name, arguments)
    if holder.op is Op.JOIN and holder.kind in (Kind.OBJECT, Kind.MODULE):
        options = [
            option
            for option in alternatives(holder)
            if option.cls and classes.find_method(m, option.cls, name)
        ]
        if 0 < len(options) <= _MAX_TARGETS and name != "forward":
            return call(m, either(m, [objects.attribute(m, option, name) for option in options]), arguments)
    cls = holder if holder.kind is Kind.CLASS else holder.cls
    is_own = cls is not None and classes.find_method(m, cls, name) is not None
    if holder.kind is Kind.MODULE and name in ("forward", "train", "eval", "to"):
        is_own = False
    if name in frameworks.WRAPPING_METHODS and any(
        v.identity.kind is Kind.MODULE for v in arguments.positional
    ):
        is_own = is_own and holder is m.frame.receiver
    if (
        name == "backward"
        and holder.kind is not Kind.CLASS
        and any(v.source or v.hint for v in arguments.positional[:1])
    ):
        is_own = False
    if holder.kind is Kind.CLASS and name == "apply" and not is_own:
        return _apply_function(m, arguments)
    is_field = holder.fields is not None and name in holder.fields
    if not (is_own or is_field or holder.kind in _NAMESPACES):
        if result := methods.call_method(m, func, receiver, arguments):
            return result
        if holder in m.engines and name in ("add_event_handler", "run"):
            holder.hooks += tuple((_event_name(m), handler) for handler in arguments.positional[1:2])
            return m.constant()
        has_members = holder.kind in (Kind.MODULE, Kind.OBJECT, Kind.CLASS) and holder.op is not Op.JOIN
        if not has_members and not (MODEL_NAME.fullmatch(name) or LOSS_NAME.fullmatch(name)):
            return unseen_call(m, name, arguments, receiver)
    callee = objects.attribute(m, receiver, name)
    if callee.identity.kind is Kind.UNKNOWN and not _is_conventional(m, callee, name):
        return unseen_call(m, name, arguments, None if is_field else receiver)
    return call(m, callee, arguments, name)


def _event_name(m: Machine) -> str:
    return n.last_name(m.node.args[0].value) if isinstance(m.node, n.Call) and m.node.args else ""


def _call_inherited(m: Machine, proxy: Value, name: str, arguments: Arguments) -> Value:
    instance = proxy.wrapped
    if (
        instance
        and instance.cls
        and (method := classes.find_method(m, instance.cls, name, after=proxy.declared))
    ):
        return functions.follow(m, classes.bind(method, instance), arguments)
    if name == "__init__":
        return m.constant(None)
    return unseen_call(m, name, arguments, instance)


def _apply_function(m: Machine, arguments: Arguments) -> Value:
    """`apply` of an autograd Function, whose outputs carry the graph of its inputs."""
    return tensors.compute(m, Op.FORWARD, arguments.all(), Kind.UNKNOWN)


def _is_conventional(m: Machine, callee: Value, name: str) -> bool:
    """Take an unresolved callable for a module if its name says so, and remember why."""
    module = callee.identity
    options = alternatives(module)
    if not m.frame.module.uses_torch or any(
        option.is_foreign or option.kind is Kind.FUNCTION for option in options
    ):
        return False
    # In a file that uses a rival too, the names mean nothing where its functions are called.
    nearby = m.frame.function.line.block.words if m.frame.function else m.frame.module.script_words
    if m.frame.module.uses_rival and nearby & RIVAL_ALIASES:
        return False
    if MODEL_NAME.fullmatch(name):
        module.kind = Kind.MODULE
    elif LOSS_NAME.fullmatch(name):
        module.kind, module.has_weights, module.type_name = Kind.MODULE, False, "unknown Loss"
    else:
        return False
    module.assumed = f"`{name}` is taken for a module, going by its name"
    return True


def call(m: Machine, callee: Value, arguments: Arguments, name: str = "") -> Value:
    target = objects.resolved(m, callee)
    if (target.kind is Kind.UNKNOWN and target.op is not Op.JOIN) or (target.kind is Kind.UNKNOWN and name):
        _is_conventional(m, callee, name)
    if target.kind is Kind.MODULE:
        is_unresolved = target.cls is None and target.has_weights is None and target.op is not Op.JOIN
        if (
            is_unresolved
            and not target.type_name.startswith("nn.")
            and (measure := MEASURE_NAME.search(name))
        ):
            if not measure[1]:
                return unseen_call(m, name, arguments)
            target.has_weights, target.type_name = False, "unknown Loss"
        is_loss = target.type_name == "unknown Loss"
        if not (is_loss and any(value.identity.kind is Kind.MODULE for value in arguments.all())):
            return modules.call_module(m, callee, arguments)
    elif target.op is Op.JOIN:
        options = [option for option in alternatives(target) if not option.is_none]
        if 0 < len(options) <= _MAX_TARGETS and target not in options:
            return _call_each(m, options, arguments)
    elif target.kind is Kind.LIBRARY:
        return call_library(m, target, arguments)
    elif target.kind is Kind.CLASS:
        return objects.instantiate(m, target, arguments)
    elif target.kind is Kind.FUNCTION:
        return _call_function(m, target, arguments)
    elif target.kind is Kind.GRAD_SWITCH and arguments.positional and target.grad is not UNSET:
        return wrap_in_mode(m, arguments.positional[0], target.grad)
    elif target.cls and (method := classes.find_method(m, target.cls, "__call__")):
        return functions.follow(m, classes.bind(method, target), arguments)
    return unseen_call(m, name or target.name, arguments)


def _call_function(m: Machine, function: Value, arguments: Arguments) -> Value:
    if function.wrapped is None:
        return functions.follow(m, function, arguments)
    keywords = {**(function.bound_keywords or {}), **arguments.keywords}
    with m.within(m.context if function.grad is UNSET else m.context._replace(grad=function.grad)):
        return call(
            m,
            function.wrapped,
            Arguments([*function.bound, *arguments.positional], keywords, arguments.spread),
        )


def _call_each(m: Machine, options: list[Value], arguments: Arguments) -> Value:
    results: list[Value] = []

    def call_one(option: Value) -> None:
        results.append(call(m, option, arguments))

    branch(m, [(Guard(option, True), partial(call_one, option)) for option in options])
    return either(m, results)
