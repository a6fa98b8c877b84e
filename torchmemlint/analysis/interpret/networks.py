"""Modules: their state, their methods and their calls."""

from __future__ import annotations

import ast
from collections.abc import Hashable

from torchmemlint.analysis.interpret import functions, heap, objects, tensors
from torchmemlint.analysis.interpret.machine import Machine
from torchmemlint.analysis.interpret.views import view
from torchmemlint.analysis.values.base import Cell, Link, Over, Role, Site, Value
from torchmemlint.analysis.values.data import (
    Alias,
    Arguments,
    Call,
    Choice,
    Const,
    Item,
    Member,
    Result,
    Unknown,
    constant,
    leaves,
)
from torchmemlint.analysis.values.objects import (
    Container,
    External,
    ForwardHook,
    Function,
    Instance,
    Native,
    Network,
    Partial,
    Stream,
    StreamKind,
)
from torchmemlint.analysis.values.parts import is_weighted, parts_in
from torchmemlint.analysis.values.trace import Move
from torchmemlint.knowledge import libraries
from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.knowledge.conventions import GRAD_SWITCHES
from torchmemlint.knowledge.libraries import transformers
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.project.modules import Scope
from torchmemlint.project.work import reachable

TRAINING, FROZEN, PLACE = ("training",), ("frozen",), ("place",)
_MAY_CUT = GRAD_SWITCHES | {"detach", "set_grad_enabled"}


def set_state(m: Machine, module: Value, key: Hashable, value: Value, node: ast.AST) -> None:
    for each in leaves(module):
        home = each.subject
        m.set(home.cells.setdefault(key, Cell(home, key, None, home.born)), value, m.here(node).time)


def state(module: Value, key: Hashable) -> Value | None:
    """A module's setting reaches its parts, so the latest one counts."""
    cells = [cell for home in module.homes() if (cell := home.cells.get(key)) and cell.value]
    return max(cells, key=lambda cell: cell.written).value if cells else None


def may_be_all_frozen(m: Machine, module: Value) -> bool:
    frozen = state(module, FROZEN)
    return frozen is not None and any(map(m.truth, leaves(m.refine(frozen))))


def build(m: Machine, path: str, arguments: Arguments, node: ast.AST) -> Network:
    given = [
        each
        for value in arguments.values()
        for each in (value.members() if isinstance(value, Container) else leaves(value))
    ]
    network = Network(m.here(node), None, tuple(each for each in given if type(each) is not Const))
    network.path, network.arguments, network.place = path, arguments, m.default_place
    if network.layer in layers.CONTAINERS:
        network.has_weights = not given or any(getattr(each, "has_weights", True) for each in given)
        inherit_freezing(m, network, given, node)
        for part in given:
            part.subject.home = network
    elif network.layer:
        asked = [constant(arguments.keywords.get(name)) for name in layers.WEIGHT_SWITCHES]
        network.has_weights = True in asked or (network.layer in layers.WEIGHTED and False not in asked)
    if device := arguments.keywords.get("device") or arguments.keywords.get("device_map"):
        network.place = tensors.place_named_by(device, "device")
    _set_first_state(m, network, node)
    m.note("build", node, arguments, network)
    return network


def _set_first_state(m: Machine, network: Network, node: ast.AST) -> None:
    path, arguments = network.path, network.arguments
    if libraries.starts_in_eval_mode(path):
        set_state(m, network, TRAINING, Const(False), node)
    if libraries.may_start_frozen(path):
        set_state(m, network, FROZEN, m.plain(node), node)
    if position := transformers.position_of_trainable(path):
        given = arguments.get(position, transformers.TRAINABLE) or arguments.double_starred
        trainable = given or Const(False)
        set_requires_grad(m, network, trainable, node)
        if m.truth(trainable) is False:
            set_state(m, network, TRAINING, trainable, node)


def in_parallel(module: Value) -> Value:
    """One value stands for such a wrapper and for the module in it."""
    for each in leaves(module.subject):
        heap.cell_of(each, layers.WRAPPED).value = each
    return module


def begin_call(m: Machine, callee: Value, arguments: Arguments, node: ast.AST) -> Call:
    for home in callee.homes():
        if isinstance(home, Network) and home.cls and not (home.is_complete or home.is_entry):
            _complete(m, home)
    training, frozen = state(callee, TRAINING), state(callee, FROZEN) or _freezing_around(m, callee)
    is_training = training and m.truth(training)
    call = Call(m.here(node), callee.subject, arguments)
    call.in_eval_mode = None if is_training is None else not is_training
    call.is_frozen, call.freezing = m.truth(frozen) if frozen else False, frozen
    m.trace.calls.append(call)
    m.module_calls += isinstance(callee, Network) or bool(callee.subject.roles - {Role.TENSOR})
    if isinstance(callee, Network) or callee.has_role(Role.MODULE):
        m.far_calls = 0
    return call


