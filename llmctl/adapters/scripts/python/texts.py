"""Builds strings out of constants and parts that are not constant, as f-strings, `format` and `%` do."""

import re
import textwrap
from collections.abc import Callable, Iterable
from string import Formatter

from llmctl.adapters.scripts.python.values import (
    UNKNOWN,
    Arguments,
    Chat,
    Column,
    FilePath,
    Items,
    Table,
    Text,
    Token,
    Value,
    derived,
    elements,
    is_plain,
)

TEXT_CHARS = 100_000  # A longer string is unknown.
_TEXT_PARTS = 200
_SHORT_SPEC = re.compile(r"(?!.*\d{4}).{0,12}")  # No width that would make a long string.
_PERCENT_SLOT = re.compile(r"%(?:\((\w+)\))?([-+ #0]?\d{0,3}(?:\.\d{1,2})?)(.?)", re.S)
_STRIPS = {"strip": (True, True), "lstrip": (True, False), "rstrip": (False, True)}
_BOS_TOKENS = ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<｜begin▁of▁sentence｜>")
_SAME_TOKEN_IDS = ("copy", "clone", "squeeze", "flatten", "tolist", "to", "long")
_HARMLESS_METHODS = {
    *("strip", "lstrip", "rstrip", "lower", "upper", "casefold", "title", "capitalize", "removeprefix", "removesuffix"),
    *("startswith", "endswith", "split", "rsplit", "splitlines", "partition", "rpartition", "isdigit", "find", "count"),
}


def concatenated(values: Iterable[Value], *, is_tokenised: bool = False) -> Value:
    """Returns the values written one after another: a str if all are constant, else a Column or a Text."""
    parts: list[Value] = []
    length = 0
    for part in (part for value in values for part in parts_of(value)):
        length += len(part) if isinstance(part, str) else 0
        if length > TEXT_CHARS or len(parts) > _TEXT_PARTS:
            return UNKNOWN
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        elif part != "":
            parts.append(part)
    if is_tokenised or len(parts) > 1 or (parts and isinstance(parts[0], Token | Chat)):
        return Text(tuple(parts), is_tokenised)
    return parts[0] if parts else ""


def parts_of(value: Value) -> tuple[Value, ...]:
    """Returns the parts of what `str` would make of a value."""
    if isinstance(value, Text):
        return value.parts
    if isinstance(value, FilePath):
        return parts_of(value.text)
    if is_plain(value) and value is not None:  # None gets into a text only as the default of what was in fact given.
        return (str(value),)
    return (value,) if isinstance(value, Column | Token | Chat) else (UNKNOWN,)


def starts_with_bos(value: Value) -> str | Token | None:
    """Returns the BOS token that a text starts with, if it is written out in it."""
    first = next(iter(parts_of(value)), "")
    if isinstance(first, str):
        return next((token for token in _BOS_TOKENS if first.startswith(token)), None)
    return first if first is Token.BOS else None


def formatted(value: Value, conversion: str | None, spec: Value) -> Value:
    """Returns what a slot such as {value!r:>8} is filled with."""
    if conversion in (None, "s") and spec == "":
        return value
    if not is_plain(value) or not isinstance(spec, str) or not _SHORT_SPEC.fullmatch(spec):
        return derived([value])
    return attempt(lambda: format(Formatter().convert_field(value, conversion), spec))


def attempt(operation: Callable[[], Value]) -> Value:
    """Returns the result of an operation on constants, or UNKNOWN if Python would refuse it."""
    try:
        return operation()
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return UNKNOWN


def _format(template: Value, arguments: Arguments) -> Value:
    pieces: list[Value] = []
    unnumbered = 0
    for part in parts_of(template):
        if not isinstance(part, str):
            pieces.append(part)
            continue
        for text, slot, spec, conversion in Formatter().parse(part):
            pieces.append(text)
            if slot == "":
                slot = str(unnumbered)
                unnumbered += 1
            if slot is not None:
                value = arguments.get(int(slot) if slot.isdecimal() else None, slot, UNKNOWN)
                pieces.append(formatted(value, conversion, spec))
            if len(pieces) > 2 * _TEXT_PARTS:
                return UNKNOWN
    return concatenated(pieces)


