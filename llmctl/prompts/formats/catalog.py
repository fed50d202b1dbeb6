"""Finds the built-in formats by name. general.toml has the plain names, and each trainer's table has its own."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from string import Template
from typing import Any

from llmctl.prompts.formats.format import Format

# A plain name that general.toml lacks is looked up in these trainers' tables, in this order.
TRAINERS = ("llamafactory", "swift", "axolotl")

Fields = dict[str, Any]


class _Formats(Mapping[str, Format]):
    """Every format, by its key: "name" or "trainer:name". A table is read only when one of its names is asked for."""

    def __getitem__(self, key: str) -> Format:
        return build(key)

    def __iter__(self) -> Iterator[str]:
        yield from _entries("general")
        yield from (f"{trainer}:{name}" for trainer in TRAINERS for name in _entries(trainer))

    def __len__(self) -> int:
        return sum(1 for _ in self)


FORMATS = _Formats()


def build(key: str, tools: str | None = None) -> Format:
    """Returns the format with this key. Raises KeyError.

    `tools` is the trainer's name for a tool format, which replaces the format's own.
    """
    table, name = _split_key(key)
    fields = _table(table).get("defaults", {}) | _inherited_fields(_entries(table), name)
    tool_format = fields.pop("tools", "")
    if tools:
        tool_format = f"{table}:{tools}"
    if tool_format:
        fields = _tool_fields(tool_format) | fields
    fields["stops"] = tuple(fields.get("stops", ()))
    return Format(**fields)


def names() -> list[str]:
    """Returns every name that --template takes: the keys, and then the same without their trainers."""
    plain_names = [_split_key(key)[1] for key in FORMATS]
    return list(dict.fromkeys([*FORMATS, *plain_names]))


def find(name: str, trainer: str | None = None, *, recorded: bool = False) -> str | None:
    """Returns the key in FORMATS of the format that a trainer means by `name`, however either is spelled.

    A name that a trainer `recorded` in its own files is never looked up in another trainer's table.
    """
    name = name.strip().lower()
    trainers_table = table_of(trainer)
    prefix, _, rest = name.partition(":")
    if rest and table_of(prefix):
        name = rest
        tables = [table_of(prefix), "general"]
    elif recorded and trainers_table:
        tables = [trainers_table, "general"]
    else:
        tables = [trainers_table, "general", *TRAINERS]
    for table in tables:
        if table and name in _entries(table):
            return name if table == "general" else f"{table}:{name}"
    return None


def likely(trainer: str | None, base_name: str | None, model_type: str | None = None) -> str | None:
    """Returns the key of the format that a trainer suggests for a base, by the base's name or else its architecture."""
    table = table_of(trainer)
    for clue in (base_name, model_type):
        for pattern, name in _patterns(table).items():
            if clue and re.search(pattern, clue, re.IGNORECASE):
                return f"{table}:{name}"
    return None


def candidates(trainer: str | None = None) -> list[str]:
    """Returns the keys to try on an adapter of unknown format: its trainer's usual formats, and then the plain ones."""
    table = table_of(trainer)
    usual = [*_table(table).get("usual", ()), *_patterns(table).values()] if table else []
    usual_keys = [f"{table}:{name}" for name in usual]
    plain_keys = [aliases.split()[0] for aliases in _table("general")["formats"]]
    return list(dict.fromkeys(usual_keys + plain_keys))


def table_of(trainer: str | None) -> str | None:
    """Returns a trainer's name as TRAINERS spells it, such as "swift" for "ms-swift"; None if it has no table."""
    name = re.sub(r"^ms|[^a-z]", "", (trainer or "").lower())
    return name if name in TRAINERS else None


def _patterns(table: str | None) -> dict[str, str]:
    """Returns a trainer's suggestions, as a format's name for each regex of model names."""
    return _table(table).get("likely", {}) if table else {}


def _split_key(key: str) -> tuple[str, str]:
    """Returns the table that a key belongs to, and the format's name in that table."""
    prefix, _, name = key.partition(":")
    return (prefix, name) if prefix in TRAINERS else ("general", key)


def _inherited_fields(entries: Mapping[str, Fields], name: str) -> Fields:
    """Returns an entry's fields, together with those that it inherits from the entry that its `like` names."""
    fields = dict(entries[name])
    parent = fields.pop("like", None)
    return _inherited_fields(entries, parent) | fields if parent else fields


def _tool_fields(name: str) -> Fields:
    """Returns the fields of a tool format in tools.toml, with that file's shared fragments put in for their $names."""
    fields = _inherited_fields(_entries("tools"), name)
    shared = _table("tools")["shared"]
    return fields | {key: Template(fields[key]).substitute(shared) for key in ("offer", "calls", "results")}


@cache
def _entries(table: str) -> dict[str, Fields]:
    """Returns a table's entries by name. A key in the file may list several names, with spaces between them."""
    return {name: fields for aliases, fields in _table(table)["formats"].items() for name in aliases.split()}


@cache
def _table(name: str) -> Fields:
    with Path(__file__).with_name(f"{name}.toml").open("rb") as file:
        return tomllib.load(file)
