"""Methods that a framework calls once per step, and the grad mode that it calls them in."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Hook:
    grad: bool = True
    # False for a method that is listed only for its grad mode.
    repeats: bool = True
    # The framework calls backward() on what it returns.
    returns_loss: bool = False
    # The position, after `self`, of an argument that carries a graph.
    live_argument: int | None = None


@dataclass(frozen=True)
class Framework:
    packages: frozenset[str]
    bases: frozenset[str]
    hooks: dict[str, Hook]


def _hooks(hook: Hook, names: str) -> dict[str, Hook]:
    return dict.fromkeys(names.split(), hook)


_STAGES = ("validation", "test", "predict")
LIGHTNING = frozenset({"lightning", "pytorch_lightning"})
DESCRIBED_PACKAGES = LIGHTNING | {"accelerate", "ignite", "torch", "torchmetrics", "transformers"}

FRAMEWORKS = (
    Framework(
        LIGHTNING,
        frozenset({"LightningModule", "Callback"}),
        {
            "training_step": Hook(returns_loss=True),
            **_hooks(
                Hook(),
                """on_train_batch_start on_train_batch_end backward on_before_backward on_after_backward
                optimizer_step on_before_optimizer_step configure_gradient_clipping on_before_zero_grad
                optimizer_zero_grad""",
            ),
            **{
                name: Hook(grad=False)
                for stage in _STAGES
                for name in (f"{stage}_step", f"on_{stage}_batch_start", f"on_{stage}_batch_end")
            },
            **{
                name: Hook(grad=False, repeats=False)
                for stage in _STAGES
                for edge in ("start", "end")
                for name in (f"on_{stage}_{edge}", f"on_{stage}_epoch_{edge}", f"{stage}_epoch_end")
            },
        },
    ),
    Framework(
        frozenset({"transformers", "trl"}),
        frozenset({"Trainer", "Seq2SeqTrainer", "SFTTrainer", "TrainerCallback"}),
        {
            "compute_loss": Hook(returns_loss=True),
            **_hooks(
                Hook(),
                """training_step prediction_step on_prediction_step on_step_begin on_step_end on_substep_end
                on_pre_optimizer_step on_optimizer_step""",
            ),
        },
    ),
    Framework(
        frozenset({"torchmetrics", "ignite"}),
        frozenset({"Metric"}),
        {"update": Hook(grad=False), "compute": Hook(grad=False, repeats=False)},
    ),
    Framework(frozenset({"torch"}), frozenset({"Function"}), _hooks(Hook(False, False), "forward backward")),
)

FORWARD = Hook(live_argument=0)
STEP_NAMES = frozenset(
    name for framework in FRAMEWORKS for name, hook in framework.hooks.items() if hook.repeats and hook.grad
)
EVALUATION_STEP_NAMES = frozenset(f"{stage}_step" for stage in _STAGES)

# Methods of Accelerate, Fabric, DeepSpeed, Lightning, Apex and GradScaler, whatever the receiver is called.
BACKWARD_METHODS = frozenset({"backward", "manual_backward"})
SCALING_METHODS = frozenset({"scale", "scale_loss"})
WRAPPING_METHODS = frozenset(
    {"prepare", "prepare_model", "setup_module", "setup_dataloaders", "unwrap_model"}
)
GATHERING_METHODS = frozenset({"gather_for_metrics", "pad_across_processes"})

# Ignite runs the function given to this class once per batch, and then the iteration's handlers.
IGNITE_ENGINE = "Engine"
IGNITE_ITERATION_EVENT = "ITERATION_COMPLETED"


def find_hook(bases: Iterable[str], method: str) -> Hook | None:
    """How a framework calls `method` of a class with these dotted library bases."""
    for base in bases:
        for framework in FRAMEWORKS:
            is_its = (
                base.partition(".")[0] in framework.packages and base.rpartition(".")[2] in framework.bases
            )
            if is_its and method in framework.hooks:
                return framework.hooks[method]
    return None


def is_module_base(base: str) -> bool:
    package, name = base.partition(".")[0], base.rpartition(".")[2]
    if package == "torch":
        return (
            base.startswith("torch.nn.") and name not in ("Parameter", "Function")
        ) or name == "ScriptModule"
    return name == "LightningModule" or (
        package == "transformers" and "Model" in name and "Output" not in name
    )
