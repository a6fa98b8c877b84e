"""Sends each node, call and attribute to the code for its kind."""

from __future__ import annotations

import ast
from collections.abc import Callable

from torchmemlint.analysis.interpret import (
    containers,
    decorators,
    expressions,
    functions,
    generators,
    heap,
    higher_order,
    library_objects,
    loops,
    names,
    networks,
    objects,
    opaque,
    operators,
    python_calls,
    statements,
    tensors,
    torch_calls,
)
from torchmemlint.analysis.interpret.machine import Machine, Wrapping
from torchmemlint.analysis.values.base import Loop, Role, Value
from torchmemlint.analysis.values.data import (
    Arguments,
    Const,
    Member,
    Plain,
    Unknown,
    constant,
    objects_among,
)
from torchmemlint.analysis.values.objects import (
    Class,
    Container,
    External,
    Function,
    Generator,
    Instance,
    Namespace,
    Native,
    Network,
    Optimizer,
    Partial,
    RecordType,
    Stream,
    Super,
    Switch,
)
from torchmemlint.knowledge import conventions, libraries, python
from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.knowledge.torch_operations import Effect
from torchmemlint.project.work import meter, spend

# Of a choice among more objects than this, the rest are treated as unknown.
_MOST_RECEIVERS = 4


class Interpreter(Machine):
    def evaluate(self, node: ast.expr) -> Value:
        meter.done += 1
        if type(node) is ast.Name:
            value = names.load(self, node.id, node)
        else:
            evaluator = expressions.EVALUATORS.get(type(node))
            value = evaluator(self, node) if evaluator else self.plain(node)
        self.context.frame.seen[node] = value
        return value

    def run(self, body: list[ast.stmt]) -> None:
        outer = self.statement
        for statement in body:
            if self.exit is not None:
                break
            spend()
            self.statement = statement
            self.visited.add(statement)
            if runner := statements.RUNNERS.get(type(statement)):
                runner(self, statement)
        self.statement = outer

    def assign(self, target: ast.expr, value: Value) -> None:
        statements.assign(self, target, value)

    def item_of(self, source: Value, node: ast.AST, loop: Loop | None = None) -> Value:
        return loops.item_of(self, source, node, loop)

    def some_item_of(self, source: Value) -> Value:
        return loops.some_item_of(self, source, source.site.node)

    def operate(self, name: str, left: Value, right: Value, node: ast.AST) -> Value:
        return operators.binary(self, name, left, right, node)

    def wrapping(self, function: Function) -> Wrapping:
        return decorators.wrapping(self, function)

    def _for_each(self, choice: Value, action: Callable[[Value], Value], node: ast.AST) -> Value:
        options = objects_among(choice)
        for option in options[_MOST_RECEIVERS:]:
            self.escape(option, node)
            if isinstance(option, Instance | Function):
                self.note_limit(f"only {_MOST_RECEIVERS} of the objects that this can use were followed")
        followed, results = options[:_MOST_RECEIVERS], []
        for option in followed:
            # Only one of them is there in any run, so what they do excludes each other.
            context = self.context.copy()
            context.decided = {**context.decided, **{(choice, each): each is option for each in followed}}
            with self.within(context):
                results.append(action(option))
        return self.join(results, node)

    def attribute(self, owner: Value, name: str, node: ast.AST) -> Value:
        if not owner.is_object:
            if objects_among(owner):
                return self._for_each(owner, lambda leaf: self.attribute(leaf, name, node), node)
            return self.plain(node) if type(owner) is Const else opaque.attribute(self, owner, name, node)
        if isinstance(owner, External):
            return External(f"{owner.path}.{name}")
        if isinstance(owner, Namespace):
            return names.member_of_namespace(self, owner, name, node)
        if name == "__class__" and isinstance(owner, Container | Instance):
            return self.call(External("builtins.type"), Arguments([owner]), node)
        if known := self._known_attribute(owner, name, node):
            return known
        if isinstance(owner, Container) or (isinstance(owner, RecordType | Class) and name == "_make"):
            method = Native(lambda given, at: self.call_method(owner, name, given.after(1), at))
            return Partial(self.here(node), method, Arguments([owner]))
        return self._unknown_attribute(owner, name, node)

    def _known_attribute(self, owner: Value, name: str, node: ast.AST) -> Value | None:
        if isinstance(owner, Instance):
            known = objects.known_attribute(self, owner, name, node)
            return known or objects.missing_attribute(self, owner, name, node)
        if isinstance(owner, Super):
            return objects.of_super(self, owner, name, node)
        if isinstance(owner, Container) and name in owner.fields:
            return heap.load(self, owner, Const(owner.fields.index(name)), node)
        cls = owner.cls if isinstance(owner, Container) else owner
        if isinstance(cls, Class) and (found := objects.find(self, cls, name, node)):
            return objects.bound(self, found, owner, node)
        return None

    def _unknown_attribute(self, owner: Value, name: str, node: ast.AST) -> Value:
        if name == "__dict__":
            return objects.attributes_of(self, owner, node)
        if isinstance(owner, Network) and name == layers.TABLE_OF_PARTS:
            return owner
        if isinstance(owner, Network) and name == "training":
            return networks.state(owner, networks.TRAINING) or heap.member(self, owner, name, node, False)
        member = heap.member(self, owner, name, node, objects.is_rebound(self, owner, name))
        if isinstance(owner, Network) and owner.layer and name in ("weight", "bias"):
            member.take_role(Role.LEAF)
            member.is_tensor = True
        return member

    def call(self, callee: Value, arguments: Arguments, node: ast.AST) -> Value:
        result: Value | None = None
        if isinstance(callee, External):
            result = self._call_external(callee, arguments, node)
        elif isinstance(callee, Function):
            result = functions.call(self, callee, arguments, node)
            if result is None and callee.receiver:
                return opaque.unknown_method(self, callee.receiver, callee.scope.name, arguments, node)
        elif isinstance(callee, Native):
            result = callee.run(arguments, node)
        elif isinstance(callee, Class):
            result = objects.instantiate(self, callee, arguments, node)
        elif isinstance(callee, Instance):
            if method := callee.cls and objects.known_attribute(self, callee, "__call__", node):
                result = self.call(method, arguments, node)
            elif value := library_objects.call_metric(self, callee, arguments, node):
                result = value
            elif isinstance(callee, Network):
                result = networks.call(self, callee, arguments, node)
        elif isinstance(callee, Member) and callee.key in opaque.BINDABLE:
            result = self.call_method(callee.parents[0], str(callee.key), arguments, node)
        elif isinstance(callee, Partial) and not isinstance(callee, Generator):
            merged = arguments.behind(*callee.arguments.positional)
            merged.keywords = {**callee.arguments.keywords, **arguments.keywords}
            result = self.call(callee.callee, merged, node)
        elif isinstance(callee, Switch) and arguments.positional:
            result = torch_calls.decorate(self, callee, arguments.positional[0], node)
        elif isinstance(callee, RecordType):
            result = objects.named_tuple(self, callee, arguments, node)
        elif objects_among(callee):
            result = self._for_each(callee, lambda leaf: self.call(leaf, arguments, node), node)
        elif block := networks.stand_in_for(self, callee, node):
            result = networks.call(self, block, arguments, node)
        return result or opaque.call(self, callee, arguments, node)

    def _call_external(self, callee: External, arguments: Arguments, node: ast.AST) -> Value:
        path = callee.path
        if known := higher_order.call(self, path, arguments, node):
            return known
        if path.startswith("torch."):
            known = torch_calls.call(self, path, arguments, node)
        else:
            known = (
                python_calls.call(self, path, arguments, node)
                or library_objects.build(self, path, arguments, node)
                or torch_calls.call(self, path, arguments, node)
            )
        if known is not None:
            return known
        owner, _, name = path.rpartition(".")
        if owner and (name in libraries.PASSING_METHODS or name in conventions.REPORTING_METHODS):
            return opaque.call_method(self, Unknown(self.here(node)), name, arguments, node)
        result = opaque.call(self, callee, arguments, node)
        self.note(path, node, arguments, result)
        return result

    def call_method(self, receiver: Value, name: str, arguments: Arguments, node: ast.AST) -> Value:
        if name == "__call__" and not isinstance(receiver, Super | Class | External):
            return self.call(receiver, arguments, node)
        if objects_among(receiver):
            return self._for_each(receiver, lambda leaf: self.call_method(leaf, name, arguments, node), node)
        if not receiver.is_object:
            return opaque.call_method(self, receiver, name, arguments, node)
        if isinstance(receiver, External | Namespace) or name == "__class__":
            return self.call(self.attribute(receiver, name, node), arguments, node)
        if isinstance(receiver, Container) and not self._known_attribute(receiver, name, node):
            return containers.call_method(self, receiver, name, arguments, node)
        if isinstance(receiver, RecordType | Class) and name == "_make" and (row := arguments.get(0)):
            return self.call(receiver, loops.spread(self, row, node), node)
        if isinstance(receiver, Generator) and name == "send" and arguments.positional:
            return generators.send(self, receiver, arguments.positional[0], node)
        if isinstance(receiver, Optimizer) and name in ("step", "zero_grad"):
            return opaque.step(self, receiver, name, arguments, node)
        if isinstance(receiver, Switch) and name in ("__enter__", "__exit__"):
            return torch_calls.turn(self, receiver, name == "__enter__", node)
        if isinstance(receiver, Network) and name == "forward":
            return networks.call(self, receiver, arguments, node)
        if isinstance(receiver, Class) and name == "apply" and not objects.find(self, receiver, name, node):
            return tensors.derive(self, name, Effect.KEEPS, arguments.values(), node)
        if isinstance(receiver, Network) and receiver.construct and _is_inherited(self, receiver, name, node):
            return self._inherited_method(receiver, name, arguments, node)
        method = self._known_attribute(receiver, name, node)
        if method is not None and not (type(method) is Member and method.key == name):
            return self.call(method, arguments, node)
        return self._inherited_method(receiver, name, arguments, node)

    def _inherited_method(self, receiver: Value, name: str, arguments: Arguments, node: ast.AST) -> Value:
        """A method that no class of the project defines."""
        receiver = receiver.parents[0] if isinstance(receiver, Super) else receiver
        if isinstance(receiver, Network):
            if name == "__init__" or (receiver.layer in layers.CONTAINERS and name in ("append", "extend")):
                receiver.parents += tuple(each for each in arguments.values() if type(each) is not Const)
                return Const(None)
            if name == "forward":
                return networks.result_of(self, networks.begin_call(self, receiver, arguments, node), node)
            if (result := networks.call_method(self, receiver, name, arguments, node)) is not None:
                return result
        if name == "start" and (start := higher_order.starter_of(self, receiver, node)):
            return self.call(start, arguments, node)
        if name == "__setattr__":
            return self.call(External("builtins.object.__setattr__"), arguments.behind(receiver), node)
        if isinstance(receiver, Instance) and name == "__init__":
            objects.construct_base(self, receiver, arguments, node)
        if isinstance(receiver, Instance) and receiver.storage and name in python.CONTAINER_METHODS:
            return containers.call_method(self, receiver.storage, name, arguments, node)
        if isinstance(receiver, Stream | Optimizer | Switch) and name not in ("__next__", "next"):
            self.note(f".{name}", node, arguments, receiver, receiver)
            return Plain(self.here(node), tuple(arguments.values()))
        if isinstance(receiver, Stream):
            return self.call(External("builtins.next"), Arguments([receiver]), node)
        if name == "add_state" and isinstance(state := constant(arguments.get(0, "name")), str):
            objects.set_attribute(self, receiver, state, arguments.get(1, "default") or Const(None), node)
            return Const(None)
        return opaque.inherited(self, receiver, name, arguments, node)


def _is_inherited(m: Machine, network: Network, name: str, node: ast.AST) -> bool:
    """Calling it needs no constructor to have run."""
    is_common = name in layers.MODULE_METHODS or name in tensors.MOVES or name in layers.QUIET_METHODS
    is_common = is_common or name in ("state_dict", "load_state_dict")
    return is_common and not (network.cls and objects.find(m, network.cls, name, node))
