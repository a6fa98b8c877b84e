"""The tables, compared with what torch does: every row, and every public function that has no row."""

import inspect
import re
from fnmatch import fnmatchcase
from importlib import import_module

import pytest
import torch
from analysis.probing import behaviour, built, first_call, live, output_of, public_functions, ties_receiver
from torch import nn

from torchmemlint.knowledge import torch_layers as layers
from torchmemlint.knowledge import torch_operations as operations
from torchmemlint.knowledge.torch_operations import Effect

pytestmark = pytest.mark.filterwarnings("ignore")

OWNERS = {"Tensor": torch.Tensor} | {
    name: import_module(name) for name in sorted(operations.OPERATION_PACKAGES)
}
BEHAVIOURS = {
    Effect.KEEPS: {"graph"},
    Effect.REDUCES: {"graph"},
    Effect.LOSS: {"graph"},
    Effect.JOINS: {"graph"},
    Effect.VIEWS: {"view"},
    Effect.CONVERTS: {"itself", "graph"},
    Effect.DETACHES: {"alias"},
    Effect.CUTS: {"integers", "floats"},
    Effect.EXTRACTS: {"python"},
}
# The analysis treats these as unknown, so it draws no conclusion from them. A new function of torch's must
# get a row or be added here.
LEFT_OUT = {
    "the interpreter has code for it": "backward cuda numpy xpu",
    "it depends on its arguments": """atleast_?d broadcast_tensors cartesian_prod meshgrid new unique
        unique_consecutive unpad_sequence""",
    "the name has two meanings": "cond unfold",
    "its results differ in kind": "*_ex frexp histogram* ldl_* lstsq lu lu_factor lu_unpack",
    "it makes a tensor from numbers": "fftfreq rfftfreq",
    "it has no derivative yet": "*_polynomial_* *bessel_* airy_ai",
    "it is for other layouts": """*_indices *sparse* coalesce dense_dim hspmm indices is_coalesced smm
        sspaddmm to_mkldnn to_padded_tensor values *quantize* int_repr q_* qscheme *pack*_sequence
        invert_permutation""",
    "it needs an accelerator": "*grouped_mm scaled_mm ipu mtia pin_memory record_stream",
    "it is about storage or hooks": "storage storage_type untyped_storage register_*hook retain_grad",
    "it is internal or obsolete": """*_copy sym_* unsafe_* as_subclass assert_int_or_pair bind
        boolean_dispatch const_data_ptr conv_tbc dim_order hash_tensor has_torch_function* index
        is_distributed module_load multi_head_attention_forward nonzero_static reinforce resize resize_as
        segment_reduce slice_inverse symeig""",
}
LAYERS = {
    name: each
    for name, each in vars(nn).items()
    if inspect.isclass(each)
    and issubclass(each, nn.Module)
    and name not in layers.CONTAINERS | layers.WRAPPERS
    if not name.endswith("Base") and name not in ("Container", "Module", "ParameterDict", "ParameterList")
}


def fits(effect, seen):
    if effect is Effect.RANKS:
        return seen in ("graph", ("graph", "integers"))
    return set(seen if isinstance(seen, tuple) else [seen]) <= BEHAVIOURS[effect]


def spellings(name):
    """One without documentation, beside one that has it, is a raw kernel or says that it was removed."""
    found = {label: getattr(owner, name, None) for label, owner in OWNERS.items()}
    found = {label: each for label, each in found.items() if inspect.isroutine(each)}
    return {label: each for label, each in found.items() if each.__doc__} or found


@pytest.mark.parametrize("effect", Effect, ids=lambda effect: effect.name)
def test_each_row_holds_in_every_spelling(effect):
    wrong = {}
    for name in (name for name, listed in operations.OPERATIONS.items() if listed is effect):
        assert spellings(name), name
        for label, function in spellings(name).items():
            call = first_call(function, name)
            seen = behaviour(*call) if call else "refuses every call"
            if not fits(effect, seen):
                wrong[f"{label}.{name}"] = seen
    assert wrong == {}


@pytest.mark.parametrize("label", OWNERS)
def test_each_public_function_has_a_row_or_a_reason(label):
    patterns = " ".join(LEFT_OUT.values()).split()
    missing = [
        name
        for name in public_functions(OWNERS[label]).keys() - operations.OPERATIONS.keys()
        if not name.endswith("_") and not any(fnmatchcase(name, pattern) for pattern in patterns)
    ]
    assert sorted(missing) == []


