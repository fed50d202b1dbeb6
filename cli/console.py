"""The terminal: results go to `out`, the rest to `err`, and nobody's text is read as markup or escapes."""

import io
import json
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.text import Text

from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.safe_text import safe as safe
from llmctl.core.wording import size_text

if TYPE_CHECKING:
    from rich.progress import Progress


class _SafeConsole(Console):
    """A console that passes strings, table cells included, through `safe`. It prints Text objects as they are."""

    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, emoji=False, highlight=False)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(safe(text), **options)


out = _SafeConsole()
err = _SafeConsole(stderr=True)


def use_utf8() -> None:
    """Makes piped standard streams UTF-8.

    They would otherwise take the locale's encoding, which on Windows cannot hold most of what a model says.
    """
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")


def note(text: str, style: str = "dim") -> None:
    """Prints one line on stderr. It is wrapped between words only on a terminal."""
    err.print(text, style=style, soft_wrap=not err.is_terminal)


def print_line(text: str | Text, style: str | None = None) -> None:
    """Prints one line of a result on stdout. It is wrapped between words only on a terminal."""
    out.print(text, style=style, soft_wrap=not out.is_terminal)


def show_error(error: LlmctlError) -> None:
    """Prints an error's cause on stderr, and under it the fix."""
    err.print(Text.assemble(("error: ", "bold red"), safe(error.message)), soft_wrap=True)
    if error.fix:
        err.print(error.fix, soft_wrap=True)


class ConsoleReporter(Reporter):
    """Reports on stderr: progress bars on a terminal, and one plain line for each task elsewhere."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bars: Progress | None = None  # One display holds all the tasks that are running.

    def note(self, text: str) -> None:
        note(text)

    def warn(self, text: str) -> None:
        err.print(Text.assemble(("warning: ", "bold yellow"), safe(text)), soft_wrap=True)

    @contextmanager
    def task(self, label: str, total: int | None = None, unit: str = "") -> Iterator[Callable[[int], None]]:
        if not err.is_interactive:
            self.note(f"{label} ({amount(total, unit)})..." if total and unit else f"{label}...")
            yield lambda done: None
            return
        with self._lock:
            if self._bars is None:
                self._bars = _start_bars()
            bars = self._bars
            task = bars.add_task(safe(label), total=total, unit=unit)
        try:
            yield lambda done: bars.advance(task, done)
        finally:
            with self._lock:
                bars.remove_task(task)
                if not bars.tasks:
                    bars.stop()
                    self._bars = None


def amount(count: float, unit: str) -> str:
    """Formats a count with its unit, as in "1.2 GB" or "300 rows". The unit "B" means bytes."""
    return size_text(count) if unit == "B" else f"{count:,.0f} {unit}".strip()


def _start_bars() -> "Progress":
    """Starts a display of progress bars on stderr, which leaves no trace when it is stopped."""
    from rich import progress

    class AmountColumn(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            unit = task.fields["unit"]
            if not task.total:
                return Text(amount(task.completed, unit) if task.completed else "")
            done = amount(task.completed, unit if unit == "B" else "")  # As in "1.0 MB of 2.0 MB" and "3 of 9 rows".
            return Text(f"{done} of {amount(task.total, unit)}")

    label = progress.TextColumn("{task.description}", markup=False)
    columns = label, progress.BarColumn(bar_width=24), AmountColumn(), progress.TimeRemainingColumn(compact=True)
    bars = progress.Progress(*columns, console=err, transient=True, redirect_stdout=False)
    bars.start()
    return bars


def print_json(value: Any, indent: int | None = 2) -> None:
    """Prints JSON that is readable in any language. Characters that a terminal would obey stay escaped."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    print(re.sub("[\x7f-\x9f\u202d\u202e]", lambda match: f"\\u{ord(match[0]):04x}", text), flush=True)
