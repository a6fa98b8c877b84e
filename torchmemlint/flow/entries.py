"""Entry points: a file's top level, and each function that nothing in the file was seen to call."""

from __future__ import annotations

from collections.abc import Iterator

from torchmemlint.flow import autograd, classes, containers, functions, modules, names, objects, tensors
from torchmemlint.flow.gate import Gate
from torchmemlint.flow.interpreter import Interpreter
from torchmemlint.flow.machine import Arguments, Machine
from torchmemlint.flow.project import Project
from torchmemlint.flow.sites import Context
from torchmemlint.flow.steps import repeat
from torchmemlint.flow.tags import Kind
from torchmemlint.flow.trace import Trace
from torchmemlint.flow.values import CONTAINERS, Value, alternatives
from torchmemlint.knowledge import frameworks
from torchmemlint.knowledge.conventions import GRAD_SWITCHES
from torchmemlint.knowledge.frameworks import Hook
from torchmemlint.syntax import nodes as n
from torchmemlint.syntax.outline import Block


def follow_entries(project: Project, max_layer_bytes: int, use_gate: bool) -> Iterator[Trace]:
    module = project.main
    gate = Gate(module, max_layer_bytes)
    worthwhile = gate.worthwhile
    if use_gate and not worthwhile:
        return
    owners = {block: owner for owner, block in module.routines}
    entered: dict[Block, bool] = {}
    abridged: set[Block] = set()
    if not use_gate or any(block in worthwhile for block in module.script):
        yield _finish(_follow_script(project), entered, abridged)
    for block in gate.callers_first():
        is_covered = _is_covered(block, entered)
        if is_covered and block not in abridged:
            continue
        if not use_gate or (block in worthwhile and not gate.is_repetitive(block)):
            yield _finish(_follow_alone(project, owners[block], block, is_covered), entered, abridged)


def _follow_alone(project: Project, owner: Block | None, block: Block, is_covered: bool) -> Machine:
    m = Interpreter(project)
    if is_covered:
        # Only the branches that its callers skip are wanted, and they have shown its grad mode.
        m.context = m.context._replace(grad=None)
    _follow_routine(m, names.define(m, owner or block), block)
    for cell in m.scope_of(project.main).cells.values():
        if cell.value and cell.value.kind not in (Kind.LIBRARY, Kind.FUNCTION, Kind.CLASS):
            m.escape(cell.value, "outlives")
    return m


def _is_covered(block: Block, entered: dict[Block, bool]) -> bool:
    """A step needs to have been seen in a loop: one call of it shows nothing of what repeating it does."""
    if block not in entered or block.name == "__init__":
        return False
    trains_once = "backward" in block.words and not block.words & {"for", "while"}
    return entered[block] or not (
        trains_once or block.name == "forward" or block.name in frameworks.STEP_NAMES
    )


def _follow_script(project: Project) -> Machine:
    m = Interpreter(project)
    m.runs_script = True
    for block in m.project.main.source.blocks:
        # A top-level `raise` or endless loop still leaves the rest worth reading.
        m.reachable = True
        if block.name:
            m.run([n.at_line(block.header, n.Define(block))])
        elif block.kind == "other" and block not in m.project.main.tables:
            m.run(block.statements)
    return m


def _finish(m: Machine, entered: dict[Block, bool], abridged: set[Block]) -> Trace:
    for engine in m.engines:
        _follow_engine(m, engine)
    followed: set[Block] = set()
    for closure in m.closures:
        if closure.block and closure.block not in followed:
            followed.add(closure.block)
            for block in closure.block.methods.values() if closure.kind is Kind.CLASS else [closure.block]:
                if not _is_covered(block, m.entered):
                    with m.within(Context(closure.site.frame, grad=closure.site.context.grad)):
                        _follow_routine(m, closure, block)
    for block, in_loop in m.entered.items():
        entered[block] = entered.get(block, False) or in_loop
    abridged |= m.abridged
    m.trace.entered = frozenset(m.entered)
    return m.trace


