"""What names suggest. A name only breaks a tie: whatever the code shows comes first."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache

from torchmemlint.knowledge.library import words


class Guess:
    def __init__(self, pattern: str, taken_for: str) -> None:
        self.taken_for = taken_for
        self.means: Callable[[str], bool] = lru_cache(8192)(lambda name: bool(re.fullmatch(pattern, name)))

    def assumption(self, name: str) -> str:
        """What a finding that rests on the guess says about it."""
        return f"`{name}` is taken for {self.taken_for}"


MODEL = Guess(r"_?(model|net|network)|\w+_(net|network)", "a module")
# Enough for a suspect.
LIKELY_MODEL = Guess(r"\w+_model|model_?\w", "a module")
LOSS = Guess(r"_?(criterion|loss_fn|loss_fct|loss_func|loss_function)", "a loss")
LOADER = Guess(r"(?i)\w*loader(s|_\w*(train|val|valid|test|eval))?|(\w+_)?dl", "a data loader")
DEVICE = Guess(r"(?i)\w*device\w*|\w*rank|gpu\w*", "an accelerator")
OUT_OF_MEMORY_TEST = Guess(r"(?i)(\w*_)?(oom|out_of_memory)(_\w*|error)?", "a test for running out of memory")
# These can only hold a finding back, and only for code whose source is not in the project.
DTYPE = Guess(r"(?i)\w*(dtype|type|precision|format)", "a type")
INFERENCE_METHOD = Guess(
    r"act|\w*(predict|sampl|infer|translate|transcribe|search|generat|detect|init|reset)\w*",
    "a method that turns gradients off",
)
FREEZER = Guess(
    r"(?i).*((?<!un)freeze|requires_grad|(disable|no|stop)_grad|quantize).*", "a call that freezes"
)

GRAD_SWITCHES = words("no_grad inference_mode")

# In a file that imports one of these, a name does not make a torch module.
RIVAL_PACKAGES = words(
    "chainer flax jax keras megengine mindspore mlx mxnet oneflow paddle tensorflow tinygrad"
)
# Methods that only show or record their arguments, on any receiver.
REPORTING_METHODS = words(
    """add_histogram add_image add_images add_scalar add_scalars debug error format info join log log_dict
    log_metric log_metrics print save set_description set_postfix warning write"""
)

META_CONTEXTS = words("init_empty_weights")
# What a pasted fragment means by a name that it never imports.
USUAL_IMPORTS = {
    "torch": "torch",
    "nn": "torch.nn",
    "F": "torch.nn.functional",
    "np": "numpy",
    "tqdm": "tqdm.tqdm",
}
