"""Calls in plain words, which LLaMA-Factory teaches wherever a family has no format of its own."""

import re
from functools import partial

from llmctl.prompts.answers.calls.base import CallFormat, CallSyntax, read_named_call

_HEAD = re.compile(r"\s*([\w.-]+)\s*Action Input:")

FORMAT = CallFormat(
    sign="Action Input:",
    opener="Action:",
    read=partial(read_named_call, _HEAD),
    markers=(),
    only_if_taught=True,
    syntax=CallSyntax(heads=("Action: NAME\nAction Input: ",), tail="", between="\n"),
)
