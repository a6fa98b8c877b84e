"""Whether a step keeps a graph depends on what was set up before it: modes, frozen weights and helpers."""

import contextlib

import pytest
import torch
from analysis_support import check

START = """\
import contextlib
import torch
model = torch.nn.Linear(4, 4)
loader = torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=4)
kept = []
def collect():
    for x in loader:
        kept.append(model(x))
"""


def keeps_a_graph(text):
    names = {}
    with torch.enable_grad():
        exec(text, names)
    return names["kept"][-1].grad_fn is not None


def codes(text):
    return [finding.code for finding in check(text)]


@pytest.mark.parametrize(
    ("code", "leaks"),
    [
        ("torch.no_grad().__enter__()\ncollect()", False),
        ("off = torch.no_grad()\noff.__enter__()\noff.__exit__(None, None, None)\ncollect()", True),
        ("with contextlib.ExitStack() as stack:\n stack.enter_context(torch.no_grad())\n collect()", False),
        ("with contextlib.ExitStack() as stack:\n stack.enter_context(torch.no_grad())\ncollect()", True),
        ("with torch.set_grad_enabled(mode=not True): collect()", False),
        ("torch.inference_mode()(collect)()", False),
        ("collect = torch.no_grad(collect)\ncollect()", False),
        ("torch.no_grad()(print)()\ncollect()", True),
        ("off = torch.no_grad()\n@off\ndef go(): collect()\ngo()", False),
    ],
)
def test_a_grad_mode_can_be_entered_without_its_own_with(code, leaks):
    assert keeps_a_graph(START + code) == leaks
    assert codes(START + code) == ["TML102"] * leaks


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("code", "leaks"),
    [
        ("for p in model.parameters(): p.detach_()", False),
        ("for p in model.parameters(): p.detach_().requires_grad_()", True),
        ("for p in itertools.chain(other.parameters(), model.parameters()): p.requires_grad = False", False),
        ("for p in list(other.parameters()) + list(model.parameters()): p.requires_grad = False", False),
        ("for p in itertools.chain(other.parameters(), other.parameters()): p.requires_grad = False", True),
        ("for m in model.modules():\n for p in m.parameters(): p.requires_grad = False", False),
        (
            "for m in model.modules():\n if m is other:\n  for p in m.parameters(): p.requires_grad = False",
            True,
        ),
        ("model = copy.deepcopy(model.requires_grad_(False))", False),
        ("model = copy.deepcopy(model.requires_grad_(False)).requires_grad_()", True),
        ("copy.deepcopy(model).requires_grad_(False)", True),
        ("model = torch.nn.Sequential(model.requires_grad_(False), torch.nn.ReLU())", False),
        ("model = torch.nn.Sequential(model.requires_grad_(False), other)", True),
        ("model.weight.requires_grad = False", True),
        ("model = torch.jit.freeze(torch.jit.script(model.eval()))", False),
    ],
)
def test_a_model_is_frozen_however_its_weights_are_reached(code, leaks):
    text = f"{START}import copy, itertools\nother = torch.nn.Linear(4, 4)\n{code}\ncollect()"
    assert keeps_a_graph(text) == leaks
    assert codes(text) == ["TML102"] * leaks


EITHER_SWITCH = "torch.no_grad if hasattr(torch, 'a') else torch.inference_mode"
WRAPPER = "def wrap(f):\n return lambda v: f(v){}\n@wrap\ndef cut(v): return v"


@pytest.mark.parametrize(
    ("cut", "leaks"),
    [
        ("def cut(v): return v.detach() if v.requires_grad else v", False),
        ("def cut(v): return v if v.requires_grad else v.detach()", True),
        ("def cut(v):\n if v.grad_fn is not None: v = v.detach()\n return v", False),
        ("def cut(v):\n if v.grad_fn is None: v = v.detach()\n return v", True),
        ("def cut(v): return v.detach() if type(v) is torch.Tensor else v", False),
        ("def cut(v): return v.detach() if type(v) != torch.Tensor else v", True),
        ("def cut(v):\n match v:\n  case torch.Tensor(): return v.detach()\n  case _: return v", False),
        ("def cut(v):\n match v:\n  case list(): return []\n  case _: return v", True),
        (WRAPPER.format(".detach()"), False),
        (WRAPPER.format(""), True),
        (f"off = {EITHER_SWITCH}\n@off()\ndef cut(v): return v + 1", False),
    ],
)
def test_a_helper_may_cut_the_graph_under_a_condition_or_in_a_decorator(cut, leaks):
    text = f"{START.replace('model(x)', 'cut(model(x))')}{cut}\ncollect()"
    assert keeps_a_graph(text) == leaks
    assert codes(text) == ["TML102"] * leaks


