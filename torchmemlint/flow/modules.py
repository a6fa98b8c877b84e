"""Building and calling torch.nn modules."""

from __future__ import annotations

from torchmemlint.flow import budget, classes, containers, functions, hooks, tensors
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.opaque import is_frozen
from torchmemlint.flow.sites import enclosing_loops
from torchmemlint.flow.tags import Kind, Link, Op
from torchmemlint.flow.trace import Forward
from torchmemlint.flow.values import CONTAINERS, Cell, Value, alternatives, owners
from torchmemlint.knowledge import frameworks, layers
from torchmemlint.knowledge.conventions import GRAD_SWITCHES

# How many modules deep `forward` is followed, in the checked file and in others.
_MAX_FORWARDS = 3
_MAX_FOREIGN_FORWARDS = 2


def new_module(m: Machine, type_name: str = "", has_weights: bool | None = None) -> Value:
    module = m.make(Kind.MODULE)
    module.type_name, module.has_weights = type_name, has_weights
    return module


def build_layer(m: Machine, name: str, arguments: Arguments) -> Value:
    """A class of torch.nn."""
    if name in layers.CONTAINERS:
        return _build_container(m, name, arguments)
    is_plain_norm = any(
        arguments.keywords[key].const is not True for key in arguments.keywords if key.endswith("affine")
    )
    layer = new_module(m, f"nn.{name}", name in layers.WEIGHTED and not is_plain_norm)
    layer.place = tensors.place_named_by(arguments.keywords.get("device")) or m.context.default_place
    return m.watch("build", layer, arguments)


def _build_container(m: Machine, name: str, arguments: Arguments) -> Value:
    module = new_module(m, f"nn.{name}")
    module.over = "parts"
    given = arguments.all()
    children = containers.new_list(m, arguments.positional)
    if name != "Sequential" or arguments.spread or (len(given) == 1 and given[0].kind in CONTAINERS):
        children = containers.list_of(m, None)
        for value in given:
            for child in containers.members(m, value) if value.kind in CONTAINERS else [value]:
                containers.add(m, children, child)
    module.items, module.rest, module.is_exact = children.items, children.rest, children.is_exact
    for child in containers.members(m, module):
        adopt(module, child)
    return module


def adopt(holder: Value, value: Value, name: str = "") -> None:
    """`value` becomes a part of the module or object `holder`. If it is unknown, it goes by that `name`."""
    if value.kind is Kind.UNKNOWN and not value.name:
        value.name = name
    for part in alternatives(value):
        if part.kind in (Kind.MODULE, Kind.UNKNOWN) or part.is_leaf:
            if part.owner is None and part is not holder and holder.kind is Kind.MODULE:
                part.owner = holder
            holder.is_partly_frozen |= bool(part.frozen_at) or part.is_partly_frozen


def finish_building(m: Machine, module: Value) -> None:
    arguments = m.unbuilt.pop(module, None)
    if arguments and budget.is_read_piecemeal(m, module, arguments):
        module.has_weights = True
    elif arguments and module.cls and (constructor := classes.find_method(m, module.cls, "__init__")):
        with m.earlier(m.scope_of(m.project.main), module.born):
            functions.follow(m, classes.bind(constructor, module), arguments)


def parts_of(module: Value, limit: int = 400) -> list[Value]:
    """The module and all that it is known to hold."""
    found = {module.identity: None}
    pending = [module.identity]
    while pending and len(found) < limit:
        holder = pending.pop()
        cells = [*(holder.fields or {}).values(), *(holder.items or {}).values()]
        for held in [*(cell.value for cell in cells), holder.rest]:
            for part in alternatives(held, 64) if held else ():
                if part not in found and (
                    part.kind in (Kind.MODULE, Kind.UNKNOWN, *CONTAINERS) or part.is_leaf
                ):
                    found[part] = None
                    pending.append(part)
    return list(found)


def may_have_weights(module: Value) -> bool:
    if module.has_weights is not None:
        return module.has_weights
    if module.cls is None and not module.type_name.startswith("nn."):
        return True
    parts = parts_of(module)[1:]
    return (module.cls is not None and module.fields is None) or any(
        part.is_leaf
        or part.has_weights
        or part.op is Op.CALL
        or (part.kind is Kind.MODULE and (not part.title or (part.cls and not part.fields)))
        for part in parts
    )


def set_mode(m: Machine, module: Value, training: Value) -> None:
    for target in {module.identity: None, **dict.fromkeys(alternatives(module))}:
        if target.mode is None:
            target.mode = Cell("training")
            target.mode.value = m.constant()
        m.write(target.mode, training)


