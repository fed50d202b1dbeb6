"""Reads a file of saved answers, and matches each to its row by the prompt or by an id, never by its position."""

import codecs
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from llmctl.batch.jobs import choices_of
from llmctl.core.errors import LlmctlError, RequestError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Json, Request
from llmctl.core.wording import some
from llmctl.data.answer_kinds import without_thought
from llmctl.data.columns import UNCHOSEN, Chosen, plain
from llmctl.data.conversations import Answer, as_text
from llmctl.data.examples import Example
from llmctl.data.input_file import InputFile
from llmctl.data.layouts import example_of
from llmctl.data.records import Record
from llmctl.data.rows import Row
from llmctl.data.spreadsheet import without_formula_guard
from llmctl.data.training import system_of
from llmctl.evaluate.against.target import Outcome, Target
from llmctl.evaluate.answers import Prediction, json_or_text
from llmctl.evaluate.load_groups import prompt_key
from llmctl.files.text import is_utf8

_ID_COLUMNS = ("custom_id", "id", "uid", "question_id", "idx", "编号")
# These can only hold a model's answer.
_PREDICTION_COLUMNS = (
    *("model_answer", "prediction", "predict", "predicted", "pred", "generated_text", "generation", "model_output"),
    *("预测", "模型回答"),
)
# These may hold a model's answer, or a copy of the row's reference.
_ANSWER_COLUMNS = ("answer", "response", "output", "completion", "回答", "答案")
_ALL_ANSWER_COLUMNS = (*_PREDICTION_COLUMNS, *_ANSWER_COLUMNS)
_COLUMN_FIX = 'Put the answers in a column named "prediction".'


@dataclass(frozen=True)
class _Saved:
    """One saved answer, with what says which row it belongs to."""

    line: int
    outcome: Outcome
    example: Example | None  # None if the line holds no prompt.
    id: str | None


class SavedAnswers(Target):
    """A file of answers: llmctl's batch output, OpenAI's or vLLM's, or a table with a column of answers."""

    def __init__(self, name: str, path: Path, encoding: str | None = None) -> None:
        """`encoding` is that of --encoding. A file in UTF-8, as programs write their answers, is read as that."""
        self.name = name
        self._path = path
        self._encoding = None if encoding and path.is_file() and _is_in_utf8(path) else encoding
        self._outcomes: list[Outcome] = []

    def prepare(self, rows: Sequence[Row], source: InputFile, reporter: Reporter) -> None:
        records = self._read_records(source, reporter)
        column = None if _is_batch_line(records[0].fields) else self._answer_column(records, rows, source)
        saved = [_read_saved(record, column, source) for record in records]
        matches = _match(rows, saved)
        if not any(matches):
            raise LlmctlError(
                f"No answer in {self._path} has the prompt or the id of a row of {source.name}.",
                'Save each answer with its prompt, or give both files an "id" or a "custom_id".',
                code="answers_unmatched",
            )
        self._outcomes = [self._outcome_of(candidates) for candidates in matches]
        if column:
            reporter.note(f"The answers of {self.name} are read from the column {column!r}.")

    def answer(self, requests: Sequence[Request], reporter: Reporter) -> list[Outcome]:
        return self._outcomes

    def _read_records(self, source: InputFile, reporter: Reporter) -> list[Record]:
        """Returns the file's readable records, with plain names for their keys."""
        # A table's header is found by its prompt's column. This table may have none, so its answers' column serves.
        header_names = Chosen(prompt="".join(f"{{{name}}}" for name in _ALL_ANSWER_COLUMNS))
        records = []
        bad_lines = []
        with InputFile.open(self._path, header_names, reporter, self._encoding) as file:
            for record in file.records():
                fields = {plain(name): value for name, value in record.fields.items()}
                if file.is_table:
                    fields = {name: without_formula_guard(value) for name, value in fields.items()}
                if record.fault:
                    bad_lines.append(str(record.line))
                else:
                    records.append(replace(record, fields=fields))
        if bad_lines:
            reporter.warn(f"These lines of {self._path} cannot be read: {some(bad_lines)}.")
        if not records:
            raise LlmctlError(f"{self._path} holds no answers.", code="no_answers")
        return records

    def _answer_column(self, records: list[Record], rows: Sequence[Row], source: InputFile) -> str:
        """Returns the name of the column of answers. One that only repeats a column of the rows is passed over."""
        names = dict.fromkeys(name for record in records for name in record.fields)
        for name in _ALL_ANSWER_COLUMNS:
            if name in names and not _is_copied_from_rows(name, records, rows, source):
                return name
        message = f"{self._path} has no column of a model's answers. It has {some(map(repr, names))}."
        raise LlmctlError(message, _COLUMN_FIX, code="no_answers")

    def _outcome_of(self, candidates: list[_Saved]) -> Outcome:
        """Returns the answer that the matching lines agree on, or else an error."""
        if not candidates:
            return LlmctlError(f"{self._path} has no answer to this row.", code="answer_missing")
        answers = [saved.outcome for saved in candidates if isinstance(saved.outcome, Prediction)]
        if len({answer.text for answer in answers}) > 1:
            lines = some(str(saved.line) for saved in candidates)
            message = f"{self._path} has different answers to this row, on lines {lines}."
            return LlmctlError(message, "Keep one, or tell them apart by an id.", code="answer_ambiguous")
        return answers[0] if answers else candidates[0].outcome


