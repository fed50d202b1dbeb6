"""What a script is told when it is started: its command line and its environment.

None of that is recorded, so each value is unknown, or is its default when the script is read with defaults.
"""

from llmctl.adapters.scripts.libraries.standard import Handler, MethodHandler
from llmctl.adapters.scripts.python.interpreter import Interpreter
from llmctl.adapters.scripts.python.values import (
    GIVEN,
    UNKNOWN,
    Arguments,
    Class,
    Function,
    Items,
    Name,
    Rest,
    Table,
    Thing,
    Value,
    elements,
)

UNKNOWN_ARGUMENTS = Arguments(keywords=Table.open("unknown"))
_ACTION_DEFAULTS = {"store_true": False, "store_false": True}


def argv(python: Interpreter) -> Value:
    return Items([GIVEN]) if python.takes_default() else GIVEN


def _default(python: Interpreter, value: Value) -> Value:
    return value if python.takes_default() else GIVEN


def _getenv(python: Interpreter, arguments: Arguments) -> Value:
    return _default(python, arguments.get(1, "default"))


def _destination(arguments: Arguments) -> Value:
    """Returns the name under which an option's value is kept."""
    flags = [flag for flag in arguments.positional if isinstance(flag, str)]
    if not flags:
        return UNKNOWN
    longest = next((flag for flag in flags if flag.startswith("--")), flags[0])
    return arguments.get(None, "dest", longest.partition("/")[0].lstrip("-").replace("-", "_"))


def _option_default(python: Interpreter, arguments: Arguments) -> Value:
    action = arguments.get(None, "action")
    is_flag = isinstance(arguments.first, str) and arguments.first.startswith("-")
    is_optional = is_flag or arguments.get(None, "nargs") in ("?", "*")
    if not is_optional or arguments.get(None, "required", False) is not False:
        return GIVEN
    default = arguments.get(None, "default", _ACTION_DEFAULTS.get(action) if isinstance(action, str) else None)
    convert = arguments.get(None, "type")
    return python.call(convert, Arguments((default,))) if isinstance(default, str) and convert else default


def _parser(python: Interpreter, arguments: Arguments) -> Thing:
    return Thing("parser", Table({"defaults": Table(), "classes": ()}))


def _dataclass_parser(python: Interpreter, arguments: Arguments) -> Thing:
    classes = elements(arguments.first) or [arguments.first]
    return Thing("parser", Table({"defaults": Table(), "classes": tuple(classes)}))


def _parsed(python: Interpreter, of: Value) -> Value:
    """Returns an object of a dataclass whose fields are given on the command line."""
    return python.call(of, UNKNOWN_ARGUMENTS) if isinstance(of, Class | Function | Name) else UNKNOWN


def _call_parser_method(python: Interpreter, parser: Value, name: str, arguments: Arguments) -> Value:
    defaults = parser.attributes.get("defaults")
    classes = elements(parser.attributes.get("classes"))
    if not isinstance(defaults, Table) or classes is None:
        return UNKNOWN
    if name == "add_argument":
        destination = _destination(arguments)
        if isinstance(destination, str) and destination not in defaults.content:
            python.memory.store(defaults, destination, _option_default(python, arguments))
    elif name == "set_defaults":
        python.call_method(defaults, "update", arguments)
    elif name.endswith("_group"):
        return parser
    elif name in ("parse_args", "parse_known_args"):
        known = defaults.known() if python.takes_default() else dict.fromkeys(defaults.known(), GIVEN)
        namespace = Thing("namespace", Table(known | {Rest.KEY: "unknown"}))
        return namespace if name == "parse_args" else (namespace, UNKNOWN)
    elif name.startswith("parse_"):
        objects = tuple(_parsed(python, each) for each in classes)
        return (*objects, UNKNOWN) if arguments.get(None, "return_remaining_strings") is True else objects
    return UNKNOWN


def _click_option(python: Interpreter, arguments: Arguments) -> Value:
    default = arguments.get(None, "default", False if arguments.get(None, "is_flag") is True else None)
    destination = _destination(arguments)
    return Thing("option", Table({destination: _default(python, default)})) if isinstance(destination, str) else UNKNOWN


def _typer_option(python: Interpreter, arguments: Arguments) -> Value:
    return _default(python, arguments.get(0, "default", UNKNOWN))


def _start(python: Interpreter, arguments: Arguments) -> Value:
    """For a library that calls a function, or makes an object, with what the command line says."""
    return _parsed(python, arguments.first)


FUNCTIONS: dict[str, Handler] = {
    **dict.fromkeys(("os.getenv", "os.environ.get", "os.environ.setdefault"), _getenv),
    **dict.fromkeys(("HfArgumentParser", "TrlParser"), _dataclass_parser),
    **dict.fromkeys(("typer.Option", "typer.Argument"), _typer_option),
    **dict.fromkeys(("fire.Fire", "typer.run", "tyro.cli", "simple_parsing.parse", "jsonargparse.CLI"), _start),
    "argparse.ArgumentParser": _parser,
    "click.option": _click_option,
}
METHODS: dict[str, MethodHandler] = {"parser": _call_parser_method}
