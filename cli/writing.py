"""What export and merge share in the terminal: their check's options and summary, and how they are stopped."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from llmctl.cli.facts import Line
from llmctl.core.facts import Setup
from llmctl.core.request import UNSHAPED, Sampling

_CHECK_HELP = "Rows to check the result on. The default is the training rows, or built-in prompts."
CheckOption = Annotated[Path | None, typer.Option("--check", metavar="FILE", help=_CHECK_HELP)]
NoCheckOption = Annotated[bool, typer.Option("--no-check", help="Only write the files.")]

_LABELS = {"precision": "Precision", "template": "Template", "system": "System", "strength": "Strength"}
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


def setup_lines(setup: Setup, sampling: Sampling) -> list[Line]:
    """Returns lines that say what the model was written with, and how each part is known."""
    from llmctl.export.provenance import caution

    lines: list[Line] = [(_LABELS[part], setup.describe(part), fact.reason) for part, fact in setup.parts().items()]
    lines.append(("Sampling", _sampling_text(sampling), None))
    lines.append(("Setup", "as trained" if setup.is_as_trained else caution(setup), None))
    return lines


def _sampling_text(sampling: Sampling) -> str:
    """Names the temperature, and each other setting that has an effect at that temperature."""
    is_greedy = not sampling.temperature
    parts = ["greedy" if is_greedy else f"temperature {sampling.temperature}"]
    for name in ["repetition_penalty"] if is_greedy else ["top_p", "top_k", "min_p", "repetition_penalty"]:
        value = getattr(sampling, name)
        if value not in (None, getattr(UNSHAPED, name)):
            parts.append(f"{name} {value}")
    return ", ".join(parts)


def check_lines(setup: Setup, kl: float | None, unchanged: float | None, source: str | None, rows: int) -> list[Line]:
    """Returns lines with the check's figures, and with what they are measured against."""
    if kl is None or unchanged is None:
        return [("Check", "not run", None)]
    reference = "the trained model" if setup.is_as_trained else "the unmerged model with the setup above"
    return [
        ("KL", f"{kl:.4f} nats a token from {reference}", f"on {source}"),
        ("Unchanged", f"{round(unchanged * rows)} of {rows} greedy answers", "by the written weights"),
    ]
