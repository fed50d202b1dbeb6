"""The abstract values: what a script's variables hold while it is being interpreted.

Strings, numbers, booleans and None are constants, which stand for themselves, as tuples of values do. Every other value
is an object of one of the classes here.
"""

import ast
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Literal

from llmctl.core.training import Split

Value = Any
_CONSTANT_TYPES = (str, int, float, bool, type(None))

_clock = itertools.count()


def now() -> int:
    """Return a logical time, which grows with each call.

    It tells what was made before a branch from what was made in it.
    """
    return next(_clock)


class Sentinel(Enum):
    """A marker that stands where no real value can."""

    UNKNOWN = "a value that cannot be worked out"
    ABSENT = "what a dict holds under a key that it lacks"
    ROW_INDEX = "the index of the symbolic row"
    OTHER_KEYS = "the key under which a dict says what its unlisted keys hold"


UNKNOWN = Sentinel.UNKNOWN
ABSENT = Sentinel.ABSENT
ROW_INDEX = Sentinel.ROW_INDEX
OTHER_KEYS = Sentinel.OTHER_KEYS


class SpecialToken(Enum):
    """A part of a SymbolicText whose spelling or presence only the tokenizer knows."""

    BOS = "bos_token"
    EOS = "eos_token"
    PAD = "pad_token"
    USUAL_BOS = "BOS, if the tokenizer starts plain text with one"
    CUT = "the place between two texts that were tokenised apart"
    PADDING = "any number of tokens that fill a row up"
    MASKED = "labels that the loss leaves out"


@dataclass(frozen=True)
class ImportedName:
    """Something that was imported or is built in, by its dotted name."""

    dotted: str


EXTERNAL_INPUT = ImportedName("<a string, number or boolean from the command line or the environment>")


@dataclass(frozen=True)
class Column:
    """The value that the symbolic row has in one column of its file."""

    name: str
    keys: tuple[str | int, ...] = ()  # The subscripts that pick a part of it, as in row["turns"][0]["value"].
    is_changed: bool = False  # The value was computed from the column, in a way that is not known.

    @property
    def is_whole(self) -> bool:
        """Whether this is the column's entire value, exactly as the file has it."""
        return not self.keys and not self.is_changed

    @property
    def label(self) -> str:
        """The name that best says what the value holds: its last subscript, or else the column's name."""
        return str(self.keys[-1]) if self.keys else self.name


@dataclass(frozen=True)
class SymbolicText:
    """A string, or its token ids, of which only some parts are constant."""

    parts: tuple[Value, ...]  # Each is a str, a Column, a SpecialToken, a RenderedChat or UNKNOWN.
    is_tokenised: bool = False
    tokenizer_call: "TokenizerCall | None" = None  # Only on ids that are just as a tokenizer returned them.


@dataclass(frozen=True)
class TokenizerCall:
    """What a tokenizer was asked for, where the parts of its result do not show that."""

    pair: tuple[Value, ...] | None  # The parts of two texts, with PAIR_MARK between them. None for one text.
    cuts: Literal["end", "start"] | None  # None if it cut nothing, or if that is not known.
    max_tokens: int | None


@dataclass(frozen=True)
class RenderedChat:
    """The text that `apply_chat_template` makes of some messages."""

    messages: Value
    options: "AbstractDict"  # The other arguments of apply_chat_template.
    tokenizer: "AbstractDict"  # The tokenizer's attributes at the time of the call.


@dataclass(frozen=True)
class FilePath:
    """A pathlib.Path."""

    text: Value


@dataclass(frozen=True)
class MaybeNone:
    """A library's object or a data set that is None on some of the paths through the script."""

    value: Value


@dataclass(frozen=True)
class RowSource:
    """A file, a folder or a data set on the Hub, as the script names it."""

    name: str
    split: str | None = None  # Which split of a folder or of the Hub's data set. None for a file.


@dataclass(frozen=True)
class RowOrigin:
    """Where rows come from, and what happened to them on the way."""

    sources: tuple[RowSource, ...] = ()  # Empty if they are not known.
    split: Split | None = None  # The `train_test_split` that picked these rows.
    is_complete: bool = True  # No row was dropped, added or moved, except by `split`.

    @property
    def incomplete(self) -> "RowOrigin":
        """This origin, for rows of which some may have been dropped, added or moved."""
        return replace(self, is_complete=False)


UNKNOWN_ORIGIN = RowOrigin(is_complete=False)


