"""Finds the conditions that may change what a statement is given, later in a run: a warm-up's end, say.

Values are followed back by name, and where that is unclear a condition counts. The analysis of `check` is
not asked: it follows only what it is sure of, and what it misses would be refuted.
"""

from __future__ import annotations

import ast
import builtins
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from typing import Any

from torchmemlint.project.modules import Module
from torchmemlint.project.trees import parents_in
from torchmemlint.runtime.confirm.plan import PROBED, Condition, ConditionKind
from torchmemlint.runtime.confirm.switches import names_a_switch, switch_at
from torchmemlint.runtime.confirm.syntax import FUNCTIONS, LOOPS, extent

# A variable with its function or module, or an attribute or method of any object.
_Key = tuple[ast.AST | None, str]

_ASSIGNMENTS = (ast.Assign, ast.AugAssign, ast.AnnAssign)
# No tensor comes through these calls.
_NUMBERS, _NUMBER_METHODS = ("float", "int", "len"), ("item", "tolist", "size", "numel")
# These ask what kind of thing a value is, which the passing of steps does not change.
_KINDS = ("isinstance", "hasattr", "callable", "is_tensor", "is_available", "dim")


class Conditions:
    def __init__(self, modules: Sequence[Module]) -> None:
        """The first has the statements. The top-level names of all are taken as one."""
        # numba compiles a function's bytecode, and would fail on a probe.
        self._unprobed = {it.path for it in modules[1:] if "numba" in it.packages}
        self._paths: dict[ast.AST, str] = {it.tree: it.path for it in modules}
        self._tree = ast.Module(list(self._paths), [])  # type: ignore[arg-type]
        self._parents = parents = parents_in(self._tree)
        self._reads = cache(self._find_reads)
        self._switches = {node: switch for node in parents if (switch := switch_at(node))}
        self._settings = {it.setting for it in self._switches.values()}
        self._bindings = {(self._scope(node), _name(node)) for node in parents if _is_bound(node)}
        for node in parents:
            if isinstance(node, (ast.Global, ast.Nonlocal)):
                self._bindings -= {(self._scope(node), name) for name in node.names}
        self._parameters = {(self._scope(it), it.arg) for it in parents if isinstance(it, ast.arg)}
        self._aliases = {it.asname: it.name for it in parents if isinstance(it, ast.alias) and it.asname}
        self._calls: dict[str, list[ast.Call]] = defaultdict(list)
        self._writers: dict[_Key, list[ast.AST]] = defaultdict(list)
        self._stores: dict[_Key, list[ast.AST]] = defaultdict(list)
        self._functions = {node.name for node in parents if isinstance(node, FUNCTIONS)}
        for node in parents:
            self._index(node)

    def feeding(self, statement: ast.stmt, step: ast.AST) -> Iterator[Condition]:
        """Those that the statement's own values lead to come first."""
        # The guards on the way to the statement are left out: it has been seen to run.
        guards = set(self._guards(statement))
        direct = self._behind([statement], guards)
        # These may act on any tensor, under any name.
        lasting = (node for node, switch in self._switches.items() if switch.reach != "block")
        seen = direct | self._behind(list(map(self._statement_of, lasting)), guards)

        def distance(part: ast.AST) -> tuple[object, ...]:
            lines = abs(extent(part)[0] - statement.lineno)
            return self._statement_of(part) not in direct, lines, self._path_of(part), extent(part)

        parts = {part for node in seen for part in _evaluated(node) if isinstance(part, ast.expr)}
        tests = set(filter(self._may_turn, parts))
        for test in sorted(tests, key=distance):
            yield self._condition("test", test)._replace(awaited=self._awaited(test, seen))
        own = (it for it in parts - tests if self._path_of(it) == self._path_of(statement))
        for call in sorted({*filter(self._may_hide_a_condition, own), *self._in_callbacks}, key=distance):
            yield self._condition("hidden", call)
        for loop in self._schedules(statement, seen):
            if loop is not step and step not in self._ancestors(loop):
                yield self._condition("schedule", loop.iter)
        yield from (self._condition("caller", call) for call in self._calls_leading_to(statement))

    def _condition(self, kind: ConditionKind, node: ast.AST) -> Condition:
        path = self._path_of(node)
        if kind in PROBED and path in self._unprobed:
            kind = "hidden"
        return Condition(kind, path, extent(node), ast.unparse(node))

    def _path_of(self, node: ast.AST) -> str:
        return next(self._paths[it] for it in self._ancestors(node) if it in self._paths)

    @cached_property
    def _in_callbacks(self) -> set[ast.AST]:
        """The switches that may turn gradients on, in a function that is handed on to be called later."""
        named = {it.id for it in self._parents if isinstance(it, ast.Name)}

        def is_a_callback(node: ast.AST) -> bool:
            if isinstance(node, FUNCTIONS):
                return node.name in named and not self._calls.get(node.name)
            return isinstance(node, ast.Lambda)

        return set(filter(self._is_a_stored_switch, self._parents)) | {
            node
            for node, switch in self._switches.items()
            if switch.reach in ("weights", "mode") and getattr(switch.setting, "value", True) is not False
            if any(map(is_a_callback, self._ancestors(node)))
        }

    def _is_a_stored_switch(self, node: ast.AST) -> bool:
        """As in `events = {100: model.requires_grad_}`."""
        return names_a_switch(node) and getattr(self._parents[node], "func", None) is not node

    def _calls_leading_to(self, statement: ast.stmt) -> list[ast.AST]:
        found: list[ast.AST] = [statement]
        for node in found:
            if isinstance(function := self._scope(node), FUNCTIONS):
                found += [call for call in self._calls[function.name] if call not in found]
        return found[1:]

    def _schedules(self, statement: ast.stmt, seen: set[ast.AST]) -> list[ast.For]:
        """The loops round the statement whose items bear on it. A mere count does if it picks an item."""
        leading = (statement, *self._calls_leading_to(statement))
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

    def _behind(self, pending: list[ast.AST], left_out: set[ast.AST]) -> set[ast.AST]:
        """These statements, and all that bear on them but for the guards that are left out."""
        seen: set[ast.AST] = set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += (guard for guard in self._guards(node) if guard not in left_out)
                pending += (source for source in self._sources(node) if source not in seen)
        return seen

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
        """A call that is told the step, and whose value comes from an installed package."""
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
        return node in self._settings or (isinstance(parent, (ast.If, ast.IfExp)) and parent.test is node)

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
