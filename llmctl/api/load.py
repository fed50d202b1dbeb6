"""`llmctl.load`: a model that stays in memory, and answers lists, DataFrames and chats."""

import io
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Self

from llmctl.api import open as opening
from llmctl.api.generate import finish_warning
from llmctl.api.keywords import check_switches, checked, sampling_from, settings_for
from llmctl.api.row_files import AnyPath, Choices, Rows, Schema, canonical_encoding, chosen_fields, open_rows, read_form
from llmctl.api.stderr_reporter import reporter_or_stderr
from llmctl.batch.run import RowBatch, Tally
from llmctl.batch.table import empty_columns, result_columns
from llmctl.core.display import Block, Displayed, Table
from llmctl.core.errors import LlmctlError, RequestError, UsageError
from llmctl.core.events import Generation
from llmctl.core.reporter import Reporter
from llmctl.core.request import Json, Message, Request
from llmctl.data.head_rows import chosen_for_head
from llmctl.data.in_memory import is_data_frame
from llmctl.data.rows import Row
from llmctl.engine.base import Engine
from llmctl.settings import RAY, SSH, URL


def load(
    path: AnyPath | list[AnyPath] | None = None, *, reporter: Reporter | None = None, **options: Any
) -> "OpenModel":
    """Loads an adapter, or a list of them, as `llmctl generate --adapter PATH` would. The keywords are its flags.

    Notes, warnings and progress go to stderr, unless a `reporter` is given.
    """
    reporter = reporter_or_stderr(reporter)
    if path is not None:
        if options.get("adapter") is not None:
            raise UsageError("Give the adapter as path or as adapter, not both.", code="invalid_value")
        options["adapter"] = checked("path", path, list[str])
    settings = settings_for("generate", options, reporter, remote=(*URL, *SSH, *RAY))
    given_temperature = None if options.get("temperature") is None else settings.sampling.temperature
    return OpenModel(opening.open_engine(settings, reporter), reporter, given_temperature)


class OpenModel(Displayed):
    """A loaded model. Its memory is freed by `close`, at the end of a `with` block, or once nothing refers to it."""

    def __init__(self, engine: Engine, reporter: Reporter, given_temperature: float | None = None) -> None:
        self._engine = engine
        self._reporter = reporter
        self._given_temperature = given_temperature  # Unlike a default, it also applies to choices.
        self._finalizer = weakref.finalize(self, _close_from_any_thread, engine)

    def _live_engine(self) -> Engine:
        """Returns the engine, or raises if the model has been closed."""
        if not self._finalizer.alive:
            raise LlmctlError("The model was closed.", "Call llmctl.load again.", code="closed")
        return self._engine

    def generate(
        self,
        prompts: Rows,
        *,
        model: str | None = None,
        choices: Choices | None = None,
        schema: Schema | None = None,
        min_confidence: float | None = None,
        prompt_field: str | None = None,
        reference_field: str | None = None,
        encoding: str | None = None,
        raw: bool = False,
        **sampling: Any,
    ) -> Any:
        """Answers prompts as `llmctl generate -i` answers the rows of a file.

        A list gives a list of Generations, and raises if a row fails. So does a Path to a file, and a string, which is
        one prompt. A DataFrame gives a copy with the columns of --table, where a row that fails has an `error`.
        """
        engine = self._live_engine()
        engine.info.resolve(checked("model", model, str))
        check_switches(raw=raw)
        min_confidence = checked("min_confidence", min_confidence, float, 0, 1)
        is_frame = is_data_frame(prompts)
        if min_confidence is not None and not is_frame:
            fix = "With a list, read each answer's confidence."
            raise UsageError("min_confidence adds a column, so it needs a DataFrame.", fix, code="invalid_value")
        shared_sampling = sampling_from(sampling)
        temperature = self._given_temperature if shared_sampling.temperature is None else shared_sampling.temperature
        if min_confidence is not None and temperature is None:  # compare chooses its threshold on greedy answers.
            shared_sampling = replace(shared_sampling, temperature=0)
        form = read_form(schema, choices, self._reporter)
        chosen = chosen_fields(prompt_field, reference_field)
        chosen = chosen_for_head(chosen, engine.info.model(model).head)

        rows = _as_one_prompt(prompts) if isinstance(prompts, str) else prompts
        if is_frame and not len(rows):  # type: ignore[arg-type]
            return _without_rows(prompts, is_marked=min_confidence is not None)
        if isinstance(rows, list) and not rows:
            return []
        answers = _Answers(stops_at_failure=not is_frame)
        lines = io.BytesIO()
        with open_rows(rows, chosen, self._reporter, canonical_encoding(encoding), "prompts") as source:
            batch = RowBatch(
                source,
                raw=raw,
                form=form,
                choice_temperature=temperature,
                min_confidence=min_confidence,
                reporter=_OnlyWarnings(self._reporter) if _are_strings(rows) else self._reporter,
                sampling=shared_sampling,
                model=model,
                on_answered=answers.add,
                describe_model=lambda: engine.info.model(model),
            )
            with self._reporter.task("Answering", batch.tally.total, "rows") as answers.advance:
                batch.run_on(engine, lines)
        _warn_of_troubles(batch.tally, self._reporter)
        return _with_results(prompts, lines, self._reporter) if is_frame else answers.in_order()

    def chat(
        self,
        messages: str | list[Message],
        *,
        model: str | None = None,
        tools: list[Json] | None = None,
        choices: Choices | None = None,
        schema: Schema | None = None,
        **sampling: Any,
    ) -> Generation:
        """Returns the next turn of a chat, whose messages are as in OpenAI's API. A string is one user message."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        own_sampling = sampling_from({"temperature": self._given_temperature} | sampling)
        model = checked("model", model, str)
        request = Request(messages=messages, model=model, tools=tools, sampling=own_sampling, confidence=True)
        with self._live_engine().submit(read_form(schema, choices, self._reporter).on(request)) as stream:
            generation = stream.result()
        if warning := finish_warning(generation.finish, self._engine.info.context):
            self._reporter.warn(warning)
        return generation

    def close(self) -> None:
        """Frees the model's memory. Closing it again does nothing."""
        if self._finalizer.detach():
            self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _blocks(self) -> Iterator[Block]:
        if not self._finalizer.alive:
            yield "A model that was closed."
            return
        info = self._engine.info
        rows = [[name, model.setup.summary() if model.setup else "unknown"] for name, model in info.models.items()]
        yield Table(["model", "runs with"], rows)
        yield f"The base is {info.base_name}. {info.default} answers unless you name another model."


