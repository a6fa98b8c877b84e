"""Names each module by its path from the variable that holds its model."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from ...census.frames import is_function, is_users_module, users_stack, variables
from ...census.literals import Source
from ...census.references import Layouts, tensor_field
from ...census.sizes import OUTSIDE, module_root
from .timeline import Layer

_BATCH_NORM = "torch.nn.modules.batchnorm._BatchNorm"
_SEQUENCES = (torch.nn.Sequential, torch.nn.ModuleList)
# A module, its parent, and the label that leads from that to it.
_Member = tuple[Any, Any, str]


class Layers:
    """It keeps no module, and runs none of their code."""

    def __init__(self, source: Source) -> None:
        self.rows: list[Layer] = []
        self.layouts = Layouts()
        self._source = source
        self._numbers: dict[tuple[int, int], int] = {}

    def number_of(self, module: Any) -> int | None:
        # One that is made for a single call may get another's id.
        return self._numbers.get((id(module), id(type(module))))

    def add_model_of(self, module: Any, is_outermost: bool, outer: int | None) -> Any:
        """Numbers all modules of the model that has this one, and returns that model."""
        name, model = self._variable_with(module) if is_outermost else (None, module)
        members = [it for it in self.members(model) if self.number_of(it[0]) is None]
        classes = {name for member, *_ in members for name in self.layouts.of(member).names}
        labels = {label for *_, label in members} | {f".<{name}>" for name in classes}
        self._source.read()
        shown = dict(zip(labels, self._source.shown((OUTSIDE, *labels), classes)[1:], strict=True))
        for member, parent, label in members:
            names = self.layouts.of(member).names
            own = shown[f".<{names[0]}>"].strip(".<>").rpartition(".")[2]
            if parent is not None:
                place = self.number_of(parent), shown[label]
            else:
                place = outer, name or (own if outer is None else f".<{own}>")
            self._numbers[id(member), id(type(member))] = len(self.rows)
            is_self = parent is None and name == ""
            # Only loading leaves this behind, whereas `name_or_path` comes with a configuration too.
            attributes = self.layouts.dict_of(member)
            is_pretrained = "_weight_conversions" in attributes
            uses_cache = self.layouts.dict_of(attributes.get("config")).get("use_cache") is True
            bases = self.bases(member)
            facts = names[0] not in bases, is_self, is_pretrained, uses_cache
            self.rows.append(Layer(*place, own, bases, *facts))
        return model

    def bases(self, item: Any) -> tuple[str, ...]:
        names = self.layouts.of(item).names
        return tuple(name for name in names if not is_users_module(name.rpartition(".")[0]))

    def members(self, model: Any) -> Iterator[_Member]:
        """Parents come first, and a shared module only once."""
        pending: list[_Member] = [(model, None, "")]
        seen = set()
        while pending:
            member = pending.pop()
            module = member[0]
            if id(module) not in seen and issubclass(type(module), torch.nn.Module):
                seen.add(id(module))
                yield member
                children: Any = self.layouts.dict_of(module).get("_modules")
                named = list(dict.items(children)) if issubclass(type(children), dict) else []
                pending += [(child, module, _label(module, name)) for name, child in reversed(named)]

    def tensors(self, module: Any, group: str) -> list[Any]:
        """`group` is "_parameters" or "_buffers"."""
        found: Any = self.layouts.dict_of(module).get(group)
        values = dict.values(found) if issubclass(type(found), dict) else ()
        return [value for value in values if issubclass(type(value), torch.Tensor)]

    def mode(self, module: Any, layer: int) -> tuple[bool, bool]:
        """Whether it is training, and whether it is a batch norm that goes by the batch's own statistics."""
        attributes = self.layouts.dict_of(module)
        is_training = attributes.get("training") is True
        if _BATCH_NORM not in self.rows[layer].bases:
            return is_training, False
        return is_training, is_training or not self.tensors(module, "_buffers")

    def buffer_versions(self, module: Any) -> int:
        """It changes if a buffer is replaced or written to, unless that is through `.data`."""
        buffers = (it for it in self.tensors(module, "_buffers") if not torch._C.TensorBase.is_inference(it))
        return hash(tuple((id(buffer), tensor_field(buffer, "_version")) for buffer in buffers))

    def _variable_with(self, module: Any) -> tuple[str | None, Any]:
        """The user's variable that holds the largest model with this module in it. A method's own is ""."""
        found: tuple[str | None, Any] = None, module
        most = 0
        for name, model in self._models_in_sight():
            members = [id(member) for member, *_ in self.members(model)]
            if id(module) in members and len(members) > most:
                found, most = (name, model), len(members)
        return found

    def _models_in_sight(self) -> Iterator[tuple[str, Any]]:
        for frame in reversed(users_stack(sys._getframe())):
            root = module_root(frame.f_globals.get("__name__", "__main__"))
            for name, item in variables(frame).items() if is_function(frame) else ():
                if issubclass(type(item), torch.nn.Module):
                    yield "" if _is_self(name, item, frame) else name, item
            for name, item in dict.copy(frame.f_globals).items():
                if issubclass(type(item), torch.nn.Module):
                    self._source.read()
                    yield self._source.shown((root, f".{name}"))[1][1:], item


def _is_self(name: str, item: Any, frame: FrameType) -> bool:
    code = frame.f_code
    methods = (vars(kind).get(code.co_name) for kind in type(item).__mro__)
    return code.co_varnames[:1] == (name,) and any(method is not None for method in methods)


def _label(parent: Any, name: str) -> str:
    # A `Sequential` can be given names too, and they may be the program's data.
    is_index = issubclass(type(parent), _SEQUENCES) and name.isdecimal() and int(name) < len(parent._modules)
    return f"[{name}]" if is_index else f".{name}"
