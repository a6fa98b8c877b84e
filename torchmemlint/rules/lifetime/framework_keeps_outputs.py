"""Transformers' `Trainer` or Lightning collects large outputs for a whole pass, though they are not needed.

Given `compute_metrics`, `Trainer` joins the logits of every evaluation batch on the device. For a language
model with 50,257 tokens, 16 examples of 32 positions came to 103 MB, and to 4 kB once
`preprocess_logits_for_metrics` took their `argmax`. `batch_eval_metrics` and `eval_accumulation_steps`
silence the rule too, though the last only moves them to the host. It is a suspect if the training arguments
are built in code that was not followed.

Before version 2.0, Lightning lists all that a step returns as soon as the module has the matching
`*_epoch_end` method, even an empty one: in 1.9.5, 40 steps with an output of 262 kB left 10.5 MB. The rule
reports the batch-sized entries that neither this method nor an `on_*_batch_end` hook reads.

## Bad

```python
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments


def evaluate(name, data, accuracy):
    model = AutoModelForCausalLM.from_pretrained(name)
    return Trainer(model, TrainingArguments(), eval_dataset=data, compute_metrics=accuracy).evaluate()
```

## Good

```python
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments


def evaluate(name, data, accuracy):
    model = AutoModelForCausalLM.from_pretrained(name)
    return Trainer(
        model,
        TrainingArguments(),
        eval_dataset=data,
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
    ).evaluate()
```
"""

from __future__ import annotations

import ast

import libcst as cst

from torchmemlint.analysis.flow.answers import NO, YES, Mark, mark, maybe
from torchmemlint.analysis.flow.lineage import ingredients, members
from torchmemlint.analysis.flow.modules import is_given
from torchmemlint.analysis.flow.sizes import is_language_model
from torchmemlint.analysis.values.base import Value
from torchmemlint.analysis.values.data import Arguments, Result, constant
from torchmemlint.analysis.values.objects import Ancestry, Class, Container, External, Instance
from torchmemlint.knowledge.libraries import find_hook, holds_models, lightning, transformers
from torchmemlint.project.modules import Scope
from torchmemlint.project.work import walk
from torchmemlint.rules.patterns import dotted, listed
from torchmemlint.rules.rule import FUNCTIONS, Rule
from torchmemlint.settings import AnalysisOptions

_TRAINERS = tuple(f"*.{name}" for name in sorted(transformers.TRAINERS))