def _freezing_around(m: Machine, layer: Value) -> Value | None:
    """A layer that went through lists and helpers may have lost its link to the model that runs it.

    One that a model is given as an argument is no part of it.
    """
    outermost = [*layer.homes()][-1]
    frame = m.frame
    while m.context.depth and frame.caller and isinstance(frame.receiver, Network):
        given = (frame.cells[each.arg].history[0][1] for each in frame.scope.parameters[1:])
        if any(each and each.subject is outermost for each in given):
            return None
        if frozen := state(frame.receiver, FROZEN):
            return frozen
        frame = frame.caller.frame
    return None


def _complete(m: Machine, network: Network) -> None:
    """Construct all the parts of this file's model, for their sizes. Of another, until one shows weights."""
    is_own = network.cls is not None and network.cls.scope.module is m.project.main
    for part in reachable(list[Value]([network]), parts_in):
        if is_weighted(part) and not is_own:
            return
        if isinstance(part, Network):
            part.is_complete = True
            m.finish_construction(part)


def result_of(m: Machine, call: Call, node: ast.AST) -> Result:
    given = [view(m, each, node) for each in call.arguments.values() if type(each) is not Const]
    result = call.result = Result(m.here(node), call, tuple(given))
    placed = state(call.callee, PLACE)
    if "device" in (*(each.place for each in given), call.callee.place, placed and placed.place):
        result.place = "device"
    return result


def call(m: Machine, network: Network, arguments: Arguments, node: ast.AST) -> Value:
    if network.layer and not network.has_weights and not _stages(m, network, node):
        if arguments.positional and tensors.works_in_place(m, network.arguments):
            m.trace.mutations.append((m.here(node), tensors.storage_of(arguments.positional[0])))
        effect = Effect.LOSS if network.layer.endswith("Loss") else Effect.KEEPS
        output = tensors.derive(m, network.layer, effect, arguments.values(), node)
        tensors.note_reduction(output, network.arguments)
        return run_hooks(m, network, arguments, output, output.site)
    event = begin_call(m, network, arguments, node)
    forward = network.cls and objects.find(m, network.cls, "forward", node)
    context = m.context.copy()
    context.depth += 1
    if isinstance(forward, Function) and (not m.context.depth or _keeps_or_cuts(forward.scope)):
        m.finish_construction(network)
        with m.within(context):
            event.result = m.call(Function(forward.scope, forward.closure, network), arguments, node)
        event.end = m.clock
    elif stages := _stages(m, network, node):
        given = arguments
        with m.within(context):
            for stage in stages:
                event.result = m.call(stage, given, node)
                given = Arguments([event.result])
        event.end = m.clock
    else:
        result = result_of(m, event, node)
        result.is_tensor = bool(network.layer) and network.layer not in layers.RETURN_TUPLES
    assert event.result
    return run_hooks(m, network, arguments, event.result, event.site)


def stand_in_for(m: Machine, member: Value, node: ast.AST) -> Network | None:
    """For one of a `ModuleList` of like blocks, if their `forward` may cut the graph and keeps no state."""
    row = member.subject.home if isinstance(member, Member | Item) else None
    if not (isinstance(row, Network) and row.layer == "ModuleList" and row.parents):
        return None
    first = row.parents[0]
    if not isinstance(first, Network) or not first.cls:
        return None
    if any(not isinstance(each, Network) or each.cls is not first.cls for each in row.parents):
        return None
    forward = objects.find(m, first.cls, "forward", node)
    uses = forward.scope.uses if isinstance(forward, Function) else None
    return first if uses and uses.called & _MAY_CUT and not uses.stored_attributes else None


def _keeps_or_cuts(forward: Scope) -> bool:
    """The outermost module shapes the result. One inside it matters only if it does that."""
    uses = forward.uses
    cuts = uses.called & _MAY_CUT or forward.decorators
    shared = uses.outer or (uses.updates and _uses_a_global_table(forward))
    adds = (each.adds_to_outside for each in forward.with_helpers())
    return bool(uses.stored_attributes or cuts or shared) or any(adds)


def _uses_a_global_table(scope: Scope) -> bool:
    bindings = scope.module.top.bindings
    made = (getattr(each, "value", None) for name in scope.free_names for each in bindings.get(name, ()))
    return any(isinstance(each, ast.Dict | ast.Call) for each in made)


def layers_in(network: Value) -> list[Value]:
    """Those of a `Sequential`, if each was given to it by itself."""
    if not isinstance(network, Network) or network.layer != "Sequential":
        return []
    given = network.arguments.positional
    is_complete = not network.arguments.starred and len(given) == len(network.parents)
    return given if is_complete and all(isinstance(each, Network) for each in given) else []


