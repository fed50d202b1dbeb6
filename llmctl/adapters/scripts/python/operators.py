"""Python's operators, on values of which only some are constant. A condition that cannot be decided is None."""

import ast
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    POSITION,
    TURNS,
    UNKNOWN,
    Class,
    Column,
    Dataset,
    Each,
    FilePath,
    Function,
    Instance,
    Items,
    Maybe,
    Table,
    Text,
    Thing,
    Token,
    Value,
    derived,
    elements,
    is_plain,
)

LIST_ITEMS = 20_000  # A longer list is unknown.
_LARGEST_NUMBER = 2**63
_LARGEST_POWER = 64
_COLUMN_DEPTH = 4
IGNORED_LABEL = -100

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
_NEVER_NONE = (Items, Table, tuple, Text, Token, Thing, Instance, Dataset, FilePath, Function, Class)


def truth(value: Value) -> bool | None:
    """Returns whether a value counts as true."""
    if is_plain(value) or isinstance(value, tuple):
        return bool(value)
    if isinstance(value, Items):
        return bool(value.content) if value.is_exact else None
    if isinstance(value, Table):
        return None if value.rest else bool(value.known())
    if isinstance(value, Text):
        return any(isinstance(part, str | Token) for part in value.parts) or None
    return True if isinstance(value, _NEVER_NONE) else None


def negated(verdict: bool | None) -> bool | None:
    return None if verdict is None else not verdict


def bounded(number: Value) -> Value:
    """Returns a number if it is small enough to compute with."""
    return number if isinstance(number, int | float) and abs(number) < _LARGEST_NUMBER else UNKNOWN


def binary(sign: ast.operator, left: Value, right: Value) -> Value:
    """Returns the value of an expression such as `left + right`."""
    if isinstance(left, int | float) and isinstance(right, int | float):
        if type(sign) not in _ARITHMETIC or (isinstance(sign, ast.Pow) and abs(right) > _LARGEST_POWER):
            return UNKNOWN
        return bounded(texts.attempt(lambda: _ARITHMETIC[type(sign)](left, right)))
    match sign:
        case ast.Add():
            return _sum(left, right)
        case ast.Mult():
            return _repeated(left, right) if isinstance(left, str | Items) else _repeated(right, left)
        case ast.Div() if isinstance(left, FilePath) or isinstance(right, FilePath):
            return FilePath(joined_path([left, right]))
        case ast.Mod() if isinstance(left, str):
            return texts.with_percent(left, right)
        case ast.BitOr() if isinstance(left, Table):
            return merged(left, right)
    return derived([left, right])


def _sum(left: Value, right: Value) -> Value:
    sides = (left, right)
    if any(_is_token_ids(side) for side in sides):
        return texts.concatenated([_as_token_ids(left), Token.CUT, _as_token_ids(right)], is_tokenised=True)
    if any(isinstance(side, Items) for side in sides):
        items = [*list_of(left), *list_of(right)]
        return Items(items) if len(items) <= LIST_ITEMS else UNKNOWN
    if isinstance(left, tuple) and isinstance(right, tuple):
        return left + right if len(left) + len(right) <= LIST_ITEMS else UNKNOWN
    if any(isinstance(side, int | float) for side in sides):
        return derived(sides)
    return texts.concatenated(sides) if any(isinstance(side, str | Text | Column) for side in sides) else UNKNOWN


def list_of(value: Value) -> list[Value]:
    """Returns the items of `list(value)`, for Python's own kinds of value."""
    if isinstance(value, Items):
        return list(value.content)
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, Table) and not value.rest:
        return list(value.known())
    return [Each(value, TURNS)] if isinstance(value, Column) else [Each(UNKNOWN)]


def _is_token_ids(value: Value) -> bool:
    return isinstance(value, Text) and value.is_tokenised


def _as_token_ids(value: Value) -> Value:
    if _is_token_ids(value):
        return value
    items = elements(value)
    is_special = items is not None and all(isinstance(item, Token) for item in items)
    return Text(tuple(items or ())) if is_special else UNKNOWN


