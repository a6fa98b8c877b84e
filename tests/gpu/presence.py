import ctypes.util
import sys

import pytest


def _has_gpu():
    # Importing torch takes seconds, and without the driver there is no need.
    if sys.platform == "linux" and not ctypes.util.find_library("cuda"):
        return False
    import torch

    return torch.cuda.is_available()


needs_a_gpu = pytest.mark.skipif(not _has_gpu(), reason="needs a real CUDA device")
