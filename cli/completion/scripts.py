"""Writes a completion script from the commands as they are declared."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from llmctl.cli.help import HELP_ALL
from llmctl.cli.subcommands import COMMANDS, load_command
from llmctl.prompts import formats

FILES = {"bash": "llmctl.bash", "zsh": "_llmctl", "fish": "llmctl.fish", "powershell": "llmctl.ps1"}  # By shell.


@dataclass(frozen=True)
class CompletedParameter:
    """What the shells' templates need to know of one option or argument."""

    flags: tuple[str, ...]  # Empty for an argument.
    help: str = ""
    takes_value: bool = True
    words: tuple[str, ...] = ()  # The fixed values that it can take.
    paths: str = ""  # "file", "folder" or "adapter", if its value may be a path.


@dataclass(frozen=True)
class CompletedCommand:
    """What the shells' templates need to know of one command."""

    name: str
    help: str
    options: list[CompletedParameter]
    argument: CompletedParameter


def script(shell: str, root_parser: Any) -> str:
    """Returns the completion script for a shell. `root_parser` is the parser of `llmctl` itself."""
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, comment_start_string="{##"
    )
    # Each filter quotes or escapes text for one shell.
    environment.filters["sh"] = shlex.quote
    environment.filters["fish"] = lambda text: "'" + re.sub(r"['\\]", r"\\\g<0>", text) + "'"
    environment.filters["ps"] = lambda text: "'" + text.replace("'", "''") + "'"
    environment.filters["zsh"] = lambda text: re.sub(r"[\[\]:\\]", r"\\\g<0>", text)
    template = environment.from_string(Path(__file__).with_name(f"{shell}.jinja").read_text(encoding="utf-8"))
    root = CompletedCommand("", "", _describe_options(root_parser), CompletedParameter((), words=tuple(COMMANDS)))
    return template.render(root=root, commands=[_describe_command(name) for name in COMMANDS])


def _describe_command(name: str) -> CompletedCommand:
    """Describes a command. Its own subcommands, as `cache` has, are completed as the values of an argument."""
    command = load_command(name)
    subcommands = getattr(command, "commands", {})
    parsers = [command, *subcommands.values()]
    options = {option.flags: option for parser in parsers for option in _describe_options(parser)}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    argument = (
        _describe_parameter(arguments[0], name) if arguments else CompletedParameter((), words=tuple(subcommands))
    )
    return CompletedCommand(name, COMMANDS[name], list(options.values()), argument)


def _describe_options(command: Any) -> list[CompletedParameter]:
    visible = [option for option in command.params if option.param_type_name == "option" and not option.hidden]
    return [
        *(_describe_parameter(option, command.name) for option in visible),
        CompletedParameter(("--help", "-h"), "Show the help", takes_value=False),
        CompletedParameter((HELP_ALL,), "Explain every option", takes_value=False),
    ]


def _describe_parameter(parameter: Any, command_name: str) -> CompletedParameter:
    is_option = parameter.param_type_name == "option"
    flags = (*parameter.opts, *parameter.secondary_opts) if is_option else ()
    is_adapter = "--adapter" in flags or (command_name == "inspect-adapter" and not is_option)
    help_text = " ".join((parameter.help or "").split())
    first_sentence = re.split(r"\.\s|\.$", help_text)[0]
    return CompletedParameter(
        flags,
        first_sentence,
        takes_value=not getattr(parameter, "is_flag", False),
        words=tuple(_fixed_values(parameter)),
        paths="adapter" if is_adapter else _path_kind(parameter),
    )


def _fixed_values(parameter: Any) -> list[str]:
    """Returns the words that a parameter takes: its choices, or else the lower-case words of a metavar like a|b|N."""
    if "--template" in parameter.opts:
        return ["auto", *sorted(name for name in formats.names() if ":" not in name)]  # Shells split at colons.
    if choices := parameter.type_descriptor.choices:
        return [str(getattr(choice, "value", choice)) for choice in choices]
    metavar = parameter.metavar or ""
    return [word for word in metavar.split("|") if word.islower()] if "|" in metavar else []


def _path_kind(parameter: Any) -> str:
    """Returns "folder" or "file" if the parameter's type or metavar says that it takes one, and otherwise ""."""
    metavar = parameter.metavar or ""
    value_type = parameter.type_descriptor
    if re.search("DIR|FOLDER|RUN", metavar) or (value_type.is_path and not value_type.parameter_info.file_okay):
        return "folder"
    if value_type.is_path or value_type.is_file or re.search("FILE|PATH", metavar):
        return "file"
    return ""
