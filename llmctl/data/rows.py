"""Records, understood as what each asks of the model: llmctl's own rows, or OpenAI Batch's."""

import sqlite3
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace

from llmctl.data.conversations import bad_row
from llmctl.data.examples import Example
from llmctl.data.input_file import InputFile
from llmctl.data.layouts import example_of
from llmctl.data.pictures import images_of, shown_text
from llmctl.data.records import Record
from llmctl.errors import LlmctlError, RequestError
from llmctl.events import Generation
from llmctl.reporter import Reporter
from llmctl.request import Json, Request
from llmctl.wire import openai
from llmctl.wire.responses.reply import whole_reply
from llmctl.wire.responses.request import read_request

_FAULTS_SHOWN, _TURNS_SHOWN, _KEYS_SHOWN, _CHARS_SHOWN = 5, 3, 12, 64
ROUTES: dict[str, tuple[Callable[[Json], list[Request]], Callable[[Json, list[Generation]], Json]]] = {
    "/v1/chat/completions": (openai.chat_requests, openai.chat_reply),
    "/v1/completions": (openai.completion_requests, openai.completion_reply),
    "/v1/responses": (lambda body: [read_request(body)], whole_reply),
}


@dataclass(frozen=True)
class Row:
    """A record, understood: one example, one for each choice of an OpenAI Batch request, or a fault."""

    record: Record
    openai: bool = False
    examples: list[Example] = field(default_factory=list)
    fault: LlmctlError | None = None


def rows_of(source: InputFile, raw: bool = False) -> Generator[Row, None, None]:
    first = next((record.fields for record in source.records() if not record.fault), {})
    is_openai = (
        "body" in first and ("custom_id" in first or isinstance(first["body"], dict)) and not source.chosen.prompt
    )
    # The ids that have been seen go to a temporary file, so that memory does not grow with them.
    with closing(sqlite3.connect("")) as seen:
        seen.execute("create table ids (id text primary key)")
        for record in source.records():
            try:
                if record.fault:
                    raise bad_row(record.fault)
                fields = record.fields
                examples = _openai_examples(fields, seen) if is_openai else [_example(fields, source)]
                row = Row(record, is_openai, [example.as_raw() if raw else example for example in examples])
            except RequestError as error:
                row = Row(record, is_openai, fault=error)
            yield row


def _example(fields: Json, source: InputFile) -> Example:
    example = example_of(fields, source.chosen, source.folder)
    for image in images_of(example.request.messages):
        image.check()
    return example


def _openai_examples(fields: Json, seen: sqlite3.Connection) -> list[Example]:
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
    requests = ROUTES[fields["url"]][0](fields["body"])
    return [Example(replace(request, model=None), model_hint=request.model) for request in requests]


def check_rows(rows: Iterable[Row], name: str, reporter: Reporter) -> int:
    """Report how a file is read and what is wrong with it, and count its rows. A file with no good row is an error."""
    total, bad, faults, first = 0, 0, list[str](), None
    caveats, unused = dict[str, None](), dict[str, None]()
    for row in rows:
        total, bad, first = total + 1, bad + bool(row.fault), first or (row if row.examples else None)
        if row.fault and bad <= _FAULTS_SHOWN:
            faults.append(f"{name}, line {row.record.line}: {row.fault}")
        caveats |= {example.caveat: None for example in row.examples if example.caveat}
        if len(unused) <= _KEYS_SHOWN:
            unused |= {key: None for example in row.examples for key in example.keys.unused}
    if not first:
        raise LlmctlError(f"{faults[0]}\nNo row of the file can be used." if bad else f"{name} has no rows.")
    reporter.note(
        "\n".join([f"{name}, line {first.record.line}, is read as:", *_as_understood(first.examples[0], list(unused))])
    )
    more = [f"{bad - len(faults):,} more rows of {name} are bad."] if bad > len(faults) else []
    for text in (*caveats, *faults, *more):
        reporter.warn(text)
    return total


def _as_understood(example: Example, unused: list[str]) -> list[str]:
    request, keys = example.request, example.keys
    turns = [
        (message.get("role"), message.get("content")) for message in request.messages or () if isinstance(message, dict)
    ]
    if len(turns) > _TURNS_SHOWN:
        turns[1:-1] = [("", f"({len(turns) - 2} more messages)")]
    lines = [(str(role), _short(shown_text(text))) for role, text in turns] or [("raw text", _short(request.prompt))]
    lines += [("tools", f"{len(request.tools)} of them")] if request.tools else []
    lines += [("reference", _short(example.reference))] if example.reference else []
    sources = [f"the prompt is {' + '.join(keys.prompt)}"] if keys.prompt else []
    sources += [f"the reference is {keys.reference}"] if keys.reference else []
    more = ", and more" * (len(unused) > _KEYS_SHOWN)
    sources += [f"not used: {', '.join(map(_short, unused[:_KEYS_SHOWN]))}{more}"] if unused else []
    lines += [("keys", "; ".join(sources))] if sources else []
    return [f"  {label:<10.10} {text}" for label, text in lines]


def _short(value: object) -> str:
    text = ("" if value is None else str(value)).strip().replace("\n", "\\n")
    return text if len(text) <= _CHARS_SHOWN else f"{text[: _CHARS_SHOWN - 21]}…{text[-20:]}"
