"""What a row asks of the engine, and the line that records the outcome: llmctl's own, or OpenAI Batch's."""

import sqlite3
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

from llmctl.batch.conversations import bad_row
from llmctl.batch.records import Record
from llmctl.batch.shapes import Example, example_of
from llmctl.batch.source import Source
from llmctl.batch.window import Job
from llmctl.engine.events import Generation
from llmctl.engine.request import Request
from llmctl.errors import GenerationError, LlmctlError, RequestError
from llmctl.wire import openai

Json = dict[str, Any]

_ROUTES = {
    "/v1/chat/completions": (openai.chat_requests, openai.chat_reply),
    "/v1/completions": (openai.completion_requests, openai.completion_reply),
}


@dataclass(frozen=True)
class Row:
    """A record, understood: one example, one for each choice of an OpenAI Batch request, or a fault."""

    record: Record
    openai: bool = False
    examples: list[Example] = field(default_factory=list)
    fault: LlmctlError | None = None


def rows_of(source: Source, raw: bool = False) -> Generator[Row, None, None]:
    first = next((record.fields for record in source.records() if not record.fault), {})
    is_openai = (
        "body" in first and ("custom_id" in first or isinstance(first["body"], dict)) and not source.prompt_field
    )
    # The ids that have been seen go to a temporary file, so that memory does not grow with them.
    with closing(sqlite3.connect("")) as seen:
        seen.execute("create table ids (id text primary key)")
        for record in source.records():
            try:
                if record.fault:
                    raise bad_row(record.fault)
                fields = record.fields
                examples = _openai_examples(fields, seen) if is_openai else [example_of(fields, source.prompt_field)]
                row = Row(record, is_openai, [example.as_raw() if raw else example for example in examples])
            except RequestError as error:
                row = Row(record, is_openai, fault=error)
            yield row


def _openai_examples(fields: Json, seen: sqlite3.Connection) -> list[Example]:
    if not isinstance(fields.get("custom_id"), str):
        raise bad_row('"custom_id" must be a string.')
    if not seen.execute("insert or ignore into ids values (?)", (fields["custom_id"],)).rowcount:
        raise bad_row(f"An earlier row has the custom_id {fields['custom_id']!r:.60}.")
    if str(fields.get("method", "POST")).upper() != "POST" or str(fields.get("url")) not in _ROUTES:
        raise bad_row(f"The request must be a POST to {' or '.join(_ROUTES)}.")
    if not isinstance(fields.get("body"), dict):
        raise bad_row('"body" must be an object.')
    if fields["body"].get("stream"):
        raise bad_row("A batch request cannot set stream.")
    requests = _ROUTES[fields["url"]][0](fields["body"])
    return [Example(replace(request, model=None), model_hint=request.model) for request in requests]


def converse(request: Request, later_turns: tuple[str, ...] = ()) -> Job[list[Generation]]:
    """Answer a request, then each later turn with the answers so far in view."""
    answers = [(yield request)]
    for turn in later_turns:
        exchange = [{"role": "assistant", "content": answers[-1].text}, {"role": "user", "content": turn}]
        request = replace(request, messages=[*(request.messages or []), *exchange])
        answers.append((yield request))
    return answers


def success_line(row: Row, answers: list[Generation]) -> Json:
    fields = row.record.fields
    if row.openai:
        body = _ROUTES[fields["url"]][1](fields["body"], answers)
        response = {"status_code": 200, "request_id": f"req_{row.record.line}", "body": body}
        return carried(row) | {"response": response, "error": None}
    line = carried(row)
    if "turns" in line:  # These make it a line of MT-bench's answer file too.
        line.setdefault("model_id", answers[-1].model)
        line.setdefault("choices", [{"index": 0, "turns": [answer.text for answer in answers]}])
    return line | {"generation": answers[-1].to_json()}


def error_line(row: Row, error: LlmctlError) -> Json:
    code = error.code or ("generation_failed" if isinstance(error, GenerationError) else "invalid_request")
    described = {"line": row.record.line, "code": code, "message": str(error)}
    return carried(row) | ({"response": None} if row.openai else {}) | {"error": described}


def carried(row: Row) -> Json:
    """The fields that a row's line has whatever the outcome."""
    fields = row.record.fields
    if row.openai:
        return {"id": f"batch_req_{row.record.line}", "custom_id": fields.get("custom_id")}
    return {_free_name(name, fields) if name in ("generation", "error") else name: fields[name] for name in fields}


def _free_name(name: str, fields: Json) -> str:
    while name in fields:
        name = f"input_{name}"
    return name


def was_cut_off(row: Row, line: Json) -> bool:
    """Whether a line that is not an error holds an answer that ran out of tokens."""
    answers = line["response"]["body"]["choices"] if row.openai else [line["generation"]]
    return any(answer["finish_reason"] == "length" for answer in answers)