STRATEGY = """\
import torch
class Strategy:
    def __init__(self):
        self.model = torch.nn.Linear(4, 4)
        self.extra = None
    def clean_up(self):
        self.extra = None
        self.loss = torch.zeros(1)
    def train(self, loader):
        for x in loader:
            {reset}
            if self.extra is not None:
                print(self.extra)
            self.loss += self.model(x).sum()
            self.loss.backward(retain_graph={retains})
"""


@pytest.mark.parametrize(("reset", "leaks"), [("self.loss = torch.zeros(1)", False), ("pass", True)])
def test_a_method_that_ran_earlier_does_not_undo_an_assignment_of_the_step(reset, leaks):
    assert ("TML101" in codes(STRATEGY.format(reset=reset, retains=leaks))) == leaks


def test_the_stub_of_a_protocol_does_not_return_none():
    text = """\
import typing
class Logs(typing.Protocol):
    def is_logging(self) -> bool: ...
class Training(Logs):
    def train(self, model, loader):
        losses = []
        for x in loader:
            loss = model(x)
            loss.backward()
            if self.is_logging():
                losses.append(loss)
        print(losses)
"""
    assert codes(text) == ["TML102"]


@pytest.mark.parametrize(
    ("made", "leaks"),
    [
        ("peft.PeftModel.from_pretrained(model, 'lora')", False),
        ("peft.PeftModel.from_pretrained(model, 'lora', is_trainable=True)", True),
        ("peft.PeftModelForCausalLM.from_pretrained(model, 'lora', 'default', True)", True),
        ("peft.AutoPeftModelForCausalLM.from_pretrained('lora')", False),
        ("peft.AutoPeftModel.from_pretrained('lora', 'default', True)", True),
        ("peft.get_peft_model(model, config)", True),
        ("torch.jit.load('saved.pt').eval()", False),
    ],
)
def test_a_model_that_is_or_may_be_loaded_frozen_is_not_blamed(made, leaks):
    assert codes(f"{START}import peft\nmodel = {made}\ncollect()") == ["TML102"] * leaks


@pytest.mark.parametrize(("context", "allocates"), [("no_init_weights", True), ("init_empty_weights", False)])
def test_a_layer_is_allocated_even_if_it_is_not_initialised(context, allocates):
    text = f"import torch\nwith {context}():\n    layer = torch.nn.Linear(100_000, 100_000)"
    assert codes(text) == ["TML302"] * allocates


def test_a_record_whose_set_up_is_put_off_still_has_what_that_gives_it(tmp_path):
    (tmp_path / "records.py").write_text(
        "import dataclasses\n"
        "@dataclasses.dataclass\n"
        "class Log:\n"
        "    outputs: list = None\n"
        "    is_on: bool = False\n"
        "    def __post_init__(self):\n"
        "        self.outputs, self.is_on = [], True\n"
    )
    main = tmp_path / "main.py"
    step = "for x in loader:\n    if log.is_on:\n        log.outputs.append(model(x))"
    main.write_text(f"{START.partition('kept')[0]}from records import Log\nlog = Log()\n{step}")
    assert [finding.code for finding in check(main.read_text(), main)] == ["TML102"]


STATISTIC = """\
import torch
class Centre(torch.nn.Module):
    def __init__(self, tracks, resets):
        super().__init__()
        self.tracks, self.resets = tracks, resets
        self.register_buffer("mean", torch.zeros(4))
    def forward(self, x):
        if {}:
            self.mean = self.mean.detach()
        if self.training and self.tracks:
            self.mean = 0.9 * self.mean + 0.1 * x.mean(0)
        return x
"""


@pytest.mark.parametrize("condition", ["self.training and self.tracks", "self.training and self.resets"])
def test_a_condition_that_is_written_twice_has_one_answer(condition):
    exec(text := STATISTIC.format(condition), names := {})
    centre, first = names["Centre"](True, False), torch.ones(1, 4, requires_grad=True)
    centre(first), centre(torch.ones(1, 4, requires_grad=True))
    centre.mean.sum().backward()
    assert codes(text) == ["TML103"] * (first.grad is not None)


@pytest.mark.parametrize("code", ["model.weight.requires_grad = False", "model.weight.requires_grad_()"])
def test_an_embedding_is_frozen_with_its_one_weight(code):
    text = START.replace("Linear", "Embedding").replace("ones(8, 4)", "arange(4)") + code + "\ncollect()"
    assert codes(text) == ["TML102"] * keeps_a_graph(text)


AVERAGE = """
import contextlib, torch, types
model, args = torch.nn.Linear(4, 4), types.SimpleNamespace(**dict.fromkeys(["decay"], 0.9))
def train(prior, args):
    for x in torch.utils.data.DataLoader(torch.ones(8, 4), batch_size=4):
        with {mode}:
            guess = model(x).softmax(1).mean(0)
        prior = args.decay * prior + guess
        (model(x) + args.decay * prior.log()).sum().backward()
train(torch.ones(4) * torch.pi, args)
"""


