"""Finds the conditions that may change what a statement is given, later in a run: a warm-up's end, say.

Values are followed by name, through one file or several. Where that is unclear, a condition counts.
"""

from __future__ import annotations

import ast
import builtins
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import islice
from typing import Any

from torchmemlint.measure.confirm.holders import holders_of
from torchmemlint.runtime.confirm.instrument import FUNCTIONS, LOOPS, extent
from torchmemlint.runtime.confirm.plan import Condition

# A variable with its function or module, or an attribute or method of any object.
_Key = tuple[ast.AST | None, str]

_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)
# No tensor comes through these calls.
_NUMBERS, _NUMBER_METHODS = ("float", "int", "len"), ("item", "tolist", "size", "numel")
# These ask what kind of thing a value is, which the passing of steps does not change.
_KINDS = ("isinstance", "hasattr", "callable", "is_tensor", "is_available", "dim")
# These may act on any tensor, under any name.
_SWITCHES = ("requires_grad", "requires_grad_", "set_grad_enabled")
_PASSES = ("backward", "manual_backward", "grad")


class Conditions:
    def __init__(self, tree: ast.Module) -> None:
        """Its body may be the modules of several files, whose top-level names are then taken as one."""
        self._tree = tree
        self._parents = parents = {it: node for node in ast.walk(tree) for it in ast.iter_child_nodes(node)}
        self._reads = cache(self._find_reads)
        self._graph_sources = cache(self._find_graph_sources)
        self._bindings = {(self._scope(node), _name(node)) for node in parents if _is_bound(node)}
        for node in parents:
            if isinstance(node, (ast.Global, ast.Nonlocal)):
                self._bindings -= {(self._scope(node), name) for name in node.names}
        self._parameters = {(self._scope(it), it.arg) for it in parents if isinstance(it, ast.arg)}
        self._aliases = {it.asname: it.name for it in parents if isinstance(it, ast.alias) and it.asname}
        self._imported = {it.asname or it.name for it in parents if isinstance(it, ast.alias)}
        self._calls: dict[str, list[ast.Call]] = defaultdict(list)
        self._writers: dict[_Key, list[ast.AST]] = defaultdict(list)
        self._stores: dict[_Key, list[ast.AST]] = defaultdict(list)
        self._functions = {node.name for node in parents if isinstance(node, FUNCTIONS)}
        for node in parents:
            self._index(node)

    def feeding(self, statement: ast.stmt, step: ast.AST) -> tuple[Condition, ...]:
        if stores_numbers(statement):
            return ()
        seen = self._bearing_on(statement)
        parts = self._turning_parts(seen)
        of_uses = self._turning_parts(self._guards_of_uses(statement) - set(self._guards(statement)))
        nearest = sorted(parts | of_uses, key=lambda it: (abs(extent(it)[0] - statement.lineno), extent(it)))
        calls = {part for node in seen for part in _evaluated(node) if self._may_hide_a_condition(part)}
        calls |= self._switches_in_callbacks
        awaited = {it: self._awaited(it, seen) for it in parts}
        return (
            *(
                Condition(extent(it), ast.unparse(it), awaited.get(it, ()), False, it in of_uses)
                for it in nearest
            ),
            *(
                Condition(extent(it), ast.unparse(it), is_hidden=True)
                for it in sorted(calls - parts, key=extent)
            ),
            *(
                Condition(extent(it.target), ast.unparse(it.iter), is_a_schedule=True)
                for it in self._schedules(statement, seen)
                if it is not step and step not in self._ancestors(it)
            ),
            *(Condition(extent(it), ast.unparse(it), is_a_use=True) for _, it in self.uses_of(statement)),
        )

    @cached_property
    def _switches_in_callbacks(self) -> set[ast.AST]:
        """They may turn gradients on, in a function that is handed on to be called at any step."""
        named = {it.id for it in self._parents if isinstance(it, ast.Name)}
        callbacks = (
            it
            for it in self._parents
            if isinstance(it, ast.Lambda)
            or (isinstance(it, FUNCTIONS) and it.name in named and not self._calls.get(it.name))
        )
        calls = (it for each in callbacks for it in ast.walk(each) if isinstance(it, ast.Call))
        switches = (it for it in calls if _name(it.func) in _SWITCHES)
        return {it for it in switches if all(getattr(each, "value", True) is not False for each in it.args)}

    def uses_of(self, statement: ast.stmt) -> list[tuple[ast.AST, ast.Call]]:
        """The backward passes that its holder's graphs flow into, and the calls that hand them to one.

        Each comes with its file's module.
        """
        carriers = self._carriers(statement)
        passes = (call for name in _PASSES for call in self._calls[name])
        uses = [call for call in passes if self._carries(call, carriers)]
        for use in uses:
            if isinstance(function := self._scope(use), FUNCTIONS):
                calls = (it for it in self._calls[function.name] if it not in uses)
                uses += [it for it in calls if any(self._carries(arg, carriers) for arg in _arguments(it))]
        return [(self._file_of(it), it) for it in sorted(uses, key=extent)]

    def _carriers(self, statement: ast.stmt) -> set[_Key]:
        """Its holders, and whatever is given their graphs. A function stands for its result."""
        holders = holders_of(statement)
        named = (it for it in ast.walk(statement) if isinstance(it, ast.expr) and ast.unparse(it) in holders)
        found = {key for node in named for key in islice(self._keys(node), 1)}
        while (
            more := {key for value, keys in self._flows if self._carries(value, found) for key in keys}
            - found
        ):
            found |= more
        return found

    def _carries(self, value: ast.AST, carriers: set[_Key]) -> bool:
        return not carriers.isdisjoint(self._graph_sources(value))

    def _find_graph_sources(self, value: ast.AST) -> set[_Key]:
        if _gives_a_number(value):
            return set()
        match value:
            case ast.Call(ast.Attribute(attr="detach")):
                return set()
            case ast.Call(function):
                # The method in `x.sum()` is no attribute `sum`.
                found: set[_Key] = {(None, _result_of(_name(function)))}
                parts = [getattr(function, "value", function), *_arguments(value)]
            case ast.Attribute(ast.Name(owner), name) if owner in self._imported:
                return {(self._tree, name), (None, name)}
            case _:
                found, parts = set(islice(self._keys(value), 1)), list(ast.iter_child_nodes(value))
        return found.union(*map(self._graph_sources, parts))

    @cached_property
    def _flows(self) -> list[tuple[ast.AST, set[_Key]]]:
        """Each value that is passed on, with where it goes."""
        return [flow for node in self._parents for flow in self._flows_in(node)]

    def _flows_in(self, node: ast.AST) -> Iterator[tuple[ast.AST, set[_Key]]]:
        def stored(*targets: ast.AST) -> set[_Key]:
            parts = (it for target in targets for it in ast.walk(target))
            stores = (it for it in parts if isinstance(getattr(it, "ctx", None), ast.Store))
            return {key for it in stores for key in islice(self._keys(it), 1)}

        match node:
            case ast.Assign(targets, value):
                yield value, stored(*targets)
            case ast.AugAssign(target, _, value) | ast.NamedExpr(target, value) | ast.For(target, value):
                yield value, stored(target)
            case ast.AnnAssign(target, _, ast.expr() as value):
                yield value, stored(target)
            case ast.Return(ast.expr() as value) | ast.Yield(ast.expr() as value):
                name = _name(self._scope(node))
                yield value, {(None, _result_of(name)), (None, name)}
            case ast.Expr(ast.Call(ast.Attribute(receiver)) as call):
                yield from ((it, set(islice(self._keys(receiver), 1))) for it in _arguments(call))
            case ast.FunctionDef(name, parameters):
                yield from self._arguments_for(node, name, parameters)

    def _arguments_for(
        self, function: ast.AST, name: str, parameters: ast.arguments
    ) -> Iterator[tuple[ast.AST, set[_Key]]]:
        names = [
            it.arg for it in (*parameters.posonlyargs, *parameters.args) if it.arg not in ("self", "cls")
        ]
        for call in self._calls[name]:
            given = (*zip(names, call.args, strict=False), *((it.arg, it.value) for it in call.keywords))
            for parameter, value in given:
                yield value, {(function, parameter or "")}

    def anywhere(self, statement: ast.stmt) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Each with its file's module. Those that the statement's values lead to come first."""
        for seen in (self._behind([statement], set(self._guards(statement))), self._bearing_on(statement)):
            for part in sorted(self._turning_parts(seen), key=extent):
                yield self._file_of(part), part
        # With no probe to count its items, a schedule is told from data only if it is written out.
        for loop in self._schedules(statement, seen):
            if self._file_of(loop) is not self._file_of(statement) and self._is_written_out(loop.iter):
                yield self._file_of(loop), loop.iter

    def calls_leading_to(self, statement: ast.stmt) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Each with its file's module."""
        found: list[ast.AST] = [statement]
        for node in found:
            if isinstance(function := self._scope(node), FUNCTIONS):
                found += [call for call in self._calls[function.name] if call not in found]
        return ((self._file_of(call), call) for call in found[1:])

    def _schedules(self, statement: ast.stmt, seen: set[ast.AST]) -> list[ast.For]:
        """The loops round the statement whose items bear on it. A mere count does if it picks an item."""
        leading = (statement, *(call for _, call in self.calls_leading_to(statement)))
        loops = {it for node in leading for it in self._ancestors(node) if isinstance(it, ast.For)}
        indices = (it.slice for node in seen for it in _evaluated(node) if isinstance(it, ast.Subscript))
        picking = {key for index in indices for part in ast.walk(index) for key in self._keys(part)}
        found = (
            loop
            for loop in loops
            if loop in seen
            if not self._counts_steps(loop.target) or picking.intersection(self._keys(loop.target))
        )
        return sorted(found, key=extent)

    def _is_written_out(self, items: ast.expr) -> bool:
        names = (part for part in ast.walk(items) if isinstance(part, (ast.Name, ast.Attribute)))
        stores = (store for name in names for key in self._keys(name) for store in self._stores[key])
        values = (items, *(getattr(self._parents[store], "value", None) for store in stores))
        return any(getattr(value, "elts", None) or getattr(value, "keys", None) for value in values)

    def _file_of(self, node: ast.AST) -> ast.AST:
        return next(it for it in self._ancestors(node) if isinstance(it, ast.Module))

    def _bearing_on(self, statement: ast.stmt) -> set[ast.AST]:
        """The guards on the way to the statement are left out: it has been seen to run."""
        switches = (self._statement_of(node) for node in self._parents if _name(node) in _SWITCHES)
        return self._behind([statement, *switches], set(self._guards(statement)))

    def _behind(self, pending: list[ast.AST], left_out: set[ast.AST]) -> set[ast.AST]:
        """These statements, and all that bear on them but for the guards that are left out."""
        seen: set[ast.AST] = set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += (guard for guard in self._guards(node) if guard not in left_out)
                pending += (source for source in self._sources(node) if source not in seen)
        return seen

    def _turning_parts(self, statements: set[ast.AST]) -> set[ast.AST]:
        return {part for node in statements for part in _evaluated(node) if self._may_turn(part)}

    def _guards_of_uses(self, statement: ast.stmt) -> set[ast.AST]:
        """Of the backward passes that are given what the statement stores."""
        stored = {key for key, writers in self._writers.items() if statement in writers}
        passes = (self._statement_of(call) for name in _PASSES for call in self._calls[name])
        guards: set[ast.AST] = set()
        for use in passes:
            # The loss may be worked out from the holder in the lines before.
            beside = (it for it in self._behind([use], set()) if self._parents[it] is self._parents[use])
            if any(stored & self._reads(it) for it in beside):
                guards.update(self._guards(use))
        return guards

    def _index(self, node: ast.AST) -> None:
        written: list[ast.AST] = []
        if isinstance(node, ast.Call):
            for name in self._callees(node):
                self._calls[self._aliases.get(name, name)].append(node)
            if isinstance(self._parents[node], ast.Expr) and not hasattr(builtins, _name(node.func)):
                written = [getattr(node.func, "value", node.func), *node.args]
        elif isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
            written = [node]
            for key in self._keys(node):
                self._stores[key].append(node)
        keys = {key for part in written for key in self._keys(part)}
        for key in (*keys, *((None, name) for name in self._changed_by(node, written, keys))):
            self._writers[key].append(self._statement_of(node))

    def _callees(self, call: ast.Call) -> list[str]:
        if _name(call.func) != "__init__":
            return [_name(call.func)]
        return [
            _name(base) for it in self._ancestors(call) if isinstance(it, ast.ClassDef) for base in it.bases
        ]

    def _changed_by(self, node: ast.AST, written: list[ast.AST], keys: set[_Key]) -> Iterator[str]:
        """The functions and classes whose results or effects it is a part of."""
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            yield node.name
        is_a_result = isinstance(node, (ast.Return, ast.Yield, ast.YieldFrom))
        is_an_effect = bool(written) and not isinstance(node, ast.Name)
        if (is_a_result or is_an_effect) and isinstance(function := self._scope(node), FUNCTIONS):
            if is_a_result or keys & self._parameters:
                yield from self._names_of(function)
            if any(_name(it) == "self" for part in written for it in ast.walk(part)):
                yield _name(self._parents[function])

    def _sources(self, node: ast.AST) -> Iterator[ast.AST]:
        """What writes the values that it reads, what sets its mode, and what calls its function."""
        yield from (owner for owner in self._ancestors(node) if isinstance(owner, ast.With))
        for key in self._reads(node):
            yield from self._writers[key]
            # Another file may know a top-level name as an attribute, or by an alias.
            if key[0] in (None, self._tree):
                name = self._aliases.get(key[1], key[1])
                yield from (*self._writers[None, name], *self._writers[self._tree, name])
        if isinstance(function := self._scope(node), FUNCTIONS):
            for name in self._names_of(function):
                yield from map(self._statement_of, self._calls[name])

    def _find_reads(self, node: ast.AST) -> set[_Key]:
        parts = (part for part in _evaluated(node) if isinstance(node, ast.AugAssign) or not _is_bound(part))
        return {key for part in parts for key in self._keys(part)}

    def _keys(self, node: ast.AST) -> Iterator[_Key]:
        """Of each link in a chain such as `meter.totals[name]`."""
        while isinstance(node, (ast.Attribute, ast.Subscript)):
            if isinstance(node, ast.Attribute):
                yield None, node.attr
            node = node.value
        if isinstance(node, ast.Name) and node.id != "self":
            scopes = (it for it in self._ancestors(node) if (it, node.id) in self._bindings)
            yield next(scopes, self._tree), node.id

    def _names_of(self, function: ast.FunctionDef | ast.AsyncFunctionDef) -> list[str]:
        owner = self._parents[function]
        if not isinstance(owner, ast.ClassDef):
            return [function.name]
        if function.name.endswith("__"):
            return [owner.name]
        return [function.name, owner.name] if function.name == "forward" else [function.name]

    def _guards(self, node: ast.AST) -> Iterator[ast.AST]:
        """The statements that decide whether it runs."""
        for owner in self._ancestors(node):
            if isinstance(owner, ast.If):
                yield owner
            for block in (getattr(owner, name, None) for name in ("body", "orelse")):
                if isinstance(block, list) and node in block:
                    yield from filter(_may_skip_the_rest, block[: block.index(node)])
            if isinstance(owner, FUNCTIONS):
                return
            node = owner

    def _may_turn(self, node: ast.AST) -> bool:
        """A flag turns only by a statement that sets it, and the conditions of that are found."""
        if isinstance(node, ast.Compare):
            sides = (getattr(side, "value", 0) for side in (node.left, *node.comparators))
            is_a_condition = not any(side is None or isinstance(side, str) for side in sides)
        elif isinstance(node, (ast.Name, ast.Attribute)):
            stores = (store for key in self._keys(node) for store in self._stores[key])
            is_counted = any(isinstance(self._statement_of(it), (ast.AugAssign, ast.For)) for it in stores)
            is_a_condition = is_counted and self._is_tested(node)
        else:
            is_a_condition = isinstance(node, (ast.Call, ast.BinOp)) and self._is_tested(node)
        return is_a_condition and not self._is_fixed(node) and self._may_repeat(node, set())

    def _may_hide_a_condition(self, node: ast.AST) -> bool:
        """A call that is told the step, and whose value comes from another file."""
        if not isinstance(node, ast.Call) or isinstance(self._parents[node], ast.Expr):
            return False
        is_defined = _name(node.func) in self._functions
        if is_defined or hasattr(builtins, _name(node.func)) or ast.unparse(node.func).startswith("torch."):
            return False
        keys = (next(self._keys(it), (None, "")) for it in _arguments(node))
        return any(self._counts_steps(store) for key in keys for store in self._stores[key])

    def _counts_steps(self, store: ast.AST) -> bool:
        statement = self._statement_of(store)
        if isinstance(statement, ast.AugAssign):
            return isinstance(statement.value, ast.Constant)
        if not (isinstance(statement, ast.For) and isinstance(statement.iter, ast.Call)):
            return False
        first = getattr(statement.target, "elts", [statement.target])[0]
        return store is first and _name(statement.iter.func) in ("range", "enumerate")

    def _is_tested(self, node: ast.AST) -> bool:
        parent = self._parents[node]
        if isinstance(parent, (ast.BoolOp, ast.UnaryOp)):
            return self._is_tested(parent)
        if isinstance(parent, ast.Assign) and parent.value is node:
            return _name(parent.targets[0]) in _SWITCHES
        if isinstance(parent, ast.Call) and node in parent.args:
            return _name(parent.func) in _SWITCHES
        return isinstance(parent, (ast.If, ast.IfExp)) and parent.test is node

    def _is_fixed(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call):
            return _name(node.func) in _KINDS
        if isinstance(node, (ast.Name, ast.Attribute)):
            key = next(self._keys(node), (None, ""))
            changes = (*self._stores[key], *self._writers[key])
            return bool(self._stores[key]) and not any(self._may_repeat(it, set()) for it in changes)
        return all(map(self._is_fixed, ast.iter_child_nodes(node)))

    def _may_repeat(self, node: ast.AST, callees: set[ast.AST]) -> bool:
        for owner in self._ancestors(node):
            if isinstance(owner, (*LOOPS, ast.Lambda)):
                return True
            if isinstance(owner, FUNCTIONS):
                calls = self._calls[owner.name]
                if owner.name == "__init__":
                    return False
                if owner in callees or not calls:
                    return True
                callees.add(owner)
                return len(calls) > 1 or self._may_repeat(calls[0], callees)
        return False

    def _awaited(self, node: ast.AST, feeding: set[ast.AST]) -> tuple[bool, ...]:
        """A branch that only resets need not be seen to run, but it must be seen not to."""
        branch = self._parents[node]
        if not isinstance(branch, ast.If) or branch.orelse:
            return True, False
        inside = (part for it in branch.body for part in ast.walk(it))
        matter = (part for part in inside if part in feeding or isinstance(part, (ast.Return, ast.Continue)))
        return (False,) if all(map(_is_a_reset, matter)) else (True, False)

    def _ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            yield (node := self._parents[node])

    def _scope(self, node: ast.AST) -> ast.AST:
        return next((it for it in self._ancestors(node) if isinstance(it, FUNCTIONS)), self._tree)

    def _statement_of(self, node: ast.AST) -> ast.AST:
        return next(it for it in (node, *self._ancestors(node)) if isinstance(it, ast.stmt))


