"""Follows a value through names, containers and this file's functions, and holds each use to a list."""

from __future__ import annotations

import ast
import re
from functools import cached_property
from string import Formatter

from torchmemlint.rules.safety import lists
from torchmemlint.rules.safety.kinds import Kinds, given_to
from torchmemlint.rules.safety.lists import Harmless
from torchmemlint.rules.safety.origins import (
    DEEPEST,
    Field,
    Item,
    Origin,
    Path,
    arguments_of,
    claim,
    has_star,
    key_of,
    method_of,
)
from torchmemlint.rules.safety.sight import Variable

_NUMBER_FORMAT = re.compile(r"[-+ <>\d,.]*[efg%]")
_ONLY_NUMBER_FIELDS = re.compile(r"(?:[^%]|%%|%[-+ \d.]*[defg])*")


class Uses(Kinds):
    # The call that a fix edits or moves.
    edited: ast.Call | None = None

    @claim
    def is_harmless(self, node: ast.AST, uses: Harmless, path: Path, /) -> bool:
        if len(path) > DEEPEST or not isinstance(node, ast.expr):
            return False
        if cls := self.class_of(node):
            selves = (each.args.args[0] for each in cls.body if isinstance(each, ast.FunctionDef))
            if not all(self.is_harmless_in(each, uses, path) for each in selves):
                return False
        carried = self._carried(node, uses, path)
        if carried is not None:
            return carried
        if path and isinstance(path[0], Field):
            return self._of_object(node, uses, path)
        return self._of_container(node, uses, path) if path else self._of_value(node, uses)

    def _carried(self, node: ast.AST, uses: Harmless, path: Path) -> bool | None:
        """For syntax that hands any value on as it is. None for the rest."""
        parent = self.sight.parents[node]
        match parent:
            case ast.Expr():
                # A notebook shows the value.
                is_shown = self.sight.module.path.endswith(".ipynb")
                return not (is_shown and self.sight.scope_of(node) is self.sight.module.tree)
            case ast.Assign() if node is parent.value:
                return all(self.is_harmless_in(each, uses, path) for each in parent.targets)
            case ast.AnnAssign() if node is parent.value:
                return self.is_harmless_in(parent.target, uses, path)
            case ast.IfExp() if node is not parent.test:
                return self.is_harmless(parent, uses, path)
            case ast.Tuple() if isinstance(node, ast.expr) and not has_star(parent.elts):
                return self.is_harmless(parent, uses, (parent.elts.index(node), *path))
            case ast.List() | ast.ListComp() | ast.GeneratorExp():
                return self.is_harmless(parent, uses, (Item.ANY, *path))
            case ast.Dict() if node in parent.values and (key := parent.keys[parent.values.index(node)]):
                return self.is_harmless(parent, uses, (key_of(key), *path))
            case ast.Return():
                calls = self.calls_of(self.sight.scope_of(parent))
                return bool(calls) and all(self.is_harmless(each, uses, path) for each in calls)
        call = self._call_given(node)
        return self._handed_over(node, call, uses, path) if call else None

    def _handed_over(self, node: ast.AST, call: ast.Call, uses: Harmless, path: Path) -> bool | None:
        bound, functions = 0, [self.function(call.func)]
        match call.func:
            case ast.Attribute(value=receiver, attr="append") if not self.classes_of(receiver):
                return self._kept(receiver, uses, (Item.ANY, *path))
            case ast.Attribute(value=receiver, attr=name) if name not in self.sight.stored_attributes:
                bound, functions = 1, [method_of(each, name) for each in self.classes_of(receiver)]
        if not functions or None in functions:
            return None
        for function in filter(None, functions):
            given = arguments_of(call, function, bound) or {}
            parameters = [each for each in given if given[each] is node]
            if not parameters or not self.is_harmless_in(parameters[0], uses, path):
                return False
        return True

    @claim
    def is_harmless_in(self, target: ast.AST, uses: Harmless, path: Path, /) -> bool:
        """The same, for a value that is assigned to `target`."""
        match target:
            case ast.Name() | ast.arg():
                variable = self.sight.variable(target)
                return variable is not None and all(
                    self.is_harmless(each, uses, path) for each in variable.reads
                )
            case ast.Tuple() | ast.List() if not path:
                if "for" in uses.passes:
                    return all(self.is_harmless_in(each, uses, ()) for each in target.elts)
                return "for" in uses.ends
            case ast.Tuple() | ast.List() if not has_star(target.elts) and not isinstance(path[0], Field):
                matching = (each for position, each in enumerate(target.elts) if _may_match(position, path))
                return all(self.is_harmless_in(each, uses, path[1:]) for each in matching)
            case ast.Subscript() if not isinstance(target.slice, ast.Slice) and self._is_built_in(
                target.value
            ):
                return self._kept(target.value, uses, (Item.ANY, *path))
            case ast.Subscript() if not path and self.is_tensor(target.value):
                return self._into_total(target, uses)
            case ast.Attribute() if self.classes_of(target.value):
                owners = (each.node for each in self.built(target.value))
                return all(self.is_harmless(each, uses, (Field(target.attr), *path)) for each in owners)
        return False

    def _is_built_in(self, container: ast.expr) -> bool:
        """It is a list, dict or deque that this file makes."""
        for made, path in self.origins(container):
            is_display = isinstance(made, ast.List | ast.Dict)
            is_empty = isinstance(made, ast.Call) and not made.args
            if path or not (is_display or (is_empty and self.operation(made) in lists.CONTAINERS)):
                return False
        return True

    def _kept(self, container: ast.expr, uses: Harmless, path: Path) -> bool:
        made = (each.node for each in self.origins(container))
        return self._is_built_in(container) and all(self.is_harmless(each, uses, path) for each in made)

    def _of_object(self, node: ast.AST, uses: Harmless, path: Path) -> bool:
        """`classes_of` has held the object's own uses to a list, so only its attribute is left to follow."""
        parent = self.sight.parents[node]
        if not isinstance(parent, ast.Attribute):
            use, _ = self._use(node)
            return use in ("call", "set-up")
        if Field(parent.attr) == path[0]:
            return self._is_overwritten(parent) or self.is_harmless(parent, uses, path[1:])
        use, result = self._use(node)
        if use in lists.MODES | lists.MOVES | {"the move"}:
            is_moved_too = use in lists.MODES or path[1:] or use in uses.passes
            return bool(is_moved_too) and self.is_harmless(result, uses, path)
        return use in ("field", "weight", "set-field", "set-up") or (use in uses.ends and not path[1:])

    def _of_container(self, node: ast.AST, uses: Harmless, path: Path) -> bool:
        parent, rest = self.sight.parents[node], path[1:]
        use, result = self._use(node)
        match use:
            case (
                "len" | "bool" | "is-None" | "[]=" | ".append()" | ".clear()" | ".keys()" | "len of data set"
            ):
                return True
            case "number-format":
                return not rest and use in uses.ends
            case "[]" | "[]+=" if isinstance(parent, ast.Subscript):
                if isinstance(parent.slice, ast.Slice):
                    return self.is_harmless(parent, uses, (Item.ANY, *rest))
                return not _may_match(key_of(parent.slice), path) or self.is_harmless(parent, uses, rest)
            case "for":
                return self.is_harmless_in(result, uses, rest)
            case "list" | ".values()":
                return self.is_harmless(result, uses, (Item.ANY, *rest))
            case "enumerate" | ".items()":
                return self.is_harmless(result, uses, (Item.ANY, 1, *rest))
            case "zip":
                return self.is_harmless(result, uses, (Item.ANY, Item.ANY, *rest))
            case "sum" if not rest and isinstance(result, ast.Call) and given_to(result) == [node]:
                return self._is_listed("+", result, uses)
            case "*" if self.operation(result) == lists.SEQUENTIAL and not rest:
                return self._is_listed(lists.SEQUENTIAL, result, uses)
        if use in lists.PROGRESS_BARS:
            return self.is_harmless(result, uses, path)
        is_whole = use == lists.LOADER or (use in lists.JOINS and not rest)
        return is_whole and self._is_listed(use, result, uses)

    def _of_value(self, node: ast.AST, uses: Harmless) -> bool:
        use, result = self._use(node)
        match use, result:
            case "+= value", ast.AugAssign(target=target):
                return self._into_total(target, uses)
            case (("+=" | "[]=" | "[]+="), _) if "add to a total" in uses.ends:
                return self._is_harmless_total(result, uses)
            case "for", _ if use in uses.passes:
                return self.is_harmless_in(result, uses, ())
            case "network", ast.Call(func=network):
                if "network with new output" in uses.ends and self.gives_new_tensor(network, ()):
                    return True
                return self.is_network(network, ()) and self._is_listed(use, result, uses)
            case "load_state_dict", ast.Call(func=ast.Attribute(value=network)):
                return use in uses.ends and self.is_network(network, ())
            case (("+" | "@" | "<"), _) if self.sight.overloads_operators:
                if not all(self.is_data(each, True) for each in self.operands(result) or ()):
                    return False
        if use in lists.PROGRESS_BARS and "for" in uses.ends | uses.passes:
            return self.is_harmless(result, uses, ())
        return self._is_listed(use, result, uses)

    def _is_listed(self, use: str, result: ast.AST, uses: Harmless) -> bool:
        if use not in uses.ends | uses.passes:
            use = self._more_general(use, result)
        return use in uses.ends or (use in uses.passes and self.is_harmless(result, uses, ()))

    def _more_general(self, use: str, result: ast.AST) -> str:
        if use in ("the move", "the backward pass"):
            return self.operation(result)
        return {"print a mean": "print", "set-up": "set-field"}.get(use, use)

    def _into_total(self, target: ast.expr, uses: Harmless) -> bool:
        """The value's numbers are added or copied into `target`."""
        if "into a total" in uses.ends:
            return self.is_total(target)
        if "into a total" not in uses.passes or not self._is_harmless_total(target, uses):
            return False
        is_slot = isinstance(target, ast.Subscript) and self.is_tensor(target.value)
        return is_slot or self.is_harmless_in(target, uses, ())

    def is_total(self, target: ast.AST) -> bool:
        """It began as a number or as a new tensor, and has only been computed with."""
        return all(map(self._begins_total, self.origins(target, (), lists.SAME_TOTALS)))

    def _begins_total(self, origin: Origin) -> bool:
        node, operation = origin.node, self.operation(origin.node)
        if isinstance(node, ast.Constant) or operation in lists.SCALARS | lists.FACTORIES:
            return True
        if operation == "[]" and isinstance(node, ast.Subscript):
            return self.is_tensor(node.value) and all(
                self.operation(each.node) in lists.FACTORIES for each in self.origins(node.value)
            )
        return operation == "+" and not origin.path and not _has_display(node)

    def _is_harmless_total(self, target: ast.AST, uses: Harmless) -> bool:
        """A tensor is changed in place, so its other names get the change too."""
        if isinstance(target, ast.Subscript) and self.is_tensor(target.value):
            target = target.value
        # All the mentions of a variable have the same origins, so one stands for them.
        variable = self.sight.variable(target)
        first = self._totals.setdefault(variable, target) if variable else target
        return self._has_harmless_origins(first, uses)

    @cached_property
    def _totals(self) -> dict[Variable, ast.AST]:
        return {}

    @claim
    def _has_harmless_origins(self, target: ast.AST, uses: Harmless) -> bool:
        origins = self.origins(target, (), lists.SAME_TOTALS)
        if not all(map(self._begins_total, origins)):
            return False
        tensors = [each.node for each in origins if not isinstance(each.node, ast.Constant | ast.AugAssign)]
        tensors = [each.value if isinstance(each, ast.Subscript) else each for each in tensors]
        made = (each.node for tensor in tensors for each in self.origins(tensor))
        return all(self.is_scalar(each) or self.is_harmless(each, uses, ()) for each in made)

    def _use(self, node: ast.AST) -> tuple[str, ast.AST]:
        """The name of what is done with `node`, and the node that has the result."""
        parent = self.sight.parents[node]
        if self._is_formatted_as_number(node):
            return "number-format", parent
        if call := self._call_given(node):
            return self._use_as_argument(node, call), call
        match parent:
            case ast.Attribute():
                return self._use_of_attribute(parent)
            case ast.Subscript() if node is parent.value:
                if self._is_overwritten(parent):
                    return "[]=", parent
                return "[]" if isinstance(parent.ctx, ast.Load) else "[]+=", parent
            case ast.AugAssign() if self.operation(parent):
                return ("+=", node) if node is parent.target else ("+= value", parent)
            case ast.BinOp() | ast.UnaryOp() | ast.Compare():
                return self.operation(parent), parent
            case ast.For() | ast.comprehension() if node is parent.iter:
                return "for", parent.target
            case ast.If() | ast.While() | ast.IfExp():
                return "bool", parent
            case ast.Call():
                return "call", parent
            case ast.Starred():
                return "*", self.sight.parents[parent]
        return "", parent

    def _use_of_attribute(self, attribute: ast.Attribute) -> tuple[str, ast.AST]:
        user, name = self.sight.parents[attribute], attribute.attr
        if name.startswith("__"):
            return "", attribute
        if not isinstance(attribute.ctx, ast.Load):
            return "set-up" if self._is_set_up(attribute) else "set-field", attribute
        if not (isinstance(user, ast.Call) and user.func is attribute):
            if name == "dataset" and self.operation(user) == "len":
                return "len of data set", user
            if not self._is_field(attribute):
                return f".{name}", attribute
            if any(method_of(each, name) for each in self.classes_of(attribute.value)):
                # A bound method leads back to its object.
                return "", attribute
            return "weight" if self.is_weight(attribute) else "field", attribute
        use = self.operation(user)
        if self.edited is user and use == ".backward()":
            return "the backward pass", user
        if self.edited and use in lists.MOVES and _is_same_move(user, self.edited):
            return "the move", user
        if use == ".parameters()" and self.operation(self.sight.parents[user]).startswith("torch.optim."):
            return "optimize", user
        if use == ".load_state_dict()" and not _only_copies(user):
            return "", user
        return ("field", attribute) if self._is_field(attribute) else (use, user)

    def _is_field(self, attribute: ast.Attribute) -> bool:
        """It is an attribute or a method that the owner's class gives it."""
        classes = [self.class_of(each.node) for each in self.built(attribute.value)]
        stores = self.sight.stored_attributes.get(attribute.attr, ())
        owners = {each for store in stores for each in self.sight.ancestors(store)}
        return all(each and (each in owners or method_of(each, attribute.attr)) for each in classes)

    def _is_set_up(self, attribute: ast.Attribute) -> bool:
        """A constructor assigns it on `self`."""
        match self.sight.scope_of(attribute), attribute.value:
            case ast.FunctionDef(name="__init__", args=ast.arguments(args=[own, *_])), ast.Name(id=name):
                return name == own.arg and not attribute.attr.startswith("_") and attribute.attr != "forward"
        return False

    def _use_as_argument(self, node: ast.AST, call: ast.Call) -> str:
        use = self.operation(call)
        if use == "print":
            is_mean = isinstance(getattr(node, "op", None), ast.Div) or self.operation(node) == ".mean()"
            return "print a mean" if is_mean else use
        if use == ".load_state_dict()":
            return "load_state_dict" if _only_copies(call) and node is call.args[0] else ""
        if use == "super":
            return "set-up"
        if use == lists.LOADER and not (self.collates(call) and node is call.args[0]):
            return ""
        is_first_only = use in ("enumerate", "list", *lists.PROGRESS_BARS)
        if is_first_only and call.args[:1] != [node]:
            return ""
        return use if self.sight.qualified(call.func) else "network"

    def _call_given(self, node: ast.AST) -> ast.Call | None:
        parent = self.sight.parents[node]
        if isinstance(parent, ast.keyword) and parent.arg:
            parent = self.sight.parents[parent]
        return parent if isinstance(parent, ast.Call) and node is not parent.func else None

    def _is_overwritten(self, target: ast.Attribute | ast.Subscript) -> bool:
        return not isinstance(target.ctx, ast.Load) and not isinstance(
            self.sight.parents[target], ast.AugAssign
        )

    def _is_formatted_as_number(self, node: ast.AST) -> bool:
        parent = self.sight.parents[node]
        match parent:
            case ast.FormattedValue(
                conversion=-1, format_spec=ast.JoinedStr(values=[ast.Constant(value=str(spec))])
            ):
                return bool(_NUMBER_FORMAT.fullmatch(spec))
            case ast.BinOp(left=ast.Constant(value=str(text)), op=ast.Mod()):
                return bool(_ONLY_NUMBER_FIELDS.fullmatch(text))
            case ast.Call(func=ast.Attribute(value=ast.Constant(value=str(text)), attr="format")):
                specs = _positional_specs(text)
                given = dict(zip(parent.args, specs, strict=False))
                is_number = isinstance(node, ast.expr) and _NUMBER_FORMAT.fullmatch(given.get(node, ""))
                return bool(is_number) and not has_star(parent.args)
        return False


def _may_match(key: Item | int | str, path: Path) -> bool:
    return isinstance(key, Item) or isinstance(path[0], Item) or key == path[0]


def _has_display(node: ast.AST) -> bool:
    """As in `[0] * 3`, which is no arithmetic."""
    return any(isinstance(each, ast.List | ast.Tuple | ast.ListComp) for each in ast.iter_child_nodes(node))


def _only_copies(load: ast.Call) -> bool:
    return (
        len(load.args) == 1
        and not has_star(load.args)
        and all(each.arg == "strict" for each in load.keywords)
    )


def _is_same_move(one: ast.Call, other: ast.Call) -> bool:
    def target(call: ast.Call) -> list[str]:
        return [getattr(call.func, "attr", ""), *map(ast.dump, (*call.args, *call.keywords))]

    return target(one) == target(other)


def _positional_specs(text: str) -> list[str]:
    """The format of each `{}` of a template. There are none if it has fields of any other kind."""
    try:
        fields = [each[1:] for each in Formatter().parse(text) if each[1] is not None]
    except ValueError:
        return []
    is_simple = all(
        not name and not conversion and "{" not in (spec or "") for name, spec, conversion in fields
    )
    return [spec or "" for _, spec, _ in fields] if is_simple else []
