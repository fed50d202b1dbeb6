"""Answers every row of a file. This is what `llmctl generate -i FILE` does, apart from showing its progress."""

import io
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from llmctl.api.generate import with_greedy_default
from llmctl.api.head_columns import with_heads_columns
from llmctl.api.row_files import STANDARD_STREAM, check_replaceable, open_rows
from llmctl.batch import table as batch_table
from llmctl.batch.output import Output
from llmctl.batch.run import RowBatch
from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.reporter import Reporter, Unrepeated
from llmctl.core.request import Form
from llmctl.data.columns import Chosen
from llmctl.engine.base import Engine, ModelInfo
from llmctl.settings.intent import LoadSettings, with_intent

_NOT_JSONL_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".json")
_GREEDY_FOR_REVIEW = "With --min-confidence, answers are greedy unless --temperature is given, as in compare."


class BatchRun:
    """A batch whose rows have been checked and whose output is chosen. No model is loaded until `run`."""

    def __init__(
        self,
        settings: LoadSettings,
        batch: RowBatch,
        output: Output | IO[bytes],
        is_on_stdout: bool,
        reporter: Reporter,
    ) -> None:
        self.tally = batch.tally
        self.min_confidence = batch.min_confidence
        self.is_on_stdout = is_on_stdout
        self.path = output.path if isinstance(output, Output) else None  # None for a stream, which cannot resume.
        self._settings = settings
        self._batch = batch
        self._output = output
        self._reporter = reporter

    def run(self, watch: Callable[[], AbstractContextManager[object]] = nullcontext) -> None:
        """Writes a line for each row that has none yet. `watch` is entered once the model is loaded."""
        try:
            self._batch.run(self._open_engine, self._output, watch)
        except LlmctlError as error:
            if error.subcode != "other_engine" or self.min_confidence is None:
                raise
            fix = f"{_GREEDY_FOR_REVIEW} {error.fix}"
            raise LlmctlError(error.message, fix, code=error.code, subcode=error.subcode) from None

    def _open_engine(self) -> Engine:
        from llmctl.api.open import open_engine

        begun = self._output.begun(self._batch.survey.demands) if isinstance(self._output, Output) else None
        settings = with_intent(self._settings, begun=begun, needs_images=self._batch.survey.needs_images)
        return open_engine(settings, self._reporter)


@contextmanager
def open_batch(
    settings: LoadSettings,
    reporter: Reporter,
    *,
    input: Path,
    output: Path | None,
    stdout: IO[bytes],
    table: Path | None,
    overwrite: bool,
    chosen: Chosen,
    encoding: str | None,
    raw: bool,
    form: Form,
    temperature: float | None,
    min_confidence: float | None = None,
) -> Iterator[BatchRun]:
    """Yields a batch that is ready to run. If the block ends without an error, the `table` is then written.

    `stdout` takes the lines if `output` is "-", or if there is no `output` and the input is not a file.
    """
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise UsageError(f"--min-confidence must be from 0 to 1, not {min_confidence:g}.", "For 90%, give 0.9.")
    if form.choices or min_confidence is not None:  # compare chooses its threshold on greedy answers.
        settings = with_greedy_default(settings, temperature)
    chosen = with_heads_columns(chosen, settings)
    reporter = Unrepeated(reporter)  # The model may be described once before it is loaded.
    with open_rows(input, chosen, reporter, encoding) as source, ExitStack() as stack:
        path = output or _default_output(input)
        is_on_stdout = path == STANDARD_STREAM
        destination = stdout if is_on_stdout else _open_output(path, input, overwrite, stack, reporter)
        if table:
            output_file = path if isinstance(destination, Output) else None
            check_replaceable(table, "--table", batch_table.TABLE_START, input, output_file)
        batch = RowBatch(
            source,
            raw=raw,
            form=form,
            choice_temperature=temperature,
            min_confidence=min_confidence,
            reporter=reporter,
            describe_model=lambda: _describe_default_model(settings, reporter),
        )
        if table and not isinstance(destination, Output):
            destination = _CopiedStream(destination, stack.enter_context(tempfile.TemporaryFile()))

        yield BatchRun(settings, batch, destination, is_on_stdout, reporter)

        if table:
            lines = destination.copy if isinstance(destination, _CopiedStream) else stack.enter_context(path.open("rb"))
            batch_table.write_batch_table(lines, table)
            reporter.note(f"The table is in {table}.")


def _describe_default_model(settings: LoadSettings, reporter: Reporter) -> ModelInfo:
    """Returns the facts of the model that answers a row which names none. It loads no weights."""
    from llmctl.api.machine import machine_for

    with machine_for(settings, reporter) as machine:
        if not settings.url:
            return machine.preview(settings).model(None)
        with machine.open_engine(settings) as engine:
            return engine.info.model(None)


def _default_output(input_path: Path) -> Path:
    """Returns <input>.out.jsonl beside the input, or "-" if the input is stdin or a pipe."""
    if input_path == STANDARD_STREAM or not (input_path.is_file() or input_path.is_dir()):
        return STANDARD_STREAM
    if input_path.name in ("", ".."):
        input_path = input_path.resolve()
    uncompressed_name = re.sub(r"(?i)\.(gz|xz|bz2)$", "", input_path.name)
    stem = input_path.name if input_path.is_dir() else Path(uncompressed_name).stem
    return input_path.with_name(f"{stem}.out.jsonl")


def _open_output(
    path: Path, input_path: Path, overwrite: bool, stack: ExitStack, reporter: Reporter
) -> Output | IO[bytes]:
    """Returns an Output for a file, which can be resumed, or an open stream for a pipe or a device, which cannot."""
    if path.is_dir():
        raise UsageError(f"{path} is a folder.", "--output takes the name of a file.")
    if path.exists() and not path.is_file():
        return stack.enter_context(path.open("wb"))
    if path.exists() and input_path.exists() and path.samefile(input_path):
        raise UsageError(f"{path} is the input file.", "Name another file to write.")
    if path.suffix.lower() in _NOT_JSONL_SUFFIXES:
        reporter.warn(f"{path} will hold JSONL, one JSON object a line, whatever its name says. --table writes CSV.")
    return Output(path, overwrite)


class _CopiedStream(io.BytesIO):
    """Writes to a stream that cannot be read back, and to a copy from which the table can be made."""

    def __init__(self, stream: IO[bytes], copy: IO[bytes]) -> None:
        self._stream = stream
        self.copy = copy

    def write(self, line: Any) -> int:
        self._stream.write(line)
        self._stream.flush()
        return self.copy.write(line)
