"""The built-in formats by name: general.toml has the plain names, and each trainer's table those that it gives."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

from llmctl.prompts.formats.format import Format

# A plain name that general.toml lacks means what it does to the first of these that has it.
TRAINERS = ("llamafactory", "swift", "axolotl")

Fields = dict[str, Any]


class _Formats(Mapping[str, Format]):
    """By "name" or "trainer:name". Reads a table only when asked for one of its names."""

    def __getitem__(self, key: str) -> Format:
        return build(key)

    def __iter__(self) -> Iterator[str]:
        yield from _entries("general")
        yield from (f"{trainer}:{name}" for trainer in TRAINERS for name in _entries(trainer))

    def __len__(self) -> int:
        return sum(1 for _ in self)


FORMATS = _Formats()


def build(key: str, tools: str | None = None) -> Format:
    """A format, with its own tool format or the one that its trainer calls `tools`. Raises KeyError."""
    table, name = _split(key)
    fields = _table(table).get("defaults", {}) | _fields(_entries(table), name)
    own_tools = fields.pop("tools", "")
    if tools or own_tools:
        fields = _tool_fields(f"{table}:{tools}" if tools else own_tools) | fields
    return Format(**fields | {"stops": tuple(fields.get("stops", ()))})


def names() -> list[str]:
    """Every name that --template takes."""
    return list(dict.fromkeys([*FORMATS, *(_split(key)[1] for key in FORMATS)]))


def find(name: str, trainer: str | None = None, *, recorded: bool = False) -> str | None:
    """The key in FORMATS of what `name` means to that trainer, however either is spelled.

    A name that a trainer `recorded` never means what another trainer means by it.
    """
    name, own = name.strip().lower(), table_of(trainer)
    prefix, _, rest = name.partition(":")
    if rest and table_of(prefix):
        own, name = table_of(prefix), rest
        tables = [own, "general"]
    else:
        tables = [own, "general", *(() if recorded and own else TRAINERS)]
    found = next((table for table in tables if table and name in _entries(table)), None)
    return found and (name if found == "general" else f"{found}:{name}")


def likely(trainer: str | None, base_name: str | None, model_type: str | None = None) -> str | None:
    """The key of the format that this trainer suggests for a base, going by its name or else its architecture."""
    table = table_of(trainer)
    for clue in (base_name, model_type):
        for pattern, name in _patterns(table).items():
            if clue and re.search(pattern, clue, re.IGNORECASE):
                return f"{table}:{name}"
    return None


def candidates(trainer: str | None = None) -> list[str]:
    """The keys worth trying on an adapter whose format is unknown: its trainer's usual ones, then the plain ones."""
    table = table_of(trainer)
    usual = [*_table(table).get("usual", ()), *_patterns(table).values()] if table else []
    plain = [aliases.split()[0] for aliases in _table("general")["formats"]]
    return list(dict.fromkeys([*(f"{table}:{name}" for name in usual), *plain]))


def table_of(trainer: str | None) -> str | None:
    """The one of TRAINERS that is meant: "ms-swift" is "swift"."""
    name = re.sub(r"^ms|[^a-z]", "", (trainer or "").lower())
    return name if name in TRAINERS else None


def _patterns(table: str | None) -> dict[str, str]:
    return _table(table).get("likely", {}) if table else {}


def _split(key: str) -> tuple[str, str]:
    prefix, _, name = key.partition(":")
    return (prefix, name) if prefix in TRAINERS else ("general", key)


def _fields(entries: Mapping[str, Fields], name: str) -> Fields:
    """An entry's fields, over those of the one that it is `like`."""
    own = dict(entries[name])
    like = own.pop("like", None)
    return _fields(entries, like) | own if like else own


def _tool_fields(name: str) -> Fields:
    fields, shared = _fields(_entries("tools"), name), _table("tools")["shared"]
    return fields | {key: Template(fields[key]).substitute(shared) for key in ("offer", "calls", "results")}


@cache
def _entries(table: str) -> dict[str, Fields]:
    return {name: fields for aliases, fields in _table(table)["formats"].items() for name in aliases.split()}


@cache
def _table(name: str) -> Fields:
    with Path(__file__).with_name(f"{name}.toml").open("rb") as file:
        return tomllib.load(file)
