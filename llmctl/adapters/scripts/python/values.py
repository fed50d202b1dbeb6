"""What a script's variables hold while it is being read.

Text, numbers, switches, None and tuples stand for themselves. Everything else is one of the classes here.
"""

import ast
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal

from llmctl.core.training import Split

Value = Any
PLAIN = (str, int, float, bool, type(None))

_clock = itertools.count()


def now() -> int:
    """Returns a number that grows with each call. It tells what was made before a branch from what was made in it."""
    return next(_clock)


class Special(Enum):
    UNKNOWN = "a value that cannot be worked out"
    ABSENT = "what a table has under a key that it lacks"
    POSITION = "the index of the row that stands for all rows"


UNKNOWN = Special.UNKNOWN
ABSENT = Special.ABSENT
POSITION = Special.POSITION


class Token(Enum):
    """A part of a Text that the tokenizer decides."""

    BOS = "bos_token"
    EOS = "eos_token"
    PAD = "pad_token"
    USUAL_BOS = "BOS, if the tokenizer starts plain text with one"
    CUT = "the place between two texts that were tokenised apart"
    PADDING = "any number of tokens that fill a row up"
    MASKED = "labels that the loss leaves out"


@dataclass(frozen=True)
class Name:
    """Something that was imported or is built in, by its dotted name."""

    dotted: str


GIVEN = Name("a text, number or switch from the command line or the environment")


@dataclass(frozen=True)
class Column:
    """What a row of a file has in one column."""

    name: str
    keys: tuple[str | int, ...] = ()  # Those that pick a part of it, as in row["turns"][0]["value"].
    is_changed: bool = False  # It was only worked out from that column.

    @property
    def is_whole(self) -> bool:
        return not self.keys and not self.is_changed

    @property
    def label(self) -> str:
        """The name that says what it holds."""
        return str(self.keys[-1]) if self.keys else self.name


@dataclass(frozen=True)
class Text:
    """A string, or its token ids, of which only some parts are constant."""

    parts: tuple[Value, ...]  # Each is a str, a Column, a Token, a Chat or UNKNOWN.
    is_tokenised: bool = False


@dataclass(frozen=True)
class Chat:
    """Messages as the tokenizer's template writes them."""

    messages: Value
    options: "Table"  # The other arguments of apply_chat_template.
    tokenizer: "Table"  # Its attributes at that time.


@dataclass(frozen=True)
class FilePath:
    """A pathlib.Path."""

    text: Value


@dataclass(frozen=True)
class Maybe:
    """A model, a data set or the like, or else None."""

    value: Value


@dataclass(frozen=True)
class Source:
    """A file, a folder or a data set on the Hub, as the script names it."""

    name: str
    split: str | None = None  # Which split of a folder or of the Hub's data set. None for a file.


@dataclass(frozen=True)
class Origin:
    """Where rows come from, and what happened to them on the way."""

    sources: tuple[Source, ...] = ()  # Empty if they are not known.
    split: Split | None = None
    is_whole: bool = True  # No row was dropped, added or moved, except by `split`.

    @property
    def partly(self) -> "Origin":
        return replace(self, is_whole=False)


NOWHERE = Origin(is_whole=False)


@dataclass(frozen=True)
class Each:
    """Stands in a list for any number of items: one for each row of `origin`."""

    item: Value
    origin: Origin = NOWHERE


@dataclass(frozen=True)
class Count:
    """The number of rows of `origin`."""

    origin: Origin


@dataclass(frozen=True)
class Dataset:
    """A data set of the datasets library."""

    row: Value
    origin: Origin


@dataclass(eq=False)
class Items:
    """A list. Change it only after Memory.touch."""

    content: list[Value] = field(default_factory=list)
    made: int = field(default_factory=now)

    @property
    def is_exact(self) -> bool:
        """Whether its length is known."""
        return not any(isinstance(item, Each) for item in self.content)


class Rest(Enum):
    """The key under which a table says what its other keys hold."""

    KEY = "the other keys"


@dataclass(eq=False)
class Table:
    """A dict, an object's attributes, or a scope's variables. Change it only after Memory.touch."""

    content: dict[Any, Value] = field(default_factory=dict)
    is_scope: bool = False
    made: int = field(default_factory=now)

    @classmethod
    def open(cls, rest: Literal["unknown", "columns", "column lists"], **known: Value) -> "Table":
        """Makes a table that has more keys than are known: of anything, of a file's row, or of a batch of its rows."""
        return cls({Rest.KEY: rest, **known})

    @property
    def rest(self) -> str | None:
        return self.content.get(Rest.KEY)

    def known(self) -> dict[Any, Value]:
        return {key: value for key, value in self.content.items() if key is not Rest.KEY and value is not ABSENT}

    def get(self, key: Any, default: Value = ABSENT) -> Value:
        if key in self.content:
            return default if self.content[key] is ABSENT else self.content[key]
        if self.rest is None:
            return default
        if self.rest == "unknown" or not isinstance(key, str):
            return UNKNOWN
        return Column(key) if self.rest == "columns" else Items([Each(Column(key), BATCH)])

    def copy(self) -> "Table":
        return Table(dict(self.content))


