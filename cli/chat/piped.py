"""A chat whose messages and commands are the lines of stdin."""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from llmctl.cli.chat.commands import Leave, handle
from llmctl.cli.chat.session import Session, engine_settings
from llmctl.cli.chat.views import choose_view
from llmctl.cli.console import ConsoleReporter
from llmctl.core.errors import LlmctlError
from llmctl.files.text import encoding_of
from llmctl.settings.intent import LoadSettings


def converse(settings: LoadSettings) -> int:
    """Runs the chat, and returns its exit code. A line that fails does not stop the rest, but makes the code 1."""
    from llmctl.api.open import open_engine

    exit_code = 0
    with open_engine(engine_settings(settings), ConsoleReporter()) as engine, suppress(Leave):
        session = Session(settings, lambda: engine, choose_view())
        for line in _lines(sys.stdin):
            if line.strip() and not handle(session, line):
                exit_code = 1
    return exit_code


def _lines(stdin: Any) -> Iterator[str]:
    """Yields each line of stdin as soon as it is there, since the writer may be waiting for its answer."""
    encoding = encoding_of(io.BytesIO(stdin.buffer.peek(1)), "stdin", ConsoleReporter().warn)
    stdin.reconfigure(encoding=encoding, errors="strict", newline=None)
    try:
        for line in stdin:
            yield line.rstrip("\n")
    except UnicodeError:
        raise LlmctlError("The text on stdin is not UTF-8.", "Save it as UTF-8.") from None