class FrameworkKeepsOutputs(Rule):
    code, name = "TML406", "framework-keeps-outputs"
    summary = "A trainer collects large outputs needlessly"
    measure = "collected"
    watches = (*_TRAINERS, FUNCTIONS)

    @classmethod
    def wants(cls, scope: Scope, options: AnalysisOptions) -> bool:
        if scope.name in lightning.COLLECTED_FOR:
            return lightning.COLLECTED_FOR[scope.name] in scope.module.text
        return (
            not transformers.TRAINERS.isdisjoint(scope.called) and transformers.METRICS in scope.module.text
        )

    def visit_Call(self, node: cst.Call) -> None:
        """`Trainer(model, settings, compute_metrics=accuracy)`"""
        for building in self.flow.operations(node, *_TRAINERS):
            given, path = building.arguments, building.name
            model = given.get(0, "model")
            collects = _is_set(given, transformers.METRICS) and not _is_set(given, transformers.REDUCER)
            if not (model and collects and holds_models(path)) or given.double_starred:
                continue
            if is_language_model(model) or path.endswith(transformers.LANGUAGE_TRAINER):
                self.check_trainer(node, path, given.get(1, "args"))
            elif is_given(model):
                self.ask_callers(node)

    def check_trainer(self, node: cst.Call, path: str, settings: Value | None) -> None:
        call = settings.call if isinstance(settings, Result) else None
        if call and isinstance(call.callee, External) and call.callee.path.endswith(transformers.SETTINGS):
            is_limited = any(_is_set(call.arguments, name) for name in transformers.CHEAPER_EVALUATION)
            when = NO if is_limited or call.arguments.double_starred else YES
            trail = [mark(call.site, "no setting here limits what is collected")]
        elif path.endswith(transformers.GENERATING_TRAINER):
            return
        else:
            mentioned = (it.uses.attributes | it.uses.stored_attributes for it in self.module.scopes)
            is_limited = any(each & transformers.CHEAPER_EVALUATION for each in mentioned)
            when = NO if is_limited else maybe("a setting made elsewhere may limit what is collected")
            trail = []
        self.report(
            node,
            "this trainer collects a language model's logits for the whole evaluation set",
            when=when,
            cost="a value for each token at each position of each example piles up on the device",
            help="reduce them with `preprocess_logits_for_metrics`, or set `batch_eval_metrics`",
            trail=trail,
            ask_callers=when != YES,
        )

    def visit_Return(self, node: cst.Return) -> None:
        """`return {"loss": loss, "logits": logits}`, in a step of Lightning's."""
        flow, result, hook = self.flow, self.flow.value(node.value), self._hook()
        if not (node.value and result and hook) or (wanted := self._keys_read_by(hook)) is None:
            return
        wanted |= self._keys_for_callbacks()
        if isinstance(result, Container) and result.kind == "dict":
            unread = {key: cell.value for key, cell in result.cells.items() if key not in {"loss", *wanted}}
        else:
            unread = {} if wanted else {self.text(node.value): result}
        names = [
            key
            for key, each in unread.items()
            if isinstance(key, str) and each and flow.sizes.is_batch_sized(each)
        ]
        if names:
            report = self.report(
                node,
                f"Lightning keeps each step's {listed(names)}, which `{hook.name}` never reads",
                cost="a whole epoch's worth is in memory at its end",
                help=f"return only what `{hook.name}` reads, or remove that method if it does nothing",
                trail=[Mark(hook.module, hook.node, "Lightning lists every step's output for this method")],
                rests_on=(each for part in members(result) for each in ingredients(part, flow.frame.start)),
            )
            report.step = flow.scope.node

    def _hook(self) -> Scope | None:
        """The method for which this step's outputs are listed."""
        step = self.flow.scope.name
        match self.flow.frame.receiver:
            case Instance(cls=Class(ancestry=Ancestry() as ancestry)) if find_hook(ancestry.external, step):
                methods = (each for cls in ancestry.classes for each in cls.scope.children)
                return next(
                    (each for each in methods if each.name == lightning.COLLECTED_FOR.get(step)), None
                )
        return None

    def _keys_for_callbacks(self) -> set[object]:
        """What may be read after each step. One stage's step may hand on what another's returns."""
        hooks = (each for name in lightning.GIVEN_OUTPUTS for each in self.flow.project.methods(name))
        nodes = (node for hook in hooks for node in walk(hook.node))
        return {each.value for each in nodes if isinstance(each, ast.Constant)}

    def _keys_read_by(self, hook: Scope) -> set[object] | None:
        """The entries that it takes from the outputs. None if it may take any."""
        tree = self.syntax.tree_of(hook.module, hook.node)
        names, read = {each.arg for each in hook.parameters[1:]}, set[object]()
        nodes = list(self.syntax.walk(tree)) if tree else []
        explained: list[cst.CSTNode] = []
        for node in nodes:
            match node.for_in if isinstance(node, cst.BaseComp) else node:
                case cst.For(target=cst.Name()) | cst.CompFor(target=cst.Name()) as loop if (
                    dotted(loop.iter) in names
                ):
                    names.add(dotted(loop.target))
                    explained += [loop.target, loop.iter]
                case (
                    cst.Subscript(
                        slice=[cst.SubscriptElement(slice=cst.Index(value=cst.SimpleString() as key))]
                    ) as entry
                ):
                    if dotted(entry.value) in names:
                        read.add(key.evaluated_value)
                        explained.append(entry.value)
        return read if tree and all(each in explained for each in nodes if dotted(each) in names) else None


def _is_set(given: Arguments, name: str) -> bool:
    return name in given.keywords and constant(given.keywords[name]) not in (None, False)