@dataclass(frozen=True)
class Repeated:
    """An entry of a list that stands for any number of items: one `item` for each row of `origin`."""

    item: Value
    origin: RowOrigin = UNKNOWN_ORIGIN


@dataclass(frozen=True)
class RowCount:
    """The number of rows of `origin`."""

    origin: RowOrigin


@dataclass(frozen=True)
class Dataset:
    """A data set, as one symbolic row that stands for all its rows, and the origin of those."""

    row: Value
    origin: RowOrigin


@dataclass(eq=False)
class AbstractList:
    """A list, a set or a generator. Call `Heap.will_change` before changing it."""

    content: list[Value] = field(default_factory=list)
    created_at: int = field(default_factory=now)

    @property
    def has_known_length(self) -> bool:
        """Whether each entry is exactly one item, which a Repeated entry is not."""
        return not any(isinstance(item, Repeated) for item in self.content)


@dataclass(eq=False)
class AbstractDict:
    """A dict, an object's attributes, or a scope's variables. Call `Heap.will_change` before changing it.

    It may have more keys than `content` lists. `other_keys` then says what those hold.
    """

    content: dict[Any, Value] = field(default_factory=dict)
    is_scope: bool = False
    created_at: int = field(default_factory=now)

    @classmethod
    def unknown(cls) -> "AbstractDict":
        """Return a dict that may hold anything under any key."""
        return cls({OTHER_KEYS: "unknown"})

    @classmethod
    def file_row(cls) -> "AbstractDict":
        """Return the symbolic row of a file, in which every key holds the Column of that name."""
        return cls({OTHER_KEYS: "columns"})

    @property
    def other_keys(self) -> Literal["unknown", "columns", "batch"] | None:
        """What the unlisted keys hold: anything, a row's columns, or a batch's lists of them. None means no keys."""
        return self.content.get(OTHER_KEYS)

    def known(self) -> dict[Any, Value]:
        """Return the entries that are listed and have not been deleted."""
        return {key: value for key, value in self.content.items() if key is not OTHER_KEYS and value is not ABSENT}

    def get(self, key: Any, default: Value = ABSENT) -> Value:
        """Return the value under a key, or `default` if the dict certainly lacks the key."""
        if key in self.content:
            return default if self.content[key] is ABSENT else self.content[key]
        if self.other_keys is None:
            return default
        if self.other_keys == "unknown" or not isinstance(key, str):
            return UNKNOWN
        if self.other_keys == "columns":
            return Column(key)
        return AbstractList([Repeated(Column(key), BATCH_ORIGIN)])

    def copy(self) -> "AbstractDict":
        return AbstractDict(dict(self.content))


# Two origins that are no file. They are only compared with.
BATCH_ORIGIN = RowOrigin((RowSource("the batch that a function is given"),))
TURNS_ORIGIN = RowOrigin((RowSource("the list in one column of a row"),))

Kind = Literal[
    "module",  # One of the user's own modules.
    "super",  # The result of `super()`.
    "parser",  # An ArgumentParser or an HfArgumentParser.
    "namespace",  # The result of `parse_args`, or a SimpleNamespace.
    "option",  # The decorator that `click.option` returns.
    "file",  # An open file, or the text that was read from it.
    "line",  # One line of such a file.
    "frame",  # A pandas DataFrame.
    "indexer",  # A DataFrame's `iloc` or `loc`.
    "splits",  # A DatasetDict.
    "tokenizer",  # A tokenizer or a processor.
    "model",
    "lora",  # A LoraConfig.
    "bitsandbytes",  # A BitsAndBytesConfig.
    "other_quantiser",  # An HqqConfig or the like.
    "trainer",
    "settings",  # TrainingArguments, or a TRL config such as SFTConfig.
    "collator",
]


@dataclass(frozen=True)
class LibraryObject:
    """An object of a library, such as a model or a trainer."""

    kind: Kind
    attributes: AbstractDict


@dataclass(frozen=True, eq=False)
class ScriptFunction:
    """A function or a lambda that the script defines."""

    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scopes: tuple[AbstractDict, ...]  # The scopes that enclose its definition, the innermost first.
    defaults: dict[str, Value]
    decorators: tuple[str, ...] = ()  # Their names, or "" for one that was made by a call.


@dataclass(frozen=True, eq=False)
class ScriptClass:
    """A class that the script defines."""

    attributes: AbstractDict
    ancestors: tuple["ScriptClass", ...]  # The base classes that the script defines too, the nearest first.
    library_bases: tuple[str, ...]  # The dotted names of the base classes that it imports.
    fields: tuple[str, ...]  # Its annotated names, as in a dataclass, with those of its ancestors first.

    def find(self, name: str) -> Value:
        """Return an attribute of the class or of its nearest ancestor that has it, or else ABSENT."""
        for owner in (self, *self.ancestors):
            value = owner.attributes.get(name)
            if value is not ABSENT:
                return value
        return ABSENT


