"""Runs a batch: checks the file, skips what an earlier run finished, and answers the rest in order."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import IO

from llmctl.batch import jobs
from llmctl.batch.origin import Origin
from llmctl.batch.output import Output, encode_line
from llmctl.batch.preview import check_rows, text_pair_advice
from llmctl.batch.questions import check_wording, with_bare_text_settled
from llmctl.batch.review import mark_for_review
from llmctl.batch.survey import Survey
from llmctl.batch.window import Job, in_order
from llmctl.core.errors import GenerationError, LlmctlError, RequestError, UsageError
from llmctl.core.events import Generation
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import Form, Json, Request, Sampling
from llmctl.data.examples import Example
from llmctl.data.grounding import for_model
from llmctl.data.input_file import InputFile
from llmctl.data.rows import Row, rows_of
from llmctl.engine.base import Engine, EngineInfo, ModelInfo
from llmctl.engine.batch_fingerprint import model_for

OpenEngine = Callable[[], Engine]
Watch = Callable[[], AbstractContextManager[object]]
OnAnswered = Callable[[Row, Generation | LlmctlError], None]  # It gets a row's last answer, or why it has none.
RowJob = Job[tuple[Row, Json]]  # Its result is a row, and the line to write for that row.


@dataclass
class Tally:
    """Counts of rows. Those that are counted from written lines include the rows of an earlier run."""

    total: int = 0
    resumed: int = 0
    answered: int = 0  # In this run, though perhaps still waiting for their turn to be written.
    written: int = 0
    failed: int = 0
    retriable: int = 0  # The failed rows that the next run tries again.
    cut_off: int = 0
    to_review: int = 0
    without_confidence: int = 0  # Rows that another server or an earlier llmctl answered.
    tokens: int = 0
    first_error: Json | None = None
    warnings: Counter[str] = field(default_factory=Counter)  # Answers in this run, by their warning.

    def forget_lines(self) -> None:
        """Resets all that is counted from written lines."""
        self.written = 0
        self.failed = 0
        self.retriable = 0
        self.cut_off = 0
        self.to_review = 0
        self.without_confidence = 0
        self.first_error = None


class RowBatch:
    """One run over a file of rows. `tally` is up to date at every moment, even after a failure."""

    def __init__(
        self,
        source: InputFile,
        *,
        raw: bool = False,
        form: Form | None = None,
        choice_temperature: float | None = None,
        min_confidence: float | None = None,
        reporter: Reporter = SILENT,
        sampling: Sampling | None = None,
        model: str | None = None,
        on_answered: OnAnswered = lambda row, outcome: None,
        describe_model: Callable[[], ModelInfo] = lambda: ModelInfo(Sampling()),
    ) -> None:
        """Reads the rows once, and reports how they are understood. Raises LlmctlError if none can be used.

        With a `choice_temperature`, an answer is drawn from its choices, and need not be the likeliest.
        With a `min_confidence`, each answer gets `needs_review`, and so does each answer of an earlier run.
        `sampling` and `model` are for the rows that do not set their own.
        `describe_model` is called only if some row has just a `text`, whose meaning depends on the model.
        """
        self._source = source
        self._raw = raw
        self._sampling = sampling or Sampling()
        self._model = model
        self._on_answered = on_answered
        self._form = form or Form()
        self._choice_sampling = Sampling(temperature=choice_temperature)
        self.min_confidence = min_confidence
        self._has_outdated_marks = False  # An earlier run's lines were marked for review by another threshold.
        self._reporter = reporter
        self._has_noted_unknown_model = False
        self._describe_model = cache(describe_model)
        self.survey = Survey()
        self.tally = Tally(total=check_rows(self._surveyed_rows(), source.name, reporter))

    def run(self, open_engine: OpenEngine, output: Output | IO[bytes], watch: Watch = nullcontext) -> None:
        """Writes a line for each row. The engine is opened as late as possible, and then `watch` is entered."""
        if isinstance(output, Output):
            with closing(self._rows()) as rows:
                self._run_to_file(rows, open_engine, output, watch)
        else:
            with open_engine() as engine, watch():
                self.run_on(engine, output)

    def run_on(self, engine: Engine, output: IO[bytes]) -> None:
        """Writes a line for each row, and leaves the engine open. If it is interrupted, its requests are cancelled."""
        self._check_form(engine)
        self._check_prompts(engine.info)
        with closing(self._rows()) as rows, closing(self._answer_rows(engine, rows)) as lines:
            for line in lines:
                output.write(line)
                output.flush()

    def _rows(self) -> Generator[Row, None, None]:
        with closing(rows_of(self._source, self._raw)) as rows:
            for row in rows:
                if not self._raw and any(example.is_text_only for example in row.examples):
                    yield with_bare_text_settled(row, self._describe_model(), self._source.name)
                else:
                    yield row

    def _surveyed_rows(self) -> Iterator[Row]:
        for row in self._rows():
            self.survey.add(row)
            yield row

    def _run_to_file(self, rows: Iterator[Row], open_engine: OpenEngine, output: Output, watch: Watch) -> None:
        """Adds the lines that a file lacks. All that can be checked without a model is checked before one loads."""
        origin = Origin(self._source, self._raw, self._form, self.survey)
        with output.locked():
            origin.check_rows(output)
            self._skip_finished(output, rows)
            with open_engine() as engine:
                origin.check_engine(output, engine)
                origin_json = origin.to_json(engine.info)
                self._check_form(engine)
                self._check_prompts(engine.info)
                with watch():
                    if self.tally.retriable or self._has_outdated_marks:
                        self._rewrite_finished(engine, output)
                    with output.writing(origin_json):
                        for line in self._answer_rows(engine, rows):
                            output.write(line)

    def _check_form(self, engine: Engine) -> None:
        """Raises if the schema, choices or threshold cannot be used. Otherwise every row would become an error line."""
        head = engine.info.model(self._model).head
        if head and not head.has_labels and self.min_confidence is not None:
            raise UsageError(f"--min-confidence needs a confidence, and {head.description} gives only a score.")
        if self._form != Form():
            request = Request(messages=[{"role": "user", "content": "Hi"}], sampling=Sampling(max_tokens=1))
            engine.submit(self._form.on(request)).result()

    def _check_prompts(self, info: EngineInfo) -> None:
        """Refuses questions that lack their wording, and warns if text pairs get a template that is only a guess."""
        if self.survey.has_bare_questions and not self._source.chosen.prompt and not self.tally.resumed:
            check_wording(info.model(self._model))
        example = self.survey.first_text_pair
        if example:
            name = info.find(self._model_name(example, info)) or info.default
            if advice := text_pair_advice(info.model(name)):
                self._reporter.warn(advice)

    def _skip_finished(self, output: Output, rows: Iterator[Row]) -> None:
        """Takes from `rows` those that the output has lines for, and counts them.

        Each line must be its row's, or a line that was deleted by hand would shift all that follow.
        """
        for number, line in enumerate(output.finished_lines(), 1):
            row = next(rows, None)
            try:
                if row is None or not jobs.is_line_of(row, line):
                    raise output.edited_error(number)
                self._has_outdated_marks |= self._mark_for_review(row, line)
                self._count(row, line)
            except (KeyError, TypeError, AttributeError):  # The line lacks a field that llmctl writes.
                raise output.edited_error(number) from None
            self.tally.resumed += 1

    def _rewrite_finished(self, engine: Engine, output: Output) -> None:
        """Rewrites the finished lines with this run's review marks, and retries rows whose fault may have passed."""

        def retry_or_keep(row: Row, line: Json) -> RowJob:
            if jobs.is_retriable(line):
                return (yield from self._answer(row, engine.info))
            return row, line

        self.tally.resumed -= self.tally.retriable
        self.tally.forget_lines()  # They are counted again as they are rewritten.
        with closing(self._rows()) as rows:
            finished = zip(output.finished_lines(), rows, strict=False)
            output.replace_lines(self._run_jobs(engine, (retry_or_keep(row, line) for line, row in finished)))

    def _answer_rows(self, engine: Engine, rows: Iterator[Row]) -> Generator[bytes, None, None]:
        return self._run_jobs(engine, (self._answer(row, engine.info) for row in rows))

    def _run_jobs(self, engine: Engine, row_jobs: Iterator[RowJob]) -> Generator[bytes, None, None]:
        """Yields each job's line in order. A line is counted once the caller has written it and asks for the next."""
        with closing(in_order(engine, row_jobs)) as results:
            for row, line in results:
                self._mark_for_review(row, line)
                yield encode_line(line)
                self._count(row, line)

    def _mark_for_review(self, row: Row, line: Json) -> bool:
        """Marks a line's answers by this run's threshold. Returns whether that changed the line."""
        return mark_for_review(jobs.answer_objects(row, line), self.min_confidence)

    def _count(self, row: Row, line: Json) -> None:
        if line.get("error"):
            self.tally.failed += 1
            self.tally.retriable += jobs.is_retriable(line)
            self.tally.first_error = self.tally.first_error or line["error"]
        else:
            self.tally.cut_off += jobs.was_cut_off(row, line)
            answers = jobs.answer_objects(row, line)
            self.tally.to_review += any(answer.get("needs_review") for answer in answers)
            self.tally.without_confidence += any(
                answer.get("confidence") is None and "score" not in answer for answer in answers
            )
        self.tally.written += 1

    def _answer(self, row: Row, info: EngineInfo) -> RowJob:
        """Answers a row's requests. A row that is bad, or whose request fails, gets an error line."""
        answers = []
        try:
            for example in row.examples:
                answers += yield from jobs.converse(self._request(example, info), example.later_turns)
            line = jobs.error_line(row, row.fault) if row.fault else jobs.success_line(row, answers)
            outcome = row.fault or answers[-1]
        except (RequestError, GenerationError) as error:
            line = jobs.error_line(row, error)
            outcome = error
        self._on_answered(row, outcome)
        self.tally.answered += 1
        self.tally.tokens += sum(answer.finish.usage.completion_tokens for answer in answers)
        self.tally.warnings.update(answer.finish.warning for answer in answers if answer.finish.warning)
        return row, line

    def _request(self, example: Example, info: EngineInfo) -> Request:
        model = self._model_name(example, info) or self._model
        model_info = info.model(model)
        if model_info.head:
            from llmctl.data.head_rows import for_head

            is_guessed = model_info.is_template_guessed
            example = for_head(example, model_info.head, is_input_guessed=is_guessed, raw=self._raw)
        if example.grounding:
            example = for_model(example, info.model(info.resolve(model)).boxes)
        sampling = example.request.sampling.over(self._sampling)
        request = self._form.on(replace(example.request, model=model, sampling=sampling, confidence=True))
        if request.choices:
            return replace(request, sampling=request.sampling.over(self._choice_sampling))
        return request

    def _model_name(self, example: Example, info: EngineInfo) -> str | None:
        """Returns the name under which a row is submitted. Says once if a row names a model that is not loaded."""
        name = model_for(info, example.request.model, example.model_hint)
        if name is None and example.model_hint and not self._has_noted_unknown_model:
            self._has_noted_unknown_model = True
            hint = f"{example.model_hint!r:.80}"
            self._reporter.note(f"Rows name the model {hint}, which is not loaded; {info.default} answers them.")
        return name