def with_percent(template: str, values: Value) -> Value:
    """Returns `template % values`."""
    remaining = iter(values if isinstance(values, tuple) else [values])
    pieces: list[Value] = []
    end = 0
    for slot in _PERCENT_SLOT.finditer(template):
        key, flags, kind = slot.groups()
        pieces.append(template[end : slot.start()])
        end = slot.end()
        if kind == "%":
            pieces.append("%")
            continue
        value = values.get(key, UNKNOWN) if key and isinstance(values, Table) else next(remaining, UNKNOWN)
        pieces.append(_percent_slot(flags, kind, value))
        if len(pieces) > 2 * _TEXT_PARTS:
            return UNKNOWN
    return concatenated([*pieces, template[end:]])


def _percent_slot(flags: str, kind: str, value: Value) -> Value:
    if kind == "s" and not flags:
        return value
    return attempt(lambda: f"%{flags}{kind}" % (value,)) if is_plain(value) else derived([value])


def dedented(text: Value) -> Value:
    """Returns `textwrap.dedent(text)`. With a row's text in it, the result would depend on that text's own lines."""
    return textwrap.dedent(text) if isinstance(text, str) else UNKNOWN


def call_method(text: str | Text | Column, name: str, arguments: Arguments) -> Value:
    """Returns the result of one of str's methods."""
    given = arguments.positional
    if isinstance(text, Text) and text.is_tokenised:
        return text if name in _SAME_TOKEN_IDS else UNKNOWN
    if name == "format" and not isinstance(text, Column):
        return attempt(lambda: _format(text, arguments))
    if name == "format_map" and isinstance(arguments.first, Table) and not isinstance(text, Column):
        return attempt(lambda: _format(text, Arguments((), arguments.first)))
    if name == "join" and (items := elements(arguments.first)) is not None:
        return concatenated([piece for item in items for piece in (text, item)][1:])
    if name == "replace" and len(given) == 2 and isinstance(given[0], str) and given[0]:
        return _replaced(text, given[0], given[1])
    if isinstance(text, str) and name in _HARMLESS_METHODS and not arguments.keywords.content:
        return _constant_method(text, name, given)
    if name in _STRIPS and not given:
        return _stripped(text, *_STRIPS[name])
    if name == "removeprefix" and starts_with_bos(arguments.first) and isinstance(parts_of(text)[0], Chat):
        return text  # The tokenizer puts it back.
    return derived([text]) if isinstance(text, Column) else UNKNOWN


def _constant_method(text: str, name: str, given: tuple[Value, ...]) -> Value:
    if not all(is_plain(item) for value in given for item in (value if isinstance(value, tuple) else [value])):
        return UNKNOWN
    result = attempt(lambda: getattr(text, name)(*given))
    return Items(result) if isinstance(result, list) else result


def _replaced(text: Value, old: str, new: Value) -> Value:
    pieces: list[Value] = []
    for part in parts_of(text):
        if isinstance(part, str):
            first, *others = part.split(old)
            pieces += [first, *(piece for other in others for piece in (new, other))]
        else:
            pieces.append(derived([part]))
    return concatenated(pieces)


def _stripped(text: Value, at_start: bool, at_end: bool) -> Value:
    """Strips the constant ends of a text. Space around what a row holds is no part of the format."""
    if not isinstance(text, Text):
        return text
    parts = list(text.parts)
    if at_start and isinstance(parts[0], str):
        parts[0] = parts[0].lstrip()
    if at_end and isinstance(parts[-1], str):
        parts[-1] = parts[-1].rstrip()
    return concatenated(parts)
