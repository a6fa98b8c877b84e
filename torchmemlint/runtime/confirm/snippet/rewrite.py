"""Rewrites the user's statements so that each operation goes through the runtime."""

from __future__ import annotations

import ast
import copy
from typing import Any

from ..instrument import PROBES, placed
from ..switches import switch_at
from ..syntax import last_name, position, root_name
from .branches import preference, trains
from .cutting import bound
from .freezing import may_choose_weights
from .leads import Leads, mentioned
from .world import SHORT_LOOP

RUNTIME = "__snippet__"
IMPORTER = "__snippet_import__"

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.Is: "is_",
    ast.IsNot: "is_not",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Return, ast.Delete)
_NEED_THEIR_FRAME = ("super", "locals", "vars", "globals")
_MODULE_METHODS = ("forward", "training_step", "validation_step", "configure_optimizers")
# If a statement with one of these is skipped, what follows may leak by our doing.
_RELEASING = frozenset(
    {"detach", "detach_", "backward", "clear", "pop", "popleft", "remove", "requires_grad_"}
)
_MOST_LABEL = 50


def _runtime(method: str, *arguments: Any) -> ast.Call:
    values = [argument if isinstance(argument, ast.AST) else ast.Constant(argument) for argument in arguments]
    return ast.Call(ast.Attribute(ast.Name(RUNTIME, ast.Load()), method, ast.Load()), values, [])  # type: ignore[arg-type]


def _is_probe(node: ast.AST) -> bool:
    """`__torchmemlint__(site).method`, or a call of it."""
    method = node.func if isinstance(node, ast.Call) else node
    owner = method.value if isinstance(method, ast.Attribute) else None
    return isinstance(owner, ast.Call) and last_name(owner.func) == PROBES


