"""A batch: check the file, skip what an earlier run finished, and answer the rest in order."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import IO

from llmctl.batch import jobs
from llmctl.batch.output import Output, encode_line
from llmctl.batch.preview import check_rows, text_pair_advice
from llmctl.batch.window import Job, in_order
from llmctl.core.digest import digest
from llmctl.core.errors import GenerationError, RequestError
from llmctl.core.reporter import SILENT, Reporter
from llmctl.core.request import Form, Json, Request, Sampling
from llmctl.data.examples import Example, Reading
from llmctl.data.input_file import InputFile
from llmctl.data.pictures import images_of
from llmctl.data.rows import Row, rows_of
from llmctl.engine.base import Engine, EngineInfo
from llmctl.engine.batch_fingerprint import fingerprints, model_for
from llmctl.prompts.messages import has_images
from llmctl.settings.begun import Demands


@dataclass
class Tally:
    """Counts of rows. `failed` and `cut_off` include the rows of an earlier run."""

    total: int = 0
    resumed: int = 0
    answered: int = 0  # In this run, though perhaps still waiting for their turn to be written.
    written: int = 0
    failed: int = 0
    retriable: int = 0  # Of the failed: those that the next run tries again.
    cut_off: int = 0
    tokens: int = 0
    first_error: Json | None = None
    warnings: Counter[str] = field(default_factory=Counter)  # Answers in this run, by their warning.


class Batch:
    """One run over a file. `tally` is true at every moment, after a failure too."""

    def __init__(
        self,
        source: InputFile,
        *,
        raw: bool = False,
        form: Form | None = None,
        choice_temperature: float | None = None,
        reporter: Reporter = SILENT,
    ) -> None:
        """With a `choice_temperature`, an answer is drawn from its choices, and need not be the likeliest."""
        self._source = source
        self._raw = raw
        self._form = form or Form()
        self._choice_sampling = Sampling(temperature=choice_temperature)
        self._reporter = reporter
        self._said_model = False
        self._has_tools = False
        self._text_pair: Example | None = None  # The first, if any row is one.
        self._reading = Reading.FIRST
        self.only_images = True  # Whether every row has one.
        self._images = ""  # A digest of the images in the rows, if there are any.
        self._naming: set[tuple[str | None, str | None]] = set()  # Each way in which rows name a model.
        self.tally = Tally(total=check_rows(map(self._noted, rows_of(source, raw)), source.name, reporter))

    def run(
        self,
        open_engine: Callable[[], Engine],
        output: Output | IO[bytes],
        watch: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """Write a line for each row. The engine is opened last, and `watch` is entered once it is ready."""
        with closing(rows_of(self._source, self._raw)) as rows:
            if not isinstance(output, Output):
                with open_engine() as engine, watch():
                    self._check_form(engine)
                    self._advise(engine.info)
                    for line in self._lines(engine, (self._answer(row, engine.info) for row in rows)):
                        output.write(line)
                        output.flush()
                return
            origin: Json = {"input": self._source.digest(), "options": self._options(self._reading)}
            with output.locked():
                output.check("input", origin["input"])
                output.check_reading([self._options(earlier) for earlier in Reading if earlier < self._reading])
                output.check("options", origin["options"])
                output.check("images", self._images, None)
                origin |= {"images": self._images} if self._images else {}
                self._skip_finished(output, rows)
                with open_engine() as engine:
                    fingerprint, *older = fingerprints(engine.info, self.demands)
                    output.check("engine", fingerprint, *older)
                    self._check_form(engine)
                    self._advise(engine.info)
                    origin |= self._how_it_runs(engine.info)
                    with watch():
                        if self.tally.retriable:
                            self._retry(engine, output)
                        with output.writing(**origin, engine=fingerprint):
                            for line in self._lines(engine, (self._answer(row, engine.info) for row in rows)):
                                output.write(line)

    def _noted(self, row: Row) -> Row:
        for example in row.examples:
            self._naming.add((example.request.model, example.model_hint))
            self._has_tools |= bool(example.request.tools)
            self._reading = max(self._reading, example.reading)
            if example.is_text_pair and not self._text_pair:
                self._text_pair = example
            self._note_images(example.request)
        return row

    def _note_images(self, request: Request) -> None:
        """The input's own digest does not cover the files that it names."""
        if not has_images(request.messages):
            self.only_images = False
            return
        contents = []
        with suppress(RequestError):  # Its row will fail.
            contents = [image.digest for image in images_of(request.messages)]
        self._images = digest(self._images, contents)

    @property
    def demands(self) -> Demands:
        return Demands(names=tuple(self._naming), has_tools=self._has_tools, has_images=bool(self._images))

    def _how_it_runs(self, info: EngineInfo) -> Json:
        """Returns what a later run needs in order to go on alike, whatever it can find out by then."""
        facts = {name: model.facts for name, model in info.models.items() if model.facts is not None}
        kept: Json = {"runner": info.runner, "dtype": info.dtype, "facts": facts}
        if info.quant and str(info.device).startswith("cuda"):
            kept["quant"] = info.quant  # It may have gone by the memory that was free.
        return kept

    def _check_form(self, engine: Engine) -> None:
        """One that cannot be used is no fault of the rows, so it must not turn each into an error line."""
        if self._form != Form():
            request = Request(messages=[{"role": "user", "content": "Hi"}], sampling=Sampling(max_tokens=1))
            engine.submit(self._form.on(request)).result()

    def _advise(self, info: EngineInfo) -> None:
        """Warns if plain prompt/completion rows get a chat template that is only a guess."""
        if self._text_pair:
            name = info.find(self._model(self._text_pair, info)) or info.default
            if advice := text_pair_advice(info.model(name)):
                self._reporter.warn(advice)

    def _options(self, reading: Reading) -> str:
        """Returns a digest of what decides the rows' requests. An option that is not set leaves it unchanged."""
        options = {
            "raw": self._raw,
            "prompt_field": self._source.chosen.prompt,
            "schema": self._form.schema,
            "reference_field": self._source.chosen.reference,
            "choices": self._form.choices,
            "corrected": True if reading == Reading.SECOND else int(reading),  # Stored records have true for it.
            "encoding": self._source.encoding,
        }
        return hashlib.sha256(json.dumps({key: value for key, value in options.items() if value}).encode()).hexdigest()

    def _skip_finished(self, output: Output, rows: Iterator[Row]) -> None:
        """Each line must be its row's, or a line deleted by hand would shift all that follow."""
        for number, line in enumerate(output.finished_lines(), 1):
            row = next(rows, None)
            try:
                if row is None or any(line[name] != value for name, value in jobs.carried(row).items()):
                    raise output.edited(number)
                if (row.fault or line.get("error")) and line["error"]["line"] != row.record.line:
                    raise output.edited(number)
                if not row.fault and jobs.is_bad_row(line):  # An earlier release could not read it.
                    raise output.edited(number)
                self._count(row, line)
            except (KeyError, TypeError):
                raise output.edited(number) from None
            self.tally.resumed += 1

    def _retry(self, engine: Engine, output: Output) -> None:
        """Answer again the finished rows whose fault may have passed."""

        def again(row: Row, line: Json) -> Job[tuple[Row, Json]]:
            return (yield from self._answer(row, engine.info)) if jobs.is_retriable(line) else (row, line)

        tally = self.tally
        tally.resumed -= tally.retriable
        tally.written = tally.failed = tally.cut_off = tally.retriable = 0
        tally.first_error = None
        with closing(rows_of(self._source, self._raw)) as rows:
            finished = zip(output.finished_lines(), rows, strict=False)
            output.replace_lines(self._lines(engine, (again(row, line) for line, row in finished)))

    def _lines(self, engine: Engine, answers: Iterator[Job[tuple[Row, Json]]]) -> Iterator[bytes]:
        with closing(in_order(engine, answers)) as results:
            for row, line in results:
                yield encode_line(line)
                self._count(row, line)

    def _count(self, row: Row, line: Json) -> None:
        if line.get("error"):
            self.tally.failed += 1
            self.tally.retriable += jobs.is_retriable(line)
            self.tally.first_error = self.tally.first_error or line["error"]
        else:
            self.tally.cut_off += jobs.was_cut_off(row, line)
        self.tally.written += 1

    def _answer(self, row: Row, info: EngineInfo) -> Job[tuple[Row, Json]]:
        answers = []
        try:
            for example in row.examples:
                answers += yield from jobs.converse(self._request(example, info), example.later_turns)
            line = jobs.error_line(row, row.fault) if row.fault else jobs.success_line(row, answers)
        except (RequestError, GenerationError) as error:
            line = jobs.error_line(row, error)
        self.tally.answered += 1
        self.tally.tokens += sum(answer.finish.usage.completion_tokens for answer in answers)
        self.tally.warnings.update(answer.finish.warning for answer in answers if answer.finish.warning)
        return row, line

    def _request(self, example: Example, info: EngineInfo) -> Request:
        request = self._form.on(replace(example.request, model=self._model(example, info)))
        if request.choices:
            return replace(request, sampling=request.sampling.over(self._choice_sampling))
        return request

    def _model(self, example: Example, info: EngineInfo) -> str | None:
        """Returns the name under which a row is submitted, and says once if its own is passed over."""
        name = model_for(info, example.request.model, example.model_hint)
        if name is None and example.model_hint and not self._said_model:
            self._said_model = True
            hint = f"{example.model_hint!r:.80}"
            self._reporter.note(f"Rows name the model {hint}, which is not loaded; {info.default} answers them.")
        return name
