"""The methods of lists and dicts."""

from llmctl.adapters.scripts.python import operators
from llmctl.adapters.scripts.python.expressions import table_of
from llmctl.adapters.scripts.python.statements import Statements
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    UNKNOWN,
    Arguments,
    Each,
    Items,
    Table,
    Value,
    derived,
    is_plain,
    tuple_of,
)

CHANGING_METHODS = {"append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse", "update", "add"}


def call_list_method(python: Statements, items: Items, name: str, arguments: Arguments) -> Value:
    if name == "copy":
        return Items(list(items.content))
    if name not in CHANGING_METHODS:
        return UNKNOWN
    python.memory.touch(items)
    if name == "append":
        items.content.append(arguments.first)
    elif name == "extend":
        items.content += python.items_of(arguments.first)
    elif name == "insert" and isinstance(arguments.first, int) and (items.is_exact or arguments.first == 0):
        python.counted(items).content.insert(arguments.first, arguments.get(1, "object"))
    elif name in ("sort", "reverse"):
        disorder(python, items)
    else:
        python.memory.forget(items)
    if len(items.content) > operators.LIST_ITEMS:
        python.memory.forget(items)
    return UNKNOWN


def disorder(python: Statements, items: Items) -> Items:
    """Makes the order and the number of a list's items unknown."""
    summary = python.memory.summary(items.content)
    python.memory.touch(items)
    items.content = [Each(summary.item, summary.origin.partly)]
    return items


def call_dict_method(python: Statements, table: Table, name: str, arguments: Arguments) -> Value:
    key = arguments.first
    default = arguments.get(1, "default")
    match name:
        case "get":
            return table.get(key, default) if is_plain(key) else derived([key])
        case "pop" | "setdefault" if is_plain(key):
            value = table.get(key, default)
            python.memory.store(table, key, ABSENT if name == "pop" else value)
            return value
        case "update":
            updated = operators.merged(table, as_dict(python, arguments))
            python.memory.touch(table)
            table.content = updated.content
        case "copy" | "to_dict":
            return table.copy()
        case "to":  # A tokenizer's result, moved to a device.
            return table
        case "keys" | "values" | "items" if not table.rest:
            view = getattr(table.known(), name)()
            return Items(list(map(tuple_of, view) if name == "items" else view))
        case "pop" | "setdefault" | "popitem" | "clear":
            python.memory.forget(table)
    return UNKNOWN


def as_dict(python: Statements, arguments: Arguments) -> Table:
    """Returns `dict(...)` of these arguments."""
    first = arguments.positional[0] if arguments.positional else Table()
    start = first if isinstance(first, Table) else table_of(python.items_of(first))
    return operators.merged(start, arguments.keywords)
