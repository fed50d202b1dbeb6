"""Asks the engine what a row asks, and makes the line that records the outcome: llmctl's own, or OpenAI Batch's."""

from dataclasses import replace

from llmctl.batch.window import Job
from llmctl.core.errors import GenerationError, LlmctlError
from llmctl.core.events import Generation
from llmctl.core.request import Json, Request
from llmctl.data.rows import ROUTES, Row


def converse(request: Request, later_turns: tuple[str, ...] = ()) -> Job[list[Generation]]:
    """Answers a request, and then each later turn with the answers so far in view."""
    answers = [(yield request)]
    for turn in later_turns:
        exchange = [{"role": "assistant", "content": answers[-1].text}, {"role": "user", "content": turn}]
        request = replace(request, messages=[*(request.messages or []), *exchange])
        answers.append((yield request))
    return answers


def success_line(row: Row, answers: list[Generation]) -> Json:
    fields = row.record.fields
    if row.openai:
        body = ROUTES[fields["url"]].make_reply(fields["body"], answers)
        response = {"status_code": 200, "request_id": f"req_{row.record.line}", "body": body}
        line = _carried_fields(row) | {"response": response, "error": None}
        for answer in answer_objects(row, line):
            answer.setdefault("confidence", None)
        return line
    line = _carried_fields(row)
    if "turns" in line:  # These make it a line of MT-bench's answer file too.
        line.setdefault("model_id", answers[-1].model)
        line.setdefault("choices", [{"index": 0, "turns": [answer.text for answer in answers]}])
    return line | {"generation": answers[-1].to_json()}


def error_line(row: Row, error: LlmctlError) -> Json:
    default_code = "generation_failed" if isinstance(error, GenerationError) else "invalid_request"
    line = _carried_fields(row)
    if row.openai:
        line["response"] = None
    line["error"] = {"line": row.record.line, "code": error.code or default_code, "message": str(error)}
    return line


def is_retriable(line: Json) -> bool:
    """Returns whether a line holds an error that may not happen again, since its row is not the cause."""
    return _error_code(line) == "out_of_memory"


def is_line_of(row: Row, line: Json) -> bool:
    """Returns whether this run could have written this line for this row.

    Raises KeyError or TypeError if the line is not in the form that llmctl writes.
    """
    if any(line[name] != value for name, value in _carried_fields(row).items()):
        return False
    if (row.fault or line.get("error")) and line["error"]["line"] != row.record.line:
        return False
    was_unreadable = _error_code(line) == "invalid_row"
    return bool(row.fault) or not was_unreadable  # An earlier release may have failed on a row that is read now.


def _error_code(line: Json) -> str | None:
    return line["error"].get("code") if line.get("error") else None


def _carried_fields(row: Row) -> Json:
    """Returns the fields that a row's line has whatever the outcome. Those that clash with llmctl's are renamed."""
    fields = row.record.fields
    if row.openai:
        return {"id": f"batch_req_{row.record.line}", "custom_id": fields.get("custom_id")}
    return {_free_name(name, fields) if name in ("generation", "error") else name: fields[name] for name in fields}


def _free_name(name: str, fields: Json) -> str:
    while name in fields:
        name = f"input_{name}"
    return name


def was_cut_off(row: Row, line: Json) -> bool:
    """Returns whether a line that is not an error holds an answer that ran out of tokens."""
    answers = choices_of(line["response"]["body"]) if row.openai else [line["generation"]]
    return any(answer["finish_reason"] == "length" for answer in answers)


def answer_objects(row: Row, line: Json) -> list[Json]:
    """Returns the objects in a line that hold an answer's confidence. They are the line's own, and not copies."""
    if line.get("error"):
        return []
    if not row.openai:
        return [line["generation"]]
    reply = line["response"]["body"]
    return [reply] if "output" in reply else reply["choices"]


def choices_of(reply: Json) -> list[Json]:
    """Returns the choices in a reply from any of OpenAI's routes. A Responses reply counts as one choice."""
    if "output" not in reply:
        return reply["choices"]
    text = "".join(part["text"] for item in reply["output"] if item["type"] == "message" for part in item["content"])
    trust: Json = {key: reply[key] for key in ("confidence", "field_confidence", "needs_review") if key in reply}
    return [{"text": text, "finish_reason": "length" if reply["status"] == "incomplete" else "stop", **trust}]
