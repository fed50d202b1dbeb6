"""Marks a JSON answer against its reference, value by value. The items of a list are paired by their content."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

MISSING = object()  # In place of a value that the answer does not have.
_ITEM = None  # The step of a path into a list, whichever item it leads to.
_Path = tuple[str | None, ...]


def is_same(wanted: Any, given: Any) -> bool:
    """Tells whether two values are equal. Objects in a list may come in any order; plain values may not."""
    return _equality_key(wanted) == _equality_key(given)


def mark_fields(wanted: Any, given: Any) -> tuple[dict[str, list[bool]], list[str]]:
    """Returns whether each value is right, by its path, and the paths of values that the answer made up.

    A made-up value counts as a wrong one under its path. It is listed apart only if the reference has no such path.
    """
    fields: dict[str, list[bool]] = {_path_name(path): [] for path, _ in _leaves(wanted)}
    invented = []
    for path, is_right in _mark_values(wanted, given, ()):
        name = _path_name(path)
        if name in fields:
            fields[name].append(is_right)
        else:
            invented.append(name)
    return fields, invented


def _mark_values(wanted: Any, given: Any, path: _Path) -> Iterator[tuple[_Path, bool]]:
    """Yields the path of each plain value on either side, and whether the answer has it right."""
    if wanted is MISSING:
        yield from ((inner, False) for inner, _ in _leaves(given, path))
    elif isinstance(wanted, dict) and wanted:
        members = given if isinstance(given, dict) else {}
        for key in wanted | members:
            yield from _mark_values(wanted.get(key, MISSING), members.get(key, MISSING), (*path, key))
    elif isinstance(wanted, list) and wanted:
        for item, counterpart in _pair_items(wanted, given if isinstance(given, list) else []):
            yield from _mark_values(item, counterpart, (*path, _ITEM))
    elif is_same(wanted, given):
        yield path, True
    elif wanted in ([], {}):  # All that was put in it is made up.
        yield from ((path, False) for _ in _leaves(given))
    else:
        yield path, False


def _pair_items(wanted: list[Any], given: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Pairs the items of two lists: equal ones first, then the most alike. The rest are paired with MISSING."""
    unpaired = defaultdict(list)
    # Sorted, so that the order of the answer cannot decide between equally good pairs.
    for item in sorted(given, key=lambda item: json.dumps(item, sort_keys=True)):
        unpaired[_equality_key(item)].append(item)
    missed = []
    for item in wanted:
        if equals := unpaired.get(_equality_key(item)):
            yield item, equals.pop()
        else:
            missed.append(item)
    yield from _pair_by_likeness(missed, [item for items in unpaired.values() for item in items])


def _pair_by_likeness(wanted: list[Any], given: list[Any]) -> Iterator[tuple[Any, Any]]:
    """Pairs the items that share the most values, then the rest in order, and any left over with MISSING."""
    wanted_left = dict(enumerate(wanted))
    given_left = dict(enumerate(given))
    for wanted_index, given_index in _by_shared_values(wanted, given):
        if wanted_index in wanted_left and given_index in given_left:
            yield wanted_left.pop(wanted_index), given_left.pop(given_index)
    # A wrong item in the place of a missed one is one mistake, as a wrong value is.
    strays = iter(given_left.values())
    yield from ((item, next(strays, MISSING)) for item in wanted_left.values())
    yield from ((MISSING, item) for item in strays)


def _by_shared_values(wanted: list[Any], given: list[Any]) -> list[tuple[int, int]]:
    """Returns the indices of the items that have values in common, those with the most first."""
    holders = defaultdict(list)
    for given_index, item in enumerate(given):
        for value in _leaf_set(item):
            holders[value].append(given_index)
    shared = Counter(
        (wanted_index, given_index)
        for wanted_index, item in enumerate(wanted)
        for value in _leaf_set(item)
        for given_index in holders[value]
    )
    return sorted(shared, key=lambda pair: (-shared[pair], pair))


def _leaf_set(item: Any) -> set[tuple[_Path, Hashable]]:
    return {(path, _equality_key(value)) for path, value in _leaves(item)}


def _leaves(value: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """Yields each plain value, and each empty list or object, with its path."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list) and value:
        for item in value:
            yield from _leaves(item, (*path, _ITEM))
    else:
        yield path, value


def _equality_key(value: Any) -> Hashable:
    """Returns a key that equal values share. 1 equals 1.0, and not true."""
    if isinstance(value, dict):
        return "object", frozenset((key, _equality_key(item)) for key, item in value.items())
    if not isinstance(value, list):
        return isinstance(value, bool), value
    if all(isinstance(item, dict) for item in value):
        return "records", frozenset(Counter(map(_equality_key, value)).items())
    return "sequence", tuple(
        map(_equality_key, value)
    )  # The order may be its meaning, as in a ranking or a box's corners.


def _path_name(path: _Path) -> str:
    """Writes a path as in "items[].price". A list of plain values goes by its own name."""
    name = "".join("[]" if step is _ITEM else f".{step}" for step in path)
    return name.removesuffix("[]").removeprefix("[]").removeprefix(".") or "(whole)"
