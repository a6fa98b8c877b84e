"""Turns a notebook cell into plain Python with the same lines."""

from __future__ import annotations

import ast
import re
import warnings
from itertools import islice

from torchmemlint.source.lexing import logical_line_at

_PYTHON_CELL_MAGICS = frozenset(
    ["time", "timeit", "capture", "prun", "debug", "ipytest", "python", "python3", "pypy", "memit", "px"]
)
# IPython runs these without the `%`.
_AUTOMAGIC = re.compile(
    r"(?:alias|autoreload|cat|cd|clear|conda|config|cp|env|history|less|ll|load|load_ext|ls|lsmagic|mamba"
    r"|man|matplotlib|micromamba|mkdir|more|mv|pdb|pinfo|pip|pwd|pylab|reload_ext|reset|rm|rmdir|run"
    r"|set_env|store|tensorboard|time|timeit|uv|who|whos)[ \t]+(?![ \t=(\[,:]|[-+*/]=)"
)
_ESCAPED = re.compile(r"[%!?/,;]|[\w.*\[\]]+\?{1,2}\s*$")
_ASSIGNED = re.compile(r"([\w.,*()\[\]'\" \t]+=)[ \t]*(?:!|%[A-Za-z])")
# A magic that runs the rest of its line, with its options and their values.
_RUNNER = re.compile(r"%(?:time|timeit|prun|lprun|mprun|memit|debug)(?:\s+-\S+(?:\s+[^\s-]\S*)?)*")


def plain_python(source: str) -> list[str]:
    """One line of Python for each line of the cell. What is kept of a line keeps its columns."""
    lines = source.split("\n")
    first = next((index for index, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), 0)
    index = first
    while index < len(lines) and (magic := re.match(r"\s*%%(\w*)", lines[index])):
        if magic[1] not in _PYTHON_CELL_MAGICS:
            return [""] * len(lines)
        index += 1
    plain = [*lines[:first], *[""] * (index - first)]
    offset = sum(len(line) + 1 for line in lines[:index])
    while index < len(lines):
        replacement = _replacement(lines[index])
        if replacement is None:
            stop = logical_line_at(source, offset, index + 1).end_line
            plain += lines[index:stop]
        else:
            stop = index + 1
            while stop < len(lines) and lines[stop - 1].endswith("\\"):
                stop += 1
            plain += [replacement, *[""] * (stop - index - 1)]
        offset += sum(len(line) + 1 for line in lines[index:stop])
        index = stop
    return plain


def _replacement(line: str) -> str | None:
    code = line.lstrip()
    indent = line[: len(line) - len(code)]
    # Hiding `%time loss.backward()` would make the graph look unused.
    if _RUNNER.match(code):
        for gap in islice(re.finditer(r"\s+(?=[^\s-])", code), 10):
            statement = "pass;".ljust(gap.end()) + code[gap.end() :]
            if _RUNNER.fullmatch(code, 0, gap.start()) and _is_python(statement):
                return indent + statement
    if _ESCAPED.match(code):
        return indent + "pass"
    if (assigned := _ASSIGNED.match(code)) and _is_python(assigned[1] + "0"):
        return f"{indent}{assigned[1]} get_ipython()"
    if _AUTOMAGIC.match(code) and not _is_python(code) and not code.rstrip().endswith(tuple("([{,")):
        return indent + "pass"
    return None


def _is_python(statement: str) -> bool:
    # A very long line could overflow the parser's stack.
    if len(statement) > 2000:
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(statement)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False
    return True
