"""Mistral: [TOOL_CALLS]f[ARGS]{"a": 1}, and in older models [TOOL_CALLS][{"name": "f", "arguments": {"a": 1}}]"""

import re
from functools import partial

from llmctl.prompts.answers.calls.base import CallFormat, CallSyntax, read_json_calls, read_named_call

_HEAD = re.compile(r"\s*([\w.-]+)\s*(?:\[CALL_ID\]\w+)?(?:\[ARGS\]|(?=\{))")

NAMED = CallFormat(
    sign="[ARGS]",
    opener="[TOOL_CALLS]",
    read=partial(read_named_call, _HEAD),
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
