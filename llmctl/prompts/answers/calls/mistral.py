"""Mistral: [TOOL_CALLS]f[ARGS]{"a": 1}, and in older models [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]"""

import re

from llmctl.prompts.answers.calls.base import (
    CallFormat,
    CallSyntax,
    Parsed,
    Schemas,
    json_at,
    make_call,
    match_at,
    read_json_calls,
)

_HEAD = re.compile(r"\s*([\w.-]+)\s*(?:\[CALL_ID\]\w+)?(?:\[ARGS\]|(?=\{))")


def _read_named(text: str, start: int, schemas: Schemas) -> Parsed:
    head = match_at(_HEAD, text, start)
    arguments, end = json_at(text, head.end())
    return [make_call(head[1], arguments)], end


NAMED = CallFormat(
    sign="[ARGS]",
    opener="[TOOL_CALLS]",
    read=_read_named,
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    syntax=CallSyntax(heads=("[TOOL_CALLS]NAME[ARGS]",), tail=""),
)
LISTED = CallFormat(
    sign="[TOOL_CALLS]",
    opener="[TOOL_CALLS]",
    read=read_json_calls,
    markers=("[TOOL_CALLS]",),
    syntax=CallSyntax(before="[TOOL_CALLS][", between=", ", after="]"),
)