def mode_of(m: Machine, module: Value) -> Value:
    """`module.training`, as the latest call of `train()` or `eval()` on it or on a holder has left it."""
    modes = [holder.mode for holder in owners(module) if holder.mode and holder.mode.value]
    latest = max(modes, key=lambda cell: cell.written, default=None)
    return latest.value if latest and latest.value else m.training


def call_module(m: Machine, callee: Value, arguments: Arguments) -> Value:
    module = callee.identity
    options = [option for option in alternatives(module) if not option.is_none]
    if len(options) == 1:
        module = options[0]
    first_made, site, is_outermost = len(m.trace.values), m.here(), not m.frame.in_forward
    forward = classes.find_method(m, module.cls, "forward") if module.cls else None
    if forward and _is_worth_following(m, classes.bind(forward, module), arguments):
        result = _follow_forward(m, module, forward, arguments)
    else:
        result = _output(m, module, arguments, forward)
    if is_outermost:
        in_eval = mode_of(m, callee).const is False
        m.trace.forwards.append(Forward(site, module, arguments.all(), in_eval, m.trace.values[first_made:]))
    hooks.run_hooks(m, module, arguments, result)
    return result


def _is_worth_following(m: Machine, forward: Value, arguments: Arguments) -> bool:
    is_own = forward.scope is not None and forward.scope.module is m.project.main
    depth = sum(function.name == "forward" for function in m.stack)
    # A module that is its own entry point needs only its children's results; they are entry points too.
    depth += any(loop.hook is frameworks.FORWARD for loop in enclosing_loops(m.context))
    return depth < (_MAX_FORWARDS if is_own else _MAX_FOREIGN_FORWARDS) and budget.allows(
        m, forward, arguments
    )


def _follow_forward(m: Machine, module: Value, forward: Value, arguments: Arguments) -> Value:
    finish_building(m, module)
    start, veils = m.clock, m.veils
    result = functions.follow(m, forward, arguments, is_forward=True)
    main = result
    if result.identity.kind is Kind.LIST and (parts := containers.exact_members(m, result)):
        main = parts[0]
    # What passed through layers that could not be resolved has a graph, as any module's output does.
    is_obscure = main.doubt > start and not (main.source and main.source.born > start)
    if is_obscure and m.veils == veils and m.context.grad and _is_trainable(m, module):
        if main is result:
            result = main = m.make(
                result.kind, Op.FORWARD if result.kind is Kind.UNKNOWN else Op.VIEW, [result]
            )
        tensors.record_graph(main, module)
        main.is_wide = True
    return result


def _is_trainable(m: Machine, module: Value) -> bool:
    options = alternatives(module)
    if is_frozen(module) or any(option.is_partly_frozen for option in options):
        return False
    if m.froze_something and not module.type_name.startswith("nn."):
        return False
    return all(may_have_weights(option) for option in options if not option.is_none)


def _output(m: Machine, module: Value, arguments: Arguments, forward: Value | None) -> Value:
    """The output of a module that is not followed into."""
    is_loss = module.has_weights is False and module.type_name.endswith("Loss")
    is_layer = module.type_name.startswith("nn.") and (module.items is None or is_plain_stack(module))
    result = tensors.compute(m, Op.LOSS if is_loss else Op.FORWARD, arguments.all(), Kind.TENSOR)
    result.kind = Kind.TENSOR if is_layer else Kind.UNKNOWN
    result.called = module.title
    if is_loss and not is_layer:
        result.assumed = module.assumed
    if forward and forward.block and forward.block.words & {*GRAD_SWITCHES, "detach"}:
        m.veils += 1
        return m.make(Kind.UNKNOWN, Op.CALL, [result], Link.OPAQUE)
    if m.context.grad and _is_trainable(m, module):
        tensors.record_graph(result, module)
        result.assumed = module.assumed
    elif m.context.grad and may_have_weights(module):
        m.veils += 1
        result.doubt = result.born
    if not is_loss:
        result.is_wide |= may_have_weights(module)
        result.place = result.place or module.place if module.place == "device" else result.place
        shape = arguments.positional[0].shape if arguments.positional else None
        if shape and module.type_name == "nn.Linear":
            result.shape = (*shape[:-1], None)
    return result


def is_plain_stack(module: Value) -> bool:
    """Made only of torch's own layers, each of which returns one tensor."""
    return all(
        part.type_name.startswith("nn.") and part.type_name[3:] not in layers.RETURN_TUPLES
        for part in parts_of(module)
        if part.kind is not Kind.TENSOR
    )
