"""Runs each program from the same seed, and prints a digest of its weights and what it printed."""

import contextlib
import hashlib
import io
import json
import re
import runpy
import sys

import torch


def run(path):
    weights = []
    hook = torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda *args: weights.append(args[2])
    )
    torch.manual_seed(0)
    with hook, contextlib.redirect_stdout(io.StringIO()) as printed:
        variables = runpy.run_path(path, run_name="__main__")
    weights += [
        value
        for value in variables.values()
        if torch.is_tensor(value) and value.is_leaf and value.grad is not None
    ]
    tensors = [tensor for weight in weights if weight is not None for tensor in (weight, weight.grad)]
    digest = hashlib.sha256(
        b"".join(tensor.detach().numpy().tobytes() for tensor in tensors if tensor is not None)
    )
    # That a tensor prints its `grad_fn` is the leak itself.
    text = re.sub(r",\s+grad_fn=<\w+>", "", printed.getvalue())
    return {"weights": len(weights), "digest": digest.hexdigest(), "printed": text}


if __name__ == "__main__":
    torch.set_printoptions(precision=10)
    print(json.dumps({path: run(path) for path in sys.argv[1:]}))
