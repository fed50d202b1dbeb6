"""Writes --table: a batch's lines as a spreadsheet, with the input's columns and then the answer's."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from llmctl.batch.jobs import choices_of
from llmctl.core import limits
from llmctl.core.request import Json
from llmctl.data.spreadsheet import write_table

_FIRST_COLUMNS = ("answer", "score", "probability", "confidence", "needs_review")  # Fields' confidences follow these.
_LAST_COLUMNS = ("reasoning", "finish_reason", "error")
_FIELD_PREFIX = "confidence."
_CONFIDENCE_DIGITS = 7
# How a file that this module wrote begins. Only such a file may be replaced.
TABLE_START = rb'\xef\xbb\xbf"[^\n]*[,\t]"(model_)*finish_reason"([,\t]"(model_)*error")?\r\n'


def write_batch_table(lines: IO[bytes], path: Path) -> None:
    """Writes a batch's lines as a table. They are read several times, since rows may differ in their keys."""
    input_columns: dict[str, None] = {}  # An ordered set.
    for fields, _ in _read_lines(lines):
        input_columns |= dict.fromkeys(fields)
    headings = _headings(lines, input_columns)
    rows = (fields | _under_headings(result, headings) for fields, result in _read_lines(lines))
    write_table(path, [*input_columns, *headings.values()], rows)


def result_columns(lines: IO[bytes], input_columns: list[str]) -> dict[str, list[Any]]:
    """Returns the columns that the table adds to the input's, by their headings. The answers come first."""
    headings = _headings(lines, dict.fromkeys(input_columns))
    rows = [_under_headings(result, headings) for _, result in _read_lines(lines)]
    return {heading: [row[heading] for row in rows] for heading in headings.values()}


def empty_columns(input_columns: list[str], is_marked: bool) -> list[str]:
    """Returns the headings that the table would add to an input with no rows."""
    names = ["answer", "confidence", *(["needs_review"] if is_marked else []), "finish_reason"]
    return [_free_name(name, dict.fromkeys(input_columns)) for name in names]


def _headings(lines: IO[bytes], input_columns: dict[str, None]) -> dict[str, str]:
    """Returns a heading for each kind of result that some line has. None repeats a column of the input."""
    used_results = {"answer", "finish_reason"}
    field_columns: dict[str, None] = {}
    for _, result in _read_lines(lines):
        field_columns |= dict.fromkeys(name for name in result if name.startswith(_FIELD_PREFIX))
        used_results |= {name for name, value in result.items() if value is not None}
    in_order = [*_FIRST_COLUMNS, *list(field_columns)[: limits.JSON_FIELDS], *_LAST_COLUMNS]
    return {name: _free_name(name, input_columns) for name in in_order if name in used_results}


def _under_headings(result: Json, headings: dict[str, str]) -> Json:
    """Returns a result's cells by their headings. If rows are marked for review, one that failed is marked too."""
    if "error" in result:
        result = result | {"needs_review": True}
    return {heading: result.get(name) for name, heading in headings.items()}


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
        "score": reply["score"] if isinstance(reply.get("score"), float) else None,
        "probability": None if probability is None else round(probability, 4),
        "confidence": _rounded(reply.get("confidence")),
        "needs_review": reply.get("needs_review"),
        **_field_cells(reply.get("field_confidence") or {}),
        "reasoning": reply.get("reasoning"),
        "finish_reason": reply["finish_reason"],
    }


def _field_cells(confidences: dict[str, float]) -> Json:
    """Returns a cell for the confidence of each field. The items of a list get none, since their number varies."""
    return {_FIELD_PREFIX + path: _rounded(value) for path, value in confidences.items() if "[" not in path}


def _rounded(confidence: float | None) -> float | None:
    """Rounds a confidence to significant digits, since that of a long answer is tiny."""
    return None if confidence is None else float(f"{confidence:.{_CONFIDENCE_DIGITS}g}")


def _free_name(name: str, taken: dict[str, None]) -> str:
    while name.casefold() in map(str.casefold, taken):
        name = f"model_{name}"
    return name
