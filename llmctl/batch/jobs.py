"""What a row asks of the engine, and the line that records the outcome: llmctl's own, or OpenAI Batch's."""

from dataclasses import replace

from llmctl.batch.window import Job
from llmctl.core.errors import GenerationError, LlmctlError
from llmctl.core.events import Generation
from llmctl.core.request import Json, Request
from llmctl.data.rows import ROUTES, Row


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
        body = ROUTES[fields["url"]][1](fields["body"], answers)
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


def is_retriable(line: Json) -> bool:
    """Whether a line's fault may lie with the moment, and not with its row."""
    return bool(line.get("error")) and line["error"].get("code") == "out_of_memory"


def is_bad_row(line: Json) -> bool:
    """Whether a line says that its row could not be read."""
    return bool(line.get("error")) and line["error"].get("code") == "invalid_row"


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
    answers = choices_of(line["response"]["body"]) if row.openai else [line["generation"]]
    return any(answer["finish_reason"] == "length" for answer in answers)


def choices_of(reply: Json) -> list[Json]:
    """Of a reply on any of OpenAI's routes."""
    if "output" not in reply:
        return reply["choices"]
    text = "".join(part["text"] for item in reply["output"] if item["type"] == "message" for part in item["content"])
    return [{"text": text, "finish_reason": "length" if reply["status"] == "incomplete" else "stop"}]
