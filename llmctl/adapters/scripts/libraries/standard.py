"""Python's built-in functions, and the parts of its standard library that scripts build settings and paths with."""

import posixpath
from collections.abc import Callable
from pathlib import PurePosixPath

from llmctl.adapters.scripts.python import containers, operators, texts
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.memory import PathEnds
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    POSITION,
    UNKNOWN,
    Arguments,
    Class,
    Column,
    Count,
    Each,
    FilePath,
    Instance,
    Items,
    Name,
    Partial,
    Table,
    Text,
    Thing,
    Value,
    derived,
    elements,
    is_plain,
    tuple_of,
)

Handler = Callable[[Interpreter, Arguments], Value]
MethodHandler = Callable[[Interpreter, Value, str, Arguments], Value]

_LISTED_RANGE = 32  # A longer range is taken as one of unknown length.
_TYPES = {"str": str, "int": int, "float": float, "bool": bool, "list": Items, "dict": Table, "tuple": tuple}


def unchanged(python: Interpreter, arguments: Arguments) -> Value:
    """For a function that gives back what it is given."""
    return arguments.first


def _on_constants(function: Callable[..., Value]) -> Handler:
    def handler(python: Interpreter, arguments: Arguments) -> Value:
        if arguments.keywords.content or not all(map(is_plain, arguments.positional)):
            return derived(arguments.all())
        return operators.bounded(texts.attempt(lambda: function(*arguments.positional)))

    return handler


def _str(python: Interpreter, arguments: Arguments) -> Value:
    return texts.concatenated([arguments.first])


def _list(python: Interpreter, arguments: Arguments) -> Value:
    value = arguments.get(0, "", ())
    return value if isinstance(value, Text) and value.is_tokenised else Items(python.items_of(value))


def _bool(python: Interpreter, arguments: Arguments) -> Value:
    verdict = python.truth(arguments.first)
    return UNKNOWN if verdict is None else verdict


def _len(python: Interpreter, arguments: Arguments) -> Value:
    if isinstance(arguments.first, str):
        return len(arguments.first)
    items = python.items_of(arguments.first)
    if not any(isinstance(item, Each) for item in items):
        return len(items)
    return Count(items[0].origin) if len(items) == 1 else UNKNOWN


def _range(python: Interpreter, arguments: Arguments) -> Value:
    bounds = arguments.positional
    if bounds and isinstance(bounds[-1], Count) and bounds[:-1] in ((), (0,)):
        return Items([Each(POSITION, bounds[-1].origin)])
    numbers = texts.attempt(lambda: range(*bounds)[: _LISTED_RANGE + 1])
    return UNKNOWN if numbers is UNKNOWN or len(numbers) > _LISTED_RANGE else Items(list(numbers))


def _zip(python: Interpreter, arguments: Arguments) -> Value:
    lists = [python.items_of(each) for each in arguments.positional]
    if all(Items(items).is_exact for items in lists):
        return Items(list(map(tuple_of, zip(*lists, strict=False))))
    summaries = [python.memory.summary(items) for items in lists]
    item = tuple_of(each.item for each in summaries)
    is_aligned = len({each.origin for each in summaries}) == 1
    return Items([Each(item, summaries[0].origin) if is_aligned else Each(item)])


def _enumerate(python: Interpreter, arguments: Arguments) -> Value:
    items = Items(python.items_of(arguments.first))
    start = arguments.get(1, "start", 0)
    if items.is_exact and isinstance(start, int):
        return Items(list(map(tuple_of, enumerate(items.content, start))))
    summary = python.memory.summary(items.content)
    return Items([Each(tuple_of([POSITION if start == 0 else UNKNOWN, summary.item]), summary.origin)])


def mapped(python: Interpreter, function: Value, items: list[Value]) -> Items:
    """Returns what a function makes of each of a list's items."""

    def result(item: Value) -> Value:
        if isinstance(item, Each):
            return Each(python.call(function, Arguments((item.item,))), item.origin)
        return python.call(function, Arguments((item,)))

    return Items([result(item) for item in (items if len(items) <= _LISTED_RANGE else [python.memory.summary(items)])])


def _some_of(position: int) -> Handler:
    """For a function that returns some items of one of its arguments, or all in another order."""
    return lambda python, arguments: containers.disorder(python, Items(python.items_of(arguments.get(position, ""))))


def _shuffle(python: Interpreter, arguments: Arguments) -> None:
    if isinstance(arguments.first, Items):
        containers.disorder(python, arguments.first)


def _isinstance(python: Interpreter, arguments: Arguments) -> Value:
    wanted = arguments.get(1, "")
    kinds = [_TYPES.get(each.dotted) if isinstance(each, Name) else None for each in elements(wanted) or [wanted]]
    value = arguments.first
    is_certain = is_plain(value) or isinstance(value, Table | tuple) or (isinstance(value, Items) and value.content)
    if not is_certain or None in kinds or (isinstance(value, Items) and not _is_a_list(value)):
        return UNKNOWN
    return isinstance(value, tuple(filter(None, kinds)))


def _is_a_list(items: Items) -> bool:
    """What json.load gives is taken for a list of rows, though it may be a dict."""
    first = items.content[0]
    return not isinstance(first, Each) or isinstance(first.item, Column)


