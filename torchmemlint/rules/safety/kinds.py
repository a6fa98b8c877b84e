"""What a value surely is, going by all its origins: a number, a tensor, plain data or a plain network."""

from __future__ import annotations

import ast
from collections.abc import Callable

from torchmemlint.project.work import walk
from torchmemlint.rules.safety import lists
from torchmemlint.rules.safety.origins import Item, Origin, Origins, Path, claim, has_star, method_of

_ARITHMETIC = ast.Add | ast.Sub | ast.Mult | ast.Div | ast.Pow
_ORDERINGS = ast.Lt | ast.LtE | ast.Gt | ast.GtE | ast.Eq | ast.NotEq
_OPERATIONS = (
    lists.SCALARS | lists.NEW | lists.EXTREMES | lists.SHARING | lists.FACTORIES | {".tolist()", "print"}
)


class Kinds(Origins):
    # What may be done with a network, and with each of its parts.
    network_uses = lists.SAME_LAYERS

    def operation(self, node: ast.AST) -> str:
        """Its name on the lists. A method is what it seems only if its receiver is."""
        match node:
            case ast.BinOp(op=ast.MatMult()):
                return "@"
            case ast.BinOp() | ast.AugAssign() if isinstance(node.op, _ARITHMETIC):
                return "+"
            case ast.UnaryOp(op=ast.USub()):
                return "+"
            case ast.UnaryOp(op=ast.Not()):
                return "bool"
            case ast.Compare(ops=[ast.Is() | ast.IsNot()], comparators=[ast.Constant(value=None)]):
                return "is-None"
            case ast.Compare(ops=[comparison]) if isinstance(comparison, _ORDERINGS):
                return "<"
            case ast.Subscript():
                return "[]"
            case ast.Attribute():
                return self.sight.qualified(node) or f".{node.attr}"
            case ast.Call():
                return self._called(node)
        return ""

    def _called(self, call: ast.Call) -> str:
        name = self.sight.qualified(call.func)
        if not name and isinstance(call.func, ast.Attribute):
            name = f".{call.func.attr}()"
        if name not in _OPERATIONS:
            return name
        if has_star(call.args) or any(each.arg not in lists.KEYWORDS for each in call.keywords):
            return ""
        # It shares the memory of a tensor or an array that it is given.
        if name == "torch.Tensor" and not all(
            isinstance(each, ast.List | ast.Constant) for each in call.args
        ):
            return ""
        # Their second argument can make them work in place, or start a graph.
        takes_one = name in ("torch.nn.functional.relu", "torch.autograd.Variable")
        return "" if takes_one and len(call.args) > 1 else name

    def operands(self, node: ast.AST) -> list[ast.expr] | None:
        """None unless it is a listed operation. The first operand is the one that it acts on."""
        match node:
            case ast.Constant():
                return []
            case ast.Attribute() if self.operation(node) in lists.DTYPES:
                return []
            case ast.Tuple() | ast.Slice() | ast.BoolOp() | ast.IfExp() | ast.JoinedStr():
                return _children(node)
            case ast.List() | ast.FormattedValue() | ast.BinOp(op=ast.Mod() | ast.FloorDiv()):
                return _children(node)
        if self.operation(node) not in _OPERATIONS:
            return None
        if not isinstance(node, ast.Call):
            return _children(node)
        is_method = isinstance(node.func, ast.Attribute) and not self.sight.qualified(node.func)
        return [*(_children(node.func) if is_method else ()), *given_to(node)]

    def is_plain(self, node: ast.AST, is_known: Callable[[ast.expr], bool]) -> bool:
        """It runs only listed operations and plain networks, on variables and attributes that are known."""
        operands = self.operands(node)
        if operands is None and isinstance(node, ast.Name | ast.Attribute):
            return is_known(node)
        if operands is None and isinstance(node, ast.Call) and self.is_network(node.func, ()):
            operands = given_to(node) if _is_lookup(node.func) else None
        return operands is not None and all(self.is_plain(each, is_known) for each in operands)

    @claim
    def is_scalar(self, node: ast.AST) -> bool:
        """A number, a string, a shape or a device: nothing can change it, and it has no graph."""
        return all(map(self._is_scalar, self.origins(node)))

    def _is_scalar(self, origin: Origin) -> bool:
        node, operation = origin.node, self.operation(origin.node)
        if isinstance(node, ast.Constant | ast.JoinedStr):
            return True
        if operation in lists.SCALARS and operation.startswith("."):
            return all(self.is_data(each, True) for each in self.operands(node) or ())
        if operation in lists.SCALARS | lists.DTYPES | {"range", "torch.device"}:
            return True
        if operation == "enumerate":
            return origin.path == (Item.EACH, 0)
        is_arithmetic = isinstance(node, ast.BinOp | ast.AugAssign | ast.UnaryOp | ast.Compare)
        return is_arithmetic and all(map(self.is_scalar, _children(node)))

    @claim
    def is_tensor(self, node: ast.AST) -> bool:
        return all(map(self._is_tensor, self.origins(node)))

    def _is_tensor(self, origin: Origin) -> bool:
        node, operation = origin.node, self.operation(origin.node)
        if loaded := self._loaded(origin):
            is_column = len(origin.path) > 1
            return is_column and all(
                self.operation(each.node) == lists.DATASET for each in self.origins(loaded)
            )
        operands = self.operands(node)
        if operands is None:
            return isinstance(node, ast.Call) and self.gives_new_tensor(node.func, ())
        if operation == "+":
            return any(map(self.is_tensor, operands))
        if operation in lists.NEW | lists.SHARING | lists.FACTORIES:
            return operation.startswith("torch.") or (bool(operands) and self.is_tensor(operands[0]))
        return False

    @claim
    def is_only_read(self, node: ast.AST) -> bool:
        """It is a number, or a tensor that nothing changes in place, under any name or through any view."""
        return all(self._is_scalar(each) or self._is_only_read(each) for each in self.origins(node))

    def _is_only_read(self, origin: Origin) -> bool:
        node = origin.node
        if self._loaded(origin):
            return self.is_harmless(node, lists.ONLY_READ, (Item.ANY,))
        if self.operation(node) in lists.SHARING:
            return any(map(self.is_only_read, (self.operands(node) or [])[:1]))
        if isinstance(node, ast.AugAssign):
            return False
        return self._is_tensor(origin) and self.is_harmless(node, lists.ONLY_READ, ())

    @claim
    def is_data(self, node: ast.AST, may_have_graph: bool) -> bool:
        """Tensors and scalars, perhaps in containers. Using it runs none of the project's code."""
        return all(
            self._is_scalar(each) or self._is_data(each, may_have_graph) for each in self.origins(node)
        )

    def _is_data(self, origin: Origin, may_have_graph: bool) -> bool:
        node, operation = origin.node, self.operation(origin.node)
        if loaded := self._loaded(origin):
            return may_have_graph or (self.is_data(loaded, False) and self._is_only_read(origin))
        if operation in lists.FACTORIES:
            return may_have_graph or self._is_only_read(origin)
        operands = self.operands(node)
        match node:
            case ast.List() | ast.ListComp() if not self.is_harmless(node, lists.SAME_ITEMS, ()):
                return False
            case ast.ListComp():
                operands = [node.elt]
            case ast.Call() if operation == lists.DATASET:
                operands = node.args
            case ast.Call() if operands is None and may_have_graph and self.is_network(node.func, ()):
                operands = given_to(node)
        if operands is None or not all(self.is_data(each, may_have_graph) for each in operands):
            return False
        # An operation in place could give a new tensor a graph.
        is_new = operation in lists.NEW | lists.EXTREMES
        return may_have_graph or not is_new or self.is_harmless(node, lists.ONLY_READ, ())

    def _loaded(self, origin: Origin) -> ast.expr | None:
        """The data set, if the value is a batch that torch has collated, or a part of one."""
        node = origin.node
        if isinstance(node, ast.Call) and origin.path[:1] == (Item.EACH,) and self.collates(node):
            return node.args[0]
        return None

    def collates(self, call: ast.Call) -> bool:
        if self.operation(call) != lists.LOADER or len(call.args) not in (1, 2) or has_star(call.args):
            return False
        sizes = [*call.args[1:], *(each.value for each in call.keywords if each.arg == "batch_size")]
        # With a size of None, it hands on the data set's own tensors.
        is_batched = all(self._is_number(each) for size in sizes for each in self.origins(size))
        return is_batched and all(each.arg in lists.LOADER_KEYWORDS for each in call.keywords)

    def _is_number(self, origin: Origin) -> bool:
        match origin.node:
            case ast.Constant(value=int()) | ast.BinOp():
                return True
        return self.operation(origin.node) in ("int", "len")

    def is_weight(self, node: ast.AST) -> bool:
        return all(self.operation(each.node) == "torch.nn.Parameter" for each in self.origins(node))

    def is_device(self, node: ast.AST) -> bool:
        for made, _ in self.origins(node):
            is_text = isinstance(made, ast.Constant) and isinstance(made.value, str)
            if not is_text and self.operation(made) != "torch.device":
                return False
        return isinstance(node, ast.Name | ast.Constant)

    @claim
    def is_network(self, node: ast.AST, path: Path) -> bool:
        """A module that only computes: it keeps nothing, has no hook, and writes to none of its inputs."""
        return all(self._is_network(each.node) for each in self.built(node, path))

    @claim
    def _is_network(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return False
        layer, cls = self.operation(node), self.class_of(node)
        if cls and cls.bases:
            forward = method_of(cls, "forward")
            is_plain = forward is not None and self._only_computes(forward)
        elif layer == lists.SEQUENTIAL:
            is_plain = all(self.is_network(*_unstarred(each)) for each in node.args)
        elif layer in lists.MOST_ARGUMENTS:
            is_plain = len(node.args) <= lists.MOST_ARGUMENTS[layer] and not has_star(node.args)
            is_plain &= all(each.arg in lists.LAYER_KEYWORDS for each in node.keywords)
        else:
            is_plain = layer in lists.LAYERS
        return is_plain and self.is_harmless(node, self.network_uses, ())

    def _only_computes(self, forward: ast.FunctionDef) -> bool:
        def is_known(node: ast.expr) -> bool:
            variable = self.sight.variable(node)
            if variable and variable.scope is forward:
                return variable.name != forward.args.args[0].arg
            return self.is_weight(node) or self.is_data(node, False)

        if (
            not all(isinstance(each, ast.Constant) for each in forward.args.defaults)
            or forward.args.kwonlyargs
        ):
            return False
        for statement in forward.body:
            match statement:
                case ast.Assign(targets=[ast.Name()], value=value) | ast.Return(value=ast.expr() as value):
                    if not self.is_plain(value, is_known):
                        return False
                case ast.Expr(value=ast.Constant()):
                    pass
                case _:
                    return False
        # What it printed would show whether there is a graph.
        return not any(self.operation(each) == "print" for each in walk(forward))

    @claim
    def gives_new_tensor(self, network: ast.AST, path: Path) -> bool:
        return self.is_network(network, path) and all(map(self._gives_new_tensor, self.built(network, path)))

    def _gives_new_tensor(self, origin: Origin) -> bool:
        node, path = origin
        if not isinstance(node, ast.Call):
            # The proof has run out of steps.
            return False
        if (cls := self.class_of(node)) and (forward := method_of(cls, "forward")):
            results = [
                each for result in self.returns_of(forward) for each in self.origins(result.value or result)
            ]
            return bool(results) and all(map(self._is_new_tensor, results))
        if self.operation(node) == lists.SEQUENTIAL:
            layers = node.args if path else node.args[-1:]
            return bool(layers) and len(path) < 2 and all(self.gives_new_tensor(each, ()) for each in layers)
        return self.operation(node) not in lists.SHARING_LAYERS

    def _is_new_tensor(self, origin: Origin) -> bool:
        return self.operation(origin.node) not in lists.SHARING and self._is_tensor(origin)


def given_to(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(each.value for each in call.keywords)]


def _children(node: ast.AST) -> list[ast.expr]:
    return [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr)]


def _is_lookup(node: ast.expr) -> bool:
    """As `model`, `self.head` or `model[0]`."""
    match node:
        case ast.Attribute(value=owner) | ast.Subscript(value=owner, slice=ast.Constant()):
            return _is_lookup(owner)
    return isinstance(node, ast.Name)


def _unstarred(node: ast.expr) -> Origin:
    return Origin(node.value, (Item.EACH,)) if isinstance(node, ast.Starred) else Origin(node)
