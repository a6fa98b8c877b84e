"""Validated settings, and the search for the file that holds them."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torchmemlint.catalogue import RULES
from torchmemlint.findings import Level

LEVELS: tuple[Level, ...] = ("error", "warning", "note")

_FILE_NAMES = (".torchmemlint.toml", "torchmemlint.toml", "pyproject.toml")
_KEYS = (
    "select",
    "extend-select",
    "ignore",
    "exclude",
    "extend-exclude",
    "per-file-ignores",
    "baseline",
    "fail-on",
    "max-layer-size",
)
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_CODES_BY_NAME = {rule.name: rule.code for rule in RULES.values()}


class SettingsError(Exception):
    """A settings file, a baseline or an option that cannot be used."""


@dataclass(frozen=True)
class PathPattern:
    """A pattern in .gitignore syntax, relative to `folder`."""

    folder: str
    glob: str

    @classmethod
    def typed_in(cls, folder: str, text: str) -> PathPattern:
        """Also take the spellings of a shell: `./a`, `../a`, `a\\b` and absolute paths."""
        text = text.strip().replace("\\", "/")
        negation, glob = ("!", text[1:]) if text.startswith("!") else ("", text)
        if not glob:
            raise SettingsError("a path pattern is empty")
        inside = folder.replace(os.sep, "/").rstrip("/") + "/"
        if glob.startswith(inside):
            glob = glob[len(inside) - 1 :]
        while relative := re.match(r"/?(\.\.?)(/|$)", glob):
            folder = os.path.dirname(folder) if relative[1] == ".." else folder
            glob = "/" + glob[relative.end() :]
        return cls(folder, negation + ("*" if glob == "/" else glob))


@dataclass(frozen=True)
class Settings:
    """What applies to the files under `root`. Paths are absolute."""

    root: str
    codes: frozenset[str] = frozenset(RULES)
    exclude: tuple[PathPattern, ...] = ()
    per_file_ignores: tuple[tuple[PathPattern, frozenset[str]], ...] = ()
    baseline: str | None = None
    fail_on: Level = "note"
    max_layer_bytes: int = 4 * 2**30


class SettingsFinder:
    """Gives each file the nearest settings above it.

    `overrides` has the keys of a settings file, wins over one, and is relative to the working directory.
    """

    def __init__(
        self,
        overrides: Mapping[str, object] | None = None,
        config: str | None = None,
        isolated: bool = False,
    ) -> None:
        self._overrides = {key: value for key, value in (overrides or {}).items() if value is not None}
        self._directory = os.getcwd()
        self._fallback = self._overridden(Settings(self._directory))
        self._searches = not isolated and config is None
        self._by_folder: dict[str, Settings] = {}
        if config is not None:
            settings = _load(os.path.abspath(config))
            if settings is None:
                raise SettingsError(f"{config}: there is no [tool.torchmemlint] table")
            self._fallback = self._overridden(settings)

    def for_file(self, path: str) -> Settings:
        return self.for_folder(os.path.dirname(path))

    def for_folder(self, folder: str) -> Settings:
        if not self._searches:
            return self._fallback
        passed = []
        while (found := self._by_folder.get(folder)) is None:
            passed.append(folder)
            if found := self._defined_in(folder):
                break
            if os.path.dirname(folder) == folder:
                found = self._fallback
                break
            folder = os.path.dirname(folder)
        self._by_folder.update(dict.fromkeys(passed, found))
        return found

    def _defined_in(self, folder: str) -> Settings | None:
        for name in _FILE_NAMES:
            path = os.path.join(folder, name)
            if os.path.isfile(path) and (settings := _load(path)):
                return self._overridden(settings)
        return None

    def _overridden(self, settings: Settings) -> Settings:
        return _updated(settings, self._overrides, self._directory)


def code_prefix(selector: str) -> str | None:
    """The code or start of codes that a code, a prefix, a rule's name or `ALL` stands for."""
    prefix = _CODES_BY_NAME.get(selector.lower().replace("_", "-"), selector.upper())
    if prefix == "ALL":
        return "TML"
    return prefix if prefix.startswith("TML") and any(code.startswith(prefix) for code in RULES) else None


