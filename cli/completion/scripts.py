"""Writes a completion script from the commands as they are declared."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import typer

from llmctl.cli import main
from llmctl.cli.help import HELP_ALL
from llmctl.prompts import formats

FILES = {"bash": "llmctl.bash", "zsh": "_llmctl", "fish": "llmctl.fish", "powershell": "llmctl.ps1"}


@dataclass(frozen=True)
class Parameter:
    flags: tuple[str, ...]  # Empty for an argument.
    help: str = ""
    takes_value: bool = True
    words: tuple[str, ...] = ()
    paths: str = ""  # "file", "folder" or "adapter", if its value may be one.


@dataclass(frozen=True)
class Command:
    name: str
    help: str
    options: list[Parameter]
    argument: Parameter


def script(shell: str) -> str:
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, comment_start_string="{##"
    )
    environment.filters["sh"] = shlex.quote
    environment.filters["fish"] = lambda text: "'" + re.sub(r"['\\]", r"\\\g<0>", text) + "'"
    environment.filters["ps"] = lambda text: "'" + text.replace("'", "''") + "'"
    environment.filters["zsh"] = lambda text: re.sub(r"[\[\]:\\]", r"\\\g<0>", text)
    template = environment.from_string(Path(__file__).with_name(f"{shell}.jinja").read_text(encoding="utf-8"))
    root = Command("", "", _options(typer.main.get_command(main.app)), Parameter((), words=tuple(main.COMMANDS)))
    return template.render(root=root, commands=[_command(name) for name in main.COMMANDS])


def _command(name: str) -> Command:
    """A command's own subcommands are completed as the values of an argument."""
    command = main.load_command(name)
    subcommands = getattr(command, "commands", {})
    options = {option.flags: option for each in (command, *subcommands.values()) for option in _options(each)}
    arguments = [_parameter(p, name) for p in command.params if p.param_type_name == "argument"]
    argument = arguments[0] if arguments else Parameter((), words=tuple(subcommands))
    return Command(name, main.COMMANDS[name], list(options.values()), argument)


def _options(command: Any) -> list[Parameter]:
    own = [_parameter(p, command.name) for p in command.params if p.param_type_name == "option" and not p.hidden]
    return [
        *own,
        Parameter(("--help", "-h"), "Show the help", takes_value=False),
        Parameter((HELP_ALL,), "Explain every option", takes_value=False),
    ]


def _parameter(parameter: Any, command: str) -> Parameter:
    is_option = parameter.param_type_name == "option"
    flags = (*parameter.opts, *parameter.secondary_opts) if is_option else ()
    metavar, kind = parameter.metavar or "", parameter.type_descriptor
    words = [str(getattr(choice, "value", choice)) for choice in kind.choices or ()]
    if "|" in metavar and not words:
        words = [word for word in metavar.split("|") if word.islower()]
    if "--template" in flags:
        words = ["auto", *sorted(name for name in formats.names() if ":" not in name)]  # Shells split at colons.
    if "--adapter" in flags or (command == "inspect-adapter" and not is_option):
        paths = "adapter"
    elif re.search("DIR|FOLDER|RUN", metavar) or (kind.is_path and not kind.parameter_info.file_okay):
        paths = "folder"
    else:
        paths = "file" if kind.is_path or kind.is_file or re.search("FILE|PATH", metavar) else ""
    summary = re.split(r"\.\s|\.$", " ".join((parameter.help or "").split()))[0]
    return Parameter(flags, summary, not getattr(parameter, "is_flag", False), tuple(words), paths)
