"""Writes --table: a batch's lines as a spreadsheet, with the input's columns and then the answer's."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from llmctl.batch.jobs import choices_of
from llmctl.core.request import Json
from llmctl.data.spreadsheet import write_table

_RESULT_COLUMNS = ("answer", "probability", "reasoning", "finish_reason", "error")
# How a file that this module wrote begins. Only such a file may be replaced.
TABLE_START = rb'\xef\xbb\xbf"[^\n]*[,\t]"(model_)*finish_reason"([,\t]"(model_)*error")?\r\n'


def write_batch_table(lines: IO[bytes], path: Path) -> None:
    """Writes a batch's lines as a table. They are read twice, since rows may differ in their keys."""
    input_columns: dict[str, None] = {}  # An ordered set.
    used_results = {"answer", "finish_reason"}
    for fields, result in _read_lines(lines):
        input_columns |= dict.fromkeys(fields)
        used_results |= {name for name, value in result.items() if value is not None}
    headings = {name: _free_name(name, input_columns) for name in _RESULT_COLUMNS if name in used_results}
    rows = (
        fields | {heading: result.get(name) for name, heading in headings.items()}
        for fields, result in _read_lines(lines)
    )
    write_table(path, [*input_columns, *headings.values()], rows)


def _read_lines(lines: IO[bytes]) -> Iterator[tuple[Json, Json]]:
    """Yields each line as its input's fields, and the cells for its result."""
    lines.seek(0)
    for line in map(json.loads, lines):
        error = line.pop("error", None)
        is_openai = str(line.get("id")).startswith("batch_req_") and "response" in line
        reply = line.pop("response" if is_openai else "generation", None)
        if error:
            yield line, {"error": error.get("message")}
        elif is_openai:
            choice = choices_of(reply["body"])[0]
            message = choice.get("message", {})
            yield line, _result_cells(choice | message | {"text": choice.get("text", message.get("content"))})
        else:
            yield line, _result_cells(reply)


def _result_cells(reply: Json) -> Json:
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in reply.get("tool_calls") or ()]
    probability = reply.get("probabilities", {}).get(reply["text"])
    return {
        "answer": "\n".join(filter(None, [reply["text"], *calls])),
        "probability": None if probability is None else round(probability, 4),
        "reasoning": reply.get("reasoning"),
        "finish_reason": reply["finish_reason"],
    }


def _free_name(name: str, taken: dict[str, None]) -> str:
    while name.casefold() in map(str.casefold, taken):
        name = f"model_{name}"
    return name
