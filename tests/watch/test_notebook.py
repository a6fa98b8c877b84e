"""`memory()` in a real kernel. The oracle is whether following its advice frees the object."""

import json
import re
import textwrap

import pytest
from jupyter_client.manager import start_new_kernel

MB = 1_000_000
SET_UP = """
import gc, json, weakref, dataclasses, numpy, torch, torchmemlint
# The collector need not look through torch each time.
gc.freeze()
marks = {}
def marked(name, item):
    marks[name] = weakref.ref(item)
    return item
def block(name, megabytes):
    return marked(name, torch.zeros(megabytes * 250_000))
"""
CELLS = (
    """
    model = torch.nn.Linear(5000, 2000, bias=False)
    optimizer = torch.optim.SGD([marked("weights", model.weight)], momentum=0.9)
    model(torch.ones(5000)).sum().backward()
    optimizer.step()
    """,
    "block('printed', 70)",
    "shown = block('named and printed', 60); shown",
    """
    def fail():
        batch = block("in a failed call", 50)
        raise ValueError
    fail()
    """,
    "table = marked('array', numpy.zeros(30_000_000, 'u1'))[:5]",
    "loop = [block('in a cycle', 20)]; loop.append(loop); gc.collect(); del loop",
    "history = [torch.zeros(1000) for i in range(2500)] + [marked('sampled', torch.zeros(1000))]",
    "json.encoder.spare = block('in a library', 5)",
    "globals()['<b>x'] = torch.zeros(1_000_000)",
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a cell, and gives what it shows by media type."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IPYTHONDIR", str(tmp_path_factory.mktemp("ipython")))
        manager, client = start_new_kernel(startup_timeout=300, cwd=tmp_path_factory.mktemp("notebook"))

    def run(cell):
        shown = {}

        def hear(message):
            shown.update(message["content"].get("data", {}))
            shown["printed"] = shown.get("printed", "") + message["content"].get("text", "")

        client.execute_interactive(textwrap.dedent(cell), output_hook=hear, stop_on_error=False, timeout=300)
        return shown

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_each_row_is_shown_as_text_and_is_freed_by_its_advice_and_not_before(run):
    for cell in (SET_UP, *CELLS):
        run(cell)
    shown = run("report = torchmemlint.memory(); display(report)")
    assert "4 MB  tensors on cpu, held by <b>x" in shown["text/plain"]
    assert re.search(r"<td[^>]*>4 MB</td>.*?<td[^>]*>&lt;b&gt;x</td>", shown["text/html"])
    assert "<b>" not in shown["text/html"]
    rows = json.loads(run("print(json.dumps([dataclasses.asdict(it) for it in report.holdings]))")["printed"])
    assert [(round(row["bytes"] / MB), row["contents"], row["holders"]) for row in rows] == [
        (80, ["parameters", "gradients"], ["model", "optimizer"]),
        (70, ["tensors"], ["Out[3]", "__"]),
        (60, ["tensors"], ["shown", "Out[4]", "_"]),
        (50, ["tensors"], ["the last traceback"]),
        (40, ["optimizer state"], ["optimizer"]),
        (30, ["arrays"], ["table"]),
        (20, ["tensors"], ["garbage"]),
        (11, ["tensors", "Python objects"], ["history"]),
        (5, ["tensors"], ["json.encoder.spare"]),
        (4, ["tensors"], ["<b>x"]),
    ]

    def alive():
        return set(
            json.loads(run("print(json.dumps([k for k in marks if marks[k]() is not None]))")["printed"])
        )

    order = {6: "in a cycle", 0: "weights", 1: "printed", 2: "named and printed", 3: "in a failed call"}
    for index, name in (order | {5: "array", 7: "sampled"}).items():
        assert name in alive()
        for step in rows[index]["to_free"]:
            run(re.search("`(.+)`", step)[1])
        run("gc.collect();")
        assert name not in alive()
    assert alive() == {"in a library"}


def test_a_container_that_a_hook_names_is_emptied_so_that_the_hook_still_works(run):
    run(SET_UP)
    run("""
        net, seen = torch.nn.Identity(), {}
        def save(name):
            return lambda module, inputs, output: seen.update({name: output})
        net.register_forward_hook(save("only"))
        net(block("hooked", 90));
        """)
    advice = run("print(torchmemlint.memory().holdings[0].to_free[0].strip('`'))")["printed"]
    run(advice)
    assert run("print(marks['hooked'](), net(7), seen)")["printed"] == "None 7 {'only': 7}\n"
