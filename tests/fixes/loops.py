"""Loops that invite a fix, each composed from parts. With a tricky part, the obvious fix is often wrong."""

from fixes.parts import Loop, lines, under

FORWARD = "output = model(x)\nloss = criterion(output, y)"
UPDATE = "optimizer.zero_grad()\nloss.backward()\noptimizer.step()"
EACH_BATCH = "for step, (x, y) in enumerate(loader):"
SEQUENTIAL = f"nn.Sequential({'nn.Linear(WIDTH, WIDTH), nn.Tanh(), ' * 4}nn.Linear(WIDTH, 1))"
BATCHES = "BATCHES = [(torch.randn(ROWS, WIDTH), torch.randn(ROWS, 1)) for _ in range(20)]"
AUTOCAST = 'with torch.autocast("cpu"):'

LATE_BACKWARD_PASSES = [
    "result.backward()",
    "(result + model.head.weight.norm()).backward()",
    "objective = result\nobjective.backward()",
    "torch.Tensor.backward(result)",
    "torch.autograd.backward([result])",
    'getattr(result, "backward")()',
    "go_back = result.backward\ngo_back()",
    "if result.requires_grad:\n    result.backward()",
    "print(torch.autograd.grad(result, model.head.bias)[0].item())",
    'for term in {"all": result}.values():\n    term.backward()',
    "def closure():\n    result.backward()\noptimizer.step(closure)",
    "with contextlib.ExitStack() as stack:\n    stack.callback(lambda: result.backward())",
]
# Each shows, with no backward pass, that `result` has lost its graph or has become another object.
TELLING_USES = [
    "print(result)",
    'print(f"{result!r}")',
    'print("%s" % result, "{!s}".format(result))',
    "print(len(str(result)))",
    "print([result])",
    'print(getattr(result, "requires_grad", None))',
    "print(torch.as_tensor(result).is_leaf)",
    "print(torch.as_tensor(result).grad_fn is None)",
    'print(locals()["result"])',
    'print(eval("result"))',
    "print((lambda: result)())",
    "try:\n    print(copy.deepcopy(result) > 0)\nexcept RuntimeError:\n    print(0)",
]
# Each is the code for a step's `loss`, and the code that later finds it in `history`.
KNOWN_AGAIN = [
    ("step_of[loss] = step", "print(step_of.get(max(history)))"),
    ("step_of[id(loss)] = step", "print(id(history[-1]) in step_of)"),
    ("", "print(history[-1] is loss)"),
    ("", "print(loss in set(history))"),
    ("loss.step = step", 'print(getattr(history[0], "step", None))'),
    ("loss.retain_grad()", "print([each.grad for each in history])"),
    ("loss.unsqueeze_(0)", "print(history[0].shape)"),
    ("alias = [loss]\nalias[0].unsqueeze_(0)", "print(history[0].shape)"),
]
# Each is the code before the loop, the code that keeps `VALUE`, and the result.
HOLDERS = [
    ("total = 0", "total += VALUE", "total"),
    ("total = 0.0", "total = total + VALUE", "total / len(loader)"),
    ("average = 0.0", "average = 0.9 * average + 0.1 * VALUE", "average"),
    ('sums = {"loss": 0.0}', 'sums["loss"] += VALUE', 'sums["loss"]'),
    ("history = []", "history.append(VALUE)", "sum(history)"),
    ("history = {}", "history[step] = VALUE", "sum(history.values())"),
    ("history = []", 'history.append({"step": step, "loss": VALUE})', 'history[-1]["loss"]'),
    ("history = shared = []", "history.append(VALUE)", "sum(shared)"),
    ("history = []\nlog = [history]", "history += [VALUE]", "sum(log[0])"),
    ("meter = Meter()", "meter.add(VALUE)", "meter.sum"),
]
HELPERS = """
class Meter:
    def __init__(self):
        self.sum = 0

    def add(self, value):
        self.sum += value

class Latest:
    loss = 0.0

def loss_or_zero(loss, step):
    if step == 1:
        return 0.0
    return loss

def learn(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def _late_use(dice, condition="True"):
    """Prints the result, and often backpropagates it too, where `condition` says that its graph is whole."""
    if condition == "False" or dice.random() < 0.4:
        return dice.part([Loop.use, 'print(f"{result:.9f}")', 'print("%.9f" % result)'], TELLING_USES)
    late = lines(dice.choice(LATE_BACKWARD_PASSES), "optimizer.step()")
    return lines(late if condition == "True" else under(f"if {condition}:", late), Loop.use)


def kept_losses(dice):
    start, keep, result = dice.choice(HOLDERS)
    update, graph_is_whole = dice.choice(
        [
            (UPDATE, "False"),
            ("learn(loss)", "False"),
            ("", "True"),
            (under("if training:", UPDATE), "not training"),
            ("training and learn(loss)", "not training"),
            ("for _ in range(int(training)):\n    learn(loss)", "not training"),
            ("loss.backward(retain_graph=True)", "True"),
            ("criterion(model(-x), y).backward()", "True"),
        ]
    )
    prepare, value = dice.part(
        [("", "loss"), ("", "loss * len(x)"), ("same = loss", "same"), ("", "output.abs().mean()")],
        [
            ('terms = {}\nif step:\n    terms["extra"] = loss', 'terms.get("extra", 0.0)'),
            ('terms = {"extra": loss} if step else {}', 'terms.pop("extra", 0)'),
            ("extra = 0.0\nif step:\n    extra = loss", "extra"),
            ("", "(loss if step else 0.0)"),
            ("", "(step and loss)"),
            ("", "loss_or_zero(loss, step)"),
            ("latest = Latest()\nif step:\n    latest.loss = loss", "latest.loss"),
            ("", "sum(loss for _ in range(step))"),
            ("", "max(loss, 9.0 - 9.0 * step)"),
        ],
    )
    # A meter that is also given a plain number.
    extra = dice.part([""], ["meter.add(0.5)"]) if "meter" in start else ""
    forward = dice.part([FORWARD], [under(AUTOCAST, FORWARD)])
    steps = [update, lines(prepare, keep.replace("VALUE", value))]
    dice.shuffle(steps)
    work = lines(start, under(EACH_BATCH, forward, *steps), extra, f"result = {result}")
    return Loop(work, _late_use(dice, graph_is_whole), HELPERS)


def remembered_losses(dice):
    mark, recall = dice.part([("", ""), ("", "print([float(each) for each in history])")], KNOWN_AGAIN)
    steps = ["history.append(loss)", lines(mark, UPDATE)]
    dice.shuffle(steps)
    loop = under(EACH_BATCH, FORWARD, *steps)
    return Loop(
        lines("history, step_of = [], {}", loop, recall, "result = sum(history)"), _late_use(dice, "False")
    )


def kept_outputs(dice):
    start, keep, joined = dice.choice(
        [
            ("kept = []", "kept.append(output)", "torch.cat(kept)"),
            ("kept = {}", "kept[step] = output", "torch.cat(list(kept.values()))"),
            ("kept = []", "kept.append((step, output))", "torch.cat([pair[1] for pair in kept])"),
            ("kept = torch.Tensor()", "kept = torch.cat([kept, output.double()])", "kept"),
        ]
    )
    change = dice.part(
        [""],
        [
            "output.squeeze_(1)",
            "output.t_()",
            "same = output\nsame.unsqueeze_(0)",
            "flatten(output)",
            "output.data = output.data * 2",
            "output *= 2",
        ],
    )
    update, graph_is_whole = dice.choice([(UPDATE, "False"), ("", "True")])
    loop = under(EACH_BATCH, FORWARD, keep, update, change)
    work = lines(start, loop, f"joined = {joined}\nprint(joined.shape, joined.dtype)\nresult = joined.sum()")
    return Loop(work, _late_use(dice, graph_is_whole), "def flatten(tensor):\n    tensor.squeeze_(1)")


NEED_GRADIENTS = """
def after_each_epoch():
    for _ in range(2):
        for x, y in loader:
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
        yield inputs, targets

