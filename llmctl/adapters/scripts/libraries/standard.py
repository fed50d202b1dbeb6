"""Stand-ins for Python's built-in functions, and for the standard library's helpers for settings and paths."""

import posixpath
from collections.abc import Callable
from pathlib import PurePosixPath

from llmctl.adapters.scripts.python import containers, operators, texts
from llmctl.adapters.scripts.python.heap import PathEnds
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    ROW_INDEX,
    UNKNOWN,
    AbstractDict,
    AbstractList,
    CallArguments,
    Column,
    FilePath,
    ImportedName,
    LibraryObject,
    Partial,
    Repeated,
    RowCount,
    ScriptClass,
    ScriptObject,
    Value,
    derived_from,
    is_constant,
    known_items,
    tuple_of,
)

Handler = Callable[[Interpreter, CallArguments], Value]  # The stand-in for a function.
MethodHandler = Callable[[Interpreter, Value, str, CallArguments], Value]  # It also gets the object and method's name.

_LISTED_RANGE = 32  # A longer range is taken as one of unknown length.
_LISTED_PARENTS = 4  # How many of a path's `parents` are worked out.
_TYPES = {
    "str": str,
    "int": int,
    "float": float,
    "bool": bool,
    "list": AbstractList,
    "dict": AbstractDict,
    "tuple": tuple,
}


