"""What an option is. Its flag, its variable and its key in llmctl.toml all follow from one declaration."""

import os
import re
from dataclasses import dataclass, field, fields
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from llmctl.core.errors import UsageError

Values = dict[str, Any]  # By the names of options.


@dataclass(frozen=True)
class Option:
    """One option, with its type, its help text and the values that it takes."""

    name: str
    type: Any
    metavar: str | None
    help: str
    flags: str = ""  # Its spellings, as in "--adapter -a", if they do not follow from the name.
    min: int | None = None
    max: int | None = None
    pattern: str | None = None
    place: str | None = None  # The option, such as "ssh", that this one needs.
    per_request: bool = False  # It shapes requests, so it also applies to a model that runs elsewhere.
    own_variable: str = ""  # Its environment variable, if that does not follow from the flag.

    @property
    def flag(self) -> str:
        """Its main flag, such as --max-seq."""
        return re.split("[ /]", self.flags)[0] or "--" + self.name.replace("_", "-")

    @property
    def key(self) -> str:
        """Its key in llmctl.toml, such as max_seq."""
        return self.flag.removeprefix("--").replace("-", "_")

    @property
    def variable(self) -> str:
        """Its environment variable, such as LLMCTL_MAX_SEQ."""
        return self.own_variable or "LLMCTL_" + self.key.upper()

    def from_variable(self) -> Any:
        """Returns the text in this option's variable, as a tuple if the option repeats, or None if it is unset.

        Several values are separated by semicolons, because Windows paths contain colons.
        """
        text = os.environ.get(self.variable)
        if not text or self.type is str:
            return text or None
        is_single_value = self.name == "stop" or os.path.exists(text)
        return (text,) if is_single_value else tuple(part.strip() for part in text.split(";") if part.strip())

    def mismatch(self, value: Any) -> str | None:
        """Returns None for a valid value, and otherwise what it must be, such as "true or false"."""
        if get_origin(self.type) is Literal:
            return None if value in get_args(self.type) else "one of " + ", ".join(get_args(self.type))
        if self.pattern:
            *first, last = str(self.metavar).split("|")
            fits = isinstance(value, str) and bool(re.fullmatch(self.pattern, value))
            return None if fits else f"{', '.join(first)} or {last}"
        if self.type is int:
            low = self.min or 0
            high = self.max or 2**31 - 1
            return None if type(value) is int and low <= value <= high else f"a whole number from {low} to {high}"
        if self.type is float:
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            fits = is_number and self.min <= value <= self.max
            return None if fits else f"a number from {self.min} to {self.max}"
        if self.type == list[str]:
            fits = isinstance(value, list) and all(isinstance(item, str) for item in value)
            return None if fits else "a string or a list of strings"
        return None if isinstance(value, self.type) else {str: "a string", bool: "true or false"}[self.type]

    def checked(self, value: Any, name: str | None = None) -> Any:
        """Returns a value from a Python program as this option holds it, or raises a UsageError that calls it `name`.

        A path becomes a string, and one string serves for a list of one.
        """
        plain = plain_value(value)
        if self.type == list[str] and isinstance(plain, str):
            plain = [plain]
        if wanted := self.mismatch(plain):
            shown = f"a {type(value).__name__}" if self.metavar == "KEY" else f"{value!r:.60}"
            raise wrong_value(name or self.name, wanted, shown)
        return tuple(plain) if isinstance(plain, list) else plain


def plain_value(value: Any) -> Any:
    """Returns paths as strings, tuples and arrays as lists, and NumPy's numbers as Python's."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain_value(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def wrong_value(name: str, wanted: str, shown: str) -> UsageError:
    """Returns the error for a Python argument with a wrong value. `wanted` completes "NAME must be …"."""
    return UsageError(f"{name} must be {wanted}, not {shown}.", code="invalid_value", values=[name])


def option(default: Any, metavar: str | None, help: str, **more: Any) -> Any:
    """Declares a dataclass's field as an option. `more` are fields of Option. A key is left out of the `repr`."""
    return field(default=default, repr=metavar != "KEY", metadata={"metavar": metavar, "help": help, **more})


def options_of(kind: type) -> dict[str, Option]:
    """Returns the options that a dataclass declares with `option`, by name."""
    return {f.name: Option(f.name, _value_type(f.type), **f.metadata) for f in fields(kind) if f.metadata}


def _value_type(annotation: Any) -> Any:
    """Returns the type of an option's value: list[str] for one that repeats, and X for `X | None`."""
    if get_origin(annotation) is tuple:
        return list[str]
    return get_args(annotation)[0] if NoneType in get_args(annotation) else annotation
