"""`torchmemlint server`."""

from __future__ import annotations

import argparse
from importlib.util import find_spec

from torchmemlint.cli.streams import USAGE_ERROR, complain


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("torchmemlint server", description="Run the language server.")
    parser.add_argument("--stdio", action="store_true", help="accepted because clients pass it; always on")
    parser.parse_args(argv)
    if find_spec("pygls") is None:
        complain("the server needs pygls: run `pip install 'pygls>=2.1'`, or install the `server` extra")
        return USAGE_ERROR
    from torchmemlint.server.protocol import serve

    serve()
    return 0
