"""The `llmctl` command: picks a subcommand, imports only that one, and turns failures into messages and exit codes."""

import errno
import gc
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from llmctl import __version__
from llmctl.cli import mistakes
from llmctl.cli.console import err, show_error, use_utf8
from llmctl.cli.help import HELP_ALL, write_all, write_everyday
from llmctl.core.errors import LlmctlError, UsageError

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
    "cache": "Show or clear the cache of packed weights.",
    "doctor": "Show what a bug report needs, and check each NVIDIA card.",
}
_CONTEXT = {"help_option_names": ["--help", "-h", HELP_ALL], "max_content_width": 120}
_DEBUG_HELP = "Show the traceback of an error."


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_extra_args, ctx.meta[HELP_ALL] = True, HELP_ALL in args
        mistakes.refuse_borrowed_flags(self.name, args)
        if extra := super().parse_args(ctx, args):
            raise mistakes.stray_words(ctx, extra)
        return []

    def format_options(self, ctx: Any, formatter: Any) -> None:
        (write_all if ctx.meta.get(HELP_ALL) else write_everyday)(self.get_params(ctx), ctx, formatter)


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer has no options whose value may be left out."""
        return super().parse_args(ctx, [*args, "auto"] if args[-1:] == ["--install-completion"] else args)

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name in COMMANDS:
            return load_command(cmd_name)
        close = get_close_matches(cmd_name, COMMANDS, n=1)
        fix = f"Did you mean '{close[0]}'?" if close else f"The commands are {', '.join(COMMANDS)}."
        raise UsageError(f"There is no command {cmd_name!r}.", fix)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


def _new_app(**options: Any) -> typer.Typer:
    return typer.Typer(add_completion=False, rich_markup_mode=None, context_settings=_CONTEXT, **options)


def load_command(name: str) -> Any:
    """Import one command and build its parser."""
    attribute = name.replace("-", "_")
    target = getattr(importlib.import_module(f"llmctl.cli.{attribute}"), attribute)
    app = _new_app()
    if isinstance(target, typer.Typer):
        app.add_typer(target, name=name)
        command = typer.main.get_group(app).commands[name]
    else:
        app.command(name, cls=_Command)(target)
        command = typer.main.get_command(app)
    _add_variables(command)
    command.params.append(_debug_option())
    return command


def _add_variables(command: Any) -> None:
    """Every option has a variable, named after its flag. But code is run only where the command line names it."""
    for option in command.params:
        if isinstance(option, TyperOption) and not option.envvar and "--scorer" not in option.opts:
            option.envvar = "LLMCTL_" + option.opts[0].lstrip("-").replace("-", "_").upper()
    for subcommand in getattr(command, "commands", {}).values():
        _add_variables(subcommand)


def _debug_option() -> Any:
    """--debug may follow the command too. `run` reads it, so that it also covers a failure to import."""
    app = _new_app()

    @app.command()
    def holder(debug: Annotated[bool, typer.Option("--debug", help=_DEBUG_HELP, expose_value=False)] = False) -> None:
        pass

    return typer.main.get_command(app).params[0]


app = _new_app(cls=_Commands)


@app.callback(invoke_without_command=True)
def _llmctl(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help=_DEBUG_HELP, envvar="LLMCTL_DEBUG")] = False,
    install_completion: Annotated[
        str | None,
        typer.Option(metavar="bash|zsh|fish|powershell", help="Set up Tab completion. The default is this shell."),
    ] = None,
    complete_adapter: Annotated[str | None, typer.Option(hidden=True)] = None,  # For the completion scripts.
    stdio: Annotated[bool, typer.Option("--stdio", hidden=True)] = False,  # The far end of --ssh and --ray.
) -> None:
    """Run the adapter you just trained.

    \b
      llmctl chat --adapter out/my-lora
      llmctl generate -i prompts.jsonl
      llmctl inspect-adapter out/my-lora
      llmctl serve --port 8000
    """
    if version:
        print(f"llmctl {__version__}")
        raise typer.Exit
    if install_completion is not None:
        from llmctl.cli.completion.install import install

        changed = " and ".join(map(str, install(install_completion)))
        err.print(f"Wrote to {changed}. Tab completes llmctl in new terminals.", soft_wrap=True)
        raise typer.Exit
    if complete_adapter is not None:
        from llmctl.cli.completion.adapters import starting_with

        found = starting_with(complete_adapter)
        sys.stdout.writelines(f"{path}\n" for path in found)
        raise typer.Exit(0 if found else 1)
    if stdio:
        from llmctl.cli.agent import serve

        serve(_explain)
    if context.invoked_subcommand is None:
        print(context.get_help())


def run(args: Sequence[str]) -> int:
    """Run a command line, and return its exit code."""
    if _wants_debug(args):
        _log_everything()
    else:  # The library says nothing by itself, but a user must hear of an encoding that was guessed.
        logging.getLogger("llmctl.files.text").addHandler(logging.lastResort)  # type: ignore[arg-type]
    try:
        try:
            # Not Typer's main(), which on Windows expands wildcards and variables in a prompt.
            root = typer.main.get_command(app)
            with root.make_context("llmctl", list(args)) as context:
                root.invoke(context)
        finally:
            sys.stdout.flush()
    except typer.Exit as stop:
        return stop.exit_code
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except Exception as error:
        return _fail(error, debug=_wants_debug(args))
    return 0


def _wants_debug(args: Sequence[str]) -> bool:
    return "--debug" in args or os.environ.get("LLMCTL_DEBUG", "").lower() in ("1", "true", "t", "yes", "y", "on")


def _log_everything() -> None:
    """A fault on the engine's thread fails only its requests, so its traceback is in the log alone."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("llmctl").setLevel(logging.DEBUG)


def _fail(error: Exception, debug: bool) -> int:
    if _is_closed_pipe(error):
        return 1
    if debug:
        import traceback

        err.print("".join(traceback.format_exception(error)), soft_wrap=True)
    explained = _explain(error)
    show_error(explained)
    return 2 if isinstance(explained, UsageError) else 1


def _is_closed_pipe(error: Exception) -> bool:
    """Windows reports one as an invalid argument."""
    invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (invalid and os.name == "nt" and not sys.stdout.isatty())


def _explain(error: Exception) -> LlmctlError:
    if isinstance(error, LlmctlError):
        return error
    if isinstance(error, typer.BadParameter) and error.ctx and error.param and error.param.name and error.message:
        source = error.ctx.get_parameter_source(error.param.name)
        name = error.param.envvar if source and source.name == "ENVIRONMENT" else max(error.param.opts, key=len)
        cause = error.message.removeprefix("Value error, ").rstrip(".")
        return UsageError(f"Invalid value for {name}: {cause}.", f"See '{error.ctx.command_path} --help'.")
    if isinstance(error, typer.TyperException):
        path = getattr(getattr(error, "ctx", None), "command_path", "llmctl")
        kind = UsageError if error.exit_code == 2 else LlmctlError
        return kind(error.format_message(), f"See '{path} --help'.")
    if isinstance(error, MemoryError):
        return LlmctlError("Out of memory.", "Try --quant nf4, or a smaller --max-seq or --max-batch.")
    if isinstance(error, OSError) and error.strerror:
        return LlmctlError(f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}.")
    cause = str(error).strip().partition("\n")[0]
    return LlmctlError(f"Unexpected {type(error).__name__}: {cause}", "Run it again with --debug for the traceback.")


def main() -> NoReturn:
    gc.set_threshold(5000)  # A start makes many objects and no garbage, and the default searches them often.
    use_utf8()
    code = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # Python flushes once more on its way out, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(code)