def unknown_rule(selector: str) -> str:
    """The complaint about a selector that names no rule."""
    hint = suggestion(selector, [*RULES, *_CODES_BY_NAME]) or "; `torchmemlint rule` lists the rules"
    return f"unknown rule `{selector}`{hint}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """ "; did you mean ...?" with the nearest of `known`, or nothing if none is near."""
    from difflib import get_close_matches

    by_lower = {candidate.lower(): candidate for candidate in known}
    close = get_close_matches(word.lower(), by_lower, n=1)
    return f"; did you mean `{by_lower[close[0]]}`?" if close else ""


def _load(path: str) -> Settings | None:
    try:
        table = _read_table(path)
        folder = os.path.dirname(path)
        return None if table is None else _updated(Settings(folder), table, folder)
    except SettingsError as error:
        raise SettingsError(f"{path}: {error}") from None


def _read_table(path: str) -> dict[str, Any] | None:
    shared = os.path.basename(path) == "pyproject.toml"
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise SettingsError(f"cannot be read: {error.strerror}") from None
    # Faults in a pyproject.toml that does not mention us are not ours to report.
    if shared and b"torchmemlint" not in data.replace(b"\0", b"").lower():
        return None
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise SettingsError("is not UTF-8, which TOML requires; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"is not valid TOML: {error}") from None
    tools = document.get("tool")
    table = tools.get("torchmemlint") if isinstance(tools, dict) else None
    if table is None and not shared:
        return document
    if table is None:
        for prefix, holder in (("", document), ("tool.", tools), ("tools.", document.get("tools"))):
            for key in holder if isinstance(holder, dict) else ():
                if key.lower() == "torchmemlint":
                    raise SettingsError(f"[{prefix}{key}] must be spelled [tool.torchmemlint]")
        return None
    if not isinstance(table, dict):
        raise SettingsError("[tool.torchmemlint] must be a table")
    return table


def _updated(settings: Settings, table: Mapping[str, object], folder: str) -> Settings:
    values: dict[str, object] = {}
    for typed, value in table.items():
        key = typed.replace("_", "-")
        if key not in _KEYS:
            hint = suggestion(key, _KEYS) or f"; the settings are {', '.join(_KEYS)}"
            raise SettingsError(f"unknown setting `{typed}`{hint}")
        if key in values:
            raise SettingsError(f"`{key}` is set twice")
        values[key] = value
    exclude = () if "exclude" in values else settings.exclude
    for key in ("exclude", "extend-exclude"):
        exclude += tuple(PathPattern.typed_in(folder, text) for text in _strings(key, values.get(key, [])))
    settings = replace(settings, codes=_selected(settings.codes, values), exclude=exclude)
    if "per-file-ignores" in values:
        settings = replace(settings, per_file_ignores=_per_file_ignores(values["per-file-ignores"], folder))
    if "baseline" in values:
        settings = replace(settings, baseline=_baseline(values["baseline"], folder))
    if "fail-on" in values:
        settings = replace(settings, fail_on=_level(values["fail-on"]))
    if "max-layer-size" in values:
        settings = replace(settings, max_layer_bytes=_size(values["max-layer-size"]))
    return settings


def _selected(inherited: frozenset[str], values: Mapping[str, object]) -> frozenset[str]:
    """The longest selector that matches a code decides; `ignore` wins a tie."""
    codes = set() if "select" in values else set(inherited)
    choices = [
        (prefix, key == "ignore")
        for key in ("select", "extend-select", "ignore")
        for prefix in _prefixes(key, values.get(key, []))
    ]
    for prefix, ignored in sorted(choices, key=lambda choice: (len(choice[0]), choice[1])):
        matching = {code for code in RULES if code.startswith(prefix)}
        codes = codes - matching if ignored else codes | matching
    return frozenset(codes)


def _prefixes(key: str, value: object) -> list[str]:
    prefixes = []
    for selector in " ".join(_strings(key, value)).replace(",", " ").split():
        if (prefix := code_prefix(selector)) is None:
            raise SettingsError(f"`{key}`: {unknown_rule(selector)}")
        prefixes.append(prefix)
    return prefixes


def _strings(key: str, value: object) -> list[str]:
    if isinstance(value, str):
        return [part.strip() for part in re.split(r"[,\n]", value) if part.strip()]
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return list(value)
    raise SettingsError(f"`{key}` must be a list of strings, not {value!r}")


def _per_file_ignores(value: object, folder: str) -> tuple[tuple[PathPattern, frozenset[str]], ...]:
    if not isinstance(value, dict):
        raise SettingsError('`per-file-ignores` must be a table, such as { "tests/*" = ["TML101"] }')
    ignores = []
    for glob, selectors in value.items():
        if isinstance(selectors, dict):
            raise SettingsError(f"`per-file-ignores`: put quotes around the path that starts with `{glob}.`")
        prefixes = tuple(_prefixes(f"per-file-ignores.{glob}", selectors))
        codes = frozenset(code for code in RULES if code.startswith(prefixes))
        ignores.append((PathPattern.typed_in(folder, glob), codes))
    return tuple(ignores)


def _baseline(value: object, folder: str) -> str | None:
    if not isinstance(value, str) or "\0" in value:
        raise SettingsError(f"`baseline` must be a path, not {value!r}")
    return os.path.normpath(os.path.join(folder, value)) if value else None


def _level(value: object) -> Level:
    for level in LEVELS:
        if isinstance(value, str) and value.strip().lower() == level:
            return level
    raise SettingsError(f'`fail-on` must be "error", "warning" or "note", not {value!r}')


def _size(value: object) -> int:
    size = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", str(value).lower())
    count = float(size[1]) * _UNITS.get(size[2], 0) if size else 0
    # A bare 4 or 1.5 was meant in gigabytes, and would flag every layer.
    if not 1000 <= count < math.inf:
        raise SettingsError(
            f'`max-layer-size` must be a size of 1 kB or more, such as "2 GiB", not {value!r}'
        )
    return int(count)
