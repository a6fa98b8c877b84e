"""Lightning and Fabric."""

from torchmemlint.knowledge.library import Hook, Library, each, words

_STAGES = ("validation", "test", "predict")
_HOOKS = {
    "training_step": Hook(returns_loss=True),
    "on_train_batch_end": Hook(follows="training_step"),
    **each(
        Hook(),
        """on_train_batch_start backward on_before_backward on_after_backward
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
}
# A callback gets the trainer and the module first. Only the loss among a step's outputs is detached.
_CALLBACK_HOOKS = {
    **{
        name: Hook(hook.grad, hook.repeats, module_argument=1, follows=hook.follows)
        for name, hook in _HOOKS.items()
    },
    "on_before_backward": Hook(module_argument=1, live_argument=2),
}

LIBRARY = Library(
    words("lightning pytorch_lightning lightning_fabric lightning_utilities"),
    module_bases=r".*\.LightningModule",
    hooks={
        "LightningModule": {**_HOOKS, "on_before_backward": Hook(live_argument=0)},
        "Callback": _CALLBACK_HOOKS,
    },
    tree_maps={"apply_to_collection": (2, 0)},
    backward_methods=words("backward manual_backward"),
    wrapping_methods=words("setup_module setup_dataloaders"),
)

# Steps that run again in each epoch of `fit`.
EACH_EPOCH = words("training_step validation_step")
# Before 2.0, a step's outputs are listed for a whole pass if the module has this method.
COLLECTED_FOR = {f"{stage}_step": f"{stage}_epoch_end" for stage in ("training", "validation", "test")}
# A module's or a callback's hooks that are given the outputs of each step.
GIVEN_OUTPUTS = words("on_train_batch_end on_validation_batch_end on_test_batch_end")