def _follow_engine(m: Machine, engine: Value) -> None:
    process = engine.wrapped
    code = functions.definition(m, process) if process and process.kind is Kind.FUNCTION else None
    if process is None or code is None:
        return

    def step() -> None:
        output = m.call(process, Arguments([engine, m.unknown("batch")]))
        m.write(objects.field(objects.attribute(m, engine, "state").identity, "output"), output)
        for event, handler in engine.hooks:
            if event == frameworks.IGNITE_ITERATION_EVENT:
                functions.follow(m, handler, Arguments([engine]), is_hook=True)

    m.reachable = True
    with m.within(Context(engine.site.frame)):
        m.node = m.statement = code
        repeat(m, code, Hook(), step)


def _follow_routine(m: Machine, defined: Value, block: Block) -> None:
    """Follow a function, or a method of the class `defined`, for any arguments."""
    m.reachable = True
    function, hook, instance = defined, None, None
    if defined.kind is Kind.CLASS:
        if block.name == "__init__":
            objects.instantiate(m, defined, Arguments(spread=[m.unknown()]))
            return
        method = classes.find_method(m, defined, block.name)
        if method is None or method.block is not block:
            return
        hook = frameworks.find_hook(classes.library_bases(m, defined), block.name)
        if hook is None and block.name == "forward" and classes.is_module_class(m, defined):
            hook = frameworks.FORWARD
        instance = objects.arbitrary_instance(m, defined)
        function = classes.bind(method, instance)
        if "cache" in block.decorator_code:
            modules.finish_building(m, instance)
    code = functions.definition(m, function)
    if code is None:
        return
    m.trains = "backward" in block.words
    grad = hook.grad if hook else None if _may_run_without_grad(m, defined, block) else m.context.grad
    with m.within(m.context._replace(grad=grad)):
        m.node = m.statement = code
        repeat(m, code, hook, lambda: _step(m, function, code, hook))
        if instance:
            m.escape(instance, "outlives")


def _may_run_without_grad(m: Machine, defined: Value, block: Block) -> bool:
    """Something that names it, in this file or in a base class, turns gradients off."""
    module = m.project.main
    if "backward" in block.words:
        return False
    others = list(module.mentions.get(block.name, []))
    if defined.kind is Kind.CLASS:
        ancestors = classes.class_blocks(m, defined)[1:]
        others += [
            method for base in ancestors for method in base.methods.values() if block.name in method.code
        ]
    return module.switches_grad_globally or any(
        other is not block
        and other.name != block.name
        and other.words & GRAD_SWITCHES
        and not _contains(other, block)
        for other in others[:200]
    )


def _contains(outer: Block, inner: Block) -> bool:
    return outer.source is inner.source and outer.first <= inner.first < outer.stop


def _step(m: Machine, function: Value, code: n.Function, hook: Hook | None) -> None:
    others = m.unknown()
    given: list[Value] = []
    is_autograd_forward = hook is not None and not hook.grad and code.name == "forward"
    if is_autograd_forward and not function.bound:
        given = [m.unknown("ctx")]
    elif hook and hook.live_argument is not None and len(code.params) > 1 and not code.params[1].star:
        given = [m.unknown(code.params[1].name)]
        tensors.record_graph(given[0])
        given[0].assumed = f"the input `{code.params[1].name}` is taken to carry a graph, as in training"
    result = functions.follow(
        m, function, Arguments(given, spread=[others]), is_forward=hook is frameworks.FORWARD
    )
    if is_autograd_forward and given:
        m.watch("function output", result, Arguments(), given[0])
    if hook and hook.returns_loss:
        _backpropagate(m, result)
    m.escape(containers.bundle(m, result), "return")
    m.escape(others, "outlives")


def _backpropagate(m: Machine, result: Value) -> None:
    options = alternatives(result)
    for loss in options if any(option.kind in CONTAINERS for option in options) else [result]:
        if loss.kind in CONTAINERS:
            loss = containers.item(m, loss, "loss" if loss.kind is Kind.DICT else 0)
        if loss.kind is not Kind.PLAIN:
            autograd.backward(m, loss)