def _repeated(value: Value, times: Value) -> Value:
    if isinstance(value, Items) and value.content == [IGNORED_LABEL]:
        return Text((Token.MASKED,), is_tokenised=True)
    if isinstance(value, Items) and len(value.content) == 1 and isinstance(value.content[0], Token):  # Padding.
        return Text((Token.PADDING,), is_tokenised=True)
    if isinstance(value, str) and isinstance(times, int) and len(value) * times <= texts.TEXT_CHARS:
        return value * times
    if isinstance(value, Items) and isinstance(times, int) and len(value.content) * times <= LIST_ITEMS:
        return Items(value.content * times)
    return UNKNOWN


def joined_path(pieces: list[Value]) -> Value:
    """Returns the text of `os.path.join(*pieces)`."""
    kept: list[Value] = []
    for piece in pieces:
        start = next(iter(texts.parts_of(piece)), "")
        if isinstance(start, str) and (start.startswith("/") or start[1:3] in (":/", ":\\")):
            kept.clear()
        if start != "":
            kept += ["/", piece] if kept else [piece]
    return texts.concatenated(kept)


def merged(table: Table, other: Value) -> Table:
    """Returns `table | other`. Keys that are not known may overwrite any."""
    if not isinstance(other, Table):
        return Table.open("unknown")
    kept = dict.fromkeys(table.known(), UNKNOWN) if other.rest else table.content
    return Table(kept | {key: value for key, value in other.content.items() if value is not ABSENT or other.rest})


def compare(sign: ast.cmpop, left: Value, right: Value) -> bool | None:
    """Returns the verdict of a comparison such as `left == right`."""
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
    if is_plain(left) and is_plain(right):
        return bool(left == right)
    if (left is None and isinstance(right, _NEVER_NONE)) or (right is None and isinstance(left, _NEVER_NONE)):
        return False
    return None


def _contains(whole: Value, part: Value) -> bool | None:
    if isinstance(whole, str):
        return part in whole if isinstance(part, str) else None
    if isinstance(whole, Table) and is_plain(part):
        value = whole.get(part)
        is_doubtful = value is UNKNOWN or isinstance(value, Maybe) or (whole.rest and part not in whole.content)
        return None if is_doubtful else value is not ABSENT
    if (items := elements(whole)) is None:
        return None
    verdicts = {_equal(item, part) for item in items}
    return True if True in verdicts else None if None in verdicts else False


def sliced(value: Value, part: slice) -> Value:
    """Returns `value[part]`."""
    bounds = (part.start, part.stop, part.step)
    if isinstance(value, Text) and value.is_tokenised:
        is_truncation = part.start in (None, 0) and part.step is None
        return value if is_truncation else UNKNOWN
    if isinstance(value, Items) and not value.is_exact:
        if bounds == (None, None, None):
            return Items(list(value.content))
        only = value.content[0] if len(value.content) == 1 else Each(UNKNOWN)
        return Items([Each(only.item, only.origin.partly)])
    if not all(bound is None or isinstance(bound, int) for bound in bounds) or part.step == 0:
        return derived([value])
    if isinstance(value, Items):
        return Items(value.content[part])
    return value[part] if isinstance(value, str | tuple) else derived([value])


def item_of(value: Value, key: Value) -> Value:
    """Returns `value[key]`."""
    if isinstance(key, slice):
        return sliced(value, key)
    if isinstance(value, Table) and is_plain(key):
        return value.get(key, UNKNOWN)
    if isinstance(value, Items) and len(value.content) == 1 and isinstance(only := value.content[0], Each):
        is_index = key is POSITION or isinstance(key, int)
        return only.item if key is POSITION or (is_index and not isinstance(only.item, Column)) else UNKNOWN
    items = value if isinstance(value, str) else elements(value)
    if items is not None and isinstance(key, int):
        return texts.attempt(lambda: items[key])
    if isinstance(value, Column) and isinstance(key, str | int) and len(value.keys) < _COLUMN_DEPTH:
        return replace(value, keys=(*value.keys, key))
    if _is_token_ids(value) and key == 0:  # The one row of a batch of tensors.
        return value
    return derived([value, key])
