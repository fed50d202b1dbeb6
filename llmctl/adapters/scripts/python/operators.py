"""Python's operators on abstract values. A verdict is True, False, or None if it cannot be decided."""

import ast
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    ROW_INDEX,
    TURNS_ORIGIN,
    UNKNOWN,
    AbstractDict,
    AbstractList,
    Column,
    Dataset,
    FilePath,
    LibraryObject,
    MaybeNone,
    Repeated,
    ScriptClass,
    ScriptFunction,
    ScriptObject,
    SpecialToken,
    SymbolicText,
    Value,
    derived_from,
    is_constant,
    known_items,
)

LIST_ITEMS = 20_000  # A longer list is unknown.
_LARGEST_NUMBER = 2**63
_LARGEST_POWER = 64
_COLUMN_DEPTH = 4  # How many subscripts into a column are followed.
_IGNORED_LABEL = -100  # The label that transformers' loss leaves out.

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_ORDERINGS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_NEVER_NONE = (
    AbstractList,
    AbstractDict,
    tuple,
    SymbolicText,
    SpecialToken,
    LibraryObject,
    ScriptObject,
    Dataset,
    FilePath,
    ScriptFunction,
    ScriptClass,
)


def truth(value: Value) -> bool | None:
    """Return `bool(value)`, or None if that cannot be decided."""
    if is_constant(value) or isinstance(value, tuple):
        return bool(value)
    if isinstance(value, AbstractList):
        return bool(value.content) if value.has_known_length else None
    if isinstance(value, AbstractDict):
        return None if value.other_keys else bool(value.known())
    if isinstance(value, SymbolicText):
        is_never_empty = any(isinstance(part, str | SpecialToken) for part in value.parts)
        return True if is_never_empty else None
    return True if isinstance(value, _NEVER_NONE) else None


def negated(verdict: bool | None) -> bool | None:
    """Return the opposite verdict. An undecided one stays undecided."""
    return None if verdict is None else not verdict


def verdict_as_value(verdict: bool | None) -> Value:
    """Return a verdict as the value that the script sees: a boolean, or UNKNOWN if it is undecided."""
    return UNKNOWN if verdict is None else verdict


def bounded(number: Value) -> Value:
    """Return a number that is small enough to compute with as it is, and UNKNOWN for any other value."""
    return number if isinstance(number, int | float) and abs(number) < _LARGEST_NUMBER else UNKNOWN


def binary(sign: ast.operator, left: Value, right: Value) -> Value:
    """Return the value of an expression such as `left + right`."""
    if isinstance(left, int | float) and isinstance(right, int | float):
        if type(sign) not in _ARITHMETIC or (isinstance(sign, ast.Pow) and abs(right) > _LARGEST_POWER):
            return UNKNOWN
        return bounded(texts.attempt(lambda: _ARITHMETIC[type(sign)](left, right)))
    match sign:
        case ast.Add():
            return _add(left, right)
        case ast.Mult():
            return _repeated(left, right) if isinstance(left, str | AbstractList) else _repeated(right, left)
        case ast.Div() if isinstance(left, FilePath) or isinstance(right, FilePath):
            return FilePath(joined_path([left, right]))
        case ast.Mod() if isinstance(left, str):
            return texts.with_percent(left, right)
        case ast.BitOr() if isinstance(left, AbstractDict):
            return merged(left, right)
    return derived_from([left, right])


def _add(left: Value, right: Value) -> Value:
    """Return `left + right` for token ids, lists, tuples and texts. `binary` adds two numbers itself."""
    sides = (left, right)
    if any(is_token_ids(side) for side in sides):
        return texts.concatenated([_as_token_ids(left), SpecialToken.CUT, _as_token_ids(right)], is_tokenised=True)
    if any(isinstance(side, AbstractList) for side in sides):
        items = [*iterate_builtin(left), *iterate_builtin(right)]
        return AbstractList(items) if len(items) <= LIST_ITEMS else UNKNOWN
    if isinstance(left, tuple) and isinstance(right, tuple):
        return left + right if len(left) + len(right) <= LIST_ITEMS else UNKNOWN
    if any(isinstance(side, int | float) for side in sides):
        return derived_from(sides)
    if any(isinstance(side, str | SymbolicText | Column) for side in sides):
        return texts.concatenated(sides)
    return UNKNOWN


def iterate_builtin(value: Value) -> list[Value]:
    """Return the entries of `list(value)` for one of Python's own types. A column is taken to hold a list of turns."""
    if isinstance(value, AbstractList):
        return list(value.content)
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, AbstractDict) and not value.other_keys:
        return list(value.known())
    return [Repeated(value, TURNS_ORIGIN)] if isinstance(value, Column) else [Repeated(UNKNOWN)]


def is_token_ids(value: Value) -> bool:
    """Return whether a value is a list or a tensor of token ids, which is held as the text that it encodes."""
    return isinstance(value, SymbolicText) and value.is_tokenised


def _as_token_ids(value: Value) -> Value:
    """Return the text that a list of token ids stands for, such as `[tokenizer.eos_token_id]`, or else UNKNOWN."""
    if is_token_ids(value):
        return value
    items = known_items(value)
    if items is not None and all(isinstance(item, SpecialToken) for item in items):
        return SymbolicText(tuple(items))
    return UNKNOWN


