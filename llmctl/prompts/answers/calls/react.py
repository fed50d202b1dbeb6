"""Calls in plain words, which LLaMA-Factory teaches wherever a family has no format of its own."""

import re

from llmctl.prompts.answers.calls.base import CallFormat, CallSyntax, Parsed, Schemas, json_at, make_call, match_at

_HEAD = re.compile(r"\s*([\w.-]+)\s*Action Input:")


def _read(text: str, start: int, schemas: Schemas) -> Parsed:
    head = match_at(_HEAD, text, start)
    arguments, end = json_at(text, head.end())
    return [make_call(head[1], arguments)], end


FORMAT = CallFormat(
    sign="Action Input:",
    opener="Action:",
    read=_read,
    markers=(),
    only_if_taught=True,
    syntax=CallSyntax(heads=("Action: NAME\nAction Input: ",), tail="", between="\n"),
)
