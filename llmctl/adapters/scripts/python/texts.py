"""Python's string operations (f-strings, `format`, `%` and methods) on text that is only partly constant."""

import re
import textwrap
from collections.abc import Callable, Iterable
from string import Formatter

from llmctl.adapters.scripts.python.values import (
    UNKNOWN,
    AbstractDict,
    AbstractList,
    CallArguments,
    Column,
    FilePath,
    RenderedChat,
    SpecialToken,
    SymbolicText,
    Value,
    derived_from,
    is_constant,
    known_items,
)

TEXT_CHARS = 100_000  # A longer string is unknown.
_TEXT_PARTS = 200
_SHORT_SPEC = re.compile(r"(?!.*\d{4}).{0,12}")  # No width that would make a long string.
_PERCENT_SLOT = re.compile(r"%(?:\((\w+)\))?([-+ #0]?\d{0,3}(?:\.\d{1,2})?)(.?)", re.S)
_STRIP_METHODS = ("strip", "lstrip", "rstrip")
_BOS_TOKENS = ("<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<｜begin▁of▁sentence｜>")
_METHODS_THAT_KEEP_TOKEN_IDS = ("copy", "clone", "squeeze", "flatten", "tolist", "to", "long")
# The methods of str that are really called on a constant. None of them can take long or return a huge string.
_SAFE_METHODS = {
    *("strip", "lstrip", "rstrip", "lower", "upper", "casefold", "title", "capitalize", "removeprefix", "removesuffix"),
    *("startswith", "endswith", "split", "rsplit", "splitlines", "partition", "rpartition", "isdigit", "find", "count"),
}


def concatenated(values: Iterable[Value], *, is_tokenised: bool = False) -> Value:
    """Return the values written one after another: a str if all are constant, else a lone Column or a SymbolicText.

    A result that is too long is UNKNOWN.
    """
    parts: list[Value] = []
    length = 0
    for value in values:
        for part in parts_of(value):
            if isinstance(part, str):
                length += len(part)
            if length > TEXT_CHARS or len(parts) > _TEXT_PARTS:
                return UNKNOWN
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            elif part != "":
                parts.append(part)
    if is_tokenised or len(parts) > 1 or (parts and isinstance(parts[0], SpecialToken | RenderedChat)):
        return SymbolicText(tuple(parts), is_tokenised)
    return parts[0] if parts else ""


def as_text(value: Value) -> Value:
    """Return `str(value)`."""
    return concatenated([value])


def parts_of(value: Value) -> tuple[Value, ...]:
    """Return the constant and symbolic parts of `str(value)`.

    None gives UNKNOWN: it gets into a text only as the default of an option that the user must in fact have given.
    """
    if isinstance(value, SymbolicText):
        return value.parts
    if isinstance(value, FilePath):
        return parts_of(value.text)
    if is_constant(value) and value is not None:
        return (str(value),)
    return (value,) if isinstance(value, Column | SpecialToken | RenderedChat) else (UNKNOWN,)


def starts_with_bos(value: Value) -> str | SpecialToken | None:
    """Return the BOS token that the script wrote at the start of a text, or None if it wrote none."""
    first = next(iter(parts_of(value)), "")
    if isinstance(first, str):
        return next((token for token in _BOS_TOKENS if first.startswith(token)), None)
    return first if first is SpecialToken.BOS else None


def formatted(value: Value, conversion: str | None, spec: Value) -> Value:
    """Return the text that fills a replacement field such as {value!r:>8}."""
    if conversion in (None, "s") and spec == "":
        return value
    if not is_constant(value) or not isinstance(spec, str) or not _SHORT_SPEC.fullmatch(spec):
        return derived_from([value])
    return attempt(lambda: format(Formatter().convert_field(value, conversion), spec))


def attempt(operation: Callable[[], Value]) -> Value:
    """Return the result of a real operation on constants, or UNKNOWN if Python refuses it."""
    try:
        return operation()
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return UNKNOWN


def _format(template: Value, arguments: CallArguments) -> Value:
    """Return `template.format(...)`. Only the template's constant parts are searched for replacement fields."""
    pieces: list[Value] = []
    next_position = 0  # Of the argument that the next "{}" takes.
    for part in parts_of(template):
        if not isinstance(part, str):
            pieces.append(part)
            continue
        for text, name, spec, conversion in Formatter().parse(part):
            pieces.append(text)
            if name == "":
                name = str(next_position)
                next_position += 1
            if name is not None:
                is_position = name.isdecimal()
                value = arguments.get(int(name), name, UNKNOWN) if is_position else arguments.keyword(name, UNKNOWN)
                pieces.append(formatted(value, conversion, spec))
            if len(pieces) > 2 * _TEXT_PARTS:
                return UNKNOWN
    return concatenated(pieces)