def _is_in_utf8(path: Path) -> bool:
    """Returns whether a file is UTF-8, with a byte-order mark or without."""
    return is_utf8(path) or path.read_bytes().startswith(codecs.BOM_UTF8)


def _is_copied_from_rows(column: str, records: list[Record], rows: Sequence[Row], source: InputFile) -> bool:
    """Returns whether the rows have this column too, with the same values, as when it is their reference."""
    if not any(column in map(plain, row.record.fields) for row in rows):
        return False
    matches = _match(rows, [_read_saved(record, column, source) for record in records])
    for row, candidates in zip(rows, matches, strict=True):
        own = next((value for name, value in row.record.fields.items() if plain(name) == column), None)
        texts = [saved.outcome.text for saved in candidates if isinstance(saved.outcome, Prediction)]
        if texts and _plain_answer(own).text not in texts:
            return False
    return any(matches)


def _is_batch_line(fields: Json) -> bool:
    """Returns whether a line was written by `llmctl generate`, or by OpenAI's or vLLM's batch runner."""
    is_openai = "custom_id" in fields and "response" in fields and not isinstance(fields["response"], str)
    return is_openai or isinstance(fields.get("generation"), dict) or isinstance(fields.get("error"), dict)


def _read_saved(record: Record, column: str | None, source: InputFile) -> _Saved:
    """Reads one line. `column` has its answer, or is None for a line of a batch's output."""
    fields = record.fields
    outcome = _table_outcome(record, column) if column else _batch_outcome(record)
    asked = {name: value for name, value in fields.items() if name not in (column, "generation", "error")}
    return _Saved(record.line, outcome, _example_in(asked, source), _id_in(fields))


def _table_outcome(record: Record, column: str) -> Outcome:
    """Returns the answer in a table's row. The `error` and `finish_reason` of `generate --table` are read too."""
    fields = record.fields
    if column not in fields or (fields.get("error") and not fields[column]):
        return _failed(record)
    return replace(_plain_answer(fields[column]), cut_off=fields.get("finish_reason") == "length")


def _plain_answer(value: object) -> Prediction:
    text = "" if value is None else as_text(value)
    return Prediction(None, Answer(without_thought(text)), is_deployed=True)


def _batch_outcome(record: Record) -> Outcome:
    """Returns the answer in a line of llmctl's own output, or of OpenAI's Batch format."""
    try:
        choice = record.fields.get("generation") or choices_of(record.fields["response"]["body"])[0]
        message = choice.get("message") or choice
        text = message.get("content") or message.get("text") or ""
        functions = [call["function"] for call in message.get("tool_calls") or ()]
        calls = tuple({"name": each["name"], "arguments": json_or_text(each["arguments"])} for each in functions)
        is_cut_off = choice.get("finish_reason") == "length"
        return Prediction(None, Answer(without_thought(text), calls), cut_off=is_cut_off, is_deployed=True)
    except (LookupError, TypeError, AttributeError):
        return _failed(record)


def _failed(record: Record) -> LlmctlError:
    return LlmctlError(f"Line {record.line} of the saved answers holds no answer.", code="answer_missing")


def _example_in(fields: Json, source: InputFile) -> Example | None:
    """Returns what a line asked, read as the rows were if it has their columns. Returns None if it has no prompt."""
    for chosen in (Chosen(prompt=source.chosen.prompt), UNCHOSEN):
        try:
            return example_of(fields, chosen, source.folder, is_table=True, as_data=True)
        except RequestError:
            continue
    return None


def _id_in(fields: Json) -> str | None:
    values = {plain(name): value for name, value in fields.items()}
    return next((str(values[name]) for name in _ID_COLUMNS if values.get(name) not in (None, "")), None)


def _match(rows: Sequence[Row], saved: list[_Saved]) -> list[list[_Saved]]:
    """Returns, for each row, the saved answers that belong to it."""
    by_id: dict[str | None, list[_Saved]] = defaultdict(list)
    by_prompt: dict[Hashable, list[_Saved]] = defaultdict(list)
    for each in saved:
        by_id[each.id].append(each)
        if each.example:
            by_prompt[prompt_key(each.example)].append(each)
    prompts_by_id: dict[str | None, set[Hashable]] = defaultdict(set)
    for row in rows:
        example = row.examples[0]
        prompts_by_id[_id_in(row.record.fields)].add((prompt_key(example), str(system_of(example.request))))

    matches = []
    for row in rows:
        example = row.examples[0]
        row_id = _id_in(row.record.fields)
        has_own_id = row_id is not None and len(prompts_by_id[row_id]) == 1
        with_id = [each for each in by_id[row_id] if _may_ask(each, example)] if has_own_id else []
        matches.append(with_id or _with_same_system(by_prompt[prompt_key(example)], example))
    return matches


def _may_ask(saved: _Saved, example: Example) -> bool:
    """Returns whether a line with the row's id may be about the row. Another file's rows are often numbered alike."""
    if saved.example is None or prompt_key(saved.example) == prompt_key(example):
        return True
    saved_prompt = saved.example.question or str(saved.example.request.prompt)  # It may have its template written in.
    return example.question is not None and example.question.strip() in saved_prompt


def _with_same_system(candidates: list[_Saved], example: Example) -> list[_Saved]:
    """Returns the lines that have the row's system prompt, or else those that were saved without any."""

    def having(system: str | None) -> list[_Saved]:
        return [each for each in candidates if each.example and system_of(each.example.request) == system]

    system = system_of(example.request)
    if system is None:  # The client may have added one.
        return having(None) or candidates
    return having(system) or having(None)