class _Answers:
    """Collects a batch's answers, which come in any order, and moves its progress bar."""

    def __init__(self, stops_at_failure: bool) -> None:
        self.advance: Callable[[int], None] = lambda rows: None
        self._stops_at_failure = stops_at_failure
        self._by_line: list[tuple[int, Generation]] = []

    def add(self, row: Row, outcome: Generation | LlmctlError) -> None:
        self.advance(1)
        if not self._stops_at_failure:
            return
        if isinstance(outcome, LlmctlError):
            error_type = RequestError if isinstance(outcome, RequestError) else LlmctlError
            message = f"prompts, line {row.record.line}: {outcome.message}"
            raise error_type(message, outcome.fix, code=outcome.code) from None
        self._by_line.append((row.record.line, outcome))

    def in_order(self) -> list[Generation]:
        return [generation for _, generation in sorted(self._by_line, key=lambda pair: pair[0])]


class _OnlyWarnings(Reporter):
    """Drops the note on how rows are read, which says nothing new about a list of strings."""

    def __init__(self, reporter: Reporter) -> None:
        self.warn = reporter.warn  # type: ignore[method-assign]


def _as_one_prompt(text: str) -> list[str]:
    """Returns a string as a list of one prompt. Raises if it names a file, whose rows were more likely meant."""
    if os.path.splitext(text)[1] and os.path.isfile(text):
        fix = f"Give Path({text!r}) to answer its rows, or [{text!r}] to ask these words."
        raise UsageError(f"prompts is one string, and {text} is a file.", fix, code="invalid_value", values=["prompts"])
    return [text]


def _without_rows(frame: Any, is_marked: bool) -> Any:
    """Returns a copy of an empty DataFrame with the usual columns, so that the code that follows still runs."""
    return frame.assign(**dict.fromkeys(empty_columns(list(map(str, frame.columns)), is_marked), False))


def _are_strings(rows: object) -> bool:
    return isinstance(rows, list | tuple) and all(isinstance(row, str) for row in rows)


def _with_results(frame: Any, lines: io.BytesIO, reporter: Reporter) -> Any:
    """Returns a copy of a DataFrame with the columns that a batch's lines add to it."""
    columns = result_columns(lines, [str(name) for name in frame.columns])
    answer_heading = next(iter(columns))
    if answer_heading != "answer":
        reporter.note(f"The rows have a column named answer, so the model's answers are in {answer_heading}.")
    result = frame.copy()
    for heading, cells in columns.items():
        result[heading] = cells
    return result


def _warn_of_troubles(tally: Tally, reporter: Reporter) -> None:
    """Warns of the answers that have a warning or were cut off, and of the rows that failed."""
    for warning, count in tally.warnings.most_common(1):
        reporter.warn(f"{count:,} of {tally.total:,} answers have this warning: {warning}")
    if tally.cut_off:
        reporter.warn(f"{tally.cut_off:,} of {tally.total:,} answers were cut off; max_tokens allows more.")
    if error := tally.first_error:
        first = f"The first is on line {error['line']}: {error['message']}"
        reporter.warn(f"{tally.failed:,} of {tally.total:,} rows failed, and have an error. {first}")


def _close_from_any_thread(engine: Engine) -> None:
    """Closes an engine that nothing refers to.

    Garbage may be collected on the engine's own thread, which cannot wait for itself to end.
    """
    if threading.current_thread() is threading.main_thread():
        engine.close()
    else:
        threading.Thread(target=engine.close).start()
