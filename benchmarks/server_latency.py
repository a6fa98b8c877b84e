"""Times the language server from an edit to its diagnostics, against a bare parse of the same file."""

import argparse
import ast
import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import libcst
from programs import training_script


class Client:
    """As little of the protocol as will do, so that the client adds no time of its own."""

    def __init__(self, process):
        self._process = process

    def send(self, method, params, **request):
        body = json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **request}).encode()
        self._process.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self._process.stdin.flush()

    def receive(self):
        headers = dict(
            line.split(b":") for line in iter(lambda: self._process.stdout.readline().strip(), b"")
        )
        return json.loads(self._process.stdout.read(int(headers[b"Content-Length"])))

    def seconds_until_diagnostics(self, method, params):
        start = time.perf_counter()
        self.send(method, params)
        while (message := self.receive()).get("method") != "textDocument/publishDiagnostics":
            pass
        for diagnostic in message["params"]["diagnostics"]:
            if diagnostic["code"] == "TML000":
                sys.exit(f"the file was not checked: {diagnostic['message']}")
        return time.perf_counter() - start


def latencies(path, text, edits):
    """That of opening the file, then those of adding a statement at places spread over it."""
    lines = text.split("\n")
    places = sorted(
        node.lineno - 1
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Assign) and not lines[node.lineno - 1][: node.col_offset].strip()
    )
    command = [sys.executable, "-m", "torchmemlint", "server"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        client = Client(process)
        client.send("initialize", {"capabilities": {}, "processId": None}, id=1)
        client.receive()
        client.send("initialized", {})
        document = {"uri": path.resolve().as_uri(), "version": 0}
        opened = {"textDocument": {**document, "languageId": "python", "text": text}}
        yield client.seconds_until_diagnostics("textDocument/didOpen", opened)
        for edit in range(edits):
            line = places[edit * len(places) // edits]
            indent = lines[line][: -len(lines[line].lstrip())]
            changed = "\n".join([*lines[:line], f"{indent}typed = {edit}", *lines[line:]])
            params = {
                "textDocument": {**document, "version": edit + 1},
                "contentChanges": [{"text": changed}],
            }
            yield client.seconds_until_diagnostics("textDocument/didChange", params)
        client.send("shutdown", None, id=2)
        client.receive()
        client.send("exit", None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "file", nargs="?", type=Path, help="default: a generated training script of 1,000 lines"
    )
    parser.add_argument("--edits", type=int, default=30)
    options = parser.parse_args()

    text = options.file.read_text() if options.file else training_script(1000)
    parse = statistics.median(timeit.repeat(lambda: libcst.parse_module(text), number=1, repeat=9))
    with tempfile.TemporaryDirectory() as folder:
        opening, *edits = latencies(options.file or Path(folder, "train.py"), text, options.edits)
    print(f"{len(text.splitlines()):,} lines, {len(edits)} edits")
    rows = {
        "bare parse": parse,
        "opening": opening,
        "median edit": statistics.median(edits),
        "slowest edit": max(edits),
    }
    for name, seconds in rows.items():
        print(f"{name:14}{seconds * 1000:7.0f} ms{seconds / parse:7.2f} x")


if __name__ == "__main__":
    main()