class _WithoutConditionProbes(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return node.args[1] if _is_probe(node) and last_name(node.func) in ("condition", "stages") else node


def _label(node: ast.AST) -> str:
    text = node.id if isinstance(node, ast.Name) else ast.unparse(node)
    # The probes are none of the user's business.
    if PROBES in text:
        text = ast.unparse(_WithoutConditionProbes().visit(copy.deepcopy(node)))
    text = text.partition("\n")[0]
    if PROBES in text:
        text = f"line {position(node)[0]}"
    return text if len(text) <= _MOST_LABEL else "..." + text[3 - _MOST_LABEL :]


def _shape(target: ast.expr) -> Any:
    if isinstance(target, ast.Tuple | ast.List):
        return tuple(map(_shape, target.elts))
    return "*" if isinstance(target, ast.Starred) else None


def _is_private(name: str) -> bool:
    """The compiler renames these inside a class, but not when they are strings."""
    return name.startswith("__") and not name.endswith("__")


class Rewriter(ast.NodeTransformer):
    """Changes the nodes that it visits. `leads` is None in a file that does not lead to the site."""

    def __init__(self, leads: Leads | None) -> None:
        self._leads = leads
        # The expressions whose truth is decided as a whole, and those that turn gradients on or off.
        self._tested: set[ast.AST] = set()
        self._switches: set[ast.AST] = set()
        self._holders = (
            {root_name(ast.parse(text, mode="eval").body) for text in leads.site.holders} if leads else set()
        )

    def visit(self, node: ast.AST) -> Any:
        handler = self._handler(node) if isinstance(node, _SIMPLE) else None
        leads = (
            self._leads is not None and self._leads.holds_site(node) if isinstance(node, ast.stmt) else True
        )
        choice = _label(node).rstrip(":") if not leads and may_choose_weights(node) else None
        truth = self._truth(node)
        result = super().visit(node)
        if truth:
            result = _runtime(*truth, result)
        if handler:
            result = ast.Try([result], [handler], [], [])
        if choice:
            result = [result, ast.Expr(_runtime("chose_weights", choice))]
        if result is not node:
            for part in result if isinstance(result, list) else [result]:
                placed(part, node)
        return result

    def _truth(self, node: ast.AST) -> tuple[Any, ...] | None:
        """As `_decision`, for a switch's setting, or for a truth value that is kept for later."""
        if (switch := switch_at(node)) and switch.setting:
            self._switches.add(switch.setting)
        if node in self._tested or isinstance(node, ast.Constant | ast.Starred):
            return None
        if node in self._switches:
            return self._decision(node, None, False)
        match node:
            case ast.UnaryOp(ast.Not()) | ast.Compare() | ast.Call(ast.Name("any" | "all" | "bool")):
                self._tested.update(ast.walk(node))
                return "truth", _label(node), _runtime("mark_within")
        return None

    def _handler(self, node: ast.stmt) -> ast.ExceptHandler:
        names = sorted(bound(node)) if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) else []
        in_site = self._leads is not None and self._leads.holds_site(node)
        matters = in_site or bool(_RELEASING & mentioned(node)) or not self._holders.isdisjoint(names)
        body: list[ast.stmt] = [ast.Expr(_runtime("skipped", _label(node), matters))]
        body += [ast.Assign([ast.Name(name, ast.Store())], _runtime("missing", name)) for name in names]
        if isinstance(node, ast.Return):
            body.append(ast.Return(_runtime("missing", _label(node.value or node))))
        return ast.ExceptHandler(_runtime("Error").func, None, body)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function = node.func
        if _is_probe(node):
            assert isinstance(function, ast.Attribute)
            # The rest of the arguments are holders, which must not make stand-ins of their own.
            own = {"statement": 0, "evaluate": 1}.get(function.attr, len(node.args))
            node.args[:own] = map(self.visit, node.args[:own])
            return node
        if isinstance(function, ast.Name) and function.id in _NEED_THEIR_FRAME and not node.args:
            return node
        label = _label(function)
        if isinstance(function, ast.Attribute) and not _is_private(function.attr):
            call = _runtime("method", label, self.visit(function.value), function.attr)
        else:
            call = _runtime("call", label, self.visit(function))
        call.args += map(self.visit, node.args)
        for keyword in node.keywords:
            value = self.visit(keyword.value)
            call.keywords.append(
                ast.keyword(keyword.arg, value if keyword.arg else _runtime("keywords", value))
            )
        return call

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if _is_probe(node):
            return node
        if not isinstance(node.ctx, ast.Load) or _is_private(node.attr):
            return self.generic_visit(node)
        return _runtime("attribute", _label(node), self.visit(node.value), node.attr)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if isinstance(node.ctx, ast.Load):
            return _runtime("item", _label(node), self.visit(node.value), self.visit(node.slice))
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Store):
            node.value = placed(_runtime("slots", node.value), node)
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        self.generic_visit(node)
        pairs = zip(node.keys, node.values, strict=True)
        node.values = [value if key else placed(_runtime("keywords", value), node) for key, value in pairs]
        return node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        return _runtime(
            "operate", _label(node), _OPERATORS[type(node.op)], self.visit(node.left), self.visit(node.right)
        )

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) == 1 and isinstance(node.ops[0], ast.In | ast.NotIn):
            test = _runtime("is_in", self.visit(node.left), self.visit(node.comparators[0]))
            return test if isinstance(node.ops[0], ast.In) else ast.UnaryOp(ast.Not(), test)
        if len(node.ops) > 1 or type(node.ops[0]) not in _OPERATORS:
            return self.generic_visit(node)
        name = _OPERATORS[type(node.ops[0])]
        return _runtime("operate", _label(node), name, self.visit(node.left), self.visit(node.comparators[0]))

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        shape = _shape(node.targets[0])
        self.generic_visit(node)
        if shape:
            node.value = placed(_runtime("unpack", shape, node.value), node)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        label, name = _label(node.target), "i" + _OPERATORS[type(node.op)].rstrip("_")
        old = copy.deepcopy(node.target)
        old.ctx = ast.Load()
        new = _runtime("operate", label, name, self.visit(old), self.visit(node.value))
        return ast.Assign([self.visit(node.target)], new)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.value = node.value and self.visit(node.value)
        return node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return ast.Pass()

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        """On the way to the site it checks the machine or the arguments, as an `assert` does."""
        is_a_check = self._leads is not None and self._leads.is_on_the_way(node)
        return ast.Pass() if is_a_check else self.generic_visit(node)

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        pattern, node.pattern = node.pattern, ast.MatchAs()
        self.generic_visit(node)
        node.pattern = pattern
        return node

    def visit_If(self, node: ast.If | ast.IfExp) -> ast.AST:
        decision = self._decision(node.test, *preference(node, self._leads))
        self.generic_visit(node)
        node.test = placed(_runtime(*decision, node.test), node)
        return node

    visit_IfExp = visit_If

    def _decision(self, test: ast.AST, prefer: Any, leads: bool) -> tuple[Any, ...]:
        """The method of the runtime and its first arguments, for a test that is still as it was written."""
        self._tested.update(ast.walk(test))
        holders = self._leads.site.holders if self._leads and leads else ()
        is_a_cap = any(f"len({holder})" in ast.unparse(test) for holder in holders)
        return "decide", _label(test), prefer, leads, is_a_cap, _runtime("mark")

    def _role(self, loop: ast.AST) -> str:
        if self._leads and self._leads.repeats_the_step(loop):
            return "leading"
        return "training" if trains(loop) else "other"

    def visit_For(self, node: ast.For) -> ast.AST:
        start = _label(node.iter), _shape(node.target), self._role(node)
        self.generic_visit(node)
        node.iter = placed(_runtime("each", *start, node.iter), node)
        return node

    def visit_ListComp(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> ast.AST:
        roles = [self._role(node), *["other"] * len(node.generators)]
        starts = [(_label(loop.iter), _shape(loop.target)) for loop in node.generators]
        self.generic_visit(node)
        for loop, start, role in zip(node.generators, starts, roles, strict=False):
            loop.iter = placed(_runtime("each", *start, role, loop.iter), node)
        return node

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_While(self, node: ast.While) -> ast.AST:
        label, role, turn = _label(node.test), self._role(node), ast.Name("__turn__", ast.Load())
        goes_on = True if role == "leading" else ast.Compare(turn, [ast.Lt()], [ast.Constant(SHORT_LOOP)])
        decision = self._decision(node.test, goes_on, role == "leading")
        self.generic_visit(node)
        test = _runtime(*decision, node.test)
        leave = ast.If(ast.UnaryOp(ast.Not(), test), [*node.orelse, ast.Break()], [])
        turns = _runtime("each", label, None, role, _runtime("count"))
        return ast.For(ast.Name(turn.id, ast.Store()), turns, [leave, *node.body], [])

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        is_ours, label = _is_probe(node.context_expr), _label(node.context_expr)
        self.generic_visit(node)
        if not is_ours:
            node.context_expr = placed(_runtime("context", label, node.context_expr), node.context_expr)
        return node

    def visit_Import(self, node: ast.Import | ast.ImportFrom) -> list[ast.stmt]:
        def binding(name: str, request: tuple[str, str | None, int]) -> ast.stmt:
            call = ast.Call(ast.Name(IMPORTER, ast.Load()), [ast.Constant(part) for part in request], [])
            return ast.Assign([ast.Name(name, ast.Store())], call)

        return [binding(name, request) for name, request in imported(node) if name != "*"] or [ast.Pass()]

    visit_ImportFrom = visit_Import

    def _is_step(self, node: ast.AST) -> bool:
        return self._leads is not None and self._leads.is_step(node)

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        self.generic_visit(node)
        return _runtime("capture", node) if self._is_step(node) else node

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> ast.AST:
        labels = [None if _is_probe(decorator) else _label(decorator) for decorator in node.decorator_list]
        if not isinstance(node, ast.ClassDef):
            node.returns = None
        self.generic_visit(node)
        node.decorator_list = [
            placed(_runtime("decorator", label, decorator), node) if label else decorator
            for label, decorator in zip(labels, node.decorator_list, strict=True)
        ]
        if self._is_step(node):
            node.decorator_list.insert(0, placed(_runtime("capture").func, node))
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        is_module = any(getattr(member, "name", "") in _MODULE_METHODS for member in node.body)
        node.keywords = []
        self.visit_FunctionDef(node)
        node.bases = [placed(ast.Starred(_runtime("bases", is_module, *node.bases), ast.Load()), node)]
        return node


def imported(node: ast.Import | ast.ImportFrom) -> list[tuple[str, tuple[str, str | None, int]]]:
    """Each name that an import binds, with the module, the member and the number of leading dots."""
    if isinstance(node, ast.ImportFrom):
        return [
            (alias.asname or alias.name, (node.module or "", alias.name, node.level)) for alias in node.names
        ]
    modules = [
        (alias.asname, alias.name if alias.asname else alias.name.partition(".")[0]) for alias in node.names
    ]
    return [(name or module, (module, None, 0)) for name, module in modules]
