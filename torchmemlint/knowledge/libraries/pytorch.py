"""torch's own classes. Its operations and layers have tables of their own."""

from torchmemlint.knowledge.library import Hook, Library, each, words

LIBRARY = Library(
    words("torch"),
    factories=r"torch\.(hub\.load|jit\.load|optim\.swa_utils\.AveragedModel)",
    restoring=r"torch\.jit\.load",
    module_bases=r"torch\.(nn\.(?!.*(Parameter|Function)$).+|jit\.ScriptModule)",
    hooks={"Function": each(Hook(grad=False, repeats=False), "forward backward")},
    tree_maps={"tree_map": (0, 1), "tree_map_only": (1, 2)},
    backward_methods=words("backward"),
    # Of GradScaler, and of Apex before it.
    passing_methods=words("scale scale_loss"),
)