def with_percent(template: str, values: Value) -> Value:
    """Return `template % values`."""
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
        value = values.get(key, UNKNOWN) if key and isinstance(values, AbstractDict) else next(remaining, UNKNOWN)
        pieces.append(_percent_slot(flags, kind, value))
        if len(pieces) > 2 * _TEXT_PARTS:
            return UNKNOWN
    return concatenated([*pieces, template[end:]])


def _percent_slot(flags: str, kind: str, value: Value) -> Value:
    """Return the text that fills one specifier of a %-format. In "%5d", the flags are "5" and the kind is "d"."""
    if kind == "s" and not flags:
        return value
    return attempt(lambda: f"%{flags}{kind}" % (value,)) if is_constant(value) else derived_from([value])


def dedented(text: Value) -> Value:
    """Return `textwrap.dedent(text)` for a constant. Any other result would depend on the lines of a row's own text."""
    return textwrap.dedent(text) if isinstance(text, str) else UNKNOWN


def call_method(text: str | SymbolicText | Column, name: str, arguments: CallArguments) -> Value:
    """Return the result of calling one of str's methods on a text, or a tensor's method on its token ids."""
    given = arguments.positional
    if isinstance(text, SymbolicText) and text.is_tokenised:
        return text if name in _METHODS_THAT_KEEP_TOKEN_IDS else UNKNOWN
    if name == "format" and not isinstance(text, Column):
        return attempt(lambda: _format(text, arguments))
    if name == "format_map" and isinstance(arguments.first, AbstractDict) and not isinstance(text, Column):
        return attempt(lambda: _format(text, CallArguments((), arguments.first)))
    if name == "join" and (items := known_items(arguments.first)) is not None:
        return concatenated(_with_separator(items, text))
    if name == "replace" and len(given) == 2 and isinstance(given[0], str) and given[0]:
        return _replaced(text, given[0], given[1])
    if isinstance(text, str) and name in _SAFE_METHODS and not arguments.keywords.content:
        return _constant_method(text, name, given)
    if name in _STRIP_METHODS and not given:
        return _stripped(text, at_start=name != "rstrip", at_end=name != "lstrip")
    if name == "removeprefix" and starts_with_bos(arguments.first) and isinstance(parts_of(text)[0], RenderedChat):
        return text  # The script takes off the template's BOS, and the tokenizer puts it back.
    return derived_from([text]) if isinstance(text, Column) else UNKNOWN


def _with_separator(items: Iterable[Value], separator: Value) -> list[Value]:
    """Return the items with the separator between each two."""
    pieces: list[Value] = []
    for item in items:
        pieces += [separator, item]
    return pieces[1:]


def _constant_method(text: str, name: str, given: tuple[Value, ...]) -> Value:
    """Really call one of the safe methods of a constant string. Return UNKNOWN unless all arguments are constant."""
    for argument in given:
        items = argument if isinstance(argument, tuple) else [argument]  # `startswith` takes a tuple.
        if not all(map(is_constant, items)):
            return UNKNOWN
    result = attempt(lambda: getattr(text, name)(*given))
    return AbstractList(result) if isinstance(result, list) else result


def _replaced(text: Value, old: str, new: Value) -> Value:
    """Return `text.replace(old, new)`. A column in the text may hold `old` too, so it is marked as changed."""
    pieces: list[Value] = []
    for part in parts_of(text):
        if isinstance(part, str):
            pieces += _with_separator(part.split(old), new)
        else:
            pieces.append(derived_from([part]))
    return concatenated(pieces)


def _stripped(text: Value, *, at_start: bool, at_end: bool) -> Value:
    """Strip white space from the constant ends of a text.

    A column is left as it is, since the space around a row's own text is no part of the prompt's format.
    """
    if not isinstance(text, SymbolicText):
        return text
    parts = list(text.parts)
    if at_start and isinstance(parts[0], str):
        parts[0] = parts[0].lstrip()
    if at_end and isinstance(parts[-1], str):
        parts[-1] = parts[-1].rstrip()
    return concatenated(parts)
