"""The rules' codes and names, and how each is confirmed at run time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

# What an experiment must show: memory that rises with each step, a higher peak, or lost time.
Symptom = Literal["growth", "peak", "time"]


@dataclass(frozen=True)
class RuleInfo:
    code: str
    name: str
    summary: str
    symptom: Symptom
    needs_gpu: bool = False


_RULES = (
    RuleInfo("TML101", "graph-in-total", "A total or moving average keeps every step's graph", "growth"),
    RuleInfo("TML102", "graph-in-container", "A container keeps every step's graph", "growth"),
    RuleInfo("TML103", "undetached-state", "State chains each step's graph to the next", "growth"),
    RuleInfo("TML104", "growing-tensor", "A tensor is grown by concatenation at each step", "growth"),
    RuleInfo("TML105", "retained-graph", "backward() retains a graph that nothing uses again", "peak"),
    RuleInfo("TML106", "inference-with-grad", "A model runs for inference with gradients on", "peak"),
    RuleInfo("TML107", "hook-not-removed", "Hooks are registered and never removed", "growth"),
    RuleInfo("TML108", "output-on-ctx", "An autograd Function keeps its own output on ctx", "peak"),
    RuleInfo("TML201", "move-in-loop", "The same module or tensor is moved at each step", "time", True),
    RuleInfo("TML202", "built-in-loop", "A layer, model or optimizer is built for each batch", "time"),
    RuleInfo("TML203", "empty-cache-in-loop", "empty_cache() is called for each batch", "time", True),
    RuleInfo("TML204", "outputs-on-device", "Outputs pile up on the device", "growth", True),
    RuleInfo("TML205", "view-keeps-base", "A kept slice keeps its whole tensor", "growth"),
    RuleInfo("TML206", "checkpoint-on-device", "A checkpoint takes up device memory", "peak", True),
    RuleInfo("TML207", "cache-keeps-model", "A function cache keeps models or tensors alive", "growth"),
    RuleInfo("TML208", "loader-tensors-kept", "Tensors from loader workers are kept uncopied", "growth"),
    RuleInfo("TML301", "lbfgs-history", "L-BFGS keeps its default history for a whole network", "peak"),
    RuleInfo("TML302", "oversized-layer", "A layer's weights come to gigabytes", "peak"),
    RuleInfo("TML303", "unbatched-forward", "A whole data set goes through the model at once", "peak"),
)

RULES: dict[str, RuleInfo] = {rule.code: rule for rule in _RULES}
