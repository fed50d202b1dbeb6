"""Stand-ins for what a script is told when it starts: its command line and its environment.

Neither is recorded anywhere. So each such value is EXTERNAL_INPUT, or its default in the pass that assumes defaults.
"""

from llmctl.adapters.scripts.libraries.standard import Handler, MethodHandler
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.values import (
    EXTERNAL_INPUT,
    OTHER_KEYS,
    UNKNOWN,
    AbstractDict,
    AbstractList,
    CallArguments,
    ImportedName,
    LibraryObject,
    ScriptClass,
    ScriptFunction,
    Value,
    known_items,
)

UNKNOWN_ARGUMENTS = CallArguments(keywords=AbstractDict.unknown())
_ACTION_DEFAULTS = {"store_true": False, "store_false": True}


def argv(interpreter: Interpreter) -> Value:
    """Return `sys.argv`. In the pass that assumes defaults, it holds only the script's own name."""
    return AbstractList([EXTERNAL_INPUT]) if interpreter.assume_default() else EXTERNAL_INPUT


def _default(interpreter: Interpreter, value: Value) -> Value:
    """Return an option's default in the pass that assumes defaults, and EXTERNAL_INPUT in the other."""
    return value if interpreter.assume_default() else EXTERNAL_INPUT


def _getenv(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `os.getenv(name, default)`."""
    return _default(interpreter, arguments.get(1, "default"))


def _destination(arguments: CallArguments) -> Value:
    """Return the name under which argparse or click keeps an option's value: "--max-len" gives "max_len"."""
    flags = [flag for flag in arguments.positional if isinstance(flag, str)]
    if not flags:
        return UNKNOWN
    long_flag = next((flag for flag in flags if flag.startswith("--")), flags[0])
    positive_flag = long_flag.partition("/")[0]  # click writes a switch as "--fast/--no-fast".
    return arguments.keyword("dest", positive_flag.lstrip("-").replace("-", "_"))


def _option_default(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the value of an `add_argument` option that is not given. A required one is EXTERNAL_INPUT."""
    is_flag = isinstance(arguments.first, str) and arguments.first.startswith("-")
    is_optional = is_flag or arguments.keyword("nargs") in ("?", "*")
    if not is_optional or arguments.keyword("required", False) is not False:
        return EXTERNAL_INPUT
    action = arguments.keyword("action")
    implied_default = _ACTION_DEFAULTS.get(action) if isinstance(action, str) else None
    default = arguments.keyword("default", implied_default)
    convert = arguments.keyword("type")
    if isinstance(default, str) and convert:  # argparse converts only a default that is a string.
        return interpreter.call(convert, CallArguments((default,)))
    return default


def _parser(interpreter: Interpreter, arguments: CallArguments) -> LibraryObject:
    """Return a new ArgumentParser, which has no options yet."""
    return LibraryObject("parser", AbstractDict({"defaults": AbstractDict(), "classes": ()}))


def _dataclass_parser(interpreter: Interpreter, arguments: CallArguments) -> LibraryObject:
    """Return a new HfArgumentParser or TrlParser, whose options are the fields of the dataclasses that it is given."""
    classes = known_items(arguments.first) or [arguments.first]
    return LibraryObject("parser", AbstractDict({"defaults": AbstractDict(), "classes": tuple(classes)}))


def _call_with_command_line(interpreter: Interpreter, target: Value) -> Value:
    """Return the result of calling a function or a dataclass with arguments from the command line."""
    if isinstance(target, ScriptClass | ScriptFunction | ImportedName):
        return interpreter.call(target, UNKNOWN_ARGUMENTS)
    return UNKNOWN


def _call_parser_method(interpreter: Interpreter, parser: Value, name: str, arguments: CallArguments) -> Value:
    """Apply one of an argument parser's methods, and return its result.

    `add_argument` and `set_defaults` record defaults. `parse_args` returns a namespace of them, and the other
    `parse_` methods return an object of each dataclass.
    """
    defaults = parser.attributes.get("defaults")
    classes = known_items(parser.attributes.get("classes"))
    if not isinstance(defaults, AbstractDict) or classes is None:
        return UNKNOWN
    if name == "add_argument":
        destination = _destination(arguments)
        if isinstance(destination, str) and destination not in defaults.content:
            interpreter.heap.store(defaults, destination, _option_default(interpreter, arguments))
    elif name == "set_defaults":
        interpreter.call_method(defaults, "update", arguments)
    elif name.endswith("_group"):  # A group's options belong to the same parser.
        return parser
    elif name in ("parse_args", "parse_known_args"):
        values = defaults.known()
        if not interpreter.assume_default():
            values = dict.fromkeys(values, EXTERNAL_INPUT)
        namespace = LibraryObject("namespace", AbstractDict(values | {OTHER_KEYS: "unknown"}))
        return namespace if name == "parse_args" else (namespace, UNKNOWN)
    elif name.startswith("parse_"):
        objects = tuple(_call_with_command_line(interpreter, each) for each in classes)
        return (*objects, UNKNOWN) if arguments.keyword("return_remaining_strings") is True else objects
    return UNKNOWN


def _click_option(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the decorator that `click.option(...)` makes. It holds the value of one parameter of the function."""
    destination = _destination(arguments)
    if not isinstance(destination, str):
        return UNKNOWN
    implied_default = False if arguments.keyword("is_flag") is True else None
    value = _default(interpreter, arguments.keyword("default", implied_default))
    return LibraryObject("option", AbstractDict({destination: value}))


def _typer_option(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the value of a parameter whose default is `typer.Option(...)` or `typer.Argument(...)`."""
    return _default(interpreter, arguments.get(0, "default", UNKNOWN))


def _launch(interpreter: Interpreter, arguments: CallArguments) -> Value:
    """Return the result of `fire.Fire(target)` or the like, which calls its target with the command line."""
    return _call_with_command_line(interpreter, arguments.first)


FUNCTIONS: dict[str, Handler] = {
    **dict.fromkeys(("os.getenv", "os.environ.get", "os.environ.setdefault"), _getenv),
    **dict.fromkeys(("HfArgumentParser", "TrlParser"), _dataclass_parser),
    **dict.fromkeys(("typer.Option", "typer.Argument"), _typer_option),
    **dict.fromkeys(("fire.Fire", "typer.run", "tyro.cli", "simple_parsing.parse", "jsonargparse.CLI"), _launch),
    "argparse.ArgumentParser": _parser,
    "click.option": _click_option,
}
METHODS: dict[str, MethodHandler] = {"parser": _call_parser_method}
