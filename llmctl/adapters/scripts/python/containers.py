"""The methods of lists and dicts, on their abstract values."""

from llmctl.adapters.scripts.python import operators
from llmctl.adapters.scripts.python.expressions import dict_from_pairs
from llmctl.adapters.scripts.python.statements import Statements
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    UNKNOWN,
    AbstractDict,
    AbstractList,
    CallArguments,
    Value,
    derived_from,
    is_constant,
    tuple_of,
)

MUTATING_METHODS = {"append", "extend", "insert", "pop", "remove", "clear", "sort", "reverse", "update", "add"}


def call_list_method(interpreter: Statements, items: AbstractList, name: str, arguments: CallArguments) -> Value:
    """Apply a list's `copy`, or one of the MUTATING_METHODS, and return its result.

    A change that is not modelled makes the list's content unknown.
    """
    if name == "copy":
        return AbstractList(list(items.content))
    interpreter.heap.will_change(items)
    if name == "append":
        items.content.append(arguments.first)
    elif name == "extend":
        items.content += interpreter.iterate(arguments.first)
    elif name == "insert" and isinstance(arguments.first, int) and (items.has_known_length or arguments.first == 0):
        interpreter.charge_for(items).content.insert(arguments.first, arguments.get(1, "object"))
    elif name in ("sort", "reverse"):
        forget_order(interpreter, items)
    else:
        interpreter.heap.forget(items)
    if len(items.content) > operators.LIST_ITEMS:
        interpreter.heap.forget(items)
    return UNKNOWN


def forget_order(interpreter: Statements, items: AbstractList) -> AbstractList:
    """Make the order and the number of a list's items unknown, in place, and return the list."""
    selection = interpreter.heap.some_of(items.content)
    interpreter.heap.will_change(items)
    items.content = [selection]
    return items


def call_dict_method(interpreter: Statements, mapping: AbstractDict, name: str, arguments: CallArguments) -> Value:
    """Apply one of a dict's methods, and return its result.

    A change that is not modelled makes the dict's content unknown.
    """
    key = arguments.first
    default = arguments.get(1, "default")
    match name:
        case "get":
            return mapping.get(key, default) if is_constant(key) else derived_from([key])
        case "pop" | "setdefault" if is_constant(key):
            value = mapping.get(key, default)
            interpreter.heap.store(mapping, key, ABSENT if name == "pop" else value)
            return value
        case "update":
            updated = operators.merged(mapping, as_dict(interpreter, arguments))
            interpreter.heap.will_change(mapping)
            mapping.content = updated.content
        case "copy" | "to_dict":
            return mapping.copy()
        case "to":  # A tokenizer's result, moved to a device.
            return mapping
        case "keys" if not mapping.other_keys:
            return AbstractList(list(mapping.known()))
        case "values" if not mapping.other_keys:
            return AbstractList(list(mapping.known().values()))
        case "items" if not mapping.other_keys:
            return AbstractList([tuple_of(pair) for pair in mapping.known().items()])
        case "pop" | "setdefault" | "popitem" | "clear":
            interpreter.heap.forget(mapping)
    return UNKNOWN


def as_dict(interpreter: Statements, arguments: CallArguments) -> AbstractDict:
    """Return `dict(...)` of these arguments."""
    first = arguments.positional[0] if arguments.positional else AbstractDict()
    start = first if isinstance(first, AbstractDict) else dict_from_pairs(interpreter.iterate(first))
    return operators.merged(start, arguments.keywords)