def slope(x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(x.sin().sum(), x)[0]

def collate_slopes(rows):
    return slope(torch.stack([x for x, _ in rows])), torch.stack([y for _, y in rows])

class Slopes(Dataset):
    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        return slope(inputs[index]), targets[index]

def adapt(x, y):
    optimizer.zero_grad()
    criterion(model(x), y).backward()
    optimizer.step()
"""


def inference(dice):
    source = dice.part(
        ["loader"],
        [
            "zip(inputs.split(4), targets.split(4))",
            "after_each_epoch()",
            "DataLoader(Slopes(), batch_size=4)",
            "DataLoader(TensorDataset(inputs, targets), batch_size=4, collate_fn=collate_slopes)",
            "((slope(a), b) for a, b in loader)",
        ],
    )
    named = dice.random() < 0.5
    also = dice.part(
        [""],
        [
            "print(slope(x).sum().item())",
            "if training:\n    adapt(x, y)",
            "print(output.requires_grad)",
            "if training:\n    output.sum().backward()",
        ],
    )
    body = lines("output = net(x)", also, "error += (output - y).abs().mean().item()")
    net, result, use = dice.choice(["model", "Net()", SEQUENTIAL]), "error", Loop.use
    if not also and source != "after_each_epoch()" and dice.random() < 0.2:
        net, result, use = "model", "output.mean() + error", _late_use(dice)
    loop = under(f"for x, y in {'batches' if named else source}:", dice.part([body], [under(AUTOCAST, body)]))
    start = lines(f"net = {net}\nnet.eval()\nerror = 0.0", f"batches = {source}" if named else "")
    work = lines(start, loop, f"result = {result}")
    return Loop(work, use, NEED_GRADIENTS)


def cached_tables(dice):
    """Evaluation is the first to ask for a table, which training then learns through."""
    table = dice.choice(
        [
            "def shift(self):\n    return self.raw + 1",
            "@functools.cache\ndef shift(self):\n    return self.raw + 1",
            "@functools.cached_property\ndef table(self):\n    return self.raw + 1\n"
            "def shift(self):\n    return self.table",
            "def shift(self):\n    return TABLES.setdefault(self, self.raw + 1)",
            'def shift(self):\n    return vars(self).setdefault("table", self.raw + 1)',
        ]
    )
    shift = dice.choice(["self.raw", "self.shift()"])
    definitions = under(
        "class Shifted(nn.Module):",
        under(
            "def __init__(self):",
            "super().__init__()\nself.fc, self.raw = nn.Linear(WIDTH, 1), nn.Parameter(torch.ones(1))",
        ),
        table,
        f"def forward(self, x):\n    return self.fc(x) + {shift}",
    )
    work = lines(
        "net = Shifted()\nnet.eval()",
        "for x, y in loader:\n    print(criterion(net(x), y).item())",
        "net.train()\nnet(inputs).sum().backward()\nresult = 0",
    )
    return Loop(work, definitions=lines("TABLES = {}", definitions))


def pseudo_labels(dice):
    label = dice.choice(["y = (net(x) > 0).float()", "y = net(x).detach() + 1", "y = teach(net, x)"])
    label = lines("net.eval()", label, "net.train()")
    learn = "loss = criterion(net(x), y)"
    forward = dice.choice(
        [
            lines(label, learn),
            lines(label, under(AUTOCAST, learn)),
            lines(under(AUTOCAST, label), learn),
            under(AUTOCAST, label, learn),
        ]
    )
    start = f"net = {dice.choice(['Net()', SEQUENTIAL])}\nsgd = torch.optim.SGD(net.parameters(), lr=0.1)"
    work = lines(
        start, under(EACH_BATCH, forward, UPDATE.replace("optimizer", "sgd")), "result = loss.item()"
    )
    return Loop(work, definitions="def teach(net, x):\n    return (net(x) > 0).float()")


def retained_graphs(dice):
    encoded = "encoder(inputs).tanh()"
    start, source, x = dice.part(
        [("", "loader", "x"), (f"features = {encoded}.detach()", "loader", "x + features[0]")],
        [
            ("", f"DataLoader(TensorDataset({encoded}, targets), batch_size=4)", "x"),
            ("", f"zip({encoded}.split(4), targets.split(4))", "x"),
            ("", "encoded_batches()", "x"),
            (f"features = {encoded}", "loader", "x + features[0]"),
            (f"cache = {{}}\nfill(cache)\ncache.setdefault(0, {encoded})", "loader", "x + cache[0][0]"),
            ("", "loader", "x + remembered()"),
            (f"features = {encoded} if training else inputs", "loader", "x + features[0]"),
            (f"shifts = {{0: {encoded}}}", "loader", "x + sum(shifts[key][0] for key in shifts)"),
        ],
    )
    again = dice.part(
        [""],
        [
            "output.abs().mean().backward()",
            "if training:\n    loss.backward()",
            "print(gradient_norm(loss))",
            "for term in [loss]:\n    torch.autograd.backward(term)",
        ],
    )
    if x != "x" or source != "loader":
        # A second pass would free the part that the steps share.
        again = ""
    step = lines("optimizer.zero_grad()\nloss.backward(retain_graph=True)", again)
    late = not again and dice.random() < 0.25
    loop = under(
        f"for x, y in {source}:", FORWARD.replace("(x)", f"({x})"), step, "" if late else "optimizer.step()"
    )
    definitions = f"""
        encoder = nn.Linear(WIDTH, WIDTH)
        memory = []

        def encoded_batches():
            yield from zip({encoded}.split(4), targets.split(4))

        def fill(cache):
            cache[0] = {encoded}

        def remembered():
            if not memory:
                memory.append({encoded})
            return memory[0][0]

        def gradient_norm(loss):
            return torch.autograd.grad(loss, model.body.weight)[0].norm().item()
    """
    return Loop(lines(start, loop, "result = loss"), _late_use(dice, str(late)), definitions)


def carried_state(dice):
    carry, read = dice.choice(
        [
            ("state = torch.tanh(model.body(x) + state)", "model.head(state)"),
            ("state = 0.9 * state + 0.1 * model.body(x).mean(0)", "model(x)"),
            ("state = 0.9 * state + 0.1 * model.body(x).mean(0)", "model(x - state)"),
        ]
    )
    # Without a step in the loop, a backward pass can run through all the earlier ones.
    update, graph_is_whole = dice.choice([("loss.backward(retain_graph=True)", "True"), ("", "True")])
    if read == "model(x)" and dice.random() < 0.7:
        update, graph_is_whole = UPDATE, "False"
    start = dice.part(["state = torch.zeros(WIDTH)"], ["state = 0.0", "state = model.body.bias * 2"])
    loop = under(EACH_BATCH, carry, f"loss = criterion({read}, y)", update)
    work = lines(start, loop, "result = state.sum() + loss")
    return Loop(work, _late_use(dice, graph_is_whole))


def moved_models(dice):
    move = dice.choice(
        ["net.to(other_device)", "net = net.to(other_device)", "net.to(other_device, torch.float32)"]
    )
    change = dice.part(
        [""],
        [
            "net.layer = nn.Linear(WIDTH, 1)",
            "same = net\nsame.layer = nn.Linear(WIDTH, 1)",
            "renew(net)",
            'net.add_module("layer", nn.Linear(WIDTH, 1))',
            "net.layer.weight = nn.Parameter(torch.ones(1, WIDTH))",
            "net = Single()",
            *(["net.double()", "net.layer.to(torch.float64)"] if "float32" in move else []),
        ],
    )
    before = dice.part([""], ["print(net.layer.weight.device)", "if not training:\n    break"])
    source = dice.part(
        ["loader", "BATCHES", "BATCHES"],
        ["list(loader)[: int(training)]", "renewing(net)", "BATCHES[: int(training)]"],
    )
    show = "print(net(x.to(other_device)).shape, net.layer.weight.device, net.layer.weight.dtype)"
    show = dice.part(["print(net(x.to(other_device)).shape, net(x.to(other_device)).device)"], [show])
    loop = under(f"for x, y in {source}:", before, move, under("with torch.no_grad():", show), change)
    # Not a `Net`, as the set-up moves one of those to another device.
    definitions = """
        class Single(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(WIDTH, 1)

            def forward(self, x):
                return self.layer(x)

        def renew(net):
            net.layer = nn.Linear(WIDTH, 1)

        def renewing(net):
            for batch in loader:
                renew(net)
                yield batch
    """
    result = dice.part(["result = 0"], ["result = net.layer.weight.is_meta"])
    return Loop(lines("net = Single()", loop, result), definitions=lines(BATCHES, definitions))


def moved_tensors(dice):
    start = dice.part(["scale = torch.rand(WIDTH)"], ["scale = torch.rand(WIDTH, requires_grad=True)"])
    # On one device, only a change of dtype makes the move a copy.
    move = dice.choice(["scale.to(device)", "scale.to(device, torch.float64)", "scale.to(device).double()"])
    change = dice.part(
        [""],
        [
            "scale = scale.half()",
            "scale.data.mul_(0.5)",
            "same.data.add_(1)",
            "moved.data.mul_(0.5)",
            "decay(scale)",
            "scale.data = scale.data.bfloat16()",
        ],
    )
    forward = "loss = criterion(model(x * moved.float()), y)"
    source = dice.part(["BATCHES"], ["loader", "BATCHES[: int(training)]"])
    loop = under(f"for x, y in {source}:", f"moved = {move}", forward, UPDATE, change)
    work = lines(start, "same = scale", loop, "result = model.head.bias.item()")
    return Loop(work, definitions=lines(BATCHES, "def decay(tensor):\n    tensor.data.mul_(0.9)"))


def kept_batches(dice):
    source, make, value, base = dice.choice(
        [
            ("DataLoader(TensorDataset(inputs, targets), batch_size=4, num_workers=2)", "", "y", "y"),
            ("loader", "with torch.no_grad():\n    hidden = model.body(x)", "hidden[:, 0]", "hidden"),
            (
                "loader",
                "with torch.no_grad():\n    hidden = model.body(x.view(2, 2, -1))",
                "hidden[:, 0, :]",
                "hidden",
            ),
        ]
    )
    change = dice.part(
        [""],
        [
            f"{base} -= 1",
            f"{base}.clamp_(min=0)",
            f"{base}[0] = 0",
            f"same = {base}.view(-1)\nsame.zero_()",
            f"centre({base})",
            f"torch.neg({base}, out={base})",
            f"nn.functional.relu({base}, inplace=True)",
            f"{base}.numpy().fill(1)",
            f"{base}.numpy().clip(0, None, {base}.numpy())",
            f"nn.Sequential(nn.ReLU(True))({base})",
            f"nn.Sequential(nn.Identity(), nn.Dropout(0.5, True))({base})",
            f"nn.Identity()({base}).zero_()",
        ],
    )
    afterwards = dice.part(
        [""],
        [
            "print(kept[0].stride(), kept[0]._base is None)",
            f"{base}.zero_()",
            f"kept[-1].zero_()\nprint({base}.sum().item())",
        ],
    )
    loop = under("for x, y in batches:", make, f"kept.append({value})", change)
    work = lines(f"batches = {source}\nkept = []", loop, afterwards, "result = torch.cat(kept).sum()")
    return Loop(work, definitions="def centre(tensor):\n    tensor -= tensor.mean()")


def emptied_caches(dice):
    call = "torch.cuda.empty_cache()"
    emptying = dice.part(
        [call],
        [f"if loss > 0:\n    {call}", f"print(step); {call}", f"{call}; print(step)", f"print({call})"],
    )
    return Loop(lines(under(EACH_BATCH, FORWARD, UPDATE, emptying), "result = loss.item()"))


def loaded_checkpoints(dice):
    also = dice.part([""], ['print(saved["head.bias"].device)', "print(where(saved))"])
    load = dice.part(["net.load_state_dict(saved)"], ["net.load_state_dict(saved, assign=True)"])
    work = lines(
        'torch.save(model.state_dict(), "model.pt")',
        "net = Net().to(other_device)",
        'saved = torch.load("model.pt", map_location=other_device)',
        load,
        also,
        under(EACH_BATCH, FORWARD, UPDATE),
        "result = net.head.weight.is_meta",
    )
    return Loop(work, definitions="def where(state):\n    return [each.device for each in state.values()]")


# The rules that fix most come up most.
LOOPS = [
    *[kept_losses] * 6,
    *[remembered_losses, kept_outputs, inference, retained_graphs, kept_batches] * 2,
    *(pseudo_labels, cached_tables, carried_state, moved_models, moved_tensors),
    *(emptied_caches, loaded_checkpoints),
]
