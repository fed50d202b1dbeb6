"""What export and merge share in the terminal: their check's options and summary, and how they are stopped."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

_CHECK_HELP = "Rows to check the result on. The default is the training rows, or built-in prompts."
CheckOption = Annotated[Path | None, typer.Option("--check", metavar="FILE", help=_CHECK_HELP)]
NoCheckOption = Annotated[bool, typer.Option("--no-check", help="Only write the files.")]

_SIGNAL_EXIT_BASE = 128  # Shells give this plus its number for a process that a signal ended.


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP raise SystemExit, so that a half-written model of many gigabytes is cleared away."""
    signals = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    fatal = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]  # nohup ignores SIGHUP.
    if threading.current_thread() is not threading.main_thread():  # Only the main thread may set handlers.
        fatal = []
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(_SIGNAL_EXIT_BASE + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