def stores_numbers(statement: ast.stmt) -> bool:
    """Apart from its holder it reads only numbers, so that no later step can give it a tensor."""
    holder: ast.AST
    match statement:
        case ast.AugAssign(holder) | ast.Assign([holder]) | ast.Expr(ast.Call(holder, [_, *_])):
            parts = list(_evaluated(statement))
            names = {_name(it) for it in parts if isinstance(it, (ast.Name, ast.Attribute))}
            return any(map(_gives_a_number, parts)) and names <= set(map(_name, ast.walk(holder)))
    return False


def _name(node: Any) -> str:
    names = (getattr(node, field, None) for field in ("id", "attr", "arg", "name"))
    return next(filter(None, names), "")


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _result_of(function: str) -> str:
    return f"{function}()"


def _is_bound(node: ast.AST) -> bool:
    return isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))


def _evaluated(statement: ast.AST) -> Iterator[ast.AST]:
    """Its own expressions, but for those that only give a number to a value."""
    pending = list(ast.iter_child_nodes(statement))
    while pending:
        if not isinstance(node := pending.pop(), ast.stmt):
            yield node
            if not _gives_a_number(node):
                pending += ast.iter_child_nodes(node)


def _gives_a_number(node: ast.AST) -> bool:
    """The builtin `float` does, and a tensor's method of that name does not."""
    if not isinstance(node, ast.Call):
        return False
    return _name(node.func) in (_NUMBERS if isinstance(node.func, ast.Name) else _NUMBER_METHODS)


@cache
def _may_skip_the_rest(statement: ast.stmt) -> bool:
    exits = (node for node in ast.walk(statement) if isinstance(node, (ast.Return, ast.Continue)))
    return isinstance(statement, ast.If) and any(exits)


def _is_a_reset(statement: ast.AST) -> bool:
    """It sets a variable to a number, to None or to an empty container."""
    if not isinstance(statement, _ASSIGNMENTS):
        return False
    parts = list(ast.walk(statement.value or statement))
    is_a_flag = any(isinstance(getattr(part, "value", None), (bool, str)) for part in parts)
    is_empty = not any(isinstance(part, ast.Name) or getattr(part, "value", None) for part in parts)
    return is_empty and not is_a_flag
