"""`llmctl generate -i FILE`: where the lines go, the progress bar and the summary."""

import io
import re
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import typer
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from llmctl.batch.output import Output
from llmctl.batch.run import Batch, Tally
from llmctl.batch.table import START, write_batch_table
from llmctl.cli.batch_common import check_not_input, check_replaceable, open_source
from llmctl.cli.console import ConsoleReporter, err, safe
from llmctl.core.errors import EngineGone, UsageError
from llmctl.core.request import Form
from llmctl.core.wording import counted
from llmctl.data.columns import Chosen
from llmctl.engine.base import Engine
from llmctl.settings.intent import LoadSettings, with_intent

_LOG_SECONDS = 30  # Between lines of progress, when stderr is a log.


def generate_batch(
    settings: LoadSettings,
    input_file: Path,
    output_file: Path | None,
    *,
    table: Path | None,
    overwrite: bool,
    chosen: Chosen,
    encoding: str | None,
    raw: bool,
    form: Form,
    choice_temperature: float | None,
) -> None:
    reporter = ConsoleReporter()

    def open_model() -> Engine:
        from llmctl.api.open import open_engine

        begun = output.begun(batch.demands) if isinstance(output, Output) else None
        return open_engine(with_intent(settings, begun=begun, only_images=batch.only_images), reporter)

    with open_source(input_file, chosen, reporter, encoding) as source, ExitStack() as stack:
        output = _output(input_file, output_file, overwrite, stack)
        if table:
            check_replaceable(table, "--table", START, input_file, output.path if isinstance(output, Output) else None)
        batch = Batch(source, raw=raw, form=form, choice_temperature=choice_temperature, reporter=reporter)
        meter = _Meter(batch.tally, bar=err.is_interactive and not isinstance(output, _Terminal))
        if table and not isinstance(output, Output):
            output = _Copied(output, stack.enter_context(tempfile.TemporaryFile()))
        try:
            batch.run(open_model, output, meter.watch)
        except (KeyboardInterrupt, EngineGone):
            if isinstance(output, Output) and batch.tally.written:
                again = "the command without --overwrite" if overwrite else "the same command"
                done = f"{batch.tally.written:,} of {counted(batch.tally.total, 'row')} are in {output.path}"
                err.print(f"Stopped: {done}. Run {again} to resume.", soft_wrap=True)
            raise
        _summarise(batch.tally, meter.seconds, output.path if isinstance(output, Output) else None, reporter)
        if table:
            lines = output.copy if isinstance(output, _Copied) else stack.enter_context(output.path.open("rb"))  # type: ignore[union-attr]
            write_batch_table(lines, table)
            reporter.note(f"The table is in {table}.")
    if batch.tally.failed:
        raise typer.Exit(1)


def _output(input_file: Path, path: Path | None, overwrite: bool, stack: ExitStack) -> Output | IO[bytes]:
    if path is None and str(input_file) != "-" and (input_file.is_file() or input_file.is_dir()):
        named = input_file if input_file.name not in ("", "..") else input_file.resolve()
        stem = named.name if named.is_dir() else Path(re.sub(r"(?i)\.(gz|xz|bz2)$", "", named.name)).stem
        path = named.with_name(f"{stem}.out.jsonl")
    if path is None or str(path) == "-":
        return _Terminal() if sys.stdout.isatty() else sys.stdout.buffer
    if path.is_dir():
        raise UsageError(f"{path} is a folder.", "--output takes the name of a file.")
    if path.exists() and not path.is_file():  # A pipe or a device, which cannot be resumed.
        return stack.enter_context(path.open("wb"))
    check_not_input(path, input_file)
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".parquet", ".json"):
        ConsoleReporter().warn(
            f"{path} will hold JSONL, one JSON object a line, whatever its name says. --table writes CSV."
        )
    return Output(path, overwrite)


class _Terminal(io.BytesIO):
    def write(self, line: Any) -> int:
        print(safe(line.decode()), end="", flush=True)
        return len(line)


class _Copied(io.BytesIO):
    """A stream that cannot be read back, with a copy that can."""

    def __init__(self, stream: IO[bytes], copy: IO[bytes]) -> None:
        self._stream, self.copy = stream, copy

    def write(self, line: Any) -> int:
        self._stream.write(line)
        self._stream.flush()
        return self.copy.write(line)


class _Meter:
    """Rows, tokens/s and time left: a bar on a terminal, and a line now and then in a log."""

    def __init__(self, tally: Tally, bar: bool) -> None:
        self._tally, self._bar = tally, bar
        self._start = time.monotonic()
        self.seconds = 0.0

    @contextmanager
    def watch(self) -> Iterator[None]:
        tally = self._tally
        if 0 < tally.resumed < tally.total:
            err.print(f"Resuming after {tally.resumed:,} of {counted(tally.total, 'row')}.", style="dim")
        self._start, stop = time.monotonic(), threading.Event()
        with ExitStack() as stack:
            if self._bar:
                stack.enter_context(
                    Live(console=err, get_renderable=self._render, transient=True, redirect_stdout=False)
                )
            else:
                threading.Thread(target=self._log, args=(stop,), daemon=True).start()
                stack.callback(stop.set)
            yield
        self.seconds = time.monotonic() - self._start

    def _log(self, stop: threading.Event) -> None:
        while not stop.wait(_LOG_SECONDS):
            err.print(self._status(), style="dim", soft_wrap=True)

    def _render(self) -> Table:
        grid, tally = Table.grid(padding=(0, 1)), self._tally
        grid.add_row(ProgressBar(tally.total, tally.resumed + tally.answered, width=24), self._status())
        return grid

    def _status(self) -> str:
        tally, seconds = self._tally, max(time.monotonic() - self._start, 1e-3)
        done = tally.resumed + tally.answered
        status = f"{done:,} of {counted(tally.total, 'row')}"
        if not tally.tokens:
            return status
        left = (tally.total - done) * seconds / max(tally.answered, 1)
        return f"{status}, {tally.tokens / seconds:,.0f} tokens/s, {_duration(left)} left"


def _summarise(tally: Tally, seconds: float, path: Path | None, reporter: ConsoleReporter) -> None:
    counts = f"{tally.total - tally.failed:,} answered, {tally.failed:,} failed, {tally.cut_off:,} cut off"
    if tally.resumed == tally.total:
        summary = f"{path} already has all {counted(tally.total, 'row')}: {counts}. --overwrite does them again."
    else:
        speed = f"{tally.tokens:,} tokens in {_duration(seconds)}, {tally.tokens / max(seconds, 1e-3):,.0f} tokens/s"
        summary = f"{counted(tally.total, 'row')}{f' in {path}' if path else ''}: {counts}.\n{speed}."
    err.print(summary, soft_wrap=True)
    if tally.warnings:
        [(warning, _)] = tally.warnings.most_common(1)
        reporter.warn(f'Answers with a "warning": {tally.warnings.total():,}. {warning}')
    elif tally.cut_off:
        reporter.note('Answers that were cut off have "finish_reason": "length"; --max-tokens allows more.')
    if error := tally.first_error:
        reporter.warn(f"The first row to fail is on line {error['line']}: {error.get('message')}")
    if tally.retriable and path:
        reporter.note(f"{counted(tally.retriable, 'row')} ran out of memory, which the same command tries again.")


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes = int(seconds // 60)
    return f"{minutes} min {int(seconds % 60)} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"
