"""Refuses text that is not Python, or that is too large or too deep to parse safely."""

from __future__ import annotations

import re
import symtable
import warnings

from torchmemlint.findings import SourceError
from torchmemlint.syntax.outline import Line, Source

MAX_CHARACTERS = 10_000_000
MAX_NESTING = 100
MAX_CHAIN = 1000

_LINK = re.compile(r"[][(){},]|[-+*/%@&|^~.<>]+|\b(?:and|or|not|if|for|await|lambda)\b")


def read_source(path: str, text: str) -> Source:
    """The outline of `text`, if it is within the limits. Past them, libcst's parser kills the process."""
    if len(text) > MAX_CHARACTERS:
        raise SourceError(f"too large to check: more than {MAX_CHARACTERS:,} characters")
    source = Source(path, text)
    for line in [line for line in source.lines if line.end - line.start > MAX_NESTING]:
        _check_expression_depth(line)
    branches = source.code.count("elif") + source.code.count("case")
    if branches > MAX_CHAIN or len({line.indent for line in source.lines}) > MAX_NESTING:
        _check_statement_depth(source)
    return source


def _check_statement_depth(source: Source) -> None:
    # The length of the `elif` chain at each open level of indentation.
    levels: list[list[int]] = []
    for line in source.lines:
        width = len(line.indent)
        while levels and levels[-1][0] > width:
            levels.pop()
        if not levels or levels[-1][0] < width:
            levels.append([width, 0])
            if len(levels) > MAX_NESTING:
                raise _too_deep(line, f"more than {MAX_NESTING} levels of indentation")
        if source.code.startswith(("elif", "case"), line.start):
            levels[-1][1] += 1
            if sum(chain for _, chain in levels) > MAX_CHAIN:
                raise _too_deep(line, f"more than {MAX_CHAIN:,} branches in one statement")
        else:
            levels[-1][1] = 0


def _check_expression_depth(line: Line) -> None:
    code = line.code
    is_short = len(code) - code.count(" ") <= MAX_CHAIN
    if is_short and code.count("(") + code.count("[") + code.count("{") <= MAX_NESTING:
        return
    # Lambdas are counted apart, as the commas between their parameters end no chain.
    chains, total = [0], code.count("lambda") // 2
    for token in _LINK.findall(code):
        if token in ")]}":
            total -= chains.pop() if len(chains) > 1 else 0
        elif token == ",":
            total -= chains[-1]
            chains[-1] = 0
        else:
            weight = len(token) if token[0] in "-+~" else 1
            total += weight
            chains[-1] += weight
            if token in "([{":
                chains.append(0)
        if len(chains) > MAX_NESTING:
            raise _too_deep(line, f"more than {MAX_NESTING} levels of brackets")
        if total > MAX_CHAIN:
            raise _too_deep(line, f"more than {MAX_CHAIN:,} operations in one chain")


def _too_deep(line: Line, reason: str) -> SourceError:
    return SourceError(f"too deep to check: {reason}", *line.source.position(line.start))


def check_syntax(text: str) -> None:
    """Python's own parser is the fast test. What it refuses may be newer syntax, which libcst reads."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # The symbol table is the cheapest thing that needs a full parse.
            symtable.symtable(text, "<source>", "exec")
    except SyntaxError as error:
        refusal = SourceError(f"syntax error: {error.msg}", error.lineno, error.offset or None)
    except (ValueError, RecursionError, MemoryError) as error:
        refusal = SourceError(f"syntax error: {error or 'too deeply nested'}")
    else:
        return
    from torchmemlint.syntax.parsing import parse

    try:
        parse(text)
    except SourceError as error:
        vague = refusal.message.endswith(": invalid syntax")
        if vague and (error.line or 0) > (refusal.line or 0) + 2:
            raise SourceError("syntax error: invalid syntax", error.line, error.column) from None
        raise refusal from None
