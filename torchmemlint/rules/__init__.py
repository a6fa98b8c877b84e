"""The rules: one file each, with its documentation, its reading of the facts and its fix."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

from torchmemlint.catalogue import RULES


def rule_module(code: str) -> ModuleType:
    return import_module(f"{__name__}.{RULES[code].name.replace('-', '_')}")


def documentation(code: str) -> str:
    """The rule's page, in Markdown."""
    rule = RULES[code]
    return f"# {rule.code} {rule.name}\n\n{(rule_module(code).__doc__ or '').strip()}\n"