def unchanged(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the first argument. This stands in for any function whose result is as good as what it was given."""
    return arguments.first


def _on_constants(function: Callable[..., Value]) -> Handler:
    """Return a stand-in for a numeric built-in function, which really calls it if all its arguments are constant."""

    def handler(interpreter: Interpreter, arguments: CallArguments) -> Value:
        """Return the function's real result for constant arguments, and an unknown value for any others."""
        if arguments.keywords.content or not all(map(is_constant, arguments.positional)):
            return derived_from(arguments.all())
        return operators.bounded(texts.attempt(lambda: function(*arguments.positional)))

    return handler


def _str(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `str(value)`."""
    return texts.as_text(arguments.first)


def _list(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `list(value)`. Token ids stay as they are."""
    value = arguments.get(0, "", ())
    return value if operators.is_token_ids(value) else AbstractList(interpreter.iterate(value))


def _bool(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `bool(value)`."""
    return operators.verdict_as_value(interpreter.truth(arguments.first))


def _len(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `len(value)`. For a list with one item for each row of a file, that is a RowCount."""
    if isinstance(arguments.first, str):
        return len(arguments.first)
    items = interpreter.iterate(arguments.first)
    if not any(isinstance(item, Repeated) for item in items):
        return len(items)
    return RowCount(items[0].origin) if len(items) == 1 else UNKNOWN


def _range(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `range(...)` as a list, if it is short. `range(len(rows))` gives the index of the symbolic row."""
    bounds = arguments.positional
    starts_at_zero = bounds[:-1] in ((), (0,))
    if bounds and isinstance(bounds[-1], RowCount) and starts_at_zero:
        return AbstractList([Repeated(ROW_INDEX, bounds[-1].origin)])
    numbers = texts.attempt(lambda: range(*bounds)[: _LISTED_RANGE + 1])
    return UNKNOWN if numbers is UNKNOWN or len(numbers) > _LISTED_RANGE else AbstractList(list(numbers))


def _zip(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `zip(...)` as a list. Lists of unknown length keep their origin only if they all have the same one."""
    lists = [interpreter.iterate(each) for each in arguments.positional]
    if all(AbstractList(items).has_known_length for items in lists):
        return AbstractList(list(map(tuple_of, zip(*lists, strict=False))))
    summaries = [interpreter.heap.summarise(items) for items in lists]
    item = tuple_of(each.item for each in summaries)
    is_aligned = len({each.origin for each in summaries}) == 1
    return AbstractList([Repeated(item, summaries[0].origin) if is_aligned else Repeated(item)])


def _enumerate(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `enumerate(items, start)` as a list. If its length is unknown, the index is that of the symbolic row."""
    items = AbstractList(interpreter.iterate(arguments.first))
    start = arguments.get(1, "start", 0)
    if items.has_known_length and isinstance(start, int):
        return AbstractList([tuple_of(pair) for pair in enumerate(items.content, start)])
    summary = interpreter.heap.summarise(items.content)
    index = ROW_INDEX if start == 0 else UNKNOWN
    return AbstractList([Repeated(tuple_of([index, summary.item]), summary.origin)])


def map_items(interpreter: Interpreter, function: Value, entries: list[Value]) -> AbstractList:
    """Return the list of a function's results for a list's entries. A long list is summarised, for just one call."""
    if len(entries) > _LISTED_RANGE:
        entries = [interpreter.heap.summarise(entries)]
    results = []
    for entry in entries:
        if isinstance(entry, Repeated):
            results.append(Repeated(interpreter.call(function, CallArguments((entry.item,))), entry.origin))
        else:
            results.append(interpreter.call(function, CallArguments((entry,))))
    return AbstractList(results)


def _map(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `map(function, items)` as a list."""
    return map_items(interpreter, arguments.first, interpreter.iterate(arguments.get(1, "")))


def _some_of(position: int) -> Handler:
    """Return a stand-in for a function that picks or reorders the items of its argument at this position."""

    def handler(interpreter: Interpreter, arguments: CallArguments) -> Value:
        """Return an unknown selection of the argument's items."""
        items = AbstractList(interpreter.iterate(arguments.get(position, "")))
        return containers.forget_order(interpreter, items)

    return handler


def _shuffle(interpreter: Interpreter, arguments: CallArguments) -> None:
    """Carry out `random.shuffle(items)`, after which the list's order is unknown."""
    if isinstance(arguments.first, AbstractList):
        containers.forget_order(interpreter, arguments.first)


def _isinstance(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `isinstance(value, types)`. It is UNKNOWN unless the types are built in and the value's is certain."""
    wanted = arguments.get(1, "")
    types = []
    for name in known_items(wanted) or [wanted]:
        if not isinstance(name, ImportedName) or name.dotted not in _TYPES:
            return UNKNOWN
        types.append(_TYPES[name.dotted])
    return isinstance(arguments.first, tuple(types)) if _has_certain_type(arguments.first) else UNKNOWN


def _has_certain_type(value: Value) -> bool:
    """Return whether a value's Python type is certain.

    That of a list of rows is not: what `json.load` gives is held as one, though the file may hold a dict.
    """
    if not isinstance(value, AbstractList):
        return is_constant(value) or isinstance(value, AbstractDict | tuple)
    if not value.content:
        return False
    first = value.content[0]
    return not isinstance(first, Repeated) or isinstance(first.item, Column)


def _getattr(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `getattr(owner, name)`. A default is not modelled: a missing attribute is UNKNOWN."""
    name = arguments.get(1, "name")
    return interpreter.attribute(arguments.first, name) if isinstance(name, str) else UNKNOWN


def _setattr(interpreter: Interpreter, arguments: CallArguments) -> None:
    """Carry out `setattr(owner, name, value)`."""
    if isinstance(arguments.first, ScriptObject | LibraryObject | ScriptClass):
        interpreter.store_item(arguments.first.attributes, arguments.get(1, "name"), arguments.get(2, "value"))


def _vars(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `vars(owner)`, which also stands for `dataclasses.asdict(owner)`."""
    return (
        interpreter.variables_of(arguments.first)
        if isinstance(arguments.first, ScriptObject | LibraryObject)
        else UNKNOWN
    )


def _run_unknown_code(interpreter: Interpreter, arguments: CallArguments) -> None:
    """Stand in for `exec`, which may set any variable: the global ones that hold constants become unknown."""
    variables = interpreter.charge_for(interpreter.scopes[-1])
    for name, value in variables.known().items():
        if is_constant(value) and not name.startswith("__"):
            interpreter.heap.store(variables, name, UNKNOWN)


def _globals(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `globals()`, the present module's variables."""
    return interpreter.scopes[-1]


def _exit(interpreter: Interpreter, arguments: CallArguments) -> None:
    """Stand in for `sys.exit`, which ends the path that is being followed."""
    raise PathEnds


def _copy(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `copy.copy(value)`, which also stands for `deepcopy`. An immutable value is returned as it is."""
    value = arguments.first
    if isinstance(value, AbstractList):
        return AbstractList(list(value.content))
    if isinstance(value, ScriptObject):
        return ScriptObject(value.cls, value.attributes.copy())
    if isinstance(value, LibraryObject):
        return LibraryObject(value.kind, value.attributes.copy())
    return value.copy() if isinstance(value, AbstractDict) else value


def _replace(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `dataclasses.replace(owner, **changes)`."""
    copy = _copy(interpreter, arguments)
    if not isinstance(copy, ScriptObject | LibraryObject):
        return UNKNOWN
    copy.attributes.content = operators.merged(copy.attributes, arguments.keywords).content
    return copy


def _field(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the default of a field that is declared with `dataclasses.field(...)` or `pydantic.Field(...)`."""
    factory = arguments.keyword("default_factory", ABSENT)
    return arguments.get(0, "default", UNKNOWN) if factory is ABSENT else interpreter.call(factory, CallArguments())


def _on_path(function: Callable[[str], Value]) -> Handler:
    """Return a stand-in for a function of `os.path`, which really calls it if the path is constant."""

    def handler(interpreter: Interpreter, arguments: CallArguments) -> Value:
        """Return the function's real result for a constant path, and UNKNOWN for any other."""
        text = texts.as_text(arguments.first)
        return function(text) if isinstance(text, str) else UNKNOWN

    return handler


def _parent(text: str) -> str:
    """Return the folder above a path, with forward slashes. The file system is not asked."""
    return posixpath.normpath(posixpath.join(text.replace("\\", "/"), ".."))


def path_attribute(path: FilePath, name: str) -> Value:
    """Return an attribute of a `pathlib.Path`, such as `parent` or `stem`, if the path is constant."""
    if not isinstance(path.text, str):
        return UNKNOWN
    if name == "parent":
        return FilePath(_parent(path.text))
    if name == "parents":
        return tuple(FilePath(_parent(path.text + "/.." * level)) for level in range(_LISTED_PARENTS))
    return getattr(PurePosixPath(path.text), name) if name in ("name", "stem", "suffix") else UNKNOWN


def call_path_method(interpreter: Interpreter, path: FilePath, name: str, arguments: CallArguments) -> Value:
    """Return the result of one of `pathlib.Path`'s methods. A relative path stays relative, even after `resolve`."""
    if name in ("resolve", "absolute", "expanduser"):
        return path
    if name == "joinpath":
        return FilePath(operators.joined_path([path, *arguments.positional]))
    if name == "with_name" and isinstance(path.text, str):
        return FilePath(operators.joined_path([_parent(path.text), arguments.first]))
    if name in ("open", "read_text"):
        file = interpreter.call_library("open", CallArguments((path,)))
        return file if name == "open" else interpreter.call_method(file, "read", CallArguments())
    return path.text if name == "as_posix" else UNKNOWN


def _namespace(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `SimpleNamespace(**attributes)`."""
    return LibraryObject("namespace", arguments.keywords)


def _partial(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return `functools.partial(function, ...)`."""
    return Partial(arguments.first, arguments.positional[1:], arguments.keywords)


FUNCTIONS: dict[str, Handler] = {
    **{function.__name__: _on_constants(function) for function in (int, float, min, max, abs)},
    **dict.fromkeys(("list", "tuple", "iter"), _list),
    **dict.fromkeys(("sorted", "reversed", "set", "random.sample", "itertools.islice"), _some_of(0)),
    **dict.fromkeys(("exit", "quit", "sys.exit"), _exit),
    **dict.fromkeys(("copy.copy", "copy.deepcopy"), _copy),
    **dict.fromkeys(("vars", "dataclasses.asdict"), _vars),
    **dict.fromkeys(("dataclasses.field", "pydantic.Field"), _field),
    **dict.fromkeys(("random.shuffle", "numpy.random.shuffle"), _shuffle),
    **dict.fromkeys(("tqdm.tqdm", "tqdm.auto.tqdm", "tqdm.notebook.tqdm"), unchanged),
    **dict.fromkeys(
        ("os.fspath", "os.path.abspath", "os.path.realpath", "os.path.expanduser", "os.path.normpath"), _str
    ),
    **dict.fromkeys(("types.SimpleNamespace", "argparse.Namespace"), _namespace),
    "torch.tensor": unchanged,
    "torch.LongTensor": unchanged,
    "str": _str,
    "bool": _bool,
    "len": _len,
    "range": _range,
    "zip": _zip,
    "enumerate": _enumerate,
    "filter": _some_of(1),
    "map": _map,
    "dict": containers.as_dict,
    "isinstance": _isinstance,
    "getattr": _getattr,
    "setattr": _setattr,
    "exec": _run_unknown_code,
    "globals": _globals,
    "super": lambda interpreter, arguments: interpreter.super(),
    "dataclasses.replace": _replace,
    "functools.partial": _partial,
    "textwrap.dedent": lambda interpreter, arguments: texts.dedented(arguments.first),
    "os.getcwd": lambda interpreter, arguments: ".",
    "os.path.join": lambda interpreter, arguments: operators.joined_path(list(arguments.positional)),
    "os.path.dirname": _on_path(posixpath.dirname),
    "os.path.basename": _on_path(posixpath.basename),
    "os.path.splitext": _on_path(posixpath.splitext),
    "pathlib.Path": lambda interpreter, arguments: FilePath(operators.joined_path(list(arguments.positional))),
    "pathlib.Path.cwd": lambda interpreter, arguments: FilePath("."),
    "pathlib.Path.home": lambda interpreter, arguments: FilePath("~"),
}