@dataclass(frozen=True)
class ScriptObject:
    """An object of a class that the script defines."""

    cls: ScriptClass
    attributes: AbstractDict


@dataclass(frozen=True)
class Partial:
    """A function with some of its arguments already given: a `functools.partial` or a bound method."""

    function: Value
    positional: tuple[Value, ...]
    keywords: AbstractDict = field(default_factory=AbstractDict)


@dataclass(frozen=True)
class CallArguments:
    """The arguments of a call. A Repeated among the positional ones is a `*args` of unknown length."""

    positional: tuple[Value, ...] = ()
    keywords: AbstractDict = field(default_factory=AbstractDict)

    def get(self, position: int, name: str, default: Value = None) -> Value:
        """Return the argument for the parameter that has this position and this name."""
        if any(isinstance(item, Repeated) for item in self.positional[: position + 1]):
            return self.keywords.content.get(name, UNKNOWN)
        if position < len(self.positional):
            return self.positional[position]
        return self.keyword(name, default)

    def keyword(self, name: str, default: Value = None) -> Value:
        """Return the argument that was given by this name."""
        return self.keywords.get(name, default)

    @property
    def first(self) -> Value:
        """The first argument, whether it was given by position or by name. It is UNKNOWN if there is none."""
        first = next(iter(self.all()), ABSENT)
        return UNKNOWN if isinstance(first, Repeated) or first is ABSENT else first

    def all(self) -> list[Value]:
        """Return the values of the positional arguments, and then of the keyword arguments."""
        return [*self.positional, *self.keywords.known().values()]

    def by_name(self, *names: str) -> AbstractDict:
        """Return all the arguments in one dict. `names` are those of the function's first parameters, in order."""
        named = self.keywords.copy()
        for name, value in zip(names, self.positional, strict=False):
            if isinstance(value, Repeated):
                named.content[OTHER_KEYS] = "unknown"
                break
            named.content[name] = value
        return named


def is_constant(value: Value) -> bool:
    """Return whether a value is a known string, number, boolean or None."""
    return isinstance(value, _CONSTANT_TYPES)


def is_kind(value: Value, kind: Kind) -> bool:
    """Return whether a value is a library's object of this kind."""
    return isinstance(value, LibraryObject) and value.kind == kind


def unwrap_optional(value: Value) -> Value:
    """Return the object inside a MaybeNone, or any other value as it is.

    Use it where None would have made the script fail, so that the object must have been there.
    """
    return value.value if isinstance(value, MaybeNone) else value


def tuple_of(items: Iterable[Value]) -> Value:
    """Return a tuple of the items, or an AbstractList if the tuple would nest.

    Comparing deeply nested tuples can take exponential time, whereas lists compare by identity.
    """
    listed = list(items)
    is_flat = not any(isinstance(item, tuple | Repeated | Dataset | MaybeNone | Partial) for item in listed)
    return tuple(listed) if is_flat else AbstractList(listed)


def known_items(value: Value) -> list[Value] | None:
    """Return the items of a list or a tuple of known length, or None for any other value."""
    if isinstance(value, AbstractList):
        return list(value.content) if value.has_known_length else None
    return list(value) if isinstance(value, tuple) else None


def known_strings(value: Value) -> list[str] | None:
    """Return the items of a list or a tuple of constant strings, or None for any other value."""
    items = known_items(value)
    return items if items is not None and all(isinstance(item, str) for item in items) else None


def derived_from(values: Iterable[Value]) -> Value:
    """Return the result of an operation on these values that the interpreter does not model.

    If a column went into it, the result is that column, marked as changed. Otherwise it is UNKNOWN.
    """
    for value in values:
        parts = value.parts if isinstance(value, SymbolicText) else [value]
        for part in parts:
            if isinstance(part, Column):
                return replace(part, is_changed=True)
    return UNKNOWN


@dataclass(frozen=True)
class Assumptions:
    """What one pass of the interpreter over a script takes for granted."""

    uses_defaults: bool = False  # The script was started with no arguments and no environment variables.
    has_optional_columns: bool = True  # A row's input or system prompt is filled, where the script asks.


class LimitExceeded(Exception):
    """Interpreting the script has passed a limit, such as its budget of steps."""
