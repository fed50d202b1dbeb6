"""Notices how a script numbers the labels in a column: by a table of its own, sorted, or as they first come."""

from dataclasses import dataclass, field
from typing import Any, get_args

from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.values import (
    AbstractDict,
    AbstractList,
    CallArguments,
    Column,
    Dataset,
    Repeated,
    Value,
    is_kind,
    known_strings,
)
from llmctl.core.training import LabelOrder

# The order in which each function or method gives a column's values. `fit` is that of scikit-learn's encoders.
_ORDERS: dict[str, LabelOrder] = {
    **dict.fromkeys(("sorted", "numpy.unique", "numpy.sort", "pandas.Categorical"), "sorted"),
    **dict.fromkeys(("sort", "fit", "fit_transform", "class_encode_column"), "sorted"),
    **dict.fromkeys(("unique", "factorize", "pandas.unique", "pandas.factorize", "dict.fromkeys"), "first_seen"),
    "set": "arbitrary",
}


@dataclass
class LabelNumbering:
    """What a script has done with each column that may hold labels, by the column's name."""

    tables: dict[str, tuple[str, ...]] = field(default_factory=dict)  # The names that it looked up, by their numbers.
    orders: dict[str, LabelOrder] = field(default_factory=dict)

    def note_call(self, interpreter: Interpreter, owner: Value, name: str, arguments: CallArguments) -> None:
        """Note a call of a function, for which `owner` is None, or of a method."""
        given = arguments.first
        if name in ("map", "replace"):
            self.note_lookup(interpreter, given, owner)
        elif name in ("index", "get"):
            self.note_lookup(interpreter, owner, given)
        order = "sorted" if name == "astype" and given == "category" else _ORDERS.get(name)
        is_by_name = isinstance(given, str) and (isinstance(owner, Dataset) or is_kind(owner, "splits"))
        column = given if is_by_name else _column_in(owner) or _column_in(given)
        if order and column:  # `sorted(set(labels))` gives two, of which the more definite counts.
            self.orders[column] = min(order, self.orders.get(column, order), key=get_args(LabelOrder).index)

    def note_lookup(self, interpreter: Interpreter, table: Value, key: Value) -> None:
        """Note that a column's values were looked up in a dict of labels' numbers, or in a list of their names."""
        column = _column_in(key)
        if not column or not isinstance(table, AbstractDict | AbstractList):
            return
        interpreter.charge_for(table)
        if names := numbered_names(table, is_by_name=True) or known_strings(table):
            self.tables[column] = tuple(names)
            self.orders[column] = "listed"


def numbered_names(table: Value, *, is_by_name: bool) -> tuple[str, ...] | None:
    """Return the names in a wholly known dict by their numbers, from 0. `is_by_name` says that they are its keys."""
    if not isinstance(table, AbstractDict) or table.other_keys is not None:
        return None
    items: list[tuple[Any, Any]] = [item[::-1] if is_by_name else item for item in table.known().items()]
    by_number = {str(number): name for number, name in items if isinstance(number, int | str)}
    names = [by_number.get(str(number)) for number in range(len(items))]
    return tuple(map(str, names)) if names and all(isinstance(name, str) for name in names) else None


def _column_in(value: Value) -> str | None:
    """Return the name of the column that a value is, or that a list holds the values of."""
    if isinstance(value, AbstractList) and len(value.content) == 1 and isinstance(value.content[0], Repeated):
        value = value.content[0].item
    return value.name if isinstance(value, Column) and value.is_whole else None