def _stages_of(network: Value) -> list[Value]:
    """Also of `Sequential(*layers)`, where one may stand for all that a loop has built."""
    if not isinstance(network, Network) or network.layer != "Sequential" or not network.arguments.starred:
        return layers_in(network)
    return list(network.parents) if all(isinstance(each, Network) for each in network.parents) else []


def _stages(m: Machine, network: Network, node: ast.AST) -> list[Value]:
    """A `Sequential` runs a layer at a time only if one of them has a hook, or keeps or cuts something."""
    stages = _stages_of(network)
    if not stages or m.is_exhausted:
        return []
    hooked = [each.layer for each in m.hooks.get([*network.homes()][-1], ())]
    for part in reachable(stages, _stages_of):
        assert isinstance(part, Network)
        forward = part.cls and objects.find(m, part.cls, "forward", node)
        if part in hooked or (isinstance(forward, Function) and _keeps_or_cuts(forward.scope)):
            return stages
    return []


def run_hooks(m: Machine, module: Value, arguments: Arguments, output: Value, start: Site) -> Value:
    """The output, as its own hooks leave it. It also stands for those of layers that were not seen."""
    for hook in m.hooks.get([*module.homes()][-1], ()) if m.hooks else ():
        if hook.layer is module.subject:
            result = _run_hook(m, hook, arguments.positional, output, start.node)
            is_replaced = hook.takes_output and all(constant(each) is ... for each in leaves(result))
            output = result if is_replaced else output
        elif not m.context.depth and hook.ran_at < start.time and module.subject in hook.layer.homes():
            # The layer may be among the frozen ones, though the whole is trained.
            frozen = state(module, FROZEN)
            given = (
                Unknown(start, (output,), Link.MAYBE) if frozen and m.truth(frozen) is not False else output
            )
            # Of all of a module's layers, some take what others give.
            _run_hook(m, hook, [given] if isinstance(hook.layer, Item) else [], given, start.node)
    return output


def _run_hook(m: Machine, hook: ForwardHook, inputs: list[Value], output: Value, node: ast.AST) -> Value:
    function, arguments = hook.function, Arguments()
    if isinstance(function, Partial):
        arguments = function.arguments
        function = function.callee
    if isinstance(function, Instance):
        function = objects.known_attribute(m, function, "__call__", node) or function
    if not (isinstance(function, Function) and functions.can_follow(m, function.scope)):
        return Const(None)
    given = heap.sequence(m, "tuple", inputs, node) if inputs else Unknown(m.here(node))
    values = [*arguments.positional, hook.layer, given, *[output] * hook.takes_output]
    frame = functions.follow(m, function, Arguments(values, arguments.keywords), node, is_hook=True)
    hook.ran_at = m.clock
    return frame.result or Const(None)


def _register_hook(m: Machine, module: Value, name: str, arguments: Arguments, node: ast.AST) -> Value:
    def remove(*_: object) -> Value:
        hooks[:] = [each for each in hooks if each.handle is not handle]
        return Const(None)

    hooks = m.hooks.setdefault([*module.homes()][-1], [])
    handle = objects.with_methods(m, {"remove": Native(remove)}, node)
    m.note(name, node, arguments, handle, module)
    if name.startswith("register_forward") and (function := arguments.get(0, "hook")):
        hooks.append(ForwardHook(module.subject, function, handle, name == "register_forward_hook"))
    return handle


def call_method(m: Machine, module: Value, name: str, arguments: Arguments, node: ast.AST) -> Value | None:
    """The methods that every module has. None for any other."""
    first = arguments.get(0, "mode")
    if isinstance(module, Network):
        name = layers.DICT_METHODS.get(name, name)
    if name in layers.HOOK_METHODS:
        module.take_role(Role.MODULE)
        return _register_hook(m, module, name, arguments, node)
    if name in layers.WEIGHT_METHODS | layers.PART_METHODS:
        module.take_role(Role.MODULE)
        parts = Stream(
            m.here(node), "weights" if name in layers.WEIGHT_METHODS else "modules", (module,), Over.PARTS
        )
        return Stream(m.here(node), "enumerate", (parts,), Over.PARTS) if name.startswith("named_") else parts
    if name == "state_dict" and constant(arguments.keywords.get("keep_vars")) is True:
        weights = m.call_method(module, "named_parameters", Arguments(), node)
        return m.call(External("builtins.dict"), Arguments([weights]), node)
    if name == "get_submodule":
        module.take_role(Role.MODULE)
        return _submodule(m, module, constant(arguments.get(0, "target")), node)
    if name in ("eval", "train") and _takes_a_mode(name, arguments):
        module.take_role(Role.MODULE)
        set_state(m, module, TRAINING, Const(False) if name == "eval" else first or Const(True), node)
    elif name in ("state_dict", "load_state_dict"):
        m.note(name, node, arguments, state(module, PLACE) or module, module)
        return m.plain(node)
    elif name in ("requires_grad_", "freeze"):
        wanted = Const(name != "freeze") if first is None else first
        set_requires_grad(m, module, arguments.keywords.get("requires_grad", wanted), node)
    elif not isinstance(module, Network):
        return None
    elif name in tensors.MOVES:
        place, target = tensors.destination(name, arguments)
        if place is None:
            m.trace.mutations.append((m.here(node), module))
        else:
            m.trace.moves.append(Move(m.here(node), module, module, place, target))
            marker = m.plain(node)
            marker.place = place
            set_state(m, module, PLACE, marker, node)
    elif name in ("register_buffer", "register_parameter", "add_module", "register_module"):
        _register(m, module, arguments, node)
    elif name == "apply" and _may_freeze(arguments.get(0, "fn")):
        set_state(m, module, FROZEN, m.plain(node), node)
    elif name == "apply" and isinstance(first, Function) and first.scope.uses.called & layers.HOOK_METHODS:
        parts = Stream(m.here(node), "modules", (module,), Over.PARTS)
        m.call(first, Arguments([m.item_of(parts, node)]), node)
    elif name not in layers.QUIET_METHODS:
        return None
    return module


