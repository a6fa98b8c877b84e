"""The layers of torch.nn: which have weights, and how many."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod

from torchmemlint.knowledge.library import words

Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Sizing:
    """A layer's leading arguments, and a lower bound on its weights given those that are constant."""

    arguments: tuple[str, ...]
    count: Callable[[Sizes], int]


def _product(*arguments: str) -> Sizing:
    return Sizing(arguments, lambda sizes: prod(sizes[name] for name in arguments))


def _recurrent(gates: int, *more: str) -> Sizing:
    def count(sizes: Sizes) -> int:
        width, directions = sizes["hidden_size"], 2 if sizes.get("bidirectional") else 1
        fed_back = sizes.get("proj_size") or width
        deeper = (sizes.get("num_layers", 1) - 1) * (directions + 1) * fed_back
        return gates * width * directions * (sizes["input_size"] + fed_back + deeper)

    return Sizing(("input_size", "hidden_size", *more), count)


def _convolution(dimensions: int) -> Sizing:
    def count(sizes: Sizes) -> int:
        kernel = prod([sizes.get("kernel_size", 1)] * dimensions)
        return sizes["in_channels"] * sizes["out_channels"] * kernel // max(sizes.get("groups", 1), 1)

    return Sizing(
        ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"), count
    )


GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
SIZINGS: dict[str, Sizing] = {
    "Linear": _product("in_features", "out_features"),
    "Bilinear": _product("in1_features", "in2_features", "out_features"),
    "Embedding": _product("num_embeddings", "embedding_dim"),
    "EmbeddingBag": _product("num_embeddings", "embedding_dim"),
    **{name: _recurrent(gates, "num_layers") for name, gates in GATES.items()},
    **{f"{name}Cell": _recurrent(gates) for name, gates in GATES.items()},
    **{f"Conv{dimensions}d": _convolution(dimensions) for dimensions in (1, 2, 3)},
}

# In eval mode these take another code path when gradients are off, and its results can differ.
FAST_PATH = words(
    """MultiheadAttention Transformer TransformerDecoder TransformerDecoderLayer TransformerEncoder
    TransformerEncoderLayer"""
)
_IN_EACH_DIMENSION = "BatchNorm ConvTranspose LazyBatchNorm LazyConv LazyConvTranspose LazyInstanceNorm"
# With their default arguments.
WEIGHTED = FAST_PATH.union(
    SIZINGS,
    (f"{name}{dimensions}d" for name in words(_IN_EACH_DIMENSION) for dimensions in (1, 2, 3)),
    words(
        """AdaptiveLogSoftmaxWithLoss GroupNorm LayerNorm LazyLinear LinearCrossEntropyLoss PReLU RMSNorm
        SyncBatchNorm"""
    ),
)
# The arguments that say whether a normalisation has weights.
WEIGHT_SWITCHES = ("affine", "elementwise_affine")
# Their output is as large as their input.
NORMALISATIONS = words("BatchNorm1d BatchNorm2d GroupNorm InstanceNorm2d LayerNorm PReLU RMSNorm")
OF_SEQUENCES = words("Conv1d Embedding GRU GRUCell LSTM LSTMCell RNN RNNCell")
GRAPH_PACKAGES = ("torch_geometric.nn.", "torch_geometric_temporal.nn.", "dgl.nn.")
POOLING = words("AvgPool2d MaxPool2d avg_pool2d max_pool2d")
CONTAINERS = frozenset({"ModuleDict", "ModuleList", "Sequential"})
RETURN_TUPLES = words("AdaptiveLogSoftmaxWithLoss GRU LSTM LSTMCell MultiheadAttention RNN")
TABLES = words("Embedding EmbeddingBag")
# Wrappers that stand for the module that they are given. The first kind has it in this attribute.
WRAPPED = "module"
PARALLEL = words("DataParallel DistributedDataParallel FullyShardedDataParallel")
WRAPPERS = words("compile convert_sync_batchnorm script spectral_norm weight_norm").union(PARALLEL)

# Methods that only a module has, so that whatever they are called on is one.
MODULE_METHODS = words(
    """children eval modules named_children named_modules named_parameters parameters register_forward_hook
    register_forward_pre_hook train"""
)
# What a module's methods give one by one.
WEIGHT_METHODS = frozenset({"parameters", "named_parameters"})
PART_METHODS = frozenset({"modules", "named_modules", "children", "named_children"})
# Any module gives its parts by name through this attribute, as a `ModuleDict` does itself.
TABLE_OF_PARTS = "_modules"
# What a `ModuleDict` calls them, and the builtins that the containers of weights stand for.
DICT_METHODS = {"values": "children", "items": "named_children", "get": "get_submodule"}
WEIGHT_CONTAINERS = {"ParameterList": "builtins.list", "ParameterDict": "builtins.dict"}
HOOK_METHODS = words(
    """register_backward_hook register_forward_hook register_forward_pre_hook register_full_backward_hook
    register_full_backward_pre_hook"""
)
# Methods that give the module back, and change nothing that matters here.
QUIET_METHODS = frozenset(
    {"apply", "zero_grad", "share_memory", "flatten_parameters", "save_hyperparameters"}
)
