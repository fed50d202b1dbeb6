"""Turns a file's records into rows that say what each asks of the model: llmctl's own rows, or OpenAI Batch's."""

import sqlite3
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field, replace

from llmctl.core.errors import LlmctlError, RequestError
from llmctl.core.events import Generation
from llmctl.core.request import Json, Request
from llmctl.data.conversations import bad_row
from llmctl.data.examples import Example
from llmctl.data.finished_text import with_answer_split_off
from llmctl.data.input_file import InputFile
from llmctl.data.layouts import example_of
from llmctl.data.pictures import images_of
from llmctl.data.records import Record
from llmctl.wire import openai
from llmctl.wire.responses.reply import whole_reply
from llmctl.wire.responses.request import read_request


@dataclass(frozen=True)
class Route:
    """One of the URLs that an OpenAI Batch request may name."""

    read_requests: Callable[[Json], list[Request]]  # It takes the request's body.
    make_reply: Callable[[Json, list[Generation]], Json]  # It takes that body, and the answer to each request.


ROUTES = {
    "/v1/chat/completions": Route(openai.chat_requests, openai.chat_reply),
    "/v1/completions": Route(openai.completion_requests, openai.completion_reply),
    "/v1/responses": Route(lambda body: [read_request(body)], whole_reply),
}


@dataclass(frozen=True)
class Row:
    """A record and what it asks: one example, or one for each choice of an OpenAI Batch request, or else a fault."""

    record: Record
    openai: bool = False
    examples: list[Example] = field(default_factory=list)
    fault: LlmctlError | None = None


def rows_of(source: InputFile, raw: bool = False, as_data: bool = False) -> Generator[Row, None, None]:
    """Yields each row of a file. With `as_data`, keys such as "temperature" are never settings."""
    is_openai = _is_openai_batch(source)
    # The ids that have been seen go to a temporary file, so that memory does not grow with them.
    with closing(sqlite3.connect("")) as seen:
        seen.execute("create table ids (id text primary key)")
        for record in source.records():
            try:
                if record.fault:
                    raise bad_row(record.fault)
                fields = record.fields
                examples = _openai_examples(fields, seen) if is_openai else [_own_example(fields, source, raw, as_data)]
                row = Row(record, is_openai, [example.as_raw() if raw else example for example in examples])
            except RequestError as error:
                row = Row(record, is_openai, fault=error)
            yield row


def _is_openai_batch(source: InputFile) -> bool:
    """Returns whether a file holds OpenAI Batch requests, as its first good record shows."""
    first = next((record.fields for record in source.records() if not record.fault), {})
    if source.chosen.prompt or "body" not in first:
        return False
    return "custom_id" in first or isinstance(first["body"], dict)


def _own_example(fields: Json, source: InputFile, raw: bool, as_data: bool) -> Example:
    """Returns the example in one of llmctl's own rows, once its images are checked. Raises RequestError."""
    example = example_of(fields, source.chosen, source.folder, is_table=source.is_table, as_data=as_data)
    if example.is_text_only and not raw:
        example = with_answer_split_off(example)
        if example.reference and example.keys.settings and not as_data:  # So its other keys were data after all.
            return _own_example(fields, source, raw, as_data=True)
    for image in images_of(example.request.messages):
        image.check()
    return example


def _openai_examples(fields: Json, seen: sqlite3.Connection) -> list[Example]:
    """Returns an example for each choice of an OpenAI Batch request, and adds its id to `seen`."""
    if not isinstance(fields.get("custom_id"), str):
        raise bad_row('"custom_id" must be a string.')
    if not seen.execute("insert or ignore into ids values (?)", (fields["custom_id"],)).rowcount:
        raise bad_row(f"An earlier row has the custom_id {fields['custom_id']!r:.60}.")
    if str(fields.get("method", "POST")).upper() != "POST" or str(fields.get("url")) not in ROUTES:
        raise bad_row(f"The request must be a POST to {' or '.join(ROUTES)}.")
    if not isinstance(fields.get("body"), dict):
        raise bad_row('"body" must be an object.')
    if fields["body"].get("stream"):
        raise bad_row("A batch request cannot set stream.")
    requests = ROUTES[fields["url"]].read_requests(fields["body"])
    return [Example(replace(request, model=None), model_hint=request.model) for request in requests]