def test_what_is_said_to_have_no_derivative_has_none():
    patterns = LEFT_OUT["it has no derivative yet"].split()
    for name, function in public_functions(torch.special).items():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            assert behaviour(*first_call(function, name)) == "floats", name


def test_a_telling_method_is_a_method():
    assert operations.TELLING_METHODS.keys() <= public_functions(torch.Tensor).keys()


@pytest.mark.parametrize(("name", "effect"), operations.ATTRIBUTES.items())
def test_attribute(name, effect):
    tensor = live(3, 3) * 1j
    assert fits(effect, behaviour(tensor, getattr(tensor, name)))


def test_the_in_place_methods_that_take_on_a_graph_are_the_listed_ones():
    in_place = [name for name in public_functions(torch.Tensor) if name.endswith("_")]
    assert set(filter(ties_receiver, in_place)) == operations.IN_PLACE >= operations.OVERWRITES


def test_the_arguments_that_say_where_to_write_are_those_of_torchs_schemas():
    for name in operations.IN_PLACE:
        packet = getattr(torch.ops.aten, name)
        _, *arguments = getattr(packet, packet.overloads()[0])._schema.arguments
        places = sum(each.name in ("dim", "index", "indices", "mask") for each in arguments)
        assert operations.PLACE_ARGUMENTS.get(name, 0) == places, name


def test_factories_make_host_tensors_with_no_graph():
    special = {
        "from_numpy": (torch.ones(2).numpy(),),
        "full": ((2,), 1.0),
        "linspace": (0, 1, 2),
        "logspace": (0, 1, 2),
        "randint": (2, (2,)),
    }
    for name in operations.FACTORIES | operations.LEGACY_TYPES:
        tensor = getattr(torch, name)(*special.get(name, (2,)))
        assert (tensor.device.type, tensor.requires_grad) == ("cpu", False), name


def test_the_casts_that_cut_the_graph_are_the_listed_ones():
    dtypes = [name for name, each in vars(torch).items() if isinstance(each, torch.dtype)]
    # Nothing can be cast to a type that is packed or quantised.
    types = operations.LEGACY_TYPES.union(
        name for name in dtypes if not re.search(r"^q|bit|int[1-7]$|x2", name)
    )
    cutting = {name for name in types if not live(2).type(getattr(torch, name)).requires_grad}
    assert cutting == operations.INTEGER_TYPES


@pytest.mark.parametrize(("name", "keeps_graph"), operations.DISTRIBUTION_METHODS.items())
def test_distribution_method(name, keeps_graph):
    method = getattr(torch.distributions.Normal(live(2), live(2)), name)
    result = method(torch.zeros(2)) if name == "log_prob" else method()
    assert result.requires_grad == keeps_graph


def test_the_layers_with_weights_are_the_listed_ones():
    assert {name for name, layer in LAYERS.items() if list(built(layer).parameters())} == layers.WEIGHTED


def test_a_layer_with_weights_starts_a_graph_and_gives_a_tuple_if_listed():
    outputs = {name: output_of(LAYERS[name]) for name in layers.WEIGHTED}
    assert {name for name, each in outputs.items() if isinstance(each, tuple)} == layers.RETURN_TUPLES
    for name, output in outputs.items():
        assert (output[0] if name in layers.RETURN_TUPLES else output).requires_grad, name


@pytest.mark.parametrize("name", layers.SIZINGS)
def test_a_layer_has_the_weights_that_its_sizes_say(name):
    sizing = layers.SIZINGS[name]
    sizes = dict(zip(sizing.arguments, (6, 4, 3, 1, 0, 1, 2), strict=False))
    if "num_layers" in sizes:
        sizes["bidirectional"] = True
    layer = getattr(nn, name)(**sizes)
    assert sizing.count(sizes) == sum(p.numel() for key, p in layer.named_parameters() if "weight" in key)


def test_the_methods_of_modules_exist_and_tensors_lack_them():
    names = layers.MODULE_METHODS | layers.WEIGHT_METHODS | layers.PART_METHODS | layers.HOOK_METHODS
    assert names <= set(dir(nn.Module)) - set(dir(torch.Tensor))
