"""Lists llmctl's subcommands, and builds the parser of each on demand, so that a run imports only the one it needs."""

import importlib
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from llmctl.cli import mistakes
from llmctl.cli.help import HELP_ALL, write_all, write_everyday

# A command is the function (or typer.Typer) of its own name in cli/<name>.py.
COMMANDS = {
    "chat": "Talk to a model in the terminal.",
    "generate": "Answer one prompt, or every row of a file.",
    "inspect-adapter": "Show how an adapter would load, and what is wrong with it.",
    "serve": "Serve a chat page and the OpenAI-compatible HTTP API.",
    "adapters": "List the finished adapters under a folder, newest first.",
    "compare": "Score the base against adapters or checkpoints on your examples.",
    "merge": "Write a stand-alone model with the adapter merged in.",
    "export": "Write a GGUF file for llama.cpp and Ollama, and check it.",
    "cache": "Show or clear the cache of packed weights and compare's answers.",
    "doctor": "Show what a bug report needs, and check each NVIDIA card.",
}
DEBUG_HELP = "Show the traceback of an error."
_FLAGS_ONLY = {"--scorer", "--against"}

_CONTEXT_SETTINGS = {"help_option_names": ["--help", "-h", HELP_ALL], "max_content_width": 120}


def new_app(**options: Any) -> typer.Typer:
    """Returns an empty Typer app with llmctl's help options and plain-text help."""
    return typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=_CONTEXT_SETTINGS, **options)


def load_command(name: str) -> Any:
    """Imports one subcommand, and returns its parser."""
    attribute = name.replace("-", "_")
    target = getattr(importlib.import_module(f"llmctl.cli.{attribute}"), attribute)
    app = new_app()
    if isinstance(target, typer.Typer):
        app.add_typer(target, name=name)
        command = typer.main.get_group(app).commands[name]
    else:
        app.command(name, cls=_Subcommand)(target)
        command = typer.main.get_command(app)
    _add_variables(command)
    command.params.append(_debug_option())
    return command


class _Subcommand(TyperCommand):
    """A parser that explains newcomers' mistakes, and has a short help and a long one."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_extra_args = True  # They are refused below, with a better message than Typer's.
        ctx.meta[HELP_ALL] = HELP_ALL in args
        mistakes.refuse_borrowed_flags(self.name, args)
        if extra_words := super().parse_args(ctx, args):
            raise mistakes.stray_words_error(ctx, extra_words)
        return []

    def format_options(self, ctx: Any, formatter: Any) -> None:
        write = write_all if ctx.meta.get(HELP_ALL) else write_everyday
        write(self.get_params(ctx), ctx, formatter)


def _add_variables(command: Any) -> None:
    """Gives each option an environment variable that is named after its flag.

    --scorer gets none, because a user's code may run only where the command line names it. Nor does --against,
    which is sent the rows and a key.
    """
    for option in command.params:
        if isinstance(option, TyperOption) and not option.envvar and _FLAGS_ONLY.isdisjoint(option.opts):
            option.envvar = "LLMCTL_" + option.opts[0].lstrip("-").replace("-", "_").upper()
    for subcommand in getattr(command, "commands", {}).values():
        _add_variables(subcommand)


def _debug_option() -> Any:
    """Returns an option that lets --debug follow the subcommand's name too.

    Its value is not used. `main.run` looks for the flag itself, so that it also covers a failure to import.
    """
    app = new_app()

    @app.command()
    def holder(debug: Annotated[bool, typer.Option("--debug", help=DEBUG_HELP, expose_value=False)] = False) -> None:
        pass

    return typer.main.get_command(app).params[0]