BATCH = Origin((Source("the batch that a function is given"),))
TURNS = Origin((Source("the list in one column of a row"),))


@dataclass(frozen=True)
class Thing:
    """An object of a library, such as a model or a trainer."""

    kind: str
    attributes: Table


@dataclass(frozen=True, eq=False)
class Function:
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scopes: tuple[Table, ...]  # Those that it was defined in, the innermost first.
    defaults: dict[str, Value]
    decorators: tuple[str, ...] = ()  # Their names, or "" for one that was made by a call.


@dataclass(frozen=True, eq=False)
class Class:
    attributes: Table
    ancestors: tuple["Class", ...]  # Those that the script defines, the nearest first.
    library_bases: tuple[str, ...]  # The names of the others.
    fields: tuple[str, ...]  # Its annotated names, with those of its ancestors first.

    def find(self, name: str) -> Value:
        """Returns an attribute of its own or of an ancestor."""
        found = (each.attributes.get(name) for each in (self, *self.ancestors))
        return next((value for value in found if value is not ABSENT), ABSENT)


@dataclass(frozen=True)
class Instance:
    """An object of a class that the script defines."""

    of: Class
    attributes: Table


@dataclass(frozen=True)
class Partial:
    """A function with some of its arguments, as a bound method is."""

    function: Value
    positional: tuple[Value, ...]
    keywords: Table = field(default_factory=Table)


@dataclass(frozen=True)
class Arguments:
    """What a call was given."""

    positional: tuple[Value, ...] = ()
    keywords: Table = field(default_factory=Table)

    def get(self, position: int | None, name: str, default: Value = None) -> Value:
        """Returns the argument that has this position or this name."""
        if position is not None and any(isinstance(item, Each) for item in self.positional[: position + 1]):
            return self.keywords.content.get(name, UNKNOWN)
        if position is not None and position < len(self.positional):
            return self.positional[position]
        return self.keywords.get(name, default)

    @property
    def first(self) -> Value:
        """The first argument, however it was given."""
        first = next(iter(self.all()), ABSENT)
        return UNKNOWN if isinstance(first, Each) or first is ABSENT else first

    def all(self) -> list[Value]:
        return [*self.positional, *self.keywords.known().values()]

    def named(self, *names: str) -> Table:
        """Returns all the arguments by name. `names` are those of the first parameters."""
        table = self.keywords.copy()
        for name, value in zip(names, self.positional, strict=False):
            if isinstance(value, Each):
                table.content[Rest.KEY] = "unknown"
                break
            table.content[name] = value
        return table


def is_plain(value: Value) -> bool:
    return isinstance(value, PLAIN)


def is_kind(value: Value, kind: str) -> bool:
    return isinstance(value, Thing) and value.kind == kind


def present(value: Value) -> Value:
    """Returns what a value is if it is not None, for a use that None would not have survived."""
    return value.value if isinstance(value, Maybe) else value


def tuple_of(items: Iterable[Value]) -> Value:
    """Returns a tuple, or a list in its place where it would nest: comparing nested tuples can take without end."""
    listed = list(items)
    is_flat = not any(isinstance(item, tuple | Each | Dataset | Maybe | Partial) for item in listed)
    return tuple(listed) if is_flat else Items(listed)


def elements(value: Value) -> list[Value] | None:
    """Returns the items of a list or a tuple whose length is known."""
    if isinstance(value, Items):
        return list(value.content) if value.is_exact else None
    return list(value) if isinstance(value, tuple) else None


def strings(value: Value) -> list[str] | None:
    """Returns the items of a list of constant strings."""
    items = elements(value)
    return items if items is not None and all(isinstance(item, str) for item in items) else None


def derived(values: Iterable[Value]) -> Value:
    """Returns the result of something that is not followed: a changed column if one went into it, else UNKNOWN."""
    for value in values:
        for part in value.parts if isinstance(value, Text) else [value]:
            if isinstance(part, Column):
                return replace(part, is_changed=True)
    return UNKNOWN


@dataclass(frozen=True)
class Assumptions:
    """What one reading of a script takes for granted."""

    uses_defaults: bool = False  # It was started with no arguments and no environment variables.
    has_optional_columns: bool = True  # A row's input or system prompt is filled, where the script asks.


class TooLong(Exception):
    """Reading the script has passed one of its limits."""
