"""The `llmctl` command: picks a subcommand, imports only that one, and turns failures into messages and exit codes."""

import errno
import gc
import logging
import os
import sys
from collections.abc import Sequence
from difflib import get_close_matches
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from llmctl import __version__
from llmctl.cli.console import err, show_error, use_utf8
from llmctl.cli.failures import INTERRUPTED_EXIT_CODE, USAGE_EXIT_CODE, explain
from llmctl.cli.subcommands import COMMANDS, DEBUG_HELP, load_command, new_app
from llmctl.core.errors import UsageError


class _RootCommand(TyperGroup):
    """The parser of `llmctl` itself, which lists the subcommands without importing them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args[-1:] == ["--install-completion"]:  # Typer has no options whose value may be left out.
            args = [*args, "auto"]
        return super().parse_args(ctx, args)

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


app = new_app(cls=_RootCommand)


@app.callback(invoke_without_command=True)
def _llmctl(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
    debug: Annotated[bool, typer.Option("--debug", help=DEBUG_HELP, envvar="LLMCTL_DEBUG")] = False,
    install_completion: Annotated[
        str | None,
        typer.Option(metavar="bash|zsh|fish|powershell", help="Set up Tab completion. The default is this shell."),
    ] = None,
    complete_adapter: Annotated[str | None, typer.Option(hidden=True)] = None,  # For the completion scripts.
    stdio: Annotated[bool, typer.Option("--stdio", hidden=True)] = False,  # The far end of --ssh and --ray.
) -> None:
    """Run the adapter you just trained.

    A classifier or a reward model needs no flag: it answers with its label or score.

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

        changed = " and ".join(map(str, install(install_completion, context.command)))
        err.print(f"Wrote to {changed}. Tab completes llmctl in new terminals.", soft_wrap=True)
        raise typer.Exit
    if complete_adapter is not None:
        from llmctl.cli.completion.adapters import starting_with

        paths = starting_with(complete_adapter)
        sys.stdout.writelines(f"{path}\n" for path in paths)
        raise typer.Exit(0 if paths else 1)
    if stdio:
        from llmctl.cli.agent import serve

        serve()
    if context.invoked_subcommand is None:
        print(context.get_help())


def run(args: Sequence[str]) -> int:
    """Runs a command line, and returns its exit code."""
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
        return INTERRUPTED_EXIT_CODE
    except Exception as error:
        return _show_failure(error, debug=_wants_debug(args))
    return 0


def _wants_debug(args: Sequence[str]) -> bool:
    return "--debug" in args or os.environ.get("LLMCTL_DEBUG", "").lower() in ("1", "true", "t", "yes", "y", "on")


def _log_everything() -> None:
    """Turns on llmctl's debug log.

    A fault on the engine's thread fails only its requests, so its traceback is in the log alone.
    """
    logging.basicConfig(format="%(message)s")
    logging.getLogger("llmctl").setLevel(logging.DEBUG)


def _show_failure(error: Exception, debug: bool) -> int:
    """Prints why the command failed, and returns the exit code. A closed pipe fails in silence."""
    if _is_closed_pipe(error):
        return 1
    if debug:
        import traceback

        err.print("".join(traceback.format_exception(error)), soft_wrap=True)
    explained = explain(error)
    show_error(explained)
    return USAGE_EXIT_CODE if isinstance(explained, UsageError) else 1


def _is_closed_pipe(error: Exception) -> bool:
    """Returns whether the reader of stdout has gone. Windows reports that as an invalid argument."""
    if isinstance(error, BrokenPipeError):
        return True
    is_invalid_argument = isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None
    return is_invalid_argument and os.name == "nt" and not sys.stdout.isatty()


def main() -> NoReturn:
    """Runs the process's command line, and exits. This is the entry point of the `llmctl` program."""
    gc.set_threshold(5000)  # A start makes many objects and no garbage, and the default searches them often.
    use_utf8()
    code = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # Python flushes once more on its way out, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(code)
