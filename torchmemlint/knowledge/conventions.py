"""What names suggest, for things that cannot be resolved. Whatever is resolved beats these."""

from __future__ import annotations

import re
import sys

MODEL_NAME = re.compile(r"_?(model|net|network)|\w+_(net|network)")
LOSS_NAME = re.compile(r"_?(criterion|loss_fn|loss_fct|loss_func|loss_function)")
# A module that is known to be one, but whose class is not, and that has no weights if it is called so.
MEASURE_NAME = re.compile(r"(loss|criterion)|metric|acc", re.I)
LOADER_NAME = re.compile(r"\w*loader(_\w*(train|val|valid|test|eval))?|(\w+_)?dl", re.I)
DEVICE_NAME = re.compile(r"\w*device\w*|\w*rank|gpu\w*", re.I)
# A function that may run a backward pass through its arguments, or freeze them.
DIFFERENTIATES = re.compile(r"backward|backprop|grad|optim|minimi[sz]e|^_?(step|train\w*|update_\w+)$", re.I)
FREEZES = re.compile(r"(?<!un)freeze|requires_grad|(disable|no|stop)_grad|quantize", re.I)
GRAD_SWITCHES = frozenset({"no_grad", "inference_mode", "set_grad_enabled"})

# Members of a model's output that carry its graph.
LIVE_OUTPUTS = frozenset(
    ["attentions", "hidden_states", "last_hidden_state", "logits", "loss", "past_key_values", "pooler_output"]
)

TORCH_PACKAGES = frozenset(
    [
        "accelerate",
        "deepspeed",
        "diffusers",
        "ignite",
        "lightning",
        "peft",
        "pytorch_lightning",
        "timm",
        "torch",
        "torchaudio",
        "torchmetrics",
        "torchvision",
        "transformers",
        "trl",
    ]
)
RIVAL_PACKAGES = frozenset(
    [
        "chainer",
        "flax",
        "jax",
        "keras",
        "megengine",
        "mindspore",
        "mlx",
        "mxnet",
        "oneflow",
        "paddle",
        "tensorflow",
        "tinygrad",
    ]
)
RIVAL_ALIASES = RIVAL_PACKAGES | {"tf", "jnp", "mx"}
# Packages that never run a backward pass through what they are given.
DATA_PACKAGES = sys.stdlib_module_names | frozenset(
    [
        "PIL",
        "cv2",
        "matplotlib",
        "mlflow",
        "numpy",
        "pandas",
        "scipy",
        "seaborn",
        "sklearn",
        "tensorboardX",
        "tqdm",
        "wandb",
    ]
)
# Methods that only show or record their arguments, on any receiver.
REPORTING_METHODS = frozenset(
    [
        "add_histogram",
        "add_image",
        "add_images",
        "add_scalar",
        "add_scalars",
        "debug",
        "error",
        "format",
        "info",
        "join",
        "log",
        "log_dict",
        "log_metric",
        "log_metrics",
        "print",
        "save",
        "set_description",
        "set_postfix",
        "warning",
        "write",
    ]
)