@pytest.mark.parametrize("mode", ["torch.no_grad()", "contextlib.nullcontext()"])
def test_a_backward_pass_shows_no_graph_in_an_average_of_detached_values(mode):
    text = AVERAGE.format(mode=mode)
    with pytest.raises(RuntimeError) if codes(text) else contextlib.nullcontext():
        exec(text, {})


ATTENTION = """
import torch
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.weights = nn.Linear(8, 8), None

    def start(self, inputs):
        self.weights = torch.zeros_like(inputs)

    def forward(self, query):
        self.weights = self.mix(self.weights * query)
        return self.weights
"""
DECODER = """
from torch import nn


class Decoder(nn.Module):
    def __init__(self, registry, kind):
        super().__init__()
        self.attend = registry[kind]()

    def forward(self, inputs):
        self.attend.start(inputs)
        return [self.attend(each) for each in inputs]
"""


@pytest.mark.parametrize("is_reset", [False, True])
def test_a_part_may_be_reset_by_a_module_that_never_names_its_class(is_reset, tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "attention.py").write_text(ATTENTION)
    (tmp_path / "kinds.py").write_text("from attention import Attention\nKINDS = [Attention]\n")
    (tmp_path / "decoder.py").write_text(DECODER if is_reset else DECODER.replace("attend.start", "attend"))
    assert bool(check(ATTENTION, tmp_path / "attention.py")) != is_reset


ASSEMBLED = """
from torch import nn
def sequential(*parts):
    if len(parts) == 1:
        return parts[0]
    layers = []
    for part in parts:
        if isinstance(part, nn.Sequential):
            for each in part.children():
                layers.append(each)
        elif isinstance(part, nn.Module):
            layers.append(part)
    return nn.Sequential(*layers)
def block(kinds):
    layers = []
    for kind in kinds:
        layers.append(nn.Linear(4, 4) if kind == "L" else nn.ReLU())
    return sequential(*layers)
class Denoiser(nn.Module):
    def __init__(self, depth):
        super().__init__()
        {start}
        self.body = sequential(block("LR"), *[block("LR") for _ in range(depth)], block("L"))
    def forward(self, x):
        return x - self.body(x)
def build():
    return Denoiser(3)
model = build()
{freezing}
collect()
"""


def test_a_layer_is_not_frozen_by_the_model_that_it_is_given_to():
    given = "self.body(x)", "head(self.body(x))"
    model = ASSEMBLED.format(start="", freezing="model.requires_grad_(False)").replace(*given)
    text = (
        START.replace("model(x)", "model(x, head)")
        + "head = torch.nn.Linear(4, 4)"
        + model.replace("self, x", "self, x, head")
    )
    assert keeps_a_graph(text)
    assert codes(text) == ["TML102"]


@pytest.mark.parametrize(
    ("start", "freezing"),
    [
        ("", ""),
        ("", "for name, weight in model.named_parameters(): weight.requires_grad = False"),
        ("torch.set_grad_enabled(False)", ""),
    ],
)
def test_a_model_that_helpers_put_together_keeps_its_settings(start, freezing):
    text = START + ASSEMBLED.format(start=start, freezing=freezing)
    assert codes(text) == ["TML102"] * keeps_a_graph(text)


FROM_A_REGISTRY = """
import torch
def train(registry, loader):
    model, state = registry["memory"](), None
    for x in loader:
        output, state = model(x, state)
        output.sum().backward()
"""
MEMORY = """
import torch
class Memory(torch.nn.RNN):
    def forward(self, x, state):
        output, state = super().forward(x, state)
        return output, state{}
"""


@pytest.mark.parametrize("cut", ["", ".detach()"])
def test_a_model_from_a_registry_may_detach_its_own_state(cut, tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "models.py").write_text(MEMORY.format(cut))
    (tmp_path / "main.py").write_text("import models, training")
    (tmp_path / "training.py").write_text(FROM_A_REGISTRY)
    exec(MEMORY.format(cut) + FROM_A_REGISTRY, names := {})
    with (
        pytest.raises(RuntimeError)
        if check(FROM_A_REGISTRY, tmp_path / "training.py")
        else contextlib.nullcontext()
    ):
        names["train"]({"memory": lambda: names["Memory"](4, 4)}, torch.ones(3, 2, 4))


@pytest.mark.parametrize(
    ("helpers", "may_reach_it"),
    [
        ("", False),
        ("import models", True),
        ("def build():\n    from models import Memory", True),
        ("import importlib, sys\nimportlib.import_module(sys.argv[1])", True),
    ],
)
def test_only_a_model_that_a_script_can_reach_may_detach_its_state(helpers, may_reach_it, tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "models.py").write_text(MEMORY.format(".detach()"))
    (tmp_path / "helpers.py").write_text(helpers)
    assert bool(check("import helpers" + FROM_A_REGISTRY, tmp_path / "training.py")) is not may_reach_it