def _getattr(python: Interpreter, arguments: Arguments) -> Value:
    name = arguments.get(1, "name")
    return python.attribute(arguments.first, name) if isinstance(name, str) else UNKNOWN


def _setattr(python: Interpreter, arguments: Arguments) -> None:
    if isinstance(arguments.first, Instance | Thing | Class):
        python.store_item(arguments.first.attributes, arguments.get(1, "name"), arguments.get(2, "value"))


def _vars(python: Interpreter, arguments: Arguments) -> Value:
    return python.variables_of(arguments.first) if isinstance(arguments.first, Instance | Thing) else UNKNOWN


def _run_unknown_code(python: Interpreter, arguments: Arguments) -> None:
    """`exec` may set any variable, so those that hold constants become unknown."""
    variables = python.counted(python.scopes[-1])
    for name, value in variables.known().items():
        if is_plain(value) and not name.startswith("__"):
            python.memory.store(variables, name, UNKNOWN)


def _globals(python: Interpreter, arguments: Arguments) -> Value:
    return python.scopes[-1]


def _exit(python: Interpreter, arguments: Arguments) -> None:
    raise PathEnds


def _copy(python: Interpreter, arguments: Arguments) -> Value:
    value = arguments.first
    if isinstance(value, Items):
        return Items(list(value.content))
    if isinstance(value, Instance):
        return Instance(value.of, value.attributes.copy())
    if isinstance(value, Thing):
        return Thing(value.kind, value.attributes.copy())
    return value.copy() if isinstance(value, Table) else value


def _replace(python: Interpreter, arguments: Arguments) -> Value:
    copy = _copy(python, arguments)
    if not isinstance(copy, Instance | Thing):
        return UNKNOWN
    copy.attributes.content = operators.merged(copy.attributes, arguments.keywords).content
    return copy


def _field(python: Interpreter, arguments: Arguments) -> Value:
    factory = arguments.get(None, "default_factory", ABSENT)
    return arguments.get(0, "default", UNKNOWN) if factory is ABSENT else python.call(factory, Arguments())


def _on_path(function: Callable[[str], Value]) -> Handler:
    def handler(python: Interpreter, arguments: Arguments) -> Value:
        text = texts.concatenated([arguments.first])
        return function(text) if isinstance(text, str) else UNKNOWN

    return handler


def _parent(text: str) -> str:
    return posixpath.normpath(posixpath.join(text.replace("\\", "/"), ".."))


def path_attribute(path: FilePath, name: str) -> Value:
    if not isinstance(path.text, str):
        return UNKNOWN
    if name == "parent":
        return FilePath(_parent(path.text))
    if name == "parents":
        return tuple(FilePath(_parent(path.text + "/.." * level)) for level in range(4))
    return getattr(PurePosixPath(path.text), name) if name in ("name", "stem", "suffix") else UNKNOWN


def call_path_method(python: Interpreter, path: FilePath, name: str, arguments: Arguments) -> Value:
    if name in ("resolve", "absolute", "expanduser"):
        return path
    if name == "joinpath":
        return FilePath(operators.joined_path([path, *arguments.positional]))
    if name == "with_name" and isinstance(path.text, str):
        return FilePath(operators.joined_path([_parent(path.text), arguments.first]))
    if name in ("open", "read_text"):
        file = python.call_library("open", Arguments((path,)))
        return file if name == "open" else python.call_method(file, "read", Arguments())
    return path.text if name == "as_posix" else UNKNOWN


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
    **dict.fromkeys(
        ("types.SimpleNamespace", "argparse.Namespace"),
        lambda python, arguments: Thing("namespace", arguments.keywords),
    ),
    "torch.tensor": unchanged,
    "torch.LongTensor": unchanged,
    "str": _str,
    "bool": _bool,
    "len": _len,
    "range": _range,
    "zip": _zip,
    "enumerate": _enumerate,
    "filter": _some_of(1),
    "map": lambda python, arguments: mapped(python, arguments.first, python.items_of(arguments.get(1, ""))),
    "dict": containers.as_dict,
    "isinstance": _isinstance,
    "getattr": _getattr,
    "setattr": _setattr,
    "exec": _run_unknown_code,
    "globals": _globals,
    "super": lambda python, arguments: python.super(),
    "dataclasses.replace": _replace,
    "functools.partial": lambda python, arguments: Partial(
        arguments.first, arguments.positional[1:], arguments.keywords
    ),
    "textwrap.dedent": lambda python, arguments: texts.dedented(arguments.first),
    "os.getcwd": lambda python, arguments: ".",
    "os.path.join": lambda python, arguments: operators.joined_path(list(arguments.positional)),
    "os.path.dirname": _on_path(posixpath.dirname),
    "os.path.basename": _on_path(posixpath.basename),
    "os.path.splitext": _on_path(posixpath.splitext),
    "pathlib.Path": lambda python, arguments: FilePath(operators.joined_path(list(arguments.positional))),
    "pathlib.Path.cwd": lambda python, arguments: FilePath("."),
    "pathlib.Path.home": lambda python, arguments: FilePath("~"),
}
