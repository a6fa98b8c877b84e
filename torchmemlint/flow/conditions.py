"""Tests of `if` statements and expressions: which are settled, and what each side may assume."""

from __future__ import annotations

from collections.abc import Callable

from torchmemlint.flow import names, tensors
from torchmemlint.flow.joins import branch
from torchmemlint.flow.machine import Machine
from torchmemlint.flow.sites import Guard
from torchmemlint.flow.tags import Kind, Op
from torchmemlint.flow.values import UNSET, Value
from torchmemlint.syntax import nodes as n

_TYPES = {
    "list": Kind.LIST,
    "tuple": Kind.LIST,
    "dict": Kind.DICT,
    "Mapping": Kind.DICT,
    "Sequence": Kind.LIST,
}
_PLAIN_TYPES = ("int", "float", "str", "bool", "ndarray", "Number", "bytes")
_TENSOR_ATTRIBUTES = ("item", "detach", "grad_fn", "requires_grad", "data", "cpu")


def choose(m: Machine, test: n.Expr, then: Callable[[], object], otherwise: Callable[[], object]) -> object:
    """Follow whichever sides `test` allows. Returns the key that held for `then`, if there is one."""
    holds = True
    while isinstance(test, n.Unary) and test.op == "Not":
        test, holds = test.operand, not holds
    value = m.evaluate(test)
    subject = _tensor_test_subject(test)
    key, affirms = value.states or (value, True)
    holds = holds == affirms
    settled = truth(value)
    if settled is None:
        settled = next((guard.holds for guard in m.context.guards if guard.key == key), None)
    elif not _is_type_test(test):
        m.frame.specialised.append(m.statement)
    if settled is not None:
        (then if settled == holds else otherwise)()
        return None

    def side(follow: Callable[[], object], test_holds: bool) -> tuple[Guard, Callable[[], object]]:
        def run() -> None:
            if subject and test_holds != affirms:
                _narrow_to_other_than_tensor(m, subject)
            if key is m.training and not test_holds and m.context.grad:
                # Code for evaluation mode is usually called with gradients off.
                m.context = m.context._replace(grad=None)
            follow()

        return Guard(key, test_holds), run

    branch(m, [side(then, holds), side(otherwise, not holds)])
    return key if holds else None


def truth(value: Value) -> bool | None:
    return None if value.const is UNSET else bool(value.const)


def _is_type_test(test: n.Expr) -> bool:
    return isinstance(test, n.Call) and n.last_name(test.func) in ("isinstance", "is_tensor", "hasattr")


def _tensor_test_subject(test: n.Expr) -> n.Expr | None:
    """`x`, if the test is true of every tensor `x` that has a graph."""
    if isinstance(test, n.Logical) and test.op == "And":
        return _tensor_test_subject(test.left)
    if isinstance(test, n.Attr) and test.name in ("requires_grad", "grad_fn"):
        return test.value
    if isinstance(test, n.Compare) and test.op in ("Is", "Equal") and n.last_name(test.right) == "Tensor":
        return test.left.args[0].value if isinstance(test.left, n.Call) and test.left.args else None
    if not isinstance(test, n.Call) or not test.args or not _is_type_test(test):
        return None
    kinds = test.args[-1].value
    is_about_tensors = (
        n.last_name(test.func) == "is_tensor"
        or any(name.endswith(("Tensor", "Variable")) for name in _type_names(kinds))
        or (isinstance(kinds, n.Const) and kinds.value in _TENSOR_ATTRIBUTES)
    )
    return test.args[0].value if is_about_tensors else None


def _narrow_to_other_than_tensor(m: Machine, subject: n.Expr) -> None:
    value = m.frame.seen.get(subject)
    if isinstance(subject, n.Name) and value and value.identity.kind in (Kind.UNKNOWN, Kind.TENSOR):
        narrowed = tensors.cut(m, [value], Kind.UNKNOWN)
        narrowed.op = Op.DETACH
        m.write(names.variable(m, subject.id), narrowed)


def _type_names(kinds: n.Expr) -> list[str]:
    if isinstance(kinds, n.Sequence):
        return [n.last_name(kind) for kind in kinds.items]
    if isinstance(kinds, n.Binary):
        return [*_type_names(kinds.left), *_type_names(kinds.right)]
    return [n.last_name(kinds)]


def settle_type_test(m: Machine, test: n.Call) -> bool | None:
    """The outcome of `isinstance` or `torch.is_tensor`, where the value's kind is known."""
    name = n.last_name(test.func)
    if name not in ("isinstance", "is_tensor") or not test.args:
        return None
    value = m.frame.seen[test.args[0].value]
    kind = value.identity.kind
    wanted = ["Tensor"] if name == "is_tensor" else _type_names(test.args[-1].value)
    if value.op is Op.CARRY or kind not in (Kind.TENSOR, Kind.LIST, Kind.DICT) or value.position is not None:
        return None
    if kind is Kind.TENSOR and value.op is Op.FORWARD:
        return None
    if kind is Kind.TENSOR and "Tensor" in wanted:
        return True
    if kind is not Kind.TENSOR and value.identity.type_name in wanted:
        return True
    others = [
        _TYPES.get(each, Kind.PLAIN if each in _PLAIN_TYPES else Kind.TENSOR if each == "Tensor" else kind)
        for each in wanted
    ]
    return False if kind not in others else None
