"""gpt-oss: <|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>"""

import re

from llmctl.prompts.answers.calls.base import CallFormat, CallSyntax, Parsed, Schemas, json_at, make_call, match_at

# The model writes the first, and its template the second. ChannelParser rewrites every such header as the first.
HEADS = (
    "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
    " to=functions.NAME<|channel|>commentary json<|message|>",
)
_OPENER, _, _AFTER_NAME = HEADS[0].partition("NAME")
_HEAD = re.compile(rf"([^\s<]+){re.escape(_AFTER_NAME)}")


def _read(text: str, start: int, schemas: Schemas) -> Parsed:
    head = match_at(_HEAD, text, start)
    arguments, end = json_at(text, head.end())
    return [make_call(head[1], arguments)], end


FORMAT = CallFormat(
    sign="to=assistant<|channel|>",  # In the header of a tool's result.
    opener=_OPENER,
    read=_read,
    markers=("<|channel|>", "<|constrain|>", "<|message|>"),
    turn_end="<|call|>",
    syntax=CallSyntax(heads=HEADS, tail="", between=None),
)
