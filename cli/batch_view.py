"""Shows `llmctl generate -i FILE` in the terminal: its progress while it runs, and a summary afterwards."""

import io
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from llmctl.api.generate_batch import BatchRun
from llmctl.batch.run import Tally
from llmctl.cli.console import err, safe
from llmctl.core.errors import EngineGone
from llmctl.core.reporter import Reporter
from llmctl.core.wording import counted

_LOG_SECONDS = 30  # Between lines of progress, when stderr is a log.
_SHORTEST_SECONDS = 1e-3  # A rate is never divided by less.


def batch_stdout() -> IO[bytes]:
    """Returns where a batch's lines go when they go to stdout. A pipe gets the exact bytes."""
    return _SafeStdout() if sys.stdout.isatty() else sys.stdout.buffer


def run_with_progress(batch: BatchRun, overwrite: bool, reporter: Reporter) -> None:
    """Runs the batch under a display of its progress. It then prints a summary, or how to resume if it was stopped."""
    tally = batch.tally
    prints_to_terminal = batch.is_on_stdout and sys.stdout.isatty()  # The lines would run through a bar.
    progress = _BatchProgress(tally, has_bar=err.is_interactive and not prints_to_terminal)
    try:
        batch.run(progress.watch)
    except (KeyboardInterrupt, EngineGone):
        if batch.path and tally.written:
            command = "the command without --overwrite" if overwrite else "the same command"
            done = f"{tally.written:,} of {counted(tally.total, 'row')} are in {batch.path}"
            err.print(f"Stopped: {done}. Run {command} to resume.", soft_wrap=True)
        raise
    err.print(_summary(tally, progress.seconds, batch.path), soft_wrap=True)
    if batch.min_confidence is not None:
        _report_review(tally, batch.min_confidence, reporter)
    _report_troubles(tally, reporter, can_resume=batch.path is not None)


class _SafeStdout(io.BytesIO):
    """Prints lines to a terminal, with the characters that it would obey made visible."""

    def write(self, line: Any) -> int:
        print(safe(line.decode()), end="", flush=True)
        return len(line)


class _BatchProgress:
    """Shows the rows done, the tokens a second and the time left: as a bar, or as a line now and then in a log."""

    def __init__(self, tally: Tally, has_bar: bool) -> None:
        self._tally = tally
        self._has_bar = has_bar
        self._start = time.monotonic()
        self.seconds = 0.0  # How long the rows took, without the load. It is set when they are done.

    @contextmanager
    def watch(self) -> Iterator[None]:
        """Shows progress for as long as the block runs."""
        tally = self._tally
        if 0 < tally.resumed < tally.total:
            err.print(f"Resuming after {tally.resumed:,} of {counted(tally.total, 'row')}.", style="dim")
        self._start = time.monotonic()
        with ExitStack() as stack:
            if self._has_bar:
                bar = Live(console=err, get_renderable=self._render_bar, transient=True, redirect_stdout=False)
                stack.enter_context(bar)
            else:
                stop = threading.Event()
                threading.Thread(target=self._log_until, args=(stop,), daemon=True).start()
                stack.callback(stop.set)
            yield
        self.seconds = time.monotonic() - self._start

    def _log_until(self, stop: threading.Event) -> None:
        while not stop.wait(_LOG_SECONDS):
            err.print(self._status(), style="dim", soft_wrap=True)

    def _render_bar(self) -> Table:
        tally = self._tally
        grid = Table.grid(padding=(0, 1))
        grid.add_row(ProgressBar(tally.total, tally.resumed + tally.answered, width=24), self._status())
        return grid

    def _status(self) -> str:
        tally = self._tally
        seconds = max(time.monotonic() - self._start, _SHORTEST_SECONDS)
        done = tally.resumed + tally.answered
        status = f"{done:,} of {counted(tally.total, 'row')}"
        if not tally.answered:
            return status
        seconds_left = (tally.total - done) * seconds / max(tally.answered, 1)
        rate = f", {tally.tokens / seconds:,.0f} tokens/s" if tally.tokens else ""
        return f"{status}{rate}, {_duration(seconds_left)} left"


def _summary(tally: Tally, seconds: float, path: Path | None) -> str:
    rows = counted(tally.total, "row")
    counts = f"{tally.total - tally.failed:,} answered, {tally.failed:,} failed, {tally.cut_off:,} cut off"
    if tally.resumed == tally.total:
        return f"{path} already has all {rows}: {counts}. --overwrite does them again."
    where = f" in {path}" if path else ""
    if not tally.tokens:  # A head writes none.
        return f"{rows}{where}: {counts}.\nIt took {_duration(seconds)}."
    rate = tally.tokens / max(seconds, _SHORTEST_SECONDS)
    return f"{rows}{where}: {counts}.\n{tally.tokens:,} tokens in {_duration(seconds)}, {rate:,.0f} tokens/s."


def _report_review(tally: Tally, min_confidence: float, reporter: Reporter) -> None:
    answered = counted(tally.total - tally.failed, "answer")
    err.print(f"To review: {tally.to_review:,} of {answered}, at --min-confidence {min_confidence}.", soft_wrap=True)
    if tally.without_confidence:
        reporter.warn(
            f"Answers with no confidence, which are all marked for review: {tally.without_confidence:,}. "
            "An earlier llmctl gave none, and nor does a server that is not llmctl's."
        )


def _report_troubles(tally: Tally, reporter: Reporter, can_resume: bool) -> None:
    """Reports the commonest warning, the first failure, and the rows that another run would try again."""
    if tally.warnings:
        [(warning, _)] = tally.warnings.most_common(1)
        reporter.warn(f'Answers with a "warning": {tally.warnings.total():,}. {warning}')
    elif tally.cut_off:
        reporter.note('Answers that were cut off have "finish_reason": "length"; --max-tokens allows more.')
    if error := tally.first_error:
        reporter.warn(f"The first row to fail is on line {error['line']}: {error.get('message')}")
    if tally.retriable and can_resume:
        reporter.note(f"{counted(tally.retriable, 'row')} ran out of memory, which the same command tries again.")


def _duration(seconds: float) -> str:
    """Formats a time as in "2.5 s", "42 s", "3 min 5 s" or "1 h 20 min"."""
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 60:
        return f"{seconds:.0f} s"
    minutes, whole_seconds = divmod(int(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {whole_seconds} s"
    return f"{minutes // 60} h {minutes % 60} min"