def _repeated(value: Value, times: Value) -> Value:
    """Return `value * times` for a string or a list.

    `[-100] * n` is taken as masked labels, and `[tokenizer.pad_token_id] * n` as padding, whatever n is.
    """
    if isinstance(value, AbstractList) and value.content == [_IGNORED_LABEL]:
        return SymbolicText((SpecialToken.MASKED,), is_tokenised=True)
    if (
        isinstance(value, AbstractList) and len(value.content) == 1 and isinstance(value.content[0], SpecialToken)
    ):  # Padding.
        return SymbolicText((SpecialToken.PADDING,), is_tokenised=True)
    if isinstance(value, str) and isinstance(times, int) and len(value) * times <= texts.TEXT_CHARS:
        return value * times
    if isinstance(value, AbstractList) and isinstance(times, int) and len(value.content) * times <= LIST_ITEMS:
        return AbstractList(value.content * times)
    return UNKNOWN


def joined_path(pieces: list[Value]) -> Value:
    """Return the text of `os.path.join(*pieces)`, with forward slashes between the pieces."""
    kept: list[Value] = []
    for piece in pieces:
        start = next(iter(texts.parts_of(piece)), "")
        if start == "":
            continue
        is_absolute = isinstance(start, str) and (start.startswith("/") or start[1:3] in (":/", ":\\"))
        if is_absolute or not kept:
            kept = [piece]
        else:
            kept += ["/", piece]
    return texts.concatenated(kept)


def merged(base: AbstractDict, update: Value) -> AbstractDict:
    """Return `base | update`. If the update has unlisted keys, those may overwrite any value of the base."""
    if not isinstance(update, AbstractDict):
        return AbstractDict.unknown()
    if update.other_keys:
        return AbstractDict(dict.fromkeys(base.known(), UNKNOWN) | update.content)
    return AbstractDict(base.content | {key: value for key, value in update.content.items() if value is not ABSENT})


def as_keywords(options: Value) -> AbstractDict:
    """Return a new dict of the keyword arguments that `**(options or {})` passes."""
    return merged(AbstractDict(), options or AbstractDict())


def compare(sign: ast.cmpop, left: Value, right: Value) -> bool | None:
    """Return the verdict of a comparison such as `left == right`."""
    match sign:
        case ast.Eq() | ast.Is():
            return _equal(left, right)
        case ast.NotEq() | ast.IsNot():
            return negated(_equal(left, right))
        case ast.In():
            return _contains(right, left)
        case ast.NotIn():
            return negated(_contains(right, left))
    verdict = texts.attempt(lambda: _ORDERINGS[type(sign)](left, right))
    return verdict if isinstance(verdict, bool) else None


def _equal(left: Value, right: Value) -> bool | None:
    """Return the verdict of `left == right`. It is decided only for two constants, or for None and an object."""
    if is_constant(left) and is_constant(right):
        return bool(left == right)
    if (left is None and isinstance(right, _NEVER_NONE)) or (right is None and isinstance(left, _NEVER_NONE)):
        return False
    return None


def _contains(container: Value, item: Value) -> bool | None:
    """Return the verdict of `item in container`, for a string, a dict, a list or a tuple."""
    if isinstance(container, str):
        return item in container if isinstance(item, str) else None
    if isinstance(container, AbstractDict) and is_constant(item):
        value = container.get(item)
        may_be_unlisted = container.other_keys and item not in container.content
        if value is UNKNOWN or isinstance(value, MaybeNone) or may_be_unlisted:
            return None
        return value is not ABSENT
    members = known_items(container)
    if members is None:
        return None
    verdicts = {_equal(member, item) for member in members}
    if True in verdicts:
        return True
    return None if None in verdicts else False


def sliced(value: Value, part: slice) -> Value:
    """Return `value[part]` for a slice. Token ids that are only cut off at the end still stand for the same text."""
    bounds = (part.start, part.stop, part.step)
    if isinstance(value, SymbolicText) and value.is_tokenised:
        is_truncation = part.start in (None, 0) and part.step is None
        return value if is_truncation else UNKNOWN
    if isinstance(value, AbstractList) and not value.has_known_length:
        if bounds == (None, None, None):
            return AbstractList(list(value.content))
        entry = value.content[0] if len(value.content) == 1 else Repeated(UNKNOWN)
        return AbstractList([Repeated(entry.item, entry.origin.incomplete)])
    if not all(bound is None or isinstance(bound, int) for bound in bounds) or part.step == 0:
        return derived_from([value])
    if isinstance(value, AbstractList):
        return AbstractList(value.content[part])
    return value[part] if isinstance(value, str | tuple) else derived_from([value])


def item_of(value: Value, key: Value) -> Value:
    """Return `value[key]` for one of Python's own types, a column, or token ids."""
    if isinstance(key, slice):
        return sliced(value, key)
    if isinstance(value, AbstractDict) and is_constant(key):
        return value.get(key, UNKNOWN)
    if isinstance(value, AbstractList) and len(value.content) == 1 and isinstance(value.content[0], Repeated):
        item = value.content[0].item
        # A Column is the symbolic row's value, which a row that is picked by its number need not have.
        is_same_in_all_rows = not isinstance(item, Column)
        return item if key is ROW_INDEX or (isinstance(key, int) and is_same_in_all_rows) else UNKNOWN
    items = value if isinstance(value, str) else known_items(value)
    if items is not None and isinstance(key, int):
        return texts.attempt(lambda: items[key])
    if isinstance(value, Column) and isinstance(key, str | int) and len(value.keys) < _COLUMN_DEPTH:
        return replace(value, keys=(*value.keys, key))
    if is_token_ids(value) and key == 0:  # The one row of a batch of tensors.
        return value
    return derived_from([value, key])
