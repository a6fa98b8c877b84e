"""Accelerate and DeepSpeed, where the user owns the loop."""

from torchmemlint.knowledge.library import Library, words

LIBRARY = Library(
    words("accelerate deepspeed"),
    tree_maps={"recursively_apply": (0, 1)},
    backward_methods=words("backward"),
    wrapping_methods=words("prepare prepare_model prepare_data_loader unwrap_model"),
    passing_methods=words("gather_for_metrics pad_across_processes"),
)
# An accelerator's attribute: true in the rounds that step the optimizer.
IS_UPDATING = "sync_gradients"
