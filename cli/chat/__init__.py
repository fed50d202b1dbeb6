"""`llmctl chat`. The rest of the package is imported only when it runs."""

import os
import sys
from typing import Annotated

import typer

from llmctl.cli.options import with_settings
from llmctl.settings import SSH, URL
from llmctl.settings.intent import LoadSettings


@with_settings(remote=(URL, SSH))
def chat(
    settings: LoadSettings,
    no_history: Annotated[
        bool, typer.Option("--no-history", help="Do not keep what you type on disk, where Up finds it in later chats.")
    ] = False,
) -> None:
    """Talk to a model in the terminal. Type /help there for its commands.

    When stdin is a pipe, each line is a message or a command.

    \b
      llmctl chat --adapter out/my-lora
      llmctl chat -a first=out/run1 -a second=out/run2 --temperature 0
      llmctl chat < questions.txt
    """
    has_screen = (sys.stdout.isatty() or sys.stderr.isatty()) and os.environ.get("TERM") != "dumb"
    if sys.stdin.isatty() and has_screen:
        from llmctl.cli.chat import terminal

        raise typer.Exit(terminal.converse(settings, saves_history=not no_history))
    from llmctl.cli.chat import piped

    raise typer.Exit(piped.converse(settings))
