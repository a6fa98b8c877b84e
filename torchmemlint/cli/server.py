"""`torchmemlint server`."""

from __future__ import annotations

import argparse
import gc
from importlib.util import find_spec

from torchmemlint.cli.streams import USAGE_ERROR, complain
from torchmemlint.project.garbage import collect_garbage_rarely

# It runs for days, so it should neither hold much garbage nor pause for long.
_OBJECTS_BEFORE_A_COLLECTION = 50_000


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser("torchmemlint server", description="Run the language server.")
    parser.add_argument("--stdio", action="store_true", help="accepted because clients pass it; always on")
    parser.parse_args(argv)
    if find_spec("pygls") is None:
        complain("the server needs pygls: run `pip install 'pygls>=2.1'`, or install the `server` extra")
        return USAGE_ERROR
    from torchmemlint.server.protocol import serve

    collect_garbage_rarely(after=_OBJECTS_BEFORE_A_COLLECTION)
    # Or a full collection would walk the protocol's thousands of classes in the middle of an edit.
    gc.freeze()
    return serve()