def _submodule(m: Machine, module: Value, path: object, node: ast.AST) -> Value:
    for name in path.split(".") if isinstance(path, str) else [path]:
        numbered = {str(position): each for position, each in enumerate(layers_in(module))}
        if isinstance(module, Network):
            m.finish_construction(module)
        module = numbered.get(str(name)) or heap.member(m, module, name, node, may_change=False)
        module.take_role(Role.MODULE)
    return module


def _may_freeze(function: Value | None) -> bool:
    uses = function.scope.uses if isinstance(function, Function) else None
    return uses is not None and ("requires_grad_" in uses.called or "requires_grad" in uses.stored_attributes)


def _takes_a_mode(name: str, arguments: Arguments) -> bool:
    """A trainer's `train(loader, epochs)` is something else."""
    given = arguments.values()
    return not given or (
        name == "train" and len(given) == 1 and not given[0].is_object and not given[0].roles
    )


def _register(m: Machine, module: Network, arguments: Arguments, node: ast.AST) -> None:
    name, value = constant(arguments.get(0, "name")), arguments.get(1, "tensor")
    if isinstance(name, str) and value:
        objects.set_attribute(m, module, name, value, node)
        module.cells[name].is_buffer = not value.is_object


def set_requires_grad(m: Machine, value: Value, wanted: Value, node: ast.AST) -> None:
    truth = m.truth(wanted)
    frozen = m.plain(node) if truth is None else Const(not truth)
    weights = [each for each in reachable([value], _options) if _is_from(each, "weights")]
    for weight in weights:
        module = weight.parents[0].parents[0]
        is_partial = not _takes_all(m, weight, node)
        while _is_from(module, "modules") and _takes_all(m, module, node):
            module = module.parents[0].parents[0]
        set_state(m, module, FROZEN, m.plain(node) if is_partial else frozen, node)
    if weights:
        return
    if _is_from(value, "modules"):
        whole = value.parents[0].parents[0]
        set_state(m, whole, FROZEN, frozen if _takes_all(m, value, node) else m.plain(node), node)
    if isinstance(table := value.subject.home, Network) and table.layer in layers.TABLES:
        # It has no other weight.
        set_state(m, table, FROZEN, frozen, node)
    if isinstance(value, Network) or truth is not True or value.has_role(Role.MODULE):
        set_state(m, value, FROZEN, frozen, node)
        if truth is False and value.has_role(Role.LEAF):
            value.subject.roles -= {Role.LEAF}
            value.take_role(Role.FORMER_LEAF)
    else:
        value.take_role(Role.LEAF)


def _options(value: Value) -> tuple[Value, ...]:
    return value.parents if isinstance(value, Choice | Alias) else (value.subject,)


def _is_from(value: Value, kind: StreamKind) -> bool:
    """It stands for each of a module's weights, or each of its parts."""
    return isinstance(value, Item) and isinstance(value.parents[0], Stream) and value.parents[0].kind == kind


def _takes_all(m: Machine, item: Value, node: ast.AST) -> bool:
    """No condition lies between the loop that gives the item and here."""
    assert isinstance(item, Item)
    return item.loop is None or not m.here(node).conditions(item.loop)


def inherit_freezing(m: Machine, network: Value, sources: list[Value], node: ast.AST) -> None:
    """A module that is made of frozen ones is frozen."""
    states = [state(each, FROZEN) for each in sources if getattr(each, "has_weights", True)]
    if states and all(states):
        set_state(m, network, FROZEN, m.join(list(filter(None, states)), node), node)
