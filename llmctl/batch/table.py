"""--table: a batch's lines as a spreadsheet, with the input's columns and then the answer."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from llmctl.batch.jobs import choices_of
from llmctl.core.request import Json
from llmctl.data.spreadsheet import write_table

_ADDED = ("answer", "probability", "reasoning", "finish_reason", "error")
START = rb'\xef\xbb\xbf"[^\n]*[,\t]"(model_)*finish_reason"([,\t]"(model_)*error")?\r\n'  # Of a file that this wrote.


def write_batch_table(lines: IO[bytes], path: Path) -> None:
    """Reads the lines twice, since rows may differ in their keys."""
    own, added = dict[str, None](), {"answer", "finish_reason"}
    for fields, result in _read(lines):
        own |= dict.fromkeys(fields)
        added |= {name for name, value in result.items() if value is not None}
    names = {name: _free_name(name, own) for name in _ADDED if name in added}
    rows = (fields | {free: result.get(name) for name, free in names.items()} for fields, result in _read(lines))
    write_table(path, [*own, *names.values()], rows)


def _read(lines: IO[bytes]) -> Iterator[tuple[Json, Json]]:
    lines.seek(0)
    for line in map(json.loads, lines):
        error, is_openai = line.pop("error", None), str(line.get("id")).startswith("batch_req_") and "response" in line
        reply = line.pop("response" if is_openai else "generation", None)
        if error:
            yield line, {"error": error.get("message")}
        elif is_openai:
            choice = choices_of(reply["body"])[0]
            message = choice.get("message", {})
            yield line, _result(choice | message | {"text": choice.get("text", message.get("content"))})
        else:
            yield line, _result(reply)


def _result(reply: Json) -> Json:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in reply.get("tool_calls") or ()]
    chance = reply.get("probabilities", {}).get(reply["text"])
    result = {"answer": "\n".join(filter(None, [reply["text"], *calls])), "probability": chance and round(chance, 4)}
    return result | {"reasoning": reply.get("reasoning"), "finish_reason": reply["finish_reason"]}


def _free_name(name: str, taken: dict[str, None]) -> str:
    while name.casefold() in map(str.casefold, taken):
        name = f"model_{name}"
    return name
